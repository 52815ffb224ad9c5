"""Every differentiable function under every transform and pair of them, against plain PyTorch.

A derivative is right or it is an error. The fused backward passes have no forward mode and no
second derivative, so exactly the cases that need one of those may raise.
"""

import io
import itertools
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional

import tailrl_kernels as tk

from ..batches import assert_close, assert_same_bits
from .test_ops import example, needs_torch

pytestmark = pytest.mark.heavy

OPS = torch.ops.tailrl_kernels
TABLE = torch.tensor([1.0, -0.5, 0.25, 2.0], dtype=torch.float64)
TOKENS = torch.tensor([[1, 0], [2, 1], [0, 0], [1, 1]])
OUTCOMES = torch.tensor([0.5, 2, -1, 0.5], dtype=torch.float64)
LEVELS = torch.tensor([-1, 0, 0.5, 2, 3], dtype=torch.float64)


def plain_rank(r, weights, center=True):
    ascending, order = r.sort()
    omega = (torch.cat([ascending[:1], ascending[1:] - ascending[:-1]]) * weights.flip(0)).cumsum(0)
    return (omega - center * omega.mean()).gather(0, order.argsort())


def plain_likelihood(x):
    tails = (x.softmax(-1) * (OUTCOMES[None] >= OUTCOMES.sort().values[:, None])).sum(-1)
    return (tails.log() * OUTCOMES.sort().values.diff(prepend=x.new_zeros(1))).sum()[None]


# Name: the call, and the same in plain PyTorch. Each maps a vector to a vector.
FUNCTIONS = {
    "tailrl": (
        lambda m, r: m.tailrl_advantage(r),
        lambda r: plain_rank(r, 1 / torch.arange(1, 5, dtype=r.dtype)),
    ),
    "pkpo": (
        lambda m, r: m.pkpo_advantage(r, 2),
        lambda r: plain_rank(r, torch.arange(3, -1, -1, dtype=r.dtype) / 6, center=False),
    ),
    "rank": (lambda m, r: m.rank_advantage(r, TABLE), lambda r: plain_rank(r, TABLE)),
    "reinforce": (lambda m, r: m.reinforce_advantage(r), lambda r: r - r.mean()),
    "rloo": (lambda m, r: m.rloo_advantage(r), lambda r: r - (r.sum() - r) / 3),
    "grpo": (lambda m, r: m.grpo_advantage(r), lambda r: (r - r.mean()) / (r.std() + 1e-6)),
    "maxrl": (lambda m, r: m.maxrl_advantage(r), lambda r: r / r.mean() - 1),
    "combine": (
        lambda m, r: m.combine_rewards(torch.stack([r, r * r], -1), [1, 2], center=False),
        lambda r: r / r.std(correction=0) + 2 * r * r / (r * r).std(correction=0),
    ),
    "normalize": (lambda m, r: m.normalize_advantages(r), lambda r: r / r.square().mean().sqrt()),
    "tokens": (
        lambda m, r: m.broadcast_to_tokens(r.exp(), TOKENS).flatten(),
        lambda r: (r.exp()[:, None] * TOKENS).flatten(),
    ),
    "likelihood": (
        lambda m, x: m.tail_likelihood(x.log_softmax(-1), OUTCOMES)[None],
        plain_likelihood,
    ),
    "binned": (
        lambda m, x: m.tail_likelihood(x.log_softmax(-1), OUTCOMES + 0.25, thresholds=LEVELS)[None],
        plain_likelihood,
    ),
}
HAS_EVERY_DERIVATIVE = ("tokens", "likelihood", "binned", "normalize")


def loss(f):
    def scalar(x):
        y = f(x)
        return (y.sin() * torch.arange(1, len(y) + 1)).sum()

    return scalar


def with_autograd(f):
    def gradient(x):
        x = x if x.requires_grad else x.detach().requires_grad_()
        return torch.autograd.grad(loss(f)(x), x, create_graph=True)[0]

    return gradient


