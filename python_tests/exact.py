"""The formulas for one group, in rational arithmetic or in decimals of 120 digits.

They import nothing from the package, so they check its reference as well as its kernels.
"""

import decimal
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate, combinations
from math import ceil, comb, floor

decimal.getcontext().prec = 120


def omega(rewards, weight):
    ascending = sorted(rewards)
    steps = zip([0, *ascending], ascending, strict=False)
    sums = accumulate((high - low) * weight(j) for j, (low, high) in enumerate(steps, 1))
    by_value = dict(zip(ascending, sums, strict=True))
    return [by_value[r] for r in rewards]


def centred(values):
    shifted = [v - values[0] for v in values]
    mean = sum(shifted) / len(values)
    return [v - mean for v in shifted]


def tailrl_advantage(r, center=True, scale_by_group_size=False, min_tail_probability=0.0):
    n, least = len(r), Fraction(str(min_tail_probability))
    scale = Decimal(n if scale_by_group_size else 1)
    result = omega(r, lambda j: scale / (n - j + 1) if Fraction(n - j + 1, n) >= least else 0)
    return centred(result) if center else result


def rank_advantage(r, weights, center=True, scale_by_group_size=False):
    n = Decimal(len(r))
    result = omega(r, lambda j: weights(n - j + 1, n) * (n if scale_by_group_size else 1))
    return centred(result) if center else result


def pkpo_advantage(r, k, scale_by_group_size=False):
    share = Decimal(len(r) if scale_by_group_size else 1) / comb(len(r), k)
    return omega(r, lambda j: comb(j - 1, k - 1) * share)


def best_of_k(r, k):
    share = Decimal(1) / comb(len(r), k)
    return max(sum(x * comb(j, k - 1) * share for j, x in enumerate(sorted(r))), min(r))


def reinforce_advantage(r):
    return centred(r)


def rloo_advantage(r):
    total = sum(r)
    return [(x * len(r) - total) / max(len(r) - 1, 1) for x in r]


def grpo_advantage(r, eps=1e-6, correction=1):
    deviations = centred(r)
    if len(r) <= correction or not any(deviations):
        return [0 * x for x in r]
    std = (sum(d * d for d in deviations) / (len(r) - Decimal(correction))).sqrt()
    return [d / (std + Decimal(eps)) for d in deviations]


def maxrl_advantage(r):
    mean = sum(r) / len(r)
    return [d / mean if mean else mean for d in centred(r)]


def gradient(function, r, incoming):
    """By differences, after parting ties so that the earlier is the lower."""
    r = [x + i * Decimal("1e-40") for i, x in enumerate(r)]
    step = Decimal("1e-70")

    def loss(rewards):
        return sum(a * g for a, g in zip(function(rewards), incoming, strict=True))

    base = loss(r)
    return [(loss([*r[:i], r[i] + step, *r[i + 1 :]]) - base) / step for i in range(len(r))]


def quantile(values, q):
    ascending = sorted(map(Fraction, values))
    at = Fraction(str(q)) * (len(values) - 1)
    return ascending[floor(at)] + (at - floor(at)) * (ascending[ceil(at)] - ascending[floor(at)])


def entropy_bins(entropies, quantiles):
    below = {h: i for i, h in reversed(list(enumerate(sorted(entropies))))}
    shares = [Fraction(str(q)) for q in quantiles]
    bins = {h: sum(q <= Fraction(i, len(entropies)) for q in shares) for h, i in below.items()}
    return [bins[h] for h in entropies]


def left_out(r, k, statistic):
    """U(all) - U(all but i), where U is the mean of a statistic over the subsets of k."""

    def average(values):
        subsets = list(combinations(values, k))
        return sum(map(statistic, subsets)) / len(subsets)

    return [average(r) - average(r[:i] + r[i + 1 :]) for i in range(len(r))]


def combine_rewards(table, groups, weights, center=True):
    """Rows are rollouts, with None for a missing value. Groups list their rows."""
    result = [Decimal(0)] * len(table)
    for function, weight in enumerate(weights):
        column = [row[function] for row in table]
        filled, squares = {}, []
        for group in groups:
            known = [Decimal(column[i]) for i in group if column[i] is not None]
            mean = sum(known) / len(known) if known else Decimal(0)
            squares += [(x - mean) ** 2 for x in known]
            for i in group:
                filled[i] = (mean if column[i] is None else Decimal(column[i])) - center * mean
        for i, value in filled.items() if any(squares) else ():
            result[i] += Decimal(weight) * value / (sum(squares) / len(squares)).sqrt()
    return result
