"""Finds out which row of the dataset each group of a batch answers."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..._core.digests import digest
from ..._core.notices import warn_once
from ..._reward_log import HASH_DIGITS, Problem, prompt_hash

ROW = "_tailrl_row"  # The key that carries a row's number from the loader to the trainer.
_UNKNOWN = -1


class NumberedRows(Dataset[dict[str, Any]]):
    """A dataset whose rows also hold their numbers.

    A number so travels with its row, through any sampler, sharding among ranks, or resume.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, number: int) -> dict[str, Any]:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: list[int]) -> list[dict[str, Any]]:
        if hasattr(self._dataset, "__getitems__"):
            rows = self._dataset.__getitems__(numbers)
        else:
            rows = [self._dataset[number] for number in numbers]
        return [{**row, ROW: int(number)} for row, number in zip(rows, numbers, strict=True)]


def _content_hash(row: Mapping[str, Any], number: int) -> str:
    """Hashes all of a row. A value that cannot be read, such as a video, counts by its row."""

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.tolist()
        data = value.tobytes() if hasattr(value, "tobytes") else value  # An image or an array.
        return hashlib.sha256(data).hexdigest() if isinstance(data, bytes) else number

    return digest(dict(row), describe=describe)[:HASH_DIGITS]


def _as_text(number: int) -> str:
    return f"{number:0{HASH_DIGITS}x}"


def identify(
    inputs: Sequence[dict[str, Any]],
    accelerator: Any,
    group_size: int,
    with_contents: bool,
    checks_groups: bool,
) -> list[Problem]:
    """Returns the problem of each group of all ranks, and takes the rows' numbers out of `inputs`.

    Args:
        inputs: This rank's rows, one for each rollout. A group may span ranks.
        accelerator: The trainer's.
        group_size: The rollouts of a group.
        with_contents: Whether to hash whole rows too.
        checks_groups: Whether to warn of a group with several prompts. That hashes every rollout's
            prompt, and not just each group's first.
    """
    rollouts = len(inputs) * accelerator.num_processes
    if rollouts % group_size:
        raise ValueError(
            f"a batch has {rollouts} rollouts, which are no whole groups of {group_size}. In an "
            "evaluation, per_device_eval_batch_size on all ranks must be a multiple of the group "
            "size, and older releases of TRL take no stream"
        )

    # A row's number, its prompt's hash and its content's, as integers that ranks can exchange.
    known = np.full((len(inputs), 3), _UNKNOWN, dtype=np.int64)
    known[:, 0] = [row.pop(ROW, _UNKNOWN) for row in inputs]
    first = -accelerator.process_index * len(inputs) % group_size
    firsts = range(first, len(inputs), group_size)
    hashed = range(len(inputs)) if checks_groups else firsts
    known[hashed, 1] = [int(prompt_hash(inputs[i].get("prompt")), 16) for i in hashed]
    if with_contents:
        known[firsts, 2] = [int(_content_hash(inputs[i], int(known[i, 0])), 16) for i in firsts]

    gathered = accelerator.gather(torch.from_numpy(known).to(accelerator.device))
    by_group = gathered.cpu().view(-1, group_size, 3)
    if checks_groups and (by_group[:, :, 1] != by_group[:, :1, 1]).any():
        warn_once(
            "a group mixes different prompts, so its advantages compare unrelated rollouts: "
            "the sampler must repeat each prompt num_generations times in a row"
        )
    return [
        Problem(
            row=None if row == _UNKNOWN else row,
            prompt=_as_text(prompt),
            content=_as_text(content) if with_contents else None,
        )
        for row, prompt, content in by_group[:, 0].tolist()
    ]
