"""A copy and a transpose of 2-D arrays, through the tensor memory accelerator of sm_90."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ricci._core.launch.tensor_map import TensorMap
from ricci._core.memory.transfer import Found
from ricci.dtypes import Element
from ricci.errors import ArgumentError
from ricci.ptx.builder import SINK, Address, Builder, Register
from ricci.templates import elements, tuning
from ricci.templates.elements import COPYABLE, VECTOR_BYTES, element_for
from ricci.templates.template import BoundCall, Template, ceil_div

_MAP_BYTES = 128
_MAX_BOX_EXTENT = 256
_MAX_EXTENT = 2**30  # coordinates are signed 32-bit numbers, and the last tile may pass the end
_SWIZZLE = 128
_CHUNKS = _SWIZZLE // VECTOR_BYTES  # the swizzle permutes the 16-byte chunks of each row


def tma_copy(dtype: object = "float32") -> TmaCopy:
    """Makes a kernel that copies a 2-D array through TMA, on sm_90 or newer.

    Parameters
    ----------
    dtype : dtype or str
        Any but a complex type.

    Returns
    -------
    Template
        Call it with `(x, out)`. Addresses, row strides and the rows of `out` are multiples of 16 bytes.
    """
    return _tma_copy(element_for("tma_copy", dtype, COPYABLE))


def tma_transpose(dtype: object = "float32") -> TmaTranspose:
    """Makes a kernel that sets `out = x.T` through TMA, on sm_90 or newer.

    Parameters
    ----------
    dtype : dtype or str
        Any but a complex type.

    Returns
    -------
    Template
        Call it with `(x, out)`, laid out as for `tma_copy`.
    """
    return _tma_transpose(element_for("tma_transpose", dtype, COPYABLE))


class TmaTemplate(Template):
    """Its kernel takes a tensor map of each array, and how tiles are walked. A block moves one tile."""

    _takes_strides = True

    def __init__(
        self, code: Builder, element: Element, box: tuple[int, int], swizzle: int, tile: tuple[int, int], band: int
    ) -> None:
        self._element, self._box, self._swizzle, self._tile, self._band = element, box, swizzle, tile, band
        super().__init__(code, ["const tensormap x", "tensormap out", "u32 across", "u32 band"], ["x", "out"])

    def _bind(self, *args: Any) -> BoundCall:
        x, out = self._find("x", args[0], self._element), self._find("out", args[1], self._element)
        if len(x.shape) != 2 or max(x.shape) > _MAX_EXTENT:
            raise ArgumentError(
                f"{self._name}: x has shape {x.shape}. Reshape it to two axes of at most 2**30, or use strided_copy."
            )
        if out.shape != (wanted := self._result_shape(x.shape)):
            raise ArgumentError(f"{self._name}: out has shape {out.shape}, but x has {x.shape}. Make out {wanted}.")
        if 0 in x.shape:  # an empty array has no map
            return self.kernel[0], bytes(_MAP_BYTES), bytes(_MAP_BYTES), 0, 0
        if (row := out.shape[1] * self._element.size) % VECTOR_BYTES:
            raise ArgumentError(
                f"{self._name}: a row of out has {row} bytes, but TMA writes in units of 16 and would overrun it. "
                "Pad the rows to a multiple of 16 bytes, or use strided_copy."
            )
        self._check_copy(x, out, self._element.size)
        tiles_y, tiles_x = map(ceil_div, x.shape, self._tile)
        bands = ceil_div(tiles_y, self._band)
        band = ceil_div(tiles_y, bands)
        return self.kernel[bands * band * tiles_x], self._map("x", x), self._map("out", out), tiles_x, band

    def _map(self, name: str, found: Found) -> TensorMap:
        try:
            return TensorMap(found.array, self._box, swizzle=self._swizzle, l2_promotion=tuning.TMA_L2_PROMOTION)
        except ArgumentError as error:
            raise ArgumentError(f"{self._name}, argument {name}: {str(error).removeprefix('TensorMap: ')}") from None

    def _result_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


class TmaCopy(TmaTemplate):
    """One thread starts the loads of a few boxes, and stores each as it arrives."""

    def __init__(self, element: Element) -> None:
        columns = min(tuning.TMA_COPY_ROW_BYTES // element.size, _MAX_BOX_EXTENT)
        rows = tuning.TMA_COPY_BOX_BYTES // (columns * element.size)
        stages, nbytes = tuning.TMA_COPY_STAGES, tuning.TMA_COPY_BOX_BYTES
        tile = (stages * rows, columns)

        k = Builder("tma_copy", "sm_90", threads=1)
        x, out, top, left = _begin(k, tile)
        boxes = k.compute("mov.u32", k.shared("boxes", stages * nbytes, 128), name="boxes")
        barriers = _barriers(k, stages)
        corners = [(left, k.compute("add.u32", top, stage * rows)) for stage in range(stages)]
        for stage, barrier in enumerate(barriers):
            k.emit("mbarrier.arrive.expect_tx.shared.b64", SINK, barrier, nbytes)
            _load_box(k, Address(boxes, stage * nbytes), x, corners[stage], barrier)
        for stage, barrier in enumerate(barriers):
            _wait(k, barrier)
            _store_box(k, Address(boxes, stage * nbytes), out, corners[stage])
        _finish_stores(k)
        super().__init__(k, element, (rows, columns), 0, tile, 1)


class TmaTranspose(TmaTemplate):
    """A tile is a few squares. Threads transpose each in place, and it is stored at its mirror position."""

    def __init__(self, element: Element) -> None:
        side, (squares_y, squares_x) = _SWIZZLE // element.size, tuning.TRANSPOSE_SQUARES[element.size]
        count, nbytes, tile = squares_y * squares_x, side * _SWIZZLE, (squares_y * side, squares_x * side)

        k = Builder("tma_transpose", "sm_90", threads=count * _CHUNKS**2)
        x, out, top, left = _begin(k, tile)
        squares = k.compute("mov.u32", k.shared("squares", count * nbytes, _CHUNKS * _SWIZZLE), name="squares")
        thread = k.special("tid.x", "thread")
        is_leader = k.compute("setp.eq.u32", thread, 0, name="is_leader")
        corners = [
            (k.compute("add.u32", left, column * side), k.compute("add.u32", top, row * side))
            for row in range(squares_y)
            for column in range(squares_x)
        ]
        with k.if_(is_leader):
            (barrier,) = _barriers(k, 1)
            k.emit("mbarrier.arrive.expect_tx.shared.b64", SINK, barrier, count * nbytes)
            for index, corner in enumerate(corners):
                _load_box(k, Address(squares, index * nbytes), x, corner, barrier)
        k.emit("bar.sync", 0)
        _wait(k, barrier)
        square = k.compute("mad.lo.u32", k.compute("div.u32", thread, _CHUNKS**2), nbytes, squares, name="square")
        _transpose_square(k, element, square, thread)
        k.emit("fence.proxy.async.shared::cta")
        k.emit("bar.sync", 0)
        with k.if_(is_leader):
            for index, corner in enumerate(corners):
                _store_box(k, Address(squares, index * nbytes), out, corner[::-1])
            _finish_stores(k)
        super().__init__(k, element, (side, side), _SWIZZLE, tile, tuning.TRANSPOSE_BAND)

    def _result_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[::-1]


_tma_copy = functools.cache(TmaCopy)
_tma_transpose = functools.cache(TmaTranspose)


def _begin(k: Builder, tile: tuple[int, int]) -> tuple[Register, Register, Register, Register]:
    """The two maps, and the first row and column of this block's tile. Blocks go down `band` tiles, then right."""
    x, out = (k.compute("cvta.param.u64", k.struct_parameter(name, _MAP_BYTES, 64), name=name) for name in ("x", "out"))
    across = k.compute("ld.param.u32", Address(k.parameter("across", "u32")), name="across")
    band = k.compute("ld.param.u32", Address(k.parameter("band", "u32")), name="band")
    block = k.special("ctaid.x", "block")
    strip = k.compute("div.u32", block, band)
    row = k.compute("mad.lo.u32", k.compute("div.u32", strip, across), band, k.compute("rem.u32", block, band))
    top = k.compute("mul.lo.u32", row, tile[0], name="top")
    return x, out, top, k.compute("mul.lo.u32", k.compute("rem.u32", strip, across), tile[1], name="left")


