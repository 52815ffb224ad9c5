"""The arguments that many functions share are documented here, once, and shown in each help()."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_SHARED = {
    "rewards": "``[..., N]``, where the last dimension is a group: the N rollouts of one prompt. "
    "Or flat, ``[M]``, with `offsets` or `group_ids`. Float, integer or bool.",
    "scale_by_group_size": "Multiply by the group's size. Set this if your loss averages over "
    "rollouts, as most trainers' do. The default is for a loss that sums over a group.",
    "offsets": "``[G + 1]`` integers from 0 to M, for flat input. Group g is the slice "
    "``offsets[g]:offsets[g + 1]``.",
    "group_ids": "``[M]``, for flat input: each rollout's group, in any order. An integer tensor, "
    "or a list or NumPy array of integers or strings.",
    "mask": "Bool, in the shape of the input. A rollout with False is left out of its group, may "
    "hold NaN, and gets 0.",
    "max_group_size": "An optional upper bound on the size of flat groups. It speeds up large "
    "batches on a GPU.",
    "validate": "Raise a ValueError on a bad value, such as NaN, which synchronises with the GPU. "
    "With False, the results that depend on a bad value are NaN instead.",
    "process_group": "The ranks that share the batch; by default, all. Each passes its own shard.",
    "model": "A Hugging Face causal language model. It may have a PEFT adapter.",
    "tokenizer": "The model's fast tokenizer, or its processor.",
    "marker": "How answers are marked: a ``lm.Marker``, by default ``\\boxed{...}``.",
    "chat_template_kwargs": "Options of the tokenizer's ``apply_chat_template``.",
}
_ADVANTAGES = """The advantages, in the shape of `rewards` and differentiable in them: float64 for
    float64 rewards, and else float32."""


def _entries(names: str) -> str:
    """Returns the documentation of shared arguments, whose names are separated by commas."""
    return "\n".join(
        textwrap.fill(
            f"{name}: {_SHARED[name]}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for name in names.split(", ")
    )


def with_shared_arguments(function: Function) -> Function:
    """Expands each line such as ``offsets, mask: {shared}`` in a docstring."""
    text = (inspect.getdoc(function) or "").replace("{advantages}", _ADVANTAGES)
    function.__doc__ = re.sub(r"(?m)^    (.+): \{shared\}$", lambda m: _entries(m[1]), text)
    return function


def with_arguments_of(
    original: Callable[..., Any], *, is_distributed: bool = False
) -> Callable[[Function], Function]:
    """Appends the Args and Returns of `original`, and what a distributed version changes."""

    def append(function: Function) -> Function:
        sections = "".join((original.__doc__ or "").partition("Args:")[1:]).split("\n\nExample:")[0]
        if is_distributed:
            group = _entries("process_group")
            sections = sections.replace("\n\nReturns:", f"\n{group}\n\nReturns:")
            sections += "\n    Here, each rank gets the part for its own shard, without a gradient."
        function.__doc__ = f"{inspect.getdoc(function)}\n\n{sections}"
        return function

    return append
