"""A product of up to 16 rows and a large 16-bit matrix that is contiguous along k, which is bound by memory.

The matrix goes straight from memory to registers, as the left operand of `mma.sync`, and the rows wait in shared
memory. A sum does not depend on the order of k, so a thread takes 8 adjacent elements of both in place of the
instruction's scattered ones.
"""

from __future__ import annotations

from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index
from ricci.lang.gpu.kernels import arithmetic, fragments, matmul, members
from ricci.lang.gpu.kernels.emitter import Emitter
from ricci.lang.gpu.kernels.fragments import SharedTile
from ricci.lang.gpu.kernels.members import WARP, Row, RowThreads
from ricci.lang.gpu.kernels.scope import Scope, Values, splat
from ricci.lang.gpu.storage import Storage
from ricci.lang.gpu.tiling import MATVEC_CHUNK, MATVEC_CHUNKS, MATVEC_WARPS, ceil_div
from ricci.ptx.builder import Register

_WIDTH = 8  # elements in 16 bytes
# Dependent blocks go wherever there is room. With only one for each SM, some SMs would get two, and end late.
_BLOCKS_FOR_SM = 8
_COPIES_AT_ONCE = 4  # of a thread, into shared memory


class Matvec(Emitter):
    threads = MATVEC_WARPS * WARP
    resident_blocks = 2  # so that the next kernel's block fits beside it, and loads early
    starts_early = True

    def __init__(self, group: Group, storage: Storage) -> None:
        assert group.anchor
        self.op, self.dtype = group.anchor, group.anchor.inputs[0].op.dtype
        self.sizes, self.tile = self.op.attributes.sizes, self.op.attributes.tile
        self.matrix = matmul.Operand(storage, self.op, 1)
        self.tiles = ceil_div(self.sizes.n, self.tile.columns)
        self.blocks = min(self.tiles, _BLOCKS_FOR_SM * storage.fusion.machine.sm_count)
        self.warps_k, self.chunks = MATVEC_WARPS // self.tile.warps_n, self.sizes.k // MATVEC_CHUNK
        self.halves = min(self.tile.columns // 8, 2)  # of the instruction's 16 rows, which hold the matrix's columns
        self.turns = ceil_div(self.chunks * self.halves, 2 * self.warps_k * MATVEC_CHUNKS)
        self.at_once = ceil_div(self.chunks, self.warps_k * self.turns)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        self.scope, self.thread, code, (_, m, _, k, *_) = scope, thread, scope.code, self.sizes
        self.warp_k, self.column = thread // WARP // self.tile.warps_n, thread // WARP % self.tile.warps_n * 16
        pitch = k + (32 - k) % 64  # so that two rows' chunks lie in different banks
        self.rows = SharedTile(ZERO + scope.reserve(2 * m * pitch), pitch, 2, True)
        pitch = self.tile.columns + 4
        self.partials = SharedTile(ZERO + scope.reserve(4 * self.warps_k * m * pitch), pitch, 4, True)
        scope.comment_source(self.op)
        # For each chunk, and each 8 of a warp's columns.
        self.weights = [
            [[code.constant("b32", 0) for _ in range(4)] for _ in range(self.halves)] for _ in range(self.at_once)
        ]
        is_constant = scope.storage.is_constant(self.matrix.place.buffer)
        if is_constant:
            self.fetch(block, ZERO)
        scope.wait_for_earlier_kernels()
        if not is_constant:
            self.fetch(block, ZERO)
        with scope.branch():
            self.run_prologue(scope.group.prologue) if scope.group.prologue else self.copy_rows()
        code.emit("bar.sync", 0)
        with code.for_("u32", scope.number(block), self.tiles, self.blocks) as counter:
            tile, sums = scope.variable(counter, self.tiles), fragments.zeros(code, m)
            with scope.repeat(self.turns) as turn:
                self.multiply(sums, turn)
                following = tile + (turn + 1) // self.turns * self.blocks
                with scope.when(scope.is_below(following, self.tiles)):
                    self.fetch(scope.variable(scope.register(following), self.tiles), (turn + 1) % self.turns)
            self.finish(sums, tile)

    def places(self, turn: Index) -> list[tuple[Index, Register | None]]:
        """For each of the warp's chunks: where this thread's part starts along k, and whether the chunk exists."""
        chunks = [(turn * self.warps_k + self.warp_k) * self.at_once + n for n in range(self.at_once)]
        return [
            (
                chunk.clamped(self.chunks) * MATVEC_CHUNK + self.thread % 4 * _WIDTH,
                self.scope.is_below(chunk, self.chunks),
            )
            for chunk in chunks
        ]

    def fetch(self, tile: Index, turn: Index) -> None:
        scope, first = self.scope, tile * self.tile.columns + self.column + self.thread % WARP // 4
        for halves, (k, exists) in zip(self.weights, self.places(turn), strict=True):
            for half, registers in enumerate(halves):
                buffer, index = self.matrix.locate(ZERO, (first + 8 * half).clamped(self.sizes.n), k)
                opcode = f"{scope.load_opcode(buffer)}.L1::no_allocate.v4.b32"
                scope.code.emit(opcode, registers, scope.access(buffer, index, self.dtype, _WIDTH), when=exists)

    def multiply(self, sums: list[list[Register]], turn: Index) -> None:
        scope, code = self.scope, self.scope.code
        for halves, (k, exists) in zip(self.weights, self.places(turn), strict=True):
            upper, lower = halves[0], halves[-1]
            with scope.when(exists):
                for at, totals in enumerate(sums):
                    row, pairs = self.thread % WARP // 4 + 8 * at, [code.register("b32") for _ in range(4)]
                    code.emit("ld.shared.v4.b32", pairs, self.rows.address(scope, row.clamped(self.sizes.m), k))
                    for n in (0, 2):
                        left = upper[n], lower[n], upper[n + 1], lower[n + 1]
                        fragments.multiply(code, totals, left, pairs[n : n + 2], self.dtype)

    def keep(self, position: Index, values: Values, when: Register | None) -> None:
        """Stores some adjacent elements of the left operand in shared memory."""
        scope, values = self.scope, splat(values, _WIDTH)
        pairs = [arithmetic.packed(scope.code, self.dtype, values[n + 1], values[n]) for n in range(0, _WIDTH, 2)]
        address = self.rows.address(scope, position // self.sizes.k, position % self.sizes.k)
        scope.code.emit("st.shared.v4.b32", address, pairs, when=when)

    def copy_rows(self) -> None:
        scope, vectors = self.scope, self.sizes.m * self.sizes.k // _WIDTH
        each = min(ceil_div(vectors, self.threads), _COPIES_AT_ONCE)
        with scope.repeat(ceil_div(vectors, self.threads * each)) as turn:
            numbers = [(turn * each + n) * self.threads + self.thread for n in range(each)]
            chunks = [members.chunk_at(scope, number, vectors, _WIDTH, ZERO) for number in numbers]
            for chunk, values in [(chunk, scope.read(self.op.inputs[0], chunk.index)) for chunk in chunks]:
                self.keep(chunk.index.at(0), values, chunk.is_inside)

    def run_prologue(self, prologue: Group) -> None:
        scope, (_, m, _, k, *_) = self.scope, self.sizes
        row_threads = self.threads >> (m - 1).bit_length()
        whole = members.chunk_at(scope, self.thread // row_threads, m, 1, ZERO)
        parts = [
            members.chunk_at(
                scope, self.thread % row_threads + n, k // _WIDTH, _WIDTH, whole.index * k, whole.is_inside
            )
            for n in range(0, k // _WIDTH, row_threads)
        ]
        own, scope.group = scope.group, prologue
        members.run(scope, [Row(whole, parts)], RowThreads(self.thread, row_threads))
        scope.group = own
        for part in parts:
            self.keep(part.index.at(0), part.values[self.op.inputs[0].op], part.is_inside)

    def finish(self, sums: list[list[Register]], tile: Index) -> None:
        """Adds up the warps that split k. The next tile's weights are already on their way."""
        scope, code, m, lane = self.scope, self.scope.code, self.sizes.m, self.thread % WARP
        for at, totals in enumerate(sums):
            for n, total in enumerate(totals[: 2 * self.halves]):
                row, column = lane % 4 * 2 + (8 * at + n % 2), self.column + lane // 4 + n // 2 * 8
                if row.constant < m:
                    address = self.partials.address(scope, self.warp_k * m + row, column)
                    code.emit("st.shared.f32", address, total, when=scope.is_below(row, m))
        code.emit("bar.sync", 0)
        count, rows = m * self.tile.columns, []
        for first in range(0, count, self.threads):
            row, column = (self.thread + first) // self.tile.columns, (self.thread + first) % self.tile.columns
            rows.append(matmul.row_of(scope, ZERO, row, tile * self.tile.columns, [column], 1))
            k_parts = [row.clamped(m) + warp_k * m for warp_k in range(self.warps_k)]
            rows[-1].parts[0].values[self.op] = matmul.load_sums(scope, self.partials, k_parts, column, 1)
        code.emit("bar.sync", 0)
        with scope.when(scope.is_below(self.thread, count)):
            members.run(scope, rows, RowThreads(self.thread, 1))
