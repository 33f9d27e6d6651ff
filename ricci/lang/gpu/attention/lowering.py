"""Chooses one of three kinds of kernel for attention, and brings its inputs into the form that it reads."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu import operations
from ricci.lang.gpu.attention import bounds, tiling
from ricci.lang.gpu.attention.tiling import KEYS, QUERIES, STATISTICS, VALUES, Attention, Operand, padded
from ricci.lang.gpu.flatten import Flattener
from ricci.lang.gpu.indices import Index, View, strides_of, through, variable, views
from ricci.lang.gpu.operations import Padding, Ref
from ricci.lang.gpu.tiling import ceil_div
from ricci.lang.ir import attention_terms as terms
from ricci.lang.ir.primitives.attention import AttentionFamily, AttentionGradient, KeyGradient, scores_shape
from ricci.lang.ir.primitives.base import Result
from ricci.lang.ir.ssa import Node, Shape


def lower(primitive: AttentionFamily, flat: Flattener, node: Node) -> Ref:
    *batch, queries, keys = scores_shape(node)
    widths = node.inputs[KEYS].shape[-1], node.inputs[VALUES].shape[-1]
    skips_queries = isinstance(primitive, AttentionGradient) and primitive.skips_queries
    sizes = Attention(math.prod(batch), queries, keys, *widths, primitive.formula, skips_queries)
    matrices = node.inputs[: min(primitive.FIRST_OPERAND, 4)]  # q, k, v, and the result's gradient if there is one
    statistics = node.inputs[len(matrices) : primitive.FIRST_OPERAND]
    operands = node.inputs[primitive.FIRST_OPERAND :]
    refs = [*(_peeled(flat[x]) for x in matrices), *(flat[x] for x in statistics)]
    sizes = sizes._replace(operands=tuple(_operand(at, x.shape, batch) for at, x in enumerate(operands, len(refs))))
    refs += [_coalesced(flat, x) for x in operands]
    if primitive.name == "attention" and _has_few_queries(flat, node, sizes):
        return _split(flat, node, sizes, refs)
    uses_wgmma = _uses_wgmma(flat, node, sizes, refs)
    if uses_wgmma:
        refs[: len(matrices)] = [_for_tma(flat, ref, x) for ref, x in zip(refs, matrices, strict=False)]
    elif skips_queries:
        refs[VALUES] = _finite_part(flat, refs[VALUES], node.inputs[VALUES].size)
    if not isinstance(primitive, KeyGradient):
        return _kernel(flat, node, sizes, refs, uses_wgmma)
    if max(sizes.key_width, sizes.value_width) <= tiling.WIDEST_WITH_BOTH_GRADIENTS:
        return _kernel(flat, node, sizes._replace(gives_keys=True, gives_values=True), refs, uses_wgmma)
    halves = sizes._replace(gives_keys=True), sizes._replace(gives_values=True)
    flat.results[node] = [_kernel(flat, node, half, refs, uses_wgmma) for half in halves]
    return flat.results[node][0]


def _kernel(flat: Flattener, node: Node, sizes: Attention, refs: list[Ref], uses_wgmma: bool) -> Ref:
    kind, refs = node.primitive.name, list(refs)
    tile = tiling.for_wgmma(kind, sizes, flat.machine) if uses_wgmma else tiling.for_mma(sizes)
    if uses_wgmma and sizes.owns_keys:  # it copies whole tiles of the queries' statistics
        size = sizes.batch * (length := padded(sizes.queries, tile.step))
        statistics = refs[STATISTICS]
        if length > sizes.queries:
            statistics = [flat.add("pad", [x], "f32", size, Padding(sizes.queries, length, 0)) for x in statistics]
        refs[STATISTICS] = [flat.stored(x, size) for x in statistics]
    sizes = _with_extremes(flat, node, sizes._replace(tile=tile), refs)
    dtype, shape = node.results[sizes.gives_values and not sizes.gives_keys]
    prefix = "wgmma_" if uses_wgmma else "" if tile.rows == 64 else "wide_"
    return flat.add(prefix + kind, refs, dtype, math.prod(shape), sizes)


def _peeled(ref: Ref) -> Ref:
    """Without what changes no value: copies, a cast to a wider float, and the `+ zeros` that repeats a head."""
    op = ref.op
    adds_zeros = op.function == "add" and op.inputs[1].op.kind == "constant" and not op.inputs[1].op.attributes.value
    widens = op.function == "cast" and op.dtype == "f32" and DTYPES[op.inputs[0].op.dtype].is_half
    if adds_zeros or widens or (op.function == "copy" and not op.is_kept and not op.destination):
        return _peeled(Ref(op.inputs[0].op, ref.views + op.inputs[0].views))
    return ref


def _coalesced(flat: Flattener, x: Node) -> Ref:
    """A bias whose neighbours lie apart on both axes, as `[T, S, H]` from a table does, is copied into rows."""
    ref, (rows, columns) = flat[x], x.shape[-2:] or (1, 1)
    if 1 in (rows, columns):
        return ref
    first, *neighbours = (through(ref.views, Index((), at)).constant for at in (0, 1, columns))
    return ref if first + 1 in neighbours else _shared_copy(flat, ref, x.size)


def _shared_copy(flat: Flattener, ref: Ref, size: int) -> Ref:
    if ref not in flat.shared:
        flat.shared[ref] = flat.stored(flat.copy(ref, size), size)
    return flat.shared[ref]


def _finite_part(flat: Flattener, ref: Ref, size: int) -> Ref:
    dtype = ref.op.dtype
    sides = flat.map("abs", [ref], dtype, size), flat.constant(math.inf, dtype, size)
    return flat.map("where", [flat.map("less", sides, "bool", size), ref, flat.constant(0, dtype, size)], dtype, size)


def _operand(position: int, shape: Shape, batch: Sequence[int]) -> Operand:
    shape = shape or (1,) * (len(batch) + 2)
    *outer, row, column = (stride * (extent > 1) for extent, stride in zip(shape, strides_of(shape), strict=True))
    return Operand(position, views(zip(batch, outer, strict=True)), row, column)


def _uses_wgmma(flat: Flattener, node: Node, sizes: Attention, refs: list[Ref]) -> bool:
    """Attention and its gradients decide alike, so that they compute the same scores."""
    if flat.machine.target != "sm_90a" or max(sizes.queries, sizes.keys) < tiling.SHORTEST_FOR_WGMMA:
        return False
    dtypes = [refs[QUERIES].op.dtype, refs[KEYS].op.dtype, node.inputs[VALUES].dtype]
    if len(set(dtypes)) > 1 or not DTYPES[dtypes[0]].is_half:
        reason = "its queries, keys and weights are {}, {} and {}. Make all three bf16, or f16".format(*dtypes)
    elif sizes.key_width % 8 or sizes.value_width % 8:
        reason = "the width of its heads is not a multiple of 8"
    else:
        return True
    flat.note(f"Attention misses wgmma, since {reason}.")
    return False


def _for_tma(flat: Flattener, ref: Ref, x: Node) -> Ref:
    """Read in place if it can be, as the parts of a merged projection can."""
    op, (rows, width) = ref.op, x.shape[-2:]
    is_placed = not op.destination and op.kind not in ("number", "constant", "iota")
    if is_placed and tiling.strides_for_tma(ref.views, x.size // rows // width, rows, width):
        return Ref(flat.stored(Ref(op), op.size).op, ref.views)
    if is_placed and ref not in flat.shared:
        flat.note("Attention copies an operand, since the rows of its heads are not contiguous and aligned.")
    return _shared_copy(flat, ref, x.size)


def _with_extremes(flat: Flattener, node: Node, sizes: Attention, refs: list[Ref]) -> Attention:
    """Adds the extremes of the mask's operands in each tile to `refs`. Layers that have one mask share them."""
    steps = sizes.tile[1::-1] if sizes.owns_keys else sizes.tile[:2]
    leaves = [x.value for x in terms.parts(*bounds.of_mask(sizes.formula.is_seen)) if x.function == "extreme"]
    extremes = []
    for number, reduction in sorted((leaf.value, how) for leaf, how in leaves if leaf.function == "operand"):
        x = node.inputs[sizes.operands[number].position]
        rows, columns = (min(step, extent) for step, extent in zip(steps, x.shape[-2:], strict=True))
        if (key := (x, reduction, rows, columns)) not in flat.shared:
            flat.shared[key] = _reduced_in_tiles(flat, x, reduction, rows, columns)
        shape = (*x.shape[:-2], ceil_div(x.shape[-2], rows), ceil_div(x.shape[-1], columns))
        extremes.append(((number, reduction), _operand(len(refs), shape, node.shape[:-2])))
        refs.append(flat.shared[key])
    return sizes._replace(extremes=tuple(extremes))


