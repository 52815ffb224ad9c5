"""RLCPR's measurements on a Hugging Face causal language model. Needs the ``llm`` extra."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from ._core import arguments as check
from ._core.docstrings import with_shared_arguments
from ._core.text import Marker, final_answer
from ._lm import entropies, posteriors
from ._lm.models import CausalModel
from ._lm.thinking import thinking
from ._lm.tokens import Text, Writer

__all__ = ["Marker", "answer_posteriors", "direct_entropies", "format_reward"]

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
_BOXED = Marker()


def _column(name: str, values: Any, size: int | None = None) -> list[Any]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
        raise TypeError(
            f"{name} must be a sequence with an entry each, got {type(values).__name__}"
        )
    if size not in (None, len(values)):
        raise ValueError(f"{name} must have {size} entries, as prompts has, got {len(values)}")
    return list(values)


@with_shared_arguments
def answer_posteriors(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    completions: Sequence[Text],
    answers: Sequence[Any],
    *,
    marker: Marker = _BOXED,
    score: str = "mean",
    baseline: bool = False,
    batch_size: int = 8,
    max_length: int | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Tensor:
    """How probable the model finds the reference answer after each rollout's reasoning.

    The reference takes the place of the rollout's final answer, or is appended with the marker if
    it has none. An open thinking block is closed first.

    Args:
        model, tokenizer: {shared}
        prompts: ``[B]``, one per rollout: text, chat messages or token ids.
        completions: ``[B]``: text or token ids.
        answers: ``[B]``: text, a number, or a list of acceptable answers, of which the most
            probable counts.
        marker: {shared}
        score: ``"mean"`` is RLPR's mean of the tokens' probabilities, which cannot tell 25 from
            250. ``"closed"`` first multiplies the last by the probability that the answer ends
            there. ``"joint"`` is the product of those, and is recommended for short answers.
        baseline: Subtract the same score without reasoning, and clamp to [0, 1], as RLPR does.
        batch_size: The most rollouts in one forward pass.
        max_length: The most tokens in a scored text; by default, the model's context length.
            Longer reasoning loses its middle, and a warning says how often.
        chat_template_kwargs: {shared}

    Returns:
        ``[B]`` scores in [0, 1], in float32 on the model's device.
    """
    prompts = _column("prompts", prompts)
    completions = _column("completions", completions, len(prompts))
    answers = _column("answers", answers, len(prompts))
    network = CausalModel(model)
    writer = Writer(tokenizer, Marker.of(marker), network.generation_config)
    limit = network.context_length
    if max_length is not None:
        limit = check.integer("max_length", max_length, 2)
    contexts = [writer.prompt(prompt, chat_template_kwargs) for prompt in prompts]
    scores, trimmed = posteriors.posteriors(
        writer,
        partial(posteriors.measure_with, network, check.integer("batch_size", batch_size, 1)),
        list(zip(contexts, completions, answers, strict=True)),
        score=posteriors.checked_score("score", score),
        baseline=check.flag("baseline", baseline),
        limit=limit,
    )
    if trimmed:
        warnings.warn(
            f"the reasoning of {trimmed} of {len(prompts)} rollouts was trimmed to fit "
            f"{limit} tokens",
            stacklevel=2,
        )
    return scores.to(network.device)


@with_shared_arguments
def direct_entropies(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    *,
    marker: Marker = _BOXED,
    max_new_tokens: int = 16,
    batch_size: int = 8,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
    distributed: bool = True,
    process_group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """For each prompt, the mean token entropy of the answer that the model gives without reasoning.

    The reply is begun for the model, past any thinking block and up to the marker's opening, and
    continued greedily until the marker closes.

    Args:
        model, tokenizer: {shared}
        prompts: ``[P]``: text, chat messages or token ids.
        marker: {shared}
        max_new_tokens: The most tokens of an answer.
        batch_size: The most prompts in one forward pass.
        chat_template_kwargs: {shared}
        progress: Show a progress bar.
        distributed: If torch.distributed is initialised, the ranks share the prompts out. Every
            rank must then call, with the same prompts, and each gets all the entropies.
        process_group: The ranks that share them; by default, all.

    Returns:
        ``[P]`` entropies in nats, in float32 on the model's device.
    """
    prompts, network = _column("prompts", prompts), CausalModel(model)
    writer = Writer(tokenizer, Marker.of(marker), network.generation_config)
    batch_size = check.integer("batch_size", batch_size, 1)
    most = check.integer("max_new_tokens", max_new_tokens, 1)
    is_shared = (
        check.flag("distributed", distributed) and dist.is_available() and dist.is_initialized()
    )
    rank, ranks = (
        (dist.get_rank(process_group), dist.get_world_size(process_group)) if is_shared else (0, 1)
    )
    if rank < 0:
        raise ValueError("this rank is not in process_group")

    # Every rank reads every prompt, so that a bad one raises on all.
    rows = [writer.direct(writer.prompt(prompt, chat_template_kwargs)) for prompt in prompts]
    for i, row in enumerate(rows):
        if len(row) > (network.context_length or len(row)):
            raise ValueError(
                f"prompt {i} has {len(row)} tokens with the marker, but the model's context "
                f"holds {network.context_length}"
            )
    own = sorted(range(len(rows)), key=lambda i: len(rows[i]))[rank::ranks]
    found: dict[int, float] = {}
    is_shown = check.flag("progress", progress) and rank == 0
    with network.evaluating(), tqdm(desc="Entropies", total=len(own), disable=not is_shown) as bar:
        for batch in entropies.in_batches(network, writer, rows, own, batch_size, most):
            found |= batch
            bar.update(len(batch))
    if is_shared:  # As objects, since the model may be on a device that the group cannot use.
        parts: list[Any] = [None] * ranks
        dist.all_gather_object(parts, found, group=process_group)
        found = {i: entropy for part in parts for i, entropy in part.items()}
    values = [found[i] for i in range(len(rows))]
    return torch.tensor(values, dtype=torch.float32, device=network.device)


@with_shared_arguments
def format_reward(
    completions: Sequence[str | Sequence[Mapping[str, Any]]], *, marker: Marker = _BOXED, **_: Any
) -> list[float]:
    """Rewards giving a final answer in the marker, outside any thinking block, right or wrong.

    It can be one of TRL's ``reward_funcs`` as it is. ``RLCPRTrainer`` gives it its own marker.

    Args:
        completions: ``[B]``: text, or chat messages of which the last is read.
        marker: {shared}

    Returns:
        ``[B]`` rewards: 1.0 for a reply with such an answer, and else 0.0.

    Example:
        >>> format_reward([r"so \\boxed{7}", r"I must end in \\boxed{}. It is 7"])
        [1.0, 0.0]
    """
    marker, rewards = Marker.of(marker), []
    for reply in _column("completions", completions):
        is_chat = isinstance(reply, list | tuple) and reply and isinstance(reply[-1], Mapping)
        text = (reply[-1].get("content") or "") if is_chat else reply
        if not isinstance(text, str):
            raise TypeError(f"each of completions must be text or chat messages, got {reply!r:.80}")
        marked = final_answer(text[thinking("", text).end :], marker)
        rewards.append(float(marked is not None and marked.is_answered))
    return rewards
