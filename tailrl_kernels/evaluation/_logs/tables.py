"""Reads a user's table, or a folder of them, by the columns that the user names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from . import database, samples
from .database import NoColumnError, Table, UnreadableError
from .files import in_file, name_within
from .reading import Reading, Request, listed

# lm-evaluation-harness repeats ids in rows that are not samples of one problem.
_ONE_FOR_EACH_PROBLEM = {
    "filter": "so they score one sample in several ways. Choose one: --where filter=VALUE",
    "doc_hash": "so they are different problems. Use --group doc_hash",
}
_STEP = "as_number(step, '.,')"
_IS_BAD_STEP = f"not coalesce({_STEP} % 1 = 0 and abs({_STEP}) < 2**53, false)"
# A cell's rewards as a list. An empty one keeps its row, as a problem without a reward.
_CELLS = """case when starts_with(reward, '[') and reward != '[]'
    then coalesce(try_cast(reward as text[]), [reward]) else [reward] end"""
_REWARD = "case when reward = '[]' then 'nan'::double else as_number(cell, $thousands) end"


class _File:
    """One table, and the queries for the rows that a request selects."""

    def __init__(self, connection: Any, path: Path, root: Path, request: Request) -> None:
        assert request.reward is not None
        self.path = path
        self._request = request
        self._reward = request.reward
        partitions = (name.split("=", 1) for name in path.relative_to(root).parts[:-1])
        self.table = Table(
            connection,
            path,
            required=[request.reward, *request.group, *request.where],
            constants={key: unquote(value) for key, value in partitions},
        )

        # The names that the queries give the columns.
        ids = [name for name in request.group if name.casefold() != "step"]
        self._ids = {f"id{i}": name for i, name in enumerate(ids)}
        self._tested = {f"test{i}": name for i, name in enumerate(request.where)}
        self._columns = {"reward": request.reward, "step": "step", **self._ids, **self._tested}
        self._columns |= {name: name for name in _ONE_FOR_EACH_PROBLEM}
        self._values = {alias: list(request.where[name]) for alias, name in self._tested.items()}
        tests = [f"list_contains([as_id(x) for x in ${y}], as_id({y}))" for y in self._tested]
        self._is_selected = " and ".join(tests) or "true"
        self._step = _STEP if self.table.has("step") else "0"
        self.steps = self._read_steps()

    def _run(self, query: str, **parameters: Any) -> list[Any]:
        return self.table.run(self._columns, query, **self._values, **parameters)

    def _first_row(self, condition: str, **parameters: Any) -> dict[str, Any]:
        condition = f"{self._is_selected} and ({condition})"
        return self.table.first_row(self._columns, condition, **self._values, **parameters)

    def _read_steps(self) -> set[int]:
        """Returns the steps of the selected rows."""
        distinct = f"select distinct step from cells where {self._is_selected}"
        found = self._run(f"select {self._step}, {_IS_BAD_STEP} from ({distinct})")
        if self.table.has("step") and any(is_bad for _, is_bad in found):
            row = self._first_row(_IS_BAD_STEP)
            if (row["step"] or "").startswith("{"):  # As pandas' to_json() writes a column.
                raise samples.bad_reward(row["row"], row["step"], "step")
            raise ValueError(
                f"row {row['row']} has {row['step']!r:.60} as its 'step'; expected a whole number "
                "without a mark for thousands, such as 1000"
            )
        return {int(step) for step, _ in found}

    def values_of(self, name: str) -> list[str]:
        """Returns some of a column's values."""
        query = "select distinct as_id(value) from cells order by all limit 20"
        return [f"{value!r:.60}" for (value,) in self.table.run({"value": name}, query)]

    def add_samples(self, connection: Any, first: int, last: int) -> None:
        """Adds the rollouts from the first step to the last to ``samples``."""
        parts = [f"nullif(nullif(as_id({alias}), ''), 'NaN')" for alias in self._ids]
        problem = " || ' | ' || ".join(parts) or "''"
        is_wanted = f"{self._step} between {first} and {last}"
        self._run(
            f"""insert into samples by name
            select step, key, {_REWARD} as reward, filter, doc_hash from (
                select {self._step} as step, shortened({problem}, $keeps_text) as key, filter,
                    doc_hash, reward, unnest({_CELLS}) as cell
                from cells where {self._is_selected} and {is_wanted}
            )""",
            thousands=self.table.thousands,
            keeps_text=self._request.keeps_text,
        )

        # Name the first row that lacks a number or an id.
        ((lacks_reward, lacks_id),) = connection.execute(
            "select count(*) > count(reward), count(*) > count(key) from samples"
        ).fetchall()
        if lacks_reward:
            is_bad = f"list_bool_or([{_REWARD} is null for cell in {_CELLS}])"
            row = self._first_row(f"{is_wanted} and {is_bad}", thousands=self.table.thousands)
            raise samples.bad_reward(row["row"], row["reward"], self._reward)
        if lacks_id:
            row = self._first_row(f"{is_wanted} and ({problem}) is null")
            names = " or ".join(map(repr, self._ids.values()))
            raise ValueError(f"row {row['row']} has no value for {names}")


