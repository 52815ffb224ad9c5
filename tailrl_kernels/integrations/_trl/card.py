"""Makes TRL's model card and Hub tags name the method that trained the model."""

from collections.abc import Sequence
from typing import Any

from ... import __version__
from ..._pipeline.pipeline import Pipeline
from ..._pipeline.registry import ESTIMATORS
from .._versions import unsupported
from .releases import trl_is_at_least

_TITLES = {name: name.upper() for name in ESTIMATORS} | {"tailrl": "TailRL", "maxrl": "MaxRL"}


def name_the_method(trainer: Any, pipeline: Pipeline, rlcpr_parts: Sequence[str] = ()) -> None:
    """Sets the name and tags of the trainer's card. Its model, if it has one yet, gets the tags.

    The card says "This model was trained with <name>, a method introduced in <GRPO's paper>".
    Before TRL 0.24 that sentence is fixed, so only the tags name the method.
    """
    base = type(trainer)
    settings = pipeline.settings()
    title = settings["estimator"] or "grpo"
    if settings["estimator"] is None and not rlcpr_parts:  # It is TRL's own method.
        return
    tags = [title] if title in _TITLES else []
    if rlcpr_parts or settings["rlcpr"] is not None:
        tags.append("rlcpr")
    trainer._tag_names = list(dict.fromkeys([*trainer._tag_names, "tailrl_kernels", *tags]))
    if hasattr(getattr(trainer, "model", None), "add_model_tags"):
        trainer.model.add_model_tags(trainer._tag_names)
    if not trl_is_at_least("0.24"):
        return

    if not (hasattr(base, "_name") and hasattr(base, "_paper")):
        raise unsupported("trl", "its trainers no longer say what their model card names")
    options = {k: v for k, v in (settings["estimator_options"] or {}).items() if k != "weights"}
    method = f"{_TITLES.get(title, f'`{title}`')} advantages{_listed(options)}"
    parts = list(rlcpr_parts)
    if settings["rlcpr"] is not None:
        ties = {k: settings[k] for k in ["tie_tolerance"] if settings[k] is not None}
        parts.append(f"length penalty{_listed(settings['rlcpr'] | ties)}")
    if parts:
        method = f"RLCPR's {', '.join(parts)} and {method}"
    trainer._name = f"{method}, from tailrl_kernels {__version__}, in the loop of {base._name}"
    # The card would offer GRPO's citation as that of the whole name.
    trainer._paper = {key: value for key, value in base._paper.items() if key != "citation"}


def _listed(options: dict[str, str]) -> str:
    """Returns options in brackets, as Markdown, or nothing if there are none."""
    return f" (`{', '.join(f'{k}={v}' for k, v in options.items())}`)" if options else ""
