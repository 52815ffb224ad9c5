"""Objectives, against their definitions: statistics of subsets, and of independent draws."""

import math
import pickle
from decimal import Decimal
from fractions import Fraction
from itertools import product
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tailrl_kernels as tk
from tailrl_kernels import objectives
from tailrl_kernels._pipeline import registry
from tailrl_kernels.objectives import (
    _cache,
    best_of,
    bottom_mean,
    order_statistic,
    top_mean,
    worst_of,
)

from .. import exact
from ..batches import LAYOUTS, assert_close, make_batch


def ranked(first, last):
    return lambda draws: sum(sorted(draws)[::-1][first - 1 : last]) / (last - first + 1)


def every_objective(others):
    """Each one that a group can estimate, with its terms: (factor, k, statistic)."""
    for k in range(1, others + 1):
        yield best_of(k), [(1, k, max)]
        yield worst_of(k), [(1, k, min)]
        for m in range(1, k + 1):
            yield top_mean(m, k), [(1, k, ranked(1, m))]
            yield bottom_mean(m, k), [(1, k, ranked(k - m + 1, k))]
            yield order_statistic(m, k), [(1, k, ranked(m, m))]
    for order in range(1, others + 3):
        yield objectives.tailrl(order), [(1 / k, k, max) for k in range(1, min(order, others) + 1)]
    yield best_of(1) - 0.5 * worst_of(others), [(1, 1, max), (-0.5, others, min)]


@pytest.mark.parametrize("n", range(2, 7))
def test_each_is_unbiased_for_what_it_names(n):
    outcomes = [-1.0, 0.25, 0.25, 2.0]
    logits = torch.tensor([0.3, -0.2, 0.9, -1.1], dtype=torch.float64, requires_grad=True)

    def every_draw(count):
        draws = torch.tensor(list(product(range(4), repeat=count)))
        return logits.new_tensor(outcomes)[draws], logits.log_softmax(0)[draws]

    rewards, log_probs = every_draw(n)
    for objective, terms in every_objective(n - 1):
        value = 0
        for factor, k, statistic in terms:
            draws, logs = every_draw(k)
            statistics = logits.new_tensor([statistic(row) for row in draws.tolist()])
            value = value + factor * (logs.sum(1).exp() * statistics).sum()
        estimates = (tk.rank_advantage(rewards, objective) * log_probs).sum(1)
        mean = (log_probs.sum(1).exp().detach() * estimates).sum()
        got, want = (torch.autograd.grad(x, logits, retain_graph=True)[0] for x in (mean, value))
        torch.testing.assert_close(got, want, rtol=0, atol=1e-13, msg=repr(objective))


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (best_of(2), [-1, -1, -1 / 3, 7 / 3]),
        (worst_of(2), [-5 / 6, -1 / 6, 1 / 2, 1 / 2]),
        (order_statistic(2, 3), [-1, -1, 1, 1]),
        (objectives.tailrl(2), [-17 / 12, -13 / 12, -1 / 12, 31 / 12]),
    ],
    ids=repr,
)
def test_known_values(op_device, objective, expected):
    assert_close(
        tk.rank_advantage(torch.tensor([0, 1, 3, 7], device=op_device), objective), expected
    )


@given(st.sampled_from(LAYOUTS), st.lists(st.integers(4, 8), min_size=1, max_size=5))
def test_a_rollout_gets_what_leaving_it_out_would_lose(fast_device, layout, sizes):
    batch = make_batch(layout, sizes, fast_device, always_kept=4)
    rewards = (batch.rand(fast_device, torch.float64) * 8).round()
    got = tk.rank_advantage(rewards, top_mean(2, 3), **batch.keywords)
    want = tk.reference.rank_advantage(rewards, top_mean(2, 3), **batch.keywords)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-12)
    flat = rewards.flatten().tolist()
    for members in batch.groups:
        expected = exact.left_out([flat[i] for i in members], 3, ranked(1, 2))
        assert got.flatten()[members].tolist() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("size", [128, 129])
def test_groups_by_id_on_both_sides_of_the_first_table(size):
    rewards, ids = torch.rand(size + 5), (torch.randperm(size + 5) < 5).long()
    got, want = (m.rank_advantage(rewards, best_of(4), group_ids=ids) for m in (tk, tk.reference))
    torch.testing.assert_close(got, want)
    with pytest.raises(ValueError, match="groups of size 5"):
        tk.rank_advantage(rewards, best_of(5), group_ids=ids)


def exact_weights(first, last, k):
    def weights(survivors, n):
        s, others = int(survivors), int(n) - 1
        ranks = range(first, last + 1) if s <= others else ()
        ways = sum(math.comb(s - 1, t - 1) * math.comb(others - s, k - t) for t in ranks)
        return Fraction(ways, math.comb(others, k) * (last - first + 1))

    return weights


