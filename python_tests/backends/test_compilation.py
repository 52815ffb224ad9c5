"""What Triton compiles, and when. Each runs in a process without the interpreter."""

import json

import pytest

from ..processes import python

pytestmark = [pytest.mark.compiled, pytest.mark.simulated]

OPENING = """
import json, torch, tailrl_kernels as tk
from tools import ptxsim
"""


def run(code, **variables):
    done = python("-c", OPENING + code, TAILRL_KERNELS_BACKEND="triton", **variables)
    return json.loads(done.stdout)


GROWING = """
def call(groups):
    x = torch.rand(8 * groups + 3)[groups % 4 :][: 8 * groups]  # At every alignment.
    ids = torch.arange(8 * groups) // 8
    offsets = torch.arange(-1, groups + 1)[groups % 2 :][-groups - 1 :] * 8
    tk.tailrl_advantage(x.view(-1, 8))
    tk.tailrl_advantage(x, offsets=offsets)
    tk.tailrl_advantage(x, group_ids=ids, mask=x > 0)
    tk.grpo_advantage(x, offsets=offsets)
    tk.rlcpr_rewards(x.view(-1, 8), ids.view(-1, 8))
    tk.retention_probabilities(x)

counts = []
with ptxsim.compiling() as launches:
    for batches in [1], [*range(101), 128, 129, 256, 258, 1024], [1025], [1026, 2**16 + 1]:
        for groups in batches:
            call(groups)
        counts.append(len({kernel.hash for kernel, _ in launches}))
assert all(min(grid) > 0 for _, grid in launches)
print(counts)
"""


def test_only_outgrowing_a_small_batch_causes_a_compilation():
    first, small, first_large, large = run(GROWING)
    assert first == small
    assert first_large == large


SHARED_OUT = """
x, lengths, shares = torch.rand(2**20), torch.randint(9000, (2**20,)), []
calls = {"grpo_advantage": [], "tail_probability": [0.5], "rlcpr_rewards": [lengths]}
for name, arguments in calls.items():
    with ptxsim.simulate() as launches:
        got = getattr(tk, name)(x, *arguments)
    torch.testing.assert_close(got, getattr(tk.reference, name)(x, *arguments))
    assert not any(launch.hazards for launch in launches)
    passes = [run for run in launches if run.counts.read_footprint >= 2**20 // 8]
    shares.append([run.counts.busy_blocks for run in passes])
print(shares)
"""


def test_one_huge_group_has_a_program_for_every_multiprocessor():
    assert all(passes and min(passes) >= 132 for passes in run(SHARED_OUT))


LAUNCHES = """
counts = []
with ptxsim.compiling() as launches:
    for size in (2**6, 2**16, 2**22):
        x, ids = torch.rand(size), torch.arange(size) // 16
        for call in (
            lambda: tk.tailrl_advantage(x, group_ids=ids, mask=x > 0),
            lambda: tk.tailrl_advantage(x, offsets=torch.tensor([0, size]), validate=False),
            lambda: tk.rlcpr_rewards(x.view(-1, 8), ids.view(-1, 8)),
        ):
            launches.clear()
            call()
            counts.append(len(launches))
print(counts)
"""


def test_launches_are_few_whatever_the_batch_size():
    assert max(run(LAUNCHES)) <= 8


CHECKED = """
x, lengths = torch.rand(9, 40), torch.randint(9000, (9, 40))
with ptxsim.simulate() as launches:
    for arguments in [x], [x.double()], [x, lengths]:
        name = "tailrl_advantage" if len(arguments) == 1 else "rlcpr_rewards"
        got, want = (getattr(module, name)(*arguments) for module in (tk, tk.reference))
        torch.testing.assert_close(got, want)
assert not any(launch.hazards for launch in launches)
print(json.dumps([
    any("ptx.py" in launch.kernel.asm["ptx"] for launch in launches),
    any("__assertfail" in launch.kernel.asm["ptx"] for launch in launches),
]))
"""


@pytest.mark.parametrize(
    ("variables", "has_inline_ptx"),
    [({}, True), ({"TRITON_DEBUG": "1"}, True), ({"TAILRL_KERNELS_GPU": "portable"}, False)],
    ids=["default", "debug", "portable"],
)
def test_runs_with_the_public_variables_alone(variables, has_inline_ptx):
    assert run(CHECKED, **variables) == [has_inline_ptx, False]
