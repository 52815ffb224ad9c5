"""Tiles ``[GROUPS, WIDTH]`` in which each thread holds DEPTH neighbouring places of one group.

Triton has no way to ask for a layout: it follows from the loads. A flat load that cannot be
vectorised deals its values to the threads in turn, and reshapes, transposes, splits and joins
then only rename registers. A DEPTH of None stands for the layout of an ordinary load.
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Even and odd places."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def _interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(even, odd), (even.shape[0], 2 * even.shape[1]))


@triton.jit
def _by_thread(x: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Flat, with every thread's first place, then every thread's second, and so on."""
    return tl.ravel(tl.trans(tl.reshape(x, (x.numel // DEPTH, DEPTH))))


@triton.jit
def dealt_slots(WIDTH: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """A slot for each place, when any order will do. Neighbouring threads get neighbouring ones."""
    place = tl.arange(0, WIDTH)[None, :]
    return place % DEPTH * (WIDTH // DEPTH) + place // DEPTH


@triton.jit
def load_by_thread(
    base: tl.tensor, at: tl.tensor, live: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    if DEPTH is None:
        return tl.load(base + at, live, 0)
    else:
        pointers = base + tl.max_contiguous(_by_thread(at, DEPTH), 1)
        values = tl.load(pointers, _by_thread(live, DEPTH), 0)
        return tl.reshape(tl.trans(tl.reshape(values, (DEPTH, at.numel // DEPTH))), at.shape)


@triton.jit
def store_by_thread(
    base: tl.tensor, at: tl.tensor, values: tl.tensor, live: tl.tensor, DEPTH: tl.constexpr
) -> None:
    pointers = base + tl.max_contiguous(_by_thread(at, DEPTH), 1)
    tl.store(pointers, _by_thread(values, DEPTH), _by_thread(live, DEPTH))


@triton.jit
def load_rows(rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """One whole row per thread, four values to a load, in the order that `store_rows` undoes."""
    if WIDTH == 4:
        return tl.load(rows + tl.arange(0, 4)[None, :])
    else:
        return _interleave(load_rows(rows, WIDTH // 2), load_rows(rows + WIDTH // 2, WIDTH // 2))


@triton.jit
def store_rows(rows: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    if values.shape[1] == 4:
        tl.store(rows + tl.arange(0, 4)[None, :], values, live)
    else:
        even, odd = _halves(values)
        store_rows(rows, even, live)
        store_rows(rows + even.shape[1], odd, live)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32 if x.dtype.primitive_bitwidth == 32 else tl.int64, bitcast=True)


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """x, through a move that LLVM cannot see into and that ptxas removes.

    Left alone, LLVM's vectoriser spends up to minutes on a sorting network, and gains nothing.
    """
    if _INTERPRETED:
        return x
    elif x.dtype.primitive_bitwidth == 32:
        moved = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [_bits(x)], tl.int32, True, 1)
        return moved.to(x.dtype, bitcast=True)
    else:
        moved = tl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [_bits(x)], tl.int64, True, 1)
        return moved.to(x.dtype, bitcast=True)


@triton.jit
def value_at(x: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Each row's value at a place, as a column. Integer sums of zeros fold away."""
    chosen = tl.where(tl.arange(0, x.shape[1])[None, :] == place, _bits(x), 0)
    return tl.sum(chosen, 1, keep_dims=True).to(x.dtype, bitcast=True)


@triton.jit
def partner(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """x[place ^ DISTANCE]. The sum and the difference cancel, leaving at most a shuffle."""
    pairs = tl.reshape(_bits(x), (x.numel // (2 * DISTANCE), 2, DISTANCE))
    others = tl.sum(pairs, 1, keep_dims=True) - pairs
    return tl.reshape(others, x.shape).to(x.dtype, bitcast=True)


@triton.jit
def neighbours(x: tl.tensor, STEP: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    """x[place + STEP] for a STEP of 1 or -1. The place at the row's end gets some other value."""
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
    return a * b if PRODUCT else a + b


@triton.jit
def _before(x: tl.tensor, PRODUCT: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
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
    """Running sums or products along rows. Triton's own would first change this layout."""
    if DEPTH is None:
        return tl.cumprod(x, 1) if PRODUCT else tl.cumsum(x, 1)
    else:
        return _combine(_before(x, PRODUCT, DEPTH), x, PRODUCT)


@triton.jit
def add_terms_reached(
    total: tl.tensor, x: tl.tensor, levels: tl.tensor, terms: tl.tensor
) -> tl.tensor:
    """Adds to each x the terms of the levels that it reaches, in one order for every x."""
    if levels.shape[1] == 1:
        return tl.fma((x >= levels).to(terms.dtype), terms, total)
    else:
        even_levels, odd_levels = _halves(levels)
        even_terms, odd_terms = _halves(terms)
        total = add_terms_reached(total, x, even_levels, even_terms)
        return add_terms_reached(total, x, odd_levels, odd_terms)
