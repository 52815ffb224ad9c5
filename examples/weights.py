"""Draws the README's picture: the advantages that GRPO and TailRL give the same group."""

import argparse

import torch
from matplotlib.figure import Figure

import tailrl_kernels as tk

REWARDS = [0.0, 0.0, 0.1, 0.5, 0.55, 0.6, 0.6, 0.9]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="docs/weights.png")
    arguments = parser.parse_args()

    rewards = torch.tensor(REWARDS)
    figure = Figure(figsize=(7.5, 2.5), layout="constrained")
    axes, ranks = figure.subplots(), torch.arange(len(rewards))
    for name, advantages, shift, colour in (
        ("GRPO", tk.grpo_advantage(rewards), -0.2, "darkgrey"),
        ("TailRL", tk.tailrl_advantage(rewards), 0.2, "C0"),
    ):
        share = advantages.max() / advantages.clamp(min=0).sum()
        label = f"{name}: the best rollout gets {share:.0%} of the positive advantage"
        axes.bar(ranks + shift, tk.normalize_advantages(advantages), 0.4, color=colour, label=label)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.set_xticks(ranks, [f"{reward:g}" for reward in REWARDS])
    axes.set(xlabel="rewards of one prompt's 8 rollouts", ylabel="advantage / RMS")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(arguments.out, dpi=110)


if __name__ == "__main__":
    main()
