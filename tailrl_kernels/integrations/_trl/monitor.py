"""Best-of-k and the log of rewards, for the batches of all ranks."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from ..._pipeline.batch import Batch
from ..._pipeline.metrics import answer_metrics, best_of_k_metrics
from ..._reward_log import Problem, RewardLog
from . import problems
from .weights import fingerprint


def _step_of(checkpoint: Path) -> int:
    """Returns the step at which a checkpoint was saved."""
    return json.loads((checkpoint / TRAINER_STATE_NAME).read_text())["global_step"]


class Monitor:
    """Measures TRL's own totals. Groups count by their size, so Best-of-1 is TRL's ``reward``.

    All ranks must call each method, and the first writes the log.
    """

    def __init__(self, trainer: Any, bounds: dict[str, list[float]]) -> None:
        self._trainer = trainer
        self._bounds = bounds
        self._evaluated: list[Batch] = []
        self._checked_modes: set[bool] = set()
        self._model_name: str | None = None
        self._samples: int | None = None
        self.last_evaluation: Batch | None = None

    def _log(self) -> RewardLog | None:
        """Returns the log, if this rank writes it."""
        trainer = self._trainer
        return RewardLog(trainer.args.output_dir) if trainer.accelerator.is_main_process else None

    def _fingerprint(self) -> str:
        return fingerprint(self._trainer.model, self._trainer.accelerator)

    def start_training(self, checkpoint: Path | None) -> None:
        """Records where training begins."""
        self._checked_modes.clear()
        of_model = self._fingerprint() if checkpoint is None else None
        log = self._log()
        if log is not None and checkpoint is not None:
            log.continue_from(checkpoint.parent)
            log.start(_step_of(checkpoint))
        elif log is not None:
            log.start(0, of_model)

    def mark_weights(self, checkpoint: str | None = None) -> None:
        """Records what the weights are at this step, so that a later evaluation can be dated."""
        of_model = self._fingerprint()
        log = self._log()
        if log is not None:
            log.mark(self._trainer.state.global_step, of_model, checkpoint)

    def problems_of(self, inputs: Any, group_size: int) -> list[Problem]:
        """Returns the problem of each group. The first batch of each mode is checked, too."""
        is_training = self._trainer.model.training
        is_first = is_training not in self._checked_modes
        self._checked_modes.add(is_training)
        return problems.identify(
            inputs,
            self._trainer.accelerator,
            group_size,
            with_contents=not is_training,
            checks_groups=is_first,
        )

    def add_training_batch(self, batch: Batch) -> dict[str, float]:
        """Logs the batch, and returns its metrics."""
        log = self._log()
        if log is not None:
            step = self._trainer.state.global_step + 1
            log.add("train", step, batch, self._trainer.reward_func_names, self._bounds)
        return best_of_k_metrics(batch, weigh_by_size=True) | answer_metrics(batch)

    def describe_evaluations(self, model_name: str, samples: int) -> None:
        """Sets the model's name in the log, and how many adjacent rollouts answer one problem."""
        self._model_name = model_name
        self._samples = samples

    def start_evaluation(self) -> None:
        """Forgets the batches of the last evaluation."""
        self._evaluated = []

    def add_evaluation_batch(self, batch: Batch) -> None:
        """Keeps the batch until `end_evaluation`."""
        self._evaluated.append(batch)

    def end_evaluation(self, split: str, dataset: Any) -> dict[str, float]:
        """Logs the whole evaluation as one batch, and returns its metrics."""
        if not self._evaluated:
            return {}
        trainer = self._trainer
        group_size = self._evaluated[0].rewards.numel() // self._evaluated[0].grouping.count
        parts = (self._samples or group_size) // group_size
        whole = _joined(self._evaluated, self._count_problems(dataset, parts), parts)
        self.last_evaluation = whole
        model = self._describe_model()
        log = self._log()
        if log is not None:
            name = "eval_train" if split == "train" else split  # That one is for training batches.
            step = trainer.state.global_step
            log.add(name, step, whole, trainer.reward_func_names, self._bounds, model=model)
        metrics = best_of_k_metrics(whole, f"{split}_tailrl/", weigh_by_size=True)
        return metrics | answer_metrics(whole, f"{split}_rlcpr/")

    def _count_problems(self, dataset: Any, parts: int) -> int:
        """Counts the evaluation's problems, without the first ones that fill up its last batch.

        Only several ranks need those. A stream has no length, so there they are known as repeats.
        Each problem is `parts` adjacent groups.
        """
        if has_length(dataset):
            return len(dataset)
        seen = [problem for batch in self._evaluated for problem in batch.problems or ()]
        if self._trainer.accelerator.num_processes > 1:
            for count in range(max(1, len(seen) - self._evaluated[-1].grouping.count), len(seen)):
                if count % parts == 0 and seen[count:] == seen[: len(seen) - count]:
                    return count // parts
        return len(seen) // parts

    def _describe_model(self) -> dict[str, Any]:
        """Returns what is known of the model that is evaluated, for the log."""
        trainer = self._trainer
        described = {"fingerprint": self._fingerprint(), "in_training": trainer.is_in_train}
        if trainer.is_in_train or trainer.state.global_step > 0:
            return described

        # This trainer has not trained it, so it is still what was loaded.
        name = self._model_name or str(getattr(trainer.model, "name_or_path", ""))
        folder = Path(name)
        if name and (folder / TRAINER_STATE_NAME).is_file():
            described["step"] = _step_of(folder)
            if folder.resolve().parent == Path(trainer.args.output_dir).resolve():
                described["checkpoint"] = folder.name
        return described | {"name": name}


def _joined(batches: list[Batch], count: int, parts: int) -> Batch:
    """Returns the first `count` problems as one batch. Each is `parts` groups, which become one."""
    scores = []
    for batch in batches:
        assert batch.functions is not None
        by_function, weights = batch.functions
        scores.append(by_function.view(batch.grouping.count, -1, len(weights)))
    seen = [problem for batch in batches for problem in batch.problems or ()]
    by_problem = torch.cat(scores)[: count * parts].unflatten(0, (-1, parts)).flatten(1, 2)
    whole = Batch.of_functions(by_problem, weights)
    for name in ("answered", "exact_matches"):
        if getattr(batches[0], name) is not None:
            flags = torch.cat([getattr(batch, name).flatten() for batch in batches])
            whole = whole.with_columns(**{name: flags[: whole.rewards.numel()]})
    return whole._replace(problems=seen[: count * parts : parts])
