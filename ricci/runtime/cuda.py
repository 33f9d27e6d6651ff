"""The ctypes interface of Ricci 0.0.1, over today's core. New code should use `ricci` itself."""

from __future__ import annotations

import contextlib
import ctypes
import operator
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from ricci._base import settings
from ricci._base.libcuda import missing_driver
from ricci._base.wording import counted, describe
from ricci._core.device.device import Device, cuda_driver
from ricci._core.device.device import device as find_device
from ricci._core.device.device import devices as find_devices
from ricci._core.device.stream import Event
from ricci._core.memory import transfer
from ricci.errors import ArgumentError, CudaError, DriverNotFound, PtxError
from ricci.runtime import module as modules
from ricci.runtime.kernel import Kernel
from ricci.runtime.memory import Array, empty

__all__ = ["Context", "CudaError", "Device", "Driver", "DriverNotFound", "Module", "PtxError"]


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


class Driver:
    """NVIDIA's driver, or with `RICCI_DEVICE=cpu` the reference device's.

    Raises
    ------
    DriverNotFound
        No driver is installed. Unlike `ricci.device`, this never falls back to the CPU.
    """

    def __init__(self) -> None:
        self._is_reference = settings.device().startswith("cpu")
        self._reference = settings.device()
        driver = find_device(self._reference)._driver if self._is_reference else cuda_driver()
        if driver is None:
            raise DriverNotFound(f"{missing_driver()} To run on the CPU, set RICCI_DEVICE=cpu.")
        self._driver = driver

    def version(self) -> tuple[int, int]:
        """The CUDA version that the driver supports, as (major, minor)."""
        return self._driver.version

    def devices(self) -> list[Device]:
        """The devices that the driver sees."""
        return [find_device(self._reference)] if self._is_reference else find_devices()

    def context(self, device_index: int = 0) -> Context:
        """The primary context of the device with this index."""
        index = _integer(device_index, "device_index")
        if self._is_reference and index:
            raise ArgumentError(f"There is no device {index}: RICCI_DEVICE=cpu gives one device. Use index 0.")
        return Context(find_device(self._reference if self._is_reference else index))

    def __reduce__(self) -> tuple[Any, ...]:
        return Driver, ()

    def __repr__(self) -> str:
        major, minor = self.version()
        return f"<ricci.runtime.cuda.Driver {major}.{minor}{', reference' if self._is_reference else ''}>"


class Module:
    """Loaded PTX, from `Context.load_ptx`."""

    def __init__(self, module: modules.Module) -> None:
        self._module = module

    def function(self, name: str) -> Kernel:
        """The kernel with this name, for `Context.launch`."""
        # A ctypes value is passed as its bytes, so only sizes are checked.
        sizes = [param.size for param in self._module[name].params]
        return self._module.kernel(name, ", ".join(f"bytes[{size}]" for size in sizes))

    def unload(self) -> None:
        """Unloads the code, after which its kernels cannot be launched."""
        self._module.close()

    def __enter__(self) -> Module:
        return self

    def __exit__(self, *error: object) -> None:
        self.unload()

    def __repr__(self) -> str:
        return repr(self._module).replace("ricci.", "ricci.runtime.cuda.", 1)


# Memory lives until it is freed, since a script may keep only its address.
_allocations: dict[tuple[Device, int], Array] = {}


