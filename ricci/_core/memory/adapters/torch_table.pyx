"""A stand-in for PyTorch's DLPack exchange table, which is quicker and accepts only tensors that are what they seem.

PyTorch's own table copies the C++ tensor, and that one reference count costs more than all the reading. It also hides
that a view is lazily negated or conjugated, or that its storage has shrunk. This one reads a tensor through the getters
of PyTorch's stable C interface, if one with the same dispatch keys and dtype has passed `read_declined`. It declines
any other.
"""

import sys

from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, int64_t, uint64_t

from ricci._core.memory.dlpack cimport raise_pending

# `tensor` is the address of an at::Tensor, which is one pointer. Zero means success.
ctypedef int32_t (*Getter)(void* tensor, void* answer) noexcept
# torch::autograd::impl::version_counter, whose result is a reference to one pointer.
ctypedef char** (*CounterGetter)(void* tensor) noexcept

cdef enum:
    DEVICE_INDEX, DTYPE, DIM, SIZES, STRIDES, DATA_PTR, STORAGE_OFFSET, STORAGE_SIZE, GETTERS

cdef enum:
    SCALAR_TYPES = 64
    KEY_SETS = 8
    SEARCHED_WORDS = 23  # of a TensorImpl, which is no smaller
    VERSION_OFFSET = 16  # in the counter, after its virtual table and its reference counts


cdef struct KeySet:  # dispatch keys tell the layout, the kind of device, and whether a view is lazy
    uint64_t keys
    int32_t device_type


cdef Exchange own
cdef Exchange* real = NULL
cdef Getter[GETTERS] getters
cdef CounterGetter get_version_counter = NULL
cdef KeySet[KEY_SETS] plain_key_sets
cdef uint32_t[SCALAR_TYPES] dtypes  # DLPack's for each of PyTorch's; 0 until learnt
cdef object tensor_type = None, parameter_type = None
cdef size_t tensor_offset = 0, keys_index = 0  # in the Python object, and in the TensorImpl
cdef bint has_getters = False


cdef Exchange* quickest(Exchange* table) except NULL:
    """The stand-in if `table` is PyTorch's, and otherwise `table`."""
    global real, own, has_getters, tensor_type, parameter_type
    if real == NULL:
        torch = sys.modules.get("torch")
        capsule = getattr(getattr(torch, "Tensor", None), "__dlpack_c_exchange_api__", None)
        if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
            return table
        if PyCapsule_GetPointer(capsule, "dlpack_exchange_api") != <void*>table:
            return table
        tensor_type, parameter_type, has_getters = torch.Tensor, torch.nn.Parameter, find_getters()
        if real == NULL:  # another thread may have got here first
            own, real = table[0], table
            own.view = view_by_getters if has_getters else view_by_methods
    return &own if table == real else table


cdef bint can_find_version_counters() noexcept:
    return tensor_offset and get_version_counter != NULL


cdef uint32_t* version_counter(PyObject* tensor) noexcept:
    """Where the tensor's version is, if PyTorch is laid out as expected. NULL for an inference tensor."""
    cdef char* counter = get_version_counter(<char*>tensor + tensor_offset)[0]
    return <uint32_t*>(counter + VERSION_OFFSET) if counter != NULL else NULL


cdef inline bint is_plain(PyObject* value) noexcept:
    return <void*>value.ob_type == <void*>tensor_type or <void*>value.ob_type == <void*>parameter_type


cdef bint find_getters() except -1:
    global get_version_counter
    import ctypes
    import os

    names = "device_index", "dtype", "dim", "sizes", "strides", "data_ptr", "storage_offset", "storage_size"
    try:
        library = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
        for index, name in enumerate(names):
            getters[index] = <Getter><size_t>ctypes.cast(library[f"aoti_torch_get_{name}"], ctypes.c_void_p).value
    except (OSError, AttributeError):
        return False
    function = getattr(library, "_ZN5torch8autograd4impl15version_counterERKN2at6TensorE", None)
    get_version_counter = <CounterGetter><size_t>(ctypes.cast(function, ctypes.c_void_p).value or 0)
    return True


