"""The reference driver's entry points for the device, memory, streams and events.

All work is finished when its call returns, so streams have nothing to order. Unless launches are being checked,
none of this runs Python code, which an interrupt could cut short.
"""

from time import perf_counter_ns

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memmove, memset, strncpy

from ricci._driver cimport (
    CU_STREAM_CAPTURE_STATUS_NONE,
    CUDA_ERROR_INVALID_VALUE,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUcontext,
    CUdevice,
    CUdevice_attribute,
    CUdeviceptr,
    CUevent,
    CUresult,
    CUstream,
    CUstreamCaptureMode,
    CUstreamCaptureStatus,
)
from ricci.reference.driver.handles cimport failed
from ricci.reference.engine.allocations cimport (
    bytes_in_use,
    capacity,
    drop_buffer,
    is_allocated,
    new_buffer,
    note_copy,
    note_write,
)

from ricci._core.device.attributes import DEVICE_ATTRIBUTES
from ricci.reference import hardware
from ricci.reference.checks import copies, options, streams
from ricci.reference.run.launch import lent

cdef list attributes = [  # by a device's handle, which is the position of its model
    {DEVICE_ATTRIBUTES[name]: value for name, value in model.attributes().items()} for model in hardware.MODELS.values()
]
cdef dict events = {}  # the point in its stream that each stands for
cdef size_t last_stream = 0x1000


cdef CUresult init(unsigned flags) noexcept nogil:
    return CUDA_SUCCESS


cdef CUresult driver_version(int* version) noexcept nogil:
    version[0] = 13000
    return CUDA_SUCCESS


cdef CUresult error_name(CUresult code, const char** name) noexcept nogil:
    if code == CUDA_ERROR_INVALID_VALUE:
        name[0] = "CUDA_ERROR_INVALID_VALUE"
    elif code == CUDA_ERROR_OUT_OF_MEMORY:
        name[0] = "CUDA_ERROR_OUT_OF_MEMORY"
    return CUDA_SUCCESS


cdef CUresult device_count(int* count) noexcept nogil:
    count[0] = 1
    return CUDA_SUCCESS


cdef CUresult current_device(CUdevice* device) noexcept nogil:
    device[0] = 0
    return CUDA_SUCCESS


cdef CUresult device_name(char* name, int length, CUdevice device) noexcept nogil:
    strncpy(name, "Ricci reference device", length)
    return CUDA_SUCCESS


cdef CUresult device_attribute(int* value, CUdevice_attribute attribute, CUdevice device) noexcept with gil:
    value[0] = attributes[device].get(attribute, 0)
    return CUDA_SUCCESS


cdef CUresult total_memory(size_t* nbytes, CUdevice device) noexcept with gil:
    nbytes[0] = capacity()
    return CUDA_SUCCESS


cdef CUresult retain_context(CUcontext* context, CUdevice device) noexcept nogil:
    return current_context(context)


cdef CUresult current_context(CUcontext* context) noexcept nogil:
    context[0] = <CUcontext>&last_stream  # any address that is not null
    return CUDA_SUCCESS


cdef CUresult set_context(CUcontext context) noexcept nogil:
    return CUDA_SUCCESS


cdef CUresult note_host_wait(object awaited) noexcept:
    try:
        if streams.pending:
            streams.wait_on_host(awaited)
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult wait_for_context() noexcept with gil:
    return note_host_wait(None)


cdef CUresult memory_info(size_t* unused, size_t* total) noexcept with gil:
    unused[0], total[0] = capacity() - bytes_in_use(), capacity()
    return CUDA_SUCCESS


cdef CUresult allocate(CUdeviceptr* address, size_t nbytes, CUstream stream) noexcept with gil:
    address[0] = new_buffer(nbytes, 1, True)
    return CUDA_SUCCESS if address[0] else CUDA_ERROR_OUT_OF_MEMORY


cdef CUresult release(CUdeviceptr address, CUstream stream) noexcept with gil:
    return CUDA_SUCCESS if drop_buffer(address) else CUDA_ERROR_INVALID_VALUE


cdef CUresult allocate_host(void** host, size_t nbytes, unsigned flags) noexcept with gil:
    host[0] = <void*>new_buffer(nbytes, 1, False)
    return CUDA_SUCCESS if host[0] else CUDA_ERROR_OUT_OF_MEMORY


cdef CUresult release_host(void* host) noexcept nogil:
    return release(<CUdeviceptr>host, NULL)


cdef CUresult map_host(CUdeviceptr* address, void* host, unsigned flags) noexcept nogil:
    address[0] = <CUdeviceptr>host
    return CUDA_SUCCESS


cdef bint is_valid(CUdeviceptr address, size_t nbytes) except -1:
    if is_allocated(address, nbytes):
        return True
    arrays = [each for turn in getattr(lent.turns, "turns", ()) for each in turn]
    return any([each.start <= address and address + nbytes <= each.end for each in arrays])


cdef CUresult admit(
    CUdeviceptr target, CUdeviceptr source, size_t nbytes, CUstream stream, const char* name
) noexcept with gil:
    """Checks a copy or a fill, and notes what it writes. An address is 0 for the host's side."""
    if not (target or source) or (target and not is_valid(target, nbytes)):
        return CUDA_ERROR_INVALID_VALUE
    if source and not is_valid(source, nbytes):
        return CUDA_ERROR_INVALID_VALUE
    try:
        if options.in_force or streams.pending:
            copies.check_copy(<size_t>stream, name.decode(), target, source, nbytes, True)
    except BaseException as error:
        return failed(error)
    if source:
        note_copy(target, source, nbytes)
    else:
        note_write(target, nbytes)
    return CUDA_SUCCESS


