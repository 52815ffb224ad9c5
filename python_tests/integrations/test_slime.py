"""slime is not on PyPI, so its samples and its logger are stand-ins with the same fields."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import tailrl_kernels as tk
from tailrl_kernels.integrations.slime import advantages


@dataclass
class Sample:
    group_index: int | None
    reward: object
    effective_response_length: int = 3
    rollout_id: int | None = None
    remove_sample: bool = False

    def get_reward_value(self, args):
        return self.reward[args.reward_key] if args.reward_key else self.reward


class Manager:
    rollout_id = 7

    def _post_process_rewards(self, samples, **settings):
        args = {"reward_key": None, "advantage_estimator": "grpo", "n_samples_per_prompt": 4}
        args["calculate_per_token_loss"] = True
        return advantages(SimpleNamespace(**args | settings), samples)


run = Manager()._post_process_rewards


@pytest.fixture(autouse=True)
def logged(monkeypatch):
    seen = {}
    logger = SimpleNamespace(log=lambda args, metrics, step_key: seen.update(metrics))
    steps = SimpleNamespace(compute_rollout_step=lambda args, rollout_id: rollout_id)
    monkeypatch.setitem(sys.modules, "slime.utils.logging_utils", logger)
    monkeypatch.setitem(sys.modules, "slime.utils.metric_utils", steps)
    return seen


def test_uneven_groups_in_any_order(logged):
    samples = [Sample(5, 0.0), Sample(2, 0.5), Sample(5, 3.0), Sample(2, 0.5), Sample(5, 1.0)]
    assert run(samples) == ([0, 0.5, 3, 0.5, 1], pytest.approx([-3, 0, 4.5, 0, -1.5]))
    assert (logged["rollout/step"], logged["rollout/tailrl/no_signal_share"]) == (7, 0.5)


@pytest.mark.parametrize(("reward", "settings"), [(1.0, {}), (1 / 3, {"rollout_reward": "sum"})])
def test_a_rollout_of_several_samples_counts_once(reward, settings):
    samples = [Sample(0, reward, rollout_id=1)] * 3 + [Sample(0, 0.0)] * 3
    assert run(samples, tailrl=settings)[1] == pytest.approx([3] * 3 + [-1] * 3)


def test_two_agents_of_a_rollout_count_in_no_order():
    agents, other = [Sample(0, 1.0, rollout_id=1), Sample(0, 0.0, rollout_id=1)], Sample(0, 0.0)
    for order in (agents, agents[::-1]):
        with pytest.raises(ValueError, match=r"different rewards.*tailrl\.rollout_reward"):
            run([*order, other])
        assert run([*order, other], tailrl={"rollout_reward": "mean"})[1] == [0.5, 0.5, -0.5]
    assert run([*agents[::-1], other], tailrl={"rollout_reward": "last"})[1] == [1, 1, -1]


def test_both_of_slimes_losses_give_each_token_the_same_weight():
    """The best answer is long and in two samples, the safe one short, and one sample is removed."""
    samples = [Sample(0, 1.0, 60, 1), Sample(0, 1.0, 40, 1), Sample(0, 0.5, 10), Sample(0, 0.0, 30)]
    samples += [Sample(1, 0.25, 7), Sample(1, 0.0, 50, remove_sample=True)]
    rollout_tokens = [100, 100, 10, 30, 7]
    by_token = [a / 147 for a in run(samples)[1][:5]]
    by_rollout = run(samples, calculate_per_token_loss=False)[1]
    assert [a / n / 5 for a, n in zip(by_rollout, rollout_tokens, strict=False)] == pytest.approx(
        by_token
    )


def test_a_baseline_and_a_users_own_loss_get_no_correction():
    samples, per_sample = (
        [Sample(0, 1.0, 9), Sample(0, 0.0, 1)],
        {"calculate_per_token_loss": False},
    )
    assert run(samples, tailrl={"estimator": "reinforce"}, **per_sample)[1] == [0.5, -0.5]
    with pytest.warns(UserWarning, match="must not divide a sample's loss by its own length"):
        assert run(samples, custom_pg_loss_reducer_function_path="f", **per_sample)[1] == [1, -1]


def test_an_entropy_term_is_told_its_weight():
    samples = [Sample(group, reward) for group in (0, 1) for reward in (0.3, 0.4)]
    on = {"grpo_std_normalization": True, "entropy_coef": 0.01}
    with pytest.warns(UserWarning, match=r"--entropy-coef weighs 7\.07 times.*batch_scale") as said:
        run(samples, **on), run(samples[:2] * 3, **on)
    assert len(said) == 1
    scaled = run(samples, tailrl={"estimator_options": {"batch_scale": True}}, **on)
    assert scaled[1] == pytest.approx([-1, 1] * 2)


def test_by_default_a_clear_lead_is_not_penalised():
    samples = [Sample(0, 0.0, 1), Sample(0, 1.0, 2), Sample(1, 0.1, 100), Sample(1, 0.8, 101)]
    assert run(samples, tailrl={"rlcpr": True})[1][3] == pytest.approx(0.7)
    assert run(samples, tailrl={"rlcpr": {"tie_tolerance": None}})[1][3] == pytest.approx(-0.3)


def test_the_gate_with_one_key_as_the_posterior(logged):
    samples = [
        Sample(0, {"p": 0.5, "total": 2.0}, 4),
        *[Sample(0, {"p": 0.6, "total": 2.5}, 3, 9)] * 2,
    ]
    gate = {"rlcpr": {"length_threshold": 3, "range_threshold": 0.2}, "rlcpr_posterior": "p"}
    assert run(samples, reward_key="total", tailrl=gate)[1] == pytest.approx([0.5, -0.5, -0.5])
    assert logged["rollout/rlcpr/gated_share"] == 1


def test_an_objective_from_its_text():
    samples = [Sample(0, reward) for reward in (0.0, 1.0, 3.0, 7.0)]
    got = run(samples, tailrl={"estimator": "order_statistic(2, 3)"})[1]
    assert got == pytest.approx([-4, -4, 4, 4])


def power(survivors, n, exponent=1.0):
    return survivors**-exponent


def by_ids(rewards, group_ids, mask):
    return 2 * tk.reinforce_advantage(rewards, group_ids=group_ids, mask=mask)


@pytest.mark.parametrize(
    ("estimator", "options", "expected"),
    [
        (f"{__name__}.power", {}, [-3, -1.5, 4.5]),
        (
            f"{__name__}:power",
            {"exponent": 0, "scale_by_group_size": False},
            [-4 / 3, -1 / 3, 5 / 3],
        ),
        (f"{__name__}.by_ids", {}, [-8 / 3, -2 / 3, 10 / 3]),
        ("rloo", {}, [-2, -0.5, 2.5]),
    ],
)
def test_every_kind_of_estimator(estimator, options, expected):
    settings = {"estimator": estimator, "estimator_options": options}
    assert run([Sample(0, r) for r in (0.0, 1.0, 3.0)], tailrl=settings)[1] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"tailrl": {"estimater": "grpo"}}, ValueError, "Did you mean 'estimator'"),
        ({"tail_rl": {"estimator": "grpo"}}, ValueError, "Did you mean 'tailrl'"),
        ({"rlcpr": True}, ValueError, "Did you mean 'tailrl.rlcpr'"),
        ({"n_samples_per_prompt": 1}, ValueError, "--n-samples-per-prompt is 1"),
        ({"tailrl": {"rlcpr": True}, "rollout_batch_size": 1}, ValueError, "--rollout-batch-size"),
        ({"tailrl": {"estimator": "no.such.thing"}}, ValueError, "could not be imported"),
        ({"tailrl": {"estimator": "math.exp"}}, TypeError, "must be a function weights"),
        ({"tailrl": {"rlcpr": True}}, ValueError, "got 2. .* tailrl.rlcpr_posterior"),
        ({"advantage_estimator": "ppo"}, ValueError, "--advantage-estimator must be one of"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        run([Sample(0, 0.0), Sample(0, 2.0)], **settings)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([(0, 0.1, 3), (0, 0.2, 4)], "one group.* --rollout-batch-size"),
        ([(0, 0.1, 9), (0, 0.2, 9), (1, 0.1, 9), (1, 0.5, 2)], "as long as the longest"),
        ([(g, 0.5, 2 + g + i) for g in range(3) for i in range(2)], "range threshold is 0"),
    ],
)
def test_a_penalty_that_cannot_apply_warns_once_and_changes_nothing(rows, cause):
    samples = [Sample(*row) for row in rows]
    with pytest.warns(
        UserWarning, match=f"can apply no length penalty to this batch: .*{cause}"
    ) as caught:
        results = [run(samples, tailrl={"rlcpr": True}) for _ in range(2)]
    assert len(caught) == 1
    assert results == [run(samples)] * 2


@pytest.mark.parametrize(
    ("groups", "layout"), [([0, 1, 0, 1], {}), ([0, 0, 0, 1], {"offsets", "max_group_size"})]
)
def test_adapters_use_the_cheapest_layout(groups, layout):
    def estimator(rewards, *, mask, **named):
        assert set(named) == set(layout)
        assert rewards.shape == ((4,) if layout else (2, 2))
        return torch.ones_like(rewards)

    assert run([Sample(g, 0.0) for g in groups], tailrl={"estimator": estimator})[1] == [1] * 4


def test_pass_at_k_counts_the_groups_that_are_large_enough(logged):
    run([Sample(0, reward) for reward in (1, 0, 0, 0)] + [Sample(1, 1), Sample(1, 1)])
    names = [f"rollout/tailrl/{kind}_of_{k}" for kind in ("best", "worst") for k in (1, 2, 4)]
    assert [logged[name] for name in names] == pytest.approx([5 / 8, 3 / 4, 1, 5 / 8, 1 / 2, 0])
