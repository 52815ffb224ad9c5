"""The benchmark's rows. Nothing is timed."""

import torch

from bench import functions
from bench.case import COMPILED, OURS, PYTORCH
from tailrl_kernels._selfcheck import OPS


def test_every_public_function_has_a_row_beside_peers_that_agree(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    rows = list(functions.functions(2**13, "cpu"))
    assert {row.name.partition(",")[0] for row in rows} == set(OPS)
    for row in rows:
        assert list(row.calls) == [OURS, PYTORCH, COMPILED]
        torch.testing.assert_close(row.calls[PYTORCH](), row.calls[OURS](), rtol=1e-3, atol=1e-4)
