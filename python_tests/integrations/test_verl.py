"""Against the real verl, which finds the estimators through its entry point."""

from decimal import Decimal

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl import DataProto
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.trainer.ppo.v1 import trainer_base

import _tailrl_verl_plugin as plugin
import tailrl_kernels as tk
from tailrl_kernels.integrations._verl.batch import Step, current_step

from .. import exact
from ..processes import python

# The very name that verl's default trainer calls.
multi_trajectory = trainer_base.compute_advantage_for_multi_trajectories
TOKENS = 12
RAGGED = {"a_1": [0.9, 0.1, 0.4, 0.4], "b": [1.0, 0.0], "10": [0.25, 0.5, 0.0]}
FORMULAS = {
    "tailrl": lambda r: exact.tailrl_advantage(r, scale_by_group_size=True),
    "pkpo": lambda r: exact.pkpo_advantage(r, 2, scale_by_group_size=True),
    "maxrl": exact.maxrl_advantage,
}


def check(rows, name, config=None, multi=True, tolerance=0, **options):
    """Rows are (key, reward, length, expected advantage). They are padded and shuffled."""
    rows = [*rows, ("pad_0_0", 0.0, 0, 0.0)]
    keys, rewards, lengths, expected = zip(
        *(rows[i] for i in torch.randperm(len(rows))), strict=True
    )
    mask = (torch.arange(TOKENS) < torch.tensor(lengths)[:, None]).long()
    is_last = torch.arange(TOKENS) == torch.tensor(lengths)[:, None] - 1
    data = DataProto.from_dict(
        {"token_level_rewards": is_last * torch.tensor(rewards)[:, None], "response_mask": mask},
        {"uid": np.array([key.rsplit("_", 2)[0] for key in keys], dtype=object)},
    )
    config = OmegaConf.create(config) if isinstance(config, dict) else config
    scores = data.batch["token_level_rewards"].clone()
    if multi:
        data = multi_trajectory(
            data, batch_keys=list(keys), adv_estimator=name, config=config, **options
        )
    else:
        data = compute_advantage(data, adv_estimator=name, config=config)
    assert torch.equal(data.batch["token_level_rewards"], scores)
    for field in ("advantages", "returns"):
        wanted = torch.tensor(expected)[:, None] * mask  # verl's own GRPO adds 1e-6 to the std.
        torch.testing.assert_close(data.batch[field], wanted, rtol=1e-6, atol=1e-7 + tolerance)


def ragged_rows(formula):
    return [
        (f"{uid}_{i}_0", reward, 2 + i, float(advantage))
        for uid, rewards in RAGGED.items()
        for i, (reward, advantage) in enumerate(
            zip(rewards, formula([Decimal(r) for r in rewards]), strict=True)
        )
    ]


@pytest.mark.filterwarnings("error:groups with fewer")
@pytest.mark.parametrize("multi", [False, True])
@pytest.mark.parametrize("name", FORMULAS)
def test_shuffled_ragged_and_padded_rows(name, multi):
    check(ragged_rows(FORMULAS[name]), name, {"pkpo": {"k": 2}} if name == "pkpo" else {}, multi)


def test_options_come_from_the_config():
    config = {"tailrl": {"scale_by_group_size": False, "center": False}}
    check(ragged_rows(lambda r: exact.tailrl_advantage(r, center=False)), "tailrl", config)
    check(ragged_rows(FORMULAS["tailrl"]), "tailrl", AlgoConfig(adv_estimator="tailrl"))


def test_a_rollout_of_several_rows_counts_once():
    winner = [("g_0_2", 0.0, 3, 0.75), ("g_0_9", 0.0, 4, 0.75), ("g_0_10", 1.0, 2, 0.75)]
    losers = [(f"g_{i}_0", 0.0, 5, -0.25) for i in (1, 2, 3)]
    check(winner + losers, "tailrl", {"tailrl": {"scale_by_group_size": False}})


