"""Calls that are made up from the ops' own signatures, and held against the reference.

So a new op or option is checked without being listed. `tailrl-kernels` runs a few such
cases on each device, and the tests run many on the compiled GPU code.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

import tailrl_kernels

from . import reference
from ._core.limits import SMALL_BATCH

OPS = tuple(name for name in tailrl_kernels.__all__ if hasattr(torch.ops.tailrl_kernels, name))
LAYOUTS = ("dense", "offsets", "group_ids", "many offsets", "many group_ids")
_SET_BY_THE_CASE = ("offsets", "group_ids", "mask")


class Case(NamedTuple):
    """One call of an op, from which its arguments are made up."""

    op: str
    options: tuple[str, ...] = ()  # Those that differ from their defaults.
    layout: str = "dense"  # With "many", the batch is too large for the GPU's single launch.
    is_masked: bool = False
    dtype: torch.dtype = torch.float32
    width: int = 13  # The largest group.
    is_backward: bool = False

    def __str__(self) -> str:
        switches = {"masked": self.is_masked, "backward": self.is_backward}
        flags = [name for name, is_on in switches.items() if is_on]
        parts = [str(self.dtype)[6:], self.layout, f"N={self.width}", *flags, *self.options]
        return f"{self.op}({', '.join(parts)})"


def parameters(op: str) -> dict[str, inspect.Parameter]:
    """Returns a public function's parameters by name."""
    return dict(inspect.signature(getattr(tailrl_kernels, op)).parameters)


def options(op: str) -> tuple[str, ...]:
    """Returns the names of the optional parameters that a case may change."""
    optional = (name for name, p in parameters(op).items() if p.default is not p.empty)
    return tuple(name for name in optional if name not in _SET_BY_THE_CASE)


def _weights(survivors: Tensor, n: Tensor) -> Tensor:
    """The weight function for cases of `rank_advantage`."""
    return (1 + survivors % 3) / n


class _Inputs:
    """A case's batch, and a value for any parameter: by its name if need be, or else its type."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.random = torch.Generator().manual_seed(case.width)
        width = case.width
        self.layout = dict[str, Tensor]()
        sizes = [width] * 3 if case.layout == "dense" else [width, 2, width // 2 + 1, 3]
        if case.layout.startswith("many"):
            sizes += [min(width, 16)] * (SMALL_BATCH // min(width, 16))
        self.group = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        bounds = torch.tensor([0, *sizes]).cumsum(0)
        kept = torch.rand(len(self.group), generator=self.random) < 0.7
        kept[bounds[:-1]] = kept[bounds[:-1] + 1] = True  # Enough for a k of 2.
        if case.layout == "dense":
            self.group = self.group.view(-1, width)
            kept = kept.view(-1, width)
        elif case.layout.endswith("offsets"):
            self.layout["offsets"] = bounds
        else:
            order = torch.randperm(len(kept), generator=self.random)
            self.group = self.group[order]
            kept = kept[order]
            self.layout["group_ids"] = (self.group - 2) * 1_000_000_007
        if case.is_masked:
            self.layout["mask"] = kept

    def fractions(self) -> Tensor:
        """Returns numbers in [0, 1], with ties.

        Groups differ in their range, and every type holds them.
        """
        steps = torch.randint(33, self.group.shape, generator=self.random)
        return 2 * steps // (1 + self.group % 3) / 64

    def values(self, name: str) -> Tensor:
        """Returns a tensor that is valid for the parameter of this name, in the case's type."""
        values = self.fractions()
        dtype = self.case.dtype
        if name == "log_probs":
            values = -8 * values * dtype.is_signed
            if self.case.op == "tail_likelihood":  # Integers add up to 1 with one sure outcome.
                sure = -128.0 * (torch.arange(values.shape[-1]) > 0).expand_as(values)
                values = values.log_softmax(-1) if dtype.is_floating_point else sure
        elif dtype is torch.bool or (name == "posteriors" and not dtype.is_floating_point):
            values = values > 0.3
        elif name == "lengths":
            values = values * 16 + self.group % 3 * 32
        elif not dtype.is_floating_point:
            values = values * 64
        if self.case.op == "combine_rewards":
            values = torch.stack([values, values.flip(-1)], -1)
        elif self.case.op == "tail_likelihood" and not dtype.is_signed:
            values = values[..., :1]
        elif name == "entropies":
            values = values.flatten()
        elif name == "advantages" and "response_mask" in parameters(self.case.op):
            values = values.amax(1)
        return values.to(dtype)

    def argument(self, parameter: inspect.Parameter) -> Any:
        """Returns a valid value for a parameter, which differs from its default."""
        by_name: dict[str, Callable[[], Any]] = {
            "max_group_size": lambda: self.case.width,
            "weights": lambda: _weights if self.case.op == "rank_advantage" else [0.25, 1.5],
            "table_sizes": self._sizes,
            "thresholds": lambda: [0.25, 9.0],
            "length_threshold": lambda: 7,
            "range_threshold": lambda: 0.125,
            "baseline": lambda: 0.25,
        }
        kinds = {parameter.annotation, *get_args(parameter.annotation)}
        default = parameter.default
        if parameter.name in by_name:
            return by_name[parameter.name]()
        if isinstance(default, bool):
            return not default
        if isinstance(default, tuple):
            return tuple(number / 2 for number in default)
        if Tensor in kinds:
            return self.values(parameter.name)
        if float in kinds:
            return 0.875 if default == 0.5 else 0.375
        if int in kinds:
            return 2 if len(kinds) == 1 else [1, 2]
        raise TypeError(f"the self-check has no value for {self.case.op}'s {parameter}")

    def arguments(self) -> dict[str, Any]:
        """Returns all of the case's arguments by name. Without validation, one value is NaN."""
        known = parameters(self.case.op)
        names = [name for name, p in known.items() if p.default is p.empty]
        if "base_rewards" in self.case.options and "rewards" in known:
            names.append("rewards")
        named = {name: self.argument(known[name]) for name in (*names, *self.case.options)}
        named |= self.layout
        if "table_sizes" in named:
            rows = [_weights(torch.arange(1.0, n + 1).double(), n) for n in named["table_sizes"]]
            named["weights"] = torch.cat(rows)
        # Only a group's NaN has a documented gradient.
        is_by_group = "offsets" in known and self.case.op != "combine_rewards"
        has_answer = is_by_group or not self.case.is_backward
        if named.get("validate") is False and self.case.dtype.is_floating_point and has_answer:
            first = named[names[0]]
            first.view(-1)[self.group.flatten()[: first.numel()].argmin()] = math.nan
        return named

    def _sizes(self) -> Tensor:
        """Returns the distinct sizes of the case's groups."""
        return self.group[self.layout.get("mask", self.group >= 0)].bincount().unique()


