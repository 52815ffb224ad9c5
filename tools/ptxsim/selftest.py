"""Small kernels with known answers, and broken ones that every check must catch.

Run it with `python -m tools.ptxsim.selftest`.
"""

import re
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import torch
import triton
import triton.language as tl

from . import Fault, Launch, Unsupported, simulate


@triton.jit
def add(x: tl.tensor, y: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < size) + tl.load(y + at, at < size), at < size)


@triton.jit
def copy(x: tl.tensor, out: tl.tensor, STRIDE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at * STRIDE))


@triton.jit
def fold(x: tl.tensor, out: tl.tensor, HOW: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at)
    if HOW == "sum":
        tl.atomic_add(out, tl.sum(values), sem="relaxed")
    elif HOW == "cumsum":
        tl.store(out + at, tl.cumsum(values, 0))
    elif HOW == "sort":
        tl.store(out + at, tl.sort(values))
    else:
        tl.store(out + tl.arange(0, 64), tl.histogram(values, 64))


@triton.jit
def transpose(x: tl.tensor, out: tl.tensor, N: tl.constexpr) -> None:
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out + at, tl.trans(tl.load(x + at)))


@triton.jit
def collatz(x: tl.tensor, out: tl.tensor) -> None:
    value, steps = tl.load(x + tl.program_id(0)), 0
    while value != 1:
        value, steps = tl.where(value % 2 == 0, value // 2, 3 * value + 1), steps + 1
    tl.store(out + tl.program_id(0), steps)


@triton.jit
def reverse(
    x: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    BARRIER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(scratch + at, tl.load(x + at))
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + at, tl.load(scratch + size - 1 - at))


@triton.jit
def fused(x: tl.tensor, y: tl.tensor, z: tl.tensor, out: tl.tensor) -> None:
    at = tl.arange(0, 128)
    tl.store(out + at, tl.fma(tl.load(x + at), tl.load(y + at), tl.load(z + at)))


@triton.jit
def divide(x: tl.tensor, out: tl.tensor) -> None:
    at = tl.arange(0, 256)
    values = tl.load(x + at)
    tl.store(out + at, tl.maximum(values, 0) + values // 33)


def run(kernel: Any, blocks: int, *arguments: Any, edit: Callable[[str], str] = str) -> Launch:
    with simulate(edit=edit) as launches:
        kernel[(blocks,)](*arguments)
    return launches[0]


def expect(kernel: Any, blocks: int, inputs: list[Any], answer: torch.Tensor, *rest: Any) -> Launch:
    out = torch.zeros(answer.shape, dtype=answer.dtype)
    launch = run(kernel, blocks, *inputs, out, *rest)
    assert torch.equal(out, answer), (kernel, rest)
    assert not launch.hazards, launch.hazards
    return launch


def caught(message: str, *arguments: Any, edit: Callable[[str], str] = str) -> None:
    try:
        found = run(*arguments, edit=edit).hazards
    except (Fault, Unsupported) as error:
        found = [str(error)]
    assert any(message in text for text in found), (message, found)


def test_known_answers() -> None:
    x, y, whole = torch.randn(1000), torch.randn(1000), torch.randint(-99, 99, (1024,))
    expect(add, 4, [x, y], x + y, 1000, 256)
    for dtype in (torch.int32, torch.int64, torch.float32, torch.float64):
        rows = whole.to(dtype).view(2, 512)
        expect(fold, 2, [rows], rows.sum(dtype=dtype), "sum", 512)
        expect(fold, 2, [rows], rows.cumsum(1, dtype=dtype), "cumsum", 512)
    expect(fold, 2, [x], x[:512].view(2, 256).sort().values, "sort", 256)
    bins = (whole % 64).int()
    expect(fold, 1, [bins], bins.bincount(minlength=64).int(), "histogram", 1024)
    for dtype in (torch.float16, torch.float32):
        square = torch.randn(64, 64).to(dtype)
        expect(transpose, 1, [square], square.T, 64)
    expect(collatz, 4, [torch.tensor([1, 6, 27, 7])], torch.tensor([0, 8, 111, 16]))


def test_conversions_and_rounding() -> None:
    x = torch.randn(128, dtype=torch.float64) * 99
    for source in (x, x.half(), x.bfloat16(), x.long() << 40, x.to(torch.int8)):
        expect(copy, 1, [source], source.float(), 1, 128)
    expect(copy, 1, [x], x.long(), 1, 128)
    # The exact result is just below a tie, which float64 arithmetic would round onto.
    a, b, c = (torch.full((128,), v) for v in (1 + 2**-23, 2**-24 - 2**-47, 1 + 2**-23))
    expect(fused, 1, [a, b, c], c)


def test_integer_forms() -> None:
    """Division by a constant takes the high half of a product, and int16 is done in pairs."""
    for dtype in (torch.int16, torch.int32, torch.int64):
        x = torch.randint(-(2**14), 2**14, (256,)).to(dtype) << 8 * dtype.itemsize - 16
        expect(divide, 1, [x], x.clamp(min=0) + x.div(33, rounding_mode="trunc"))


def test_counts() -> None:
    x = torch.randn(4096)
    dense = expect(copy, 2, [x], x[:1024], 1, 512).counts
    assert (dense.load_requests, dense.load_sectors, dense.load_lines) == (8, 128, 32)
    assert (dense.store_sectors, dense.store_bytes, dense.read_footprint) == (128, 4096, 128)
    strided = expect(copy, 1, [x], x[::32], 32, 128).counts
    assert (strided.load_requests, strided.load_sectors, strided.load_lines) == (4, 128, 128)
    assert (strided.load_bytes, strided.store_sectors, strided.store_lines) == (512, 16, 4)


def test_bank_conflicts() -> None:
    """Each thread also stores to shared word `stride * thread`."""
    arguments = 1, torch.randn(64, 64), torch.empty(64, 64), 64
    base = run(transpose, *arguments).counts.bank_conflicts
    for stride, ways in ((1, 1), (2, 2), (16, 16)):
        extra = f"mov.u32 %r0, %tid.x; mul.lo.s32 %r0, %r0, {4 * stride}; st.shared.b32 [%r0], 0;"
        edited = run(transpose, *arguments, edit=methodcaller("replace", "ret;", extra + "ret;"))
        assert edited.counts.bank_conflicts - base == 4 * (ways - 1)


def test_bad_accesses() -> None:
    x, out = torch.randn(1024), torch.empty(1024)
    caught("byte 4092 of x, which has 4092", copy, 8, x[:-1], out, 1, 128)
    caught("byte 4092 of out", copy, 8, x, out[:-1], 1, 128)
    caught("byte -4 of x", copy, 1, x, out, -1, 128)
    caught("misaligned", copy, 1, x, out, 1, 512, edit=lambda p: p.replace("+ 0 ]", "+ 4 ]"))
    caught("opcode frob", copy, 1, x, out, 1, 512, edit=lambda p: p.replace("shl.", "frob."))
    caught("opcode add.sat", copy, 1, x, out, 1, 512, edit=lambda p: p.replace("add.", "add.sat."))


def test_shared_memory() -> None:
    scan = fold, 1, torch.randn(512), torch.empty(512), "cumsum", 512
    caught("shared: read after write", *scan, edit=lambda p: re.sub(r"bar\.sync.*", "", p))
    caught("shared: uninitialised read", *scan, edit=lambda p: re.sub(r".*st\.shared.*", "", p))
    caught("shared access out of", *scan, edit=lambda p: p.replace(", global_smem;", ", 4096;"))
    late = "mov.u32 %r0, %tid.x; setp.eq.b32 %p0, %r0, 0; @%p0 st.shared.b32 [0], 7; ret;"
    caught("shared: write after read", *scan, edit=lambda p: p.replace("ret;", late))
    partial = "mov.u32 %r0, %tid.x; setp.lt.s32 %p0, %r0, 32; @%p0 bar.sync 0; ret;"
    caught("only some threads", *scan, edit=lambda p: p.replace("ret;", partial))
    # One warp skips ahead to a barrier that lies before the others' way to it, and must wait.
    split = "mov.u32 %r0, %tid.x; setp.lt.s32 %p0, %r0, 32; bra $A;\n$B:\nbar.sync 0; ret;\n$A:\n"
    meet = methodcaller("replace", "ret;", split + "@%p0 bra $B; mov.u32 %r0, 0; bra $B;")
    assert run(*scan, edit=meet).counts.barriers == run(*scan).counts.barriers + 4
    leave = methodcaller("replace", "ret;", split + "@%p0 bra $B; ret;")
    caught("only some threads", *scan, edit=leave)


def test_global_races() -> None:
    x, scratch, out = torch.randn(256), torch.zeros(256), torch.zeros(256)
    expect(reverse, 1, [x, scratch], x[:128].flip(0), 128, True, 128)
    caught("scratch: read after write", reverse, 1, x, scratch, out, 128, False, 128)
    caught("scratch: read after write", reverse, 2, x, scratch, out, 256, True, 128)
    caught("different values", fold, 2, torch.arange(256).int() // 4, out.int(), "histogram", 128)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, test in list(globals().items()):
        if name.startswith("test_"):
            test()
            print("ok", name)
