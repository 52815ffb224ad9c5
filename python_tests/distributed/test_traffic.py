"""What a rank is sent, on real gloo ranks. Each runs `main`."""

from datetime import timedelta
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tailrl_kernels as tk
from bench import ranks
from tailrl_kernels import distributed
from tailrl_kernels.distributed._shards import Shards

from ..batches import assert_same_bits
from ..processes import on_ranks

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("count", [2, 4, pytest.param(8, marks=pytest.mark.extended)])
def test_only_groups_that_span_ranks_are_sent(count):
    assert on_ranks(count, __name__).stdout.count("rank finished") == count


def check_bytes(rank):
    """The first rank's shard stays as it is, and the others grow."""
    totals = []
    for others in (2**10, 2**17):
        start, size = (2**10 + (rank - 1) * others, others) if rank else (0, 2**10)
        totals.append({})
        for name, call in ranks.calls(distributed, size, start).items():
            with ranks.counting() as received:
                call()
            totals[-1][name] = sum(received)
    for name, total in totals[0].items() if rank == 0 else ():
        # A host hears of its share of the hashed ids, and each is told one byte back.
        allowed = 2**17 * 8 // 16 * name.startswith("hashed") + 2**12
        assert totals[1][name] <= total + allowed, name


def check_bits(rank, world):
    sizes = torch.randint(1, 40, (150,)).index_fill(0, torch.tensor(70), 700) + 4
    ascending = torch.repeat_interleave(sizes)
    shares = [0, *accumulate([*torch.randint(3, (world - 1,)).tolist(), 1])]
    own = slice(*(len(ascending) * x // shares[-1] for x in shares[rank : rank + 2]))
    rewards, lengths = torch.rand(len(ascending), 3), torch.randint(999, ascending.shape)
    first, shuffled = rewards[:, 0], ascending[torch.randperm(len(ascending))]
    for ids in (
        ascending,
        ascending * 0x5851F42D4C957F2D,
        shuffled,
        [*map(str, ascending.tolist())],
    ):
        for name, values, options in (
            ("tailrl_advantage", [first], []),
            ("grpo_advantage", [first.double()], []),
            ("pkpo_advantage", [first], [5]),
            ("rank_advantage", [first], [tk.objectives.top_mean(2, 4)]),
            ("combine_rewards", [rewards], []),
            ("rlcpr_rewards", [first, lengths + ascending % 3 * 999], []),
        ):
            whole = getattr(tk, name)(*values, *options, group_ids=ids)
            shard = [x[own] for x in values]
            part = getattr(distributed, name)(*shard, *options, group_ids=ids[own])
            is_several = isinstance(whole, tuple)
            want = (whole[0][own], whole[1][own], *whole[2:]) if is_several else whole[own]
            assert_same_bits(part, want)
    spread = first.double() * 10.0 ** (ascending / 5)
    assert_same_bits(
        distributed.normalize_advantages(spread[own]), tk.normalize_advantages(spread)[own]
    )


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=300))
    torch.manual_seed(0)
    with mock.patch.object(Shards, "join", side_effect=AssertionError("the batch was gathered")):
        for _ in range(2):
            check_bits(dist.get_rank(), dist.get_world_size())
        check_bytes(dist.get_rank())
    dist.destroy_process_group()
    print("rank finished", flush=True)


if __name__ == "__main__":
    main()
