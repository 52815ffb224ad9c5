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

from . import Fault, Launch, Unsupported, latency, sass, simulate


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


@triton.jit
def chase(x: tl.tensor, out: tl.tensor, steps: tl.tensor) -> None:
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    found, left = at, steps
    while left > 0:
        found, left = tl.load(x + found), left - 1
    tl.store(out + at, found)


@triton.jit
def inner(pair: tl.tuple) -> None:
    tl.store(pair[0][0], pair[0][1])


@triton.jit
def nest(out: tl.tensor, VALUE: tl.constexpr) -> None:
    inner(((out, VALUE), out))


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


def test_nested_constants() -> None:
    cause: BaseException | None = None
    try:
        run(nest, 1, torch.zeros(1), 7)
    except triton.CompilationError as error:
        cause = error
    assert "constant in a nested tuple" in str(cause), cause


def test_one_multiprocessor() -> None:
    """Traces whose time follows from one limit."""

    def cycles(steps: list[latency.Step], blocks: int, dram_cycles: float = 0) -> float:
        return latency.cycles_per_block(steps, blocks, 4, dram_cycles / latency.CLOCK)

    def repeated(opcode: str, stall: int = 1, memory_cycles: float = 0) -> list[latency.Step]:
        return [latency.Step(sass.Instruction(opcode, stall=stall), memory_cycles)] * 1000

    load = latency.Step(sass.Instruction("LDG", written=0), 1, is_far=True)
    use = latency.Step(sass.Instruction("FADD", awaited=1))
    for found, expected in (
        (cycles(repeated("FADD"), 8), 1000),  # A warp for each scheduler, and one issue a cycle.
        (cycles(repeated("FADD", stall=4), 1), 4000),
        (cycles(repeated("FADD", stall=4), 4), 1000),  # Other warps fill the stalls.
        (cycles(repeated("FMNMX"), 8), 2000),
        (cycles(repeated("MUFU"), 8), 8000),
        (cycles(repeated("LDS", memory_cycles=3), 8), 12_000),  # All four share that pipe.
        (cycles([load, use] * 3, 1, 2000), 6000),
        (cycles([load] * 3 + [use], 1, 2000), 2000),
        (cycles([load, use] * 3, 8, 2000), 750),
    ):
        assert abs(found / expected - 1) < 0.1, (found, expected)
    assert sass.round_trips([step.instruction for step in [load, load, use, load, use]]) == 2
    assert [latency.resident_blocks(n, 2, 1024) for n in (32, 80, 81, 168, 255)] == [
        32,
        12,
        10,
        6,
        4,
    ]
    assert latency.resident_blocks(32, 2, 48 * 1024) == 4


def test_estimates() -> None:
    """A wide copy is the yardstick. A chain of loads is not, although it moves as little."""
    x, next_block = torch.randn(2**15), (torch.arange(2**12).int() + 128) % 2**12
    copied = expect(copy, 32, [x], x, 1, 1024)
    assert copied.profile.dram_sectors == 2 * x.nbytes // 32
    assert 0.97 < 2 * x.nbytes / latency.COPY_BANDWIDTH / latency.estimate(copied).seconds <= 1
    for steps in (2, 7):
        answer = (next_block + 128 * (steps - 1)) % 2**12
        chased = expect(chase, 32, [next_block], answer, steps)
        estimate = latency.estimate(chased)
        traces = sass.traces(chased)
        loads = [sum(i.opcode == "LDG" for i in trace) for trace in traces]
        assert abs(sum(loads) / len(traces) / steps - 1) < 0.2, loads
        assert estimate.round_trips == max(loads), estimate
        assert estimate.seconds > 1.3 * 32 * chased.profile.dram_sectors / latency.COPY_BANDWIDTH


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, test in list(globals().items()):
        if name.startswith("test_"):
            test()
            print("ok", name)
