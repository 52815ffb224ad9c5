"""The check of each compiled variant, on faults that are planted in its PTX.

Every other test of the compiled kernels has the check on, and so would show a false alarm.
"""

import itertools
import math
import re
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import triton

import tailrl_kernels as tk
from tailrl_kernels import _backends, _selfcheck
from tailrl_kernels._backends.triton.runtime import comparison, devices, first_use, variants
from tailrl_kernels._selfcheck import Case
from tools import ptxsim
from tools.ptxsim.parse import parse

from ..kernels import KERNEL_NAMES

pytestmark = [
    pytest.mark.skipif(triton.knobs.runtime.interpret, reason="needs TRITON_INTERPRET=0"),
    pytest.mark.compiled,
    pytest.mark.simulated,
]
_NEW_GPUS = itertools.count(1000)
WRONG = "gave a wrong result"
LISTED = 8208  # Just above a small batch.


def wrong_constant(ptx):
    return ptx.replace("0f3F800000", "0f3F810000").replace("0d3FF000", "0d3FF010")  # Was 1.


def dropped_mask(ptx):
    return re.sub(r"ld\.global\.b8 \{ (%\w+) \}, [^;]*;", r"mov.u16 \1, 1;", ptx)


def short_last_tile(ptx):
    """With a mask, a dense kernel's fourth parameter is the number of groups."""
    return re.sub(r"ld\.param\.\w+\s+(%\w+), \[\w+_param_3\];", r"\g<0> sub.s64 \1, \1, 1;", ptx)


def no_stores(ptx):
    return re.sub(r"(@%p\d+ )?st\.global[^;]*;", "", ptx)


def first_float_is_100(ptx):
    """That parameter is RLCPR's `strength`, and the mean-based estimators' `eps`."""
    name = re.search(r"\.param \.f64 (\w+)", ptx)[1]
    return re.sub(rf"ld\.param\.\w+\s+(%\w+), \[{name}\];", r"mov.b64 \1, 0d4059000000000000;", ptx)


def only_32_programs(ptx):
    return re.sub(r"mov\.u32\s+(%\w+), %ctaid\.x;", r"\g<0> and.b32 \1, \1, 31;", ptx)


def in_kernel(name, fault):
    return lambda ptx: fault(ptx) if f".entry {name}(" in ptx else ptx


