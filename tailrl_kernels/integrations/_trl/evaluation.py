"""The command `evaluate`: samples models with the settings that train, and logs their rewards."""

import os
import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from accelerate.utils.memory import clear_device_cache
from transformers.trainer_utils import has_length
from trl.trainer import grpo_trainer

from ..._reward_log import FILE
from ...evaluation._sampled import summary
from ...evaluation._tables import printable
from . import checkpoints
from .checkpoints import Source, UsageError
from .rlcpr import RLCPRTrainer
from .sampling import SamplingRLCPRTrainer, SamplingTrainer

# Settings that only training needs, with values that ask for nothing and pass TRL's checks.
_NO_TRAINING = {
    # No advantages, loss or reference model.
    "do_train": False,
    "estimator": "native",
    "estimator_options": None,
    "rlcpr": False,
    "rlcpr_posterior": None,
    "loss_type": "dapo",
    "importance_sampling_level": "token",
    "beta": 0.0,
    "sync_ref_model": False,
    "vllm_importance_sampling_correction": False,
    "gradient_checkpointing": False,
    # No schedule. A step would be two batches, and hold whole groups of two.
    "max_steps": 1,
    "num_generations": 2,
    "num_iterations": 1,
    "gradient_accumulation_steps": 2,
    "generation_batch_size": None,
    "steps_per_generation": None,
    "eval_strategy": "no",
    "load_best_model_at_end": False,
    "dataloader_drop_last": False,
    # Nothing is uploaded, and the training run's files stay as they are.
    "push_to_hub": False,
    "report_to": "none",
    "log_completions": False,
    "log_completions_hub_repo": None,
    # Each rank holds the whole model. transformers shards one only when it starts to train.
    "fsdp": None,
    "fsdp_config": None,
    "deepspeed": None,
    "parallelism_config": None,
}
_SHARDING = ("ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_PARALLELISM_CONFIG")
# What saving a model changes in its config.
_BOOKKEEPING = ("_name_or_path", "transformers_version", "dtype", "use_cache", "_token_id")


class Request(NamedTuple):
    """The options of `evaluate`. None leaves one at its default."""

    models: list[str] | None
    samples: int | None
    problems: int | None


def leave_out_training(settings: Namespace) -> None:
    """Changes parsed settings, and those of `accelerate launch`, so that they only sample."""
    settings.num_generations_eval = settings.num_generations_eval or settings.num_generations
    settings.per_device_train_batch_size = settings.per_device_eval_batch_size  # It sizes vLLM.
    if settings.trainer == "rlcpr":
        settings.retention = False
    vars(settings).update(_NO_TRAINING)
    for name in _SHARDING:
        os.environ.pop(name, None)


def _some_problems(dataset: Any, count: int | None) -> Any:
    """Returns `count` rows, which are the same in every run. Of a stream they are the first."""
    if count is None:
        return dataset
    if not has_length(dataset):
        return dataset.take(count)
    return dataset if count >= len(dataset) else dataset.shuffle(seed=0).take(count)


def _architecture(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a model's config without what saving the model changes."""
    return {
        key: _architecture(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).endswith(_BOOKKEEPING)
    }


def _check_one_architecture(sources: list[Source]) -> None:
    """Refuses models that one vLLM engine cannot hold in turn."""
    first, *others = (_architecture(source.architecture.to_dict()) for source in sources)
    for source, other in zip(sources[1:], others, strict=True):
        differing = sorted(key for key in first | other if first.get(key) != other.get(key))
        if differing:
            raise UsageError(
                f"{sources[0].name!r} and {source.name!r} differ in {differing[0]}, so one vLLM "
                "engine cannot hold both. Evaluate them one at a time"
            )


@contextmanager
def _one_vllm_engine() -> Iterator[None]:
    """Lets later trainers take over the first one's vLLM. Each sends its weights before it samples.

    A second engine would not fit beside the first, and a server takes one client at a time.
    """
    start = grpo_trainer.VLLMGeneration
    engine: Any = None

    def shared(*, model: Any, accelerator: Any, **options: Any) -> Any:
        nonlocal engine
        engine = engine or start(model=model, accelerator=accelerator, **options)
        engine.model = model
        engine.accelerator = accelerator
        return engine

    with mock.patch.object(grpo_trainer, "VLLMGeneration", shared):
        yield


def _evaluate_one(trainer: Any, name: str, samples: int) -> None:
    """Samples a trainer's model, and prints its curve."""
    metrics = trainer.sample(name, samples)
    if trainer.use_vllm:  # So that the model is freed before the next one is loaded.
        trainer.vllm_generation.model = trainer.vllm_generation.accelerator = None
    batch = trainer._tailrl.monitor.last_evaluation
    if batch is None:
        raise UsageError("the test split has no rows")
    if trainer.accelerator.is_main_process:
        replies = (
            f"Replies have {metrics['eval_completions/mean_length']:.1f} tokens on average, and "
            f"{metrics['eval_completions/clipped_ratio']:.0%} reach max_completion_length."
        )
        bounds = trainer.args.reward_bounds or {}
        print(f"\n{summary(name, batch, trainer.reward_func_names, bounds, replies)}\n")


def _next_steps(folder: str, names: list[str], is_only_model: bool) -> str:
    """Returns lines on where the rewards are, and on the commands that read them."""

    def command(name: str, *options: str) -> str:
        return "  " + printable(shlex.join(["tailrl-kernels", name, folder, *options]))

    first = f"checkpoint={names[0]}"
    last = f"checkpoint={names[-1]}"
    lines = [
        f"The rewards are in {printable(str(Path(folder, FILE)))}.",
        "To see whether TailRL is worth a run:",
        command("preview", *([] if is_only_model else ["--split", "eval", "--where", last])),
    ]
    if len(names) > 1:
        lines.append("To compare the last model with the first:")
        lines.append(
            command("compare", "--split", "eval", "--where", last, "--against-where", first)
        )
    return "\n".join(lines)


def evaluate(trainer_class: type, arguments: dict[str, Any], request: Request) -> None:
    """Evaluates each model in turn. All ranks must call this.

    Args:
        trainer_class: The trainer that the settings would train with.
        arguments: Its keyword arguments, with the test split as ``train_dataset``.
        request: What to evaluate.
    """
    config = arguments["args"]
    names = request.models or [checkpoints.starting_model(arguments)]
    sources = [checkpoints.find(name, arguments) for name in names]  # A typo fails at once.
    if config.use_vllm:
        _check_one_architecture(sources)
    dataset = _some_problems(arguments["train_dataset"], request.problems)
    arguments = arguments | {"train_dataset": dataset, "eval_dataset": dataset}
    samples = request.samples or config.num_generations_eval
    kind = SamplingRLCPRTrainer if trainer_class is RLCPRTrainer else SamplingTrainer
    is_only_model = len(names) == 1 and not Path(config.output_dir, FILE).exists()

    with _one_vllm_engine():
        for source in sources:
            _evaluate_one(checkpoints.trainer_for(source, kind, arguments), source.name, samples)
            clear_device_cache(garbage_collection=True)
    if config.process_index == 0:
        print(_next_steps(config.output_dir, names, is_only_model))