def test_a_final_row_without_tokens_still_gives_its_advantage():
    check([("g_0_0", 0.0, 3, -1.0), ("g_0_1", 0.0, 0, -1.0), ("g_1_0", 1.0, 2, 1.0)], "tailrl")


def test_other_estimators_are_left_to_verl():
    rows = [("g_0_0", 1.0, 2, 0.5 / (0.5**0.5 + 1e-6)), ("g_1_0", 0.0, 3, -0.5 / (0.5**0.5 + 1e-6))]
    check(rows, "grpo")


def test_rlcpr_adds_up_a_rollouts_rows_and_ignores_padding():
    # Lengths 1, 2 and 6, 4 + 4 have a median of 4; the second rollout of b loses 0.5.
    rows = [("a_0_0", 0.0, 1, -1.0), ("a_1_0", 1.0, 2, 1.0), ("b_0_0", 0.5, 6, 0.25)]
    rows += [("b_1_0", 0.0, 4, -0.25), ("b_1_1", 0.75, 4, -0.25)]
    check(rows, "tailrl", {"rlcpr": {"strength": 0.5, "tie_tolerance": None}})


def test_by_default_a_clear_lead_is_not_penalised():
    rows = [("a_0_0", 0.0, 1, -1.0), ("a_1_0", 1.0, 2, 1.0)]
    check(
        [*rows, ("b_0_0", 0.125, 5, -0.625), ("b_1_0", 0.75, 6, 0.625)], "tailrl", {"rlcpr": True}
    )


def test_padding_does_not_count_in_the_diagnostics():
    token = current_step.set(step := Step())
    try:
        check([("a_0_0", 0.0, 1, -1.0), ("a_1_0", 1.0, 2, 1.0)], "tailrl")
    finally:
        current_step.reset(token)
    assert (step.metrics["tailrl/no_signal_share"], step.metrics["tailrl/advantage_rms"]) == (0, 1)


def test_a_group_smaller_than_k_gets_zero_and_a_warning():
    rows = [("a_0_0", 1.0, 2, 2.0), ("a_1_0", 0.0, 2, 0.0), ("b_0_0", 1.0, 2, 0.0)]
    with pytest.warns(UserWarning, match="fewer than k=2"):
        check(rows, "pkpo", {"pkpo": {"k": 2}})


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("tailrl", {"tailrl": {"centre": False}}, "tailrl has no option 'centre'"),
        ("grpo", {"rlcpr_scoer": "joint"}, "Did you mean 'rlcpr_score'"),
        ("grpo", {"rlcpr_samplr": True}, "Did you mean 'rlcpr_sampler'"),
        ("tailrl", {"rlcpr_posterier": "policy"}, "Did you mean 'rlcpr_posterior'"),
        ("grpo", {"rlpcr": True}, "Did you mean 'rlcpr'"),
        ("tailrl", {"rlcpr": True, "rlcpr_baseline": True}, "rlcpr_baseline needs .*=policy"),
        ("grpo", {"tailrl": {"center": False}}, "needs algorithm.adv_estimator=tailrl"),
        ("grpo", {"estimator_options": {"eps": 1}}, "needs an estimator of tailrl_kernels"),
        ("pkpo", {"pkpo": {"k": 2}, "estimator_options": {"k": 1}}, "differ in k"),
        ("gdpo", {"rlcpr": True}, "gdpo reads rewards of its own"),
        ("pkpo", {}, "pkpo needs the option k"),
        ("pkpo", {"pkpo": {"k": 5}}, "no group has that many rollouts"),
        ("tailrl", {"rlcpr": True, "use_kl_in_reward": True}, "use_kl_in_reward must be off"),
        ("tailrl", {"rlcpr": True, "rollout_correction": {"rollout_rs": "token_k1"}}, "rollout_rs"),
    ],
)
def test_bad_settings(name, config, message):
    with pytest.raises(ValueError, match=message):
        check(ragged_rows(FORMULAS["tailrl"]), name, config)


