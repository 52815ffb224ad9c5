"""What differs between the releases of TRL that are supported."""

import trl
from packaging.version import Version

from .._versions import is_supported, unsupported


def trl_is_at_least(release: str) -> bool:
    """Whether the installed TRL is this release or a later one. A development build counts."""
    return Version(trl.__version__).release >= Version(release).release


def require_trl(release: str, feature: str, reason: str) -> None:
    """Refuses a feature under a release of TRL that is too old to carry it."""
    if not trl_is_at_least(release):
        raise RuntimeError(
            f"{feature} needs TRL {release} or later, since {reason}. This is TRL {trl.__version__}"
        )


def refuse_an_old_trl() -> None:
    """Raises if the installed TRL is older than any that is supported."""
    if not is_supported("trl", trl.__version__) and not trl_is_at_least("1"):
        raise unsupported("trl", "it is too old")
