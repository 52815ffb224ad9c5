"""TRL's own GRPO script, with this library's trainer in the place of GRPOTrainer."""

from dataclasses import dataclass, field
from unittest import mock

import trl
from trl.scripts import grpo

from .._versions import unsupported
from .config import RLCPRConfig
from .rlcpr import RLCPRTrainer
from .tailrl import TailRLTrainer

_TRAINERS = {"tailrl": TailRLTrainer, "rlcpr": RLCPRTrainer}


@dataclass
class _Choice:
    """The launcher's own argument."""

    trainer: str = field(default="tailrl", metadata={"help": "tailrl, or rlcpr: no verifier."})


def main(arguments: list[str] | None = None) -> None:
    """Parses TRL's arguments and ours, and trains."""
    kinds = grpo.GRPOScriptArguments, RLCPRConfig, trl.ModelConfig, trl.DatasetMixtureConfig
    parser = trl.TrlParser((*kinds, _Choice), prog="python -m tailrl_kernels.integrations.trl")
    *settings, choice = parser.parse_args_and_config(arguments)
    if choice.trainer not in _TRAINERS:
        raise ValueError(f"trainer must be tailrl or rlcpr, got {choice.trainer!r}")
    if "GRPOTrainer" not in grpo.main.__code__.co_varnames:  # It would train plain GRPO.
        raise unsupported("trl", "its GRPO script no longer imports GRPOTrainer when it runs")
    with mock.patch.object(trl, "GRPOTrainer", _TRAINERS[choice.trainer]):
        grpo.main(*settings)
