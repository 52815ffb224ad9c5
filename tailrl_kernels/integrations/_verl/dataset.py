"""Checks verl's training set for RLCPR, before any model is loaded."""

from typing import Any

from torch.utils.data import Subset

from ..._core import arguments as check
from ...lm import _references as references
from ...lm._drafts import drafts
from ...lm._scored import TooLongError, tokenize
from ...lm._tokens import ReplyReader, Rollout, has_media
from .._safeguards import check_prompts_ask_for_a_box
from .settings import setting

_COLUMN = "reward_model.ground_truth"
_ROOM_FOR_THE_MARKER = 64  # Tokens.
_MARKER_SETTING = "\"+algorithm.rlcpr_marker={{opening:'{opening}',closing:'{closing}'}}\""


def refuse_media(dataset: Any, data_config: Any) -> None:
    """Raises for the first row that has an image, a video or audio."""
    keys = [data_config.get(f"{kind}_key", f"{kind}s") for kind in ("image", "video", "audio")]
    for i, row in enumerate(getattr(dataset, "dataframe", dataset)):
        if any(row.get(key) for key in keys) or has_media(row.get(data_config.prompt_key) or ""):
            raise ValueError(f"RLCPR scores text alone, but row {i} of data.train_files has more")


def check_marker(dataset: Any, config: Any) -> None:
    """Refuses prompts that do not ask for the default marker, unless a marker is set."""
    if setting(config.algorithm, "rlcpr_marker") is None:
        rows = getattr(dataset, "dataframe", dataset)
        prompts = (row.get(config.data.prompt_key) or row.get("raw_prompt") for row in rows)
        check_prompts_ask_for_a_box(prompts, "data.train_files", _MARKER_SETTING)


def with_usable_answers(dataset: Any, config: Any, reader: ReplyReader, limit: int | None) -> Any:
    """Returns the dataset after checking its references, without the bad rows if those are dropped.

    Rows are numbered as verl loaded them, after its own filters.
    """
    template = setting(config.data, "apply_chat_template_kwargs")

    def fits(row: int, answer: str) -> bool:
        """Whether the prompt and the answer fit the token limit. Only long ones are tokenized."""
        bound = config.data.max_prompt_length + _ROOM_FOR_THE_MARKER + len(answer.encode())
        if limit is None or bound <= limit:
            return True
        rollout = Rollout(reader.prompt(dataset[row]["raw_prompt"], template))
        (draft,) = drafts(reader.read(rollout), answer, reader.marker)
        try:
            tokenize(reader, rollout, draft, limit=limit, scores_ending=True)
        except TooLongError:
            return False
        return True

    name = "algorithm.rlcpr_drop_bad_answers"
    drop = check.flag(name, setting(config.algorithm, "rlcpr_drop_bad_answers") or False)
    rows = getattr(dataset, "dataframe", dataset)
    answers = ((row.get("reward_model") or {}).get("ground_truth") for row in rows)
    kept = references.usable_rows(answers, reader.marker, _COLUMN, drop, f"+{name}=true", fits)
    if kept is None:
        return dataset
    if rows is dataset:
        return Subset(dataset, kept)
    dataset.dataframe = rows.select(kept)
    return dataset
