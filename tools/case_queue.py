"""A pytest plug-in with which any number of processes share the test cases, one at a time.

A process claims a case by creating its file in the queue's folder, and later writes the outcome
there. So no process idles while cases are left, and a later run goes on with those that are.

A case that is claimed and never gets an outcome has hung, or killed its process. One that is only
slow is told apart by its progress: if it is still compiling kernels well after the time to stop, it
is put back for the next run.
"""

import hashlib
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import pytest

FAILURE = "FAILURE:"  # Starts each line of a failed test's report.
TIERS = ("common", "compiled", "other")  # In the order in which they run. Two are markers.
# Seconds after the time to stop. Between the two, a case that compiles nothing has time to finish.
_PUT_BACK_AFTER, KILLED_AFTER = 20, 60
_LISTING, _DONE = "cases.json", ("passed", "skipped")


class Case(NamedTuple):
    name: str
    tier: str
    outcome: str
    compile_seconds: float = 0.0


def _file(folder: Path, name: str) -> Path:
    return folder / hashlib.sha256(name.encode()).hexdigest()[:24]


def _write(file: Path, value: Any) -> None:
    draft = file.with_name(f"draft-{time.monotonic_ns()}-{id(value)}")
    draft.write_text(json.dumps(value))
    draft.replace(file)


def read(folder: Path) -> list[Case]:
    """Every case. One "never ended" if its process died in it, or was killed."""
    cases, listing = [], folder / _LISTING
    for name, tier in json.loads(listing.read_text()) if listing.exists() else []:
        file = _file(folder, name)
        found = json.loads(file.read_text() or '["never ended"]') if file.exists() else ["not run"]
        cases.append(Case(name, tier, *found))
    return cases


def reopen(folder: Path) -> None:
    """Before a run: cases that failed or never ended are due again."""
    folder.mkdir(parents=True, exist_ok=True)
    for case in read(folder):
        if case.outcome not in _DONE:
            _file(folder, case.name).unlink(missing_ok=True)


def count(cases: list[Case]) -> dict[str, int]:
    return dict(Counter(case.outcome for case in cases))


def _tier(item: pytest.Item) -> str:
    return next(tier for tier in TIERS if tier == TIERS[-1] or item.get_closest_marker(tier))


def _is_gpu_lost() -> bool:
    """After a bad access, every later case of the process would fail as well."""
    import torch

    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


class _Worker:
    def __init__(self, folder: Path, until: float) -> None:
        self.folder, self.until = folder, until
        self.outcome, self.compile_seconds = "passed", 0.0

    def _on_compilation(self, *, times: Any, **_: Any) -> None:
        self.compile_seconds += times.total / 1e6
        if time.time() > self.until + _PUT_BACK_AFTER:
            self.outcome = "not run"
            pytest.skip("out of time")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self.outcome == "not run":
            return
        if not report.passed and self.outcome != "failed":
            self.outcome = report.outcome
        if report.failed:  # At once, in case the process is killed.
            lines = [report.nodeid, *report.longreprtext.splitlines()]
            print("", *(f"{FAILURE} {line}" for line in lines), sep="\n", flush=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed or session.config.getoption("collectonly"):
            return None
        import triton  # Not before conftest.py has chosen its mode.

        triton.knobs.compilation.listener = self._on_compilation
        only, sample = map(session.config.getoption, ("tier", "sample"))
        tiers = {tier: [item for item in session.items if _tier(item) == tier] for tier in TIERS}
        _write(self.folder / _LISTING, [(i.nodeid, t) for t, own in tiers.items() for i in own])
        for items in [tiers[only]] if only else tiers.values():
            for item in items[:: len(items) // sample + 1] if sample else items:
                if time.time() > self.until or (self._run(item) == "failed" and _is_gpu_lost()):
                    return True
        return True

    def _run(self, item: pytest.Item) -> str | None:
        file = _file(self.folder, item.nodeid)
        try:
            file.touch(exist_ok=False)
        except FileExistsError:
            return None
        self.outcome, self.compile_seconds = "passed", 0.0
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        _write(file, [self.outcome, round(self.compile_seconds, 2)])
        return self.outcome


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--queue", type=Path, required=True, help="the folder that processes share")
    parser.addoption("--until", type=float, default="inf", help="Unix time to start no case after")
    parser.addoption("--tier", choices=TIERS, help="only the cases of this one")
    parser.addoption("--sample", type=int, help="only this many of each tier, evenly spread")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Worker(*map(config.getoption, ("queue", "until"))))
