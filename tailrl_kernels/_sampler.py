"""RLCPR's prompt sampler."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

from ._core import arguments as check
from ._core import forks
from ._core.bad_values import NOTHING_RETAINED
from ._ops.entropy import entropy_bins

_STATE_VERSION = 1
_BLOCK = 1 << 16
_LARGEST_KEY = 2**64 - 1


class RetentionSampler(Sampler[int]):
    """A DataLoader sampler that draws prompts from :func:`retention_probabilities`.

    An epoch is one sequence of `num_samples` draws, with replacement, that depends only on `seed`
    and the epoch. Rank r takes draws r, r + world_size, and so on.

    Args:
        entropies: ``[P]``, one per prompt, at least 0, as from ``lm.direct_entropies``.
        num_samples: Draws per epoch, over all ranks.
        seed: The same on every rank.
        rank: This process's rank.
        world_size: The number of ranks.
        quantiles: The edges between the bins, ascending, in [0, 1].
        filter_rates: For each bin, from the lowest entropy up, how much less often it is drawn.
        drop_last: Shorten the epoch to a multiple of `world_size`, so that every rank takes the
            same number of steps. Without it, some ranks may wait for ever for the others.
        advance_epochs: Go on to the next epoch with each pass, unless ``set_epoch`` has named one.
            Without it, such a pass repeats the same draws.

    Example:
        >>> list(RetentionSampler(torch.tensor([0.9, 0.1, 0.5, 0.3]), num_samples=6))
        [1, 3, 1, 3, 3, 1]
    """

    # Defaults, which samplers that release 0.1.0 pickled rely on.
    _advance_epochs = False
    _is_finished = False  # Whether this rank has nothing left of the epoch.
    _named: int | None = None  # An epoch from set_epoch that no pass has begun yet.
    _is_steered = False  # Whether set_epoch was ever called.
    _follows_a_load = False  # Of the state of a finished epoch.

    @forks.on_one_thread
    def __init__(
        self,
        entropies: Tensor,
        num_samples: int,
        *,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        quantiles: Sequence[float] = (0.33, 0.67),
        filter_rates: Sequence[float] = (0.0, 0.3, 0.7),
        drop_last: bool = True,
        advance_epochs: bool = True,
    ) -> None:
        self._num_samples = check.integer("num_samples", num_samples, 0)
        self._seed = check.integer("seed", seed, 0, _LARGEST_KEY)
        self._world_size = check.integer("world_size", world_size, 1)
        self._rank = check.integer("rank", rank, 0, self._world_size - 1)
        self._drop_last = check.flag("drop_last", drop_last)
        self._advance_epochs = check.flag("advance_epochs", advance_epochs)

        bins = entropy_bins(entropies, quantiles=quantiles).cpu()
        rates = np.array(check.filter_rates(filter_rates, len(quantiles) + 1), dtype="<f8")
        if len(bins) == 0:
            raise ValueError("entropies must hold at least one prompt")
        self._prompts = bins.argsort(stable=True).numpy()
        self._sizes = torch.bincount(bins, minlength=len(rates)).numpy()
        self._starts = self._sizes.cumsum() - self._sizes
        mass = (self._sizes * (1 - rates)).cumsum()
        if mass[-1] == 0:
            raise ValueError(NOTHING_RETAINED)
        self._bin_ends = mass / mass[-1]
        digest = hashlib.sha256(rates.tobytes())
        digest.update(bins.numpy().astype("<u4").data)
        self._distribution = digest.hexdigest()

        # Positions are in the stream of all ranks, so a state does not depend on who saved it.
        self._epoch = 0
        self._start = 0  # Where the current pass began.
        self._drawn = 0  # How many prompts this rank has handed out since.
        self._resuming = False

    def __len__(self) -> int:
        """This rank's share of a whole epoch."""
        return len(self._share(0))

    def __iter__(self) -> Iterator[int]:
        """Starts a pass, in the next epoch if the last pass is over and none was named."""
        if self._is_finished:
            # StatefulDataLoader loads a state lazily, so after a set_epoch that came later.
            if self._named is not None and self._named > self._epoch:
                self._begin(self._named)
            elif self._named is None and self._advance_epochs:
                self._begin(self._epoch + 1)
        elif self._drawn and self._advance_epochs and not self._is_steered:
            # A loop that stops after a number of steps has left it. But after the state of a
            # finished epoch, StatefulDataLoader's workers begin one pass that nobody sees.
            self._begin(self._epoch + (not self._follows_a_load))
            self._follows_a_load = False
        self._start = self._start if self._resuming else 0
        self._drawn = 0
        return self._draw_share()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch's draws. Call it before each epoch, or never.

        Args:
            epoch: From 0. Passing the epoch of a state that was just loaded keeps its position.
        """
        self._named = check.integer("epoch", epoch, 0, _LARGEST_KEY)
        self._is_steered = True
        if self._named != self._epoch:
            self._begin(self._named)

    def _begin(self, epoch: int) -> None:
        """Moves to the start of an epoch."""
        self._epoch = epoch
        self._start = 0
        self._drawn = 0
        self._resuming = self._is_finished = False

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The position in the epoch, to save with a checkpoint.

        Args:
            consumed: How many prompts this rank has trained on since the pass began or resumed.
                Pass it with a DataLoader that has workers, which prefetch.

        Returns:
            A dictionary of plain Python values, for :meth:`load_state_dict`.
        """
        drawn = self._drawn
        if consumed is not None:
            drawn = check.integer("consumed", consumed, 0, drawn)
        return {
            "version": _STATE_VERSION,
            "seed": self._seed,
            "epoch": self._epoch,
            "position": min(self._start + drawn * self._world_size, self._num_samples),
            "num_samples": self._num_samples,
            "distribution": self._distribution,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass resume where a saved one stopped.

        Args:
            state: From :meth:`state_dict`, on any rank and at any world size.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be what state_dict returned, got {type(state).__name__}")
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"state has version {state.get('version')!r}; this release reads {_STATE_VERSION}"
            )
        missing = sorted(self.state_dict().keys() - state.keys())
        if missing:
            raise ValueError(f"state lacks {', '.join(missing)}")
        if state["num_samples"] != self._num_samples:
            raise ValueError(
                f"state has num_samples={state['num_samples']}, this sampler {self._num_samples}"
            )
        if state["distribution"] != self._distribution:
            raise ValueError("state was saved with other entropy bins or filter_rates")
        self._seed, self._epoch, self._start = (
            check.integer("state['seed']", state["seed"], 0, _LARGEST_KEY),
            check.integer("state['epoch']", state["epoch"], 0, _LARGEST_KEY),
            check.integer("state['position']", state["position"], 0, self._num_samples),
        )
        self._drawn = 0
        self._resuming = True
        # Where a step is left for only some ranks, the others have finished. All must agree.
        self._is_finished = self._start > max(self._num_samples - self._world_size, 0)
        self._follows_a_load = self._is_finished

    def _share(self, start: int) -> range:
        """Returns this rank's positions in the epoch's stream of draws, from `start` on."""
        dropped = (self._num_samples - start) % self._world_size if self._drop_last else 0
        return range(start + self._rank, self._num_samples - dropped, self._world_size)

    def _draw_share(self) -> Iterator[int]:
        """Yields this rank's prompts for the rest of the epoch, and keeps count of them."""
        # Only now does the pass begin: a DataLoader may make iterators that it never uses.
        share = self._share(self._start)
        if self._named is not None and self._named <= self._epoch:
            self._named = None
        self._resuming = False
        self._is_finished = not share
        step = max(_BLOCK // self._world_size, 1)
        for first in range(0, len(share), step):
            for prompt in self._draw(share[first : first + step]):
                self._drawn += 1
                self._is_finished = self._drawn == len(share)
                yield prompt

    def _draw(self, positions: range) -> list[int]:
        """Returns the prompts at these positions: a bin from one 64-bit word, and a prompt from
        another.

        No probability is summed over prompts, so nothing rounds away however many there are. Saved
        states rely on this mapping and on Philox's raw output, which NumPy keeps fixed.
        """
        key = np.array([self._seed, self._epoch], dtype=np.uint64)
        generator = np.random.Philox(key=key, counter=positions[0])
        words = generator.random_raw(4 * (positions[-1] - positions[0] + 1))
        words = words.reshape(-1, 4)[:: positions.step]
        bins = self._bin_ends.searchsorted((words[:, 0] >> np.uint64(11)) * 2.0**-53, side="right")
        within = words[:, 1] % self._sizes[bins].astype(np.uint64)
        return self._prompts[self._starts[bins] + within.astype(np.int64)].tolist()
