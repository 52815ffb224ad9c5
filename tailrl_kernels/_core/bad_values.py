"""Names the bad value that a back end has flagged.

Kernels only report that they met one. Finding it is left to the plain PyTorch here, which runs on
the way to an error and so may take its time.
"""

import math
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from .flat import kept_sizes
from .limits import largest_value
from .types import Layout, result_dtype

LOG_TOTAL = "log_probs.logsumexp(-1)"


class Domain(NamedTuple):
    """An argument, and the interval that its values must lie in besides being finite."""

    name: str
    values: Tensor | None
    low: float = -math.inf
    high: float = math.inf

    def violations(self, mask: Tensor | None = None) -> Tensor:
        """Flags the values that are bad, among those that the mask keeps."""
        assert self.values is not None
        limit = largest_value(self.values.dtype)
        wide = self.values if self.values.dtype is torch.float64 else self.values.float()
        bad = ~((wide >= max(self.low, -limit)) & (wide <= min(self.high, limit)))
        return bad if mask is None else bad & mask


def first_of(flags: Tensor) -> int | tuple[int, ...]:
    """Returns the position of the first True: an int for a vector, and else a tuple."""
    flat = flags.reshape(-1).to(torch.uint8).argmax()
    index = tuple(int(i) for i in torch.unravel_index(flat, flags.shape))
    return index[0] if len(index) == 1 else index


class PlacedError(ValueError):
    """An error about the rollout or group at an index.

    It keeps its parts, so that `distributed` can move the index from a shard to the whole batch.
    """

    before = ""
    after = ""
    counts = ""
    index: tuple[int, ...] = ()

    @classmethod
    def at(cls, before: str, index: Any, after: str, counts: str) -> "PlacedError":
        """Builds the error. `counts` names the argument that the index is into, or is "groups"."""
        indices = tuple(index) if isinstance(index, tuple | list) else (index,)
        error = cls(f"{before}{indices[0] if len(indices) == 1 else indices}{after}")
        error.before = before
        error.index = indices
        error.after = after
        error.counts = counts
        return error


def check_domain(domain: Domain, mask: Tensor | None = None) -> None:
    """Raises for the first bad value that the mask keeps, if there is one."""
    name, values, low, high = domain
    if values is None:
        return
    bad = domain.violations(mask)
    if not bad.any():
        return
    limit = largest_value(values.dtype)
    position = first_of(bad)
    expected = f"a finite number in [{max(low, -limit):g}, {min(high, limit):g}]"
    if name == LOG_TOTAL:
        expected = "0, since log_probs must be normalised. For logits, pass logits.log_softmax(-1)"
    after = f": {values[position].item()}; expected {expected}"
    if values.dim() == 0:
        raise ValueError(f"{name} has a bad value{after}")
    raise PlacedError.at(f"{name} has a bad value at position ", position, after, name)


class GroupError(ValueError):
    """An error about a group that has an id.

    An op sees only numbers, which may stand for the caller's labels.
    """

    before = ""
    after = ""
    position = 0

    def in_terms_of(self, group_ids: Any) -> ValueError:
        """Returns the error again, with the group named by the caller's own id."""
        label = group_ids[self.position]
        label = label.item() if isinstance(label, Tensor | np.generic) else label
        return ValueError(f"{self.before}the group with id {label!r}{self.after}")


def group_error(layout: Layout, group: Any, before: str, after: str) -> ValueError:
    """Builds an error about a group, whose number counts in the order of per-group results."""
    if layout.group_ids is None:
        return PlacedError.at(f"{before}group ", group, after, "groups")
    number = layout.group_ids.unique()[group]
    position = int((layout.group_ids == number).nonzero()[0])
    error = GroupError(f"{before}the group with id {int(number)}{after}")
    error.before = before
    error.after = after
    error.position = position
    return error


def sizes_of_groups(values: Tensor, layout: Layout) -> Tensor:
    """Returns how many rollouts each group has kept, in the order of per-group results."""
    sizes = torch.atleast_1d(kept_sizes(values, layout))
    return sizes if layout.group_ids is None else sizes[: len(layout.group_ids.unique())]