cdef CUresult upload(CUdeviceptr target, const void* source, size_t nbytes, CUstream stream) noexcept nogil:
    cdef CUresult code = admit(target, 0, nbytes, stream, "a copy from the host")
    if code == CUDA_SUCCESS:
        memmove(<void*>target, source, nbytes)
    return code


cdef CUresult download(void* target, CUdeviceptr source, size_t nbytes, CUstream stream) noexcept nogil:
    cdef CUresult code = admit(0, source, nbytes, stream, "a copy to the host")
    if code == CUDA_SUCCESS:
        memmove(target, <void*>source, nbytes)
    return code


cdef CUresult copy(CUdeviceptr target, CUdeviceptr source, size_t nbytes, CUstream stream) noexcept nogil:
    if not (target and source):
        return CUDA_ERROR_INVALID_VALUE
    cdef CUresult code = admit(target, source, nbytes, stream, "a copy")
    if code == CUDA_SUCCESS:
        memmove(<void*>target, <void*>source, nbytes)
    return code


ctypedef fused Element:
    unsigned char
    unsigned short
    unsigned int


cdef CUresult fill(CUdeviceptr target, Element value, size_t count, CUstream stream) noexcept nogil:
    cdef size_t index
    cdef CUresult code = admit(target, 0, count * sizeof(Element), stream, "a fill")
    if code != CUDA_SUCCESS:
        return code
    if not value:
        memset(<void*>target, 0, count * sizeof(Element))
    else:
        for index in range(count):
            (<Element*>target)[index] = value
    return CUDA_SUCCESS


cdef CUresult new_stream(CUstream* stream, unsigned flags, int priority) noexcept with gil:
    global last_stream
    last_stream += 16
    stream[0] = <CUstream>last_stream
    return CUDA_SUCCESS


cdef CUresult destroy_stream(CUstream stream) noexcept nogil:
    return CUDA_SUCCESS


cdef CUresult stream_is_idle(CUstream stream) noexcept with gil:
    return note_host_wait(streams.points.get(<size_t>stream, {}))


cdef CUresult wait_for_event(CUstream stream, CUevent event, unsigned flags) noexcept with gil:
    try:
        if streams.pending:
            streams.wait(<size_t>stream, events.get(<size_t>event, {}))
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult is_capturing(CUstream stream, CUstreamCaptureStatus* status) noexcept nogil:
    status[0] = CU_STREAM_CAPTURE_STATUS_NONE
    return CUDA_SUCCESS


cdef CUresult exchange_capture_mode(CUstreamCaptureMode* mode) noexcept nogil:
    return CUDA_SUCCESS


cdef CUresult new_event(CUevent* event, unsigned flags) noexcept nogil:
    event[0] = <CUevent>calloc(1, sizeof(int64_t))
    return CUDA_SUCCESS if event[0] else CUDA_ERROR_OUT_OF_MEMORY


cdef CUresult destroy_event(CUevent event) noexcept with gil:
    events.pop(<size_t>event, None)
    free(event)
    return CUDA_SUCCESS


cdef CUresult record_event(CUevent event, CUstream stream) noexcept with gil:
    (<int64_t*>event)[0] = perf_counter_ns()
    events[<size_t>event] = streams.points.get(<size_t>stream, {})
    return CUDA_SUCCESS


cdef CUresult event_has_passed(CUevent event) noexcept with gil:
    return note_host_wait(events.get(<size_t>event, {}))


cdef CUresult elapsed_time(float* milliseconds, CUevent start, CUevent end) noexcept nogil:
    milliseconds[0] = ((<int64_t*>end)[0] - (<int64_t*>start)[0]) * 1e-6
    return CUDA_SUCCESS


cdef void fill_device_calls(Api* api) noexcept:
    api.cuInit = init
    api.cuDriverGetVersion = driver_version
    api.cuGetErrorName = error_name
    api.cuDeviceGetCount = device_count
    api.cuDeviceGetName = device_name
    api.cuDeviceGetAttribute = device_attribute
    api.cuDeviceTotalMem = total_memory
    api.cuDevicePrimaryCtxRetain = retain_context
    api.cuCtxGetCurrent = current_context
    api.cuCtxSetCurrent = set_context
    api.cuCtxGetDevice = current_device
    api.cuCtxSynchronize = wait_for_context
    api.cuMemGetInfo = memory_info
    api.cuMemAllocAsync = allocate
    api.cuMemFreeAsync = release
    api.cuMemHostAlloc = allocate_host
    api.cuMemFreeHost = release_host
    api.cuMemHostGetDevicePointer = map_host
    api.cuMemcpyHtoDAsync = upload
    api.cuMemcpyDtoHAsync = download
    api.cuMemcpyAsync = copy
    api.cuMemsetD8Async = fill[cython.uchar]
    api.cuMemsetD16Async = fill[cython.ushort]
    api.cuMemsetD32Async = fill[cython.uint]
    api.cuStreamCreateWithPriority = new_stream
    api.cuStreamDestroy = destroy_stream
    api.cuStreamSynchronize = stream_is_idle
    api.cuStreamQuery = stream_is_idle
    api.cuStreamWaitEvent = wait_for_event
    api.cuStreamIsCapturing = is_capturing
    api.cuThreadExchangeStreamCaptureMode = exchange_capture_mode
    api.cuEventCreate = new_event
    api.cuEventDestroy = destroy_event
    api.cuEventRecord = record_event
    api.cuEventQuery = event_has_passed
    api.cuEventSynchronize = event_has_passed
    api.cuEventElapsedTime = elapsed_time
