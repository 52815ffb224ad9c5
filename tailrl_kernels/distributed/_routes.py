"""Finds the groups whose ids occur on several ranks, and brings each to one rank, its host.

Ranks know each other's lowest and highest id. An id within another rank's range is sent to its
host, which tells whether it has come twice. Only the rollouts of those ids follow.
"""

import hashlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends import cpu, on_backend
from ._shards import PER_ROLLOUT, Shards, plain_labels


def _digests(labels: Any) -> Tensor:
    """Returns ``[M, 2]``: 128 bits for each label, which are the same in every process."""
    texts = [repr(label) for label in plain_labels(labels)]
    known = {x: hashlib.blake2b(x.encode(), digest_size=16).digest() for x in set(texts)}
    data = bytearray(16) + b"".join(map(known.__getitem__, texts))
    return torch.frombuffer(data, dtype=torch.int64).view(-1, 2)[1:]


class _Post:
    """Sends rows to the hosts of their keys, in order, and a reply for each back."""

    def __init__(self, shards: Shards, keys: Tensor) -> None:
        self._shards = shards
        world = dist.get_world_size(shards.group)
        hosts = (keys * 0x2545F4914F6CDD1D >> 32).remainder(world)  # Ids often share a factor.
        narrow = torch.uint8 if world <= 256 else torch.int32  # Those sort several times quicker.
        self._order = hosts.to(narrow).argsort(stable=True)
        counts = hosts.bincount(minlength=world)
        theirs = torch.empty_like(counts, device=shards.device)
        dist.all_to_all_single(theirs, counts.to(theirs), group=shards.group)
        self._sent, self._received = counts.tolist(), theirs.tolist()

    def _exchange(self, rows: Any, sent: list[int], received: list[int]) -> Tensor:
        """Sends each rank its count of the rows that ``rows()`` makes. Returns those received."""

        def prepare() -> tuple[Tensor, Tensor, Tensor]:
            local = rows()
            data = local.to(self._shards.device).clone(memory_format=torch.contiguous_format)
            return local, data, data.new_empty(sum(received), *local.shape[1:])

        local, data, result = self._shards.together(prepare)
        width = (
            local.element_size() * local.shape[1:].numel()
        )  # As bytes, since gloo lacks some types.
        into, out_of = (x.view(-1).view(torch.uint8) for x in (result, data))
        coming, going = ([count * width for count in counts] for counts in (received, sent))
        dist.all_to_all_single(into, out_of, coming, going, self._shards.group)
        return result.to(local.device)

    def send(self, rows: Tensor) -> Tensor:
        """Sends each row to its host, and returns the rows that this rank hosts."""
        return self._exchange(lambda: rows.index_select(0, self._order), self._sent, self._received)

    def reply(self, rows: Tensor) -> Tensor:
        """Sends a row back for each that came, and returns this rank's replies in its own order."""
        replies = self._exchange(lambda: rows, self._received, self._sent)
        return torch.empty_like(replies).index_copy_(0, self._order, replies)


def _in_any(ids: Tensor, ranges: list[list[int]]) -> Tensor:
    """Flags the ids that lie within any of the ranges, each given by its lowest and highest id."""
    lows, highs = ids.new_tensor(sorted(ranges)).view(-1, 2).T.contiguous()
    last = torch.searchsorted(lows, ids, right=True) - 1
    return (last >= 0) & (ids <= highs.cummax(0).values[last]) if ranges else ids != ids


def _repeated(ids: Tensor) -> Tensor:
    """Flags the ids that occur more than once."""
    order, offsets = on_backend(cpu.group_by_id, ids)(ids)
    shared = (offsets.diff() > 1).nonzero()[:, 0]
    flags = torch.zeros_like(ids, dtype=torch.bool)
    return flags.index_fill_(0, _positions(shared, order, offsets), True)


def _positions(groups: Tensor, order: Tensor | None, offsets: Tensor) -> Tensor:
    """Returns where the members of these groups are, given the order and offsets of all groups."""
    sizes = offsets[groups + 1] - offsets[groups]
    slots = (offsets[groups] - sizes.cumsum(0) + sizes).repeat_interleave(sizes)
    slots += torch.arange(len(slots), device=slots.device)
    return slots if order is None else order[slots]


