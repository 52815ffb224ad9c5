"""Runs one of the docs' recipes against the real package, for `make test-manual`."""

import asyncio
import os
import re
import sys
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ..processes import ROOT

REWARDS, ADVANTAGES = [0.0, 1.0, 3.0], [-3, -1.5, 4.5]


def load(name):
    """Executes a recipe, and returns what it defines."""
    page, scope = (ROOT / "docs/trainers/others.md").read_text(), {}
    exec(re.search(rf'```python title="needs {name}"\n(.*?)```', page, re.DOTALL)[1], scope)
    return scope


def tinker_cookbook(recipe):
    import tinker
    from tinker_cookbook.completers import TokensWithLogprobs
    from tinker_cookbook.rl.types import Trajectory, TrajectoryGroup, Transition

    prompt, reply = tinker.ModelInput.from_ints([1, 2]), TokensWithLogprobs([3], [-1.0])
    trajectories = [Trajectory([Transition(prompt, reply, r, True)], prompt) for r in REWARDS]
    group = TrajectoryGroup(trajectories, [0.0] * 3, [{}] * 3)
    builder = SimpleNamespace(logging_tags=list)
    tokenizer = SimpleNamespace(decode=str)
    prepared = recipe["train"].prepare_minibatch([builder], [group], tokenizer, None, 0.0, 0.0)
    return [datum.loss_fn_inputs["advantages"].data[-1] for datum in asyncio.run(prepared)[0]]


def openpipe_art(recipe):
    import art
    from art.preprocessing.tokenize import tokenize_trajectory_groups
    from transformers import AutoTokenizer

    chat = [{"role": "user", "content": "3+4?"}, {"role": "assistant", "content": "7"}]
    group = art.TrajectoryGroup(
        [art.Trajectory(messages_and_choices=chat, reward=r) for r in REWARDS]
    )
    # ART marks replies with the last token of the vocabulary, and GPT-2's merges with no other.
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    rows = tokenize_trajectory_groups(
        tokenizer, recipe["with_advantages"]([group]), True, False, False
    )
    assert [trajectory.reward for trajectory in group] == REWARDS
    return [row.advantage for row in rows]


def ms_swift(recipe):
    trainer = object.__new__(recipe["GRPOTrainer"])
    vars(trainer).update(
        model=SimpleNamespace(training=True),
        num_generations=3,
        reward_weights=torch.ones(1),
        reward_func_names=["r"],
        advantage_estimator="grpo",
        scale_rewards="group",
        beta=0.0,
        loss_type="dapo",
        kl_in_reward=False,
        dynamic_num_samples=False,
        _metrics={"train": defaultdict(list)},
        _logs={"rewards": defaultdict(list)},
    )
    result = trainer._compute_advantages([], torch.tensor(REWARDS)[:, None], [])
    assert trainer._logs["rewards"]["r"] == REWARDS
    return result.tolist()


def flow_grpo(recipe):
    """Needs a clone of it on the path."""
    rewards = np.array([0, 5, 1, 5, 3.0])
    result = recipe["TailRLTracker"]().update(list("ababa"), rewards[:, None].repeat(2, 1))
    assert (recipe["TailRLTracker"]().update(list("ababa"), rewards) == result.T).all()
    return (result[::2, 0] * (31.5 / 5) ** 0.5).tolist()


if __name__ == "__main__":
    # Or ART's dependencies would fetch a price list, and report errors, over the network.
    os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", WANDB_ERROR_REPORTING="false")
    name = sys.argv[1]
    assert globals()[name.replace("-", "_")](load(name)) == pytest.approx(ADVANTAGES)
    print(f"The recipe for {name} gives TailRL's advantages.")