def exact_tailrl(order):
    return lambda s, n: (1 - Fraction(math.comb(n - 1 - s, order), math.comb(n - 1, order))) / s


@pytest.mark.parametrize(
    ("objective", "weights"),
    [
        (best_of(1), exact_weights(1, 1, 1)),
        (best_of(1024), exact_weights(1, 1, 1024)),
        (worst_of(4999), exact_weights(4999, 4999, 4999)),
        (top_mean(40, 100), exact_weights(1, 40, 100)),
        (bottom_mean(3, 2500), exact_weights(2498, 2500, 2500)),
        (order_statistic(1000, 2001), exact_weights(1000, 1000, 2001)),
        *((objectives.tailrl(order), exact_tailrl(order)) for order in (1, 2, 17, 3000, 4999)),
    ],
    ids=lambda x: repr(x) if isinstance(x, objectives.Objective) else "",
)
def test_weights_are_accurate_in_a_group_of_5000(objective, weights):
    survivors = [*range(1, 20), *range(20, 4980, 53), *range(4980, 5000)]
    got = objective(torch.tensor(survivors), torch.tensor(5000))
    want = got.new_tensor([float(weights(s, 5000)) for s in survivors])
    torch.testing.assert_close(got, want, rtol=1e-12, atol=1e-290)


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_advantages_are_accurate_in_a_group_of_5000(fast_device, dtype, share):
    rewards, weights = torch.randn(5000, dtype=dtype), exact_weights(1, 4, 16)

    def in_decimals(s, n):
        weight = weights(s, n)
        return Decimal(weight.numerator) / weight.denominator

    want = exact.rank_advantage([*map(Decimal, rewards.tolist())], in_decimals)
    want = torch.tensor([*map(float, want)], dtype=torch.float64)
    got = tk.rank_advantage(rewards.to(fast_device), top_mean(4, 16)).cpu()
    assert (got - want).abs().max() <= share * want.abs().max()


def test_the_ends_of_tailrls_orders():
    rewards, mask = (
        torch.rand(50, 200, dtype=torch.float64),
        torch.rand(50, 200) < torch.rand(50, 1),
    )
    mask[0] = torch.arange(200) == 7
    sizes = mask.sum(1, keepdim=True).clamp(min=1)
    for order, expected in (
        (10**9, tk.tailrl_advantage(rewards, mask=mask)),
        (1, tk.rloo_advantage(rewards, mask=mask) / sizes),
    ):
        got = tk.rank_advantage(rewards, objectives.tailrl(order), mask=mask)
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-13)


@pytest.mark.flat
def test_a_group_too_small_for_k_is_a_bad_value(op_device):
    rewards = torch.tensor([0.0, 1, 3, 7, 1, 2], device=op_device)
    layout = {"offsets": torch.tensor([0, 4, 4, 6], device=op_device)}
    with pytest.raises(ValueError, match=r"groups of size 2.* needs a group of more than k"):
        tk.rank_advantage(rewards, best_of(2), **layout)
    got = tk.rank_advantage(rewards, best_of(2), **layout, validate=False)
    assert_close(got, [-1, -1, -1 / 3, 7 / 3, math.nan, math.nan])
    with pytest.raises(ValueError, match=r"center must be True for best_of\(2\)"):
        tk.rank_advantage(rewards, best_of(2), center=False)


@pytest.mark.parametrize("layout", ["dense", "dense_masked", "offsets", "ids_masked"])
@pytest.mark.extended
def test_they_compile(layout):
    mixed = best_of(1) + 0.5 * bottom_mean(2, 3) + objectives.tailrl(4)

    def call(rewards, keywords):
        return tk.rank_advantage(rewards, mixed + worst_of(2) / 4, **keywords)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, sizes in (("default", [6, 9, 5]), ("fail_on_recompile", [8, 20, 4, 7])):
        batch = make_batch(layout, sizes, "cpu", always_kept=4)
        rewards = batch.rand("cpu").requires_grad_()
        with torch.compiler.set_stance(stance):
            got = compiled(rewards, batch.keywords)
        want = call(rewards, batch.keywords)
        torch.testing.assert_close(
            *((x, torch.autograd.grad(x, rewards, want)) for x in (got, want))
        )


def test_rows_that_are_kept_serve_every_mode():
    rewards, objective = torch.rand(3, 11), best_of(7) * 1.25
    with torch.inference_mode():
        first = tk.rank_advantage(rewards, objective)
    assert tk.rank_advantage(rewards.to("meta"), objective).shape == (3, 11)
    second = tk.rank_advantage(rewards.requires_grad_(), objective)
    second[0, 0].backward()
    assert second.equal(first)
    assert rewards.grad[0].any()


