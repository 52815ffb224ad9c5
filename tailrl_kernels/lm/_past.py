"""The keys and values of tokens that a model has read, from which any row can be continued."""

from collections.abc import Sequence

import torch
from transformers import DynamicCache

from .._core.notices import warn_once


class Past:
    """A cache for a batch of rows, which a forward pass fills.

    Attributes:
        cache: Every layer keeps all its tokens, even if it attends only to a window.
        padding: For each row, how many places come before its first token.
    """

    def __init__(self, padding: Sequence[int]) -> None:
        self.cache = DynamicCache()
        self.padding = padding

    def select(self, rows: Sequence[int], lengths: Sequence[int]) -> "Past":
        """Returns the first `lengths[i]` tokens of each row `rows[i]`, padded on the left.

        So each row's next token follows its last at once, as a window or a relative position needs.
        """
        if not self.cache.get_seq_length():
            warn_once("the model leaves its cache empty, so it reads shared tokens again each time")
            return Past([0] * len(rows))
        width = max(lengths)
        selected = Past([width - length for length in lengths])
        # The padding repeats a row's first token. It is masked, but must be finite.
        tokens = (torch.arange(width) - torch.tensor(selected.padding)[:, None]).clamp(min=0)
        places = tokens + torch.tensor([self.padding[row] for row in rows])[:, None]
        index = torch.tensor(rows)[:, None], places
        for number, layer in enumerate(self.cache.layers):
            index = index[0].to(layer.keys.device), index[1].to(layer.keys.device)
            keys, values = (
                states.transpose(1, 2)[index].transpose(1, 2)  # [rows, heads, places, size]
                for states in (layer.keys, layer.values)
            )
            selected.cache.update(keys, values, number)
        return selected
