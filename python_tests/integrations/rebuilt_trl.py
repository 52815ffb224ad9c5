"""Trains with a GRPOTrainer that is rebuilt and rebound in the manner of Unsloth 2026.10.

Unsloth itself needs a GPU. Run with a folder, and with the package that is to be imported first.
"""

import functools
import importlib
import inspect
import sys
from pathlib import Path
from types import MethodType

import pytest
import trl
from trl.trainer import grpo_trainer

from .attached import SETTINGS, SUMS, build, check_one_step, weights_of


def rebuild_and_rebind():
    """The new class does not derive from TRL's, and its wrappers do not go through `super()`."""
    original = trl.GRPOTrainer
    assert "self.num_generations" in inspect.getsource(original.__init__)  # Unsloth edits it.
    source = inspect.getsource(original).replace("class GRPOTrainer", "class _UnslothGRPOTrainer")
    names = dict(vars(grpo_trainer))
    exec(source, names)
    copy = names["_UnslothGRPOTrainer"]

    def passing_on(method):
        return lambda self, *arguments, **keywords: method(self, *arguments, **keywords)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.losses += 1
        return copy._compute_loss(self, model, inputs)

    def __init__(self, model, reward_funcs, args=None, **keywords):
        copy.__init__(self, model=model, reward_funcs=reward_funcs, args=args, **keywords)
        self.losses = 0
        self.train = MethodType(passing_on(type(self).train), self)

    def step(self, inputs, original=copy._generate_and_score_completions):
        batch = original(self, inputs)
        self.model.train()  # Also in an evaluation.
        return batch

    copy.compute_loss = compute_loss
    copy._generate_and_score_completions = step
    wrapped = ("train", "training_step", "_generate_and_score_completions")
    methods = {name: passing_on(getattr(copy, name)) for name in wrapped}
    initializer = functools.wraps(copy.__init__)(__init__)
    rebuilt = type("UnslothGRPOTrainer", (copy,), methods | {"__init__": initializer})
    config = type("GRPOConfig", (trl.GRPOConfig,), {"__module__": trl.GRPOConfig.__module__})
    for module in (trl, trl.trainer, grpo_trainer):
        module.GRPOTrainer = rebuilt
    for module in (trl, trl.trainer, grpo_trainer, sys.modules[config.__module__]):
        module.GRPOConfig = config


def main(folder, first):
    original = trl.GRPOTrainer
    if first == "unsloth":
        rebuild_and_rebind()
    ours = importlib.import_module("tailrl_kernels.integrations.trl")
    if first != "unsloth":
        rebuild_and_rebind()

    trainer = ours.attach(build(folder / "attached"))
    check_one_step(trainer)
    assert trainer.losses == 2
    assert "eval_tailrl/best_of_4" in trainer.evaluate()
    check_one_step(ours.attach(build(folder / "original", kind=original)))

    saving = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    unbroken = ours.attach(build(folder / "run", saving))
    unbroken.train()
    resumed = ours.attach(build(folder / "resumed", saving), estimator_options={"center": True})
    with pytest.warns(UserWarning, match="was trained with estimator_options"):
        resumed.train(resume_from_checkpoint=str(folder / "run/checkpoint-1"))
    assert weights_of(resumed.model).equal(weights_of(unbroken.model))

    if first == "unsloth":
        derived = build(folder / "derived", kind=ours.TailRLTrainer)
        check_one_step(derived)
        assert derived.losses == 2
    else:
        with pytest.raises(RuntimeError, match=r"has become UnslothGRPOTrainer.*attach"):
            build(folder / "derived", kind=ours.TailRLTrainer)
    config = ours.TailRLConfig(str(folder), estimator="tailrl", **SETTINGS)
    given = {"train_dataset": SUMS, "processing_class": trainer.processing_class}
    with pytest.raises(TypeError, match="would train plain GRPO"):
        trl.GRPOTrainer(trainer.model, len, config, **given)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
