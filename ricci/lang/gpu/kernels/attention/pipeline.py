"""The frame of attention's kernels on Hopper: one warp fetches tiles with TMA, and warpgroups multiply with `wgmma`.

The kernels are persistent. Each SM's one block goes through a fixed list of own tiles, so the loads for one overlap the
stores of the last, and results repeat exactly.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu.attention import tiling
from ricci.lang.gpu.attention.tiling import BOX, STATISTICS, padded
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index, lanes, through
from ricci.lang.gpu.kernels import arithmetic, members
from ricci.lang.gpu.kernels.attention.repair import Repair, each_bit
from ricci.lang.gpu.kernels.attention.scores import Accumulators, AttentionEmitter, in_row
from ricci.lang.gpu.kernels.attention.walk import Walk
from ricci.lang.gpu.kernels.emitter import TensorMapLayout
from ricci.lang.gpu.kernels.hopper import matrix_descriptor
from ricci.lang.gpu.kernels.members import ALL_LANES, WARP
from ricci.lang.gpu.kernels.ring import Ring
from ricci.lang.gpu.kernels.scope import Scope
from ricci.lang.gpu.operations import Op
from ricci.lang.gpu.storage import Storage
from ricci.lang.gpu.tiling import ceil_div
from ricci.lang.gpu.tma import LINE_BYTES
from ricci.lang.ir.attention_terms import COLUMNS, ROWS
from ricci.ptx.builder import SINK, Address, Register

_WARPGROUP = 128

# For each thread of the producer and of a consumer, by the consumers' count. The block must start with as many in all,
# or `setmaxnreg.inc` waits for ever.
_REGISTERS = {2: (24, 240), 3: (32, 160)}
_FIRST_TURN_BARRIER = 1
_FULL_ENOUGH = 0.85  # the share of the SMs' time that pairs of tiles must fill


class Matrix(NamedTuple):
    """A tile of one input in shared memory: boxes of 64 columns, one after another."""

    position: int
    rows: int
    width: int
    offset: int  # in its ring's stage

    @property
    def nbytes(self) -> int:
        return 2 * self.rows * padded(self.width, BOX)


class Stages(Ring):
    """A ring with its buffers, which the producer fills and each warp of the consumers releases."""

    def __init__(self, scope: Scope, thread: Index, matrices: list[Matrix], start: int, count: int, warps: int) -> None:
        super().__init__(scope, thread, count, 1, warps)
        self.thread, self.matrices, self.start = thread, matrices, start
        self.stage_bytes = sum(matrix.nbytes for matrix in matrices)

    def stage(self) -> Index:
        """The offset of the current one."""
        return self._current() * self.stage_bytes + self.start

    def take(self) -> Index:
        self.wait_until_full()
        return self.stage()

    def release(self) -> None:
        self.arrive_as_warp(self.empty(self._current()), self.thread)
        self.advance()


class Pipeline(AttentionEmitter):
    resident_blocks = 1

    def __init__(self, group: Group, storage: Storage) -> None:
        super().__init__(group, storage)
        sizes, self.tile, self.dtype = self.sizes, self.sizes.tile, self.op.inputs[0].op.dtype
        self.consumers, self.own_tiles = self.tile.rows // 64, ceil_div(sizes.own, self.tile.rows)
        self.threads = (self.consumers + 1) * _WARPGROUP
        self.blocks = min(sizes.batch * self.own_tiles, storage.fusion.machine.sm_count)
        self.inputs = own, rings = tiling.wgmma_inputs(self.op.kind.removeprefix("wgmma_"), sizes)
        self.positions = [*own, *itertools.chain(*rings)]
        self.maps = tuple(self.layout(storage, at, self.tile.rows if at in own else self.step) for at in self.positions)

    def layout(self, storage: Storage, position: int, rows: int) -> TensorMapLayout:
        """The axes are the column, the row, and where the head starts. Past a head's ends, TMA gives zeros."""
        ref, length, width = self.op.inputs[position], self.sizes.length(position), self.sizes.width(position)
        buffer, views = storage.places[ref.op]
        strides = tiling.strides_for_tma(ref.views, self.sizes.batch, length, width)
        assert strides and not views
        starts = (ref.op.size - (length - 1) * strides.pitch - width) // strides.unit + 1
        return TensorMapLayout(
            buffer, 0, (width, length, starts), (2 * strides.pitch, 2 * strides.unit), (BOX, rows, 1)
        )

    def make_rings(self) -> list[Stages]:
        """The own tiles' comes first. All tiles lie before the barriers, since the swizzle needs them aligned."""
        (own, streamed), tile, layouts = self.inputs, self.tile, []
        for positions in (own, *streamed):
            rows, count = (tile.rows, tile.own_stages) if positions is own else (tile.step, tile.stages)
            matrices, offset = [], 0
            for at in positions:
                matrices.append(Matrix(at, rows, self.sizes.width(at), offset))
                offset += matrices[-1].nbytes
            layouts.append((matrices, self.scope.reserve(count * offset), count))
        return [Stages(self.scope, self.thread, *layout, 4 * self.consumers) for layout in layouts]

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        self.enter(scope, thread)
        self.block, code = block, scope.code
        self.own, *self.rings = self.make_rings()
        self.statistics_start = scope.reserve(self.tile.stages * 3 * self.step * 4 * self.pads_statistics)
        code.emit("fence.proxy.async.shared::cta")
        code.emit("bar.sync", 0)
        warp = members.uniform(code, scope.register(thread // WARP))
        # ptxas honours setmaxnreg only in the two arms of one branch.
        consumers, end, registers = code.label("multiply"), code.label("done"), _REGISTERS.get(self.consumers)
        code.emit("bra.uni", consumers, when=code.compute("setp.lt.u32", warp, 4 * self.consumers))
        if registers:
            code.emit("setmaxnreg.dec.sync.aligned.u32", registers[0])
        with scope.when(code.compute("setp.eq.u32", warp, 4 * self.consumers)):
            self.produce()
        code.emit("bra.uni", end)
        code.place(consumers)
        if registers:
            code.emit("setmaxnreg.inc.sync.aligned.u32", registers[1])
        self.consume(scope.variable(warp, 4 * self.consumers))
        code.place(end)

    @contextlib.contextmanager
    def each_own_tile(self) -> Iterator[Index]:
        """Under a mask such as the causal one, the tiles of a head have unequal work, which must be shared evenly.

        Where that fills the SMs, a block takes a head's heaviest tile with its lightest, so that few heads are in L2 at
        a time. Otherwise the heaviest tiles of all heads go first, and are dealt back and forth.
        """
        scope, code, count, heads, blocks = self.scope, self.code, self.own_tiles, self.sizes.batch, self.blocks
        halves, is_uneven = ceil_div(count, 2), self.formula.is_seen.varies == ROWS | COLUMNS and count > 1
        in_pairs = is_uneven and heads * count >= _FULL_ENOUGH * 2 * padded(heads * halves, blocks)
        items = heads * (halves if in_pairs else count)
        with scope.branch(), scope.repeat(ceil_div(items, blocks) * (1 + in_pairs)) as turn:
            is_second, seat = code.compute("setp.ne.u32", scope.number(turn % 2), 0), self.block
            if is_uneven and not in_pairs:
                mirrored = code.compute("sub.u32", blocks - 1, scope.number(seat))
                seat = scope.variable(code.compute("selp.u32", mirrored, scope.number(seat), is_second), blocks)
            number = turn // (1 + in_pairs) * blocks + seat
            item, has_work = scope.variable(scope.register(number), items), scope.is_below(number, items)
            self.batch, rank = item // count, item % count
            if in_pairs:
                self.batch, heavy = item // halves, scope.number(item % halves)
                light = code.compute("sub.u32", count - 1, heavy)
                rank = scope.variable(code.compute("selp.u32", light, heavy, is_second), count)
                is_repeat = code.compute("setp.eq.and.u32", light, heavy, is_second)
                has_work = scope.both(has_work, code.compute("not.pred", is_repeat))
            elif is_uneven:
                self.batch, rank = item % heads, item // heads
            if is_uneven and not self.sizes.owns_keys:
                rank = scope.variable(code.compute("sub.u32", count - 1, scope.number(rank)), count)
            with scope.when(has_work):
                yield rank

    def produce(self) -> None:
        """The producer goes through the same tiles as the consumers, by the same walk."""
        scope, code = self.scope, self.code
        addresses = [code.compute("cvta.param.u64", code.compute("mov.u64", each)) for each in self.map_parameters]
        with self.each_own_tile() as own_tile:
            self.sources = {}
            for at, address, layout in zip(self.positions, addresses, self.maps, strict=True):
                start = through(self.op.inputs[at].views, self.batch * (self.sizes.length(at) * self.sizes.width(at)))
                self.sources[at] = address, scope.register(start // (layout.strides[1] // 2))
            self.fetch(self.own, own_tile * self.tile.rows)
            with Walk(self, own_tile).remaining() as (first, _):
                for ring in self.rings:
                    self.fetch(ring, first)

    def fetch(self, ring: Stages, first: Index) -> None:
        scope, code = self.scope, self.code
        statistics = self.op.inputs[STATISTICS] if self.pads_statistics and ring is not self.own else ()
        with scope.when(members.elected(code)):
            full = ring.full(slot := ring.wait_until_empty())
            code.emit(
                "mbarrier.arrive.expect_tx.shared.b64", SINK, full, ring.stage_bytes + len(statistics) * self.step * 4
            )
            for matrix in ring.matrices:
                address, head = self.sources[matrix.position]
                for column in range(0, matrix.width, BOX):
                    target = slot * ring.stage_bytes + (ring.start + matrix.offset + 2 * column * matrix.rows)
                    source = Address(address, 0, [scope.register(ZERO + column), scope.register(first), head])
                    opcode = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                    code.emit(opcode, scope.in_shared(target), source, full)
            for which, ref in enumerate(statistics):
                index = self.batch * padded(self.sizes.queries, self.step) + first
                source = scope.access(*scope.locate(ref.op, index), "f32", 4)
                opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                code.emit(opcode, self.statistic(slot, which, ZERO), source, self.step * 4, full)
        code.emit("bar.warp.sync", ALL_LANES)
        ring.advance()

    def statistic(self, slot: Index, which: int, query: Index) -> Address:
        return self.scope.in_shared(((slot * 3 + which) * self.step + query) * 4 + self.statistics_start)

    def consume(self, warp: Index) -> None:
        scope, code = self.scope, self.code
        self.warpgroup = warp // 4
        if self.tile.is_pingpong:
            following = (self.warpgroup + 1) % self.consumers
            self.turns = [scope.register(each + _FIRST_TURN_BARRIER) for each in (self.warpgroup, following)]
            is_first = scope.is_below(self.warpgroup, 1)
            with scope.when(scope.is_below(following, 1)):
                code.emit("bar.arrive", self.turns[1], 2 * _WARPGROUP)
        with self.each_own_tile() as own_tile:
            self.top = own_tile * self.tile.rows + warp * 16
            self.lines = [self.top + self.lane // 4 + 8 * half for half in range(2)]
            self.multiply(Walk(self, own_tile))
        if self.tile.is_pingpong:
            with scope.when(is_first):  # takes the turn that was passed on last
                code.emit("bar.sync", self.turns[0], 2 * _WARPGROUP)

    @abc.abstractmethod
    def multiply(self, walk: Walk) -> None:
        """All of a warpgroup's work on one own tile."""

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Ping-pong: a warpgroup waits at its own named barrier, starts its products, and arrives at the next one's."""
        if self.tile.is_pingpong:
            self.code.emit("bar.sync", self.turns[0], 2 * _WARPGROUP)
        yield
        if self.tile.is_pingpong:
            self.code.emit("bar.arrive", self.turns[1], 2 * _WARPGROUP)

    def descriptors(self, stage: Index, offsets: Sequence[int], between_boxes: int = 16) -> list[Register]:
        """One for each 16 of k, at these offsets in a stage. Only a transposed operand uses `between_boxes`."""
        code, address = self.code, self.scope.in_shared(stage)
        fixed = matrix_descriptor(swizzle=128, stride_bytes=8 * LINE_BYTES, leading_bytes=between_boxes)
        assert isinstance(address.base, Register)
        base = code.compute("cvt.u64.u32", code.compute("bfe.u32", address.base, 4, 14))
        return [code.compute("add.u64", base, fixed + (address.offset + offset >> 4)) for offset in offsets]

    def start_scores(self, own_stage: Index, own: Matrix, stage: Index, other: Matrix) -> Accumulators:
        """Starts the dot products of the warpgroup's 64 rows with each row of the other tile."""
        code, scores = self.code, [[self.code.register("f32") for _ in range(4)] for _ in range(0, self.step, 8)]
        left, right = (
            self.descriptors(
                start, [x.offset + k // BOX * x.rows * LINE_BYTES + k % BOX * 2 for k in range(0, x.width, 16)]
            )
            for start, x in ((own_stage + self.warpgroup * (64 * LINE_BYTES), own), (stage, other))
        )
        code.emit("wgmma.fence.sync.aligned")
        for n, pair in enumerate(zip(left, right, strict=True)):
            code.emit(self.opcode(self.step), [*itertools.chain(*scores)], *pair, int(n > 0), 1, 1, 0, 0)
        code.emit("wgmma.commit_group.sync.aligned")
        return scores

    def start_sums(self, sums: Accumulators, weights: list[Register], stage: Index, other: Matrix) -> None:
        """Starts sums += weights @ other, with the weights in registers."""
        offsets = [other.offset + row * LINE_BYTES for row in range(0, self.step, 16)]
        right = self.descriptors(stage, offsets, other.rows * LINE_BYTES)
        self.code.emit("wgmma.fence.sync.aligned")
        for n, each in enumerate(right):
            self.code.emit(
                self.opcode(8 * len(sums)), [*itertools.chain(*sums)], weights[4 * n :][:4], each, 1, 1, 1, 1
            )
        self.code.emit("wgmma.commit_group.sync.aligned")

    def opcode(self, columns: int) -> str:
        return f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{self.dtype}.{self.dtype}"

    def await_products(self, running: int = 0) -> None:
        self.code.emit("wgmma.wait_group.sync.aligned", running)

    def packed(self, weights: Accumulators) -> list[Register]:
        """The accumulators of one product, rounded in pairs, are laid out as the next one's left operand."""
        return [arithmetic.packed(self.code, self.dtype, xs[n + 1], xs[n]) for xs in weights for n in (0, 2)]

    def store_row(self, op: Op, line: Index, values: Sequence[Register], columns: int) -> None:
        """Neighbouring lanes exchange pairs of columns, so that four lanes write a whole sector."""
        scope, code, is_odd = self.scope, self.code, self.lane % 2
        row = members.chunk_at(scope, line, self.sizes.own, 1, self.batch * self.sizes.own)
        first = row.index * columns + (is_odd * 2 + self.lane % 4 // 2) * 4
        places = [scope.locate(op, first + at + lanes(4)) for at in range(0, columns, 16)]
        if not DTYPES[op.dtype].is_half or columns % 16 or any(index.run < 4 for _, index in places):
            super().store_row(op, line, values, columns)
            return
        takes_second = code.compute("setp.ne.u32", scope.number(is_odd), 0)
        for at, (buffer, index) in enumerate(places):
            low, high = (arithmetic.packed(code, op.dtype, values[n + 1], values[n]) for n in (4 * at, 4 * at + 2))
            other = members.shuffle(code, "bfly", code.compute("selp.b32", low, high, takes_second), 1)
            words = [code.compute("selp.b32", *pair, takes_second) for pair in ((other, low), (high, other))]
            code.emit("st.global.v2.b32", scope.access(buffer, index.at(0), op.dtype, 4), words, when=row.is_inside)

    def needs_repair(self, sums: Accumulators, totals: Sequence[Register] = ()) -> list[Register]:
        """For each of the thread's rows, whether it needs repair. A total of NaN comes from a score that is seen."""
        scope, code, tests = self.scope, self.code, []
        for half, line in enumerate(self.lines) if self.leaves_out_terms else ():
            test = arithmetic.any_non_finite(code, in_row(sums, half))
            test = code.compute("setp.num.and.f32", totals[half], totals[half], test) if totals else test
            tests.append(scope.both(test, scope.is_below(line, self.sizes.own)) or test)
        return tests

    def repair(self, non_finite: list[Register], method: Callable[[Repair], None]) -> None:
        """Calls the method for each of the warp's 16 rows that `needs_repair` found."""
        if not non_finite:
            return
        scope, code = self.scope, self.code
        with scope.when(code.compute("vote.sync.any.pred", code.compute("or.pred", *non_finite), ALL_LANES)):
            code.emit("bar.warp.sync", ALL_LANES)  # orders the first stores before these
            upper, lower = (code.compute("vote.sync.ballot.b32", test, ALL_LANES) for test in non_finite)
            # Lane n answers for row n.
            quads = code.compute("selp.b32", upper, lower, scope.is_below(self.lane, 8))  # type: ignore[arg-type]
            quad = code.compute("bfe.u32", quads, scope.number(self.lane % 8 * 4), 4)
            with each_bit(self, code.compute("setp.ne.and.u32", quad, 0, scope.is_below(self.lane, 16))) as row:  # type: ignore[arg-type]
                method(Repair(self, self.top + row))
