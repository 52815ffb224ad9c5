"""Tables, the chart, and the hardware that results come from."""

import platform
import re
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure


def hardware(device: str) -> dict[str, str]:
    # Not at the top: bench.against imports this module before it chooses a build.
    import tailrl_kernels
    from tailrl_kernels._backends.cpu import extension

    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = ", ".join(
            [*models[:1], extension.instruction_set, f"{torch.get_num_threads()} threads"]
        )
    versions = {module.__name__: module.__version__ for module in (tailrl_kernels, torch, np)}
    return {"device": name, "python": platform.python_version(), **versions}


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def _cell(row: dict[str, Any], name: str) -> str:
    if name not in row["seconds"]:
        return ""
    subject, work = next(iter(row["seconds"])), row["work"].get(name, 1)
    # A call that ran on part of the batch has a ratio per reward, but no time to show.
    parts = [_duration(row["seconds"][name])] if work > 0.9 else []
    if name != subject:
        ratio = row["seconds"][name] / work / row["seconds"][subject]
        parts.append(f"**{ratio:.{2 if ratio < 3 else 1}f}\N{MULTIPLICATION SIGN}**")
    if row["bytes"]:
        parts.append(f"{row['bytes'][name] / 2**20:.1f} MiB")
    return ", ".join(parts)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def tables(results: dict[str, Any]) -> str:
    """A table per section. Each ratio is a call's time per reward over that of the row's first."""
    parts = []
    for section, found in groupby(results["rows"], lambda row: row["section"]):
        rows = list(found)
        # Subjects first, so that a row reads from the left.
        subjects = [next(iter(row["seconds"])) for row in rows]
        names = list(dict.fromkeys([*subjects, *(name for row in rows for name in row["seconds"])]))
        cells = [[row["case"], *(_cell(row, name) for name in names)] for row in rows]
        parts.append(markdown([section, *names], cells))
    return "\n\n".join(parts)


def chart(results: dict[str, Any], path: Path) -> None:
    rows = [row for row in results["rows"] if row["section"] == "dense"]
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(rows[0]["seconds"]):
        speeds = [
            results["size"] * row["work"].get(name, 1) / row["seconds"][name] / 1e6 for row in rows
        ]
        style: Any = {"color": "grey", "ls": "--"} if name == "copy" else {"marker": "o"}
        axes.plot(
            [row["case"][4:] for row in rows], speeds, label=name, lw=1.5 + (index == 0), **style
        )
    device = results["hardware"]["device"]
    title = f"tailrl_advantage on {results['size']:,} float32 rewards\n{device}"
    axes.set(yscale="log", xlabel="rollouts per group", ylabel="million rewards per second")
    axes.set_title(title, fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, dpi=120)
