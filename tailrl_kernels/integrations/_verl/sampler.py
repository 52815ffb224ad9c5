"""Draws verl's prompts by entropy, which is measured before the trainer's workers start."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
import torch
from torch import Tensor
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.fs import copy_to_local
from verl.utils.model import get_hf_auto_model_class

from ... import lm
from ..._core.digests import digest
from ..._sampler import RetentionSampler
from ...lm._tokens import ReplyReader
from .. import _entropies
from .settings import setting

_SECONDS_FOR_GPUS = 60


def _entropies_on_a_worker(settings: Any, prompts: list[list[int]], marker: lm.Marker) -> Tensor:
    """Loads the model that the actor will start from, adapter included, and measures entropies."""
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
        model, config.tokenizer, prompts, marker=marker, distributed=False
    ).cpu()


def _free_gpus() -> float:
    """Returns how many of the cluster's GPUs Ray has not given out."""
    return ray.available_resources().get("GPU", 0)


def _measure(config: Any, prompts: list[list[int]], marker: lm.Marker) -> Tensor:
    """Measures entropies on the cluster's GPUs, which the trainer's workers have not taken yet."""
    per_node = config.trainer.n_gpus_per_node
    free = _free_gpus()
    gpus = min(per_node * config.trainer.nnodes, int(ray.cluster_resources().get("GPU", 0)))
    # A model that needs several GPUs to generate needs them here too.
    each = min(config.actor_rollout_ref.rollout.tensor_model_parallel_size, per_node, gpus)
    tasks = gpus // each if gpus else 1
    model = config.actor_rollout_ref.model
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


def _files(path: str | None) -> list[tuple[str, int, int]]:
    """Lists a folder's files with their sizes and times, to tell apart weights that were saved to
    it.
    """
    files = sorted(file for file in Path(path).glob("*") if file.is_file()) if path else []
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


class Entropies:
    """The training set's entropies: the resumed checkpoint's, or those stored, or measured."""

    def __init__(
        self, trainer: Any, model_config: Any, reader: ReplyReader, resumed: Path | None
    ) -> None:
        config, dataset = trainer.config, trainer.train_dataset
        chats = [dataset[i]["raw_prompt"] for i in range(len(dataset))]
        template = setting(config.data, "apply_chat_template_kwargs")
        prompts = [reader.prompt(chat, template) for chat in chats]
        # The tokens may change with the day, where a template prints it. The rows do not.
        self._keys = {"rows": digest(chats), "prompts": digest(prompts)}
        values = None if resumed is None else self._of_checkpoint(resumed, len(prompts))
        self._values = (
            self._of_model(config, model_config, reader, prompts) if values is None else values
        )

    def _of_checkpoint(self, checkpoint: Path, count: int) -> Tensor | None:
        """Returns the entropies of the checkpoint that is resumed, or None if they must be
        measured.

        Some checkpoints have them in the folder above, with a hash of the tokens alone.
        """
        saved = _entropies.resumed([checkpoint, checkpoint.parent])
        if saved is None:
            return None
        if len(saved["entropies"]) != count or (self._keys | saved)["rows"] != self._keys["rows"]:
            if not (checkpoint / "data.pt").exists():
                return None
            raise ValueError(
                f"{checkpoint} drew its prompts from other rows than data.train_files now has. To "
                "go on with the new ones, delete its data.pt"
            )
        if "rows" not in saved and saved["prompts"] != self._keys["prompts"]:
            warnings.warn(
                f"the prompts' tokens differ from those of {checkpoint}, as when a template prints "
                "the date. Its entropies are kept, which is right if the rows are the same",
                stacklevel=2,
            )
        return saved["entropies"]

    def _of_model(
        self, config: Any, model_config: Any, reader: ReplyReader, prompts: list[list[int]]
    ) -> Tensor:
        """Returns the stored entropies if they are of this model and these prompts, or measures
        them.
        """
        model, folder = config.actor_rollout_ref.model, config.trainer.default_local_dir
        adapter, overrides = setting(model, "lora_adapter_path"), setting(model, "override_config")
        revision = getattr(model_config.hf_config, "_commit_hash", None)
        files = _files(model_config.local_path), _files(adapter)
        keys = self._keys | {
            "model": digest(model.path, reader.marker),
            "settings": digest(adapter, overrides, model_config.hf_config_path),
            "weights": digest(_entropies.METHOD, revision, *files),
        }
        entropies = _entropies.cached(folder, **keys)
        if entropies is None:
            entropies = _measure(config, prompts, reader.marker)
            _entropies.write(folder, entropies, **keys)
        return entropies

    def save(self, checkpoint: Path) -> None:
        """Writes the entropies into a checkpoint."""
        _entropies.write(checkpoint, self._values, **self._keys)

    def replace_loader(self, trainer: Any, make: Callable[..., RetentionSampler]) -> None:
        """Gives the trainer a loader like its own that draws prompts by entropy."""
        dataset, old = trainer.train_dataset, trainer.train_dataloader
        draws = len(dataset) // old.batch_size * old.batch_size
        trainer.train_dataloader = StatefulDataLoader(
            dataset,
            batch_size=old.batch_size,
            num_workers=old.num_workers,
            drop_last=old.drop_last,
            collate_fn=old.collate_fn,
            sampler=make(self._values, draws, trainer.config.data.get("seed") or 0),
        )