class Routes:
    """Where the rollouts of groups that span ranks are sent. Every rank makes one at the same time.

    Attributes:
        own: This rank's arguments, with its ids as a tensor.
        guests: The same for the groups that it hosts, or None if no group spans ranks.
    """

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self.guests: dict[str, Any] | None = None
        self.own = shards.together(shards.own_arguments)
        if not shards.may_share_ids:
            return

        # Ask each candidate id's host whether another rank has it too.
        names, order, offsets, asked, keys = shards.together(self._find_candidates)
        post = _Post(shards, keys)
        heard = post.send(keys)
        spanning = asked[post.reply(shards.together(lambda: _repeated(heard)))]
        if not shards.any_rank(len(spanning) > 0):
            return

        # Send the rollouts of those groups to their hosts.
        self._leaving = shards.together(lambda: _positions(spanning, order, offsets))
        self._post = _Post(shards, names[self._leaving, 0])
        self.guests = dict(self.own)
        for key in (key for key in PER_ROLLOUT if key in self.own):
            column = names if key == "group_ids" else self.own[key]
            self.guests[key] = self._post.send(column[self._leaving])
        ids = self.guests["group_ids"]
        self.guests["group_ids"] = ids[:, 0] if ids.shape[1] == 1 else _numbered(ids)

    def _find_candidates(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
        """Groups this rank's ids, and finds the groups that may span ranks.

        Returns what all ranks call each rollout's group, the groups' order and offsets, and those
        groups' numbers and keys.
        """
        shards = self._shards
        ids = self.own["group_ids"]
        has_labels = shards.columns["group_ids"] == "labels"
        names = ids[:, None]
        if has_labels:
            names = _digests(shards.arguments["group_ids"] if len(ids) else []).to(ids.device)
        order, offsets = on_backend(cpu.group_by_id, ids)(ids)
        offsets = offsets[
            : int(torch.searchsorted(offsets, len(ids))) + 1
        ]  # It may have spare room.
        firsts = offsets[:-1] if order is None else order.index_select(0, offsets[:-1])
        keys = names[:, 0].index_select(0, firsts)
        if has_labels:
            return names, order, offsets, torch.arange(len(keys), device=ids.device), keys
        asked = _in_any(keys, shards.others_id_ranges).nonzero()[:, 0]
        return names, order, offsets, asked, keys.index_select(0, asked)

    def patched(self, local: Tensor, hosted: Tensor) -> Tensor:
        """Returns the result for this rank's own rollouts, with the hosts' results for those it
        sent.
        """
        return local.index_copy_(0, self._leaving, self._post.reply(hosted))

    def regrouped(self) -> dict[str, Any]:
        """Returns arguments with whole groups alone: those that stayed, and then the guests."""
        if self.guests is None:
            return self.own
        self._stays = torch.ones_like(self.own["group_ids"], dtype=torch.bool)
        self._stays[self._leaving] = False
        columns = {
            k: (v[self._stays], self.guests[k]) for k, v in self.own.items() if k in PER_ROLLOUT
        }
        if self._shards.columns["group_ids"] == "labels":  # Both have been numbered from 0.
            columns["group_ids"] = columns["group_ids"][0], ~columns["group_ids"][1]
        return self.own | {key: torch.cat(parts) for key, parts in columns.items()}

    def restored(self, result: Tensor) -> Tensor:
        """Turns a result for `regrouped` into one for this rank's own rollouts."""
        if self.guests is None:
            return result
        count = len(self._stays) - len(self._leaving)
        local = result.new_empty(len(self._stays))
        local[self._stays] = result[:count]
        return self.patched(local, result[count:])


def _numbered(names: Tensor) -> Tensor:
    """Numbers the distinct rows of ``[M, 2]`` digests."""
    return names.unique(dim=0, return_inverse=True)[1] if len(names) else names[:, 0]
