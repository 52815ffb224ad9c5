"""Measures texts with a local model, which reads once what several of them start with.

The texts form a tree: what all share, such as a system prompt; then each prompt; each reasoning;
and each reference. It is walked depth first, a batch at a time, so that no more than one batch of
keys and values is kept for each of those levels.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from ._models import CausalModel
from ._past import Past
from ._scored import Scored

_LEVELS = 3
# Sharing costs a pass and a cache, so it must save this many tokens, and this share of them.
_LEAST_TOKENS_SAVED = 32
_LEAST_SHARE_SAVED = 0.1


class _Node(NamedTuple):
    """Tokens for the model to read, from the start of the prompt.

    They are the input for one `text`, or else what the `children` start with.
    """

    tokens: Sequence[int]
    text: Scored | None = None
    children: Sequence["_Node"] = ()


class _Row(NamedTuple):
    """A node, and where its first `known` tokens are: in which row of its parent's batch."""

    node: _Node
    known: int = 0
    parent: int = 0

    @property
    def new(self) -> int:
        """How many tokens the model has yet to read."""
        return len(self.node.tokens) - self.known


def _leaves(texts: list[Scored]) -> list[_Node]:
    """Returns a node for each text. Its last token is predicted, and not read."""
    return [_Node(text.ids[:-1], text) for text in texts]


def _common_start(rows: list[tuple[int, ...]]) -> tuple[int, ...]:
    """Returns the tokens that all rows start with."""
    first, last = min(rows), max(rows)
    differences = (i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return first[: next(differences, len(first))]


def _tree(texts: list[Scored], level: int = 0, known: int = 0) -> list[_Node]:
    """Returns the nodes for texts whose first `known` tokens their parent has."""
    if level == _LEVELS:
        return _leaves(texts)
    groups = defaultdict(list)
    for text in texts:
        groups[text.ids[: (0, *text.shared)[level]]].append(text)
    nodes = []
    for group in groups.values():
        # The token before a reference predicts it, so each text reads that itself.
        prefix = _common_start([text.ids[: text.reference[0] - 1] for text in group])
        saved = (len(prefix) - known) * (len(group) - 1)
        unshared = sum(len(text.ids) - known for text in group)
        if saved >= max(_LEAST_TOKENS_SAVED, _LEAST_SHARE_SAVED * unshared):
            nodes.append(_Node(prefix, children=_tree(group, level + 1, len(prefix))))
        else:
            nodes += _tree(group, level + 1, known)
    return nodes


def _batches(model: CausalModel, rows: list[_Row], batch_size: int) -> Iterator[list[_Row]]:
    """Yields batches of rows that can share a pass, and whose lengths are close."""

    def kind(row: _Row) -> tuple[bool, int, int]:
        unpadded = 0 if model.takes_left_padding else row.known
        return row.node.text is None, model.length_class(len(row.node.tokens)), unpadded

    batch: list[_Row] = []
    for row in sorted(rows, key=lambda row: (kind(row), row.new)):
        longest_past = max(other.known for other in (*batch, row))
        fits = longest_past == 0 or model.can_cache(longest_past + row.new)
        if batch and (len(batch) == batch_size or kind(row) != kind(batch[0]) or not fits):
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _picked(text: Scored, log_probs: Tensor) -> list[float]:
    """Returns the log-probability of each scored token, from a row of all tokens' for each."""
    tokens = [text.ids[i] for i in text.positions]
    picked = log_probs[range(len(tokens)), tokens]
    if text.last_tokens:
        picked[-1] = log_probs[-1, list(text.last_tokens)].logsumexp(0)
    return picked.tolist()


def _walk(
    model: CausalModel, rows: list[_Row], parents: Past | None, batch_size: int
) -> Iterator[tuple[Scored, list[float]]]:
    """Runs rows that continue one batch of parents, and yields the result of each text below."""
    for batch in _batches(model, rows, batch_size):
        tokens = [row.node.tokens for row in batch]
        past = parents and parents.select([r.parent for r in batch], [r.known for r in batch])
        texts = [row.node.text for row in batch if row.node.text is not None]
        if texts:
            wanted = [[i - 1 for i in text.positions] for text in texts]
            log_probs = model.log_probs(tokens, wanted, past).split([*map(len, wanted)])
            yield from zip(texts, map(_picked, texts, log_probs), strict=True)
        else:
            past = past or Past([0] * len(batch))
            model.log_probs(tokens, [[len(tokens[0]) - 1]], past)  # A head needs one position.
            children = [
                _Row(child, known=len(row.node.tokens), parent=i)
                for i, row in enumerate(batch)
                for child in row.node.children
            ]
            yield from _walk(model, children, past, batch_size)


def measure_with(model: CausalModel, batch_size: int, texts: list[Scored]) -> list[list[float]]:
    """Returns the log-probabilities of each text's scored tokens. The model is `evaluating`."""
    sharing = [text for text in texts if model.can_cache(len(text.ids) - 1)]
    alone = [text for text in texts if not model.can_cache(len(text.ids) - 1)]
    rows = [_Row(node) for node in (*_tree(sharing), *_leaves(alone))]
    results = dict(_walk(model, rows, None, batch_size))
    return [results[text] for text in texts]
