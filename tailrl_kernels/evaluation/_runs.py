"""One run's sampled rewards, by problem."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core import arguments as check
from .._core import bad_values
from .._core.types import Layout
from .._ops.measures import best_of_k
from .._pipeline.batch import Batch
from .._pipeline.grouping import Grouping
from . import _inputs


def _check_dense(name: str, values: Tensor) -> None:
    """Refuses rewards without ids or offsets that are not ``[problems, samples]``."""
    if values.dim() == 1 and len(values):
        raise ValueError(
            f"{name} is one flat column, so nothing tells its problems apart. Pass each sample's "
            "problem as group_ids, or a row for each problem"
        )
    if values.dim() > 2:
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, not [problems, samples]. For "
            "[seeds, problems, samples] pass seeds=True; drop a last dimension of 1"
        )


def _grouping(values: Tensor, layout: Layout) -> Grouping:
    """Returns the grouping of a checked layout. Groups by id are in the order of the sorted ids."""
    if layout.group_ids is not None:
        return Grouping.of_numbers(layout.group_ids.unique(return_inverse=True)[1].numpy())
    if layout.offsets is not None:
        return Grouping.of_sizes(layout.offsets.diff().numpy())
    return Grouping.of_sizes(np.full(values.shape[:-1].numel(), values.shape[-1]))


def _problems(given: _inputs.Samples, grouping: Grouping) -> list[Any] | None:
    """Returns the id of each group, or None if the problems are known only by their positions."""
    if given.labels is None:
        return given.ids
    firsts = grouping.sizes.cumsum(0) - grouping.sizes
    firsts = firsts if grouping.order is None else grouping.order[firsts]
    if isinstance(given.labels, Tensor):
        return given.labels.cpu().numpy()[firsts.numpy()].tolist()
    return [given.labels[first] for first in firsts.tolist()]


class Run:
    """One run's checked rewards.

    Attributes:
        batch: A group for each problem, with float64 rewards. Its `problems` are the sorted ids.
        sizes: ``[problems]``, how many samples of each count.
        used: ``[problems]``, whether each is measured. `pair` narrows it.
        is_numbered: Whether the problems came with pandas' default index, which may stand for ids.
        is_boolean: Whether the rewards came as True and False.
    """

    def __init__(
        self,
        name: str,
        rewards: Any,
        offsets: Any,
        group_ids: Any,
        mask: Any,
        max_group_size: int | None = None,
        validate: bool = True,
    ) -> None:
        given = _inputs.read(name, rewards, offsets, group_ids, mask)
        values = check.values(name, given.rewards)
        if given.offsets is None and given.labels is None:
            _check_dense(name, values)
        self.name = name
        self.is_numbered = given.is_numbered
        self.is_boolean = values.dtype is torch.bool
        self._validate = check.flag("validate", validate)
        values = values.cpu().double()

        # Check the layout and the rewards while positions are still the caller's.
        labels: Any = given.labels
        if isinstance(labels, list) and labels and isinstance(labels[0], tuple):
            ranks = {label: i for i, label in enumerate(sorted(set(labels)))}
            labels = [ranks[label] for label in labels]
        offsets, labels, mask = (
            x.cpu() if isinstance(x, Tensor) else x for x in (given.offsets, labels, given.mask)
        )
        layout = check.layout(values, offsets, labels, mask, max_group_size)
        fault = bad_values.layout_fault(layout, values.numel())
        if fault:
            is_by_id = isinstance(fault, bad_values.GroupError)
            raise fault.in_terms_of(given.labels) if is_by_id else fault  # type: ignore[attr-defined]
        if validate:
            bad_values.check_domain(bad_values.Domain(name, values), mask)

        flat_mask = None if mask is None else mask.reshape(-1)
        batch = Batch.of_rollouts(_grouping(values, layout), values.reshape(-1), mask=flat_mask)
        self.batch = batch._replace(problems=_problems(given, batch.grouping))
        self.sizes = batch.sizes()
        self.used = self.sizes > 0
        if not self.used.any():
            raise ValueError(f"{name} has no problems with a sample")

    @property
    def fewest(self) -> int:
        """The fewest samples that a measured problem has."""
        return int(self.sizes[self.used].min())

    @property
    def ids(self) -> Sequence[Any] | None:
        """The distinct ids, in the order of the scores."""
        return self.batch.problems

    def _problem(self, flags: Tensor) -> str:
        """Names the first flagged problem, for a message."""
        at: Any = bad_values.first_of(flags)
        return f"problem {at}" if self.ids is None else f"the problem {self.ids[at]!r}"

    def report_unused(self, where: str) -> None:
        """Warns of the problems that are left out for want of a sample."""
        count = int((~self.used).sum())
        if count:
            warnings.warn(
                f"{count} of {self.used.numel()} problems have no sample in {where}, and are left "
                f"out. The first is {self._problem(~self.used)}",
                stacklevel=3,
            )

    @cached_property
    def extremes(self) -> tuple[float, float, bool]:
        """The lowest and highest reward, and whether every reward is one of the two."""
        rewards, mask = self.batch.rewards, self.batch.mask
        kept = rewards if mask is None else rewards[mask]
        low, high = kept.min().item(), kept.max().item()
        return low, high, bool(((kept == low) | (kept == high)).all())

    def scores(self, ks: Sequence[int]) -> Tensor:
        """Returns Best-of-k as ``[problems, ks]``, for the problems that are used."""
        if max(ks) > self.fewest and self._validate:
            short = self.used & (self.sizes < max(ks))
            raise ValueError(
                f"k is {max(ks)}, but {self._problem(short)} has only {int(self.sizes[short][0])} "
                f"sample(s) in {self.name}"
            )
        groups = self.batch.grouping.keywords(self.batch.mask)
        return best_of_k(self.batch.rewards, ks, **groups, validate=False)[self.used]


class Runs:
    """The seeds of one set-up, on the same problems."""

    def __init__(self, name: str, seeds: Any, per_run: tuple[Any, ...], *others: Any) -> None:
        """`per_run` is the rewards, offsets, ids and mask."""
        self._means: dict[int, float] = {}
        if not check.flag("seeds", seeds):
            self.each = [Run(name, *per_run, *others)]
            return
        if isinstance(per_run[0], Mapping) or not len(per_run[0]):
            raise TypeError(f"with seeds=True, {name} must list at least one run")
        count = len(per_run[0])
        if any(given is not None and len(given) != count for given in per_run):
            raise ValueError(
                "with seeds=True, offsets, ids and masks must have an entry for each seed"
            )
        columns = ([None] * count if given is None else given for given in per_run)
        self.each = [Run(name, *arguments, *others) for arguments in zip(*columns, strict=True)]

    @property
    def fewest(self) -> int:
        """The fewest samples that a measured problem has in any seed."""
        return min(run.fewest for run in self.each)

    def scores(self, ks: Sequence[int]) -> Tensor:
        """Returns Best-of-k as ``[seeds, problems, ks]``."""
        scores = torch.stack([run.scores(ks) for run in self.each])
        self._means.update(zip(ks, scores.mean(0).mean(0).tolist(), strict=True))
        return scores

    def means(self, ks: Tensor) -> Tensor:
        """Returns the mean Best-of-k over the seeds and the problems. No k is computed twice."""
        missing = sorted(set(ks.tolist()) - self._means.keys())
        if missing:
            self.scores(missing)
        return ks.new_tensor([self._means[k] for k in ks.tolist()], dtype=torch.float64)

    def samples_to_reach(self, levels: Tensor) -> Tensor:
        """Returns the least k whose mean is at each level, by bisection; inf if there is none."""
        # Equal means that were summed differently still count as equal.
        levels = levels - 1e-12 * max(abs(x) for run in self.each for x in run.extremes[:2])
        below = torch.zeros_like(levels, dtype=torch.int64)
        enough = torch.full_like(below, self.fewest + 1)
        while (enough - below > 1).any():
            middle = ((below + enough) // 2).clamp(min=1)
            reached = self.means(middle) >= levels
            below, enough = below.where(reached, middle), middle.where(reached, enough)
        return enough.double().masked_fill(enough > self.fewest, torch.inf)


def pair(runs: Sequence[Run]) -> None:
    """Checks that runs have the same problems, and keeps those that all have samples of."""
    if any(run.ids is not None for run in runs):
        for run in (run for run in runs if run.is_numbered):
            run.batch = run.batch._replace(problems=range(len(run.sizes)))
    for other in runs[1:]:
        _check_pair(runs[0], other)
    used = torch.stack([run.used for run in runs]).all(0)
    if not used.any():
        raise ValueError("no problem has samples in both runs")
    for run in runs:
        run.used = used


def _check_pair(run: Run, other: Run) -> None:
    """Raises unless two runs have the same problems."""
    if (run.ids is None) != (other.ids is None):
        raise ValueError(
            "one run has ids and the other has none: pass both group_ids and other_group_ids, or "
            "two dictionaries, or no ids at all"
        )
    if run.ids is not None and other.ids is not None:
        for first, second in ((run, other), (other, run)):
            missing = set(first.ids or ()) - set(second.ids or ())
            if missing:
                raise ValueError(
                    f"the runs must have the same problems, but {len(missing)} of those in "
                    f"{first.name} are not in {second.name}, such as {min(missing)!r:.80}"
                )
    elif run.sizes.shape != other.sizes.shape:
        raise ValueError(
            f"the runs must have the same problems, but rewards has {tuple(run.sizes.shape)} and "
            f"other has {tuple(other.sizes.shape)}"
        )
