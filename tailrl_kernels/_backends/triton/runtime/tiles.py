"""Tiles ``[GROUPS, WIDTH]`` in which each thread holds DEPTH neighbouring places of one group.

Triton has no way to ask for a layout: it follows from the loads. A flat load that cannot be
vectorised hands its values to the threads in turn, and reshapes, transposes, splits and joins
then only rename registers. With 2 threads and a DEPTH of 2, the tile [[a, b, c, d]] is loaded as
the flat [a, c, b, d], so thread 0 gets a and b. A DEPTH of 1 is the layout of an ordinary load.

No result depends on the layout, only the speed.
"""

import triton
import triton.language as tl

THREADS = tl.constexpr(128)  # Per program, in the kernels that are built on this file.


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Splits each row into its even and its odd places."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def _interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Undoes `_halves`."""
    return tl.reshape(tl.join(even, odd), (even.shape[0], 2 * even.shape[1]))


@triton.jit
def _by_thread(x: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Flattens a tile to every thread's first place, then every thread's second, and so on."""
    return tl.ravel(tl.trans(tl.reshape(x, (x.numel // DEPTH, DEPTH))))


@triton.jit
def _by_place(x: tl.tensor, SHAPE: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Undoes `_by_thread`."""
    return tl.reshape(tl.trans(tl.reshape(x, (DEPTH, x.numel // DEPTH))), SHAPE)


@triton.jit
def strided_slots(WIDTH: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Returns a slot for each place, such that neighbouring threads get neighbouring slots.

    This is for reads and writes in which any order will do.
    """
    place = tl.arange(0, WIDTH)[None, :]
    return place % DEPTH * (WIDTH // DEPTH) + place // DEPTH


@triton.jit
def load_by_thread(
    base: tl.tensor, at: tl.tensor, live: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Loads a tile so that each thread holds DEPTH neighbouring places.

    It is 0 where not `live`.
    """
    if at.numel == THREADS:  # Each thread has one, and there is less to compile.
        return tl.load(base + at, live, 0)
    else:
        values = tl.load(base + _by_thread(at, DEPTH), _by_thread(live, DEPTH), 0)
        return _by_place(values, at.shape, DEPTH)


@triton.jit
def store_by_thread(
    base: tl.tensor, at: tl.tensor, values: tl.tensor, live: tl.tensor, DEPTH: tl.constexpr
) -> None:
    """Stores a tile from the layout of `load_by_thread`, without changing it first."""
    if at.numel == THREADS:
        tl.store(base + at, values, live)
    else:
        tl.store(base + _by_thread(at, DEPTH), _by_thread(values, DEPTH), _by_thread(live, DEPTH))


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    """Returns the values' bits as integers of the same width."""
    return x.to(tl.int32 if x.dtype.primitive_bitwidth == 32 else tl.int64, bitcast=True)


@triton.jit
def value_at(x: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Returns each row's value at a place, as a column. Integer sums of zeros fold away."""
    chosen = tl.where(tl.arange(0, x.shape[1])[None, :] == place, _bits(x), 0)
    return tl.sum(chosen, 1, keep_dims=True).to(x.dtype, bitcast=True)


@triton.jit
def partner(x: tl.tensor, DISTANCE: tl.constexpr, DEPTH: tl.constexpr = 1) -> tl.tensor:
    """Returns x[place ^ DISTANCE]. The sum and the difference cancel, leaving at most a shuffle.

    Between warps, values pass through shared memory in the tensor's order. That order is made the
    threads', since a stride of DEPTH words would send them all to the same few banks.
    """
    if DEPTH > 1 and DISTANCE >= 32 * DEPTH:
        return _by_place(partner(_by_thread(x, DEPTH), DISTANCE // DEPTH), x.shape, DEPTH)
    else:
        pairs = tl.reshape(_bits(x), (x.numel // (2 * DISTANCE), 2, DISTANCE))
        others = tl.sum(pairs, 1, keep_dims=True) - pairs
        return tl.reshape(others, x.shape).to(x.dtype, bitcast=True)


@triton.jit
def neighbours(x: tl.tensor, STEP: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Returns x[place + STEP] for a STEP of 1 or -1.

    The place at the row's end gets some other value.
    """
    if DEPTH == 1:
        # Blocks of threads double, each passing on the value at its edge. tl.gather would be
        # shorter, but it changes the layout of a row that spans warps.
        thread = tl.arange(0, x.shape[1])[None, :] ^ (0 if STEP == 1 else x.shape[1] - 1)
        edge = x
        for bit in tl.static_range(8):
            if 2**bit < x.shape[1]:
                across = partner(edge, 2**bit)
                x = tl.where(thread % 2 ** (bit + 1) == 2**bit - 1, across, x)
                edge = tl.where((thread & 2**bit) != 0, across, edge)
        return x
    else:
        even, odd = _halves(x)
        if STEP == 1:
            return _interleave(odd, neighbours(even, STEP, DEPTH // 2))
        else:
            return _interleave(neighbours(odd, STEP, DEPTH // 2), even)


@triton.jit
def _combine(a: tl.tensor, b: tl.tensor, PRODUCT: tl.constexpr) -> tl.tensor:
    """Multiplies or adds."""
    return a * b if PRODUCT else a + b


@triton.jit
def _before(x: tl.tensor, PRODUCT: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Returns the sum or product of the places before each, along rows."""
    if DEPTH == 1:
        thread = tl.arange(0, x.shape[1])[None, :]
        before = tl.full(x.shape, 1 if PRODUCT else 0, x.dtype)
        for bit in tl.static_range(8):
            if 2**bit < x.shape[1]:
                across = partner(x, 2**bit)
                before = tl.where((thread & 2**bit) != 0, _combine(across, before, PRODUCT), before)
                x = _combine(x, across, PRODUCT)
        return before
    else:
        even, odd = _halves(x)
        before = _before(_combine(even, odd, PRODUCT), PRODUCT, DEPTH // 2)
        return _interleave(before, _combine(before, even, PRODUCT))


@triton.jit
def cumulative(x: tl.tensor, PRODUCT: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """Returns running sums or products along rows. Triton's own would first change this layout."""
    if DEPTH == 1:
        return tl.cumprod(x, 1) if PRODUCT else tl.cumsum(x, 1)
    else:
        return _combine(_before(x, PRODUCT, DEPTH), x, PRODUCT)
