"""A matmul of any shape and layout with `mma.sync`, or exactly with `fma`.

Operands come through a pipeline of `cp.async` stages. The epilogue passes the accumulators through shared memory. There
it adds up the warps that split k, and gathers whole rows for the operations that are fused after the matmul.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu import tiling, tma
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index, lanes, variable
from ricci.lang.gpu.kernels import arithmetic, fragments, members
from ricci.lang.gpu.kernels.emitter import Emitter
from ricci.lang.gpu.kernels.fragments import LEFT, RIGHT, SLICE_BYTES, SharedTile
from ricci.lang.gpu.kernels.members import WARP, Row, RowThreads
from ricci.lang.gpu.kernels.scope import Scope, Values, vector
from ricci.lang.gpu.operations import Matmul, Op
from ricci.lang.gpu.plan import WIDEST_ACCESS
from ricci.lang.gpu.storage import Buffer, Place, Storage
from ricci.lang.gpu.tiling import ceil_div
from ricci.ptx.builder import Register

_PADDING = 8  # elements added to a row in shared memory, against bank conflicts
_MAX_CHUNKS = 4  # that a thread works on at once in the epilogue

Accumulators = list[list[list[Register]]]  # one `fragments.zeros` for each 16 rows


class Operand(NamedTuple):
    storage: Storage
    matmul: Op
    side: int  # 0 for the left

    @property
    def lines(self) -> int:
        sizes: Matmul = self.matmul.attributes.sizes
        return sizes.lines(self.side)

    @property
    def place(self) -> Place:
        ref = self.matmul.inputs[self.side]
        buffer, views = self.storage.places[ref.op]
        return Place(buffer, ref.views + views)

    def locate(self, batch: Index, line: Index, k: Index) -> tuple[Buffer, Index]:
        buffer, views = self.place
        return buffer, tma.operand_index(views, self.matmul.attributes.sizes, self.side, batch, line, k)

    def widest(self) -> tuple[int, bool]:
        """The most elements that one copy can move, and whether they lie along k."""
        sizes, choices = self.matmul.attributes.sizes, []
        for is_k_major in (True, False):
            extents = [self.lines, sizes.k]
            for width in (w for w in (8, 4, 2, 1) if extents[is_k_major] % w == 0):
                place = [variable(extent) for extent in extents]
                place[is_k_major] = variable(extents[is_k_major] // width) * width + lanes(width)
                index = self.locate(variable(sizes.batch), *place)[1]
                if index.run == width and width * DTYPES[self.matmul.inputs[0].op.dtype].itemsize <= WIDEST_ACCESS:
                    # Even copies of one element coalesce better along the contiguous axis.
                    ones = (ZERO, ZERO + 1) if is_k_major else (ZERO + 1, ZERO)
                    distance = self.locate(ZERO, *ones)[1].constant - self.locate(ZERO, ZERO, ZERO)[1].constant
                    choices.append((width, distance == 1, is_k_major))
        width, _, is_k_major = max(choices)
        return width, is_k_major


class MmaMatmul(Emitter):
    threads = tiling.WARPS * WARP

    def __init__(self, group: Group, storage: Storage) -> None:
        assert group.anchor
        self.op, self.dtype = group.anchor, group.anchor.inputs[0].op.dtype
        chosen: tiling.Tiling = self.op.attributes
        tile = chosen.row_tile if group.columns else chosen.tile
        assert tile
        self.sizes, self.tile, self.stages = chosen.sizes, tile, tile.stages
        self.blocks = tiling.blocks_of(self.sizes, tile.rows, tile.columns)
        self.itemsize, self.step = DTYPES[self.dtype].itemsize, tile.step(self.dtype)
        self.steps = ceil_div(self.sizes.k_per_split, self.step)
        self.operands = [Operand(storage, self.op, side) for side in range(2)]

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        sizes, tile, code = self.sizes, self.tile, scope.code
        tiles_n, tiles_m = ceil_div(sizes.pitch, tile.columns), ceil_div(sizes.m, tile.rows)
        self.scope, self.thread, self.partial = scope, thread, block // (tiles_n * tiles_m)
        self.corner = block // tiles_n % tiles_m * tile.rows, block % tiles_n * tile.columns
        warp = thread // WARP
        self.extents = tile.rows // tile.warps_m, tile.columns // tile.warps_n  # of a warp's tile
        self.lines = warp // tile.warps_n % tile.warps_m * self.extents[0], warp % tile.warps_n * self.extents[1]
        self.warp_k = warp // (tile.warps_m * tile.warps_n)
        self.layouts = [operand.widest() for operand in self.operands]

        scope.reserve(self.stage(ZERO + min(self.stages, self.steps))[0].start.constant)  # to where the ring ends
        scope.comment_source(self.op)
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
        for lines, (_, is_k_major) in zip(self.tile[:2], self.layouts, strict=True):
            pitch = self.step + WIDEST_ACCESS // self.itemsize if is_k_major else lines + _PADDING
            shapes.append((pitch, is_k_major, pitch * (lines if is_k_major else self.step) * self.itemsize))
        nbytes = shapes[0][2] + shapes[1][2]
        starts = slot * nbytes, slot * nbytes + shapes[0][2]
        return [
            SharedTile(start, shape[0], self.itemsize, shape[1]) for start, shape in zip(starts, shapes, strict=True)
        ]

    def fetch(self, step: Index, slot: Index) -> None:
        """Starts the copies for one step. Rows and columns past the end are clamped, and k is padded with zeros."""
        scope, code, sizes = self.scope, self.scope.code, self.sizes
        first = self.partial // sizes.batch * sizes.k_per_split + step * self.step
        for side, (operand, shared) in enumerate(zip(self.operands, self.stage(slot), strict=True)):
            (width, is_k_major), lines = self.layouts[side], self.tile[side]
            inner, chunks = (self.step if is_k_major else lines) // width, lines * self.step // width
            for start in range(0, chunks, self.threads):
                chunk = self.thread + start
                place = chunk // inner, chunk % inner * width + lanes(width)
                line, k = place if is_k_major else place[::-1]
                source = (self.corner[side] + line).clamped(operand.lines), (first + k).clamped(sizes.k)
                buffer, index = operand.locate(self.partial % sizes.batch, *source)
                addresses = (
                    shared.address(scope, line.at(0), k.at(0)),
                    scope.access(buffer, index.at(0), self.dtype, width),
                )
                has_work, is_inside = scope.is_below(chunk, chunks), scope.is_below(first + k.at(0), sizes.k)
                nbytes = width * self.itemsize
                if nbytes > 2:
                    size = [code.compute("selp.u32", nbytes, 0, is_inside)] if is_inside else []
                    level = "cg" if nbytes == WIDEST_ACCESS else "ca"
                    code.emit(f"cp.async.{level}.shared.global", *addresses, nbytes, *size, when=has_work)
                else:  # too few for cp.async
                    bits = code.constant("u32", 0)
                    code.emit(
                        f"{scope.load_opcode(buffer)}.u16", bits, addresses[1], when=scope.both(has_work, is_inside)
                    )
                    code.emit("st.shared.u16", addresses[0], bits, when=has_work)

    def multiply(self, sums: Accumulators, stage: list[SharedTile]) -> None:
        scope, k_per_warp = self.scope, self.step // self.tile.warps_k
        for k in (self.warp_k * k_per_warp + start for start in range(0, k_per_warp, SLICE_BYTES // self.itemsize)):
            left, right = (
                [tile.fragment(scope, self.thread % WARP, line + start, k, order) for start in range(0, extent, 16)]
                for tile, line, extent, order in zip(stage, self.lines, self.extents, (LEFT, RIGHT), strict=True)
            )
            for piece in left + right if self.dtype == "f32" else ():
                piece[:] = [arithmetic.to_tf32(scope.code, x, scope.machine.generation) for x in piece]
            for accumulators, a in zip(sums, left, strict=True):
                for at, fragment in enumerate(accumulators):
                    fragments.multiply(scope.code, fragment, a, right[at // 2][at % 2 * 2 :][:2], self.dtype)

    def multiply_exactly(self, sums: Accumulators, stage: list[SharedTile]) -> None:
        scope, lane, k_per_warp = self.scope, self.thread % WARP, self.step // self.tile.warps_k
        rows = [self.lines[0] + lane // 4 + start for start in range(0, self.extents[0], 8)]
        columns = [self.lines[1] + lane % 4 * 2 + start + n for start in range(0, self.extents[1], 8) for n in range(2)]
        with scope.repeat(k_per_warp // 2) as iteration:
            for k in (self.warp_k * k_per_warp + iteration * 2 + n for n in range(2)):
                left, right = (
                    [scope.code.compute("ld.shared.f32", tile.address(scope, line, k)) for line in lines]
                    for tile, lines in zip(stage, (rows, columns), strict=True)
                )
                for i, a in enumerate(left):
                    for j, b in enumerate(right):
                        total = sums[i // 2][j // 2][i % 2 * 2 + j % 2]
                        scope.code.emit("fma.rn.f32", total, a, b, total)

    def finish(self, sums: Accumulators) -> None:
        scope, tile, sizes = self.scope, self.tile, self.sizes
        staging = SharedTile(ZERO, tile.columns + _PADDING, 4, True)
        scope.shared_bytes = max(scope.shared_bytes, tile.warps_k * tile.rows * staging.pitch * 4)
        for at, accumulators in enumerate(sums):
            store_accumulators(
                scope,
                staging,
                accumulators,
                self.thread % WARP,
                self.warp_k * tile.rows + self.lines[0] + 16 * at,
                self.lines[1],
            )
        width = members.vector_width(scope.group, sizes.pitch)
        width = min(width, tile.rows * tile.columns // self.threads)
        row_threads = min(tile.columns // width, WARP)
        chunks = [self.thread % row_threads + first for first in range(0, tile.columns // width, row_threads)]
        at_once = self.threads // row_threads
        passes = tile.rows // at_once
        together = min(passes, max(_MAX_CHUNKS // len(chunks), 1))

        def rows_at(iteration: Index) -> list[tuple[Index, Row]]:
            top, left = self.corner
            places = ((iteration * together + n) * at_once + self.thread // row_threads for n in range(together))
            return [(row, row_of(scope, self.partial, top + row, left, chunks, width)) for row in places]

        prefetch: members.Prefetch | None = None

        def run_members() -> None:
            with scope.repeat(passes // together) as iteration:
                rows = rows_at(iteration)
                if prefetch:
                    prefetch.advance(iteration, [row for _, row in rows])
                for row, (_, parts) in rows:
                    for part, chunk in zip(parts, chunks, strict=True):
                        k_parts = [row + warp_k * tile.rows for warp_k in range(tile.warps_k)]
                        part.values[self.op] = load_sums(scope, staging, k_parts, chunk * width, width)
                members.run(scope, [row for _, row in rows], RowThreads(self.thread, row_threads))

        if may_need_recomputing(scope):
            if passes == together:  # load early, to overlap the barrier; ptxas moves no load across a branch
                members.preload(scope, [row for _, row in rows_at(ZERO)])
            else:
                with scope.branch():
                    prefetch = members.Prefetch(scope, passes // together, lambda at: [row for _, row in rows_at(at)])
            with scope.exit_if_finite([x for accumulators in sums for fragment in accumulators for x in fragment]):
                run_members()
            self.recompute_non_finite(staging)
        else:
            scope.code.emit("bar.sync", 0)
        run_members()

    def recompute_non_finite(self, staging: SharedTile) -> None:
        scope, tile = self.scope, self.tile
        with scope.repeat(tile.rows * tile.columns // self.threads) as iteration:
            position = iteration * self.threads + self.thread
            row, column = position // tile.columns, position % tile.columns
            k_parts = [staging.address(scope, row + warp_k * tile.rows, column) for warp_k in range(tile.warps_k)]
            probe = scope.code.constant("f32", 0)
            for address in k_parts:
                scope.code.emit("fma.rn.f32", probe, scope.code.compute("ld.shared.f32", address), 0.0, probe)
            with recomputed(scope, probe, self.partial, self.corner[0] + row, self.corner[1] + column) as total:
                for warp_k, address in enumerate(k_parts):
                    scope.code.emit("st.shared.f32", address, 0.0 if warp_k else total)
        scope.code.emit("bar.sync", 0)


def may_need_recomputing(scope: Scope) -> bool:
    """The tensor cores cannot leave masked terms out, and an f32 may overflow when it is rounded for them."""
    assert scope.group.anchor
    left, _, *masks = scope.group.anchor.inputs
    return bool(masks) or (left.op.dtype == "f32" and scope.machine.tf32)


@contextlib.contextmanager
def recomputed(scope: Scope, rough: Register, partial: Index, row: Index, column: Index) -> Iterator[Register]:
    """Unless `rough` is finite, computes that element of the result with `fma`, and runs the enclosed code."""
    code, op = scope.code, scope.group.anchor
    assert op
    batches, rows, columns, k, _, k_per_split, _ = op.attributes.sizes
    is_inside = scope.both(scope.is_below(row, rows), scope.is_below(column, columns))
    with scope.when(scope.both(code.compute("not.pred", arithmetic.is_finite(code, rough)), is_inside)):
        first, batch, total = partial // batches * k_per_split, partial % batches, code.constant("f32", 0)
        stop = code.compute("min.u32", scope.number(first + k_per_split), k)
        with scope.branch(), code.for_("u32", scope.number(first), stop) as counter:
            at = scope.variable(counter, k)
            places = (
                (batch * rows + row.clamped(rows)) * k + at,
                (batch * k + at) * columns + column.clamped(columns),
            )
            a, b, *masks = (scope.read(ref, places[side % 2])[0] for side, ref in enumerate(op.inputs))
            code.emit("fma.rn.f32", total, a, b, total, when=scope.both(*masks) if masks else None)
            code.emit("mov.u32", counter, stop, when=code.compute("setp.nan.f32", total, total))  # NaN is final
        yield total


def row_of(scope: Scope, partial: Index, row: Index, column: Index, chunks: list[Index], width: int) -> Row:
    """The given chunks of one row of the result. Each has `width` elements, and they are counted from `column`."""
    assert scope.group.anchor
    sizes: Matmul = scope.group.anchor.attributes.sizes
    whole = members.chunk_at(scope, row, sizes.m, 1, partial * sizes.m)
    start, count = whole.index * sizes.pitch, sizes.pitch // width
    return Row(
        whole, [members.chunk_at(scope, column // width + n, count, width, start, whole.is_inside) for n in chunks]
    )


def store_accumulators(
    scope: Scope, staging: SharedTile, accumulators: list[list[Register]], lane: Index, row: Index, column: Index
) -> None:
    for at, fragment in enumerate(accumulators):
        for half in range(2):
            address = staging.address(scope, row + lane // 4 + 8 * half, column + lane % 4 * 2 + 8 * at)
            scope.code.emit("st.shared.v2.f32", address, fragment[2 * half :][:2])


def load_sums(scope: Scope, staging: SharedTile, rows: list[Index], column: Index, width: int) -> Values:
    """The sum of those rows of `staging`, rounded to the matmul's dtype."""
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
