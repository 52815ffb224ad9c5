"""The torch.ops entries, under opcheck, autograd, torch.compile and torch's modes."""

import inspect
import math

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import tailrl_kernels as tk

from ..batches import MEAN_BASED, assert_close, assert_same_bits, make_batch

pytestmark = [pytest.mark.heavy, pytest.mark.opcheck]

DIFFERENTIABLE = {"tailrl_advantage": [], "pkpo_advantage": [2]} | dict.fromkeys(MEAN_BASED, ())


def example(name, device, groups=3, size=5):
    """Positional arguments for a function."""
    values = torch.rand(groups, size, device=device)
    if name in DIFFERENTIABLE:
        return [values.requires_grad_(), *DIFFERENTIABLE[name]]
    return {
        "rank_advantage": [values.clone().requires_grad_(), torch.rand(size, device=device)],
        "diagnostics": [values],
        "combine_rewards": [
            torch.stack([values, values**2], -1).requires_grad_(),
            values[0, :2] + 1,
        ],
        "normalize_advantages": [values.clone().requires_grad_()],
        "best_of_k": [values, [1, 3]],
        "tail_probability": [values, values[0].clone()],
        "tail_likelihood": [values.log_softmax(-1).requires_grad_(), values],
        "rlcpr_rewards": [values, (values * 99).long()],
        "probability_reward": [values.log(), values > 0.3],
        "broadcast_to_tokens": [values[:, 0].clone().requires_grad_(), values > 0.3],
    }.get(name, [values.flatten()])


every_function = pytest.mark.parametrize("name", tk.reference.__all__)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def needs_torch(release, reason):
    return pytest.mark.skipif(torch.__version__ < release, reason=f"before {release}, {reason}")


needs_the_graph_tag = needs_torch("2.8", "no op can ask to stay out of CUDA graphs")


@every_function
def test_function_op_and_reference_have_one_signature(name):
    parameters = inspect.signature(getattr(tk, name)).parameters
    assert inspect.signature(getattr(tk.reference, name)).parameters == parameters
    packet = getattr(torch.ops.tailrl_kernels, name)
    for overload in packet.overloads():
        arguments = getattr(packet, overload)._schema.arguments
        assert [argument.name for argument in arguments] == list(parameters)
        for argument, parameter in zip(arguments, parameters.values(), strict=True):
            assert argument.kwarg_only == (parameter.kind is parameter.KEYWORD_ONLY)
            default = argument.default_value if argument.has_default_value() else parameter.empty
            assert (tuple(default) if isinstance(default, list) else default) == parameter.default


@pytest.mark.flat
@every_function
def test_opcheck(op_device, name):
    packet = getattr(torch.ops.tailrl_kernels, name)
    op = packet.sequence if name == "best_of_k" else packet.default
    arguments = example(name, op_device)
    # Without these, two of its figures are NaN, which opcheck takes for a difference.
    named = (
        dict.fromkeys(["rewards", "base_rewards"], arguments[0]) if name == "diagnostics" else {}
    )
    assert set(torch.library.opcheck(op, arguments, named).values()) == {"SUCCESS"}


