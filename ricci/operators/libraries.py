"""How each library's arrays are recognized, made and copied. PyTorch and JAX add their transformations elsewhere."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ricci import dtypes
from ricci._base.lazy import imported
from ricci._base.wording import callers_level
from ricci._core.device.device import Device, device
from ricci.errors import CudaError
from ricci.operators._calls import new_array
from ricci.operators.forms import Form
from ricci.runtime import memory
from ricci.runtime.memory import Array
from ricci.tracing.placeholders import ALIGNMENT

if TYPE_CHECKING:
    from ricci.operators.variant import Variant

Maker = Callable[[], Any]


class Library:
    """Ricci's own, and the base of the others."""

    name = "Ricci"

    def choose(self, find: Callable[[list[Any]], Variant], pattern: list[Any], leaves: list[Any]) -> Variant:
        """`find` gives the variant for a pattern."""
        return find(pattern)

    def call(self, variant: Variant, leaves: tuple[Any, ...]) -> Sequence[Any]:
        """All the outputs."""
        return variant.run(leaves, self)

    def device_of(self, array: Any) -> Device:
        return device(array.device)

    def maker(self, form: Form, on: Device) -> Maker:
        return functools.partial(new_array, on, form.nbytes, form.shape, form.dtype, dtypes.code_of(form.dtype))

    def dense(self, array: Any) -> Any:
        """The array if it is contiguous and aligned, and otherwise such a copy."""
        if array.ptr % ALIGNMENT == 0:
            return array
        with array.device:
            return memory.array(array)

    def write_back(self, array: Any, copy: Any) -> None:
        array.copy_from(copy)

    def differentiator(self, variant: Variant) -> Callable[..., Sequence[Any]] | None:
        """What an eager call goes through if an argument needs a gradient."""
        return None

    def may_bypass(self, array: Any) -> bool:
        """Whether later calls with arrays of this type may go straight to the plan."""
        return True


class _NumPy(Library):
    name = "NumPy"

    def device_of(self, array: Any) -> Device:
        return host_device(self.name)

    def maker(self, form: Form, on: Device) -> Maker:
        return functools.partial(np.empty, form.shape, form.dtype)

    def dense(self, array: Any) -> Any:
        return array if array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0 else array.copy()

    def write_back(self, array: Any, copy: Any) -> None:
        array[...] = copy


class _CuPy(_NumPy):
    name = "CuPy"

    def device_of(self, array: Any) -> Device:
        return device(array.device.id)

    def maker(self, form: Form, on: Device) -> Maker:
        cupy = sys.modules["cupy"]

        def make() -> Any:
            with cupy.cuda.Device(on.index):
                return cupy.empty(form.shape, form.dtype)

        return make

    def dense(self, array: Any) -> Any:
        return array if array.flags.c_contiguous and array.data.ptr % ALIGNMENT == 0 else array.copy()


RICCI, _NUMPY, _CUPY = Library(), _NumPy(), _CuPy()
_by_type: dict[type, Library | None] = {}


def library_of(value: object) -> Library | None:
    """None if it is no array of theirs."""
    kind = type(value)
    if kind not in _by_type:
        if len(_by_type) > 256:
            _by_type.clear()
        _by_type[kind] = _find_library(value)
    return _by_type[kind]


def _find_library(value: object) -> Any:
    def is_from(module: str, name: str) -> bool:
        return isinstance(value, getattr(sys.modules.get(module), name, ()))

    if is_from("torch", "Tensor"):
        return imported("ricci.operators.torch_operators").LIBRARY
    if is_from("jax", "Array") or is_from("jax.core", "Tracer") or is_from("jax", "Ref"):
        return imported("ricci.operators.jax_operators").LIBRARY
    if isinstance(value, Array):
        return RICCI
    return _NUMPY if isinstance(value, np.ndarray) else _CUPY if is_from("cupy", "ndarray") else None


def host_device(library: str) -> Device:
    """The device for arrays in the CPU's memory."""
    try:
        if not device()._driver.uses_host_memory:
            warnings.warn(
                f"An operator got {library} arrays that are on the CPU, so it runs on the reference device, which is "
                "slow. Move them to the GPU, or set RICCI_DEVICE=cpu to accept that.",
                RuntimeWarning,
                stacklevel=callers_level(),
            )
    except CudaError:  # a driver that does not start is no obstacle here
        pass
    return device("cpu")
