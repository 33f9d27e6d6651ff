"""A copy between arrays with any strides."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from ricci._core.memory.transfer import Found
from ricci._core.memory.views import strided
from ricci.dtypes import Element
from ricci.errors import ArgumentError
from ricci.ptx.builder import Address, Builder, Register, Symbol
from ricci.templates import elements, tuning
from ricci.templates.elements import COPYABLE, VECTOR_BYTES, element_for
from ricci.templates.grid_stride import GridPosition, Pointer, grid_stride_loop
from ricci.templates.template import BoundCall, Template, ceil_div

MAX_AXES = 8
# An axis as the kernel reads it: the two strides, the extent, and the multiplier and shift that divide by it.
_RECORD = struct.Struct("<qqQQI4x")
_SOURCE_STRIDE, _TARGET_STRIDE, _EXTENT, _MULTIPLIER, _SHIFT = range(0, 40, 8)
_TABLE_BYTES = MAX_AXES * _RECORD.size


def strided_copy(dtype: object = "float32") -> StridedCopy:
    """Makes a kernel that copies between views with any strides.

    Parameters
    ----------
    dtype : dtype or str
        Any but a complex type.

    Returns
    -------
    Template
        Call it with `(x, out)`, which have one shape. Up to 8 axes may remain once adjacent ones are merged.
    """
    return _strided_copy(element_for("strided_copy", dtype, COPYABLE))


class Axis(NamedTuple):
    source_stride: int  # in bytes
    target_stride: int
    extent: int

    def record(self) -> bytes:
        # index // extent is (index * multiplier) >> (64 + shift), for any index below 2**63.
        shift = (self.extent - 1).bit_length() - 1
        return _RECORD.pack(*self, ceil_div(1 << (64 + shift), self.extent), shift)


class StridedCopy(Template):
    _takes_strides = True

    def __init__(self, element: Element) -> None:
        self._element = element
        self._threads, self._tile = tuning.THREADS, tuning.THREADS * tuning.STRIDED_UNROLL
        arrays = [f"const {element.short}* x", f"{element.short}* out"]
        signature = [*arrays, "u64 n", f"const bytes[{_TABLE_BYTES}] axes", "u32 rank", "bool has_runs"]
        super().__init__(_build_kernel(element), signature, ["x", "out"])

    def _bind(self, *args: Any) -> BoundCall:
        x, out = self._find("x", args[0], self._element), self._find("out", args[1], self._element)
        self._check_shapes(x, out)
        size, n = self._element.size, math.prod(x.shape)
        axes = _merged_axes(x, out, size) if n > 1 else []
        self._check_axes(axes, x, out)
        has_runs = _has_runs(axes, size)
        lanes = VECTOR_BYTES // size if has_runs and (x.address | out.address) % VECTOR_BYTES == 0 else 1
        launcher = self.kernel[ceil_div(n, self._tile * lanes), self._threads]
        table = b"".join(axis.record() for axis in axes).ljust(_TABLE_BYTES, b"\0")
        return launcher, strided(x.array), strided(out.array), n, table, max(len(axes), 1), has_runs

    def _check_axes(self, axes: Sequence[Axis], x: Found, out: Found) -> None:
        size = self._element.size
        if len(axes) > MAX_AXES:
            raise ArgumentError(
                f"strided_copy: these views have {len(axes)} axes that cannot be merged, and the limit is "
                f"{MAX_AXES}. Copy them a slice at a time."
            )
        if any(axis.source_stride % size or axis.target_stride % size for axis in axes):
            raise ArgumentError(
                f"strided_copy: a stride is not a multiple of the element's {size} bytes. Pass aligned arrays."
            )
        are_same = x.address == out.address and all(axis.source_stride == axis.target_stride for axis in axes)
        self._check_copy(x, out, size, are_same)


_strided_copy = functools.cache(StridedCopy)


def _merged_axes(x: Found, out: Found, size: int) -> list[Axis]:
    """The fewest axes that describe the copy, fastest in `out` first, so that writes coalesce."""
    dense = [size * math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))]
    axes = map(Axis, x.strides or dense, out.strides or dense, x.shape)
    merged: list[Axis] = []
    for axis in sorted((each for each in axes if each.extent > 1), key=lambda each: abs(each.target_stride)):
        inner = merged[-1] if merged else None
        if inner and axis[:2] == (inner.source_stride * inner.extent, inner.target_stride * inner.extent):
            merged[-1] = inner._replace(extent=inner.extent * axis.extent)
        else:
            merged.append(axis)
    return merged


def _has_runs(axes: Sequence[Axis], size: int) -> bool:
    """Whether aligned arrays with these axes can be copied in vectors."""
    if not axes or axes[0][:2] != (size, size):
        return False
    row = axes[0].extent * size
    return all((row | axis.source_stride | axis.target_stride) % VECTOR_BYTES == 0 for axis in axes[1:])


def _build_kernel(element: Element) -> Builder:
    k = Builder("strided_copy")
    x, out = Pointer.parameter(k, "x", element).base, Pointer.parameter(k, "out", element).base
    n = k.compute("ld.param.u64", Address(k.parameter("n", "u64")), name="n")
    table = k.struct_parameter("axes", _TABLE_BYTES, 8)
    rank = k.compute("ld.param.u32", Address(k.parameter("rank", "u32")), name="rank")
    has_runs = k.compute("setp.ne.u32", k.compute("ld.param.u8", Address(k.parameter("has_runs", "u8"))), 0)
    excess = k.compute("and.b64", k.compute("or.b64", x, out), VECTOR_BYTES - 1)
    head = k.compute("selp.u64", 0, n, k.compute("setp.eq.and.b64", excess, 0, has_runs), name="head")

    def visit(indices: Sequence[Register], count: int) -> None:
        sources, targets = _locate(k, table, rank, x, out, indices)
        loaded = [elements.load_words(k, tuning.LOAD, Address(source), element, count) for source in sources]
        for target, words in zip(targets, loaded, strict=True):
            elements.store_words(k, tuning.STORE, Address(target), element, count, words)

    grid_stride_loop(k, GridPosition.read(k), head, n, VECTOR_BYTES // element.size, tuning.STRIDED_UNROLL, visit)
    return k


def _locate(
    k: Builder, table: Symbol, rank: Register, x: Register, out: Register, indices: Sequence[Register]
) -> tuple[list[Register], list[Register]]:
    """The addresses in `x` and in `out` of the elements with these indices."""
    sources, targets = ([k.compute("mov.u64", base) for _ in indices] for base in (x, out))

    def field(axis: int, offset: int, type: str = "u64") -> Register:
        return k.compute(f"ld.param.{type}", Address(table, axis * _RECORD.size + offset))

    def advance(axis: int, coordinates: Sequence[Register]) -> None:
        for addresses, stride in ((sources, field(axis, _SOURCE_STRIDE)), (targets, field(axis, _TARGET_STRIDE))):
            for address, coordinate in zip(addresses, coordinates, strict=True):
                k.emit("mad.lo.u64", address, coordinate, stride, address)

    located = k.label("located")
    for axis in range(MAX_AXES - 1):
        with k.if_(k.compute("setp.eq.u32", rank, axis + 1)):  # the outermost axis needs no division
            advance(axis, indices)
            k.emit("bra", located)
        extent, multiplier, shift = field(axis, _EXTENT), field(axis, _MULTIPLIER), field(axis, _SHIFT, "u32")
        outer = [k.compute("shr.u64", k.compute("mul.hi.u64", index, multiplier), shift) for index in indices]
        pairs = zip(indices, outer, strict=True)
        advance(axis, [k.compute("sub.u64", index, k.compute("mul.lo.u64", each, extent)) for index, each in pairs])
        indices = outer
    advance(MAX_AXES - 1, indices)
    k.place(located)
    return sources, targets
