"""Runs in the actor's FSDP workers, whose logits never reach the trainer."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from verl.utils.tensordict_utils import get_non_tensor_data

ENDS = "rlcpr_end_log_probs"
_POSITIONS_AT_ONCE = 256  # Of logits in float32.


def with_ends(
    outputs: Callable[[Any, Any], Any], output: Any, output_args: Any, micro_batch: Any, key: str
) -> Any:
    """Returns verl's outputs, and for each position the log-probability that a closing token
    follows.

    The batch has the closing tokens under `key`. Their total goes
    through verl's own function as a vocabulary of two, closing or not, so that verl
    undoes its packing, padding and sequence parallelism.
    """
    closing = get_non_tensor_data(micro_batch, key, None)
    logits = output.logits.full_tensor() if isinstance(output.logits, DTensor) else output.logits
    is_closing = torch.zeros(logits.shape[-1], dtype=torch.bool, device=logits.device)
    is_closing[list(closing)] = True
    pairs = [
        torch.stack([part[:, side].float().logsumexp(-1) for side in (is_closing, ~is_closing)], -1)
        for part in logits.flatten(0, -2).split(_POSITIONS_AT_ONCE)
    ]
    binary = SimpleNamespace(logits=torch.cat(pairs).view(*logits.shape[:-1], 2))
    labels = {"input_ids_rmpad_rolled": torch.zeros_like(output_args["input_ids_rmpad_rolled"])}
    return outputs(output, output_args) | {ENDS: outputs(binary, output_args | labels)["log_probs"]}
