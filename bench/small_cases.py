"""Every public function at a training step's size, in each of its layouts, beside its peer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import grouped_peers, peers
from .case import rlcpr_inputs
from .grouped_peers import ById, Masked

Function = Callable[..., Any]
DENSE, MASK, IDS = "dense", "mask", "ids"
ANSWER_TOKENS, REPLY_TOKENS = 16, 128


class SmallCase(NamedTuple):
    """A call of ours, and a peer that takes the same positional arguments."""

    name: str  # It starts with the function's.
    layout: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    peer: Function
    is_differentiable: bool = False
    overload: str | None = "default"  # Of the op. None if no op takes these arguments.

    @property
    def function(self) -> str:
        return self.name.partition(",")[0]


class _Batch:
    """Groups of one size: as rows, with a mask that keeps most of each, and by shuffled ids."""

    def __init__(self, groups: int, size: int) -> None:
        # Without ties, at which a gradient depends on how a sort breaks them.
        self.rewards = (torch.randperm(groups * size).view(groups, size) + 0.5) / (groups * size)
        self.mask = (torch.rand(groups, size) < 0.8).index_fill(1, torch.arange(3), True)
        self.masked = Masked(self.mask)
        self.by_id = ById(torch.randperm(groups * size) // size, groups)

    def in_each_layout(
        self, name: str, arguments: tuple[Any, ...], of_layout: tuple[Function, ...], **rest: Any
    ) -> Iterator[SmallCase]:
        """Yields the three cases. `of_layout` has the peer of each."""
        dense, masked, by_id = of_layout
        is_per_rollout = [isinstance(x, Tensor) and x.dim() > 1 for x in arguments]
        flat = tuple(
            x.flatten(0, 1) if flattens else x
            for x, flattens in zip(arguments, is_per_rollout, strict=True)
        )
        yield SmallCase(name, DENSE, arguments, {}, dense, **rest)
        yield SmallCase(name, MASK, arguments, {"mask": self.mask}, masked, **rest)
        yield SmallCase(name, IDS, flat, {"group_ids": self.by_id.ids}, by_id, **rest)

    def by_sums(self, dense: Function, grouped: Function) -> tuple[Function, ...]:
        """The peers of a function that needs only its groups' sums."""
        return dense, partial(grouped, groups=self.masked), partial(grouped, groups=self.by_id)

    def by_rows(self, dense: Function, masked: Function) -> tuple[Function, ...]:
        """The peers of a function that needs each group as a row."""
        by_id = partial(grouped_peers.through_rows, dense, groups=self.by_id)
        return dense, partial(masked, mask=self.mask), by_id


def _share_equally(survivors: Tensor, n: Tensor) -> Tensor:
    return 1 / survivors


