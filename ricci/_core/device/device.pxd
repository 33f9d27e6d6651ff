cimport cython

from ricci._core.device.context_stack cimport ContextStack
from ricci._driver cimport (
    CUDA_SUCCESS,
    CU_STREAM_CAPTURE_MODE_RELAXED,
    Api,
    CUcontext,
    CUdevice,
    CUresult,
    CUstreamCaptureMode,
    Driver,
    set_capture_mode,
)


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


cdef struct Activation:  # what `deactivate` restores
    CUcontext context
    CUstreamCaptureMode mode
    bint is_green


@cython.final
cdef class Active:
    cdef Device device
    cdef CUcontext green_context
    cdef Activation before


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


cdef inline int activate(Device device, CUcontext green_context, Activation* before) except -1:
    """An `Active` block without its object, for one driver call in the course of a launch."""
    enter(device, &before.context)
    before.is_green = green_context != NULL
    code = device.api.cuCtxSetCurrent(green_context) if before.is_green else CUDA_SUCCESS
    if code != CUDA_SUCCESS:
        leave(device, before.context)
        device.check(code, "Selecting a green context")
    before.mode = set_capture_mode(device.api, CU_STREAM_CAPTURE_MODE_RELAXED)
    return 0


cdef inline int deactivate(Device device, Activation* before) except -1:
    set_capture_mode(device.api, before.mode)
    if before.is_green:
        return device.check(device.api.cuCtxSetCurrent(before.context), "Restoring this thread's context")
    return leave(device, before.context)


ctypedef int (*Cleaner)(Device device) except -1

cdef void set_cleaners(Cleaner synchronize, Cleaner empty_cache) noexcept
cdef ContextStack device_blocks()
cdef list started_gpus()
cdef Device gpu_of_context()
cdef Device gpu(Py_ssize_t index)
cdef Device current()
cpdef Driver cuda_driver()
