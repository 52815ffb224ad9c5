"""The rows of CSV, JSON, JSON Lines and Parquet files, a few at a time."""

import csv
import io
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, TextIO

Row = tuple[str, dict[str, Any]]  # Where it stands in its file, and its values.
Progress = Callable[[int], Any]  # Is told of bytes that were read.

_BLOCK = 2**20
_TITLE_LINES = 50
_TOTALS = "total", "grand total", "sum", "average", "mean"  # A spreadsheet's last row.
_LONGEST_ROW = 2**28  # Characters.


def _lines(file: TextIO, columns: Sequence[str]) -> Iterator[Row]:
    """Yields the rows of a JSON Lines file."""
    for number, line in enumerate(file, 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON: {error.msg}") from None


def _array(file: TextIO, columns: Sequence[str]) -> Iterator[Row]:
    """Yields the rows of a JSON file: an array of objects, or objects one after the other."""
    decode = json.JSONDecoder().raw_decode
    text = ""
    at = 0
    number = 0
    opened = closed = False
    while True:
        while at < len(text) and text[at] in " \t\r\n,[]":
            opened = opened or text[at] == "["
            closed = text[at] == "]" or closed
            at = at + 1
        try:
            row, at = decode(text, at)
        except json.JSONDecodeError as error:
            text = text[at:]
            at = 0
            more = file.read(max(_BLOCK, len(text))) if len(text) < _LONGEST_ROW else ""
            if more:
                text += more
                continue
            if text or opened != closed:
                raise ValueError(
                    f"entry {number + 1} is not JSON, or is cut short: {error.msg}"
                ) from None
            return
        number += 1
        yield f"entry {number}", row


def _header(lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """Finds the first line that has the wanted columns, in any case.

    Returns its number, its separator and its columns' names.
    """
    spelt = {name.casefold(): name for name in ("step", *columns)}
    for (number, line), separator in product(enumerate(lines, 1), ",;\t|"):
        names = [
            x.strip()
            for x in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        ]
        names = [x if x in columns else spelt.get(x.casefold(), x) for x in names]
        if set(columns) <= set(names):
            twice = [name for name in columns if names.count(name) > 1]
            if twice:
                raise ValueError(f"there are two columns named {twice[0]!r}")
            return number, separator, names
    first = lines[0].strip() if lines else ""
    raise ValueError(
        f"no header has the columns {list(columns)} in UTF-8; the first line is {first!r:.120}"
    )


def _separated(file: TextIO, columns: Sequence[str]) -> Iterator[Row]:
    """Yields the rows of a CSV or TSV file."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_ROW))
    start = list(islice(file, _TITLE_LINES))
    above, separator, header = _header(start, columns)
    reader = csv.reader(chain(start[above:], file), delimiter=separator, skipinitialspace=True)
    place = ""
    openings = ["", ""]
    for cells in ([cell.strip() for cell in row] for row in reader):
        if not any(cells) or cells[: len(header)] == header:
            continue
        place = f"line {above + reader.line_num}"
        openings = [openings[1], cells[0].casefold()]
        if any(cells[len(header) :]):
            raise ValueError(f"{place} has {len(cells)} cells, and the header {len(header)}")
        yield place, dict(zip(header, cells + [""] * len(header), strict=False))
    if openings[1] in _TOTALS and openings[0] != openings[1]:
        raise ValueError(f"{place} starts with {openings[1]!r}, so it is no sample. Remove it")


_TEXT = {
    ".jsonl": _lines,
    ".ndjson": _lines,
    ".json": _array,
    ".csv": _separated,
    ".tsv": _separated,
}
SUFFIXES = (*_TEXT, ".parquet")


def _open_parquet(path: Path) -> Any:
    """Opens a Parquet file, or says what to install for that."""
    try:
        from pyarrow import parquet
    except ImportError as error:
        raise ImportError("Parquet needs pyarrow: pip install 'tailrl-kernels[logs]'") from error
    return parquet.ParquetFile(path, pre_buffer=False, buffer_size=_BLOCK)


def numeric_columns(path: Path) -> list[str]:
    """Returns the names of a Parquet file's numeric columns.

    A column of None alone may be one too.
    """
    kinds = ("int", "float", "double", "bool", "null")
    return [f.name for f in _open_parquet(path).schema_arrow if str(f.type).startswith(kinds)]


def _parquet(path: Path, columns: Sequence[str], optional: Sequence[str]) -> Iterator[Row]:
    """Yields the rows of a Parquet file, with only the wanted columns."""
    file = _open_parquet(path)
    known = file.schema_arrow.names
    missing = [name for name in columns if name not in known]
    if missing:
        raise ValueError(f"there is no column {missing[0]!r}, only {known!r:.200}")
    wanted = [name for name in known if name in (*columns, *optional)]
    batches = (batch.to_pylist() for batch in file.iter_batches(1024, columns=wanted))
    return ((f"row {number}", row) for number, row in enumerate(chain.from_iterable(batches), 1))


def rows(
    path: Path, columns: Sequence[str], optional: Sequence[str] = (), progress: Progress = int
) -> Iterator[Row]:
    """Yields the rows of a table in any of the formats, and raises for one that lacks the
    `columns`.
    """
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet(path, columns, optional)
        progress(path.stat().st_size)
        return
    if suffix not in _TEXT:
        raise ValueError(f"a table's name must end with one of {', '.join(SUFFIXES)}")
    with path.open("rb") as raw, io.TextIOWrapper(raw, "utf-8-sig", "surrogateescape", "") as file:
        done = 0
        for number, (place, row) in enumerate(_TEXT[suffix](file, columns)):
            if not isinstance(row, dict):
                raise ValueError(f"{place} must be an object with {list(columns)}, got {row!r:.80}")
            missing = [name for name in columns if name not in row]
            if missing:
                raise ValueError(f"{place} has no {missing[0]!r}, only {list(row)!r:.200}")
            yield place, row
            if number % 256 == 0:
                progress(raw.tell() - done)
                done = raw.tell()
        progress(path.stat().st_size - done)
