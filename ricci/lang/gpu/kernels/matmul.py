"""A matrix product of any shape and layout with `mma.sync`, or exactly with `fma`.

Operands come through a ring of `cp.async` stages. The sums go back through shared memory, where the warps that split
the depth are added up, and where whole rows come together for the members that follow.
"""

from __future__ import annotations

from typing import NamedTuple

from ricci.lang.gpu import tiling
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index, lanes, through, variable
from ricci.lang.gpu.kernels import arithmetic, fragments, members
from ricci.lang.gpu.kernels.body import Body
from ricci.lang.gpu.kernels.fragments import LEFT, RIGHT, SLICE_BYTES, SharedTile
from ricci.lang.gpu.kernels.members import WARP, Row, Team
from ricci.lang.gpu.kernels.scope import WIDEST_ACCESS, Scope, Values, vector
from ricci.lang.gpu.operations import ITEM_BYTES, Op, Product
from ricci.lang.gpu.storage import Buffer, Storage
from ricci.lang.gpu.tiling import ceiling
from ricci.ptx.builder import Address, Register

_PADDING = 8  # elements, which spread a tile's columns over the banks
_MOST_SPOTS = 4  # that a thread works on at once

Sums = list[list[list[Register]]]  # by 16 rows, and then as in `fragments.zeros`