@contextmanager
def new_gpu(fault=str):
    """Yields its state. No variant has run on it, and `fault` edits the code of each launch."""
    state, passes = mock.Mock(fault=fault, probe_launches=[]), first_use._passes

    def watch_probe(*arguments, **keywords):
        before = len(state.launches)
        verdict = passes(*arguments, **keywords)
        state.probe_launches += state.launches[before:]
        return verdict

    torch.use_deterministic_algorithms(True)  # So that no unwritten result is right by chance.
    try:
        with (
            mock.patch.object(_backends, "forced", "triton"),
            mock.patch.object(first_use, "agree", wraps=comparison.agree) as state.agree,
            mock.patch.object(first_use, "_passes", watch_probe),
            ptxsim.simulate(90, lambda ptx: state.fault(ptx), next(_NEW_GPUS)) as state.launches,
        ):
            yield state
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("is_backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("name", ["tailrl_advantage", "grpo_advantage"])
@pytest.mark.parametrize("fault", [wrong_constant, dropped_mask, short_last_tile])
def test_a_planted_fault_is_an_error(fault, name, is_backward):
    rewards, mask = torch.randn(70, 13, requires_grad=True), torch.rand(70, 13) < 0.8

    def call():
        gpu.fault = str if is_backward else fault
        result = getattr(tk, name)(rewards, mask=mask)
        gpu.fault = fault
        torch.autograd.grad(result, rewards, torch.randn(70, 13))

    function = f"the gradient of {name}" if is_backward else name
    message = f"^{function} {WRONG} on a simulated GPU under Triton {triton.__version__}.*=portable"
    with new_gpu() as gpu, pytest.raises(RuntimeError, match=message):
        call()


def rlcpr_without_a_penalty(groups):
    lengths = torch.randint(100, 2000, (groups, 8)).index_fill(1, torch.tensor(0), 1)
    return tk.rlcpr_rewards(torch.rand(groups, 8), lengths)


def groups_of_16(function, **options):
    return function(torch.randn(LISTED), offsets=torch.arange(0, LISTED + 1, 16), **options)


def blind_to_falling_ids(ptx):
    """The kernel's first store reports them."""
    return re.sub(r"@%p\d+ st\.global[^;]*;", "", ptx, count=1)


# A fault, and a first call whose own result it leaves right.
HIDDEN_FAULTS = {
    "no group is penalised": (
        in_kernel("penalize_small", first_float_is_100),
        lambda: rlcpr_without_a_penalty(64),
    ),
    "none is in a large batch": (
        in_kernel("penalize", first_float_is_100),
        lambda: rlcpr_without_a_penalty(1100),
    ),
    "a kernel has no work": (
        in_kernel("finish_runs", no_stores),
        lambda: groups_of_16(tk.tailrl_advantage, max_group_size=2048),
    ),
    "another estimator shares the kernel": (
        first_float_is_100,
        lambda: tk.rloo_advantage(torch.rand(5, 13)),
    ),
    "all rewards are equal": (wrong_constant, lambda: tk.tailrl_advantage(torch.zeros(5, 13))),
    "the same without validation": (
        wrong_constant,
        lambda: tk.tailrl_advantage(torch.zeros(5, 13), validate=False),
    ),
    "all rewards are bad": (
        wrong_constant,
        lambda: tk.tailrl_advantage(torch.full((5, 13), math.nan)),
    ),
    "the mask keeps all": (
        dropped_mask,
        lambda: tk.grpo_advantage(torch.rand(5, 13), mask=torch.ones(5, 13, dtype=torch.bool)),
    ),
    "no reward is bad": (
        lambda ptx: re.sub(r"@%p\d+ st\.global\.b64[^;]*;", "", ptx),  # The flag is int64.
        lambda: tk.tailrl_advantage(torch.rand(5, 13)),
    ),
    "the sizes are as forecast": (
        in_kernel("list_groups", lambda ptx: re.sub(r"(setp\.gt\S*\s.*), 256;", r"\1, 2560;", ptx)),
        lambda: groups_of_16(tk.grpo_advantage),
    ),
    "the ids are as forecast": (
        in_kernel("inspect_ids", blind_to_falling_ids),
        lambda: tk.grpo_advantage(torch.rand(LISTED), group_ids=torch.arange(LISTED) // 16),
    ),
}


@pytest.mark.parametrize("name", HIDDEN_FAULTS)
def test_a_fault_that_the_first_batch_hides_is_found(name):
    fault, call = HIDDEN_FAULTS[name]
    with new_gpu(fault) as gpu, pytest.raises(RuntimeError, match=WRONG):
        call()
    assert gpu.probe_launches  # So the caller's own result had passed.


@pytest.mark.parametrize("unwritten", [0.0, math.nan, math.inf])
@pytest.mark.parametrize("has_a_bad_group", [False, True])
def test_a_fault_that_only_a_large_batch_shows_is_found_in_the_callers_result(
    has_a_bad_group, unwritten
):
    rewards = torch.randn(2**15 + 1, 16)
    rewards[0, 0] = math.nan if has_a_bad_group else 0
    with new_gpu(only_32_programs):
        tk.tailrl_advantage(rewards[1:100])  # Too few groups for it to show.
    with (
        new_gpu(only_32_programs) as gpu,
        mock.patch.object(torch, "empty_like", partial(torch.full_like, fill_value=unwritten)),
        pytest.raises(RuntimeError, match=WRONG),
    ):
        tk.tailrl_advantage(rewards, validate=False)
    assert not gpu.probe_launches


EVERY_KERNEL = [
    *(Case(op) for op in _selfcheck.OPS),
    Case("tailrl_advantage", (), "group_ids", is_masked=True),
    Case("tailrl_advantage", ("max_group_size",), "many group_ids", width=1500),
    Case("tailrl_advantage", dtype=torch.float64),
    Case("tailrl_advantage", width=9000),
    Case("grpo_advantage", ("max_group_size",), "many offsets", width=1500),
    Case("tail_probability", (), "offsets"),
    Case("rlcpr_rewards", ("base_rewards",), "many offsets", dtype=torch.int64),
    Case("tail_likelihood", ("thresholds",), is_backward=True),
]


def test_the_probes_reach_every_store_of_every_kernel():
    with new_gpu() as gpu:
        for case in EVERY_KERNEL:
            _selfcheck.results(tk, case, "cpu")
    reached = defaultdict(set)
    for launch in gpu.probe_launches:
        reached[launch.kernel].update(launch.profile.runs)
    assert {kernel.name for kernel in reached} == KERNEL_NAMES
    missed = [
        f"{kernel.name}: {instruction.where}"
        for kernel in {launch.kernel for launch in gpu.launches}
        for instruction in parse(kernel.asm["ptx"]).instructions
        if instruction.opcode in ("st", "atom", "red") and instruction.line not in reached[kernel]
    ]
    assert missed == []


def test_a_variant_that_has_failed_never_runs_again():
    with new_gpu(wrong_constant) as gpu:
        with pytest.raises(RuntimeError, match=WRONG):
            tk.grpo_advantage(torch.rand(5, 13))
        gpu.fault = str
        for validate in (True, False):
            with pytest.raises(RuntimeError, match=WRONG):
                tk.grpo_advantage(torch.zeros(5, 13), validate=validate)
        assert len(gpu.launches) == 1
        assert tk.tailrl_advantage(torch.rand(5, 13)).isfinite().all()


def test_one_check_is_enough_and_leaves_no_trace():
    rewards, offsets = torch.zeros(LISTED), torch.arange(0, LISTED + 1, 16)
    with new_gpu() as gpu:
        state = torch.get_rng_state()
        tk.grpo_advantage(rewards, offsets=offsets)
        assert torch.equal(torch.get_rng_state(), state)
        assert set(devices.current().recent_traits) == {1}  # The smallest class alone.
        assert {launch.kernel for launch in gpu.launches[:2]} == {x.kernel for x in gpu.launches}
        gpu.agree.reset_mock()
        tk.maxrl_advantage(torch.rand(LISTED), offsets=offsets)
        assert not gpu.agree.called


def within(context):
    def call(function, rewards):
        with context():
            return function(rewards)

    return call


@contextmanager
def in_half_precision():
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "vmap": lambda function, rewards: torch.vmap(function)(rewards),
    "jacrev": lambda function, rewards: torch.func.jacrev(function)(rewards[0]),
    "compiled": lambda function, rewards: torch.compile(function, backend="aot_eager")(rewards),
    "inference": within(torch.inference_mode),
    "another default device": within(lambda: torch.device("meta")),
    "half precision": within(in_half_precision),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_check_runs_in_any_setting(setting):
    def function(rewards):
        shaped = tk.rlcpr_rewards(rewards, rewards).rewards + rewards
        return tk.normalize_advantages(tk.tailrl_advantage(shaped))

    rewards = torch.rand(2, 3, 4)
    with new_gpu() as gpu:
        got = SETTINGS[setting](function, rewards)
    assert gpu.probe_launches
    torch.testing.assert_close(got, SETTINGS[setting](function, rewards), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        *("tailrl_advantage", "grpo_advantage", "best_of_k", "tail_probability"),
        *("rlcpr_rewards", "combine_rewards", "diagnostics"),
    ],
)
def test_a_flat_batch_of_large_groups_alone_raises_no_alarm(name):
    named = _selfcheck.arguments(Case(name, width=3000), "cpu")
    named = {k: v.flatten(0, 1) if isinstance(v, torch.Tensor) else v for k, v in named.items()}
    named |= {"offsets": torch.arange(0, 9001, 3000), "validate": True}
    with new_gpu() as gpu:
        got = getattr(tk, name)(**named)
    assert gpu.probe_launches
    torch.testing.assert_close(got, getattr(tk.reference, name)(**named), equal_nan=True)


def test_an_empty_batch_certifies_nothing():
    with new_gpu(wrong_constant):
        tk.tailrl_advantage(torch.rand(0, 13))
        with pytest.raises(RuntimeError, match=WRONG):
            tk.tailrl_advantage(torch.rand(5, 13), validate=False)


def test_a_capture_is_not_disturbed():
    capturing = mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True)
    with new_gpu(wrong_constant) as gpu:
        with capturing, pytest.warns(UserWarning, match="tailrl_advantage was captured.*unchecked"):
            tk.tailrl_advantage(torch.rand(5, 13), validate=False)
        assert not gpu.agree.called
        with pytest.raises(RuntimeError, match=WRONG):
            tk.tailrl_advantage(torch.rand(5, 13))


