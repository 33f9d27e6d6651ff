"""A large matmul on Hopper, in which each warp has one job.

One thread fetches tiles with TMA, two warpgroups multiply them with `wgmma`, and the other warps run the
epilogue. The kernel is persistent: each SM's one block loops over tiles. So the operations that are fused after one
tile run while the tensor cores work on the next. After a block's last tile the warpgroups are free, and run them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu import tiling, tma
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import Index
from ricci.lang.gpu.kernels import fragments, matmul, members
from ricci.lang.gpu.kernels.emitter import Emitter, TensorMapLayout
from ricci.lang.gpu.kernels.members import WARP
from ricci.lang.gpu.kernels.ring import Ring
from ricci.lang.gpu.kernels.scope import Scope
from ricci.lang.gpu.kernels.staging import Corner, Staging
from ricci.lang.gpu.storage import Storage
from ricci.lang.gpu.tiling import ceil_div
from ricci.lang.gpu.tma import LINE_BYTES
from ricci.ptx.builder import SINK, Address, Register

_WARPGROUP = 128
_ROWS = tiling.WGMMA_ROWS  # in a tile; each consumer warpgroup takes half
_CONSUMERS = 2 * _WARPGROUP  # threads, after which come the epilogue's warps, and then the producer's
_CONSUMERS_BARRIER = 1
_SLICES = 4  # of k in a stage, one for each wgmma
_MAX_STAGES = 6
_FEW_STAGES = 3  # with no more, a warpgroup frees each as soon as it can, and does not start on the next one first
_BARRIER_BYTES = 16 * (_MAX_STAGES + 1)
# The tile order is swizzled in groups of this many tile rows, so that operands stay in L2. Plain order is faster if the
# right operand stays there anyway, or is so narrow that one wave covers many rows.
_MAX_GROUP_M, _CACHED_BYTES, _FEW_COLUMNS = 16, 8 << 20, 1024
_LONG_STEPS = 32  # with more than these, one more stage is worth more than room to stage a whole tile


def matrix_descriptor(swizzle: int, stride_bytes: int, leading_bytes: int) -> int:
    """A wgmma shared memory descriptor without its address, which goes in bits 0 to 13."""
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    # The offsets are stored in units of 16 bytes.
    return (mode << 62) | (stride_bytes // 16 << 32) | (leading_bytes // 16 << 16)


class WgmmaMatmul(Emitter):
    resident_blocks = 1

    def __init__(self, group: Group, storage: Storage) -> None:
        op, fusion, machine = group.anchor, storage.fusion, storage.fusion.machine
        assert op
        self.sizes, self.dtype = op.attributes.sizes, op.inputs[0].op.dtype
        tile = tiling.wgmma_tile(self.sizes, self.dtype, machine, group.cost - fusion.kept[op].cost)
        self.columns, self.epilogue_threads = tile.columns, tile.epilogue_warps * WARP
        self.threads = _CONSUMERS + self.epilogue_threads + WARP
        self.itemsize, self.tile_lines = DTYPES[self.dtype].itemsize, (_ROWS, self.columns)
        self.step = LINE_BYTES // self.itemsize
        self.steps, self.stage_bytes = ceil_div(self.sizes.k_per_split, self.step), (_ROWS + self.columns) * LINE_BYTES
        self.sides: list[tma.OperandMap] = []
        for side in range(2):
            self.add_map(matmul.Operand(storage, op, side))
        self.tiles = tiling.blocks_of(self.sizes, _ROWS, self.columns)
        self.blocks = min(self.tiles, machine.sm_count)
        is_cached = self.sizes.n * self.sizes.k_per_split * self.itemsize <= _CACHED_BYTES
        self.max_group_m = 1 if is_cached or self.sizes.n <= _FEW_COLUMNS else _MAX_GROUP_M
        # The consumers wait for the epilogue of each round but the last.
        may_wait = self.steps > _LONG_STEPS and len(group.members) == 1
        self.staging = Staging(op.dtype, _ROWS, self.columns, 256 if may_wait else 512)
        self.staging_bytes = self.staging.nbytes if self.tiles > self.blocks else 0
        # The last tile passes in one round, through the memory of the stages.
        self.last_staging = Staging(op.dtype, _ROWS, self.columns, self.columns * DTYPES[op.dtype].itemsize)
        room = machine.shared_bytes - self.staging_bytes - _BARRIER_BYTES
        self.stages = min(room // self.stage_bytes, _MAX_STAGES)

    def add_map(self, operand: matmul.Operand) -> None:
        side = tma.operand_map(operand.place.views, self.sizes, operand.side, self.itemsize)
        assert not isinstance(side, str), side
        box = [self.step, side.box_lines(operand.lines, self.tile_lines[operand.side])]
        layout = TensorMapLayout(
            operand.place.buffer,
            side.offset * self.itemsize,
            tuple(each.extent for each in side.dimensions),
            tuple(each.stride * self.itemsize for each in side.dimensions[1:]),
            (*box, *[1] * len(side.dimensions[2:])),
            is_tf32=self.dtype == "f32",
        )
        self.sides.append(side)
        self.maps += (layout,)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        assert scope.group.anchor
        self.scope, self.block, code = scope, block, scope.code
        scope.comment_source(scope.group.anchor)
        self.last_staging.start = scope.reserve(max(self.stages * self.stage_bytes, self.last_staging.nbytes))
        self.staging.start = scope.reserve(self.staging_bytes)
        self.loaded = Ring(scope, thread, self.stages, producers=1, consumers=2)
        self.staged = Ring(scope, thread, 1, producers=_CONSUMERS // WARP, consumers=self.epilogue_threads // WARP)
        code.emit("fence.proxy.async.shared::cta")
        code.emit("bar.sync", 0)
        warp, lane, consumers = members.uniform(code, scope.register(thread // WARP)), thread % WARP, _CONSUMERS // WARP
        with scope.when(code.compute("setp.lt.u32", warp, consumers)):
            self.multiply(scope.variable(warp, consumers) * WARP + lane)
            code.emit("ret")
        other = code.compute("sub.u32", warp, consumers)
        with scope.when(code.compute("setp.lt.u32", other, self.epilogue_threads // WARP)):
            self.finish(scope.variable(other, self.epilogue_threads // WARP) * WARP + lane)
            code.emit("ret")
        with scope.when(members.elected(code)):
            self.fetch()

    @contextlib.contextmanager
    def each_tile(self) -> Iterator[tuple[Corner, Register]]:
        """Loops over this block's tiles, and yields each one's corner, and whether it is the last."""
        scope, tiles_m, tiles_n = self.scope, ceil_div(self.sizes.m, _ROWS), ceil_div(self.sizes.pitch, self.columns)
        group_m = max(count for count in range(1, self.max_group_m + 1) if tiles_m % count == 0)
        with scope.branch(), scope.code.for_("u32", scope.number(self.block), self.tiles, self.blocks) as counter:
            tile = scope.variable(counter, self.tiles)
            row = tile // (group_m * tiles_n) % (tiles_m // group_m) * group_m + tile % group_m
            corner = tile // (tiles_m * tiles_n), row * _ROWS, tile // group_m % tiles_n * self.columns
            for part in corner:  # computes it here, since ptxas would not move it out of the loop over k
                scope.number(part)
            yield corner, scope.code.compute("setp.ge.u32", counter, self.tiles - self.blocks)

    def fetch(self) -> None:
        scope, code, sizes = self.scope, self.scope.code, self.sizes
        maps = [code.compute("cvta.param.u64", code.compute("mov.u64", each)) for each in self.map_parameters]
        with self.each_tile() as ((partial, *corner), _), scope.repeat(self.steps) as step:
            slot = self.loaded.wait_until_empty()
            full = self.loaded.full(slot)
            code.emit("mbarrier.arrive.expect_tx.shared.b64", SINK, full, self.stage_bytes)
            k = partial // sizes.batch * sizes.k_per_split + step * self.step
            for which, side in enumerate(self.sides):
                opcode = f"cp.async.bulk.tensor.{len(side.dimensions)}d.shared::cluster.global"
                for first in range(0, self.tile_lines[which], self.maps[which].box[1]):
                    place = partial % sizes.batch, corner[which] + first, k
                    extents = sizes.batch, sizes.lines(which), sizes.k
                    coordinates = [scope.register(each.coordinate(place, extents)) for each in side.dimensions]
                    target = scope.in_shared(slot * self.stage_bytes + (which * _ROWS + first) * LINE_BYTES)
                    source = Address(maps[which], 0, coordinates)
                    code.emit(f"{opcode}.mbarrier::complete_tx::bytes", target, source, full)
            self.loaded.advance()

    def descriptors(self, start: Index, side: tma.OperandMap) -> list[Register]:
        """The descriptors of one operand in one stage, for each slice of k."""
        code, address = self.scope.code, self.scope.in_shared(start)
        between_boxes = 16 if side.is_k_major else self.step * LINE_BYTES
        fixed = matrix_descriptor(swizzle=128, stride_bytes=8 * LINE_BYTES, leading_bytes=between_boxes)
        assert isinstance(address.base, Register)
        base = code.compute("cvt.u64.u32", code.compute("bfe.u32", address.base, 4, 14))
        stride = (1 if side.is_k_major else self.step) * LINE_BYTES // _SLICES
        return [code.compute("add.u64", base, fixed + (address.offset + n * stride >> 4)) for n in range(_SLICES)]

    def multiply(self, thread: Index) -> None:
        scope, code, ring = self.scope, self.scope.code, self.loaded
        half, is_leader = thread // _WARPGROUP, scope.is_below(thread % _WARPGROUP, 1)
        sums, previous = fragments.zeros(code, self.columns), code.constant("u32", 0, "previous")
        type = "tf32" if self.dtype == "f32" else self.dtype
        opcode = f"wgmma.mma_async.sync.aligned.m64n{self.columns}k{self.step // _SLICES}.f32.{type}.{type}"
        transposes = [] if type == "tf32" else [int(not side.is_k_major) for side in self.sides]
        overlaps = self.stages > _FEW_STAGES
        with self.each_tile() as (corner, is_last):
            with scope.repeat(self.steps) as step:
                is_later = code.compute("setp.ne.u32", scope.number(step), 0)
                start = ring.wait_until_full() * self.stage_bytes
                left = self.descriptors(start + half * (_ROWS // 2 * LINE_BYTES), self.sides[0])
                right = self.descriptors(start + _ROWS * LINE_BYTES, self.sides[1])
                code.emit("wgmma.fence.sync.aligned")
                for n, pair in enumerate(zip(left, right, strict=True)):
                    accumulators = [x for fragment in sums for x in fragment]
                    code.emit(opcode, accumulators, *pair, 1 if n else is_later, 1, 1, *transposes)
                code.emit("wgmma.commit_group.sync.aligned")
                code.emit("wgmma.wait_group.sync.aligned", int(overlaps))
                if overlaps:
                    ring.arrive(ring.empty(scope.variable(previous, self.stages)), scope.both(is_leader, is_later))
                    code.emit("mov.u32", previous, ring.slot)
                else:
                    ring.arrive(ring.empty(scope.variable(ring.slot, self.stages)), is_leader)
                ring.advance()
            if overlaps:
                code.emit("wgmma.wait_group.sync.aligned", 0)
                ring.arrive(ring.empty(scope.variable(previous, self.stages)), is_leader)
            with scope.when(is_last):
                code.emit("bar.sync", _CONSUMERS_BARRIER, _CONSUMERS)
                self.last_staging.store(scope, sums, thread)
                code.emit("bar.sync", _CONSUMERS_BARRIER, _CONSUMERS)
                self.last_staging.run_members(scope, thread, corner)
                code.emit("ret")
            for first in range(0, self.columns, self.staging.columns) if self.staging_bytes else ():
                slot = self.staged.wait_until_empty()
                self.staging.store(scope, sums[first // 8 :][: self.staging.columns // 8], thread)
                self.staged.arrive_as_warp(self.staged.full(slot), thread)
                self.staged.advance()

    def finish(self, thread: Index) -> None:
        scope, staging = self.scope, self.staging
        with self.each_tile() as ((partial, row, left), is_last), scope.repeat(self.columns // staging.columns) as turn:
            corner = partial, row, left + turn * staging.columns
            staging.prefetch(scope, thread, corner)
            if self.staging_bytes:
                with scope.when(~is_last):
                    slot = self.staged.wait_until_full()
                    staging.run_members(scope, thread, corner)
                    self.staged.arrive_as_warp(self.staged.empty(slot), thread)
                    self.staged.advance()
