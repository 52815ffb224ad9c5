"""A stand-in for a machine with two H100s, for the code that runs only where there is a GPU.

| file                     | stands in for                                                      |
| ------------------------ | ------------------------------------------------------------------ |
| libcuda.cpp, driver.py   | NVIDIA's driver, under Triton's real driver and launcher           |
| device.cpp, device.py    | CUDA in PyTorch: `cuda` tensors, waits, streams and graphs         |
| kernels.py               | the GPU itself: ptxsim runs a launch, or the CPU kernels the call  |
| sanitizer                | compute-sanitizer. It only runs the command                        |

`python -m tools.stand_in COMMAND` gives all three to a command and every Python that it starts. The
driver also works alone, on CPU tensors and with any build of PyTorch: see `driver_variables`.

This module imports no PyTorch, since the device must be loaded first.
"""

import hashlib
import os
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRIVER_LIBRARY = "libcuda.so.1"
KERNELS_VARIABLE = "STAND_IN_KERNELS"  # "ptxsim" or "cpu": see kernels.py.
_HERE = Path(__file__).resolve().parent
SANITIZER = str(_HERE / "sanitizer")
_ROOT = _HERE.parent.parent


def _build(source: str, library: str, options: list[str], depends_on: str = "") -> Path:
    """Compiles a shared library, unless that has been done. Returns its folder."""
    recipe = repr([(_HERE / source).read_text(), options, depends_on])
    folder = _ROOT / "build/stand_in" / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    if not (folder / library).exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"draft-{os.getpid()}"
        compiler = ["g++", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
        subprocess.check_call([*compiler, _HERE / source, *options, "-o", draft])
        draft.replace(folder / library)
    return folder


def _before(variable: str, *folders: Path) -> dict[str, str]:
    """A search path, with these folders in front."""
    entries = [*map(str, folders), os.environ.get(variable)]
    return {variable: os.pathsep.join(filter(None, entries))}


def _with_driver() -> dict[str, str]:
    folder = _build("libcuda.cpp", DRIVER_LIBRARY, ["-O2", f"-Wl,-soname,{DRIVER_LIBRARY}"])
    own = {"TRITON_LIBCUDA_PATH": str(folder), "TRITON_INTERPRET": "0"}
    return own | _before("LD_LIBRARY_PATH", folder)


@contextmanager
def driver_variables() -> Iterator[dict[str, str]]:
    """The environment for a new process that calls `driver.activate_for_cpu_tensors`.

    Triton gets an empty cache, so that first calls compile.
    """
    with tempfile.TemporaryDirectory() as cache:
        own = {"TAILRL_KERNELS_BACKEND": "triton", "CUDA_VISIBLE_DEVICES": ""}
        yield _with_driver() | own | {"TRITON_CACHE_DIR": cache}


def machine_variables(kernels: str) -> dict[str, str]:
    """The environment in which every new Python process has the whole stand-in."""
    import torch

    if torch.backends.cuda.is_built():
        raise RuntimeError(
            f"the stand-in needs a CPU build of PyTorch, and {torch.__version__} has a `cuda` "
            "device of its own. Pass TORCH= to make, with PyTorch's CPU index"
        )
    home = Path(torch.__file__).parent
    options = ["-O1", "-std=c++20", "-isystem", f"{home}/include"]
    options += ["-isystem", sysconfig.get_path("include")]
    options += [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ltorch_cpu", "-lc10"]
    device = _build("device.cpp", "_stand_in_device.so", options, torch.__version__)
    modules = _before("PYTHONPATH", _HERE / "startup", device, _ROOT)
    return _with_driver() | modules | {KERNELS_VARIABLE: kernels}
