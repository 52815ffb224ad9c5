"""What happens on a release of PyTorch that lacks a private name which the library uses."""

import re

import pytest

from ..processes import ROOT, python

pytestmark = pytest.mark.heavy

# Each name is hidden only while the library is imported, since PyTorch needs them too.
WITHOUT_EACH = """
import importlib, pkgutil, sys, warnings
import torch, torch._dynamo

def run(path):
    owner, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    value = getattr(owner, name)
    delattr(owner, name)
    try:
        with warnings.catch_warnings(record=True) as caught:
            import tailrl_kernels as tk
    except ImportError as error:
        return "error" if path in str(error) else error
    setattr(owner, name, value)
    rewards = torch.tensor([0.0, 1, 3], requires_grad=True)
    tk.tailrl_advantage(rewards, center=False)[2].backward()
    assert torch.allclose(rewards.grad, torch.tensor([1 / 3 - 1 / 2, 1 / 2 - 1, 1])), rewards.grad
    assert tk.tailrl_advantage(rewards.detach()).tolist() == [-1, -0.5, 1.5]
    return "warning" if any(name in str(w.message) for w in caught) else "silence"

import os
for path in sys.argv[1:]:
    if os.fork() == 0:
        print(run(path), flush=True)
        os._exit(0)
    os.wait()
"""
OUTCOMES = {
    "torch.autograd.function._SingleLevelFunction": "error",
    "torch._functorch.utils.enable_single_level_autograd_function": "error",
    "torch.autograd.forward_ad._set_fwd_grad_enabled": "error",
    "torch._C._AutoDispatchBelowAutograd": "error",
    "torch._C._after_autograd_keyset": "error",
    "torch._C._dispatch_keys": "warning",
    "torch._C._dispatch_tls_local_include_set": "warning",
    "torch._C.DispatchKeySet": "warning",
    "torch.autograd._profiler_enabled": "warning",
    "torch.autograd.forward_ad._current_level": "warning",
    "torch._unpack_dual": "warning",
    "torch.utils._pytree._register_namedtuple": "warning",
}


def test_a_missing_name_is_an_error_or_a_warning_and_never_a_lost_gradient():
    outcomes = python("-c", WITHOUT_EACH, *OUTCOMES).stdout.splitlines()
    assert dict(zip(OUTCOMES, outcomes, strict=True)) == OUTCOMES


def test_private_names_stand_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|from torch\S* import .*\b_")
    sources = (ROOT / "tailrl_kernels").rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == ["internals.py"]
