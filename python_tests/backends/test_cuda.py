"""What only `cuda` tensors can show, on a GPU or on tools/stand_in.

The shared cases run there through the `device` fixture.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tailrl_kernels as tk
from tailrl_kernels import _selfcheck
from tailrl_kernels._backends.triton.runtime import devices
from tailrl_kernels._selfcheck import Case

from ..batches import LAYOUTS, assert_same_bits, make_batch

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.common,
    pytest.mark.compiled,
    pytest.mark.triton,
    pytest.mark.gpu_only,
]


def chain(posteriors, lengths, keywords):
    rewards = tk.rlcpr_rewards(posteriors, lengths, validate=False, **keywords).rewards
    return (
        tk.tailrl_advantage(rewards, validate=False, **keywords),
        tk.grpo_advantage(rewards, validate=False, **keywords),
        tk.retention_probabilities(posteriors.flatten(), validate=False),
    )


def inputs(layout, device="cuda", largest=1500):
    batch = make_batch(layout, [3, 70, largest, 16], device)
    return batch.rand(device), (batch.rand(device) * 999).long(), batch.keywords


@pytest.mark.captures
@pytest.mark.parametrize("largest", [1500, 9000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cuda_graph_capture(layout, largest):
    posteriors, lengths, keywords = inputs(layout, largest=largest)
    chain(posteriors, lengths, keywords)  # Compiles.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = chain(posteriors, lengths, keywords)
    for _ in range(2):
        posteriors.uniform_()
        graph.replay()
        assert_same_bits(captured, chain(posteriors, lengths, keywords))


def count_waits(call):
    """Of a second call. The first may check its kernels, or look at a batch of a new kind."""
    devices.current().recent_traits.clear()  # Or an earlier test's could expire between the two.
    call()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("layout", ["dense", "offsets", "ids"])
def test_cuda_waits_only_to_validate(layout):
    posteriors, lengths, keywords = inputs(layout)
    assert count_waits(lambda: chain(posteriors, lengths, keywords)) == 0
    assert count_waits(lambda: tk.tailrl_advantage(posteriors, **keywords)) == 1


def cases_in_each_layout():
    for op in _selfcheck.OPS:
        if "offsets" not in _selfcheck.parameters(op):
            yield Case(op)
            continue
        for layout in _selfcheck.LAYOUTS:
            yield Case(op, ("max_group_size",) * layout.startswith("many"), layout)
    yield Case("tail_likelihood", ("thresholds",))
    yield Case("rlcpr_rewards", ("length_threshold", "range_threshold", "base_rewards"))
    yield Case("diagnostics", ("base_rewards",), is_masked=True)


@pytest.mark.parametrize("case", [*cases_in_each_layout()], ids=str)
def test_cuda_every_function_waits_as_often_as_the_docs_say(case):
    function, named = getattr(tk, case.op), _selfcheck.arguments(case, "cuda")
    counts_ids = case.op in ("best_of_k", "tail_probability") and "group_ids" in case.layout
    is_two_passes = case.op == "combine_rewards" and case.layout.startswith("many")
    assert count_waits(lambda: function(**named, validate=False)) == counts_ids
    assert count_waits(lambda: function(**named, validate=True)) == 1 + counts_ids + is_two_passes


@pytest.mark.parametrize(
    ("shape", "of_rewards"), [((1024, 1024), (1024,)), ((16, 8, 8192), (16, 1, 8192))], ids=str
)
def test_cuda_large_likelihood_with_shared_rewards(shape, of_rewards):
    log_probs, rewards = torch.randn(shape).log_softmax(-1), torch.rand(of_rewards)

    def value_and_gradient(device):
        given = log_probs.to(device).requires_grad_()
        value = tk.tail_likelihood(given, rewards.to(device), thresholds=[0.25, 0.5, 0.75])
        return value.cpu(), torch.autograd.grad(value.sum(), given)[0].cpu()

    torch.testing.assert_close(*map(value_and_gradient, ("cuda", "cpu")), rtol=1e-5, atol=1e-7)


def test_cuda_errors_stay_with_their_thread_and_stream():
    good = torch.rand(64, 16, device="cuda")
    bad, expected = good.masked_fill(good > 0.9, torch.nan), tk.tailrl_advantage(good)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(100):
                tk.tailrl_advantage(bad, validate=False)
                assert_same_bits(tk.tailrl_advantage(good), expected)
                with pytest.raises(ValueError, match="bad value"):
                    tk.tailrl_advantage(bad)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_cuda_side_stream():
    posteriors, lengths, keywords = inputs("offsets")
    expected, late = chain(posteriors, lengths, keywords), torch.zeros_like(posteriors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # A kernel on any other stream would read the zeros.
        result = chain(late.copy_(posteriors), lengths, keywords)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_cuda_device_that_is_not_current():
    posteriors, _, keywords = inputs("offsets", "cuda:1")
    result = tk.tailrl_advantage(posteriors, **keywords)
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(result, tk.reference.tailrl_advantage(posteriors, **keywords))


@pytest.mark.huge
def test_cuda_grid_of_more_than_65535_programs():
    rewards = torch.rand(70_000, 1024, device="cuda")
    result = tk.tailrl_advantage(rewards)
    torch.testing.assert_close(result[-1], tk.reference.tailrl_advantage(rewards[-1]))
