"""Rows of several turns, against a plain count with dictionaries."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tailrl_kernels.integrations._verl.batch import rows_of


@given(st.lists(st.tuples(st.sampled_from(["a_0", "a_1", "b_c_0"]), st.sampled_from([0, 2, 10]))))
def test_turns_in_any_order_and_repeated_as_padding(turns):
    rows = rows_of([f"{rollout}_{step}" for rollout, step in turns])
    rollouts = list(dict.fromkeys(rollout for rollout, _ in turns))
    steps = [{step for name, step in turns if name == rollout} for rollout in rollouts]
    tokens = torch.tensor([step + 1 for _, step in turns])

    assert [turns[row] for row in rows.last] == list(zip(rollouts, map(max, steps), strict=True))
    assert rows.add_up(tokens).tolist() == [sum(each) + len(each) for each in steps]
    numbers = rows.spread(torch.arange(len(rollouts)))
    assert [rollouts[number] for number in numbers] == [rollout for rollout, _ in turns]


@pytest.mark.parametrize("keys", [["a_0"], ["a_0_0", "b_0"], ["a_0_0", "a_1_x"], ["a_0_1", "a_0"]])
def test_a_key_of_another_form_is_named(keys):
    with pytest.raises(ValueError, match=f"batch key '{keys[-1]}'"):
        rows_of(keys)
