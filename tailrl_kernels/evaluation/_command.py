"""`python -m tailrl_kernels preview | curve | compare`: from a run's logs to a verdict."""

import argparse
import dataclasses
import json
import math
import sys
import warnings
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from . import _logs, preview
from ._curves import plot_curves
from ._plots import pyplot
from ._report import described, evaluate_logs
from ._tables import printable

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


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are safe to print. A shell may have put files' names into them."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    """Builds the parser of all three commands."""
    parser = _Parser(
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
    return parser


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


def _sides(options: argparse.Namespace) -> tuple[list[str], list[str] | None]:
    """Returns the paths of each side's seeds. Only `compare` has a second side."""
    if options.command != "compare":
        return options.runs, None
    if options.against:
        return options.runs, options.against
    if len(options.runs) != 2:
        raise ValueError("compare takes two runs, or RUN... --against OTHER... for several seeds")
    return options.runs[:1], options.runs[1:]


def _reading_options(options: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments of `read_log`, but for the step."""
    where: dict[str, list[str]] = {}
    for name, value in options.where or ():
        where.setdefault(name, []).append(value)
    return {
        "reward": options.reward,
        "group": options.group,
        "weights": dict(options.weights or ()),
        "where": where,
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
        **_reading_options(options),
    )
    if figure is not None:
        plot_curves(report.curves, figure.subplots())
    fields = report.result._asdict() | {"read": report.read, "verdict": report.verdict}
    if report.reach:
        fields |= {"reach": report.reach, "steps": report.steps}
    if report.other_steps:
        fields["other_steps"] = report.other_steps
    return str(report), fields


def _run(options: argparse.Namespace) -> None:
    """Runs the command, and prints its result."""
    figure = _figure() if options.plot else None
    text, fields = (_preview if options.command == "preview" else _evaluate)(options, figure)
    if figure is not None:
        figure.savefig(options.plot)
    print(json.dumps(_plain(fields)) if options.json else text)


def main(arguments: list[str]) -> int:
    """Runs a command, and returns its exit status. Errors and warnings get one line each."""
    options = _parser().parse_args(arguments)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {printable(str(message))}", file=sys.stderr
        )
        try:
            _run(options)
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
