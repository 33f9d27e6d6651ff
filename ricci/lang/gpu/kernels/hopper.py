"""A large bf16 product on Hopper. One thread fetches tiles with TMA, and two warpgroups multiply them with `wgmma`.

There is one block for each SM, and it takes tiles in turn, so that the next one's loads overlap this one's stores.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ricci.lang.gpu import tiling
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index, variable
from ricci.lang.gpu.kernels import arithmetic, fragments, matmul, members
from ricci.lang.gpu.kernels.body import Body, Tiles
from ricci.lang.gpu.kernels.fragments import SharedTile
from ricci.lang.gpu.kernels.members import WARP, Team
from ricci.lang.gpu.kernels.scope import Scope
from ricci.lang.gpu.operations import Product
from ricci.lang.gpu.storage import Storage
from ricci.lang.gpu.tiling import ceiling
from ricci.ptx.builder import SINK, Address, Register

_WARPGROUP = 128
_ROWS = 128  # of a tile, half for each warpgroup
_SPAN = 64  # elements in the 128 bytes that are swizzled together, which is also the depth of a stage
_LINE_BYTES = 2 * _SPAN
_RING_BYTES = 192 << 10
_BAND = 16  # rows of tiles that are gone through together, so that their operands stay in L2
_PIECE = 32  # columns that a warp stores at a time
_PITCH = _PIECE + 8


class _Side(NamedTuple):
    tiles: Tiles
    is_along_depth: bool
    has_batch: bool


def _side(operand: matmul.Operand, lines: int) -> _Side | None:
    """None unless a tensor map can describe it."""
    product: Product = operand.matmul.details[0]
    place = [variable(extent) for extent in (product.batch, operand.lines, product.depth)]
    buffer, index = operand.locate(*place)
    factors = dict(index.terms)
    batch, line, depth = (factors.pop(each.terms[0][0], 0) if each.terms else 0 for each in place)
    is_along_depth = depth == 1
    (inner, unit), (outer, pitch) = sorted([(operand.lines, line), (product.depth, depth)], key=lambda axis: axis[1])
    if factors or unit != 1 or pitch < inner or 0 < batch < outer * pitch or (pitch | batch | index.constant) % 8:
        return None
    extents, strides = (inner, outer, product.batch if batch else 1), (2 * pitch, 2 * (batch or outer * pitch))
    box = _SPAN, lines if is_along_depth else _SPAN, 1
    return _Side(Tiles(buffer, 2 * index.constant, extents, strides, box), is_along_depth, batch > 0)


def body_for(group: Group, storage: Storage) -> Hopper | None:
    assert group.anchor
    product, machine = group.anchor.details[0], storage.fusion.machine
    if not tiling.suits_hopper(product, group.anchor.inputs[0].op.dtype, machine):
        return None
    # A wide tile does twice the work in about 1.7 times as long.
    wide, narrow = (ceiling(tiling.blocks_of(product, _ROWS, n), machine.sm_count) for n in (256, 128))
    columns = 256 if 1.7 * wide <= narrow else 128
    left, right = (_side(matmul.Operand(storage, group.anchor, side), n) for side, n in enumerate((_ROWS, columns)))
    return Hopper(product, (left, right), columns, machine.sm_count) if left and right else None


class Hopper(Body):
    threads = 3 * _WARPGROUP
    resident_blocks = 1

    def __init__(self, product: Product, sides: tuple[_Side, _Side], columns: int, sm_count: int) -> None:
        self.product, self.sides, self.columns = product, sides, columns
        self.maps = tuple(side.tiles for side in sides)
        self.tiles = tiling.blocks_of(product, _ROWS, columns)
        self.blocks = min(self.tiles, sm_count)
        self.stage_bytes = (_ROWS + columns) * _LINE_BYTES
        self.stages, self.steps = _RING_BYTES // self.stage_bytes, ceiling(product.depth, _SPAN)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        assert scope.group.anchor
        self.scope, self.block, code = scope, block, scope.code
        scope.mention(scope.group.anchor)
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
        code.emit("setmaxnreg.dec.sync.aligned.u32", 40)
        with scope.when(scope.is_below(thread, 2 * _WARPGROUP + 1)):
            self.fetch()
        code.emit("bra", end)
        code.place(consumers)
        code.emit("setmaxnreg.inc.sync.aligned.u32", 232)
        self.multiply(scope.variable(scope.register(thread), 2 * _WARPGROUP))
        code.place(end)

    @contextlib.contextmanager
    def each_tile(self) -> Iterator[tuple[Index, Index, Index]]:
        """Yields its batch, its first row and its first column."""
        scope = self.scope
        down, across = ceiling(self.product.rows, _ROWS), ceiling(self.product.columns, self.columns)
        band = max(count for count in range(1, _BAND + 1) if down % count == 0)
        with scope.branch(), scope.code.for_("u32", scope.number(self.block), self.tiles, self.blocks) as counter:
            tile = scope.variable(counter, self.tiles)
            row = tile // (band * across) % (down // band) * band + tile % band
            yield tile // (down * across), row * _ROWS, tile // band % across * self.columns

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
                for first in range(0, lines, side.tiles.box[1]):
                    place = [corner[which] + first, step * _SPAN][:: -1 if side.is_along_depth else 1]
                    coordinates = [scope.register(each) for each in (*place, batch * side.has_batch)]
                    target = scope.in_shared(slot * self.stage_bytes + (which * _ROWS + first) * _LINE_BYTES)
                    opcode = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                    code.emit(opcode, target, Address(maps[which], 0, coordinates), full)
            self.advance()

    def descriptors(self, start: Index, side: _Side) -> list[Register]:
        """One for each 16 of a stage's depth. Groups of eight lines are 1024 bytes apart, and swizzled by 128."""
        code, address = self.scope.code, self.scope.in_shared(start)
        between_boxes = 16 if side.is_along_depth else _SPAN * _LINE_BYTES
        fixed = 1 << 62 | 1024 >> 4 << 32 | between_boxes >> 4 << 16
        assert isinstance(address.base, Register)
        base = code.compute("cvt.u64.u32", code.compute("bfe.u32", address.base, 4, 14))
        stride = 32 if side.is_along_depth else 16 * _LINE_BYTES
        return [code.compute("add.u64", base, fixed + (address.offset + n * stride >> 4)) for n in range(_SPAN // 16)]

    def multiply(self, thread: Index) -> None:
        scope, code = self.scope, self.scope.code
        half, is_leader = thread // _WARPGROUP, scope.is_below(thread % _WARPGROUP, 1)
        sums, previous = fragments.zeros(code, self.columns), code.constant("u32", 0, "previous")
        turned = [int(not side.is_along_depth) for side in self.sides]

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
                    opcode = f"wgmma.mma_async.sync.aligned.m64n{self.columns}k16.f32.bf16.bf16"
                    code.emit(opcode, [x for patch in sums for x in patch], *pair, 1 if n else is_later, 1, 1, *turned)
                code.emit("wgmma.commit_group.sync.aligned")
                code.emit("wgmma.wait_group.sync.aligned", 1)
                release(scope.both(is_leader, is_later))
                code.emit("mov.u32", previous, self.slot)
                self.advance()
            code.emit("wgmma.wait_group.sync.aligned", 0)
            release(is_leader)
            self.finish(sums, thread, batch, row + thread // WARP * 16, column)

    def finish(self, sums: list[list[Register]], thread: Index, batch: Index, row: Index, column: Index) -> None:
        """Each warp turns its 16 rows in its own shared memory, so that it stores whole sectors."""
        scope, lane, anchor = self.scope, thread % WARP, self.scope.group.anchor
        assert anchor
        start = scope.reserve(_ROWS * _PITCH * 4)
        staging = SharedTile(thread // WARP * (16 * _PITCH * 4) + start, _PITCH, 4, True)
        width = members.vector_width(scope.group, self.product.columns)
        team = _PIECE // width
        passes, chunk = 16 * team // WARP, lane % team
        is_spoilt = None
        if anchor.inputs[2:]:
            own_is_spoilt = arithmetic.may_be_spoilt(scope.code, [x for patch in sums for x in patch])
            is_spoilt = scope.code.compute("vote.sync.any.pred", own_is_spoilt, -1)
        for first in range(0, self.columns, _PIECE):
            matmul.put(scope, staging, sums[first // 8 :][: _PIECE // 8], lane, ZERO, ZERO)
            scope.code.emit("bar.warp.sync", -1)
            if is_spoilt:
                with scope.when(is_spoilt):
                    with scope.repeat(16) as line:
                        matmul.mend(
                            scope, [staging.address(scope, line, lane)], batch, row + line, column + first + lane
                        )
                    scope.code.emit("bar.warp.sync", -1)
            with scope.repeat(passes // 2) as turn:
                rows = []
                for own in ((turn * 2 + n) * (WARP // team) + lane // team for n in range(2)):
                    rows.append(matmul.row_of(scope, batch, row + own, column + first, [chunk], width))
                    rows[-1].parts[0].values[anchor] = matmul.take(scope, staging, [own], chunk * width, width)
                members.run(scope, rows, Team(thread, team))
            scope.code.emit("bar.warp.sync", -1)
