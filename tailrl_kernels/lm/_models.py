"""Forward passes of a Hugging Face causal model, with logits only where they are needed."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DataParallel, DistributedDataParallel
from transformers import PreTrainedModel

from .._core.notices import warn_once
from ._lockstep import Lockstep
from ._past import Past

_ATTENTION = {"full_attention", "sliding_attention"}
_CACHE = ("cache", "past_key_values")  # The argument, and its name in older releases.
# These generate, but a plain forward pass of theirs lets a token see the ones after it.
_NOT_CAUSAL = {"big_bird", "cpmant", "megatron-bert", "rembert", "roformer", "xlm", "xlnet"}


def _rope(config: Any) -> dict[str, Any]:
    """Returns a model's settings for rotary positions, under either of their names."""
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def context_length(config: Any) -> int | None:
    """Returns the most tokens that a model was made for, if it says."""
    config = config.get_text_config()
    length = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    rope = _rope(config)
    if length and rope.get("rope_type") in ("yarn", "linear"):
        original = rope.get("original_max_position_embeddings") or length
        return max(length, int(original * (rope.get("factor") or 1)))
    return length


def _is_bert(config: Any) -> bool:
    """Whether a model is one of BERT's family, which can be set up as a decoder."""
    return hasattr(config, "is_decoder") and hasattr(config, "type_vocab_size")


def _has_attention_alone(config: Any) -> bool:
    """Whether keys and values are a model's whole state.

    Recurrent layers, and the index of sparse attention, keep theirs in ways that differ by model
    and by release.
    """
    if not hasattr(config, "num_attention_heads") or hasattr(config, "index_topk"):
        return False
    return not any(
        set(getattr(config, name, None) or ()) - _ATTENTION
        for name in ("layer_types", "layers_block_type", "block_types")
    )


def _why_unfit(model: Any) -> str | None:
    """Returns why a model cannot score a continuation, or None if it can."""
    config = model.config.get_text_config()
    if getattr(model.config, "is_encoder_decoder", False):
        return "it is an encoder-decoder model"
    if not model.can_generate() or model.get_output_embeddings() is None:
        return "it has no head that predicts the next token"
    if (
        config.model_type in _NOT_CAUSAL
        or (_is_bert(config) and not config.is_decoder)
        or getattr(config, "is_causal", True) is False
        or getattr(config, "use_bidirectional_attention", None) in (True, "all")
    ):
        return "its attention is not causal"
    return None


