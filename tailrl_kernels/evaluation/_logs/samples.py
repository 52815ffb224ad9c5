"""Gathers rollouts within the database, so that none of their text reaches Python."""

from typing import Any

import numpy as np

from .reading import Groups


def create(connection: Any) -> None:
    """Makes the table ``samples``, anew.

    A group is the rows with one `step` and `key`. A `reward` is NaN if the rollout has none, and
    NULL if its cell is no number. `filter` and `doc_hash` are lm-evaluation-harness's columns.
    """
    connection.execute(
        """create or replace table samples (
            step bigint, key text, problem text, reward double, filter text, doc_hash text
        )"""
    )


def _inverse(permutation: np.ndarray) -> np.ndarray:
    """Returns the order that sorts a permutation."""
    order = np.empty_like(permutation)
    order[permutation] = np.arange(len(permutation))
    return order


def groups(connection: Any) -> Groups:
    """Returns the samples, with their groups numbered in the order in which they first occur."""
    connection.execute(
        """create or replace table groups as
        select step, key, min(problem) as problem, min(rowid) as first
        from samples group by step, key"""
    )
    rollouts = connection.execute(
        "select samples.rowid as place, first, reward from samples join groups using (step, key)"
    ).fetchnumpy()
    by_group = connection.execute(
        "select first, step, coalesce(problem, key) as problem from groups"
    ).fetchnumpy()

    # The database returns rows in any order. NumPy restores it faster than a sort would.
    is_first = np.zeros(len(rollouts["place"]), dtype=bool)
    is_first[by_group["first"]] = True
    number_at = is_first.cumsum() - 1
    order = _inverse(rollouts["place"])
    group_order = _inverse(number_at[by_group["first"]])
    return Groups(
        rewards=rollouts["reward"][order],
        numbers=number_at[rollouts["first"][order]],
        steps=by_group["step"][group_order],
        problems=by_group["problem"][group_order].tolist(),
    )


def bad_reward(row: int, cell: str | None, column: str) -> ValueError:
    """Returns the error for a cell that is no reward."""
    if cell is None:
        return ValueError(
            f"row {row} has no value for {column!r}. Remove a sample that is missing, and give a "
            "failure its reward"
        )
    advice = "expected a finite number without a mark for thousands, such as 0.5, or true or false"
    if cell.startswith("{"):
        advice = (
            f"for a key within it, name {f'{column}.KEY'!r}. If pandas wrote the file, use "
            "to_json(orient='records')"
        )
    return ValueError(f"row {row} has {cell!r:.60} as its {column!r}; {advice}")
