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
from ...lm._scored import Scored
from ...lm._tokens import ReplyReader, Rollout
from .._versions import unsupported
from .engine import ENDS, TokenSets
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

    def __init__(self, config: Any, model_config: Any, reader: ReplyReader) -> None:
        algorithm = config.algorithm
        self._reader = reader
        score, baseline = (setting(algorithm, f"rlcpr_{key}") for key in ("score", "baseline"))
        self._score = posteriors.checked_score(
            "algorithm.rlcpr_score", score or posteriors.DEFAULT_SCORE
        )
        self._baseline = check.flag("algorithm.rlcpr_baseline", baseline or False)
        _refuse_unfit_actors(config, self._score)
        self.limit = _token_limit(config, model_config)
        # Text has one position, which such a model takes once and then for each of three axes.
        self._has_axes = hasattr(model_config.processor, "get_rope_index")

    def grade(self, actor: Any, batch: Any, rollouts: dict[int, Rollout]) -> posteriors.Graded:
        """Scores the references after the rollouts, which are given by their last rows."""
        where = {"keys": batch.keys, "partition_id": batch.partition_id}
        truths = list(tq.kv_batch_get(**where, select_fields=["reward_model"])["reward_model"])
        return posteriors.grade(
            self._reader,
            partial(self._measure, actor, batch),
            list(rollouts.values()),
            [truths[row]["ground_truth"] for row in rollouts],
            score=self._score,
            baseline=self._baseline,
            limit=self.limit,
        )

    def _measure(self, actor: Any, batch: Any, texts: list[Scored]) -> list[list[float]]:
        """Measures texts with the actor, in calls that are filled up to the size of the batch.

        That number is known to divide among the ranks.
        """
        size = len(batch.keys)
        results = []
        length = min(_FILLER_TOKENS, self.limit or _FILLER_TOKENS)
        filler = Scored((self._reader.tokenizer.eos_token_id,) * length, (length - 1,))
        for first in range(0, len(texts), size):
            real = texts[first : first + size]
            rows = real + [filler] * (size - len(real))
            results += self._through_actor(actor, batch.partition_id, rows)[: len(real)]
        return results

    def _row(self, text: Scored, numbers: dict[tuple[int, ...], int]) -> dict[str, Tensor]:
        """Returns a text as a row of verl's, whose response starts with the reference.

        If a set of tokens counts as its last, the set's number stands in that token's place.
        """
        tokens = torch.tensor([*text.ids[:-1], numbers.get(text.last_tokens, text.ids[-1])])
        count = len(tokens) - text.reference[0]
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

    def _through_actor(self, actor: Any, partition: str, texts: list[Scored]) -> list[list[float]]:
        """Puts texts into verl's queue, has the actor compute their log-probabilities, and reads
        those.
        """
        # A partition of their own, where the replay buffer of an asynchronous run never looks.
        where = {
            "keys": [f"{uuid.uuid4().hex}_0_0" for _ in texts],
            "partition_id": f"{partition}_rlcpr",
        }
        sets = sorted({text.last_tokens for text in texts} - {()})
        numbers = {tokens: number for number, tokens in enumerate(sets)}
        fields = list_of_dict_to_tensordict([self._row(text, numbers) for text in texts])
        batch = tq.kv_batch_put(
            **where, fields=fields, tags=[{"seq_len": len(t.ids)} for t in texts]
        )
        wanted = ["log_probs", ENDS] if sets else ["log_probs"]
        try:
            batch.extra_info.update(calculate_entropy=False, compute_loss=False, temperature=1.0)
            if sets:
                batch.extra_info[CLOSING_TOKENS] = TokenSets(sets)
            actor.compute_log_prob(batch)
            data = tq.kv_batch_get(**where, select_fields=wanted)
        finally:
            tq.kv_clear(**where)
        missing = [name for name in wanted if name not in data]
        if missing:
            raise unsupported(
                "verl", f"its actor returned no {missing[0]}. Do its workers load plug-ins?"
            )

        # Position t holds the log-probability of token t + 1.
        rows = {name: data[name].unbind() for name in wanted}
        results = []
        for i, text in enumerate(texts):
            before = [position - 1 - len(text.ids) for position in text.positions]
            results.append(rows["log_probs"][i][before].tolist())
            if text.last_tokens:
                results[-1][-1] = rows[ENDS][i][before[-1]].item()
        return results
