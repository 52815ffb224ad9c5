"""RLCPRTrainer: the whole method, from a model and a dataset of prompts and answers."""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Sampler

from ... import lm
from ..._api.sampler import RetentionSampler
from ..._core import arguments as check
from ..._core.notices import warn_once
from ..._lm import posteriors, references
from ..._lm.models import CausalModel
from ..._lm.tokens import Writer, has_media
from .. import _entropies
from .tailrl import TailRLTrainer

_BOXED = lm.Marker()
_NO_EFFECT = ("_name_or_path", "base_model_name_or_path", "use_cache")  # On entropies.


class _RepeatedDraws(Sampler[int]):
    """In GRPOTrainer's order: each prompt for a whole group, and each batch for all its steps."""

    def __init__(
        self, draws: RetentionSampler, epoch: Callable[[], int], batch: int, size: int, steps: int
    ) -> None:
        self._draws, self._epoch = draws, epoch
        self._batch, self._size, self._steps = batch, size, steps

    def __len__(self) -> int:
        return len(self._draws) * self._size * self._steps

    def __iter__(self) -> Iterator[int]:
        # Asked for, since accelerate's set_epoch does not reach a sampler that it shards and skips.
        self._draws.set_epoch(self._epoch())
        prompts = torch.tensor(list(self._draws), dtype=torch.int64).view(-1, self._batch)
        for batch in prompts:
            yield from batch.repeat_interleave(self._size).repeat(self._steps).tolist()


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _weights_digest(model: Any) -> list[Any]:
    """LoRA starts as a no-op with a random half, which counts only once the other is not zero."""
    named = dict(model.named_parameters())
    is_adapted = any(p.any() for name, p in named.items() if "lora_B" in name)
    return [
        (p.flatten()[:8].tolist(), p.sum(dtype=torch.float32).item())
        for name, p in named.items()
        if is_adapted or "lora_A" not in name
    ]


def _config_digest(model: Any) -> list[Any]:
    config = {k: v for k, v in model.config.to_dict().items() if k not in _NO_EFFECT}
    adapters = getattr(model, "peft_config", {}).values()
    return [config, [(a.to_dict() | dict.fromkeys(_NO_EFFECT)) for a in adapters]]


