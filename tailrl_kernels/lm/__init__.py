"""RLCPR's measurements on a Hugging Face causal language model. Needs the ``llm`` extra."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from .._core import arguments as check
from .._core.docstrings import with_shared_arguments
from . import _entropies, _posteriors
from ._markers import Marker
from ._models import CausalModel
from ._passes import measure_with
from ._replies import Replies, has_answer
from ._tokens import ReplyReader, Rollout, Text

__all__ = ["Marker", "answer_posteriors", "direct_entropies", "format_reward"]

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
_BOXED = Marker()
Marker.__module__ = __name__  # Pickles name it by this.


def _column(name: str, values: Any, size: int | None = None) -> list[Any]:
    """Returns an argument that has an entry for each rollout or prompt as a list."""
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
    score: str = _posteriors.DEFAULT_SCORE,
    baseline: bool = False,
    batch_size: int = 8,
    max_length: int | None = None,
    completion_masks: Sequence[Sequence[int]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Tensor:
    """How probable the model finds the reference answer after each rollout's reasoning.

    The reference takes the place of the rollout's final answer, in the rollout's own style, or is
    appended with the marker if it has none. An open thinking block is closed first.

    Args:
        model, tokenizer: {shared}
        prompts: ``[B]``, one per rollout: text, chat messages or token ids.
        completions: ``[B]``: text or token ids.
        answers: ``[B]``: text, a number, or a list of acceptable answers, of which the most
            probable counts.
        marker: {shared}
        score: ``"joint"`` is the probability of the reference's tokens and of the answer ending
            there. ``"closed"`` is the mean of the tokens' probabilities, of which the last includes
            that ending; use it for references as long as sentences. ``"mean"`` is RLPR's, without
            the ending, and cannot tell 25 from 250.
        baseline: Subtract the same score without reasoning, and clamp to [0, 1], as RLPR does.
        batch_size: The most rows in one forward pass. A prompt or a reasoning that several texts
            share is run once.
        max_length: The most tokens in a scored text; by default, the model's context length.
            Longer reasoning loses its middle, and a warning says how often.
        completion_masks: ``[B]``: for each token id, 0 if a tool or an environment wrote it. Such
            text is never the answer. Without masks, it is known by the chat templates' tags.
        chat_template_kwargs: {shared}

    Returns:
        ``[B]`` scores in [0, 1], in float32 on the model's device.
    """
    network = CausalModel(model)
    with network.evaluating():  # So that a rank with bad input leaves none of the others waiting.
        prompts = _column("prompts", prompts)
        completions = _column("completions", completions, len(prompts))
        masks = [None] * len(prompts) if completion_masks is None else completion_masks
        masks = _column("completion_masks", masks, len(prompts))
        reader = ReplyReader(tokenizer, Marker.of(marker), network.generation_config)
        limit = network.context_length
        if max_length is not None:
            limit = check.integer("max_length", max_length, 2)
        contexts = [reader.prompt(prompt, chat_template_kwargs) for prompt in prompts]
        graded = _posteriors.grade(
            reader,
            partial(measure_with, network, check.integer("batch_size", batch_size, 1)),
            list(map(Rollout, contexts, completions, masks)),
            _column("answers", answers, len(prompts)),
            score=_posteriors.checked_score("score", score),
            baseline=check.flag("baseline", baseline),
            limit=limit,
        )
    trimmed = int(graded.is_trimmed.sum())
    if trimmed:
        warnings.warn(
            f"the reasoning of {trimmed} of {len(prompts)} rollouts was trimmed to fit "
            f"{limit} tokens",
            stacklevel=2,
        )
    return graded.posteriors.to(network.device)


@with_shared_arguments
def direct_entropies(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    *,
    marker: Marker = _BOXED,
    max_new_tokens: int = 16,
    batch_size: int | None = None,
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
        batch_size: The most prompts in one forward pass. By default up to 64, with up to 8,192
            tokens in all.
        chat_template_kwargs: {shared}
        progress: Show a progress bar.
        distributed: If torch.distributed is initialised, every rank must call. If they pass the
            same prompts, they share the work. Each gets the entropies of all its own prompts.
        process_group: The ranks that share them; by default, all.

    Returns:
        ``[P]`` entropies in nats, in float32 on the model's device.
    """
    network = CausalModel(model)
    is_shared = check.flag("distributed", distributed)
    with network.evaluating(), _entropies.Sharing(is_shared, process_group, network) as sharing:
        reader = ReplyReader(tokenizer, Marker.of(marker), network.generation_config)
        if batch_size is not None:
            batch_size = check.integer("batch_size", batch_size, 1)
        most = check.integer("max_new_tokens", max_new_tokens, 1)
        contexts = (reader.prompt(x, chat_template_kwargs) for x in _column("prompts", prompts))
        rows = [reader.direct(context) for context in contexts]
        for i, row in enumerate(rows):
            if len(row) > (network.context_length or len(row)):
                raise ValueError(
                    f"prompt {i} has {len(row)} tokens with the marker, but the model's context "
                    f"holds {network.context_length}"
                )
        share = sharing.divide(rows, reader.marker, most)
        found = [0.0] * len(rows)
        is_shown = check.flag("progress", progress) and sharing.rank == 0
        with tqdm(desc="Entropies", total=len(share), disable=not is_shown) as bar:
            for batch in _entropies.in_batches(network, reader, rows, share, batch_size, most):
                for i, entropy in batch.items():
                    found[i] = entropy
                bar.update(len(batch))
    return sharing.join(found).to(network.device)


@with_shared_arguments
def format_reward(
    completions: Sequence[str | Sequence[Mapping[str, Any]]], *, marker: Marker = _BOXED, **_: Any
) -> list[float]:
    """Rewards giving a final answer in the marker, outside any thinking block, right or wrong.

    It can be one of TRL's ``reward_funcs`` as it is. This library's trainers then show it the
    tokens, so that it knows of a tool's output and of a thinking block that the prompt opened.

    Args:
        completions: ``[B]``: text, or chat messages of which the assistant's last is read.
        marker: {shared}

    Returns:
        ``[B]`` rewards: 1.0 for a reply with such an answer, and else 0.0.

    Example:
        >>> format_reward([r"so \\boxed{7}", r"I must end in \\boxed{}. It is 7"])
        [1.0, 0.0]
    """
    if isinstance(completions, Replies):
        return [*map(float, completions.answered(None if marker is _BOXED else Marker.of(marker)))]
    replies = _column("completions", completions)
    return [float(has_answer("", reply, Marker.of(marker))) for reply in replies]
