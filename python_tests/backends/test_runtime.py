"""Threads, forks, the environment variables and the self-check."""

import multiprocessing
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

import tailrl_kernels as tk
from tailrl_kernels import __main__ as self_check
from tailrl_kernels import _backends
from tailrl_kernels._backends import cpu
from tailrl_kernels._core.limits import SMALL_BATCH
from tailrl_kernels._core.types import Harmonic

from ..batches import LAYOUTS, assert_same_bits, make_batch
from ..processes import python

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_thread_count_gives_the_same_bits(fast_device, threads, layout):
    sizes = [*torch.randint(2, 40, (4000,)).tolist(), 19]
    batch = make_batch(layout, sizes if "dense" in layout else [300_000, *sizes], fast_device, 2)
    rewards = batch.rand(fast_device).requires_grad_()

    def everything():
        advantages = tk.tailrl_advantage(rewards, **batch.keywords)
        return (
            advantages,
            torch.autograd.grad(advantages, rewards, rewards.detach()),
            tk.pkpo_advantage(rewards, 2, **batch.keywords),
            tk.best_of_k(rewards, 2, **batch.keywords),
            tk.grpo_advantage(rewards, **batch.keywords),
            tk.rlcpr_rewards(rewards, rewards * 99, length_quantile=0.1, **batch.keywords),
            tk.retention_probabilities(rewards.flatten()),
            tk.entropy_cdf(rewards.flatten()),
            tk.tail_probability(rewards, [0.3, 0.8], **batch.keywords),
        )

    threads(1)
    expected = everything()
    for count in (2, 5):
        threads(count)
        assert_same_bits(everything(), expected)


TAKING_TURNS = """
import os, torch, tailrl_kernels as tk
torch.set_num_threads(16)
large, seen = torch.rand(2**20), []
for _ in range(10):
    large.add(1)
    seen.append(set(os.listdir("/proc/self/task")))
    tk.tailrl_advantage(large[:32768].view(-1, 16))
    tk.grpo_advantage(large[:70000], group_ids=torch.arange(70000) % 99)
print(len(seen[0]) >= 16, len(set.union(*seen) - seen[0]))
"""


@pytest.mark.cpu
@pytest.mark.torch_range
def test_calls_that_take_turns_with_torch_start_no_thread():
    assert python("-c", TAKING_TURNS).stdout.split() == ["True", "0"]


SHORT_OF_MEMORY = """
import resource, torch, tailrl_kernels as tk
torch.set_num_threads(1)
resource.setrlimit(resource.RLIMIT_DATA, (2**33, 2**33))
for function, *arguments in ((tk.best_of_k, 2), (torch.ops.tailrl_kernels.grpo_advantage,)):
    try:
        function(torch.zeros(1).expand(2**32), *arguments)
    except (MemoryError, RuntimeError) as error:
        print(type(error).__name__, error)
"""


def test_running_out_of_memory_names_the_call():
    printed = python("-c", SHORT_OF_MEMORY).stdout
    assert "MemoryError best_of_k ran out of memory on 4,294,967,296 values" in printed
    assert "RuntimeError grpo_advantage ran out of memory on 4,294,967,296 values" in printed


def test_calls_from_several_threads():
    inputs = torch.rand(8, 4000, 24)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(tk.tailrl_advantage, inputs))
    assert_same_bits(torch.stack(results), tk.tailrl_advantage(inputs))


def test_a_large_call_then_one_in_a_forked_worker(threads):
    threads(2)
    rewards = torch.rand(50_000, 16)
    expected = tk.tailrl_advantage(rewards)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    (result,) = DataLoader([rewards], None, collate_fn=tk.tailrl_advantage, **options)
    assert_same_bits(result, expected)

    # Unlike a DataLoader's worker, a plain child keeps its parent's thread count.
    child = multiprocessing.get_context("fork").Process(target=tk.tailrl_advantage, args=[rewards])
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_importing_loads_no_optional_package():
    code = "import sys, tailrl_kernels.integrations; print(*sys.modules)"
    assert not {"triton", "verl", "trl", "transformers"} & set(python("-c", code).stdout.split())


def test_the_self_check_on_the_baseline_instruction_set():
    output = python("-m", "tailrl_kernels", TAILRL_KERNELS_CPU="baseline").stdout
    assert "instruction set: baseline" in output
    assert output.endswith("All checks passed.\n")


def test_the_self_check_fails_on_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(tk, "grpo_advantage", tk.rloo_advantage)
    assert self_check.main([]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_the_self_check_finds_an_estimator_that_only_large_flat_batches_lose(monkeypatch, capsys):
    rank = cpu.rank

    def forgetful(rewards, layout, options, *rest):
        if not layout.is_dense and len(rewards) > SMALL_BATCH:
            options = options._replace(weights=Harmonic(0.0))
        return rank(rewards, layout, options, *rest)

    monkeypatch.setattr(cpu, "rank", forgetful)
    assert self_check.main([]) == 1
    wrong = re.findall(r"(\w+)\(.*MISMATCH", capsys.readouterr().out)
    assert set(wrong) == {"tailrl_advantage", "pkpo_advantage", "rank_advantage"}


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("TAILRL_KERNELS_CPU", "avx9", "TAILRL_KERNELS_CPU must be one of baseline"),
        ("TAILRL_KERNELS_BACKEND", "cuda", "must be reference or triton"),
        ("TAILRL_KERNELS_BACKEND", "triton", "needs TRITON_INTERPRET=1 for cpu tensors"),
    ],
    ids=["instruction_set", "back_end", "no_interpreter"],
)
def test_nothing_falls_back_silently(variable, value, message):
    code = "import torch, tailrl_kernels as tk; tk.tailrl_advantage(torch.ones(2))"
    assert message in python("-c", code, check=False, **{variable: value}).stderr


FORKED = """
import os, torch
torch.set_num_threads(2)
rewards = torch.rand(50_000, 16).exp()  # Starts the threads.
{before}
if child := os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
import signal, pytest, tailrl_kernels as tk
signal.alarm(120)
tk.tailrl_advantage(rewards.T)
tk.tail_probability(rewards, 2.0)
tk.RetentionSampler(rewards.view(-1), 1)
rewards[7, 1] = torch.nan
with pytest.raises(ValueError, match=r"position .7, 1."):
    tk.tailrl_advantage(rewards)
assert torch.get_num_threads() == 2
"""


@pytest.mark.parametrize("before", ["", "import tailrl_kernels"], ids=["late", "early"])
def test_a_forked_child_never_hangs_wherever_the_import_is(before):
    assert python("-c", FORKED.format(before=before), check=False).returncode == 0


@pytest.mark.parametrize("triton", [None, SimpleNamespace(__version__="3.5.1+git1")])
def test_the_gpu_kernels_without_their_triton_say_what_to_do(monkeypatch, capsys, triton):
    monkeypatch.setitem(sys.modules, "triton", triton)
    monkeypatch.setattr(_backends, "forced", "triton")
    _backends._triton.cache_clear()
    with pytest.raises(RuntimeError, match=r"Triton 3.6 or later.*rewards\.cpu\(\).*torch 2.10"):
        tk.tailrl_advantage(torch.ones(2))
    assert self_check.main([]) == 1
    assert capsys.readouterr().out.count("Triton 3.6 or later") == 1


def test_an_unknown_gpu_path_is_refused():
    done = python(
        "-c", "import tailrl_kernels._backends.triton", check=False, TAILRL_KERNELS_GPU="x"
    )
    assert "TAILRL_KERNELS_GPU must be portable or unset" in done.stderr
