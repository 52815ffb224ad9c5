"""Three real gloo ranks. Each runs `main`, and the first wrong result or hang fails the test."""

import inspect
import math
import sys
from contextlib import nullcontext
from datetime import timedelta
from functools import partial, wraps
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

import tailrl_kernels as tk
from tailrl_kernels import distributed
from tailrl_kernels._core.collectives import device_for
from tailrl_kernels.distributed._shards import Shards

from ..batches import MEAN_BASED, assert_same_bits
from ..processes import on_ranks

pytestmark = pytest.mark.heavy


def test_three_gloo_ranks():
    assert on_ranks(3, __name__).stdout.count("rank finished") == 3


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["cuda:gloo", "gloo"])  # The first, like NCCL, has no CPU.
def test_three_ranks_with_cuda_tensors(backend):
    assert on_ranks(3, __name__, backend).stdout.count("rank finished") == 3


class OnTheGpu:
    """A module whose functions get a caller's CPU tensors on the GPU, and must answer there."""

    def __init__(self, module):
        self.module = module

    def __getattr__(self, name):
        function = getattr(self.module, name)

        @wraps(function)
        def call(values, *given, **named):
            if not isinstance(values, torch.Tensor) or values.is_cuda:
                return function(values, *given, **named)
            given, named = tree_map_only(torch.Tensor, torch.Tensor.cuda, (given, named))
            result = function(values.cuda(), *given, **named)
            assert all(tensor.is_cuda for tensor in tree_leaves(result))
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

        return call if inspect.isfunction(function) else function


def root(survivors, n):
    return (survivors / n) ** -0.5


def whitened(rewards, *, group_ids, mask=None):
    return tk.normalize_advantages(tk.rloo_advantage(rewards, group_ids=group_ids))


def check_shards(own):
    rewards, ids, mask = torch.rand(24), torch.randperm(24) % 4 - 1, torch.arange(24) != 5
    for name, arguments in [("tailrl_advantage", []), ("pkpo_advantage", [2])] + [
        (name, []) for name in MEAN_BASED
    ]:
        whole = getattr(tk, name)(rewards, *arguments, group_ids=ids, mask=mask)
        part = getattr(distributed, name)(
            rewards[own], *arguments, group_ids=ids[own], mask=mask[own]
        )
        assert_same_bits(part, whole[own])

    labels = [f"prompt {i}" for i in ids.tolist()]
    part = distributed.tailrl_advantage(rewards[own], group_ids=labels[own], center=False)
    assert_same_bits(part, tk.tailrl_advantage(rewards, group_ids=ids, center=False)[own])

    wide = (ids - 2).view(torch.uint64)
    part = distributed.tailrl_advantage(rewards[own], group_ids=wide[own])
    assert_same_bits(part, tk.tailrl_advantage(rewards, group_ids=ids)[own])
    assert_same_bits(distributed.grpo_advantage(rewards[own]), tk.grpo_advantage(rewards)[own])
    whole = tk.rank_advantage(rewards, root, group_ids=ids)
    part = distributed.advantage(rewards[own], whitened, group_ids=ids[own])
    assert_same_bits(part, whitened(rewards, group_ids=ids)[own])
    assert_same_bits(distributed.rank_advantage(rewards[own], root, group_ids=ids[own]), whole[own])
    for estimator in (root, f"{__spec__.name}.root", partial(tk.rank_advantage, weights=root)):
        assert_same_bits(
            distributed.advantage(rewards[own], estimator, group_ids=ids[own]), whole[own]
        )

    lengths, delta = torch.randint(99, (24,)), torch.tensor([3.0])
    whole = tk.rlcpr_rewards(rewards, lengths, group_ids=ids, length_threshold=delta)
    part = distributed.rlcpr_rewards(
        rewards[own], lengths[own], group_ids=ids[own], length_threshold=delta
    )
    assert_same_bits(part, (whole.rewards[own], whole.gated[own], *whole[2:]))


