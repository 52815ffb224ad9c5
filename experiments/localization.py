"""Localization: TailRL against its exact objective, other estimators and supervised training."""

from functools import cache
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from .harness import report
from .harness.lab import Entrant, Lab, Scores, Trial
from .harness.training import METHODS, ORDERS, Setting
from .tasks import localization as task

STEPS = 3000
RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
KS = [1, 2, 4, 8, 16, 32, 64, 128, 256]
GROUP_SIZES = [4, 16, 64, 256, 1024, 4096]
SUPERVISED = {"L1": task.l1, "GIoU": task.giou, "L1 + GIoU": task.l1_and_giou}

# The condition is the number of rollouts.
ENTRANTS = [
    *(Entrant(n, "TailRL") for n in (4, 16, 64, 256)),
    *(Entrant(n, method) for method in ("GRPO", "RLOO") for n in (16, 64)),
    Entrant(16, "PKPO", ks=(4, 2, 8)),
    Entrant(64, "PKPO", ks=(8, 4, 16)),
    Entrant(16, "RLOO + entropy"),
    Entrant(16, "TailRL + entropy", bonuses=(0.06, 0.02, 0.12)),  # Its advantages are larger.
    *(Entrant(16, order) for order in ORDERS),
    *(Entrant(None, method) for method in ("exact objective", *SUPERVISED)),
]

_splits = cache(task.make_splits)


def first_rewards(rollouts: int, prompts: int, seed: int, quick: bool) -> Tensor:
    """Returns ``[prompts, rollouts]`` rewards of the policy that a seed's runs start from."""
    torch.manual_seed(seed)
    train = _splits()[0]
    policy = task.Policy()
    scenes = train.sample(prompts)
    return scenes.rewards(task.draw_boxes(policy(scenes.images), rollouts))


def run(trial: Trial) -> Scores:
    torch.manual_seed(trial.seed)
    train, validation, test = _splits()
    scenes = test if trial.split == "test" else validation
    method, rate = trial.setting.method, trial.setting.rate
    if method in SUPERVISED:
        regressor = task.Regressor()
        task.train(regressor, train, SUPERVISED[method], rate, trial.steps)
        boxes = regressor(scenes.images).detach()
        free = task.summary(task.overlaps(boxes, scenes.boxes)[0])
        return task.summary(scenes.rewards(task.nearest_on_grid(boxes))) | {
            "off the grid": free.pop("mean IoU"),
            **{f"{score}, off the grid": value for score, value in free.items()},
        }
    policy, rollouts = task.Policy(), trial.condition
    objective = (
        task.exact if rollouts is None else task.on_samples(trial.setting.surrogate, rollouts)
    )
    task.train(policy, train, objective, rate, trial.steps)
    ks = KS if trial.split == "test" else [16]
    return task.evaluate(policy, scenes.sample(8) if trial.quick else scenes, ks)


def cosines(job: tuple[int, int, bool]) -> dict[str, list[float]]:
    """Each estimator's cosine with the exact gradient, by N: a mean over 8 batches of 16 images."""
    seed, steps, quick = job
    torch.manual_seed(seed)
    policy, train = task.Policy(), _splits()[0]
    task.train(policy, train, task.exact, 1e-3, steps)
    batches = [train.sample(16) for _ in range(1 if quick else 8)]

    def gradients(objective: task.Objective) -> Tensor:
        values = (objective(policy(batch.images), batch) for batch in batches)
        parts = (torch.autograd.grad(value, [*policy.parameters()]) for value in values)
        return torch.stack([torch.nn.utils.parameters_to_vector(part) for part in parts])

    targets = gradients(task.exact)

    def cosine(method: str, n: int) -> float:
        setting = Setting(method, 0, max(n // 4, 2) if method == "PKPO" else None)
        estimates = gradients(task.sampled(setting.advantages, n))
        return torch.cosine_similarity(estimates, targets).mean().item()

    return {method: [cosine(method, n) for n in GROUP_SIZES] for method in METHODS}


def study(lab: Lab) -> dict[str, Any]:
    jobs = {"cosines": [(seed, lab.steps // 10, lab.quick) for seed in range(lab.seeds)]}
    angles = lab.map("Gradient cosines", cosines, jobs)
    rows = lab.compare(run, ENTRANTS, RATES, "mean IoU")
    test = _splits()[2]
    best = test.rewards(task.EVERY_BOX.expand(len(test.images), -1, -1)).amax(1).mean().item()
    return {**angles, "rows": rows, "best on the grid": best}


def _label(row: report.Row) -> str:
    return report.name(row) + ("" if row["condition"] is None else f", N = {row['condition']}")


def tables(results: dict[str, Any]) -> list[str]:
    def line(label: str, row: report.Row, scores: list[str]) -> list[str]:
        return [
            label,
            *(
                report.spread(report.by_seed(row, score), ".3f") if score in row["runs"][0] else ""
                for score in scores
            ),
        ]

    scores = ["mean IoU", "best of 256"]  # The figure has the rows that are left out here.
    rows = [row for row in results["rows"] if row["method"] not in (*SUPERVISED, *ORDERS)]
    [baseline] = report.select(results["rows"], method="L1 + GIoU")
    lines = [line(_label(row), row, scores) for row in (*rows, baseline)]
    lines.append(line("L1 + GIoU, off the grid", baseline, ["off the grid", "best of 256"]))
    return [report.table(["method", *scores], lines)]


def draw(results: dict[str, Any]) -> Figure:
    figure, (angles, means, curves) = report.panels(1, 3, width=4.1, height=4.2)
    for method in METHODS:
        report.line(angles, GROUP_SIZES, [seed[method] for seed in results["cosines"]], method)
    angles.set(xlabel="rollouts per image, N", ylabel="cosine with the exact gradient")
    angles.legend()
    for row in results["rows"]:
        colour, scores = report.COLOURS.get(row["method"], "black"), report.by_seed(row, "mean IoU")
        means.plot(scores, [_label(row)] * len(scores), "o", color=colour)
        if row["condition"] in (64, None) and row["method"] not in SUPERVISED:
            best = [[seed[f"best of {k}"] for k in KS] for seed in row["runs"]]
            report.line(curves, KS, best, _label(row), colour)
    means.invert_yaxis()
    means.set_xlabel("mean IoU, one dot per seed")
    curves.set(xlabel="k", ylabel="Best-of-k IoU")
    curves.legend(fontsize=8)
    for axes in (angles, curves):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
    return figure