def layout_fault(layout: Layout, rollouts: int) -> ValueError | None:
    """Returns an error for what is wrong with the contents of offsets or group_ids, or None."""
    offsets = layout.offsets
    if offsets is not None:
        if offsets[0] != 0:
            return ValueError(f"offsets must start at 0, got {int(offsets[0])} at position 0")
        falls = offsets[1:] < offsets[:-1]
        if falls.any():
            at = int(falls.nonzero()[0]) + 1
            return ValueError(
                f"offsets must never fall, got {int(offsets[at])} at position {at} "
                f"after {int(offsets[at - 1])}"
            )
        if offsets[-1] != rollouts:
            return ValueError(
                f"offsets must end at the number of rollouts, {rollouts}, "
                f"got {int(offsets[-1])} at position {len(offsets) - 1}"
            )
        sizes = offsets.diff()
    elif layout.group_ids is not None:
        sizes = layout.group_ids.unique(return_counts=True)[1]
    else:
        return None
    if layout.max_group_size is not None and (sizes > layout.max_group_size).any():
        group = first_of(sizes > layout.max_group_size)
        before = f"max_group_size is {layout.max_group_size}, but "
        return group_error(layout, group, before, f" has {int(sizes[group])} rollouts")
    return None


def _check_k(rewards: Tensor, layout: Layout, k: int, empty_is_bad: bool) -> None:
    """Raises for the first group that has fewer than k rollouts."""
    sizes = sizes_of_groups(rewards, layout)
    small = (sizes < k) & ((sizes > 0) | empty_is_bad)
    if small.any():
        group = first_of(small)
        after = f" of rewards has only {int(sizes[group])} rollout(s)"
        raise group_error(layout, group, f"k is {k}, but ", after)


def check(layout: Layout, *domains: Domain, k: int = 0, empty_is_bad: bool = False) -> None:
    """Raises for the first fault of the layout, of the values, or of a group smaller than k."""
    values = domains[0].values
    assert values is not None
    fault = layout_fault(layout, values.numel())
    if fault:
        raise fault
    for domain in domains:
        is_scalar = domain.values is not None and domain.values.dim() == 0
        check_domain(domain, None if is_scalar else layout.mask)
    if k:
        _check_k(values, layout, k, empty_is_bad)


def explain(layout: Layout, *domains: Domain, k: int = 0, empty_is_bad: bool = False) -> NoReturn:
    """Raises the error for a fault that a kernel has flagged. It takes the arguments of `check`."""
    check(layout, *domains, k=k, empty_is_bad=empty_is_bad)
    raise RuntimeError("a kernel flagged a bad value that is not there; did the input change?")


def rlcpr_domains(
    posteriors: Tensor,
    lengths: Tensor,
    base_rewards: Tensor | None,
    length_threshold: Tensor | None,
    range_threshold: Tensor | None,
) -> tuple[Domain, ...]:
    """Returns what each argument of `rlcpr_rewards` may hold."""
    return (
        Domain("posteriors", posteriors, 0, 1),
        Domain("lengths", lengths, 0),
        Domain("base_rewards", base_rewards),
        Domain("length_threshold", length_threshold),
        Domain("range_threshold", range_threshold),
    )


def allowed_log_total(outcomes: int) -> float:
    """Returns how far from 0 the log of a row's total probability may be.

    Rounding to bfloat16 passes: it adds up to 2^-8 of the entropy.
    """
    return 2**-7 * (1 + math.log(outcomes))


def is_unnormalised(log_totals: Tensor, outcomes: int) -> Tensor:
    """Flags the rows whose probabilities do not add up to 1, given the log of their sums."""
    return ~(log_totals.abs() <= allowed_log_total(outcomes))  # NaN is flagged too.


def likelihood_domains(log_probs: Tensor, rewards: Tensor) -> tuple[Domain, ...]:
    """Returns what the arguments of `tail_likelihood`, and its rows' totals, may hold."""
    totals = log_probs.new_zeros(log_probs.shape[:-1])
    outcomes = log_probs.shape[-1]
    if outcomes:
        totals = log_probs.detach().to(result_dtype(log_probs)).logsumexp(-1)
        totals = totals.where(is_unnormalised(totals, outcomes), 0)
    of_arguments = Domain("log_probs", log_probs), Domain("rewards", rewards)
    return *of_arguments, Domain(LOG_TOTAL, totals, 0, 0)


def token_domains(advantages: Tensor, response_mask: Tensor) -> tuple[Domain, Domain]:
    """Returns what the arguments of `broadcast_to_tokens` may hold.

    An advantage counts only if its row has a token, and a weight must fit the result's type.
    """
    limit = largest_value(advantages.dtype)
    used = torch.where((response_mask != 0).any(-1), advantages, advantages.new_zeros(()))
    return Domain("advantages", used), Domain("response_mask", response_mask, -limit, limit)


NOTHING_RETAINED = "filter_rates leave every prompt with a weight of 0"