class Context:
    """One device, in its primary context.

    Attributes
    ----------
    device : Device
    """

    def __init__(self, device: Device) -> None:
        self.device = device

    def load_ptx(self, text: str | bytes) -> Module:
        """Loads PTX text. Raises `PtxError` if it is not valid."""
        with self.device:
            # Passed as bytes, since `load` could take a string for a path.
            return Module(modules.load(text.encode() if isinstance(text, str) else text))

    def alloc(self, nbytes: int) -> ctypes.c_uint64:
        """Allocates device memory, which lasts until `free`, and returns its address."""
        with self.device:
            memory = empty(max(_integer(nbytes, "nbytes"), 1), "uint8")
        _allocations[self.device, memory.ptr] = memory
        return ctypes.c_uint64(memory.ptr)

    def free(self, ptr: Any) -> None:
        """Waits for the device, and frees what `alloc` returned."""
        address = _address(ptr, "ptr")
        if address and (self.device, address) not in _allocations:
            raise ArgumentError(f"free: {address:#x} is not a live allocation. Pass what alloc returned, once.")
        self.synchronize()  # launches get only the address, so Ricci cannot tell which still use the memory
        _allocations.pop((self.device, address), None)

    def to_device(self, ptr: Any, host_address: Any, nbytes: int) -> None:
        """Copies `nbytes` from a host address to a device address."""
        if size := _integer(nbytes, "nbytes"):
            with self.device:
                transfer.upload(self._span(ptr, size, "to_device"), _host(host_address, size))

    def to_host(self, host_address: Any, ptr: Any, nbytes: int) -> None:
        """Copies `nbytes` from a device address to a host address."""
        if size := _integer(nbytes, "nbytes"):
            with self.device:
                transfer.download(_host(host_address, size), self._span(ptr, size, "to_host"))

    def launch(self, fn: Kernel, grid: Any, block: Any, args: Iterable[Any], shared_bytes: int = 0) -> None:
        """Launches a kernel. Only the sizes of its arguments are checked.

        Parameters
        ----------
        fn : Kernel
            From `Module.function`.
        grid, block : int or tuple of int
        args : list of ctypes values
        shared_bytes : int
            Dynamic shared memory.
        """
        if not isinstance(fn, Kernel):
            raise ArgumentError(f"launch takes what Module.function returned; got {describe(fn)}.")
        if not isinstance(args, Iterable):
            raise ArgumentError(f"{fn.name}: args is a list of ctypes values; got {describe(args)}.")
        values = [_bytes_of(value, fn.name, position) for position, value in enumerate(args, 1)]
        with self.device:
            fn.configure(grid, block, shared=shared_bytes)(*values)

    def synchronize(self) -> None:
        """Waits for all work on the device."""
        self.device.synchronize()

    def time_ms(self, body: Callable[[], object], repeat: int = 20, warmup: int = 3) -> float:
        """The mean device time of one `body()`, in milliseconds."""
        if not callable(body):
            raise ArgumentError(f"time_ms takes a function that launches the work; got {describe(body)}.")
        count = _integer(repeat, "repeat", lowest=1)
        with self.device, Event() as start, Event() as end:
            for _ in range(_integer(warmup, "warmup")):
                body()
            self.synchronize()
            start.record()
            for _ in range(count):
                body()
            end.record().synchronize()
            return start.elapsed_ms(end) / count

    def _span(self, ptr: Any, nbytes: int, caller: str) -> transfer.Found:
        address = _address(ptr, "ptr")
        memory: object = None
        for (device, start), owned in list(_allocations.items()):
            if device is self.device and start <= address < start + owned.nbytes:
                if (room := start + owned.nbytes - address) < nbytes:
                    raise ArgumentError(
                        f"{caller}: cannot copy {counted(nbytes, 'byte')}, since the allocation ends after {room:,}. "
                        "Copy fewer, or allocate more."
                    )
                memory = owned[address - start : address - start + nbytes]
        if memory is None and not self.device._driver.uses_host_memory:  # another library's, if the driver knows it
            interface = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (address, False)}
            memory = SimpleNamespace(__cuda_array_interface__=interface)
        found = transfer.find_array(memory, caller)
        if found is None or found.device is None:
            raise ArgumentError(f"{caller}: {address:#x} is not live device memory. Pass an address from alloc.")
        return found

    def __repr__(self) -> str:
        return f"<ricci.runtime.cuda.Context on {self.device}>"


def _integer(value: Any, what: str, lowest: int = 0) -> int:
    with contextlib.suppress(TypeError):
        number = operator.index(getattr(value, "value", value))
        if lowest <= number < 2**64:
            return number
    raise ArgumentError(f"{what} must be an integer from {lowest} to 2**64 - 1; got {describe(value)}.")


def _address(value: Any, what: str) -> int:
    if isinstance(value, ctypes.Array | ctypes._Pointer | ctypes.c_void_p | type(ctypes.byref(ctypes.c_int()))):
        return ctypes.cast(value, ctypes.c_void_p).value or 0
    return _integer(value, what)


def _host(value: Any, nbytes: int) -> int:
    if isinstance(value, ctypes.Array) and (room := ctypes.sizeof(value)) < nbytes:
        raise ArgumentError(
            f"Cannot copy {counted(nbytes, 'byte')}, since the host buffer has {room:,}. Copy fewer, or make it larger."
        )
    if address := _address(value, "host_address"):
        return address
    raise ArgumentError("host_address is null. Pass ctypes.addressof(buffer), or array.ctypes.data.")


def _bytes_of(value: Any, kernel: str, position: int) -> bytes:
    try:
        ctypes.addressof(value)
    except TypeError:
        raise ArgumentError(
            f"{kernel}, argument {position}: expected a ctypes value, got {describe(value)}. "
            "Wrap it, as in ctypes.c_float(2.0)."
        ) from None
    return bytes(value)