def arguments(case: Case, device: torch.device | str) -> dict[str, Any]:
    """Returns a case's arguments by name, on a device."""
    named = _Inputs(case).arguments()
    return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in named.items()}


def results(module: Any, case: Case, device: torch.device | str) -> list[Tensor]:
    """Runs a case, and returns the op's results and, going backward, the gradient in its first
    argument.
    """
    named = arguments(case, device)
    first = next(iter(named.values())).requires_grad_(case.is_backward)
    result = getattr(module, case.op)(**named)
    if not case.is_backward:
        return list(result) if isinstance(result, tuple) else [result]
    incoming = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
    return [result, *torch.autograd.grad(result, first, incoming)]


def is_differentiable(op: str) -> bool:
    """Whether an op has a gradient. It is asked with tensors without data, so no back end runs."""
    named = arguments(Case(op), "meta")
    next(iter(named.values())).requires_grad_()
    return getattr(getattr(tailrl_kernels, op)(**named), "requires_grad", False)


def agree(got: Tensor, want: Tensor) -> bool:
    """Whether two results agree to the documented accuracy, with NaN in the same places."""
    if (got.dtype, got.shape) != (want.dtype, want.shape) or not want.is_floating_point():
        return got.dtype is want.dtype and torch.equal(got, want)
    share = 1e-12 if want.dtype is torch.float64 else max(1e-5, torch.finfo(want.dtype).eps)
    allowed = share * want.nan_to_num(0).abs().max().item()
    return torch.allclose(got.double(), want.double(), rtol=0, atol=allowed, equal_nan=True)


def fault(case: Case, device: torch.device | str) -> str | None:
    """Runs a case and the reference, and says where they differ, or returns None."""
    got, want = (results(module, case, device) for module in (tailrl_kernels, reference))
    wrong = [i for i, pair in enumerate(zip(got, want, strict=True)) if not agree(*pair)]
    if not wrong:
        return None
    return (
        f"MISMATCH in {'the gradient' if case.is_backward and wrong[0] else f'result {wrong[0]}'}"
    )


def quick_cases(op: str) -> Iterator[Case]:
    """Yields a case for each way of handing out groups, with no option and with all.

    Each may be a variant of a kernel.

    A bound keeps a large batch's compilation short.
    """
    changed = tuple(name for name in options(op) if name not in ("validate", "max_group_size"))
    is_backward = is_differentiable(op)
    yield Case(op, is_backward=is_backward)
    if "offsets" not in parameters(op):
        yield Case(op, changed, width=1500)
        return
    yield Case(op, changed, is_masked=True)
    yield Case(op, (), "group_ids", width=150, is_backward=is_backward)
    yield Case(op, changed, "offsets", is_masked=True)
    yield Case(op, ("max_group_size",), "many offsets")
    yield Case(op, ("max_group_size", *changed), "many group_ids", is_masked=True)
    if op in ("tailrl_advantage", "grpo_advantage"):  # The kernels that only their sizes reach.
        yield Case(op, dtype=torch.float64)
        yield Case(op, width=1500)
        yield Case(op, width=9000)
        yield Case(op, (), "many offsets", width=9000)
