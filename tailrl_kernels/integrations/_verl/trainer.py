"""What the plug-in does around the start, the steps and the checkpoints of verl's default trainer.

Each hook gets the trainer, the estimator's name if it is ours, and verl's own method.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transfer_queue as tq
from omegaconf import OmegaConf
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.v1 import trainer_base
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
from verl.utils.config import omega_conf_to_dataclass

from _tailrl_verl_plugin import uses_our_reward

from ...lm._markers import Marker
from ...lm._posteriors import DEFAULT_SCORE
from ...lm._tokens import ReplyReader, Rollout
from .. import _entropies, _stored
from .._safeguards import SignalWatch
from .._versions import unsupported
from . import dataset, rewards, settings
from .actor import Scorer
from .batch import Step, current_step, rows_of
from .sampler import Entropies
from .settings import setting
from .validation import validation_metrics


@dataclass
class _Run:
    """What the plug-in keeps on the trainer between its hooks."""

    settings: dict[str, Any]  # As a checkpoint records them.
    scorer: Scorer | None = None
    entropies: Entropies | None = None
    format_reader: ReplyReader | None = None  # If the reward function is our format reward.
    watch: SignalWatch = field(
        default_factory=partial(SignalWatch, "algorithm.rlcpr_marker", "algorithm.rlcpr_score")
    )


def _resumed_checkpoint(trainer: Any) -> Path | None:
    """Returns the checkpoint that verl will resume from, or None."""
    if trainer.resume_mode == "resume_path":
        return Path(trainer.resume_from_path).absolute()
    latest = trainer.resume_mode == "auto" and find_latest_ckpt_path(trainer.default_local_dir)
    return Path(latest) if latest else None


def _fill_in(config: Any, record: _stored.Record | None) -> None:
    """Gives the settings that are not named their defaults, or the resumed checkpoint's values."""
    algorithm = config.algorithm
    for name, value in {"score": DEFAULT_SCORE, **rewards.default_weights(config)}.items():
        if setting(algorithm, f"rlcpr_{name}") is not None:
            continue
        value = value if record is None else record.inherited(name, value)
        if value is None:
            raise ValueError(
                "a reward function or model is configured beside the policy's posteriors. Set "
                "+algorithm.rlcpr_reward_weight=1 to add its score to them, or 0 to only log it"
            )
        OmegaConf.update(algorithm, f"rlcpr_{name}", value, force_add=True)


def _keep_tie_tolerance(algorithm: Any, ours: settings.Settings, record: _stored.Record) -> None:
    """Gives a resumed run's length penalty the checkpoint's tolerance, unless it names one."""
    penalty = ours.pipeline.length_penalty
    if penalty is not None:
        options = {} if algorithm.rlcpr is True else setting(algorithm, "rlcpr")
        options["tie_tolerance"] = record.tie_tolerance(penalty)
        OmegaConf.update(algorithm, "rlcpr", options, merge=False, force_add=True)


def _to_record(name: str | None, algorithm: Any) -> dict[str, Any]:
    """Returns the settings as a checkpoint records them."""
    ours = settings.Settings.of(name, algorithm)
    if not ours.by_policy:
        return ours.pipeline.settings()
    return ours.pipeline.settings() | {
        "score": repr(algorithm.rlcpr_score),
        "marker": repr(settings.marker_of(algorithm)),
        "baseline": repr(settings.is_on(algorithm, "rlcpr_baseline")),
        "format_weight": ours.pipeline.format_weight,
        "reward_weight": ours.reward_weight,
    }


def start(trainer: Any, name: str | None, load_data: Callable[[], None]) -> None:
    """Checks all settings before any worker starts, and then loads and checks the data."""
    config = trainer.config
    algorithm = trainer.config.algorithm
    ours = settings.check(config, name, is_default_trainer=True)
    checkpoint = _resumed_checkpoint(config.trainer)
    record = None if checkpoint is None else _stored.Record(checkpoint)
    if ours.by_policy:
        _fill_in(config, record)
    if record is not None:
        _keep_tie_tolerance(algorithm, ours, record)
    run = trainer._tailrl_run = _Run(_to_record(name, algorithm))
    if record is not None:
        record.warn_of_changes(run.settings)
    make = _entropies.sampler_maker("algorithm.rlcpr_sampler", setting(algorithm, "rlcpr_sampler"))
    rewards.set_up(config, trainer.tokenizer)
    if make is None and not ours.by_policy and not uses_our_reward(config):
        return load_data()

    model_config = omega_conf_to_dataclass(config.actor_rollout_ref.model)

    def reader_for(marker: Marker) -> ReplyReader:
        return ReplyReader(
            trainer.processor or trainer.tokenizer, marker, model_config.generation_config
        )

    reader = reader_for(settings.marker_of(algorithm))
    if uses_our_reward(config):
        marker = setting(config.reward.custom_reward_function, "reward_kwargs", "marker")
        run.format_reader = reader_for(Marker.of(marker))
    scorer = run.scorer = Scorer(config, model_config, reader) if ours.by_policy else None
    create = trainer_base.create_rl_dataset

    def create_and_check(*arguments: Any, is_train: bool, **keywords: Any) -> Any:
        rows = create(*arguments, is_train=is_train, **keywords)
        if is_train and trainer.processor is not None and (scorer or make):
            dataset.refuse_media(rows, config.data)
        if is_train and (scorer or make) and record is None:
            dataset.check_marker(rows, config)
        if is_train and scorer is not None:
            return dataset.with_usable_answers(rows, config, reader, scorer.limit)
        return rows

    # Within verl's method, so that its count of steps goes by the rows that are kept.
    trainer_base.create_rl_dataset = create_and_check
    try:
        load_data()
    finally:
        trainer_base.create_rl_dataset = create
    if make is not None:
        run.entropies = Entropies(trainer, model_config, reader, checkpoint)
        run.entropies.replace_loader(trainer, make)


