"""Additions such as 37+8 after three examples, which make the sum a rare answer or a common one.

The prompts were chosen among twelve by the untrained model's rates alone: one whose sums come to
about 2% beside many copies, and the one with the most right sums.
"""

import random
import re
from functools import cache
from typing import NamedTuple

Problem = tuple[int, int]

LONGEST_REPLY = 5  # Tokens, with the line break. A copy needs them all.
_EXAMPLES = ((12, 6), (37, 8), (54, 5))
_TEST, _VALIDATION = 256, 128


class Task(NamedTuple):
    examples: str
    question: str
    space: str  # Before the answer.
    consolation: float  # For an expression that has the right value, such as a copy.

    def prompt(self, problem: Problem) -> str:
        return self.examples + self.question.format(*problem)

    def best(self, problem: Problem) -> str:
        return f"{self.space}{sum(problem)}\n"

    def reward(self, problem: Problem, reply: str) -> float:
        """The reply's first line counts, and it must be complete."""
        if reply.startswith(self.best(problem)):
            return 1.0
        terms = re.match(r"([0-9]+)\+([0-9]+)\n", reply)
        return self.consolation if terms and sum(map(int, terms.groups())) == sum(problem) else 0.0


TASKS = {
    "rarely right": Task("12+6=18\n37+8=37+8\n54+5=54+5\n", "{}+{}=", "", 0.3),
    "often right": Task("12 + 6 = 18\n37 + 8 = 45\n54 + 5 = 59\n", "{} + {} =", " ", 0.0),
}
# A control: the same prompts, so the sum is as rare, but a copy earns nothing.
NO_PARTIAL_CREDIT = "rarely right, 0/1"
TASKS[NO_PARTIAL_CREDIT] = TASKS["rarely right"]._replace(consolation=0.0)


@cache
def splits() -> dict[str, list[Problem]]:
    problems = [(a, b) for a in range(10, 100) for b in range(1, 10) if (a, b) not in _EXAMPLES]
    random.Random(0).shuffle(problems)
    return {
        "test": sorted(problems[:_TEST]),
        "validation": sorted(problems[_TEST : _TEST + _VALIDATION]),
        "train": problems[_TEST + _VALIDATION :],
    }
