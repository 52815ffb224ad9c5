"""Keeps the tokens of a trainer's latest rollouts, for their lengths and their answers."""

from typing import Any

from torch import Tensor

from ...lm._markers import Marker
from ...lm._tokens import ReplyReader, Rollout
from .._versions import unsupported
from .releases import trl_is_at_least

_HAS_GENERATE = trl_is_at_least("0.24")  # Before, the step generates inline.
_HAS_TOOLS = trl_is_at_least("0.26")
_ROWS_COMPARED = 128


class LatestRollouts:
    """This rank's rollouts of the batch that was generated last.

    Attributes:
        marker: How answers are marked, where a caller names no other way.
        completions: The token ids of each rollout, or None until they are known.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._readers: dict[Marker, ReplyReader] = {}
        self.marker = Marker()
        self.clear()

    def clear(self) -> None:
        """Forgets the last batch."""
        self.completions: list[list[int]] | None = None
        self._prompts: list[Any] = []  # Token ids, or text and chats if TRL hands out no ids.
        self._tool_masks: list[list[int]] | None = None  # 0 where a tool or an environment wrote.

    def keep_generated(self, result: Any) -> None:
        """Takes the token ids from what TRL's `_generate` has returned."""
        if not _HAS_GENERATE:  # Then the method is a subclass's own.
            return
        self._prompts, completions = result[:2]
        masks = result[2] if _HAS_TOOLS else None
        if masks is not None and not (
            isinstance(masks, list) and [*map(len, masks)] == [*map(len, completions)]
        ):
            raise unsupported("trl", "_generate no longer returns the tool masks third")
        self.completions = completions
        self._tool_masks = masks

    def keep_scored(self, prompts: list[Any], completions: list[list[int]]) -> None:
        """Takes what the reward functions are given, under a release that has no `_generate`."""
        if not _HAS_GENERATE:
            self._prompts = prompts
            self.completions = completions

    def reader(self, marker: Marker | None = None) -> ReplyReader:
        """Returns what finds and writes answers with a marker. It is made once."""
        marker = marker or self.marker
        if marker not in self._readers:
            trainer = self._trainer
            model = trainer.accelerator.unwrap_model(trainer.model)
            config = getattr(model, "generation_config", None)
            self._readers[marker] = ReplyReader(trainer.processing_class, marker, config)
        return self._readers[marker]

    def tokens(self) -> list[Rollout]:
        """Returns each rollout's prompt, completion and mask together."""
        completions = self.completions or []
        prompts = self._prompts
        if not _HAS_GENERATE:
            prompts = [self.reader().prompt(prompt, None) for prompt in prompts]
        masks: list[Any] = self._tool_masks or [None] * len(completions)
        return list(map(Rollout, prompts, completions, masks))

    def answered(self, marker: Marker | None = None) -> list[bool]:
        """Whether each rollout has a final answer."""
        reader = self.reader(marker)
        return [bool(reader.read(rollout).answers) for rollout in self.tokens()]

    def are_rows_of(self, padded: Tensor) -> bool:
        """Whether a batch's padded completions are these, in order, by a sample of their tokens."""
        completions = self.completions or []
        if len(padded) != len(completions):
            return False
        sample = range(0, len(completions), 1 + len(completions) // _ROWS_COMPARED)
        rows = [row for row in sample if completions[row]]
        middles = [len(completions[row]) // 2 for row in rows]
        expected = [completions[row][middle] for row, middle in zip(rows, middles, strict=True)]
        if max(middles, default=-1) >= padded.shape[1]:
            return False
        return padded[rows, middles].tolist() == expected

    def lengths(self) -> list[int]:
        """Counts the model's own tokens. The loss's masks lack those of truncated completions."""
        if self._tool_masks is None:
            return list(map(len, self.completions or []))
        return [int(sum(mask)) for mask in self._tool_masks]