def with_duals(f):
    def derivative(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent

    return derivative


# Each maps a function of vectors to another. These nest.
TRANSFORMS = {
    "grad": lambda f: func.grad(loss(f)),
    "jacrev": lambda f: lambda x: func.jacrev(f)(x).flatten(),
    "vmap": lambda f: lambda x: func.vmap(f, 1)(torch.stack([x, x.flip(0) * 2], 1)).flatten(),
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),))[1],
    "jacfwd": lambda f: lambda x: func.jacfwd(f)(x).flatten(),
}
# These go outermost.
OUTER = {
    "plain": lambda f: f,
    "autograd": with_autograd,
    "duals": with_duals,
    "functional.jvp": lambda f: lambda x: functional.jvp(f, x, x.cos())[1],
    "functional.hessian": lambda f: partial(functional.hessian, loss(f)),
    "vectorized": lambda f: partial(functional.jacobian, f, vectorize=True),
    "checkpoint": lambda f: with_autograd(
        partial(torch.utils.checkpoint.checkpoint, f, use_reentrant=False)
    ),
    "twice": lambda f: with_autograd(with_autograd(f)),
}
COMPILE = partial(torch.compile, fullgraph=True, backend="aot_eager")
EVERY = TRANSFORMS | OUTER | {"compile": COMPILE}
REVERSE = {"grad", "jacrev", "autograd", "vectorized", "checkpoint"}
FREE = {"plain", "vmap", "compile"}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def check(name, way_in, *transforms):
    call, plain = FUNCTIONS[name]

    def ours(x):
        return call(way_in, x)

    for transform in reversed(transforms):
        ours = EVERY[transform](ours)
        plain = plain if transform == "compile" else EVERY[transform](plain)
    x = torch.tensor([0.3, 1.1, 3.0, 0.7], dtype=torch.float64)
    derivatives = [t for t in transforms if t not in FREE]
    is_fused = len(derivatives) <= 1 and set(derivatives) <= REVERSE
    if is_fused or name in HAS_EVERY_DERIVATIVE:
        torch.testing.assert_close(
            ours(x), plain(x), rtol=1e-9, atol=1e-11, msg=lambda m: f"{transforms}: {m}"
        )
    else:
        with pytest.raises(RuntimeError, match="the fused kernels of tailrl_kernels have no"):
            ours(x)


