"""Instructions that map a thread's operands to one result. Every suffix must be understood."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .report import Unsupported

Array = np.ndarray

TYPES: dict[str, np.dtype] = {
    "pred": np.dtype(bool),
    "bf16": np.dtype("u2"),  # NumPy has no such type, so these two are bits.
    **dict.fromkeys(("bf16x2", "f16x2", "s16x2", "u16x2"), np.dtype("u4")),
    **{f"f{8 * n}": np.dtype(f"f{n}") for n in (2, 4, 8)},
    **{
        f"{k}{8 * n}": np.dtype(f"{'i' if k == 's' else 'u'}{n}")
        for k in "bus"
        for n in (1, 2, 4, 8)
    },
}


class Rule(NamedTuple):
    sources: tuple[str, ...]  # The types in which the operands are read.
    compute: Callable[..., Array]


def _extreme(pick: Any, join: Any) -> Callable[[Array, Array], Array]:
    """Float min or max: `pick` decides about NaN, and -0 is below +0."""

    def compute(a: Array, b: Array) -> Array:
        bits = f"u{a.itemsize}"
        return np.where(a == b, join(a.view(bits), b.view(bits)).view(a.dtype), pick(a, b))

    return compute


def _fma(a: Array, b: Array, c: Array) -> Array:
    """float32, rounded once: the float64 sum is first rounded to odd."""
    product, addend = a.astype("f8") * b, c.astype("f8")
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)
    nudge = np.isfinite(total) & (error != 0) & (total.view("u8") & 1 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total).astype("f4")


def _flush(x: Array) -> Array:
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, x * 0, x)


def _approximate(function: Callable[..., Array], flush: bool = False) -> Callable[..., Array]:
    """An inexact result is moved by one ulp, up or down, so that luck in rounding hides nothing."""

    def compute(*operands: Array) -> Array:
        exact = function(*((_flush(x) if flush else x).astype("f8") for x in operands))
        near = exact.astype("f4")
        away = np.where(near.view("u4") & 2, np.float32(np.inf), np.float32(-np.inf))
        moved = np.where((near != exact) & np.isfinite(near), np.nextafter(near, away), near)
        return _flush(moved) if flush else moved

    return compute


def _shift_right(a: Array, n: Array) -> Array:
    width = 8 * a.itemsize
    shifted = a >> np.minimum(n, width - 1).astype(a.dtype)
    return shifted if a.dtype.kind == "i" else np.where(n < width, shifted, 0)


def _shift_left(a: Array, n: Array) -> Array:
    return np.where(n < 8 * a.itemsize, a << n.astype(a.dtype), 0)


def _extract(a: Array, start: Array, length: Array) -> Array:
    width, length = 8 * a.itemsize, length & 255
    field = _shift_right(a, start & 255)
    spare = width - np.minimum(length, width)
    return _shift_right(_shift_left(field, spare), spare)


def _permute(a: Array, b: Array, selector: Array) -> Array:
    source, result = b.astype("u8") << 32 | a, np.zeros_like(a)
    for place in range(4):
        nibble = selector >> 4 * place
        byte = (source >> 8 * (nibble & 7)).astype("u4") & 255
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _widened(a: Array) -> Array:
    return a.astype(f"{a.dtype.kind}{2 * a.itemsize}")


def _high_product(a: Array, b: Array) -> Array:
    wide = a.astype(object) if a.itemsize == 8 else _widened(a)
    return (wide * b.astype(wide.dtype) >> 8 * a.itemsize).astype(a.dtype)


# Name without its type: (the operands' types, with "T" for the instruction's own; the function).
_Table = dict[str, tuple[str, Callable[..., Any]]]
_INTEGER: _Table = {
    "add": ("T T", np.add),
    "sub": ("T T", np.subtract),
    "neg": ("T", np.negative),
    "abs": ("T", np.abs),
    "min": ("T T", np.minimum),
    "max": ("T T", np.maximum),
    "min.relu": ("T T", lambda a, b: np.maximum(np.minimum(a, b), 0)),
    "max.relu": ("T T", lambda a, b: np.maximum(np.maximum(a, b), 0)),
    "mul.lo": ("T T", np.multiply),
    "mul.hi": ("T T", _high_product),
    "mul.wide": ("T T", lambda a, b: _widened(a) * _widened(b)),
    "mad.lo": ("T T T", lambda a, b, c: a * b + c),
    "mad.wide": ("T T W", lambda a, b, c: _widened(a) * _widened(b) + c),
    "div": ("T T", lambda a, b: (a - np.fmod(a, b)) // b),  # Toward zero, as in C.
    "rem": ("T T", np.fmod),
    "and": ("T T", np.bitwise_and),
    "or": ("T T", np.bitwise_or),
    "xor": ("T T", np.bitwise_xor),
    "not": ("T", np.invert),
    "shl": ("T u32", _shift_left),
    "shr": ("T u32", _shift_right),
    "bfe": ("T u32 u32", _extract),
    "prmt": ("T T T", _permute),
    "popc": ("T", lambda a: np.bitwise_count(a).astype("u4")),
    "selp": ("T T pred", lambda a, b, p: np.where(p, a, b)),
}
_FLOAT: _Table = {
    # Without .rn, ptxas may fuse a multiply and an add. Here they are always rounded apart.
    **{f"add{mode}": ("T T", np.add) for mode in ("", ".rn")},
    **{f"sub{mode}": ("T T", np.subtract) for mode in ("", ".rn")},
    **{f"mul{mode}": ("T T", np.multiply) for mode in ("", ".rn")},
    **{name: _INTEGER[name] for name in ("neg", "abs", "selp")},
    "div.rn": ("T T", np.divide),
    "sqrt.rn": ("T", np.sqrt),
    "min": ("T T", _extreme(np.fmin, np.bitwise_or)),
    "max": ("T T", _extreme(np.fmax, np.bitwise_and)),
}
_FLOAT32: _Table = {
    **_FLOAT,
    "fma.rn": ("T T T", _fma),
    "min.NaN": ("T T", _extreme(np.minimum, np.bitwise_or)),
    "max.NaN": ("T T", _extreme(np.maximum, np.bitwise_and)),
    "div.full": ("T T", _approximate(np.divide)),
    # This one multiplies by a reciprocal, which is 0 where it would be denormal.
    "div.approx": ("T T", _approximate(lambda a, b: np.where(np.abs(b) > 2.0**126, a * 0, a / b))),
    "rcp.approx.ftz": ("T", _approximate(np.reciprocal, flush=True)),
    "rsqrt.approx.ftz": ("T", _approximate(lambda a: 1 / np.sqrt(a), flush=True)),
}


def _in_pairs(kind: str) -> _Table:
    def paired(function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *words: function(*(w.copy().view(TYPES[kind]) for w in words)).view("u4")

    return {name: ("T T", paired(_INTEGER[name][1])) for name in ("add", "min", "max")}


_TABLES: dict[str, _Table] = {
    "f64": _FLOAT,
    "f32": _FLOAT32,
    "f16": {"abs": _INTEGER["abs"]},
    "bf16": {"abs": ("T", lambda a: a & 0x7FFF)},
    **{kind: {"abs": ("T", lambda a: a & 0x7FFF7FFF)} for kind in ("bf16x2", "f16x2")},
    **{f"{kind}16x2": _in_pairs(f"{kind}16") for kind in "su"},
}
_ORDERED: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: (a == a) & (b == b),
}
_OPPOSITE = {
    "equ": "ne",
    "neu": "eq",
    "ltu": "ge",
    "leu": "gt",
    "gtu": "le",
    "geu": "lt",
    "nan": "num",
}
_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _saturate(whole: Array, target: np.dtype) -> Array:
    limits = np.iinfo(target)
    high = whole >= float(limits.max + 1)
    inside = np.where(high | np.isnan(whole), 0, np.maximum(whole, float(limits.min)))
    # NaN gives 0 between narrow types, and the top bit if either type has 64 bits.
    wide = 8 in (target.itemsize, whole.itemsize)
    for_nan = np.array(wide << limits.bits - 1, f"u{target.itemsize}").view(target)
    result = np.where(high, target.type(limits.max), inside.astype(target))
    return np.where(np.isnan(whole), for_nan, result)


def _from_bfloat(a: Array) -> Array:
    return (a.astype("u4") << 16).view("f4")


def _comparison(mode: str, kind: str) -> Callable[[Array, Array], Array]:
    if kind == "bf16":
        return lambda a, b: _comparison(mode, "f32")(_from_bfloat(a), _from_bfloat(b))
    return _ORDERED.get(mode) or (lambda a, b: ~_ORDERED[_OPPOSITE[mode]](a, b))


def _conversion(modes: tuple[str, ...], to: str, source: str) -> Callable[[Array], Array] | None:
    target, from_float, to_float = TYPES[to], "f" in source, "f" in to
    if source == "bf16" and to_float and not modes:
        return lambda a: _from_bfloat(a).astype(target)
    if "bf16" in to + source:
        return None
    if not modes or (modes == ("rn",) and to_float):
        return lambda a: a.astype(target)
    if len(modes) == 1 and modes[0] in _WHOLE and from_float:
        whole = _WHOLE[modes[0]]
        return (
            (lambda a: whole(a).astype(target))
            if to_float
            else lambda a: _saturate(whole(a), target)
        )
    return None


@cache
def rule_for(opcode: str, suffixes: tuple[str, ...]) -> Rule:
    kind = suffixes[-1] if suffixes else ""
    modes = suffixes[:-1]
    if kind not in TYPES:
        pass
    elif opcode == "cvt":
        if modes[-1] in TYPES and (convert := _conversion(modes[:-1], modes[-1], kind)):
            return Rule((kind,), convert)
    elif opcode == "setp":
        if len(modes) == 1 and modes[0] in _ORDERED | _OPPOSITE and "x2" not in kind:
            return Rule((kind, kind), _comparison(modes[0], kind))
    else:
        table = _TABLES.get(kind, _INTEGER)
        if entry := table.get(".".join((opcode, *modes))):
            names = {"T": kind, "W": f"{kind[0]}{16 * TYPES[kind].itemsize}"}
            return Rule(tuple(names.get(name, name) for name in entry[0].split()), entry[1])
    raise Unsupported(f"opcode {'.'.join((opcode, *suffixes))}")
