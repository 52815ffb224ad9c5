"""The executor's self-test, and the checks that are built on it."""

import pytest

from bench.traffic import COUNTS, regressions

from ..processes import python

pytestmark = [pytest.mark.compiled, pytest.mark.simulated]


def test_it_passes_its_self_test():
    assert python("-m", "tools.ptxsim.selftest").stdout.count("ok test_") == 11


def test_counts_may_get_a_tenth_worse():
    before = {"case": dict.fromkeys(COUNTS, 1.0)}
    assert regressions({"case": dict.fromkeys(COUNTS, 1.09)}, before) == []
    worse = {"case": before["case"] | {"store sectors": 1.12}}
    assert regressions(worse, before) == ["case: store sectors went from 1.0 to 1.12"]
