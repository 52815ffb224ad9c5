"""Reads CSV, JSON, JSON Lines and Parquet files through DuckDB.

Every cell comes as text, or as JSON if it is nested, so that one rule turns it into a number or an
id, whatever its file's format. Names of files and columns are only ever parameters of a query.
"""

import glob
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..._core.limits import LONGEST_ROW
from .reading import listed

_FORMATS = {
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
}
_MOST_THREADS = 4  # Each holds a buffer for the longest row.
_SAMPLED_ROWS = 2048  # Of a JSON file, to learn its keys.

# Left to itself, DuckDB may take a row that starts with # for a comment, and quotes for text.
_CSV = f"""all_varchar = true, quote = '"', escape = '"', comment = '',
    max_line_size = {LONGEST_ROW}, buffer_size = {LONGEST_ROW}"""
# It finds the separator and the header, and is first shown the first line alone. Where rows differ
# in length, it would take a later row for the header, and skip all before.
_CSV_SEARCHES = (
    "header = true, sample_size = 1, ignore_errors = true",
    "header = true",
)
_CSV_ROWS = f"""read_csv($path, {_CSV}, auto_detect = false, hive_partitioning = false,
    delim = $delimiter, skip = $skip, columns = $columns"""
_JSON_ROWS = f"""read_json_objects($path, maximum_object_size = {LONGEST_ROW},
    hive_partitioning = false)"""
_PARQUET_ROWS = "read_parquet($path, hive_partitioning = false)"

# as_number is NULL for what is no finite number, and for 1,000 or 1.000 where the mark may separate
# thousands. as_id drops the ".0" that pandas gives whole numbers, and the differences in how a chat
# is stored. shortened hashes long text.
_MACROS = r"""
create macro as_number(cell, thousands) as case
    when regexp_full_match(cell, '\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*')
        and contains(thousands, left(right(trim(cell), 4), 1)) then null
    when isfinite(try_cast(cell as double)) then cell::double
    when lower(trim(cell)) = 'true' then 1
    when lower(trim(cell)) = 'false' then 0
    when isfinite(try_cast(replace(cell, ',', '.') as double)) then replace(cell, ',', '.')::double
end;
create macro as_id(cell) as case
    when ends_with(cell, '.0') then regexp_replace(trim(cell), '^(-?\d+)\.0$', '\1')
    when starts_with(cell, '[') or starts_with(cell, '{') then in_one_spelling(trim(cell))
    else trim(cell)
end;
create macro shortened(id, keeps_text) as case
    when keeps_text or length(id) <= 48 then id
    else left(id, 20) || '... ' || left(sha256(id), 24)
end;
"""

# What DuckDB's messages mean. They run to many lines, and advise options that users do not have.
_CAUSES = {
    r"not utf-8 encoded|UTF-(?:16|32) encoding|invalid UTF-8": "it is not UTF-8; save it as that",
    r"Maximum line size|maximum_object_size": f"a row is longer than {LONGEST_ROW >> 20} MiB",
    r"on Line: (\d+)\n.*unterminated quote": "a quote in line {0} is not closed",
    r"on Line: (\d+)\n.*Columns: (\d+) Found: (\d+)": "line {0} has {2} cells, and the header {1}",
    r"Error when sniffing|state machine": (
        "a quote is not closed, or it has two kinds of line end outside quotes, such as LF and CRLF"
    ),
    # Its count of lines and records is one too high.
    r"Malformed JSON .*in (line|record)\S* (\d+): (.*?)\.": (
        "its JSON is damaged or cut short before {0} {1}: {2}"
    ),
    r"end of GZIP": "it is cut short",
    r"No magic bytes|too small to be a Parquet": "it is cut short, or is not Parquet",
}


class UnreadableError(ValueError):
    """A file is no table: it is damaged, cut short or empty."""


class NoColumnError(ValueError):
    """A table lacks a column."""


def unpacked(path: Path) -> Path:
    """Returns a path without gzip's suffix."""
    return path.with_suffix("") if path.suffix == ".gz" else path


def format_of(path: Path) -> str | None:
    """Returns "csv", "json" or "parquet" by a file's name, or None if it is none of them."""
    return _FORMATS.get(unpacked(path).suffix.lower())


@lru_cache(maxsize=64)  # A problem's samples tend to follow each other.
def _in_one_spelling(text: str) -> str:
    """Returns JSON with its keys sorted, and without the nulls that Parquet adds to objects."""
    try:
        value = json.loads(
            text, object_hook=lambda fields: {key: x for key, x in fields.items() if x is not None}
        )
    except ValueError:  # It is text that starts with a bracket.
        return text
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