def _entries(folder: Path) -> Iterator[Path]:
    """Yields a folder's entries. A partition, such as ``step=5``, is replaced by its own."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and "=" in path.name:
            yield from _entries(path)
        elif not path.name.startswith("."):
            yield path


def _refuse_copies(files: list[_File], root: Path) -> None:
    """Raises if two tables differ only in their format, since each sample would count twice."""
    seen: dict[Path, Path] = {}
    for path in (file.path for file in files):
        first = seen.setdefault(database.unpacked(path).with_suffix(""), path)
        if first != path:
            raise ValueError(
                f"{name_within(first, root)!r} and {name_within(path, root)!r} may be one table in "
                "two formats. Name one of them"
            )


def _open_all(connection: Any, path: Path, request: Request) -> tuple[list[_File], list[str]]:
    """Returns the tables that have the columns, and notes on all that a folder has besides."""
    if path.is_file():
        return [_File(connection, path, path.parent, request)], []
    entries = list(_entries(path))
    tables = dict.fromkeys(x for x in entries if x.is_file() and database.format_of(x))
    others = listed(repr(name_within(x, path)) for x in entries if x not in tables)
    if not tables:
        raise ValueError(f"there is no CSV, JSON or Parquet file, only [{others}]")
    files = []
    faults = []
    for table in request.with_progress(tables):
        try:
            with in_file(table, path):
                files.append(_File(connection, table, path, request))
        except (NoColumnError, UnreadableError) as error:
            faults.append(error)
    if not files:
        raise ValueError("; ".join(map(str, faults[:3])))
    _refuse_copies(files, path)
    notes = [f"Not read: {fault}." for fault in faults]
    return files, notes + ([f"Not read, as they are no tables: {others}."] if others else [])


def _refuse_rows_that_are_no_samples(connection: Any) -> None:
    """Raises if a problem's rows differ in a column that all its samples share."""
    for column, advice in _ONE_FOR_EACH_PROBLEM.items():
        mixed = connection.execute(
            f"""select key, min({column}), max({column}) from samples where {column} is not null
            group by step, key having min({column}) != max({column}) order by key limit 1"""
        ).fetchall()
        for problem, one, other in mixed:
            raise ValueError(
                f"the rows of the problem {problem!r} have both {one!r:.40} and {other!r:.40} as "
                f"their {column!r}, {advice}"
            )


def read(path: Path, request: Request) -> Reading:
    """Reads a table, or a folder of tables. A column named ``step`` is the step of training."""
    if request.reward is None:
        raise ValueError("a table needs its column of rewards too: --reward COLUMN")
    with database.connect() as connection:
        files, notes = _open_all(connection, path, request)
        steps = set().union(*(file.steps for file in files))
        if not steps and request.where:
            values = (f"{x!r} has {listed(files[0].values_of(x), 8)}" for x in request.where)
            raise ValueError(f"--where selects no row: {'; '.join(values)}")
        chosen = request.chosen_steps(steps)
        files = [file for file in files if file.steps.intersection(chosen)]

        samples.create(connection)
        for file in request.with_progress(files):
            with in_file(file.path, path):
                file.add_samples(connection, chosen[0], chosen[-1])
        _refuse_rows_that_are_no_samples(connection)
        groups = samples.groups(connection)

    if len(groups.problems) == 1 and groups.problems[0].startswith("["):
        raise ValueError("its one row has a list for an id. Save a row for each problem or sample")
    notes += [
        f"Not read: all above the header of {file.path.name!r}, which is line "
        f"{file.table.skipped_lines + 1}."
        for file in files
        if file.table.skipped_lines
    ]
    source = f"a table, with {request.reward!r} by {', '.join(map(repr, request.group))}"
    return Reading(source, groups, [file.path for file in files], notes, has_ids=True)
