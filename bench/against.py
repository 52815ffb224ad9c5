"""Times the CPU kernels beside those of an earlier commit, which it builds first."""

import argparse
import importlib
import json
import multiprocessing
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pybind11
import torch

from . import report
from .timing import time_in_turn

_SECTIONS = ("dense", "layouts", "ids", "cliffs", "backward", "estimators")
_worker: dict[str, Any] = {}  # The state of a process that has loaded one of the two builds.


def _build(commit: str) -> Path:
    folder = Path("build/against", commit).absolute()
    if not list(folder.glob("tailrl_kernels/_C*.so")):
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.run(["git", "archive", commit], check=True, stdout=subprocess.PIPE)
        subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder / "tailrl_kernels",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        defined = [f"-D{name}={value}" for name, value in options.items()]
        for arguments in (["-GNinja", "-B", "cmake", *defined], ["--build", "cmake"]):
            subprocess.run(["cmake", *arguments], cwd=folder, check=True, stdout=sys.stderr)
    return folder


def _load(folder: Path, size: int, threads: int) -> None:
    sys.path.insert(0, str(folder))
    cases = importlib.import_module("bench.cases")
    if not Path(cases.tk.__file__).is_relative_to(folder):
        raise RuntimeError(f"{cases.tk.__file__} was imported in place of the build in {folder}")

    def calls() -> Iterator[tuple[str, str, Any]]:
        for section in _SECTIONS:
            torch.manual_seed(0)
            for case in cases.SECTIONS[section](size, "cpu"):
                yield section, case.name, case.calls["ids" if section == "ids" else cases.OURS]

    torch.set_num_threads(threads)
    _worker["calls"] = calls()


def _next_case() -> tuple[str, str, float] | None:
    """Its section, its name, and the norm of its result."""
    if (found := next(_worker["calls"], None)) is None:
        return None
    section, name, _worker["call"] = found
    return section, name, _worker["call"]().double().norm().item()


def _time() -> float:
    return time_in_turn({"": _worker["call"]}, "cpu", 1)[""]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.against", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--log2-size", type=int, default=24)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path("build/against.json"))
    arguments = parser.parse_args()
    size, context = 1 << arguments.log2_size, multiprocessing.get_context("spawn")
    # Each build has a process, since both register the same ops. The two take turns.
    builds = {
        name: ProcessPoolExecutor(1, context, _load, (folder, size, arguments.threads))
        for name, folder in (("now", Path.cwd()), (arguments.commit, _build(arguments.commit)))
    }
    rows: list[dict[str, Any]] = []
    while True:
        own, other = (build.submit(_next_case).result() for build in builds.values())
        if own is None or other is None:
            break
        if not abs(own[2] - other[2]) <= 1e-5 * other[2]:
            raise RuntimeError(f"the two builds' results differ: {own} and {other}")
        turns = [
            {name: build.submit(_time).result() for name, build in builds.items()}
            for _ in range(arguments.rounds)
        ]
        seconds = {name: min(turn[name] for turn in turns) for name in builds}
        row = {"section": own[0], "case": own[1], "seconds": seconds}
        rows.append(row | {"work": {}, "bytes": {}})
    for build in builds.values():
        build.shutdown()
    torch.set_num_threads(arguments.threads)
    results = {"hardware": report.hardware("cpu"), "size": size, "rows": rows}
    print(report.tables(results))
    arguments.out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
