cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from ricci._core.device.device cimport Device
from ricci._core.launch.packing cimport Slot
from ricci._core.launch.shape cimport Shape
from ricci._driver cimport Api, CUfunction, CUresult, CUstream


cdef struct Operation:
    int kind
    CUfunction function
    Shape shape
    size_t offset, nbytes  # of its data in the arena
    int first, count  # of its parameters, in `Program.offsets`


cdef struct Patch:
    size_t at  # in the arena
    int buffer
    bint is_map
    int64_t offset


cdef struct Number:
    Slot* slot
    size_t at
    PyObject* formula


# All that a repetition reads. It never changes, so any thread may use it, with or without the GIL.
cdef struct Program:
    Api* api
    bint clears_read_ahead
    char* arena
    size_t nbytes
    Operation* operations
    Patch* patches
    Number* numbers
    size_t* offsets
    int operation_count, patch_count, number_count, most_parameters


cdef enum:
    STACK_WORDS = 512


# One repetition's own copy of the arena.
cdef struct Frame:
    char* arena
    void** pointers
    int failed  # the operation that the driver refused
    uint64_t[STACK_WORDS] room


@cython.final
cdef class Plan:
    cdef Program program
    cdef readonly Device device
    cdef list steps
    cdef list labels  # of the buffers
    cdef list fixed
    cdef readonly size_t scratch_bytes
    cdef list spans, with_variables
    cdef Slot* slots
    cdef bytes written  # for each buffer
    cdef bytearray storage
    cdef uint64_t misalignment, replaced_libraries

    cdef bint is_current(self) except -1
    cdef int pack_numbers(self, char* arena, object given) except -1
    cdef int launch(self, list buffers, object given) except -1
    cdef int repeat_and_report(self, Frame* frame, uint64_t* addresses, CUstream stream, bint waits) except -1


cdef bint open_frame(Frame* frame, Program* program, const char* arena) noexcept nogil
cdef void close_frame(Frame* frame) noexcept nogil
cdef CUresult repeat(Program* program, Frame* frame, uint64_t* addresses, CUstream stream, bint waits) noexcept nogil
