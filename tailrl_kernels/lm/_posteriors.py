"""A rollout's score, from the log-probabilities of a reference's tokens."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._models import CausalModel
from ._references import acceptable
from ._tokens import AnswerSplicer, Rollout, Scored

SCORES = ("mean", "closed", "joint")
DEFAULT_SCORE = "closed"


class Measured(NamedTuple):
    """Log-probabilities: of an answer's tokens, and that it ends after them."""

    tokens: list[float]
    end: float


# Given texts and the closing tokens, which are None if the end is not scored.
Measure = Callable[[list[Scored], list[int] | None], list[Measured]]


def checked_score(name: str, score: Any) -> str:
    """Checks the name of a score."""
    if score not in SCORES:
        raise ValueError(f"{name} must be one of {', '.join(SCORES)}, got {score!r}")
    return score


def _score(score: str, text: Scored, measured: Measured) -> float:
    """Turns the log-probabilities of a reference's tokens into its score."""
    if any(map(math.isnan, (*measured.tokens, measured.end))):
        raise ValueError("the model gave NaN for the log-probability of a reference answer")
    chances = [math.exp(min(log_prob, 0.0)) for log_prob in measured.tokens]
    if score != "mean" and not text.is_closed:
        chances[-1] *= math.exp(min(measured.end, 0.0))
    return math.prod(chances) if score == "joint" else sum(chances) / len(chances)


def _texts(splicer: AnswerSplicer, rollout: Rollout, answer: Any) -> list[str]:
    """Returns the spellings of the reference that are scored after this rollout."""
    references = acceptable(answer, splicer.marker)
    padded = [r.padded for r in references if r.padded and r.padded == splicer.answer(rollout)]
    return [reference.text for reference in references] + padded


def posteriors(
    splicer: AnswerSplicer,
    measure: Measure,
    rollouts: Sequence[Rollout],
    answers: Sequence[Any],
    *,
    score: str,
    baseline: bool,
    limit: int | None,
) -> tuple[Tensor, int]:
    """Returns the score of each rollout, and how many had their reasoning trimmed."""
    # Write each acceptable reference after each reasoning, and for a baseline after none.
    accepted = [_texts(splicer, *pair) for pair in zip(rollouts, answers, strict=True)]
    choices = [
        [
            splicer.with_reference(rollout if reasons else Rollout(rollout.prompt), text, limit)
            for text in texts
        ]
        for reasons in ((True, False) if baseline else (True,))
        for rollout, texts in zip(rollouts, accepted, strict=True)
    ]

    # Score each distinct text once. A rollout gets its best.
    distinct = list(dict.fromkeys(text for texts in choices for text in texts))
    measured = measure(distinct, None if score == "mean" else splicer.closing_tokens())
    scores = {text: _score(score, text, m) for text, m in zip(distinct, measured, strict=True)}
    best = torch.tensor(
        [max(map(scores.__getitem__, texts)) for texts in choices], dtype=torch.float64
    )
    count = len(rollouts)
    if baseline:
        best = (best[:count] - best[count:]).clamp(min=0)
    return best.float(), sum(any(text.is_trimmed for text in texts) for texts in choices[:count])


def measure_with(
    model: CausalModel, batch_size: int, texts: list[Scored], closing: list[int] | None
) -> list[Measured]:
    """Measures texts with a local model, in batches of rows whose lengths are close.

    The model must be `evaluating`.
    """
    ends = closing is not None  # The last token is an input only if what follows it is scored.
    results: dict[Scored, Measured] = {}
    ordered = sorted(texts, key=lambda text: (len(text.ids), text.ids))
    for _, alike in groupby(ordered, lambda text: model.length_class(len(text.ids) - 1 + ends)):
        while batch := list(islice(alike, batch_size)):
            counts = [text.answer_tokens + ends for text in batch]
            rows = [text.ids if ends else text.ids[:-1] for text in batch]
            for text, logs in zip(batch, model.log_probs(rows, counts).split(counts), strict=True):
                count = text.answer_tokens
                chosen = logs[range(count), text.ids[-count:]].tolist()
                end = logs[-1, closing].logsumexp(0).item() if ends else 0.0
                results[text] = Measured(chosen, end)
    return [results[text] for text in texts]
