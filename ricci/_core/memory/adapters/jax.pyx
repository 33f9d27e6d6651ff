"""JAX's adapter.

XLA computes on one stream for each GPU, and reuses and donates memory in that stream's order. So work that this stream
follows needs no hold, which would make JAX refuse to donate the array.
"""

import sys
import warnings

cimport cython

from ricci._core.device.device cimport Device
from ricci._core.device.frameworks cimport Framework, register
from ricci._core.device.handles cimport lasting_stream
from ricci._core.device.stream cimport captured_stream
from ricci._core.device.timeline cimport StreamHandle
from ricci._driver cimport CUstream

from ricci._base.wording import callers_level

cdef dict compute_streams = {}  # by device; None where JAX would not say


@cython.final
cdef class Jax(Framework):
    def __cinit__(self):
        self.array_module, self.array_class, self.is_immutable = "jax", "Array", True

    cdef bint is_started(self) except -1:
        """Asking JAX for its devices would start it, and it would take most of the GPU's memory."""
        has_backends = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", None)
        return has_backends is not None and has_backends()

    cdef StreamHandle current_stream(self, Device device):
        # Finding it runs a computation, which a capture would not survive.
        if device not in compute_streams and captured_stream(device) is None:
            handle = find_compute_stream(device.index)
            compute_streams[device] = lasting_stream(device, <CUstream><size_t>handle, None) if handle else None
        return compute_streams.get(device)

    cdef object keep(self, object array, StreamHandle stream, bint is_ordered):
        return None


def find_compute_stream(index):
    """JAX reveals it only to a callback."""
    jax, seen = sys.modules["jax"], []
    homes = [each for each in jax.local_devices() if each.platform == "gpu" and each.local_hardware_id == index]
    if not homes:
        return None
    try:
        from jax.experimental.buffer_callback import buffer_callback

        callback = buffer_callback(
            lambda context, out: seen.append(context.stream), jax.ShapeDtypeStruct((1,), "int32"), has_side_effect=True)
        with jax.ensure_compile_time_eval(), jax.disable_jit(False):
            jax.jit(callback, out_shardings=jax.sharding.SingleDeviceSharding(homes[0]))().block_until_ready()
        return seen[0]
    except Exception as error:
        warnings.warn(
            f"This JAX does not reveal its stream ({error!r:.200}), so each call with one of its arrays waits for the "
            "GPU. Use JAX 0.7 or newer.",
            RuntimeWarning,
            stacklevel=callers_level(),
        )
        return None


register(Jax())
