"""The `device` fixture runs a test once on every back end that this machine has."""

import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported, so one process has either the interpreter or the GPU.
if not torch.cuda.is_available():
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
TRITON = "triton_interpreter" if os.environ.get("TRITON_INTERPRET") == "1" else "triton_cuda"


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N runs every Nth test, without pytest-xdist")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("--shard").split("/"))
    items[:] = items[index::count]


def _select(name, monkeypatch):
    if name.startswith("cpu_"):
        monkeypatch.setattr(_backends, "forced", None)
        monkeypatch.setattr(extension, "kernels", extension.native.instruction_sets[name[4:]])
    elif name == "triton_cuda":
        monkeypatch.setattr(_backends, "forced", None)
        return "cuda"
    else:
        if name == TRITON and importlib.util.find_spec("triton") is None:
            pytest.fail("Triton is not installed; deselect its tests with -k 'not triton'")
        monkeypatch.setattr(_backends, "forced", name.partition("_")[0])
    return "cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["reference", *INSTRUCTION_SETS, TRITON])
def device(request, monkeypatch):
    return _select(request.param, monkeypatch)


@pytest.fixture(params=[*INSTRUCTION_SETS, *["triton_cuda"] * (TRITON == "triton_cuda")])
def fast_device(request, monkeypatch):
    """The compiled back ends, for inputs that are too large to interpret."""
    return _select(request.param, monkeypatch)


@pytest.fixture(params=["reference", INSTRUCTION_SETS[-1], TRITON])
def op_device(request, monkeypatch):
    """One of each kind of back end, for tests of what lies above the kernels."""
    return _select(request.param, monkeypatch)
