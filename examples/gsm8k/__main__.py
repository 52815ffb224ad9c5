"""Saves GSM8K as prompts, with a tenth of its training rows set aside for tuning."""

import argparse
from pathlib import Path

from datasets import load_dataset

from . import as_prompt


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.gsm8k", description=__doc__)
    parser.add_argument("--dataset", default="openai/gsm8k", help="or a copy in a folder")
    parser.add_argument("--out", type=Path, default=Path("build/gsm8k"))
    arguments = parser.parse_args(words)
    rows = load_dataset(arguments.dataset, "main").map(as_prompt, remove_columns="question")
    parts = rows["train"].train_test_split(0.1, seed=0)
    splits = {"train": parts["train"], "validation": parts["test"], "test": rows["test"]}
    for name, own in splits.items():
        own.to_parquet(arguments.out / f"{name}.parquet")


if __name__ == "__main__":
    main()
