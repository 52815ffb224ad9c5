"""Streams, devices, graphs, threads and errors, through Triton's real launcher."""

import re

import pytest

from tailrl_kernels._backends.triton.runtime import internals
from tools import stand_in

from ..processes import ROOT, python

pytestmark = pytest.mark.heavy


def test_what_reaches_the_driver_from_compiled_triton():
    with stand_in.driver_variables() as variables:
        assert python("-m", "python_tests.backends.launches", **variables).stdout.count("ok ") == 11


def test_the_test_above_is_run_under_every_release_that_is_launched_directly():
    (releases,) = re.findall(r"^TRITONS := (.*)", (ROOT / "Makefile").read_text(), re.M)
    assert tuple(re.findall(r"(\d+\.\d+)\.\d+", releases)) == internals.KNOWN_LAUNCHERS
