"""Attention and its gradients in 16 bits on Hopper. Each warpgroup owns 64 rows, and weights stay in registers.

The gradient is two kernels, which both compute the weights. One kernel would save two products of seven, but its blocks
would add to the queries' gradient in an order that changes from call to call.
"""

from __future__ import annotations

from collections.abc import Callable

from ricci.lang.gpu.attention.tiling import BOX, padded
from ricci.lang.gpu.indices import Index
from ricci.lang.gpu.kernels import arithmetic, fragments, members
from ricci.lang.gpu.kernels.attention.pipeline import Pipeline
from ricci.lang.gpu.kernels.attention.repair import Repair
from ricci.lang.gpu.kernels.attention.scores import LOWEST, Accumulators, Places, each_score
from ricci.lang.gpu.kernels.attention.walk import Walk
from ricci.lang.ir.attention_terms import ONE
from ricci.lang.ir.primitives.attention import Attention
from ricci.ptx.builder import Register

Statistics = Callable[[int, int, int], Register]  # for one of the three, a fragment, and a register in it
_ROW_MAX, _LOGSUMEXP, _DELTA = range(3)


class Forward(Pipeline):
    """A tile's softmax runs while the tensor cores multiply the tile before it by its values."""

    def multiply(self, walk: Walk) -> None:
        scope, code, (keys, values) = self.scope, self.code, self.rings
        (q,), (k,), (v,) = self.own.matrices, keys.matrices, values.matrices
        sums = fragments.zeros(code, padded(v.width, BOX))
        row_maxes, totals = ([code.constant("f32", start) for _ in range(2)] for start in (LOWEST, 0))
        queries = self.own.take()

        def softmax(scores: Accumulators, first: Index, is_partial: Register | None) -> list[list[Register]]:
            """Gives the packed weights, and each row's decay."""
            keys.release()
            weights, decays = self.softmax_step(scores, self.places(first), is_partial, row_maxes)
            pairs = self.packed(self.with_factor(weights, self.places(first)))
            # The gradient needs the rounded weights to add up to 1, or an offset in the values would not cancel.
            if self.result(Attention.RESIDUE) and self.formula.factor is ONE:
                halves = [arithmetic.unpacked(code, pair, self.dtype, 2) for pair in pairs]
                weights = [upper + lower for upper, lower in zip(halves[::2], halves[1::2], strict=True)]
            self.add_up(totals, weights, decays)
            return [pairs, decays]

        def await_next_keys() -> None:
            walk.advance()
            with scope.when(walk.is_valid):
                keys.wait_until_full()

        await_next_keys()
        with scope.when(~walk.is_valid):
            self.own.release()
        with scope.when(walk.is_valid):
            with self.turn():
                scores = self.start_scores(queries, q, keys.stage(), k)
            self.await_products()
            earlier, _ = softmax(scores, *walk.current())
            await_next_keys()
            with scope.branch(), code.loop("tiles") as end:
                code.emit("bra.uni", end, when=~walk.is_valid)
                with self.turn():
                    scores = self.start_scores(queries, q, keys.stage(), k)
                    self.start_sums(sums, earlier, values.take(), v)
                self.await_products(running=1)
                pairs, decays = softmax(scores, *walk.current())
                await_next_keys()  # its branches keep ptxas from moving the next wait up, before the softmax
                self.await_products()
                values.release()
                self.rescale(sums, decays)
                for register, pair in zip(earlier, pairs, strict=True):
                    code.emit("mov.b32", register, pair)
            self.own.release()
            self.start_sums(sums, earlier, values.take(), v)
            self.await_products()
            values.release()
        totals = [members.shuffled(code, "sum", total, "f32", 4) for total in totals]
        non_finite = self.needs_repair(sums, totals)
        self.store_result(sums, totals)
        self.store_statistics(row_maxes, totals)
        self.repair(non_finite, Repair.forward)


