/* Floating-point formats as bit patterns, with exact widening and correctly rounded narrowing. */
#ifndef RICCI_FORMATS_H
#define RICCI_FORMATS_H

#include <math.h>
#include <string.h>

#include "machine.h"

typedef struct {
    int exponent_bits, fraction_bits;
    uint64_t largest; /* the bits of the largest finite value */
} FormatInfo;

static const FormatInfo FORMATS[] = {
    {5, 10, 0x7BFF},  {8, 7, 0x7F7F}, {8, 23, 0x7F7FFFFF}, {11, 52, UINT64_C(0x7FEFFFFFFFFFFFFF)},
    {8, 10, 0x3FBFF}, {4, 3, 0x7E},   {5, 2, 0x7B},
};

#define DEFAULT_NAN_64 UINT64_C(0xFFF8000000000000)
#define OUT_OF_BOUNDS_NAN 0x7FF7 /* what a tensor copy fills with */
#define QUIET_BIT_64 (UINT64_C(1) << 51)

static inline float to_float(uint64_t bits) {
    uint32_t word = (uint32_t)bits;
    float value;
    return memcpy(&value, &word, 4), value;
}

static inline double to_double(uint64_t bits) {
    double value;
    return memcpy(&value, &bits, 8), value;
}

static inline uint64_t bits_of_float(float value) {
    uint32_t word;
    return memcpy(&word, &value, 4), word;
}

static inline uint64_t bits_of_double(double value) {
    uint64_t bits;
    return memcpy(&bits, &value, 8), bits;
}

static inline uint64_t sign_bit(Format id) {
    return UINT64_C(1) << (FORMATS[id].exponent_bits + FORMATS[id].fraction_bits);
}
static inline uint64_t magnitude(uint64_t bits, Format id) { return bits & (sign_bit(id) - 1); }
static inline int bias(Format id) { return (1 << (FORMATS[id].exponent_bits - 1)) - 1; }
static inline uint64_t one(Format id) { return (uint64_t)bias(id) << FORMATS[id].fraction_bits; }
static inline uint64_t canonical_nan(Format id) { return id == FORMAT_F64 ? DEFAULT_NAN_64 : sign_bit(id) - 1; }
/* E4M3 has no infinity. */
static inline bool is_nan(uint64_t bits, Format id) {
    return magnitude(bits, id) > FORMATS[id].largest + (id != FORMAT_E4M3);
}

static inline uint64_t flushed(uint64_t bits, Format id, bool flush) {
    return flush && !(magnitude(bits, id) >> FORMATS[id].fraction_bits) ? bits & sign_bit(id) : bits;
}

static inline uint64_t single_result(float value) {
    return (uint32_t)bits_of_float(value) << 1 > 0xFF000000 ? 0x7FFFFFFF : (uint32_t)bits_of_float(value);
}

/* These three have no branches, so that loops over them are vectorized. A NaN becomes the canonical one. */

/* From f16 or a format of 8 bits. */
static inline uint32_t single_of_small(uint32_t bits, Format id) {
    int fraction_bits = FORMATS[id].fraction_bits;
    int32_t size = (int32_t)(bits & (uint32_t)(sign_bit(id) - 1)), largest = (int32_t)FORMATS[id].largest;
    uint32_t normal = (uint32_t)(size << (23 - fraction_bits)) + ((uint32_t)(127 - bias(id)) << 23);
    float unit = to_float((uint32_t)(128 - bias(id) - fraction_bits) << 23);
    uint32_t subnormal = (uint32_t)bits_of_float((float)size * unit),
             is_small = 0 - (uint32_t)(size < 1 << fraction_bits);
    uint32_t single = size > largest ? 0x7F800000 : (subnormal & is_small) | (normal & ~is_small);
    single |= (bits & (uint32_t)sign_bit(id)) << (31 - FORMATS[id].exponent_bits - fraction_bits);
    return size > largest + (id != FORMAT_E4M3) ? 0x7FFFFFFF : single;
}

