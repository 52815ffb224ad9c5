"""RLCPRTrainer's entropies: measured once, stored, and turned into TRL's order of prompts."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Sampler

from ... import lm
from ..._core import arguments as check
from ..._core.digests import digest
from ..._sampler import RetentionSampler
from .. import _entropies
from .weights import shard

_NO_EFFECT = ("_name_or_path", "base_model_name_or_path", "use_cache")  # On entropies.
# Entropies derive from the training data. The trainer uploads no name that starts with "_".
_PRIVATE = "_rlcpr"


@dataclass
class _RepeatedDraws(Sampler[int]):
    """Repeats the sampler's draws as GRPOTrainer needs them.

    Each prompt comes for a whole group, and each batch for all its steps.

    Args:
        make_draws: Returns the sampler. It is called only when prompts are first needed, since the
            trainer makes its loader before it has placed or sharded the model.
        epoch: Returns the trainer's epoch.
        count: The prompts of an epoch.
        batch: The prompts of a batch.
        size: The rollouts of a prompt.
        steps: The steps that a batch serves.
    """

    make_draws: Callable[[], RetentionSampler]
    epoch: Callable[[], int]
    count: int
    batch: int
    size: int
    steps: int

    def __len__(self) -> int:
        return self.count * self.size * self.steps

    def __iter__(self) -> Iterator[int]:
        draws = self.make_draws()
        # Asked for, since accelerate's set_epoch does not reach a sampler that it shards and skips.
        draws.set_epoch(self.epoch())
        for batch in torch.tensor(list(draws), dtype=torch.int64).view(-1, self.batch):
            yield from batch.repeat_interleave(self.size).repeat(self.steps).tolist()


def _weights_digest(model: Any, accelerator: Any) -> list[int]:
    """Hashes a few numbers of each parameter, which tell one model's weights from another's.

    There is a hash for each distinct shard. LoRA starts as a no-op with a random half, which counts
    only once the other is not zero.
    """
    named = {name: shard(parameter).detach() for name, parameter in model.named_parameters()}
    is_adapted = any(p.any() for name, p in named.items() if "lora_B" in name)
    numbers = [
        (p.flatten()[:8].tolist(), p.sum(dtype=torch.float32).item())
        for name, p in named.items()
        if is_adapted or "lora_A" not in name
    ]
    local = torch.tensor([int(digest(numbers)[:15], 16)], device=accelerator.device)
    return list(dict.fromkeys(accelerator.gather(local).tolist()))


def _config_digest(model: Any) -> list[Any]:
    """Returns the settings of the model and its adapters that can affect entropies."""
    config = {k: v for k, v in model.config.to_dict().items() if k not in _NO_EFFECT}
    adapters = getattr(model, "peft_config", {}).values()
    return [config, [(a.to_dict() | dict.fromkeys(_NO_EFFECT)) for a in adapters]]


class Retention:
    """The entropies of one training set."""

    def __init__(
        self, trainer: Any, make: Callable[..., RetentionSampler], given: Tensor | None
    ) -> None:
        self._trainer = trainer
        self._make = make
        self.entropies = given
        self._folder = Path(trainer.args.output_dir, _PRIVATE)
        self._is_given = given is not None
        self._key = ""
        if trainer.args.shuffle_dataset is False:
            raise ValueError(
                "shuffle_dataset=False asks for the dataset's order, but retention draws prompts "
                "at random, by entropy. Pass retention=False, or shuffle"
            )
        exposed = self._folder.parent / _entropies.FILE  # Where earlier releases kept them.
        if trainer.args.should_save and exposed.exists():
            self._folder.mkdir(exist_ok=True)
            exposed.replace(self._folder / _entropies.FILE)

    def follow(self, dataset: Any, kept: list[int] | None, size: int | None) -> None:
        """Takes a training set. It had `size` rows, of which those in `kept` are left."""
        if size is None:
            raise ValueError(
                "retention needs a train_dataset with a length; or pass retention=False"
            )
        self._prompts = [row["prompt"] for row in dataset]
        key = digest(self._prompts)
        is_first = not self._key
        if is_first and self._is_given:
            given = check.values("entropies", self.entropies, dims=1)
            if len(given) != size:
                raise ValueError(f"entropies must have {size} entries, got {len(given)}")
            self.entropies = given if kept is None else given[kept]
        elif key != self._key and self._is_given:
            raise ValueError(
                "train_dataset was replaced, but the entropies that were given are for the old "
                "one. Make a new trainer"
            )
        elif key != self._key:
            self.entropies = None
        self._key = key

    def _measure(self) -> Tensor:
        """Returns the prompts' entropies: from `output_dir` if they fit this model, or else
        measured.
        """
        trainer = self._trainer
        reader = self._trainer._reader
        accelerator, args = trainer.accelerator, trainer.args
        model = trainer.model
        precision = accelerator.mixed_precision
        template = {"chat_template": trainer.chat_template, **trainer.chat_template_kwargs}
        template |= {"tools": trainer.tools} if trainer.tools else {}
        prompts = [reader.prompt(prompt, template) for prompt in self._prompts]
        rows = [*map(reader.direct, prompts)]
        weights = _weights_digest(model, accelerator)
        of_model = _entropies.METHOD, weights, _config_digest(model), precision
        keys = {
            "prompts": self._key,
            "tokens": digest(rows, reader.marker, sorted(reader.end_tokens)),
            "model": digest(*of_model),
        }

        # Look for entropies that were stored under the same keys.
        entropies = _entropies.cached(self._folder, **keys)
        # Ranks need not share a disk, and must all measure if one does.
        found = torch.tensor([entropies is not None], device=accelerator.device).long()
        if not accelerator.gather(found).all() or entropies is None:
            with trainer._model_ready():
                entropies = lm.direct_entropies(
                    model,
                    trainer.processing_class,
                    prompts,
                    marker=reader.marker,
                    progress=not args.disable_tqdm,
                )
            if args.should_save:
                _entropies.write(self._folder, entropies, **keys)
        return entropies

    def sampler(self) -> Sampler[int]:
        """Returns the sampler for TRL's loader. Its first draw measures any missing entropies."""
        trainer = self._trainer
        batch = trainer.args.generation_batch_size // trainer.num_generations
        count = len(self._prompts) // batch * batch

        def make_draws() -> RetentionSampler:
            if self.entropies is None:
                self.entropies = self._measure()
            return self._make(self.entropies, count, trainer.args.seed)

        return _RepeatedDraws(
            make_draws=make_draws,
            epoch=lambda: int(trainer.state.epoch or 0),
            count=count,
            batch=batch,
            size=trainer.num_generations,
            steps=trainer.num_iterations * trainer.args.steps_per_generation,
        )

    def save(self, checkpoint: Path) -> None:
        """Saves the entropies in the checkpoint, or beside it if checkpoints are uploaded whole."""
        args = self._trainer.args
        if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
            checkpoint = checkpoint.parent / _PRIVATE / checkpoint.name
        if self.entropies is not None:
            _entropies.write(checkpoint, self.entropies, prompts=self._key)

    def resume(self, checkpoint: Path) -> None:
        """Takes a checkpoint's entropies, if its prompts are the same.

        Nothing else is compared: the model has changed, and a template's date may have.
        """
        if self._is_given:
            return
        saved = _entropies.resumed([checkpoint, checkpoint.parent / _PRIVATE / checkpoint.name])
        self.entropies = saved["entropies"] if saved and saved["prompts"] == self._key else None
        if self.entropies is None:
            warnings.warn(
                f"{checkpoint} has no entropies for these prompts, so they are measured again, "
                "and the run will draw other prompts than it would have",
                stacklevel=2,
            )
