"""Runs in the actor's FSDP workers, whose logits never reach the trainer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from verl.utils.tensordict_utils import get_non_tensor_data

ENDS = "rlcpr_end_log_probs"
_POSITIONS_AT_ONCE = 256  # Of logits in float32.


@dataclass(frozen=True)
class TokenSets:
    """The sets of tokens that end a batch's answers. verl would take a list for one entry a row."""

    sets: Sequence[Sequence[int]]


def with_ends(
    outputs: Callable[[Any, Any], Any], output: Any, output_args: Any, micro_batch: Any, key: str
) -> Any:
    """Returns verl's outputs, and for each position the log-probability of a set of tokens.

    The batch has K sets under `key`. Where a row's next token is k, below K, it stands for set k.
    The sets' probabilities go through verl's own function as a vocabulary of K + 1, so that verl
    undoes its packing, padding and sequence parallelism.
    """
    logits = output.logits.full_tensor() if isinstance(output.logits, DTensor) else output.logits
    sets = [
        torch.tensor(tokens, device=logits.device)
        for tokens in get_non_tensor_data(micro_batch, key, None).sets
    ]
    size = len(sets) + 1
    parts = []
    for part in logits.flatten(0, -2).split(_POSITIONS_AT_ONCE):
        log_probs = part.float().log_softmax(-1)
        of_sets = torch.stack([log_probs[:, tokens].logsumexp(-1) for tokens in sets], -1)
        # Sets overlap. The last entry fills each total up to `size`, which softmax divides by.
        filler = (size - of_sets.exp().sum(-1, keepdim=True)).log()
        parts.append(torch.cat([of_sets, filler], -1))
    small = SimpleNamespace(logits=torch.cat(parts).view(*logits.shape[:-1], size))
    labels = {"input_ids_rmpad_rolled": output_args["input_ids_rmpad_rolled"].clamp(max=size - 1)}
    divided = outputs(small, output_args | labels)["log_probs"]
    return outputs(output, output_args) | {ENDS: divided + math.log(size)}
