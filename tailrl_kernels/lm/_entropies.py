"""The entropy of a direct answer. It decodes by itself, so no setting of `generate` affects it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.collectives import device_for, gather
from ._markers import answer_length
from ._models import CausalModel
from ._past import Past
from ._tokens import ReplyReader

# The default batch. It is smaller than a step of training, which also keeps its activations.
_MOST_ROWS = 64
_MOST_TOKENS = 8192


class _Answer:
    """An answer that is being decoded, with the entropy of each of its tokens."""

    def __init__(self, reader: ReplyReader, context: list[int]) -> None:
        self._reader = reader
        self._context = context
        self.tokens: list[int] = []
        self._entropies: list[float] = []
        self._texts = [""]  # The answer so far, before each token.
        self.is_over = False

    def add(self, token: int, entropy: float) -> None:
        """Appends a token, and ends the answer if that closes the marker or the reply."""
        self.tokens.append(token)
        if self.is_over:
            return
        self._entropies.append(entropy)
        text = self._reader.decode_after(self._context, self.tokens)
        length = answer_length(text, self._reader.marker)
        if token in self._reader.end_tokens:
            del self._entropies[max(len(self._entropies) - 1, 1) :]
            self.is_over = True
        elif length is not None:
            # A token counts unless the answer was whole before it, and the first always does. By
            # text, not by length, since a character has its length before it has all its bytes.
            count = sum(not before.startswith(text[:length]) for before in self._texts)
            del self._entropies[max(count, 1) :]
            self.is_over = True
        self._texts.append(text)

    def mean_entropy(self) -> float:
        """Returns the mean over the answer's tokens."""
        return sum(self._entropies) / len(self._entropies)


def _decode(
    model: CausalModel, reader: ReplyReader, rows: list[list[int]], most: int
) -> list[float]:
    """Continues a batch of rows greedily, by up to `most` tokens. Returns their entropies."""
    lengths = [len(row) for row in rows]
    if model.context_length is not None:
        most = min(most, model.context_length - max(lengths) + 1)
    answers = [_Answer(reader, row) for row in rows]
    past = Past([0] * len(rows)) if model.can_cache(max(lengths) + most - 1) else None
    for step in range(most):
        if step == 1 and past is not None and min(lengths) < max(lengths):
            past = past.select(range(len(rows)), lengths)  # It moves the padding to the left.
        texts = [row + answer.tokens for row, answer in zip(rows, answers, strict=True)]
        log_probs = model.log_probs(texts, [[len(text) - 1] for text in texts], past)
        entropies = torch.special.entr(log_probs.exp()).sum(-1).tolist()
        tokens = log_probs.argmax(-1).tolist()
        for answer, token, entropy in zip(answers, tokens, entropies, strict=True):
            answer.add(token, entropy)
        if all(answer.is_over for answer in answers):
            break
    return [answer.mean_entropy() for answer in answers]


def in_batches(
    model: CausalModel,
    reader: ReplyReader,
    rows: Sequence[list[int]],
    indices: Sequence[int],
    batch_size: int | None,
    max_new_tokens: int,
) -> Iterator[dict[int, float]]:
    """Yields the entropies of each batch, by index. `indices` has the shortest row first.

    The rows of a batch have one length, unless the model can continue them from padded ones.
    """

    def has_room(batch: list[int], length: int) -> bool:
        longest = length + max_new_tokens - 1
        can_pad = model.takes_left_padding and model.can_cache(longest)
        if length != len(rows[batch[0]]) and not can_pad:
            return False
        return len(batch) < (batch_size or min(_MOST_ROWS, _MOST_TOKENS // longest))

    batches: list[list[int]] = []
    for i in indices:
        if not batches or not has_room(batches[-1], len(rows[i])):
            batches.append([])
        batches[-1].append(i)
    for batch in batches:
        entropies = _decode(model, reader, [rows[i] for i in batch], max_new_tokens)
        yield dict(zip(batch, entropies, strict=True))


class Sharing:
    """Divides the prompts among the ranks, but only if all have the same."""

    def __init__(self, is_on: bool, group: dist.ProcessGroup | None, model: CausalModel) -> None:
        self._is_due = is_on and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if self._is_due else 0
        if self.rank < 0:
            raise ValueError("this rank is not in process_group")
        self._group = group
        self._is_divided = False
        self._device = device_for(group, model.device) if self._is_due else None

    def __enter__(self) -> "Sharing":
        return self

    def __exit__(self, *_: Any) -> None:
        self._compare("bad input")  # If it came before `divide`, in which the others wait.

    def _compare(self, *job: Any) -> None:
        """Finds out whether all ranks have the same job. Only its first call does anything."""
        if self._is_due:
            digest = list(hashlib.sha256(json.dumps(job, default=int).encode()).digest())
            digests = gather(torch.tensor(digest, device=self._device), self._group)
            self._is_due = False
            self._is_divided = bool((digests == digests[0]).all())

    def divide(self, rows: list[list[int]], *options: Any) -> list[int]:
        """Returns the indices of this rank's rows, shortest first."""
        self._compare(rows, options)
        ordered = sorted(range(len(rows)), key=lambda i: len(rows[i]))
        ranks = dist.get_world_size(self._group) if self._is_divided else 1
        return ordered[self.rank % ranks :: ranks]

    def join(self, found: list[float]) -> Tensor:
        """Returns all entropies, given this rank's with zeros for the rest."""
        entropies = torch.tensor(found, dtype=torch.float32, device=self._device)
        if self._is_divided:
            dist.all_reduce(entropies, group=self._group)
        return entropies
