from libc.stdint cimport uint16_t


cdef uint16_t narrow(double value, int exponent_bits) noexcept nogil
cdef bint store_float(double value, int size, int exponent_bits, char* target) noexcept nogil