def _run_of(trainer: Any, name: str | None) -> _Run:
    """Returns the trainer's `_Run`.

    It is made here if a subclass loaded its data without `start`.
    """
    if not hasattr(trainer, "_tailrl_run"):
        if settings.check(trainer.config, name, True).by_policy:
            raise unsupported("verl", "the trainer did not call PPOTrainer._init_dataloader")
        trainer._tailrl_run = _Run(_to_record(name, trainer.config.algorithm))
    return trainer._tailrl_run


def around_saving(trainer: Any, name: str | None, save: Callable[[], None]) -> None:
    """Saves our files and then verl's, so that no complete checkpoint lacks them."""
    run = _run_of(trainer, name)
    folder = Path(trainer.config.trainer.default_local_dir, f"global_step_{trainer.global_steps}")
    _stored.save(folder, run.settings)
    if run.entropies is not None:
        run.entropies.save(folder)
    save()


def _get(batch: Any, *fields: str) -> list[Any]:
    """Reads fields of the batch from verl's queue, each as a tensor for each row."""
    data = tq.kv_batch_get(
        keys=batch.keys, partition_id=batch.partition_id, select_fields=[*fields]
    )
    return [data[field].unbind() for field in fields]


def _put_on_last_tokens(batch: Any, field: str, values: Tensor) -> None:
    """Writes per-token rewards to verl's queue, with each row's value at its last token."""
    rows = [torch.zeros(len(mask)) for mask in _get(batch, "response_mask")[0]]
    for row, value in zip(rows, values.tolist(), strict=True):
        row[-1:] = value
    fields = TensorDict(
        {field: torch.nested.as_nested_tensor(rows, layout=torch.jagged)}, len(rows)
    )
    tq.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)


def _read_replies(trainer: Any, batch: Any, step: Step) -> str:
    """Finds the rollouts' answers, and scores their references, as the settings ask.

    Returns one of the replies that were scored, for a warning.
    """
    run = trainer._tailrl_run
    rows = rows_of(batch.keys)
    prompts, responses, masks = _get(batch, "prompts", "responses", "response_mask")
    real = sorted(row for row in rows.last.tolist() if not batch.tags[row].get("is_padding"))
    rollouts = {row: Rollout(prompts[row].tolist(), responses[row], masks[row]) for row in real}

    def by_row(values: Tensor) -> Tensor:
        """Gives each row the value of its rollout, and padding 0."""
        per_row = values.new_zeros(len(batch.keys))
        per_row[real] = values
        return rows.spread(per_row[rows.last])

    if run.format_reader is not None:  # The function saw text, which does not show who wrote it.
        answered = [bool(run.format_reader.read(x).answers) for x in rollouts.values()]
        _put_on_last_tokens(batch, "rm_scores", by_row(torch.tensor(answered)))
    if run.scorer is None:
        return ""
    graded = run.scorer.grade(trainer.actor_rollout_wg, batch, rollouts)
    step.posteriors = by_row(graded.posteriors)
    for name in ("answered", "exact_matches", "log_chances"):
        step.answers[name] = by_row(getattr(graded, name))
    step.metrics["rlcpr/posterior"] = graded.posteriors.mean().item()
    step.metrics["rlcpr/trimmed_share"] = graded.is_trimmed.float().mean().item()
    return next(iter(graded.replies), "")


def around_advantages(
    trainer: Any, name: str | None, original: Callable[[], Any], batch: Any, metrics: dict[str, Any]
) -> Any:
    """Runs verl's advantage step, and passes to the estimator what verl does not tell it."""
    run = _run_of(trainer, name)
    is_padding = np.array([bool(tag.get("is_padding")) for tag in batch.tags], dtype=bool)
    step = Step(is_padding=torch.from_numpy(is_padding))
    reply = ""
    if run.scorer is not None or run.format_reader is not None:
        reply = _read_replies(trainer, batch, step)
    token = current_step.set(step)
    try:
        result = original()
    finally:
        current_step.reset(token)
    if step.rewards is not None:  # For `critic/rewards`. `critic/score` stays the function's.
        _put_on_last_tokens(batch, "token_level_rewards", step.rewards)
    if run.scorer is not None and step.batch is not None:
        algorithm = trainer.config.algorithm
        run.watch.add(step.batch, reply, settings.marker_of(algorithm), algorithm.rlcpr_score)
    metrics.update(step.metrics)
    return result


def around_validation(
    trainer: Any,
    name: str | None,
    original: Callable[[], dict[str, float]],
    data_sources: Any,
    sample_uids: Any,
    reward_extra_infos_dict: dict[str, Any],
    sample_turns: Any = None,
    expected_acc_counts: dict[tuple[str, str], int] | None = None,
    **_: Any,
) -> dict[str, float]:
    """Adds the unbiased Best-of-k to verl's metrics, whose own best@k draws with replacement."""
    return original() | validation_metrics(
        data_sources, sample_uids, reward_extra_infos_dict, expected_acc_counts or {}
    )
