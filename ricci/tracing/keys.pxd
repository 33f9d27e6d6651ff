# Tells calls apart by their arguments' types and shapes, with no Python and no allocation.

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcmp

from ricci._core.device.device cimport Device
from ricci._core.memory.array cimport ArrayBase
from ricci._core.memory.dlpack cimport DL_CPU, DL_CUDA, forget_error
from ricci._core.memory.tensors cimport PlainTensor, read_plain_tensor
from ricci._core.memory.views cimport (
    FORM_ARRAY,
    FORM_HOST_INTERFACE,
    Reader,
    View,
    has_table,
    has_usable_shape,
    read_array,
)


cdef enum:
    KEY_WORDS = 1024
    ALIGNMENT = 16  # what a trace may assume of each array


cdef struct Key:
    Py_ssize_t count
    bint is_dense  # each array is contiguous and aligned
    bint has_device  # an array is in a device's memory
    uint64_t[KEY_WORDS] words


cdef inline void start_key(Key* key) noexcept:
    key.count, key.is_dense, key.has_device = 0, True, False


cdef inline bint add_word(Key* key, uint64_t word) noexcept:
    """Returns False if the key is full."""
    if key.count == KEY_WORDS:
        return False
    key.words[key.count] = word
    key.count += 1
    return True


cdef inline bint add_form(
    Key* key, uint32_t dtype, int device, int ndim, uint64_t address, bint is_contiguous
) noexcept:
    """`device` is -1 for host memory. Returns whether the extents will fit too."""
    if dtype == <uint32_t>-1:  # all records have this code
        return False
    key.is_dense &= is_contiguous and address % ALIGNMENT == 0
    key.has_device |= device >= 0
    cdef uint64_t word = dtype | <uint64_t>ndim << 32 | <uint64_t>is_contiguous << 40 | <uint64_t>(device + 1) << 41
    return add_word(key, word) and key.count + ndim <= KEY_WORDS


cdef inline bint read_empty(Reader* reader, object array, PlainTensor* tensor) noexcept:
    """A tensor without elements has no memory, but is plain enough for a key."""
    cdef int64_t extent
    if reader.exchange.view(<PyObject*>array, &tensor.dlpack) != 0:
        forget_error()
    elif has_usable_shape(&tensor.dlpack) and tensor.dlpack.device_type in (DL_CPU, DL_CUDA):
        tensor.address, tensor.is_contiguous = 0, True
        for extent in tensor.dlpack.shape[:tensor.dlpack.ndim]:
            if extent == 0:
                return True
    return False


cdef inline bint add_array(Key* key, object array, Reader* reader) except -1:
    """Returns False for an array that only Python can judge."""
    cdef PlainTensor tensor
    cdef ArrayBase own
    cdef View view
    cdef int64_t extent
    cdef int device
    if has_table(reader):
        if not (read_plain_tensor(reader.exchange, <PyObject*>array, &tensor) or read_empty(reader, array, &tensor)):
            return False
        device = tensor.dlpack.device_id if tensor.dlpack.device_type == DL_CUDA else -1
        if not add_form(key, tensor.dlpack.dtype, device, tensor.dlpack.ndim, tensor.address, tensor.is_contiguous):
            return False
        for extent in tensor.dlpack.shape[:tensor.dlpack.ndim]:
            add_word(key, extent)
    elif reader.form == FORM_ARRAY:
        own = <ArrayBase>array
        if not add_form(key, own.code, own.device.slot, len(own.shape), own.address, True):
            return False
        for extent in own.shape:
            add_word(key, extent)
        return add_word(key, own.pinned)
    elif reader.form <= FORM_HOST_INTERFACE:
        try:
            read_array(array, reader, &view, None, "")
        except ValueError:
            return False
        device = (<Device>view.device).slot if view.device != NULL else -1
        if not add_form(key, view.dtype, device, view.ndim, view.address, view.contiguous):
            return False
        for extent in view.shape[:view.ndim]:
            add_word(key, extent)
    else:
        return False
    return True


cdef inline bytes key_bytes(Key* key):
    return (<char*>key.words)[:8 * key.count]


cdef inline bint is_key(Key* key, bytes known) noexcept:
    return len(known) == 8 * key.count and not memcmp(<char*>known, key.words, 8 * key.count)
