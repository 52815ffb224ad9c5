"""RLCPR's penalties, for length and for a missing answer, as every adapter applies them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tailrl_kernels._pipeline.batch import Batch
from tailrl_kernels._pipeline.estimator import Estimator
from tailrl_kernels._pipeline.grouping import Grouping
from tailrl_kernels._pipeline.length_penalty import LengthPenalty
from tailrl_kernels._pipeline.metrics import answer_metrics
from tailrl_kernels._pipeline.pipeline import Pipeline
from tailrl_kernels._pipeline.settings import Names

NAMES = Names("estimator", "size")
ESTIMATORS = ["tailrl", "grpo", "rloo", "maxrl"]


def advantages(estimator, posteriors, rlcpr=False, format_weight=1.0, **columns):
    """Of one group. Wide groups of short rollouts beside it open the paper's gate for it."""
    others = {"answered": [True] * 2, "lengths": [1, 2], "log_chances": [-9.0, 0.0]}
    count = 2 * len(posteriors)
    ids = [-1] * len(posteriors) + [i // 2 for i in range(2 * count)]
    batch = Batch.of_rollouts(
        Grouping.of_ids(ids),
        torch.tensor([*posteriors, *[0.0, 1.0] * count]),
        **{name: torch.tensor([*x, *others[name] * count]) for name, x in columns.items()},
    )
    penalty = LengthPenalty.of(NAMES, rlcpr)
    pipeline = Pipeline(NAMES, Estimator.of(estimator, None), penalty, format_weight)
    return pipeline.advantages(batch)[0][: len(posteriors)]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_length_penalty_reverses_no_clear_ranking(estimator):
    def winner(posteriors, rlcpr):
        return advantages(estimator, posteriors, rlcpr, lengths=[101, 100]).argmax()

    assert winner([0.8, 0.1], True) == 0
    assert winner([0.8, 0.1], {"strength": 2.0}) == 0
    assert winner([0.8, 0.1], {"tie_tolerance": None}) == 1
    assert winner([0.81, 0.8], True) == 1


@pytest.mark.parametrize(("chances", "winner"), [([0.9, 0.1], 0), ([0.9, 0.88], 1)])
def test_one_wrong_token_of_twelve_is_no_tie(chances, winner):
    means = [(11 + chance) / 12 for chance in chances]
    columns = {"lengths": [101, 100], "log_chances": torch.tensor(chances).log().tolist()}
    assert advantages("tailrl", means, True, **columns).argmax() == winner


def test_posteriors_that_underflow_are_no_tie():
    columns = {"lengths": [101, 100], "log_chances": [-120.0, -150.0]}
    assert advantages("tailrl", [0.0, 0.0], True, **columns).tolist() == [0, 0]


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("answer", [True, False])
def test_answers_change_nothing_if_all_or_none_give_one(estimator, answer):
    posteriors = [3e-9, 1e-9, 2e-9, 1e-9]
    got = advantages(estimator, posteriors, answered=[answer] * 4)
    assert got.equal(advantages(estimator, posteriors))
    assert got.argmax() == 0
    assert got[0] > 0


def test_maxrl_keeps_its_weight_on_a_rare_success():
    posteriors = [0.8, 0.0, 0.0, 0.0]
    for answered in ([True] * 4, [True, True, False, False]):
        got = advantages("maxrl", posteriors, answered=answered)
        assert got.tolist() == pytest.approx([3, -1, -1, -1])


@given(
    st.sampled_from(ESTIMATORS),
    st.sampled_from([0.001, 0.5, 1.0]),
    st.lists(st.tuples(st.booleans(), st.integers(50, 60)), min_size=2, max_size=6),
    st.sampled_from([False, True, {"strength": 3.0}]),
    st.sampled_from([0.0, 0.25, 1.0]),
)
def test_not_answering_never_comes_out_ahead(estimator, posterior, rollouts, rlcpr, weight):
    answered, lengths = map(list, zip(*rollouts, strict=True))
    got = advantages(
        estimator, [posterior] * len(rollouts), rlcpr, weight, answered=answered, lengths=lengths
    )
    is_answered = torch.tensor(answered)
    assert (got[~is_answered, None] <= got[is_answered]).all()
    if weight and estimator != "maxrl":
        assert (got[~is_answered, None] < got[is_answered]).all()


def test_maxrl_gets_no_negative_reward_from_the_length_penalty():
    # The penalised rewards 0.5, 0 and -0.5 count as 1, 0.5 and 0.
    assert advantages("maxrl", [0.5] * 3, True, lengths=[50, 55, 60]).tolist() == [1, 0, -1]


def test_exact_matches_are_measured_without_the_padding():
    flags = {
        "mask": [1, 1, 1, 1, 0],
        "answered": [1, 1, 1, 0, 0],
        "exact_matches": [1, 0, 0, 0, 1],
    }
    columns = {name: torch.tensor(values).bool() for name, values in flags.items()}
    batch = Batch.of_rollouts(Grouping.of_ids("aabbp"), torch.zeros(5), **columns)
    assert answer_metrics(batch, "") == {
        "answered_share": 0.75,
        "exact_match": 0.25,
        "pass_at_1": 0.25,
        "pass_at_2": 0.5,
    }
