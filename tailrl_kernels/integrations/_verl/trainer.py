"""What RLCPR needs from verl's default trainer: the policy's posteriors, and the sampler."""

import uuid
from collections.abc import Callable
from typing import Any

import ray
import torch
import transfer_queue as tq
from torch import Tensor
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from ... import lm
from ..._api.rlcpr import probability_reward
from ..._core import arguments as check
from ..._core.text import Scored, prompt_ids, with_reference
from .. import _entropies
from .batch import Step, VerlRecipe, current_step, rows_of, setting, uses_policy_posteriors


def _marker(algorithm: Any) -> lm.Marker:
    return lm.Marker.of(setting(algorithm, "rlcpr_marker") or {})


def _sampler_maker(algorithm: Any) -> Any:
    return _entropies.sampler_maker("algorithm.rlcpr_sampler", setting(algorithm, "rlcpr_sampler"))


def check_settings(trainer: Any, name: str | None) -> None:
    """Before any worker starts. `name` is None for an estimator of verl's own."""
    algorithm = trainer.config.algorithm
    VerlRecipe(name, algorithm).check_group_size(trainer.config.actor_rollout_ref.rollout.n)
    _marker(algorithm)
    _sampler_maker(algorithm)


def _actor_scores(trainer: Any, partition: str, texts: list[Scored]) -> Tensor:
    """Extra rows go through the actor, and then leave the queue."""
    rows, tags = [], []
    for ids, count in texts:
        tokens, ones = torch.tensor(ids), torch.ones(len(ids), dtype=torch.int64)
        rows.append(
            {
                "input_ids": tokens,
                "attention_mask": ones,
                "position_ids": torch.arange(len(ids)),
                "prompts": tokens[:-count],
                "responses": tokens[-count:],
                "response_mask": ones[:count],
                "loss_mask": ones[:count],
            }
        )
        tags.append({"seq_len": len(ids)})
    # A partition of their own, where the replay buffer of an asynchronous run never looks.
    where = {
        "keys": [f"{uuid.uuid4().hex}_0_0" for _ in rows],
        "partition_id": f"{partition}_rlcpr",
    }
    batch = tq.kv_batch_put(**where, fields=list_of_dict_to_tensordict(rows), tags=tags)
    try:
        batch.extra_info.update(calculate_entropy=False, compute_loss=False, temperature=1.0)
        trainer.actor_rollout_wg.compute_log_prob(batch)
        log_probs = tq.kv_batch_get(**where, select_fields=["log_probs"])["log_probs"].unbind()
    finally:
        tq.kv_clear(**where)
    # Position t holds the log-probability of token t + 1.
    answers = [
        row[-1 - text.answer_tokens : -1].float()
        for row, text in zip(log_probs, texts, strict=True)
    ]
    padded = torch.nn.utils.rnn.pad_sequence(answers, batch_first=True, padding_value=torch.inf)
    return probability_reward(padded.clamp(-1e4, 0), padded != torch.inf)


def _posteriors(trainer: Any, batch: Any) -> Tensor:
    """Per row. As many rows as the batch has go to the actor, so they divide among its ranks."""
    if trainer.processor is not None:
        raise ValueError(
            "algorithm.rlcpr_posterior=policy scores text alone, not a multimodal model"
        )
    algorithm, tokenizer = trainer.config.algorithm, trainer.tokenizer
    fields = ["prompts", "responses", "reward_model"]
    data = tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=fields)
    if "reward_model" not in data:
        raise ValueError(
            "algorithm.rlcpr_posterior=policy needs the dataset's reward_model.ground_truth"
        )
    prompts, responses, truths = (
        data["prompts"].unbind(),
        data["responses"].unbind(),
        list(data["reward_model"]),
    )
    scored = [row for row in rows_of(batch.keys).last if not batch.tags[row].get("is_padding")]
    marker = _marker(algorithm)

    def scores(has_reasoning: bool) -> Tensor:
        texts = [Scored((tokenizer.eos_token_id,) * 2, 1)] * len(batch.keys)
        for row in scored:
            reasoning = responses[row] if has_reasoning else ""
            texts[row] = with_reference(
                tokenizer, prompts[row].tolist(), reasoning, truths[row]["ground_truth"], marker
            )
        return _actor_scores(trainer, batch.partition_id, texts)

    if check.flag("algorithm.rlcpr_baseline", setting(algorithm, "rlcpr_baseline") or False):
        return (scores(True) - scores(False)).clamp(min=0)
    return scores(True)


