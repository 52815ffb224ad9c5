"""TailRLTrainer: GRPOTrainer with this library's advantages."""

import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import trl
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from ..._core import arguments as check
from ..._core.limits import LARGEST_FLOAT32
from ..._pipeline.batch import Batch
from ..._pipeline.estimator import Estimator
from ..._pipeline.length_penalty import LengthPenalty
from ..._pipeline.pipeline import Pipeline
from ..._pipeline.settings import Names, options_of, refuse_unknown_keywords
from ...lm._markers import Marker
from ...lm._replies import Replies
from ...lm._tokens import ReplyReader, Rollout
from .. import _stored
from .._versions import unsupported
from .card import name_the_method
from .config import TailRLConfig, reads_its_config
from .lora import load_default_adapter
from .monitor import Monitor
from .problems import ROW, NumberedRows

# GRPOTrainer has no hook for advantages, so some of its private methods are wrapped.
_WRAPPED = {
    "_generate": ["self", "prompts"],
    "_calculate_rewards": ["self", "inputs", "prompts", "completions", "completion_ids_list"],
    "_generate_and_score_completions": ["self", "inputs"],
    "_get_dataloader": [
        *("self", "dataset", "description", "batch_size", "sampler_fn", "is_training"),
        "dataloader_key",
    ],
    "_get_output_dir": ["self", "trial"],
    "_get_train_sampler": ["self", "dataset"],
    "_load_from_checkpoint": ["self", "resume_from_checkpoint", "model"],
    "_save_checkpoint": ["self", "model", "trial"],
    "_set_signature_columns_if_needed": ["self"],
}
_SETTINGS = ("multi_objective_aggregation", "num_generations_eval")
_LOSS_TERMS = ("beta", "entropy_coef", "use_adaptive_entropy")
_AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")
_NAMES = Names(
    estimator="estimator",
    rlcpr="rlcpr",
    group_size="num_generations",
    batch_size="generation_batch_size",
    batch_scale='scale_rewards="batch"',
    length_limit="max_completion_length",
    posterior_advice="Name the reward function that gives one with rlcpr_posterior",
)


def _check_version() -> None:
    """Raises if the installed TRL lacks a method or a setting that is relied on."""
    for name, parameters in _WRAPPED.items():
        method = getattr(TailRLTrainer.__base__, name, None)
        if method is None or list(inspect.signature(method).parameters) != parameters:
            raise unsupported("trl", f"GRPOTrainer has no {name}({', '.join(parameters)})")
    for name in _SETTINGS:
        if not hasattr(trl.GRPOConfig, name):
            raise unsupported("trl", f"GRPOConfig has no {name}")


def _following(args: Any, pipeline: Pipeline) -> Pipeline:
    """Returns the pipeline with what TRL's own settings say of the rewards' scale."""
    aggregation = args.multi_objective_aggregation
    if aggregation not in _AGGREGATIONS:
        raise ValueError(
            f"multi_objective_aggregation must be one of {_AGGREGATIONS}, got {aggregation!r}"
        )
    if pipeline.estimator is None:
        return pipeline
    normalizes = aggregation == "normalize_then_sum"
    batch_scale = pipeline.estimator.batch_scale or normalizes or args.scale_rewards == "batch"
    loss_terms = [name for name in _LOSS_TERMS if getattr(args, name, 0)]
    return replace(
        pipeline,
        estimator=replace(pipeline.estimator, batch_scale=batch_scale),
        normalize_then_sum=normalizes,
        loss_terms=loss_terms if args.scale_rewards == "group" else (),
    )


def _checked_bounds(given: Any, names: list[str]) -> dict[str, list[float]]:
    """Checks ``reward_bounds`` against the names of the reward functions."""
    if not isinstance(given, Mapping):
        raise TypeError(f"reward_bounds must map names in {names} to [low, high], got {given!r}")
    bounds = {}
    for name, pair in given.items():
        if name not in names:
            raise ValueError(f"reward_bounds has {name!r}, but the reward functions are {names}")
        title = f"reward_bounds[{name!r}]"
        if not check.is_sequence(pair) or len(pair) != 2:
            raise TypeError(f"{title} must be a pair [low, high], got {pair!r}")
        low, high = (check.number(title, x, -LARGEST_FLOAT32) for x in pair)
        if low >= high:
            raise ValueError(f"{title} must have low below high, got {pair!r}")
        bounds[name] = [low, high]
    return bounds


