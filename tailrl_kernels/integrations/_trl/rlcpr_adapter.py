"""What RLCPRTrainer adds to the adapter: the rollouts' answers, and more in its checkpoints."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._pipeline.batch import Batch
from ..._pipeline.rewards import missing_answers
from ...lm._markers import Marker
from ...lm._posteriors import Graded
from .. import _stored
from .._safeguards import SignalWatch
from .adapter import Adapter
from .card import name_the_method


@dataclass
class RLCPRSettings:
    """The arguments of RLCPRTrainer that a checkpoint records.

    `named` has those that the user gave, which a resumed run does not take from its checkpoint.
    """

    marker: Marker
    score: str
    baseline: bool
    retention: Any
    named: set[str]


class RLCPRAdapter(Adapter):
    """The adapter of an RLCPRTrainer."""

    graded: Graded  # This rank's latest rollouts. The trainer's reward function sets it.

    def attach_to(self, trainer: Any) -> None:
        """Hooks the trainer, and shares its settings."""
        self._settings: RLCPRSettings = trainer._settings
        self._watch = SignalWatch(marker_setting="marker", score_setting="score")
        super().attach_to(trainer)

    def name_the_method(self) -> None:
        """Puts the settings on the model card, with RLCPR's parts."""
        parts = [f"probability reward (`score={self._settings.score!r}`)"]
        if self._settings.retention not in (None, False):
            parts.append("entropy sampler")
        name_the_method(self.trainer, self.pipeline, parts)

    def settings(self) -> dict[str, Any]:
        """Returns the settings that a checkpoint records, with RLCPR's."""
        names = "marker", "score", "baseline", "retention"
        described = {name: repr(getattr(self._settings, name)) for name in names}
        return super().settings() | described | {"format_weight": self.pipeline.format_weight}

    def save_into(self, checkpoint: Path) -> None:
        """Adds the settings and the entropies to a checkpoint."""
        super().save_into(checkpoint)
        if self.trainer._retention is not None:
            self.trainer._retention.save(checkpoint)

    def resume_from(self, checkpoint: Path, record: _stored.Record) -> None:
        """Takes from the checkpoint its entropies, and the settings that the user has not named."""
        settings = self._settings
        if "score" not in settings.named:
            settings.score = record.inherited("score", settings.score)
        weight = self.pipeline.format_weight
        if "format_weight" not in settings.named and weight:
            weight = record.inherited("format_weight", weight)
            self.pipeline = replace(self.pipeline, format_weight=weight)
        super().resume_from(checkpoint, record)
        self.trainer._follow_train_dataset()
        if self.trainer._retention is not None:
            self.trainer._retention.resume(checkpoint)

    def keep_scores(self, by_function: Tensor) -> Tensor:
        """Keeps the scores, and gathers what all ranks found out about the answers."""
        super().keep_scores(by_function)
        accelerator = self.trainer.accelerator
        graded = self.graded
        columns = graded.answered, graded.exact_matches, graded.log_chances, graded.is_trimmed
        local = torch.stack([column.float() for column in columns], 1)
        self._answers = accelerator.gather(local.to(accelerator.device)).cpu()
        self.log_later({"rlcpr/trimmed_share": self._answers[:, 3].mean().item()})
        batch = self.batch(by_function, lengths=None)
        if self.trainer.model.training:
            self._watch.add(batch, graded.replies[0], self._settings.marker, self._settings.score)
        if self.pipeline.estimator is None:  # TRL's own advantages know only what it is given.
            is_missing = batch.grouping.scatter(missing_answers(batch)).to(by_function)
            by_function = by_function.clone()
            by_function[:, 0] -= self.pipeline.format_weight * is_missing
        return by_function

    def batch(self, by_function: Tensor, lengths: Tensor | None) -> Batch:
        """Groups the rewards, with what is known of each rollout's answer."""
        answered, exact_matches, log_chances, _ = self._answers.unbind(1)
        batch = super().batch(by_function, lengths)
        return batch.with_columns(
            answered=answered.bool(), exact_matches=exact_matches.bool(), log_chances=log_chances
        )