class CausalModel:
    """A model, under any adapter. Wrappers that only distribute or compile it are taken off."""

    def __init__(self, model: Any) -> None:
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        base: Any = next((m for m in modules if isinstance(m, PreTrainedModel)), None)
        cause = "it is not a Hugging Face model" if base is None else _why_unfit(base)
        if cause:
            name = type(model if base is None else base).__name__
            raise TypeError(f"RLCPR needs a causal language model, and cannot use {name}: {cause}")
        while isinstance(model, DataParallel | DistributedDataParallel) or "_orig_mod" in dict(
            model.named_children()
        ):
            model = next(model.children())
        self._model = model
        self._base = base
        self._config = base.config.get_text_config()
        self.device = next(model.parameters()).device
        self._lockstep = Lockstep(model, self.device)
        self.generation_config = getattr(base, "generation_config", None)
        adapter = getattr(model, "active_peft_config", None)
        self._virtual_tokens = getattr(adapter, "num_virtual_tokens", None) or 0
        parameters = inspect.signature(type(base).forward).parameters
        self._cache_argument: Any = next((name for name in _CACHE if name in parameters), None)
        self._takes_a_cache = (
            self._cache_argument is not None
            and _has_attention_alone(self._config)
            and not self._virtual_tokens
        )
        # Some of BERT's family count positions from the padding token's id, and not from 0.
        self.takes_left_padding = "position_ids" in parameters and not _is_bert(self._config)
        length = context_length(base.config)
        self.context_length = length and length - self._virtual_tokens

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Runs the model in evaluation mode and without gradients, and then restores its modes."""
        modes = [(module, module.training) for module in self._model.modules()]
        self._model.eval()
        blank = torch.zeros(1, 2, dtype=torch.int64, device=self.device)
        try:
            with torch.no_grad():
                try:
                    yield
                finally:
                    self._lockstep.finish(lambda: self._model(input_ids=blank, use_cache=False))
        finally:
            for module, mode in modes:
                module.training = mode

    def length_class(self, length: int) -> int:
        """Returns a number that rows must share to be in one batch.

        Some RoPEs go by a batch's longest row.
        """
        rope = _rope(self._config)
        length = length + self._virtual_tokens
        if rope.get("rope_type") == "longrope":
            return int(length > rope["original_max_position_embeddings"])
        if rope.get("rope_type") == "dynamic" and length > self._config.max_position_embeddings:
            return length
        return 0

    def can_cache(self, length: int) -> bool:
        """Whether a row of this length, with any padding, can be read in parts through a `Past`."""
        fits = length <= (self.context_length or length)
        return self._takes_a_cache and fits and self.length_class(length) == 0

    def _inputs(self, rows: Sequence[Sequence[int]], past: Past | None) -> dict[str, Any]:
        """Returns the model's arguments for the tokens of each row that the past lacks.

        Those are padded on the right, where no causal model can see it, be it recurrent or ignorant
        of positions.
        """
        padding = [0] * len(rows) if past is None else past.padding
        seen = 0 if past is None else past.cache.get_seq_length()
        new = [row[seen - left :] for row, left in zip(rows, padding, strict=True)]
        width = max(map(len, new))
        ids = [[*row, *[row[-1]] * (width - len(row))] for row in new]
        places = torch.arange(seen + width, device=self.device)
        positions = places - torch.tensor(padding, device=self.device)[:, None]
        inputs = {
            "input_ids": torch.tensor(ids, device=self.device),
            "attention_mask": (positions >= 0).long(),
            "use_cache": past is not None,
        }
        if past is not None:
            inputs[self._cache_argument] = past.cache
        if past is not None and self.takes_left_padding:
            inputs["position_ids"] = positions[:, seen:]
        if getattr(self._config, "output_router_logits", False):  # For a loss that is not needed.
            inputs["output_router_logits"] = False
        return inputs

    def log_probs(
        self,
        rows: Sequence[Sequence[int]],
        wanted: Sequence[Sequence[int]],
        past: Past | None = None,
    ) -> Tensor:
        """Returns the log-probabilities of what follows each of the positions `wanted[i]` of row i.

        They are joined, as ``[positions, vocabulary]``. What the past holds of the rows is not run
        again, and it gains the rest.
        """
        inputs = self._inputs(rows, past)
        padding = [0] * len(rows) if past is None else past.padding
        width = inputs["attention_mask"].shape[1]
        which = [i for i, positions in enumerate(wanted) for _ in positions]
        # From the end, since prompt tuning puts positions of its own first.
        where = [padding[i] + p - width for i, positions in enumerate(wanted) for p in positions]
        narrowed = []

        def narrow(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            """Gives the model's head only the positions that are wanted."""
            narrowed.append(True)
            return (arguments[0][which, where][None], *arguments[1:])

        with self._base.get_output_embeddings().register_forward_pre_hook(narrow):
            output = self._lockstep.run(lambda: self._model(**inputs))
        logits = output[0] if isinstance(output, tuple) else output.logits
        if not narrowed:
            warn_once(
                f"{type(self._base).__name__} bypasses its head, so it holds all logits at once"
            )
        result = (logits[0] if narrowed else logits[which, where]).float().log_softmax(-1)
        if result.isnan().any():
            raise ValueError(f"{type(self._base).__name__} gave logits that are NaN or infinite")
        return result