class _Generated(NamedTuple):
    """The token ids of this rank's rollouts, as `_generate` returns them."""

    prompts: list[list[int]]
    completions: list[list[int]]
    tool_masks: list[list[int]] | None  # 0 where a tool or an environment wrote.

    def rollouts(self) -> list[Rollout]:
        """Returns each rollout's prompt, completion and mask together."""
        masks: list[Any] = self.tool_masks or [None] * len(self.completions)
        return list(map(Rollout, self.prompts, self.completions, masks))

    def lengths(self) -> list[int]:
        """Counts the model's own tokens. The loss's masks lack those of truncated completions."""
        if self.tool_masks is None:
            return list(map(len, self.completions))
        return [int(sum(mask)) for mask in self.tool_masks]


class TailRLTrainer(trl.GRPOTrainer):
    """GRPOTrainer with this library's advantages. It takes GRPOTrainer's arguments, and these.

    Each may be a field of a TailRLConfig instead.

    Args:
        estimator: A name in ``tailrl_kernels.ESTIMATORS``, an objective or its text, or your own:
            a weight function, an advantage function, or the import path of either. With
            ``"native"`` the advantages stay TRL's own, for a baseline that logs the same figures.
        estimator_options: The estimator's options. ``scale_by_group_size`` defaults to True.
        rlcpr: True, or a mapping of options, to apply RLCPR's length penalty over the whole batch.
            The options are those of ``rlcpr_rewards``, and ``tie_tolerance``, which is None for
            the paper's rule.
        rlcpr_posterior: The name of the reward function that gives RLCPR's posteriors. By default
            they are the total reward.
        reward_bounds: The lowest and highest possible score of reward functions, by name. They go
            into the log, for the intervals of ``curve`` and ``compare``, and change no reward.
    """

    _marker = Marker()

    @reads_its_config
    def __init__(
        self,
        *arguments: Any,
        estimator: str | Callable[..., Tensor] = "tailrl",
        estimator_options: Mapping[str, Any] | None = None,
        rlcpr: bool | Mapping[str, Any] = False,
        rlcpr_posterior: str | None = None,
        reward_bounds: Mapping[str, Sequence[float]] | None = None,
        **keywords: Any,
    ) -> None:
        _check_version()
        inits = [vars(kind).get("__init__") for kind in type(self).__mro__]
        known = [name for init in inits if inspect.isfunction(init) for name in options_of(init, 1)]
        refuse_unknown_keywords(type(self).__name__, keywords, known)
        is_native = estimator == "native"
        if is_native and (estimator_options or rlcpr is not False):
            raise ValueError("estimator='native' takes no estimator_options, and needs rlcpr=False")
        self._pipeline = Pipeline(
            _NAMES,
            estimator=None if is_native else Estimator.of(estimator, estimator_options),
            length_penalty=LengthPenalty.of(_NAMES, rlcpr),
        )
        self._posterior = rlcpr_posterior
        self._generated: _Generated | None = None
        self._readers: dict[Marker, ReplyReader] = {}
        self._by_function: Tensor | None = None
        name_the_method(self, self._pipeline)
        super().__init__(*arguments, **keywords)

        if estimator == "grpo" and self.args.scale_rewards != "group":
            # As in TRL, it then divides by no group's spread.
            plain = Estimator.of("reinforce", estimator_options)
            self._pipeline = replace(self._pipeline, estimator=plain)
        self._pipeline = _following(self.args, self._pipeline)
        self._monitor = Monitor(self, _checked_bounds(reward_bounds or {}, self.reward_func_names))
        self._check_settings()

    def _check_settings(self) -> None:
        """Refuses what would learn nothing, go wrong or be ignored."""
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        if parallelism is not None and parallelism.tp_size > 1:
            raise ValueError(
                f"{type(self).__name__} does not support tensor parallelism for training "
                f"(tp_size={parallelism.tp_size}): its ranks share their prompts, so each group "
                "would count several times. Set tp_size=1. vLLM's own "
                "vllm_tensor_parallel_size is fine"
            )
        self._pipeline.check_group_size(self.num_generations)
        self._pipeline.check_batch_size(self.args.generation_batch_size // self.num_generations)
        loss = self.args.loss_type
        is_alone = self.args.per_device_train_batch_size == 1  # bnpo averages over a micro-batch.
        if loss in ("grpo", "sapo") or (loss == "bnpo" and is_alone):
            self._pipeline.warn_of_a_loss_by_sequence(f"loss_type={loss!r}", "'dapo'")
        for name in options_of(TailRLTrainer.__init__, 1):
            if hasattr(self.args, name) and not isinstance(self.args, TailRLConfig):
                raise ValueError(f"nothing reads {name} on the config; make it a TailRLConfig")
        if not self.reward_weights.any():
            raise ValueError("reward_weights are all 0, so the run would learn nothing")
        if self._posterior is not None and self._pipeline.length_penalty is None:
            raise ValueError("rlcpr_posterior is set, but rlcpr is off")
        if self._posterior not in (None, *self.reward_func_names):
            raise ValueError(
                f"rlcpr_posterior must be one of {self.reward_func_names}, got {self._posterior!r}"
            )

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Trains as GRPOTrainer does.

        A resumed run is first compared with its checkpoint's settings.
        """
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            self._resume_from(Path(folder), _stored.Record(Path(folder)))
        self._monitor.start_training(Path(folder) if folder else None)
        output = super().train(resume_from_checkpoint, *arguments, **keywords)
        if not self.args.load_best_model_at_end:  # With it, the weights are of an earlier step.
            self._monitor.mark_weights()
        return output

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        """Evaluates as GRPOTrainer does, and adds Best-of-k over the whole set."""
        self._monitor.start_evaluation()
        output = super().evaluation_loop(dataloader, *arguments, **keywords)
        split = keywords.get("metric_key_prefix", "eval")
        output.metrics.update(self._monitor.end_evaluation(split, dataloader.dataset))
        return output

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """Returns the trainer's loader, whose rows also hold their numbers, for the log."""
        rows = dataset if isinstance(dataset, IterableDataset) else NumberedRows(dataset)
        make_sampler = sampler_fn and (lambda _: sampler_fn(dataset))
        return super()._get_dataloader(
            rows, description, batch_size, make_sampler, *arguments, **keywords
        )

    def _set_signature_columns_if_needed(self) -> None:
        """Lists the columns that ``remove_unused_columns`` keeps, with the rows' numbers."""
        super()._set_signature_columns_if_needed()
        if ROW not in self._signature_columns:
            self._signature_columns.append(ROW)

    def _settings(self) -> dict[str, Any]:
        """Returns the settings that a checkpoint records."""
        return self._pipeline.settings() | {
            "rlcpr_posterior": self._posterior,
            "normalize_then_sum": self._pipeline.normalize_then_sum,
        }

    def _resume_from(self, checkpoint: Path, record: _stored.Record) -> None:
        """Prepares to resume, and warns of settings that have changed."""
        penalty = self._pipeline.length_penalty
        if penalty is not None:
            self._pipeline = self._pipeline.with_tie_tolerance(record.tie_tolerance(penalty))
            name_the_method(self, self._pipeline)
        record.warn_of_changes(self._settings())

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        if not self.is_fsdp_enabled:  # It has a loader of its own.
            load_default_adapter(
                self.model if model is None else model, Path(resume_from_checkpoint)
            )

    def _save_into(self, checkpoint: Path) -> None:
        """Adds this library's files to a checkpoint."""
        _stored.save(checkpoint, self._settings())

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        self._monitor.mark_weights(name)
        if self.args.should_save:  # First, since the rest may upload the folder.
            self._save_into(Path(self._get_output_dir(trial), name))
        super()._save_checkpoint(model, trial)

    def _generate(self, prompts: Any) -> Any:
        """Generates as TRL does, and keeps the token ids."""
        is_training = self.model.training
        result = super()._generate(prompts)
        if self.model.training != is_training:  # Continuous batching always ends in training mode.
            self.model.train(is_training)
        prompt_ids, completion_ids, tool_masks = result[:3]
        if tool_masks is not None and not (
            isinstance(tool_masks, list) and [*map(len, tool_masks)] == [*map(len, completion_ids)]
        ):
            raise unsupported("trl", "_generate no longer returns the tool masks third")
        self._generated = _Generated(prompt_ids, completion_ids, tool_masks)
        return result

    def _reader_for(self, marker: Marker) -> ReplyReader:
        """Returns what finds and writes answers with this marker. It is made once."""
        if marker not in self._readers:
            config = getattr(self.accelerator.unwrap_model(self.model), "generation_config", None)
            self._readers[marker] = ReplyReader(self.processing_class, marker, config)
        return self._readers[marker]

    def _answered(self, marker: Marker | None = None) -> list[bool]:
        """Whether each of this rank's latest rollouts has a final answer."""
        reader = self._reader_for(marker or self._marker)
        return [bool(reader.read(rollout).answers) for rollout in self._rollouts()]

    def _rollouts(self) -> list[Rollout]:
        """Returns this rank's latest rollouts."""
        return [] if self._generated is None else self._generated.rollouts()

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Tensor:
        """Calls the reward functions as TRL does, and keeps the scores of all ranks."""
        replies = Replies(completions, self._answered)
        by_function = super()._calculate_rewards(inputs, prompts, replies, completion_ids_list)
        self._by_function = by_function
        return by_function

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        """Runs TRL's step, and then replaces its advantages."""
        self._generated = self._by_function = None
        # First, since TRL may edit the prompts, and must not see the rows' numbers.
        problems = self._monitor.problems_of(inputs, self._group_size())
        output = super()._generate_and_score_completions(inputs)
        generated, by_function = self._generated, self._by_function
        has_advantages = "advantages" in output and "advantages" in self._logs
        if generated is None or by_function is None or not has_advantages:
            raise unsupported("trl", "it no longer derives 'advantages' from _calculate_rewards")
        if len(by_function) != len(generated.completions) * self.accelerator.num_processes:
            raise unsupported(
                "trl", "_calculate_rewards no longer returns the rewards of all ranks"
            )

        # Group the rollouts of all ranks.
        lengths = None
        if self._pipeline.length_penalty is not None:
            lengths = self._from_all_ranks(generated.lengths())
        batch = self._batch(by_function, lengths)._replace(problems=problems)

        # Measure them.
        if self.model.training:
            self._log_later(self._monitor.add_training_batch(batch))
        else:
            self._monitor.add_evaluation_batch(batch)
        if self._pipeline.estimator is None:
            return output

        # Put our advantages in the place of TRL's: in the loss, and in its table of completions.
        advantages, metrics = self._pipeline.advantages(batch, self.model.training)
        self._log_later(metrics)
        by_rank = advantages.view(self.accelerator.num_processes, -1)
        output["advantages"] = by_rank[self.accelerator.process_index].to(by_function)
        _replace_latest(self._logs["advantages"], advantages.tolist())
        return output

    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _group_size(self) -> int:
        return self.num_generations if self.model.training else self.num_generations_eval

    def _log_later(self, metrics: dict[str, float]) -> None:
        """Hands metrics to TRL, which averages them until it next logs."""
        pending = self._metrics[self._mode()]
        for name, value in metrics.items():
            pending[name].append(value)

    def _from_all_ranks(self, numbers: list[int]) -> Tensor:
        """Joins the ranks' lists, which have an integer for each rollout."""
        local = torch.from_numpy(np.array(numbers, dtype=np.int64))
        return self.accelerator.gather(local.to(self.accelerator.device)).cpu()

    def _batch(self, by_function: Tensor, lengths: Tensor | None) -> Batch:
        """Groups TRL's ``[rollouts, functions]`` rewards."""
        posteriors = None
        if self._posterior is not None:
            posteriors = by_function[:, self.reward_func_names.index(self._posterior)]
        scores = by_function.view(-1, self._group_size(), by_function.shape[1])
        batch = Batch.of_functions(scores, self.reward_weights)
        return batch.with_columns(lengths=lengths, posteriors=posteriors)


def _replace_latest(logged: deque[float], values: list[float]) -> None:
    """Overwrites the last entries of one of TRL's logs, which keep a limited number."""
    if len(values) >= len(logged):
        logged.clear()
    else:
        for _ in values:
            logged.pop()
    logged.extend(values)
