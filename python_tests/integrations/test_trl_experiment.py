"""The task of the RLCPR experiment."""

import random

import pytest

from experiments.tasks import sums

from ..experiments.test_experiments import assert_disjoint, check_page


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [
        ("746hwh[6]", True),
        ("[6]", True),
        ("[5]h[6]", True),
        ("[6]h[5]", False),
        ("746hwh[6", False),
        ("746", False),
        ("[66]", False),
    ],
)
def test_the_verifier(reply, is_right):
    assert (sums.prompt((3, 4, 7, 2)), sums.answer((3, 4, 7, 2))) == ("3472_?", "6")
    assert sums.verify(reply, "6") is is_right


def test_no_sum_is_a_reordering_of_one_in_another_split():
    assert_disjoint([{tuple(sorted(terms)) for terms in own} for own in sums.splits().values()])


def test_examples_without_flaws_are_right_and_fit(monkeypatch):
    monkeypatch.setattr(sums, "SLIP", 0)
    monkeypatch.setattr(sums, "GIVE_UP", 0)
    generator = random.Random(0)
    assert sums.example((3, 4, 7, 2), generator).startswith("746")
    for terms in sums.splits()["train"]:
        reply = sums.example(terms, generator)
        assert sums.verify(reply, sums.answer(terms))
        assert len(reply) < sums.LONGEST_REPLY


def test_the_page_has_the_table_of_the_saved_data():
    check_page("rlcpr")
