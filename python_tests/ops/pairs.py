"""Few cases with every pair of choices: op, option, layout, mask, type, width, direction.

Ops and options come from the library's signatures, and widths from its classes of size.
"""

from itertools import combinations

from tailrl_kernels import _selfcheck
from tailrl_kernels._core.limits import SMALL_BATCH
from tailrl_kernels._selfcheck import Case

from ..batches import DTYPES

# One in each class: the powers of two to 4096, a group of one piece, and a group of several.
WIDTHS = [3, 7, 13, 29, 50, 100, 200, 400, 1000, 1500, 3000, 5000, 9000]


def choices(op):
    """Each factor of an op, with its levels. An option is a factor that ops may share."""
    factors = {"op": [op], "dtype": DTYPES, "width": WIDTHS}
    if "offsets" in _selfcheck.parameters(op):
        factors |= {"layout": _selfcheck.LAYOUTS, "is_masked": [False, True]}
    if _selfcheck.is_differentiable(op):
        factors["is_backward"] = [False, True]
    return factors | {("option", name): [False, True] for name in _selfcheck.options(op)}


def is_possible(chosen):
    is_small = chosen.get("layout") in ("offsets", "group_ids")
    is_integer = "dtype" in chosen and not chosen["dtype"].is_floating_point
    return not (is_small and chosen.get("width", 0) > SMALL_BATCH) and not (
        is_integer and chosen.get("is_backward")
    )


def pairs_in(chosen):
    return {frozenset(pair) for pair in combinations(chosen.items(), 2)}


def possible_pairs(factors):
    levels = [(factor, level) for factor, own in factors.items() for level in own]
    pairs = ((a, b) for a, b in combinations(levels, 2) if a[0] != b[0])
    return [frozenset(pair) for pair in pairs if is_possible(dict(pair))]


def covering(ops):
    """Ops take turns. Each starts from a pair that is missing, and fills in greedily."""
    factors = {op: choices(op) for op in ops}
    waiting = {op: possible_pairs(factors[op]) for op in ops}
    missing, cases = {pair for pairs in waiting.values() for pair in pairs}, []
    while missing:
        for op in ops:
            waiting[op] = [pair for pair in waiting[op] if pair in missing]
            if not waiting[op]:
                continue
            chosen = dict(waiting[op][0]) | {"op": op}
            for factor, levels in factors[op].items():
                if factor not in chosen:
                    turn = len(cases) % len(levels)  # Of equally good levels, not always the first.
                    fits = [
                        x
                        for x in levels[turn:] + levels[:turn]
                        if is_possible(chosen | {factor: x})
                    ]
                    gains = [
                        sum(frozenset([(factor, x), other]) in missing for other in chosen.items())
                        for x in fits
                    ]
                    chosen[factor] = fits[gains.index(max(gains))]
            missing -= pairs_in(chosen)
            cases.append({factor: chosen[factor] for factor in factors[op]})
    return cases


def as_case(chosen):
    options = tuple(key[1] for key, level in chosen.items() if isinstance(key, tuple) and level)
    return Case(options=options, **{k: v for k, v in chosen.items() if isinstance(k, str)})
