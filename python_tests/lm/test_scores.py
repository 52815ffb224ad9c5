from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import agreement
from examples.reasonings import scores
from tailrl_kernels import lm

from ..processes import on_ranks
from . import tiny
from .tiny import MARKER

PROMPTS = ["1+2?", "10+20?", "a?", "1+2?", "abc abc?"]
COMPLETIONS = ["a b", "[7] c [88] b", "", "cc [4", "b"]
ANSWERS = ["3", "30", "abc", "3", "12"]


def posteriors(model, prompts=PROMPTS, completions=COMPLETIONS, answers=ANSWERS, **options):
    return lm.answer_posteriors(
        model, tiny.tokenizer(), prompts, completions, answers, marker=MARKER, **options
    )


@pytest.mark.parametrize("batch_size", [1, 2, 8])
@pytest.mark.usefixtures("model_device")
def test_the_reference_replaces_a_marked_answer_or_is_appended(batch_size):
    model = tiny.model()
    before = ["1+2?a b=[", "10+20?[7] c [", "a?=[", "1+2?cc [4=[", "abc abc?b=["]
    expected = [tiny.probability(model, *pair) for pair in zip(before, ANSWERS, strict=True)]
    assert posteriors(model, batch_size=batch_size).tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.usefixtures("model_device")
def test_chats_and_padded_token_ids_give_what_text_gives():
    model = tiny.model()
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    padded = torch.tensor([[*tiny.ids(text), 1, *[0] * (20 - len(text))] for text in COMPLETIONS])
    expected = posteriors(model, [f"{prompt}:" for prompt in PROMPTS])
    assert posteriors(model, chats, padded, [3, 30, "abc", "3 ", 12]).equal(expected)


@pytest.mark.usefixtures("model_device")
def test_the_baseline_is_the_score_without_reasoning():
    model = tiny.model()
    closed = partial(posteriors, model, score="closed")
    expected = (closed() - closed(completions=[""] * 5)).clamp(min=0)
    assert expected.any()
    torch.testing.assert_close(closed(baseline=True), expected)


@pytest.mark.usefixtures("model_device")
def test_only_scored_positions_get_logits_and_modes_are_restored():
    model, made = tiny.model().train(), []
    model.model.norm.eval()
    model.lm_head.register_forward_hook(
        lambda head, _, logits: made.append((logits[..., 0].numel(), head.training))
    )
    assert not posteriors(model).requires_grad
    assert sum(count for count, _ in made) == len("".join(ANSWERS)) + len(ANSWERS)
    assert not any(training for _, training in made)
    assert (model.training, model.lm_head.training, model.model.norm.training) == (
        True,
        True,
        False,
    )


def plain_entropy(model, prompt, limit):
    tokens, entropies, depth = tiny.ids(f"{prompt}=["), [], 1
    while len(entropies) < limit:
        chances = (
            model(torch.tensor([tokens], device=tiny.DEVICE)).logits[0, -1].double().softmax(-1)
        )
        tokens.append(int(chances.argmax()))
        piece = tiny.PIECES[tokens[-1]]
        depth += (piece == "[") - (piece == "]")
        ends = depth == 0 or piece in ("<eos>", "<pad>")
        if not (ends and entropies):
            entropies.append(-(chances * chances.log()).sum().item())
        if ends:
            break
    return sum(entropies) / len(entropies)


def check_entropies(**options):
    model, prompts = tiny.model(), [f"{a}+{b}?" for a in (1, 22, 333) for b in "abc"]
    got = lm.direct_entropies(
        model, tiny.tokenizer(), prompts, marker=MARKER, max_new_tokens=6, **options
    )
    assert got.tolist() == pytest.approx([plain_entropy(model, p, 6) for p in prompts], rel=1e-4)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.usefixtures("model_device")
def test_entropies_however_they_are_batched(batch_size, capsys):
    check_entropies(batch_size=batch_size)
    assert "9/9" in capsys.readouterr().err


@pytest.mark.extended
def test_two_ranks_with_the_same_prompts_with_others_and_with_a_sharded_model():
    assert "5/5" in on_ranks(2, __name__).stderr


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"answers": ANSWERS[:2]}, ValueError, "answers must have 5 entries"),
        ({"answers": [" "] * 5}, ValueError, "answers has a blank entry"),
        ({"answers": [None] * 5}, TypeError, "each of answers must be text"),
        ({"answers": [float("nan")] * 5}, ValueError, "answers has a blank entry"),
        ({"answers": [True] * 5}, TypeError, "each of answers must be text"),
        ({"score": "sum"}, ValueError, "score must be one of mean, closed, joint"),
        ({"completions": [[2, -100]] * 5}, ValueError, "completions has the token id -100"),
        ({"prompts": "1+2?"}, TypeError, "prompts must be a sequence"),
        ({"completions": [[0.5]] * 5}, TypeError, "each of completions must be text or token ids"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        posteriors(tiny.model(), **arguments)


@pytest.fixture(scope="module")
def real():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(name)


@pytest.mark.extended
def test_a_real_model_scores_right_reasoning_highest(real):
    right, wrong, irrelevant = scores(*real)
    assert right >= max(0.4, 3 * wrong, 3 * irrelevant)


@pytest.mark.parametrize("style", agreement.SAMPLED_STYLES)
@pytest.mark.extended
def test_a_real_model_agrees_with_a_verifier(real, style):
    pairs = agreement.written_pairs(style)
    right, wrong = agreement.posteriors(*real, style, pairs).T
    assert len(pairs) == 40
    assert (right > wrong).float().mean() >= 0.95
    assert right.median() > 0.3 > 30 * wrong.median()


@pytest.mark.extended
def test_a_real_model_scores_each_form_of_a_reference_alike(real):
    forms = ["24", "$24$", "Four sixes make $\\boxed{24}$.", "4*6=<<4*6=24>>24\n#### 24", "024"]
    chat, reply = [{"role": "user", "content": "4 times 6?"}], "4 times 6 is 24. \\boxed{24} cm^2"
    found = lm.answer_posteriors(*real, [chat] * 5, [reply] * 5, forms)
    assert found.tolist() == [found[0].item()] * 5
    plain, wrong = lm.answer_posteriors(*real, [chat] * 2, [reply[:-5], reply], ["24", "37"])
    assert found[0] == pytest.approx(plain.item(), rel=1e-4)
    assert found[0] > 5 * wrong


def check_unequal_ranks(rank):
    prompts = [["1+2?"], ["a?", "10+20?", "3+4?", "abc abc?"]][rank]
    plain, sharded, tokenizer = tiny.model(), tiny.model(), tiny.tokenizer()
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    rows = prompts, ["a"] * len(prompts), ["12"] * len(prompts)
    torch.testing.assert_close(posteriors(sharded, *rows, batch_size=1), posteriors(plain, *rows))
    for model in (plain, sharded):
        got = lm.direct_entropies(model, tokenizer, prompts, marker=MARKER, progress=False)
        assert got.tolist() == pytest.approx([plain_entropy(plain, p, 16) for p in prompts], 1e-4)
        with pytest.raises(TypeError) if rank == 0 else nullcontext():
            lm.direct_entropies(model, tokenizer, [0.5] if rank == 0 else prompts, marker=MARKER)
    with pytest.raises(ValueError, match="blank") if rank == 0 else nullcontext():
        posteriors(sharded, ["a?"], ["a"], ["" if rank == 0 else "1"])


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    dist.all_gather_object = None  # Under NCCL it would use the current device.
    check_entropies()
    check_unequal_ranks(dist.get_rank())
    dist.destroy_process_group()
