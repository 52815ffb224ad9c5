"""RLCPR: what its length penalty and its sampler do to a tiny model's accuracy and length."""

import contextlib
import io
import tempfile
from collections.abc import Mapping
from functools import cache
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

import torch
import transformers
import trl
from datasets import Dataset
from matplotlib.figure import Figure
from torch import Tensor

from tailrl_kernels.integrations.trl import RLCPRTrainer
from tailrl_kernels.lm import format_reward

from .harness import report
from .harness.lab import Entrant, Lab, Scores, Trial, row, searched
from .harness.training import METHODS, Setting
from .tasks import sums

STEPS = 100
PROMPTS, ROLLOUTS = 16, 8
RATES = (1e-4, 3e-4, 1e-3)


class Parts(NamedTuple):
    """Arguments of RLCPRTrainer."""

    rlcpr: Any = True
    retention: bool = True
    format_weight: float | None = None


PLAIN = "probability reward"
VARIANTS = {
    PLAIN: Parts(rlcpr=False, retention=False),
    "with the length penalty": Parts(retention=False),
    "with the sampler": Parts(rlcpr=False),
    "with both (the defaults)": Parts(),
    "both, the paper's ties": Parts(rlcpr={"tie_tolerance": None}),
    "both, no format reward": Parts(format_weight=0.0),
}
# The control's condition is its weight: what each token takes from the probability reward.
PENALTY, MATCHED = "flat length penalty", "with both (the defaults)"
_WEIGHTS, _BISECTIONS = (2e-4, 5e-2), 4
_COLOURS = ("black", "C4", "C9", "C6", "C2", "silver", "C1")


@cache
def _start(quick: bool) -> dict[str, Tensor]:
    return sums.pretrain(1 if quick else 2000)


@torch.no_grad()
def _scores(model: Any, tokenizer: Any, problems: list[sums.Terms]) -> dict[str, float]:
    """Of one reply to each problem, sampled as in training."""
    inputs = tokenizer([*map(sums.prompt, problems)], return_tensors="pt")
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": sums.LONGEST_REPLY}
    replies = model.generate(**inputs, **sampling, use_cache=True)[:, sums.MOST_TERMS + 1 :]
    texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
    right = [*map(sums.verify, texts, map(sums.answer, problems))]
    lengths = (replies != tokenizer.pad_token_id).sum(1)
    return {
        "accuracy": 100 * fmean(right),
        "unanswered": 100 * (1 - fmean(format_reward(texts, marker=sums.MARKER))),
        "length": lengths.float().mean().item(),
    }


