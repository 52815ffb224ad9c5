"""Calls that skip PyTorch's dispatcher must behave as those that go through it."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad

import tailrl_kernels as tk
from tailrl_kernels._dispatch import shortcut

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
    monkeypatch.setattr(shortcut, "dispatcher", None)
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
    assert_close(compiled(torch.tensor([1.0, 1.0]), torch.tensor([1.0, 0.0])), [0.5, -0.5])
