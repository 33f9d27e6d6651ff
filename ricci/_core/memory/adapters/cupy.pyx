"""CuPy's adapter."""

import sys

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport intptr_t

from ricci._core.device.device cimport Device
from ricci._core.device.frameworks cimport Framework, register
from ricci._core.device.handles cimport borrowed_stream, known_stream, lasting_stream
from ricci._core.device.timeline cimport PER_THREAD_STREAM, StreamHandle, canonical

ctypedef intptr_t (*StreamGetter)(int device_index) noexcept  # -1 with an exception set

cdef enum:
    MAX_KEPT = 16

cdef dict modules = sys.modules
cdef object get_current_stream = None
cdef StreamGetter get_stream_handle = NULL  # the same from CuPy's C interface, which a launch can afford
cdef Py_ssize_t module_count = 0  # the size of `sys.modules` when CuPy was last missing from it
cdef list kept = []  # the latest streams, so that launches on them need no event


cdef bint cupy_is_imported() except -1:
    global get_current_stream, get_stream_handle, module_count
    if get_current_stream is not None:
        return True
    if len(modules) == module_count:  # a look-up would miss the cache at each launch
        return False
    cdef PyObject* found = PyDict_GetItem(modules, "cupy.cuda")
    module_count = len(modules) if found == NULL else 0
    function = getattr(<object>found, "get_current_stream", None) if found != NULL else None
    if function is None:
        return False
    capsule = getattr(modules.get("cupy_backends.cuda.stream"), "__pyx_capi__", {}).get("get_stream_ptr")
    if PyCapsule_IsValid(capsule, "intptr_t (int)"):
        get_stream_handle = <StreamGetter>PyCapsule_GetPointer(capsule, "intptr_t (int)")
    get_current_stream = function
    return True


cdef bint read_cupy_stream(int device_index, CUstream* stream) except -1:
    """Gives the handle of CuPy's current stream. Returns False if CuPy is not in use."""
    cdef intptr_t handle = get_stream_handle(device_index) if get_stream_handle != NULL else -1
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


@cython.final
cdef class CuPy(Framework):
    def __cinit__(self):
        self.array_module, self.array_class, self.can_wait = "cupy", "ndarray", True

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


register(CuPy())
