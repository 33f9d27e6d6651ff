"""Kernels that reduce an array to one value."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ricci import dtypes
from ricci._core.launch.launcher import Launcher
from ricci.dtypes import Element
from ricci.ptx.builder import Address, Builder, Register
from ricci.templates import elements, tuning
from ricci.templates._binding import Binder
from ricci.templates.elements import FLOATS, NUMBERS, compute_type, element_for
from ricci.templates.elementwise import scalar_dtype
from ricci.templates.grid_reduction import MAX_BLOCKS, GridReduction
from ricci.templates.grid_stride import GridPosition, Pointer, aligned_grid_stride_loop
from ricci.templates.template import Template


def sum(dtype: object = "float32") -> Reduction:
    """Makes a kernel that adds up all of `x`.

    Parameters
    ----------
    dtype : dtype or str
        A float or an integer type.

    Returns
    -------
    Template
        Call it with `(x, out)`. `out` has one element: float32 for the 16-bit floats, 64 bits wide for integers, and
        otherwise of `dtype`.
    """
    return _reduction(_Sum, element_for("sum", dtype, NUMBERS))


def sum_of_squares(dtype: object = "float32") -> Reduction:
    """Makes a kernel that adds up the squares of `x`.

    Parameters
    ----------
    dtype : dtype or str
        A float or an integer type.

    Returns
    -------
    Template
        Call it with `(x, out)`, where `out` is as for `sum`.
    """
    return _reduction(SumOfSquares, element_for("sum_of_squares", dtype, NUMBERS))


def max(dtype: object = "float32") -> Reduction:
    """Makes a kernel that finds the largest element of `x`.

    Parameters
    ----------
    dtype : dtype or str
        A float or an integer type.

    Returns
    -------
    Template
        Call it with `(x, out)`. `out` has one element of `dtype`. It becomes NaN if any element is, and the lowest
        value if `x` is empty.
    """
    return _reduction(_Max, element_for("max", dtype, NUMBERS))


class _Arithmetic(ABC):
    """What a reduction computes."""

    name: str
    element: Element
    result: Element
    identity: float

    @abstractmethod
    def __init__(self, k: Builder, element: Element) -> None: ...

    @abstractmethod
    def combine(self, a: Register, b: Register) -> Register:
        """Joins two partial results."""

    def reduce(self, values: Sequence[Register]) -> Register:
        """The partial result of the few elements that a thread has loaded together."""
        return _pairwise(self.combine, values)


class _Sum(_Arithmetic):
    name = "sum"

    def __init__(self, k: Builder, element: Element) -> None:
        self.k, self.element = k, element
        self.identity = 0
        self.result = scalar_dtype(element) if element in FLOATS else dtypes.BY_SHORT[f"{str(element.short)[0]}64"]

    def combine(self, a: Register, b: Register) -> Register:
        return self.k.compute(f"{'add.rn' if self.element in FLOATS else 'add'}.{compute_type(self.result)}", a, b)

    def reduce(self, values: Sequence[Register]) -> Register:
        if self.element.is_integer and self.element.size < 4:
            return self._reduce_in_32_bits(values)
        return _pairwise(self.combine, [self._widen(value) for value in values])

    def _reduce_in_32_bits(self, values: Sequence[Register]) -> Register:
        return self._widen(_pairwise(functools.partial(self.k.compute, f"add.{compute_type(self.element)}"), values))

    def _widen(self, value: Register) -> Register:
        return elements.convert(self.k, value, self.element, self.result)


class SumOfSquares(_Sum):
    name = "sum_of_squares"

    def reduce(self, values: Sequence[Register]) -> Register:
        size = self.element.size
        multiply = "mul.rn" if self.element in FLOATS else "mul.wide" if size in (2, 4) else "mul.lo"
        squares = [self.k.compute(f"{multiply}.{compute_type(self.element)}", value, value) for value in values]
        return self._reduce_in_32_bits(squares) if size == 1 else _pairwise(self.combine, squares)


class _Max(_Arithmetic):
    name = "max"

    def __init__(self, k: Builder, element: Element) -> None:
        self.k, self.element, self.result = k, element, element
        self.identity = -math.inf if element in FLOATS else element.limits[0]

    def combine(self, a: Register, b: Register) -> Register:
        k, type = self.k, compute_type(self.element)
        if self.element.is_integer:
            return k.compute(f"max.{type}", a, b)
        # `max` drops NaNs, and `max.NaN` needs sm_80.
        keeps_a = k.compute(f"setp.gt.or.{type}", a, b, k.compute(f"setp.nan.{type}", a, a))
        return k.compute(f"selp.{type}", a, b, keeps_a)


def _pairwise(combine: Callable[[Register, Register], Register], values: Sequence[Register]) -> Register:
    """A tree, which has shorter dependency chains and smaller rounding errors than a running total."""
    half = len(values) // 2
    return combine(_pairwise(combine, values[:half]), _pairwise(combine, values[half:])) if half else values[0]


class Reduction(Binder, Template):
    """Its kernel takes `x, out, n`. Any grid is correct, and the grid decides the order of the operations."""

    def __init__(self, kind: type[_Arithmetic], element: Element) -> None:
        threads, lanes = tuning.REDUCTION_THREADS, elements.VECTOR_BYTES // element.size
        k = Builder(kind.name, threads=threads, resident_blocks=tuning.REDUCTION_RESIDENT_BLOCKS)
        arithmetic = kind(k, element)
        _build_kernel(k, arithmetic, threads)
        self._element, self._result = element, arithmetic.result
        self._tile = threads * lanes * tuning.REDUCTION_UNROLL
        self._blocks_per_sm = tuning.REDUCTION_RESIDENT_BLOCKS * tuning.REDUCTION_WAVES
        Template.__init__(self, k, [f"const {element.short}* x", f"{self._result.short}* out", "u64 n"], ["x", "out"])
        x = f"{kind.name}, argument x", "array", element.code, False
        out = f"{kind.name}, argument out", "single", self._result.code, True
        self._describe([x, out], self._tile, threads, self._blocks_per_sm, MAX_BLOCKS)

    def over(self, n: int) -> Launcher:
        """A launcher for `n` elements. It takes `n` again as its last argument, and does not check lengths."""
        return self.kernel[self._blocks(self._length(n))]


_reduction = functools.cache(Reduction)


def _build_kernel(k: Builder, arithmetic: _Arithmetic, threads: int) -> None:
    element, result, type = arithmetic.element, arithmetic.result, compute_type(arithmetic.result)
    x, out = Pointer.parameter(k, "x", element), Pointer.parameter(k, "out", result)
    n = k.compute("ld.param.u64", Address(k.parameter("n", "u64")), name="n")
    grid = GridReduction(k, threads, out.base, type, arithmetic.identity, arithmetic.combine)
    running = k.constant(type, arithmetic.identity, "running")

    thread, block, blocks = (k.compute("cvt.u64.u32", each) for each in (grid.thread, grid.block, grid.blocks))
    accumulate(k, arithmetic, running, GridPosition(thread, threads, block, blocks), x, n)
    with grid.total(running) as total:
        elements.store_words(k, "st.global", Address(out.base), result, 1, elements.pack(k, result, [total]))


def accumulate(
    k: Builder, arithmetic: _Arithmetic, running: Register, position: GridPosition, x: Pointer, n: Register
) -> None:
    """Combines this thread's elements of `x` into `running`."""
    element, type = arithmetic.element, compute_type(arithmetic.result)

    def visit(indices: Sequence[Register], count: int) -> None:
        loaded = [elements.load_words(k, tuning.REDUCTION_LOAD, x.at(k, index), element, count) for index in indices]
        values = [value for words in loaded for value in elements.unpack(k, element, count, words)]
        k.emit(f"mov.{type}", running, arithmetic.combine(running, arithmetic.reduce(values)))

    lanes = elements.VECTOR_BYTES // element.size
    aligned_grid_stride_loop(k, position, [x], n, lanes, tuning.REDUCTION_UNROLL, visit)
