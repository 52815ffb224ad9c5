"""Reference answers, as datasets hold them."""

import math
import warnings
from collections.abc import Callable, Iterable
from decimal import Decimal
from numbers import Rational
from typing import Any

import numpy as np
from torch import Tensor

_ROWS_NAMED = 10


def _text(value: Any) -> str:
    """Empty for a missing value."""
    if isinstance(value, float | np.floating):  # 25.0 is "25", and 1e-05 is "0.00001".
        return np.format_float_positional(value, trim="-") if math.isfinite(value) else ""
    if isinstance(value, bool) or not isinstance(value, str | Rational | Decimal):
        raise TypeError(
            f"each of answers must be text, a number or a list of those, got {value!r:.80}"
        )
    return str(value).strip()


def acceptable(answer: Any) -> list[str]:
    """The distinct texts that one entry of the answer column accepts."""
    if isinstance(answer, Tensor):
        answer = answer.numpy(force=True)
    if isinstance(answer, np.ndarray):
        answer = list(answer.flat)
    given = [x for x in answer if x is not None] if isinstance(answer, list | tuple) else [answer]
    texts = [text for text in dict.fromkeys(map(_text, given)) if text]
    if not texts:
        raise ValueError(
            "answers has a blank entry, which would give every rollout the same reward"
        )
    return texts


def is_usable(answer: Any) -> bool:
    try:
        acceptable(answer)
    except (TypeError, ValueError):
        return False
    return True


def usable_rows(
    answers: Iterable[Any],
    column: str,
    drop: bool,
    drop_setting: str,
    fits: Callable[[int, str], bool] = lambda row, answer: True,
) -> list[int] | None:
    """The rows to keep, or None for all. Without `drop`, a bad row is an error."""
    good, bad = [], []
    for row, answer in enumerate(answers):
        if not is_usable(answer):
            bad.append(f"{row} ({answer!r:.40})")
        elif all(fits(row, text) for text in acceptable(answer)):
            good.append(row)
        else:
            bad.append(f"{row} (too long to score)")
    if not bad:
        return None
    named = ", ".join(bad[:_ROWS_NAMED]) + ", …" * (len(bad) > _ROWS_NAMED)
    found = (
        f"{column} has no usable reference in {len(bad)} of {len(good) + len(bad)} rows: {named}. "
        "A reference is text that is not blank, a finite number, or a list of those"
    )
    if not good:
        raise ValueError(found)
    if not drop:
        raise ValueError(f"{found}. Correct those rows, or drop them with {drop_setting}")
    warnings.warn(f"{found}. Those rows are dropped", stacklevel=2)
    return good
