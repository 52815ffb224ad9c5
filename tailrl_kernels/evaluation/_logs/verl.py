"""Reads verl's dumps of rollouts and of validation."""

from pathlib import Path

import numpy as np

from . import database, files, problems, samples
from .database import Table
from .reading import Groups, Reading, Request

_REWARD = "case when reward is null then 'nan'::double else as_number(reward, '') end"
# A uid is GROUP_ROLLOUT_TURN. A rollout's first turn has its prompt, and its last its reward.
_ADD_SAMPLES = f"""insert into samples by name
    select $step as step, key, arg_min(problem, turn) as problem,
        arg_max_null(reward, turn) as reward
    from (
        select place, reward, problem, if(is_split, parts[-2]::bigint, -place) as rollout,
            if(is_split, parts[-1]::bigint, 0) as turn,
            if(is_split, left(uid, -2 - length(parts[-2] || parts[-1])), coalesce(uid, problem))
                as key
        from (
            select *, len(parts) > 2 and try_cast(parts[-2] as uinteger) is not null
                and try_cast(parts[-1] as uinteger) is not null as is_split
            from (
                select row_number() over () as place, uid, string_split(uid, '_') as parts,
                    shortened(concat(prompt, ' | ', truth), $keeps_text) as problem,
                    {_REWARD} as reward
                from cells
            )
        )
    )
    where not regexp_full_match(key, 'pad[0-9a-f]{{32}}')
    group by key, rollout order by min(place)"""
_NO_GROUPS = "It has no 'uid', so rollouts with the same prompt and ground truth are one problem."


def read(dumps: files.Dumps, request: Request) -> Reading:
    """Reads the dumps. A group is a `uid`, or in the legacy trainer's dumps a prompt."""
    column = request.reward or "score"
    columns = {"prompt": "input", "truth": "gts", "uid": "uid", "reward": column}

    def read_file(step: int, path: Path, notes: list[str]) -> Groups:
        table = Table(connection, path, required=["input", column])
        samples.create(connection)
        table.run(columns, _ADD_SAMPLES, step=step, keeps_text=request.keeps_text)
        if connection.execute("from samples where reward is null limit 1").fetchall():
            row = table.first_row(columns, f"{_REWARD} is null")
            raise samples.bad_reward(row["row"], row["reward"], column)
        groups = samples.groups(connection)

        # verl pads a column with None for another task's rows, but also for failed rollouts.
        counts = groups.counts()
        if ((counts > 0) & (counts < np.bincount(groups.numbers))).any():
            raise ValueError(
                f"a problem has {column!r} for only some of its rollouts, and the others may have "
                "failed. Have the reward function return it for all, or read 'score'"
            )
        if not table.has("uid"):
            notes.append(_NO_GROUPS)
        return problems.identified(groups, notes)

    def read_step(step: int, paths: list[Path], notes: list[str]) -> Groups:
        with files.in_file(paths[0], dumps.root):
            if len(paths) > 1:
                raise ValueError(f"{paths[1].name!r} is of the same step; remove one")
            return read_file(step, paths[0], notes)

    with database.connect() as connection:
        return files.read(dumps, request, f"verl's dumps, with {column!r}", read_step)
