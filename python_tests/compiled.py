"""The cases that are worth their compilation when time is short: in CI, and first on a GPU.

They get the marker `compiled`. With --every-kernel, a run fails if ptxsim missed a kernel.
"""

import re

from .processes import ROOT

_CASES = re.compile(
    r"""
    tailrl_advantage.py::test_(every_size|masked_dense_groups|ties_at_the_top)
    | tailrl_advantage.py::test_every_layout.*-(offsets|ids_masked)-dtype0
    | tailrl_advantage.py::test_(hard_distributions.*-(100|1500)\]|gradient_with_ties.*dense)
    | rank_advantage.py::test_every_(size.*-(7|100|1024|1025)\]|layout.*dense_masked)
    | estimators.py::test_pkpo_(in_every_layout.*dense_masked|with_large_binomials.*dtype0)
    | estimators.py::test_mean_based_(in_every_layout.*-(dense|offsets)\]|gradient.*dtype0)
    | measures.py::test_best_of_k_(in_every_layout.*dense_masked|with_large_binomials.*dtype0)
    | measures.py::test_tail_probability_(in_every_layout.*-0-(dense|offsets)\]|compares)
    | rlcpr_rewards.py::test_(every_layout.*-(dense|ids_masked)\]|quantiles_of)
    | diagnostics.py::test_every_layout.*-(dense|offsets_masked)\]
    | entropy.py::test_(any_number_of_quantiles|bad_entropies|cdf_of_any)
    | tokens.py::test_every_mask_type.*-2100-dtype4
    | layouts.py::test_bad_offsets.*-(tailrl|grpo)\]
    | test_compilation.py | test_ptxsim.py | test_cuda.py
    """,
    re.VERBOSE,
)


def is_chosen(node_id):
    return _CASES.search(node_id) is not None


def kernel_names():
    sources = (ROOT / "tailrl_kernels/_backends/triton").glob("*.py")
    return {
        name for file in sources for name in re.findall(r"@kernel\ndef (\w+)", file.read_text())
    }
