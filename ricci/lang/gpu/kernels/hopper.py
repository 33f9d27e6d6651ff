"""A large 16-bit matmul on Hopper. One thread fetches tiles with TMA, and two warpgroups multiply them with `wgmma`.

The kernel is persistent: each SM's one block loops over tiles, so a tile's loads overlap the last one's stores.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ricci.lang.gpu import tiling
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index, variable
from ricci.lang.gpu.kernels import arithmetic, fragments, matmul, members
from ricci.lang.gpu.kernels.emitter import Emitter, TensorMapLayout
from ricci.lang.gpu.kernels.fragments import SharedTile
from ricci.lang.gpu.kernels.members import WARP, RowThreads
from ricci.lang.gpu.kernels.scope import Scope
from ricci.lang.gpu.operations import Matmul
from ricci.lang.gpu.storage import Storage
from ricci.lang.gpu.tiling import ceil_div
from ricci.ptx.builder import SINK, Address, Register

_WARPGROUP = 128
_ROWS = tiling.WGMMA_ROWS  # in a tile; each consumer warpgroup takes half
_SPAN = 64  # elements in the 128 bytes that are swizzled together, which is also the k of one stage
_LINE_BYTES = 2 * _SPAN
_RING_BYTES = 192 << 10
_MAX_GROUP_M = 16  # the tile order is swizzled in groups of this many tile rows, so that operands stay in L2
_PIECE = 32  # columns that a warp stores at a time
_PITCH = _PIECE + 8  # of the epilogue's staging tile, padded against bank conflicts
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232  # for each thread; the three warpgroups share 65,536


def matrix_descriptor(swizzle: int, stride_bytes: int, leading_bytes: int) -> int:
    """A wgmma shared memory descriptor without its address, which goes in bits 0 to 13."""
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    # The offsets are stored in units of 16 bytes.
    return (mode << 62) | (stride_bytes // 16 << 32) | (leading_bytes // 16 << 16)


class _Side(NamedTuple):
    """How TMA loads one operand."""

    layout: TensorMapLayout
    is_k_major: bool
    has_batch: bool


def _side(operand: matmul.Operand, lines: int) -> _Side | None:
    """None if no tensor map can describe the operand's layout."""
    sizes: Matmul = operand.matmul.attributes.sizes
    place = [variable(extent) for extent in (sizes.batch, operand.lines, sizes.k)]
    buffer, index = operand.locate(*place)
    factors = dict(index.terms)
    batch, line, k = (factors.pop(each.terms[0][0], 0) if each.terms else 0 for each in place)
    is_k_major = k == 1
    (inner, unit), (outer, pitch) = sorted([(operand.lines, line), (sizes.k, k)], key=lambda axis: axis[1])
    if factors or unit != 1 or pitch < inner or 0 < batch < outer * pitch or (pitch | batch | index.constant) % 8:
        return None
    extents, strides = (inner, outer, sizes.batch if batch else 1), (2 * pitch, 2 * (batch or outer * pitch))
    box = _SPAN, lines if is_k_major else _SPAN, 1
    return _Side(TensorMapLayout(buffer, 2 * index.constant, extents, strides, box), is_k_major, batch > 0)


def emitter_for(group: Group, storage: Storage) -> WgmmaMatmul | None:
    assert group.anchor
    sizes, columns = group.anchor.attributes.sizes, group.anchor.attributes.wgmma_columns
    if columns is None:
        return None
    left, right = (_side(matmul.Operand(storage, group.anchor, side), n) for side, n in enumerate((_ROWS, columns)))
    return WgmmaMatmul(sizes, (left, right), columns, storage.fusion.machine.sm_count) if left and right else None