class _Gradient(Pipeline):
    def weights(
        self, products: Accumulators, statistics: Statistics, places: Places, is_partial: Register | None
    ) -> tuple[Accumulators, Accumulators]:
        """The weights without the formula's factor, and the same times the slope of the score."""
        weights, sloped = [list(xs) for xs in products], [list(xs) for xs in products]
        for at, n in each_score(products):
            score = self.value(self.formula.score, places(at, n), products[at][n])
            shift = self.code.compute("neg.f32", statistics(_LOGSUMEXP, at, n))
            weights[at][n] = self.weight_of(score, statistics(_ROW_MAX, at, n), shift)
            sloped[at][n] = self.times(weights[at][n], self.slope, places(at, n), products[at][n])
        self.mask(is_partial, places, 0.0, weights, *([] if self.slope is ONE else [sloped]))
        return weights, sloped

    def score_gradients(
        self, sloped: Accumulators, upstream: Accumulators, statistics: Statistics, places: Places
    ) -> list[Register]:
        gradients = [list(xs) for xs in upstream]
        for at, n in each_score(upstream):
            excess = self.excess(
                upstream[at][n], statistics(_LOGSUMEXP, at, n), statistics(_DELTA, at, n), places(at, n)
            )
            gradients[at][n] = self.code.compute("mul.f32", sloped[at][n], excess)
        return self.packed(gradients)


class QueryGradient(_Gradient):
    def multiply(self, walk: Walk) -> None:
        (ring,) = self.rings
        (q, g), (k, v) = self.own.matrices, ring.matrices
        sums, rows = fragments.zeros(self.code, padded(k.width, BOX)), list(map(self.statistics, self.lines))
        own = self.own.take()

        def statistics(which: int, at: int, n: int) -> Register:
            return rows[n // 2][which]

        with walk.remaining() as (first, is_partial):
            stage, places = ring.take(), self.places(first)
            with self.turn():
                products, upstream = self.start_scores(own, q, stage, k), self.start_scores(own, g, stage, v)
            self.await_products(running=1)
            _, sloped = self.weights(products, statistics, places, is_partial)
            self.await_products()
            self.start_sums(sums, self.score_gradients(sloped, upstream, statistics, places), stage, k)
            self.await_products()
            ring.release()
        self.own.release()
        non_finite = self.needs_repair(sums)
        self.store(self.result(0), sums, self.gain, k.width)
        self.repair(non_finite, Repair.query_gradient)


class KeyGradient(_Gradient):
    """With the values' gradient. Everything is transposed, so that the keys are the rows."""

    def multiply(self, walk: Walk) -> None:
        code, sizes, (ring,) = self.code, self.sizes, self.rings
        (k, *v), (q, g) = self.own.matrices, ring.matrices
        keys = fragments.zeros(code, padded(q.width, BOX) * sizes.gives_keys)
        values = fragments.zeros(code, padded(g.width, BOX) * sizes.gives_values)
        own = self.own.take()
        with walk.remaining() as (first, is_partial):
            statistics, stage, places = self.by_column(ring.wait_until_full()), ring.stage(), self.places(first)
            with self.turn():
                products = self.start_scores(own, k, stage, q)
                upstream = self.start_scores(own, v[0], stage, g) if keys else []
            self.await_products(running=int(sizes.gives_keys))
            weights, sloped = self.weights(products, statistics, places, is_partial)
            self.await_products()
            gradients = self.score_gradients(sloped, upstream, statistics, places)
            if values:
                self.start_sums(values, self.packed(self.with_factor(weights, places)), stage, g)
            if keys:
                self.start_sums(keys, gradients, stage, q)
            self.await_products()
            ring.release()
        self.own.release()
        non_finite, (of_keys, of_values) = self.needs_repair(keys + values), self.key_results()
        self.store(of_keys, keys, self.gain, q.width)
        self.store(of_values, values, 1.0, g.width)
        self.repair(non_finite, Repair.key_gradient)

    def by_column(self, slot: Index) -> Statistics:
        """Loads each pair from shared memory when it is first needed, to hold few registers."""
        pairs: dict[tuple[int, int], list[Register]] = {}

        def statistics(which: int, at: int, n: int) -> Register:
            if (which, at) not in pairs:
                pairs[which, at] = [self.code.register("f32") for _ in range(2)]
                self.code.emit(
                    "ld.shared.v2.f32", pairs[which, at], self.statistic(slot, which, self.lane % 4 * 2 + 8 * at)
                )
            return pairs[which, at][n % 2]

        return statistics
