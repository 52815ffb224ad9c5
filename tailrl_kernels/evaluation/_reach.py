"""How many steps of training a run needs to reach a score."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from . import _tables
from ._logs.reading import Log

Steps = list[list[int | None]]  # By level and seed.


def scores_by_step(name: str, log: Log) -> dict[int, float]:
    """Returns Best-of-1 at each step, in order."""
    rewards: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    columns = log.steps.tolist(), log.problem_ids, log.rewards.tolist()
    for step, problem, reward in zip(*columns, strict=True):
        rewards[step][problem].append(reward)
    last = max(rewards)
    if len(rewards) < 2:
        raise ValueError(f"--reach needs evaluations at several steps, but {name} has one")
    for step, by_problem in rewards.items():
        if by_problem.keys() != rewards[last].keys():
            raise ValueError(
                f"--reach needs evaluations on the same problems, but those of {name} differ "
                f"between steps {step} and {last}, as in a log of training batches"
            )
    return {step: fmean(map(fmean, rewards[step].values())) for step in sorted(rewards)}


def first_steps(seeds: Sequence[dict[int, float]], levels: Sequence[float]) -> Steps:
    """Returns the first step at which each seed reaches each level, or None if it never does."""

    def first(scores: dict[int, float], level: float) -> int | None:
        level -= 1e-7 * abs(level)  # Trainers log float32, in which 0.7 is below 0.7.
        return next((step for step, score in scores.items() if score >= level), None)

    return [[first(scores, level) for scores in seeds] for level in levels]


def table(levels: Sequence[float], names: Sequence[str], sides: Sequence[Steps]) -> str:
    """Returns the steps of each side as text."""
    cells = [
        [
            f"{level:g}",
            *(", ".join("never" if x is None else str(x) for x in seeds) for seeds in row),
        ]
        for level, *row in zip(levels, *sides, strict=True)
    ]
    title = "The first evaluated step at which each seed reaches a score:"
    return "\n".join([title, _tables.table([["Best-of-1", *names], *cells])])
