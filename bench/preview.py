"""How long `evaluation.preview` takes on a million rewards, on one thread."""

import time
from typing import Any

import torch

from tailrl_kernels.evaluation import preview

from .report import markdown


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rewards, ids = torch.rand(10**6), torch.randperm(10**6) // 16
    forms: dict[str, dict[str, Any]] = {
        "dense": {"rewards": rewards.view(-1, 16)},
        "shuffled string ids": {"rewards": rewards, "group_ids": [*map(str, ids.tolist())]},
    }
    rows = []
    for name, arguments in forms.items():
        start = time.perf_counter()
        preview(**arguments)
        rows.append([name, f"{time.perf_counter() - start:.1f} s"])
    print(markdown(["groups of 16", "time"], rows))


if __name__ == "__main__":
    main()
