"""Tunes each method on the validation split, then runs it with fresh seeds on the test split."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from tqdm import tqdm

from .journal import run_and_save
from .training import WITH_BONUS, Setting

SEARCH_SEED = 100_000
_REFINEMENT = 1.7

Split = Literal["train", "validation", "test"]
Scores = dict[str, Any]
Key = TypeVar("Key")


class Trial(NamedTuple):
    """One training run. `condition` is whatever else the experiment varies."""

    condition: Any
    setting: Setting
    seed: int
    steps: int
    split: Split
    quick: bool

    def checkpoints(self, count: int) -> list[int]:
        """The steps after which it is scored. Tuning reads the last alone."""
        count = count if self.split == "test" else 1
        return sorted({-(-self.steps * i // count) for i in range(1, count + 1)})


class Entrant(NamedTuple):
    """A method under one condition. The first k or bonus is used while the rate is searched for."""

    condition: Any
    method: str
    ks: tuple[int, int, int] = (4, 2, 8)
    bonuses: tuple[float, float, float] = (0.03, 0.01, 0.06)

    def coarse(self, rates: Sequence[float]) -> list[Setting]:
        k = self.ks[0] if self.method in ("PKPO", "best_of") else None
        bonus = self.bonuses[0] if self.method in WITH_BONUS else None
        return [Setting(self.method, rate, k, bonus) for rate in rates]

    def refined(self, best: Setting, refinements: int) -> list[Setting]:
        """Two trials beside the best. The first two go to k or the bonus, if there is one."""
        if refinements == 0 and best.k is not None:
            return [best._replace(k=k) for k in self.ks[1:]]
        if refinements == 0 and best.bonus is not None:
            return [best._replace(bonus=bonus) for bonus in self.bonuses[1:]]
        of_the_rate = refinements - (best.k is not None or best.bonus is not None)
        factor = _REFINEMENT ** (0.5**of_the_rate)
        rates = (best.rate / factor, best.rate * factor)
        return [best._replace(rate=float(f"{rate:.2g}")) for rate in rates]


@dataclass
class Lab:
    """`known` holds trials that are not run again, by their condition, setting and seed."""

    steps: int
    seeds: int
    quick: bool
    pool: ProcessPoolExecutor
    known: Mapping[tuple[Any, Setting, int], Scores] = field(default_factory=dict)
    search_seeds: int = 1  # Tuning goes by the mean of their scores.
    journal: Path | None = None  # A folder in which each trial is saved as it ends.

    def _trial(self, entrant: Entrant, setting: Setting, seed: int) -> Trial:
        split: Split = "validation" if seed >= SEARCH_SEED else "test"
        return Trial(entrant.condition, setting, seed, self.steps, split, self.quick)

    def _run(
        self, title: str, run: Callable[[Trial], Scores], jobs: Mapping[Entrant, Sequence[Trial]]
    ) -> dict[Entrant, list[Scores]]:
        new = {t[:3]: [t] for group in jobs.values() for t in group if t[:3] not in self.known}
        run = partial(run_and_save, self.journal, run) if self.journal else run
        scores = {**self.known, **{key: x for key, (x,) in self.map(title, run, new).items()}}
        return {entrant: [scores[t[:3]] for t in group] for entrant, group in jobs.items()}

    def map(
        self, title: str, function: Callable[[Any], Any], jobs: Mapping[Key, Sequence[Any]]
    ) -> dict[Key, list[Any]]:
        flat = [job for group in jobs.values() for job in group]
        done = iter(list(tqdm(self.pool.map(function, flat), title, len(flat), mininterval=2)))
        return {key: [next(done) for _ in group] for key, group in jobs.items()}

    def validate(
        self, title: str, run: Callable[[Trial], Scores], settings: Mapping[Entrant, list[Setting]]
    ) -> dict[Entrant, dict[Setting, Scores]]:
        count, seeds = self.search_seeds, range(SEARCH_SEED, SEARCH_SEED + self.search_seeds)
        jobs = {
            e: [self._trial(e, s, seed) for s in own for seed in seeds]
            for e, own in settings.items()
        }
        done = self._run(title, run, jobs)
        return {
            e: {s: _mean(done[e][i * count : (i + 1) * count]) for i, s in enumerate(own)}
            for e, own in settings.items()
        }

    def tune(
        self,
        run: Callable[[Trial], Scores],
        entrants: Sequence[Entrant],
        rates: Sequence[float],
        score: str,
        refinements: int = 1,
    ) -> dict[Entrant, dict[str, Any]]:
        """For each entrant, every trial of its search, and the setting with the highest score."""
        coarse = {e: e.coarse(rates[:1] if self.quick else rates) for e in entrants}
        tried = self.validate("Tuning the rate", run, coarse)

        def best(entrant: Entrant) -> Setting:
            return max(tried[entrant], key=lambda setting: tried[entrant][setting][score])

        for done in range(1 if self.quick else refinements):
            beside = {e: e.refined(best(e), done)[: 1 if self.quick else None] for e in entrants}
            for entrant, scores in self.validate("Refining", run, beside).items():
                tried[entrant] |= scores
        return {e: searched(best(e), tried[e]) for e in entrants}

    def test(
        self, run: Callable[[Trial], Scores], settings: Mapping[Entrant, Setting]
    ) -> dict[Entrant, list[Scores]]:
        seeds = range(self.seeds)
        jobs = {e: [self._trial(e, s, seed) for seed in seeds] for e, s in settings.items()}
        return self._run("Final runs", run, jobs)

    def compare(
        self,
        run: Callable[[Trial], Scores],
        entrants: Sequence[Entrant],
        rates: Sequence[float],
        score: str,
        refinements: int = 1,
    ) -> list[dict[str, Any]]:
        """A row for each entrant: its condition, method, setting, search and final runs."""
        tuned = self.tune(run, entrants, rates, score, refinements)
        runs = self.test(run, {e: tuned[e]["setting"] for e in entrants})
        return [row(e, tuned[e], runs[e]) for e in entrants]


def _mean(runs: list[Scores]) -> Scores:
    return runs[0] if len(runs) == 1 else {key: fmean(x[key] for x in runs) for key in runs[0]}


def searched(chosen: Setting, tried: Mapping[Setting, Scores]) -> dict[str, Any]:
    return {"setting": chosen, "search": [[*s[1:], scores] for s, scores in tried.items()]}


def row(entrant: Entrant, tuned: dict[str, Any], runs: list[Scores]) -> dict[str, Any]:
    setting = tuned["setting"]._asdict()
    return {"condition": entrant.condition, **setting, "search": tuned["search"], "runs": runs}


def trials_of(rows: Iterable[dict[str, Any]]) -> dict[tuple[Any, Setting, int], Scores]:
    """The trials that `Lab.compare` made these rows from."""
    known = {}
    for one in rows:
        for *tuned, scores in one["search"]:
            known[one["condition"], Setting(one["method"], *tuned), SEARCH_SEED] = scores
        chosen = Setting(**{name: one[name] for name in Setting._fields if name in one})
        known |= {(one["condition"], chosen, seed): x for seed, x in enumerate(one["runs"])}
    return known


@contextmanager
def open_lab(steps: int, seeds: int, workers: int, quick: bool) -> Iterator[Lab]:
    """Every run has one thread and its own seed, so the number of workers changes no result."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
        yield Lab(steps, seeds, quick, pool)
