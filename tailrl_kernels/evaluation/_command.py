"""The commands `preview`, `curve` and `compare`: from a run's logs to a verdict."""

import argparse
import dataclasses
import json
import math
import sys
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor

from . import _logs, preview
from ._curves import Comparison, plot_curves, plot_difference
from ._plots import pyplot
from ._report import Report, described, evaluate_logs
from ._tables import printable

_HELP = {
    "preview": "whether TailRL is worth a run, and with what group size",
    "curve": "Best-of-k with its interval",
    "compare": "two runs on the same problems, or two steps of one",
}


def _weight(text: str) -> tuple[str, float]:
    """Parses NAME=WEIGHT."""
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=WEIGHT, got {text!r}")
    return name, float(value)


def _condition(text: str) -> tuple[str, str]:
    """Parses COLUMN=VALUE."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected COLUMN=VALUE, got {text!r}")
    return name, value


def _level(text: str) -> float:
    """Parses a finite number."""
    if not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError(f"expected a finite number, got {text!r}")
    return float(text)


def add_commands(commands: Any) -> None:
    """Adds the three commands to argparse's subparsers."""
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
            add(
                "--against-step",
                type=int,
                metavar="STEP",
                help="the other side's step; with one RUN, compares two of its steps",
            )
            add(
                "--against-where",
                nargs="+",
                action="extend",
                type=_condition,
                metavar="COLUMN=VALUE",
                help="the other side's --where; with one RUN, compares two of its parts",
            )
        add("--step", type=int, help=f"default: {'all' if name == 'preview' else 'the last'}")
        add("--split", help="train, or the name of an evaluation, in our TRL trainers' log")
        add(
            "--reward",
            metavar="COLUMN",
            help="a column, a reward function, or RLCPR's rewards or exact_matches",
        )
        add("--group", nargs="+", metavar="COLUMN", help="the columns that tell its problems apart")
        add(
            "--weights", nargs="+", type=_weight, metavar="NAME=W", help="of TRL's reward functions"
        )
        add(
            "--where",
            nargs="+",
            action="extend",
            type=_condition,
            metavar="COLUMN=VALUE",
            help="select a table's rows, or an attempt, dataset or checkpoint in our log",
        )
        add("--plot", metavar="FILE", help="draw the figure")
        add("--json", action="store_true", help="print the result's fields")


def _plain(value: Any) -> Any:
    """Returns a result as JSON's values, with None for NaN and infinity, which JSON lacks."""
    value = value.tolist() if isinstance(value, Tensor) else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _figure(command: str) -> Any:
    """Returns an empty figure for --plot."""
    width = {"preview": 12, "curve": 6, "compare": 10}[command]
    return pyplot("--plot").Figure(figsize=(width, 4), layout="constrained")


def _draw(report: Report, figure: Any) -> None:
    """Draws the curves, and beside two of them their paired difference."""
    is_comparison = isinstance(report.result, Comparison)
    panels = figure.subplots(1, 2 if is_comparison else 1, squeeze=False)[0]
    plot_curves(report.curves, panels[0]).set_title("Shaded: 95% interval at each k", fontsize=10)
    if isinstance(report.result, Comparison):
        plot_difference(report.result, panels[1])
        title = "{} minus {}\nShaded: 95% interval for all k at once".format(*report.curves)
        panels[1].set_title(title, fontsize=10, parse_math=False, wrap=False)


def _sides(options: argparse.Namespace) -> tuple[list[str], list[str] | None]:
    """Returns the paths of each side's seeds. Only `compare` has a second side."""
    if options.command != "compare":
        return options.runs, None
    if options.against:
        return options.runs, options.against
    if len(options.runs) == 2:
        return options.runs[:1], options.runs[1:]
    if len(options.runs) > 2 or (options.against_step is None and not options.against_where):
        raise ValueError(
            "compare takes two runs, or RUN... --against OTHER... for several seeds, or "
            "RUN --against-step STEP for two steps of one run"
        )
    return options.runs, options.runs


def _by_column(conditions: list[tuple[str, str]] | None) -> dict[str, list[str]] | None:
    """Returns the values that each column may have, or None if there are no conditions."""
    where: dict[str, list[str]] = {}
    for name, value in conditions or ():
        where.setdefault(name, []).append(value)
    return where or None


def _reading_options(options: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments of `read_log`, but for the step."""
    return {
        "reward": options.reward,
        "group": options.group,
        "weights": dict(options.weights or ()),
        "where": _by_column(options.where),
        "split": options.split,
        "progress": sys.stderr.isatty(),
    }


def _preview(options: argparse.Namespace, figure: Any) -> tuple[str, dict[str, Any]]:
    """Runs `preview`, draws any figure, and returns the result as text and as fields."""
    path = Path(options.runs[0])
    reading = _logs.read(path, _logs.request_of(step=options.step, **_reading_options(options)))
    log = reading.log()
    result = preview(log.rewards, options.estimators, group_ids=log.group_ids)
    if figure is not None:
        result.plot(figure)
    read = described(path, reading)
    return f"{result}\n\n{read}", dataclasses.asdict(result) | {"read": [read]}


def _evaluate(options: argparse.Namespace, figure: Any) -> tuple[str, dict[str, Any]]:
    """Runs `curve` or `compare`, draws any figure, and returns the result as text and as fields."""
    bounds = options.bounds
    if bounds:
        bounds = "observed" if bounds == ["observed"] else [*map(float, bounds)]
    report = evaluate_logs(
        *_sides(options),
        ks=options.k,
        bounds=bounds,
        reach=options.reach,
        step=options.step,
        against_step=getattr(options, "against_step", None),
        against_where=_by_column(getattr(options, "against_where", None)),
        **_reading_options(options),
    )
    if figure is not None:
        _draw(report, figure)
    fields = report.result._asdict() | {"read": report.read, "verdict": report.verdict}
    if report.reach:
        fields |= {"reach": report.reach, "steps": report.steps}
    if report.other_steps:
        fields["other_steps"] = report.other_steps
    return str(report), fields


def _print_result(options: argparse.Namespace) -> None:
    """Runs the command, and prints its result."""
    figure = _figure(options.command) if options.plot else None
    text, fields = (_preview if options.command == "preview" else _evaluate)(options, figure)
    if figure is not None:
        figure.savefig(options.plot)
    print(json.dumps(_plain(fields)) if options.json else text)


def run(options: argparse.Namespace) -> int:
    """Runs a command, and returns its exit status. Errors and warnings get one line each."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {printable(str(message))}", file=sys.stderr
        )
        try:
            _print_result(options)
        except (ValueError, TypeError, OSError, ImportError) as error:
            text = str(error).replace(
                "bounds=(lowest, highest), or bounds='observed'",
                "--bounds LOW HIGH, or --bounds observed",
            )
            print(f"error: {printable(text)}", file=sys.stderr)
            return 2
        except MemoryError:
            print("error: out of memory. --step reads one step alone", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130
    return 0
