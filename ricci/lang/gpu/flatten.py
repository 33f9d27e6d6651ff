"""Turns a program into flat operations, and splits those that are too long for one pass."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ricci.lang.gpu import tiling
from ricci.lang.gpu.indices import strides_of, views
from ricci.lang.gpu.machine import Machine, Unsupported
from ricci.lang.gpu.operations import FURTHER_RESULTS, Attention, Lookup, Matmul, Op, OpGraph, Ref
from ricci.lang.ir.ssa import Node, Program

MAX_ELEMENTS = 2**31 - 2**20  # positions have 32 bits, and the last block's go past the end
LONGEST_ROW = 32768  # that a block holds in its registers
_PIECE_OF_ROW = 4096
_LONGEST_SERIAL = 32
_MAX_PARTS = 256  # of a concat that is read in place, since each reader waits for each part
_MAX_VIEWS = 4  # in a row, and concats inside each other


def identity(reduction: str, dtype: str) -> float:
    if reduction == "sum":
        return 0
    if dtype == "i32":
        return -(2**31) if reduction == "max" else 2**31 - 1
    return -math.inf if reduction == "max" else math.inf


def _piece(count: int, longest: int) -> int:
    """A length for the pieces of `count` elements: one that needs no padding, if there is a long one."""
    return next((length for length in range(longest, longest // 2 - 1, -1) if count % length == 0), longest)


def _always_checked(program: Program) -> set[Node]:
    """The lookups that are worked out in full. Others see only the indices of the elements that are read."""
    whole = set(program.outputs)
    for node in reversed(program.nodes):
        if node.primitive in ("matmul", "reduce", "scatter"):
            whole.update([node, *node.inputs[:2]])
        elif node in whole and node.primitive in ("map", "reshape", "transpose", "broadcast", "concat"):
            whole.update(node.inputs)
    return {node for node in whole if node.primitive in ("gather", "scatter")}


class _Flattener:
    def __init__(self, program: Program, machine: Machine, numbers: Collection[int]) -> None:
        self.machine, self.numbers = machine, numbers
        self.ops: list[Op] = []
        self.refs: dict[Node, Ref] = {}
        self.checked: dict[tuple[Node, int], Ref] = {}
        self.nesting: dict[Op, int] = {}
        self.claimed: set[Op] = set()
        self.always_checked = _always_checked(program)
        self.index_checks: list[Op] = []
        for place, node in enumerate(program.nodes):
            self.place, self.node = place, node
            self.refs[node] = self.flat(node, *map(self.refs.__getitem__, node.inputs))

    def result(self, node: Node, donor: Node | None, is_wrong: Ref | None) -> Op:
        self.node, ref = node, self.refs[node]
        if donor and is_wrong:
            choice = [self.viewed(is_wrong, [(node.size, 0)]), self.refs[donor], ref]
            ref = self.add("map", choice, node.dtype, node.size, "where")
        return self.claim(ref, node.size)

    def any_wrong_index(self) -> Ref | None:
        by_size: dict[int, Ref] = {}
        for (indices, rows), checked in self.checked.items():
            size = indices.size
            excess = self.add("map", [checked, self.constant(rows, "i32", size)], "i32", size, "is_outside")
            by_size[size] = (
                self.add("map", [by_size[size], excess], "i32", size, "maximum") if size in by_size else excess
            )
        total = None
        for size, ref in by_size.items():
            if size > 1:
                ref = self.reduce(ref, [size], [0], "max", "i32")
                self.index_checks.append(ref.op)
            total = self.add("map", [total, ref], "i32", 1, "maximum") if total else ref
        return total and self.add("map", [total], "bool", 1, "cast")

    def add(self, kind: str, inputs: Sequence[Ref], dtype: str, size: int, *attributes: Any) -> Ref:
        op = Op(kind, tuple(inputs), attributes, dtype, size, self.node.span, len(self.ops))
        self.require_fit(max(size, op.domain))
        self.ops.append(op)
        return Ref(op)

    def require_fit(self, size: int) -> None:
        if size > MAX_ELEMENTS:
            raise Unsupported(f"a tensor at {self.node.span} has more than {MAX_ELEMENTS:,} elements")

    def copy(self, ref: Ref, size: int) -> Ref:
        return self.add("map", [ref], ref.op.dtype, size, "copy")

    def constant(self, value: float, dtype: str, size: int) -> Ref:
        return self.viewed(self.add("constant", [], dtype, 1, value), [(size, 0)])

    def viewed(self, ref: Ref, axes: Iterable[tuple[int, int]], offset: int = 0) -> Ref:
        if ref.op.size == 1:  # whatever the views, there is only that one
            return Ref(ref.op, views([(math.prod(extent for extent, _ in axes), 0)]))
        return Ref(ref.op, views(axes, offset) + ref.views)

    def stretched(self, x: Node, shape: Sequence[int]) -> Ref:
        own = x.shape or (1,) * len(shape)
        strides = [stride if extent > 1 else 0 for extent, stride in zip(own, strides_of(own), strict=True)]
        return self.viewed(self.refs[x], zip(shape, strides, strict=True))

    def claim(self, ref: Ref, size: int) -> Op:
        """An operation that gives exactly these elements, and that nothing else has chosen a place for."""
        op = ref.op
        is_free = op.inputs and op not in self.claimed and self.nesting.get(op, 0) < _MAX_VIEWS
        if not is_free or ref.views or op.size != size:
            op = self.copy(ref, size).op
        self.claimed.add(op)
        return op

    def flat(self, node: Node, *inputs: Ref) -> Ref:
        dtype, size, attributes = node.dtype, node.size, node.attributes
        self.require_fit(size)
        match node.primitive:
            case "input":
                return self.add("number" if self.place in self.numbers else "argument", [], dtype, size, self.place)
            case "constant" | "iota":
                return self.add(node.primitive, [], dtype, size, *attributes)
            case "reshape":
                return inputs[0]
            case "broadcast" | "transpose" | "slice":
                ref = self.view(node, node.inputs[0])
                return ref if len(ref.views) < _MAX_VIEWS else self.copy(ref, size)
            case "map":
                return self.map(node, [self.stretched(x, node.shape) for x in node.inputs])
            case "concat":
                return self.concat(node)
            case "reduce":
                return self.reduce(inputs[0], node.inputs[0].shape, attributes[1], attributes[0], dtype)
            case "matmul":
                return self.matmul(node, *inputs)
            case "gather" | "scatter":
                return self.lookup(node, inputs[0])
            case kind if kind in FURTHER_RESULTS:
                return self.add(kind, inputs, dtype, size)
        q, k, v = (x.shape for x in node.inputs[:3])
        sizes = Attention(math.prod(q[:-2]), q[-2], k[-2], k[-1], v[-1], *attributes)
        return self.add(node.primitive, inputs, dtype, size, sizes)

    def view(self, node: Node, x: Node) -> Ref:
        if node.primitive == "broadcast":
            return self.stretched(x, node.shape)
        strides, offset = strides_of(x.shape), 0
        if node.primitive == "transpose":
            strides = [strides[axis] for axis in node.attributes[0]]
        else:
            offset = strides[node.attributes[0]] * node.attributes[1]
        return self.viewed(self.refs[x], zip(node.shape, strides, strict=True), offset)

    def map(self, node: Node, inputs: list[Ref]) -> Ref:
        last = inputs[-1].op
        if node.function == "divide" and node.is_float and last.kind == "constant":
            fraction, exponent = math.frexp(last.attributes[0])
            if abs(fraction) == 0.5 and abs(exponent) < 100:  # whose reciprocal is exact
                reciprocal = self.constant(1 / last.attributes[0], node.dtype, node.size)
                return self.add("map", [inputs[0], reciprocal], node.dtype, node.size, "multiply")
        return self.add("map", inputs, node.dtype, node.size, node.function)

    def concat(self, node: Node) -> Ref:
        axis, strides, start = node.attributes[0], strides_of(node.shape), 0
        parts = [self.claim(self.refs[x], x.size) for x in node.inputs]
        whole = self.add("concat", list(map(Ref, parts)), node.dtype, node.size)
        for part, x in zip(parts, node.inputs, strict=True):
            part.destination = Ref(whole.op, views(zip(x.shape, strides, strict=True), start * strides[axis]))
            start += x.shape[axis]
        self.nesting[whole.op] = 1 + max(self.nesting.get(part, 0) for part in parts)
        if len(parts) > _MAX_PARTS:
            whole = self.copy(whole, node.size)
            whole.op.is_kept = True
        return whole

    def reduce(self, ref: Ref, shape: Sequence[int], reduced: Sequence[int], reduction: str, dtype: str) -> Ref:
        axes = list(enumerate(zip(shape, strides_of(shape), strict=True)))
        gone, kept = ([each for axis, each in axes if (axis in reduced) == wanted] for wanted in (True, False))
        count, size = (math.prod(extent for extent, _ in each) for each in (gone, kept))
        is_row = any(extent > 1 and stride == 1 for extent, stride in gone)
        ref = self.viewed(ref, kept + gone if is_row else gone + kept)
        kind, longest = ("row", LONGEST_ROW) if is_row else ("serial", _LONGEST_SERIAL)
        wide = "f32" if dtype == "bf16" else dtype
        while count > longest:
            length = _piece(count, _PIECE_OF_ROW if is_row else longest)
            pieces = -(-count // length)
            if count % length:
                across = 1 if is_row else size
                padding = count * across, pieces * length * across, identity(reduction, dtype)
                ref = self.add("pad", [ref], ref.op.dtype, size * pieces * length, *padding)
            ref, count = self.add(kind, [ref], wide, size * pieces, reduction, length), pieces
        return self.add(kind, [ref], dtype, size, reduction, count)

    def matmul(self, node: Node, a: Ref, b: Ref, *masks: Ref) -> Ref:
        *leading, rows, k = node.inputs[0].shape
        batch, columns = math.prod(leading), node.shape[-1]
        if min(rows, columns) == 1 or k == 1:
            return self.without_tensor_cores(node, [a, b, *masks], Matmul(batch, rows, columns, k))
        # Operands are copied from memory.
        a, b = (Ref(self.copy(Ref(x.op), 1).op, x.views) if x.op.kind == "number" else x for x in (a, b))
        sizes = tiling.with_splits(Matmul(batch, rows, columns, k), node.dtype, self.machine)
        if sizes.splits == 1:
            return self.add("matmul", [a, b, *masks], node.dtype, node.size, sizes)
        partials = self.add("matmul", [a, b, *masks], "f32", node.size * sizes.splits, sizes)
        return self.reduce(partials, (sizes.splits, node.size), [0], "sum", node.dtype)

    def without_tensor_cores(self, node: Node, inputs: list[Ref], sizes: Matmul) -> Ref:
        """For a product with a vector, which takes as long as its memory does, and so may as well be exact."""
        batch, rows, columns, k, *_ = sizes
        shape, size = (batch, rows, k, columns), node.size * k
        strides = (rows * k, k, 1, 0), (k * columns, 0, columns, 1)
        a, b, *masks = (self.viewed(x, zip(shape, strides[at % 2], strict=True)) for at, x in enumerate(inputs))
        dtype = node.dtype if k == 1 else "f32"
        terms = self.add("map", [a, b], dtype, size, "multiply")
        for mask in masks:
            terms = self.add("map", [mask, terms, self.constant(0, dtype, size)], dtype, size, "where")
        return terms if k == 1 else self.reduce(terms, shape, [2], "sum", node.dtype)

    def lookup(self, node: Node, source: Ref) -> Ref:
        batch, indices = node.attributes[0], node.inputs[1]
        table = node.inputs[0].shape if node.primitive == "gather" else node.shape
        lookup = Lookup(math.prod(indices.shape[batch:]), table[batch], math.prod(table[batch + 1 :]))
        if (indices, lookup.rows) not in self.checked:
            checked = self.add("checked", [self.refs[indices]], "i32", indices.size, lookup.rows, self.place)
            self.checked[indices, lookup.rows], checked.op.is_kept = checked, True
        checked, size = self.checked[indices, lookup.rows], node.size
        checked.op.is_kept &= node not in self.always_checked
        if node.primitive == "gather":
            return self.add("gather", [source, checked], node.dtype, size, lookup)
        if lookup.indices == 1:  # no two rows can meet, so this is a choice for each element
            shape = indices.size, lookup.rows, lookup.width
            places = self.viewed(self.add("iota", [], "i32", lookup.rows), zip(shape, (0, 1, 0), strict=True))
            wanted = self.viewed(checked, zip(shape, (1, 0, 0), strict=True))
            rows = self.viewed(source, zip(shape, (lookup.width, 0, 1), strict=True))
            is_chosen = self.add("map", [places, wanted], "bool", size, "equal")
            return self.add("map", [is_chosen, rows, self.constant(0, node.dtype, size)], node.dtype, size, "where")
        return self.scatter_add(node, source, checked, lookup)

    def scatter_add(self, node: Node, rows: Ref, checked: Ref, lookup: Lookup) -> Ref:
        """Atomics come in any order, which changes no sum of integers. So each is in units of its own largest term."""
        size, count, bits = node.size, node.inputs[0].size, 62 - lookup.indices.bit_length()

        def scattered(terms: Ref, combination: str) -> Ref:
            zeros = self.claim(self.constant(0, terms.op.dtype, size), size)
            zeros.destination = self.add(
                "scatter", [terms, checked, Ref(zeros)], terms.op.dtype, size, lookup, combination
            )
            return zeros.destination

        peaks = scattered(self.add("map", [rows], "i32", count, "magnitude"), "max")
        operands = [rows, self.add("gather", [peaks, checked], "i32", count, lookup), self.constant(bits, "i32", count)]
        sums = scattered(self.add("map", operands, "i64", count, "to_fixed"), "add")
        return self.add("map", [sums, peaks, self.constant(bits, "i32", size)], node.dtype, size, "from_fixed")


def flatten(
    program: Program, machine: Machine, numbers: Collection[int], donated_outputs: Mapping[int, int]
) -> OpGraph:
    """`numbers` are the positions of the inputs that are passed by value. A wrong index spares the donors."""
    flattener = _Flattener(program, machine, numbers)
    is_wrong = flattener.any_wrong_index() if donated_outputs else None
    donors = {output: program.nodes[position] for output, position in donated_outputs.items()}
    results = [flattener.result(node, donors.get(at), is_wrong) for at, node in enumerate(program.outputs)]
    return OpGraph(flattener.ops, results, flattener.index_checks)
