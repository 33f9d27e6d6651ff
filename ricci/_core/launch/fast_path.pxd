# The fast path of a launch, as straight-line C. It takes Python numbers, Arrays, tensors whose type has DLPack's
# C exchange table, and tensor maps of those, all on one stream of the thread's own device.
#
# It only accepts. Whatever is unusual or wrong is declined untouched, and the general path then handles
# it or explains the refusal. Each driver call evicts most of the CPU's caches, so code size matters here
# as much as instruction count.

from cpython.object cimport PyObject
from libc.math cimport isfinite
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from ricci._core.device.device cimport Device
from ricci._core.launch.integers cimport int_value, is_int
from ricci._core.launch.packing cimport FLOAT, POINTER, WORD, Slot, is_in_range, takes_dtype
from ricci._core.launch.tensor_map cimport MAP_BYTES, TensorMap
from ricci._core.memory.array cimport ArrayBase
from ricci._core.memory.dlpack cimport DL_CUDA, Exchange, item_bytes
from ricci._core.memory.tensors cimport PlainTensor, read_plain_tensor, tensor_fingerprint
from ricci._core.memory.views cimport FORM_ARRAY, FORM_EXCHANGE, Reader, Readers, known_reader


cdef extern from "Python.h":
    bint is_float "PyFloat_CheckExact"(PyObject* value)
    double float_value "PyFloat_AS_DOUBLE"(PyObject* value)
    void retain "Py_INCREF"(PyObject* value)
    void release "Py_XDECREF"(PyObject* value)
    PyObject* Py_None
    PyObject* Py_True
    PyObject* Py_False


cdef enum:
    FAST_PARAMETERS = 128


cdef struct ArrayArgument:  # an array that the launch will use
    PyObject* allocation  # owned; NULL for a tensor
    PyObject* array
    uint64_t fingerprint  # of a tensor, if that was asked for
    int parameter
    bint written


cdef struct PackedCall:
    Py_ssize_t count  # of `arrays`
    bint has_arrays  # whether any array selects the device
    bint has_own_arrays
    bint wants_fingerprints
    Readers* readers
    Exchange* exchange  # of the tensors, like `framework`
    PyObject* framework
    uint64_t[FAST_PARAMETERS] words
    void* pointers[FAST_PARAMETERS]
    ArrayArgument[FAST_PARAMETERS] arrays


cdef inline bint pack_call(
    PackedCall* call, Slot* slots, PyObject** values, Py_ssize_t count, PyObject* device
) noexcept:
    cdef Py_ssize_t index
    call.count, call.has_arrays, call.exchange, call.framework = 0, False, NULL, NULL
    call.has_own_arrays = False
    for index in range(count):
        call.pointers[index] = &call.words[index]
        if not accept_value(call, &slots[index], values[index], index, device):
            if slots[index].size != MAP_BYTES or not accept_map(call, &slots[index], values[index], index, device):
                return False
    return True


cdef inline bint accept_map(
    PackedCall* call, Slot* slot, PyObject* value, Py_ssize_t index, PyObject* device
) noexcept:
    cdef Slot any_array
    if <void*>value.ob_type != <void*>TensorMap or <PyObject*>(<TensorMap>value).device != device:
        return False
    memset(&any_array, 0, sizeof(any_array))
    any_array.kind, any_array.may_be_strided, any_array.may_write = POINTER, True, slot.may_write
    call.pointers[index] = (<TensorMap>value).data
    return (
        accept_value(call, &any_array, <PyObject*>(<TensorMap>value).array, index, device)
        and call.words[index] == (<TensorMap>value).array_address
    )


cdef inline void release_call(PackedCall* call) noexcept:
    cdef Py_ssize_t index
    for index in range(call.count):
        release(call.arrays[index].allocation)


cdef inline bint accept_value(
    PackedCall* call, Slot* slot, PyObject* value, Py_ssize_t index, PyObject* device
) noexcept:
    cdef uint64_t* word = &call.words[index]
    cdef int overflow
    cdef int64_t number
    cdef double real
    cdef float single
    cdef Reader* reader
    if is_int(value) or ((value == Py_True or value == Py_False) and slot.kind != POINTER):
        number = int_value(value, &overflow)
        word[0] = number
        return slot.kind <= POINTER and not overflow and is_in_range(slot, number) and not number & slot.misalignment
    if slot.kind == FLOAT:
        if not is_float(value):
            return False
        real = float_value(value)
        if slot.size == 8:
            memcpy(word, &real, 8)
            return True
        single = <float>real
        memcpy(word, &single, 4)
        return slot.size == 4 and isfinite(single)
    if slot.kind != POINTER and slot.kind != WORD:
        return False
    if value == Py_None:
        word[0] = 0
        return True
    reader = known_reader(call.readers, value)
    if reader == NULL or (reader.form != FORM_EXCHANGE and reader.form != FORM_ARRAY):
        return False
    cdef ArrayArgument* argument = &call.arrays[call.count]
    call.count += 1
    argument.allocation, argument.array, argument.parameter, argument.written = NULL, value, index, slot.may_write
    if reader.form == FORM_EXCHANGE:
        call.has_arrays, call.framework = True, reader.framework
        return accept_tensor(call, slot, argument, reader.exchange, word, device)
    word[0], call.has_own_arrays = (<ArrayBase>value).address, True
    call.has_arrays |= not (<ArrayBase>value).pinned
    argument.allocation = <PyObject*>(<ArrayBase>value).allocation
    retain(argument.allocation)  # another thread may close the Array during the launch
    return (
        <PyObject*>(<ArrayBase>value).allocation != Py_None
        and <PyObject*>(<ArrayBase>value).device == device
        and takes_dtype(slot, (<ArrayBase>value).code, (<ArrayBase>value).itemsize)
        and not word[0] & slot.misalignment
    )


cdef inline bint accept_tensor(
    PackedCall* call, Slot* slot, ArrayArgument* argument, Exchange* exchange, uint64_t* word, PyObject* device
) noexcept:
    cdef PlainTensor tensor
    if call.exchange not in (NULL, exchange) or not read_plain_tensor(exchange, argument.array, &tensor):
        return False
    call.exchange, word[0] = exchange, tensor.address
    if call.wants_fingerprints:
        argument.fingerprint = tensor_fingerprint(&tensor)
    return (
        tensor.dlpack.device_type == DL_CUDA
        and tensor.dlpack.device_id == (<Device>device).index
        and (tensor.is_contiguous or slot.may_be_strided)
        and takes_dtype(slot, tensor.dlpack.dtype, item_bytes(tensor.dlpack.dtype))
        and not word[0] & slot.misalignment
    )
