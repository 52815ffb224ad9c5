"""Turns a draft into the tokens that a model is given, and says which of them are scored."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from ._drafts import Draft
from ._markers import Span
from ._thinking import TAGS
from ._tokens import JOIN, ReplyReader, Rollout, Token, token_ids
from ._vocabulary import starting_with


class Scored(NamedTuple):
    """A prompt, a reasoning and a reference, as tokens. The last token is a scored one.

    Attributes:
        ids: All the tokens.
        reference: The positions of the reference's tokens.
        ending: Those of the tokens that end it, unless they are the reference's too.
        last_tokens: Any of these counts as the last token, as `}.` does for `}`. Empty if only
            that token itself counts.
        shared: How many tokens the prompt has, and how many with the reasoning. Other texts may
            start with the same.
        is_trimmed: Whether the reasoning lost tokens to fit the limit.
    """

    ids: tuple[int, ...]
    reference: tuple[int, ...]
    ending: tuple[int, ...] = ()
    last_tokens: tuple[int, ...] = ()
    shared: tuple[int, int] = (0, 0)
    is_trimmed: bool = False

    @property
    def positions(self) -> list[int]:
        """The positions of all scored tokens, in order."""
        return sorted((*self.reference, *self.ending))


class TooLongError(ValueError):
    """A prompt and an answer do not fit even without reasoning."""


def _overlaps(token: Token, spans: Sequence[Span]) -> bool:
    """Whether a token has a character in any of the spans."""
    return any(max(token.start, start) < min(token.end, end) for start, end in spans)


def _with_ending(
    reader: ReplyReader, draft: Draft, tokens: list[Token]
) -> tuple[list[Token], tuple[int, ...]]:
    """Returns the tokens up to the end of the draft's ending, and all that count as the last."""
    end = draft.slots[-1].end
    tokens = [token for token in tokens if token.start < end]
    rest = "\n" if draft.ends_the_reply else draft.text[tokens[-1].start : end]
    alike = starting_with(reader.vocabulary, rest)
    if rest == "\n" and not reader.marker.closing:
        alike |= reader.end_tokens
    if draft.ends_the_reply and alike:
        tokens.append(Token(min(alike), end, end + 1))
    elif draft.ends_the_reply or tokens[-1].id == reader.tokenizer.unk_token_id not in alike:
        raise ValueError(f"the tokenizer has no token for {rest!r}, which ends an answer")
    # A token that holds part of a character's bytes has no text, and stands for itself alone.
    return tokens, tuple(sorted(alike)) if tokens[-1].id in alike else ()


def _as_sampled(
    reader: ReplyReader, rollout: Rollout, draft: Draft, tokens: list[Token]
) -> list[int]:
    """The tokens that the model sampled, up to the last boundary that they share with `tokens`.

    A model may spell a text with other tokens than the tokenizer would, and its own are what it
    reasoned with. From that boundary on, the marker and the answer have those of running text.
    """
    ids = [token.id for token in tokens]
    if isinstance(rollout.completion, str):
        return ids
    sampled = token_ids("completions", rollout.completion)

    def text_of(count: int) -> str:
        return reader.decode_after(rollout.prompt, sampled[:count])

    boundaries = [
        count
        for count in range(1, len(tokens))
        if tokens[count - 1].end <= min(draft.reasoning, tokens[count].start)
    ]
    for count in reversed(boundaries[-JOIN:]):
        if sampled[:count] == ids[:count]:
            break
        text = draft.text[: tokens[count - 1].end]
        kept = bisect_left(range(len(sampled)), len(text), key=lambda n: len(text_of(n)))
        for n in range(kept, kept + 4):  # A character may have a token for each of its bytes.
            if text_of(n) == text != "" and (text_of(n + 1) != text or n >= len(sampled)):
                return sampled[:n] + ids[count:]
    return ids


def _trimmed(draft: Draft, tokens: list[Token], limit: int, prompt: int) -> list[Token]:
    """Drops tokens from the middle of the reasoning, since its end has the conclusion.

    Tags and markers stay.
    """
    needed = [found.span() for found in TAGS.finditer(draft.text)]
    needed += [(slot.start, slot.end + 1) for slot in draft.slots]
    needed.append((draft.reasoning, draft.slots[0].end))
    spare = [i for i, token in enumerate(tokens) if not _overlaps(token, needed)]
    excess = max(prompt + len(tokens) - limit, 0)
    if excess > len(spare):
        raise TooLongError(
            f"a prompt of {prompt} tokens and its answer of {len(tokens) - len(spare)} do not fit "
            f"in {limit} tokens, even without reasoning"
        )
    first = (len(spare) - excess) // 2
    dropped = set(spare[first : first + excess])
    return [token for i, token in enumerate(tokens) if i not in dropped]


def tokenize(
    reader: ReplyReader, rollout: Rollout, draft: Draft, *, limit: int | None, scores_ending: bool
) -> Scored:
    """Returns the rollout's prompt and the draft, in at most `limit` tokens."""
    # Cut the running text's tokens after the last that is scored.
    prompt = rollout.prompt
    references = [slot.reference for slot in draft.slots]
    tokens = reader.encode_after(prompt, draft.text)
    if not any(_overlaps(token, references) for token in reversed(tokens)):
        answer = draft.text[slice(*references[-1])]
        raise ValueError(f"the tokenizer has no token for the answer {answer!r}")
    endings = []
    last_tokens: tuple[int, ...] = ()
    if scores_ending:
        tokens, last_tokens = _with_ending(reader, draft, tokens)
        endings = [(slot.reference[1], slot.end) for slot in draft.slots[:-1]]
        endings.append((references[-1][1], tokens[-1].end))
    else:
        tokens = [token for token in tokens if token.start < references[-1][1]]

    # Take the model's own tokens for the reasoning, unless it has to be trimmed.
    ids = _as_sampled(reader, rollout, draft, tokens)
    is_trimmed = limit is not None and len(prompt) + len(ids) > limit
    if limit is not None and is_trimmed:
        tokens = _trimmed(draft, tokens, limit, len(prompt))
        ids = [token.id for token in tokens]

    # After the reasoning, `ids` and `tokens` agree, so positions are counted back from the end.
    tail = [token for token in tokens if token.end > draft.reasoning]
    first = len(prompt) + len(ids) - len(tail)
    reference = [i for i, token in enumerate(tail, first) if _overlaps(token, references)]
    ending = [i for i, token in enumerate(tail, first) if _overlaps(token, endings)]
    if reference[0] == 0:
        raise ValueError("a prompt is empty, so nothing predicts the answer's first token")
    return Scored(
        ids=(*prompt, *ids),
        reference=tuple(reference),
        ending=tuple(i for i in ending if i not in reference),
        last_tokens=last_tokens,
        shared=(len(prompt), first),
        is_trimmed=is_trimmed,
    )
