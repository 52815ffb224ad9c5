"""Loads what `evaluate` is asked for: a model's name, a checkpoint, or a LoRA folder."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils import cached_file, find_adapter_config_file


class UsageError(ValueError):
    """A mistake in a command's options, which is reported without a traceback."""


class Source(NamedTuple):
    """Where a model's weights come from.

    Attributes:
        name: As the user gave it.
        base: The name of the full model, which is `name` unless that is an adapter.
        revision: The full model's.
        architecture: Its config.
        adapter: The PEFT config, if `name` is an adapter.
    """

    name: str
    base: str
    revision: str | None
    architecture: Any
    adapter: Any = None


def starting_model(arguments: dict[str, Any]) -> str:
    """Returns the model that training would start from, given a trainer's arguments."""
    config = arguments["args"]
    resumed = config.resume_from_checkpoint
    if resumed is True:
        resumed = Path(config.output_dir).is_dir() and get_last_checkpoint(config.output_dir)
        if not resumed:
            raise UsageError(f"resume_from_checkpoint is true, but {config.output_dir} has none")
    if not (resumed or arguments["model"]):
        raise UsageError("name a model, with --models or model_name_or_path")
    return resumed or arguments["model"]


def find(name: str, arguments: dict[str, Any]) -> Source:
    """Looks a model up without loading its weights. `arguments` are the configured trainer's."""
    options = arguments["args"].model_init_kwargs

    def revision_of(model: str) -> str | None:
        return options.get("revision") if model == arguments["model"] else None

    path = Path(name)
    if not path.exists() and len(path.parts) > 2:  # A name on the Hub has at most one slash.
        raise UsageError(f"there is no folder {name!r}")
    try:
        adapter = None
        base = name
        if find_adapter_config_file(name, revision=revision_of(name)):
            from peft import PeftConfig

            adapter = PeftConfig.from_pretrained(name, revision=revision_of(name))
            base = adapter.base_model_name_or_path
        revision = getattr(adapter, "revision", None) or revision_of(base)
        trusts = options.get("trust_remote_code", False)
        architecture = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=trusts)
    except (OSError, ValueError) as error:
        what = repr(name) if base == name else f"{base!r}, the base model of {name!r}"
        raise UsageError(f"cannot load {what}: {error}") from None
    return Source(name, base, revision, architecture, adapter)


def _processor_beside(adapter: str, trusts: bool) -> Any:
    """Returns the tokenizer or processor that was saved with an adapter, or None."""
    kinds = {
        "processor_config.json": AutoProcessor,
        "preprocessor_config.json": AutoProcessor,
        "tokenizer_config.json": AutoTokenizer,
    }
    for file, kind in kinds.items():
        if cached_file(adapter, file, _raise_exceptions_for_missing_entries=False):
            sides = {"padding_side": "left", "truncation_side": "left"}
            return kind.from_pretrained(adapter, trust_remote_code=trusts, **sides)
    return None


def trainer_for(source: Source, trainer_class: type, arguments: dict[str, Any]) -> Any:
    """Returns a trainer that holds a model. `arguments` are those for the configured one."""
    config = copy.copy(arguments["args"])
    config.model_init_kwargs = config.model_init_kwargs | {"revision": source.revision}
    changes = {"model": source.base, "args": config, "reward_funcs": [*arguments["reward_funcs"]]}
    if source.adapter is not None:
        changes["peft_config"] = source.adapter
        changes["processing_class"] = _processor_beside(source.name, config.trust_remote_code)
    elif source.name != arguments["model"] and arguments.get("quantization_config") is None:
        # A new adapter changes no output, but hides the layers below it from the fingerprint. The
        # configured model keeps it, so that the log knows it as step 0. A quantized one needs it.
        changes["peft_config"] = None
    trainer = trainer_class(**arguments | changes)
    if source.adapter is not None:
        loaded = trainer.model.load_adapter(source.name, "default")
        if loaded.missing_keys or loaded.unexpected_keys:
            key = [*loaded.missing_keys, *loaded.unexpected_keys][0]
            raise UsageError(f"the adapter {source.name!r} does not fit {source.base!r}, at {key}")
    return trainer
