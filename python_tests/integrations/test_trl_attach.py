"""`attach`, on TRL's own trainer and on other people's. It is run under each release of TRL."""

import importlib
import json
from decimal import Decimal
from itertools import combinations
from statistics import fmean
from unittest import mock

import pytest
import torch
import trl
from huggingface_hub import ModelCard
from transformers import Trainer

from tailrl_kernels import lm
from tailrl_kernels.__main__ import main
from tailrl_kernels._reward_log import FILE
from tailrl_kernels.evaluation import read_log
from tailrl_kernels.integrations._trl import releases
from tailrl_kernels.integrations.trl import RLCPRTrainer, TailRLConfig, TailRLTrainer, attach

from .. import exact
from ..lm import families, tiny
from ..processes import python
from ..test_docstrings import check_documented
from .attached import SETTINGS, SIZE, SUMS, build, check_one_step, groups_of, score, weights_of
from .attached import tailrl as tailrl_formula

pytestmark = pytest.mark.trl_range

STEP = "_generate_and_score_completions"
ONE_MICRO_BATCH = {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 1}


def logged_batches(folder):
    lines = map(json.loads, filter(None, (folder / FILE).read_text().splitlines()))
    return [line for line in lines if "split" in line]


def test_one_steps_gradient(tmp_path):
    check_one_step(attach(build(tmp_path)))


def test_tailrl_trainer_has_the_same(tmp_path):
    check_one_step(build(tmp_path, kind=TailRLTrainer))


def test_the_gradient_with_a_length_penalty(tmp_path):
    def penalized(rewards, lengths):
        low, spread = min(lengths), max(max(lengths) - min(lengths), 1)
        pairs = zip(rewards, lengths, strict=True)
        return exact.rloo_advantage([r - Decimal(n - low) / spread for r, n in pairs])

    always = {"length_threshold": 0, "range_threshold": 1}
    trainer = attach(build(tmp_path, {"max_completion_length": 30}), "rloo", rlcpr=always)
    check_one_step(trainer, penalized)
    assert trainer.state.log_history[0]["rlcpr/mean_penalty"] > 0.1


@pytest.mark.filterwarnings("error:.*was trained with")
def test_a_resumed_run_reaches_the_same_weights_and_log(tmp_path):
    config = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    unbroken = attach(build(tmp_path / "a", config))
    unbroken.train()
    resumed = attach(build(tmp_path / "b", config))
    resumed.train(str(tmp_path / "a/checkpoint-1"))
    assert weights_of(resumed.model).equal(weights_of(unbroken.model))
    assert read_log(tmp_path / "b").rewards.tolist() == [
        score(ids) for _, _, completions in unbroken.batches for ids in completions
    ]
    rows = [numbers[::SIZE] for numbers, _, _ in unbroken.batches]
    assert [line["rows"] for line in logged_batches(tmp_path / "a")] == rows
    with pytest.warns(UserWarning, match="trained with estimator"):
        attach(build(tmp_path / "a", {"max_steps": 4}), "rloo").train(True)


def test_an_evaluation(tmp_path):
    trainer = attach(build(tmp_path))
    metrics = trainer.evaluate()
    groups = [[*map(score, ids)] for _, _, batch in trainer.batches for ids in groups_of(batch)]
    for k in (1, 2, 4):
        best = fmean(max(drawn) for group in groups for drawn in combinations(group, k))
        assert metrics[f"eval_tailrl/best_of_{k}"] == pytest.approx(best)
    (line,) = logged_batches(tmp_path)
    rows = [row for numbers, _, _ in trainer.batches for row in numbers[::SIZE]]
    assert (line["split"], line["rows"], line["rewards"]) == ("eval", rows, groups)
    assert trainer.train().global_step == 1


def test_an_evaluation_batch_that_splits_a_group(tmp_path):
    with pytest.raises(ValueError, match="6 rollouts, which are no whole groups of 4"):
        attach(build(tmp_path, {"per_device_eval_batch_size": 6})).evaluate()


