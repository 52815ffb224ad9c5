"""Wrong shapes, types, devices and options, which raise whatever `validate` says."""

import inspect
import math

import numpy as np
import pytest
import torch

import tailrl_kernels as tk

from ..dispatch.test_ops import example

X, FLAT, IDS = torch.ones(2, 3), torch.ones(3), torch.zeros(3, dtype=torch.int64)
TAILRL, RLCPR, RETENTION = "tailrl_advantage", "rlcpr_rewards", "retention_probabilities"

CASES = [
    (TAILRL, [[1.0]], {}, TypeError, "rewards must be a tensor, got list"),
    (TAILRL, [X[0, 0]], {}, ValueError, "rewards must have at least 1 dimension"),
    (TAILRL, [X.cfloat()], {}, TypeError, "rewards must be float64, .* got torch.complex64"),
    (TAILRL, [X.to_sparse()], {}, TypeError, "rewards must be an ordinary strided tensor"),
    (TAILRL, [X], {"center": 1}, TypeError, "center must be True or False"),
    (TAILRL, [X], {"min_tail_probability": 1.5}, ValueError, r"min_tail_probability .* \[0, 1\]"),
    (TAILRL, [X], {"min_tail_probability": math.nan}, ValueError, "min_tail_probability"),
    (
        TAILRL,
        [X],
        {"min_tail_probability": "0"},
        TypeError,
        "min_tail_probability must be a number",
    ),
    (TAILRL, [X], {"mask": X}, TypeError, "mask must have type bool"),
    (TAILRL, [X], {"mask": FLAT > 0}, ValueError, r"mask must have shape \(2, 3\)"),
    (TAILRL, [X], {"mask": X.bool().to("meta")}, ValueError, "mask must be on cpu"),
    (TAILRL, [X], {"offsets": IDS}, ValueError, "with offsets the values must be flat"),
    (TAILRL, [X], {"max_group_size": 2}, ValueError, "max_group_size is 2, but groups have 3"),
    (TAILRL, [FLAT], {"offsets": FLAT}, TypeError, "offsets must have an integer type"),
    (TAILRL, [FLAT], {"offsets": IDS[:0]}, ValueError, "offsets must have G"),
    (TAILRL, [FLAT], {"offsets": IDS[None]}, ValueError, "offsets must have 1 dimension"),
    (TAILRL, [FLAT], {"offsets": IDS, "group_ids": IDS}, ValueError, "either offsets or group_ids"),
    (TAILRL, [FLAT], {"group_ids": IDS[:2]}, ValueError, "group_ids must have 3 entries"),
    (TAILRL, [FLAT], {"group_ids": IDS.to("meta")}, ValueError, "group_ids must be on cpu"),
    (TAILRL, [FLAT], {"group_ids": ["a", 1, None]}, TypeError, "all strings or all integers"),
    (TAILRL, [FLAT], {"group_ids": "abc"}, TypeError, "group_ids must be a tensor"),
    ("pkpo_advantage", [X, 1], {}, ValueError, "k must be at least 2"),
    ("pkpo_advantage", [X, 2.0], {}, TypeError, "k must be an integer"),
    ("rank_advantage", [X, "1 / s"], {}, TypeError, "weights must be a function"),
    ("rank_advantage", [X, X], {}, ValueError, "weights must have 1 dimension"),
    ("rank_advantage", [X, lambda s, n: [1]], {}, TypeError, "must return a real tensor, got list"),
    ("rank_advantage", [X, lambda s, n: s[:2]], {}, ValueError, "must return the shape of its"),
    ("rank_advantage", [X, torch.mul], {"table_sizes": IDS}, ValueError, "table_sizes describes"),
    ("grpo_advantage", [X], {"eps": -1}, ValueError, "eps must be in"),
    ("best_of_k", [X, [1, 0]], {}, ValueError, "k must be at least 1"),
    ("best_of_k", [X, []], {}, ValueError, "k must be an integer or a sequence"),
    ("tail_probability", [X, X], {}, ValueError, "thresholds must have at most 1 dimension"),
    ("tail_probability", [X, [math.nan]], {}, ValueError, "thresholds must be in"),
    ("tail_likelihood", [X, X.T], {}, ValueError, r"rewards must broadcast to \(2, 3\)"),
    (RLCPR, [X, FLAT], {}, ValueError, r"lengths must have shape \(2, 3\)"),
    (RLCPR, [X, X], {"length_quantile": 1.1}, ValueError, r"length_quantile must be in \[0, 1\]"),
    (RLCPR, [X, X], {"range_quantile": -0.1}, ValueError, r"range_quantile must be in \[0, 1\]"),
    (RLCPR, [X, X], {"strength": -1}, ValueError, "strength must be in"),
    (
        RLCPR,
        [X, X],
        {"length_threshold": FLAT},
        ValueError,
        "length_threshold must hold one number",
    ),
    (RLCPR, [X, X], {"range_threshold": math.inf}, ValueError, "range_threshold must be in"),
    ("entropy_bins", [X], {}, ValueError, "entropies must have 1 dimension"),
    ("entropy_bins", [FLAT], {"quantiles": (0.7, 0.3)}, ValueError, "quantiles must be ascending"),
    ("entropy_bins", [FLAT], {"quantiles": (0.5, 2)}, ValueError, r"quantiles\[1\] must be in"),
    ("entropy_bins", [FLAT], {"quantiles": 0.5}, TypeError, "quantiles must be a sequence"),
    (RETENTION, [FLAT], {"filter_rates": (0, 0)}, ValueError, "filter_rates must have 3 entries"),
    (RETENTION, [FLAT], {"filter_rates": (0, 0, 2)}, ValueError, r"filter_rates\[2\] must be in"),
    ("broadcast_to_tokens", [FLAT, X], {}, ValueError, "response_mask must have 3 rows"),
    ("broadcast_to_tokens", [FLAT, FLAT], {}, ValueError, "response_mask must have 2 dimension"),
]


@pytest.mark.parametrize("module", [tk, tk.reference], ids=["public", "plain"])
@pytest.mark.parametrize(("name", "arguments", "keywords", "error", "message"), CASES)
def test_the_error_names_the_cause(module, name, arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        getattr(module, name)(*arguments, **keywords, validate=False)


WRONG = ["text", object(), {}, 1j, np.array(0.5), [None], [[1], 2], X.cfloat(), X.to_sparse()]


@pytest.mark.parametrize("module", [tk, tk.reference], ids=["public", "plain"])
@pytest.mark.parametrize("name", tk.reference.__all__)
def test_a_wrong_type_in_any_argument_names_it(module, name):
    function = getattr(module, name)
    parameters = list(inspect.signature(function).parameters)
    good = dict(zip(parameters, example(name, "cpu"), strict=False))
    for parameter in parameters:
        for wrong in WRONG:
            with pytest.raises((TypeError, ValueError), match=rf"\b{parameter}\b"):
                function(**good | {parameter: wrong})
