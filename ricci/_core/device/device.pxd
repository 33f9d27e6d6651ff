cimport cython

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
    cdef object state  # the `DeviceState` that the layers above keep for it

    cdef int check(self, CUresult code, str doing) except -1
    cdef int switch(self, CUcontext* saved) except -1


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


ctypedef int (*Cleaner)(Device device) except -1

cdef void set_cleaners(Cleaner synchronize, Cleaner empty_cache) noexcept
cdef ContextStack device_blocks()
cdef list started_gpus()
cdef Device gpu_of_context()
cdef Device gpu(Py_ssize_t index)
cdef Device current()
cpdef Driver cuda_driver()
