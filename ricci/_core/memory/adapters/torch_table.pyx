"""A stand-in for PyTorch's DLPack exchange table, which is quicker and accepts only tensors that are what they seem.

PyTorch's own table copies the C++ tensor, and that one reference count costs more than all the reading. It also hides
that a view is lazily negated or conjugated, or that its storage has shrunk. This one reads the fields of the C++
tensor, if one with the same dispatch keys and dtype has passed `read_declined`, and declines any other. The fields
are found by the values that PyTorch reports. If they are not, its public methods serve.
"""

import sys

from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int8_t, int32_t, int64_t, uint16_t, uint64_t

from ricci._base.threads cimport FREE_THREADED, shared_word
from ricci._core.memory.dlpack cimport item_bytes, raise_pending

# `tensor` is the address of an at::Tensor, which is one pointer. Zero means success.
ctypedef int32_t (*Getter)(void* tensor, void* answer) noexcept
# torch::autograd::impl::version_counter, whose result is a reference to one pointer.
ctypedef char** (*CounterGetter)(void* tensor) noexcept

cdef enum:
    SCALAR_TYPES = 64
    KEY_SETS = 8
    INLINE_DIMS = 5
    SEARCHED_WORDS = 23  # a TensorImpl has at least this many
    STORAGE_WORD = 2  # in a TensorImpl
    VERSION_OFFSET = 16  # in the counter, after its virtual table and its reference counts


cdef struct Fields:  # consecutive fields of a TensorImpl
    size_t ndim
    int64_t[2 * INLINE_DIMS] extents  # the sizes and then the strides, or a pointer to them if there are more
    int64_t storage_offset
    int64_t numel
    uint16_t dtype
    int8_t device_type
    int8_t device_index


cdef struct Storage:  # the start of a StorageImpl
    void* header[2]
    char* data
    void* owner[3]
    int64_t nbytes
    char[3] flags
    char has_data_check  # asking for the address must do more, such as end a copy-on-write storage's sharing


cdef struct KeySet:  # dispatch keys tell the layout, the kind of device, and whether a view is lazy
    shared_word keys  # set last, as a launch that takes no lock may be reading
    int32_t device_type


cdef Exchange own
cdef Exchange* real = NULL
cdef Getter get_dtype = NULL, get_data = NULL
cdef CounterGetter get_version_counter = NULL
cdef KeySet[KEY_SETS] plain_key_sets
cdef uint32_t[SCALAR_TYPES] dtypes  # DLPack's for each of PyTorch's; 0 until learnt
cdef object tensor_type = None, parameter_type = None
cdef size_t tensor_offset = 0  # in the Python object
cdef size_t fields_index = 0, counter_index = 0  # words into the TensorImpl
cdef shared_word keys_index = 0  # likewise, and set last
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
            own.view = view_by_fields if has_getters else view_by_methods
    return &own if table == real else table


cdef bint can_find_version_counters() noexcept:
    return counter_index != 0


cdef uint32_t* version_counter(PyObject* tensor) noexcept:
    """Where the tensor's version is, if PyTorch is laid out as expected. NULL for an inference tensor."""
    cdef char* counter = (<char***>(<char*>tensor + tensor_offset))[0][counter_index]
    return <uint32_t*>(counter + VERSION_OFFSET) if counter != NULL else NULL


cdef inline bint is_plain(PyObject* value) noexcept:
    return <void*>value.ob_type == <void*>tensor_type or <void*>value.ob_type == <void*>parameter_type


cdef void* plain_handle(PyObject* tensor) noexcept:
    """The address of its at::Tensor. NULL for a subclass, and if PyTorch is not laid out as expected."""
    return <char*>tensor + tensor_offset if keys_index and is_plain(tensor) else NULL


cdef void* exported(str library, str name) except? NULL:
    """A function of a library that PyTorch has loaded, or NULL."""
    import ctypes
    import os

    try:
        return <void*><size_t>ctypes.cast(ctypes.CDLL(library, os.RTLD_NOLOAD)[name], ctypes.c_void_p).value
    except (OSError, AttributeError):
        return NULL


cdef bint find_getters() except -1:
    global get_dtype, get_data, get_version_counter
    library, counter = "libtorch_cpu.so", "_ZN5torch8autograd4impl15version_counterERKN2at6TensorE"
    get_dtype = <Getter>exported(library, "aoti_torch_get_dtype")
    get_data = <Getter>exported(library, "aoti_torch_get_data_ptr")
    get_version_counter = <CounterGetter>exported(library, counter)
    return get_dtype != NULL and get_data != NULL


