"""Makes sure that a trainer's loss uses this library's advantages, whatever a subclass does.

A copy of the advantages travels in the batch. TRL shuffles and splits it with the other rows, and
so does a subclass that drops or repeats rollouts. At the loss, the two must still be equal.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

_COPY = "_tailrl_advantages"


class _WatchedBatch(dict[str, Any]):
    """A batch that notes whether its advantages are read."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read |= key == "advantages"
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.was_read |= key == "advantages"
        return super().get(key, default)


class LossCheck:
    """The check of one trainer.

    Args:
        trainer: The one whose loss is checked.
        compares: False if the advantages stay the trainer's own, which it is free to change.
    """

    def __init__(self, trainer: Any, compares: bool) -> None:
        self._trainer = trainer
        self._compares = compares
        self._is_read = not compares  # Whether a training loss was seen to read the advantages.

    def _refusal(self, cause: str, advice: str) -> RuntimeError:
        return RuntimeError(
            f"{type(self._trainer).__name__} goes round the hooks of tailrl_kernels, and would not "
            f"train as you asked: {cause}. {advice}"
        )

    def add_copy(self, batch: dict[str, Any]) -> None:
        """Adds the copy to a batch that has its final advantages."""
        batch[_COPY] = batch["advantages"].clone()

    def _check(self, batch: Any) -> None:
        """Refuses a batch whose advantages are not those that the estimator gave."""
        if not isinstance(batch, Mapping) or _COPY not in batch:
            raise self._refusal(
                "a batch has reached the loss from elsewhere than GRPOTrainer's own step",
                "An override of _generate_and_score_completions or _prepare_inputs must call "
                "super(), and pass on every key of the batch",
            )
        advantages = dict(batch).get("advantages")  # From a copy, so as not to count as reading.
        if self._compares and not _are_same(advantages, batch[_COPY]):
            raise self._refusal(
                "the advantages were changed on their way to the loss",
                "To reshape them, pass a function of your own as the estimator",
            )

    def compute(self, loss: Callable[[Any], Any], batch: Any, is_trls: bool) -> Any:
        """Checks a batch, and returns its loss.

        TRL's own loss is known to read the advantages. Any other is watched until it has done so.
        """
        self._check(batch)
        if self._is_read or not self._trainer.model.training:
            return loss(batch)
        if is_trls:
            self._is_read = True
            return loss(batch)
        watched = _WatchedBatch(batch)
        result = loss(watched)
        self._is_read |= watched.was_read
        batch.update(watched)  # A loss may keep things in a batch that it will see again.
        return result

    def check_step(self) -> None:
        """Refuses a step of training whose loss had no use for the advantages."""
        if not self._is_read:
            raise self._refusal(
                "a step of training has not read the advantages",
                'training_step must call compute_loss, and that must read inputs["advantages"]',
            )


def _are_same(advantages: Any, copy: Tensor) -> bool:
    """Whether each row has its copy's value. It may have been cast, or repeated for each token."""
    if not isinstance(advantages, Tensor) or advantages.shape[:1] != copy.shape[:1]:
        return False
    by_row = copy.view(*copy.shape, *[1] * (advantages.dim() - copy.dim()))
    return bool((advantages == by_row.to(advantages)).all())
