"""Turns prompts, replies and references into the tokens that a model is given."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ._markers import Marked, Marker
from ._replies import Span, own_answer
from ._thinking import CLOSINGS, TAGS, thinking

Text = str | Sequence[int]
_JOIN = 8  # How many tokens before a join can affect how the text after it is split.
_closing_tokens: WeakKeyDictionary[Any, dict[tuple[str, int], list[int]]] = WeakKeyDictionary()


class Rollout(NamedTuple):
    """A prompt's tokens, and the reply as text or tokens."""

    prompt: Sequence[int]
    completion: Text = ""
    mask: Sequence[int] | None = None  # For token ids: 0 where a tool or an environment wrote.


class Scored(NamedTuple):
    """Tokens that end with an answer."""

    ids: tuple[int, ...]
    answer_tokens: int
    is_closed: bool = False  # The answer's last token holds the marker's closing too.
    is_trimmed: bool = False


class TooLongError(ValueError):
    """A prompt and an answer do not fit even without reasoning."""


class _Reply(NamedTuple):
    """A reply, cut where the reference is to be written."""

    reasoning: str  # All that is kept of it.
    lead: str  # From there to the reference, with the marker's opening.
    marked: Marked | None


def _token_ids(name: str, given: Any) -> list[int]:
    """Checks token ids, and returns them as a list."""
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, list | tuple) or not all(isinstance(i, Integral) for i in ids):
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