@pytest.mark.flat
@pytest.mark.parametrize("layout", ["offsets_masked", "ids"])
@pytest.mark.parametrize("name", ["tailrl_advantage", "best_of_k"])
def test_opcheck_with_flat_layouts(op_device, name, layout):
    batch = make_batch(layout, [3, 2, 6], op_device, always_kept=2)
    rewards = batch.rand(op_device)
    arguments = [rewards, 2] if name == "best_of_k" else [rewards.requires_grad_()]
    op = getattr(torch.ops.tailrl_kernels, name).default
    assert set(torch.library.opcheck(op, arguments, batch.keywords).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradcheck(device, name):
    rewards = (torch.randperm(8).view(2, 4).double() + 1).to(device).requires_grad_()
    mask = torch.arange(8, device=device).view(2, 4) != 2
    op = getattr(torch.ops.tailrl_kernels, name)
    assert torch.autograd.gradcheck(
        lambda r: op(r, *DIFFERENTIABLE[name], mask=mask), rewards, fast_mode=True
    )


def test_half_precision_gets_a_gradient_of_its_own_type(op_device):
    rewards = torch.tensor([0.0, 1.0], dtype=torch.bfloat16, device=op_device, requires_grad=True)
    tk.tailrl_advantage(rewards)[1].backward()
    assert_same_bits(rewards.grad, rewards.new_tensor([-0.5, 0.5]))


@pytest.mark.flat
@every_function
@pytest.mark.parametrize("way_in", ["function", "op"])
def test_compiles_as_one_graph_for_all_shapes(op_device, name, way_in):
    function = getattr(tk if way_in == "function" else torch.ops.tailrl_kernels, name)
    compiled = torch.compile(
        lambda *a: function(*a), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for stance, shape in (("default", (4, 5)), ("fail_on_recompile", (6, 9))):
        arguments = example(name, op_device, *shape)
        with torch.compiler.set_stance(stance):
            got = compiled(*arguments)
        want = function(*arguments)
        torch.testing.assert_close(got, want, equal_nan=True)
        if arguments[0].requires_grad:
            incoming = torch.rand_like(want)
            grads = (torch.autograd.grad(x, arguments[0], incoming) for x in (got, want))
            torch.testing.assert_close(*grads)


@pytest.mark.flat
@pytest.mark.parametrize("layout", ["dense_masked", "offsets", "ids"])
def test_the_chain_compiles_with_inductor(op_device, layout):
    batch = make_batch(layout, [4, 7, 5], op_device)

    def chain(posteriors, lengths, keywords):
        rewards = tk.rlcpr_rewards(posteriors, lengths, validate=False, **keywords).rewards
        advantages = tk.tailrl_advantage(rewards * 2, validate=False, **keywords)
        return advantages, tk.best_of_k(rewards, 1, validate=False, **keywords)

    arguments = batch.rand(op_device), (batch.rand(op_device) * 99).long(), batch.keywords
    compiled = torch.compile(chain, fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(*arguments), chain(*arguments))


GROUPED = [
    x for x in tk.reference.__all__ if "offsets" in inspect.signature(getattr(tk, x)).parameters
]


@pytest.mark.torch_range
@pytest.mark.parametrize("name", GROUPED)
def test_flat_and_masked_groups_compile(name):
    values, *others = example(name, "cpu", groups=1, size=6)
    arguments = [values[0], *(x[0] if name == "rlcpr_rewards" else x for x in others)]
    if name == "rank_advantage":
        arguments[1] = tk.objectives.best_of(2)
    mask = torch.arange(6) != 1
    mask = mask[:, None].expand(6, 2) if name == "combine_rewards" else mask

    def call(*given):
        function = getattr(tk, name)
        by_offsets = function(*given, offsets=torch.tensor([0, 6]), mask=mask)
        return by_offsets, function(*given, group_ids=torch.arange(6) % 2)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), call(*arguments), equal_nan=True)


@pytest.mark.torch_range
def test_an_objective_that_is_made_in_compiled_code():
    def call(rewards):
        return tk.rank_advantage(rewards, tk.objectives.best_of(2))

    rewards = torch.rand(3, 5)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(rewards), call(rewards))


def test_options_and_string_ids_compile():
    def call(rewards, floor, k):
        ids = ["b", "a", "b", "a"]
        return (
            tk.tailrl_advantage(rewards, min_tail_probability=floor, group_ids=ids),
            tk.pkpo_advantage(rewards, k),
            tk.tail_probability(rewards, [floor, 0.9]),
            tk.rlcpr_rewards(rewards, rewards, length_threshold=floor, strength=floor).rewards,
        )

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for arguments in ((torch.rand(4), 0.25, 2), (torch.rand(4), 0.75, 3)):
        torch.testing.assert_close(compiled(*arguments), call(*arguments))


def test_compiled_code_still_validates(op_device):
    compiled = torch.compile(tk.tailrl_advantage, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="position 1: nan"):
        compiled(torch.tensor([0, math.nan], device=op_device))


@pytest.mark.flat
@every_function
def test_autocast_inference_mode_and_meta(op_device, name):
    function, arguments = getattr(torch.ops.tailrl_kernels, name), example(name, op_device)
    expected = function(*arguments)
    with torch.autocast(op_device, torch.bfloat16):
        assert_same_bits(function(*arguments), expected)
    with torch.inference_mode():
        assert_same_bits(function(*arguments), expected)
    shapes = function(*(x.to("meta") if torch.is_tensor(x) else x for x in arguments))
    got, want = (x[0] if isinstance(x, tuple) else x for x in (shapes, expected))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)


def test_torch_defaults_do_not_leak_in():
    rewards = torch.tensor([0.0, 1, 3])
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            results = tk.tailrl_advantage(rewards), tk.retention_probabilities(rewards)
    finally:
        torch.set_default_dtype(torch.float32)
    assert [result.dtype for result in results] == [torch.float32] * 2
    assert_close(results[0], [-1, -0.5, 1.5])


SCHEDULES = {
    "max_group_size": lambda x, step: tk.tailrl_advantage(x, max_group_size=step + 20),
    "k": lambda x, step: tk.pkpo_advantage(x, step + 2),
    "ks": lambda x, step: tk.best_of_k(x, [step + 2, 1]),
    "strength": lambda x, s: tk.rlcpr_rewards(x, x, length_quantile=0, strength=s).rewards,
    "quantile": lambda x, s: tk.rlcpr_rewards(x, x, length_quantile=s).length_threshold,
    "threshold": lambda x, s: tk.rlcpr_rewards(x, x, range_threshold=s).range_threshold,
    "floor": lambda x, s: tk.tailrl_advantage(x, min_tail_probability=s),
    "eps": lambda x, s: tk.grpo_advantage(x, eps=s),
    "thresholds": lambda x, s: tk.tail_probability(x, [s, 0.5]),
    "filter_rates": lambda x, s: tk.retention_probabilities(x[0], filter_rates=(0, s, 0.7)),
    "weights": lambda x, s: tk.rank_advantage(x, lambda survivors, n: s + (1 - s) / survivors),
}


