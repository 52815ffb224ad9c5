"""What release 0.1.0 let users store."""

import pickle

import pytest
import torch

import tailrl_kernels as tk

from .batches import assert_same_bits

OPS = torch.ops.tailrl_kernels
X = torch.tensor([[0.25, 0.0, 0.75], [0.5, 0.5, 0.625]])
LENGTHS = torch.tensor([[1, 2, 3], [7, 8, 9]])
DENSE = None, None, None, None


@pytest.mark.parametrize(
    ("op", "arguments", "expected"),
    [
        (
            "_rank",
            (X, None, *DENSE, 0, 0.5, True, False),
            lambda: tk.tailrl_advantage(X, min_tail_probability=0.5),
        ),
        (
            "_rank",
            (X, None, *DENSE, 2, 0.0, False, True),
            lambda: tk.pkpo_advantage(X, 2, scale_by_group_size=True),
        ),
        (
            "_moments",
            (X, None, *DENSE, 2, 0.5, 0.0),
            lambda: tk.grpo_advantage(X, eps=0.5, correction=0),
        ),
        ("_best_of_k", (X, [2], *DENSE), lambda: tk.best_of_k(X, [2])),
        ("_tail_probability", (X, X[0], *DENSE), lambda: tk.tail_probability(X, X[0])),
        (
            "_rlcpr",
            (X, LENGTHS, -X, None, None, *DENSE, 0.25, 0.5, 2.0),
            lambda: tk.rlcpr_rewards(X, LENGTHS, base_rewards=-X, length_quantile=0.25, strength=2),
        ),
        ("_entropy_bins", (X[0], [0.5]), lambda: tk.entropy_bins(X[0], quantiles=[0.5])),
        (
            "_retention",
            (X[0], [0.33, 0.67], [0, 0.3, 0.7]),
            lambda: tk.retention_probabilities(X[0]),
        ),
        ("_broadcast", (X[:, 0], LENGTHS), lambda: X[:, :1] * LENGTHS),
        ("_find_bad", ([X], "x", [0.0], [1.0]), lambda: [X < 0]),
    ],
)
def test_the_private_ops_in_its_exported_programs(op, arguments, expected):
    assert_same_bits(getattr(OPS, op)(*arguments, True), expected())


def test_the_paths_in_its_pickles():
    assert pickle.loads(b"ctailrl_kernels._types\nRLCPRResult\n.") is tk.RLCPRResult
    assert pickle.loads(b"ctailrl_kernels._sampler\nRetentionSampler\n.") is tk.RetentionSampler


def test_new_pickles_name_public_paths():
    for stored in (tk.rlcpr_rewards(X, LENGTHS), tk.RetentionSampler(X[0], 4)):
        assert b"tailrl_kernels._" not in pickle.dumps(stored)
