"""Each primitive's GPU lowering: a rule that turns its node into flat operations.

A rule is registered for the class in its first annotation, and serves that class's subclasses too.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu import collectives, odd_rows, operations, products, sorting, tiling
from ricci.lang.gpu.attention import lowering as attention
from ricci.lang.gpu.flatten import Flattener, Target
from ricci.lang.gpu.indices import strides_of
from ricci.lang.gpu.machine import Unsupported
from ricci.lang.gpu.operations import Op, OpGraph, Ref
from ricci.lang.gpu.plan import WIDEST_ACCESS, Loop
from ricci.lang.ir.primitives.attention import AttentionFamily, Unfused
from ricci.lang.ir.primitives.autodiff import Barrier
from ricci.lang.ir.primitives.base import Primitive, Result
from ricci.lang.ir.primitives.collectives import AllSum, all_sums
from ricci.lang.ir.primitives.effects import Extern, Print
from ricci.lang.ir.primitives.elementwise import Divide, Elementwise
from ricci.lang.ir.primitives.images import Windows
from ricci.lang.ir.primitives.layout import Broadcast, Concat, Flip, Pad, Reshape, Slice, Transpose
from ricci.lang.ir.primitives.lookups import Gather, Lookup, Scatter, Update
from ricci.lang.ir.primitives.matmul import Matmul
from ricci.lang.ir.primitives.ordering import Argsort, Cumsum
from ricci.lang.ir.primitives.reduce import Reduce
from ricci.lang.ir.primitives.scan import Scan
from ricci.lang.ir.primitives.sources import Constant, Input, Iota
from ricci.lang.ir.ssa import Node, Program

_PIECE_OF_PREFIX = 1024
_LARGE_TABLE = 1 << 24  # elements


def _flattened(program: Program, target: Target, numbers: Collection[int], in_place: Iterable[Node] = ()) -> Flattener:
    flat = Flattener(program, target, numbers)
    flat.in_place = dict.fromkeys(in_place)
    padded = odd_rows.padded_nodes(program)
    for node in program.nodes:
        flat.begin(node)
        flat[node] = _with_padded_rows(flat, node) if node in padded else rule(node.primitive, flat, node)
    return flat


def _with_padded_rows(flat: Flattener, node: Node) -> Ref:
    """Lowers a twin of the node that has longer rows, and gives a slice of that."""
    length, pitch = node.shape[-1], odd_rows.pitch_of(node.shape[-1])

    def longer(x: Node) -> Node:
        return dataclasses.replace(x, shape=(*x.shape[:-1], pitch))

    for x in node.inputs if not node.is_a(Matmul, Scatter) else ():
        if x.shape[-1:] == (length,) and x not in flat.twins:
            flat.twins[x] = twin = longer(x)
            flat[twin] = flat.add("pad", [flat[x]], x.dtype, twin.size, operations.Padding(length, pitch, 0))
            flat[twin].op.is_kept = x.size < node.size  # such as a bias, which can then be loaded as vectors
    flat.twins[node] = twin = longer(node)
    if node.is_a(Scatter):
        flat[twin] = _one_hot(flat, node, operations.Lookup(1, pitch, 1), flat.checked_indices(node, length))
    else:
        twin.inputs = node.inputs if node.is_a(Matmul) else tuple(flat.twins.get(x, x) for x in node.inputs)
        flat[twin] = rule(node.primitive, flat, twin)
    return flat.strided(twin, node.shape, strides_of(twin.shape))


def lower(program: Program, target: Target, numbers: Collection[int], donated_outputs: Mapping[int, int]) -> OpGraph:
    """`numbers` are the positions of the inputs that are passed by value."""
    readers = collections.Counter([*program.outputs, *(x for node in program.nodes for x in node.inputs)])
    pairs = {output: (program.outputs[output], program.inputs[at]) for output, at in donated_outputs.items()}
    in_place = {
        at: new for at, (new, old) in pairs.items() if new.is_a(Update) and new.inputs[2] is old and readers[old] == 1
    }
    flat = _flattened(program, target, numbers, in_place.values())
    if sums := all_sums(program.nodes):
        is_wrong = collectives.wrong_on_any_rank(flat, sums[0])
    else:
        is_wrong = flat.any_wrong_index() if donated_outputs else None
    results = []
    for output, node in enumerate(program.outputs):
        flat.begin(node)
        ref = flat[node]
        if is_wrong and output in in_place and (undo := flat.in_place[node]):
            results.append(undo(is_wrong).op)
            continue
        if is_wrong and output in donated_outputs:  # a wrong index must leave a donated array unchanged
            old = flat[program.inputs[donated_outputs[output]]]
            ref = flat.map("where", [flat.viewed(is_wrong, [(node.size, 0)]), old, ref], node.dtype, node.size)
        results.append(flat.claim(ref, node.size, is_result=True))
    return OpGraph(flat.ops, results, flat.index_checks)


@functools.singledispatch
def rule(primitive: Primitive, flat: Flattener, node: Node) -> Ref:
    """Gives the node's first result, with its elements in row-major order."""
    raise Unsupported(f"`{primitive.name}` at {node.span} has no GPU lowering")


