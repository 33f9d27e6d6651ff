"""JAX's adapter.

XLA computes on one stream for each GPU, and reuses and donates memory in that stream's order. So work that this stream
follows needs no hold, which would make JAX refuse to donate the array.
"""

import sys
import warnings

cimport cython
from cpython.object cimport PyObject
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport int32_t, uint32_t, uint64_t

from ricci._base.threads cimport hold_core_lock
from ricci._core.device.device cimport Active, Device, gpu
from ricci._core.device.frameworks cimport Framework, register
from ricci._core.device.handles cimport lasting_stream
from ricci._core.device.stream cimport captured_stream
from ricci._core.device.timeline cimport StreamHandle
from ricci._core.device.usage cimport identity_hash
from ricci._core.memory.adapters.reading cimport describe_tensor, dtype_code
from ricci._core.memory.dlpack cimport ArrayViewer, DLTensor, Exchange, StreamNamer
from ricci._driver cimport CU_STREAM_CAPTURE_MODE_RELAXED, CUstream, set_capture_mode

from ricci._base.wording import callers_level

cdef enum:
    MAX_SHARDINGS = 64
    READY_BITS = 8

cdef dict compute_streams = {}  # by device; None where JAX would not say
cdef dict shardings = {}  # by identity: the sharding, and the GPU that it means, or None
cdef dict row_major = {}  # JAX's layout for each rank, once seen
cdef list ready_arrays = [None] * (1 << READY_BITS)  # by a hash of the array's identity
cdef Exchange table


@cython.final
@cython.internal
cdef class ReadyArray:
    """An array never changes, so one that was ready stays so while it has its memory."""

    cdef object reference  # a weak one
    cdef Device device
    cdef uint64_t address
    cdef uint32_t dtype
    cdef tuple shape


cdef int view(PyObject* value, DLTensor* tensor) except -1:
    """Reads an array that is ready, whole on one GPU and row-major. DLPack serves any other, and waits for it."""
    array = <object>value
    cdef size_t index = identity_hash(value, READY_BITS)
    cdef ReadyArray known = ready_arrays[index]
    if array.is_deleted():  # `is_ready` crashes on a deleted array
        raise BufferError
    if known is None or known.reference() is not array:
        known = ready_arrays[index] = read_ready(array)
    elif address_of(array, known.device, False) != known.address:
        ready_arrays[index] = None
        raise BufferError
    return describe_tensor(tensor, known.address, known.device.index, known.dtype, known.shape, None)


cdef ReadyArray read_ready(object array):
    cdef ReadyArray found = ReadyArray.__new__(ReadyArray)
    found.device = device_of(array.sharding)
    if found.device is None:
        raise BufferError
    found.address, aval = address_of(array, found.device, True), array.aval
    found.reference, found.dtype, found.shape = PyWeakref_NewRef(array, None), dtype_code(aval.dtype), aval.shape
    if len(found.shape) > 1 and not is_row_major(array._pjrt_layout, len(found.shape)):
        raise BufferError
    return found


cdef uint64_t address_of(object array, Device device, bint may_be_pending) except? 0:
    mode = set_capture_mode(device.api, CU_STREAM_CAPTURE_MODE_RELAXED)  # JAX queries events
    try:
        if may_be_pending and not array.is_ready():
            raise BufferError
        return array.unsafe_buffer_pointer()
    finally:
        set_capture_mode(device.api, mode)


cdef Device device_of(object sharding):
    known = shardings.get(<size_t><void*>sharding)
    if known is None:
        home, *others = sharding.device_set
        is_plain = not others and home.platform == "gpu" and sharding.memory_kind == "device"
        if len(shardings) >= MAX_SHARDINGS:
            shardings.clear()
        known = shardings[<size_t><void*>sharding] = sharding, gpu(home.local_hardware_id) if is_plain else None
    return <Device>(<tuple>known)[1]


cdef bint is_row_major(object layout, int rank) except -1:
    """XLA prints a layout as its axes from the fastest, with any tiling after them."""
    if rank not in row_major and str(layout) == "{" + ",".join(map(str, reversed(range(rank)))) + "}":
        row_major[rank] = layout
    return rank in row_major and layout == row_major[rank]


cdef int name_stream(int32_t device_type, int32_t index, void** stream) except -1:
    hold_core_lock()
    cdef StreamHandle known = compute_streams.get(gpu(index))
    if known is None:
        raise LookupError
    stream[0] = known.handle
    return 0


@cython.final
cdef class Jax(Framework):
    def __cinit__(self):
        self.array_module, self.array_class, self.is_immutable = "jax", "Array", True

    cdef void* table_for(self, object kind) except? NULL:
        return &table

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

    cdef object keep_for_graph(self, object array, object keeper, size_t address, dict notes):
        """An export, since only that keeps the array from being donated."""
        if keeper is not array:
            return keeper
        with Active(device_of(array.sharding)):
            return array.__dlpack__()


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


table.view, table.current_stream = <ArrayViewer>view, <StreamNamer>name_stream
register(Jax())
