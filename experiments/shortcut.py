"""Safe shortcut: whether a policy learns to speed programs up, or settles for copying them."""

from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

from .harness import report
from .harness.lab import Entrant, Lab, Scores, Trial
from .harness.training import METHODS, ORDERS, WITH_BONUS, ascend
from .tasks import shortcut

STEPS = 500
PROMPTS, ROLLOUTS = 32, 16
RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
BONUSES = (0.1, 0.03, 0.3)  # Larger than elsewhere, as the rewards are.
KINDS = ("wrong", "copied", "faster")


class Design(NamedTuple):
    slow_cost: float = 3.0
    supervised_steps: int = 45
    folded_share: float = 0.5  # Of the supervised examples. The rest are copies.


DESIGNS = {
    "main": Design(),
    "small prize": Design(slow_cost=1.2),
    "large prize": Design(slow_cost=12.0),
    "better start": Design(supervised_steps=100),
    "strong start": Design(supervised_steps=170, folded_share=0.8),
}


@torch.no_grad()
def _scores(policy: shortcut.Policy, sources: Tensor, slow_cost: float) -> dict[str, float]:
    """A rewrite that is right but no faster counts as copied."""
    rewards = shortcut.verify(sources, policy(sources, 32)[0], slow_cost)
    is_faster = rewards > 1 + 1e-6
    kinds = (rewards == 0, (rewards > 0) & ~is_faster, is_faster)
    shares = {kind: 100 * x.float().mean().item() for kind, x in zip(KINDS, kinds, strict=True)}
    return {"reward": rewards.mean().item(), **shares}


def run(trial: Trial) -> Scores:
    torch.manual_seed(trial.seed)
    splits, design, policy = shortcut.splits(), DESIGNS[trial.condition], shortcut.Policy()

    def imitation() -> Tensor:
        sources = shortcut.sample(splits["train"], 128)
        folds = torch.rand(len(sources), 1) < design.folded_share
        examples = torch.where(folds, shortcut.folded(sources), sources)
        return policy(sources, given=examples[:, None])[1].mean()

    def reward() -> Tensor:
        sources = shortcut.sample(splits["train"], PROMPTS)
        rewrites, log_probs = policy(sources, ROLLOUTS)
        rewards = shortcut.verify(sources, rewrites, design.slow_cost)
        return trial.setting.surrogate(rewards, log_probs)

    course, checkpoints = {}, [0, *trial.checkpoints(20)]

    def score(step: int) -> None:
        if step in checkpoints:
            course[step] = _scores(policy, splits[trial.split], design.slow_cost)

    ascend(policy, imitation, 2e-2, 1 if trial.quick else design.supervised_steps)
    score(0)
    ascend(policy, reward, trial.setting.rate, trial.steps, after_step=score)
    shares = {kind: [scores[kind] for scores in course.values()] for kind in KINDS}
    curves = {"steps": list(course), **shares} if trial.split == "test" else {}
    return {"reward": course[trial.steps]["reward"], **curves}


def study(lab: Lab) -> dict[str, Any]:
    test = shortcut.splits()["test"]
    prizes = {
        name: shortcut.verify(test, shortcut.folded(test)[:, None], design.slow_cost).mean().item()
        for name, design in DESIGNS.items()
    }
    methods = (*METHODS, *WITH_BONUS)
    entrants = [Entrant(design, m, bonuses=BONUSES) for design in DESIGNS for m in methods]
    entrants += [Entrant("main", order) for order in ORDERS]
    return {"prizes": prizes, "rows": lab.compare(run, entrants, RATES, "reward")}


def _without_orders(results: dict[str, Any]) -> list[report.Row]:
    return [row for row in results["rows"] if row["method"] not in ORDERS]


def tables(results: dict[str, Any]) -> list[str]:
    rows = _without_orders(results)
    starts = [report.by_seed(report.select(rows, condition=d)[0], "faster")[:, 0] for d in DESIGNS]
    lines = [
        ["best speed-up", *(f"{prize:.1f}" for prize in results["prizes"].values())],
        ["faster at the start", *(f"{start.mean():.1f}%" for start in starts)],
        *report.by_method(rows, "reward", ".1f"),
    ]
    orders = [
        [
            row["method"],
            report.spread(report.by_seed(row, "reward"), ".1f"),
            *(report.spread(report.by_seed(row, kind)[:, -1], ".0f") for kind in KINDS),
        ]
        for method in (*ORDERS, "TailRL")
        for row in report.select(results["rows"], condition="main", method=method)
    ]
    return [
        report.table(["design", *DESIGNS], lines),
        report.table(["objective", "reward", *(f"{kind}, %" for kind in KINDS)], orders),
    ]


def draw(results: dict[str, Any]) -> Figure:
    figure, panels = report.panels(len(KINDS), len(DESIGNS), 2.5, 2.0, sharex=True, sharey=True)
    for column, design in zip(panels.T, DESIGNS, strict=True):
        for axes, kind in zip(column, KINDS, strict=True):
            for row in report.select(_without_orders(results), condition=design):
                steps = row["runs"][0]["steps"]
                report.line(axes, steps, report.by_seed(row, kind), row["method"])
        column[0].set_title(design)
        column[-1].set_xlabel("steps")
    for axes, kind in zip(panels[:, 0], KINDS, strict=True):
        axes.set_ylabel(f"{kind}, %")
    report.legend_below(figure)
    return figure