def check_groups_that_stay_on_their_ranks(own):
    rewards = torch.rand(24, 37)
    assert_same_bits(distributed.tailrl_advantage(rewards[own]), tk.tailrl_advantage(rewards)[own])
    mask, spoilt = torch.rand(24, 37) < 0.1, rewards.index_fill(0, torch.tensor(23), math.nan)
    for posteriors, lengths, options in [
        (rewards.double(), rewards.flip(1) * 9 + rewards[:, :1] * 99, {"range_quantile": 0.77}),
        (rewards.bfloat16(), torch.randint(2**62, (24, 37)), {"length_quantile": 0.01}),
        (rewards, torch.randint(5, (24, 37)), {"range_threshold": torch.tensor([0.5])}),
        (rewards, torch.randint(5, (24, 37)), {"base_rewards": rewards.double()}),
        (spoilt, rewards, {"validate": False}),
        (rewards, rewards, {"base_rewards": spoilt, "validate": False}),
        (rewards, rewards, {"range_threshold": torch.tensor(math.nan), "validate": False}),
    ]:
        whole = tk.rlcpr_rewards(posteriors, lengths, mask=mask, **options)
        options = {k: v[own] if k == "base_rewards" else v for k, v in options.items()}
        part = distributed.rlcpr_rewards(posteriors[own], lengths[own], mask=mask[own], **options)
        assert_same_bits(part, (whole.rewards[own], whole.gated[own], *whole[2:]))

    posteriors, lengths = torch.rand(24, 2), torch.randint(99, (24, 2))
    whole = tk.rlcpr_rewards(posteriors, lengths, length_quantile=0.25)
    assert whole.gated.any()
    part = distributed.rlcpr_rewards(posteriors[own], lengths[own], length_quantile=0.25)
    assert_same_bits(part, (whole.rewards[own], whole.gated[own], *whole[2:]))
    offsets = torch.arange(len(posteriors[own]) + 1) * 2
    flat = distributed.rlcpr_rewards(
        posteriors[own].flatten(), lengths[own].flatten(), offsets=offsets, length_quantile=0.25
    )
    assert_same_bits(flat.rewards, part.rewards.flatten())


def check_scales_and_objectives(own):
    rewards, present = torch.rand(24, 4, 3), torch.rand(24, 4, 3) < 0.8
    part = distributed.combine_rewards(rewards[own], [1, 2, -1], mask=present[own])
    assert_same_bits(part, tk.combine_rewards(rewards, [1, 2, -1], mask=present)[own])
    part = distributed.normalize_advantages(rewards[own], mask=present[own])
    assert_same_bits(part, tk.normalize_advantages(rewards, mask=present)[own])
    flat, count = rewards[own].flatten(0, 1), len(rewards[own])
    part = distributed.combine_rewards(flat, offsets=torch.arange(count + 1) * 4)
    whole = tk.combine_rewards(rewards.flatten(0, 1), offsets=torch.arange(25) * 4)
    assert_same_bits(part, whole.view(24, 4)[own].flatten())

    ids, objective = torch.arange(48).view(24, 2) % 6, tk.objectives.top_mean(2, 3)
    part = distributed.combine_rewards(rewards[own, 0], group_ids=ids[own, 0])
    assert_same_bits(part, tk.combine_rewards(rewards[:, 0], group_ids=ids[:, 0])[own])
    whole = tk.rank_advantage(rewards[:, 0, 0], objective, group_ids=ids[:, 0])
    for estimator in (objective, "top_mean(2, 3)"):  # Columns: one row alone keeps their stride.
        part = distributed.advantage(rewards[own, 0, 0], estimator, group_ids=ids[own, 0])
        assert_same_bits(part, whole[own])


