"""A million groups of 16 through tailrl_advantage's GPU kernel, checked against the reference.

Without a GPU, run it with TAILRL_KERNELS_BACKEND=triton: ptxsim then executes as many of the groups
as it can in a minute.
"""

import sys
import time

import torch

import tailrl_kernels as tk

from . import ptxsim

GROUPS, SIZE, SIMULATED_AT_ONCE = 2**20, 16, 2**14


def _simulated(rewards: torch.Tensor) -> torch.Tensor:
    parts, deadline = [], time.monotonic() + 60
    with ptxsim.simulate() as launches:
        for part in rewards.split(SIMULATED_AT_ONCE):
            if time.monotonic() < deadline:
                parts.append(tk.tailrl_advantage(part))
    if not launches or any(launch.hazards for launch in launches):
        raise RuntimeError(
            f"no kernel ran, or one raced: {[launch.hazards for launch in launches]}"
        )
    return torch.cat(parts)


def main() -> int:
    torch.manual_seed(0)
    rewards = torch.randn(GROUPS, SIZE)
    rewards[::2] = rewards[::2].round()  # Ties.
    on_gpu = torch.cuda.is_available()
    got = tk.tailrl_advantage(rewards.cuda()).cpu() if on_gpu else _simulated(rewards)
    want = tk.reference.tailrl_advantage(rewards[: len(got)].double())
    error = ((got - want).abs().amax(1) / want.abs().amax(1).clamp(min=1e-30)).max().item()
    where = torch.cuda.get_device_name() if on_gpu else "ptxsim"
    print(f"{len(got):,} groups on {where}: the largest error is {error:.1e}, of 1e-5 allowed.")
    return 0 if error <= 1e-5 else 1


if __name__ == "__main__":
    sys.exit(main())