@rule.register
def _input(primitive: Input, flat: Flattener, node: Node) -> Ref:
    kind = "number" if primitive.position in flat.numbers else "argument"
    return flat.add(kind, [], node.dtype, node.size, operations.Argument(primitive.position))


@rule.register
def _constant(primitive: Constant, flat: Flattener, node: Node) -> Ref:
    return flat.constant(primitive.value, node.dtype, 1)


@rule.register
def _iota(primitive: Iota, flat: Flattener, node: Node) -> Ref:
    return flat.add("iota", [], node.dtype, node.size)


@rule.register
def _result(primitive: Result, flat: Flattener, node: Node) -> Ref:
    if known := flat.results.get(node.inputs[0]):
        return known[primitive.index]
    return flat.further_result(flat[node.inputs[0]], primitive.index, node.dtype, node.size)


def _broadcast_strides(x: Node, shape: Sequence[int]) -> list[int]:
    own = x.shape or (1,) * len(shape)
    return [stride if extent > 1 else 0 for extent, stride in zip(own, strides_of(own), strict=True)]


@rule.register
def _elementwise(primitive: Elementwise, flat: Flattener, node: Node) -> Ref:
    inputs = [
        flat.viewed(flat[x], zip(node.shape, _broadcast_strides(x, node.shape), strict=True)) for x in node.inputs
    ]
    last = inputs[-1].op
    if isinstance(primitive, Divide) and node.is_float and last.kind == "constant":
        fraction, exponent = math.frexp(last.attributes.value)
        if abs(fraction) == 0.5 and abs(exponent) < 100:  # a power of two, whose reciprocal is exact
            reciprocal = flat.constant(1 / last.attributes.value, node.dtype, node.size)
            return flat.map("multiply", [inputs[0], reciprocal], node.dtype, node.size)
    return flat.map(primitive.name, inputs, node.dtype, node.size)


@rule.register(Reshape)
@rule.register(Barrier)
@rule.register(Print)
def _unchanged(primitive: Primitive, flat: Flattener, node: Node) -> Ref:
    return flat[node.inputs[0]]


@rule.register
def _broadcast(primitive: Broadcast, flat: Flattener, node: Node) -> Ref:
    (x,) = node.inputs
    return flat.strided(x, node.shape, _broadcast_strides(x, node.shape))


@rule.register
def _transpose(primitive: Transpose, flat: Flattener, node: Node) -> Ref:
    (x,) = node.inputs
    strides = strides_of(x.shape)
    return flat.strided(x, node.shape, [strides[axis] for axis in primitive.order])


@rule.register
def _slice(primitive: Slice, flat: Flattener, node: Node) -> Ref:
    (x,) = node.inputs
    strides = strides_of(x.shape)
    return flat.strided(x, node.shape, strides, strides[primitive.axis] * primitive.start)


@rule.register
def _windows(primitive: Windows, flat: Flattener, node: Node) -> Ref:
    (x,) = node.inputs
    return flat.strided(x, node.shape, primitive.strides(tuple(strides_of(x.shape))))


