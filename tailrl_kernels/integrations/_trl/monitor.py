"""Best-of-k and the log of rewards, for the batches of all ranks."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_utils import has_length

from ..._recipe.passes import pass_figures
from ..._recipe.rollouts import Rollouts
from ..._reward_log import RewardLog


def _by_group(prompts: list[int], totals: Rollouts) -> Tensor:
    assert totals.kept is not None
    return totals.rewards.where(totals.kept, math.nan).view(len(prompts), -1)


class Monitor:
    def __init__(self, args: Any, is_main_process: bool) -> None:
        self._log = RewardLog(args.output_dir) if args.log_completions and is_main_process else None
        self.start_evaluation()

    def start(self, checkpoint: Path | None) -> None:
        if self._log is not None:
            self._log.start(checkpoint)

    def add(self, step: int, prompts: list[int], totals: Rollouts) -> dict[str, float]:
        """A batch of training. Prompts are hashes."""
        if self._log is not None:
            self._log.add("train", step, prompts, _by_group(prompts, totals))
        return pass_figures(totals)

    def start_evaluation(self) -> None:
        self._prompts: list[int] = []
        self._rewards: list[Tensor] = []

    def hold(self, prompts: list[int], totals: Rollouts) -> None:
        self._prompts += prompts
        self._rewards.append(_by_group(prompts, totals))

    def end_evaluation(self, split: str, step: int, dataset: Any) -> dict[str, float]:
        """On several ranks, the last batch was filled up with the first prompts."""
        if not self._rewards:
            return {}
        count = len(dataset) if has_length(dataset) else None
        prompts, rewards = self._prompts[:count], torch.cat(self._rewards)[:count]
        if self._log is not None:
            self._log.add(split, step, prompts, rewards)
        groups = [i // rewards.shape[1] for i in range(rewards.numel())]
        totals = Rollouts(rewards.flatten(), groups, ~rewards.isnan().flatten())
        return pass_figures(totals, f"{split}_tailrl/")