class RLCPRTrainer(TailRLTrainer):
    """Trains without a verifier: the reward is the policy's probability of the reference answer.

    It takes TailRLTrainer's arguments, and these.

    Args:
        model: As for GRPOTrainer.
        reward_funcs: Optional, and added to the reward. Include ``lm.format_reward``: the
            probability alone does not ask the policy for an answer, and it can stop giving one.
        args: A GRPOConfig. Its ``reward_weights`` are for `reward_funcs` alone.
        answer_column: The dataset's column of reference answers: text, numbers or lists of those.
        drop_bad_answers: Leave out rows without a usable reference. By default they are an error.
        marker: How answers are marked. The prompts should ask for that form.
        score: ``"mean"``, ``"closed"`` or ``"joint"``, as for ``lm.answer_posteriors``.
        baseline: Subtract each answer's probability without reasoning, as RLPR does.
        rlcpr: The gate: True, False, or options of ``rlcpr_rewards``.
        retention: Sampling by entropy: True, False, or ``quantiles`` and ``filter_rates``.
        entropies: ``[P]``, one per training prompt. By default they are measured once, and kept
            in ``output_dir`` and in each checkpoint.
    """

    train_dataset: Any
    eval_dataset: Any

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *arguments: Any,
        answer_column: str = "answer",
        drop_bad_answers: bool = False,
        marker: lm.Marker = _BOXED,
        score: str = "mean",
        baseline: bool = False,
        rlcpr: bool | Mapping[str, Any] = True,
        retention: bool | Mapping[str, Any] = True,
        entropies: Tensor | None = None,
        **keywords: Any,
    ) -> None:
        self._answer_column, self._marker = answer_column, lm.Marker.of(marker)
        self._baseline = check.flag("baseline", baseline)
        self._drops = check.flag("drop_bad_answers", drop_bad_answers)
        self._score = posteriors.checked_score("score", score)
        self._make_sampler = _entropies.sampler_maker("retention", retention)
        self._retention, self._entropies = retention, entropies
        sampler = ("entropy sampler",) * (self._make_sampler is not None)
        self._rlcpr_parts = (f"probability reward (`score={score!r}`)", *sampler)

        def format_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
            return self._format_rewards(completion_ids)

        extra = [format_reward if f is lm.format_reward else f for f in _as_list(reward_funcs)]
        if args is not None and args.reward_weights is not None:
            if len(args.reward_weights) != len(extra):
                raise ValueError(
                    f"reward_weights must have one weight for each of the {len(extra)} reward_funcs"
                )
            args = copy.copy(args)
            args.reward_weights = [1.0, *args.reward_weights]
        if keywords.get("reward_processing_classes") is not None:
            keywords["reward_processing_classes"] = [
                None,
                *_as_list(keywords["reward_processing_classes"]),
            ]
        if "rlcpr_posterior" in keywords:
            raise TypeError(
                "RLCPRTrainer makes the posteriors itself; rlcpr_posterior is TailRLTrainer's"
            )

        def posterior(completion_ids: list[list[int]], **columns: Any) -> list[float]:
            return self._posteriors(completion_ids, columns)

        name = None if rlcpr is False else posterior.__name__
        super().__init__(
            model,
            [posterior, *extra],
            args,
            *arguments,
            rlcpr=rlcpr,
            rlcpr_posterior=name,
            **keywords,
        )
        self._check_set_up()
        policy = CausalModel(self.model)
        self._writer = Writer(self.processing_class, self._marker, policy.generation_config)
        if self._score != "mean":
            self._writer.closing_tokens()
        self._check_datasets()

    def _check_set_up(self) -> None:
        deepspeed = self.accelerator.state.deepspeed_plugin
        if self.is_fsdp_enabled or (deepspeed is not None and deepspeed.zero_stage == 3):
            raise ValueError(
                "RLCPRTrainer does not support FSDP or ZeRO-3, under which every rank would have "
                "to make the same forward passes. Give TailRLTrainer a posterior reward function"
            )
        if self.args.remove_unused_columns:
            raise ValueError(f"remove_unused_columns would drop the column {self._answer_column!r}")
        if self._make_sampler is None:
            if self._entropies is not None:
                raise ValueError("entropies are given, but retention is off")
        elif not hasattr(self.train_dataset, "__len__"):
            raise ValueError(
                "retention needs a train_dataset with a length; or pass retention=False"
            )
        elif self._entropies is not None:
            count = len(check.values("entropies", self._entropies, dims=1))
            if count != len(self.train_dataset):
                raise ValueError(
                    f"entropies must have {len(self.train_dataset)} entries, got {count}"
                )

    def _check_datasets(self) -> None:
        self.train_dataset, kept = self._checked(self.train_dataset, "train_dataset")
        if kept is not None and self._entropies is not None:
            self._entropies = self._entropies[kept]
        given: Any = self.eval_dataset
        if isinstance(given, dict):
            self.eval_dataset = {
                name: self._checked(part, f"eval_dataset[{name!r}]")[0]
                for name, part in given.items()
            }
        elif given is not None:
            self.eval_dataset = self._checked(given, "eval_dataset")[0]

    def _checked(self, dataset: Any, name: str) -> tuple[Any, list[int] | None]:
        """Without the rows that are dropped, and which stay if any are."""
        column, columns = self._answer_column, getattr(dataset, "column_names", None)
        if columns is not None and column not in columns:
            raise ValueError(f"answer_column must be one of {columns}, got {column!r}")
        if not hasattr(dataset, "__len__"):  # A stream may never end.
            if self._drops:
                return dataset.filter(references.is_usable, input_columns=column), None
            warn_once(
                f"{name} is a stream, so its references are not checked ahead, and a bad one will "
                "end the run. drop_bad_answers=True skips them"
            )
            return dataset, None

        def answers() -> Iterator[Any]:
            for i, row in enumerate(dataset):
                if row.get("image") or row.get("images") or has_media(row.get("prompt", "")):
                    raise ValueError(f"RLCPRTrainer scores text alone; row {i} of {name} has more")
                yield row[column]

        kept = references.usable_rows(
            answers(), f"{name}'s column {column!r}", self._drops, "drop_bad_answers=True"
        )
        return dataset if kept is None else dataset.select(kept), kept

    def _format_rewards(self, completion_ids: list[list[int]]) -> list[float]:
        """From tokens, since only they show a thinking block that the prompt left open."""
        assert self._generated is not None
        rollouts = zip(self._generated.prompt_ids, completion_ids, strict=True)
        return [float(self._writer.is_answered(*rollout)) for rollout in rollouts]

    def _posteriors(self, completion_ids: list[list[int]], columns: dict[str, Any]) -> list[float]:
        assert self._generated is not None
        args, policy = self.args, CausalModel(self.accelerator.unwrap_model(self.model))
        size = (
            args.per_device_train_batch_size
            if self.model.training
            else args.per_device_eval_batch_size
        )
        answers = columns[self._answer_column]
        with self.accelerator.autocast():
            scores, trimmed = posteriors.posteriors(
                self._writer,
                partial(posteriors.measure_with, policy, size),
                list(zip(self._generated.prompt_ids, completion_ids, answers, strict=True)),
                score=self._score,
                baseline=self._baseline,
                limit=policy.context_length,
            )
        columns["log_metric"]("rlcpr/trimmed_share", trimmed / len(scores))
        return scores.tolist()

    def _prompts(self) -> list[Any]:
        return [row["prompt"] for row in self.train_dataset]

    @cached_property
    def _prompt_ids(self) -> list[list[int]]:
        template = {"chat_template": self.chat_template, **self.chat_template_kwargs}
        template |= {"tools": self.tools} if self.tools else {}
        return [self._writer.prompt(prompt, template) for prompt in self._prompts()]

    @cached_property
    def _entropy_keys(self) -> dict[str, str]:
        """All that entropies depend on but the model, which a resumed run has since trained."""
        rows = [self._writer.direct(ids) for ids in self._prompt_ids]
        return {
            "prompts": _entropies.digest(self._prompts()),
            "tokens": _entropies.digest(rows, self._marker, sorted(self._writer.end_tokens)),
        }

    def _measure_entropies(self) -> Tensor:
        model = self.accelerator.unwrap_model(self.model)
        if self.is_deepspeed_enabled:  # It moves the model only after the loader is built.
            model.to(self.accelerator.device)
        precision = self.accelerator.mixed_precision
        of_model = _entropies.METHOD, _weights_digest(model), _config_digest(model), precision
        keys = self._entropy_keys | {"model": _entropies.digest(*of_model)}
        entropies = _entropies.read(self.args.output_dir, is_resuming=False, **keys)
        # Ranks need not share a disk, and must all measure if one does.
        found = torch.tensor([entropies is not None], device=self.accelerator.device).long()
        if not self.accelerator.gather(found).all() or entropies is None:
            # The model is not prepared yet, and under DeepSpeed accelerate's autocast does nothing.
            dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
            with torch.autocast(self.accelerator.device.type, dtype, enabled=dtype is not None):
                entropies = lm.direct_entropies(
                    model,
                    self.processing_class,
                    self._prompt_ids,
                    marker=self._marker,
                    batch_size=self.args.per_device_train_batch_size,
                    progress=not self.args.disable_tqdm,
                )
            if self.args.should_save:
                _entropies.write(self.args.output_dir, entropies, **keys)
        return entropies

    def _get_train_sampler(self, dataset: Any = None) -> Sampler[int]:
        if self._make_sampler is None:
            return super()._get_train_sampler(dataset)
        if self._entropies is None:
            self._entropies = self._measure_entropies()
        args, size = self.args, self.num_generations
        batch = args.generation_batch_size // size
        draws = self._make_sampler(
            self._entropies, len(self._entropies) // batch * batch, args.seed
        )
        steps = self.num_iterations * args.steps_per_generation
        return _RepeatedDraws(draws, lambda: int(self.state.epoch or 0), batch, size, steps)

    def _settings(self) -> dict[str, Any]:
        own = {
            "marker": self._marker,
            "score": self._score,
            "baseline": self._baseline,
            "retention": self._retention,
        }
        return super()._settings() | {name: repr(value) for name, value in own.items()}

    def _save_into(self, checkpoint: Path) -> None:
        super()._save_into(checkpoint)
        if self._entropies is not None:
            _entropies.write(checkpoint, self._entropies, **self._entropy_keys)

    def _resume_from(self, checkpoint: Path) -> None:
        super()._resume_from(checkpoint)
        if self._make_sampler is not None and self._entropies is None:
            self._entropies = _entropies.read(checkpoint, is_resuming=True, **self._entropy_keys)
            if self._entropies is None:
                warnings.warn(
                    f"{checkpoint} has no entropies for these prompts and this marker, so they are "
                    "measured again, and the run will draw other prompts than it would have",
                    stacklevel=3,
                )
