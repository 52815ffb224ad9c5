"""Whether each score puts right reasoning ahead of reasoning that just misses the answer.

The cases are model-written and model-labelled. The two reasonings of a case differ only in the
result that they reach.
"""

import argparse
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrl_kernels import lm
from tailrl_kernels._pipeline.batch import Batch
from tailrl_kernels._pipeline.grouping import Grouping
from tailrl_kernels._pipeline.length_penalty import TIE_TOLERANCE, LengthPenalty
from tailrl_kernels._pipeline.pipeline import Pipeline
from tailrl_kernels._pipeline.settings import Names

SCORES = ("mean", "closed", "joint")
LEAD = 1.1


class Case(NamedTuple):
    question: str
    reasoning: str  # With @ for the result.
    answer: str
    miss: str


def _choice(question: str, options: str, answer: str, miss: str) -> Case:
    listed = " ".join(f"({a}) {b}" for a, b in zip("ABCD", options.split(), strict=True))
    return Case(f"{question} {listed}. Give the letter.", "The right option is @.", answer, miss)


CASES = {
    "longer numbers": [
        Case("What is 5 times 5?", "5 times 5 is @.", "25", "250"),
        Case("What is 3 plus 4?", "Adding 3 and 4 gives @.", "7", "70"),
        Case("How many months has a year?", "A year has @ months.", "12", "120"),
        Case("What is 10 squared?", "10 times 10 is @.", "100", "1000"),
        Case("What is 84 divided by 2?", "Half of 84 is @.", "42", "421"),
        Case("What is 9 minus 8?", "Taking 8 from 9 leaves @.", "1", "17"),
        Case("How many days has a leap year?", "It has @ days.", "366", "3660"),
        Case("What is 6 times 9?", "The product is @.", "54", "549"),
    ],
    "longer names": [
        Case("Which country has Niamey as its capital?", "The country is @.", "Niger", "Nigeria"),
        Case("Which country has Conakry as its capital?", "It is @.", "Guinea", "Guinea-Bissau"),
        Case("Which language did James Gosling design?", "He designed @.", "Java", "JavaScript"),
        Case("Which state has Topeka as its capital?", "That is @.", "Kansas", "Kansas City"),
        Case("Which element has the symbol C?", "C stands for @.", "carbon", "carbon dioxide"),
        Case("Which country has Delhi as its capital?", "The country is @.", "India", "Indiana"),
        Case("Which country borders Texas?", "Texas borders @.", "Mexico", "Mexico City"),
    ],
    "decimals": [
        Case("What is 50 divided by 2?", "Half of 50 is @.", "25", "25.5"),
        Case("What is 1 divided by 2?", "Dividing gives @.", "0.5", "0.55"),
        Case("What is pi to two decimals?", "Rounded, pi is @.", "3.14", "3.141"),
        Case("What is 1.5 plus 1.25?", "The sum is @.", "2.75", "2.76"),
        Case("What is 12 divided by 4?", "The quotient is @.", "3", "3.3"),
        Case("What is 25 divided by 2?", "Half of 25 is @.", "12.5", "12"),
        Case("What is 0.2 times 0.2?", "The product is @.", "0.04", "0.4"),
    ],
    "signs": [
        Case("What is 3 minus 8?", "Subtracting gives @.", "-5", "5"),
        Case("What is 8 minus 3?", "Subtracting gives @.", "5", "-5"),
        Case("What is -4 times 3?", "The product is @.", "-12", "12"),
        Case("What is -4 times -4?", "The product is @.", "16", "-16"),
        Case("Solve x + 9 = 2.", "Moving 9 over, x = @.", "-7", "7"),
        Case("Solve 2 - x = 0.", "Moving x over, x = @.", "2", "-2"),
    ],
    "fractions": [
        Case("Simplify 2/6.", "Dividing both by 2 gives @.", "1/3", "1/30"),
        Case("What is 1/4 plus 1/2?", "The sum is @.", "3/4", "3/8"),
        Case("Simplify 4/10.", "Dividing both by 2 gives @.", "2/5", "5/2"),
        Case("What is 6 divided by 2?", "The quotient is @.", "3", "3/2"),
        Case("What is 1/2 times 1/6?", "The product is @.", "1/12", "1/120"),
        Case("What is 1 minus 1/8?", "The difference is @.", "7/8", "7/9"),
    ],
    "LaTeX": [
        Case("Simplify 2/14.", "This is $@$.", r"\frac{1}{7}", r"\frac{1}{8}"),
        Case("Simplify 6/8.", "This is $@$.", r"\frac{3}{4}", r"\frac{3}{40}"),
        Case("How long is a unit square's diagonal?", "It is $@$.", r"\sqrt{2}", r"\sqrt{3}"),
        Case("What is a unit circle's circumference?", "It is $@$.", r"2\pi", r"2\pi^2"),
        Case("What is x times x?", "The product is $@$.", "x^2", "x^2+1"),
        Case("What is sin 60 degrees?", "It is $@$.", r"\frac{\sqrt{3}}{2}", r"\frac{\sqrt{2}}{2}"),
        Case("Simplify the square root of 12.", "This is $@$.", r"2\sqrt{3}", r"3\sqrt{2}"),
        Case("What is 90 degrees in radians?", "It is $@$.", r"\frac{\pi}{2}", r"\frac{\pi}{4}"),
    ],
    "multiple choice": [
        _choice("Which is a planet?", "Moon Mars Sun Vega", "B", "C"),
        _choice("Which is a metal?", "iron wood glass wool", "A", "D"),
        _choice("Which is prime?", "4 6 7 9", "C", "B"),
        _choice("Which is a mammal?", "trout frog crow whale", "D", "A"),
        _choice("Which is even?", "2 3 5 7", "A", "A and B"),
        _choice("Which is a colour?", "loud red soft sour", "B", "B or D"),
    ],
}


