"""The device's description and settings, and the last error."""

from __future__ import annotations

import ctypes
from ctypes import c_char, c_int, c_size_t, c_uint

from ricci._core.device.attributes import DEVICE_ATTRIBUTES
from ricci._core.device.device import device
from ricci.reference import hardware
from ricci.reference.state import heap
from ricci.tools.cudart import allocations, modules, outcome, status, streams, textures
from ricci.tools.cudart.entries import Origin, Pointer, Size, Unsigned, caller, entry
from ricci.tools.cudart.status import Refusal, Status

# What programs get beyond the reference device's own attributes. The figures are an H100's.
_MORE_ATTRIBUTES = {
    "integrated": 0,
    "gpu_overlap": 1,
    "concurrent_kernels": 1,
    "async_engine_count": 3,
    "memory_clock_rate": 2_619_000,
    "global_memory_bus_width": 5120,
    "global_l1_cache_supported": 1,
    "local_l1_cache_supported": 1,
    "managed_memory": 1,
    "concurrent_managed_access": 1,
    "compute_preemption_supported": 1,
    "single_to_double_precision_perf_ratio": 2,
    "host_register_supported": 1,
    "can_use_host_pointer_for_registered_mem": 1,
    "max_persisting_l2_cache_size": 30 << 20,
    "max_access_policy_window_size": (128 << 20) - 4096,
}
# By cudaDeviceAttr: the alignments of textures and surfaces, and then their largest extents.
_TEXTURE_ATTRIBUTES = {
    **dict.fromkeys((14, 30), textures.ADDRESS_ALIGNMENT),
    51: textures.PITCH_ALIGNMENT,
    **dict.fromkeys((21, 22, 56, 70), 131072),
    **dict.fromkeys((23, 57), 65536),
    **dict.fromkeys((27, 28, 42, 45, 46, 52, 53, 55, 61, 63, 64, 66, 67, 73, 74, 77), 32768),
    **dict.fromkeys((24, 25, 26, 58, 59, 60), 16384),
    **dict.fromkeys((29, 43, 62, 65), 2048),
    **dict.fromkeys((54, 68), 2046),
    **{69: 1 << 28, 71: 65000, 72: 2097120},
}
_DEVICE_NAME = b"Ricci reference device"
_HEAP_LIMIT = 2
_limits = dict(enumerate((1024, 1 << 20, heap.capacity, 2, 2048, 64, 0)))  # by cudaLimit
_flags = _cache_preference = 0


def _require(ordinal: int) -> None:
    if ordinal != 0:
        raise Refusal(f"there is no device {ordinal}. The reference device is the only one.", Status.INVALID_DEVICE)


@entry("cudaGetLastError", result=c_int)
def take_last_error() -> int:
    code, caller().last_error = peek_at_last_error(), 0
    return code


@entry("cudaPeekAtLastError", result=c_int)
def peek_at_last_error() -> int:
    caller().refused_launch = ""
    return outcome.fault or caller().last_error


@entry("cudaGetErrorName", result=c_size_t)
def error_name(code: int) -> int:
    return _address_of(status.name_of(code))


@entry("cudaGetErrorString", result=c_size_t)
def error_description(code: int) -> int:
    return _address_of(status.description_of(code))


def _address_of(text: bytes) -> int:
    return ctypes.cast(text, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


@entry("cudaGetDeviceCount cuDeviceGetCount", survives_faults=True)
def count_devices(count: Pointer[c_int]) -> None:
    count.set(1)


@entry("cudaGetDevice cudaChooseDevice cuCtxGetDevice", survives_faults=True)
def get_device(ordinal: Pointer[c_int]) -> None:
    ordinal.set(0)


@entry("cudaSetDevice cudaInitDevice", survives_faults=True)
def set_device(ordinal: int) -> None:
    _require(ordinal)


@entry("cuDeviceGet", survives_faults=True)
def find_device(found: Pointer[c_int], ordinal: int) -> None:
    _require(ordinal)
    found.set(0)


@entry("cudaDeviceGetAttribute cuDeviceGetAttribute", survives_faults=True)
def get_attribute(value: Pointer[c_int], attribute: int, ordinal: int) -> None:
    _require(ordinal)
    named = {DEVICE_ATTRIBUTES[name]: each for name, each in (hardware.ATTRIBUTES | _MORE_ATTRIBUTES).items()}
    value.set((named | _TEXTURE_ATTRIBUTES).get(attribute, 0))


@entry("cuDeviceGetName", survives_faults=True)
def get_name(name: Pointer[c_char], length: int, ordinal: int) -> None:
    _require(ordinal)
    name.array(length).value = _DEVICE_NAME[: length - 1]


@entry("cuDeviceTotalMem_v2", survives_faults=True)
def total_memory(nbytes: Pointer[c_size_t], ordinal: int) -> None:
    nbytes.set(device("cpu").total_memory)


@entry("cudaDeviceGetPCIBusId", survives_faults=True)
def bus_id(text: Pointer[c_char], length: int, ordinal: int) -> None:
    _require(ordinal)
    text.array(length).value = b"0000:00:00.0"[: length - 1]


@entry("cudaDeviceCanAccessPeer")
def can_access_peer(can: Pointer[c_int], ordinal: int, peer: int) -> None:
    _require(ordinal or peer)
    can.set(0)


@entry("cudaDeviceEnablePeerAccess cudaDeviceDisablePeerAccess")
def access_peer(peer: int) -> None:
    raise Refusal("the reference device has no peer.", Status.INVALID_DEVICE)


@entry("cudaSetDeviceFlags")
def set_flags(flags: Unsigned) -> None:
    global _flags
    _flags = flags


@entry("cudaGetDeviceFlags")
def get_flags(flags: Pointer[c_uint]) -> None:
    flags.set(_flags)


@entry("cudaDeviceSetCacheConfig")
def set_cache_preference(preference: int) -> None:
    global _cache_preference
    _cache_preference = preference


@entry("cudaDeviceGetCacheConfig")
def get_cache_preference(preference: Pointer[c_int]) -> None:
    preference.set(_cache_preference)


@entry("cudaDeviceGetLimit")
def get_limit(value: Pointer[c_size_t], limit: int) -> None:
    _require_limit(limit)
    value.set(_limits[limit])


@entry("cudaDeviceSetLimit")
def set_limit(limit: int, value: Size) -> None:
    _require_limit(limit)
    _limits[limit] = value
    heap.capacity = _limits[_HEAP_LIMIT]


def _require_limit(limit: int) -> None:
    if limit not in _limits:
        raise Refusal(f"{limit} is no cudaLimit.", Status.UNSUPPORTED_LIMIT)


@entry("cudaDeviceReset", survives_faults=True)
def reset() -> None:
    """Frees the memory, and starts the variables anew. A fault stays, as on a GPU."""
    if not outcome.fault:
        streams.wait_for_all()
        for each in allocations.live():
            each.forget()
            if not each.name:
                each.unmap(Origin())
        modules.unload_all()


@entry("cudaProfilerStart cudaProfilerStop cudaCtxResetPersistingL2Cache cudaDeviceSetSharedMemConfig cuInit")
def do_nothing() -> None:
    pass