@pytest.mark.parametrize(
    ("objective", "text"),
    [
        (best_of(1) + 0.5 * best_of(4), "best_of(1) + 0.5 * best_of(4)"),
        (-(top_mean(2, 8) - worst_of(3) * 2), "-top_mean(2, 8) + 2 * worst_of(3)"),
        (sum(best_of(k) / k for k in (1, 2)), "best_of(1) + 0.5 * best_of(2)"),
        (
            1e-7 * objectives.tailrl(8) - order_statistic(2, 3),
            "1e-07 * tailrl(8) - order_statistic(2, 3)",
        ),
    ],
    ids=str,
)
def test_they_print_parse_and_pickle(objective, text):
    assert repr(objective) == text
    assert registry.resolve(text).keywords["weights"] == objective
    stored = pickle.dumps(objective)
    assert pickle.loads(stored) == objective != best_of(1)
    assert b"_Statistic" not in stored


def test_a_pickle_of_format_1_loads():
    state = "(dVversion\nI1\nsVterms\n(l(F0.5\nVtop_mean(2, 4)\ntasb."
    stored = f"ccopyreg\n__newobj__\n(ctailrl_kernels.objectives\nObjective\ntR{state}".encode()
    assert pickle.loads(stored) == 0.5 * top_mean(2, 4)
    with pytest.raises(ValueError, match="has version 2"):
        pickle.loads(stored.replace(b"I1", b"I2"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("print('ran')", "is not a number, a sum, a product or one of best_of"),
        ("best_of(2).__class__", "is not a number"),
        ("best_of(2 ** 3)", "is not a number"),
        ("best_of(2", "never closed"),
        ("best_of(2.5)", "k must be an integer"),
        ("best_of(2) * best_of(3)", "unsupported operand"),
        ("best_of(2) + 1", "unsupported operand"),
        ("best_of(2) / 0", "division by zero"),
        ("1e999 * best_of(2)", "factor must be in"),
        ("top_mean(5, 4)", "m must be at most 4"),
        ("(2)", "but a number"),
    ],
)
def test_text_is_parsed_and_never_run(text, cause, capsys):
    with pytest.raises(ValueError, match=f"is not an objective.*{cause}"):
        registry.resolve(text)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    "text", ["top_mean(40, 150)", "bottom_mean(40, 150)", "top_mean(199, 199)", "bottom_mean(2, 3)"]
)
def test_a_long_row_is_a_running_sum_with_the_same_weights(text):
    objective, s = tk.objectives._parse(text), torch.arange(1, 201).double()
    row = objective._terms[0][1].row(s)
    torch.testing.assert_close(row, objective(s, torch.tensor(200)), rtol=1e-12, atol=0)


def test_a_term_of_weight_zero_needs_no_group_size():
    rewards, mix = torch.rand(3, 4), best_of(1) + 0 * best_of(64)
    for call in (tk.rank_advantage, tk.reference.rank_advantage):
        torch.testing.assert_close(call(rewards, mix), tk.rloo_advantage(rewards) / 4)
    assert not tk.rank_advantage(rewards, 0 * best_of(64)).any()


def test_kept_tables_are_bounded_and_not_built_twice(monkeypatch):
    monkeypatch.setattr(_cache, "_terms", _cache._Cache(2**20))
    monkeypatch.setattr(_cache, "_tables", tables := _cache._Cache(2**18))
    rewards, ids = torch.rand(300), torch.arange(300) % 20
    with mock.patch.object(_cache, "_weights", wraps=_cache._weights) as built:
        for step in range(1, 30):
            got = tk.rank_advantage(rewards, best_of(1) + best_of(4) / step, group_ids=ids)
    assert (built.call_count, len(tables._items)) == (2, 3)
    want = tk.reference.rank_advantage(rewards, best_of(1) + best_of(4) / 29, group_ids=ids)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("may_wait", [True, False], ids=["cpu", "as on a gpu"])
@pytest.mark.parametrize("validate", [True, False])
def test_a_group_beyond_the_short_table(monkeypatch, may_wait, validate):
    monkeypatch.setattr(tk._core.tables, "may_wait", lambda _: may_wait)
    rewards, offsets = torch.rand(400, requires_grad=True), torch.tensor([0, 9, 400])
    got, want = (
        m.rank_advantage(rewards, tk.objectives.top_mean(2, 5), offsets=offsets, validate=validate)
        for m in (tk, tk.reference)
    )
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(x, rewards, want) for x in (got, want)))
