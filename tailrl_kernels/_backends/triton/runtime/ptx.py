"""All the inline PTX: what a sort in registers needs and Triton has no words for.

Shuffles, shared memory that a kernel addresses itself, and networks that Triton would be slow to
compile. A tensor here has one element per thread, and a tuple of such tensors is a thread's
registers, except that the functions on shared memory take tensors of any shape.
"""

import triton
import triton.language as tl

from .internals import constexpr_function


@triton.jit
def _run(TEXT: tl.constexpr, KINDS: tl.constexpr, inputs: tl.tuple) -> tl.tensor:
    """Runs PTX that is marked as having effects, so that it keeps its place among barriers.

    The result has the type of the first input.
    """
    return tl.inline_asm_elementwise(TEXT, KINDS, inputs, inputs[0].dtype, False, 1)


@constexpr_function
def _declaration(words: int) -> str:
    """Returns PTX that declares shared memory, and gives its address."""
    return f"{{ .shared .align 16 .b8 table[{4 * words}]; mov.u32 $0, table; }}"


@triton.jit
def allocate_shared(WORDS: tl.constexpr) -> tl.tensor:
    """Returns the address of the program's own 32-bit words of shared memory."""
    tl.static_assert(4 * WORDS <= 40 * 1024, "with Triton's own, at most 48 KiB need no opt-in")
    return _run(_declaration(WORDS), "=r,r", (tl.program_id(0),))


@triton.jit
def pin(value: tl.tensor) -> tl.tensor:
    """Returns the value, but keeps LLVM from computing early what follows from it."""
    return _run("mov.b32 $0, $1;", "=r,r", (value,))


