"""TailRLTrainer: GRPOTrainer with this library's advantages."""

import inspect
import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import trl
from torch import Tensor
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from ..._api.scales import combine_rewards
from ..._core.notices import warn_once
from .._entropies import digest
from .._recipe import Names, Recipe, Rollouts
from .._versions import unsupported
from .card import name_the_method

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
_AGGREGATIONS = ("sum_then_normalize", "normalize_then_sum")
_STATE_FILE, _STATE_VERSION = "tailrl_kernels.json", 1
# Settings that older files lack, as they were then.
_IMPLIED = {"score": "'mean'", "normalize_then_sum": False, "batch_scale": False}
_NAMES = Names(
    estimator="estimator",
    rlcpr="rlcpr",
    group_size="num_generations",
    batch_size="generation_batch_size",
    length_limit="max_completion_length",
    posterior_advice="Name the reward function that gives one with rlcpr_posterior",
)


class _Generated(NamedTuple):
    """This rank's rollouts."""

    prompt_ids: list[list[int]]
    lengths: list[int]


def _check_version() -> None:
    for name, parameters in _WRAPPED.items():
        method = getattr(trl.GRPOTrainer, name, None)
        if method is None or list(inspect.signature(method).parameters) != parameters:
            raise unsupported("trl", f"GRPOTrainer has no {name}({', '.join(parameters)})")
    for name in _SETTINGS:
        if not hasattr(trl.GRPOConfig, name):
            raise unsupported("trl", f"GRPOConfig has no {name}")


class TailRLTrainer(trl.GRPOTrainer):
    """GRPOTrainer with this library's advantages. It takes GRPOTrainer's arguments, and these.

    Args:
        estimator: A name in ``tailrl_kernels.ESTIMATORS``, an objective or its text, or your own:
            a weight function, an advantage function, or the import path of either.
        estimator_options: The estimator's options. ``scale_by_group_size`` defaults to True.
        rlcpr: True, or options of ``rlcpr_rewards``, to apply RLCPR's gate over the whole batch.
        rlcpr_posterior: The name of the reward function that gives RLCPR's posteriors. By default
            they are the total reward.
    """

    _rlcpr_parts: tuple[str, ...] = ()  # Besides the gate, for the model card.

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
        self._recipe = Recipe(_NAMES, estimator, estimator_options, rlcpr)
        self._posterior = rlcpr_posterior
        self._generated: _Generated | None = None
        self._by_function: Tensor | None = None
        name_the_method(self, self._recipe, self._rlcpr_parts)
        super().__init__(*arguments, **keywords)

        aggregation, scaling = self.args.multi_objective_aggregation, self.args.scale_rewards
        if aggregation not in _AGGREGATIONS:
            raise ValueError(
                f"multi_objective_aggregation must be one of {_AGGREGATIONS}, got {aggregation!r}"
            )
        self._combines = aggregation == "normalize_then_sum"
        if estimator == "grpo" and scaling != "group":  # As in TRL, it then divides by no group.
            self._recipe = Recipe(_NAMES, "reinforce", estimator_options, rlcpr)
        self._recipe.normalizes = self._combines or scaling == "batch"
        self._recipe.check_group_size(self.num_generations)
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
            self._resume_from(Path(folder))
        return super().train(resume_from_checkpoint, *arguments, **keywords)

    def _settings(self) -> dict[str, Any]:
        return self._recipe.settings() | {
            "rlcpr_posterior": self._posterior,
            "normalize_then_sum": self._combines,
            "batch_scale": self._recipe.normalizes,
        }

    def _resume_from(self, checkpoint: Path) -> None:
        path = checkpoint / _STATE_FILE
        if not path.exists():  # From GRPOTrainer, or from release 0.1.0.
            return
        saved = json.loads(path.read_text())
        if saved.get("version") != _STATE_VERSION:
            raise ValueError(
                f"{path} has version {saved.get('version')!r}; this release reads {_STATE_VERSION}"
            )
        saved = _IMPLIED | saved
        for name, value in self._settings().items():
            if saved.get(name) != value:
                before = f"{checkpoint} was trained with {name}={saved.get(name)}"
                warnings.warn(f"{before}, but this run has {value}", stacklevel=3)

    def _save_into(self, checkpoint: Path) -> None:
        state = {"version": _STATE_VERSION, **self._settings()}
        (checkpoint / _STATE_FILE).write_text(json.dumps(state, indent=1) + "\n")

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:  # First, since the rest may upload the folder.
            folder = Path(
                self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            )
            folder.mkdir(parents=True, exist_ok=True)
            self._save_into(folder)
        super()._save_checkpoint(model, trial)

    def _generate(self, prompts: Any) -> Any:
        result = super()._generate(prompts)
        prompt_ids, completion_ids, tool_masks = result[:3]
        # Not from the loss's masks, which mask_truncated_completions empties.
        lengths = [len(ids) for ids in completion_ids]
        if tool_masks is not None:
            if not isinstance(tool_masks, list) or [len(mask) for mask in tool_masks] != lengths:
                raise unsupported("trl", "_generate no longer returns the tool masks third")
            lengths = [int(sum(mask)) for mask in tool_masks]
        self._generated = _Generated(prompt_ids, lengths)
        return result

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Tensor:
        by_function = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        self._by_function = by_function
        return by_function

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        self._generated = self._by_function = None
        fingerprints = [int(digest(row.get("prompt"))[:15], 16) for row in inputs]
        output = super()._generate_and_score_completions(inputs)
        has_advantages = "advantages" in output and "advantages" in self._logs
        if self._generated is None or self._by_function is None or not has_advantages:
            raise unsupported("trl", "it no longer derives 'advantages' from _calculate_rewards")
        by_function, lengths = self._by_function, self._generated.lengths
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
        advantages = self._batch_advantages(by_function, all_lengths)
        output["advantages"] = advantages.view(-1, len(lengths))[self.accelerator.process_index]
        logged = self._logs["advantages"]
        for _ in range(min(len(logged), len(advantages))):
            logged.pop()
        logged.extend(advantages.tolist())
        return output

    def _group_size(self) -> int:
        return self.num_generations if self.model.training else self.num_generations_eval

    def _batch_advantages(self, by_function: Tensor, lengths: Tensor) -> Tensor:
        """For the rollouts of all ranks. One that no function scored is left out of its group."""
        device, posteriors = by_function.device, None
        if self._recipe.suits_the_cpu:  # The figures are read back anyway, and nothing is compiled.
            by_function, lengths = by_function.cpu(), lengths.cpu()
        if self._posterior is not None:
            posteriors = by_function[:, self.reward_func_names.index(self._posterior)]
        weights = self.reward_weights.to(by_function.device)
        rewards = (by_function * weights).nansum(1)
        if self._combines:
            posteriors = rewards if posteriors is None else posteriors
            # In float64, since a function's mean may be many times its spread.
            groups = by_function.double().unflatten(0, (-1, self._group_size()))
            rewards = combine_rewards(groups, weights, mask=~groups.isnan()).flatten()
        rollouts = Rollouts(
            rewards=rewards,
            groups=[i // self._group_size() for i in range(len(by_function))],
            kept=~by_function.isnan().all(1),
            lengths=lengths,
            posteriors=posteriors,
        )
        advantages, figures = self._recipe.advantages(rollouts, self.model.training)
        for name, value in figures.items():
            self._metrics["train" if self.model.training else "eval"][name].append(value)
        return advantages.to(device, by_function.dtype)
