"""The objects behind the reference driver's handles, and the errors behind its codes."""

from threading import local

from ricci._driver cimport CUDA_ERROR_UNKNOWN

from ricci.errors import CudaError

cdef dict handles = {}
cdef object failures = local()


def take_failure(int code):
    """The exception behind this thread's last failed call, if that call returned `code`; otherwise None."""
    failed_with, error = vars(failures).pop("last", (None, None))
    return error if failed_with == code else None


cdef CUresult failed(object error) noexcept:
    cdef int code = (isinstance(error, CudaError) and error.code) or CUDA_ERROR_UNKNOWN
    failures.last = code, error
    return <CUresult>code


cdef size_t handle_of(object thing) except 0:
    handles[id(thing)] = thing
    return id(thing)


cdef object object_of(const void* handle):
    if <size_t>handle not in handles:
        raise CudaError(
            f"{<size_t>handle:#x} is not a handle of the reference device, which runs only PTX that it has loaded.",
            400,
            "CUDA_ERROR_INVALID_HANDLE",
        )
    return handles[<size_t>handle]


cdef object drop_handle(const void* handle):
    return handles.pop(<size_t>handle, None)


cdef list read_arguments(object kernel, void** parameters):
    cdef Py_ssize_t index
    return [(<char*>parameters[index])[:region.nbytes] for index, region in enumerate(kernel.linked.parameters)]
