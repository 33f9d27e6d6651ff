"""Gives any value at any position: by a load if it is kept, and otherwise by computing it from its operands."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ricci import dtypes
from ricci._base.wording import printable
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import Index, through
from ricci.lang.gpu.kernels import arithmetic
from ricci.lang.gpu.kernels.positions import Positions
from ricci.lang.gpu.operations import Lookup, Op, Ref, identity
from ricci.lang.gpu.plan import WIDEST_ACCESS
from ricci.lang.gpu.storage import Buffer, Storage
from ricci.ptx.builder import Address, Builder, Register, Symbol

# One register for each lane of a position, or a single one if they are all the same.
Values = Sequence[Register]
_UNROLLED = 8
_COMMENT_WIDTH = 100


def vector(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def splat(values: Values, width: int) -> Values:
    return values if len(values) == width else [values[0]] * width


class Scope(Positions):
    """The state of one group's code."""

    def __init__(
        self, code: Builder, storage: Storage, group: Group, parameters: Mapping[Buffer, Register], memory: Symbol
    ) -> None:
        super().__init__(code)
        self.storage, self.group, self.parameters, self.memory = storage, group, parameters, memory
        self.machine = storage.fusion.machine
        self.overwritten = set(storage.written(group))
        self.alignments: dict[Buffer, int] = {}  # in bytes, which the vector loads and stores rely on
        self.shared_bytes = 0
        # At the current position: the members computed so far, and whether it lies inside the domain.
        self.members: Mapping[Op, Values] = {}
        self.is_inside: Register | None = None
        self.is_streaming = False  # whether L2 should evict first what is now loaded and stored
        self._lane: int | None = None  # set while a gather goes through its lanes one by one
        self._unrounded: dict[Register, Register] = {}
        self._line: object = None

    def reserve(self, nbytes: int) -> int:
        """Reserves shared memory, and gives its offset."""
        start = self.shared_bytes
        self.shared_bytes += nbytes + -nbytes % WIDEST_ACCESS
        return start

    def in_shared(self, offset: Index) -> Address:
        return self.shared(self.memory, offset)

    def wait_for_earlier_kernels(self) -> None:
        """Until then, a dependent launch may read only what no kernel writes."""
        if self.storage.has_dependent_launches:
            self.code.emit("griddepcontrol.wait")

    def load_opcode(self, buffer: Buffer) -> str:
        """`.nc` is only for memory that nothing writes while this kernel runs."""
        may_overlap = self.storage.has_dependent_launches and not self.storage.is_constant(buffer)
        return f"ld.global{'.cs' * self.is_streaming}{'' if may_overlap or buffer in self.overwritten else '.nc'}"

    def comment_source(self, op: Op) -> None:
        """Quotes the operation's source line in a PTX comment, unless the last comment did."""
        if (line := (op.span.file, op.span.line)) != self._line:
            text = printable(op.span.line_text.strip()[:_COMMENT_WIDTH])
            self.code.comment(f"{printable(op.span.file.name)}:{op.span.line}: {text}")
        self._line = line

    @contextlib.contextmanager
    def exit_if_finite(self, sums: Sequence[Register]) -> Iterator[None]:
        """A block-wide vote. If all `sums` are finite, the enclosed code runs and the kernel returns.

        The rare code follows and never comes back, so the usual path neither jumps over it nor fetches it.
        """
        code, rare = self.code, self.code.label("not_finite")
        has_non_finite = code.compute("bar.red.or.pred", 0, arithmetic.any_non_finite(code, sums))
        code.emit("bra.uni", rare, when=has_non_finite)  # or ptxas guards each later shuffle against divergence
        with self.branch():
            yield
        code.emit("ret")
        code.place(rare)

    def constant(self, value: float, dtype: str) -> Register:
        if (key := (repr(value), dtype)) not in self.known:
            if dtype == "bool":
                self.known[key] = self.code.compute("setp.ne.u32", int(value), 0)
            elif DTYPES[dtype].is_integer:
                self.known[key] = self.code.constant(DTYPES[dtype].register, int(value))
            else:
                self.known[key] = self.code.constant("f32", _nearest(value, dtype))
        register: Register = self.known[key]
        return register

    def read(self, ref: Ref, index: Index) -> Values:
        op = ref.op
        if op in self.members:  # fusion ensures that a member is read only at the current position
            values = self.members[op]
            return values if self._lane is None or len(values) == 1 else [values[self._lane]]
        index = through(ref.views, index)
        if (op, index) not in self.known:
            values = self.load(op, index) if op in self.storage.fusion.kept else self.compute(op, index)
            self.known[op, index] = values
        result: Values = self.known[op, index]
        return result

    def compute(self, op: Op, index: Index) -> Values:
        match op.kind:
            case "number":
                value = self.parameters[self.storage.places[op].buffer]
                return [self.code.compute("setp.ne.s32", value, 0) if op.dtype == "bool" else value]
            case "constant":
                return [self.constant(op.attributes.value, op.dtype)]
            case "iota":
                return [self.register(index.at(lane)) for lane in range(index.width)]
            case "map":
                return self._map(op, index)
            case "serial":
                return self._serial(op, index)
            case "pad":
                return self._pad(op, index)
            case "checked":
                return self._checked(op, index)
        return self._gather(op, index)

    def rounded(self, values: Values, dtype: str) -> Values:
        """Brings each into the range or the precision of `dtype`, which may be narrower than its register."""
        if dtype in ("i8", "u8"):
            return [self.code.compute("bfe.s32" if dtype == "i8" else "bfe.u32", value, 0, 8) for value in values]
        if not DTYPES[dtype].is_half:
            return values
        results = [(arithmetic.to_bf16 if dtype == "bf16" else arithmetic.to_f16)(self.code, value) for value in values]
        self._unrounded.update(zip(results, values, strict=True))
        return results

    def locate(self, op: Op, index: Index) -> tuple[Buffer, Index]:
        buffer, views = self.storage.places[op]
        return buffer, through(views, index)

    def access(self, buffer: Buffer, index: Index, dtype: str, count: int) -> Address:
        """The address of `count` elements, which one instruction moves."""
        self.alignments[buffer] = max(self.alignments.get(buffer, 1), count * DTYPES[dtype].itemsize)
        return self.address(self.parameters[buffer], index, DTYPES[dtype].itemsize)

    def load(self, op: Op, index: Index) -> Values:
        code, (buffer, index) = self.code, self.locate(op, index)
        opcode = self.load_opcode(buffer)
        # Past the end the index is clamped, to an element that another thread may overwrite.
        when = self.is_inside if buffer in self.overwritten else None
        count, values = _run(index, op.dtype), list[Register]()
        for lane in range(0, index.width, count):
            address = self.access(buffer, index.at(lane), op.dtype, count)
            if op.dtype == "bool":
                code.emit(f"{opcode}.u8", byte := code.register("u32"), address, when=when)
                values.append(code.compute("setp.ne.u32", byte, 0))
            elif not DTYPES[op.dtype].is_half:
                values += [code.register(DTYPES[op.dtype].register) for _ in range(count)]
                code.emit(f"{opcode}{vector(count)}.{_in_memory(op.dtype)}", values[-count:], address, when=when)
            else:
                pairs = [code.register("b32") for _ in range(0, count, 2)]
                code.emit(f"{opcode}{vector(len(pairs))}.{'b32' if count > 1 else 'u16'}", pairs, address, when=when)
                for pair in pairs:
                    values += arithmetic.unpacked(code, pair, op.dtype, min(count, 2))
        return values

    def store(self, op: Op, index: Index, values: Values, when: Register | None) -> None:
        code, (buffer, index) = self.code, self.locate(op, index)
        count, values = _run(index, op.dtype), splat(values, index.width)
        for lane in range(0, index.width, count):
            address = self.access(buffer, index.at(lane), op.dtype, count)
            part, type = list(values[lane : lane + count]), _in_memory(op.dtype)
            if op.dtype == "bool":
                part, type = [code.compute("selp.u32", 1, 0, part[0])], "u8"
            elif DTYPES[op.dtype].is_half:
                part = [self._unrounded.get(value, value) for value in part]
                pairs = zip(part[1::2] or part, part[::2], strict=True)
                part, type = [arithmetic.packed(code, op.dtype, *pair) for pair in pairs], "b32" if count > 1 else "u16"
            code.emit(f"st.global{'.cs' * self.is_streaming}{vector(len(part))}.{type}", address, part, when=when)

    def _map(self, op: Op, index: Index) -> Values:
        operands = [self.read(ref, index) for ref in op.inputs]
        width, dtype = max(map(len, operands)), op.inputs[-1].op.dtype
        self.comment_source(op)
        columns = zip(*(splat(values, width) for values in operands), strict=True)
        values = [arithmetic.apply(self.code, op.function, column, dtype, op.dtype) for column in columns]
        is_exact = op.function in arithmetic.EXACT and DTYPES[op.dtype].is_float
        return values if is_exact else self.rounded(values, op.dtype)

    def _serial(self, op: Op, index: Index) -> Values:
        reduction, count = op.attributes
        iterations, held = count // _UNROLLED, DTYPES[op.dtype].register

        def combined(totals: Values | None, first: Index, partials: int) -> Values:
            parts = [
                splat(self.read(op.inputs[0], (first + n) * op.size + index), index.width) for n in range(partials)
            ]
            self.comment_source(op)
            totals = totals or parts.pop(0)
            for part in parts:
                pairs = zip(totals, part, strict=True)
                totals = [arithmetic.combine(self.code, reduction, *pair, op.dtype) for pair in pairs]
            return totals

        if iterations < 2:
            return self.rounded(combined(None, Index(), count), op.dtype)
        totals = [self.code.constant(held, identity(reduction, op.dtype)) for _ in range(index.width)]
        with self.repeat(iterations) as iteration:
            for total, value in zip(totals, combined(totals, iteration * _UNROLLED, _UNROLLED), strict=True):
                self.code.emit(f"mov.{held}", total, value)
        return self.rounded(combined(totals, Index((), iterations * _UNROLLED), count % _UNROLLED), op.dtype)

    def _pad(self, op: Op, index: Index) -> Values:
        length, _, filling, _ = op.attributes
        values = splat(self.read(*op.operands_at(index)[0]), index.width)
        tests = [self.is_below(op.attributes.inside(index).at(lane), length) for lane in range(index.width)]
        other, choose = self.constant(filling, op.dtype), functools.partial(arithmetic.apply, self.code, "where")
        return [
            choose((test, x, other), op.dtype, op.dtype) if test else x for x, test in zip(values, tests, strict=True)
        ]

    def _checked(self, op: Op, index: Index) -> Values:
        code, (limit, node), values = self.code, op.attributes, self.read(op.inputs[0], index)
        self.comment_source(op)
        for lane, value in enumerate(values):
            is_wrong = self.both(code.compute("setp.ge.u32", value, limit), self.is_inside)
            record = [self.parameters[self.storage.serial], node, value, self.number(index.at(lane))]
            code.emit(
                "st.relaxed.gpu.global.v4.u32", Address(self.parameters[self.storage.faults]), record, when=is_wrong
            )
        return values

    def _gather(self, op: Op, index: Index) -> Values:
        lookup: Lookup = op.attributes
        which, start = lookup.parts(index)
        rows = self.read(op.inputs[1], which)
        self.comment_source(op)
        if len(rows) == 1:
            return self._row(op, start, rows[0])
        values: list[Register] = []
        for lane, row in enumerate(rows):
            self._lane = lane
            values += self._row(op, start.at(lane), row)
        self._lane = None
        return values

    def _row(self, op: Op, start: Index, row: Register) -> Values:
        """A wrong index reads the last row, and gives NaN, 0 or false."""
        code, lookup = self.code, op.attributes
        safe = self.variable(code.compute("min.u32", row, lookup.rows - 1), lookup.rows)
        values = self.read(op.inputs[0], start + safe * lookup.width)
        is_right = code.compute("setp.lt.u32", row, lookup.rows)
        wrong = self.constant(math.nan if DTYPES[op.dtype].is_float else 0, op.dtype)
        return [arithmetic.apply(code, "where", (is_right, value, wrong), op.dtype, op.dtype) for value in values]


def _run(index: Index, dtype: str) -> int:
    return math.gcd(index.run, {"bool": 1, "i8": 4, "u8": 4}.get(dtype, WIDEST_ACCESS // DTYPES[dtype].itemsize))


def _in_memory(dtype: str) -> str:
    return {"i8": "s8", "u8": "u8"}.get(dtype, DTYPES[dtype].register)


def _nearest(value: float, dtype: str) -> float:
    with np.errstate(over="ignore"):
        single = np.float32(value)
        return float(single.astype(dtypes.to_numpy(DTYPES[dtype].numpy_name)))
