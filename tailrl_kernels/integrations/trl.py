"""TailRLTrainer, a drop-in replacement for TRL's GRPOTrainer."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import trl
from torch import Tensor

from ._settings import Estimator, rlcpr_gate

__all__ = ["TailRLTrainer"]

# GRPOTrainer has no hook for advantages, so two of its private methods are wrapped.
_WRAPPED = {
    "_calculate_rewards": ["self", "inputs", "prompts", "completions", "completion_ids_list"],
    "_generate_and_score_completions": ["self", "inputs"],
}


def _moved(what: str) -> RuntimeError:
    return RuntimeError(
        f"TailRLTrainer does not support TRL {trl.__version__}: {what}. "
        "The versions that it is tested with are in docs/trainers.md of tailrl_kernels"
    )


class TailRLTrainer(trl.GRPOTrainer):
    """GRPOTrainer with this library's advantages. It takes GRPOTrainer's arguments, and these.

    Args:
        estimator: tailrl, pkpo, maxrl, grpo, rloo or reinforce.
        estimator_options: The estimator's options. ``scale_by_group_size`` defaults to True.
        rlcpr: True, or options of ``rlcpr_rewards``, to apply RLCPR's gate over the whole batch.
        rlcpr_posterior: The name of the reward function that gives RLCPR's posteriors. By default
            they are the total reward.
    """

    def __init__(
        self,
        *arguments: Any,
        estimator: str = "tailrl",
        estimator_options: Mapping[str, Any] | None = None,
        rlcpr: bool | Mapping[str, Any] = False,
        rlcpr_posterior: str | None = None,
        **keywords: Any,
    ) -> None:
        for name, parameters in _WRAPPED.items():
            method = getattr(trl.GRPOTrainer, name, None)
            if method is None or list(inspect.signature(method).parameters) != parameters:
                raise _moved(f"GRPOTrainer has no {name}({', '.join(parameters)})")
        self._estimator = Estimator(estimator, estimator_options)
        self._gate = rlcpr_gate(rlcpr)
        self._posterior = rlcpr_posterior
        self._scored: tuple[Tensor, list[int]] | None = None
        super().__init__(*arguments, **keywords)

        if self.args.multi_objective_aggregation != "sum_then_normalize":
            raise ValueError("TailRLTrainer needs multi_objective_aggregation='sum_then_normalize'")
        scaling = self.args.scale_rewards
        if scaling == "batch" or (scaling == "none" and estimator == "grpo"):
            raise ValueError(
                f"scale_rewards={scaling!r} does not apply to {estimator}, which sets its own scale"
            )
        if self._estimator.fewest > self.num_generations:
            raise ValueError(
                f"k is {self._estimator.fewest}, but num_generations is {self.num_generations}"
            )
        if rlcpr_posterior is not None and self._gate is None:
            raise ValueError("rlcpr_posterior is set, but rlcpr is off")
        if rlcpr_posterior not in (None, *self.reward_func_names):
            raise ValueError(
                f"rlcpr_posterior must be one of {self.reward_func_names}, got {rlcpr_posterior!r}"
            )

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Tensor:
        by_function = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        # Lengths come from the ids, because mask_truncated_completions empties masks.
        self._scored = by_function, [len(ids) for ids in completion_ids_list]
        return by_function

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        self._scored = None
        output = super()._generate_and_score_completions(inputs)
        if self._scored is None or "advantages" not in output or "advantages" not in self._logs:
            raise _moved("it no longer derives 'advantages' from _calculate_rewards")
        by_function, lengths = self._scored
        if len(by_function) != len(lengths) * self.accelerator.num_processes:
            raise _moved("_calculate_rewards no longer returns the rewards of all ranks")

        advantages = self._batch_advantages(by_function, lengths)
        output["advantages"] = advantages.view(-1, len(lengths))[self.accelerator.process_index]
        logged = self._logs["advantages"]
        for _ in range(min(len(logged), len(advantages))):
            logged.pop()
        logged.extend(advantages.tolist())
        return output

    def _batch_advantages(self, by_function: Tensor, own_lengths: list[int]) -> Tensor:
        """For the rollouts of all ranks. One that no function scored is left out of its group."""
        mode = "train" if self.model.training else "eval"
        group_size = self.num_generations if mode == "train" else self.num_generations_eval
        groups = torch.arange(len(by_function), device=by_function.device) // group_size
        scored = ~by_function.isnan().all(1)
        rewards = (by_function * self.reward_weights.to(by_function.device)).nansum(1)
        if self._gate is not None:
            posteriors, judged = rewards, scored
            if self._posterior is not None:
                posteriors = by_function[:, self.reward_func_names.index(self._posterior)]
                judged = ~posteriors.isnan()
            lengths = self.accelerator.gather(groups.new_tensor(own_lengths))
            result = self._gate(
                posteriors, lengths, base_rewards=rewards, group_ids=groups, mask=judged
            )
            rewards = torch.where(judged, result.rewards, rewards)
            gated, present = (x.view(-1, group_size).any(1).sum() for x in (result.gated, judged))
            for name, value in (
                ("gated_share", gated / present.clamp(min=1)),
                ("length_threshold", result.length_threshold),
                ("range_threshold", result.range_threshold),
            ):
                self._metrics[mode][f"rlcpr/{name}"].append(value.item())
        return self._estimator(rewards, groups, scored)
