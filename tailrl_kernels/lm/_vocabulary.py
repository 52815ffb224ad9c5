"""Looks up a tokenizer's tokens by how their text starts."""

from bisect import bisect_left
from typing import Any
from weakref import WeakKeyDictionary

_TOKENS_AT_ONCE = 4096
_LAST_CHARACTER = chr(0x10FFFF)
_known: WeakKeyDictionary[Any, list[tuple[str, int]]] = WeakKeyDictionary()


def sorted_tokens(tokenizer: Any) -> list[tuple[str, int]]:
    """Returns each token's text and id, sorted. It is made again only if tokens were added."""
    size = len(tokenizer)
    if len(_known.get(tokenizer, ())) != size:
        # After another token, since on its own a SentencePiece token would lose its space.
        anchor = tokenizer.encode("0", add_special_tokens=False)
        decode = tokenizer.backend_tokenizer.decode_batch
        skip = len(decode([anchor], False)[0])
        texts: list[str] = []
        for first in range(0, size, _TOKENS_AT_ONCE):
            pairs = [[*anchor, i] for i in range(first, min(first + _TOKENS_AT_ONCE, size))]
            texts += (text[skip:] for text in decode(pairs, False))
        _known[tokenizer] = sorted(zip(texts, range(size), strict=True))
    return _known[tokenizer]


def starting_with(tokens: list[tuple[str, int]], text: str) -> set[int]:
    """Returns the `sorted_tokens` that start with a text: for a brace, `}`, `}.` and so on."""
    first = bisect_left(tokens, (text,))
    last = bisect_left(tokens, (text + _LAST_CHARACTER,))
    return {token for _, token in tokens[first:last]}