def test_native_trains_exactly_as_trl_does_and_logs(tmp_path):
    plain = build(tmp_path / "plain")
    plain.train()
    logged = attach(build(tmp_path / "logged"), "native")
    logged.train()
    assert weights_of(logged.model).equal(weights_of(plain.model))
    first = logged.state.log_history[0]
    assert first["tailrl/best_of_1"] == pytest.approx(first["reward"])
    assert not (tmp_path / "plain" / FILE).exists()


def test_the_format_reward_sees_a_thinking_block_that_the_prompt_opened(tmp_path, monkeypatch):
    tokenizer = families.tokenizer()
    model = families.model(tokenizer)
    replies = [tokenizer.encode(text) for text in ("so so \\boxed{7}", "so</think>\\boxed{7}")]

    def generate(input_ids, *_, **__):
        width = max(map(len, replies)) + 1
        rows = [ids + [tokenizer.eos_token_id] * (width - len(ids)) for ids in replies * 4]
        return torch.cat([input_ids, torch.tensor(rows)], 1)

    monkeypatch.setattr(model, "generate", generate)
    rows = SUMS.map(lambda _: {"prompt": "Q\n<think>"}).select(range(2))
    config = trl.GRPOConfig(str(tmp_path), **SETTINGS)
    trainer = trl.GRPOTrainer(model, lm.format_reward, config, rows, rows, tokenizer)
    attach(trainer).evaluate()
    assert logged_batches(tmp_path)[0]["rewards"] == [[0, 1, 0, 1]] * 2


def test_the_model_card(tmp_path):
    trainer = attach(build(tmp_path))
    trainer.create_model_card()
    card = ModelCard.load(tmp_path / "README.md")
    assert {"tailrl", "tailrl_kernels"} <= set(card.data.tags) & set(trainer.model.model_tags)
    assert ("trained with TailRL" in card.text) == releases.trl_is_at_least("0.24")


class Helpful(trl.GRPOTrainer):
    """Overrides each hooked method, as the authors of other trainers do, with names like ours."""

    _monitor = _pipeline = _batch = _settings = "its own"

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self.seen = batch["advantages"].tolist()
        return {key: x.flip(0) if x.dim() else x for key, x in batch.items() if torch.is_tensor(x)}

    def _calculate_rewards(self, inputs, prompts, completions, completion_ids_list):
        return super()._calculate_rewards(inputs, prompts, completions, completion_ids_list) ** 2

    def compute_loss(self, model, inputs, *arguments, **keywords):
        return super().compute_loss(model, dict(inputs), *arguments, **keywords)


def of_squares(rewards, lengths):
    return tailrl_formula([Decimal(r) ** 2 for r in rewards], lengths)


@pytest.mark.parametrize("kind", [Helpful, type("Both", (Helpful, TailRLTrainer), {})])
def test_a_subclass_sees_our_advantages_and_its_rewards_count(tmp_path, kind):
    trainer = build(tmp_path, kind=kind)
    check_one_step(attach(trainer) if kind is Helpful else trainer, of_squares)
    groups = groups_of([*map(score, trainer.batches[0][2])])
    expected = [float(x) for group in groups for x in of_squares(group, None)]
    assert trainer.seen == pytest.approx(expected, abs=1e-6)
    assert (type(trainer).__name__, trainer._monitor) == (kind.__name__, "its own")
    assert isinstance(trainer, kind)


def log_chances(model, inputs):
    tokens = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    logits = model(tokens).logits[:, inputs["prompt_ids"].shape[1] - 1 : -1]
    chosen = logits.log_softmax(-1).gather(2, inputs["completion_ids"][..., None])[..., 0]
    return (chosen * inputs["completion_mask"]).sum(1)


class OwnLoss(trl.GRPOTrainer):
    def compute_loss(self, model, inputs, **_):
        return -inputs["advantages"] @ log_chances(model, inputs) / inputs["num_items_in_batch"]


