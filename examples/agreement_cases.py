"""Model-written questions and styles of answer, for `python -m examples.agreement`."""

from typing import NamedTuple

from tailrl_kernels.lm import Marker

_BOXED = Marker()
_TAGS = Marker("<answer>", "</answer>", "\n")
_HASHES = Marker("#### ", "", "\n")
_LABEL = Marker("Answer: ", "", "\n")
# How a reply ends, with @ for its answer, and the marker that a user would set for it.
STYLES = {
    r"\boxed{@}": _BOXED,
    r"\boxed{ @ }": _BOXED,
    r"\boxed{\text{@}}": _BOXED,
    r"\boxed{\textbf{(@)}}": _BOXED,
    r"So it is $\boxed{@}$, as the 2 steps show.": _BOXED,
    "<answer>@</answer>": _TAGS,
    "<answer>\n@\n</answer>": _TAGS,
    "<answer> **@** </answer>": _TAGS,
    "#### @": _HASHES,
    "####@.": _HASHES,
    "**Answer: @**": _LABEL,
    "**Answer:** @": _LABEL,
}


class Case(NamedTuple):
    """A question, with a right reply and one that differs only in the result that it reaches."""

    question: str
    reasoning: str  # With @ for the result.
    answer: str
    miss: str


def _choice(question: str, options: str, answer: str, miss: str) -> Case:
    listed = " ".join(f"({a}) {b}" for a, b in zip("ABCD", options.split(), strict=True))
    return Case(f"{question} {listed}. Give the letter.", "The right option is @.", answer, miss)


# These show the model a style. Only their right replies are used.
SHOWN = [
    Case("What is 2 times 8?", "2 times 8 is @.", "16", ""),
    _choice("Which is a fruit?", "desk shoe pear lamp", "C", ""),
    Case("Which city has the Brandenburg Gate?", "That gate stands in @.", "Berlin", ""),
]
CASES = {
    "numbers": [
        Case("What is 3 plus 4?", "Adding 3 and 4 gives @.", "7", "70"),
        Case("What is 14 divided by 2?", "Half of 14 is @.", "7", "7.5"),
        Case("What is 21 divided by 3?", "The quotient is @.", "7", "7 1/2"),
        Case("What is 10 minus 3?", "Taking 3 from 10 leaves @.", "7", "7*2"),
        Case("What is 5 times 5?", "5 times 5 is @.", "25", "250"),
        Case("What is 84 divided by 2?", "Half of 84 is @.", "42", "41"),
        Case("How many days has a leap year?", "It has @ days.", "366", "365"),
        Case("What is 25 divided by 2?", "Half of 25 is @.", "12.5", "12"),
        Case("What is pi to two decimals?", "Rounded, pi is @.", "3.14", "3.141"),
        Case("What is 0.2 times 0.2?", "The product is @.", "0.04", "0.4"),
        Case("What is 3 minus 8?", "Subtracting gives @.", "-5", "5"),
        Case("What is -4 times -4?", "The product is @.", "16", "-16"),
        Case("What is 1/4 plus 1/2?", "The sum is @.", "3/4", "3/8"),
        Case("Simplify 2/14.", "This is $@$.", r"\frac{1}{7}", r"\frac{1}{8}"),
        Case("What is a unit circle's circumference?", "It is $@$.", r"2\pi", r"2\pi^2"),
        Case("What is 11111 times 11111?", "The product is @.", "123454321", "123464321"),
    ],
    "letters": [
        _choice("Which is a planet?", "Moon Mars Sun Vega", "B", "C"),
        _choice("Which is a metal?", "iron wood glass wool", "A", "D"),
        _choice("Which is prime?", "4 6 7 9", "C", "B"),
        _choice("Which is a mammal?", "trout frog crow whale", "D", "A"),
        _choice("Which is even?", "2 3 5 7", "A", "A and B"),
        _choice("Which is a colour?", "loud red soft sour", "B", "B or D"),
        _choice("Which is a bird?", "cat shark ant owl", "D", "C"),
        _choice("Which is a liquid?", "stone milk steel sand", "B", "A"),
        _choice("Which is a month?", "Monday noon April winter", "C", "A"),
        _choice("Which is a tree?", "oak rose wheat moss", "A", "B"),
        _choice("Which is the largest?", "12 7 30 45", "D", "B"),
        _choice("Which is a country?", "Paris Asia Peru Nile", "C", "D"),
    ],
    "phrases": [
        Case("What is the capital of Japan?", "The capital of Japan is @.", "Tokyo", "Kyoto"),
        Case("What is the capital of Australia?", "It is @.", "Canberra", "Sydney"),
        Case("Which country has Niamey as its capital?", "The country is @.", "Niger", "Nigeria"),
        Case("Which country has Conakry as its capital?", "It is @.", "Guinea", "Guinea-Bissau"),
        Case("Which language did James Gosling design?", "He designed @.", "Java", "JavaScript"),
        Case("Which state has Topeka as its capital?", "That is @.", "Kansas", "Kansas City"),
        Case(
            "Which gas do plants take in?", "They take in @.", "carbon dioxide", "carbon monoxide"
        ),
        Case("Which ocean is the largest?", "It is the @.", "Pacific Ocean", "Atlantic Ocean"),
        Case("Who wrote Hamlet?", "Its author is @.", "William Shakespeare", "William Blake"),
        Case("On which continent is Brazil?", "It lies in @.", "South America", "North America"),
        Case("Which war ended in 1945?", "That was @.", "World War II", "World War I"),
        Case(
            "Why do we have day and night?",
            "We have them because @.",
            "the Earth turns on its own axis once every day",
            "the Sun turns on its own axis once every day",
        ),
    ],
}
