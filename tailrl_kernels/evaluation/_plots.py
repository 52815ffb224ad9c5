"""matplotlib is optional."""

from typing import Any


def pyplot(caller: str) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            f"{caller} needs matplotlib: pip install 'tailrl-kernels[plot]'"
        ) from error
    return pyplot
