# The fast path of a launch, as straight-line C. It takes Python numbers, Arrays, and arrays that have an exchange
# table, all on one stream of the thread's own device. fast_path.pyx takes the other values, out of line.
#
# It only accepts. Whatever is unusual or wrong is declined untouched, and the general path then handles
# it or explains the refusal. Each driver call evicts most of the CPU's caches, so code size matters here
# as much as instruction count.

from cpython.mem cimport PyMem_Free
from cpython.object cimport PyObject
from libc.math cimport isfinite
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from ricci._core.device.device cimport Device
from ricci._core.launch.integers cimport int_value, is_int
from ricci._core.launch.packing cimport FLOAT, POINTER, WORD, Slot, is_in_range, takes_dtype
from ricci._core.memory.array cimport ArrayBase, retain_allocation
from ricci._core.memory.dlpack cimport DL_CUDA, Exchange, item_bytes
from ricci._core.memory.tensors cimport PlainTensor, read_plain_tensor, tensor_fingerprint
from ricci._core.memory.views cimport FORM_ARRAY, FORM_EXCHANGE, Reader, Readers, known_reader


cdef extern from "Python.h":
    bint is_float "PyFloat_CheckExact"(PyObject* value)
    double float_value "PyFloat_AS_DOUBLE"(PyObject* value)
    void retain "Py_INCREF"(PyObject* value)
    void release "Py_XDECREF"(PyObject* value)
    PyObject* Py_None


cdef enum:
    FAST_PARAMETERS = 128


cdef struct ArrayArgument:  # an array that the launch will use
    PyObject* allocation  # owned; NULL for a tensor
    PyObject* array
    PyObject* value  # as it was passed: the array, or a `Strided` or a `TensorMap` of it
    Slot* slot
    uint64_t address
    uint64_t fingerprint  # of a tensor, if that was asked for
    int offset  # of its bytes among the parameters
    bint written


cdef struct PackedCall:
    ArrayArgument* arrays  # `room`, unless a struct has more
    Py_ssize_t count, capacity
    bint has_arrays  # whether any array selects the device
    bint has_own_arrays, has_raw_maps
    bint wants_fingerprints
    Readers* readers
    Exchange* exchange  # of the tensors, like `framework`
    PyObject* framework
    char* spill  # the bytes of wide parameters, at their offsets; NULL if there are none
    Py_ssize_t kept_count  # valid if there is a spill
    uint64_t[FAST_PARAMETERS] words
    void* pointers[FAST_PARAMETERS]
    ArrayArgument[FAST_PARAMETERS] room
    PyObject* kept[FAST_PARAMETERS]  # owned: the arrays in dicts, which another thread may change during the launch


cdef bint accept_other(PackedCall* call, Slot* slot, PyObject* value, Py_ssize_t index, PyObject* device) noexcept


cdef inline bint pack_call(
    PackedCall* call, Slot* slots, PyObject** values, Py_ssize_t count, PyObject* device
) noexcept:
    """Call `release_call` afterwards, whatever this returns."""
    cdef Py_ssize_t index
    cdef Reader* reader
    cdef PyObject* value
    cdef Slot* slot
    call.arrays, call.count, call.capacity, call.spill = call.room, 0, FAST_PARAMETERS, NULL
    call.has_arrays = call.has_own_arrays = call.has_raw_maps = False
    call.exchange, call.framework = NULL, NULL
    for index in range(count):
        slot, value, call.pointers[index] = &slots[index], values[index], &call.words[index]
        if accept_number(slot, value, &call.words[index]):
            continue
        reader = known_reader(call.readers, value) if slot.kind == POINTER or slot.kind == WORD else NULL
        if reader != NULL and reader.form <= FORM_EXCHANGE:
            if not accept_array(call, slot, value, reader, &call.words[index], device, False):
                return False
        elif not accept_other(call, slot, value, index, device):
            return False
    return True


cdef inline void release_call(PackedCall* call) noexcept:
    cdef Py_ssize_t index
    for index in range(call.count):
        release(call.arrays[index].allocation)
    if call.spill != NULL:
        PyMem_Free(call.spill)
        for index in range(call.kept_count):
            release(call.kept[index])
        if call.arrays != call.room:
            PyMem_Free(call.arrays)


cdef inline bint accept_number(Slot* slot, PyObject* value, uint64_t* word) noexcept:
    cdef int overflow
    cdef int64_t number
    cdef double real
    cdef float single
    if is_int(value):
        number = int_value(value, &overflow)
        word[0] = number
        return slot.kind <= POINTER and not overflow and is_in_range(slot, number) and not number & slot.misalignment
    if slot.kind != FLOAT or not is_float(value):
        return False
    real = float_value(value)
    if slot.size == 8:
        memcpy(word, &real, 8)
        return True
    single = <float>real
    memcpy(word, &single, 4)
    return slot.size == 4 and isfinite(single)


cdef inline bint accept_array(
    PackedCall* call, Slot* slot, PyObject* array, Reader* reader, uint64_t* word, PyObject* device, bint is_strided
) noexcept:
    """`reader` is that of an `Array`, or has a table. `is_strided` allows any layout."""
    cdef ArrayArgument* argument = &call.arrays[call.count]
    call.count += 1
    argument.allocation, argument.array, argument.value, argument.written = NULL, array, array, slot.may_write
    argument.slot, argument.offset = slot, slot.offset
    if reader.form != FORM_ARRAY:
        call.has_arrays, call.framework = True, reader.framework
        return accept_tensor(call, slot, argument, reader.exchange, word, device, is_strided)
    word[0] = argument.address = (<ArrayBase>array).address
    call.has_own_arrays = True
    call.has_arrays |= not (<ArrayBase>array).pinned
    argument.allocation = retain_allocation(<ArrayBase>array)  # another thread may close the Array during the launch
    return (
        argument.allocation != Py_None
        and <PyObject*>(<ArrayBase>array).device == device
        and takes_dtype(slot, (<ArrayBase>array).code, (<ArrayBase>array).itemsize)
        and not word[0] & slot.misalignment
    )


cdef inline bint accept_tensor(
    PackedCall* call, Slot* slot, ArrayArgument* argument, Exchange* exchange, uint64_t* word, PyObject* device,
    bint is_strided,
) noexcept:
    cdef PlainTensor tensor
    if call.exchange not in (NULL, exchange) or not read_plain_tensor(exchange, argument.array, &tensor):
        return False
    call.exchange, argument.address, word[0] = exchange, tensor.address, tensor.address
    if call.wants_fingerprints:
        argument.fingerprint = tensor_fingerprint(&tensor)
    return fits_slot(slot, &tensor, (<Device>device).index, is_strided)


cdef inline bint fits_slot(Slot* slot, PlainTensor* tensor, int gpu, bint is_strided) noexcept:
    return (
        tensor.dlpack.device_type == DL_CUDA
        and tensor.dlpack.device_id == gpu
        and (tensor.is_contiguous or slot.may_be_strided or is_strided)
        and takes_dtype(slot, tensor.dlpack.dtype, item_bytes(tensor.dlpack.dtype))
        and not tensor.address & slot.misalignment
    )
