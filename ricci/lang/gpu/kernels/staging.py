"""The tile of shared memory through which a wgmma kernel hands its sums to the warps that run the epilogue."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu.indices import ZERO, Index
from ricci.lang.gpu.kernels import arithmetic, matmul, members
from ricci.lang.gpu.kernels.fragments import SharedTile
from ricci.lang.gpu.kernels.members import WARP, Row, RowThreads
from ricci.lang.gpu.kernels.scope import Scope, Values, vector
from ricci.lang.gpu.plan import WIDEST_ACCESS
from ricci.lang.gpu.tiling import ceil_div
from ricci.ptx.builder import Register

_AT_ONCE = 8192  # elements, shared among the epilogue's threads, that are worked on together
_LINE = 128  # bytes that one prefetch brings
_MAX_CHUNKS = 8  # of one thread at once
_MAX_PREFETCHED = 48 << 10  # bytes for each SM; more would push the operands out of L2

Corner = tuple[Index, Index, Index]  # the split and batch, the first row and the first column


class Staging:
    """Holds the sums in the product's own dtype. A tile whose rows exceed `row_bytes` passes in several rounds."""

    start: int  # in shared memory

    def __init__(self, dtype: str, rows: int, columns: int, row_bytes: int) -> None:
        self.dtype, self.rows, self.itemsize = dtype, rows, DTYPES[dtype].itemsize
        self.columns = max(n for n in range(16, row_bytes // self.itemsize + 1, 16) if columns % n == 0)
        self.pitch = self.columns + WIDEST_ACCESS // self.itemsize  # padded against bank conflicts
        self.nbytes = rows * self.pitch * self.itemsize

    @property
    def tile(self) -> SharedTile:
        return SharedTile(ZERO + self.start, self.pitch, self.itemsize, True)

    def store(self, scope: Scope, sums: list[list[Register]], thread: Index) -> None:
        """Each warp stores its 16 rows."""
        lane, row = thread % WARP, thread // WARP * 16
        if self.dtype == "f32":
            matmul.store_accumulators(scope, self.tile, sums, lane, row, ZERO)
            return
        for at in range(0, len(sums), 2):
            eight = sums[at] + sums[at + 1]
            pairs = [arithmetic.packed(scope.code, self.dtype, eight[n + 1], eight[n]) for n in range(0, 8, 2)]
            address = self.tile.address(scope, row + lane % 16, lane // 16 * 8 + 8 * at)
            scope.code.emit("stmatrix.sync.aligned.m8n8.x4.shared.b16", address, pairs)

    def load(self, scope: Scope, row: Index, column: Index, width: int) -> Values:
        code = scope.code
        if self.dtype == "f32":
            return matmul.load_sums(scope, self.tile, [row], column, width)
        pairs, address = [code.register("b32") for _ in range(0, width, 2)], self.tile.address(scope, row, column)
        code.emit(f"ld.shared{vector(len(pairs))}.{'b32' if width > 1 else 'u16'}", pairs, address)
        return [x for pair in pairs for x in arithmetic.unpacked(code, pair, self.dtype, min(width, 2))]

    def width(self, scope: Scope) -> int:
        assert scope.group.anchor
        return members.vector_width(scope.group, scope.group.anchor.attributes.sizes.pitch)

    @contextlib.contextmanager
    def each_chunk(self, scope: Scope, thread: Index) -> Iterator[tuple[list[Index], Index]]:
        """Loops over this thread's share of the tile. Yields a few rows, and the number of a vector in them."""
        width, threads = self.width(scope), thread.upper_bound + 1
        together = min(_AT_ONCE // (1 << (threads - 1).bit_length()) // width, _MAX_CHUNKS)
        if sum(op in scope.storage.places for op in scope.group.members) > 2:  # such as Adam's, which would spill
            together //= 2
        across, down = self.columns // width, self.rows // together
        with scope.branch(), scope.code.for_("u32", scope.number(thread), down * across, threads) as counter:
            chunk = scope.variable(counter, down * across)
            yield [chunk // across + first for first in range(0, self.rows, down)], chunk % across

    def rows_of(self, scope: Scope, corner: Corner, rows: list[Index], chunk: Index) -> list[Row]:
        return [matmul.row_of(scope, corner[0], corner[1] + row, corner[2], [chunk], self.width(scope)) for row in rows]

    def prefetch(self, scope: Scope, thread: Index, corner: Corner) -> None:
        """Brings what the epilogue reads into L2, since its few warps could not hide the wait for memory."""
        group = scope.group
        large = {
            op for member in group.members if member.kind == "map" for op in scope.storage.fusion.kept[member].sources
        }
        large = {op for op in large if op.size >= group.size and op not in group.members}
        if not 0 < sum(DTYPES[op.dtype].itemsize for op in large) * self.rows * self.columns <= _MAX_PREFETCHED:
            return
        width = self.width(scope)
        every = max(_LINE // max(DTYPES[op.dtype].itemsize for op in large) // width, 1)
        across = ceil_div(self.columns // width, every)
        count, threads = self.rows * across, thread.upper_bound + 1
        with scope.branch(), scope.code.for_("u32", scope.number(thread), count, threads) as counter:
            line = scope.variable(counter, count)
            rows = self.rows_of(scope, corner, [line // across], line % across * every)
            for op, index in members.plain_loads(scope, rows):
                if op in large:
                    buffer, index = scope.locate(op, index)
                    scope.code.emit("prefetch.global.L2", scope.access(buffer, index.at(0), op.dtype, 1))

    def run_members(self, scope: Scope, thread: Index, corner: Corner) -> None:
        anchor, width = scope.group.anchor, self.width(scope)
        assert anchor
        with self.each_chunk(scope, thread) as (rows, chunk):
            if matmul.may_need_recomputing(scope):
                sums = [x for row in rows for x in self.load(scope, row, chunk * width, width)]
                with scope.when(arithmetic.any_non_finite(scope.code, sums)), scope.repeat(len(sums)) as at:
                    self.recompute(
                        scope, corner, rows[0] + at // width * (self.rows // len(rows)), chunk * width + at % width
                    )
            chunks = self.rows_of(scope, corner, rows, chunk)
            for row, (_, (part,)) in zip(rows, chunks, strict=True):
                part.values[anchor] = self.load(scope, row, chunk * width, width)
            members.run(scope, chunks, RowThreads(thread, 1))

    def recompute(self, scope: Scope, corner: Corner, row: Index, column: Index) -> None:
        (rough,), code = self.load(scope, row, column, 1), scope.code
        with matmul.recomputed(scope, rough, corner[0], corner[1] + row, corner[2] + column) as total:
            address = self.tile.address(scope, row, column)
            if self.dtype == "f32":
                code.emit("st.shared.f32", address, total)
            else:
                code.emit("st.shared.u16", address, arithmetic.packed(code, self.dtype, 0.0, total))