def _reduced_in_tiles(flat: Flattener, x: Node, reduction: str, rows: int, columns: int) -> Ref:
    (height, width), dtype = x.shape[-2:], "i64" if x.dtype == "i64" else "i32"
    ref, batch, tall, wide = flat[x], x.size // height // width, padded(height, rows), padded(width, columns)
    ref = ref if x.dtype == dtype else flat.map("cast", [ref], dtype, x.size)
    for length, whole, count in ((width, wide, batch * height), (height * wide, tall * wide, batch)):
        if whole > length:
            padding = Padding(length, whole, operations.identity(reduction, dtype))
            ref = flat.add("pad", [ref], dtype, count * whole, padding)
    return flat.reduce(ref, (batch * tall // rows, rows, wide // columns, columns), [1, 3], reduction, dtype)


def _has_few_queries(flat: Flattener, node: Node, sizes: Attention) -> bool:
    if sizes.queries > tiling.FEW_QUERIES or any(x.is_a(Result) and x.inputs[0] is node for x in flat.target.sites):
        return False
    if not (is_aligned := sizes.key_width % 8 == sizes.value_width % 8 == 0) and sizes.keys > tiling.SHORTEST_FOR_WGMMA:
        flat.note("Attention does not split its keys, since the width of its heads is not a multiple of 8.")
    return is_aligned


def _split(flat: Flattener, node: Node, sizes: Attention, refs: list[Ref]) -> Ref:
    masks = [sizes.operands[x.value] for x in terms.parts(sizes.formula.is_seen) if x.function == "operand"]
    chains = [(refs[at].views, sizes.keys * sizes.width(at)) for at in (KEYS, VALUES)] + [(x.batch, 1) for x in masks]
    divisors = (count for count in range(min(sizes.batch, 256), 0, -1) if sizes.batch % count == 0)
    heads = next(count for count in divisors if all(_repeats(x, n, sizes.batch, count) for x, n in chains))
    tile, split = tiling.for_few_queries(sizes, heads, flat.machine)
    sizes = _with_extremes(flat, node, sizes._replace(tile=tile, split=split), refs)
    if split.blocks == 1:
        return flat.add("split_attention", refs, node.dtype, node.size, sizes)
    size = split.blocks * sizes.batch * sizes.queries * (sizes.value_width + 2)
    parts = flat.add("split_attention", refs, "f32", size, sizes)
    may_repair = sizes.formula.is_seen.varies & terms.ROWS
    return flat.add("combine_attention", [*(refs if may_repair else []), parts], node.dtype, node.size, sizes)


def _repeats(chain: tuple[View, ...], size: int, batch: int, count: int) -> bool:
    """Whether each `count` neighbouring heads, of `size` elements, are the same elements."""
    first = variable(batch // count) * (count * size) + variable(size)
    return through(chain, first + variable(count) * size) == through(chain, first)