cdef int view_by_fields(PyObject* value, DLTensor* tensor) noexcept:
    cdef int axis, index = 0
    cdef void* handle = <char*>value + tensor_offset
    if not keys_index or not (is_plain(value) or PyObject_TypeCheck(<object>value, <PyTypeObject*>tensor_type)):
        return -1
    cdef uint64_t* words = (<uint64_t**>handle)[0]
    while plain_key_sets[index].keys != words[keys_index]:
        index += 1
        if index == KEY_SETS:
            return -1
    cdef Fields* fields = <Fields*>&words[fields_index]
    cdef Storage* storage = <Storage*>words[STORAGE_WORD]
    if fields.dtype >= SCALAR_TYPES or not dtypes[fields.dtype] or storage == NULL:
        return -1
    cdef int64_t last = fields.storage_offset, itemsize = item_bytes(dtypes[fields.dtype])
    if storage.has_data_check or storage.data == NULL or not fields.numel:
        if get_data(handle, &tensor.data):
            return -1
    else:
        tensor.data = storage.data + last * itemsize
    if fields.ndim <= INLINE_DIMS:
        tensor.shape, tensor.strides = fields.extents, fields.extents + INLINE_DIMS
    else:
        tensor.shape = <int64_t*>fields.extents[0]
        tensor.strides = tensor.shape + fields.ndim
    tensor.ndim, tensor.byte_offset, tensor.device_id = fields.ndim, 0, max(fields.device_index, 0)
    tensor.device_type, tensor.dtype = plain_key_sets[index].device_type, dtypes[fields.dtype]
    for axis in range(tensor.ndim):
        if tensor.shape[axis] == 0:
            return 0 if is_plain(value) else -1  # a lazy module's parameter looks empty until it is asked
        last += (tensor.shape[axis] - 1) * tensor.strides[axis]
    return 0 if (last + 1) * itemsize <= storage.nbytes else -1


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
    if problem is None and own.view == view_by_fields and isinstance(value, tensor_type):
        learn(value, tensor)
    return problem


cdef int learn(object value, DLTensor* expected) except -1:
    """Lets `view_by_fields` read tensors like this one, if it agrees with PyTorch's table on it."""
    cdef DLTensor found
    cdef int index = 0
    bindings = sys.modules["torch"]._C
    key_set = bindings._dispatch_keys(value) if hasattr(bindings, "_dispatch_keys") else None
    if key_set is not None and key_set.has(bindings.DispatchKey.Python):  # a subclass's Python code decides what it is
        return 0
    # Such a tensor does not show where the fields are.
    if expected.data == NULL or (expected.ndim > INLINE_DIMS and not keys_index):
        return 0
    cdef bint can_look = key_set is not None and hasattr(value, "_cdata")
    if not (can_look and (keys_index or locate_fields(value, key_set.raw_repr(), expected))):
        own.view = view_by_methods
        return 0
    cdef uint64_t* words = <uint64_t*><size_t>value._cdata
    cdef uint64_t keys = words[keys_index]
    cdef uint16_t dtype = (<Fields*>&words[fields_index]).dtype
    if dtype >= SCALAR_TYPES or keys != key_set.raw_repr():
        return 0
    while index < KEY_SETS - 1 and plain_key_sets[index].keys not in (0, keys):
        index += 1
    if FREE_THREADED and plain_key_sets[index].keys not in (0, keys):  # a reader could see half of a replaced entry
        return 0
    plain_key_sets[index].device_type, dtypes[dtype] = expected.device_type, expected.dtype
    plain_key_sets[index].keys = keys
    if view_by_fields(<PyObject*>value, &found) != 0 or not (
        found.data == <void*>(<char*>expected.data + expected.byte_offset)
        and found.ndim == expected.ndim
        and found.shape == expected.shape
        and found.strides == expected.strides
        and found.device_id == expected.device_id
    ):
        plain_key_sets[index].keys = 0
    return 0


cdef bint locate_fields(object value, uint64_t keys, DLTensor* expected) except -1:
    """Finds the C++ tensor in the Python object, and its fields in that, by the values that PyTorch reports."""
    global tensor_offset, keys_index, fields_index, counter_index
    cdef int32_t dtype = -1
    cdef uint64_t* words = <uint64_t*><size_t>value._cdata
    cdef Fields* fields = <Fields*>(expected.shape - 1)  # PyTorch's table points into the tensor itself
    storage = value.untyped_storage()
    handle_word = find_word(<uint64_t*><void*>value, min(tensor_type.__basicsize__ // 8, 4), <size_t>words)
    keys_word = find_word(words, SEARCHED_WORDS, keys)
    if not (
        handle_word
        and words < <uint64_t*>fields
        and <uint64_t*>(fields + 1) <= words + <size_t>keys_word
        and (fields.storage_offset, fields.numel) == (value.storage_offset(), value.numel())
        and get_dtype(&words, &dtype) == 0
        and fields.dtype == dtype
        and words[STORAGE_WORD] == getattr(storage, "_cdata", None)
        and (<Storage*>words[STORAGE_WORD]).nbytes == storage.nbytes()
        and <size_t>(<Storage*>words[STORAGE_WORD]).data == storage.data_ptr()
    ):
        return False
    if get_version_counter != NULL and words < <uint64_t*>get_version_counter(&words) < <uint64_t*>fields:
        counter_index = <uint64_t*>get_version_counter(&words) - words
    tensor_offset, fields_index, keys_index = 8 * handle_word, <uint64_t*>fields - words, keys_word
    return True


cdef int find_word(uint64_t* words, int count, uint64_t wanted) noexcept:
    """The index of `wanted` in `words`, searching from index 1, or 0 if it is not found."""
    cdef int index
    for index in range(1, count):
        if words[index] == wanted:
            return index
    return 0


def reads_fields():
    """Whether tensors are read the quick way, which is known once one has been read."""
    return keys_index != 0 and counter_index != 0 and own.view == view_by_fields
