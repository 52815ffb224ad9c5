"""Simulates how often evaluation's 95% band holds the truth. No bounds are given."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import tailrl_kernels as tk
from tailrl_kernels import evaluation

from .report import markdown

SAMPLES, KS = 16, [1, 2, 4, 8, 16]
EASY, HARD = (0.7, 0.3), (0.1, 5.0)  # Of the Beta distribution of a problem's chance.


class Kind(NamedTuple):
    chances: tuple[float, float]
    reward: Callable[[Tensor], Tensor]  # From whether each sample is right.
    is_paired: bool = False


def _with_format(right: Tensor) -> Tensor:
    return torch.where(right, 1, 0.1 * (torch.rand(right.shape) < 0.8))


KINDS = {
    "0/1": Kind(EASY, Tensor.float),
    "0/1, hard problems": Kind(HARD, Tensor.float),
    "1 if right, else 0.1 for the format or 0": Kind(EASY, _with_format),
    "the same, hard problems": Kind(HARD, _with_format),
    "the same, where few problems are ever solved": Kind((0.02, 1.0), _with_format),
    "0/1 less a length penalty, hard": Kind(HARD, lambda x: x.float() - 0.2 * torch.rand(x.shape)),
    "±1, hard": Kind(HARD, lambda right: 2.0 * right - 1),
    "`compare_runs` on equal runs, with the format reward": Kind(EASY, _with_format, True),
}


def _draw(kind: Kind, *shape: int) -> tuple[Tensor, Tensor]:
    """Two runs on the same problems."""
    chances = torch.distributions.Beta(*kind.chances).sample((*shape, 1))
    first, second = kind.reward(torch.rand(2, *shape, SAMPLES) < chances)
    return first, second


def coverage(kind: Kind, problems: int, trials: int) -> Tensor:
    """For each k. The truth is the mean over 200,000 other problems."""
    truth = torch.zeros(len(KS))
    if not kind.is_paired:
        truth = tk.best_of_k(_draw(kind, 200_000)[0].double(), KS).mean(0)
    held = torch.zeros(len(KS))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the rewards .* does not show their range")
        for one, other in zip(*_draw(kind, trials, problems), strict=True):
            band = (
                evaluation.compare_runs(one, other, KS)
                if kind.is_paired
                else evaluation.best_of_k_curve(one, KS)
            )
            held += (band.low <= truth) & (truth <= band.high)
    return held / trials


def main() -> None:
    torch.manual_seed(0)
    rows = [
        [name, *(f"{coverage(kind, problems, 2000).min():.1%}" for problems in (10, 30, 100))]
        for name, kind in KINDS.items()
    ]
    print(markdown(["rewards", "10 problems", "30", "100"], rows))


if __name__ == "__main__":
    main()
