"""The model card names the method that trained the model."""

import pytest
import trl
from datasets import Dataset
from huggingface_hub import ModelCard

from tailrl_kernels.integrations.trl import RLCPRTrainer, TailRLTrainer

from ..lm import tiny
from ..test_docstrings import check_documented


def card_of(trainer):
    trainer.create_model_card()
    card = ModelCard.load(f"{trainer.args.output_dir}/README.md")
    (sentence,) = (line for line in card.text.splitlines() if "model was trained with" in line)
    assert set(trainer.model.model_tags) <= set(card.data.tags)
    return sentence, set(trainer.model.model_tags) - {"trl"}, card.text


def build(kind, folder, **options):
    config = trl.GRPOConfig(
        str(folder), use_cpu=True, bf16=False, report_to="none", steps_per_generation=2
    )
    rows = Dataset.from_dict({"prompt": ["1?"] * 8, "answer": ["1"] * 8})
    return kind(tiny.model(), lambda **_: [], config, rows, None, tiny.tokenizer(), **options)


@pytest.mark.parametrize(
    ("kind", "options", "words", "tags"),
    [
        (TailRLTrainer, {}, "with TailRL advantages (`scale_by_group_size=True`)", {"tailrl"}),
        (
            TailRLTrainer,
            {"estimator": "pkpo", "estimator_options": {"k": 4}, "rlcpr": {"strength": 0.5}},
            "with RLCPR's length penalty (`strength=0.5, tie_tolerance=0.09`) and PKPO advantages",
            {"pkpo", "rlcpr"},
        ),
        (TailRLTrainer, {"estimator": "best_of(4)"}, "with `best_of(4)` advantages", set()),
        (
            RLCPRTrainer,
            {"marker": tiny.MARKER, "score": "closed"},
            "RLCPR's probability reward (`score='closed'`), entropy sampler, length penalty (`tie",
            {"tailrl", "rlcpr"},
        ),
        (
            RLCPRTrainer,
            {"marker": tiny.MARKER, "rlcpr": False, "retention": False, "estimator": "rloo"},
            "with RLCPR's probability reward (`score='joint'`) and RLOO advantages, from",
            {"rloo", "rlcpr"},
        ),
    ],
)
def test_the_card_and_the_tags(tmp_path, kind, options, words, tags):
    sentence, found, text = card_of(build(kind, tmp_path, **options))
    assert words in sentence
    assert "in the loop of GRPO, a method introduced in [DeepSeekMath" in sentence
    assert found == {"grpo", "tailrl_kernels", *tags}
    assert text.count("Cite ") == 1  # TRL alone.


def test_trls_own_trainer_keeps_its_card(tmp_path):
    build(TailRLTrainer, tmp_path)
    sentence, tags, _ = card_of(build(trl.GRPOTrainer, tmp_path))
    assert ("trained with GRPO, a method" in sentence, tags) == (True, {"grpo"})


@pytest.mark.parametrize("kind", [TailRLTrainer, RLCPRTrainer])
def test_help_has_each_argument(kind):
    check_documented(kind)
