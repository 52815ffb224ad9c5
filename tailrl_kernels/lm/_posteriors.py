"""A rollout's score, from the log-probabilities of a reference's tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._drafts import Reply, drafts, is_exact_match
from ._references import acceptable
from ._scored import Scored, tokenize
from ._tokens import ReplyReader, Rollout

SCORES = ("mean", "closed", "joint")
DEFAULT_SCORE = "joint"

# Returns, for each text, the log-probability of the token at each of its `positions`.
Measure = Callable[[list[Scored]], list[list[float]]]


class Graded(NamedTuple):
    """What is known of each of B rollouts once its references are scored.

    Attributes:
        posteriors: ``[B]``, in float32.
        log_chances: ``[B]``, in float64: the log-probability of the whole reference, in which no
            wrong token is hidden, whatever the score.
        answered: ``[B]``, whether it has a final answer.
        exact_matches: ``[B]``, whether that equals a reference.
        is_trimmed: ``[B]``, whether its reasoning was trimmed.
        replies: Their texts.
    """

    posteriors: Tensor
    log_chances: Tensor
    answered: Tensor
    exact_matches: Tensor
    is_trimmed: Tensor
    replies: list[str]


def checked_score(name: str, score: Any) -> str:
    """Checks the name of a score."""
    if score not in SCORES:
        raise ValueError(f"{name} must be one of {', '.join(SCORES)}, got {score!r}")
    return score


def _score(score: str, text: Scored, log_probs: list[float]) -> tuple[float, float]:
    """Returns a text's score, and the log-probability of all its scored tokens together."""
    if any(map(math.isnan, log_probs)):
        raise ValueError("the model gave NaN for the log-probability of a reference answer")
    at = {i: min(log_prob, 0.0) for i, log_prob in zip(text.positions, log_probs, strict=True)}
    whole = sum(at.values())
    if score == "joint":
        return math.exp(whole), whole
    chances = [math.exp(at[i]) for i in text.reference]
    chances[-1] *= math.exp(sum(at[i] for i in text.ending))
    return sum(chances) / len(chances), whole


def grade(
    reader: ReplyReader,
    measure: Measure,
    rollouts: Sequence[Rollout],
    answers: Sequence[Any],
    *,
    score: str,
    baseline: bool,
    limit: int | None,
) -> Graded:
    """Scores each rollout's acceptable answers after its reasoning. It gets the best."""

    def texts_of(rollout: Rollout, reply: Reply, references: list[str]) -> list[Scored]:
        return [
            tokenize(reader, rollout, draft, limit=limit, scores_ending=score != "mean")
            for reference in references
            for draft in drafts(reply, reference, reader.marker)
        ]

    # Write each acceptable reference after each reasoning, and for a baseline after none.
    count = len(rollouts)
    accepted = [acceptable(answer, reader.marker) for answer in answers]
    replies = [reader.read(rollout) for rollout in rollouts]
    choices = list(map(texts_of, rollouts, replies, accepted))
    if baseline:
        bare = [Rollout(rollout.prompt) for rollout in rollouts]
        choices += map(texts_of, bare, map(reader.read, bare), accepted)

    # Score each distinct text once.
    distinct = list(dict.fromkeys(text for texts in choices for text in texts))
    measured = zip(distinct, measure(distinct), strict=True)
    scores = {text: _score(score, text, log_probs) for text, log_probs in measured}
    best = [max(scores[text] for text in texts) for texts in choices]
    posteriors, log_chances = torch.tensor(best, dtype=torch.float64).view(-1, 2).T
    if baseline:
        posteriors = (posteriors[:count] - posteriors[count:]).clamp(min=0)

    matches = [
        any(is_exact_match(reply, reference) for reference in references)
        for reply, references in zip(replies, accepted, strict=True)
    ]
    trimmed = [any(text.is_trimmed for text in texts) for texts in choices[:count]]
    return Graded(
        posteriors=posteriors.float(),
        log_chances=log_chances[:count],
        answered=torch.tensor([bool(reply.answers) for reply in replies], dtype=torch.bool),
        exact_matches=torch.tensor(matches, dtype=torch.bool),
        is_trimmed=torch.tensor(trimmed, dtype=torch.bool),
        replies=[reply.text for reply in replies],
    )
