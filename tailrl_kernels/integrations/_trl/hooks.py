"""Where this library enters a GRPOTrainer, which has no hook for advantages.

The trainer gets a class that is made for it, with two layers of overrides:

    OuterHooks -> the subclass, if there is one -> InnerHooks -> GRPOTrainer

The inner layer acts as TRL itself would, so a subclass that calls `super()` sees our advantages.
The outer one sees what TRL's step finally gets, such as rewards that a subclass has shaped. Both
hand over to the trainer's adapter, so that a subclass's own names never meet ours.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.data import IterableDataset
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ...lm._replies import Replies
from .lora import load_default_adapter
from .problems import ROW, NumberedRows

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer

    from .adapter import Adapter
else:
    _Trainer = object


@contextmanager
def _keeping_the_mode(model: Any) -> Iterator[None]:
    """Restores a model's mode, which tells an evaluation from training.

    Continuous batching and Unsloth end their generation in training mode, whatever it was.
    """
    is_training = model.training
    yield
    if model.training != is_training:
        model.train(is_training)


class InnerHooks(_Trainer):
    """The overrides between GRPOTrainer and its subclasses."""

    _tailrl: "Adapter"

    def _generate_and_score_completions(self, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        """Runs TRL's step, and then replaces its advantages."""
        problems = self._tailrl.start_batch(inputs)
        with _keeping_the_mode(self.model):
            output = super()._generate_and_score_completions(inputs, *arguments, **keywords)
        self._tailrl.finish_batch(output, problems)
        return output

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        """Computes TRL's loss, of a batch that still has our advantages."""
        compute = super().compute_loss
        return self._tailrl.loss_check.compute(
            lambda batch: compute(model, batch, *arguments, **keywords),
            inputs,
            is_trls=type(self)._compute_loss is InnerHooks._compute_loss,
        )

    def _compute_loss(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        """The same, for a subclass that overrides this part of the loss."""
        compute = super()._compute_loss
        return self._tailrl.loss_check.compute(
            lambda batch: compute(model, batch, *arguments, **keywords), inputs, is_trls=True
        )

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        """Evaluates as TRL does, and adds Best-of-k over the whole set."""
        monitor = self._tailrl.monitor
        monitor.start_evaluation()
        output = super().evaluation_loop(dataloader, *arguments, **keywords)
        split = keywords.get("metric_key_prefix", "eval")
        output.metrics.update(monitor.end_evaluation(split, dataloader.dataset))
        return output

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """Returns the trainer's loader, whose rows also hold their numbers, for the log."""
        rows = dataset if isinstance(dataset, IterableDataset) else NumberedRows(dataset)
        make_sampler = sampler_fn and (lambda _: sampler_fn(dataset))
        return super()._get_dataloader(
            rows, description, batch_size, make_sampler, *arguments, **keywords
        )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Loads a checkpoint's weights, with the LoRA adapter that transformers may skip."""
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        if not self.is_fsdp_enabled:  # It has a loader of its own.
            load_default_adapter(
                self.model if model is None else model, Path(resume_from_checkpoint)
            )

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **keywords: Any) -> None:
        """Saves a checkpoint, with this library's files."""
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        self._tailrl.monitor.mark_weights(name)
        if self.args.should_save:  # First, since the rest may upload the folder.
            self._tailrl.save_into(Path(self._get_output_dir(trial), name))
        super()._save_checkpoint(model, trial, *arguments, **keywords)


class OuterHooks(_Trainer):
    """The overrides above all of a trainer's classes."""

    _tailrl: "Adapter"

    # Not `train`, which Unsloth binds to the instance, and whose checkpoint may be only `True`.
    def _inner_training_loop(
        self,
        batch_size: Any = None,
        args: Any = None,
        resume_from_checkpoint: Any = None,
        **keywords: Any,
    ) -> Any:
        """Trains. A resumed run is first compared with its checkpoint's settings."""
        checkpoint = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        self._tailrl.start_training(checkpoint)
        output = super()._inner_training_loop(
            batch_size=batch_size,
            args=args,
            resume_from_checkpoint=resume_from_checkpoint,
            **keywords,
        )
        if not self.args.load_best_model_at_end:  # With it, the weights are of an earlier step.
            self._tailrl.monitor.mark_weights()
        return output

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        """Computes a micro-batch's gradient, and refuses one that did not use our advantages."""
        loss = super().training_step(*arguments, **keywords)
        self._tailrl.loss_check.check_step()
        return loss

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        """Computes the trainer's loss, of a batch that has our advantages."""
        compute = super().compute_loss
        return self._tailrl.loss_check.compute(
            lambda batch: compute(model, batch, *arguments, **keywords), inputs, is_trls=False
        )

    def _generate(self, *arguments: Any, **keywords: Any) -> Any:
        """Generates as the trainer does, and keeps the token ids."""
        with _keeping_the_mode(self.model):
            result = super()._generate(*arguments, **keywords)
        self._tailrl.rollouts.keep_generated(result)
        return result

    def _calculate_rewards(
        self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any
    ) -> Tensor:
        """Calls the reward functions as the trainer does, and keeps the scores of all ranks."""
        rollouts = self._tailrl.rollouts
        rollouts.keep_scored(prompts, completion_ids_list)
        replies = Replies(completions, rollouts.answered)
        by_function = super()._calculate_rewards(inputs, prompts, replies, completion_ids_list)
        return self._tailrl.keep_scores(by_function)

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        """Numbers the rows for older releases, which make their training loader from the result."""
        rows = super()._remove_unused_columns(dataset, description)
        return NumberedRows(rows) if description == "training" else rows

    def _set_signature_columns_if_needed(self) -> None:
        """Lists the columns that ``remove_unused_columns`` keeps, with the rows' numbers."""
        super()._set_signature_columns_if_needed()
        if ROW not in self._signature_columns:
            self._signature_columns.append(ROW)
