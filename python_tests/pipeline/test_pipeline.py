"""The layer that all adapters share, on batches of any shape."""

import dataclasses
import math
from decimal import Decimal
from itertools import combinations
from statistics import fmean
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tailrl_kernels as tk
from tailrl_kernels._pipeline import metrics
from tailrl_kernels._pipeline.batch import Batch
from tailrl_kernels._pipeline.estimator import Estimator
from tailrl_kernels._pipeline.grouping import Grouping
from tailrl_kernels._pipeline.pipeline import Pipeline
from tailrl_kernels._pipeline.settings import Names

from .. import exact

TAILRL = Pipeline(Names("estimator", "size"), Estimator.of("tailrl", None))
# A rollout is its group's id, its reward, and whether it counts.
ROLLOUTS = st.lists(
    st.tuples(st.sampled_from(["a", "b", 7]), st.integers(-4, 4), st.booleans()), max_size=14
)


def batch_and_groups(rollouts):
    ids = [name for name, _, _ in rollouts]
    rewards = torch.tensor([x if counts else math.nan for _, x, counts in rollouts]).double()
    batch = Batch.of_rollouts(Grouping.of_ids(ids), rewards, mask=~rewards.isnan())
    groups = [
        {i: x for i, (own, x, counts) in enumerate(rollouts) if own == name and counts}
        for name in set(ids)
    ]
    return batch, [group for group in groups if group]


@given(ROLLOUTS)
def test_advantages_come_back_in_the_callers_order(rollouts):
    batch, groups = batch_and_groups(rollouts)
    want = [0.0] * len(rollouts)
    for group in groups:
        found = exact.tailrl_advantage([*map(Decimal, group.values())], scale_by_group_size=True)
        for i, advantage in zip(group, found, strict=True):
            want[i] = float(advantage)
    assert TAILRL.advantages(batch)[0].tolist() == pytest.approx(want, abs=1e-12)


@given(ROLLOUTS)
def test_best_of_k_against_every_subset(rollouts):
    batch, groups = batch_and_groups(rollouts)
    want = {
        f"{name}_of_{k}": fmean(
            fmean(map(pick, combinations(group.values(), k))) for group in groups if len(group) >= k
        )
        for k in (metrics.doubling(max(map(len, groups))) if groups else ())
        for name, pick in (("best", max), ("worst", min))
    }
    assert metrics.best_of_k_metrics(batch, "") == pytest.approx(want, abs=1e-12)


def test_all_k_share_one_sort():
    batch = Batch.of_functions(torch.rand(5, 64, 2), torch.ones(2))
    with mock.patch.object(metrics, "best_of_ks", wraps=metrics.best_of_ks) as sort:
        assert len(metrics.best_of_k_metrics(batch)) == 14
    assert sort.call_count == 2  # One for the best, and one for the worst.


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 1e31])
def test_a_bad_reward_is_named_where_the_caller_has_it(bad):
    batch = Batch.of_rollouts(Grouping.of_ids("abab"), torch.tensor([1, 1, bad, 1]))
    with pytest.raises(ValueError, match="rewards has a bad value at position 2"):
        TAILRL.advantages(batch)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"k": 3} if name == "pkpo" else {}) for name in tk.ESTIMATORS),
        ("tailrl", {"center": False}),
        ("best_of(2)", {}),
    ],
)
def test_each_estimator_has_the_traits_that_it_claims(name, options):
    estimator = Estimator.of(name, options)
    traits, function = estimator.traits, estimator.function
    rewards = torch.tensor([[0.5, 1, 3, 7]], dtype=torch.float64)
    advantages = function(rewards)
    assert traits.is_centred == (abs(advantages.sum()) < 1e-12)
    assert traits.divides_by_spread == (abs(advantages.std() - 1) < 1e-5)
    # Uncentred weights on gaps above the lowest reward ignore shifts too, but none need be claimed.
    assert not traits.ignores_shifts or torch.allclose(function(rewards + 5), advantages)
    is_linear = (advantages / (rewards - rewards.mean())).std() < 1e-12
    assert traits.is_baseline == (is_linear and traits.ignores_shifts)
    assert traits.takes_negative_rewards == function(-rewards, validate=False).isfinite().all()
    least = traits.least_group
    assert function(rewards[0, :least]).isfinite().all()
    assert least == 1 or function(rewards[0, : least - 1], validate=False).isnan().all()


def test_settings_cannot_be_changed():
    for holder, field in ((TAILRL, "loss_terms"), (TAILRL.estimator, "batch_scale")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(holder, field, True)
