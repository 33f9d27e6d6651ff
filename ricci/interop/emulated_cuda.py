"""`torch.cuda` with the reference device for its one GPU. Import this only once PyTorch is loaded."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from ricci._base.lazy import imported
from ricci._core.device.device import device as current_device
from ricci.errors import RicciError
from ricci.interop import emulated_random, emulated_tensors
from ricci.interop.emulated_tensors import CUDA, GPU, HOST, emulating, place_named
from ricci.interop.patching import Patches
from ricci.interop.triton_reference import Event

torch: Any = imported("torch")

_PROPERTIES = {
    "multi_processor_count": "multiprocessor_count",
    "max_threads_per_block": "max_threads_per_block",
    "max_threads_per_multi_processor": "max_threads_per_multiprocessor",
    "regs_per_multiprocessor": "max_registers_per_multiprocessor",
    "shared_memory_per_block": "max_shared_memory_per_block",
    "shared_memory_per_block_optin": "max_shared_memory_per_block_optin",
    "shared_memory_per_multiprocessor": "max_shared_memory_per_multiprocessor",
    "warp_size": "warp_size",
    "L2_cache_size": "l2_cache_size",
    "clock_rate": "clock_rate",
    "memory_clock_rate": "memory_clock_rate",
    "memory_bus_width": "global_memory_bus_width",
    "is_integrated": "integrated",
    "is_multi_gpu_board": "multi_gpu_board",
}
_IDLE = (
    "init _lazy_init synchronize empty_cache ipc_collect reset_peak_memory_stats reset_max_memory_allocated "
    "reset_accumulated_memory_stats set_per_process_memory_fraction set_sync_debug_mode"
)
_ZERO = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved"


class _Stream:
    """Work is over when its call returns, so no stream has anything to wait for."""

    device, device_index, _numbers = GPU, 0, itertools.count()

    def __init__(self, device: object = None, priority: int = 0, **options: object) -> None:
        self.priority, self.stream_id, self.cuda_stream = priority, next(self._numbers), 0
        self._entered: list[_Stream] = []

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Event) -> None: ...
    def wait_stream(self, stream: _Stream) -> None: ...
    def synchronize(self) -> None: ...

    def __enter__(self) -> _Stream:
        self._entered.append(_current.stream)
        _current.stream = self
        return self

    def __exit__(self, *error: object) -> None:
        _current.stream = self._entered.pop()


_DEFAULT_STREAM = _Stream()


class _Current(threading.local):
    stream = _DEFAULT_STREAM


_current = _Current()


class _DeviceBlock(contextlib.nullcontext[None]):
    idx = 0

    def __init__(self, device: object) -> None:
        super().__init__()
        _select(device)


class _Graph:
    def __init__(self, *args: object, **options: object) -> NoReturn:
        raise RicciError("PyTorch cannot capture a CUDA graph while its tensors live on the CPU. Run this on a GPU.")


def install(patches: Patches) -> None:
    emulated_tensors.install(patches)
    for name, value in _cuda_functions().items():
        own = getattr(torch.cuda, name, None)
        patches.set(torch.cuda, name, value)
        for module in torch.cuda.memory, torch.cuda.random, torch.cuda.streams:
            if own is not None and getattr(module, name, None) is own:
                patches.set(module, name, value)
    for name, value in _accelerator_functions().items():
        patches.set(torch.accelerator, name, value)
    for name in ("range_push", "range_pop", "mark"):
        patches.set(torch.cuda.nvtx, name, _returning(0))
    for name in ("start", "stop"):
        patches.set(torch.cuda.profiler, name, _returning(None))
    patches.set(torch._C, "_cuda_getCurrentRawStream", _returning(0))  # launchers call it for its speed
    device_module = torch.get_device_module
    patches.set(torch, "get_device_module", lambda device=None: device_module(device or CUDA))
    patches.set(torch.version, "cuda", torch.version.cuda or "13.0")
    patches.set(torch, "Generator", emulated_random.Generator)
    _redirect_autocast(patches)
    _redirect_operators(patches)


def _returning(value: object) -> Callable[..., Any]:
    return lambda *args, **options: value


def _select(device: Any) -> None:
    if device is not None and device != -1 and not isinstance(device, _DeviceBlock):
        place_named(device)


def _properties(index: object = None) -> SimpleNamespace:
    _select(index)
    chosen = current_device()
    major, minor = chosen.compute_capability
    known = {field: chosen.attribute(name) for field, name in _PROPERTIES.items()}
    names = {"name": chosen.name, "gcnArchName": chosen.name, "uuid": uuid.UUID(int=0)}
    return SimpleNamespace(major=major, minor=minor, total_memory=chosen.total_memory, **names, **known)


def _memory_info(device: object = None) -> tuple[int, int]:
    _select(device)
    return current_device().memory_info()


def _cuda_functions() -> dict[str, object]:
    return {
        **dict.fromkeys(_IDLE.split(), _returning(None)),
        **dict.fromkeys(_ZERO.split(), _returning(0)),
        **dict.fromkeys(("is_available", "is_bf16_supported", "is_tf32_supported"), _returning(True)),
        "is_current_stream_capturing": _returning(False),
        "device_count": _returning(1),
        "set_device": _select,
        "device": _DeviceBlock,
        "device_of": lambda tensor: _DeviceBlock(None),
        "get_device_properties": lambda device=None: _properties(device),
        "get_device_name": lambda device=None: _properties(device).name,
        "get_device_capability": lambda device=None: (_properties(device).major, _properties(device).minor),
        "get_arch_list": lambda: [current_device().target],
        "mem_get_info": _memory_info,
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "Event": Event,
        "Stream": _Stream,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "set_stream": lambda stream: setattr(_current, "stream", stream),
        "current_stream": lambda device=None: _current.stream,
        "default_stream": _returning(_DEFAULT_STREAM),
        "CUDAGraph": _Graph,
        "graph": _Graph,
        **emulated_random.cuda_functions(),
    }


def _accelerator_functions() -> dict[str, object]:
    shared = "is_available device_count synchronize empty_cache current_stream set_stream " + _ZERO
    return {
        **{name: getattr(torch.cuda, name) for name in shared.split()},
        "current_accelerator": _returning(torch.device(CUDA)),
        "current_device_index": _returning(0),
        "set_device_index": _select,
        "device_index": _DeviceBlock,
    }


def _redirect_autocast(patches: Patches) -> None:
    """The CPU's autocast serves for "cuda"."""
    start = torch.autocast.__init__

    @functools.wraps(start)
    def start_on_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **options: Any) -> None:
        if device_type == CUDA:
            device_type, dtype = HOST, dtype or torch.get_autocast_dtype(CUDA)
        start(self, device_type, dtype, *args, **options)

    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype

    def get_autocast_dtype(device_type: str = CUDA) -> Any:
        return get_dtype(HOST if device_type == CUDA and is_enabled(HOST) else device_type)

    patches.set(torch.autocast, "__init__", start_on_cpu)
    patches.set(torch, "is_autocast_enabled", lambda device_type=CUDA: is_enabled(device_type.replace(CUDA, HOST)))
    patches.set(torch, "get_autocast_dtype", get_autocast_dtype)
    patches.set(torch, "get_autocast_gpu_dtype", get_autocast_dtype)


def _redirect_operators(patches: Patches) -> None:
    """PyTorch sends every call of a custom operator to its CPU kernel, so that one chooses between the two."""
    register = torch.library.Library.impl

    @functools.wraps(register)
    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> Any:
        key = dispatch_key or library.dispatch_key
        if library.ns in ("aten", "prims") or fn is torch.library.fallthrough_kernel:
            return register(library, op_name, fn, dispatch_key, **options)
        if key not in ("CPU", "CUDA"):
            is_kernel = not key or key.startswith(("Composite", "Autograd"))
            return register(library, op_name, emulating(fn) if is_kernel else fn, dispatch_key, **options)
        kernels = vars(library).setdefault("_ricci_kernels", {}).setdefault(op_name, {})
        is_registered, kernels[key] = bool(kernels), emulating(fn)

        def choose(*args: Any, **keywords: Any) -> Any:
            wanted = "CUDA" if emulated_tensors.is_on_gpu((*args, *keywords.values())) else "CPU"
            return kernels.get(wanted, kernels[key])(*args, **keywords)

        return None if is_registered else register(library, op_name, choose, "CPU", **options)

    patches.set(torch.library.Library, "impl", impl)