def run(trial: Trial) -> Scores:
    model, tokenizer, splits = sums.model(), sums.tokenizer(), sums.splits()
    model.load_state_dict(_start(trial.quick))
    course: list[dict[str, float]] = []
    lengths: list[int] = []
    weight = trial.condition if isinstance(trial.condition, float) else 0.0
    gated, parts = [0.0], VARIANTS[PLAIN if weight else trial.condition]

    def brevity(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [-weight * len(ids) for ids in completion_ids]

    def score() -> None:
        held_out = splits[trial.split][:4] if trial.quick else splits[trial.split] * 2
        course.append({"tokens": sum(lengths), **_scores(model, tokenizer, held_out)})

    class Watcher(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step in trial.checkpoints(5):
                score()

        def on_log(self, *arguments: Any, logs: dict[str, float], **_: Any) -> None:
            gated[0] = logs.get("rlcpr/gated_share", gated[0])

    torch.manual_seed(trial.seed)
    score()
    rows = [{"prompt": sums.prompt(x), "answer": sums.answer(x)} for x in splits["train"]]
    # The trainer prints its logs, which would break up the progress bar.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        RLCPRTrainer(
            model,
            brevity,
            _config(trial, folder),
            Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[Watcher()],
            marker=sums.MARKER,
            estimator=trial.setting.method.lower(),
            estimator_options=trial.setting.options,
            **parts._asdict(),
        ).train()
    curves = {f"{name} curve": [point[name] for point in course] for name in course[0]}
    return {**course[-1], "gated": 100 * gated[0], **(curves if trial.split == "test" else {})}


def _config(trial: Trial, folder: str) -> Any:
    return trl.GRPOConfig(
        folder,
        seed=trial.seed,
        learning_rate=trial.setting.rate,
        max_steps=trial.steps,
        logging_steps=trial.steps,
        num_generations=ROLLOUTS,
        per_device_train_batch_size=PROMPTS * ROLLOUTS,
        max_completion_length=sums.LONGEST_REPLY,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )


def _match_lengths(lab: Lab, settings: list[Setting]) -> list[dict[str, Any]]:
    """Rows for the length penalty, whose weight is bisected to give RLCPR's validation length."""

    def lengths(title: str, conditions: Mapping[Setting, Any]) -> dict[Setting, float]:
        jobs = {Entrant(condition, s.method): [s] for s, condition in conditions.items()}
        done = lab.validate(title, run, jobs).values()
        return {s: scores["length"] for own in done for s, scores in own.items()}

    wanted = lengths("RLCPR's length", dict.fromkeys(settings, MATCHED))
    brackets = dict.fromkeys(settings, _WEIGHTS)
    tried: dict[Setting, dict[float, float]] = {s: {} for s in settings}
    for _ in range(1 if lab.quick else _BISECTIONS):
        middle = {s: float(f"{geometric_mean(bracket):.2g}") for s, bracket in brackets.items()}
        for s, length in lengths("Matching it", middle).items():
            tried[s][middle[s]], (low, high) = length, brackets[s]
            brackets[s] = (middle[s], high) if length > wanted[s] else (low, middle[s])
    nearest = {s: min(own, key=lambda w: abs(own[w] - wanted[s])) for s, own in tried.items()}
    entrants = {Entrant(weight, s.method): s for s, weight in nearest.items()}
    runs = lab.test(run, entrants)
    return [
        row(entrant._replace(condition=PENALTY), searched(s, {}), runs[entrant])
        | {"weight": nearest[s], "wanted length": wanted[s], "lengths": [*tried[s].items()]}
        for entrant, s in entrants.items()
    ]


def study(lab: Lab) -> dict[str, Any]:
    """Each estimator is tuned without the penalty and the sampler, which favours that variant."""
    lab.search_seeds = 1 if lab.quick else 2  # One seed can pick a rate that is unstable.
    tuned = lab.tune(run, [Entrant(PLAIN, method) for method in METHODS], RATES, "accuracy")
    every = {e._replace(condition=variant): tuned[e] for e in tuned for variant in VARIANTS}
    runs = lab.test(run, {entrant: found["setting"] for entrant, found in every.items()})
    rows = [row(entrant, found, runs[entrant]) for entrant, found in every.items()]
    rows += _match_lengths(lab, [found["setting"] for found in tuned.values()])
    return {"rows": sorted(rows, key=lambda one: METHODS.index(one["method"]))}


def tables(results: dict[str, Any]) -> list[str]:
    rows = results["rows"]
    lines = [
        [
            "" if i and rows[i - 1]["method"] == entry["method"] else report.name(entry),
            entry["condition"] + (f", {entry['weight']} a token" if "weight" in entry else ""),
            report.spread(report.by_seed(entry, "accuracy"), ".1f"),
            report.spread(report.by_seed(entry, "length"), ".1f"),
            f"{report.by_seed(entry, 'tokens').mean() / 1000:.0f}k",
            f"{report.by_seed(entry, 'unanswered').mean():.0f}%",
        ]
        for i, entry in enumerate(rows)
    ]
    head = ["accuracy, %", "tokens a reply", "tokens in training", "no answer"]
    return [report.table(["estimator", "variant", *head], lines)]


def draw(results: dict[str, Any]) -> Figure:
    figure, panels = report.panels(2, len(METHODS), height=2.6, sharex=True, sharey="row")
    for column, method in zip(panels.T, METHODS, strict=True):
        for i, entry in enumerate(report.select(results["rows"], method=method)):
            tokens = report.by_seed(entry, "tokens curve").mean(0) / 1000
            for axes, score in zip(column, ("accuracy curve", "length curve"), strict=True):
                report.line(
                    axes, tokens, report.by_seed(entry, score), entry["condition"], _COLOURS[i]
                )
        column[0].set_title(report.name(entry))
        column[1].set_xlabel("tokens generated, thousands")
    panels[0, 0].set_ylabel("accuracy on unseen sums, %")
    panels[1, 0].set_ylabel("tokens a reply")
    report.legend_below(figure, columns=4)
    return figure
