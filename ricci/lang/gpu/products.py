"""Lowers a matrix product: chooses its kind of kernel, and copies an operand whose layout that kernel cannot read."""

from __future__ import annotations

import math
from collections.abc import Iterable

from ricci._base.wording import counted
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu import reordering, tiling, tma
from ricci.lang.gpu.flatten import Flattener
from ricci.lang.gpu.indices import ZERO, View, lanes, variable
from ricci.lang.gpu.operations import Matmul, Padding, Ref
from ricci.lang.gpu.plan import WIDEST_ACCESS
from ricci.lang.ir.ssa import Node

# A copy costs about what wgmma saves on an operand whose elements are each used this often.
_USES_WORTH_A_COPY = 256
_WORTH_A_NOTE = 1 << 20  # elements of an operand
_COMPUTED = ("map", "gather")  # kinds that need no memory, unless a product's kernel reads them
SIDES = ("left", "right")


def _sizes(node: Node) -> Matmul:
    """The node's rows may be longer than its right operand's, if they are padded."""
    (*batch, m, k), n = node.inputs[0].shape, node.inputs[1].shape[-1]
    return Matmul(math.prod(batch), m, n, k, padding=node.shape[-1] - n)


def is_worth_padding(node: Node) -> bool:
    sizes = _sizes(node)
    return tiling.is_large(sizes) and sizes.m > tiling.MATVEC_ROWS and not tiling.suits_reduction(sizes, node.dtype)


def lower(flat: Flattener, node: Node) -> Ref:
    sizes = _sizes(node)
    flat.require_countable(max(sizes), "an axis of the product")
    a, b, *masks = (flat[x] for x in node.inputs)
    if node.dtype == "f32" and (dtype := _widened_from(a)) and dtype == _widened_from(b):
        a, b = (Ref(x.op.inputs[0].op, x.views + x.op.inputs[0].views) for x in (a, b))
    is_matvec = tiling.is_matvec(sizes, a.op.dtype)
    obstacle = is_matvec and _obstacle_to_matvec(flat, b, sizes, bool(masks))
    if (tiling.suits_reduction(sizes, a.op.dtype) and (obstacle or not is_matvec)) or _computes_matrix(flat, b, sizes):
        return _without_tensor_cores(flat, node, sizes)
    # The kernels copy their operands from memory, so a scalar that is passed by value is stored first.
    operands = [Ref(flat.copy(Ref(x.op), 1).op, x.views) if x.op.kind == "number" else x for x in (a, b)]
    if is_matvec and sizes.n * sizes.k >= _WORTH_A_NOTE:
        if obstacle:
            flat.note(f"The product of {counted(sizes.m, 'row')} misses the matvec, since {obstacle}.")
        if b.op.kind in _COMPUTED:
            flat.note("The product's matrix is computed and stored first, which takes longer than the product.")
    if is_matvec and not obstacle:
        _pin(flat, b)
        return flat.add("matmul", operands, node.dtype, node.size, tiling.choose_matvec(sizes, flat.machine))
    suits_wgmma, rows_in_order = tiling.suits_wgmma(sizes, a.op.dtype, flat.machine), [(node.size, 1)]
    if suits_wgmma:
        inputs, rows_in_order = reordering.reordered(flat, operands + masks, sizes)
        operands, masks = inputs[:2], inputs[2:]
    if suits_wgmma and (readable := _for_tma(flat, operands, sizes)):
        operands, chosen = readable, tiling.choose_wgmma(sizes, a.op.dtype, flat.machine)
    else:
        chosen = tiling.choose(sizes, a.op.dtype, flat.machine)
        for side, x in enumerate(operands):
            is_large = min(x.op.size, sizes.batch * sizes.lines(side) * sizes.k) >= _WORTH_A_NOTE
            if is_large and DTYPES[x.op.dtype].is_half and not _has_vectors(x, sizes, side, 2, (tma.LINE, tma.K)):
                flat.note(f"The product loads its {SIDES[side]} operand by single elements, since its rows are odd.")
    if tiling.is_large(sizes) and sizes.pitch * DTYPES[node.dtype].itemsize % WIDEST_ACCESS:
        flat.note(
            f"The product's rows are stored in small pieces, since they are no multiple of {WIDEST_ACCESS} bytes."
        )
    splits = chosen.sizes.splits
    product = flat.add("matmul", operands + masks, node.dtype if splits == 1 else "f32", node.size * splits, chosen)
    if splits > 1:
        product = flat.reduce(product, (splits, node.size), [0], "sum", node.dtype)
    return flat.viewed(product, rows_in_order)


