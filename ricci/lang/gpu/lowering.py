"""Each primitive's GPU lowering: a rule that turns its node into flat operations.

A rule is registered for the class in its first annotation, and serves that class's subclasses too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence

from ricci.lang.gpu import operations, tiling
from ricci.lang.gpu.flatten import Flattener
from ricci.lang.gpu.indices import strides_of
from ricci.lang.gpu.machine import Machine, Unsupported
from ricci.lang.gpu.operations import OpGraph, Ref
from ricci.lang.ir.primitives.attention import AttentionFamily, AttentionGradient, KeyGradient
from ricci.lang.ir.primitives.base import Primitive, Result
from ricci.lang.ir.primitives.elementwise import Divide, Elementwise
from ricci.lang.ir.primitives.layout import Broadcast, Concat, Reshape, Slice, Transpose
from ricci.lang.ir.primitives.lookups import Gather, Lookup, Scatter
from ricci.lang.ir.primitives.matmul import Matmul
from ricci.lang.ir.primitives.reduce import Reduce
from ricci.lang.ir.primitives.sources import Constant, Input, Iota
from ricci.lang.ir.ssa import Node, Program


def lower(program: Program, machine: Machine, numbers: Collection[int], donated_outputs: Mapping[int, int]) -> OpGraph:
    """`numbers` are the positions of the inputs that are passed by value."""
    flat = Flattener(program, machine, numbers)
    for position, node in enumerate(program.nodes):
        flat.begin(node, position)
        flat[node] = rule(node.primitive, flat, node)
    is_wrong, results = flat.any_wrong_index() if donated_outputs else None, []
    for output, node in enumerate(program.outputs):
        flat.begin(node)
        ref = flat[node]
        if is_wrong and output in donated_outputs:  # a wrong index must leave a donated array unchanged
            old = flat[program.inputs[donated_outputs[output]]]
            ref = flat.map("where", [flat.viewed(is_wrong, [(node.size, 0)]), old, ref], node.dtype, node.size)
        results.append(flat.claim(ref, node.size))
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
    attributes = operations.FurtherResult(primitive.index)
    return flat.add("further_result", [flat[node.inputs[0]]], node.dtype, node.size, attributes)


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


@rule.register
def _reshape(primitive: Reshape, flat: Flattener, node: Node) -> Ref:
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
def _concat(primitive: Concat, flat: Flattener, node: Node) -> Ref:
    return flat.concat(node, primitive.axis)


@rule.register
def _reduce(primitive: Reduce, flat: Flattener, node: Node) -> Ref:
    (x,) = node.inputs
    return flat.reduce(flat[x], x.shape, primitive.axes, primitive.kind, node.dtype)


@rule.register
def _matmul(primitive: Matmul, flat: Flattener, node: Node) -> Ref:
    *batch, m, k = node.inputs[0].shape
    sizes = operations.Matmul(math.prod(batch), m, node.shape[-1], k)
    if 1 in (sizes.m, sizes.n, sizes.k):
        return _matmul_without_tensor_cores(flat, node, sizes)
    a, b, *masks = (flat[x] for x in node.inputs)
    # The kernels copy their operands from memory, so a scalar that is passed by value is stored first.
    a, b = (Ref(flat.copy(Ref(x.op), 1).op, x.views) if x.op.kind == "number" else x for x in (a, b))
    chosen = tiling.choose(sizes, node.dtype, flat.machine)
    if (splits := chosen.sizes.splits) == 1:
        return flat.add("matmul", [a, b, *masks], node.dtype, node.size, chosen)
    partials = flat.add("matmul", [a, b, *masks], "f32", node.size * splits, chosen)
    return flat.reduce(partials, (splits, node.size), [0], "sum", node.dtype)


def _matmul_without_tensor_cores(flat: Flattener, node: Node, sizes: operations.Matmul) -> Ref:
    """A product with a vector is bound by memory, so it may as well be exact."""
    batch, m, n, k, *_ = sizes
    shape, size = (batch, m, k, n), node.size * k
    strides = (m * k, k, 1, 0), (k * n, 0, n, 1)
    a, b, *masks = (flat.viewed(flat[x], zip(shape, strides[at % 2], strict=True)) for at, x in enumerate(node.inputs))
    dtype = node.dtype if k == 1 else "f32"
    terms = flat.map("multiply", [a, b], dtype, size)
    for mask in masks:
        terms = flat.map("where", [mask, terms, flat.constant(0, dtype, size)], dtype, size)
    return terms if k == 1 else flat.reduce(terms, shape, [2], "sum", node.dtype)


def _lookup_sizes(primitive: Lookup, node: Node) -> operations.Lookup:
    table, batch = primitive.table_shape(node), primitive.batch_axes
    return operations.Lookup(math.prod(node.inputs[1].shape[batch:]), table[batch], math.prod(table[batch + 1 :]))


@rule.register
def _gather(primitive: Gather, flat: Flattener, node: Node) -> Ref:
    lookup = _lookup_sizes(primitive, node)
    return flat.add(
        "gather", [flat[node.inputs[0]], flat.checked_indices(node, lookup.rows)], node.dtype, node.size, lookup
    )


@rule.register
def _scatter(primitive: Scatter, flat: Flattener, node: Node) -> Ref:
    lookup, size = _lookup_sizes(primitive, node), node.size
    indices = flat.checked_indices(node, lookup.rows)
    if lookup.indices > 1:
        if tiling.suits_segment_sum(lookup, size, flat.machine):
            return flat.add("segment_sum", [flat[node.inputs[0]], indices], node.dtype, size, lookup)
        return _scatter_with_atomics(flat, node, indices, lookup)
    # With one index for each table no two rows can meet, so each element is either its row's or 0.
    shape = node.inputs[1].size, lookup.rows, lookup.width
    places = flat.viewed(flat.add("iota", [], "i32", lookup.rows), zip(shape, (0, 1, 0), strict=True))
    wanted = flat.viewed(indices, zip(shape, (1, 0, 0), strict=True))
    rows = flat.viewed(flat[node.inputs[0]], zip(shape, (lookup.width, 0, 1), strict=True))
    is_chosen = flat.map("equal", [places, wanted], "bool", size)
    return flat.map("where", [is_chosen, rows, flat.constant(0, node.dtype, size)], node.dtype, size)


def _scatter_with_atomics(flat: Flattener, node: Node, indices: Ref, lookup: operations.Lookup) -> Ref:
    """Atomics land in any order, which changes no integer sum. So this finds a scale, and adds in fixed point."""
    rows, count, size = flat[node.inputs[0]], node.inputs[0].size, node.size
    bits = 62 - lookup.indices.bit_length()  # so that no sum overflows

    def scattered(terms: Ref, atomic: str) -> Ref:
        zeros, attributes = flat.claim(flat.constant(0, terms.op.dtype, size), size), operations.Scatter(lookup, atomic)
        zeros.destination = flat.add("scatter", [terms, indices, Ref(zeros)], terms.op.dtype, size, attributes)
        return zeros.destination

    peaks = scattered(flat.map("magnitude", [rows], "i32", count), "max")
    operands = [rows, flat.add("gather", [peaks, indices], "i32", count, lookup), flat.constant(bits, "i32", count)]
    sums = scattered(flat.map("to_fixed", operands, "i64", count), "add")
    return flat.map("from_fixed", [sums, peaks, flat.constant(bits, "i32", size)], node.dtype, size)


@rule.register
def _attention(primitive: AttentionFamily, flat: Flattener, node: Node) -> Ref:
    q, k, v = (x.shape for x in node.inputs[:3])
    skips_queries = isinstance(primitive, AttentionGradient) and primitive.skips_queries
    sizes = math.prod(q[:-2]), q[-2], k[-2], k[-1], v[-1]
    tile_rows = tiling.attention_tile_rows(q[-2] if isinstance(primitive, KeyGradient) else k[-2], max(k[-1], v[-1]))
    attributes = operations.Attention(*sizes, primitive.scale, primitive.is_causal, skips_queries, tile_rows)
    return flat.add(primitive.name, [flat[x] for x in node.inputs], node.dtype, node.size, attributes)