@contextmanager
def checking_every_call():
    """The caller's result alone, with no probe, so that no variant ever passes."""
    with (
        new_gpu() as gpu,
        mock.patch.object(first_use, "_passes", return_value=True),
        mock.patch.object(first_use, "warn_once"),
    ):
        yield gpu
    assert not variants.launched


def awkward_rewards(dtype, size):
    """Batches whose results cancel, underflow or overflow, or are not defined."""
    noise, info = torch.rand(24, size, dtype=torch.float64), torch.finfo(dtype)
    yield from (1 + spread * noise for spread in (0, 4 * info.eps, 1e-4))
    yield from (size * noise for size in (info.tiny / 1000, info.tiny * 1000, 1e30))
    yield (-200 * noise).exp()
    yield noise.masked_fill(noise < 0.1, math.nan)


@pytest.mark.parametrize("size", [2, 13])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("grpo_advantage", {"eps": 0}),
        ("grpo_advantage", {"eps": 1e-12}),
        ("maxrl_advantage", {}),
        ("tailrl_advantage", {"scale_by_group_size": True}),
        ("pkpo_advantage", {"k": 2}),
    ],
    ids=str,
)
def test_awkward_rewards_and_gradients_raise_no_alarm(name, options, dtype, size):
    with checking_every_call() as gpu:
        for rewards in awkward_rewards(dtype, size):
            rewards = rewards.to(dtype).requires_grad_()
            result = getattr(tk, name)(rewards, **options, validate=False)
            noise = torch.randn_like(result)
            overflown = noise.masked_fill(noise > 2, math.inf)  # As under a loss scaler.
            for incoming in (noise, torch.ones_like(noise), result.detach(), overflown):
                torch.autograd.grad(result, rewards, incoming, retain_graph=True)
    assert gpu.agree.call_count >= len(gpu.launches) // 2 > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_other_awkward_calls_raise_no_alarm(dtype):
    with checking_every_call() as gpu:
        for rewards in awkward_rewards(dtype, 13):
            rewards = rewards.to(dtype)
            centred, lengths = rewards - rewards.mean(1, keepdim=True), torch.randint(9, (24, 13))
            tk.best_of_k(centred, 1, validate=False)
            tk.diagnostics(centred)
            tk.normalize_advantages(centred, validate=False)
            tk.combine_rewards(torch.stack([rewards, -3 * rewards], -1), validate=False)
            tk.rlcpr_rewards(rewards, lengths + 9 * lengths[:, :1], validate=False)
            tk.probability_reward(rewards.log(), lengths > 0, validate=False)
            logs = rewards.log().log_softmax(-1).requires_grad_()
            tk.tail_likelihood(logs, rewards, thresholds=[0.5, 1], validate=False).sum().backward()
    assert gpu.agree.call_count >= len(gpu.launches) // 2 > 0
