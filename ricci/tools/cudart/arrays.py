"""CUDA arrays, which textures and surfaces read. Here they are plain device memory, with no padding."""

from __future__ import annotations

from ctypes import c_size_t, c_uint

from ricci.reference.engine.textures import ChannelKind, Level, Texels
from ricci.tools.cudart import allocations, streams
from ricci.tools.cudart.allocations import Kind
from ricci.tools.cudart.boxes import Box, box_at
from ricci.tools.cudart.entries import Handle, Origin, Pointer, Size, Unsigned, entry
from ricci.tools.cudart.status import Lacking, Refusal, Status
from ricci.tools.cudart.structs import ChannelFormatDesc, Extent

_LAYERED, _SURFACE, _CUBEMAP, _GATHER = 1, 2, 4, 8
_FACES = 6


def texels_of(format: ChannelFormatDesc, levels: list[Level], rank: int) -> Texels:
    if format.f > ChannelKind.FLOAT + 1:
        raise Lacking(f"the cudaChannelFormatKind {format.f}")
    bits = [format.x, format.y, format.z, format.w]
    channels = 4 - bits.count(0)
    sizes = (16, 32) if format.f == ChannelKind.FLOAT else (8, 16, 32) if format.f < ChannelKind.FLOAT else ()
    if channels not in (1, 2, 4) or format.x not in sizes or bits[:channels] != [format.x] * channels:
        raise Refusal(
            f"the channels have {bits} bits. Use 1, 2 or 4 of one size: 8, 16 or 32 bits, or 16 or 32 for floats.",
            Status.INVALID_CHANNEL_DESCRIPTOR,
        )
    return Texels(levels, rank, channels, format.x // 8, format.f)


class Array(Handle):
    noun = "array"

    def __init__(self, format: ChannelFormatDesc, extent: Extent, flags: int) -> None:
        streams.refuse_during_capture()
        if flags & ~(_LAYERED | _SURFACE | _CUBEMAP | _GATHER):
            raise Lacking(f"arrays with the flags {flags:#x}")
        is_layered, is_cube = bool(flags & _LAYERED), bool(flags & _CUBEMAP)
        self.format, self.extent, self.flags = ChannelFormatDesc.from_buffer_copy(format), extent, flags
        self.rows, self.slices = max(extent.height, 1), max(extent.depth, 1)
        layers, rest = divmod(extent.depth, _FACES if is_cube else 1)
        if is_cube and (rest or extent.width != extent.height or not (layers if is_layered else layers == 1)):
            raise Refusal("a cubemap's width and height are equal, and its depth is 6 for each layer.")
        if not extent.width or (not extent.depth if is_layered else extent.depth and not extent.height):
            raise Refusal(f"the extent is ({extent.width}, {extent.height}, {extent.depth}). Only the last may be 0.")
        rank = 1 + bool(extent.height) + bool(extent.depth and not is_layered and not is_cube)
        texels = texels_of(format, [], rank)
        self.element_bytes = texels.channels * texels.channel_bytes
        self.pitch = extent.width * self.element_bytes
        self.allocation = allocations.new(Kind.DEVICE, self.pitch * self.rows * self.slices)
        self.allocation.map()
        level = Level(self.allocation.start, extent.width, self.rows, self.slices if rank == 3 else 1, self.pitch)
        self.texels = texels._replace(levels=[level], layers=layers if is_layered else 0, is_cube=is_cube)
        super().__init__()

    def box(self, role: str, x: int, y: int, z: int, width: int, height: int, depth: int = 1) -> Box:
        """`x` and `width` are in bytes."""
        ends, limits = (x + width, y + height, z + depth), (self.pitch, self.rows, self.slices)
        if any(map(int.__gt__, ends, limits)):
            raise Refusal(f"the {role} ends at {ends}, in bytes, rows and slices, but its array has {limits}.")
        start = self.allocation.start + (z * self.rows + y) * self.pitch + x
        return box_at(role, start, width, height, depth, self.pitch, self.rows)

    def run(self, role: str, x: int, y: int, nbytes: int) -> Box:
        """Bytes that go on from one row to the next."""
        self.box(role, x, y, 0, 0, 1)
        return box_at(role, self.allocation.start + y * self.pitch + x, nbytes)

    def destroy(self) -> None:
        super().destroy()
        streams.wait_for_all()
        if self.allocation.is_mapped:  # cudaDeviceReset frees it too
            self.allocation.forget()
            self.allocation.unmap(Origin())


class Mipmap(Handle):
    noun = "mipmapped array"

    def __init__(self, format: ChannelFormatDesc, extent: Extent, count: int, flags: int) -> None:
        has_depth = not flags & (_LAYERED | _CUBEMAP)
        count = min(max(count, 1), max(extent.width, extent.height, extent.depth * has_depth, 1).bit_length())
        self.levels = []
        for level in range(count):
            width, height, depth = (
                each and max(each >> level, 1) for each in (extent.width, extent.height, extent.depth)
            )
            self.levels.append(Array(format, Extent(width, height, depth if has_depth else extent.depth), flags))
        self.texels = self.levels[0].texels._replace(levels=[each.texels.levels[0] for each in self.levels])
        super().__init__()


@entry("cudaMalloc3DArray")
def allocate_box(array: Pointer[c_size_t], format: ChannelFormatDesc, extent: Extent, flags: Unsigned) -> None:
    array.set(Array(format, extent, flags).handle)


@entry("cudaMallocArray")
def allocate(array: Pointer[c_size_t], format: ChannelFormatDesc, width: Size, height: Size, flags: Unsigned) -> None:
    allocate_box(array, format, Extent(width, height, 0), flags)


@entry("cudaFreeArray")
def free(handle: Size) -> None:
    if handle:
        Array.of(handle).destroy()


@entry("cudaMallocMipmappedArray")
def allocate_mipmap(
    mipmap: Pointer[c_size_t], format: ChannelFormatDesc, extent: Extent, count: Unsigned, flags: Unsigned
) -> None:
    mipmap.set(Mipmap(format, extent, count, flags).handle)


@entry("cudaGetMipmappedArrayLevel")
def get_level(array: Pointer[c_size_t], mipmap: Mipmap, level: Unsigned) -> None:
    if level >= len(mipmap.levels):
        raise Refusal(f"the level is {level}, but the last is {len(mipmap.levels) - 1}.")
    array.set(mipmap.levels[level].handle)


@entry("cudaFreeMipmappedArray")
def free_mipmap(mipmap: Mipmap) -> None:
    for each in (mipmap, *mipmap.levels):
        each.destroy()


@entry("cudaGetChannelDesc")
def get_format(format: Pointer[ChannelFormatDesc], array: Array) -> None:
    format.set(array.format)


@entry("cudaArrayGetInfo")
def get_info(format: Pointer[ChannelFormatDesc], extent: Pointer[Extent], flags: Pointer[c_uint], array: Array) -> None:
    format.set_if_given(array.format)
    extent.set_if_given(array.extent)
    flags.set_if_given(array.flags)
