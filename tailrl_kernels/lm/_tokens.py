"""Reads prompts and replies with a tokenizer, and continues their tokens as running text."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

from ._drafts import Reply
from ._markers import Marker, Span
from ._replies import answers_outside, spans_of_others
from ._thinking import CLOSINGS, thinking
from ._vocabulary import sorted_tokens

Text = str | Sequence[int]
JOIN = 8  # How many tokens before a join can affect how the text after it is split.


class Rollout(NamedTuple):
    """A prompt's tokens, and the reply as text or tokens."""

    prompt: Sequence[int]
    completion: Text = ""
    mask: Sequence[int] | None = None  # For token ids: 0 where a tool or an environment wrote.


class Token(NamedTuple):
    """A token, and the characters that it covers. The tokens of one character's bytes share it."""

    id: int
    start: int
    end: int


def token_ids(name: str, given: Any) -> list[int]:
    """Checks token ids, and returns them as a list."""
    ids = given.tolist() if hasattr(given, "tolist") else given
    kinds = set(map(type, ids)) if isinstance(ids, list | tuple) else {type(ids)}
    if isinstance(ids, Integral) or not all(issubclass(kind, Integral) for kind in kinds):
        raise TypeError(f"each of {name} must be text or token ids, got {given!r:.80}")
    if min(ids, default=0) < 0:
        raise ValueError(f"{name} has the token id {min(ids)}; pad with the tokenizer's pad token")
    return list(ids)


def has_media(prompt: Any) -> bool:
    """Whether a chat has parts other than text."""
    contents = [] if isinstance(prompt, str) else [message.get("content") for message in prompt]
    return any(
        isinstance(part, Mapping) and part.get("type", "text") != "text"
        for content in contents
        if isinstance(content, list)
        for part in content
    )


