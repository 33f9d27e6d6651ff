"""CuPy's adapter."""

import sys

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, intptr_t, uint64_t

from ricci._base.threads cimport hold_core_lock, shared_count, shared_pointer
from ricci._core.device.device cimport Device, gpu
from ricci._core.device.flags cimport launch_flags
from ricci._core.device.frameworks cimport Framework, register
from ricci._core.device.handles cimport borrowed_stream, known_stream, lasting_stream
from ricci._core.device.timeline cimport PER_THREAD_STREAM, StreamHandle, canonical
from ricci._core.memory.adapters.reading cimport describe_tensor, dtype_code
from ricci._core.memory.dlpack cimport ArrayViewer, DLTensor, Exchange, StreamNamer
from ricci._driver cimport (
    CU_MEMORYTYPE_HOST,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    CUpointer_attribute,
)

ctypedef intptr_t (*StreamGetter)(int device_index) noexcept  # -1 with an exception set

cdef enum:
    MAX_KEPT = 16

cdef dict modules = sys.modules
cdef object get_current_stream = None
cdef shared_pointer get_stream_handle = NULL  # the same from CuPy's C interface, which a launch can afford
cdef shared_count module_count = 0  # the size of `sys.modules` when CuPy was last missing from it
cdef list kept = []  # the latest streams, so that launches on them need no event
cdef object pooled_memory = None  # the type of what CuPy's own allocator hands out
cdef Exchange table


cdef bint cupy_is_imported() except -1:
    global get_current_stream, get_stream_handle, module_count
    if len(modules) == module_count:  # a look-up would miss the cache at each launch
        return False
    hold_core_lock()
    if get_current_stream is not None:
        return True
    cdef PyObject* found = PyDict_GetItem(modules, "cupy.cuda")
    module_count = len(modules) if found == NULL else 0
    function = getattr(<object>found, "get_current_stream", None) if found != NULL else None
    if function is None:
        return False
    capsule = getattr(modules.get("cupy_backends.cuda.stream"), "__pyx_capi__", {}).get("get_stream_ptr")
    if PyCapsule_IsValid(capsule, "intptr_t (int)"):
        get_stream_handle = PyCapsule_GetPointer(capsule, "intptr_t (int)")
    get_current_stream = function
    return True


cdef bint read_cupy_stream(int device_index, CUstream* stream) except -1:
    """Gives the handle of CuPy's current stream. Returns False if CuPy is not in use."""
    cdef intptr_t handle = (<StreamGetter>get_stream_handle)(device_index) if get_stream_handle != NULL else -1
    if handle != -1:
        stream[0] = canonical(handle)
        return True
    PyErr_Clear()
    return cupy_is_imported() and ask_for_stream(device_index, stream)


cdef bint ask_for_stream(int device_index, CUstream* stream) except -1:
    try:
        stream[0] = canonical(get_current_stream(device_index).ptr)
    except RuntimeError:  # its runtime does not start, as when it was built for a newer driver
        return False
    return True


cdef int view(PyObject* value, DLTensor* tensor) except -1:
    """Reads an array's attributes, which costs a fraction of its array interface."""
    array = <object>value
    data = array.data
    cdef uint64_t address = data.ptr
    cdef int index = data.device_id
    if type(data.mem) is not pooled_memory and not is_on_gpu(address, index):
        raise BufferError
    strides = None if array._c_contiguous else array.strides
    return describe_tensor(tensor, address, index, dtype_code(array.dtype), array.shape, strides)


cdef bint is_on_gpu(uint64_t address, int index) except -1:
    """For memory that CuPy only wraps, which could be anywhere."""
    cdef CUpointer_attribute[2] questions = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
    cdef int memory_type = 0, found = -1
    cdef void* answers[2]
    answers[0], answers[1] = &memory_type, &found
    code = gpu(0).api.cuPointerGetAttributes(2, questions, answers, address)
    return not code and memory_type not in (0, CU_MEMORYTYPE_HOST) and found == index


cdef int name_stream(int32_t device_type, int32_t index, void** stream) except -1:
    stream[0] = NULL
    read_cupy_stream(index, <CUstream*>stream)
    return 0


@cython.final
cdef class CuPy(Framework):
    def __cinit__(self):
        self.array_module, self.array_class, self.can_wait = "cupy", "ndarray", True

    cdef void* table_for(self, object kind) except? NULL:
        """A subclass may override the array interface, and so is asked for that."""
        global pooled_memory
        pooled_memory = getattr(modules.get("cupy.cuda.memory"), "PooledMemory", None)
        return &table if kind is modules["cupy"].ndarray else NULL

    cdef bint is_started(self) except -1:
        cdef CUstream handle
        return read_cupy_stream(0, &handle)

    cdef StreamHandle current_stream(self, Device device):
        """Asks CuPy, because its array interface names the current GPU's stream even for an array on another GPU."""
        cdef CUstream handle = NULL
        read_cupy_stream(device.index, &handle)
        if <size_t>handle <= PER_THREAD_STREAM or known_stream(device, handle) is not None:
            return borrowed_stream(device, handle)
        return self.open_stream(get_current_stream(device.index), device, <size_t>handle)

    cdef tuple read_stream(self, object stream):
        cuda = modules.get("cupy.cuda")
        if isinstance(stream, (getattr(cuda, "Stream", ()), getattr(cuda, "ExternalStream", ()))):
            return stream.ptr, stream.device_id
        return None

    cdef StreamHandle open_stream(self, object stream, Device device, size_t handle):
        # A wrapper does not keep someone else's stream from being destroyed.
        if (
            handle <= PER_THREAD_STREAM or isinstance(stream, getattr(modules["cupy.cuda"], "ExternalStream", ()))
            or getattr(stream, "_foreign_stream_ref", None) is not None
        ):
            return borrowed_stream(device, <CUstream>handle)
        cdef StreamHandle opened = lasting_stream(device, <CUstream>handle, stream)
        if opened.is_lasting and opened not in kept:
            kept.append(opened)
            del kept[:-MAX_KEPT]
        return opened


table.view, table.current_stream = <ArrayViewer>view, <StreamNamer>name_stream
launch_flags().cupy_exchange = &table
register(CuPy())
