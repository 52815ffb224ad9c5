"""Generated cases, for the variants that a compiler makes of each kernel."""

import inspect

import pytest
import torch

import tailrl_kernels as tk
from tailrl_kernels import _selfcheck
from tailrl_kernels._selfcheck import OPS, Case

from . import pairs

pytestmark = pytest.mark.compiled

CHOSEN = pairs.covering(OPS)
QUICK = [case for op in OPS for case in _selfcheck.quick_cases(op)]
CASES = [*QUICK, *map(pairs.as_case, CHOSEN)]


def marked(case):
    is_common = case.dtype is torch.float32 and case.width <= 150
    return pytest.param(case, marks=[pytest.mark.common] * is_common)


@pytest.mark.parametrize("case", [*map(marked, CASES)], ids=str)
def test_against_the_reference(compiled_device, case):
    assert _selfcheck.fault(case, compiled_device) is None


def test_every_pair_occurs():
    found = set().union(*map(pairs.pairs_in, CHOSEN))
    for op in tk.reference.__all__:
        assert set(pairs.possible_pairs(pairs.choices(op))) <= found


def test_every_class_of_width_occurs():
    pytest.importorskip("triton", minversion="3.6")
    from tailrl_kernels._backends.triton.rank import search
    from tailrl_kernels._backends.triton.runtime import pieces

    tiles = {search.DENSE.dense[(width - 1).bit_length()] for width in pairs.WIDTHS}
    assert tiles == set(search.DENSE.dense)
    beyond = [width for width in pairs.WIDTHS if width > search.DENSE.widest]
    assert {pieces.may_split(width) for width in beyond} == {False, True}


SAME_RESULTS = {"max_group_size", "table_sizes"}


@pytest.mark.parametrize("op", OPS)
def test_every_option_changes_the_result(op):
    """Otherwise a kernel that ignored it would pass."""
    plain = _selfcheck.results(tk.reference, Case(op, layout="dense"), "cpu")
    for name in set(_selfcheck.options(op)) - SAME_RESULTS:
        if (op, name) != ("diagnostics", "validate"):
            changed = _selfcheck.results(tk.reference, Case(op, (name,)), "cpu")
            assert not all(map(_selfcheck.agree, changed, plain)), name


def test_a_new_option_joins_by_itself(monkeypatch):
    def with_an_option(rewards, *, sharpen=False, temperature: float = 1.0, **named):
        return tk.reference.rloo_advantage(rewards, **named) * (1 + sharpen) / temperature

    def that_ignores_it(rewards, *, sharpen=False, temperature: float = 1.0, **named):
        return with_an_option(rewards, temperature=temperature, **named)

    old = inspect.signature(tk.rloo_advantage)
    added = list(inspect.signature(with_an_option).parameters.values())[1:3]
    that_ignores_it.__signature__ = old.replace(parameters=[*old.parameters.values(), *added])
    monkeypatch.setattr(tk.reference, "sharp_advantage", with_an_option, raising=False)
    monkeypatch.setattr(tk, "sharp_advantage", that_ignores_it, raising=False)
    monkeypatch.setattr(_selfcheck, "is_differentiable", lambda op: False)
    cases = [pairs.as_case(chosen) for chosen in pairs.covering(["sharp_advantage"])]
    cases = [case for case in cases if case.width < 100 and case.dtype is not torch.bool]
    assert any("temperature" in case.options for case in cases)
    assert {("sharpen" in case.options, bool(_selfcheck.fault(case, "cpu"))) for case in cases} == {
        (False, False),
        (True, True),
    }


@pytest.mark.flat
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x, **groups: tk.pkpo_advantage(x, 2, **groups), [0, 1 / 3, 5 / 3]),
        (
            lambda x, **groups: tk.rank_advantage(x, lambda s, n: 1.0, **groups),
            [-4 / 3, -1 / 3, 5 / 3],
        ),
        (
            lambda x, **groups: tk.tailrl_advantage(x, min_tail_probability=0.5, **groups),
            [-1 / 3, 1 / 6, 1 / 6],
        ),
        (lambda x, **groups: tk.best_of_k(x, 2, **groups), [7 / 3, 41 / 6]),
    ],
    ids=["pkpo", "weights", "floor", "best_of_k"],
)
def test_a_flat_batch_keeps_its_estimator(device, call, expected):
    """Triton 3.6 loses the constants of a nested tuple, and these were once passed in one."""
    x = torch.tensor([0.0, 1, 3, 2, 5, 9, 4], device=device)
    got = call(x, offsets=torch.tensor([0, 3, 7], device=device), max_group_size=16)
    assert got[: len(expected)].tolist() == pytest.approx(expected, abs=1e-6)
