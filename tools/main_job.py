"""A million groups of 16 through tailrl_advantage's GPU kernel, checked against the reference.

Without a GPU, run it under `python -m tools.stand_in`: ptxsim then executes as many of the groups
as it can in a minute.
"""

import os
import sys
import time

import torch

import tailrl_kernels as tk
from tailrl_kernels._backends.triton.runtime import devices

from .stand_in import KERNELS_VARIABLE

GROUPS, SIZE, SIMULATED_AT_ONCE = 2**20, 16, 2**16


def main() -> int:
    torch.manual_seed(0)
    rewards = torch.randn(GROUPS, SIZE)
    rewards[::2] = rewards[::2].round()  # Ties.
    if not devices.current().is_checked:
        raise RuntimeError("the first-use check is off")
    is_simulated = os.environ.get(KERNELS_VARIABLE) == "ptxsim"
    parts, deadline = [], time.monotonic() + 60
    for part in rewards.split(SIMULATED_AT_ONCE if is_simulated else GROUPS):
        if time.monotonic() < deadline:
            parts.append(tk.tailrl_advantage(part.cuda()).cpu())
    got = torch.cat(parts)
    want = tk.reference.tailrl_advantage(rewards[: len(got)].double())
    error = ((got - want).abs().amax(1) / want.abs().amax(1).clamp(min=1e-30)).max().item()
    where = torch.cuda.get_device_name()
    print(f"{len(got):,} groups on {where}: the largest error is {error:.1e}, of 1e-5 allowed.")
    return 0 if error <= 1e-5 else 1


if __name__ == "__main__":
    sys.exit(main())
