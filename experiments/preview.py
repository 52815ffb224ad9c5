"""Holds the verdict of `preview`, on each untrained policy's samples, against what training showed.

What counts as right was committed before any sample was previewed.
"""

from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from tailrl_kernels.evaluation import preview

from . import grounding, localization, maze
from .harness import command, report
from .harness.lab import Lab
from .pretrained import protocol
from .tasks.addition import TASKS

STEPS = 0  # Nothing is trained. The outcomes are the other experiments' saved data.
PROMPTS = 256  # Of the training split, each with as many rollouts as training gave it.
LEAST_LEAD = 5  # In points of 100. A smaller lead counts as none.
# What each finding predicts: that TailRL leads in the mean score, only at a large k, or in neither.
PREDICTED = {
    "mediocre answer": "mean",
    "rare gains": "large k",
    "little change": "neither",
    "no signal": "neither",
}


class Case(NamedTuple):
    """One condition of an experiment in which both TailRL and GRPO were trained."""

    experiment: str
    condition: Any

    def name(self) -> str:
        if self.experiment == "localization":
            return f"localization, N = {self.condition}"
        return ", ".join(filter(None, self))


CASES = [
    *(Case("pretrained", task) for task in TASKS),
    *(Case("maze", start) for start in maze.STARTS),
    Case("grounding", None),
    *(Case("localization", rollouts) for rollouts in (16, 64)),
]
_SAMPLERS: dict[str, Any] = {
    "pretrained": protocol.first_rewards,
    "maze": maze.first_rewards,
    "grounding": grounding.first_rewards,
    "localization": localization.first_rewards,
}


def _previewed(job: tuple[Case, int, bool]) -> dict[str, Any]:
    """Previews one seed's untrained policy."""
    case, seed, quick = job
    result = preview(
        _SAMPLERS[case.experiment](case.condition, 8 if quick else PROMPTS, seed, quick)
    )
    return {
        "finding": result.finding,
        "verdict": result.verdict,
        "moved": result.figures["tailrl"]["moved_from_grpo"],
    }


def study(lab: Lab) -> dict[str, Any]:
    jobs = {case: [(case, seed, lab.quick) for seed in range(lab.seeds)] for case in CASES}
    done = lab.map("Previewing", _previewed, jobs)
    return {"rows": [case._asdict() | {"runs": runs} for case, runs in done.items()]}


def _scores(case: Case, method: str) -> tuple[float, float | None]:
    """Returns a method's mean score of 100, and that at the largest k of its experiment's table."""
    saved = command.read(case.experiment)
    if case.experiment == "pretrained":
        curve = saved["curves"][case.condition][method]
        return 100 * curve["mean"][0], 100 * curve["mean"][curve["k"].index(protocol.KS[-1])]
    [row] = report.select(saved["rows"], method=method, condition=case.condition)
    if case.experiment == "maze":
        return report.by_seed(row, "success").mean(), None
    if case.experiment == "grounding":
        means = 100 * report.by_seed(row, "mean").mean(0)
        return means[0], means[-1]
    mean, best = (100 * report.by_seed(row, x).mean() for x in ("mean IoU", "best of 256"))
    return mean, best


def leads(case: Case) -> tuple[float, float | None]:
    """Returns TailRL's lead over GRPO in the mean score, and at a large k if that was measured."""
    (mean, best), (grpos_mean, grpos_best) = (_scores(case, x) for x in ("TailRL", "GRPO"))
    return mean - grpos_mean, None if best is None or grpos_best is None else best - grpos_best


def judge(finding: str, in_mean: float, at_large_k: float | None) -> str:
    """Says whether a finding predicted these leads."""
    if in_mean >= LEAST_LEAD or PREDICTED[finding] == "mean":
        is_right = in_mean >= LEAST_LEAD and PREDICTED[finding] == "mean"
    elif at_large_k is None:
        return "not measured"
    else:
        is_right = (at_large_k >= LEAST_LEAD) == (PREDICTED[finding] == "large k")
    return "right" if is_right else "**wrong**"


def _cases(results: dict[str, Any]) -> list[tuple[Case, list[dict[str, Any]]]]:
    return [(Case(row["experiment"], row["condition"]), row["runs"]) for row in results["rows"]]


def tables(results: dict[str, Any]) -> list[str]:
    lines = []
    for case, runs in _cases(results):
        findings = [run["finding"] for run in runs]
        distinct = list(dict.fromkeys(findings))
        counted = [f"{x} ({findings.count(x)} of {len(runs)})" for x in distinct]
        found = leads(case)
        lines.append(
            [
                case.name(),
                ", ".join(distinct if len(distinct) == 1 else counted),
                report.spread([100 * run["moved"] for run in runs], ".0f"),
                *("" if lead is None else f"{lead:+.1f}" for lead in found),
                ", ".join(judge(finding, *found) for finding in distinct),
            ]
        )
    head = ["task", "finding", "push moved, %", "lead in the mean", "lead at a large k", "verdict"]
    return [report.table(head, lines)]


def draw(results: dict[str, Any]) -> Figure:
    figure, (before, after) = report.panels(1, 2, width=4.6, height=3.8, sharey=True)
    for case, runs in _cases(results):
        before.barh(case.name(), fmean(100 * run["moved"] for run in runs), color="grey")
        in_mean, at_large_k = leads(case)
        after.plot(in_mean, case.name(), "o", color="C0")
        if at_large_k is not None:
            after.plot(at_large_k, case.name(), "x", color="C1")
    before.invert_yaxis()
    before.set(title="Before training", xlabel="push that TailRL moves, %")
    after.set(title="After training", xlabel="TailRL's lead over GRPO, in points")
    after.legend(after.lines[:2], ["in the mean score", "at a large k"])
    return figure
