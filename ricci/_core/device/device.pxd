cimport cython
from libc.stdint cimport uint64_t

from ricci._core.device.context_stack cimport ContextStack
from ricci._driver cimport Api, CUcontext, CUdevice, CUresult, CUstreamCaptureMode, Driver


@cython.final
cdef class Device:
    cdef Driver driver
    cdef Api* api
    cdef CUdevice handle
    cdef CUcontext context
    cdef Py_ssize_t slot  # unique among the devices of all drivers
    cdef bint has_pool, has_tensor_maps
    cdef readonly int index
    cdef readonly str name
    cdef readonly tuple compute_capability
    cdef readonly int sm_count
    cdef readonly size_t total_memory
    cdef readonly bint is_reference
    cdef tuple versions

    cdef uint64_t finished  # all of Ricci's work on the device up to this tick is known to be over
    cdef object default_stream, private_stream
    cdef dict lasting_streams  # the address of each lasting `StreamHandle`, by its `CUstream`
    cdef list spare_streams  # each dropped stream that could not be destroyed: (handle, priority, is_immortal)
    cdef list holding  # the timelines that have holds
    cdef list deferred  # what is freed after the next wait for the whole device
    cdef size_t deferred_bytes
    cdef dict captures  # `CaptureResources`, by the id of their capture
    cdef public object _check_after_wait  # called with the device, to raise what its kernels have reported

    cdef int check(self, CUresult code, str doing) except -1
    cdef int switch(self, CUcontext* saved) except -1
    cdef int wait(self, bint spares_captures) except -1


@cython.final
cdef class Active:
    cdef Device device
    cdef CUcontext green_context, saved
    cdef CUstreamCaptureMode mode


cdef inline int enter(Device device, CUcontext* saved) except -1:
    """Makes the device's context current. Pair it with `leave`."""
    saved[0] = NULL
    cdef CUresult code = device.api.cuCtxGetCurrent(saved)
    if saved[0] != device.context or saved[0] == NULL:
        device.check(code, "Finding this thread's context")
        device.switch(saved)
    return 0


cdef inline int leave(Device device, CUcontext saved) except -1:
    if saved != device.context:
        device.check(device.api.cuCtxSetCurrent(saved), "Restoring this thread's context")
    return 0


ctypedef int (*Synchronizer)(Device device, bint spares_captures) except -1

cdef void set_synchronizer(Synchronizer function) noexcept
cdef ContextStack device_blocks()
cdef list started_gpus()
cdef Device gpu_of_context()
cdef Device gpu(Py_ssize_t index)
cdef Device current()
cpdef str device_setting()
cpdef Driver cuda_driver()
