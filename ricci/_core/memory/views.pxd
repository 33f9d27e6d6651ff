cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ricci._core.memory.array cimport MAX_DIMS
from ricci._core.memory.dlpack cimport DLTensor, Exchange
from ricci._driver cimport CUstream


cdef enum Form:  # what a Python type is to Ricci; the array forms come first
    FORM_ARRAY
    FORM_EXCHANGE
    FORM_ADAPTED  # its adapter has a table for the usual arrays, and `Reader.protocol` reads the others
    FORM_OLD_TORCH
    FORM_CUDA_INTERFACE
    FORM_HOST_INTERFACE
    FORM_DLPACK
    FORM_STRIDED
    FORM_OTHER
    FORM_NUMPY_SCALAR
    FORM_BYTES


cdef enum:
    KNOWN_TYPES = 64


cdef struct Reader:
    void* kind
    Form form, protocol
    uint32_t scalar_dtype  # of a NumPy or ctypes scalar that is a plain number; 0 for any other type
    Exchange* exchange
    PyObject* framework  # NULL if it has no adapter. Adapters are never freed.


cdef struct Readers:
    Reader[KNOWN_TYPES] entries


cdef inline Reader* known_reader(Readers* readers, PyObject* value) noexcept:
    cdef int index
    for index in range(KNOWN_TYPES):
        if readers.entries[index].kind == <void*>value.ob_type:
            return &readers.entries[index]
    return NULL


cdef inline bint has_table(Reader* reader) noexcept:
    return reader.form == FORM_EXCHANGE or reader.form == FORM_ADAPTED


cdef enum Origin:  # how work on an array is ordered; bits, so that a launch can note all it has seen
    OWN = 1  # Ricci's own memory, which has a `Usage`
    FRAMEWORK = 2  # on the current stream of `framework`
    ANNOUNCED = 4  # on `stream`
    READY = 8  # ready on `stream`, but its owner reuses the memory without regard to any stream
    UNORDERED = 16  # ready now, and reused likewise
    HOST = 32


cdef struct View:
    uint64_t address
    int64_t low, high  # the bytes it spans, from `address`
    uint32_t dtype
    int64_t itemsize
    bint contiguous, empty, readonly
    Origin origin
    PyObject* device  # NULL for host memory
    CUstream stream
    bint ran_python  # a protocol's slow route was taken
    PyObject* framework
    int ndim  # shape and strides are not filled in for an Array
    int64_t[MAX_DIMS] shape
    int64_t[MAX_DIMS] strides  # in bytes


@cython.final
@cython.freelist(8)
cdef class Strided:
    cdef readonly object array


cdef inline bint has_usable_shape(DLTensor* tensor) noexcept:
    return <unsigned>tensor.ndim <= MAX_DIMS and (tensor.shape != NULL or not tensor.ndim)


cdef inline uint64_t tensor_address(DLTensor* tensor) noexcept:
    """0 if it has no memory."""
    return <uint64_t>tensor.data + tensor.byte_offset if tensor.data != NULL else 0


cdef inline uint64_t fingerprint(uint32_t dtype, int ndim, int64_t* shape, int64_t* strides, int64_t unit) noexcept:
    """A hash of what a launch checks, other than the address: the dtype, the size and any non-contiguous layout.

    `strides` is NULL for a contiguous array, and otherwise counts in `unit` bytes.
    """
    cdef uint64_t count = 1, layout = 0
    cdef int axis
    for axis in range(ndim):
        count *= shape[axis]
        if strides != NULL and shape[axis] > 1:
            layout = (layout ^ layout >> 32 ^ shape[axis]) * 0x9E3779B97F4A7C15ULL + <uint64_t>strides[axis] * unit
    return (count * 0x9E3779B97F4A7C15ULL + dtype) ^ layout * 0x100000001B3ULL


cdef inline uint64_t fingerprint_of(View* view) noexcept:
    """For another library's array. An `Array` never changes."""
    return fingerprint(view.dtype, view.ndim, view.shape, NULL if view.contiguous else &view.strides[0], 1)


cdef Readers* all_readers() noexcept
cdef Readers* readers_of_thread() noexcept
cdef int find_reader(object value, Reader* reader) except -1
cdef object read_array(object value, Reader* reader, View* view, object stream, str label)
