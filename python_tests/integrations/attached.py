"""A tiny run of any GRPOTrainer, and what TailRL must make of it. It works under every release."""

from decimal import Decimal

import torch
import trl
from datasets import Dataset

from .. import exact
from ..lm import tiny

SIZE = 4
RATE = 0.5
SUMS = Dataset.from_dict({"prompt": [f"{i}+1?" for i in range(8)], "number": range(8)})
SETTINGS = {
    "per_device_train_batch_size": 6,
    "per_device_eval_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "num_generations": SIZE,
    "max_completion_length": 12,
    "max_steps": 1,
    "logging_steps": 1,
    # With these, a step moves the weights by the rate times the gradient.
    "optim": "sgd",
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "gradient_checkpointing": False,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}


def score(ids):
    return sum(ids) % 16 / 16


def build(folder, config=None, kind=None, functions=(), **options):
    """Returns a trainer, whose `batches` get the rows, prompts and completions of each batch."""
    batches = []

    def reward(number, prompts, completion_ids, **_):
        batches.append((number, prompts, completion_ids))
        return [*map(score, completion_ids)]

    trainer = (kind or trl.GRPOTrainer)(
        model=tiny.model(),
        reward_funcs=[reward, *functions],
        args=trl.GRPOConfig(str(folder), **SETTINGS | (config or {})),
        train_dataset=SUMS,
        eval_dataset=SUMS.select(range(4)),
        processing_class=tiny.tokenizer(),
        **options,
    )
    trainer.batches = batches
    return trainer


def groups_of(values):
    return [values[start : start + SIZE] for start in range(0, len(values), SIZE)]


def tailrl(rewards, _):
    return exact.tailrl_advantage(rewards, scale_by_group_size=True)


def reference_gradient(batch, formula):
    """The policy gradient in float64, as a mean over the batch's tokens, a rollout at a time."""
    _, prompts, completions = batch
    rewards = [Decimal(score(ids)) for ids in completions]
    groups = zip(groups_of(rewards), groups_of([*map(len, completions)]), strict=True)
    advantages = [float(x) for group in groups for x in formula(*group)]
    model = tiny.model().double()
    for prompt, completion, advantage in zip(prompts, completions, advantages, strict=True):
        tokens = torch.tensor([tiny.ids(prompt) + completion])
        log_chances = model(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        total = log_chances[range(len(completion)), completion].sum()
        (-advantage * total / sum(map(len, completions))).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def weights_of(model):
    return torch.cat([parameter.detach().flatten().double() for parameter in model.parameters()])


def check_one_step(trainer, formula=tailrl):
    trainer.train()
    # transformers 5.3 has accelerate divide any trainer's loss by the accumulation steps.
    divisor = trainer.accelerator.gradient_accumulation_steps
    check_gradient(trainer.model, *trainer.batches, formula, rate=RATE / divisor)


def check_gradient(model, batch, formula, rate=RATE):
    """Compares the one step that a model has made with the reference. GRPO's is far from that."""
    gradient = (weights_of(tiny.model()) - weights_of(model)) / rate
    expected = reference_gradient(batch, formula)
    torch.testing.assert_close(gradient, expected, rtol=0, atol=1e-5 * expected.abs().max())
    under_grpo = reference_gradient(batch, lambda r, _: exact.grpo_advantage(r))
    assert (gradient - under_grpo).norm() > 0.1 * gradient.norm()
