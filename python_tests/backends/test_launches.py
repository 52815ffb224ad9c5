"""Streams, devices, graphs, threads and errors, through Triton's real launcher."""

import pytest

from ..processes import python

pytestmark = pytest.mark.heavy


def test_what_reaches_the_driver_from_compiled_triton():
    with stand_in.driver_variables() as variables:
        assert python("-m", "python_tests.backends.launches", **variables).stdout.count("ok ") == 11
