"""The check of each compiled variant, on faults that are planted in its PTX.

That it raises no false alarm is shown by every other test of the compiled kernels, where it is on.
"""

import itertools
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import triton

import tailrl_kernels as tk
from tailrl_kernels import _backends
from tailrl_kernels._backends import cpu
from tailrl_kernels._backends.triton.runtime import evidence, first_use
from tailrl_kernels._core.types import Layout
from tools import ptxsim

pytestmark = [
    pytest.mark.skipif(triton.knobs.runtime.interpret, reason="needs TRITON_INTERPRET=0"),
    pytest.mark.compiled,
    pytest.mark.simulated,
]
_NEW_GPUS = itertools.count(1000)
WRONG = "gave a wrong result"


def wrong_constant(ptx):
    return ptx.replace("0f3F800000", "0f3F810000").replace("0d3FF000", "0d3FF010")  # Was 1.


def dropped_mask(ptx):
    return re.sub(r"ld\.global\.b8 \{ (%\w+) \}, [^;]*;", r"mov.u16 \1, 1;", ptx)


def short_last_tile(ptx):
    """With a mask, a dense kernel's fourth parameter is the number of groups."""
    return re.sub(r"ld\.param\.\w+\s+(%\w+), \[\w+_param_3\];", r"\g<0> sub.s64 \1, \1, 1;", ptx)


@contextmanager
def new_gpu(fault=str):
    """Yields its state. No variant has run on it, and `fault` edits the code of each launch."""
    state = mock.Mock(fault=fault)
    torch.use_deterministic_algorithms(True)  # So that no unwritten result is right by chance.
    try:
        with (
            mock.patch.object(_backends, "forced", "triton"),
            mock.patch.object(first_use, "compare", wraps=evidence.compare) as state.compare,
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


def test_a_telling_result_ends_the_checks():
    with new_gpu() as gpu:
        counts = []
        for rewards in (torch.ones(5, 13), torch.ones(5, 13), torch.rand(5, 13), torch.rand(5, 13)):
            tk.tailrl_advantage(rewards)
            counts.append(gpu.compare.call_count)
    assert counts == [1, 2, 3, 3]


def test_zeros_and_bad_values_prove_nothing():
    with new_gpu(wrong_constant):
        assert not tk.tailrl_advantage(torch.zeros(5, 13)).any()
        with pytest.raises(ValueError, match="bad value"):
            tk.tailrl_advantage(torch.full((5, 13), torch.nan))
        with pytest.raises(RuntimeError, match=WRONG):
            tk.tailrl_advantage(torch.rand(5, 13))


def test_without_validation_only_the_call_that_compiles_is_checked():
    with new_gpu() as gpu:
        state = torch.get_rng_state()
        tk.tailrl_advantage(torch.zeros(5, 13), validate=False)
        assert torch.equal(torch.get_rng_state(), state)
        gpu.compare.reset_mock()
        tk.tailrl_advantage(torch.rand(5, 13), validate=False)
        assert not gpu.compare.called
        tk.tailrl_advantage(torch.rand(5, 13))
        assert gpu.compare.called
    with new_gpu(wrong_constant), pytest.raises(RuntimeError, match=WRONG):
        tk.tailrl_advantage(torch.zeros(5, 13), validate=False)  # On values that it makes up.


def test_a_capture_is_not_disturbed():
    capturing = mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True)
    with new_gpu(wrong_constant) as gpu:
        with capturing, pytest.warns(UserWarning, match="tailrl_advantage was captured.*unchecked"):
            tk.tailrl_advantage(torch.rand(5, 13), validate=False)
        assert not gpu.compare.called
        with pytest.raises(RuntimeError, match=WRONG):
            tk.tailrl_advantage(torch.rand(5, 13))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_results_that_cancel_raise_no_alarm(dtype):
    pairs = torch.randn(50, 2, dtype=dtype, requires_grad=True)
    equal = torch.full((5, 13), 0.7, dtype=dtype, requires_grad=True)
    with new_gpu():
        tk.grpo_advantage(pairs, eps=0).backward(torch.randn_like(pairs))
        tk.grpo_advantage(equal, eps=1e-12).mean().backward()
        means = tk.best_of_k((pairs - pairs.mean(1, keepdim=True)).detach(), 1)
    assert means.abs().max() < 1e-6


def test_a_huge_batch_is_checked_on_a_part_with_the_same_tail(monkeypatch):
    monkeypatch.setattr(evidence, "SAMPLE", 2048)
    rewards, mask = torch.randn(3, 301, 13), torch.rand(3, 301, 13) < 0.8
    with new_gpu(short_last_tile) as gpu, pytest.raises(RuntimeError, match=WRONG):
        tk.tailrl_advantage(rewards, mask=mask)
    assert gpu.compare.call_args.args[1][0].shape == (128 + 903 % 128, 13)


@pytest.mark.parametrize("layout", ["offsets", "contiguous ids", "shuffled ids"])
def test_the_part_of_a_flat_batch_has_whole_groups(layout):
    sizes = torch.randint(2, 30, (100_000,))
    ids, offsets = torch.repeat_interleave(sizes), torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    ids = ids[torch.randperm(len(ids))] if layout == "shuffled ids" else ids
    groups = Layout(offsets=offsets) if layout == "offsets" else Layout(group_ids=ids)
    rewards = torch.rand(len(ids))
    part = evidence.sample((rewards, groups, [2], True))
    assert evidence.SAMPLE / 2 < len(part[0]) < 3 * evidence.SAMPLE
    best, is_bad = cpu.best_of_k(*part)
    assert not is_bad
    assert torch.equal(best, cpu.best_of_k(rewards, groups, [2], True)[0][-len(best) :])