static inline uint32_t nearest_f16(uint32_t single) {
    int32_t size = (int32_t)(single & 0x7FFFFFFF);
    /* Adding a half rounds to the unit of a subnormal f16. */
    uint32_t subnormal = (uint32_t)bits_of_float(to_float((uint32_t)size) + 0.5f) - 0x3F000000;
    uint32_t normal = ((uint32_t)size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13,
             is_small = 0 - (uint32_t)(size < 0x38800000);
    uint32_t half = (subnormal & is_small) | (normal & ~is_small);
    return size > 0x7F800000 ? 0x7FFF : (half < 0x7C00 ? half : 0x7C00) | (single >> 16 & 0x8000);
}

static inline uint32_t nearest_bf16(uint32_t single) {
    return single << 1 > 0xFF000000 ? 0x7FFF : (single + 0x7FFF + (single >> 16 & 1)) >> 16;
}

static inline double widened(uint64_t bits, Format id) {
    if (id == FORMAT_F32) return to_float(bits);
    if (id == FORMAT_F64) return to_double(bits);
    const FormatInfo* format = &FORMATS[id];
    uint64_t size = magnitude(bits, id);
    /* Placed in a double's fields, the value is only a power of two away. */
    double value = to_double(size << (52 - format->fraction_bits)) * to_double((uint64_t)(2046 - bias(id)) << 52);
    if (size > format->largest) value = is_nan(bits, id) ? NAN : INFINITY;
    return bits & sign_bit(id) ? -value : value;
}

/* significand * 2^exponent, rounded. */
static inline uint64_t rounded(bool negative, uint64_t significand, int exponent, Format id, Rounding rounding) {
    const FormatInfo* format = &FORMATS[id];
    uint64_t sign = negative ? sign_bit(id) : 0, kept;
    if (!significand) return sign;
    bool away = rounding == (negative ? ROUNDING_RM : ROUNDING_RP),
         nearest = rounding == ROUNDING_RN || rounding == ROUNDING_RNA;
    int lowest = 1 - bias(id), top = exponent + bit_length(significand) - 1;
    if (top < lowest) top = lowest;
    int dropped = top - format->fraction_bits - exponent;
    if (dropped <= 0) {
        kept = significand << -dropped;
    } else if (dropped > 63) {
        kept = away;
    } else {
        uint64_t rest = significand & low_bits(dropped), half = UINT64_C(1) << (dropped - 1);
        kept = significand >> dropped;
        kept += nearest ? rest > half || (rest == half && (rounding == ROUNDING_RNA || kept & 1)) : away && rest;
    }
    uint64_t size = ((uint64_t)(top - lowest) << format->fraction_bits) + kept;
    return sign | (size > format->largest ? format->largest + (nearest || away) : size);
}

static inline uint64_t narrowed(double value, Format id, Rounding rounding) {
    if (id == FORMAT_F32 && rounding == ROUNDING_RN) return single_result((float)value);
    uint64_t bits = bits_of_double(value), fraction = bits & low_bits(52);
    int field = bits >> 52 & 0x7FF;
    if (field == 0x7FF)
        return fraction ? canonical_nan(id) : (bits >> 63 ? sign_bit(id) : 0) | (FORMATS[id].largest + 1);
    return rounded(bits >> 63, field ? fraction | UINT64_C(1) << 52 : fraction, (field ? field : 1) - 1075, id,
                   rounding);
}

/* Applies .ftz, .sat and .relu to a result. */
static inline uint64_t finished(uint64_t bits, Format id, int64_t flags) {
    if (is_nan(bits, id)) return flags & FLAG_SAT ? 0 : bits;
    bits = flushed(bits, id, flags & FLAG_FTZ);
    if (flags & (FLAG_SAT | FLAG_RELU) && bits & sign_bit(id)) return 0;
    return flags & FLAG_SAT && bits > one(id) ? one(id) : bits;
}

/* .ftz flushes what would be subnormal if the exponent had no lower limit. That matters only for a result that was
 * rounded up to the smallest normal number. To tell, compute the result doubled, where the limit has no effect. */
static inline bool may_be_tiny(uint64_t bits, Format id, int64_t flags) {
    return flags & FLAG_FTZ && magnitude(bits, id) == UINT64_C(1) << FORMATS[id].fraction_bits;
}

static inline bool is_twice_tiny(uint64_t twice, Format id) {
    return magnitude(twice, id) >> FORMATS[id].fraction_bits < 2;
}

static inline uint64_t result_of(double value, Format id, Rounding rounding, int64_t flags) {
    uint64_t bits = narrowed(value, id, rounding);
    if (flags & FLAG_SATFINITE && value == value && magnitude(bits, id) > FORMATS[id].largest) bits--;
    if (may_be_tiny(bits, id, flags) && is_twice_tiny(narrowed(2 * value, id, rounding), id)) bits--;
    return finished(bits, id, flags);
}

/* a * b + c for 16-bit values. The product is exact, and the sum is rounded to odd so that narrowing is right. */
static inline double odd_fma(double a, double b, double c) {
    double product = a * b, sum = product + c, from_c = sum - product;
    double error = (product - (sum - from_c)) + (c - from_c);
    uint64_t bits = bits_of_double(sum);
    if (isfinite(sum) && error != 0 && !(bits & 1)) bits += (error > 0) == (sum > 0) ? 1 : -1;
    return to_double(bits);
}

/* A double-precision NaN keeps its payload. */
static inline uint64_t double_result(double value, uint64_t a, uint64_t b, uint64_t c) {
    if (value == value) return bits_of_double(value);
    return (is_nan(b, FORMAT_F64)   ? b
            : is_nan(c, FORMAT_F64) ? c
            : is_nan(a, FORMAT_F64) ? a
                                    : DEFAULT_NAN_64) |
           QUIET_BIT_64;
}

static inline uint64_t min_or_max(uint64_t a, uint64_t b, Format id, int64_t flags, bool greatest) {
    uint64_t sign = sign_bit(id), all = sign | (sign - 1), forced_sign = (a ^ b) & sign;
    bool a_is_nan = is_nan(a, id), b_is_nan = is_nan(b, id);
    if (flags & FLAG_KEEP_NAN ? a_is_nan || b_is_nan : a_is_nan && b_is_nan)
        return id == FORMAT_F64 ? b | QUIET_BIT_64 : canonical_nan(id);
    a = flushed(a, id, flags & FLAG_FTZ) & (flags & FLAG_XORSIGN ? sign - 1 : all);
    b = flushed(b, id, flags & FLAG_FTZ) & (flags & FLAG_XORSIGN ? sign - 1 : all);
    uint64_t a_rank = a & sign ? ~a & all : a | sign, b_rank = b & sign ? ~b & all : b | sign;
    uint64_t chosen = b_is_nan || (!a_is_nan && (a_rank > b_rank) == greatest) ? a : b;
    return flags & FLAG_XORSIGN ? chosen | forced_sign : chosen;
}

#endif
