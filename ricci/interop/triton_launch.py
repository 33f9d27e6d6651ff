"""A compiled variant of a jit function, with the parts of its launch that need Python."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

from ricci._base.lazy import imported, np
from ricci._core.device.device import device
from ricci.errors import ArgumentError
from ricci.interop.triton_kernel import flat_kernel
from ricci.interop.triton_variant import VariantBase
from ricci.runtime.memory import empty
from ricci.runtime.params import Param

Guard = Callable[[str, list[Param], list[Any]], contextlib.AbstractContextManager[None]]

_LARGEST_FLOAT32 = (2 - 2**-23) * 2**127

# Surrounds each launch on the reference device while CUDA tensors are emulated.
guard: Guard | None = None


class Variant(VariantBase):
    def __init__(self, compiled: Any) -> None:
        kernel, leaves = flat_kernel(compiled)
        about = kernel._description
        if any(size for size, _ in about.scratch[1:]):
            raise ArgumentError(f"{about.name} is instrumented for a profiler. Compile it without that.")
        self.is_on_reference = not device()._driver.runs_machine_code
        if not self.is_on_reference:
            # Ricci loads its own copy of the code, whose variables nobody would set up, as NVSHMEM's must be.
            if libraries := set(dict(getattr(compiled.metadata, "extern_libs", None) or ())) - {"libdevice"}:
                raise ArgumentError(f"{about.name} is linked with {min(libraries)}, which may keep state in its module")
            kernel._function()  # now, while a failure can still leave the launch to Triton
        self._scratch_bytes, self._scratch_alignment = about.scratch[0]
        self._scratch_position = -len(about.scratch)
        options = {name: getattr(about, name) for name in ("shared", "cluster", "cooperative", "pdl")}
        super().__init__(kernel, leaves, len(about.scratch), options, self.is_on_reference or self._scratch_bytes > 0)

    def _launch_slowly(self, values: list[Any], blocks: tuple[int, int, int], replays: bool) -> None:
        params = list(self.kernel.params)
        if self._scratch_bytes:
            values[self._scratch_position] = self._scratch(self._scratch_bytes * math.prod(blocks))
        plain = list(map(_plain, values, params))  # `values` keeps the memory behind addresses alive
        with guard(self.kernel.name, params, plain) if guard and self.is_on_reference else contextlib.nullcontext():
            self._submit(plain, blocks, replays)

    def _scratch(self, nbytes: int) -> object:
        """From the allocator of `triton.set_allocator`, which raises if there is none."""
        runtime = imported("triton").runtime
        allocator, driver = runtime._allocation._allocator, runtime.driver.active
        allocate = allocator if callable(allocator) else allocator.get()
        buffer = allocate(nbytes, self._scratch_alignment, driver.get_current_stream(driver.get_current_device()))
        if self.is_on_reference and buffer.data_ptr() % self._scratch_alignment:
            return empty(nbytes, "uint8")  # PyTorch aligns the CPU's memory less than a GPU's
        return buffer


def overrides_data_ptr(kind: type) -> bool:
    """Triton then passes an address that the tensor's own memory does not tell."""
    return sum("data_ptr" in vars(each) for each in kind.__mro__) > 1


def _plain(value: Any, param: Param) -> object:
    """What Triton's launcher would make of a value that Ricci's refuses."""
    if param._kind == "float" and hasattr(value, "data_ptr"):
        value = float(value)
    if isinstance(value, float) and param.dtype == "float32" and abs(value) > _LARGEST_FLOAT32:
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    if isinstance(value, int) and param._kind == "integer" and param._range[0] == 0:
        return value % (param._range[1] + 1)
    if param._kind == "pointer" and overrides_data_ptr(type(value)):
        return value.data_ptr()
    if param._kind == "pointer" and hasattr(value, "data_ptr") and not hasattr(value, "__dlpack__"):
        base: Any = getattr(value, "base", None)  # of `triton.reinterpret`
        return base if hasattr(base, "__dlpack__") and base.data_ptr() == value.data_ptr() else value.data_ptr()
    return value
