"""The rolled loop. Its gradient is another one, which runs the other way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.builder import Builder
from ricci.lang.ir.evaluate import Interpreter
from ricci.lang.ir.primitives.autodiff import Checkpoint
from ricci.lang.ir.primitives.base import NumPyFunction, WithBody, one_or_several
from ricci.lang.ir.primitives.elementwise import Add, Cast, Negative
from ricci.lang.ir.primitives.gradients import Gradient
from ricci.lang.ir.primitives.layout import Broadcast, Reshape, Transpose
from ricci.lang.ir.primitives.matmul import Matmul
from ricci.lang.ir.primitives.reduce import Reduce
from ricci.lang.ir.primitives.sources import Constant
from ricci.lang.ir.ssa import Node, Program, Type
from ricci.lang.ir.sweep import Sweep

T = TypeVar("T")
Later = Callable[[], Node]  # makes a node outside the loop, once the loop is finished


@dataclass(frozen=True)
class Scan(WithBody):
    """The inputs are the first carried values, the arrays whose first axis it goes over, and what every turn shares.

    The body takes those, with one row of each array. It gives the next carried values, and then what the turn adds to
    the further results, which have a row for each turn.
    """

    turns: int
    carried: int
    scanned: int
    is_reversed: bool
    name = "scan"

    def split(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        shared = self.carried + self.scanned
        return inputs[: self.carried], inputs[self.carried : shared], inputs[shared:]

    def _stacked(self, rows: Sequence[Node]) -> list[Type]:
        return [Type(x.dtype, (self.turns, *x.shape)) for x in rows]

    def accepts(self, *inputs: Node) -> bool:
        carried, rows, shared = self.split(self.body.inputs)
        expected = [*(x.type for x in carried), *self._stacked(rows), *(x.type for x in shared)]
        return [x.type for x in inputs] == expected and self.shape_rule()[: self.carried] == expected[: self.carried]

    def shape_rule(self, *inputs: Node) -> list[Type]:
        return [x.type for x in self.body.outputs[: self.carried]] + self._stacked(self.body.outputs[self.carried :])

    def numpy(self, node: Node) -> NumPyFunction:
        body, count = Interpreter(self.body), self.carried

        def scan(*inputs: Any) -> list[Any]:
            carried, arrays, shared = self.split(inputs)
            stacks = [np.empty(shape, DTYPES[dtype].held_as) for dtype, shape in node.results[count:]]
            for turn in range(self.turns)[:: -1 if self.is_reversed else 1]:
                results = body.run([*carried, *(x[turn, ...] for x in arrays), *shared])
                carried = results[:count]
                for stack, row in zip(stacks, results[count:], strict=True):
                    stack[turn] = row
            return [*map(np.array, carried), *stacks]

        return one_or_several(node, scan)

    def gradients(
        self, builder: Builder, node: Node, wanted: Sequence[int], gs: Sequence[Gradient | None]
    ) -> Iterator[tuple[int, Gradient]]:
        # A carried gradient needs a mask if it starts with one, or if a turn gives it one.
        masked = {at for at, g in enumerate(gs[: self.carried]) if g is None or g.used}
        while not (backward := _Backward(builder, node, wanted, gs, masked)).masked <= masked:
            masked |= backward.masked
        return backward.gradients()


class Loop:
    """Builds a scan. Its body goes into `inner`, whose inputs may be added at any time."""

    def __init__(self, builder: Builder, turns: int, is_reversed: bool, inner: Builder | None = None) -> None:
        self.builder, self.turns, self.is_reversed = builder, turns, is_reversed
        self.inner = inner or Builder(builder.span)
        # Each has the outer value of some of the body's inputs.
        self.carried: dict[Node, Node] = {}
        self.scanned: dict[Node, Node] = {}
        self.shared: dict[Node, Node] = {}
        self.following: dict[Node, Node] = {}  # the next value of each that is carried
        self.rows: dict[Node, int] = {}  # what each turn gives
        self.results: list[Node] = []

    def _input(self, kind: dict[Node, Node], outer: Node, shape: tuple[int, ...]) -> Node:
        kind[inner := self.inner.input("", outer.dtype, shape)] = outer
        return inner

    def carry(self, first: Node) -> Node:
        return self._input(self.carried, first, first.shape)

    def go_over(self, array: Node) -> Node:
        return self._input(self.scanned, array, array.shape[1:])

    def share(self, x: Node) -> Node:
        return self._input(self.shared, x, x.shape)

    def last(self, carried: Node, following: Node) -> Later:
        """Sets what is carried to the next turn."""
        self.following[carried] = following
        return lambda: self.results[list(self.carried).index(carried)]

    def stacked(self, row: Node) -> Later:
        """The value of `row` in every turn. A view is taken outside, so that its source is stored just once."""
        builder, shape = self.builder, (self.turns, *row.shape)
        if row in self.scanned:
            return lambda: self.scanned[row]
        if isinstance(view := row.primitive, Transpose):
            order, source = [0, *(axis + 1 for axis in view.order)], self.stacked(row.inputs[0])
            return lambda: builder.transpose(source(), order)
        if row.is_a(Reshape, Broadcast):
            source, own = self.stacked(row.inputs[0]), row.shape if row.is_a(Reshape) else row.inputs[0].shape
            own = (self.turns, *(own or (1,) * len(row.shape)))
            return lambda: builder.broadcast(builder.reshape(source(), own), shape)
        if row.is_a(Constant):
            return lambda: builder.broadcast(builder.add(row.primitive), shape)
        at = self.rows.setdefault(row, len(self.rows))
        return lambda: self.results[len(self.carried) + at]

    def finish(self) -> None:
        """Each turn also gives what a gradient would read. Without one, those results are dropped later."""
        nodes = self.inner.nodes
        for node in (*self.carried, *self._products()):
            self.rows.setdefault(node, len(self.rows))
        inputs = self.carried | self.scanned | self.shared
        outputs = [*map(self.following.__getitem__, self.carried), *self.rows]
        if outputs:
            body = Builder(self.builder.span)
            source = Program(list(inputs), [*inputs, *(node for node in nodes if node not in inputs)], outputs)
            copies = body.inlined(source, [body.input("", *x.type) for x in inputs])
            counts = self.turns, len(self.carried), len(self.scanned)
            scan = Scan(body.finish([copies[x] for x in outputs]), *counts, self.is_reversed)
            self.results = self.builder.results(self.builder.add(scan, *inputs.values()))

    def hoist(self) -> None:
        """Casts what is shared once, and not in every turn."""
        for node in self.inner.nodes:
            if node.is_a(Cast, Transpose) and node.inputs[0] in self.shared:
                self.shared[node] = self.builder.add(node.primitive, self.shared[node.inputs[0]])

    def _products(self) -> Iterator[Node]:
        """The matrix products, which cost too much to compute again unless a checkpoint asks for that."""
        open_regions: set[object] = set()
        for node in self.inner.nodes:
            if isinstance(mark := node.primitive, Checkpoint):
                (open_regions.discard if mark.is_result else open_regions.add)(mark.region)
            elif node.is_a(Matmul) and not open_regions:
                yield node


class _Backward(Loop):
    """Each turn works the forward turn out again, from what was carried into it and from its stored products."""

    def __init__(
        self, builder: Builder, node: Node, wanted: Sequence[int], gs: Sequence[Gradient | None], masked: set[int]
    ) -> None:
        scan = node.primitive
        assert isinstance(scan, Scan)
        super().__init__(builder, scan.turns, not scan.is_reversed)
        self.scan, self.wanted, inner, count = scan, wanted, self.inner, scan.carried
        stored = {row: builder.result(node, at) for at, row in enumerate(scan.body.outputs) if at >= count}
        _, arrays, shared = scan.split(node.inputs)
        self.inputs = inputs = [
            *(self.go_over(stored[x]) for x in scan.body.inputs[:count]),
            *map(self.go_over, arrays),
            *map(self.share, shared),
        ]
        copies = inner.inlined(scan.body, inputs)
        floats = [at for at in range(count) if inputs[at].is_float]
        sweep = Sweep(inner, inner.nodes, [inputs[at] for at in (*floats, *wanted)])
        self.incoming: dict[int, Gradient] = {}
        for at in floats:
            g = gs[at] or Gradient(builder.constant(0, *inputs[at].type), builder.constant(False, "bool"))
            mask = builder.broadcast(g.used or builder.constant(True, "bool"), g.value.shape)
            self.incoming[at] = Gradient(self.carry(g.value), self.carry(mask) if at in masked else None)
        for at, output in enumerate(scan.body.outputs):
            if each := self.incoming.get(at) if at < count else self._row_of(gs[at]):
                sweep.add(copies[output], each)
        sweep.run()
        self.totals = {at: sweep.total(inputs[at]) or self._unused(inputs[at]) for at in (*floats, *wanted)}
        self.masked = {at for at in floats if self.totals[at].used}
        products = {copies[row]: self.go_over(stack) for row, stack in stored.items() if row.is_a(Matmul)}
        for reader in inner.nodes:
            reader.inputs = tuple(products.get(x, x) for x in reader.inputs)

    def _unused(self, x: Node) -> Gradient:
        return Gradient(self.inner.constant(0, *x.type), self.inner.constant(False, "bool"))

    def _row_of(self, g: Gradient | None) -> Gradient | None:
        if not g or not g.used:
            return g and Gradient(self.go_over(g.value))
        mask = self.builder.broadcast(g.used, (self.turns, *(g.used.shape[1:] or (1,) * (len(g.value.shape) - 1))))
        return Gradient(self.go_over(g.value), self.go_over(mask))

    def gradients(self) -> Iterator[tuple[int, Gradient]]:
        builder, inner, scan = self.builder, self.inner, self.scan
        later: dict[int, tuple[Later, Later | None]] = {}
        for at, (value, used) in self.totals.items():
            if at < scan.carried:
                carried, mask = self.incoming[at]
                following = inner.broadcast(used or inner.constant(True, "bool"), value.shape)
                last_mask = self.last(mask, following) if mask else None
                later[at] = self.last(carried, value), last_mask if used else None
            elif at < scan.carried + scan.scanned:
                later[at] = self.stacked(value), self.stacked(self._with_rank(used, value)) if used else None
            else:
                later[at] = self._summed(value), self._ever(self._with_rank(used, value)) if used else None
        self.finish()
        for at in self.wanted:
            total, is_used = later[at]
            yield at, Gradient(builder.cast(total(), self.inputs[at].dtype), is_used() if is_used else None)

    def _with_rank(self, mask: Node, value: Node) -> Node:
        return self.inner.reshape(mask, mask.shape or (1,) * len(value.shape))

    def _ever(self, mask: Node) -> Later:
        so_far = self.carry(self.builder.constant(False, "bool", mask.shape))
        return self.last(so_far, self.inner.map("or", so_far, mask))

    def _summed(self, term: Node, depth: int = 8) -> Later:
        """The sum of `term` over all turns, in f32. Products and sums move out of the loop, where they are one each."""
        builder, wide = self.builder, DTYPES[term.dtype].accumulator
        is_linear = term.is_a(Add, Negative, Reshape, Transpose) and all(x.size == term.size for x in term.inputs)
        if depth and (is_linear or (term.is_a(Cast) and term.inputs[0].is_float)):
            parts = [self._summed(x, depth - 1) for x in term.inputs]
            if term.is_a(Cast):
                return lambda: builder.cast(parts[0](), wide)
            return lambda: builder.add(term.primitive, *(part() for part in parts))
        if isinstance(term.primitive, Reduce) and term.primitive.kind == "sum":
            rows, axes = self.stacked(term.inputs[0]), [0, *(axis + 1 for axis in term.primitive.axes)]
            return lambda: builder.reshape(builder.reduce("sum", builder.cast(rows(), wide), axes), term.shape)
        if term.is_a(Matmul) and len(term.shape) == 2:
            operands = list(map(self.stacked, term.inputs))

            def joined(at: int) -> Node:
                """An operand or its mask, with the turns along the inner axis."""
                x, (m, n) = operands[at](), term.shape
                return (
                    builder.reshape(x, (x.size // n, n))
                    if at % 2
                    else builder.reshape(builder.transpose(x, [1, 0, 2]), (m, x.size // m))
                )

            return lambda: builder.cast(builder.matmul(*map(joined, range(len(operands)))), wide)
        total = self.carry(builder.constant(0, wide, term.shape))
        return self.last(total, self.inner.map("add", total, self.inner.cast(term, wide)))
