cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.long cimport PyLong_AsSsize_t
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ricci._core.memory.array cimport ArrayBase
from ricci._core.memory.dlpack cimport DL_COMPLEX
from ricci._core.memory.operands cimport Operands


cdef enum Kind:
    INTEGER
    WORD  # an undeclared 64-bit integer, which may be a pointer
    POINTER
    FLOAT
    SIZED  # only its size is known
    BYTES
    VECTOR
    COMPLEX


cdef struct Slot:
    Kind kind
    int size
    int offset
    int exponent_bits
    int64_t lowest
    uint64_t highest
    uint64_t misalignment  # bits of an address or an integer that must be clear
    uint32_t dtype  # 0 for any; with `record_bytes`, others pass if `fits_record` says so
    bint written  # declared so, which read-only memory is refused for
    bint may_write  # as far as the signature and the code show
    bint may_be_strided
    uint32_t record_bytes  # of the struct that it points to; 0 if there is none, or its size is unknown
    unsigned char moves_in_bulk, widest_number
    unsigned char lanes, lane_kind  # of a vector or a complex number, whose range and exponent are those of a lane
    Slot* pointee  # what each item of a list must be, for a pointer to pointers; otherwise NULL
    PyObject* members  # the `Layout` of a struct that takes a dict, or of an array in one; otherwise NULL
    PyObject* label
    PyObject* layout  # the layout that owns this slot


@cython.final
cdef class Layout:
    cdef Slot* slots
    cdef Py_ssize_t count
    cdef readonly Py_ssize_t nbytes
    cdef tuple labels
    cdef list inner  # the layouts that own the slots' `pointee` and `members`
    cdef tuple params, names, defaults  # a name is interned, and a default is a tuple of one value or none
    cdef dict positions  # by name
    cdef bint has_defaults
    # These are for the members of a struct.
    cdef tuple spans  # the first bit and the count of bits, for each
    cdef Py_ssize_t length  # of an array, whose one slot is that of its first element
    cdef bint is_plain  # it has no union and no bit field


cdef struct Field:  # where a struct has an array, a tensor map or a list of arrays
    Slot* slot
    Py_ssize_t offset
    PyObject* value  # `Struct.values` keeps it alive


@cython.final
@cython.freelist(8)
cdef class Struct:
    cdef bytes data
    cdef Field* fields
    cdef Py_ssize_t count, capacity  # of `fields`
    cdef int alignment
    cdef str signature
    cdef Layout layout
    cdef tuple values

    cdef int add_field(self, Slot* slot, Py_ssize_t offset, PyObject* value) except -1


@cython.final
cdef class PointerTable:
    cdef tuple items
    cdef bytes addresses
    cdef ArrayBase array  # of the addresses, on the device


cdef inline Py_ssize_t position_of(Layout layout, PyObject* name, Py_ssize_t likely) noexcept:
    """-1 if no slot has that name."""
    if likely < layout.count and PyTuple_GET_ITEM(layout.names, likely) == name:
        return likely
    cdef PyObject* found = PyDict_GetItem(layout.positions, <object>name) if isinstance(<object>name, str) else NULL
    return -1 if found == NULL else PyLong_AsSsize_t(<object>found)


cdef inline bint is_in_range(Slot* slot, int64_t number) noexcept:
    return number >= slot.lowest and (number < 0 or <uint64_t>number <= slot.highest)


cdef inline bint takes_dtype(Slot* slot, uint32_t dtype, int64_t item) noexcept:
    """`item` is the size of one element."""
    return slot.dtype == dtype or not slot.dtype or fits_record(slot, dtype, item)


cdef inline bint fits_record(Slot* slot, uint32_t dtype, int64_t item) noexcept:
    """For a pointer to a struct or a vector. Records and complex numbers must have its size."""
    cdef int64_t size = slot.record_bytes
    if not size:
        return False
    if is_plain_number(dtype):  # plain numbers count as raw memory
        return item <= slot.widest_number
    return item == size or (slot.moves_in_bulk and item > 0 and (item % size == 0 or size % item == 0))


cdef inline bint is_plain_number(uint32_t dtype) noexcept:
    return dtype != <uint32_t>-1 and dtype & 0xFF != DL_COMPLEX  # -1 is `dtypes.OPAQUE`


cdef Struct new_struct(Layout layout, tuple values, Py_ssize_t nbytes)
cdef Struct pack_struct_of(Layout layout, tuple values, int alignment, str signature)
cdef tuple frozen_values(Layout layout, tuple values, object stream)
cdef int pack_arguments(
    Layout layout, PyObject** values, char* buffer, void** pointers, Operands* operands) except -1
cdef int pack_object(Slot* slot, object value, char* target, Operands* operands) except -1
