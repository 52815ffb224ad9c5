import math
import sys
from contextlib import nullcontext
from decimal import Decimal
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tailrl_kernels import objectives, tailrl_advantage
from tailrl_kernels.integrations.lists import advantages

from .. import exact
from . import recipes


def test_lists_tuples_and_dictionaries():
    assert advantages([[0, 1, 3], [True, False]]) == [[-3, -1.5, 4.5], [1, -1]]
    assert advantages(((0, 2), [], [5, None, 7.0])) == ((-2, 2), [], [-2, 0, 2])
    assert advantages({"b": [np.float32(1), torch.tensor(0)]}) == {"b": [1, -1]}
    assert advantages([]) == []


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda x: np.array(x, dtype=float), np.float64),
        (np.array, np.float32),
        (lambda x: torch.tensor(x, dtype=torch.bfloat16), torch.float32),
        (lambda x: torch.tensor(x, dtype=torch.float64, requires_grad=True), torch.float64),
    ],
)
def test_arrays_and_tensors(make, dtype):
    whole, (first, second) = make([[0, 1, 3]]), advantages([make([0, 1, 3]), make([1, 0])])
    for result in (advantages(whole), first, second):
        assert (type(result), result.dtype) == (type(whole), dtype)
    assert advantages(whole).tolist() == [first.tolist()] == [[-3, -1.5, 4.5]]
    assert whole.tolist() == [[0, 1, 3]]


def test_a_column_of_lists_and_a_masked_array():
    column = np.array([[0, 2], [1, 1, 1]], dtype=object)
    assert advantages(column).tolist() == [[-2, 2], [0, 0, 0]]
    assert advantages(np.ma.masked_invalid([[0, math.nan, 2]])).tolist() == [[-2, 0, 2]]


def test_other_estimators():
    assert advantages([[0, 1, 3]], scale_by_group_size=False) == [[-1, -0.5, 1.5]]
    assert advantages([[0, 2]], "reinforce") == [[-1, 1]]
    for estimator in ("order_statistic(2, 3)", objectives.order_statistic(2, 3)):
        with (
            pytest.warns(UserWarning, match="fewer than 4 rollouts")
            if type(estimator) is str
            else nullcontext()
        ):
            got = advantages([[0, 1, 3, 7], [0, 1]], estimator)
        assert got == [pytest.approx([-4, -4, 4, 4]), [0, 0]]


@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        ([[0, 1], [2, math.nan]], ValueError, r"groups\[1\]\[1\] is nan"),
        ({"a": [], "b": [math.inf]}, ValueError, r"groups\['b'\]\[0\] is inf"),
        ([0.5, 1.0], TypeError, r"groups\[0\] must be a list or a 1-D array"),
        ([["1", "0"]], TypeError, r"groups\[0\] must hold numbers"),
        ([[[1], [0]]], TypeError, r"groups\[0\] must be a list or a 1-D array"),
        ("01", TypeError, "groups must be a list of groups"),
    ],
)
def test_bad_input(groups, error, message):
    with pytest.raises(error, match=message):
        advantages(groups)


def test_a_choice_in_the_users_own_partial_stands_unless_an_option_overrides_it():
    for_a_sum = partial(tailrl_advantage, scale_by_group_size=False)
    assert advantages([[0, 1, 3]], for_a_sum) == [[-1, -0.5, 1.5]]
    assert advantages([[0, 1, 3]], for_a_sum, scale_by_group_size=True) == [[-3, -1.5, 4.5]]


def test_the_batchs_scale_leaves_rounding_alone():
    assert advantages([[0.1 + 0.2, 0.3], [0.7, 0.7]], batch_scale=True) == [[0, 0], [0, 0]]
    faint = advantages([[1, 1 + 1e-12], [1, 1]], batch_scale=True)
    assert faint == [pytest.approx([-(2**0.5), 2**0.5]), [0, 0]]


@pytest.mark.parametrize("make", [list, np.array, torch.tensor, lambda x: [*map(float, x)]])
def test_integers_are_never_rounding(make):
    counts = make([20_000_000 + x for x in (0, 2, 4, 8)])
    want = [-8, -16 / 3, -4 / 3, 44 / 3]
    assert [*map(float, advantages([counts])[0])] == pytest.approx(want)
    assert advantages(np.array([[2**53 - 1, 2**53]])).tolist() == [[-1, 1]]
    for rounded in ([[2**60, 2**60 + 1]], torch.tensor([[2**60, 2**60 + 1]])):
        with pytest.raises(ValueError, match=r"groups\[0\]\[1\] is \d+, which float64 would round"):
            advantages(rounded)


def test_rounding_is_judged_in_each_group_by_itself():
    narrow = [float(np.float32(0.1) + np.float32(0.6)), float(np.float32(0.7))]
    assert narrow[0] != narrow[1]
    assert advantages([narrow, [0.1, 0.1]], batch_scale=True) == [[0, 0], [0, 0]]


@given(st.lists(st.lists(st.none() | st.integers(-3, 3), max_size=5), min_size=1, max_size=4))
def test_any_groups_against_the_exact_answer(groups):
    groups = [[0, 1], *groups]
    for given_as in (groups, dict(enumerate(groups))):
        result = advantages(given_as)
        for i, group in enumerate(groups):
            known = [Decimal(x) for x in group if x is not None]
            want = iter(known and exact.tailrl_advantage(known, scale_by_group_size=True))
            assert result[i] == pytest.approx(
                [0 if x is None else float(next(want)) for x in group]
            )


def test_the_recipe_for_ms_swift(monkeypatch):
    """Against a stand-in for its trainer. `make test-manual` runs it against the real one."""
    kind = type("GRPOTrainer", (), {"_compute_advantages": lambda *_: None})
    monkeypatch.setitem(sys.modules, "swift.rlhf_trainers", SimpleNamespace(GRPOTrainer=kind))
    recipes.load("ms-swift")
    trainer = kind()
    vars(trainer).update(model=SimpleNamespace(training=True), num_generations=4, loss_type="dapo")
    vars(trainer).update(
        reward_weights=torch.ones(2), dynamic_num_samples=False, kl_in_reward=False
    )
    first = torch.tensor([1, math.nan, math.nan, math.nan, -2, -3, math.nan, -2])
    got = trainer._compute_advantages([], torch.stack([first, torch.ones(8)], 1), [])
    assert got.tolist() == [3, -1, -1, -1, 1, -1, -1, 1]
    trainer.loss_type = "grpo"
    with pytest.raises(ValueError, match="--loss_type dapo"):
        trainer._compute_advantages([], torch.ones(8, 2), [])


def test_settings_that_would_go_wrong():
    with pytest.raises(ValueError, match="the size of the groups is 1"):
        advantages([[0], [1]])
    assert advantages([[0], [1]], center=False) == [[0], [1]]
    with pytest.raises(ValueError, match="result is then GRPO"):
        advantages([[0, 1]], batch_scale=True)
    with pytest.raises(ValueError, match="Did you mean 'batch_scale'"):
        advantages([[0, 1]], batch_scaled=True)
    with pytest.raises(ValueError, match="Did you mean 'tailrl'"):
        advantages([[0, 1]], "tail_rl")