def _widened_from(operand: Ref) -> str | None:
    """The dtype of the bf16 or f16 that it was cast from. The tensor cores take those as they are, and add in f32."""
    dtype = operand.op.inputs[0].op.dtype if operand.op.function == "cast" else None
    return dtype if dtype and DTYPES[dtype].is_half else None


def _views_in_memory(ref: Ref) -> tuple[View, ...]:
    return ref.views + (_views_in_memory(ref.op.destination) if ref.op.destination else ())


def _pin(flat: Flattener, ref: Ref) -> None:
    """It would also move with a concat that it is part of."""
    flat.pin(ref)
    if ref.op.destination:
        _pin(flat, ref.op.destination)


def _has_vectors(operand: Ref, sizes: Matmul, side: int, width: int, axes: Iterable[int]) -> bool:
    """Whether, along one of those axes, each `width` elements are adjacent and aligned."""
    extents = sizes.batch, sizes.lines(side), sizes.k
    for axis in (axis for axis in axes if extents[axis] % width == 0):
        place = list(map(variable, extents))
        place[axis] = variable(extents[axis] // width) * width + lanes(width)
        if tma.operand_index(_views_in_memory(operand), sizes, side, *place).run == width:
            return True
    return False


def _obstacle_to_matvec(flat: Flattener, right: Ref, sizes: Matmul, is_masked: bool) -> str | None:
    if is_masked:
        return "it leaves out masked terms"
    if sizes.k % tiling.MATVEC_CHUNK:
        return f"its inner axis is no multiple of {tiling.MATVEC_CHUNK}"
    if not tiling.fits_matvec(sizes, flat.machine):
        return "those do not fit in shared memory"
    if not _has_vectors(right, sizes, 1, 8, [tma.K]):
        return "its matrix has no aligned rows along the inner axis, as `w` has in `x @ transpose(w)`"
    return None


def _computes_matrix(flat: Flattener, right: Ref, sizes: Matmul) -> bool:
    """One row uses each element once, so plain sums can cast, scale or look up its matrix without storing it.

    That holds for the matrix's first product. If there are more, it is stored once for all.
    """
    if sizes.m > 1 or right.op.kind not in _COMPUTED or (key := ("matrix", right.op)) in flat.shared:
        return False
    flat.shared[key] = right
    return True


def _distances(operand: Ref, sizes: Matmul, side: int) -> tuple[int, int]:
    """In memory, from the first element to its neighbours in the next line and along k."""
    first, *others = (
        tma.operand_index(operand.views, sizes, side, ZERO, ZERO + line, ZERO + k).constant
        for line, k in ((0, 0), (1, 0), (0, 1))
    )
    return others[0] - first, others[1] - first


def _for_tma(flat: Flattener, operands: list[Ref], sizes: Matmul) -> list[Ref] | None:
    """The operands, with a copy in place of each that TMA cannot read. None if copying would not pay."""
    itemsize = DTYPES[operands[0].op.dtype].itemsize
    maps = [tma.operand_map(_views_in_memory(x), sizes, side, itemsize) for side, x in enumerate(operands)]
    for side, (x, reason) in enumerate(zip(operands, maps, strict=True)):
        # A copy of overlapping windows or of a broadcast would also take more memory than the operand.
        is_expanded = x.op.size < _batches(x, sizes, side) * sizes.lines(side) * sizes.k
        if isinstance(reason, str) and (is_expanded or sizes.lines(1 - side) < _USES_WORTH_A_COPY):
            flat.note(f"The product misses wgmma, since its {SIDES[side]} operand {reason}.")
            return None
    operands = operands.copy()
    for side, reason in enumerate(maps):
        if isinstance(reason, str):
            flat.note(f"The product first copies its {SIDES[side]} operand, which {reason}.")
            operands[side] = _copied(flat, operands[side], sizes, side)
        _pin(flat, operands[side])
    return operands


def _batches(operand: Ref, sizes: Matmul, side: int) -> int:
    """1 if the whole batch shares one matrix."""
    extents = sizes.batch, sizes.lines(side), sizes.k
    found = tma.factors(lambda *place: tma.operand_index(operand.views, sizes, side, *place), extents)
    return 1 if found and not any(part.stride for part in found[0] if part.axis == tma.BATCH) else sizes.batch


def _copied(flat: Flattener, operand: Ref, sizes: Matmul, side: int) -> Ref:
    """A dense copy with padded rows. It keeps the contiguous axis, unless wgmma needs that to be k."""
    dtype, batches = operand.op.dtype, _batches(operand, sizes, side)
    rows, columns = (sizes.k, sizes.n) if side else (sizes.m, sizes.k)
    is_k_major = dtype == "f32" or _distances(operand, sizes, side)[0] != 1
    order = -1 if is_k_major == bool(side) else 1
    (outer, _), (inner, _) = axes = [(rows, columns), (columns, 1)][::order]
    pitch = inner + -inner % (tma.LINE_BYTES // DTYPES[dtype].itemsize)
    source, size = flat.viewed(operand, [(batches, rows * columns), *axes]), batches * outer * pitch
    # Products share a copy, as those of q, k and v do. But a copy of every weight would stay from batch to batch.
    if (key := ("copy", source, inner, size)) not in flat.shared or operand.op.kind == "argument":
        padded = source
        if pitch > inner and _distances(operand, sizes, side)[0] == 1 and is_k_major:
            # Padding it as it lies leaves a plain transpose, for which there is a kernel.
            lying = flat.viewed(source, [(batches, outer * inner), (inner, 1), (outer, inner)])
            longer = flat.add("pad", [lying], dtype, size, Padding(inner * outer, pitch * outer, 0))
            padded = flat.viewed(longer, [(batches, outer * pitch), (outer, 1), (pitch, outer)])
        elif pitch > inner:
            padded = flat.add("pad", [source], dtype, size, Padding(inner, pitch, 0))
        flat.shared[key] = flat.copy(padded, size)
    axes = [(outer, pitch), (inner, 1)][::order]
    return flat.viewed(flat.shared[key], [(sizes.batch, outer * pitch if batches > 1 else 0), *axes])


def _without_tensor_cores(flat: Flattener, node: Node, sizes: Matmul) -> Ref:
    """A product with a vector is bound by memory, so it may as well be exact."""
    batch, m, n, k, *_ = sizes
    side = int(n > m)  # of the matrix, which neighbouring threads must read at neighbouring addresses
    is_k_last = m == n or _distances(flat[node.inputs[side]], sizes, side)[0] != 1
    axes = [(m, k, 0), (n, 0, 1)]  # each with its strides in the left and the right operand
    axes.insert(2 if is_k_last else 0, (k, 1, n))
    axes.insert(0, (batch, m * k, k * n))
    a, b, *masks = (
        flat.viewed(flat[x], [(axis[0], axis[1 + at % 2]) for axis in axes]) for at, x in enumerate(node.inputs)
    )
    dtype, size = node.dtype if k == 1 else "f32", node.size * k
    terms = flat.map("multiply", [a, b], dtype, size)
    for mask in masks:
        terms = flat.map("where", [mask, terms, flat.constant(0, dtype, size)], dtype, size)
    shape = [axis[0] for axis in axes]
    return terms if k == 1 else flat.reduce(terms, shape, [3 if is_k_last else 1], "sum", node.dtype)
