"""Times `read_log` on tables of a million rows, against pandas, and measures its memory.

pandas only loads the table. `read_log` also checks it, and groups its rollouts. Each reader runs in
a new process, whose peak memory above that after its imports is shown.
"""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import duckdb  # noqa: F401 (Its import is not timed.)
import numpy as np
import pandas as pd

from tailrl_kernels.evaluation import read_log

from .report import markdown

ROWS, SAMPLES, STEPS = 1_000_000, 16, 10
PANDAS: dict[str, Callable[[Path], Any]] = {
    "csv": pd.read_csv,
    "jsonl": partial(pd.read_json, lines=True),
    "parquet": pd.read_parquet,
}


def _save(folder: Path) -> None:
    rows = np.arange(ROWS)
    table = pd.DataFrame(
        {
            "step": rows // (ROWS // STEPS),
            "problem": [f"problem {row % (ROWS // STEPS) // SAMPLES}" for row in rows],
            "completion": [f"The answer is {row}." for row in rows],
            "reward": np.random.default_rng(0).random(ROWS).round(4),
        }
    )
    table.to_csv(folder / "table.csv", index=False)
    table.to_json(folder / "table.jsonl", orient="records", lines=True)
    table.to_parquet(folder / "table.parquet")


def _mebibytes(field: str) -> float:
    """Returns a figure of this process's memory. Linux alone has them."""
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def _measure(read: Callable[[Path], Any], path: Path) -> str:
    """Returns the median of three times, and the peak memory of the first."""
    before = _mebibytes("VmRSS")
    times = []
    peaks = []
    for _ in range(3):
        start = time.perf_counter()
        read(path)
        times.append(time.perf_counter() - start)
        peaks.append(_mebibytes("VmHWM") - before)
    return f"{sorted(times)[1]:.2f} s, {peaks[0]:.0f} MiB"


def main() -> None:
    ours = partial(read_log, reward="reward", group="problem")
    context = multiprocessing.get_context("spawn")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        _save(Path(folder))
        for suffix, theirs in PANDAS.items():
            rows.append([suffix])
            for read in (ours, partial(ours, step="last"), theirs):
                with ProcessPoolExecutor(1, context) as pool:
                    rows[-1].append(
                        pool.submit(_measure, read, Path(folder, f"table.{suffix}")).result()
                    )
    print(
        markdown(["a million rows", "all ten steps", "the last step", "pandas, to load it"], rows)
    )


if __name__ == "__main__":
    main()
