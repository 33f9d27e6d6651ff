from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from ricci._core.device.device cimport Device
from ricci._core.device.usage cimport Usage
from ricci._core.memory.views cimport Origin, View
from ricci._driver cimport CUstream


cdef enum:
    INLINE_OPERANDS = 64


cdef struct Operand:
    PyObject* keeper  # owned
    PyObject* array  # owned: what `framework` is asked about
    PyObject* framework  # NULL if it has none, like `usage`
    PyObject* usage
    PyObject* label
    char* slot  # where its address was written
    uint64_t address
    int64_t low, high
    bint readonly, written, on_host, ran_python
    Origin origin
    CUstream stream


cdef struct Operands:
    Operand* items
    Py_ssize_t count, capacity
    PyObject* stream  # the user's choice, from read_stream
    PyObject* device
    PyObject* device_label
    Operand[INLINE_OPERANDS] storage


cdef inline void start_operands(Operands* operands, object stream) noexcept:
    operands.items = operands.storage
    operands.count, operands.capacity = 0, INLINE_OPERANDS
    operands.stream = <PyObject*>stream
    operands.device = NULL


cdef int add_operand(
    Operands* operands, View* view, object array, object keeper, char* slot, str label, bint written) except -1
cdef int add_variables(Operands* operands, Usage usage, object keeper, bint written) except -1
cdef void drop_operands(Operands* operands) noexcept
cdef Device operands_device(Operands* operands)
cdef int lend_operands(Operands* operands, Device device) except -1
cdef int refuse_immutable(Operands* operands) except -1
cdef int admit_host_memory(Operands* operands, Device device) except -1
cdef int require_device(Operands* operands, PyObject* device, str label) except -1
cdef uint64_t mapped_address(
    uint64_t address, int64_t low, int64_t high, object array, str label, Device device) except? 0
