"""Tests the TailRL paper's claims on the localization task, and draws docs/estimators.md's figures.

Every method gets the same network, images, steps and learning-rate grid. The rate is chosen by mean
IoU on the validation scenes, with a seed of its own; scores are on the test scenes.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import tailrl_kernels as tk

from . import comparison_report, localization
from .localization import Objective, Policy, sampled

LEARNING_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
SEARCH_SEED = 100
KS = [1, 2, 4, 8, 16, 32, 64, 128, 256]
GROUP_SIZES = [4, 16, 64, 256, 1024, 4096]

ESTIMATORS: dict[str, Any] = {
    "TailRL": tk.tailrl_advantage,
    "GRPO": tk.grpo_advantage,
    "RLOO": tk.rloo_advantage,
    "PKPO": lambda rewards: tk.pkpo_advantage(rewards, max(rewards.shape[-1] // 4, 2)),
}
METHODS: dict[str, Objective] = {
    **{f"TailRL, N = {n}": sampled(tk.tailrl_advantage, n) for n in (4, 16, 64, 256)},
    "exact objective": localization.exact,
    **{
        f"{name}, N = {n}": sampled(ESTIMATORS[name], n)
        for name in ("GRPO", "RLOO", "PKPO")
        for n in (16, 64)
    },
}

splits = cache(localization.make_splits)


def trained(method: str, learning_rate: float, seed: int, steps: int) -> Policy:
    torch.manual_seed(seed)
    policy = Policy()
    localization.train(policy, splits()[0], METHODS[method], learning_rate, steps)
    return policy


def score(run: tuple[str, float, int], steps: int) -> dict[str, float]:
    _, validation, test = splits()
    scenes = validation if run[2] == SEARCH_SEED else test
    return localization.evaluate(trained(*run, steps), scenes, KS)


def cosines(run: tuple[int, int]) -> dict[str, list[float]]:
    """Each estimator's cosine with the exact gradient, by N: a mean over 8 batches of 16 images."""
    seed, steps = run
    policy = trained("exact objective", 1e-3, seed, steps)

    def gradient(objective: Objective, batch: localization.Scenes) -> Tensor:
        value = objective(policy(batch.images), batch)
        return torch.cat([g.flatten() for g in torch.autograd.grad(value, [*policy.parameters()])])

    batches = [splits()[0].sample(16) for _ in range(8)]
    targets = torch.stack([gradient(localization.exact, batch) for batch in batches])

    def cosine(objective: Objective) -> float:
        estimates = torch.stack([gradient(objective, batch) for batch in batches])
        return torch.cosine_similarity(estimates, targets).mean().item()

    return {name: [cosine(sampled(f, n)) for n in GROUP_SIZES] for name, f in ESTIMATORS.items()}


def compare(steps: int, seeds: int, workers: int) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:

        def run_all(title: str, function: Any, runs: list[Any]) -> dict[Any, Any]:
            results = tqdm(pool.map(function, runs), title, len(runs))
            return dict(zip(runs, results, strict=True))

        stages = {"untrained policy": 0, f"after {steps // 10} steps": steps // 10}
        runs: list[Any] = [(seed, stage) for stage in stages.values() for seed in range(seeds)]
        angles = run_all("Gradient cosines", cosines, runs)
        runs = [(method, rate, SEARCH_SEED) for method in METHODS for rate in LEARNING_RATES]
        tried = run_all("Learning-rate search", partial(score, steps=steps), runs)
        search = {
            m: [tried[m, r, SEARCH_SEED]["mean IoU"] for r in LEARNING_RATES] for m in METHODS
        }
        rates = {m: LEARNING_RATES[ious.index(max(ious))] for m, ious in search.items()}
        runs = [(method, rates[method], seed) for method in METHODS for seed in range(seeds)]
        scores = run_all("Final runs", partial(score, steps=steps), runs)
    return {
        "steps": steps,
        "ks": KS,
        "group_sizes": GROUP_SIZES,
        "learning_rates": LEARNING_RATES,
        "search": search,
        "chosen_rates": rates,
        "cosines": {name: [angles[s, at] for s in range(seeds)] for name, at in stages.items()},
        "scores": {m: [scores[m, rates[m], s] for s in range(seeds)] for m in METHODS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=torch.get_num_threads())
    parser.add_argument("--out", type=Path, default=Path("docs/estimators"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = compare(arguments.steps, arguments.seeds, arguments.workers)
    (arguments.out / "results.json").write_text(json.dumps(results) + "\n")
    comparison_report.draw(results, arguments.out)
    print(comparison_report.table(results))


if __name__ == "__main__":
    main()
