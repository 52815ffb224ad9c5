"""Catches RLCPR runs that would look for answers in the wrong place, or get no signal."""

from collections.abc import Iterable
from typing import Any

from .._core.notices import warn_once
from .._pipeline.batch import Batch
from ..lm._markers import Marker

_STEPS = 3  # In a row, before a warning.
_FAINT = 1e-4  # A posterior of this size gives an advantage that GRPO's epsilon swamps.
_SHOWN_CHARACTERS = 120


def _text(prompt: Any) -> str:
    """Returns a prompt's text, or the contents of its messages."""
    if prompt is None or isinstance(prompt, str):
        return prompt or ""
    return "\n".join(str(message.get("content")) for message in prompt)


def check_prompts_ask_for_a_box(prompts: Iterable[Any], source: str, setting: str) -> None:
    """Refuses the default marker for prompts that do not name it.

    If they asked for another, a wrong answer in a box would beat a right one as asked.

    Args:
        prompts: Text or chats.
        source: Where they are from, for the message.
        setting: How a user sets a marker, with fields for its opening and its closing.
    """
    for row, prompt in enumerate(prompts):
        text = _text(prompt)
        if "boxed" not in text:
            hashes, tags, box = (
                setting.format(opening=opening, closing=closing)
                for opening, closing in (("#### ", ""), ("<answer>", "</answer>"), Marker()[:2])
            )
            raise ValueError(
                f"no marker is set, so answers are read from \\boxed{{}}, but row {row} of "
                f"{source} does not ask for that: it ends in {text[-_SHOWN_CHARACTERS:]!r}. Set "
                f"the marker that the prompts ask for, such as {hashes} or {tags}. If the model "
                f"boxes its answers unasked, set {box}"
            )


class SignalWatch:
    """Warns once if, for several steps, no rollout answers or most posteriors are near 0."""

    def __init__(self, marker_setting: str, score_setting: str) -> None:
        self._marker_setting = marker_setting
        self._score_setting = score_setting
        self._steps_without_answers = 0
        self._faint_steps = 0

    def add(self, batch: Batch, reply: str, marker: Marker, score: str) -> None:
        """Takes a training batch of all ranks, and the text of one of its rollouts."""
        assert batch.answered is not None
        assert batch.log_chances is not None
        self._steps_without_answers = 0 if batch.answered.any() else self._steps_without_answers + 1
        if self._steps_without_answers == _STEPS:
            warn_once(
                f"no rollout has answered in {marker.opening}…{marker.closing} for {_STEPS} steps. "
                f"A reply ends in {reply[-_SHOWN_CHARACTERS:]!r}. If it has an answer in another "
                f"form, set {self._marker_setting}; if it is cut off, allow more tokens",
                "no rollout answers",
            )

        best = batch.grouping.maxima(batch.log_chances, batch.mask)[batch.sizes() > 0].exp()
        is_faint = score == "joint" and bool(batch.answered.any() and best.median() < _FAINT)
        self._faint_steps = self._faint_steps + 1 if is_faint else 0
        if self._faint_steps == _STEPS:
            warn_once(
                f"for {_STEPS} steps, most groups have had no posterior above {_FAINT}, so they "
                "teach almost nothing. If the references are as long as sentences, set "
                f"{self._score_setting} to closed, which averages over their tokens"
            )