@pytest.mark.torch_range
@needs_torch("2.8", "torch.compile recompiles for each new float")
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_new_value_each_step_does_not_recompile(name):
    function, rewards = SCHEDULES[name], torch.rand(6, 20, requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for step in range(2, 14):
        value = step if name in ("max_group_size", "k", "ks") else step / 15
        with torch.compiler.set_stance("fail_on_recompile" if step > 2 else "default"):
            got = compiled(rewards, value)
        want = function(rewards, value)
        assert_same_bits(got, want)
        if want.requires_grad:
            assert_same_bits(*(torch.autograd.grad(x, rewards, want) for x in (got, want)))


@needs_torch("2.8", "torch.compile recompiles for each new float")
def test_a_scheduled_call_has_an_eager_backward_pass(op_device):
    function, rewards = SCHEDULES["eps"], torch.rand(6, 20, device=op_device, requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="eager")
    for eps in (0.1, 0.7):
        results = compiled(rewards, eps), function(rewards, eps)
        assert_same_bits(*(torch.autograd.grad(x, rewards, rewards.detach()) for x in results))


def test_a_schedule_reaches_the_kernel_through_inductor():
    function, rewards = SCHEDULES["eps"], torch.rand(6, 20, dtype=torch.float64)
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for eps in (0.1, 0.7):
        assert_same_bits(compiled(rewards, eps), function(rewards, eps))


def ops_in_the_graph(function, *arguments):
    seen = []

    def record(graph, _):
        seen.extend(node.target for node in graph.graph.nodes if "tailrl" in str(node.target))
        return graph

    backend = aot_autograd(fw_compiler=record, bw_compiler=lambda graph, _: graph)
    torch.compile(function, fullgraph=True, dynamic=True, backend=backend)(*arguments)
    return seen


@needs_the_graph_tag
@every_function
@pytest.mark.parametrize("way_in", [tk, torch.ops.tailrl_kernels], ids=["function", "op"])
@pytest.mark.parametrize("validate", [False, True])
def test_only_calls_that_wait_are_kept_out_of_cuda_graphs(name, way_in, validate):
    function = getattr(way_in, name)
    ops = ops_in_the_graph(lambda *a: function(*a, validate=validate), *example(name, "cpu"))
    assert ops
    assert sum(torch.Tag.cudagraph_unsafe in op.tags for op in ops) == validate


@needs_the_graph_tag
def test_a_result_per_id_is_kept_out_of_cuda_graphs():
    ids = torch.tensor([3, 3, 1])
    (op,) = ops_in_the_graph(lambda x: tk.best_of_k(x, 1, group_ids=ids, validate=False), ids * 1.0)
    assert torch.Tag.cudagraph_unsafe in op.tags


def test_the_ops_take_what_the_functions_take():
    ops, big = torch.ops.tailrl_kernels, 2**60 + torch.tensor([1, 2])
    log_probs, mask = torch.zeros(2, 3), torch.ones(2, 3)
    assert_close(ops.probability_reward(log_probs, mask, baseline=0.1), [0.9, 0.9])
    assert_close(ops.tail_probability(big, 2**60 + 1), 0.5)
    assert_close(ops.tail_probability(big, [2**60, 2**60 + 1]), [1, 0.5])
    for alpha in (1.0, torch.tensor(1.0)):
        gates = (
            ops.rlcpr_rewards(big * 0, big, length_threshold=2**60 + i, range_threshold=alpha)[1]
            for i in (0, 1)
        )
        assert [gate.all() for gate in gates] == [True, False]


def test_eager_calls_still_reach_whatever_watches_the_dispatcher():
    rewards, seen = torch.tensor([0.0, 1, 3]), []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), named=None):
            seen.append(op.namespace)
            return op(*arguments, **named or {})

    with Watcher():
        tk.tailrl_advantage(rewards)
    assert seen[-1:] == ["tailrl_kernels_private"]
    assert tk.tailrl_advantage(torch._neg_view(-rewards)).tolist() == [-1, -0.5, 1.5]
    assert make_fx(lambda r: tk.tailrl_advantage(r))(rewards)(2 * rewards).tolist() == [-2, -1, 3]
    with torch.profiler.profile() as profile:
        tk.tailrl_advantage(rewards)
    assert any("harmonic_rank" in event.name for event in profile.events())


def test_a_layout_that_is_negated_lazily_is_read_by_its_values():
    offsets = torch._neg_view(torch.tensor([0, -2, -4]))
    advantages = tk.reinforce_advantage(torch.tensor([0.0, 2, 1, 5]), offsets=offsets)
    assert advantages.tolist() == [-1, 1, -2, 2]
