"""Puts a reference answer into a rollout's text, and finds its tokens."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

Text = str | Sequence[int]


class Marker(NamedTuple):
    """How an answer is marked. `lead_in` comes first where the marker has to be appended."""

    opening: str = "\\boxed{"
    closing: str = "}"
    lead_in: str = "\nThe answer is "

    @classmethod
    def of(cls, given: Any) -> "Marker":
        """From a Marker, its fields by name, or an opening and a closing."""
        try:
            marker = cls(**given) if isinstance(given, Mapping) else cls(*given)
        except TypeError:
            marker = None
        if marker is None or isinstance(given, str) or not all(isinstance(x, str) for x in marker):
            raise TypeError(f"marker must be a Marker(opening, closing, lead_in), got {given!r}")
        if not marker.opening.strip():
            raise ValueError("marker must have an opening that is not blank")
        return marker


class Scored(NamedTuple):
    """Tokens that end with an answer."""

    ids: tuple[int, ...]
    answer_tokens: int


def _token_ids(name: str, given: Any) -> list[int]:
    ids = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(ids, list | tuple) or not all(isinstance(i, Integral) for i in ids):
        raise TypeError(f"each of {name} must be text or token ids, got {given!r:.80}")
    return list(ids)


def prompt_ids(
    tokenizer: Any, prompt: Any, template_options: Mapping[str, Any] | None
) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer.encode(prompt)
    if hasattr(prompt, "__len__") and len(prompt) and isinstance(prompt[0], Mapping):
        options = {"add_generation_prompt": True, **(template_options or {}), "tokenize": False}
        text = tokenizer.apply_chat_template(list(prompt), **options)
        return tokenizer.encode(text, add_special_tokens=False)
    return _token_ids("prompts", prompt)


def _reasoning(tokenizer: Any, completion: Any) -> str:
    """Without the tokens that end and pad it."""
    if not isinstance(completion, str):
        ids = _token_ids("completions", completion)
        completion = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    endings = tuple(filter(None, (tokenizer.eos_token, tokenizer.pad_token)))
    text = completion.rstrip()
    while text.endswith(endings):
        text = text.removesuffix(next(end for end in endings if text.endswith(end))).rstrip()
    return text


def with_reference(
    tokenizer: Any, context: Sequence[int], completion: Text, answer: Any, marker: Marker
) -> Scored:
    """The reply is tokenized whole, so that the answer has the tokens of running text."""
    if isinstance(answer, bool) or not isinstance(answer, str | Integral):
        raise TypeError(f"each of answers must be text or an integer, got {answer!r:.80}")
    if not (answer := str(answer).strip()):
        raise ValueError(
            "answers has a blank entry, which would give every rollout the same reward"
        )
    if not tokenizer.is_fast:
        raise TypeError("tokenizer must be a fast one, since the answer is found by its offsets")
    reasoning = _reasoning(tokenizer, completion)
    before, found, _ = reasoning.rpartition(marker.opening.rstrip())
    if not found:
        before = reasoning + marker.lead_in if reasoning else marker.lead_in.lstrip()
    start = len(before + marker.opening)
    text, end = before + marker.opening + answer + marker.closing, start + len(answer)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    own = [i for i, (a, b) in enumerate(encoded["offset_mapping"]) if a < end and b > start]
    if not own:
        raise ValueError(f"the tokenizer has no token for the answer {answer!r}")
    return Scored((*context, *encoded["input_ids"][: own[-1] + 1]), own[-1] + 1 - own[0])
