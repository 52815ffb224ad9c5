"""What Triton compiles, and when. Each runs in a process without the interpreter."""

import json

import pytest

from .processes import python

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

with ptxsim.compiling() as kernels:
    call(1)
    first = len(kernels)
    for groups in [*range(101), 128, 129, 256, 258, 1024, 1025, 2**16, 2**16 + 1]:
        call(groups)
print([first, len(kernels)])
"""


def test_ptxsim_no_batch_size_causes_a_compilation():
    first, in_the_end = run(GROWING)
    assert first == in_the_end


LAUNCHES = """
from unittest import mock
from tools.ptxsim import hook

counts = []
with mock.patch.object(hook, "execute"), ptxsim.simulate() as launches:
    for size in (2**6, 2**16, 2**22):
        x, ids = torch.rand(size), torch.arange(size) // 16
        for call in (
            lambda: tk.tailrl_advantage(x, group_ids=ids, mask=x > 0),
            lambda: tk.rlcpr_rewards(x.view(-1, 8), ids.view(-1, 8)),
        ):
            launches.clear()
            call()
            counts.append(len(launches))
print(counts)
"""


def test_ptxsim_launches_are_few_whatever_the_batch_size():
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
def test_ptxsim_runs_with_the_public_variables_alone(variables, has_inline_ptx):
    assert run(CHECKED, **variables) == [has_inline_ptx, False]
