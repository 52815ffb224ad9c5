"""Every public function beside its peers, and the costs that have a yardstick of their own."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tailrl_kernels as tk
from tailrl_kernels import evaluation, objectives

from . import peers
from .case import OURS, Case, rlcpr_inputs, uniform, with_compiled

Function = Callable[..., Any]


def _gradient(function: Function, first: Tensor, *others: Any) -> Tensor:
    result = function(first, *others)
    return torch.autograd.grad(result, first, result.new_ones(()).expand_as(result))[0]


def _row(name: str, peer: Function, *inputs: Any, ours: Function | None = None) -> Case:
    """The name starts with the function's. With an input that asks for it, both passes count."""
    own = partial(ours or getattr(tk, name.partition(",")[0]), *inputs)
    calls = {OURS: own, **with_compiled(peer, *inputs)}
    if inputs[0].requires_grad:
        calls = {key: partial(_gradient, call.func, *inputs) for key, call in calls.items()}
    return Case(name, calls)


def functions(size: int, device: str) -> Iterator[Case]:
    rewards = uniform(size, 16, device)
    yield _row("tailrl_advantage", peers.tailrl, rewards)
    yield _row("pkpo_advantage", peers.pkpo, rewards, 4)
    yield _row("rank_advantage", peers.weighted_rank, rewards, torch.rand(16, device=device))
    for name in ("grpo", "rloo", "reinforce", "maxrl"):
        yield _row(f"{name}_advantage", getattr(peers, name), rewards)
    yield _row("best_of_k", peers.best_of_k, rewards, 4)
    yield _row("tail_probability", peers.tail_probability, rewards, 0.5)
    advantages = rewards - 0.5
    yield _row("normalize_advantages", peers.normalize, advantages)
    yield _row(
        "diagnostics",
        peers.diagnostics,
        advantages,
        ours=lambda x: torch.stack(tk.diagnostics(x)[:3]),
    )
    yield _row("combine_rewards, 4 functions", peers.combine, rewards.view(-1, 16, 4))
    logs = -3 * uniform(size, 64, device)
    yield _row("probability_reward, 64 tokens", peers.probability_reward, logs, logs.sin() < -0.3)

    outcomes = uniform(size // 4, 1024, device)
    logs = torch.randn_like(outcomes).log_softmax(-1).requires_grad_()
    yield _row("tail_likelihood, 1,024 outcomes, both passes", peers.likelihood, logs, outcomes)
    outcomes = torch.rand(1, min(size, 6_250_000), device=device)
    logs = torch.randn_like(outcomes).log_softmax(-1).requires_grad_()
    yield _row(
        "tail_likelihood, 6.25 million in 100 bins, both passes",
        peers.binned_likelihood,
        logs,
        outcomes,
        torch.arange(100, device=device) / 100,
        ours=lambda x, r, levels: tk.tail_likelihood(x, r, thresholds=levels),
    )

    inputs = rlcpr_inputs(size, device)
    yield _row("rlcpr_rewards", peers.rlcpr, *inputs, ours=lambda *x: tk.rlcpr_rewards(*x).rewards)
    entropies = torch.empty(size // 4, device=device).exponential_()
    yield _row("retention_probabilities", peers.retention, entropies)
    yield _row("entropy_cdf", peers.cdf, entropies)
    yield _row("entropy_bins", peers.entropy_bins, entropies)
    mask = (uniform(size, 2048, device) < 0.7).long()
    yield _row("broadcast_to_tokens, int64 mask", peers.broadcast, mask[:, 0] - 0.5, mask)


def _pair(name: str, titles: tuple[str, str], first: Function, second: Function) -> Case:
    return Case(name, dict(zip(titles, (first, second), strict=True)), titles, extra_rounds=True)


def against_the_sort(size: int, device: str) -> Iterator[Case]:
    """Against `tailrl_advantage` on the same batch."""

    def case(name: str, function: Function, rewards: Tensor, *others: Any, **named: Any) -> Case:
        sort = partial(tk.tailrl_advantage, rewards, **named)
        own = partial(function, rewards, *others, **named)
        return _pair(name, ("tailrl_advantage", "that call"), sort, own)

    for width in (8, 16, 1024):
        yield case(f"GRPO, N = {width}", tk.grpo_advantage, uniform(size, width, device))
    rewards = uniform(size, 16, device)
    yield case("RLOO, N = 16", tk.rloo_advantage, rewards)
    yield case("rlcpr_rewards, N = 16", tk.rlcpr_rewards, *rlcpr_inputs(size, device))
    yield case("a weight function", tk.rank_advantage, rewards, lambda above, n: 1 / above)
    objective = objectives.best_of(1) + 0.5 * objectives.top_mean(2, 4)
    yield case("an objective", tk.rank_advantage, rewards, objective)
    mask = (torch.rand_like(rewards) < 0.8).index_fill(1, torch.arange(5, device=device), True)
    yield case("… with a mask", tk.rank_advantage, rewards, objective, mask=mask)
    yield case("… on one [64, 16] batch", tk.rank_advantage, rewards[:64], objective)


def repeated(size: int, device: str) -> Iterator[Case]:
    """Calls that could do the same work many times over, against the plainest of their kind."""
    titles, steps = ("yardstick", "that call"), itertools.count(1)

    def scheduled(rewards: Tensor, **layout: Any) -> Tensor:
        mix = objectives.best_of(1) + objectives.best_of(4) / next(steps)
        return tk.rank_advantage(rewards, mix, **layout)

    rewards = uniform(8192, 16, device)
    ids = torch.arange(rewards.numel(), device=device) // 16
    by_id = partial(scheduled, rewards.flatten(), group_ids=ids)
    yield _pair(
        "a new mix each step: by id, against dense", titles, partial(scheduled, rewards), by_id
    )

    def in_turn(count: int) -> list[Tensor]:
        chosen = (objectives.best_of(1 + i % count) for i in range(8))
        return [tk.rank_advantage(rewards.flatten(), x, group_ids=ids) for x in chosen]

    yield _pair(
        "eight objectives in turn, against one", titles, partial(in_turn, 1), partial(in_turn, 8)
    )
    long = uniform(8 * 8200, 8200, device)

    def sizes(count: int) -> list[Tensor]:
        return [tk.rank_advantage(long[i, i % count :], objectives.best_of(4)) for i in range(8)]

    yield _pair(
        "eight sizes above 8,192, against one", titles, partial(sizes, 1), partial(sizes, 8)
    )
    run, other = (torch.rand(500, 1024) < torch.rand(500, 1) ** 4 for _ in range(2))
    curve = partial(evaluation.best_of_k_curve, run, range(1, 1025))
    both = partial(evaluation.compare_runs, run, other, range(1, 1025))
    yield _pair("compare_runs at every k, against a curve", titles, curve, both)
    successes = dict(enumerate(run.sum(1).tolist()))
    yield _pair(
        "a curve from_counts, against an array's",
        titles,
        partial(evaluation.best_of_k_curve, run.numpy()),
        lambda: evaluation.best_of_k_curve(
            evaluation.from_counts(samples=1024, successes=successes)
        ),
    )
