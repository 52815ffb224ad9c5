"""Rules that every group function shares: strides, ids, empty batches and bad input."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import tailrl_kernels as tk
from tailrl_kernels import _backends

from ..batches import MEAN_BASED, assert_close, assert_same_bits, check_advantage, make_batch

PER_ROLLOUT = {
    "tailrl": tk.tailrl_advantage,
    "pkpo": partial(tk.pkpo_advantage, k=2),
    "grpo": tk.grpo_advantage,
}
PER_GROUP = {
    "best_of_k": partial(tk.best_of_k, k=2),
    "tail_probability": partial(tk.tail_probability, thresholds=0.5),
}
OF_REWARDS = PER_ROLLOUT | PER_GROUP
FUNCTIONS = OF_REWARDS | {"rlcpr": lambda x, **layout: tk.rlcpr_rewards(x, x, **layout).rewards}


def each(functions, compiled=()):
    cases = [
        pytest.param(function, id=name, marks=[pytest.mark.compiled] * (name in compiled))
        for name, function in functions.items()
    ]
    return pytest.mark.parametrize("function", cases)


@pytest.mark.flat
@each(FUNCTIONS)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0].T,
        lambda x: x[:, 1:, 1::2].transpose(0, 1),
        lambda x: x[0, :1].expand(3, -1),
        lambda x: x[:, 0, 1:],
        lambda x: x[:, 0, 0],
    ],
    ids=["transposed", "sliced", "expanded", "unaligned", "flat"],
)
def test_strides(op_device, function, view, monkeypatch):
    values = view(torch.rand(4, 5, 9, device=op_device))
    # A third is left out, never two neighbours, so that every group keeps at least two.
    i, j, k = torch.meshgrid(*map(torch.arange, (4, 5, 9)), indexing="ij")
    mask = view(((i + j + k) % 3 != 1).to(op_device))
    assert not mask.all()
    result = function(values, mask=mask)
    assert_same_bits(result, function(values.contiguous(), mask=mask.contiguous()))
    monkeypatch.setattr(_backends, "forced", "reference")
    torch.testing.assert_close(result, function(values, mask=mask), rtol=0, atol=1e-5)


@pytest.mark.flat
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.uint32])
def test_strided_and_narrow_indices(device, dtype):
    rewards = torch.tensor([1.0, 9, 3, 9, 5, 9], device=device)[::2]
    offsets = torch.tensor([0, 9, 2, 9, 3]).to(dtype).to(device)[::2]
    ids = torch.tensor([7, 9, 7, 9, 2]).to(dtype).to(device)[::2]
    assert_close(tk.tailrl_advantage(rewards, offsets=offsets), [-1, 1, 0])
    assert_close(tk.tailrl_advantage(rewards, group_ids=ids), [-1, 1, 0])


@pytest.mark.flat
@pytest.mark.parametrize(
    "ids",
    [
        ["b", "a", "b", "a"],
        np.array(["b", "a", "b", "a"]),
        np.array(["b", "a", "b", "a"], dtype=object),
        [2**70, -1, 2**70, -1],
        np.array([0, 5, 0, 5])[::-1],
        np.array([2**63, 1, 2**63, 1], dtype=np.uint64),
        np.array([2**63 - 1, -(2**63), 2**63 - 1, -(2**63)]),
    ],
)
def test_results_follow_the_sorted_ids(op_device, ids):
    rewards = torch.tensor([0.0, 5, 1, 7], device=op_device)
    assert_close(tk.best_of_k(rewards, 2, group_ids=ids), [7, 1])


@pytest.mark.parametrize("spread", ["dense", "sparse", "skewed", "sorted", "runs", "sparse runs"])
def test_many_ids(fast_device, spread):
    ids = torch.randint(20_000, (200_000,))
    ids = {
        "dense": ids,
        "sparse": torch.randint(-(2**63), 2**63 - 1, (20_000,))[ids],
        "skewed": (ids % 3 << 60) + (ids % 5 << 30) + ids // 40 * (ids % 2),
        "sorted": ids.sort().values,
        "runs": torch.randperm(20_000)[ids.sort().values],
        "sparse runs": torch.randint(-(2**63), 2**63 - 1, (20_000,))[ids.sort().values],
    }[spread].to(fast_device)
    rewards = torch.rand(200_000, device=fast_device)
    for name, arguments in (("tailrl_advantage", []), ("best_of_k", [1])):
        got, want = (
            getattr(m, name)(rewards, *arguments, group_ids=ids) for m in (tk, tk.reference)
        )
        torch.testing.assert_close(got, want, rtol=0, atol=1e-6)


@pytest.mark.parametrize("step", [1, 2**40 + 1, pow(0x9E3779B97F4A7C15, -1, 2**64)])
@pytest.mark.parametrize("again", [None, 0, 9_000, -3])
@pytest.mark.parametrize("groups", [20_000, 2**17 + 5])  # Threads share the larger search.
def test_an_id_with_two_runs_is_one_group(fast_device, threads, step, again, groups):
    """The last step sends all the ids to one bit of the filter that looks for repeats."""
    threads(3)
    names = torch.randperm(groups)
    if again is not None:
        names[-1] = names[again]
    numbers = names.repeat_interleave(7)
    rewards = torch.rand(len(numbers), dtype=torch.float64)
    means = torch.zeros(groups).double().index_add(0, numbers, rewards)[numbers]
    means /= numbers.bincount()[numbers]
    ids = (numbers.numpy().astype(np.uint64) * np.uint64(step % 2**64)).astype(np.int64)
    result = tk.reinforce_advantage(rewards.to(fast_device), group_ids=ids)
    torch.testing.assert_close(result.cpu(), rewards - means, rtol=0, atol=1e-12)


@pytest.mark.flat
@each(FUNCTIONS)
def test_empty_batches(device, function):
    is_per_group = function in PER_GROUP.values()
    nothing = torch.empty(0, device=device)
    assert function(nothing.view(0, 8)).shape == ((0,) if is_per_group else (0, 8))
    assert function(nothing.view(4, 0), validate=False).shape == ((4,) if is_per_group else (4, 0))
    assert function(nothing, group_ids=nothing.long()).shape == (0,)
    for groups in (0, 2):
        offsets = torch.zeros(groups + 1, dtype=torch.int64, device=device)
        assert function(nothing, offsets=offsets, validate=False).shape == (groups * is_per_group,)


@each(OF_REWARDS)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float32, math.nan),
        (torch.float32, -1.1e30),
        (torch.float16, math.inf),
        (torch.float64, 1.1e300),
        (torch.float64, -math.nan),
    ],
)
def test_the_first_bad_value_is_named(device, function, dtype, value):
    rewards = torch.tensor([-2, value, -1, value], dtype=dtype, device=device)
    with pytest.raises(ValueError, match="rewards has a bad value at position 1: ") as caught:
        function(rewards)
    assert str(rewards[1].item()) in str(caught.value)


@pytest.mark.flat
@pytest.mark.smoke
@each(OF_REWARDS)
def test_a_bad_value_spoils_only_its_group(device, function):
    batch = make_batch("ids_masked", [4, 4, 40, 40, 1100, 1100], device, always_kept=2)
    rewards = batch.rand(device)
    expected = function(rewards, **batch.keywords)
    for number, value in ((0, math.nan), (3, -math.inf), (4, 2e30)):
        rewards[batch.groups[number][-1]] = value
        expected[number if function in PER_GROUP.values() else batch.groups[number]] = math.nan
    assert_same_bits(function(rewards, **batch.keywords, validate=False), expected)


@pytest.mark.parametrize("name", ["tailrl_advantage", *MEAN_BASED])
def test_a_bad_group_has_a_nan_gradient(device, name):
    rewards = torch.tensor([[1, math.nan], [1, 2]], device=device, requires_grad=True)
    getattr(tk, name)(rewards, validate=False)[:, 0].sum().backward()
    assert rewards.grad.isnan().tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_maxrl_refuses_negative_rewards(device, dtype):
    rewards = torch.tensor([[1, 3], [2**62, -1]], dtype=dtype, device=device)
    with pytest.raises(ValueError, match=r"rewards has a bad value at position \(1, 1\): -1"):
        tk.maxrl_advantage(rewards)
    assert_close(tk.maxrl_advantage(rewards, validate=False), [[-0.5, 0.5], [math.nan] * 2])


@pytest.mark.flat
@pytest.mark.parametrize("size", [3, 30, 1100])
def test_groups_smaller_than_k(device, size):
    rewards = torch.ones(2 * size + 1, device=device)
    offsets = torch.tensor([0, 0, size, 2 * size + 1], device=device)
    with pytest.raises(
        ValueError, match=f"k is {size + 1}, but group 1 of rewards has only {size} "
    ):
        tk.pkpo_advantage(rewards, size + 1, offsets=offsets)
    with pytest.raises(ValueError, match="k is 1, but group 0 of rewards has only 0 "):
        tk.best_of_k(rewards, 1, offsets=offsets)
    result = tk.pkpo_advantage(rewards, size + 1, offsets=offsets, validate=False)
    assert_close(result, [math.nan] * size + [0] * (size + 1))
    best = tk.best_of_k(rewards, [1, size + 1], offsets=offsets, validate=False)
    assert_close(best, [[math.nan] * 2, [math.nan] * 2, [1, 1]])


@pytest.mark.flat
@pytest.mark.smoke
@each(FUNCTIONS, compiled=("tailrl", "grpo"))
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 30, 20, 40], "offsets must never fall, got 20 at position 2 after 30"),
        ([0, 20, 10**12], "offsets must end at the number of rollouts, 40, got 1000000000000"),
        ([0, 20, 30], "offsets must end at the number of rollouts, 40, got 30 at position 2"),
        ([-5, 20, 40], "offsets must start at 0, got -5"),
        ([0, 2**63 - 1, -(2**63), 40], "offsets must never fall"),
        ([0], "offsets must end at"),
    ],
    ids=["falling", "long", "short", "negative", "extreme", "no_groups"],
)
def test_bad_offsets(device, function, offsets, message):
    values, offsets = torch.rand(40, device=device), torch.tensor(offsets, device=device)
    with pytest.raises(ValueError, match=message):
        function(values, offsets=offsets)
    assert function(values, offsets=offsets, validate=False).isnan().all()


@pytest.mark.flat
@each(FUNCTIONS)
@pytest.mark.parametrize("layout", ["offsets", "ids"])
def test_max_group_size(op_device, function, layout):
    batch = make_batch(layout, [3, 17, 5], op_device)
    call = partial(function, batch.rand(op_device), **batch.keywords)
    assert_same_bits(call(max_group_size=17), call())
    name = "group 1" if layout == "offsets" else "the group with id -2000000014"
    with pytest.raises(ValueError, match=f"max_group_size is 16, but {name} has 17 rollouts"):
        call(max_group_size=16)
    assert call(max_group_size=16, validate=False).isnan().all()


@pytest.mark.parametrize("module", [tk, tk.reference], ids=["public", "plain"])
@pytest.mark.parametrize(
    ("ids", "name"),
    [
        (torch.tensor([0, 0, -5]), "-5"),
        (torch.tensor([0, 0, 2**63 + 1], dtype=torch.uint64), str(2**63 + 1)),
        ([2**70, 2**70, 9], "9"),
        (np.array(["b", "b", "c"]), "'c'"),
    ],
)
def test_errors_name_the_users_own_id(module, ids, name):
    for function in (module.pkpo_advantage, module.best_of_k):
        with pytest.raises(ValueError, match=f"the group with id {name} of rewards has only 1 "):
            function(torch.ones(3), 2, group_ids=ids)


@pytest.mark.parametrize("size", [4, 200, 1500])
def test_integers_are_not_rounded_before_they_are_subtracted(device, size):
    low = torch.randint(-5000, 5000, (size,))
    far = torch.tensor([0, -(2**62), 2**62 - 7777])[:, None] + low
    far[:, 0] = 2**63 - 1
    check_advantage("tailrl_advantage", far.to(device), min_tail_probability=0.5)
    far[:, 0] = -(2**63)
    check_advantage("pkpo_advantage", far.to(device), k=3)
    if size == 4:
        known = tk.tailrl_advantage(
            torch.tensor([0, 1, 3, 2**62], device=device), min_tail_probability=0.5
        )
        assert_close(known * 12, [-9, -5, 7, 7])


@pytest.mark.parametrize("name", ["tailrl_advantage", "grpo_advantage"])
def test_a_column_of_rewards_warns_once_even_when_compiled(name):
    column = torch.rand(6, 1)
    compiled = torch.compile(getattr(tk, name), fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match="last dimension of 1") as caught:
        results = [compiled(column), getattr(tk, name)(column)]
    assert sum("last dimension of 1" in str(warning.message) for warning in caught) == 1
    assert not torch.stack(results).any()


@pytest.mark.parametrize("first", [0, 250, -7, 2**40 - 9, -(2**63), 2**63 - 60])
def test_a_small_batch_of_shuffled_ids_that_lie_close_together(fast_device, first):
    numbers, rewards = torch.randint(20, (300,)) * 3, torch.rand(300)
    given = {"group_ids": (numbers + first).to(fast_device)}
    want = [rewards[numbers == number].double().mean() for number in numbers.unique()]
    means = tk.best_of_k(rewards.to(fast_device), 1, **given)
    assert_close(means, torch.stack(want))
    advantages = tk.reinforce_advantage(rewards.to(fast_device), **given)
    assert_close(advantages, rewards - torch.stack(want)[numbers.unique(return_inverse=True)[1]])
