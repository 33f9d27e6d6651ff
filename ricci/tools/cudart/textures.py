"""Texture and surface objects."""

from __future__ import annotations

from ctypes import c_uint64
from typing import NamedTuple

from ricci.reference.engine import textures
from ricci.reference.engine.allocations import MemoryRange
from ricci.reference.engine.textures import ChannelKind, Level, Sampler, Texels
from ricci.tools.cudart import arrays, tasks
from ricci.tools.cudart.arrays import Array, Mipmap
from ricci.tools.cudart.boxes import box_at
from ricci.tools.cudart.entries import Address, Pointer, entry
from ricci.tools.cudart.status import Lacking, Refusal, Status
from ricci.tools.cudart.structs import ResourceDesc, TextureDesc

ADDRESS_ALIGNMENT, PITCH_ALIGNMENT = 512, 32
_ARRAY, _MIPMAP, _LINEAR, _PITCHED = range(4)  # cudaResourceType


class _Object(NamedTuple):
    memory: MemoryRange
    resource: ResourceDesc
    description: TextureDesc


_objects: dict[int, _Object] = {}


def _texels(resource: ResourceDesc) -> Texels:
    if resource.resType in (_ARRAY, _MIPMAP):
        return (Array.of(resource.pointer) if resource.resType == _ARRAY else Mipmap.of(resource.pointer)).texels
    if resource.resType not in (_LINEAR, _PITCHED):
        raise Refusal(f"{resource.resType} is no cudaResourceType. Zero the cudaResourceDesc, and then set it.")
    is_buffer = resource.resType == _LINEAR
    texels = arrays.texels_of(resource.desc, [], 1 if is_buffer else 2)
    element = texels.channels * texels.channel_bytes
    width, height, pitch = (resource.sizes[0] // element, 1, resource.sizes[0]) if is_buffer else resource.sizes
    if resource.pointer % ADDRESS_ALIGNMENT or (pitch % PITCH_ALIGNMENT and not is_buffer):
        raise Refusal(
            f"the address must be a multiple of {ADDRESS_ALIGNMENT} bytes, and a pitch of {PITCH_ALIGNMENT}. "
            "Use cudaMalloc or cudaMallocPitch."
        )
    # A fetch that passes the allocation's end faults then, so the whole texture need not lie in it.
    if not width * height or box_at("texture", resource.pointer, element).allocation is None:
        raise Refusal("the texture is empty, or is not memory that CUDA gave.")
    return texels._replace(levels=[Level(resource.pointer, width, height, 1, pitch)], is_buffer=is_buffer)


def _sampler(description: TextureDesc, texels: Texels) -> Sampler:
    is_integer = texels.kind != ChannelKind.FLOAT
    if description.seamlessCubemap or (description.maxAnisotropy > 1 and len(texels.levels) > 1):
        raise Lacking("seamless cubemaps and anisotropic filters")
    if any(not 0 <= mode <= textures.AddressMode.BORDER for mode in description.addressMode):
        raise Refusal("an address mode is no cudaTextureAddressMode. Zero the cudaTextureDesc, and then set it.")
    if description.readMode and texels.channel_bytes == 4:
        raise Refusal("cudaReadModeNormalizedFloat is for integers of 8 or 16 bits.", Status.INVALID_NORM_SETTING)
    if description.filterMode and is_integer and not description.readMode:
        raise Refusal("a linear filter needs floats. Use cudaReadModeNormalizedFloat.", Status.INVALID_FILTER_SETTING)
    gives_fractions = is_integer and bool(description.readMode)
    return Sampler(
        description.addressMode[:],
        bool(description.filterMode),
        bool(description.normalizedCoords),
        gives_fractions,
        bool(description.sRGB),
        description.borderColor[:],
        bool(description.mipmapFilterMode) and (gives_fractions or not is_integer),
        *(description.mipmapLevelBias, description.minMipmapLevelClamp, description.maxMipmapLevelClamp),
    )


def _keep(handle: Pointer[c_uint64], memory: MemoryRange, resource: ResourceDesc, description: TextureDesc) -> None:
    handle.set(memory.address)
    copies = ResourceDesc.from_buffer_copy(resource), TextureDesc.from_buffer_copy(description)
    _objects[memory.address] = _Object(memory, *copies)


@entry("cudaCreateTextureObject")
def create_texture(handle: Pointer[c_uint64], resource: ResourceDesc, description: TextureDesc, view: Address) -> None:
    if view:
        raise Lacking("views of a texture's resource")
    texels = _texels(resource)
    _keep(handle, textures.texture_object(texels, _sampler(description, texels)), resource, description)


@entry("cudaCreateSurfaceObject")
def create_surface(handle: Pointer[c_uint64], resource: ResourceDesc) -> None:
    if resource.resType != _ARRAY:
        raise Refusal("a surface is made from an array. Use cudaMallocArray with cudaArraySurfaceLoadStore.")
    _keep(handle, textures.surface_object(_texels(resource)), resource, TextureDesc())


def _find(handle: int) -> _Object:
    if handle not in _objects:
        raise Refusal("the object was never created, or has been destroyed.")
    return _objects[handle]


@entry("cudaDestroyTextureObject cudaDestroySurfaceObject")
def destroy(handle: Address) -> None:
    if handle:
        _find(handle)
        tasks.finish(tasks.pending())  # Programs destroy an object right after the launch that uses it.
        _objects.pop(handle, None)


@entry("cudaGetTextureObjectResourceDesc cudaGetSurfaceObjectResourceDesc")
def get_resource(resource: Pointer[ResourceDesc], handle: Address) -> None:
    resource.set(_find(handle).resource)


@entry("cudaGetTextureObjectTextureDesc")
def get_description(description: Pointer[TextureDesc], handle: Address) -> None:
    description.set(_find(handle).description)
