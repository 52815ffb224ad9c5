"""Completes the resuming of a PEFT model that has several adapters."""

from pathlib import Path
from typing import Any

from transformers.utils import ADAPTER_CONFIG_NAME


def load_default_adapter(model: Any, checkpoint: Path) -> None:
    """Loads the trained adapter, which transformers 5.10 skips if a checkpoint has others too.

    PEFT saves the adapter "default" in the checkpoint's own folder, and the others in subfolders.
    TRL adds one, "ref", whenever it is given a PeftModel and `beta` is above 0.
    """
    has_others = any(checkpoint.glob(f"*/{ADAPTER_CONFIG_NAME}"))
    if has_others and (checkpoint / ADAPTER_CONFIG_NAME).exists():
        is_active = "default" in model.active_adapters
        model.load_adapter(str(checkpoint), "default", is_trainable=is_active)
