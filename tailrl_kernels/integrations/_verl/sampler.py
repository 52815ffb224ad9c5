"""Draws verl's prompts by entropy, which is measured before the trainer's workers start."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import torch
from torch import Tensor
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.fs import copy_to_local
from verl.utils.model import get_hf_auto_model_class

from ... import lm
from ..._api.sampler import RetentionSampler
from ..._lm.tokens import Writer
from .. import _entropies
from .batch import setting

_SECONDS_FOR_GPUS = 60


def _entropies_on_a_worker(settings: Any, prompts: list[list[int]], marker: lm.Marker) -> Tensor:
    """With the model that the actor will start from, its overrides and its adapter included."""
    config = omega_conf_to_dataclass(settings)
    model = get_hf_auto_model_class(config.hf_config).from_pretrained(
        config.local_path,
        config=config.hf_config,
        trust_remote_code=config.trust_remote_code,
        dtype="auto",
        # verl's default, flash attention, takes neither float32 nor a CPU.
        attn_implementation=config.override_config.get("attn_implementation"),
        device_map="auto" if torch.cuda.is_available() else None,
    )
    if config.lora_adapter_path:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, copy_to_local(config.lora_adapter_path))
    return lm.direct_entropies(
        model, config.tokenizer, prompts, marker=marker, batch_size=32, distributed=False
    ).cpu()


def _free_gpus() -> float:
    return ray.available_resources().get("GPU", 0)


def _measure(config: Any, prompts: list[list[int]], marker: lm.Marker) -> Tensor:
    """On the cluster's GPUs, which the trainer's workers have not taken yet."""
    per_node, free = config.trainer.n_gpus_per_node, _free_gpus()
    gpus = min(per_node * config.trainer.nnodes, int(ray.cluster_resources().get("GPU", 0)))
    # A model that needs several GPUs to generate needs them here too.
    each = min(config.actor_rollout_ref.rollout.tensor_model_parallel_size, per_node, gpus)
    tasks, model = gpus // each if gpus else 1, config.actor_rollout_ref.model
    task = ray.remote(num_gpus=each, max_calls=1)(_entropies_on_a_worker)
    parts = ray.get([task.remote(model, prompts[i::tasks], marker) for i in range(tasks)])
    # Ray shows a task's GPUs as taken for a moment after it returns, and verl looks only once.
    deadline = time.monotonic() + _SECONDS_FOR_GPUS
    while _free_gpus() < min(free, gpus) and time.monotonic() < deadline:
        time.sleep(0.05)
    entropies = torch.empty(len(prompts), dtype=torch.float32)
    for i, part in enumerate(parts):
        entropies[i::tasks] = part
    return entropies


def _resumed_folder(trainer: Any) -> Path | None:
    """The folder that holds the checkpoint from which verl will resume."""
    if trainer.resume_mode == "resume_path":
        return Path(trainer.resume_from_path).absolute().parent
    if trainer.resume_mode == "auto" and find_latest_ckpt_path(trainer.default_local_dir):
        return Path(trainer.default_local_dir)
    return None


def _files(path: str | None) -> list[tuple[str, int, int]]:
    """Tells apart weights that were saved to the same folder."""
    files = sorted(file for file in Path(path).glob("*") if file.is_file()) if path else []
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _stored_or_measured(config: Any, model_config: Any, writer: Writer, dataset: Any) -> Tensor:
    template, model = (
        setting(config.data, "apply_chat_template_kwargs"),
        config.actor_rollout_ref.model,
    )
    prompts = [writer.prompt(dataset[i]["raw_prompt"], template) for i in range(len(dataset))]
    adapter, overrides = setting(model, "lora_adapter_path"), setting(model, "override_config")
    keys = {
        "prompts": _entropies.digest(prompts),
        "model": _entropies.digest(model.path, writer.marker),
        "settings": _entropies.digest(adapter, overrides, model_config.hf_config_path),
    }
    folder, resumed = config.trainer.default_local_dir, _resumed_folder(config.trainer)
    for place in [resumed, folder] if resumed else []:
        if (entropies := _entropies.read(place, is_resuming=True, **keys)) is not None:
            if Path(place).resolve() != Path(folder).resolve():
                _entropies.write(folder, entropies, **keys)  # For resuming this run in turn.
            return entropies
    revision = getattr(model_config.hf_config, "_commit_hash", None)
    files = _files(model_config.local_path), _files(adapter)
    keys["weights"] = _entropies.digest(_entropies.METHOD, revision, *files)
    entropies = _entropies.read(folder, is_resuming=False, **keys)
    if entropies is None:
        entropies = _measure(config, prompts, writer.marker)
        _entropies.write(folder, entropies, **keys)
    return entropies


def replace_loader(
    trainer: Any, model_config: Any, writer: Writer, make: Callable[..., RetentionSampler]
) -> None:
    config, dataset, old = trainer.config, trainer.train_dataset, trainer.train_dataloader
    entropies = _stored_or_measured(config, model_config, writer, dataset)
    draws = len(dataset) // old.batch_size * old.batch_size
    trainer.train_dataloader = StatefulDataLoader(
        dataset,
        batch_size=old.batch_size,
        num_workers=old.num_workers,
        drop_last=old.drop_last,
        collate_fn=old.collate_fn,
        sampler=make(entropies, draws, config.data.get("seed") or 0),
    )
