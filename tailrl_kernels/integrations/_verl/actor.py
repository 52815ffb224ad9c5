"""The policy's posteriors: reference answers go through the actor as extra rows."""

import uuid
from functools import partial
from typing import Any

import torch
import transfer_queue as tq
from torch import Tensor
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from _tailrl_verl_plugin import CLOSING_TOKENS

from ..._core import arguments as check
from ...lm import _posteriors as posteriors
from ...lm._models import context_length
from ...lm._posteriors import Measured
from ...lm._tokens import AnswerSplicer, Rollout, Scored
from .._versions import unsupported
from .engine import ENDS
from .settings import setting

_FILLER_TOKENS = 128  # As verl's own padding. Shorter rows crash context parallelism.


def _refuse_unfit_actors(config: Any, score: str) -> None:
    """Refuses an actor that cannot score references, or cannot give this score."""
    actor = config.actor_rollout_ref.actor
    for engine in ((), ("megatron",), ("veomni",)):
        if setting(actor, *engine, "router_replay", "mode") not in (None, "disabled"):
            raise ValueError(
                "algorithm.rlcpr_posterior=policy cannot be used with router_replay, since no "
                "rollout has routed the reference answer's tokens"
            )
    is_fused = setting(config.actor_rollout_ref.model, "use_fused_kernels")
    if score != "mean" and (actor.strategy not in ("fsdp", "fsdp2") or is_fused):
        raise ValueError(
            f"algorithm.rlcpr_score={score} reads the actor's logits, so it needs "
            "actor.strategy=fsdp or fsdp2, and model.use_fused_kernels=False. Otherwise set "
            "+algorithm.rlcpr_score=mean, which needs none, but cannot tell 25 from 250"
        )


def _token_limit(config: Any, model_config: Any) -> int | None:
    """Returns the most tokens of a scored text: the model's context, or a micro-batch's limit."""
    actor, rollout = config.actor_rollout_ref.actor, config.actor_rollout_ref.rollout
    limits = [context_length(model_config.hf_config)]
    if rollout.log_prob_use_dynamic_bsz:
        ranks = (
            setting(actor, "ulysses_sequence_parallel_size"),
            setting(actor, "fsdp_config", "ulysses_sequence_parallel_size"),
            setting(actor, "megatron", "context_parallel_size"),
            setting(actor, "veomni", "ulysses_parallel_size"),
        )
        limits.append(rollout.log_prob_max_token_len_per_gpu * max(n or 1 for n in ranks))
    return min(filter(None, limits), default=None)


class Scorer:
    """Scores references with verl's actor. It is made before any worker starts, to refuse early."""

    def __init__(self, config: Any, model_config: Any, splicer: AnswerSplicer) -> None:
        algorithm = config.algorithm
        self._splicer = splicer
        score, baseline = (setting(algorithm, f"rlcpr_{key}") for key in ("score", "baseline"))
        self._score = posteriors.checked_score(
            "algorithm.rlcpr_score", score or posteriors.DEFAULT_SCORE
        )
        self._baseline = check.flag("algorithm.rlcpr_baseline", baseline or False)
        _refuse_unfit_actors(config, self._score)
        self.limit = _token_limit(config, model_config)
        # Text has one position, which such a model takes once and then for each of three axes.
        self._has_axes = hasattr(model_config.processor, "get_rope_index")
        if self._score != "mean":
            splicer.closing_tokens()

    def posteriors(
        self, actor: Any, batch: Any, rollouts: dict[int, Rollout]
    ) -> tuple[Tensor, dict[str, float]]:
        """Returns a posterior for each row, and the metrics to log.

        `rollouts` has each rollout by its last row. The other rows get 0.
        """
        where = {"keys": batch.keys, "partition_id": batch.partition_id}
        rows = list(rollouts)
        truths = list(tq.kv_batch_get(**where, select_fields=["reward_model"])["reward_model"])
        scores, trimmed = posteriors.posteriors(
            self._splicer,
            partial(self._measure, actor, batch),
            list(rollouts.values()),
            [truths[row]["ground_truth"] for row in rows],
            score=self._score,
            baseline=self._baseline,
            limit=self.limit,
        )
        per_row = scores.new_zeros(len(batch.keys))
        per_row[rows] = scores
        share = trimmed / max(len(rows), 1)
        return per_row, {"rlcpr/posterior": scores.mean().item(), "rlcpr/trimmed_share": share}

    def _measure(
        self, actor: Any, batch: Any, texts: list[Scored], closing: list[int] | None
    ) -> list[Measured]:
        """Measures texts with the actor, in calls that are filled up to the size of the batch.

        That number is known to divide among the ranks.
        """
        size = len(batch.keys)
        results = []
        length = min(_FILLER_TOKENS, self.limit or _FILLER_TOKENS)
        filler = Scored((self._splicer.tokenizer.eos_token_id,) * length, 1)
        for first in range(0, len(texts), size):
            real = texts[first : first + size]
            rows = real + [filler] * (size - len(real))
            results += self._through_actor(actor, batch.partition_id, rows, closing)[: len(real)]
        return results

    def _row(self, text: Scored) -> dict[str, Tensor]:
        """Returns a text as a row of verl's, with the answer as its response."""
        tokens = torch.tensor(text.ids)
        count = text.answer_tokens
        ones = torch.ones_like(tokens)
        positions = torch.arange(len(tokens))
        return {
            "input_ids": tokens,
            "attention_mask": ones,
            "position_ids": positions.repeat(4, 1) if self._has_axes else positions,
            "prompts": tokens[:-count],
            "responses": tokens[-count:],
            "response_mask": ones[:count],
            "loss_mask": ones[:count],
        }

    def _through_actor(
        self, actor: Any, partition: str, texts: list[Scored], closing: list[int] | None
    ) -> list[Measured]:
        """Puts texts into verl's queue, has the actor compute their log-probabilities, and reads
        those.
        """
        # A partition of their own, where the replay buffer of an asynchronous run never looks.
        where = {
            "keys": [f"{uuid.uuid4().hex}_0_0" for _ in texts],
            "partition_id": f"{partition}_rlcpr",
        }
        fields = list_of_dict_to_tensordict([self._row(text) for text in texts])
        batch = tq.kv_batch_put(
            **where, fields=fields, tags=[{"seq_len": len(t.ids)} for t in texts]
        )
        wanted = ["log_probs"] if closing is None else ["log_probs", ENDS]
        try:
            batch.extra_info.update(calculate_entropy=False, compute_loss=False, temperature=1.0)
            if closing is not None:
                batch.extra_info[CLOSING_TOKENS] = frozenset(closing)
            actor.compute_log_prob(batch)
            data = tq.kv_batch_get(**where, select_fields=wanted)
        finally:
            tq.kv_clear(**where)
        missing = [name for name in wanted if name not in data]
        if missing:
            raise unsupported(
                "verl", f"its actor returned no {missing[0]}. Do its workers load plug-ins?"
            )
        ends = (
            [0.0] * len(texts) if closing is None else [r[-1].item() for r in data[ENDS].unbind()]
        )
        # Position t holds the log-probability of token t + 1.
        return [
            Measured(row[-1 - text.answer_tokens : -1].tolist(), end)
            for row, text, end in zip(data["log_probs"].unbind(), texts, ends, strict=True)
        ]