def check_ids_of_other_types(rank):
    rewards = torch.tensor([0.0, 1, 3])
    own, want = rewards[rank, None], tk.tailrl_advantage(rewards)[rank, None]
    for ids in (
        (["a"], np.array(["a"]), [np.str_("a")]),
        ([7], np.array([7], dtype=np.uint8), (np.int32(7),)),
    ):
        assert_same_bits(distributed.tailrl_advantage(own, group_ids=ids[rank]), want)
    with pytest.raises(TypeError, match=r"all strings or all integers.*str on rank 1"):
        distributed.tailrl_advantage(own, group_ids=["7" if rank == 1 else 7])


def check_a_shard_without_a_shape(rank):
    rewards, ids = torch.rand(6, 3), torch.arange(6) % 2
    own = [slice(0, 3), slice(0, 0), slice(3, 6)][rank]
    for weights in (None, [1, 2, -1], torch.rand(3)):
        for values, groups in (
            (rewards, {}),
            (rewards, {"group_ids": ids}),
            (rewards[:, None] ** torch.tensor([[1], [2]]), {}),
        ):
            shard = torch.empty(0) if rank == 1 else values[own]
            named = {} if rank == 1 else {name: value[own] for name, value in groups.items()}
            part = distributed.combine_rewards(shard, weights, **named)
            whole = tk.combine_rewards(values, weights, **groups)
            assert_same_bits(part, torch.empty(0) if rank == 1 else whole[own])


def check_faults_of_one_rank(is_culprit):
    rewards, bounds = torch.ones(2, 3), torch.tensor([0, 3, 6])
    rewards[0, 2] = math.nan if is_culprit else 1
    with pytest.raises(ValueError, match=r"rewards has a bad value at position \(2, 2\)"):
        distributed.tailrl_advantage(rewards)
    with pytest.raises(ValueError, match="posteriors has a bad value at position 8: nan"):
        distributed.rlcpr_rewards(rewards.flatten(), torch.ones(6), offsets=bounds)
    with pytest.raises(ValueError, match=r"base_rewards has a bad value at position \(2, 2\)"):
        distributed.rlcpr_rewards(torch.ones(2, 3), torch.ones(2, 3), base_rewards=rewards)
    with pytest.raises(ValueError, match="on rank 0: strength must be in"):
        distributed.rlcpr_rewards(torch.ones(2, 3), torch.ones(2, 3), strength=-1)

    ids = torch.tensor([0, 0, 0, 1, 1, 1]) + dist.get_rank()
    for function, values in (
        (distributed.tailrl_advantage, rewards.flatten()),
        (distributed.combine_rewards, rewards.view(6, 1)),
        (partial(distributed.rlcpr_rewards, lengths=ids), rewards.flatten()),
    ):
        with pytest.raises(ValueError, match=r"bad value at position \(?8"):
            function(values, group_ids=ids)
    with pytest.raises(ValueError, match=r"advantages has a bad value at position \(2, 2\)"):
        distributed.normalize_advantages(rewards)
    spanning = partial(distributed.tailrl_advantage, torch.rand(6), group_ids=ids, max_group_size=5)
    with pytest.raises(ValueError, match="the group with id 1 has 6"):
        spanning()
    assert spanning(validate=False).isnan().all()

    rewards, uneven = torch.rand(6), torch.tensor([0, 5, 6]) if is_culprit else bounds
    with pytest.raises(ValueError, match="k is 2, but group 3 "):
        distributed.pkpo_advantage(rewards, 2, offsets=uneven)
    with pytest.raises(ValueError, match="max_group_size is 4, but group 2 has 5"):
        distributed.tailrl_advantage(rewards, offsets=uneven, max_group_size=4)
    for offsets in (uneven, bounds + is_culprit):
        spoilt = {"offsets": offsets, "max_group_size": 4, "validate": False}
        assert distributed.tailrl_advantage(rewards, **spoilt).isnan().all()
        assert distributed.combine_rewards(rewards[:, None], **spoilt).isnan().all()
        for given in ({}, {"length_threshold": 0, "range_threshold": 1}):
            whole = tk.rlcpr_rewards(rewards, rewards, **spoilt | {"offsets": bounds + 1}, **given)
            assert_same_bits(distributed.rlcpr_rewards(rewards, rewards, **spoilt, **given), whole)

    for step, call in (
        ("shards._as_bytes", lambda: distributed.tailrl_advantage(rewards)),
        ("quantiles._counted", lambda: distributed.rlcpr_rewards(rewards[None], rewards[None])),
        ("routes._repeated", lambda: distributed.tailrl_advantage(rewards, group_ids=[0] * 6)),
    ):
        failing = mock.patch(f"tailrl_kernels.distributed._{step}", side_effect=MemoryError)
        with (
            failing if is_culprit else nullcontext(),
            pytest.raises(ValueError, match="rank 1: Mem"),
        ):
            call()


