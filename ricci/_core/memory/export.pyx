"""Hands an `Array` to other libraries without a copy."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from ricci._core.device.frameworks cimport Framework, all_frameworks
from ricci._core.device.stream cimport read_stream
from ricci._core.device.timeline cimport LEGACY_STREAM, StreamHandle
from ricci._core.memory.allocation cimport Allocation
from ricci._core.memory.array cimport ArrayBase
from ricci._core.memory.dlpack cimport DL_COPIED, DL_CPU, DL_CUDA, DLManagedTensor, DLManagedTensorVersioned, DLTensor
from ricci._core.memory.donors cimport forbid_resizing
from ricci._core.memory.operands cimport Operands, add_operand, drop_operands, start_operands
from ricci._core.memory.ordering cimport EXPORT, Work, begin_work
from ricci._core.memory.views cimport Reader, View, find_reader, read_array
from ricci._driver cimport abandoned


cdef extern from "Python.h":
    int Py_IsInitialized() nogil


cdef struct Export:  # followed by the shape and the strides
    DLManagedTensorVersioned versioned
    DLManagedTensor legacy


cdef Allocation share(ArrayBase array):
    """From now on, the frameworks that choose their own streams may use it on their current ones."""
    cdef Allocation allocation = array.open_allocation()
    cdef Framework framework
    if allocation.donor is not None:
        forbid_resizing(allocation)
    allocation.is_exported = True
    note_export(array)
    for framework in all_frameworks():
        if framework.can_wait:
            allocation.usage.consumers |= framework.bit
    return allocation


cdef int note_export(ArrayBase array) except -1:
    """The reference device knows which bytes have been written, but will not hear of the consumer's writes."""
    if array.device.driver.wants_extents:
        array.device.driver.note_export(array.address)
    return 0


cdef StreamHandle make_ready(ArrayBase array, object stream):
    """Orders a stream after Ricci's work on the array, as for a write, which its consumer may make."""
    cdef Operands operands
    cdef Reader reader
    cdef View view
    cdef Work work
    find_reader(array, &reader)
    keeper = read_array(array, &reader, &view, None, "export")
    start_operands(&operands, stream)
    try:
        add_operand(&operands, &view, array, keeper, NULL, "export", True)
        work = begin_work(&operands, array.device, EXPORT)
        work.finish()
        return work.stream
    finally:
        drop_operands(&operands)


def host_memory(ArrayBase array not None):
    """(address, keeper) for the CPU to use in place."""
    note_export(array)
    return array.host_address(), array.open_allocation()


def for_current_stream(ArrayBase array not None):
    """Makes the array ready on the current stream, and returns that stream's handle."""
    cdef StreamHandle stream = make_ready(array, None)
    array.promised = share(array)
    return <size_t>stream.handle or LEGACY_STREAM


def for_stream(ArrayBase array not None, size_t handle):
    """Makes the array ready on a DLPack consumer's stream."""
    cdef StreamHandle stream = make_ready(array, read_stream(handle))
    cdef Framework framework
    # JAX asks for a stream that is neither PyTorch's current one nor CuPy's.
    for framework in all_frameworks():
        if framework.can_wait and framework.is_started():
            if framework.current_stream(array.device).handle == stream.handle:
                return
    for framework in all_frameworks():
        if not framework.can_wait and stream.handle != NULL and framework.is_started():
            usage = array.open_allocation().usage
            usage.consumers, usage.has_immutable_consumer = usage.consumers | framework.bit, True


def device_of(ArrayBase array not None):
    # Pinned memory counts as the CPU's, because PyTorch takes no other host type.
    if array._on_host:
        return DL_CPU, 0
    return DL_CUDA, array.device.index


def capsule(ArrayBase array not None, bint versioned, bint copied):
    cdef int ndim = len(array.shape), axis
    cdef DLTensor tensor
    cdef int64_t stride = 1
    allocation = share(array)
    tensor.device_type, tensor.device_id = device_of(array)
    tensor.data = <void*>array.host_address()
    tensor.ndim, tensor.dtype, tensor.byte_offset = ndim, array.code, 0
    cdef Export* export = <Export*>calloc(1, sizeof(Export) + 2 * ndim * sizeof(int64_t))
    if export == NULL:
        raise MemoryError
    tensor.shape = <int64_t*>(export + 1)
    tensor.strides = tensor.shape + ndim
    for axis in reversed(range(ndim)):
        tensor.shape[axis], tensor.strides[axis] = array.shape[axis], stride
        stride *= max(tensor.shape[axis], 1)
    export.versioned.major, export.versioned.minor = 1, 1
    export.versioned.flags = DL_COPIED if copied else 0
    export.versioned.tensor = export.legacy.tensor = tensor
    export.versioned.manager, export.legacy.manager = <void*>allocation, export
    export.versioned.deleter, export.legacy.deleter = delete_versioned, delete_legacy
    Py_INCREF(allocation)
    if versioned:
        return PyCapsule_New(&export.versioned, "dltensor_versioned", drop_unused)
    return PyCapsule_New(&export.legacy, "dltensor", drop_unused)


cdef void delete_versioned(DLManagedTensorVersioned* managed) noexcept nogil:
    # A consumer's own thread may call this while the interpreter shuts down.
    if Py_IsInitialized() and not abandoned():
        with gil:
            Py_DECREF(<object>managed.manager)
    free(managed)


cdef void delete_legacy(DLManagedTensor* managed) noexcept nogil:
    delete_versioned(<DLManagedTensorVersioned*>managed.manager)


cdef void drop_unused(object capsule) noexcept:
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(<DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned"))
    elif PyCapsule_IsValid(capsule, "dltensor"):
        delete_legacy(<DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor"))
