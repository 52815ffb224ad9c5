"""GUI grounding: Pass@k of each estimator's policy, and of the warm start that they share."""

from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from tailrl_kernels import evaluation

from .harness import report
from .harness.lab import Entrant, Lab, Scores, Trial
from .harness.training import METHODS, Setting, ascend
from .tasks import grounding

STEPS = 1500
PROMPTS, ROLLOUTS, SAMPLES = 32, 8, 1024
RATES = (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
WARM_START = Entrant(None, "warm start")
RIVAL = "RLOO"  # The paper's baseline.


@torch.no_grad()
def _hits(policy: grounding.Policy, screens: grounding.Screens) -> Tensor:
    weights = grounding.nucleus(policy(screens), grounding.TEMPERATURE, grounding.TOP_P)
    return grounding.verify(screens, weights.multinomial(SAMPLES, replacement=True))[1]


def _warm_start(train: grounding.Screens, quick: bool) -> grounding.Policy:
    """Returns a new policy that has imitated clicks on the icons' centres for a while."""
    policy = grounding.Policy()

    def imitation() -> Tensor:
        screens = train.sample(PROMPTS)
        centres = screens.targets[:, :1] * grounding.SIDE + screens.targets[:, 1:]
        return policy(screens).gather(1, centres).mean()

    ascend(policy, imitation, 3e-2, 1 if quick else 30)
    return policy


def first_rewards(_: None, prompts: int, seed: int, quick: bool) -> Tensor:
    """Returns ``[prompts, ROLLOUTS]`` rewards of the policy that a seed's runs start from."""
    torch.manual_seed(seed)
    train = grounding.splits(quick)["train"]
    policy = _warm_start(train, quick)
    screens = train.sample(prompts)
    clicks = policy(screens).detach().exp().multinomial(ROLLOUTS, replacement=True)
    return grounding.verify(screens, clicks)[0]


def run(trial: Trial) -> Scores:
    torch.manual_seed(trial.seed)
    splits = grounding.splits(trial.quick)
    policy = _warm_start(splits["train"], trial.quick)

    def reward() -> Tensor:
        screens = splits["train"].sample(PROMPTS)
        log_probs = policy(screens)
        clicks = log_probs.detach().exp().multinomial(ROLLOUTS, replacement=True)
        rewards, _ = grounding.verify(screens, clicks)
        return trial.setting.surrogate(rewards, log_probs.gather(1, clicks))

    if trial.setting.method != WARM_START.method:
        ascend(policy, reward, trial.setting.rate, trial.steps)
    hits = _hits(policy, splits[trial.split])
    if trial.split == "test":
        return {"hits": hits.numpy()}
    first, last = evaluation.best_of_k_curve(hits, [1, SAMPLES]).mean.tolist()
    return {"Pass@1": first, f"Pass@{SAMPLES}": last}


def study(lab: Lab) -> dict[str, Any]:
    rows = lab.compare(run, [Entrant(None, method) for method in METHODS], RATES, "Pass@1")
    start = Setting(WARM_START.method, 0)
    rows.append({**start._asdict(), "runs": lab.test(run, {WARM_START: start})[WARM_START]})
    hits = {row["method"]: [scores["hits"] for scores in row["runs"]] for row in rows}
    for row in rows:
        own = hits[row["method"]]
        row["runs"] = [report.plain(evaluation.best_of_k_curve(seed)) for seed in own]
        pairs = zip(own, hits[RIVAL], strict=True)
        row["against"] = [report.plain(evaluation.compare_runs(*pair)) for pair in pairs]
    return {"rows": rows}


def _ends(runs: list[dict[str, Any]], field: str, at: int) -> list[float]:
    return [run[field][at] for run in runs]


def tables(results: dict[str, Any]) -> list[str]:
    lines = []
    for row in results["rows"]:
        scores = [report.spread(_ends(row["runs"], "mean", at), ".3f") for at in (0, -1)]
        lead = [fmean(_ends(row["against"], field, -1)) for field in ("difference", "low", "high")]
        against = ["{:+.3f} ({:+.3f} to {:+.3f})".format(*lead)]
        against.append(report.spread(_ends(row["against"], "saving", -1), ".1f"))
        lines.append(
            [report.name(row), *scores, *(["", ""] if row["method"] == RIVAL else against)]
        )
    head = ["Pass@1", f"Pass@{SAMPLES}", f"its lead over {RIVAL}, 95% band", "saving in samples"]
    return [report.table(["policy", *head], lines)]


def draw(results: dict[str, Any]) -> Figure:
    figure, (curves, search) = report.panels(1, 2, width=4.6, height=3.6)
    first_seeds = {
        report.name(row): evaluation.Curve(*map(torch.tensor, row["runs"][0].values()))
        for row in results["rows"]
    }
    evaluation.plot_curves(first_seeds, curves)
    curves.set(ylabel="Pass@k", title="first seed, with 95% bands over screens")
    for row in results["rows"][: len(METHODS)]:
        points = [scores.values() for *_, scores in row["search"]]
        search.plot(*zip(*points, strict=True), "o", color=report.COLOURS[row["method"]])
    search.set(xlabel="Pass@1", ylabel=f"Pass@{SAMPLES}", title="every trial of the tuning")
    return figure
