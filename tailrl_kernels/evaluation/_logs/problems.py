"""Decides which groups of a step are one problem. The trainer's grouping comes before text."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..._pipeline.grouping import number_ids
from .reading import Groups

_COPIES = (
    "Each row has one rollout, and the set is stored several times over, so the copies of a row "
    "are read as one problem."
)
_KEPT_APART = "Some groups have the same prompt. They count as problems of their own."


def shortened(text: str) -> str:
    """Returns long text as its start and a hash, as the database's macro of this name does."""
    if len(text) <= 48:
        return text
    return f"{text[:20]}... {hashlib.sha256(text.encode()).hexdigest()[:24]}"


def prompt_of(problem: str) -> str:
    """Returns a problem's name without the number that `identified` may have given it."""
    return re.sub(r" #\d+$", "", problem)


def identified(
    groups: Groups,
    notes: list[str],
    rows: Sequence[Any] | None = None,
    contents: Sequence[Hashable] | None = None,
) -> Groups:
    """Returns one step's groups, with a name of its own for each problem, and adds to the notes.

    Groups with equal prompts stay apart, as "prompt", "prompt #2" and so on, since they may differ
    in an image or an environment. There is one exception. If each group is one rollout, and the
    rows repeat in whole copies, the set was stored several times over to get several samples.

    Args:
        groups: Their `problems` are their prompts.
        notes: A list to add to.
        rows: What sorts groups with equal prompts alike in every run, and is equal only for groups
            of one row. By default, their order.
        contents: What is equal only for copies of a row. By default, the prompts.
    """
    prompts = groups.problems
    if len(set(prompts)) == len(prompts):
        return groups
    copies = list(contents or prompts)
    if len(groups.rewards) == len(prompts) and math.gcd(*Counter(copies).values()) > 1:
        notes.append(_COPIES)
        merged = number_ids(copies)
        firsts = np.unique(merged, return_index=True)[1]
        prompts = [prompts[i] for i in firsts]
        groups = Groups(groups.rewards, merged[groups.numbers], groups.steps[firsts], prompts)
        rows = [copies[i] for i in firsts]

    rows = rows or range(len(prompts))
    places: dict[str, dict[Any, int]] = defaultdict(dict)
    for row, prompt in sorted(zip(rows, prompts, strict=True)):
        places[prompt].setdefault(row, len(places[prompt]) + 1)
    if any(len(of_prompt) > 1 for of_prompt in places.values()):
        notes.append(_KEPT_APART)
    names = [
        prompt if places[prompt][row] == 1 else f"{prompt} #{places[prompt][row]}"
        for row, prompt in zip(rows, prompts, strict=True)
    ]
    return groups._replace(problems=names)