def test_a_subclass_with_a_loss_of_its_own(tmp_path):
    check_one_step(attach(build(tmp_path, ONE_MICRO_BATCH, OwnLoss)))


class OwnStep(trl.GRPOTrainer):
    """As a subclass with its own copy of TRL's step."""

    _generate_and_score_completions = trl.GRPOTrainer._generate_and_score_completions


class OwnBatches(trl.GRPOTrainer):
    """As an asynchronous trainer, whose batches come from a queue."""

    def _prepare_inputs(self, inputs):
        return trl.GRPOTrainer._generate_and_score_completions(self, inputs)


class NormalizesAgain(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        batch["advantages"] /= batch["advantages"].std()
        return batch


class MisalignsRows(trl.GRPOTrainer):
    def _prepare_inputs(self, inputs):
        batch = super()._prepare_inputs(inputs)
        return batch | {"advantages": batch["advantages"].roll(1)}


class ChangesInTheLoss(trl.GRPOTrainer):
    def compute_loss(self, model, inputs, **keywords):
        changed = {**inputs, "advantages": inputs["advantages"].sign()}
        return super().compute_loss(model, changed, **keywords)


class ChangesBelowTheLoss(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, {**inputs, "advantages": inputs["advantages"].sign()})


class IgnoresThem(trl.GRPOTrainer):
    def compute_loss(self, model, inputs, **_):
        return -log_chances(model, inputs).mean()


class IgnoresThemBelowTheLoss(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return -log_chances(model, inputs).mean()


class OwnTrainingStep(trl.GRPOTrainer):
    def training_step(self, model, inputs, *_):
        loss = -log_chances(model.train(), self._prepare_inputs(inputs)).mean()
        loss.backward()
        return loss.detach()


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (OwnStep, "from elsewhere than GRPOTrainer's own step"),
        (OwnBatches, "from elsewhere than GRPOTrainer's own step"),
        (NormalizesAgain, "were changed on their way"),
        (MisalignsRows, "were changed on their way"),
        (ChangesInTheLoss, "were changed on their way"),
        (ChangesBelowTheLoss, "were changed on their way"),
        (IgnoresThem, "has not read the advantages"),
        (IgnoresThemBelowTheLoss, "has not read the advantages"),
        (OwnTrainingStep, "has not read the advantages"),
    ],
)
def test_a_subclass_that_goes_round_the_hooks_is_refused_before_any_update(tmp_path, kind, cause):
    trainer = attach(build(tmp_path, kind=kind))
    with pytest.raises(RuntimeError, match=f"{kind.__name__} goes round the hooks.*{cause}"):
        trainer.train()
    assert weights_of(trainer.model).equal(weights_of(tiny.model()))


@pytest.mark.parametrize("kind", [trl.GRPOTrainer, Helpful, OwnLoss])
def test_wrappers_that_were_set_on_the_instance_still_run(tmp_path, kind):
    trainer = build(tmp_path, ONE_MICRO_BATCH | {"save_strategy": "steps"}, kind)
    names = [STEP, "_calculate_rewards", "compute_loss", "training_step", "_save_checkpoint"]
    wrappers = {name: mock.Mock(wraps=getattr(trainer, name)) for name in names}
    vars(trainer).update(wrappers)
    check_one_step(attach(trainer), of_squares if kind is Helpful else tailrl_formula)
    assert [wrapper.call_count for wrapper in wrappers.values()] == [1] * len(names)
    assert (tmp_path / "checkpoint-1/tailrl_kernels.json").exists()


def test_wrappers_that_go_round_the_hooks_are_refused(tmp_path):
    def backwards(batch):
        return {key: x.flip(0) if x.dim() else x for key, x in batch.items()}

    reordered = build(tmp_path)
    step = getattr(reordered, STEP)
    setattr(reordered, STEP, lambda inputs: backwards(step(inputs)))
    with pytest.raises(RuntimeError, match="would get each other's advantages"):
        attach(reordered).train()
    for name in ("compute_loss", "_compute_loss"):
        blind = build(tmp_path)
        setattr(blind, name, lambda model, inputs, **_: log_chances(model, inputs).mean())
        with pytest.raises(RuntimeError, match="has not read the advantages"):
            attach(blind).train()


