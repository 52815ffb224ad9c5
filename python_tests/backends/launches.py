"""Checks of what is cached between calls. test_launches.py runs them over tools/stand_in."""

import ctypes
import gc
import math
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

import tailrl_kernels as tk
from bench.torch_ops import TorchOps
from tailrl_kernels._backends.triton.moments import normalize
from tailrl_kernels._backends.triton.runtime import devices, internals
from tools.stand_in.driver import activate_for_cpu_tensors

driver, library = activate_for_cpu_tensors()
X, BAD = torch.rand(4, 16), torch.full((4, 16), math.nan)
IDS, OFFSETS = torch.arange(64) // 16, torch.arange(0, 65, 16)
# The parameters of GRPO's dense kernel.
COUNTERS, STATUS, GROUPS, ROLLOUTS, WIDTH, _, REWARDS, RESULTS, ESTIMATOR, EPS, CORRECTION = range(
    11
)


class Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
    )


Word = ctypes.POINTER(ctypes.c_int64)
Hook = ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.c_uint64, ctypes.POINTER(Word))


@contextmanager
def watching(words=0, act=lambda launch: None):
    """Yields the launches that reach the driver, each with its first parameters."""
    launches, slot = [], ctypes.c_void_p.in_dll(library, "hook")

    @Hook
    def hook(config, function, parameters):
        launch = SimpleNamespace(function=function, stream=config[0].stream, grid=[*config[0].grid])
        launch.words = [parameters[i][0] for i in range(words)]
        launches.append(launch)
        act(launch)

    slot.value = ctypes.cast(hook, ctypes.c_void_p).value
    try:
        yield launches
    finally:
        slot.value = None


def flag_bad_rewards(launch):
    """What the kernel would do, and slowly, so that threads overlap."""
    if launch.words[REWARDS] == BAD.data_ptr():
        ctypes.c_int64.from_address(launch.words[STATUS]).value = 1
    time.sleep(1e-4)


def a_cached_launch_is_tritons_own():
    with watching(11) as launches:
        kept = [tk.grpo_advantage(X, eps=0.25) for _ in range(2)]
    for launch, result in zip(launches, kept, strict=True):
        assert launch.words[REWARDS : RESULTS + 1] == [X.data_ptr(), result.data_ptr()]
        assert launch.words[GROUPS : WIDTH + 1] == [4, 64, 16]
        launch.words[RESULTS] = None
    assert launches[0] == launches[1]
    spy = mock.patch.object(normalize._jit, "run", wraps=normalize._jit.run)
    with watching(11) as launches, spy as triton_way:
        tk.grpo_advantage(torch.rand(100, 9), eps=0.5)
    assert triton_way.called != internals.has_known_launcher()
    assert launches[0].grid == [4, 1, 1]
    assert launches[0].words[EPS] == torch.tensor(0.5).double().view(torch.int64)


def an_unknown_release_launches_in_tritons_own_way():
    rewards = X.bfloat16()  # A variant that no other check uses.
    spy = mock.patch.object(normalize._jit, "run", wraps=normalize._jit.run)
    with (
        mock.patch.object(triton, "__version__", "3.60.0"),
        pytest.warns(UserWarning, match="Triton 3.60.0, calls are slower"),
        watching(11) as launches,
        spy as triton_way,
    ):
        kept = [tk.grpo_advantage(rewards) for _ in range(3)]
    assert triton_way.call_count == 3
    assert [launch.words[RESULTS] for launch in launches] == [x.data_ptr() for x in kept]


def each_variant_has_its_own_code():
    calls = [
        lambda: tk.grpo_advantage(X),
        lambda: tk.grpo_advantage(X.half()),
        lambda: tk.grpo_advantage(X, mask=X > 0),
        lambda: tk.grpo_advantage(X.view(2, 32)),
        lambda: tk.tailrl_advantage(X),
        lambda: tk.tailrl_advantage(X, min_tail_probability=0.5),
    ]
    with watching() as launches:
        for call in calls * 2:
            call()
    functions = [launch.function for launch in launches]
    assert len(set(functions)) == len(calls)
    assert functions[: len(calls)] == functions[len(calls) :]


