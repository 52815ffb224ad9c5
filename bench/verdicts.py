"""Simulates how often `compare_runs` tells two policies apart at some k, rightly or not.

A problem's log-odds of success are normal. The peer is Bonferroni's rule on the same samples: a
paired t test at each k, or with several seeds Welch's, at 5% divided by the number of k.
"""

import warnings
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor

import tailrl_kernels as tk
from tailrl_kernels import evaluation

from .report import markdown


class Case(NamedTuple):
    """Two policies on the same problems.

    Attributes:
        problems, samples, seeds: The size of each side's evaluation.
        lead: What a better policy adds to every problem's log-odds.
        seed_spread: The standard deviation of what a seed adds to them.
    """

    problems: int
    samples: int
    lead: float
    seeds: int = 1
    seed_spread: float = 0.0


class Rates(NamedTuple):
    """The share of trials in which each rule calls one policy ahead or behind at some k."""

    ours: float
    bonferroni: float


CASES = {
    "30 problems of 16 samples": Case(30, 16, lead=0.5),
    "500 of 16": Case(500, 16, lead=0.1),
    "1,319 of 256": Case(1319, 256, lead=0.015),
    "500 of 16, three seeds that differ": Case(500, 16, lead=0.7, seeds=3, seed_spread=0.2),
    "500 of 16, three seeds that do not": Case(500, 16, lead=0.15, seeds=3),
}


def _draw(case: Case, lead: float) -> tuple[Tensor, Tensor]:
    """Returns each side's ``[seeds, problems, samples]``."""
    of_problems = 2.5 * torch.randn(case.problems, 1) - 1
    of_seeds = case.seed_spread * torch.randn(2, case.seeds, 1, 1)
    of_seeds[0] += lead
    chances = (of_problems + of_seeds).sigmoid()
    first, second = torch.rand(2, case.seeds, case.problems, case.samples) < chances
    return first, second


def _bonferroni_tells_apart(first: Tensor, second: Tensor, ks: list[int]) -> bool:
    ours, theirs = (tk.best_of_k(x.double(), ks) for x in (first, second))
    if len(ours) == 1:
        test = stats.ttest_rel(ours[0], theirs[0])
    else:
        test = stats.ttest_ind(ours.mean(1), theirs.mean(1), equal_var=False)
    return bool((test.pvalue < 0.05 / len(ks)).any())


def rates(case: Case, lead: float, trials: int) -> Rates:
    """Runs both rules on the same draws, at the default k."""
    ours = bonferroni = 0
    for _ in range(trials):
        first, second = _draw(case, lead)
        result = evaluation.compare_runs(first, second, seeds=True)
        ours += bool(((result.low > 0) | (result.high < 0)).any())
        bonferroni += _bonferroni_tells_apart(first, second, result.k.tolist())
    return Rates(ours / trials, bonferroni / trials)


def main() -> None:
    warnings.filterwarnings("ignore", "Precision loss")  # SciPy's, where no difference varies.
    torch.manual_seed(0)
    rows = []
    for name, case in CASES.items():
        found = (*rates(case, 0, trials=4000), *rates(case, case.lead, trials=4000))
        rows.append([name, *(f"{rate:.1%}" for rate in found)])
    header = ["equal policies told apart", "by Bonferroni", "a better one found", "by Bonferroni"]
    print(markdown(["evaluation", *header], rows))


if __name__ == "__main__":
    main()
