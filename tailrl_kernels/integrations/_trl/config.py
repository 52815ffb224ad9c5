"""The trainers' settings as fields of a config, for TrlParser's YAML and command line."""

import dataclasses
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import transformers
import trl

from .._versions import unsupported

if not hasattr(trl, "GRPOTrainer"):
    raise unsupported("trl", "it has no GRPOTrainer")

_Mapping = dict | str | None  # The form that TrlParser takes a mapping in.
_MAPPINGS = "estimator_options", "rlcpr", "reward_bounds", "marker", "retention"


def _field(text: str, **more: Any) -> Any:
    """Returns a field that defaults to None, with its text for --help."""
    return dataclasses.field(default=None, metadata={"help": text, **more})


def _switch(text: str) -> Any:
    """Returns a field that is a flag or a mapping.

    On the command line, its name alone turns it on.
    """
    return _field(f"{text}: true, false, or its options.", nargs="?", const="true")


@dataclass
class TailRLConfig(trl.GRPOConfig):
    """GRPOConfig with TailRLTrainer's arguments as fields. None leaves one at its default.

    On the command line, a mapping is JSON. GRPOTrainer itself refuses this config.
    """

    estimator: str | None = _field("A name such as tailrl or native, an objective, or a path.")
    estimator_options: _Mapping = _field("The estimator's options.")
    rlcpr: _Mapping = _switch("RLCPR's length penalty")
    rlcpr_posterior: str | None = _field("The reward function that gives RLCPR's posteriors.")
    reward_bounds: _Mapping = _field("Reward functions' lowest and highest scores, by name.")

    def __post_init__(self) -> None:
        # transformers parses this as a path, though `train` also takes True for the last one.
        resume: Any = self.resume_from_checkpoint  # type: ignore[has-type]
        if isinstance(resume, str):
            self.resume_from_checkpoint = {"true": True, "false": None}.get(resume.lower(), resume)
        for name in added_fields(type(self)):
            text = getattr(self, name)
            if name in _MAPPINGS and isinstance(text, str):
                try:
                    is_flag = text.lower() in ("true", "false")
                    setattr(self, name, json.loads(text.lower() if is_flag else text))
                except ValueError:
                    raise ValueError(f"{name} must be JSON, got {text!r}") from None
        super().__post_init__()


@dataclass
class RLCPRConfig(TailRLConfig):
    """TailRLConfig with RLCPRTrainer's arguments too. `marker` has the fields of ``lm.Marker``."""

    answer_column: str | None = _field("The dataset's column of reference answers.")
    drop_bad_answers: bool | None = _field("Leave out rows without a usable reference.")
    marker: _Mapping = _field("How answers are marked.")
    score: str | None = _field("joint, closed or mean.")
    baseline: bool | None = _field("Subtract each answer's probability without reasoning.")
    format_weight: float | None = _field("What a rollout without a final answer loses.")
    retention: _Mapping = _switch("Sampling by entropy")


# training_args.bin names them by this.
TailRLConfig.__module__ = RLCPRConfig.__module__ = "tailrl_kernels.integrations.trl"


def added_fields(kind: type) -> list[str]:
    """Returns the names of the fields that this library adds to a class of config."""
    ours = (base for base in (TailRLConfig, RLCPRConfig) if issubclass(kind, base))
    return [name for base in ours for name in inspect.get_annotations(base)]


def check_config_agrees(config: Any, options: dict[str, Any]) -> None:
    """Refuses a config that has one of `attach`'s options, unless the trainer is to obey it."""
    for name, value in options.items():
        if hasattr(config, name) and not isinstance(config, TailRLConfig):
            raise ValueError(f"nothing reads {name} on the config; make it a TailRLConfig")
        _check_same(name, getattr(config, name, None), value)


def _check_same(name: str, field: Any, keyword: Any) -> None:
    """Refuses a setting that has one value on the config, and another as a keyword."""
    if field is not None and field != keyword:
        raise ValueError(f"{name} is {field!r} on the config, but {keyword!r} as a keyword")


def _config_among(arguments: tuple[Any, ...], keywords: dict[str, Any], position: int) -> Any:
    """Returns the config among a trainer's arguments, or None."""
    return keywords.get("args", arguments[position] if len(arguments) > position else None)


def reads_its_config(init: Callable[..., None]) -> Callable[..., None]:
    """Passes a config's fields to a trainer's __init__ as keywords."""

    @wraps(init)
    def configured(self: Any, *arguments: Any, **keywords: Any) -> None:
        config = _config_among(arguments, keywords, position=2)
        if not vars(self).get("_has_read_its_config"):
            self._has_read_its_config = True
            for name in added_fields(type(config)):
                value = getattr(config, name)
                if value is not None:
                    _check_same(name, value, keywords.setdefault(name, value))
        init(self, *arguments, **keywords)

    return configured


def _refusing_our_configs(init: Callable[..., None]) -> Callable[..., None]:
    """Wraps Trainer's __init__, since GRPOTrainer would ignore our fields and train GRPO."""

    @wraps(init)
    def checked(self: Any, *arguments: Any, **keywords: Any) -> None:
        config = _config_among(arguments, keywords, position=1)
        if isinstance(config, TailRLConfig) and not vars(self).get("_has_read_its_config"):
            given = {name: getattr(config, name) for name in added_fields(type(config))}
            if {k: v for k, v in given.items() if v not in (None, False)} != {
                "estimator": "native"
            }:
                trainer = "RLCPRTrainer" if isinstance(config, RLCPRConfig) else "TailRLTrainer"
                raise TypeError(
                    f"{type(self).__name__} does not read a {type(config).__name__}, and would "
                    f"train plain GRPO. Use {trainer}, from tailrl_kernels.integrations.trl: "
                    "TailRLTrainer and its subclasses take all of GRPOTrainer's arguments. For "
                    "another subclass of GRPOTrainer, pass a GRPOConfig, and call attach"
                )
        init(self, *arguments, **keywords)

    return checked


# A config is not told which trainer it is given to, so the check has to be in the trainer. It
# goes into the base class, since Unsloth rebuilds GRPOTrainer from its source.
transformers.Trainer.__init__ = _refusing_our_configs(transformers.Trainer.__init__)
