"""Maze: how often each estimator ends up walking a shortest path, by the strength of its start."""

from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

from .harness import report
from .harness.lab import Entrant, Lab, Scores, Trial
from .harness.training import METHODS, WITH_BONUS, ascend
from .tasks import maze

STEPS = 2000
PROMPTS = ROLLOUTS = 16
RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
BONUSES = (0.01, 0.003, 0.03)


class Start(NamedTuple):
    supervised_steps: int
    feels_walls: bool = False


STARTS = {
    "very weak": Start(20),
    "weak": Start(50),
    "strong": Start(150),
    "weak, feels walls": Start(24, feels_walls=True),
}


def _success(policy: maze.Policy, mazes: maze.Mazes, samples: int) -> float:
    """The percentage of sampled walks that are shortest paths."""
    shares = [maze.verify(mazes, policy.walk(mazes, 32))[1].float() for _ in range(samples // 32)]
    return 100 * torch.stack(shares).mean().item()


def _starting_policy(train: maze.Mazes, start: Start, quick: bool) -> maze.Policy:
    """Returns a new policy that has imitated shortest paths for a while."""
    policy = maze.Policy(train, start.feels_walls)

    def imitation() -> Tensor:
        mazes = train.sample(32)
        return policy.log_probs(mazes, maze.shortest_paths(mazes)).mean()

    ascend(policy, imitation, 3e-3, 1 if quick else start.supervised_steps)
    return policy


def first_rewards(start: str, prompts: int, seed: int, quick: bool) -> Tensor:
    """Returns ``[prompts, ROLLOUTS]`` rewards of the policy that a seed's runs start from."""
    torch.manual_seed(seed)
    train = maze.splits(quick)["train"]
    policy = _starting_policy(train, STARTS[start], quick)
    mazes = train.sample(prompts)
    return maze.verify(mazes, policy.walk(mazes, ROLLOUTS))[0]


def run(trial: Trial) -> Scores:
    torch.manual_seed(trial.seed)
    splits = maze.splits(trial.quick)
    train, held_out = splits["train"], splits[trial.split]
    policy = _starting_policy(train, STARTS[trial.condition], trial.quick)

    def reward() -> Tensor:
        mazes = train.sample(PROMPTS)
        walks = policy.walk(mazes, ROLLOUTS)
        rewards, _ = maze.verify(mazes, walks)
        return trial.setting.surrogate(rewards, policy.log_probs(mazes, walks))

    # The start's rare successes need many samples to be counted.
    curve = {0: _success(policy, held_out, 1024)} if trial.split == "test" else {}
    checkpoints = trial.checkpoints(10)

    def score(step: int) -> None:
        if step in checkpoints:
            curve[step] = _success(policy, held_out, 32)

    ascend(policy, reward, trial.setting.rate, trial.steps, after_step=score)
    course = {"steps": list(curve), "curve": list(curve.values())} if trial.split == "test" else {}
    return {"success": curve[trial.steps], **course}


def study(lab: Lab) -> dict[str, Any]:
    entrants = [Entrant(start, method) for start in STARTS for method in METHODS]
    entrants += [Entrant(s, m, bonuses=BONUSES) for s in ("very weak", "weak") for m in WITH_BONUS]
    # The best rates lie next to ones that collapse, so every method is refined twice.
    return {"rows": lab.compare(run, entrants, RATES, "success", refinements=2)}


def _start(row: report.Row) -> str:
    return f"{report.by_seed(row, 'curve')[:, 0].mean():.2g}%"


def tables(results: dict[str, Any]) -> list[str]:
    rows = results["rows"]
    before = ["before training", *(_start(report.select(rows, condition=s)[0]) for s in STARTS)]
    return [report.table(["start", *STARTS], [before, *report.by_method(rows, "success", ".0f")])]


def draw(results: dict[str, Any]) -> Figure:
    figure, panels = report.panels(1, len(STARTS), sharey=True)
    for axes, start in zip(panels, STARTS, strict=True):
        for row in report.select(results["rows"], condition=start):
            report.line(axes, row["runs"][0]["steps"], report.by_seed(row, "curve"), row["method"])
        axes.set(title=f"{start}: starts at {_start(row)}", xlabel="steps")
    panels[0].set_ylabel("shortest paths on unseen mazes, %")
    report.legend_below(figure)
    return figure