def around_advantages(
    trainer: Any, batch: Any, metrics: dict[str, Any], original: Callable[[], Any]
) -> Any:
    step = Step(
        _posteriors(trainer, batch) if uses_policy_posteriors(trainer.config.algorithm) else None
    )
    token = current_step.set(step)
    try:
        result = original()
    finally:
        current_step.reset(token)
    metrics.update(step.figures)
    return result


def _entropies_on_a_worker(
    path: str, trust: bool, tokenizer: Any, prompts: list[list[int]], marker: lm.Marker
) -> Tensor:
    from transformers import AutoModelForCausalLM

    placement = {"device_map": "auto"} if torch.cuda.is_available() else {}
    model = AutoModelForCausalLM.from_pretrained(
        path, trust_remote_code=trust, dtype="auto", **placement
    )
    return lm.direct_entropies(
        model, tokenizer, prompts, marker=marker, batch_size=32, distributed=False
    ).cpu()


def _measure(trainer: Any, prompts: list[list[int]]) -> Tensor:
    """On the cluster's GPUs, which the trainer's workers have not taken yet."""
    config = trainer.config
    gpus = config.trainer.n_gpus_per_node * config.trainer.nnodes
    gpus = min(gpus, int(ray.cluster_resources().get("GPU", 0)))
    # A model that needs several GPUs to generate needs them here too.
    each = min(
        config.actor_rollout_ref.rollout.tensor_model_parallel_size,
        config.trainer.n_gpus_per_node,
        gpus,
    )
    tasks, model = gpus // each if gpus else 1, config.actor_rollout_ref.model
    task = ray.remote(num_gpus=each, max_calls=1)(_entropies_on_a_worker)
    shared = model.path, bool(model.get("trust_remote_code")), trainer.tokenizer
    parts = ray.get(
        [task.remote(*shared, prompts[i::tasks], _marker(config.algorithm)) for i in range(tasks)]
    )
    entropies = torch.empty(len(prompts), dtype=torch.float32)
    for i, part in enumerate(parts):
        entropies[i::tasks] = part
    return entropies


def use_retention_sampler(trainer: Any) -> None:
    """Replaces the training loader with one that draws by entropy, if the settings ask for that."""
    config, make = trainer.config, _sampler_maker(trainer.config.algorithm)
    if make is None:
        return
    dataset, template = trainer.train_dataset, setting(config.data, "apply_chat_template_kwargs")
    prompts = [
        prompt_ids(trainer.tokenizer, dataset[i]["raw_prompt"], template)
        for i in range(len(dataset))
    ]
    keys = {
        "prompts": _entropies.digest(prompts),
        "model": _entropies.digest(config.actor_rollout_ref.model.path, _marker(config.algorithm)),
    }
    entropies = _entropies.read(config.trainer.default_local_dir, **keys)
    if entropies is None:
        entropies = _measure(trainer, prompts)
        _entropies.write(config.trainer.default_local_dir, entropies, **keys)
    old = trainer.train_dataloader
    trainer.train_dataloader = StatefulDataLoader(
        dataset,
        batch_size=old.batch_size,
        num_workers=old.num_workers,
        drop_last=old.drop_last,
        collate_fn=old.collate_fn,
        sampler=make(
            entropies, len(dataset) // old.batch_size * old.batch_size, config.data.get("seed") or 0
        ),
    )