@contextmanager
def connect() -> Iterator[Any]:
    """Opens a database in memory, which downloads nothing and writes no file."""
    try:
        import duckdb
    except ImportError as error:
        raise ImportError("this log needs DuckDB: pip install 'tailrl-kernels[logs]'") from error
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "enable_external_file_cache": False,
        "temp_directory": "",
        "threads": min(os.cpu_count() or 1, _MOST_THREADS),
    }
    with duckdb.connect(config=settings) as connection:
        connection.create_function("in_one_spelling", _in_one_spelling, ["VARCHAR"], "VARCHAR")
        connection.execute(f"set enable_progress_bar = false; {_MACROS}")
        try:
            yield connection
        except RuntimeError as error:
            if str(error) != "Query interrupted":  # DuckDB's word for a Ctrl-C during a query.
                raise
            connection.interrupt()  # Its other threads may still be at work.
            raise KeyboardInterrupt from None


@contextmanager
def _errors_explained() -> Iterator[None]:
    """Turns DuckDB's errors on a file into one line with the cause."""
    import duckdb

    try:
        yield
    except duckdb.OutOfMemoryException:
        raise MemoryError from None
    except duckdb.Error as error:
        for pattern, cause in _CAUSES.items():
            found = re.search(pattern, str(error), re.DOTALL)
            if found:
                raise UnreadableError(cause.format(*found.groups())) from None
        raise UnreadableError(f"it cannot be read: {str(error).splitlines()[0]:.200}") from None


def _pointer(keys: Sequence[str]) -> str:
    """Returns the JSON pointer to a nested key."""
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in keys)


