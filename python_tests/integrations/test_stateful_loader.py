"""RetentionSampler under torchdata's loader, which applies a loaded state at its next iteration."""

from itertools import islice

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from ..test_sampler import epoch, sampler


def loader_for(workers, drop_last, **options):
    return StatefulDataLoader(
        range(10), 4, sampler=sampler(**options), num_workers=workers, drop_last=drop_last
    )


def drawn(batches):
    return torch.cat(list(batches)).tolist()


@pytest.mark.parametrize("advance", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_after_a_finished_epoch_comes_the_next(workers, drop_last, advance):
    first, second = (loader_for(workers, drop_last, advance_epochs=advance) for _ in range(2))
    size = 48 if drop_last else 50
    assert drawn(first) == epoch(0)[:size]
    second.load_state_dict(first.state_dict())
    if not advance:
        second.sampler.set_epoch(1)
    assert drawn(second) == epoch(1)[:size]


@pytest.mark.parametrize("workers", [0, 2])
def test_within_an_epoch(workers):
    first, second = (loader_for(workers, False, advance_epochs=True) for _ in range(2))
    seen = drawn(first) + drawn(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert seen + drawn(second) + drawn(second) == epoch(0) + epoch(1) + epoch(2)