@pytest.mark.parametrize("way_in", [tk, OPS], ids=["function", "op"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_transform_and_pair(name, way_in):
    for outer in OUTER:
        check(name, way_in, outer)
    for pair in itertools.product([*TRANSFORMS, *OUTER], TRANSFORMS):
        # PyTorch itself refuses these.
        if pair[0] in ("duals", "checkpoint") and pair[1] != "vmap":
            continue
        check(name, way_in, *pair)


@pytest.mark.parametrize("inner", TRANSFORMS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_transforms(name, inner):
    check(name, tk, "compile", inner)


@pytest.mark.parametrize("name", ["tailrl", "grpo", "tokens"])
def test_compiled_nests(name):
    check(name, OPS, "compile", "grad")
    check(name, tk, "compile", "grad", "vmap")
    check(name, tk, "compile", "vmap", "grad")
    check(name, tk, "grad", "vmap", "vmap")


def test_known_gradient(op_device):
    rewards = torch.tensor([0.0, 1, 3], device=op_device)

    def top(r):
        return tk.tailrl_advantage(r)[2]

    for gradient in (COMPILE(func.grad(top)), func.grad(lambda r: func.vmap(top)(r[None]).sum())):
        assert_close(gradient(rewards), [-1 / 6, -1 / 2, 2 / 3])


def test_the_reference_has_the_derivatives_that_the_kernels_lack():
    rewards = torch.tensor([0.0, 1, 3])
    assert_close(
        functional.jvp(tk.reference.tailrl_advantage, rewards, rewards)[1], [-1, -0.5, 1.5]
    )
    hessian = functional.hessian(lambda r: tk.reference.grpo_advantage(r)[0], rewards)
    torch.testing.assert_close(hessian[0], torch.tensor([0.160, -0.147, -0.013]), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_constant_rewards_allow_any_derivative_in_other_parameters(name):
    rewards, x = torch.rand(2, 4, dtype=torch.float64)
    ours, plain = partial(FUNCTIONS[name][0], tk), FUNCTIONS[name][1]
    for transform in (func.jacfwd, func.hessian):
        got, want = (
            transform(lambda x, f=f: (f(rewards)[0] * x**3).sum())(x) for f in (ours, plain)
        )
        torch.testing.assert_close(got, want)


def test_a_gradient_in_the_weights_is_refused():
    power = torch.tensor(0.5, requires_grad=True)
    result = tk.rank_advantage(torch.rand(4), lambda survivors, n: survivors**-power)
    with pytest.raises(NotImplementedError, match="no derivative in weights"):
        result[0].backward()
    with pytest.raises(NotImplementedError, match="no derivative in weights"):
        func.jvp(partial(tk.rank_advantage, torch.rand(4)), (TABLE,), (TABLE,))


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("way_in", [tk, OPS], ids=["function", "op"])
@pytest.mark.parametrize("name", tk.reference.__all__)
def test_vmap_of_every_function(name, way_in):
    function, samples = getattr(way_in, name), [example(name, "cpu") for _ in range(3)]
    for dims in {
        (0,) + (None,) * (len(samples[0]) - 1),
        tuple(0 if torch.is_tensor(x) else None for x in samples[0]),
    }:
        columns = list(zip(zip(*samples, strict=True), dims, strict=True))
        got = func.vmap(function, dims)(
            *(c[0] if d is None else torch.stack(c) for c, d in columns)
        )
        for i in range(3):
            want = function(*(c[0 if d is None else i] for c, d in columns))
            own = tuple(x[i] for x in got) if isinstance(got, tuple) else got[i]
            torch.testing.assert_close(
                own, tuple(want) if isinstance(want, tuple) else want, equal_nan=True
            )


@pytest.mark.parametrize("layout", [{}, {"group_ids": torch.arange(300) % 2}], ids=["dense", "ids"])
def test_vmap_over_masks(layout):
    rewards, masks = torch.rand(300), torch.rand(3, 300) < 0.7
    for function in (tk.grpo_advantage, partial(tk.rank_advantage, weights=lambda s, n: n / s)):
        call = partial(function, rewards, **layout)
        got = func.vmap(lambda mask, call=call: call(mask=mask))(masks)
        assert_same_bits(got, torch.stack([call(mask=mask) for mask in masks]))


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def exported(function, *arguments, strict=False):
    """Through a file, and with public ops only."""
    program, file = torch.export.export(Calls(function), arguments, strict=strict), io.BytesIO()
    called = [str(node.target) for node in program.graph.nodes if "tailrl" in str(node.target)]
    assert called
    assert {name.rpartition(".")[0] for name in called} <= {
        f"tailrl_kernels.{n}" for n in tk.__all__
    }
    torch.export.save(program, file)
    return torch.export.load(file).module()


@pytest.mark.torch_range
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", tk.reference.__all__)
def test_export_of_every_function(name, strict):
    function, arguments = getattr(tk, name), example(name, "cpu")
    # Once tensordict is imported, a list among a saved program's inputs loads as its own class.
    arguments = [tuple(x) if isinstance(x, list) else x for x in arguments]
    detached = [x.detach() if torch.is_tensor(x) else x for x in arguments]
    got, want = exported(function, *detached, strict=strict)(*arguments), function(*arguments)
    assert type(got) is type(want)
    assert_same_bits(got, want)
    if arguments[0].requires_grad:
        assert_same_bits(*(torch.autograd.grad(x, arguments[0], want) for x in (got, want)))


@pytest.mark.torch_range
def test_export_with_labels_and_a_weight_function():
    def call(rewards, **hint):
        return tk.rank_advantage(rewards, lambda s, n: n / s, group_ids=list("abab"), **hint)

    rewards = torch.rand(4)
    assert_same_bits(exported(partial(call, max_group_size=3), rewards)(rewards), call(rewards))
    assert_same_bits(exported(call, rewards)(rewards), call(rewards))


@needs_torch("2.9", "torch.export cannot save an objective's infinities")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (8, {"offsets": torch.tensor([0, 3, 8]), "max_group_size": 16384}),
        (8, {"group_ids": torch.arange(8) % 2, "max_group_size": 16384}),
        (16384, {"mask": torch.arange(16384) > 5}),
    ],
    ids=["offsets", "ids", "mask"],
)
def test_an_exported_table_is_linear_in_the_batch(size, layout, strict):
    def call(rewards):
        return tk.rank_advantage(rewards, tk.objectives.best_of(2), **layout)

    rewards = torch.rand(size)
    program = exported(call, rewards, strict=strict)
    (node,) = [n for n in program.graph.nodes if "rank_advantage" in str(n.target)]
    assert len((node.args[1] if len(node.args) > 1 else node.kwargs["weights"]).meta["val"]) == size
    torch.testing.assert_close(program(rewards), call(rewards))
