"""What an install says on a machine that lacks something."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tailrl_kernels._backends.cpu.extension import native

from ..processes import ROOT, python

pytestmark = pytest.mark.heavy


def test_without_a_compiler(tmp_path):
    for folder in ("csrc", "tailrl_kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    for file in ("setup.py", "pyproject.toml", "CMakeLists.txt", "README.md"):
        shutil.copy(ROOT / file, tmp_path)
    command = "-m", "pip", "wheel", "--no-index", "--no-build-isolation", "--no-deps"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = python(*command, "-w", tmp_path, tmp_path, check=False, CXX="absent++", PATH=path)
    said = " ".join(done.stderr.split())
    assert done.returncode
    assert "needs a C++ compiler, GCC or clang" in said
    assert "apt install g++" in said
    assert "Traceback" not in said


def test_without_torchs_openmp(tmp_path):
    """The extension is loaded alone, and then beside a libgomp that is empty."""
    load = f"import sys; sys.path.insert(0, {str(Path(native.__file__).parent)!r}); import _C"
    maps = python("-c", f"{load}; print(open('/proc/self/maps').read())").stdout
    assert "libgomp" in maps
    assert "libtorch" not in maps
    empty = ["c++", "-shared", "-x", "c++", os.devnull, "-o", tmp_path / "libgomp.so.1"]
    subprocess.run(empty, check=True)
    said = python("-c", load, check=False, LD_LIBRARY_PATH=str(tmp_path)).stderr
    assert "ImportError: neither torch nor this machine has an OpenMP library" in said
    assert "apt install libgomp1" in said