cdef int view_by_getters(PyObject* value, DLTensor* tensor) noexcept:
    cdef int32_t dtype = -1
    cdef int64_t ndim = 0, last = 0, nbytes = 0
    cdef int axis, index = 0
    cdef void* handle = <char*>value + tensor_offset
    if not keys_index or not (is_plain(value) or PyObject_TypeCheck(<object>value, <PyTypeObject*>tensor_type)):
        return -1
    while plain_key_sets[index].keys != (<uint64_t**>handle)[0][keys_index]:
        index += 1
        if index == KEY_SETS:
            return -1
    if (
        getters[DTYPE](handle, &dtype) or not 0 <= dtype < SCALAR_TYPES or not dtypes[dtype]
        or getters[DATA_PTR](handle, &tensor.data)
        or getters[SIZES](handle, &tensor.shape)
        or getters[STRIDES](handle, &tensor.strides)
        or getters[DIM](handle, &ndim)
        or getters[DEVICE_INDEX](handle, &tensor.device_id)
        or getters[STORAGE_OFFSET](handle, &last)
        or getters[STORAGE_SIZE](handle, &nbytes)
    ):
        return -1
    tensor.ndim, tensor.byte_offset, tensor.device_id = ndim, 0, max(tensor.device_id, 0)
    tensor.device_type, tensor.dtype = plain_key_sets[index].device_type, dtypes[dtype]
    for axis in range(ndim):
        if tensor.shape[axis] == 0:
            return 0 if is_plain(value) else -1  # a lazy module's parameter looks empty until it is asked
        last += (tensor.shape[axis] - 1) * tensor.strides[axis]
    return 0 if (last + 1) * ((tensor.dtype >> 8 & 0xFF) * (tensor.dtype >> 16) >> 3) <= nbytes else -1


cdef int view_by_methods(PyObject* value, DLTensor* tensor) noexcept:
    """For a PyTorch whose getters or layout were not found. A subclass is declined, since its methods run Python."""
    try:
        return 0 if is_plain(value) and real.view(value, tensor) == 0 and not hidden_state(<object>value) else -1
    except Exception:
        return -1


cdef str hidden_state(object tensor):
    """What keeps a tensor's memory from holding its values, with the remedy; None if nothing does."""
    if tensor.is_conj():
        return "this complex view is lazily conjugated. Pass .resolve_conj()."
    if tensor.is_neg():
        return "this view is lazily negated. Pass .resolve_neg()."
    if 0 in tensor.size():
        return None
    last = tensor.storage_offset()
    for extent, stride in zip(tensor.size(), tensor.stride()):
        last += (extent - 1) * stride
    needed, nbytes = (last + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if needed <= nbytes:
        return None
    return (
        f"this tensor reaches {needed:,} bytes into its storage, which has {nbytes:,}: it was freed or resized. "
        "Pass a tensor that holds its data."
    )


cdef str read_declined(Exchange* exchange, object value, DLTensor* tensor):
    """Reads an array that its table's `view` has failed on. Returns `hidden_state`, and raises if there is no view."""
    if (real if exchange == &own else exchange).view(<PyObject*>value, tensor) != 0:
        raise_pending()
        raise BufferError("its DLPack table failed")
    if exchange != &own:
        return None
    problem = hidden_state(value)
    if problem is None and own.view == view_by_getters and isinstance(value, tensor_type):
        learn(value, tensor)
    return problem


cdef int learn(object value, DLTensor* expected) except -1:
    """Lets the getters read tensors like this one, if they agree with PyTorch's table on it."""
    cdef DLTensor found
    cdef int32_t dtype = -1
    cdef int index = 0
    bindings = sys.modules["torch"]._C
    key_set = bindings._dispatch_keys(value) if hasattr(bindings, "_dispatch_keys") else None
    if key_set is not None and key_set.has(bindings.DispatchKey.Python):  # whose Python code has the last word
        return 0
    if key_set is None or not locate_fields(value, key_set.raw_repr()):
        own.view = view_by_methods
        return 0
    cdef void* handle = <char*><void*>value + tensor_offset
    cdef uint64_t keys = (<uint64_t**>handle)[0][keys_index]
    if expected.data == NULL or getters[DTYPE](handle, &dtype) or not 0 <= dtype < SCALAR_TYPES:
        return 0
    while index < KEY_SETS - 1 and plain_key_sets[index].keys not in (0, keys):
        index += 1
    plain_key_sets[index], dtypes[dtype] = KeySet(keys, expected.device_type), expected.dtype
    if view_by_getters(<PyObject*>value, &found) != 0 or not (
        found.data == <void*>(<char*>expected.data + expected.byte_offset)
        and found.ndim == expected.ndim
        and found.shape == expected.shape
        and found.strides == expected.strides
        and found.device_id == expected.device_id
    ):
        plain_key_sets[index].keys = 0
    return 0


cdef bint locate_fields(object value, uint64_t keys) except -1:
    """Finds the C++ tensor in the Python object, and its dispatch keys in that, by the values that PyTorch reports."""
    global tensor_offset, keys_index
    cdef int word, index
    cdef uint64_t* implementation = <uint64_t*><size_t>value._cdata
    for word in range(2, min(tensor_type.__basicsize__ // 8, 4)):
        if (<uint64_t**><void*>value)[word] == implementation:
            for index in range(1, SEARCHED_WORDS):
                if implementation[index] == keys and keys_index in (0, index):
                    tensor_offset, keys_index = word * 8, index
                    return True
    return False
