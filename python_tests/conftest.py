"""The `device` fixture runs a test once on every back end that this machine has.

Triton is one back end per process: the GPU if there is one, else the interpreter or, with
TRITON_INTERPRET=0, the compiled code in tools/ptxsim, where a bad access or a race fails the test.
Tests marked `flat` run on it twice: as they are, and "listed", by the kernels of a large batch.
"""

import importlib.util
import os
import sys
from collections import defaultdict
from contextlib import contextmanager, nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

if torch.__version__ < "2.10":  # Since then, fullgraph=True implies it.
    os.environ["TORCHDYNAMO_CAPTURE_DYNAMIC_OUTPUT_SHAPE_OPS"] = "1"
if not torch.cuda.is_available():  # Triton reads this when it is imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

from tailrl_kernels import _backends
from tailrl_kernels._backends.cpu import extension
from tailrl_kernels._core import notices

from .kernels import KERNEL_NAMES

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
LISTED = f"{TRITON}_listed"


# Each trainer's tests, and the first and last Python that it installs on, as in requirements.txt.
TRAINERS = {"TRL": ("trl", 11, 99), "verl": ("verl", 10, 12), "SkyRL": ("skyrl", 11, 99)}
SKIPPED = {n: t for n, t in TRAINERS.items() if not t[1] <= sys.version_info.minor <= t[2]}
collect_ignore_glob = [f"integrations/test_{tests}*.py" for tests, _, _ in SKIPPED.values()]


def pytest_terminal_summary(terminalreporter):
    for name, (_, first, last) in SKIPPED.items():
        needed = f"3.{first} or later" if sys.version_info.minor < first else f"3.{last} or earlier"
        terminalreporter.write_line(f"Skipped the tests of {name}, which needs Python {needed}.")


def pytest_addoption(parser):
    parser.addoption("--every-kernel", action="store_true", help="fail if ptxsim missed a kernel")


def _param(name):
    kind = name.partition("_")[0]
    flags = {
        "cpu": kind == "cpu",
        "baseline": name == "cpu_baseline",
        "triton": kind == "triton",
        "simulated": name.startswith("triton_ptxsim"),
        "listed": name == LISTED,
    }
    return pytest.param(name, marks=[getattr(pytest.mark, mark) for mark in flags if flags[mark]])


def _on(*names):
    return pytest.fixture(params=[*map(_param, names)])


def pytest_itemcollected(item):
    has = item.get_closest_marker
    is_interpreted = TRITON == "triton_interpreter" and has("triton")
    if is_interpreted and (has("listed") or not has("smoke")):
        item.add_marker("extended")
    if has("triton") and "fast_device" in item.fixturenames:
        item.add_marker("gpu_only")


def _repeats_another(item):
    """Only flat batches and RLCPR have kernels of their own for a small batch."""
    if not item.get_closest_marker("listed") or item.get_closest_marker("by_batch_size"):
        return False
    is_dense = str(item.callspec.params.get("layout")).startswith("dense")
    return is_dense or not item.get_closest_marker("flat")


def _compile_one_case_of_each_test(items):
    """So no test of a Triton device is left out where only the `compiled` cases run, as in CI."""
    by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("triton") and not item.get_closest_marker("slow"):
            by_test[item.path, item.originalname].append(item)
    for cases in by_test.values():
        if not any(case.get_closest_marker("compiled") for case in cases):
            cases[0].add_marker("compiled")


@pytest.hookimpl(tryfirst=True)  # Before -m chooses.
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _repeats_another(item)]
    _compile_one_case_of_each_test(items)


class Watcher:
    """Serves --every-kernel. With pytest-xdist it sees the reports of every worker."""

    def __init__(self, config):
        self.config, self.reached = config, set()

    def pytest_runtest_logreport(self, report):
        self.reached.update(value for key, value in report.user_properties if key == "kernel")

    def pytest_sessionfinish(self, session):
        is_asked = self.config.getoption("--every-kernel") and not hasattr(
            self.config, "workerinput"
        )
        if is_asked and (missed := KERNEL_NAMES - self.reached):
            print(f"\nNo test executed {', '.join(sorted(missed))}.")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_configure(config):
    config.pluginmanager.register(Watcher(config))


@contextmanager
def _simulated(request):
    from tools import ptxsim
    from tools.compile_kernels import resource_fault

    torch.use_deterministic_algorithms(True)  # Fills new tensors, so unwritten results show.
    try:
        with ptxsim.simulate(multiprocessors=1) as launches:  # So that programs stride.
            yield
    finally:
        torch.use_deterministic_algorithms(False)
    request.node.user_properties += [("kernel", name) for name in {x.kernel.name for x in launches}]
    assert [hazard for launch in launches for hazard in launch.hazards] == []
    assert {resource_fault(launch.kernel) for launch in launches} <= {None}


def _select(request, monkeypatch):
    name = request.param
    if name.startswith("cpu_"):
        monkeypatch.setattr(extension, "kernels", extension.native.instruction_sets[name[4:]])
    if name == LISTED:
        monkeypatch.setattr("tailrl_kernels._backends.triton.runtime.small.SMALL_BATCH", -1)
        name = TRITON
    if name == TRITON and importlib.util.find_spec("triton") is None:
        pytest.fail("Triton is not installed; deselect its tests with -m 'not triton'")
    if name == TRITON:  # So that a test's kernels do not depend on the tests before it.
        from tailrl_kernels._backends.triton.runtime import devices

        for each in devices._devices.values():
            each.recent_traits.clear()
    is_default = name.startswith("cpu_") or name == "triton_cuda"
    monkeypatch.setattr(_backends, "forced", None if is_default else name.partition("_")[0])
    with _simulated(request) if name == "triton_ptxsim" else nullcontext():
        yield "cuda" if name == "triton_cuda" else "cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    notices._given.clear()


@_on("reference", *INSTRUCTION_SETS, TRITON, LISTED)
def device(request, monkeypatch):
    yield from _select(request, monkeypatch)


@_on(*INSTRUCTION_SETS, *["triton_cuda"] * (TRITON == "triton_cuda"))
def fast_device(request, monkeypatch):
    """The compiled back ends, for inputs that are too large to interpret."""
    yield from _select(request, monkeypatch)


@_on("reference", INSTRUCTION_SETS[-1], TRITON, LISTED)
def op_device(request, monkeypatch):
    """One of each kind of back end, for tests of what lies above the kernels."""
    yield from _select(request, monkeypatch)


@_on(INSTRUCTION_SETS[-1], *[TRITON] * (TRITON != "triton_interpreter"))
def compiled_device(request, monkeypatch):
    """The back ends that go through a compiler."""
    yield from _select(request, monkeypatch)


_ON_A_GPU = pytest.param("cuda", marks=pytest.mark.cuda)


@pytest.fixture(params=["cpu", *[_ON_A_GPU] * torch.cuda.is_available()])
def model_device(request, monkeypatch):
    """Where the tiny models of lm/tiny.py are, and where trainers put theirs."""
    monkeypatch.setattr("python_tests.lm.tiny.DEVICE", request.param)
    if request.param == "cuda" and "trl" in sys.modules:  # Its own Triton kernels need a real GPU.
        for module in ("trl.trainer.utils", "trl.kernels.chunked_logprob"):
            monkeypatch.setattr(f"{module}._use_triton", lambda device: False)
        monkeypatch.setattr("trl.trainer.utils.is_triton_available", lambda: False)
    return request.param


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
