"""Runs blocks in lock step, one array lane per thread.

The threads at the lowest instruction run next, up to a branch or a branch's target, so threads
that part ways meet again as early as they can. Those that reach a barrier or a warp-wide
instruction first wait there for the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .arithmetic import TYPES, rule_for
from .memory import JUNK, Access, GlobalMemory, SharedMemory
from .parse import Address, Instruction, Program
from .races import Actors
from .report import Counts, Fault, Profile, Unsupported

Array = np.ndarray
_DONE = 2**31 - 1
_MOST_STEPS = 5_000_000
_COMBINE: dict[str, Any] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "or": np.bitwise_or,
}
_COLLECTIVE = {"bar", "shfl", "vote", "redux", "ldmatrix", "stmatrix"}
_APART = "only some threads reach a barrier or a warp-wide instruction together"
_HINTS = {"gpu", "cta", "sys", "relaxed", "nc", "ca", "cg", "cs", "wb", "wt"}  # No effect here.


@dataclass
class Job:
    """What the blocks of one launch share."""

    program: Program
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int
    parameters: dict[str, bytes]
    memory: GlobalMemory
    counts: Counts
    hazards: set[str] = field(default_factory=set)
    profile: Profile = field(default_factory=Profile)


def _require(understood: bool) -> None:
    if not understood:
        raise Unsupported("this form of the opcode")


class Machine:
    def __init__(self, job: Job, blocks: range) -> None:
        self.job, self.size = job, len(blocks) * job.threads
        self.shared = SharedMemory(job.shared_bytes, blocks, job.counts)
        self.index = np.arange(self.size)
        self.lane, thread = self.index % 32, self.index % job.threads
        block = blocks.start + self.index // job.threads
        self.who = Actors(block, np.zeros(self.size, "i4"), (1 << thread // 32).astype("u4"))
        self.pc = np.zeros(self.size, "i4")
        self.waiting = np.zeros(self.size, bool)
        self.on = np.ones(self.size, bool)  # The threads that execute the current instruction.
        self.all_on = True
        special = {"%tid.x": thread, "%laneid": self.lane}
        places = np.unravel_index(block, job.grid, order="F")
        for axis, place, extent in zip("xyz", places, job.grid, strict=True):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": np.full(self.size, extent)}
        self.registers = {name: values.astype("u4") for name, values in special.items()}

    def run(self) -> None:
        program, counts, runs = self.job.program, self.job.counts, self.job.profile.runs
        code = program.instructions
        targets = {program.labels[str(i.operands[0])] for i in code if i.opcode == "bra"}
        counts.add(warps=self.size // 32)
        steps = 0
        while (pc := int(self.pc.min(initial=_DONE, where=~self.waiting))) != _DONE:
            here = (self.pc == pc) & ~self.waiting
            everyone, warps = bool(here.all()), int(here.reshape(-1, 32).any(1).sum())
            while True:
                instruction = code[pc]
                if not everyone and instruction.opcode in _COLLECTIVE:
                    here = self.assemble(here, pc)
                    everyone, warps = bool(here.all()), int(here.reshape(-1, 32).any(1).sum())
                    if not warps:
                        break
                pc, steps = pc + 1, steps + 1
                counts.instructions += warps
                runs[instruction.line] += warps
                self.on, self.all_on = here, everyone
                try:
                    if steps > _MOST_STEPS:
                        raise Fault("the kernel does not end")
                    if instruction.guard:
                        self.on, self.all_on = here & self.read(instruction.guard, "pred"), False
                    if instruction.opcode in ("bra", "ret"):
                        self.pc[here] = pc
                        ends = instruction.opcode == "ret"
                        self.pc[self.on] = (
                            _DONE if ends else program.labels[str(instruction.operands[0])]
                        )
                        break
                    getattr(self, f"_{instruction.opcode}", self.compute)(instruction)
                except (Fault, Unsupported) as error:
                    raise type(error)(f"{error}, at {instruction.where}") from None
                if pc in targets:
                    self.pc[here] = pc
                    break
        if self.waiting.any():
            raise Fault(f"{_APART}, at {code[self.pc[self.waiting][0]].where}")

    def assemble(self, here: Array, pc: int) -> Array:
        """The whole warps or blocks that have reached a collective instruction. The rest wait."""
        instruction = self.job.program.instructions[pc]
        is_barrier = instruction.opcode == "bar" and "warp" not in instruction.suffixes
        width = self.job.threads if is_barrier else 32
        arrived = here | (self.waiting & (self.pc == pc))
        whole = arrived.reshape(-1, width).all(1).repeat(width)
        self.pc[arrived], self.waiting[arrived] = pc, ~whole[arrived]
        return whole

    # Registers hold unsigned bits, in the width in which they were written.

    def read(self, operand: Any, kind: str) -> Array:
        dtype = TYPES[kind]
        bits = f"u{dtype.itemsize}"
        if isinstance(operand, int):
            if kind == "pred":
                return np.full(self.size, operand != 0)
            return np.full(self.size, operand % 256**dtype.itemsize, bits).view(dtype)
        _require(isinstance(operand, str))
        if operand[0] == "!":
            return ~self.read(operand[1:], kind)
        values = self.registers.get(operand)
        if values is None:
            # Compilers do leave registers undefined. A name without a number is no register.
            _require(operand[0] == "%" and operand[-1].isdigit())
            junk = np.full(self.size * dtype.itemsize, JUNK, "u1")
            return junk != 0 if kind == "pred" else junk.view(dtype)
        _require(values.itemsize >= dtype.itemsize)
        return values if kind == "pred" else values.astype(bits, copy=False).view(dtype)

    def write(self, register: Any, values: Array) -> None:
        if register == "_":
            return
        if values.dtype != bool:
            # ld and cvt extend into a wider register, whose width LLVM's names give away.
            width = {"%rs": 2, "%r": 4, "%rd": 8}.get(register.rstrip("0123456789"), 0)
            if width > values.itemsize:
                if values.dtype.kind == "f":
                    values = values.view(f"u{values.itemsize}")
                values = values.astype(f"{values.dtype.kind}{width}")
            values = values.view(f"u{values.itemsize}")
        if not self.all_on:
            kind = "pred" if values.dtype == bool else f"b{8 * values.itemsize}"
            old = register in self.registers
            values = np.where(self.on, values, self.read(register if old else "%junk0", kind))
        self.registers[register] = values

    def compute(self, instruction: Instruction) -> None:
        rule = rule_for(instruction.opcode, instruction.suffixes)
        target, *sources = instruction.operands
        _require(len(sources) == len(rule.sources))
        self.write(target, rule.compute(*map(self.read, sources, rule.sources)))

    def _mov(self, instruction: Instruction) -> None:
        (kind,), (target, source) = instruction.suffixes, instruction.operands
        if isinstance(source, list):
            parts = [self.read(part, f"b{int(kind[1:]) // len(source)}") for part in source]
            self.write(target, np.stack(parts, 1).view(TYPES[kind])[:, 0])
        elif isinstance(target, list):
            self.unpack(target, np.ascontiguousarray(self.read(source, kind)), int(kind[1:]))
        else:
            self.write(target, self.read(source, kind))

    def unpack(self, targets: list[Any], rows: Array, bits: int, kind: str = "b") -> None:
        columns = rows.reshape(self.size, -1).view(TYPES[f"{kind}{bits // len(targets)}"])
        for target, column in zip(targets, columns.T, strict=True):
            self.write(target, column.copy())

    # Threads working together.

    def together(self, width: int, members: Any = -1) -> int:
        """Requires whole warps or blocks, and returns how many warps there are."""
        groups = self.on.reshape(-1, width)
        if (self.read(members, "s32")[self.on] != -1).any():
            raise Unsupported("a member mask that is not the whole warp")
        if (groups.any(1) != groups.all(1)).any():
            raise Fault(_APART)
        return int(self.on.sum()) // 32

    def _bar(self, instruction: Instruction) -> None:
        if instruction.suffixes == ("warp", "sync"):
            self.together(32, instruction.operands[0])
        else:
            _require(instruction.suffixes == ("sync",) and instruction.operands == [0])
            self.job.counts.add(barriers=self.together(self.job.threads))
            self.who.epoch[self.on] += 1

    def _shfl(self, instruction: Instruction) -> None:
        target, value, *rest, members = instruction.operands
        self.job.counts.add(shuffles=self.together(32, members))
        b, c = (self.read(operand, "s32") for operand in rest)
        lane, b, segment = self.lane, b & 31, c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        choices = {
            "up": lane - b,
            "down": lane + b,
            "bfly": lane ^ b,
            "idx": lane & segment | b & ~segment,
        }
        mode = instruction.suffixes[1]
        _require(mode in choices)
        valid = choices[mode] >= limit if mode == "up" else choices[mode] <= limit
        source = self.index - lane + np.where(valid, choices[mode], lane)
        self.write(target, self.read(value, "b32")[source])

    def _vote(self, instruction: Instruction) -> None:
        _require(instruction.suffixes == ("sync", "ballot", "b32"))
        target, predicate, members = instruction.operands
        self.together(32, members)
        ballots = np.packbits(self.read(predicate, "pred"), bitorder="little").view("u4")
        self.write(target, ballots.repeat(32))

    def _redux(self, instruction: Instruction) -> None:
        _require(len(instruction.suffixes) == 3 and instruction.suffixes[1] in _COMBINE)
        (_, operation, kind), (target, value, members) = instruction.suffixes, instruction.operands
        _require(kind in ("s32", "u32", "b32"))
        self.together(32, members)
        rows = self.read(value, kind).reshape(-1, 32)
        self.write(target, _COMBINE[operation].reduce(rows, 1, dtype=rows.dtype).repeat(32))

    # Memory.

    def access(
        self,
        instruction: Instruction,
        kind: str,
        size: int,
        act: Callable[..., list[str]],
        on: Array | None = None,
    ) -> None:
        """Checks and counts an access, and calls `act(buffer, offsets, threads, actors)`."""
        threads = np.flatnonzero(self.on if on is None else on)
        if not len(threads):
            return
        is_shared = "shared" in instruction.suffixes or "shared::cta" in instruction.suffixes
        space = self.shared if is_shared else self.job.memory
        (address,) = (operand for operand in instruction.operands if isinstance(operand, Address))
        base = self.read(address.base, "s32" if is_shared else "s64")
        addresses, block = base[threads].astype("i8") + address.offset, self.who.block[threads]
        if (addresses % size).any():
            raise Fault(f"misaligned {size}-byte access")
        for part in space.parts(addresses, size, block):
            chosen = threads[part.threads]
            for hazard in act(part.buffer, part.at, chosen, self.who.take(chosen)):
                self.job.hazards.add(f"{part.name}: {hazard}, at {instruction.where}")
        space.count(Access(kind, instruction.line, addresses, size, threads, block))

    def load(self, instruction: Instruction, size: int, on: Array | None = None) -> Array:
        rows = np.full((self.size, size), JUNK, "u1")

        def act(buffer: Any, at: Array, threads: Array, who: Actors) -> list[str]:
            rows[threads], hazards = buffer.load(at, size, who)
            return hazards

        self.access(instruction, "load", size, act, on)
        return rows

    def store(self, instruction: Instruction, rows: Array, on: Array | None = None) -> None:
        def act(buffer: Any, at: Array, threads: Array, who: Actors) -> list[str]:
            return buffer.store(at, rows[threads], who)

        self.access(instruction, "store", rows.shape[1], act, on)

    @staticmethod
    def vector(instruction: Instruction, operand: Any, *allowed: str) -> tuple[list[Any], str]:
        """An access's registers and their type."""
        *modes, kind = (suffix for suffix in instruction.suffixes if suffix not in _HINTS)
        registers = operand if isinstance(operand, list) else [operand]
        spaces = {"global", "shared", "shared::cta", *allowed}
        _require(modes[0] in spaces and set(modes[1:]) <= {f"v{len(registers)}", *allowed})
        return registers, kind

    def _ld(self, instruction: Instruction) -> None:
        targets, kind = self.vector(instruction, instruction.operands[0], "param")
        size = TYPES[kind].itemsize * len(targets)
        source = instruction.operands[1]
        if "param" in instruction.suffixes and isinstance(source, Address):
            data = self.job.parameters[str(source.base)][source.offset :][:size]
            rows = np.tile(np.frombuffer(data, "u1"), (self.size, 1))
        else:
            rows = self.load(instruction, size)
        self.unpack(targets, rows, 8 * size, "s" if kind[0] == "s" else "b")

    def _st(self, instruction: Instruction) -> None:
        sources, kind = self.vector(instruction, instruction.operands[1])
        self.store(instruction, np.stack([self.read(s, kind) for s in sources], 1).view("u1"))

    def _atom(self, instruction: Instruction) -> None:
        (target,), kind = self.vector(instruction, instruction.operands[0], *_COMBINE)
        (combine,) = (_COMBINE[suffix] for suffix in instruction.suffixes if suffix in _COMBINE)
        values = self.read(instruction.operands[2], kind)
        old = np.zeros_like(values)

        def act(buffer: Any, at: Array, threads: Array, who: Actors) -> list[str]:
            old[threads], hazards = buffer.update(at, values[threads], combine, who)
            return hazards

        self.access(instruction, "atomic", values.itemsize, act)
        self.write(target, old)

    def _red(self, instruction: Instruction) -> None:
        self._atom(instruction._replace(operands=["_", *instruction.operands]))

    def matrices(self, instruction: Instruction, operand: Any) -> tuple[list[Any], Array]:
        """Threads 8m to 8m + 7 address the rows of 8 x 8 matrix m. Thread t has its t-th pair.

        Returns a register for each matrix, and the threads that give an address.
        """
        registers = operand if isinstance(operand, list) else [operand]
        known = {"sync", "aligned", "m8n8", f"x{len(registers)}", "trans", "shared", "b16"}
        _require({"shared"} <= set(instruction.suffixes) <= known)
        self.together(32)
        return registers, self.on & (self.lane < 8 * len(registers))

    def _ldmatrix(self, instruction: Instruction) -> None:
        targets, on = self.matrices(instruction, instruction.operands[0])
        tiles = self.load(instruction, 16, on).view("u2").reshape(-1, 4, 8, 8)
        if "trans" in instruction.suffixes:
            tiles = tiles.swapaxes(2, 3)
        for number, target in enumerate(targets):
            self.write(target, tiles[:, number].ravel().view("u4"))

    def _stmatrix(self, instruction: Instruction) -> None:
        sources, on = self.matrices(instruction, instruction.operands[1])
        pairs = np.zeros((self.size // 32, 4, 32), "u4")
        for number, source in enumerate(sources):
            pairs[:, number] = self.read(source, "b32").reshape(-1, 32)
        tiles = pairs.view("u2").reshape(-1, 4, 8, 8)
        if "trans" in instruction.suffixes:
            tiles = tiles.swapaxes(2, 3)
        self.store(instruction, tiles.ravel().view("u1").reshape(-1, 16), on)