def test_a_broken_install_gives_a_clear_error():
    code = """
import sys
sys.modules["tailrl_kernels._C"] = None
from verl.trainer.ppo.core_algos import get_adv_estimator_fn
get_adv_estimator_fn("tailrl")(token_level_rewards=None, response_mask=None)
"""
    last_line = python("-c", code, check=False).stderr.strip().splitlines()[-1]
    assert "adv_estimator=tailrl comes from tailrl_kernels, which failed to import" in last_line
    assert "the compiled part of tailrl_kernels did not load" in last_line


def test_every_estimator_of_the_library_has_its_name_in_verl():
    assert set(plugin._NEW_TO_VERL) <= set(tk.ESTIMATORS) <= set(ADV_ESTIMATOR_REGISTRY)


@pytest.mark.parametrize("multi", [False, True])
def test_an_objective_from_its_text(multi):
    rows = ragged_rows(lambda r: [len(r) * a for a in exact.left_out(r, 1, max)])
    check(rows, "0.5 * best_of(1) + worst_of(k=1) / 2", {}, multi)


def test_gdpos_keys_are_not_ignored_silently():
    with pytest.warns(UserWarning, match="gdpo_reward_keys has no effect on tailrl"):
        check(ragged_rows(FORMULAS["tailrl"]), "tailrl", {"gdpo_reward_keys": ["a"]})


def ones(survivors, n):
    return survivors * 0 + 1


@pytest.mark.parametrize("multi", [False, True])
def test_a_users_own_estimator_by_its_import_path(multi):
    config = {"estimator_options": {"scale_by_group_size": False}}
    check(ragged_rows(exact.reinforce_advantage), f"{__name__}.ones", config, multi)


@pytest.mark.parametrize("multi", [False, True])
@pytest.mark.parametrize(
    ("name", "size"), [("grpo", 0.5**0.5), ("grpo_vectorized", 0.5**0.5), ("rloo", 0.75)]
)
def test_the_gate_reaches_verls_own_estimators(name, size, multi):
    rows = [
        ("a_0_0", 0.5, 1, 0.0),
        ("a_1_0", 0.5, 2, 0.0),
        ("b_0_0", 0.5, 6, size),
        ("b_1_0", 0.75, 8, -size),
    ]
    config = {"rlcpr": {"range_threshold": 0.5}}
    check(rows, name, config, multi, tolerance=1e-5)


@pytest.mark.parametrize(("weight", "second"), [(None, -0.5), (0.25, 0.0), (2, 3.5)])
def test_the_reward_functions_score_is_added_to_the_posterior_by_its_weight(weight, second):
    batch = {
        "token_level_rewards": torch.tensor([[0.0], [2.0]]),
        "response_mask": torch.ones(2, 1),
        "index": ["a", "a"],
        "config": {"rlcpr_posterior": "policy", "rlcpr_reward_weight": weight},
    }
    token = current_step.set(Step(posteriors=torch.tensor([0.75, 0.25])))
    try:
        advantages, _ = ADV_ESTIMATOR_REGISTRY["tailrl"](**batch)
    finally:
        current_step.reset(token)
    assert advantages.flatten().tolist() == [-second, second]


def test_a_row_copied_as_padding_counts_once():
    rows = [("a_0_0", 0.5, 6, -0.25), ("a_1_0", 0.75, 6, 0.25), ("a_1_0", 0.75, 6, 0.25)]
    check(rows, "tailrl", {"rlcpr": {"length_threshold": 0, "range_threshold": 1}})


def test_groups_that_all_lost_a_rollout_get_zero_and_a_warning():
    rows = [(f"{uid}_{i}_0", float(i), 2, 0.0) for uid in "ab" for i in range(3)]
    with pytest.warns(UserWarning, match="fewer than k=4"):
        check(rows, "pkpo", {"pkpo": {"k": 4}}, num_repeat=4)


