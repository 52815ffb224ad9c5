"""The benchmark's rows. Nothing is timed."""

import inspect

import torch

import tailrl_kernels as tk
from bench import functions, small
from bench.case import COMPILED, OURS, PYTORCH
from bench.small_cases import small_cases
from tailrl_kernels._selfcheck import OPS


def test_every_public_function_has_a_row_beside_peers_that_agree(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    rows = list(functions.functions(2**13, "cpu"))
    assert {row.name.partition(",")[0] for row in rows} == set(OPS)
    for row in rows:
        assert list(row.calls) == [OURS, PYTORCH, COMPILED]
        torch.testing.assert_close(row.calls[PYTORCH](), row.calls[OURS](), rtol=1e-3, atol=1e-4)


def test_every_public_function_has_a_small_row_for_each_layout_and_interface():
    found = {}
    for case in small_cases(30, 6):
        for _, calls in small.calls_of(case):
            small.check_agreement(case, calls)
            for way in calls:
                found.setdefault((case.function, way), set()).add(case.layout)
    for name in OPS:
        parameters = inspect.signature(getattr(tk, name)).parameters
        layouts = {"mask"} & parameters.keys() | ({"ids"} if "group_ids" in parameters else set())
        for way in (small.FUNCTION, small.OP):
            assert layouts <= found[name, way]
