"""Measures texts with a local model."""

from itertools import groupby, islice

from torch import Tensor

from ._models import CausalModel
from ._scored import Scored


def _picked(text: Scored, log_probs: Tensor) -> list[float]:
    """Returns the log-probability of each scored token, from a row of all tokens' for each."""
    tokens = [text.ids[i] for i in text.positions]
    picked = log_probs[range(len(tokens)), tokens]
    if text.last_tokens:
        picked[-1] = log_probs[-1, list(text.last_tokens)].logsumexp(0)
    return picked.tolist()


def measure_with(model: CausalModel, batch_size: int, texts: list[Scored]) -> list[list[float]]:
    """Returns the log-probabilities of each text's scored tokens. The model is `evaluating`."""
    results = {}
    ordered = sorted(texts, key=lambda text: (len(text.ids), text.ids))
    for _, alike in groupby(ordered, lambda text: model.length_class(len(text.ids) - 1)):
        while batch := list(islice(alike, batch_size)):
            wanted = [[i - 1 for i in text.positions] for text in batch]
            log_probs = model.log_probs([text.ids[:-1] for text in batch], wanted)
            for text, rows in zip(batch, log_probs.split([*map(len, wanted)]), strict=True):
                results[text] = _picked(text, rows)
    return [results[text] for text in texts]
