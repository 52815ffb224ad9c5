"""What a checkpoint records of how its rewards were made."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from .._pipeline.length_penalty import TIE_TOLERANCE, LengthPenalty
from .._stored_paths import with_public_paths

_FILE = "tailrl_kernels.json"
_VERSION = 1
_RULES = 4  # Raise it when the same settings give other rewards.
_RULES_WITHOUT_POSTERIORS = 3  # Where the trainer computes none, the later ones changed nothing.
# Settings that older checkpoints lack, as they were then.
_IMPLIED = {
    "score": "'mean'",
    "normalize_then_sum": False,
    "batch_scale": False,
    "tie_tolerance": None,
    "format_weight": 0.0,
    "reward_weight": 0.0,
}
_RLCPR_DEFAULTS = ("score", "format_weight", "tie_tolerance")


def write_whole(path: Path, data: bytes) -> None:
    """Writes a file all at once, so that a crash or a full disk leaves it as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"_{path.name}.partial")
    try:
        with unfinished.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def save(checkpoint: Path, settings: dict[str, Any]) -> None:
    """Records the settings in a checkpoint's folder."""
    record = {"version": _VERSION, "rules": _RULES, **settings}
    write_whole(checkpoint / _FILE, json.dumps(record, indent=1).encode() + b"\n")


class Record:
    """A checkpoint's settings. One without the file is from another trainer or an early release."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint
        path = checkpoint / _FILE
        try:
            self._saved = json.loads(with_public_paths(path.read_text())) if path.exists() else {}
        except ValueError as error:
            raise ValueError(f"{path} is damaged; resume from another checkpoint") from error
        if path.exists() and self._saved.get("version") != _VERSION:
            raise ValueError(
                f"{path} has version {self._saved.get('version')!r}; this release reads {_VERSION}"
            )

    def inherited(self, name: str, default: Any) -> Any:
        """Returns the checkpoint's value for a setting that the resumed run does not name.

        It warns if a new run would have another.
        """
        value = (_IMPLIED | self._saved)[name]
        value = value.strip("'") if isinstance(value, str) else value
        if value != default and default is not None:
            warnings.warn(
                f"the run goes on with {name}={value!r}, as in {self._checkpoint}. A new run "
                f"would have {default!r}",
                stacklevel=2,
            )
        return value

    def tie_tolerance(self, penalty: LengthPenalty) -> float | None:
        """Returns the tolerance for a resumed run's penalty.

        It is the checkpoint's, unless the user has said what a tie is, or the penalty is new.
        """
        is_new = self._saved.get("rlcpr", {}) is None
        if penalty.user_defines_ties or is_new:
            return penalty.tie_tolerance
        return self.inherited("tie_tolerance", TIE_TOLERANCE)

    def warn_of_changes(self, settings: dict[str, Any]) -> None:
        """Warns of each setting that differs from the checkpoint's, and of changed rules for
        rewards.
        """
        has_posteriors = "score" in settings
        before = _IMPLIED | self._saved
        if not self._saved:  # All that is known is that RLCPR's newer parts were not there.
            before = {name: _IMPLIED[name] for name in _RLCPR_DEFAULTS if has_posteriors}
        for name, value in settings.items():
            if name in before and before[name] != value:
                was = f"{self._checkpoint} was trained with {name}={before[name]}"
                warnings.warn(f"{was}, but this run has {value}", stacklevel=2)
        current = _RULES if has_posteriors else _RULES_WITHOUT_POSTERIORS
        if (self._saved or has_posteriors) and self._saved.get("rules", 0) < current:
            warnings.warn(
                f"{self._checkpoint} is from a release of tailrl_kernels that had other rules for "
                "missing rewards, rounding or answers. From here on those rewards are corrected, "
                "as its docs/upgrading.md lists",
                stacklevel=2,
            )
