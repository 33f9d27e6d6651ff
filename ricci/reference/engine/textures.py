"""Texture and surface objects: the `Texture` of texture.c, in the device's memory."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ricci.reference.engine.allocations import MemoryRange

MAX_LEVELS = 18
_LAYOUT = struct.Struct(f"<8s19q3dq{5 * MAX_LEVELS}q")


class AddressMode(IntEnum):
    WRAP = 0
    CLAMP = 1
    MIRROR = 2
    BORDER = 3


class ChannelKind(IntEnum):
    SIGNED = 0
    UNSIGNED = 1
    FLOAT = 2


class Level(NamedTuple):
    """One image of a mipmap. Its rows, slices and layers follow each other."""

    address: int
    width: int
    height: int
    depth: int
    pitch: int


class Texels(NamedTuple):
    levels: Sequence[Level]
    rank: int
    channels: int
    channel_bytes: int
    kind: int
    layers: int = 0  # 0 if it is not layered
    is_cube: bool = False
    is_buffer: bool = False  # plain memory, which has no addressing and no filter


class Sampler(NamedTuple):
    address_modes: Sequence[int] = (AddressMode.BORDER,) * 3
    is_filtered: bool = False
    is_normalized: bool = False
    gives_fractions: bool = False  # of an integer type's largest value
    is_srgb: bool = False
    border: Sequence[int] = (0,) * 4  # the bits of each channel's result
    filters_levels: bool = False
    level_bias: float = 0
    lowest_level: float = 0
    highest_level: float = 0


def texture_object(texels: Texels, sampler: Sampler) -> MemoryRange:
    """The handle is the result's address, and is valid while the result lives."""
    if texels.is_buffer:
        sampler = Sampler(gives_fractions=sampler.gives_fractions, is_srgb=sampler.is_srgb)
    if not sampler.is_normalized:  # Only normalized coordinates wrap or mirror.
        modes = [each if each == AddressMode.BORDER else AddressMode.CLAMP for each in sampler.address_modes]
        sampler = sampler._replace(address_modes=modes)
    return _written(b"RTexture", texels, sampler)


def surface_object(texels: Texels) -> MemoryRange:
    if texels.is_cube:  # A surface's faces are its layers.
        texels = texels._replace(is_cube=False, layers=6 * max(texels.layers, 1))
    return _written(b"RSurface", texels, Sampler())


def _written(mark: bytes, texels: Texels, sampler: Sampler) -> MemoryRange:
    levels = [number for level in texels.levels for number in level]
    data = _LAYOUT.pack(
        *(mark, texels.rank, texels.layers, texels.is_cube, texels.is_buffer),
        *(texels.channels, texels.channel_bytes, texels.kind),
        *(sampler.gives_fractions, sampler.is_srgb, sampler.is_normalized, sampler.is_filtered, sampler.filters_levels),
        *sampler.address_modes,
        *sampler.border,
        *(sampler.level_bias, sampler.lowest_level, sampler.highest_level, len(texels.levels)),
        *levels,
        *[0] * (5 * MAX_LEVELS - len(levels)),
    )
    memory = MemoryRange(len(data))
    memory.initialize(data)
    return memory