@rule.register
def _flip(primitive: Flip, flat: Flattener, node: Node) -> Ref:
    """Strides cannot be negative, so this is a lookup."""
    count, width = node.shape[primitive.axis], strides_of(node.shape)[primitive.axis]
    places = flat.map(
        "subtract", [flat.constant(count - 1, "i32", count), flat.add("iota", [], "i32", count)], "i32", count
    )
    indices = flat.viewed(places, [(node.size // count // width, 0), (count, 1)])
    return flat.add(
        "gather", [flat[node.inputs[0]], indices], node.dtype, node.size, operations.Lookup(count, count, width)
    )


@rule.register
def _pad(primitive: Pad, flat: Flattener, node: Node) -> Ref:
    (x,), axis = node.inputs, primitive.axis
    width = strides_of(x.shape)[axis]
    padding = operations.Padding(
        x.shape[axis] * width, node.shape[axis] * width, primitive.fill, primitive.before * width
    )
    return flat.add("pad", [flat[x]], node.dtype, node.size, padding)


@rule.register
def _concat(primitive: Concat, flat: Flattener, node: Node) -> Ref:
    return flat.concat(node, primitive.axis)


@rule.register
def _reduce(primitive: Reduce, flat: Flattener, node: Node) -> Ref:
    (x,), axes, kind = node.inputs, primitive.axes, primitive.kind
    if (twin := flat.twins.get(x)) is None:
        return flat.reduce(flat[x], x.shape, axes, kind, node.dtype)
    length, pitch = x.shape[-1], twin.shape[-1]
    if len(x.shape) - 1 not in axes:
        totals = flat.reduce(flat[twin], twin.shape, axes, kind, node.dtype)
        return flat.viewed(totals, [(node.size // length, pitch), (length, 1)])
    terms = _at_places(flat, twin, "less", flat.constant(length, "i32", twin.size), operations.identity(kind, x.dtype))
    return flat.reduce(terms, twin.shape, axes, kind, node.dtype)


def _at_places(flat: Flattener, x: Node, comparison: str, bounds: Ref, fill: float) -> Ref:
    """The elements whose places in their rows compare so with `bounds`, and `fill` for the others."""
    length = x.shape[-1]
    places = flat.viewed(flat.add("iota", [], "i32", length), [(x.size // length, 0), (length, 1)])
    is_chosen = flat.map(comparison, [places, bounds], "bool", x.size)
    return flat.map("where", [is_chosen, flat[x], flat.constant(fill, x.dtype, x.size)], x.dtype, x.size)


@rule.register
def _matmul(primitive: Matmul, flat: Flattener, node: Node) -> Ref:
    return products.lower(flat, node)


def _lookup_sizes(primitive: Lookup, node: Node) -> operations.Lookup:
    table, batch = primitive.table_shape(node), primitive.batch_axes
    return operations.Lookup(math.prod(node.inputs[1].shape[batch:]), table[batch], math.prod(table[batch + 1 :]))


@rule.register
def _gather(primitive: Gather, flat: Flattener, node: Node) -> Ref:
    lookup, table = _lookup_sizes(primitive, node), node.inputs[0]
    indices, is_pick = flat.checked_indices(node, lookup.rows), lookup == (1, table.shape[-1], 1)
    if is_pick and table.is_float and table.size >= _LARGE_TABLE and _follows_a_reduction(table):
        return _picked_by_reduction(flat, flat.twins.get(table, table), indices, lookup.rows)
    return flat.add("gather", [flat[table], indices], node.dtype, node.size, lookup)


def _follows_a_reduction(x: Node, depth: int = 4) -> bool:
    """Whether it is a few elementwise steps from a reduction of its rows, as logits less their maximum are."""
    if x.is_a(Reduce):
        return x.inputs[0].size == x.size * x.inputs[0].shape[-1]
    return depth > 0 and x.is_a(Elementwise, Reshape) and any(_follows_a_reduction(y, depth - 1) for y in x.inputs)


def _picked_by_reduction(flat: Flattener, table: Node, indices: Ref, limit: int) -> Ref:
    """This joins the kernel that goes through the rows anyway, which may then overwrite them with their gradient."""
    rows, length, dtype = table.size // table.shape[-1], table.shape[-1], table.dtype
    chosen = _at_places(flat, table, "equal", flat.viewed(indices, [(rows, 1), (length, 0)]), -math.inf)
    is_outside = flat.map("is_outside", [indices, flat.constant(limit, "i32", rows)], "i32", rows)
    found = flat.reduce(chosen, (rows, length), [1], "max", dtype)
    is_wrong = flat.map("cast", [is_outside], "bool", rows)
    return flat.map("where", [is_wrong, flat.constant(math.nan, dtype, rows), found], dtype, rows)


@rule.register
def _scatter(primitive: Scatter, flat: Flattener, node: Node) -> Ref:
    lookup, size = _lookup_sizes(primitive, node), node.size
    indices = flat.checked_indices(node, lookup.rows)
    if lookup.indices > 1:
        if tiling.suits_segment_sum(lookup, size, flat.machine):
            return flat.add("segment_sum", [flat[node.inputs[0]], indices], node.dtype, size, lookup)
        is_sparse = lookup.rows >= 2 * lookup.indices and size >= _LARGE_TABLE
        scatter = _scatter_into_slots if is_sparse else _scatter_with_atomics
        return scatter(flat, flat[node.inputs[0]], indices, lookup, size // lookup.rows // lookup.width)
    return _one_hot(flat, node, lookup, indices)


def _one_hot(flat: Flattener, node: Node, lookup: operations.Lookup, indices: Ref) -> Ref:
    """With one index for each table no two rows can meet, so each element is either its row's or 0."""
    shape = node.inputs[1].size, lookup.rows, lookup.width
    size = math.prod(shape)
    places = flat.viewed(flat.add("iota", [], "i32", lookup.rows), zip(shape, (0, 1, 0), strict=True))
    wanted = flat.viewed(indices, zip(shape, (1, 0, 0), strict=True))
    rows = flat.viewed(flat[node.inputs[0]], zip(shape, (lookup.width, 0, 1), strict=True))
    is_chosen = flat.map("equal", [places, wanted], "bool", size)
    return flat.map("where", [is_chosen, rows, flat.constant(0, node.dtype, size)], node.dtype, size)


def _combined(flat: Flattener, terms: Ref, indices: Ref, lookup: operations.Lookup, atomic: str, size: int) -> Ref:
    zeros, attributes = flat.claim(flat.constant(0, terms.op.dtype, size), size), operations.Scatter(lookup, atomic)
    zeros.destination = flat.add("scatter", [terms, indices, Ref(zeros)], terms.op.dtype, size, attributes)
    return zeros.destination


def _scatter_with_atomics(flat: Flattener, rows: Ref, indices: Ref, lookup: operations.Lookup, tables: int) -> Ref:
    """Atomics land in any order, which changes no integer sum. So this finds a scale, and adds in fixed point."""
    count, size = (tables * length * lookup.width for length in lookup[:2])
    bits = 62 - lookup.indices.bit_length()  # so that no sum overflows
    peaks = _combined(flat, flat.map("magnitude", [rows], "i32", count), indices, lookup, "max", size)
    operands = [rows, flat.add("gather", [peaks, indices], "i32", count, lookup), flat.constant(bits, "i32", count)]
    sums = _combined(flat, flat.map("to_fixed", operands, "i64", count), indices, lookup, "add", size)
    return flat.map("from_fixed", [sums, peaks, flat.constant(bits, "i32", size)], rows.op.dtype, size)


def _scatter_into_slots(flat: Flattener, rows: Ref, indices: Ref, lookup: operations.Lookup, tables: int) -> Ref:
    """Most rows of a long table get nothing, so the sums are made in a table with one slot for each index.

    A row's slot is the last place, counted from 1, at which an index names it. The others share the empty slot 0.
    """
    count, narrow = tables * lookup.indices, lookup._replace(width=1)
    places = flat.viewed(flat.add("iota", [], "i32", lookup.indices + 1), [(tables, 0), (lookup.indices, 1)], 1)
    slots = _combined(flat, places, indices, narrow, "max", tables * lookup.rows)
    # A wrong index finds 0, and must add to no slot.
    found = flat.add("gather", [slots, indices], "i32", count, narrow)
    is_empty = flat.map("equal", [found, flat.constant(0, "i32", count)], "bool", count)
    own = flat.map("where", [is_empty, flat.constant(-1, "i32", count), found], "i32", count)
    sums = _scatter_with_atomics(flat, rows, own, lookup._replace(rows=lookup.indices + 1), tables)
    back = operations.Lookup(lookup.rows, lookup.indices + 1, lookup.width)
    return flat.add("gather", [sums, slots], sums.op.dtype, tables * lookup.rows * lookup.width, back)


@rule.register
def _update(primitive: Update, flat: Flattener, node: Node) -> Ref:
    """In place, it keeps the old rows, which are put back if any lookup turns out to have had a wrong index."""
    (rows, indices, table), axis = node.inputs, primitive.batch_axes
    lookup = operations.Lookup(indices.size, node.shape[axis], math.prod(node.shape[axis + 1 :]))

    def written(source: Ref, places: Ref, *others: Ref) -> Ref:
        for_each_table = flat.viewed(places, [(math.prod(node.shape[:axis]), 0), (indices.size, 1)])
        return flat.add("update", [source, for_each_table, *others], node.dtype, node.size, lookup)

    old = flat[table] if node in flat.in_place else Ref(flat.claim(flat.copy(flat[table], node.size), node.size))
    new = written(flat[rows], flat.checked_indices(node, lookup.rows), old)
    if node not in flat.in_place:
        old.op.destination = new
        return new
    flat.overwrite(old, new)
    if indices.size == 1 and not any(x.is_a(Lookup, AllSum) and x is not node for x in flat.target.sites):
        flat.in_place[node] = lambda _: new  # only its own index can be wrong, and then it writes nothing
        return new
    saved = flat.further_result(new, 1, node.dtype, rows.size)

    def undo(is_wrong: Ref) -> Ref:
        flat.overwrite(new, restored := written(saved, flat[indices], new, is_wrong))
        return restored

    flat.in_place[node] = undo
    return new


@rule.register
def _cumsum(primitive: Cumsum, flat: Flattener, node: Node) -> Ref:
    def summed(ref: Ref, rows: int, length: int, dtype: str) -> Ref:
        inputs, pieces, wide = [ref], tiling.ceil_div(length, _PIECE_OF_PREFIX), DTYPES[dtype].accumulator
        if pieces > 1:  # the last piece adds to no other
            whole = flat.viewed(ref, [(rows, length), ((pieces - 1) * _PIECE_OF_PREFIX, 1)])
            totals = flat.reduce(whole, (rows * (pieces - 1), _PIECE_OF_PREFIX), [1], "sum", wide)
            inputs.append(summed(totals, rows, pieces - 1, wide))
        return flat.add("prefix", inputs, dtype, rows * length, operations.Prefix(length, _PIECE_OF_PREFIX))

    return summed(flat[node.inputs[0]], node.size // node.shape[-1], node.shape[-1], node.dtype)


rule.register(Argsort, sorting.lower)


@rule.register
def _attention(primitive: AttentionFamily, flat: Flattener, node: Node) -> Ref:
    return attention.lower(primitive, flat, node)


@rule.register
def _unfused(primitive: Unfused, flat: Flattener, node: Node) -> Ref:
    flat.note(f"Attention stores its scores, since {primitive.reason}.")
    return flat[node.inputs[0]]


rule.register(AllSum, collectives.lower)


@rule.register
def _extern(primitive: Extern, flat: Flattener, node: Node) -> Ref:
    call = flat.add(
        "extern", [flat.stored(flat[x], x.size) for x in node.inputs], "i32", 1, operations.Extern(flat.site)
    )
    sizes = [(dtype, math.prod(shape)) for dtype, shape in node.results]
    flat.results[node] = [flat.stored(flat.further_result(call, at, *each), each[1]) for at, each in enumerate(sizes)]
    return flat.results[node][0]


@rule.register
def _scan(primitive: Scan, flat: Flattener, node: Node) -> Ref:
    """A turn's rows are passed by their addresses, so each row is padded to the alignment that kernels rely on."""
    body, turns, count = _flattened(primitive.body, flat.target, ()), primitive.turns, primitive.carried
    outputs = [(body[x], x.size) for x in primitive.body.outputs]
    is_wrong = body.any_wrong_index() if flat.target.finds_wrong_indices else None
    results = [body.claim(ref, size, is_result=True) for ref, size in outputs + ([(is_wrong, 1)] if is_wrong else [])]
    plan = flat.target.plan(OpGraph(body.ops, results, body.index_checks))

    def pitch(row: Node | Op) -> int:
        return row.size + -row.size % (WIDEST_ACCESS // DTYPES[row.dtype].itemsize)

    def padded(array: Node, row: Node) -> Ref:
        ref, size = flat[array], turns * pitch(row)
        if size > array.size:
            ref = flat.add("pad", [ref], array.dtype, size, operations.Padding(row.size, pitch(row), 0))
        return flat.in_arena(ref, size)

    (firsts, arrays, shared), rows = primitive.split(node.inputs), primitive.split(primitive.body.inputs)[1]
    inputs = [flat.stored(flat[x], x.size) for x in firsts] + list(map(padded, arrays, rows))
    inputs += [flat.stored(flat[x], x.size) for x in shared]
    moving: list[Node | Op] = [*results[:count], *rows, *results[count:]]
    pitches = [pitch(row) * DTYPES[row.dtype].itemsize for row in moving]
    loop = Loop(plan, turns, count, len(rows), primitive.is_reversed, pitches)
    memory = flat.add("scan", inputs, "i64", loop.nbytes // 8 + 1, loop)
    refs = []
    for at, op in enumerate(results):
        size = op.size if at < count else turns * pitch(op)
        ref = flat.further_result(memory, at, op.dtype, size)
        axes = (turns, pitch(op)), (op.size, 1)
        refs.append(flat.stored(ref, size) if at < count else flat.viewed(flat.in_arena(ref, size), axes))
    if is_wrong:
        flat.wrong_in_bodies.append((refs.pop(), turns))
    flat.results[node] = refs
    return refs[0]