class Operand(NamedTuple):
    storage: Storage
    matmul: Op
    side: int  # 0 for the left

    @property
    def lines(self) -> int:
        product: Product = self.matmul.details[0]
        return product.columns if self.side else product.rows

    def locate(self, batch: Index, line: Index, depth: Index) -> tuple[Buffer, Index]:
        ref, length = self.matmul.inputs[self.side], self.matmul.details[0].depth
        inside = depth * self.lines + line if self.side else line * length + depth
        buffer, views = self.storage.places[ref.op]
        return buffer, through(ref.views + views, batch * (self.lines * length) + inside)

    def widest(self) -> tuple[int, bool]:
        """The most elements that one copy can move, and whether they lie along the depth."""
        product, choices = self.matmul.details[0], []
        for is_along_depth in (True, False):
            extents = [self.lines, product.depth]
            for width in (w for w in (8, 4, 2, 1) if extents[is_along_depth] % w == 0):
                place = [variable(extent) for extent in extents]
                place[is_along_depth] = variable(extents[is_along_depth] // width) * width + lanes(width)
                index = self.locate(variable(product.batch), *place)[1]
                if index.run == width and width * ITEM_BYTES[self.matmul.inputs[0].op.dtype] <= WIDEST_ACCESS:
                    # Single elements are still best taken in the direction that they lie.
                    ones = (ZERO, ZERO + 1) if is_along_depth else (ZERO + 1, ZERO)
                    distance = self.locate(ZERO, *ones)[1].constant - self.locate(ZERO, ZERO, ZERO)[1].constant
                    choices.append((width, distance == 1, is_along_depth))
        width, _, is_along_depth = max(choices)
        return width, is_along_depth


class Matmul(Body):
    threads = tiling.WARPS * WARP

    def __init__(self, group: Group, storage: Storage) -> None:
        assert group.anchor
        self.op, machine = group.anchor, storage.fusion.machine
        self.product: Product = self.op.details[0]
        self.dtype = self.op.inputs[0].op.dtype
        self.tile = tiling.best_tile(self.product, self.dtype, machine, bool(group.columns))
        self.blocks = tiling.blocks_of(self.product, self.tile.rows, self.tile.columns)
        self.itemsize, self.step = ITEM_BYTES[self.dtype], self.tile.step(self.dtype)
        self.steps = ceiling(self.product.share, self.step)
        assert self.product.splits == 1 or self.product.share % self.step == 0
        self.stages = min(self.tile.stages(self.dtype, machine, self.blocks), self.steps + 1)
        self.operands = [Operand(storage, self.op, side) for side in range(2)]

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        product, tile, code = self.product, self.tile, scope.code
        across, down = ceiling(product.columns, tile.columns), ceiling(product.rows, tile.rows)
        self.scope, self.thread, self.slab = scope, thread, block // (across * down)
        self.corner = block // across % down * tile.rows, block % across * tile.columns
        warp = thread // WARP
        self.extents = tile.rows // tile.down, tile.columns // tile.across  # of a warp's part
        self.lines = warp // tile.across % tile.down * self.extents[0], warp % tile.across * self.extents[1]
        self.layer = warp // (tile.down * tile.across)
        self.layouts = [operand.widest() for operand in self.operands]

        scope.reserve(self.stage(ZERO + min(self.stages, self.steps))[0].start.constant)  # to where the ring ends
        scope.mention(self.op)
        sums = [fragments.zeros(code, self.extents[1]) for _ in range(0, self.extents[0], 16)]
        ahead = self.stages - 1
        with scope.repeat(ahead) as step:
            self.fetch(step, step)
            code.emit("cp.async.commit_group")
        with scope.repeat(self.steps) as step:
            code.emit("cp.async.wait_group", ahead - 1)
            code.emit("bar.sync", 0)
            if self.steps > ahead:
                with scope.when(scope.is_below(step + ahead, self.steps)):
                    self.fetch(scope.variable(scope.register(step + ahead), self.steps), (step + ahead) % self.stages)
            code.emit("cp.async.commit_group")
            is_exact = self.dtype == "f32" and not scope.machine.tf32
            (self.multiply_exactly if is_exact else self.multiply)(sums, self.stage(step % self.stages))
        code.emit("bar.sync", 0)
        self.finish(sums)

    def stage(self, slot: Index) -> list[SharedTile]:
        shapes = []
        for lines, (_, is_along_depth) in zip(self.tile[:2], self.layouts, strict=True):
            pitch = self.step + WIDEST_ACCESS // self.itemsize if is_along_depth else lines + _PADDING
            shapes.append((pitch, is_along_depth, pitch * (lines if is_along_depth else self.step) * self.itemsize))
        nbytes = shapes[0][2] + shapes[1][2]
        starts = slot * nbytes, slot * nbytes + shapes[0][2]
        return [
            SharedTile(start, shape[0], self.itemsize, shape[1]) for start, shape in zip(starts, shapes, strict=True)
        ]

    def fetch(self, step: Index, slot: Index) -> None:
        """Lines past the end repeat others, and the depth past its end is zeros."""
        scope, code, product = self.scope, self.scope.code, self.product
        first = self.slab // product.batch * product.share + step * self.step
        for side, (operand, shared) in enumerate(zip(self.operands, self.stage(slot), strict=True)):
            (width, is_along_depth), lines = self.layouts[side], self.tile[side]
            inner, chunks = (self.step if is_along_depth else lines) // width, lines * self.step // width
            for start in range(0, chunks, self.threads):
                chunk = self.thread + start
                place = chunk // inner, chunk % inner * width + lanes(width)
                line, depth = place if is_along_depth else place[::-1]
                source = (self.corner[side] + line).clamped(operand.lines), (first + depth).clamped(product.depth)
                buffer, index = operand.locate(self.slab % product.batch, *source)
                addresses = (
                    shared.address(scope, line.at(0), depth.at(0)),
                    scope.access(buffer, index.at(0), self.dtype, width),
                )
                has_work, is_inside = scope.is_below(chunk, chunks), scope.is_below(first + depth.at(0), product.depth)
                nbytes = width * self.itemsize
                if nbytes > 2:
                    size = [code.compute("selp.u32", nbytes, 0, is_inside)] if is_inside else []
                    level = "cg" if nbytes == WIDEST_ACCESS else "ca"
                    code.emit(f"cp.async.{level}.shared.global", *addresses, nbytes, *size, when=has_work)
                else:  # too few for cp.async
                    bits = code.constant("u32", 0)
                    code.emit("ld.global.nc.u16", bits, addresses[1], when=scope.both(has_work, is_inside))
                    code.emit("st.shared.u16", addresses[0], bits, when=has_work)

    def multiply(self, sums: Sums, stage: list[SharedTile]) -> None:
        scope, share = self.scope, self.step // self.tile.deep
        for depth in (self.layer * share + start for start in range(0, share, SLICE_BYTES // self.itemsize)):
            left, right = (
                [tile.fragment(scope, self.thread % WARP, line + start, depth, order) for start in range(0, extent, 16)]
                for tile, line, extent, order in zip(stage, self.lines, self.extents, (LEFT, RIGHT), strict=True)
            )
            for piece in left + right if self.dtype == "f32" else ():
                piece[:] = [arithmetic.to_tf32(scope.code, x, scope.machine.generation) for x in piece]
            for band, a in zip(sums, left, strict=True):
                for at, patch in enumerate(band):
                    fragments.multiply(scope.code, patch, a, right[at // 2][at % 2 * 2 :][:2], self.itemsize)

    def multiply_exactly(self, sums: Sums, stage: list[SharedTile]) -> None:
        scope, lane, share = self.scope, self.thread % WARP, self.step // self.tile.deep
        rows = [self.lines[0] + lane // 4 + start for start in range(0, self.extents[0], 8)]
        columns = [self.lines[1] + lane % 4 * 2 + start + n for start in range(0, self.extents[1], 8) for n in range(2)]
        with scope.repeat(share // 2) as turn:
            for depth in (self.layer * share + turn * 2 + n for n in range(2)):
                left, right = (
                    [scope.code.compute("ld.shared.f32", tile.address(scope, line, depth)) for line in lines]
                    for tile, lines in zip(stage, (rows, columns), strict=True)
                )
                for i, a in enumerate(left):
                    for j, b in enumerate(right):
                        total = sums[i // 2][j // 2][i % 2 * 2 + j % 2]
                        scope.code.emit("fma.rn.f32", total, a, b, total)

    def finish(self, sums: Sums) -> None:
        scope, tile, product = self.scope, self.tile, self.product
        staging = SharedTile(ZERO, tile.columns + _PADDING, 4, True)
        scope.shared_bytes = max(scope.shared_bytes, tile.deep * tile.rows * staging.pitch * 4)
        for at, band in enumerate(sums):
            put(
                scope,
                staging,
                band,
                self.thread % WARP,
                self.layer * tile.rows + self.lines[0] + 16 * at,
                self.lines[1],
            )
        width = members.vector_width(scope.group, product.columns)
        width = min(width, tile.rows * tile.columns // self.threads)
        team = min(tile.columns // width, WARP)
        chunks = [self.thread % team + first for first in range(0, tile.columns // width, team)]
        at_once = self.threads // team
        passes = tile.rows // at_once
        together = min(passes, max(_MOST_SPOTS // len(chunks), 1))

        def rows_at(turn: Index) -> list[tuple[Index, Row]]:
            top, left = self.corner
            places = ((turn * together + n) * at_once + self.thread // team for n in range(together))
            return [(row, row_of(scope, self.slab, top + row, left, chunks, width)) for row in places]

        def run_members() -> None:
            with scope.repeat(passes // together) as turn:
                rows = rows_at(turn)
                for row, (_, parts) in rows:
                    for part, chunk in zip(parts, chunks, strict=True):
                        layers = [row + layer * tile.rows for layer in range(tile.deep)]
                        part.values[self.op] = take(scope, staging, layers, chunk * width, width)
                members.run(scope, [row for _, row in rows], Team(self.thread, team))

        if self.op.inputs[2:] or (self.dtype == "f32" and scope.machine.tf32):
            if passes == together:  # ptxas moves no load across the branch, where it would overlap the barrier
                members.preload(scope, [row for _, row in rows_at(ZERO)])
            with scope.usual_ending([x for band in sums for patch in band for x in patch]):
                run_members()
            self.mend_all(staging)
        else:
            scope.code.emit("bar.sync", 0)
        run_members()

    def mend_all(self, staging: SharedTile) -> None:
        scope, tile = self.scope, self.tile
        with scope.repeat(tile.rows * tile.columns // self.threads) as turn:
            position = turn * self.threads + self.thread
            row, column = position // tile.columns, position % tile.columns
            layers = [staging.address(scope, row + layer * tile.rows, column) for layer in range(tile.deep)]
            mend(scope, layers, self.slab, self.corner[0] + row, self.corner[1] + column)
        scope.code.emit("bar.sync", 0)


def mend(scope: Scope, layers: list[Address], slab: Index, row: Index, column: Index) -> None:
    """Works an element out again, term by term, unless its parts in shared memory are finite.

    The tensor cores cannot leave masked terms out, and an operand may have overflowed when it was rounded for them.
    """
    code, op = scope.code, scope.group.anchor
    assert op
    batches, rows, columns, depth, _, share = op.details[0]
    probe = code.constant("f32", 0)
    for address in layers:
        code.emit("fma.rn.f32", probe, code.compute("ld.shared.f32", address), 0.0, probe)
    is_inside = scope.both(scope.is_below(row, rows), scope.is_below(column, columns))
    with scope.when(scope.both(code.compute("setp.nan.f32", probe, probe), is_inside)):
        first, batch, total = slab // batches * share, slab % batches, code.constant("f32", 0)
        stop = code.compute("min.u32", scope.number(first + share), depth)
        with scope.branch(), code.for_("u32", scope.number(first), stop) as counter:
            at = scope.variable(counter, depth)
            places = (
                (batch * rows + row.clamped(rows)) * depth + at,
                (batch * depth + at) * columns + column.clamped(columns),
            )
            a, b, *masks = (scope.read(ref, places[side % 2])[0] for side, ref in enumerate(op.inputs))
            code.emit("fma.rn.f32", total, a, b, total, when=scope.both(*masks) if masks else None)
            code.emit("mov.u32", counter, stop, when=code.compute("setp.nan.f32", total, total))  # it will stay so
        for layer, address in enumerate(layers):
            code.emit("st.shared.f32", address, 0.0 if layer else total)


def row_of(scope: Scope, slab: Index, row: Index, column: Index, chunks: list[Index], width: int) -> Row:
    """Runs of `width` elements of the product, counted from that column."""
    assert scope.group.anchor
    product: Product = scope.group.anchor.details[0]
    whole = members.spot(scope, row, product.rows, 1, slab * product.rows)
    start, count = whole.index * product.columns, product.columns // width
    return Row(whole, [members.spot(scope, column // width + n, count, width, start, whole.is_inside) for n in chunks])


def put(scope: Scope, staging: SharedTile, band: list[list[Register]], lane: Index, row: Index, column: Index) -> None:
    for at, patch in enumerate(band):
        for half in range(2):
            address = staging.address(scope, row + lane // 4 + 8 * half, column + lane % 4 * 2 + 8 * at)
            scope.code.emit("st.shared.v2.f32", address, patch[2 * half :][:2])


def take(scope: Scope, staging: SharedTile, rows: list[Index], column: Index, width: int) -> Values:
    """The sum of those rows, as the product's dtype has it."""
    assert scope.group.anchor
    code, count, totals = scope.code, min(width, 4), list[Register]()
    for row in rows:
        values = [code.register("f32") for _ in range(width)]
        for lane in range(0, width, count):
            code.emit(
                f"ld.shared{vector(count)}.f32", values[lane:][:count], staging.address(scope, row, column + lane)
            )
        totals = [code.compute("add.rn.f32", *pair) for pair in zip(totals, values, strict=False)] or values
    return scope.rounded(totals, scope.group.anchor.dtype)