def _in_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a message with its text as a list of parts.

    Some processors' templates drop a plain string.
    """
    content = message.get("content")
    is_text = isinstance(content, str)
    return {**message, "content": [{"type": "text", "text": content}]} if is_text else message


class ReplyReader:
    """Reads prompts and replies, for one tokenizer and marker.

    Args:
        tokenizer: Or a processor that has one.
        generation_config: The model's, which may name more end tokens than the tokenizer does.
    """

    def __init__(self, tokenizer: Any, marker: Marker, generation_config: Any = None) -> None:
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self.marker = marker
        self._templater = tokenizer if getattr(tokenizer, "chat_template", None) else self.tokenizer
        stops = getattr(generation_config, "eos_token_id", None)
        special = {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        special |= {*self.tokenizer.all_special_ids}
        ends = {*special, *(stops if isinstance(stops, list | tuple) else [stops])} - {None}
        texts = {i: self.decode([i]).strip() for i in ends}
        kept = (*CLOSINGS, marker.opening.strip(), marker.closing.strip())
        dropped = {
            i for i, text in texts.items() if text and not any(k.endswith(text) for k in kept)
        }
        # The longest come first, since one token's text may hold another's.
        self._special_tokens = sorted((texts[i] for i in dropped & special), key=len, reverse=True)
        unknown = {self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id}
        self.end_tokens = dropped - unknown
        self._endings = tuple(texts[i] for i in self.end_tokens)

    @cached_property
    def vocabulary(self) -> list[tuple[str, int]]:
        """Each token's text and id, sorted. It is kept, since a tokenizer is slow to count them."""
        return sorted_tokens(self.tokenizer)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the tokens' text, with its spaces as they are."""
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def decode_after(self, context: Sequence[int], ids: Sequence[int]) -> str:
        """Returns the tokens' text as it reads after `context`.

        On their own, SentencePiece tokens would lose a leading space.
        """
        join = list(context[-JOIN:])
        return self.decode([*join, *ids])[len(self.decode(join)) :]

    def _joins(self, context: Sequence[int]) -> tuple[str, ...]:
        """Returns texts to tokenize a reply after: the context's end, and spares if a token spans
        that.
        """
        return self.decode(context[-JOIN:]), "\n", "0", ""

    def encode_after(self, context: Sequence[int], text: str) -> list[Token]:
        """Returns the tokens of a text that follows `context`.

        On its own, the text might gain a leading space.
        """
        if not self.tokenizer.is_fast:
            raise TypeError("tokenizer must be a fast one, since answers are found by its offsets")
        for before in self._joins(context):
            encoded = self.tokenizer(
                before + text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            offsets = encoded["offset_mapping"]
            first = next(
                (i for i, (_, end) in enumerate(offsets) if end > len(before)), len(offsets)
            )
            if first == len(offsets) or offsets[first][0] >= len(before):
                break  # Or else a token reaches across the join.
        tokens = []
        covered = 0
        for token, (start, end) in zip(encoded["input_ids"][first:], offsets[first:], strict=True):
            # Some tokenizers leave a token's leading space out of its offsets.
            tokens.append(Token(token, min(start - len(before), covered), end - len(before)))
            covered = end - len(before)
        return tokens

    def prompt(self, prompt: Any, template_options: Mapping[str, Any] | None) -> list[int]:
        """Returns the tokens of a prompt, which is text, a chat or token ids."""
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            ids = tokenizer.encode(prompt)
            plain = tokenizer.encode(prompt, add_special_tokens=False)
            if plain[:1] == [tokenizer.bos_token_id]:  # The text came from a chat template.
                return plain
            return ids[:-1] if ids[-1:] == [tokenizer.eos_token_id] != plain[-1:] else ids
        if hasattr(prompt, "__len__") and len(prompt) and isinstance(prompt[0], Mapping):
            if has_media(prompt):
                raise ValueError("a prompt has an image, a video or audio; RLCPR scores text alone")
            options = {**(template_options or {}), "tokenize": False}
            options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
            chat = list(prompt) if self._templater is tokenizer else [*map(_in_parts, prompt)]
            text = self._templater.apply_chat_template(chat, **options)
            return tokenizer.encode(text, add_special_tokens=False)
        return token_ids("prompts", prompt)

    def _masked_spans(self, rollout: Rollout, ids: list[int], mask: Any) -> list[Span]:
        """Returns the spans of a reply's text that a tool or an environment wrote."""
        mask = mask.tolist() if hasattr(mask, "tolist") else mask
        if len(mask) != len(ids):
            raise ValueError("each of completion_masks must have an entry for each token id")
        steps = enumerate(pairwise([True, *map(bool, mask), True]))
        edges = [len(self.decode_after(rollout.prompt, ids[:n])) for n, (a, b) in steps if a != b]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def read(self, rollout: Rollout) -> Reply:
        """Returns a rollout's text, and its answers outside thinking and tools' output."""
        context, given, mask = rollout
        ids = [] if isinstance(given, str) else token_ids("completions", given)
        text = (given if isinstance(given, str) else self.decode_after(context, ids)).rstrip()
        while text.endswith(self._endings):
            text = text.removesuffix(max(filter(text.endswith, self._endings), key=len)).rstrip()
        end, bridge = thinking(self.decode(context), text, self._endings)
        others = spans_of_others(text) if mask is None else self._masked_spans(rollout, ids, mask)
        if not self.marker.closing and self._endings:  # A line also ends with the model's turn.
            turns = re.finditer("|".join(map(re.escape, self._endings)), text)
            others += (found.span() for found in turns)
        answers = answers_outside(text, self.marker, [(0, end), *others], self._special_tokens)
        lead_in = self.marker.lead_in if text[end:] else self.marker.lead_in.lstrip()
        if not bridge and text.endswith("</think>"):
            bridge = "\n\n"
        return Reply(text, answers, lead=bridge + lead_in + self.marker.opening)

    def direct(self, context: Sequence[int]) -> list[int]:
        """Returns the tokens of the prompt, and of a reply that is begun up to the answer."""
        lead = self.read(Rollout(context)).lead.rstrip()  # A space goes with the next token.
        for before in self._joins(context):
            head, whole = (
                self.tokenizer.encode(text, add_special_tokens=False)
                for text in (before, before + lead)
            )
            if whole[: len(head)] == head:
                break
        return [*context, *whole[len(head) :]]
