"""Helpers for matplotlib, which is optional."""

from typing import Any


def pyplot(caller: str) -> Any:
    """Imports pyplot, or says what `caller` needs installed."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            f"{caller} needs matplotlib: pip install 'tailrl-kernels[plot]'"
        ) from error
    return pyplot


def doubling_axis(axes: Any) -> None:
    """Makes the horizontal axis logarithmic, with whole numbers at the powers of two."""
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")


def legend(axes: Any, handles: Any, names: Any) -> None:
    """Draws a legend whose names stay text.

    matplotlib would read `$` as maths, and hide a name that starts with `_`.
    """
    for text, name in zip(axes.legend(handles, ["name"] * len(names)).texts, names, strict=True):
        text.set(text=str(name), parse_math=False)
