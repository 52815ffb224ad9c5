"""TailRLTrainer: GRPOTrainer with this library's advantages."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import trl
from torch import Tensor
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from ..._core.notices import warn_once
from ..._ops.combine import combine_rewards
from ..._recipe.recipe import Recipe
from ..._recipe.rollouts import Rollouts, summed
from ..._recipe.settings import Names, options_of, refuse_unknown_keywords
from ...lm._markers import Marker
from ...lm._replies import Replies
from ...lm._tokens import Rollout, Writer
from .. import _stored
from .._entropies import digest
from .._versions import unsupported
from .card import name_the_method
from .config import TailRLConfig, reads_its_config
from .monitor import Monitor

if not hasattr(trl, "GRPOTrainer"):
    raise unsupported("trl", "it has no GRPOTrainer")

# GRPOTrainer has no hook for advantages, so some of its private methods are wrapped.
_WRAPPED = {
    "_generate": ["self", "prompts"],
    "_calculate_rewards": ["self", "inputs", "prompts", "completions", "completion_ids_list"],
    "_generate_and_score_completions": ["self", "inputs"],
    "_get_output_dir": ["self", "trial"],
    "_get_train_sampler": ["self", "dataset"],
    "_save_checkpoint": ["self", "model", "trial"],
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
    for name, parameters in _WRAPPED.items():
        method = getattr(TailRLTrainer.__base__, name, None)
        if method is None or list(inspect.signature(method).parameters) != parameters:
            raise unsupported("trl", f"GRPOTrainer has no {name}({', '.join(parameters)})")
    for name in _SETTINGS:
        if not hasattr(trl.GRPOConfig, name):
            raise unsupported("trl", f"GRPOConfig has no {name}")


class TailRLTrainer(trl.GRPOTrainer):
    """GRPOTrainer with this library's advantages. It takes GRPOTrainer's arguments, and these.

    Each may be a field of a TailRLConfig instead.

    Args:
        estimator: A name in ``tailrl_kernels.ESTIMATORS``, an objective or its text, or your own:
            a weight function, an advantage function, or the import path of either. With
            ``"native"`` the advantages stay TRL's own, for a baseline that logs the same figures.
        estimator_options: The estimator's options. ``scale_by_group_size`` defaults to True.
        rlcpr: True, or a mapping of options, to apply RLCPR's length penalty over the whole batch.
            The options are those of ``rlcpr_rewards``, and ``tie_tolerance``.
        rlcpr_posterior: The name of the reward function that gives RLCPR's posteriors. By default
            they are the total reward.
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
        **keywords: Any,
    ) -> None:
        _check_version()
        inits = [vars(kind).get("__init__") for kind in type(self).__mro__]
        known = [name for init in inits if inspect.isfunction(init) for name in options_of(init, 1)]
        refuse_unknown_keywords(type(self).__name__, keywords, known)
        self._is_native = estimator == "native"
        if self._is_native and (estimator_options or rlcpr is not False):
            raise ValueError("estimator='native' takes no estimator_options, and needs rlcpr=False")
        self._recipe = Recipe(
            _NAMES, None if self._is_native else estimator, estimator_options, rlcpr
        )
        self._posterior = rlcpr_posterior
        self._generated: list[Rollout] = []  # This rank's.
        self._writers: dict[Marker, Writer] = {}
        self._by_function: Tensor | None = None
        name_the_method(self, self._recipe)
        super().__init__(*arguments, **keywords)

        aggregation, scaling = self.args.multi_objective_aggregation, self.args.scale_rewards
        if aggregation not in _AGGREGATIONS:
            raise ValueError(
                f"multi_objective_aggregation must be one of {_AGGREGATIONS}, got {aggregation!r}"
            )
        self._combines = aggregation == "normalize_then_sum" and not self._is_native
        if estimator == "grpo" and scaling != "group":  # As in TRL, it then divides by no group.
            self._recipe = Recipe(_NAMES, "reinforce", estimator_options, rlcpr)
        self._recipe.normalizes |= self._combines or (scaling == "batch" and not self._is_native)
        self._recipe.check_group_size(self.num_generations)
        self._monitor = Monitor(self.args, self.accelerator.is_main_process)
        self._recipe.check_batch_size(self.args.generation_batch_size // self.num_generations)
        if scaling == "group":
            self._recipe.loss_terms = [name for name in _LOSS_TERMS if getattr(self.args, name, 0)]
        for name in options_of(TailRLTrainer.__init__, 1):
            if hasattr(self.args, name) and not isinstance(self.args, TailRLConfig):
                raise ValueError(f"nothing reads {name} on the config; make it a TailRLConfig")
        if not self.reward_weights.any():
            raise ValueError("reward_weights are all 0, so the run would learn nothing")
        if rlcpr_posterior is not None and self._recipe.gate is None:
            raise ValueError("rlcpr_posterior is set, but rlcpr is off")
        if rlcpr_posterior not in (None, *self.reward_func_names):
            raise ValueError(
                f"rlcpr_posterior must be one of {self.reward_func_names}, got {rlcpr_posterior!r}"
            )

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder:
            self._resume_from(Path(folder), _stored.Record(Path(folder)))
        self._monitor.start(Path(folder) if folder else None)
        return super().train(resume_from_checkpoint, *arguments, **keywords)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        self._monitor.start_evaluation()
        output = super().evaluation_loop(dataloader, *arguments, **keywords)
        split, step = keywords.get("metric_key_prefix", "eval"), self.state.global_step
        output.metrics.update(self._monitor.end_evaluation(split, step, dataloader.dataset))
        return output

    def _settings(self) -> dict[str, Any]:
        return self._recipe.settings() | {
            "rlcpr_posterior": self._posterior,
            "normalize_then_sum": self._combines,
        }

    def _resume_from(self, checkpoint: Path, record: _stored.Record) -> None:
        record.warn_of_changes(self._settings())

    def _save_into(self, checkpoint: Path) -> None:
        _stored.save(checkpoint, self._settings())

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:  # First, since the rest may upload the folder.
            folder = Path(
                self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            )
            self._save_into(folder)
        super()._save_checkpoint(model, trial)

    def _generate(self, prompts: Any) -> Any:
        result = super()._generate(prompts)
        prompt_ids, completion_ids, tool_masks = result[:3]
        if tool_masks is None:
            tool_masks = [None] * len(completion_ids)
        elif not isinstance(tool_masks, list) or [*map(len, tool_masks)] != [
            *map(len, completion_ids)
        ]:
            raise unsupported("trl", "_generate no longer returns the tool masks third")
        self._generated = list(map(Rollout, prompt_ids, completion_ids, tool_masks))
        return result

    def _writer_for(self, marker: Marker) -> Writer:
        if marker not in self._writers:
            config = getattr(self.accelerator.unwrap_model(self.model), "generation_config", None)
            self._writers[marker] = Writer(self.processing_class, marker, config)
        return self._writers[marker]

    def _answered(self, marker: Marker | None = None) -> list[bool]:
        writer = self._writer_for(marker or self._marker)
        return [bool(writer.answer(rollout)) for rollout in self._generated]

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Tensor:
        replies = Replies(completions, self._answered)
        by_function = super()._calculate_rewards(inputs, prompts, replies, completion_ids_list)
        self._by_function = by_function
        return by_function

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        self._generated, self._by_function = [], None
        fingerprints = [int(digest(row.get("prompt"))[:15], 16) for row in inputs]
        output = super()._generate_and_score_completions(inputs)
        has_advantages = "advantages" in output and "advantages" in self._logs
        if not self._generated or self._by_function is None or not has_advantages:
            raise unsupported("trl", "it no longer derives 'advantages' from _calculate_rewards")
        # Not from the loss's masks, which mask_truncated_completions empties.
        lengths = [len(ids) if mask is None else int(sum(mask)) for _, ids, mask in self._generated]
        by_function = self._by_function
        if len(by_function) != len(lengths) * self.accelerator.num_processes:
            raise unsupported(
                "trl", "_calculate_rewards no longer returns the rewards of all ranks"
            )

        own = torch.tensor([lengths, fingerprints], device=by_function.device)
        all_lengths, prompts = self.accelerator.gather(own.T.contiguous()).T
        by_group = prompts.view(-1, self._group_size())
        if (by_group != by_group[:, :1]).any():
            warn_once(
                "a group mixes different prompts, so its advantages compare unrelated rollouts: "
                "the sampler must repeat each prompt num_generations times in a row"
            )
        scores = by_function.cpu().unflatten(0, by_group.shape)
        totals = summed(scores, self.reward_weights.cpu())
        if self.model.training:
            figures = self._monitor.add(self.state.global_step + 1, by_group[:, 0].tolist(), totals)
            for name, value in figures.items():
                self._metrics["train"][name].append(value)
        else:
            self._monitor.hold(by_group[:, 0].tolist(), totals)
        if self._is_native:
            return output
        advantages = self._batch_advantages(by_function, all_lengths)
        output["advantages"] = advantages.view(-1, len(lengths))[self.accelerator.process_index]
        logged = self._logs["advantages"]
        for _ in range(min(len(logged), len(advantages))):
            logged.pop()
        logged.extend(advantages.tolist())
        return output

    def _group_size(self) -> int:
        return self.num_generations if self.model.training else self.num_generations_eval

    def _rollouts(self, by_function: Tensor, lengths: Tensor) -> Rollouts:
        groups = by_function.unflatten(0, (-1, self._group_size()))
        weights = self.reward_weights.to(by_function.device)
        rollouts = summed(groups, weights)._replace(lengths=lengths)
        if self._combines:  # In float64, since a function's mean may be many times its spread.
            present, is_centred = ~groups.isnan() & (weights != 0), self._recipe.ignores_shifts
            rewards = combine_rewards(groups.double(), weights, center=is_centred, mask=present)
            rollouts = rollouts._replace(
                rewards=rewards.flatten(), posteriors=rollouts.rewards, noise=None
            )
        if self._posterior is None:
            return rollouts
        column = self.reward_func_names.index(self._posterior)
        return rollouts._replace(posteriors=by_function[:, column])

    def _batch_advantages(self, by_function: Tensor, lengths: Tensor) -> Tensor:
        """For the rollouts of all ranks."""
        device = by_function.device
        if self._recipe.suits_the_cpu:  # The figures are read back anyway, and nothing is compiled.
            by_function, lengths = by_function.cpu(), lengths.cpu()
        rollouts = self._rollouts(by_function, lengths)
        advantages, figures = self._recipe.advantages(rollouts, self.model.training)
        for name, value in figures.items():
            self._metrics["train" if self.model.training else "eval"][name].append(value)
        return advantages.to(device, by_function.dtype)
