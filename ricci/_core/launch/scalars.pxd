# Rounds doubles to the narrower floating-point formats.

from libc.math cimport INFINITY, fabs, frexp, isinf, isnan, ldexp, nearbyint, signbit
from libc.stdint cimport uint16_t
from libc.string cimport memcpy


cdef inline uint16_t narrow(double value, int exponent_bits) noexcept nogil:
    """The nearest 16-bit float, ties to even. Going through float32 would round twice."""
    cdef int fraction_bits = 15 - exponent_bits
    cdef int bias = (1 << (exponent_bits - 1)) - 1
    cdef int infinity = ((1 << exponent_bits) - 1) << fraction_bits
    cdef int sign = 0x8000 if signbit(value) else 0
    cdef int exponent = 0, bits
    if isnan(value):
        return sign | infinity | 1 << (fraction_bits - 1)
    if value == 0 or isinf(value):
        return sign | (infinity if value else 0)
    frexp(value, &exponent)
    exponent = max(exponent - 1, 1 - bias)
    # The significand's leading one, and any carry out of it, add into the exponent field.
    bits = ((exponent + bias - 1) << fraction_bits) + <int>nearbyint(ldexp(fabs(value), fraction_bits - exponent))
    return sign | min(bits, infinity)


cdef inline bint store_float(double value, int size, int exponent_bits, char* target) noexcept nogil:
    """Returns False if a finite value became infinite."""
    cdef float single
    cdef uint16_t half
    if size == 8:
        memcpy(target, &value, 8)
        return True
    if size == 4:
        single = <float>value
        memcpy(target, &single, 4)
        return fabs(single) != INFINITY or isinf(value)
    half = narrow(value, exponent_bits)
    memcpy(target, &half, 2)
    return half & 0x7FFF != narrow(INFINITY, exponent_bits) or isinf(value)
