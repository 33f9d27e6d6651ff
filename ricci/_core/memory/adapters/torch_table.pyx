"""A quicker stand-in for PyTorch's DLPack exchange table.

PyTorch's own table copies the C++ tensor, and that one reference count costs more than all the reading.
This one reads plain tensors through the getters of PyTorch's stable C interface instead. It learns each
dtype and device type from the real table, checks that the two agree, and hands over anything else.
"""

import sys

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, int64_t, uint64_t

from ricci._core.memory.dlpack cimport DLTensor

# `tensor` is the address of an at::Tensor, which is one pointer. Zero means success.
ctypedef int32_t (*Getter)(void* tensor, void* answer) noexcept
# torch::autograd::impl::version_counter, whose result is a reference to one pointer.
ctypedef char** (*CounterGetter)(void* tensor) noexcept

cdef enum:
    LAYOUT, DEVICE_TYPE, DEVICE_INDEX, DTYPE, DIM, SIZES, STRIDES, DATA_PTR, STORAGE_OFFSET, GETTERS

cdef enum:
    STRIDED = 0
    DEVICE_TYPES = 2  # PyTorch's numbers for the CPU and CUDA
    SCALAR_TYPES = 64
    OFFSET_BITS = 44  # no view starts further into its storage
    VERSION_OFFSET = 16  # in the counter, after its virtual table and its reference counts


cdef struct DtypeCacheEntry:
    int32_t device_type  # 0 until learnt
    uint32_t dtype


cdef Exchange own
cdef Exchange* real = NULL
cdef bint usable = False
cdef Getter[GETTERS] getters
cdef CounterGetter get_version_counter = NULL
cdef DtypeCacheEntry[DEVICE_TYPES][SCALAR_TYPES] dtype_cache
cdef void* plain_types[2]
cdef size_t tensor_offset = 0


cdef Exchange* quickest(Exchange* table) except NULL:
    """The stand-in if `table` is PyTorch's, and otherwise `table`."""
    global real, own, usable
    if real == NULL:
        torch = sys.modules.get("torch")
        capsule = getattr(getattr(torch, "Tensor", None), "__dlpack_c_exchange_api__", None)
        if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
            return table
        if PyCapsule_GetPointer(capsule, "dlpack_exchange_api") != <void*>table:
            return table
        own = table[0]
        own.view = view
        plain_types[0], plain_types[1] = <void*>torch.Tensor, <void*>torch.nn.Parameter
        usable = find_getters()
        real = table
    return &own if usable and table == real else table


cdef bint can_find_version_counters() noexcept:
    return tensor_offset and get_version_counter != NULL


cdef uint32_t* version_counter(PyObject* tensor) noexcept:
    """Where the tensor's version is, if PyTorch is laid out as expected. NULL for an inference tensor."""
    cdef char* counter = get_version_counter(<char*>tensor + tensor_offset)[0]
    return <uint32_t*>(counter + VERSION_OFFSET) if counter != NULL else NULL


cdef inline bint is_plain(PyObject* value) noexcept:
    return <void*>value.ob_type == plain_types[0] or <void*>value.ob_type == plain_types[1]


cdef bint find_getters() except -1:
    global get_version_counter
    import ctypes
    import os

    names = ("layout", "device_type", "device_index", "dtype", "dim", "sizes", "strides", "data_ptr", "storage_offset")
    try:
        library = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
        for index, name in enumerate(names):
            getters[index] = <Getter><size_t>ctypes.cast(library[f"aoti_torch_get_{name}"], ctypes.c_void_p).value
    except (OSError, AttributeError):
        return False
    function = getattr(library, "_ZN5torch8autograd4impl15version_counterERKN2at6TensorE", None)
    get_version_counter = <CounterGetter><size_t>(ctypes.cast(function, ctypes.c_void_p).value or 0)
    return True


cdef int view(PyObject* value, DLTensor* tensor) noexcept:
    cdef int64_t offset = 0
    if read(value, tensor) != 0:
        return -1
    # A view of freed storage has its offset added to a null pointer.
    cdef uint64_t address = <uint64_t>tensor.data + tensor.byte_offset
    if not address >> OFFSET_BITS and tensor_offset:
        getters[STORAGE_OFFSET](<char*>value + tensor_offset, &offset)
        if address == <uint64_t>offset * ((tensor.dtype >> 8 & 0xFF) * (tensor.dtype >> 16) >> 3):
            tensor.data = NULL
    return 0


cdef inline int read(PyObject* value, DLTensor* tensor) noexcept:
    cdef int32_t layout = -1, device_type = -1, dtype = -1
    cdef int64_t ndim = 0
    cdef void* handle = <char*>value + tensor_offset
    if not tensor_offset:
        if real.view(value, tensor) != 0:
            return -1
        locate_tensor(<object>value)
        return 0
    if not is_plain(value):
        return real.view(value, tensor)
    if (
        getters[LAYOUT](handle, &layout) or layout != STRIDED
        or getters[DEVICE_TYPE](handle, &device_type) or not 0 <= device_type < DEVICE_TYPES
        or getters[DTYPE](handle, &dtype) or not 0 <= dtype < SCALAR_TYPES
        or getters[DATA_PTR](handle, &tensor.data)
        or getters[SIZES](handle, &tensor.shape)
        or getters[STRIDES](handle, &tensor.strides)
        or getters[DIM](handle, &ndim)
        or getters[DEVICE_INDEX](handle, &tensor.device_id)
    ):
        return real.view(value, tensor)
    cdef DtypeCacheEntry* entry = &dtype_cache[device_type][dtype]
    tensor.ndim, tensor.byte_offset, tensor.device_id = ndim, 0, max(tensor.device_id, 0)
    tensor.device_type, tensor.dtype = entry.device_type, entry.dtype
    return 0 if entry.device_type else learn(value, tensor, entry)


cdef int learn(PyObject* value, DLTensor* tensor, DtypeCacheEntry* entry) noexcept:
    cdef DLTensor ours = tensor[0]
    if real.view(value, tensor) != 0:
        return -1
    if (
        ours.data == <void*>(<char*>tensor.data + tensor.byte_offset)
        and ours.ndim == tensor.ndim
        and ours.shape == tensor.shape
        and ours.strides == tensor.strides
        and ours.device_id == tensor.device_id
    ):
        entry.device_type, entry.dtype = tensor.device_type, tensor.dtype
    return 0


cdef void locate_tensor(object value) noexcept:
    """Finds the C++ tensor in the Python object, by the address that it reports."""
    global tensor_offset, usable
    cdef Py_ssize_t word
    try:
        for word in range(2, min(type(value).__basicsize__ // 8, 4)):
            if (<size_t*><void*>value)[word] == value._cdata:
                tensor_offset = word * 8
                return
    except Exception:
        pass
    own.view, usable = real.view, False
