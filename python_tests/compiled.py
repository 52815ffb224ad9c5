"""The cases that are worth their compilation when time is short: in CI, and first on a GPU.

They get the marker `compiled`. test_generated.py reaches the kernels' variants, and the others
add hard data and bad input. With --every-kernel, a run fails if ptxsim missed a kernel.
"""

import re

from .processes import ROOT

_CASES = re.compile(
    r"""
    test_generated.py | test_compilation.py | test_ptxsim.py | test_cuda.py
    | test_first_use.py | test_gpu_paths.py
    | tailrl_advantage.py::test_(ties_at_the_top|hard_distributions.*-(100|1500)\])
    | measures.py::test_tail_probability_compares
    | rlcpr_rewards.py::test_quantiles_of
    | entropy.py::test_(any_number_of_quantiles|bad_entropies)
    | layouts.py::test_bad_offsets.*-(tailrl|grpo)\]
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