def small_calls_are_one_launch_and_no_other_work():
    flat = X.view(-1)
    for call, count in (
        (lambda **named: tk.tailrl_advantage(X, **named), 1),
        (lambda **named: tk.grpo_advantage(X, **named), 1),
        (lambda **named: tk.tailrl_advantage(flat, offsets=OFFSETS, **named), 1),
        (lambda **named: tk.tailrl_advantage(flat, group_ids=IDS, **named), 1),
        (lambda **named: tk.rlcpr_rewards(X, X, **named), 2),
    ):
        call()
        for validate in (True, False):
            with watching() as launches, TorchOps() as ops:
                call(validate=validate)
            assert (len(launches), ops.launches) == (count, validate)  # That one reads the flag.


def the_stream_is_the_current_one():
    with watching() as launches:
        for stream in (0, 0x1230, 0x4560, 0):
            with mock.patch.object(
                driver, "get_current_stream", lambda device, s=stream: s + device
            ):
                tk.grpo_advantage(X)
    assert [launch.stream for launch in launches] == [0, 0x1230, 0x4560, 0]


def devices_share_neither_code_nor_flags():
    with watching(2) as launches, mock.patch.object(driver, "get_current_stream", lambda i: 16 * i):
        for index in (0, 1, 0, 1):
            with mock.patch.object(driver, "get_current_device", lambda index=index: index):
                tk.grpo_advantage(X)
    assert launches[:2] == launches[2:]
    assert [launch.stream for launch in launches[:2]] == [0, 16]
    assert launches[0].function != launches[1].function
    assert launches[0].words[STATUS] != launches[1].words[STATUS]


def an_error_leaves_nothing_for_the_next_call():
    with watching(11, flag_bad_rewards):
        for _ in range(2):
            with pytest.raises(ValueError, match="bad value at position"):
                tk.grpo_advantage(BAD)
            tk.grpo_advantage(X)
            tk.grpo_advantage(BAD, validate=False)
            tk.grpo_advantage(X)
            interrupted = mock.patch.object(torch.Tensor, "item", side_effect=KeyboardInterrupt)
            with pytest.raises(KeyboardInterrupt), interrupted:
                tk.grpo_advantage(BAD)
            tk.grpo_advantage(X)


def a_call_that_a_graph_may_hold_shares_no_memory_with_others():
    """A replay writes where the capture did, at any time. And its pool must hold no strays."""
    tk.grpo_advantage(X)
    flags, made = list(devices.current().clear_flags), []
    new_empty = torch.Tensor.new_empty

    def spy(*given, **named):
        made.append(weakref.ref(tensor := new_empty(*given, **named)))
        return tensor

    with watching(2) as launches, mock.patch.object(torch.Tensor, "new_empty", spy):
        tk.grpo_advantage(X, validate=False)
    assert not {*launches[0].words} & {flag.data_ptr() for flag in flags}
    assert [*map(id, devices.current().clear_flags)] == [*map(id, flags)]
    gc.collect()
    assert [tensor() for tensor in made] == [None]


def threads_get_their_own_errors():
    start = threading.Barrier(6)

    def work(number):
        start.wait()
        for step in range(100):
            if (number + step) % 3:
                tk.grpo_advantage(X)
            else:
                with pytest.raises(ValueError, match="bad value at position"):
                    tk.grpo_advantage(BAD)

    with watching(11, flag_bad_rewards) as launches, ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert len(launches) == 600
    flags = devices.current().clear_flags  # None is left if the last calls were bad ones.
    assert len(flags) <= 6
    assert not any(flags)


def a_flag_made_in_inference_mode_serves_outside_it():
    devices.current().clear_flags.clear()
    with watching(2) as launches:
        with torch.inference_mode():
            tk.grpo_advantage(X)
        tk.grpo_advantage(X.clone().requires_grad_())
    assert launches[0].words == launches[1].words


def a_profiler_sees_every_launch():
    seen = []
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    tk.grpo_advantage(X)
    triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    tk.grpo_advantage(X)
    assert [metadata.get()["name"] for metadata in seen] == ["normalize"]


CHECKS = [
    a_cached_launch_is_tritons_own,
    an_unknown_release_launches_in_tritons_own_way,
    each_variant_has_its_own_code,
    small_calls_are_one_launch_and_no_other_work,
    the_stream_is_the_current_one,
    devices_share_neither_code_nor_flags,
    an_error_leaves_nothing_for_the_next_call,
    a_call_that_a_graph_may_hold_shares_no_memory_with_others,
    threads_get_their_own_errors,
    a_flag_made_in_inference_mode_serves_outside_it,
    a_profiler_sees_every_launch,
]

if __name__ == "__main__":
    for check in CHECKS:
        check()
        print("ok", check.__name__)
