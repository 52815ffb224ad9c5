"""`python -m tailrl_kernels preview | curve | compare`: from a run's logs to a verdict."""

import argparse
import dataclasses
import json
import math
import sys
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from . import (
    Comparison,
    Curve,
    Log,
    _reach,
    best_of_k_curve,
    compare_runs,
    plot_curves,
    preview,
    read_log,
)
from ._logs import read_steps
from ._plots import pyplot

_HELP = {
    "preview": "what another estimator would change",
    "curve": "Best-of-k with its interval",
    "compare": "two runs on the same problems",
}


def _weight(text: str) -> tuple[str, float]:
    """Parses NAME=WEIGHT."""
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=WEIGHT, got {text!r}")
    return name, float(value)


def _level(text: str) -> float:
    """Parses a finite number."""
    if not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError(f"expected a finite number, got {text!r}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    """Builds the parser of all three commands."""
    parser = argparse.ArgumentParser(
        "python -m tailrl_kernels", description="Without a command, checks the installation."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in _HELP.items():
        add = commands.add_parser(name, help=text, description=text).add_argument
        if name == "preview":
            add("runs", nargs=1, metavar="RUN", help="a trainer's folder, or a table")
            add("--estimators", nargs="+", metavar="NAME", help="names or objectives")
        else:
            add(
                "runs",
                nargs="+",
                metavar="RUN",
                help="a trainer's folder, or a table; one for each seed",
            )
            add(
                "--k", nargs="+", type=int, help="default: doubling, up to the samples of a problem"
            )
            add(
                "--bounds",
                nargs="+",
                metavar="B",
                help="the lowest and highest possible reward, or 'observed'",
            )
            add(
                "--reach",
                nargs="+",
                type=_level,
                metavar="LEVEL",
                help="also give the first step at which Best-of-1 is this high",
            )
        if name == "compare":
            add(
                "--against",
                nargs="+",
                metavar="OTHER",
                help="the other side's seeds; default: the second RUN",
            )
        add("--step", type=int, help=f"default: {'all' if name == 'preview' else 'the last'}")
        add("--split", help="train, or the name of an evaluation, in our TRL trainers' log")
        add(
            "--reward",
            metavar="COLUMN",
            help="a table's column, or RLCPR's rewards or exact_matches",
        )
        add("--group", nargs="+", metavar="COLUMN", help="the columns that tell its problems apart")
        add("--weights", nargs="+", type=_weight, metavar="NAME=W", help="for TRL's own log")
        add("--plot", metavar="FILE", help="draw the figure")
        add("--json", action="store_true", help="print the result's fields")
    return parser


def _at(ks: Tensor) -> str:
    """Returns "at k = ..." for a verdict."""
    return f"at k = {', '.join(map(str, ks.tolist()))}"


def _verdict_on_curve(curve: Curve) -> str:
    """Returns a sentence on the curve's first and last point."""
    first, last = (
        f"{curve.mean[i]:.3g} ({curve.low[i]:.3g} to {curve.high[i]:.3g}) {_at(curve.k[i, None])}"
        for i in (curve.k.argmin(), curve.k.argmax())
    )
    return f"Best-of-k is {first}." if first == last else f"Best-of-k is {first}, and {last}."


def _verdict_on_comparison(result: Comparison, first: str, other: str) -> str:
    """Returns sentences on the k at which the first run is ahead, behind, or not told apart."""
    ahead = result.low > 0
    behind = result.high < 0
    parts = {
        f"{first} is ahead of {other}": ahead,
        f"{first} is behind {other}": behind,
        "These problems do not tell the two apart": ~(ahead | behind),
    }
    return " ".join(
        f"{text} {_at(result.k[holds])}." for text, holds in parts.items() if holds.any()
    )


def _plain(value: Any) -> Any:
    """Returns a result as JSON's values, with None for NaN and infinity, which JSON lacks."""
    value = value.tolist() if isinstance(value, Tensor) else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _figure() -> Any:
    """Returns an empty figure for --plot."""
    return pyplot("--plot").Figure(figsize=(9, 4), layout="constrained")


def _sides(options: argparse.Namespace) -> list[list[str]]:
    """Returns the paths of each side's seeds. Only `compare` has two sides."""
    if options.command != "compare":
        return [options.runs]
    if options.against is None and len(options.runs) != 2:
        raise ValueError("compare takes two runs, or RUN... --against OTHER... for several seeds")
    return [options.runs, options.against] if options.against else [[x] for x in options.runs]


def _measure(
    options: argparse.Namespace, names: list[str], logs: list[list[Log]], figure: Any
) -> tuple[Any, str]:
    """Runs the command, draws any figure, and returns the result with any verdict."""
    if options.command == "preview":
        log = logs[0][0]
        report = preview(log.rewards, options.estimators, group_ids=log.group_ids)
        if figure is not None:
            report.plot(figure)
        return report, ""
    bounds = options.bounds and (
        "observed" if options.bounds == ["observed"] else [*map(float, options.bounds)]
    )
    shared: dict[str, Any] = {"ks": options.k, "bounds": bounds, "seeds": True}
    rewards = [[log.rewards for log in side] for side in logs]
    ids = [[log.problem_ids for log in side] for side in logs]
    result: Any
    if options.command == "curve":
        result = best_of_k_curve(rewards[0], group_ids=ids[0], **shared)
        verdict = _verdict_on_curve(result)
    else:
        result = compare_runs(
            rewards[0], rewards[1], group_ids=ids[0], other_group_ids=ids[1], **shared
        )
        verdict = _verdict_on_comparison(result, *names)
    if figure is not None:
        shared["ks"] = result.k
        curves = (
            best_of_k_curve(x, group_ids=problems, **shared)
            for x, problems in zip(rewards, ids, strict=True)
        )
        plot_curves(dict(zip(names, curves, strict=True)), figure.subplots())
    scope = (
        "problems and seeds"
        if min(map(len, logs)) > 1
        else "problems; one seed cannot show how runs vary"
    )
    return result, f"{verdict} The intervals are 95%, over {scope}."


def _steps_to_reach(
    levels: list[float], paths: list[str], logs: list[Log], named: dict[str, Any]
) -> _reach.Steps:
    """Returns the step at which each run reaches each level.

    Its earlier steps are read for that.
    """
    named = named | {"step": None, "prefers_training": False}
    seeds = [
        _reach.scores_by_step(path, read_steps(Path(path), **named), int(log.steps[0]))
        for path, log in zip(paths, logs, strict=True)
    ]
    return _reach.first_steps(seeds, levels)


def _run(options: argparse.Namespace) -> None:
    """Reads the logs, measures them, and prints the result."""
    sides = _sides(options)
    figure = _figure() if options.plot else None
    step = "last" if options.step is None and options.command != "preview" else options.step
    named = {name: getattr(options, name) for name in ("reward", "group", "split")}
    named |= {
        "step": step,
        "weights": options.weights and dict(options.weights),
        "progress": sys.stderr.isatty(),
    }
    logs = [[read_log(path, **named) for path in side] for side in sides]
    read = [
        f"{path} has {log}."
        for pair in zip(sides, logs, strict=True)
        for path, log in zip(*pair, strict=True)
    ]
    names = [f"{first} and {len(rest)} more" if rest else first for first, *rest in sides]
    result, verdict = _measure(options, names, logs, figure)
    texts = [str(result), verdict] if verdict else [str(result)]
    more: dict[str, Any] = {"read": read}
    levels = getattr(options, "reach", None)
    if levels:
        steps = [_steps_to_reach(levels, *side, named) for side in zip(sides, logs, strict=True)]
        texts.append(_reach.table(levels, names, steps))
        more |= {"reach": levels, **dict(zip(("steps", "other_steps"), steps, strict=False))}
    if figure is not None:
        figure.savefig(options.plot)
    if options.json:
        fields = dataclasses.asdict(result) if options.command == "preview" else result._asdict()
        print(json.dumps(_plain(fields) | more))
    else:
        print("\n".join(read), *texts, sep="\n\n")


def main(arguments: list[str]) -> int:
    """Runs a command, and returns its exit status. Errors and warnings get one line each."""
    options = _parser().parse_args(arguments)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {message}", file=sys.stderr
        )
        try:
            _run(options)
        except (ValueError, TypeError, OSError, ImportError) as error:
            text = str(error).replace(
                "bounds=(lowest, highest), or bounds='observed'",
                "--bounds LOW HIGH, or --bounds observed",
            )
            print(f"error: {text}", file=sys.stderr)
            return 2
    return 0