def _rank_estimators(batch: _Batch) -> Iterator[SmallCase]:
    rewards = batch.rewards
    size = rewards.shape[-1]
    cases = partial(batch.in_each_layout, is_differentiable=True)

    def tailrl_masked(values: Tensor, mask: Tensor) -> Tensor:
        if values.requires_grad:  # The quicker peer's gradient is NaN.
            return grouped_peers.rank_masked(values, _share_equally, True, mask)
        return peers.tailrl_masked(values, mask)

    yield from cases("tailrl_advantage", (rewards,), batch.by_rows(peers.tailrl, tailrl_masked))

    def pkpo_masked(values: Tensor, k: int, mask: Tensor) -> Tensor:
        return grouped_peers.rank_masked(values, grouped_peers.best_of_two, False, mask)

    yield from cases("pkpo_advantage", (rewards, 2), batch.by_rows(peers.pkpo, pkpo_masked))

    def with_function(values: Tensor, weights: Function) -> Tensor:
        return peers.weighted_rank(values, weights(torch.arange(1.0, size + 1), size))

    def masked_with_function(values: Tensor, weights: Function, mask: Tensor) -> Tensor:
        return grouped_peers.rank_masked(values, weights, True, mask)

    of_functions = batch.by_rows(with_function, masked_with_function)
    name = "rank_advantage, a weight function"
    yield from cases(name, (rewards, _share_equally), of_functions, overload=None)

    def masked_with_table(values: Tensor, table: Tensor, mask: Tensor) -> Tensor:
        def look_up(survivors: Tensor, n: Tensor) -> Tensor:
            return table[n * (n - 1) // 2 + survivors - 1]

        return grouped_peers.rank_masked(values, look_up, True, mask)

    of_tables = batch.by_rows(peers.weighted_rank, masked_with_table)
    for case in cases("rank_advantage, a table", (rewards, torch.rand(size)), of_tables):
        if case.layout == MASK:  # Its table needs a row for each size.
            table = torch.rand(size * (size + 1) // 2)
            keywords = case.keywords | {"table_sizes": torch.arange(1, size + 1)}
            yield case._replace(arguments=(rewards, table), keywords=keywords)
        else:
            yield case


def _on_groups(batch: _Batch) -> Iterator[SmallCase]:
    rewards = batch.rewards
    cases = batch.in_each_layout
    for name in ("grpo", "rloo", "reinforce", "maxrl"):
        by_sums = batch.by_sums(getattr(peers, name), getattr(grouped_peers, name))
        yield from cases(f"{name}_advantage", (rewards,), by_sums, is_differentiable=True)

    functions = torch.rand(*rewards.shape, 3)
    masked = partial(grouped_peers.combine_masked, mask=batch.mask)
    by_id = partial(grouped_peers.combine_by_id, groups=batch.by_id)
    of_combine = peers.combine, masked, by_id
    yield from cases(
        "combine_rewards, 3 functions", (functions,), of_combine, is_differentiable=True
    )

    def best_masked(values: Tensor, k: int, mask: Tensor) -> Tensor:
        return grouped_peers.best_of_two_masked(values, mask)

    yield from cases("best_of_k", (rewards, 2), batch.by_rows(peers.best_of_k, best_masked))
    of_tails = batch.by_sums(peers.tail_probability, grouped_peers.tail_probability)
    yield from cases("tail_probability", (rewards, 0.5), of_tails, overload="number")
    of_diagnostics = batch.by_sums(peers.diagnostics, grouped_peers.diagnostics)
    yield from cases("diagnostics", (rewards - 0.5,), of_diagnostics)
    inputs = rlcpr_inputs(rewards.numel(), "cpu", rewards.shape[-1])
    yield from cases(
        "rlcpr_rewards", inputs, batch.by_rows(peers.rlcpr, grouped_peers.rlcpr_masked)
    )


def _without_groups(batch: _Batch) -> Iterator[SmallCase]:
    rewards = batch.rewards
    advantages = rewards - 0.5
    name = "normalize_advantages"
    yield SmallCase(name, DENSE, (advantages,), {}, peers.normalize, is_differentiable=True)
    masked = partial(grouped_peers.normalize, mask=batch.mask)
    yield SmallCase(name, MASK, (advantages,), {"mask": batch.mask}, masked, is_differentiable=True)

    tokens = torch.rand(rewards.numel(), ANSWER_TOKENS) < 0.7
    logs = -3 * torch.rand(tokens.shape)
    yield SmallCase("probability_reward", MASK, (logs, tokens), {}, peers.probability_reward)
    given = advantages.flatten(), (torch.rand(rewards.numel(), REPLY_TOKENS) < 0.7).long()
    yield SmallCase("broadcast_to_tokens", MASK, given, {}, peers.broadcast, is_differentiable=True)

    given = torch.randn_like(rewards).log_softmax(-1), rewards
    yield SmallCase("tail_likelihood", DENSE, given, {}, peers.likelihood, is_differentiable=True)
    levels = torch.arange(4) / 4
    given = given[0], rewards.index_fill(1, torch.arange(1), 1)  # The peer needs a full top bin.
    binned = partial(peers.binned_likelihood, thresholds=levels)
    name = "tail_likelihood, in bins"
    yield SmallCase(name, DENSE, given, {"thresholds": levels}, binned, is_differentiable=True)

    entropies = (torch.empty(rewards.numel()).exponential_(),)
    yield SmallCase("entropy_cdf", DENSE, entropies, {}, peers.cdf)
    yield SmallCase("entropy_bins", DENSE, entropies, {}, peers.entropy_bins)
    yield SmallCase("retention_probabilities", DENSE, entropies, {}, peers.retention)


def small_cases(groups: int, size: int) -> Iterator[SmallCase]:
    """Yields every case, for a batch of `groups` groups of `size` float32 rewards."""
    batch = _Batch(groups, size)
    yield from _rank_estimators(batch)
    yield from _on_groups(batch)
    yield from _without_groups(batch)
