"""TRL's asynchronous trainer and its rollout loop are built and score a group. No vLLM runs."""

import asyncio
import pickle
import queue
import re
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from datasets import Dataset
from trl import AsyncGRPOConfig
from trl.trainer import async_grpo_trainer as theirs

from tailrl_kernels.evaluation import read_log
from tailrl_kernels.integrations.trl import AsyncTailRLTrainer

from ..lm import tiny
from ..test_docstrings import check_documented
from .test_trl_card import card_of


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(theirs, "get_peak_flops_per_device", lambda *_: None)
    for client in ("AsyncVLLMClient", "WeightTransferClient"):
        monkeypatch.setattr(theirs, client, mock.MagicMock())


def reward(completion_ids, **_):
    return [ids[0] if ids[0] < 9 else None for ids in completion_ids]


def one(completion_ids, **_):
    return [1.0] * len(completion_ids)


def trainer_for(folder, rewards=reward, **options):
    args = AsyncGRPOConfig(
        str(folder), num_generations=5, use_cpu=True, bf16=False, report_to="none"
    )
    prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": "1?"}]] * 8})
    return AsyncTailRLTrainer(tiny.model(), rewards, args, prompts, tiny.tokenizer(), **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [-7, -17 / 3, 0, -5 / 3, 43 / 3]),
        ({"estimator": "order_statistic(2, 3)"}, [-4, -4, 0, 4, 4]),
        ({"estimator": "reinforce", "rewards": [reward, one]}, [-2.2, -1.2, -2.2, 0.8, 4.8]),
        (
            {"estimator": "order_statistic(2, 3)", "estimator_options": {"batch_scale": True}},
            [-1, -1, 0, 1, 1],
        ),
    ],
)
def test_its_samples_carry_our_advantages(tmp_path, options, expected):
    worker = trainer_for(tmp_path, **options).rollout_worker
    loop_cls, given = pickle.loads(pickle.dumps((worker._loop_cls, worker._loop_kwargs)))
    shared = dict.fromkeys(
        ("model_version_value", "token_allowance", "heartbeat_value"), SimpleNamespace(value=0)
    )
    queues = dict.fromkeys(
        ("rollout_buffer", "exception_info_queue", "metrics_queue"), queue.Queue()
    )
    loop = loop_cls(**given, **shared, **queues, failed_event=None)
    ids, none = [[0], [1], [9], [3], [7]], [None] * 5
    # TRL's record of a sequence differs between releases. These are the fields of all of them.
    fields = {"completion_mask": [1], "old_log_probs": [0.0], "sampling_mask": [[]]}
    fields |= {"sampler_logprobs": [{}], "sampler_ids": np.zeros((1, 1)), "rollout_id": None}
    sequences = [[SimpleNamespace(input_ids=row, **fields)] for row in ids]
    group = theirs.RolloutGroup(
        none, {}, none, ids, sequences, [0] * 5, [0] * 5, 0, 0, 0, none, none
    )
    samples = asyncio.run(loop._score_group(group))
    assert [sample.advantage for sample in samples] == pytest.approx(expected)
    assert any(
        "tailrl/best_of_4" in pushed
        for pushed in queues["metrics_queue"].queue
        if isinstance(pushed, dict)
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*for want of a reward")
        logged = read_log(tmp_path, reward="reward").rewards.tolist()
    assert logged == ([0, 1, 0, 3, 7] if "rewards" in options else [0, 1, 3, 7])


def test_bad_settings_raise_before_the_loop_starts(tmp_path):
    with pytest.raises(ValueError, match="needs groups of 6, but num_generations is 5"):
        trainer_for(tmp_path, estimator="best_of(5)")


def test_the_model_card_and_help(tmp_path):
    sentence, tags, _ = card_of(trainer_for(tmp_path))
    assert re.search("with TailRL advantages.* in the loop of AsyncGRPO", sentence)
    assert tags == {"async-grpo", "tailrl_kernels", "tailrl"}
    check_documented(AsyncTailRLTrainer)
