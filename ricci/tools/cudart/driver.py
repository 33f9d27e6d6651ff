"""The calls of the driver API that programs of the runtime make: tensor maps, and a context to ask about."""

from __future__ import annotations

from ctypes import c_char, c_char_p, c_int, c_size_t, c_uint, c_uint64
from typing import NamedTuple

from ricci._core.device.device import device
from ricci._core.launch.tensor_map import raw_map
from ricci.errors import ArgumentError
from ricci.tools.cudart import entries, status
from ricci.tools.cudart.entries import Address, Pointer, Size, Unsigned, entry
from ricci.tools.cudart.status import Refusal
from ricci.tools.cudart.streams import Stream

_CONTEXT = 0x10  # any handle that is not null
_MAP_BYTES, _MAP_ALIGNMENT, _MAX_RANK = 128, 64, 5


@entry("cudaGetDriverEntryPointByVersion cuGetProcAddress_v2", survives_faults=True)
def find_function(
    name: bytes, function: Pointer[c_size_t], version: Unsigned, flags: Size, result: Pointer[c_int]
) -> None:
    """A function that the stand-in lacks is found too, and says so if it is called."""
    plain = name.decode("ascii", "replace")
    function.set(entries.address_of(f"{plain}_v2" if entries.has(f"{plain}_v2") else plain))
    result.set_if_given(0)


@entry("cuGetErrorName", survives_faults=True)
def error_name(code: int, name: Pointer[c_char_p]) -> None:
    name.set(status.name_of(code))


@entry("cuGetErrorString", survives_faults=True)
def error_description(code: int, description: Pointer[c_char_p]) -> None:
    description.set(status.description_of(code))


@entry("cuCtxGetCurrent cuDevicePrimaryCtxRetain cuCtxPopCurrent_v2")
def get_context(context: Pointer[c_size_t]) -> None:
    context.set_if_given(_CONTEXT)


@entry("cuStreamGetCtx")
def context_of_stream(stream: Stream, context: Pointer[c_size_t]) -> None:
    context.set(_CONTEXT)


@entry("cuCtxSetCurrent cuCtxPushCurrent_v2 cuDevicePrimaryCtxRelease_v2")
def keep_context() -> None:
    pass


class _Tensor(NamedTuple):
    data_type: int
    rank: int
    address: int
    extents: Pointer[c_uint64]
    strides: Pointer[c_uint64]
    steps: Pointer[c_uint]


def _encode(
    target: Pointer[c_char],
    tensor: _Tensor,
    box: list[int],
    options: tuple[int, int, int, int],
    corners: tuple[list[int], list[int]] | None = None,
) -> None:
    data_type, rank, address, extents, strides, steps = tensor
    if target.address % _MAP_ALIGNMENT:
        raise Refusal(f"the CUtensorMap at {target.address:#x} must be aligned to {_MAP_ALIGNMENT} bytes.")
    shape = extents.array(rank)[:], strides.array(rank - 1)[:], box, steps.array(rank)[:]
    try:
        with device("cpu"):
            target.array(_MAP_BYTES).raw = bytes(raw_map(data_type, rank, address, *shape, *options, corners))
    except ArgumentError as error:
        raise Refusal(str(error).removeprefix("create_tensor_map: ")) from None


def _checked(rank: int) -> int:
    if not 1 <= rank <= _MAX_RANK:
        raise Refusal(f"the rank is {rank}, but must be from 1 to {_MAX_RANK}.")
    return rank


@entry("cuTensorMapEncodeTiled")
def encode_tiled(
    target: Pointer[c_char],
    data_type: int,
    rank: Unsigned,
    address: Address,
    extents: Pointer[c_uint64],
    strides: Pointer[c_uint64],
    box: Pointer[c_uint],
    steps: Pointer[c_uint],
    interleave: int,
    swizzle: int,
    l2_promotion: int,
    fill: int,
) -> None:
    tensor = _Tensor(data_type, _checked(rank), address, extents, strides, steps)
    _encode(target, tensor, box.array(rank)[:], (interleave, swizzle, l2_promotion, fill))


@entry("cuTensorMapEncodeIm2col")
def encode_im2col(
    target: Pointer[c_char],
    data_type: int,
    rank: Unsigned,
    address: Address,
    extents: Pointer[c_uint64],
    strides: Pointer[c_uint64],
    lower: Pointer[c_int],
    upper: Pointer[c_int],
    channels: Unsigned,
    pixels: Unsigned,
    steps: Pointer[c_uint],
    interleave: int,
    swizzle: int,
    l2_promotion: int,
    fill: int,
) -> None:
    tensor = _Tensor(data_type, _checked(rank), address, extents, strides, steps)
    corners = lower.array(max(rank - 2, 0))[:], upper.array(max(rank - 2, 0))[:]
    _encode(target, tensor, [channels, pixels], (interleave, swizzle, l2_promotion, fill), corners)


@entry("cuTensorMapReplaceAddress")
def replace_address(target: Pointer[c_size_t], address: Address) -> None:
    if address % 16:
        raise Refusal(f"the address {address:#x} must be a multiple of 16 bytes.")
    target.set(address)  # A map starts with its address.
