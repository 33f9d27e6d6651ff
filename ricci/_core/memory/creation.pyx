"""`ricci.empty`, which runs no Python for a dtype that it has seen, and calls no driver if the pool has the memory."""

from libc.stdint cimport int64_t

from ricci._core.device.device cimport Device, current
from ricci._core.device.flags cimport LaunchFlags, launch_flags
from ricci._core.device.timeline cimport Timeline
from ricci._core.memory.allocation cimport Allocation, reuse
from ricci._core.memory.array cimport MAX_DIMS
from ricci._core.memory.one_stream cimport OneStream, find_one_stream, find_timeline

from ricci import dtypes
from ricci._core.memory.allocation import allocate

cdef enum:
    MAX_SPELLINGS = 128

cdef LaunchFlags* flags = launch_flags()
cdef dict spellings = {}  # the dtype, its code and size, and the spelling itself, whose identity may be the key
cdef object array_type = None, plan_array = None


def empty(shape, dtype):
    """Allocates an uninitialized array on the current device.

    Parameters
    ----------
    shape : int or tuple of int
    dtype : dtype or str
        A NumPy or PyTorch dtype, or its name.

    Returns
    -------
    Array

    Raises
    ------
    ArgumentError
        The shape or the dtype is not valid.
    CudaError
        There is not enough memory.
    """
    key = dtype if type(dtype) is str else <size_t><void*>dtype
    cdef tuple known = spellings.get(key)
    extents = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)  # PyTorch's shape is a subclass
    cdef int64_t nbytes = plain_size(extents, known[2]) if known is not None else 0
    if not nbytes:
        extents, element, nbytes = plan_array(shape, dtype)
        known = element, dtypes.code_of(element), element.itemsize, dtype
        if len(spellings) >= MAX_SPELLINGS:
            spellings.clear()
        if element.names is None:  # a record's spelling may be a list, which can change
            spellings[key] = known
    return array_type(allocate_quickly(current(), nbytes), 0, extents, known[0], known[1])


cdef int64_t plain_size(tuple extents, double nbytes) except -1:
    """The bytes for a tuple of positive ints, or 0 to leave any other shape to `plan_array`."""
    if len(extents) > MAX_DIMS:
        return 0
    for extent in extents:
        if type(extent) is not int or not 0 < extent < 2**48:
            return 0
        nbytes *= <int64_t>extent
    return <int64_t>nbytes if nbytes < 2.0**48 else 0


cdef Allocation allocate_quickly(Device device, size_t nbytes):
    cdef OneStream stream
    cdef Allocation allocation = None
    if nbytes and not device.driver.is_synchronous and find_one_stream(&stream, flags, device, NULL, None):
        if find_timeline(&stream, device):
            allocation = reuse(device, <Timeline>stream.timeline, nbytes)
    return allocation if allocation is not None else allocate(device, nbytes)


def set_array_type(kind, plan):
    """`plan(shape, dtype)` checks both, and gives the extents, the NumPy dtype and the size in bytes."""
    global array_type, plan_array
    array_type, plan_array = kind, plan
