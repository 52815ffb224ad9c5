"""Calls that skip PyTorch's dispatcher, or their checks, must behave as those that do not."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad

import tailrl_kernels as tk
from tailrl_kernels._dispatch import shortcut
from tailrl_kernels._dispatch.plans import planned
from tailrl_kernels._dispatch.private import PrivateOp

from ..batches import assert_close
from .test_ops import every_function, example

WAYS_IN = pytest.mark.parametrize("way_in", [tk, torch.ops.tailrl_kernels], ids=["function", "op"])


def results_and_gradients(function, arguments):
    results = function(*arguments)
    results = results if isinstance(results, tuple) else (results,)
    tracked = [x for x in results if x.requires_grad]
    return results, [torch.autograd.grad(x, arguments[0], x.detach().cos()) for x in tracked]


@WAYS_IN
@every_function
def test_the_dispatcher_gives_the_same(monkeypatch, way_in, name):
    arguments = example(name, "cpu")
    is_differentiable = arguments[0].requires_grad
    arguments[0] = arguments[0].detach().requires_grad_()
    direct = results_and_gradients(getattr(way_in, name), arguments)
    assert len(direct[1]) == is_differentiable
    for looks in ("_is_tracked", "signature_of"):
        monkeypatch.setattr(shortcut, looks, lambda *arguments: None)
    dispatched = results_and_gradients(getattr(way_in, name), arguments)
    torch.testing.assert_close(direct, dispatched, equal_nan=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_a_tracked_tensor_is_plain(mode):
    rewards = torch.rand(3, requires_grad=True)
    assert not shortcut.is_direct(rewards)
    with mode():
        assert shortcut.is_direct(rewards, rewards + 1)
        assert not tk.grpo_advantage(rewards).requires_grad


def test_an_input_that_changes_before_the_backward_pass_is_refused():
    rewards = torch.rand(4, requires_grad=True) * 2
    advantages = tk.grpo_advantage(rewards)
    rewards += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        advantages.sum().backward()


def test_the_backward_pass_frees_the_inputs():
    mask = torch.tensor([True, False, True])
    watched = weakref.ref(mask)
    advantages = tk.grpo_advantage(torch.rand(3, requires_grad=True), mask=mask)
    del mask
    assert watched() is not None
    advantages.sum().backward()
    assert watched() is None


@pytest.mark.heavy
@WAYS_IN
def test_a_graph_that_enters_forward_mode_itself_keeps_its_tangent(way_in):
    def tangent_of(values, tangent):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(values, tangent)
            return forward_ad.unpack_dual(way_in.normalize_advantages(dual)).tangent

    torch.compiler.reset()
    compiled = torch.compile(tangent_of, fullgraph=True, backend="eager")
    way_in.normalize_advantages(torch.ones(2))  # This leaves a plan for the call in the graph.
    assert_close(compiled(torch.tensor([1.0, 1.0]), torch.tensor([1.0, 0.0])), [0.5, -0.5])


def op_calls_of(monkeypatch, call):
    """How often a call reaches the private ops by way of its function's checks."""
    reached = []
    original = PrivateOp.__call__
    with monkeypatch.context() as patch:
        patch.setattr(PrivateOp, "__call__", lambda *x: reached.append(1) or original(*x))
        call()
    return len(reached)


def test_a_call_like_an_earlier_one_is_not_checked_again(monkeypatch):
    run = planned(tk.grpo_advantage.__wrapped__)

    def call(rows=3, **options):
        rewards = torch.rand(rows, 7)
        return lambda: run((rewards,), {"mask": rewards < 0.9, **options})

    calls = call(), call(), call(rows=4), call(validate=False), call(correction=1), call()
    assert [op_calls_of(monkeypatch, each) for each in calls] == [1, 0, 1, 1, 1, 0]


@WAYS_IN
@every_function
def test_a_repeated_call_reads_its_own_inputs(way_in, name):
    for _ in range(3):
        arguments = example(name, "cpu")
        got = results_and_gradients(getattr(way_in, name), arguments)
        want = results_and_gradients(getattr(tk, name).__wrapped__, arguments)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


# Each is repeated with new tensors. They are converted, made of numbers, or passed twice.
REPEATED = {
    "narrow ids": lambda m, x: m.rloo_advantage(x[0], group_ids=(x[1] * 2).int()),
    "a mask of integers": lambda m, x: m.probability_reward(x.log(), (x * 2).long()),
    "a threshold": lambda m, x: m.tail_probability(x, 0.3),
    "thresholds as a tensor": lambda m, x: m.tail_probability(x, x[0, :2].clone()),
    "weights": lambda m, x: m.combine_rewards(x[None], [1.0, 2, 3, 4, 5]),
    "weights as a tensor": lambda m, x: m.combine_rewards(x[None], x[0]),
    "a threshold as a tensor": lambda m, x: m.rlcpr_rewards(x, x * 9, length_threshold=x[0, 0])[0],
    "one tensor twice": lambda m, x: m.rlcpr_rewards(x, x if x[0, 0] < 0.5 else x * 9)[0],
    "other strides": lambda m, x: m.tailrl_advantage(x if x[0, 0] < 0.5 else x.T.contiguous().T),
}


@pytest.mark.parametrize("name", REPEATED)
def test_a_plan_keeps_nothing_of_the_call_that_made_it(name):
    for first in (0.25, 0.75, 0.25, 0.75):
        values = torch.rand(40, 5).index_fill(0, torch.tensor(0), first) + torch.arange(5) / 99
        values = values.clamp(max=1)
        assert_close(REPEATED[name](tk, values), REPEATED[name](tk.reference, values))


def test_values_that_compare_equal_have_plans_of_their_own():
    rewards = torch.rand(2, 3)
    tk.tailrl_advantage(rewards, center=True)
    with pytest.raises(TypeError, match="center must be True or False"):
        tk.tailrl_advantage(rewards, center=1)
    tk.pkpo_advantage(rewards, 2)
    with pytest.raises(TypeError, match="k must be an integer"):
        tk.pkpo_advantage(rewards, 2.0)


def test_a_list_that_changes_is_read_again():
    ks, rewards = [1], torch.tensor([0.0, 1.0])
    assert tk.best_of_k(rewards, ks).tolist() == [0.5]
    ks[0] = 2
    assert tk.best_of_k(rewards, ks).tolist() == [1]
    assert tk.best_of_k(rewards, [1]).tolist() == [0.5]


def test_a_repeated_call_still_finds_bad_values_and_gains_a_gradient():
    rewards = torch.rand(2, 9)
    for _ in range(2):
        assert not tk.rloo_advantage(rewards).requires_grad
    with pytest.raises(ValueError, match="nan"):
        tk.rloo_advantage(rewards * torch.nan)
    assert tk.rloo_advantage(rewards.requires_grad_()).requires_grad
    with torch.no_grad():
        assert not tk.rloo_advantage(rewards).requires_grad
    assert tk.rloo_advantage(rewards).requires_grad
