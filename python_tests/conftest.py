"""The `device` fixture runs a test once on every back end that this machine has.

Triton is one back end per process: the GPU if there is one, else the interpreter or, with
TRITON_INTERPRET=0, the compiled code in tools/ptxsim, where a bad access or a race fails the test.
"""

import importlib.util
import os
from contextlib import contextmanager, nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():  # Triton reads this when it is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

from tailrl_kernels import _backends
from tailrl_kernels._backends.cpu import extension

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

INSTRUCTION_SETS = [f"cpu_{name}" for name in extension.native.instruction_sets]
if os.environ.get("TRITON_INTERPRET") == "1":
    TRITON = "triton_interpreter"
else:
    TRITON = "triton_cuda" if torch.cuda.is_available() else "triton_ptxsim"


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N runs every Nth test, without pytest-xdist")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--shard").split("/"))
    items[:] = items[index::count]


@contextmanager
def _simulated():
    from tools import ptxsim

    torch.use_deterministic_algorithms(True)  # Fills new tensors, so unwritten results show.
    try:
        with ptxsim.simulate() as launches:
            yield
    finally:
        torch.use_deterministic_algorithms(False)
    assert [hazard for launch in launches for hazard in launch.hazards] == []


def _select(name, monkeypatch):
    if name.startswith("cpu_"):
        monkeypatch.setattr(extension, "kernels", extension.native.instruction_sets[name[4:]])
    if name == TRITON and importlib.util.find_spec("triton") is None:
        pytest.fail("Triton is not installed; deselect its tests with -k 'not triton'")
    is_default = name.startswith("cpu_") or name == "triton_cuda"
    monkeypatch.setattr(_backends, "forced", None if is_default else name.partition("_")[0])
    with _simulated() if name == "triton_ptxsim" else nullcontext():
        yield "cuda" if name == "triton_cuda" else "cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", *INSTRUCTION_SETS, TRITON])
def device(request, monkeypatch):
    yield from _select(request.param, monkeypatch)


@pytest.fixture(params=[*INSTRUCTION_SETS, *["triton_cuda"] * (TRITON == "triton_cuda")])
def fast_device(request, monkeypatch):
    """The compiled back ends, for inputs that are too large to interpret."""
    yield from _select(request.param, monkeypatch)


@pytest.fixture(params=["reference", INSTRUCTION_SETS[-1], TRITON])
def op_device(request, monkeypatch):
    """One of each kind of back end, for tests of what lies above the kernels."""
    yield from _select(request.param, monkeypatch)
