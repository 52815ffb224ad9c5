"""The estimators that are compared, and the loop that trains with one."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import tailrl_kernels as tk

METHODS = ("TailRL", "GRPO", "RLOO", "PKPO")
# Each control with an entropy bonus, and the estimator that it adds the bonus to.
WITH_BONUS: dict[str, Callable[[Tensor], Tensor]] = {
    "RLOO + entropy": tk.rloo_advantage,
    "TailRL + entropy": partial(tk.tailrl_advantage, scale_by_group_size=True),
}
ORDERS = {f"tailrl({order})": tk.objectives.tailrl(order) for order in (2, 4, 8)}


class Setting(NamedTuple):
    """A method, and what is tuned for it: the rate, PKPO's k and an entropy bonus's weight."""

    method: str
    rate: float
    k: int | None = None
    bonus: float | None = None

    @property
    def options(self) -> dict[str, int]:
        return {} if self.k is None else {"k": self.k}

    def advantages(self, rewards: Tensor) -> Tensor:
        """Their scale is left as it is, since Adam undoes a constant factor.

        Beside a bonus the scale matters, and is that of a loss that averages over the group.
        """
        if self.method in ORDERS:
            return tk.rank_advantage(rewards, ORDERS[self.method])
        if self.method in WITH_BONUS:
            return WITH_BONUS[self.method](rewards)
        return tk.ESTIMATORS[self.method.lower()](rewards, **self.options)

    def entropy_advantages(self, log_probs: Tensor) -> Tensor | float:
        """The policy gradient of the reward -log p is the entropy's."""
        return 0.0 if self.bonus is None else tk.rloo_advantage(-self.bonus * log_probs.detach())

    def surrogate(self, rewards: Tensor, log_probs: Tensor) -> Tensor:
        """Its gradient is the policy gradient. Both are ``[prompts, rollouts]``."""
        advantages = self.advantages(rewards) + self.entropy_advantages(log_probs)
        return (advantages * log_probs).sum(1).mean()


def ascend(
    policy: nn.Module,
    objective: Callable[[], Tensor],
    rate: float,
    steps: int,
    *,
    anneal: bool = False,
    progress: Callable[[range], Iterable[int]] = iter,
    after_step: Callable[[int], None] | None = None,
) -> None:
    """One Adam update on each fresh batch, which `objective` draws. There is no KL term."""
    optimizer = torch.optim.Adam(policy.parameters(), rate, maximize=True, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps) if anneal else None
    torch.set_flush_denormal(True)  # Adam's averages for dead units decay into slow subnormals.
    try:
        for step in progress(range(1, steps + 1)):
            optimizer.zero_grad()
            objective().backward()
            optimizer.step()
            if schedule:
                schedule.step()
            if after_step:
                after_step(step)
    finally:
        torch.set_flush_denormal(False)
