"""RLCPRTrainer: the whole method, from a model and a dataset of prompts and answers."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor
from torch.utils.data import Sampler
from trl.models import unwrap_model_for_generation

from ... import lm
from ..._core import arguments as check
from ..._core.notices import warn_once
from ...lm import _posteriors as posteriors
from ...lm import _references as references
from ...lm._models import CausalModel
from ...lm._passes import measure_with
from ...lm._tokens import ReplyReader, has_media
from .. import _entropies
from .._safeguards import check_prompts_ask_for_a_box
from .config import reads_its_config
from .releases import require_trl
from .retention import Retention
from .rlcpr_adapter import RLCPRAdapter, RLCPRSettings
from .tailrl import TailRLTrainer

_ROWS_OF_A_STREAM = 16  # So many of its prompts are checked.
_MARKER_ARGUMENT = "marker=lm.Marker({opening!r}, {closing!r})"


def _as_list(given: Any) -> list[Any]:
    """Returns an argument that may be None, one value or several as a list."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _is_format_reward(function: Any) -> bool:
    """Whether a function is ``format_reward``: ours, a partial of it, or a user's by that name."""
    return getattr(getattr(function, "func", function), "__name__", "") == "format_reward"


class RLCPRTrainer(TailRLTrainer):
    """Trains without a verifier: the reward is the policy's probability of the reference answer.

    It takes TailRLTrainer's arguments, and these. A resumed run that does not name `score`,
    `format_weight` or ``tie_tolerance`` keeps those of its checkpoint.

    Args:
        model: As for GRPOTrainer.
        reward_funcs: Optional, and added to the reward.
        args: A GRPOConfig or an RLCPRConfig. Its ``reward_weights`` are for `reward_funcs` alone.
        answer_column: The dataset's column of reference answers: text, numbers or lists of those.
        drop_bad_answers: Leave out rows without a usable reference. By default they are an error.
        marker: How answers are marked. By default it is a box, and prompts that do not ask for one
            are an error.
        score: ``"joint"``, the default, ``"closed"`` or ``"mean"``; see ``lm.answer_posteriors``.
        baseline: Subtract each answer's probability without reasoning, as RLPR does.
        format_weight: What a rollout without a final answer loses against those of its group that
            have one, since the probability does not ask for it. It is in no logged reward. By
            default 1, or 0 if one of `reward_funcs` is a ``format_reward``.
        rlcpr: The length penalty: True, False, or its options. ``{"tie_tolerance": None}`` gives
            the paper's rule.
        retention: Sampling by entropy: True, False, or ``quantiles`` and ``filter_rates``.
        entropies: ``[P]``, one per training prompt. By default they are measured once, and kept
            in ``output_dir`` and for each checkpoint.
    """

    train_dataset: Any
    eval_dataset: Any
    _adapter_class = RLCPRAdapter
    _tailrl: RLCPRAdapter

    @reads_its_config
    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *arguments: Any,
        answer_column: str = "answer",
        drop_bad_answers: bool = False,
        marker: lm.Marker | None = None,
        score: str | None = None,
        baseline: bool = False,
        format_weight: float | None = None,
        rlcpr: bool | Mapping[str, Any] = True,
        retention: bool | Mapping[str, Any] = True,
        entropies: Tensor | None = None,
        **keywords: Any,
    ) -> None:
        require_trl("0.26", "RLCPRTrainer", "it reads the trainer's tokens, template and tools")
        self._answer_column = answer_column
        self._drops = check.flag("drop_bad_answers", drop_bad_answers)
        given = {"marker": marker, "score": score, "format_weight": format_weight}
        self._settings = RLCPRSettings(
            marker=lm.Marker() if marker is None else lm.Marker.of(marker),
            score=posteriors.checked_score("score", score or posteriors.DEFAULT_SCORE),
            baseline=check.flag("baseline", baseline),
            retention=retention,
            named={name for name, value in given.items() if value is not None},
        )
        make_sampler = _entropies.sampler_maker("retention", retention)
        if make_sampler is None and entropies is not None:
            raise ValueError("entropies are given, but retention is off")
        if "rlcpr_posterior" in keywords:
            raise TypeError(
                "RLCPRTrainer makes the posteriors itself; rlcpr_posterior is TailRLTrainer's"
            )

        # The posterior goes first among TRL's reward functions.
        def posterior(**columns: Any) -> list[float]:
            return self._posteriors(columns)

        extra = _as_list(reward_funcs)
        if format_weight is None:
            format_weight = float(not any(map(_is_format_reward, extra)))
        format_weight = check.number("format_weight", format_weight)
        if args is not None and args.reward_weights is not None:
            if len(args.reward_weights) != len(extra):
                raise ValueError(
                    f"reward_weights must have one weight for each of the {len(extra)} reward_funcs"
                )
            args = copy.copy(args)
            args.reward_weights = [1.0, *args.reward_weights]
        classes = keywords.get("reward_processing_classes")
        if classes is not None:
            keywords["reward_processing_classes"] = [None, *_as_list(classes)]
        name = None if rlcpr is False else posterior.__name__
        functions = [posterior, *extra]
        super().__init__(
            model, functions, args, *arguments, rlcpr=rlcpr, rlcpr_posterior=name, **keywords
        )
        self._check_set_up()
        self._tailrl.pipeline = replace(self._tailrl.pipeline, format_weight=format_weight)
        self._tailrl.rollouts.marker = self._settings.marker
        self._retention = make_sampler and Retention(self, make_sampler, entropies)
        self._checked_train_dataset: Any = None
        self._follow_train_dataset()
        self._check_eval_dataset()

    @property
    def _reader(self) -> ReplyReader:
        return self._tailrl.rollouts.reader()

    def _uses_zero_3(self) -> bool:
        deepspeed = self.accelerator.state.deepspeed_plugin
        return deepspeed is not None and deepspeed.zero_stage == 3

    def _check_set_up(self) -> None:
        """Refuses a model or a set-up in which the posteriors cannot be computed."""
        if self._uses_zero_3() and not self.args.ds3_gather_for_generation:
            raise ValueError(
                "under ZeRO-3, RLCPRTrainer gathers the model's weights to score references, which "
                "ds3_gather_for_generation=False rules out. Turn that on, or use FSDP"
            )
        if self.args.remove_unused_columns:
            raise ValueError(f"remove_unused_columns would drop the column {self._answer_column!r}")
        CausalModel(self.model)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        """Trains as TailRLTrainer does. A new run's prompts must ask for the default marker."""
        if not resume_from_checkpoint:
            self._check_prompts(self.train_dataset, "train_dataset")
        return super().train(resume_from_checkpoint, *arguments, **keywords)

    def _check_prompts(self, rows: Any, name: str) -> None:
        """Refuses a dataset whose prompts do not ask for the default marker, if that is in use."""
        if "marker" not in self._settings.named:
            rows = rows if hasattr(rows, "__len__") else islice(rows, _ROWS_OF_A_STREAM)
            check_prompts_ask_for_a_box((row.get("prompt") for row in rows), name, _MARKER_ARGUMENT)

    def _follow_train_dataset(self) -> None:
        """Checks the training set if it is new. Users replace it between calls of `train`."""
        given = self.train_dataset
        if given is not self._checked_train_dataset:
            dataset, kept = self._checked(given, "train_dataset")
            if self._retention is not None:
                size = len(given) if hasattr(given, "__len__") else None
                self._retention.follow(dataset, kept, size)
            self.train_dataset = self._checked_train_dataset = dataset

    def _check_eval_dataset(self) -> None:
        """Checks the references of each evaluation set."""
        given: Any = self.eval_dataset
        if isinstance(given, dict):
            self.eval_dataset = {
                name: self._checked(part, f"eval_dataset[{name!r}]")[0]
                for name, part in given.items()
            }
        elif given is not None:
            self.eval_dataset = self._checked(given, "eval_dataset")[0]

    def _checked(self, dataset: Any, name: str) -> tuple[Any, list[int] | None]:
        """Checks a dataset's references.

        Returns it without the rows that are dropped, and the rows that stay if any are.
        """
        column = self._answer_column
        columns = getattr(dataset, "column_names", None)
        if columns is not None and column not in columns:
            raise ValueError(f"answer_column must be one of {columns}, got {column!r}")
        if not hasattr(dataset, "__len__"):  # A stream may never end.
            if self._drops:
                marker = self._settings.marker
                return dataset.filter(lambda row: not references.fault(row[column], marker)), None
            warn_once(
                f"{name} is a stream, so its references are not checked ahead, and a bad one will "
                "end the run. drop_bad_answers=True skips them"
            )
            return dataset, None

        def answers() -> Iterator[Any]:
            for i, row in enumerate(dataset):
                if row.get("image") or row.get("images") or has_media(row.get("prompt", "")):
                    raise ValueError(f"RLCPRTrainer scores text alone; row {i} of {name} has more")
                yield row[column]

        title = f"{name}'s column {column!r}"
        kept = references.usable_rows(
            answers(), self._settings.marker, title, self._drops, "drop_bad_answers=True"
        )
        return dataset if kept is None else dataset.select(kept), kept

    @contextmanager
    def _model_ready(self) -> Iterator[None]:
        """Lets the policy run without gradients, in the run's precision. All ranks must enter."""
        with ExitStack() as stack:
            # ZeRO-3 would trace such passes as part of a step, and then fail in the backward pass.
            if self._uses_zero_3() and self.model_wrapped is not self.model:
                checkpointing = self.args.gradient_checkpointing_kwargs
                gathered = unwrap_model_for_generation(
                    self.model_wrapped,
                    self.accelerator,
                    gradient_checkpointing_kwargs=checkpointing,
                )
                stack.enter_context(gathered)
            stack.enter_context(self.accelerator.autocast())
            yield

    def _posteriors(self, columns: dict[str, Any]) -> list[float]:
        """Scores the reference after each of this rank's latest rollouts, with the policy."""
        args = self.args
        is_training = self.model.training
        size = args.per_device_train_batch_size if is_training else args.per_device_eval_batch_size
        policy = CausalModel(self.model)  # Not unwrapped, since FSDP's wrapper gathers the weights.
        with self._model_ready(), policy.evaluating():
            graded = posteriors.grade(
                self._reader,
                partial(measure_with, policy, size),
                self._tailrl.rollouts.tokens(),
                columns[self._answer_column],
                score=self._settings.score,
                baseline=self._settings.baseline,
                limit=policy.context_length,
            )
        self._tailrl.graded = graded
        return graded.posteriors.tolist()

    def get_train_dataloader(self) -> Any:
        """Returns TRL's loader, after checking a training set that is new."""
        self._follow_train_dataset()
        return super().get_train_dataloader()

    def _get_train_sampler(self, dataset: Any = None) -> Sampler[int]:
        if self._retention is None:
            return super()._get_train_sampler(dataset)
        self._follow_train_dataset()
        return self._retention.sampler()
