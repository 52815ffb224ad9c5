"""The back ends' common functions, and the undocumented names of Triton that one of them uses."""

import inspect
import re
from types import SimpleNamespace

import pytest
import triton

from tailrl_kernels._backends import cpu, reference
from tailrl_kernels._backends import triton as gpu
from tailrl_kernels._backends.triton.runtime import internals

from ..processes import ROOT, python


@pytest.mark.parametrize("name", [n for n, f in vars(cpu).items() if inspect.isfunction(f)])
def test_every_back_end_has_each_function_of_the_cpus(name):
    parameters = list(inspect.signature(getattr(cpu, name)).parameters)
    on_gpu = inspect.signature(getattr(gpu, name)).parameters
    assert [parameter for parameter in on_gpu if parameter != "device"] == parameters
    assert callable(getattr(reference, name))


def test_tritons_undocumented_names_stand_in_one_module():
    names = re.compile(
        r"triton\.(knobs|runtime|constexpr_function|compiler|backends)|packed_metadata"
    )
    sources = (ROOT / "tailrl_kernels").rglob("*.py")
    assert [path.name for path in sources if names.search(path.read_text())] == ["internals.py"]


@pytest.mark.heavy
def test_a_name_that_is_needed_is_named_if_it_is_missing():
    code = "import triton; del triton.constexpr_function; import tailrl_kernels._backends.triton"
    message = f"needs triton:constexpr_function, and Triton {triton.__version__} lacks it"
    assert message in python("-c", code, check=False).stderr


def test_without_the_launchers_names_calls_go_tritons_way(monkeypatch):
    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=None))
    monkeypatch.setattr(internals, "driver", driver)
    monkeypatch.setattr(triton, "__version__", "3.6.0+git1a2b3c")
    assert internals.launcher(SimpleNamespace(run=1, function=2, packed_metadata=3)) == (1, 2, 3)
    with pytest.warns(UserWarning, match="calls are slower.*packed_metadata"):
        assert internals.launcher(SimpleNamespace(run=1, function=2)) is None
    with pytest.raises(ImportError, match=r"a part of its driver.*get_current_target"):
        internals.describe(0)
