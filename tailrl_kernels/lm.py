"""RLCPR's two measurements on a Hugging Face causal language model. Needs the ``llm`` extra."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from ._api.rlcpr import probability_reward
from ._core import arguments as check
from ._core.notices import warn_once
from ._core.text import Marker, Scored, Text, prompt_ids, with_reference

__all__ = ["Marker", "answer_posteriors", "direct_entropies"]

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
_BOXED = Marker()


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def _device(model: Any) -> torch.device:
    return next(model.parameters()).device


def _left_padded(rows: Sequence[Sequence[int]], device: torch.device) -> dict[str, Tensor]:
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in rows], device=device)
    positions = torch.arange(-width, 0, device=device) + ids.new_tensor([*map(len, rows)])[:, None]
    mask = (positions >= 0).long()
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions * mask}


def _last_log_probs(model: Any, positions: int, **inputs: Any) -> tuple[Tensor, Any]:
    output = model(**inputs, logits_to_keep=positions)
    if output.logits.shape[1] != positions:
        warn_once(f"{type(model).__name__} ignores logits_to_keep, so it holds all logits at once")
    return output.logits[:, -positions:].float().log_softmax(-1), output.get("past_key_values")


def _score(model: Any, texts: Sequence[Scored], batch_size: int) -> Tensor:
    """A batch's answers have one number of tokens, so that every logit that is made is scored."""
    scores: dict[Scored, float] = {}
    device = _device(model)
    ordered = sorted(set(texts), key=lambda text: (text.answer_tokens, len(text.ids), text.ids))
    for count, alike in groupby(ordered, lambda text: text.answer_tokens):
        rows = list(alike)
        for first in range(0, len(rows), batch_size):
            batch = rows[first : first + batch_size]
            inputs = _left_padded([text.ids[:-1] for text in batch], device)
            log_probs, _ = _last_log_probs(model, count, **inputs, use_cache=False)
            answers = torch.tensor([text.ids[-count:] for text in batch], device=log_probs.device)
            chosen = log_probs.gather(-1, answers[..., None])[..., 0]
            chosen = chosen.clamp(min=-1e4)  # A token that is ruled out has -inf.
            posteriors = probability_reward(chosen, torch.ones_like(chosen, dtype=torch.bool))
            scores.update(zip(batch, posteriors.tolist(), strict=True))
    return torch.tensor([scores[text] for text in texts], dtype=torch.float32, device=device)


def _column(name: str, values: Any, size: int | None = None) -> list[Any]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
        raise TypeError(
            f"{name} must be a sequence with an entry each, got {type(values).__name__}"
        )
    if size not in (None, len(values)):
        raise ValueError(f"{name} must have {size} entries, as prompts has, got {len(values)}")
    return list(values)


def answer_posteriors(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    completions: Sequence[Text],
    answers: Sequence[str],
    *,
    marker: Marker = _BOXED,
    baseline: bool = False,
    batch_size: int = 8,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Tensor:
    """For each rollout, the mean probability of the reference answer's tokens after its reasoning.

    The reference takes the place of the rollout's last marked answer, or is appended with the
    marker if it has none. The result is float32, on the model's device.

    Args:
        prompts: Per rollout: text, chat messages or token ids.
        completions: Per rollout: text or token ids.
        answers: Per rollout: the reference, as text or an integer.
        baseline: Subtract the same score without reasoning, and clamp to [0, 1], as RLPR does.
        batch_size: The most rollouts in one forward pass.
    """
    prompts = _column("prompts", prompts)
    completions = _column("completions", completions, len(prompts))
    answers = _column("answers", answers, len(prompts))
    batch_size, marker = check.integer("batch_size", batch_size, 1), Marker.of(marker)
    contexts = [prompt_ids(tokenizer, prompt, chat_template_kwargs) for prompt in prompts]
    reasonings = [completions, [""] * len(prompts)][: 1 + check.flag("baseline", baseline)]
    texts = [
        with_reference(tokenizer, *rollout, marker)
        for reasoning in reasonings
        for rollout in zip(contexts, reasoning, answers, strict=True)
    ]
    with _evaluating(model):
        scores = _score(model, texts, batch_size)
    return (scores[: len(prompts)] - scores[len(prompts) :]).clamp(min=0) if baseline else scores


class _Direct(NamedTuple):
    """How a direct answer ends."""

    end_tokens: set[int]
    closing: str
    limit: int


def _mean_entropies(model: Any, tokenizer: Any, rows: list[list[int]], end: _Direct) -> list[float]:
    """Greedy decoding of its own, so that no setting of `generate` changes the result."""
    inputs, cache = _left_padded(rows, _device(model)), None
    answers: list[list[int]] = [[] for _ in rows]
    entropies: list[list[float]] = [[] for _ in rows]
    open_rows = set(range(len(rows)))
    for step in range(end.limit):
        log_probs, cache = _last_log_probs(
            model, 1, **inputs, past_key_values=cache, use_cache=True
        )
        tokens = log_probs.argmax(-1).to(inputs["input_ids"].device)
        values = torch.special.entr(log_probs.exp()).sum(-1)[:, 0].tolist()
        for row, token in enumerate(tokens[:, 0].tolist()):
            if row in open_rows:
                answers[row].append(token)
                ends = token in end.end_tokens or end.closing in tokenizer.decode(answers[row])
                if step == 0 or not ends:
                    entropies[row].append(values[row])
                if ends:
                    open_rows.remove(row)
        if not open_rows:
            break
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        inputs = {
            "input_ids": tokens,
            "attention_mask": mask,
            "position_ids": inputs["position_ids"][:, -1:] + 1,
        }
    return [sum(values) / len(values) for values in entropies]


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

    The reply is begun for the model, up to the marker's opening, and continued greedily until the
    marker closes. The result is float32, on the model's device.

    Args:
        distributed: If torch.distributed is initialised, the ranks share the prompts out. Every
            rank must then call, with the same prompts, and each gets all the entropies.
    """
    prompts, marker = _column("prompts", prompts), Marker.of(marker)
    batch_size = check.integer("batch_size", batch_size, 1)
    limit = check.integer("max_new_tokens", max_new_tokens, 1)
    end = _Direct(set(tokenizer.all_special_ids), marker.closing or "\n", limit)
    is_shared = (
        check.flag("distributed", distributed) and dist.is_available() and dist.is_initialized()
    )
    rank, ranks = (
        (dist.get_rank(process_group), dist.get_world_size(process_group)) if is_shared else (0, 1)
    )
    if rank < 0:
        raise ValueError("this rank is not in process_group")

    # A trailing space belongs to the answer's first token.
    opening = tokenizer.encode((marker.lead_in + marker.opening).strip(), add_special_tokens=False)
    # Every rank reads every prompt, so that a bad one raises on all.
    rows = [prompt_ids(tokenizer, prompt, chat_template_kwargs) + opening for prompt in prompts]
    own = sorted(range(len(rows)), key=lambda i: len(rows[i]))[rank::ranks]
    result = torch.zeros(len(rows), dtype=torch.float32, device=_device(model))
    is_shown = check.flag("progress", progress) and rank == 0
    with _evaluating(model), tqdm(desc="Entropies", total=len(own), disable=not is_shown) as bar:
        for first in range(0, len(own), batch_size):
            batch = own[first : first + batch_size]
            entropies = _mean_entropies(model, tokenizer, [rows[i] for i in batch], end)
            result[batch] = result.new_tensor(entropies)
            bar.update(len(batch))
    if is_shared:
        dist.all_reduce(result, group=process_group)
    return result
