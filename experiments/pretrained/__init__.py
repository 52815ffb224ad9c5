"""A pretrained language model, on a task where it is rarely right and one where it often is."""

from typing import Any

from ..harness.lab import Lab
from .measures import measure
from .protocol import STEPS, tune_and_test
from .report import draw, tables

__all__ = ["STEPS", "draw", "study", "tables"]


def study(lab: Lab) -> dict[str, Any]:
    return measure(lab, tune_and_test(lab))