class WgmmaMatmul(Emitter):
    threads = 3 * _WARPGROUP
    resident_blocks = 1

    def __init__(self, sizes: Matmul, sides: tuple[_Side, _Side], columns: int, sm_count: int) -> None:
        self.sizes, self.sides, self.columns = sizes, sides, columns
        self.maps = tuple(side.layout for side in sides)
        self.tiles = tiling.blocks_of(sizes, _ROWS, columns)
        self.blocks = min(self.tiles, sm_count)
        self.stage_bytes = (_ROWS + columns) * _LINE_BYTES
        self.stages, self.steps = _RING_BYTES // self.stage_bytes, ceil_div(sizes.k, _SPAN)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        assert scope.group.anchor
        self.scope, self.block, code = scope, block, scope.code
        scope.comment_source(scope.group.anchor)
        scope.reserve(_RING_BYTES)
        self.full, self.empty = scope.reserve(8 * self.stages), scope.reserve(8 * self.stages)
        with scope.when(scope.is_below(thread, self.stages)):
            code.emit("mbarrier.init.shared.b64", scope.in_shared(thread * 8 + self.full), 1)
            code.emit("mbarrier.init.shared.b64", scope.in_shared(thread * 8 + self.empty), 2)
            code.emit("fence.proxy.async.shared::cta")
        code.emit("bar.sync", 0)
        self.slot, self.phase = code.constant("u32", 0, "slot"), code.constant("u32", 0, "phase")
        # ptxas honours setmaxnreg only in the two arms of one branch.
        consumers, end = code.label("multiply"), code.label("done")
        code.emit("bra", consumers, when=scope.is_below(thread, 2 * _WARPGROUP))
        code.emit("setmaxnreg.dec.sync.aligned.u32", _PRODUCER_REGISTERS)
        with scope.when(scope.is_below(thread, 2 * _WARPGROUP + 1)):
            self.fetch()
        code.emit("bra", end)
        code.place(consumers)
        code.emit("setmaxnreg.inc.sync.aligned.u32", _CONSUMER_REGISTERS)
        self.multiply(scope.variable(scope.register(thread), 2 * _WARPGROUP))
        code.place(end)

    @contextlib.contextmanager
    def each_tile(self) -> Iterator[tuple[Index, Index, Index]]:
        """Loops over this block's tiles, and yields each one's batch, first row and first column."""
        scope = self.scope
        tiles_m, tiles_n = ceil_div(self.sizes.m, _ROWS), ceil_div(self.sizes.n, self.columns)
        group_m = max(count for count in range(1, _MAX_GROUP_M + 1) if tiles_m % count == 0)
        with scope.branch(), scope.code.for_("u32", scope.number(self.block), self.tiles, self.blocks) as counter:
            tile = scope.variable(counter, self.tiles)
            row = tile // (group_m * tiles_n) % (tiles_m // group_m) * group_m + tile % group_m
            yield tile // (tiles_m * tiles_n), row * _ROWS, tile // group_m % tiles_n * self.columns

    def wait(self, barriers: int, slot: Index, parity: Register) -> None:
        code, is_over = self.scope.code, self.scope.code.register("pred")
        address, again = self.scope.in_shared(slot * 8 + barriers), code.label("wait")
        code.place(again)
        code.emit("mbarrier.try_wait.parity.shared.b64", is_over, address, parity)
        code.emit("bra", again, when=~is_over)

    def advance(self) -> None:
        code = self.scope.code
        code.emit("add.u32", self.slot, self.slot, 1)
        wraps = code.compute("setp.eq.u32", self.slot, self.stages)
        code.emit("mov.u32", self.slot, 0, when=wraps)
        code.emit("xor.b32", self.phase, self.phase, 1, when=wraps)

    def fetch(self) -> None:
        scope, code = self.scope, self.scope.code
        maps = [code.compute("cvta.param.u64", code.compute("mov.u64", each)) for each in self.map_parameters]
        with self.each_tile() as (batch, *corner), scope.branch(), scope.repeat(self.steps) as step:
            slot = scope.variable(self.slot, self.stages)
            self.wait(self.empty, slot, code.compute("xor.b32", self.phase, 1))
            full = scope.in_shared(slot * 8 + self.full)
            code.emit("mbarrier.arrive.expect_tx.shared.b64", SINK, full, self.stage_bytes)
            for which, (side, lines) in enumerate(zip(self.sides, (_ROWS, self.columns), strict=True)):
                for first in range(0, lines, side.layout.box[1]):
                    place = [corner[which] + first, step * _SPAN][:: -1 if side.is_k_major else 1]
                    coordinates = [scope.register(each) for each in (*place, batch if side.has_batch else ZERO)]
                    target = scope.in_shared(slot * self.stage_bytes + (which * _ROWS + first) * _LINE_BYTES)
                    opcode = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                    code.emit(opcode, target, Address(maps[which], 0, coordinates), full)
            self.advance()

    def descriptors(self, start: Index, side: _Side) -> list[Register]:
        """The descriptors of one operand in one stage: one for each wgmma, which takes 16 of k."""
        code, address = self.scope.code, self.scope.in_shared(start)
        between_boxes = 16 if side.is_k_major else _SPAN * _LINE_BYTES
        fixed = matrix_descriptor(swizzle=128, stride_bytes=8 * _LINE_BYTES, leading_bytes=between_boxes)
        assert isinstance(address.base, Register)
        base = code.compute("cvt.u64.u32", code.compute("bfe.u32", address.base, 4, 14))
        stride = 32 if side.is_k_major else 16 * _LINE_BYTES
        return [code.compute("add.u64", base, fixed + (address.offset + n * stride >> 4)) for n in range(_SPAN // 16)]

    def multiply(self, thread: Index) -> None:
        scope, code = self.scope, self.scope.code
        assert scope.group.anchor
        dtype = scope.group.anchor.inputs[0].op.dtype
        half, is_leader = thread // _WARPGROUP, scope.is_below(thread % _WARPGROUP, 1)
        sums, previous = fragments.zeros(code, self.columns), code.constant("u32", 0, "previous")
        transposes = [int(not side.is_k_major) for side in self.sides]

        def release(when: Register | None) -> None:
            address = scope.in_shared(scope.variable(previous, self.stages) * 8 + self.empty)
            code.emit("mbarrier.arrive.shared.b64", SINK, address, when=when)

        with self.each_tile() as (batch, row, column):
            with scope.repeat(self.steps) as step:
                slot = scope.variable(self.slot, self.stages)
                is_later, start = code.compute("setp.ne.u32", scope.number(step), 0), slot * self.stage_bytes
                left = self.descriptors(start + half * (_ROWS // 2 * _LINE_BYTES), self.sides[0])
                right = self.descriptors(start + _ROWS * _LINE_BYTES, self.sides[1])
                self.wait(self.full, slot, self.phase)
                code.emit("wgmma.fence.sync.aligned")
                for n, pair in enumerate(zip(left, right, strict=True)):
                    opcode = f"wgmma.mma_async.sync.aligned.m64n{self.columns}k16.f32.{dtype}.{dtype}"
                    code.emit(
                        opcode,
                        [x for fragment in sums for x in fragment],
                        *pair,
                        1 if n else is_later,
                        1,
                        1,
                        *transposes,
                    )
                code.emit("wgmma.commit_group.sync.aligned")
                code.emit("wgmma.wait_group.sync.aligned", 1)
                release(scope.both(is_leader, is_later))
                code.emit("mov.u32", previous, self.slot)
                self.advance()
            code.emit("wgmma.wait_group.sync.aligned", 0)
            release(is_leader)
            self.finish(sums, thread, batch, row + thread // WARP * 16, column)

    def finish(self, sums: list[list[Register]], thread: Index, batch: Index, row: Index, column: Index) -> None:
        """The epilogue. Each warp passes its 16 rows through shared memory, so that it stores whole sectors."""
        scope, lane, anchor = self.scope, thread % WARP, self.scope.group.anchor
        assert anchor
        start = scope.reserve(_ROWS * _PITCH * 4)
        staging = SharedTile(thread // WARP * (16 * _PITCH * 4) + start, _PITCH, 4, True)
        width = members.vector_width(scope.group, self.sizes.n)
        row_threads = _PIECE // width
        passes, chunk = 16 * row_threads // WARP, lane % row_threads
        has_non_finite = None
        if anchor.inputs[2:]:
            in_this_thread = arithmetic.any_non_finite(scope.code, [x for fragment in sums for x in fragment])
            has_non_finite = scope.code.compute("vote.sync.any.pred", in_this_thread, -1)
        for first in range(0, self.columns, _PIECE):
            matmul.store_accumulators(scope, staging, sums[first // 8 :][: _PIECE // 8], lane, ZERO, ZERO)
            scope.code.emit("bar.warp.sync", -1)
            if has_non_finite:
                with scope.when(has_non_finite):
                    with scope.repeat(16) as line:
                        matmul.recompute(
                            scope, [staging.address(scope, line, lane)], batch, row + line, column + first + lane
                        )
                    scope.code.emit("bar.warp.sync", -1)
            with scope.repeat(passes // 2) as iteration:
                rows = []
                for own in ((iteration * 2 + n) * (WARP // row_threads) + lane // row_threads for n in range(2)):
                    rows.append(matmul.row_of(scope, batch, row + own, column + first, [chunk], width))
                    rows[-1].parts[0].values[anchor] = matmul.load_sums(scope, staging, [own], chunk * width, width)
                members.run(scope, rows, RowThreads(thread, row_threads))
            scope.code.emit("bar.warp.sync", -1)
