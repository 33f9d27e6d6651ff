"""Goes through the tiles of the streamed side, and skips those that are wholly masked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ricci.lang.gpu.attention import bounds
from ricci.lang.gpu.indices import ZERO, Index, through
from ricci.lang.gpu.kernels.attention.scores import AttentionEmitter, Place
from ricci.lang.gpu.kernels.members import ALL_LANES, WARP
from ricci.lang.gpu.tiling import ceil_div
from ricci.lang.ir import attention_terms as terms
from ricci.lang.ir.attention_terms import COLUMN, ROW, Term
from ricci.ptx.builder import Register


class Walk:
    """The lanes of a warp bound the mask in 32 tiles at a time, and keep the answers as bits.

    It visits every `stride`th tile from `start`. A whole warp must call each method.
    """

    def __init__(self, emitter: AttentionEmitter, own_tile: Index, start: Index = ZERO, stride: int = 1) -> None:
        self.emitter, self.own_tile, self.start, self.stride = emitter, own_tile, start, stride
        self.scope, self.code, self.sizes, self.step = emitter.scope, emitter.code, emitter.sizes, emitter.step
        self.tiles = ceil_div(self.sizes.streamed, self.step)
        self.count = ceil_div(self.tiles, stride)
        self.has_partial_tiles = emitter.formula.is_masked or self.sizes.streamed % self.step > 0
        self.base, self.number = self.code.constant("u32", 0, "base"), self.code.register("u32", "tile")
        self.waiting, self.partial = self.code.register("b32", "waiting"), self.code.register("b32", "partial")
        self.is_valid = self.code.register("pred", "has_tile")  # whether `number` is a tile, or the walk has ended
        for x in terms.parts(emitter.formula.is_seen):
            if x.function == "operand" and not x.varies:  # such as a length, which is then loaded only once
                emitter.value(x, Place(emitter.batch, ZERO, ZERO))
        self.classify()

    def tile(self, number: Index) -> Index:
        return number * self.stride + self.start

    def classify(self) -> None:
        scope, code, lane = self.scope, self.code, self.emitter.lane
        with scope.branch():
            base = scope.variable(self.base, self.count) if self.count > WARP else ZERO
            tile = self.tile(base + lane)
            always, ever = bounds.of_mask(self.emitter.formula.is_seen)
            is_live = scope.both(self.bound(ever, tile.clamped(self.tiles)), scope.is_below(tile, self.tiles))
            assert is_live
            code.emit("vote.sync.ballot.b32", self.waiting, is_live, ALL_LANES)
            if self.has_partial_tiles:
                is_inside = scope.is_below(tile, self.sizes.streamed // self.step)
                is_whole = scope.both(self.bound(always, tile.clamped(self.tiles)), is_inside)
                code.emit("vote.sync.ballot.b32", self.partial, code.compute("not.pred", is_whole), ALL_LANES)  # type: ignore[arg-type]

    def bound(self, term: Term, tile: Index) -> Register:
        emitter, sizes = self.emitter, self.sizes
        sides = [(self.own_tile, sizes.tile.rows, sizes.own), (tile, self.step, sizes.streamed)]
        rows, columns = sides[::-1] if sizes.owns_keys else sides

        def leaf(x: Term) -> Register:
            if x.function != "extreme":
                return emitter.value(x, Place(emitter.batch, ZERO, ZERO))
            of, reduction = x.value
            if of not in (ROW, COLUMN):
                table = dict(sizes.extremes)[of.value, reduction]
                index = through(table.batch, emitter.batch) + rows[0] * table.row + columns[0] * table.column
                return self.scope.read(emitter.op.inputs[table.position], index)[0]
            number, size, length = rows if of is ROW else columns
            return self.scope.register((number * size + (size - 1) * (reduction == "max")).clamped(length))

        result: Register = terms.evaluated(term, leaf, emitter.applied)
        return result

    def advance(self) -> None:
        """Moves to the next tile, which is the first at the first call."""
        code = self.code
        if self.count > WARP:
            with code.loop("refill") as end:
                code.emit("bra.uni", end, when=code.compute("setp.ne.b32", self.waiting, 0))
                code.emit("bra.uni", end, when=code.compute("setp.ge.u32", self.base, self.count - WARP))
                code.emit("add.u32", self.base, self.base, WARP)
                self.classify()
        code.emit("setp.ne.b32", self.is_valid, self.waiting, 0)
        lowest = code.compute("clz.b32", code.compute("brev.b32", self.waiting))
        code.emit("add.u32", self.number, self.base, lowest)
        code.emit("and.b32", self.waiting, self.waiting, code.compute("sub.u32", self.waiting, 1))

    def current(self) -> tuple[Index, Register | None]:
        """The tile's first row, and whether some of it is not seen. Neither changes when the walk moves on."""
        code, is_partial = self.code, None
        if self.has_partial_tiles:
            shifted = code.compute("shr.u32", self.partial, code.compute("sub.u32", self.number, self.base))
            is_partial = code.compute("setp.ne.b32", code.compute("and.b32", shifted, 1), 0)
        tile = self.scope.register(self.tile(self.scope.variable(self.number, self.count + WARP)))
        return self.scope.variable(code.compute("min.u32", tile, self.tiles - 1), self.tiles) * self.step, is_partial

    @contextlib.contextmanager
    def remaining(self) -> Iterator[tuple[Index, Register | None]]:
        """Loops over the tiles after the current one."""
        with self.scope.branch(), self.code.loop("tiles") as end:
            self.advance()
            self.code.emit("bra.uni", end, when=~self.is_valid)
            yield self.current()


class CausalWalk:
    """A `Walk` for no mask or the causal one, whose tiles are a range. A counter needs fewer registers than bits do."""

    def __init__(self, emitter: AttentionEmitter, own_tile: Index) -> None:
        self.scope, self.code, self.step, sizes = emitter.scope, emitter.code, emitter.step, emitter.sizes
        self.tiles, top = ceil_div(sizes.streamed, self.step), own_tile * sizes.tile.rows
        start, last = ZERO, ZERO + (self.tiles - 1)
        if emitter.formula.is_masked and sizes.owns_keys:
            start = (top // self.step).clamped(self.tiles)
        elif emitter.formula.is_masked:
            last = ((top + (sizes.tile.rows - 1)) // self.step).clamped(self.tiles)
        self.start, self.last, self.number = start, self.scope.number(last), self.code.register("u32", "tile")
        self.is_valid, self.has_begun = self.code.register("pred", "has_tile"), False

    def advance(self) -> None:
        if self.has_begun:
            self.code.emit("add.u32", self.number, self.number, 1)
        else:
            self.code.emit("mov.u32", self.number, self.scope.number(self.start))
        self.code.emit("setp.le.u32", self.is_valid, self.number, self.last)
        self.has_begun = True

    def current(self) -> tuple[Index, Register | None]:
        """Every tile counts as partial, since a branch around the mask would cost registers too."""
        tile = self.scope.variable(self.code.compute("mov.u32", self.number), self.tiles)
        return tile * self.step, self.scope.constant(True, "bool")
