cimport cython

from ricci._core.device.blocks cimport Blocks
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

    cdef object default_queue, framework_queue, private_queue
    cdef public object _check_after_wait  # called with the device, to raise what its kernels have reported
    cdef list holds
    cdef list retired
    cdef size_t retired_bytes
    cdef dict kept_by_graphs  # `Keepsakes`, by the id of their capture

    cdef int check(self, CUresult code, str doing) except -1
    cdef int switch(self, CUcontext* saved) except -1
    cdef int retire_keepsakes(self) except -1
    cdef int wait(self) except -1


@cython.final
cdef class Active:
    cdef Device device
    cdef CUcontext saved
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


cdef Blocks device_blocks()
cdef Device gpu(Py_ssize_t index)
cdef Device current()
cpdef str device_setting()
cpdef Driver cuda_driver()
