"""How often Triton compiles. `python -m tools.compile_kernels` compiles every configuration."""

from .processes import python

COUNT = """
import torch
from bench.offline import compiling
from tailrl_kernels._backends import triton as _triton
from tailrl_kernels._core.types import Layout

for layout in (lambda r: (r, Layout()), lambda r: (r.flatten(), flat(len(r)))):
    flat = lambda groups: Layout(offsets=torch.arange(groups + 1) * 8, max_group_size=8)
    with compiling(90) as compiled:
        for groups in range(1, 101):
            rewards, groups = layout(torch.rand(groups, 8))
            _triton.rank(rewards, None, groups, 0, 0.0, True, False)
    print(len(compiled))
"""


def test_triton_does_not_specialise_on_the_number_of_groups():
    dense, flat = map(int, python("-c", COUNT).stdout.split())
    assert dense == 1
    assert 1 <= flat <= 3