def scores(model: Any, tokenizer: Any, score: str) -> Tensor:
    """``[cases, 2]``: after the right reasoning, and after the near miss."""
    rows = [
        ([{"role": "user", "content": c.question}], c.reasoning.replace("@", result), c.answer)
        for cases in CASES.values()
        for c in cases
        for result in (c.answer, c.miss)
    ]
    chats, reasonings, answers = zip(*rows, strict=True)
    found = lm.answer_posteriors(model, tokenizer, chats, reasonings, answers, score=score)
    return found.view(-1, 2)


def reversals(found: Tensor, tie_tolerance: float | None) -> int:
    """How often the trainers' length penalty puts the miss first, if it is a token shorter."""
    options = {"length_threshold": 0, "tie_tolerance": tie_tolerance}
    names = Names("estimator", "pairs")
    pipeline = Pipeline(names, estimator=None, length_penalty=LengthPenalty.of(names, options))
    pairs = Grouping.of_ids([i // 2 for i in range(found.numel())])
    batch = Batch.of_rollouts(pairs, found.flatten(), lengths=torch.tensor([2, 1] * len(found)))
    right, miss = pipeline.penalized_rewards(batch)[0].view(-1, 2).T
    return int((right < miss).logical_and(found[:, 0] >= LEAD * found[:, 1]).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    sizes = [len(cases) for cases in CASES.values()]
    print(f"Cases in which the right reasoning scores at least {LEAD} times the near miss:")
    for score in SCORES:
        found = scores(model, tokenizer, score)
        right, miss = found.T
        leads = right >= LEAD * miss
        print(f"\n{score}: {leads.sum()} of {len(leads)}, and {(right >= 2 * miss).sum()} twice")
        for kind, own in zip(CASES, leads.split(sizes), strict=True):
            print(f"  {kind}: {own.sum()} of {len(own)}")
        papers, ours = (reversals(found, ties) for ties in (None, TIE_TOLERANCE))
        print(f"  reversed by the length penalty: {ours}, and by the paper's rule {papers}")


if __name__ == "__main__":
    main()
