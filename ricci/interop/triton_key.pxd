from cpython.object cimport PyObject
from libc.stdint cimport uint64_t


cdef enum:
    MAX_KEY_WORDS = 1024


cdef enum Treatment:  # how much of a parameter's value Triton looks at
    TYPE_ONLY  # do_not_specialize
    NO_ALIGNMENT  # do_not_specialize_on_alignment
    SPECIALIZED
    CONSTEXPR


cdef struct Key:
    Py_ssize_t length
    bint has_gpu_tensor
    bint has_odd_values  # some must be converted before a launcher takes them
    uint64_t[MAX_KEY_WORDS] words


cdef int add_arguments(Key* key, PyObject** values, const unsigned char* treatments, Py_ssize_t count) except -1
cdef int add_option(Key* key, object name, object value) except -1
cdef int add_device(Key* key) except -1
