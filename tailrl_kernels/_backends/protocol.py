"""What a back end provides. It is a module, which knows nothing of ops or trainers."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from .._core.types import (
    Flag,
    GateOptions,
    Layout,
    MomentOptions,
    RankOptions,
    RLCPRResult,
    Summary,
)


class Backend(Protocol):
    """Shapes, types and options have been checked, but not the contents of tensors.

    No function raises for those. It gives a bad group NaN, and returns a flag beside its result.
    With `grad`, the result is the gradient in the rewards. Without `validate`, the flag is not read
    and the device must not be waited for. It is every function's last argument. All go by position.
    """

    def rank(
        self,
        rewards: Tensor,
        /,
        layout: Layout,
        options: RankOptions,
        grad: Tensor | None,
        validate: bool,
    ) -> tuple[Tensor, Flag]: ...

    def moments(
        self,
        rewards: Tensor,
        /,
        layout: Layout,
        options: MomentOptions,
        grad: Tensor | None,
        validate: bool,
    ) -> tuple[Tensor, Flag]: ...

    def best_of_k(
        self, rewards: Tensor, /, layout: Layout, ks: Sequence[int], validate: bool
    ) -> tuple[Tensor, Flag]: ...

    def tail_probability(
        self, rewards: Tensor, /, layout: Layout, thresholds: Tensor, validate: bool
    ) -> tuple[Tensor, Flag]: ...

    def rlcpr(
        self,
        posteriors: Tensor,
        /,
        lengths: Tensor,
        base_rewards: Tensor | None,
        layout: Layout,
        options: GateOptions,
        validate: bool,
    ) -> tuple[RLCPRResult, Flag]: ...

    def entropy_cdf(self, entropies: Tensor, /, validate: bool) -> tuple[Tensor, Flag]: ...

    def entropy_bins(
        self, entropies: Tensor, /, quantiles: Sequence[float], validate: bool
    ) -> tuple[Tensor, Flag]: ...

    def retention(
        self,
        entropies: Tensor,
        /,
        quantiles: Sequence[float],
        filter_rates: Sequence[float],
        validate: bool,
    ) -> tuple[Tensor, Flag]: ...

    def broadcast(
        self, advantages: Tensor, /, response_mask: Tensor, validate: bool
    ) -> tuple[Tensor, Flag]: ...

    def summarize(self, advantages: Tensor, /, layout: Layout, validate: bool) -> Summary: ...

    def group_by_id(self, group_ids: Tensor, /) -> tuple[Tensor | None, Tensor]:
        """An order that brings each id's rollouts together, or None if they are, and offsets."""
