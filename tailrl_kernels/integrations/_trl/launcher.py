"""The commands `train` and `evaluate`: TRL's own GRPO script, with this library's trainers."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import trl
import yaml
from trl.scripts import grpo

from .._versions import unsupported
from . import evaluation
from .checkpoints import UsageError
from .config import RLCPRConfig, added_fields
from .releases import require_trl
from .rlcpr import RLCPRTrainer
from .tailrl import TailRLTrainer

_TRAINERS = {"tailrl": TailRLTrainer, "rlcpr": RLCPRTrainer}
_DESCRIPTIONS = {
    "train": "Trains from the YAML file and the flags that `trl grpo` takes, and these.",
    "evaluate": "Samples a model on the test split, logs the rewards in output_dir, and prints "
    "Best-of-k. It takes the YAML file and the flags that train, and trains nothing.",
}
# As `eval_steps`, this share of the run is rounded up to its last step.
_LAST_STEP = 1 - 1e-9


@dataclass
class _Choice:
    """The launcher's own setting."""

    trainer: str = field(default="tailrl", metadata={"help": "tailrl, or rlcpr: no verifier."})


class _Settings(NamedTuple):
    """The arguments of TRL's script, in its order."""

    script: Any
    config: Any
    model: Any
    mixture: Any


class _SettingsParser(trl.TrlParser):
    """Reads the YAML file and the flags, and acts on ``do_train`` and ``do_eval``.

    That has to happen before the config is made, which checks the settings and sets up the ranks.
    """

    def __init__(self, prog: str, must_evaluate: bool) -> None:
        kinds = grpo.GRPOScriptArguments, RLCPRConfig, trl.ModelConfig, trl.DatasetMixtureConfig
        super().__init__((*kinds, _Choice), prog=prog, usage=argparse.SUPPRESS)
        self.set_defaults(do_train=True)
        self._must_evaluate = must_evaluate

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        given, rest = super().parse_known_args(args, namespace)
        if given.trainer not in _TRAINERS:
            raise ValueError(f"trainer must be tailrl or rlcpr, got {given.trainer!r}")
        if given.do_predict:
            raise ValueError("do_predict is not supported. To sample a model, run `evaluate`")
        if self._must_evaluate or (given.do_eval and not given.do_train):
            evaluation.leave_out_training(given)
        elif not given.do_train:
            raise ValueError("do_train and do_eval are both false, so there is nothing to do")
        elif given.do_eval and given.eval_strategy == "no":
            given.eval_strategy = "steps"
            given.eval_steps = _LAST_STEP
        return given, rest


def _count(text: str) -> int:
    """Parses a positive integer."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _options_parser(command: str | None) -> argparse.ArgumentParser:
    """Builds the parser of the options that a YAML file cannot hold."""
    prog = f"tailrl-kernels {command}" if command else "python -m tailrl_kernels.integrations.trl"
    parser = argparse.ArgumentParser(
        prog,
        usage="%(prog)s --config FILE [options]",
        description=_DESCRIPTIONS[command or "train"],
        add_help=False,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-h", "--help", action="store_true", help="show these options, and then TRL's")
    add("--config", metavar="FILE", help="a YAML file of settings; flags override it")
    add = parser.add_argument_group("to evaluate without training").add_argument
    add(
        "--models",
        "--model",
        nargs="+",
        action="extend",
        metavar="MODEL",
        help="names, checkpoints or LoRA folders; default: the model that training starts from",
    )
    add(
        "--samples",
        type=_count,
        metavar="N",
        help="samples of each problem; default: num_generations_eval, or else num_generations",
    )
    add("--problems", type=_count, metavar="N", help="a fixed random subset; default: all")
    return parser


def _help(parser: argparse.ArgumentParser) -> str:
    """Returns the help on this library's options and settings, followed by that on TRL's."""
    group = parser.add_argument_group("settings of tailrl_kernels, as flags or in the YAML file")
    for setting in fields(RLCPRConfig) + fields(_Choice):
        if setting.name in ("trainer", *added_fields(RLCPRConfig)):
            group.add_argument(f"--{setting.name}", metavar="X", help=setting.metadata["help"])
    of_trl = grpo.make_parser()
    of_trl.usage = argparse.SUPPRESS
    of_trl.description = "The settings of TRL follow."
    return f"{parser.format_help()}\n{of_trl.format_help()}"


def _run_script(settings: _Settings, make_trainer: Callable[..., Any]) -> None:
    """Runs TRL's script, which loads the dataset and the reward functions for `make_trainer`."""
    if "GRPOTrainer" not in grpo.main.__code__.co_varnames:  # It would train plain GRPO.
        raise unsupported("trl", "its GRPO script no longer imports GRPOTrainer when it runs")
    # `test_split_size` draws from NumPy, which the script does not seed. Each rank, resumed run and
    # evaluation would hold out other rows, and so be tested on rows that were trained on.
    np.random.seed(settings.config.data_seed or 0)
    with mock.patch.object(trl, "GRPOTrainer", side_effect=make_trainer) as called:
        try:
            grpo.main(*settings)
        except KeyError as error:
            script = settings.script
            if called.called or error.args != (script.dataset_test_split,):
                raise
            raise UsageError(
                f"the dataset has no split {script.dataset_test_split!r} to evaluate on. Name one "
                "with dataset_test_split"
            ) from None


def _trainer_arguments(settings: _Settings) -> dict[str, Any]:
    """Returns what TRL's script would give a trainer, with the test split as the training set."""
    settings.script.dataset_train_split = settings.script.dataset_test_split
    arguments: dict[str, Any] = {}

    class Collected(Exception):
        """Ends the script before it trains."""

    def collect(**given: Any) -> None:
        arguments.update(given)
        raise Collected

    with suppress(Collected):
        _run_script(settings, collect)
    return arguments


def main(arguments: list[str] | None = None, command: str | None = None) -> None:
    """Parses TRL's arguments and ours, and trains or evaluates. `command` is the one typed."""
    parser = _options_parser(command)
    try:
        require_trl("1.15", "this command", "TRL's script ignored resume_from_checkpoint before")
    except RuntimeError as error:
        parser.error(f"{error}. In Python, attach and TailRLTrainer work with it")
    options, flags = parser.parse_known_args(arguments)
    if options.help:
        with suppress(BrokenPipeError):  # It is long, so it is often piped into `head`.
            print(_help(parser))
        return
    if options.config:
        flags += ["--config", options.config]
    if os.getcwd() not in sys.path:  # For an estimator's path. `python -m` does it, a script not.
        sys.path.insert(0, os.getcwd())
    of_settings = _SettingsParser(parser.prog, must_evaluate=command == "evaluate")
    try:
        *parsed, choice = of_settings.parse_args_and_config(flags)
    except (ValueError, OSError, yaml.YAMLError) as error:
        parser.error(str(error))
    settings = _Settings(*parsed)
    trainer_class = _TRAINERS[choice.trainer]
    request = evaluation.Request(options.models, options.samples, options.problems)
    if settings.config.do_train and any(request):
        parser.error("--models, --samples and --problems are for `tailrl-kernels evaluate`")
    try:
        if settings.config.do_train:
            _run_script(settings, trainer_class)
        else:
            evaluation.evaluate(trainer_class, _trainer_arguments(settings), request)
    except UsageError as error:
        parser.error(str(error))
