"""The memory that one launch or copy uses: its arrays, the device that they imply, and the module's variables."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.string cimport memcpy, memset

from ricci._core.device.device cimport enter, leave
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.stream cimport device_for
from ricci._core.memory.allocation cimport PINNED, Allocation, find_pinned
from ricci._core.memory.donors cimport require_in_place
from ricci._core.memory.views cimport HOST, OWN
from ricci._driver cimport CUDA_ERROR_INVALID_VALUE, CUcontext, CUdeviceptr, CUresult

from ricci._base.wording import type_name
from ricci.errors import ArgumentError


cdef int add_operand(
    Operands* operands, View* view, object array, object keeper, char* slot, str label, bint written
) except -1:
    cdef Allocation allocation = <Allocation>keeper if view.origin == OWN else None
    cdef PyObject* framework = view.framework
    cdef bint on_host = view.device == NULL or (allocation is not None and allocation.memory.source == PINNED)
    if not on_host:  # any GPU can use pinned memory
        require_device(operands, view.device, label)
    if view.empty:
        return 0
    if allocation is None and on_host:
        allocation = find_pinned(view.address + view.low, view.address + view.high)
    elif allocation is not None and allocation.framework is not None:
        require_in_place(allocation, label)
        framework, array = <PyObject*>allocation.framework, allocation.donor
    cdef Operand* operand = new_operand(operands, keeper if allocation is None else allocation, array)
    operand.framework, operand.usage = framework, <PyObject*>allocation.usage if allocation is not None else NULL
    operand.label, operand.slot = <PyObject*>label, slot
    operand.address, operand.low, operand.high = view.address, view.low, view.high
    operand.readonly, operand.written, operand.on_host = view.readonly, written, on_host
    operand.origin, operand.stream, operand.ran_python = view.origin, view.stream, view.ran_python
    return 0


cdef int add_variables(Operands* operands, Usage usage, object keeper, bint written) except -1:
    """A module's variables count as one operand, which has no address."""
    cdef Operand* operand = new_operand(operands, keeper, None)
    operand.usage, operand.written, operand.origin = <PyObject*>usage, written, OWN
    return 0


cdef Operand* new_operand(Operands* operands, object keeper, object array) except NULL:
    if operands.count == operands.capacity:
        grow(operands)
    cdef Operand* operand = &operands.items[operands.count]
    memset(operand, 0, sizeof(Operand))
    Py_INCREF(keeper)
    Py_INCREF(array)
    operand.keeper, operand.array = <PyObject*>keeper, <PyObject*>array
    operands.count += 1
    return operand


cdef int require_device(Operands* operands, PyObject* device, str label) except -1:
    if operands.device == NULL:
        operands.device, operands.device_label = device, <PyObject*>label
    elif operands.device != device:
        raise ArgumentError(
            f"{label}: this array is on {<object>device}, but {<str>operands.device_label} "
            f"is on {<object>operands.device}. Move them to one device."
        )
    return 0


cdef int grow(Operands* operands) except -1:
    cdef Operand* larger = <Operand*>PyMem_Malloc(4 * operands.capacity * sizeof(Operand))
    if larger == NULL:
        raise MemoryError
    memcpy(larger, operands.items, operands.count * sizeof(Operand))
    if operands.items != operands.storage:
        PyMem_Free(operands.items)
    operands.items = larger
    operands.capacity *= 4
    return 0


cdef void drop_operands(Operands* operands) noexcept:
    cdef Py_ssize_t index
    for index in range(operands.count):
        Py_DECREF(<object>operands.items[index].keeper)
        Py_DECREF(<object>operands.items[index].array)
    if operands.items != operands.storage:
        PyMem_Free(operands.items)


cdef Device operands_device(Operands* operands):
    if operands.device != NULL:
        return <Device>operands.device
    return device_for(<object>operands.stream)


cdef int lend_operands(Operands* operands, Device device) except -1:
    """Tells the reference device which memory a launch was given."""
    cdef Operand operand
    arrays = []
    for operand in operands.items[:operands.count]:
        start, end = operand.address + operand.low, operand.address + operand.high
        if start != end:
            label, array = <object>operand.label, <object>operand.array
            arrays.append((label, start, end, operand.readonly, operand.written, array))
    device.driver.lend(arrays)
    return 0


cdef int refuse_immutable(Operands* operands) except -1:
    cdef Operand operand
    for operand in operands.items[:operands.count]:
        if operand.written and operand.framework != NULL and (<Framework>operand.framework).is_immutable:
            raise ArgumentError(
                f"{<str>operand.label}: a JAX array is read-only, but the kernel may write through this parameter. "
                "Declare it const in a signature, or pass a ricci.Array for the output."
            )
    return 0


cdef int admit_host_memory(Operands* operands, Device device) except -1:
    """Accepts pinned memory, under its device address."""
    cdef Operand operand
    cdef uint64_t address
    for operand in operands.items[:operands.count]:
        if operand.origin == HOST:
            address = mapped_address(
                operand.address, operand.low, operand.high, <object>operand.array, <str>operand.label, device)
            if operand.slot != NULL:
                memcpy(operand.slot, &address, sizeof(address))
        elif operand.on_host and operand.origin == OWN and not device.driver.uses_host_memory:
            if (<Allocation>operand.keeper).memory.device.driver.uses_host_memory:
                raise ArgumentError(
                    f"{<str>operand.label}: this array was pinned on the reference device, and {device} "
                    "cannot use it. Make it with that GPU current."
                )
    return 0


cdef uint64_t mapped_address(
    uint64_t address, int64_t low, int64_t high, object array, str label, Device device
) except? 0:
    """Where the device sees a host array."""
    cdef CUdeviceptr first = 0, last = 0
    cdef CUcontext saved
    enter(device, &saved)
    cdef CUresult code = device.api.cuMemHostGetDevicePointer(&first, <char*>address + low, 0)
    if not code:
        code = device.api.cuMemHostGetDevicePointer(&last, <char*>address + high - 1, 0)
    leave(device, saved)
    if code == CUDA_ERROR_INVALID_VALUE:
        move = ".cuda()" if type_name(array).startswith("torch.") else "ricci.array(x)"
        raise ArgumentError(
            f"{label}: this array is in host memory that is not pinned, which {device} "
            f"cannot use. Copy it over with {move}, or use ricci.pinned."
        )
    device.check(code, "Mapping pinned memory")
    return first - low