@triton.jit
def thread_of(place: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """Returns place % THREADS, pinned."""
    return (place % THREADS ^ pin(tl.full((), 0, tl.int32))) & THREADS - 1


@triton.jit
def load_shared(address: tl.tensor, DTYPE: tl.constexpr = tl.float32) -> tl.tensor:
    """Loads 32 bits from shared memory."""
    return _run("ld.shared.b32 $0, [$1];", "=r,r", (address,)).to(DTYPE, bitcast=True)


@triton.jit
def load_shared_long(address: tl.tensor) -> tl.tensor:
    """Loads an int64 from shared memory."""
    return tl.inline_asm_elementwise(
        "ld.shared.b64 $0, [$1];", "=l,r", (address,), tl.int64, False, 1
    )


@triton.jit
def store_shared_long(address: tl.tensor, value: tl.tensor) -> None:
    """Stores an int64 in shared memory."""
    _run("st.shared.b64 [$1], $2;", "=r,r,l", (address, value))


@constexpr_function
def _guarded(instruction: str, guard: str) -> str:
    """Returns PTX that runs an instruction only where the operand `guard` is not 0."""
    return f"{{ .reg .pred p; setp.ne.b32 p, {guard}, 0; @p {instruction}; }}"


@triton.jit
def store_shared(address: tl.tensor, value: tl.tensor, live: tl.tensor = None) -> None:
    """Stores 32 bits in shared memory, where `live`."""
    bits = value.to(tl.int32, bitcast=True)
    if live is None:
        _run("st.shared.b32 [$1], $2;", "=r,r,r", (address, bits))
    else:
        inputs = (address, bits, live.to(tl.int32))
        _run(_guarded("st.shared.b32 [$1], $2", "$3"), "=r,r,r,r", inputs)


@constexpr_function
def _transfers(form: str, size: int) -> str:
    """Returns one line of PTX for each of a thread's registers, from a format string."""
    return "\n".join(form.format(i=i, next=i + 2, last=size, offset=4 * i) for i in range(size))


@constexpr_function
def _operands(outputs: str, output_count: int, inputs: str, input_count: int) -> str:
    """Returns the constraints of an inline assembly with this many outputs and inputs."""
    return ",".join([outputs] * output_count + [inputs] * input_count)


@constexpr_function
def _floats(size: int) -> tuple[tl.dtype, ...]:
    """Returns the types of `size` float32 results."""
    return (tl.float32,) * size


@triton.jit
def load_registers(address: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Loads SIZE float32 into each thread, from its address in shared memory on."""
    text: tl.constexpr = _transfers("ld.shared.f32 ${i}, [${last}+{offset}];", SIZE)
    kinds: tl.constexpr = _operands("=&f", SIZE, "r", 1)
    return tl.inline_asm_elementwise(text, kinds, (address,), _floats(SIZE), False, 1)


@triton.jit
def store_registers(address: tl.tensor, x: tl.tuple) -> None:
    """Stores each thread's float32 in shared memory, from its address on."""
    text: tl.constexpr = _transfers("st.shared.f32 [$1+{offset}], ${next};", len(x))
    _run(text, _operands("=r,r", 1, "f", len(x)), (address,) + x)


@triton.jit
def load_global(pointer: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Loads float64, or 0 where not `live`. Unlike tl.load, it leaves elements in their threads."""
    text: tl.constexpr = _guarded("ld.global.f64 $0, [$2]", "$3")
    inputs = (tl.zeros(live.shape, tl.float64), pointer.to(tl.int64), live.to(tl.int32))
    return _run(text, "=d,0,l,r", inputs)


@triton.jit
def count_shared(address: tl.tensor) -> None:
    """Adds 1 to a counter in shared memory, atomically."""
    _run("red.shared.add.u32 [$1], 1;", "=r,r", (address,))


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Returns 1 / x to within an ulp, in one instruction. Triton's division takes more."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", (x,), x.dtype, True, 1)


@constexpr_function
def _sorting_network(size: int) -> list[tuple[int, int]]:
    """Returns the pairs of Batcher's odd-even merge sort: 63 for 16 values, and 191 for 32."""
    pairs = []
    for run in (1 << phase for phase in range(size.bit_length() - 1)):
        for step in (run >> stage for stage in range(run.bit_length())):
            for first in range(step % run, size - step, 2 * step):
                lows = range(first, min(first + step, size - step))
                pairs += [(i, i + step) for i in lows if i // (2 * run) == (i + step) // (2 * run)]
    return pairs


@constexpr_function
def _merging_network(size: int) -> list[tuple[int, int]]:
    """Returns the pairs of a network that sorts a bitonic sequence."""
    steps = [size >> stage for stage in range(1, size.bit_length())]
    return [(i, i + step) for step in steps for i in range(size) if not i & step]


@constexpr_function
def _stage(size: int, kind: str, distance: int) -> str:
    """Returns the PTX of a "sort" or "merge" within each lane, or of an "exchange" between lanes.

    Outputs start as the inputs times a sign, the last operand. NaN reaches every output.
    """
    lines = [f"mul.rn.f32 ${i}, ${size + i}, ${2 * size};" for i in range(size)]
    if kind == "exchange":
        exchange = (
            "shfl.sync.bfly.b32 t, ${0}, {1}, 31, -1; neg.f32 t, t; min.NaN.f32 ${0}, ${0}, t;"
        )
        lines += [exchange.format(i, distance) for i in range(size)]
    else:
        order = "min.NaN.f32 t, ${0}, ${1}; max.NaN.f32 ${1}, ${0}, ${1}; mov.f32 ${0}, t;"
        pairs = _sorting_network(size) if kind == "sort" else _merging_network(size)
        lines += [order.format(*pair) for pair in pairs]
    return "\n".join(["{ .reg .f32 t;", *lines, "}"])


@triton.jit
def _apply(
    x: tl.tuple, negate: tl.tensor, KIND: tl.constexpr, DISTANCE: tl.constexpr = 0
) -> tl.tuple:
    """Runs a `_stage` on each thread's registers, which are first negated where `negate` is set."""
    inputs = x + (tl.where(negate != 0, -1.0, 1.0),)
    text: tl.constexpr = _stage(len(x), KIND, DISTANCE)
    kinds: tl.constexpr = _operands("=&f", len(x), "f", len(x) + 1)
    return tl.inline_asm_elementwise(text, kinds, inputs, [v.dtype for v in x], False, 1)


@constexpr_function
def _exchange_text(size: int, cells: int) -> str:
    """Returns the PTX of an exchange through shared memory, for lanes of different warps.

    After the sign come two addresses: the lane's own, and its partner's.
    """
    sign, mine, other = (f"${2 * size + i}" for i in range(3))
    give = f"mul.rn.f32 ${{0}}, ${{1}}, {sign}; st.shared.f32 [{mine}+{{2}}], ${{0}};"
    take = f"ld.shared.f32 t, [{other}+{{2}}]; neg.f32 t, t; min.NaN.f32 ${{0}}, ${{0}}, t;"
    lines = []
    for first in range(0, size, cells):
        for form in (give, take):
            lines += [form.format(first + i, size + first + i, 4 * i) for i in range(cells)]
            lines.append("bar.sync 0;")
    return "\n".join(["{ .reg .f32 t;", *lines, "}"])


@triton.jit
def _exchange_between_warps(
    x: tl.tuple,
    negate: tl.tensor,
    own_cells: tl.tensor,
    other_cells: tl.tensor,
    CELLS: tl.constexpr,
) -> tl.tuple:
    """Runs `_exchange_text` on each thread's registers."""
    inputs = x + (tl.where(negate != 0, -1.0, 1.0), own_cells, other_cells)
    kinds: tl.constexpr = _operands("=&f", len(x), "f", len(x) + 1) + ",r,r"
    return tl.inline_asm_elementwise(
        _exchange_text(len(x), CELLS), kinds, inputs, _floats(len(x)), False, 1
    )


@triton.jit
def sort_registers(
    x: tl.tuple, thread: tl.tensor, table: tl.tensor, PHASES: tl.constexpr, CELLS: tl.constexpr
) -> tl.tuple:
    """Sorts the float32 of 2^PHASES neighbouring lanes, so that lane 0 has the lowest, ascending.

    Each lane sorts its own, and then bitonic merges double the runs. A lane that needs falling
    order, or the greater of a pair, holds its values negated. So every lane runs the same code, and
    a stage across lanes is a multiply, a shuffle and a minimum: lanes that hold 5 and -3 take
    min(5, 3) and min(-3, -5), which leaves them 3 and the negated 5.

    Lanes of different warps meet in the table, where each overwrites CELLS cells of its own. With
    more values than that, they meet in several rounds.
    """
    lane = thread % 2**PHASES
    negated = lane & 1
    x = _apply(x, negated, "sort")
    for phase in tl.static_range(1, PHASES + 1):
        falling = lane >> phase & 1
        for bit in tl.static_range(phase - 1, -1, -1):
            wanted = falling ^ (lane >> bit & 1)
            if bit < 5:
                x = _apply(x, negated ^ wanted, "exchange", 1 << bit)
            else:
                own_cells = cell(table, thread * CELLS)
                other_cells = cell(table, (thread ^ 1 << bit) * CELLS)
                x = _exchange_between_warps(
                    x,
                    negate=negated ^ wanted,
                    own_cells=own_cells,
                    other_cells=other_cells,
                    CELLS=CELLS,
                )
            negated = wanted
        x = _apply(x, negated ^ falling, "merge")
        negated = falling
    return x


@triton.jit
def cell(table: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Returns the address of a place in a table that skips one word in 33.

    Then neither 32 neighbouring places nor 32 threads' runs of places share a bank: threads that
    read places 0, 32 and 64 read words 0, 33 and 66.
    """
    return table + 4 * (place + (place >> 5))


@constexpr_function
def table_words(places: int) -> int:
    """Returns the words of shared memory that a table of this many places takes, pads included."""
    return places // 32 * 33


@triton.jit
def place_of(table: tl.tensor, address: tl.tensor) -> tl.tensor:
    """Undoes `cell`."""
    words = (address - table) // 4
    return words - words // 33


@constexpr_function
def _descent(size: int, is_last: bool) -> str:
    """Returns the PTX of a binary search in `size` cells, unrolled."""
    lines = []
    for step in (size >> level for level in range(1, size.bit_length())):
        before, stride = (4 * (places + places // 32) for places in (step - 1, step))
        probe, test = (stride, "le") if is_last else (before, "lt")
        lines.append(f"ld.shared.f32 t, [$0+{probe}]; setp.{test}.f32 p, t, $2;")
        lines.append(f"@p mad.lo.s32 $0, $3, {stride}, $0;")
    return "\n".join(["{ .reg .pred p; .reg .f32 t; mov.b32 $0, $1;", *lines, "}"])


@triton.jit
def search(
    row: tl.tensor, value: tl.tensor, SIZE: tl.constexpr, IS_LAST: tl.constexpr = False
) -> tl.tensor:
    """Returns the first of SIZE ascending cells that is not below the value, or else the last.

    With IS_LAST, the last that is not above it, or else the first. The row begins at a place that
    is a multiple of SIZE, a power of two.
    """
    # Steps are multiply-adds by a 1 that ptxas cannot see, which keeps them out of the busy ALU.
    one = tl.num_programs(2)
    return _run(_descent(SIZE, IS_LAST), "=&r,r,f,r", (row, value, one))