def test_settings_that_train_on_nonsense_warn():
    with pytest.raises(ValueError, match=r"actor_rollout_ref\.rollout\.n is 1"):
        check([("a_0_0", 1.0, 2, 0.0), ("b_0_0", 0.0, 2, 0.0)], "tailrl")
    rows = [("a_0_0", 0.0, 2, -1.0), ("a_1_0", 1.0, 2, 1.0)]
    with pytest.warns(UserWarning, match="filter_groups drops groups"):
        check(rows, "tailrl", {"rlcpr": True, "filter_groups": {"enable": True}})
    with pytest.warns(UserWarning, match="maxrl needs .* algorithm.use_kl_in_reward"):
        check(rows, "maxrl", {"use_kl_in_reward": True})
    with pytest.raises(ValueError, match=r"adv_estimator=maxrl .* algorithm\.use_kl_in_reward"):
        check([("a_0_0", -0.1, 2, 0.0), *rows[1:]], "maxrl", {"use_kl_in_reward": True})
    with pytest.raises(ValueError, match=r"algorithm\.rlcpr_posterior=policy"):
        check([("a_0_0", 2.0, 2, 0.0), *rows[1:]], "tailrl", {"rlcpr": True})
    for name in ("rlcpr_posterior", "rlcpr_sampler"):
        with pytest.raises(RuntimeError, match=f"{name}.* needs trainer.use_v1=True"):
            check(rows, "grpo", {name: "policy" if "posterior" in name else True}, multi=False)


def test_rejection_sampling_in_bypass_mode_edits_no_mask():
    correction = {"rollout_rs": "token_k1", "bypass_mode": True}
    check(
        [("a_0_0", 0.0, 2, -1.0), ("a_1_0", 1.0, 2, 1.0)],
        "tailrl",
        {"rlcpr": True, "rollout_correction": correction},
    )


def test_an_external_module_that_imports_the_trainer_first():
    code = f"""
import verl
from {__name__} import check
winner = [(f"g_0_{{i}}", 1.0, 3, 3.0) for i in range(3)]
check(winner + [(f"g_{{i}}_0", 0.0, 5, -1.0) for i in (1, 2, 3)], "tailrl")
"""
    assert (
        python("-c", code, VERL_USE_EXTERNAL_MODULES="verl.trainer.ppo.v1.trainer_base").returncode
        == 0
    )


def test_a_release_without_the_hooks_names_the_supported_range(monkeypatch):
    monkeypatch.setattr(plugin, "_moved_hooks", ["PPOTrainer._compute_advantage"])
    with pytest.raises(RuntimeError, match=r"lacks PPOTrainer.* verl>=0\.9,<0\.10"):
        check(ragged_rows(FORMULAS["tailrl"]), "tailrl")


def test_an_untested_release_warns_on_the_plug_ins_path(monkeypatch):
    monkeypatch.setattr("tailrl_kernels.integrations._versions.installed", lambda _: "0.10.0")
    with pytest.warns(UserWarning, match="does not support verl 0.10.0"):
        check(ragged_rows(FORMULAS["tailrl"]), "tailrl")


def test_a_baseline_keeps_verls_advantages_and_logs_pass_at_k():
    rewards, step = torch.tensor([[1.0], [0], [0], [0]]), Step()

    def advantages(**settings):
        tensors = {"token_level_rewards": rewards, "response_mask": torch.ones(4, 1)}
        data = DataProto.from_dict(tensors, {"uid": np.array(["a"] * 4, object)})
        return compute_advantage(data, "grpo", config=OmegaConf.create(settings)).batch[
            "advantages"
        ]

    token = current_step.set(step)
    try:
        assert advantages(tailrl_metrics=True).equal(advantages())
    finally:
        current_step.reset(token)
    assert [step.metrics[f"tailrl/best_of_{k}"] for k in (1, 2, 4)] == [0.25, 0.5, 1]


def test_a_larger_group_of_padding_sets_no_k():
    token = current_step.set(step := Step())
    rows = [(f"a_{i}_0", 1.0, 1, 0.0) for i in range(3)]
    try:
        check(rows + [(f"pad_{i}_0", 0.0, 0, 0.0) for i in range(1, 6)], "tailrl")
    finally:
        current_step.reset(token)
    assert [name[-1] for name in step.metrics if "best_of" in name] == list("123")
