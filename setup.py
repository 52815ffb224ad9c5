"""Builds tailrl_kernels._C with CMake. The package's metadata is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    """Configures and builds CMakeLists.txt. CMAKE_ARGS adds options."""

    def build_extension(self, ext: Extension) -> None:
        destination = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        configure = [
            "-GNinja",
            f"-S{Path(__file__).resolve().parent}",
            f"-B{self.build_temp}",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={destination}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        # An isolated build has new tools each time, so an earlier configuration is of no use.
        Path(self.build_temp, "CMakeCache.txt").unlink(missing_ok=True)
        subprocess.run(["cmake", *configure], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(ext_modules=[Extension("tailrl_kernels._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