class AnswerSplicer:
    """Writes references into replies, for one tokenizer and marker.

    Args:
        tokenizer: Or a processor that has one.
        generation_config: The model's, which may name more end tokens than the tokenizer does.
    """

    def __init__(self, tokenizer: Any, marker: Marker, generation_config: Any = None) -> None:
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self.marker = marker
        self._templater = tokenizer if getattr(tokenizer, "chat_template", None) else self.tokenizer
        stops = getattr(generation_config, "eos_token_id", None)
        ends = {*(stops if isinstance(stops, list | tuple) else [stops])}
        ends |= {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        ends = (ends | {*self.tokenizer.all_special_ids}) - {None}
        unknown = {self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id}
        texts = {i: self.decode([i]).strip() for i in ends - unknown}
        kept = (*CLOSINGS, marker.opening.strip(), marker.closing.strip())
        self.end_tokens = {
            i for i, text in texts.items() if text and not any(k.endswith(text) for k in kept)
        }
        self._endings = tuple(texts[i] for i in self.end_tokens)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the tokens' text, with its spaces as they are."""
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def decode_after(self, context: Sequence[int], ids: Sequence[int]) -> str:
        """Returns the tokens' text as it reads after `context`.

        On their own, SentencePiece tokens would lose a leading space.
        """
        join = list(context[-_JOIN:])
        return self.decode([*join, *ids])[len(self.decode(join)) :]

    def _joins(self, context: Sequence[int]) -> tuple[str, ...]:
        """Returns texts to tokenize a reply after: the context's end, and spares if a token spans
        that.
        """
        return self.decode(context[-_JOIN:]), "\n", "0", ""

    def _encode_after(self, context: Sequence[int], text: str) -> list[tuple[int, int, int]]:
        """Returns each token of a text that follows `context`, with its start and its end.

        On its own, the text might gain a leading space.
        """
        if not self.tokenizer.is_fast:
            raise TypeError("tokenizer must be a fast one, since answers are found by its offsets")
        for before in self._joins(context):
            encoded = self.tokenizer(
                before + text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            tokens = [
                (token, start - len(before), end - len(before))
                for token, (start, end) in zip(
                    encoded["input_ids"], encoded["offset_mapping"], strict=True
                )
                if end > len(before)
            ]
            if not tokens or tokens[0][1] >= 0:  # Or else a token reaches across the join.
                break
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
        return _token_ids("prompts", prompt)

    def _spans_of_others(self, rollout: Rollout, ids: list[int], mask: Any) -> list[Span]:
        """Returns the spans of a reply's text that a tool or an environment wrote."""
        mask = mask.tolist() if hasattr(mask, "tolist") else mask
        if len(mask) != len(ids):
            raise ValueError("each of completion_masks must have an entry for each token id")
        steps = enumerate(pairwise([True, *map(bool, mask), True]))
        edges = [len(self.decode_after(rollout.prompt, ids[:n])) for n, (a, b) in steps if a != b]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _read(self, rollout: Rollout) -> _Reply:
        """Splits a reply into the reasoning to keep, and what leads on to the reference."""
        context, given, mask = rollout
        ids = [] if isinstance(given, str) else _token_ids("completions", given)
        text = (given if isinstance(given, str) else self.decode_after(context, ids)).rstrip()
        while text.endswith(self._endings):
            text = text.removesuffix(max(filter(text.endswith, self._endings), key=len)).rstrip()
        end, bridge = thinking(self.decode(context), text, self._endings)
        others = None if mask is None else self._spans_of_others(rollout, ids, mask)
        marked = own_answer(text, end, self.marker, others)
        if marked:
            return _Reply(text[: marked.start], self.marker.opening, marked)
        lead_in = self.marker.lead_in if text[end:] else self.marker.lead_in.lstrip()
        if not bridge and text.endswith("</think>"):
            bridge = "\n\n"
        return _Reply(text, bridge + lead_in + self.marker.opening, None)

    def answer(self, rollout: Rollout) -> str:
        """Returns the rollout's own final answer, or an empty string."""
        marked = self._read(rollout).marked
        return "" if marked is None else marked.answer

    def direct(self, context: Sequence[int]) -> list[int]:
        """Returns the tokens of the prompt, and of a reply that is begun up to the answer."""
        lead = self._read(Rollout(context)).lead.rstrip()  # A space goes with the next token.
        for before in self._joins(context):
            head, whole = (
                self.tokenizer.encode(text, add_special_tokens=False)
                for text in (before, before + lead)
            )
            if whole[: len(head)] == head:
                break
        return [*context, *whole[len(head) :]]

    def with_reference(self, rollout: Rollout, answer: str, limit: int | None) -> Scored:
        """Returns the prompt, the reasoning and the answer, in at most `limit` tokens."""
        context, completion, _ = rollout
        sampled = None if isinstance(completion, str) else _token_ids("completions", completion)
        reasoning, lead, _ = self._read(rollout)
        start = len(reasoning + lead)
        end = start + len(answer)
        tokens = self._encode_after(context, reasoning + lead + answer + self.marker.closing)
        scored = [i for i, (_, a, b) in enumerate(tokens) if a < end and b > start]
        if not scored:
            raise ValueError(f"the tokenizer has no token for the answer {answer!r}")
        tokens = tokens[: scored[-1] + 1]
        count = scored[-1] + 1 - scored[0]
        ids = [token for token, _, _ in tokens]
        if sampled is not None:
            ids = self._with_own_tokens(context, sampled, reasoning, tokens, scored[0])
        is_trimmed = limit is not None and len(context) + len(ids) > limit
        if limit is not None and is_trimmed:
            ids = _trimmed(
                reasoning, tokens, first_scored=scored[0], limit=limit, prompt=len(context)
            )
        if len(context) + len(ids) == count:
            raise ValueError("a prompt is empty, so nothing predicts the answer's first token")
        return Scored((*context, *ids), count, tokens[-1][2] > end, is_trimmed)

    def _with_own_tokens(
        self,
        context: Sequence[int],
        sampled: list[int],
        reasoning: str,
        tokens: list[tuple[int, int, int]],
        first_scored: int,
    ) -> list[int]:
        """The tokens that the model sampled, up to the last boundary that they share with `tokens`.

        A model may spell a text with other tokens than the tokenizer would, and its own are what it
        reasoned with. From that boundary on, the marker and the answer have those of running text.
        """
        ids = [token for token, _, _ in tokens]
        boundaries = [
            i + 1
            for i, (_, _, end) in enumerate(tokens[:first_scored])
            if end <= min(len(reasoning), tokens[i + 1][1])
        ]
        for count in reversed(boundaries[-_JOIN:]):
            if sampled[:count] == ids[:count]:
                break
            text = reasoning[: tokens[count - 1][2]]
            kept = bisect_left(
                range(len(sampled)),
                len(text),
                key=lambda n: len(self.decode_after(context, sampled[:n])),
            )
            for n in range(kept, kept + 4):  # A character may have a token for each of its bytes.
                if self.decode_after(context, sampled[:n]) == text != "" and (
                    self.decode_after(context, sampled[: n + 1]) != text or n >= len(sampled)
                ):
                    return sampled[:n] + ids[count:]
        return ids

    def closing_tokens(self) -> list[int]:
        """Returns the tokens that end an answer: for a brace, `}`, `}.`, `}$` and so on."""
        known = _closing_tokens.setdefault(self.tokenizer, {})
        closing = self.marker.closing or "\n"
        size = len(self.tokenizer)
        if (closing, size) not in known:
            anchor = self.tokenizer.encode("0", add_special_tokens=False)
            skip = len(self.decode(anchor))
            found = set()
            for first in range(0, size, 4096):
                pairs = [[*anchor, i] for i in range(first, min(first + 4096, size))]
                texts = self.tokenizer.backend_tokenizer.decode_batch(pairs, False)
                for i, text in enumerate((text[skip:] for text in texts), first):
                    if text.startswith(closing) or (text.strip() and closing.startswith(text)):
                        found.add(i)
            found |= {token for token, _, _ in self._encode_after(anchor, closing.strip(" "))[:1]}
            known[closing, size] = sorted(found - {self.tokenizer.unk_token_id})
        tokens = sorted({*known[closing, size], *(() if self.marker.closing else self.end_tokens)})
        if not tokens:
            raise ValueError(f"the tokenizer has no token for the marker's closing {closing!r}")
        return tokens


def _trimmed(
    reasoning: str, tokens: list[tuple[int, int, int]], first_scored: int, limit: int, prompt: int
) -> list[int]:
    """Drops tokens from the middle of the reasoning, since its end has the conclusion.

    Tags stay.
    """
    tags = [found.span() for found in TAGS.finditer(reasoning)]
    spare = [
        i
        for i, (_, start, end) in enumerate(tokens[:first_scored])
        if end <= len(reasoning) and not any(start < b and end > a for a, b in tags)
    ]
    excess = max(prompt + len(tokens) - limit, 0)
    if excess > len(spare):
        raise TooLongError(
            f"a prompt of {prompt} tokens and its answer of {len(tokens) - len(spare)} do not fit "
            f"in {limit} tokens, even without reasoning"
        )
    first = (len(spare) - excess) // 2
    dropped = set(spare[first : first + excess])
    return [token for i, (token, _, _) in enumerate(tokens) if i not in dropped]
