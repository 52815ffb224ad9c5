"""Against the real verl, which finds the estimators through its entry point."""

from decimal import Decimal

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl import DataProto
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo.ray_trainer import compute_advantage
from verl.trainer.ppo.v1 import trainer_base

from .. import exact
from ..batches import assert_close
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


def check(rows, name, config=None, multi=True):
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
    if multi:
        data = multi_trajectory(data, batch_keys=list(keys), adv_estimator=name, config=config)
    else:
        data = compute_advantage(data, adv_estimator=name, config=config)
    for field in ("advantages", "returns"):
        assert_close(data.batch[field], torch.tensor(expected)[:, None] * mask)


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
    check(ragged_rows(FORMULAS[name]), name, {"pkpo": {"k": 2}}, multi)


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
    check(rows, "tailrl", {"rlcpr": {"strength": 0.5}})


def test_a_group_smaller_than_k_gets_zero_and_a_warning():
    rows = [("a_0_0", 1.0, 2, 2.0), ("a_1_0", 0.0, 2, 0.0), ("b_0_0", 1.0, 2, 0.0)]
    with pytest.warns(UserWarning, match="fewer than k=2"):
        check(rows, "pkpo", {"pkpo": {"k": 2}})


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("tailrl", {"tailrl": {"centre": False}}, "tailrl has no option 'centre'"),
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
