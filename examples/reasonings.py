"""Model-written reasonings of three kinds, to see whether a posterior tells them apart."""

from typing import Any

from tailrl_kernels import lm

# A question, its answer, and reasoning that is right, wrong and beside the point.
CASES = [
    (
        "What is the capital of France?",
        "Paris",
        "The capital of France is Paris.",
        "The capital of France is Lyon.",
        "I like cats.",
    ),
    (
        "What is 2 plus 3?",
        "5",
        "Two plus three makes 5.",
        "Two plus three makes 6.",
        "I like cats.",
    ),
    (
        "What is 17 plus 26?",
        "43",
        "17 + 20 = 37, and 37 + 6 = 43.",
        "17 + 20 = 47, and 47 + 4 = 51.",
        "The sky is grey today.",
    ),
    (
        "Which planet is the largest?",
        "Jupiter",
        "Jupiter is larger than all the other planets.",
        "Mars is larger than all the other planets.",
        "Bread needs time to rise.",
    ),
    (
        "How many legs does a spider have?",
        "8",
        "A spider has four pairs of legs, so 8 legs.",
        "A spider has three pairs of legs, so 6 legs.",
        "The train was late again.",
    ),
    (
        "What is 7 times 8?",
        "56",
        "7 times 8 equals 56.",
        "7 times 8 equals 63.",
        "Rivers run to the sea.",
    ),
]


def scores(model: Any, tokenizer: Any) -> list[float]:
    """The mean posterior after right, wrong and irrelevant reasoning."""
    questions, answers, *kinds = zip(*CASES, strict=True)
    chats = [[{"role": "user", "content": question}] for question in questions]
    return [
        lm.answer_posteriors(model, tokenizer, chats, kind, answers).mean().item() for kind in kinds
    ]