def test_a_native_run_may_change_its_advantages_but_must_be_logged(tmp_path):
    assert attach(build(tmp_path, kind=NormalizesAgain), "native").train().global_step == 1
    with pytest.raises(RuntimeError, match="OwnStep goes round the hooks"):
        attach(build(tmp_path, kind=OwnStep), "native").train()


def test_attaching_twice_or_late(tmp_path):
    for trainer in (attach(build(tmp_path)), build(tmp_path, kind=TailRLTrainer)):
        with pytest.raises(ValueError, match="already attached"):
            attach(trainer, "rloo")
    trained = build(tmp_path)
    trained.train()
    with pytest.raises(ValueError, match="has begun to train"):
        attach(trained)

    def attaches(**_):
        attach(training)

    training = build(tmp_path, functions=[attaches])
    with pytest.raises(ValueError, match="has begun to train"):
        training.train()


def test_a_refused_trainer_can_be_attached_to_again(tmp_path):
    trainer = build(tmp_path)
    with pytest.raises(ValueError, match="needs groups of 5"):
        attach(trainer, "best_of(4)")
    assert (type(trainer), trainer.model.model_tags) == (trl.GRPOTrainer, ["trl", "grpo"])
    check_one_step(attach(trainer))


def test_what_cannot_be_attached_to(tmp_path):
    config = trl.RLOOConfig(str(tmp_path), beta=0.0, use_cpu=True, bf16=False, report_to="none")
    rloo = trl.RLOOTrainer(tiny.model(), len, config, SUMS, None, tiny.tokenizer())
    for other in (rloo, trl.GRPOTrainer, Trainer(tiny.model(), config)):
        with pytest.raises(TypeError, match="takes an instance of TRL's GRPOTrainer"):
            attach(other)
    shared = build(tmp_path)
    shared.args.context_parallel_size = 2
    with pytest.raises(ValueError, match=r"context parallelism.*context_parallel_size=2"):
        attach(shared)
    native = build(tmp_path)
    native.args = TailRLConfig(str(tmp_path), estimator="native", **SETTINGS)
    with pytest.raises(ValueError, match="'native' on the config, but 'tailrl' as a keyword"):
        attach(native)


@pytest.mark.parametrize("first", ["unsloth", "tailrl_kernels"])
def test_a_class_that_is_rebuilt_and_rebound_as_by_unsloth(tmp_path, first):
    python("-m", "python_tests.integrations.rebuilt_trl", tmp_path, first, TRITON_INTERPRET="1")


def test_a_feature_that_a_release_cannot_carry_is_refused_by_name(tmp_path, monkeypatch, capsys):
    package = importlib.import_module("tailrl_kernels.integrations.trl")
    if releases.trl_is_at_least("0.26"):
        monkeypatch.setattr(trl, "__version__", "0.22.2")
    with pytest.raises(RuntimeError, match=r"RLCPRTrainer needs TRL 0\.26 or later, since"):
        RLCPRTrainer(tiny.model())
    with pytest.raises(RuntimeError, match=r"AsyncTailRLTrainer needs TRL 1\.20 or later, since"):
        package.AsyncTailRLTrainer  # noqa: B018
    with pytest.raises(SystemExit):
        main(["train", "--config", "run.yaml"])
    assert "this command needs TRL 1.15 or later, since" in capsys.readouterr().err
    trainer = build(tmp_path)
    monkeypatch.setattr(trl, "__version__", "0.21.0")
    with pytest.raises(RuntimeError, match=r"too old. It supports trl>=0\.22\.2"):
        attach(trainer)


def test_help_has_each_argument():
    check_documented(attach)