def _barriers(k: Builder, count: int) -> list[Address]:
    storage = k.shared("barriers", 8 * count, 8)
    barriers = [Address(storage, 8 * index) for index in range(count)]
    for barrier in barriers:
        k.emit("mbarrier.init.shared.b64", barrier, 1)
    k.emit("fence.proxy.async.shared::cta")
    return barriers


def _load_box(k: Builder, box: Address, tensor: Register, corner: Sequence[Register], barrier: Address) -> None:
    opcode = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    k.emit(opcode, box, Address(tensor, coordinates=corner), barrier)


def _wait(k: Builder, barrier: Address) -> None:
    arrived = k.register("pred", "arrived")
    with k.loop("wait") as end:
        k.emit("mbarrier.try_wait.parity.shared.b64", arrived, barrier, 0)
        k.emit("bra", end, when=arrived)


def _store_box(k: Builder, box: Address, tensor: Register, corner: Sequence[Register]) -> None:
    k.emit("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group", Address(tensor, coordinates=corner), box)


def _finish_stores(k: Builder) -> None:
    k.comment("The block's shared memory must last until the stores have read it.")
    k.emit("cp.async.bulk.commit_group")
    k.emit("cp.async.bulk.wait_group.read", 0)


def _transpose_square(k: Builder, element: Element, square: Register, thread: Register) -> None:
    """A square is 8 by 8 patches, each one chunk wide. A thread moves one patch, transposing it in registers."""
    lanes = VECTOR_BYTES // element.size
    k.comment("Eight neighbouring threads take a diagonal of patches, which has no bank conflicts either way.")
    patch_x = k.compute("and.b32", thread, _CHUNKS - 1)
    patch_y = k.compute("xor.b32", patch_x, k.compute("bfe.u32", thread, 3, 3))

    def chunk(patch_row: Register, line: int, column: Register) -> Address:
        row = k.compute("mad.lo.u32", patch_row, lanes, line)
        swizzled = k.compute("xor.b32", column, k.compute("and.b32", row, _CHUNKS - 1))
        return Address(k.compute("mad.lo.u32", k.compute("mad.lo.u32", row, _CHUNKS, swizzled), VECTOR_BYTES, square))

    rows = [elements.load_words(k, "ld.shared", chunk(patch_y, line, patch_x), element, lanes) for line in range(lanes)]
    k.emit("bar.sync", 0)
    for line, words in enumerate(_transpose_patch(k, element.size, rows)):
        elements.store_words(k, "st.shared", chunk(patch_x, line, patch_y), element, lanes, words)


def _transpose_patch(k: Builder, size: int, rows: Sequence[Sequence[Register]]) -> list[list[Register]]:
    per_word = max(4 // size, 1)
    groups = [rows[first : first + per_word] for first in range(0, len(rows), per_word)]
    columns: list[list[Register]] = []
    for position in range(len(rows[0])):
        parts = [_transpose_words(k, [row[position] for row in group]) for group in groups]
        columns += map(list, zip(*parts, strict=True))
    return columns


def _transpose_words(k: Builder, words: Sequence[Register]) -> list[Register]:
    """Transposes one word, two words of two elements, or four of four."""
    if len(words) == 1:
        return list(words)
    if len(words) == 2:
        return [k.compute("prmt.b32", *words, selector) for selector in (0x5410, 0x7632)]
    upper, lower = (
        [k.compute("prmt.b32", *pair, each) for each in (0x5140, 0x7362)] for pair in (words[:2], words[2:])
    )
    return [word for pair in zip(upper, lower, strict=True) for word in _transpose_words(k, pair)]
