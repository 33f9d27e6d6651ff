"""The reference device as a driver of Triton's, so that Triton compiles, loads and launches with no GPU."""

from __future__ import annotations

import functools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ricci._base import settings
from ricci._base.lazy import imported
from ricci._base.locks import Lock
from ricci._core.device.device import Device, cuda_driver, device, devices
from ricci.interop import triton_launch
from ricci.interop.triton_launch import Variant

_PROPERTIES = {
    "max_shared_mem": "max_shared_memory_per_block_optin",
    "max_num_regs": "max_registers_per_block",
    "multiprocessor_count": "multiprocessor_count",
    "warpSize": "warp_size",
    "sm_clock_rate": "clock_rate",
    "mem_clock_rate": "memory_clock_rate",
    "mem_bus_width": "global_memory_bus_width",
}

_lock = Lock()
_ordinals: dict[str, int] = {}  # by target


def runs_ptx_on_cpu(chosen: Device) -> bool:
    return not chosen._driver.runs_machine_code


def is_the_default() -> bool:
    """Whether Ricci has no GPU to use. Finding out does not start CUDA."""
    return settings.device().startswith("cpu") or (not settings.device() and cuda_driver() is None)


def install() -> None:
    """From now on, Triton uses the reference device whenever that is Ricci's current device."""
    config = imported("triton").runtime.driver
    with _lock:
        before = vars(config).get("_active", vars(config).get("active"))  # the property would start a driver
        if not isinstance(before, _Router):
            config.set_active(_Router(lambda: config.default if before is None else before))
            _extend_loading()


def ordinal() -> int:
    """The current device's number for Triton, whose caches must keep it apart from the GPUs and other targets."""
    first = 0 if is_the_default() else len(devices())
    with _lock:
        return first + _ordinals.setdefault(device().target, len(_ordinals))


class Event:
    """Work is over when its call returns, so an event is a reading of the host's clock."""

    def __init__(self, enable_timing: bool = False, *args: object, **options: object) -> None:
        self._time: float | None = None

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._time - self._time)

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None: ...
    def synchronize(self) -> None: ...


class _Router:
    def __init__(self, other: Callable[[], Any]) -> None:
        self._other, self._own = other, _Driver()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own if runs_ptx_on_cpu(device()) else self._other(), name)


class _Driver:
    def __init__(self) -> None:
        self.launcher_cls = lambda source, metadata: _launch
        self.utils = SimpleNamespace(
            load_binary=_load_binary,
            get_device_properties=lambda index: {key: device().attribute(name) for key, name in _PROPERTIES.items()},
            set_printf_fifo_size=lambda size: None,
        )

    def is_active(self) -> bool:
        return True

    def get_current_device(self) -> int:
        return ordinal()

    def set_current_device(self, index: int) -> None: ...

    def get_current_stream(self, index: int | None = None) -> int:
        return 0

    def get_device_capability(self, index: int | None = None) -> tuple[int, int]:
        return device().compute_capability

    def get_current_target(self) -> Any:
        major, minor = device().compute_capability
        return imported("triton.backends.compiler").GPUTarget("cuda", 10 * major + minor, 32)

    def get_active_torch_device(self) -> Any:
        return imported("torch").device("cuda:0" if triton_launch.guard else "cpu")

    def map_python_to_cpp_type(self, kind: str) -> Any:
        return imported("triton.backends.nvidia.driver").ty_to_cpp(kind)

    def get_device_interface(self) -> Any:
        if triton_launch.guard:
            return sys.modules["torch"].cuda
        return SimpleNamespace(Event=Event, synchronize=lambda: None)

    def get_benchmarker(self) -> Any:
        return imported("triton.testing").do_bench

    def get_empty_cache_for_benchmark(self) -> None: ...
    def clear_cache(self, cache: None) -> None: ...


class _Loaded:
    """Stands for a module's handle."""


def _load_binary(name: str, cubin: bytes, shared: int, index: int) -> tuple[object, None, int, int, int]:
    """The module, the function, and the counts of registers, spilled words and threads, as a GPU would report them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [imported("triton").knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = dict(re.findall(r"(\w+):(\d+)", report.partition(f"Function {name}:")[2].split("Function")[0]))
    registers, spills = int(usage["REG"]), (int(usage["STACK"]) + int(usage["LOCAL"])) // 4
    # Each quarter of an SM has a quarter of its registers, and gives them to warps in steps of 8 a thread.
    warps = device().attribute("max_registers_per_block") // 4 // (32 * -(-registers // 8) * 8) * 4
    return _Loaded(), None, registers, spills, min(32 * warps, device().attribute("max_threads_per_block"))


@functools.cache
def _extend_loading() -> None:
    """A driver's `load_binary` gets only the cubin, but the reference device runs the PTX."""
    kind = imported("triton.compiler").CompiledKernel
    load = kind._init_handles

    @functools.wraps(load)
    def init_handles(compiled: Any) -> None:
        try:
            load(compiled)
        finally:
            if isinstance(compiled.module, _Loaded):
                compiled._module_pid = None  # there is nothing for Triton to unload
        if isinstance(compiled.module, _Loaded) and compiled.function is None:
            compiled.function = Variant(compiled)

    kind._init_handles = init_handles


def _launch(x: int, y: int, z: int, stream: int, variant: Variant, packed: object, about: object, *rest: Any) -> None:
    on_entry, on_exit, *arguments = rest
    if on_entry is not None:
        on_entry(about)
    variant.run((x, y, z), False, *arguments)
    if on_exit is not None:
        on_exit(about)
