"""Best-of-k and the log of rewards, for the batches of all ranks."""

from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import has_length

from ..._pipeline.batch import Batch
from ..._pipeline.metrics import answer_metrics, best_of_k_metrics
from ..._reward_log import RewardLog


class Monitor:
    """Measures TRL's own totals. Groups count by their size, so Best-of-1 is TRL's ``reward``."""

    def __init__(self, args: Any, is_main_process: bool) -> None:
        self._log = RewardLog(args.output_dir) if args.log_completions and is_main_process else None
        self._evaluated: list[Batch] = []

    def start_training(self, checkpoint: Path | None) -> None:
        """Records in the log where training begins."""
        if self._log is not None:
            self._log.start(checkpoint)

    def add_training_batch(self, step: int, batch: Batch) -> dict[str, float]:
        """Logs the batch, and returns its metrics."""
        if self._log is not None:
            self._log.add("train", step, batch)
        return best_of_k_metrics(batch, weigh_by_size=True) | answer_metrics(batch)

    def start_evaluation(self) -> None:
        """Forgets the batches of the last evaluation."""
        self._evaluated = []

    def add_evaluation_batch(self, batch: Batch) -> None:
        """Keeps the batch until `end_evaluation`."""
        self._evaluated.append(batch)

    def end_evaluation(self, split: str, step: int, dataset: Any) -> dict[str, float]:
        """Logs the whole evaluation as one batch, and returns its metrics."""
        if not self._evaluated:
            return {}
        # On several ranks, the last batch was filled up with the first prompts.
        whole = _joined(self._evaluated, len(dataset) if has_length(dataset) else None)
        if self._log is not None:
            self._log.add(split, step, whole)
        metrics = best_of_k_metrics(whole, f"{split}_tailrl/", weigh_by_size=True)
        return metrics | answer_metrics(whole, f"{split}_rlcpr/")


def _joined(batches: list[Batch], groups: int | None) -> Batch:
    """Returns the first `groups` groups of the batches as one batch."""
    scores = []
    for batch in batches:
        assert batch.functions is not None
        by_function, weights = batch.functions
        scores.append(by_function.view(batch.grouping.count, -1, len(weights)))
    problems = [problem for batch in batches for problem in batch.problems or ()]
    whole = Batch.of_functions(torch.cat(scores)[:groups], weights)
    for name in ("answered", "exact_matches"):
        if getattr(batches[0], name) is not None:
            flags = torch.cat([getattr(batch, name).flatten() for batch in batches])
            whole = whole.with_columns(**{name: flags[: whole.rewards.numel()]})
    return whole._replace(problems=problems[:groups])
