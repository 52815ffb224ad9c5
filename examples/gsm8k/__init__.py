"""GSM8K for TRL: its rows as prompts, and a reward for the configs in this folder."""

import re
from decimal import Decimal
from typing import Any

_INSTRUCTION = "Think step by step, and end with the answer as a number."
_THOUSANDS = re.compile(r"(?<=[0-9])(?:,\\!|\{,\}|\\,|,)(?=[0-9]{3}(?![0-9]))")  # LaTeX's too.
# A hyphen after a word, a number or a bracket is no sign.
_NUMBER = re.compile(
    r"((?<![\w)])[-\N{MINUS SIGN}])?(?:\\?\$)?([0-9]+(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
)


def last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(_THOUSANDS.sub("", text))
    return Decimal("-" * bool(found[-1][0]) + found[-1][1]) if found else None


def as_prompt(row: dict[str, str]) -> dict[str, Any]:
    """The dataset's answer is a worked solution, whose last line is `#### 72`."""
    _, marker, result = row["answer"].rpartition("####")
    if not marker or last_number(result) is None:
        raise ValueError(f"an answer must end with '#### NUMBER', got {row['answer'][-80:]!r}")
    chat = [{"role": "user", "content": f"{row['question']}\n{_INSTRUCTION}"}]
    return {"prompt": chat, "answer": result.strip()}


def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """1 if the last number in the reply is the answer, or else 0."""
    pairs = zip(completions, answer, strict=True)
    return [float(last_number(chat[-1]["content"]) == last_number(right)) for chat, right in pairs]
