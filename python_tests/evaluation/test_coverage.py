"""How often the 95% band holds the truth, with rewards as verifiers give them."""

import pytest
import torch

from bench.coverage import KINDS, coverage

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("problems", [10, 30, 100])
@pytest.mark.parametrize("kind", KINDS)
def test_the_band_holds(kind, problems):
    torch.manual_seed(problems)
    assert coverage(KINDS[kind], problems, trials=300).min() >= 0.92
