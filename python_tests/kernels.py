"""The names of all the Triton kernels, read from their source."""

import re

from .processes import ROOT

KERNEL_NAMES = {
    name
    for file in (ROOT / "tailrl_kernels/_backends/triton").rglob("*.py")
    for name in re.findall(r"@kernel\ndef (\w+)", file.read_text())
}
