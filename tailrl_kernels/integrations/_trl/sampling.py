"""Makes a trainer that only samples and scores, for `evaluate`."""

import math
from typing import Any

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback
from transformers.trainer_utils import has_length

from .rlcpr import RLCPRTrainer
from .tailrl import TailRLTrainer


class SamplingTrainer(TailRLTrainer):
    """Evaluates with any number of samples for each problem, whatever the batch size."""

    def sample(self, name: str, samples: int) -> dict[str, float]:
        """Evaluates the model, logs it under `name`, and returns TRL's metrics and ours."""
        self._samples_per_problem = samples
        self._tailrl.monitor.describe_evaluations(name, samples)
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        total = len(self.eval_dataset) * samples if has_length(self.eval_dataset) else None
        is_quiet = self.args.disable_tqdm or not self.accelerator.is_main_process
        with tqdm(desc=name, total=total, unit=" samples", disable=is_quiet) as self._progress:
            return self.evaluate()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Returns a loader that repeats each problem as often as it is to be sampled.

        TRL needs whole groups in a batch. So it is told of smaller ones, which the monitor joins:
        48 samples in batches of 32 are three groups of 16.
        """
        self.num_generations_eval = self._samples_per_problem
        loader = super().get_eval_dataloader(eval_dataset)
        batch_size = self.args.per_device_eval_batch_size * self.accelerator.num_processes
        self.num_generations_eval = math.gcd(self._samples_per_problem, batch_size)
        return loader

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        """Samples and scores a batch. It skips the loss, which would take another forward pass."""
        self._generate_and_score_completions(inputs)
        count = len(inputs) * self.accelerator.num_processes
        progress = self._progress
        progress.update(min(count, progress.total - progress.n) if progress.total else count)
        return None, None, None


class SamplingRLCPRTrainer(SamplingTrainer, RLCPRTrainer):
    """The same, with RLCPR's probability reward and exact matches."""

    def sample(self, name: str, samples: int) -> dict[str, float]:
        """Samples as SamplingTrainer does. The prompts must ask for the default marker."""
        self._check_prompts(self.eval_dataset, "the test split")
        return super().sample(name, samples)

    def _follow_train_dataset(self) -> None:
        """Does nothing, since the training set is only a stand-in that TRL asks for."""