class Table:
    """One file's rows.

    Args:
        connection: From `connect`.
        path: The file.
        required: The columns that it must have.
        constants: Further columns that have one value, as a partition's folders name them.

    Attributes:
        columns: The names of the file's columns.
        types: For Parquet, each column's type.
        skipped_lines: The lines above a CSV file's header.
        thousands: The mark that may separate thousands, so that ``1,000`` is ambiguous.
    """

    def __init__(
        self,
        connection: Any,
        path: Path,
        required: Sequence[str] = (),
        constants: Mapping[str, str] | None = None,
    ) -> None:
        self._connection = connection
        self._format = format_of(path)
        self._constants = dict(constants or {})
        self._parameters: dict[str, Any] = {"path": glob.escape(str(path.absolute()))}
        self.columns: list[str] = []
        self.types: list[str] = []
        self.skipped_lines = 0
        self.thousands = ","
        if self._format is None:
            raise ValueError(f"a table's name must end with one of {', '.join(_FORMATS)}")
        if path.stat().st_size == 0:
            raise UnreadableError("it is empty")
        if self._format == "csv":
            self._find_csv_header(required)
        else:
            self.columns = (
                self._json_columns() if self._format == "json" else self._parquet_columns()
            )

        missing = [name for name in required if not self.has(name)]
        if missing:
            only = listed(map("{!r:.60}".format, self.columns), 12)
            advice = ". The first row must name the columns" if self._format == "csv" else ""
            raise NoColumnError(f"there is no column {missing[0]!r}, only [{only}]{advice}")

    def _fetch(self, query: str, parameters: Mapping[str, Any] | None = None) -> list[Any]:
        with _errors_explained():
            return self._connection.execute(query, parameters or self._parameters).fetchall()

    def _find_csv_header(self, required: Sequence[str]) -> None:
        """Takes the first header that DuckDB finds which has the columns, or else the last."""
        path_alone = self._parameters
        for options in _CSV_SEARCHES:
            search = f"sniff_csv($path, {_CSV}, {options})"
            ((delimiter, self.skipped_lines, columns),) = self._fetch(
                f"select Delimiter, SkipRows, Columns from {search}", path_alone
            )
            self.columns = [column["name"] for column in columns]
            if all(map(self.has, required)):
                break
        self.thousands = "." if delimiter == ";" else ","
        self._parameters = path_alone | {
            "delimiter": delimiter,
            "skip": self.skipped_lines,
            "columns": {f"column{place}": "VARCHAR" for place in range(len(columns))},
        }
        # Read the header as a row too, since DuckDB has renamed any column that is there twice.
        for header in self._fetch(f"from {_CSV_ROWS}, header = false) limit 1"):
            self.columns = [(name or "").strip() for name in header]

    def _json_columns(self) -> list[str]:
        sample = f"select json_keys(json) as keys from {_JSON_ROWS} limit {_SAMPLED_ROWS}"
        kinds = self._fetch(f"select distinct keys from ({sample}) order by all")
        return list(dict.fromkeys(key for (keys,) in kinds for key in keys))

    def _parquet_columns(self) -> list[str]:
        described = self._fetch(f"describe from {_PARQUET_ROWS}")
        self.types = [row[1] for row in described]
        return [row[0] for row in described]

    def _place_of(self, name: str) -> int | None:
        """Returns the position of a column or a constant. Letter case counts only in a tie."""
        names = [*self.columns, *(x for x in self._constants if x not in self.columns)]
        found = [i for i, x in enumerate(names) if x == name]
        found = found or [i for i, x in enumerate(names) if x.casefold() == name.casefold()]
        if len(found) > 1:
            raise ValueError(f"there are two columns named {name!r}")
        return found[0] if found else None

    def _locate(self, name: str) -> tuple[int, list[str]] | None:
        """Returns a column's position, and any keys within it, as in ``metric.acc``."""
        parts = name.split(".")
        for count in range(len(parts), 0, -1):
            place = self._place_of(".".join(parts[:count]))
            if place is not None:
                return place, parts[count:]
        return None

    def has(self, name: str) -> bool:
        """Whether there is such a column."""
        return self._locate(name) is not None

    def is_nested(self, name: str) -> bool:
        """Whether a column of a Parquet file holds lists or objects, which come as JSON."""
        return self._is_nested(self.columns.index(name))

    def _is_nested(self, place: int) -> bool:
        return bool(self.types) and bool(re.search(r"^(STRUCT|MAP|JSON)|\]$", self.types[place]))

    def _cells(self, columns: Mapping[str, str | None]) -> tuple[str, dict[str, Any]]:
        """Returns a query for columns as text, and its parameters."""
        parameters = dict(self._parameters)
        constants = [x for key, x in self._constants.items() if key not in self.columns]
        pointers = []
        selected = []
        for alias, name in columns.items():
            place, keys = (name is not None and self._locate(name)) or (None, [])
            if place is None:
                cell = "null"
            elif place >= len(self.columns):
                parameters[f"{alias}_value"] = constants[place - len(self.columns)]
                cell = f"${alias}_value"
            elif self._format == "json":
                pointers.append(_pointer([self.columns[place], *keys]))
                cell = f"found[{len(pointers)}]"
            else:
                cell = f"to_json(#{place + 1})" if self._is_nested(place) else f"#{place + 1}"
                if keys:
                    parameters[f"{alias}_keys"] = _pointer(keys)
                    cell = f"json_extract_string({cell}, ${alias}_keys)"
            selected.append(f"{cell}::varchar as {alias}")

        if self._format == "json":
            parameters["pointers"] = pointers or ["/"]
            rows = f"(select json_extract_string(json, $pointers) as found from {_JSON_ROWS})"
        elif self._format == "csv":  # Spreadsheets save empty rows as separators alone.
            every = ", ".join(f"#{place + 1}" for place in range(len(self.columns)))
            rows = f"{_CSV_ROWS}, header = true) where coalesce({every}) is not null"
        else:
            rows = _PARQUET_ROWS
        return f"select {', '.join(selected)} from {rows}", parameters

    def stream(
        self, columns: Mapping[str, str | None], query: str, **parameters: Any
    ) -> Iterator[Any]:
        """Runs a query on the relation ``cells``, and yields the result's rows.

        Args:
            columns: For each name that the query uses, the table's column. One that the table lacks
                is NULL.
            query: SQL that has none of a user's text.
            parameters: The values of its ``$names``.
        """
        cells, of_cells = self._cells(columns)
        with _errors_explained():
            result = self._connection.execute(
                f"with cells as ({cells}) {query}", of_cells | parameters
            )
            for rows in iter(lambda: result.fetchmany(1024), []):
                yield from rows

    def run(self, columns: Mapping[str, str | None], query: str, **parameters: Any) -> list[Any]:
        """Does the same as `stream`, but at once."""
        return list(self.stream(columns, query, **parameters))

    def first_row(
        self, columns: Mapping[str, str | None], condition: str, **parameters: Any
    ) -> dict[str, Any]:
        """Returns the cells of the first row that meets a condition, and as "row" its number."""
        numbered = "select *, row_number() over () from cells"
        query = f"from ({numbered}) where {condition} limit 1"
        (row,) = self.run(columns, query, **parameters)
        return dict(zip([*columns, "row"], row, strict=True))
