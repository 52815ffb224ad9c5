"""How kernels are defined and launched."""

import linecache
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import internals
from .devices import Device
from .variants import Variant

BLOCK = 2048  # Elements per program, or per step, in kernels that ignore groups.
MOST_STRIDING_PROGRAMS = 1024

# The scalars of a record, since NamedTuple refuses tl.int64. Its pointers are tl.tensor.
Int64 = Annotated[Any, "int64"]
Float64 = Annotated[Any, "float64"]
_ANNOTATIONS = {
    tl.tensor: "tensor",
    tl.constexpr: "constexpr",
    tl.int64: "int64",
    Int64: "int64",
    Float64: "float64",
}

# Triton's own way to a compiled kernel takes as long as all the rest of a small call. So this one
# asks it once for each variant, and from then on calls that variant's launcher as Triton does. A
# profiler's hooks need Triton's way, as does a release that internals.py does not know. Nothing of
# a stream or a tensor is kept.
_LAUNCH = """
def launch(device, programs, {parameters}, *, columns=1, threads=128, registers=255):
    if not programs:
        return
    {unpacking}
    key = device.index, threads, registers, {variant}
    plan = plans.get(key)
    if plan is not None:
        enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
    if plan is None or getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
        return through_triton(device, key, (programs, columns), {fields})
    if plan[3].is_unchecked:
        plan[3].note_launch()
    stream = driver.active.get_current_stream(device.index)
    plan[0](programs, columns, 1, stream, plan[1], plan[2], None, None, None, {fields})
"""


class _Field(NamedTuple):
    """A parameter of the entry point."""

    name: str
    kind: str
    is_in_record: bool

    def variant(self) -> str:
        """Returns the expression by which this field chooses the compiled code.

        A tl.constexpr is slow to hash, and its value is not.
        """
        if self.kind == "tensor":
            return f"{self.name} is None or {self.name}.dtype"
        return f"{self.name}.value" if self.is_in_record else self.name


def _source(name: str, kinds: dict[str, Any]) -> str:
    """Writes the source of a kernel's entry point, which takes records field by field, and
    `launch`.
    """
    fields: list[_Field] = []
    arguments, unpacking = [], []
    for parameter, kind in kinds.items():
        if hasattr(kind, "_fields"):
            hints = get_type_hints(kind, include_extras=True).items()
            of_record = [
                _Field(f"{parameter}_{key}", _ANNOTATIONS[hint], is_in_record=True)
                for key, hint in hints
            ]
            names = ", ".join(field.name for field in of_record)
            fields += of_record
            arguments.append(f"{kind.__name__}({names})")
            unpacking.append(f"{names}, = {parameter}[:]")  # A plain tuple unpacks quicker.
        else:
            fields.append(_Field(parameter, _ANNOTATIONS[kind], is_in_record=False))
            arguments.append(parameter)
    typed = ", ".join(f"{field.name}: tl.{field.kind}" for field in fields)
    return f"def {name}({typed}):\n    body({', '.join(arguments)})\n" + _LAUNCH.format(
        parameters=", ".join(kinds),
        unpacking="; ".join(unpacking),
        variant=", ".join(f.variant() for f in fields if f.kind in ("tensor", "constexpr")),
        fields=", ".join(field.name for field in fields),
    )


class kernel:
    """triton.jit, for functions that are launched. A parameter may be a NamedTuple, a record.

    ``launch(device, programs, *arguments)`` runs it on the current stream of the current device,
    unless there are no programs. It also takes `columns`, the grid's second extent, `threads`, and
    `registers`, a thread's limit on NVIDIA GPUs, without which ptxas picks one and may spill.

    Only types and constexpr arguments choose the compiled code. The value of a size and the
    alignment of a pointer never do. Triton cannot be told that about a tuple's fields, so a
    generated entry point takes them one by one.

    **Never pass a record inside another tuple.** Triton 3.6 then turns its constants into None.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        name = function.__name__
        kinds = dict(function.__annotations__)
        del kinds["return"]
        source = _source(name, kinds)
        file = f"<entry of {function.__module__}.{name}>"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        self._plans: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._variants: dict[tuple[Any, ...], Variant] = {}
        scope = {kind.__name__: kind for kind in kinds.values() if hasattr(kind, "_fields")}
        scope |= {"__name__": function.__module__, "tl": tl, "body": triton.jit(function)}
        scope |= {"driver": internals.driver, "knobs": internals.knobs, "plans": self._plans}
        scope["through_triton"] = self._through_triton
        exec(compile(source, file, "exec"), scope)
        entry = scope[name]
        variables = [p for p, kind in entry.__annotations__.items() if kind is not tl.constexpr]
        self._jit = triton.jit(entry, do_not_specialize=variables)
        self.launch: Callable[..., None] = scope["launch"]

    def _through_triton(
        self, device: Device, key: tuple[Any, ...], grid: tuple[int, int], *fields: Any
    ) -> None:
        """Launches by Triton's own way, which compiles if need be, and notes how to launch
        directly.
        """
        if device.target is None:
            self._jit[grid](*fields)
            return
        # Multiplies and adds are never fused unasked, so that all releases round alike.
        # Integers wrap round on purpose, which TRITON_DEBUG=1 would otherwise assert on.
        options = {"enable_fp_fusion": False, "sanitize_overflow": False}
        warps = max(key[1] // device.target.warp_size, 1)
        limit = {"maxnreg": key[2]}
        variant = self._variants.setdefault(key, Variant(device.is_checked))
        if variant.is_unchecked:
            variant.note_launch()
        code = self._jit[grid](
            *fields, num_warps=warps, **options, **limit if device.is_nvidia else {}
        )
        launcher = internals.launcher(code)
        if launcher:
            self._plans[key] = *launcher, variant, code


def flat(values: Any) -> Any:
    """Returns a tensor as contiguous memory that Triton can load. None stays None."""
    if values is None:
        return None
    values = values.contiguous()
    return values.view(torch.uint8) if values.dtype is torch.bool else values


def filled(numbers: Sequence[float], dtype: torch.dtype, like: Tensor) -> Tensor:
    """Returns a small tensor that is made on the device, since a copy from the host would wait."""
    result = like.new_empty(len(numbers), dtype=dtype)
    for entry, number in zip(result, numbers, strict=True):
        entry.fill_(number)
    return result


def cdiv(size: int, each: int) -> int:
    """Divides and rounds up. triton.cdiv takes a microsecond on the host."""
    return -(-size // each)


def striding_programs(size: int, each: int = BLOCK) -> int:
    """Returns how many programs to launch for a kernel that strides over `size` elements."""
    return max(1, min(cdiv(size, each), MOST_STRIDING_PROGRAMS))


@triton.jit
def fill(results: tl.tensor, size: tl.tensor, value: tl.constexpr) -> None:
    """Sets all results to one value, with all programs together.

    This is only for a bad layout, so it is short in place of fast.
    """
    start = tl.program_id(0).to(tl.int64) * 128
    while start < size:
        at = start + tl.arange(0, 128)
        tl.store(results + at, value, at < size)
        start += tl.num_programs(0).to(tl.int64) * 128
