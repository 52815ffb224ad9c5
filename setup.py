"""Builds tailrl_kernels._C with CMake. The package's metadata is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class CMakeBuild(build_ext):
    """Configures and builds CMakeLists.txt. CMAKE_ARGS adds options."""

    def build_extension(self, ext: Extension) -> None:
        destination = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        source = Path(__file__).resolve().parent
        build = source / "build" / "cmake"  # Kept between builds, so that they are incremental.
        configure = [
            "-GNinja",
            f"-S{source}",
            f"-B{build}",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={destination}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        # An isolated build has new tools each time, so an earlier configuration is of no use.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        for arguments in (configure, ["--build", str(build)]):
            done = subprocess.run(["cmake", *arguments])
            if done.returncode:  # With check=True, a traceback would bury CMake's advice.
                raise CompileError("CMake failed, for the reason above")


setup(ext_modules=[Extension("tailrl_kernels._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
