"""What only a real GPU can show. The shared cases run on it through the `device` fixture."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tailrl_kernels as tk

from ..batches import LAYOUTS, assert_same_bits, make_batch

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.common,
    pytest.mark.compiled,
    pytest.mark.triton,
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


@pytest.mark.parametrize("layout", ["dense", "offsets", "ids"])
def test_cuda_waits_only_to_validate(layout, recwarn):
    posteriors, lengths, keywords = inputs(layout)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        recwarn.clear()
        chain(posteriors, lengths, keywords)
        tk.tailrl_advantage(posteriors, **keywords)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in recwarn) == 1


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


def test_cuda_grid_of_more_than_65535_programs():
    rewards = torch.rand(70_000, 1024, device="cuda")
    result = tk.tailrl_advantage(rewards)
    torch.testing.assert_close(result[-1], tk.reference.tailrl_advantage(rewards[-1]))
