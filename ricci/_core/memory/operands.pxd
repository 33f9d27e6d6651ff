from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from ricci._core.device.device cimport Device
from ricci._core.memory.dlpack cimport Exchange
from ricci._driver cimport CUstream
from ricci._core.device.queue cimport Queue
from ricci._core.memory.views cimport Origin, View


cdef enum:
    INLINE_OPERANDS = 64


cdef struct Operand:
    PyObject* keeper  # owned
    PyObject* label
    char* slot  # where its address was written
    uint64_t address
    int64_t low, high
    bint readonly
    Origin origin
    CUstream stream
    Exchange* exchange


cdef struct Operands:
    Operand* items
    Py_ssize_t count, capacity
    unsigned origins
    PyObject* stream  # the user's choice, from read_stream
    PyObject* device
    PyObject* device_label
    bint user_chose, must_hold
    Operand[INLINE_OPERANDS] storage


cdef inline void start_operands(Operands* operands, object stream) noexcept:
    operands.items = operands.storage
    operands.count, operands.capacity = 0, INLINE_OPERANDS
    operands.origins = 0
    operands.stream = <PyObject*>stream
    operands.device = NULL
    operands.must_hold = False


cdef int add_operand(Operands* operands, View* view, object keeper, char* slot, str label) except -1
cdef void drop_operands(Operands* operands) noexcept
cdef Device operands_device(Operands* operands)
cdef int lend_operands(Operands* operands, Device device) except -1
cdef Queue order_before(Operands* operands, Device device)
cdef int order_after(Operands* operands, Queue queue) except -1
cdef int require_device(Operands* operands, PyObject* device, str label) except -1
cdef uint64_t mapped_address(
    uint64_t address, int64_t low, int64_t high, object array, str label, Device device) except? 0
