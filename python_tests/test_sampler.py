import json
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import tailrl_kernels as tk

ENTROPIES = torch.arange(10.0).flip(0)


def sampler(num_samples=50, **options):
    return tk.RetentionSampler(ENTROPIES, num_samples, **options)


def test_draws_follow_the_retention_probabilities():
    draws = 200_000
    counts = torch.tensor(list(sampler(draws))).bincount()
    expected = torch.tensor([0.3] * 3 + [0.7] * 3 + [1.0] * 4) / 7 * draws
    assert ((counts - expected) ** 2 / expected).sum() < 27.9  # Chi-squared, 9 degrees, p = 0.001.


def test_a_filter_rate_of_one_is_never_drawn():
    assert set(sampler(1000, filter_rates=(1, 0, 1))) == {3, 4, 5}


def test_unbiased_past_two_to_the_24_prompts():
    size, draws = 2**24 + 2**23, 300_000
    entropies = (torch.arange(size, dtype=torch.int32) % 3).to(torch.uint8)
    drawn = torch.tensor(list(tk.RetentionSampler(entropies, draws, quantiles=(0.3, 0.6))))
    # A float32 sum would starve late prompts, and float32 uniforms would skip some residues.
    cells = (drawn % 3) * 96 + drawn // (size // 12) * 8 + drawn // 3 % 8
    expected = torch.tensor([1.0, 0.7, 0.3]).repeat_interleave(96) / 2 / 96 * draws
    assert ((cells.bincount() - expected) ** 2 / expected).sum() < 367  # 287 degrees, p = 0.001.
    assert drawn.max() > size - 1000


def test_the_stream_depends_on_seed_and_epoch_alone():
    first, other = sampler(advance_epochs=False), sampler(seed=1)
    stream = list(first)
    assert list(first) == list(sampler()) == stream != list(other)
    first.set_epoch(1)
    assert list(first) not in (stream, list(other))


@pytest.mark.parametrize("num_samples", [0, 2, 50, 70_001])
def test_ranks_share_one_stream(num_samples):
    stream = list(sampler(num_samples))
    for rank in range(3):
        share = sampler(num_samples, rank=rank, world_size=3, drop_last=False)
        assert list(share) == stream[rank::3]
        assert len(share) == len(stream[rank::3])
        even = sampler(num_samples, rank=rank, world_size=3)
        assert list(even) == stream[rank::3][: num_samples // 3]


def test_resumes_on_any_rank_and_world_size():
    saver, whole = sampler(seed=5, rank=1, world_size=2), sampler(seed=5, advance_epochs=False)
    saver.set_epoch(3)
    whole.set_epoch(3)
    list(islice(saver, 7))
    resumed = sampler(rank=2, world_size=3, advance_epochs=False)
    resumed.load_state_dict(json.loads(json.dumps(saver.state_dict())))
    resumed.set_epoch(3)
    assert resumed.state_dict() == saver.state_dict()
    assert list(resumed) == list(whole)[14 + 2 :: 3]
    assert list(resumed) == list(whole)[2::3]


@pytest.mark.parametrize("position", [1, 2, 3])
def test_drop_last_keeps_the_shares_even_after_resuming_at_another_world_size(position):
    saver, stream = sampler(), list(sampler())
    list(islice(saver, position))
    for rank in range(3):
        resumed = sampler(rank=rank, world_size=3, drop_last=True)
        resumed.load_state_dict(saver.state_dict())
        assert list(resumed) == stream[position + rank :: 3][: (50 - position) // 3]


def test_resumes_twice_in_a_data_loader_with_workers():
    stream, seen, state = list(sampler()), [], None
    for batches in (3, 2, None):
        resumed = sampler()
        if state:
            resumed.load_state_dict(state)
        loader = DataLoader(range(10), batch_size=4, sampler=resumed, num_workers=2, timeout=120)
        trained = torch.cat(list(islice(loader, batches))).tolist()
        state = resumed.state_dict(consumed=len(trained))
        seen += trained
    assert seen == stream


def test_a_version_1_state_resumes_its_stream():
    """Saved states must keep their meaning, so these values may never change."""
    state = {
        "version": 1,
        "seed": 7,
        "epoch": 2,
        "position": 42,
        "num_samples": 50,
        "distribution": "8eb82d323744088e97fec128f214a1bc94a41773b87324bba963919c7c56c7de",
    }
    resumed = sampler()
    resumed.load_state_dict(state)
    assert list(resumed) == [0, 8, 8, 6, 6, 1, 4, 7]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "state has version 2"),
        ({"num_samples": 9}, "state has num_samples=9"),
        ({"distribution": ""}, "other entropy bins or filter_rates"),
        ({"position": 51}, "must be at most 50"),
    ],
)
def test_a_state_that_does_not_fit(change, message):
    with pytest.raises(ValueError, match=message):
        sampler().load_state_dict(sampler().state_dict() | change)


@pytest.mark.parametrize(
    ("entropies", "options", "message"),
    [
        (ENTROPIES, {"rank": 2, "world_size": 2}, "rank must be at most 1"),
        (ENTROPIES, {"seed": -1}, "seed must be at least 0"),
        (ENTROPIES, {"filter_rates": (1, 1, 1)}, "weight of 0"),
        (-ENTROPIES, {}, "entropies has a bad value at position 0"),
        (ENTROPIES[:0], {}, "at least one prompt"),
    ],
)
def test_bad_arguments(entropies, options, message):
    with pytest.raises(ValueError, match=message):
        tk.RetentionSampler(entropies, 5, **options)


def epoch(number, **options):
    fixed = sampler(**options)
    fixed.set_epoch(number)
    return list(fixed)


def test_by_default_every_prompt_is_met_and_all_ranks_take_equally_many_steps():
    draws = tk.RetentionSampler(torch.rand(1000), 1000)
    assert len({prompt for _ in range(30) for prompt in draws}) == 1000
    ranks = [sampler(1001, rank=rank, world_size=8) for rank in range(8)]
    assert {len(list(own)) for own in ranks} == {*map(len, ranks)} == {125}


def test_a_loop_that_stops_each_pass_early_still_moves_on():
    unsteered, steered = sampler(), sampler()
    assert [list(islice(unsteered, 9)) for _ in range(3)] == [epoch(i)[:9] for i in range(3)]
    steered.set_epoch(4)
    next(iter(steered))  # A look at the first batch.
    assert list(steered) == epoch(4)


def test_advance_epochs():
    share = {"rank": 2, "world_size": 3}
    advancing = sampler(advance_epochs=True, **share)
    assert [list(advancing) for _ in range(3)] == [epoch(i, **share) for i in range(3)]
    resumed = sampler(advance_epochs=True, **share)
    resumed.load_state_dict(advancing.state_dict())
    assert list(resumed) == epoch(3, **share)
    resumed.set_epoch(7)
    assert [list(resumed), list(resumed)] == [epoch(7, **share), epoch(8, **share)]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("saver", range(3))
def test_all_ranks_resume_in_one_epoch_whichever_saved_at_its_end(saver, drop_last):
    def ranks():
        return [sampler(10, rank=r, world_size=3, drop_last=drop_last) for r in range(3)]

    finished = ranks()[saver]
    list(finished)
    for rank, resumed in enumerate(ranks()):
        resumed.load_state_dict(finished.state_dict())
        assert list(resumed) == epoch(
            1, num_samples=10, rank=rank, world_size=3, drop_last=drop_last
        )