def check_errors(is_culprit):
    good = torch.ones(2)
    for error, message, rewards, options in [
        (ValueError, "bad value at position 3: nan", torch.tensor([1, math.nan]), {}),
        (TypeError, "on rank 1: rewards must be a tensor", [1.0], {}),
        (ValueError, "on rank 1: mask must have shape", good, {"mask": torch.ones(3) > 0}),
        (ValueError, "on rank 1: offsets must end", good, {"offsets": torch.tensor([0, 1])}),
        (
            TypeError,
            "on rank 1: center must be True or False",
            good[None],
            {"center": lambda: None},
        ),
        (
            ValueError,
            "on rank 1: rewards has a bad value at position .2, 1.",
            torch.tensor([[1, math.nan]]),
            {},
        ),
        (ValueError, "ranks disagree", good, {"center": lambda: None}),
        (ValueError, "ranks disagree", good, {"center": False}),
        (ValueError, "ranks disagree", good.double(), {}),
    ]:
        own_rewards, own_options = (rewards, options) if is_culprit else (good, {})
        with pytest.raises(error, match=message):
            distributed.tailrl_advantage(own_rewards, **own_options)


def check_devices(rank):
    """Meta tensors stand in for a GPU's, which have a back end of their own."""
    values = torch.empty(0) if rank == 1 else torch.empty(0, device="meta")
    with mock.patch.object(dist, "get_backend_config", return_value="cpu:gloo,meta:nccl"):
        assert Shards("f", {"rewards": values}, lambda rewards: rewards, None).device.type == "cpu"
    second = torch.device("cuda:1")
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        assert device_for(None, second) == second
        assert device_for(None, torch.device("cpu")).type == "cuda"


def main(backend="gloo"):
    dist.init_process_group(backend, timeout=timedelta(seconds=120))
    dist.all_gather_object = None  # Under NCCL it would use the current device.
    rank = dist.get_rank()
    torch.manual_seed(0)
    for bounds in ([0, 8, 16, 24], [0, 1, 1, 24], [0, 0, 0, 24]):
        own = slice(*list(pairwise(bounds))[rank])
        check_shards(own)
        check_scales_and_objectives(own)
        with mock.patch.object(Shards, "join", side_effect=AssertionError("rollouts were sent")):
            check_groups_that_stay_on_their_ranks(own)
    if backend == "gloo":
        check_devices(rank)
    check_ids_of_other_types(rank)
    check_a_shard_without_a_shape(rank)
    check_errors(rank == 1)
    check_faults_of_one_rank(rank == 1)
    assert distributed.normalize_advantages(torch.empty(0)).shape == (0,)
    assert distributed.tailrl_advantage(torch.empty(0)).shape == (0,)

    pair = dist.new_group([1, 2])
    if rank > 0:
        result = distributed.tailrl_advantage(torch.tensor([float(rank)]), process_group=pair)
        assert result.tolist() == [rank - 1.5]
    else:
        with pytest.raises(ValueError, match="rank 0 is not in process_group"):
            distributed.tailrl_advantage(torch.ones(2), process_group=pair)
    dist.destroy_process_group()
    print("rank finished", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        tk, distributed = OnTheGpu(tk), OnTheGpu(distributed)
    main(*sys.argv[1:])
