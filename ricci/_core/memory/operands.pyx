"""The arrays of one launch or copy: which device and stream they imply, and how they are ordered."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.string cimport memcpy

from ricci._core.memory.allocation cimport PINNED, Allocation
from ricci._core.device.capture cimport give_to_capture
from ricci._core.device.device cimport enter, leave
from ricci._driver cimport CUDA_ERROR_INVALID_VALUE, CUcontext, CUdeviceptr, CUresult, is_known_uncaptured
from ricci._core.device.lifetime cimport hold, release_finished
from ricci._core.device.queue cimport ambient_queue, borrowed_queue, framework_queue, work_stream
from ricci._core.device.stream cimport chosen_queue, device_for
from ricci._core.memory.views cimport ANNOUNCED, FRAMEWORK, HOST, OWN, READY, UNORDERED

from ricci._wording import type_name
from ricci.errors import ArgumentError


cdef int add_operand(Operands* operands, View* view, object keeper, char* slot, str label) except -1:
    cdef Operand* operand
    # Any GPU can use pinned memory.
    cdef bint pinned = view.origin == OWN and (<Allocation>keeper).block.source == PINNED
    if view.device != NULL and not pinned:
        require_device(operands, view.device, label)
    if view.empty:
        return 0
    if operands.count == operands.capacity:
        grow(operands)
    operand = &operands.items[operands.count]
    operands.count += 1
    operands.origins |= view.origin
    Py_INCREF(keeper)
    operand.keeper = <PyObject*>keeper
    operand.label = <PyObject*>label
    operand.slot = slot
    operand.address, operand.low, operand.high = view.address, view.low, view.high
    operand.readonly = view.readonly
    operand.origin, operand.stream, operand.exchange = view.origin, view.stream, view.exchange
    return 0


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
    if operands.items != operands.storage:
        PyMem_Free(operands.items)


cdef Device operands_device(Operands* operands):
    if operands.device != NULL:
        return <Device>operands.device
    return device_for(<object>operands.stream)


cdef int lend_operands(Operands* operands, Device device) except -1:
    """Tells the reference device which memory a launch was given; NULL takes it back."""
    cdef Operand operand
    arrays = []
    if operands != NULL:
        for operand in operands.items[:operands.count]:
            start, end = operand.address + operand.low, operand.address + operand.high
            arrays.append((<object>operand.label, start, end, operand.readonly))
    device.driver.lend(arrays)
    return 0


cdef Queue order_before(Operands* operands, Device device):
    """Picks the stream, and makes it wait for each array's own. The device's context must be current."""
    cdef Py_ssize_t index
    cdef Operand* operand
    cdef Exchange* asked = NULL
    cdef CUstream answer = NULL
    cdef Queue queue = chosen_queue(<object>operands.stream, device)
    operands.user_chose = queue is not None
    if device.holds:
        release_finished(device)
    if operands.origins & ~OWN:
        for index in range(operands.count):
            operand = &operands.items[index]
            if operand.origin == HOST:
                admit_host_memory(operand, device)
            elif operand.origin == FRAMEWORK:
                if operand.exchange == NULL:
                    answer = ambient_queue(device).handle
                elif operand.exchange != asked:
                    work_stream(operand.exchange, device, &answer)
                asked, operand.stream = operand.exchange, answer
            if queue is None and operand.origin & (FRAMEWORK | ANNOUNCED):
                queue = owner_queue(operand, device)
    if queue is None:
        queue = ambient_queue(device)
    for index in range(operands.count):
        operand = &operands.items[index]
        if operand.origin == OWN:
            if (<Allocation>operand.keeper).block.device.is_reference and not device.is_reference:
                raise ArgumentError(
                    f"{<str>operand.label}: this array was pinned on the reference device, and {device} "
                    "cannot use it. Make it with that GPU current."
                )
            if (<Allocation>operand.keeper).last is not queue or not queue.durable:
                (<Allocation>operand.keeper).move_to(queue)
        elif operand.origin & (UNORDERED | HOST):
            operands.must_hold |= not device.is_reference  # where every launch is over when it returns
        else:
            operands.must_hold |= operand.origin == READY or operand.stream != queue.handle
            if is_first_on_other_stream(operands, index, queue):
                queue.wait_for(borrowed_queue(device, operand.stream, True))
    return queue


cdef int order_after(Operands* operands, Queue queue) except -1:
    """Call it once the work is queued."""
    cdef Py_ssize_t index
    cdef Operand* operand
    if operands.origins & OWN and (operands.user_chose or not queue.durable):
        if is_known_uncaptured(queue.device.api, queue.handle) or not queue.capturing():
            if not queue.durable:
                queue.mark()
        else:
            give_arrays_to_capture(operands, queue)
    if not operands.must_hold:
        return 0
    hold(queue, [<object>operands.items[index].keeper for index in range(operands.count)])
    if not operands.user_chose:
        for index in range(operands.count):
            operand = &operands.items[index]
            if operand.origin != READY and is_first_on_other_stream(operands, index, queue):
                owner_queue(operand, queue.device).wait_for(borrowed_queue(queue.device, queue.handle, True))
    return 0


cdef int give_arrays_to_capture(Operands* operands, Queue queue) except -1:
    """Now, since their finalizers may not be able to find this stream."""
    cdef Py_ssize_t index
    for index in range(operands.count):
        if operands.items[index].origin == OWN:
            block = (<Allocation>operands.items[index].keeper).block
            give_to_capture(queue, block, block.nbytes)
    return 0


cdef inline Queue owner_queue(Operand* operand, Device device):
    if operand.origin == FRAMEWORK or operand.stream == NULL:
        return framework_queue(device, operand.stream)
    return borrowed_queue(device, operand.stream, False)


cdef inline bint is_first_on_other_stream(Operands* operands, Py_ssize_t index, Queue queue) noexcept:
    cdef Operand* operand = &operands.items[index]
    cdef Py_ssize_t earlier
    if operand.stream == queue.handle or not operand.origin & (FRAMEWORK | ANNOUNCED | READY):
        return False
    for earlier in range(index):
        if operands.items[earlier].origin == operand.origin and operands.items[earlier].stream == operand.stream:
            return False
    return True


cdef int admit_host_memory(Operand* operand, Device device) except -1:
    """Accepts pinned memory, under its device address."""
    cdef uint64_t address = mapped_address(
        operand.address, operand.low, operand.high, <object>operand.keeper, <str>operand.label, device)
    if operand.slot != NULL:
        memcpy(operand.slot, &address, sizeof(address))
    if operand.exchange != NULL and not device.is_reference:
        # PyTorch may still be copying into it.
        operand.origin, operand.stream = READY, ambient_queue(device).handle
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
