/* Conversions. Immediates: the target type and the source type (two immediates each), flags, the rounding. */
#include "formats.h"

enum { TARGET = 0, SOURCE = 2, FLAGS = 4, ROUNDING, TO_INTEGER };

static inline double round_to_integer(double value, Rounding rounding) {
    return rounding == ROUNDING_RZ   ? trunc(value)
           : rounding == ROUNDING_RM ? floor(value)
           : rounding == ROUNDING_RP ? ceil(value)
                                     : rint(value);
}

static inline uint64_t integer_to_integer(uint64_t bits, Integer from, Integer to, bool saturate) {
    uint64_t value = extended(bits, from), highest = to.mask - to.sign;
    if (!saturate) return extended(value, to);
    if (from.sign && (int64_t)value < 0) return (int64_t)value < (int64_t)(0 - to.sign) ? 0 - to.sign : value;
    return value > highest ? highest : value;
}

static inline uint64_t integer_to_float(uint64_t bits, Integer from, const int64_t* immediates) {
    uint64_t value = extended(bits, from);
    bool negative = from.sign && (int64_t)value < 0;
    Format to = (Format)immediates[TARGET];
    return finished(rounded(negative, negative ? 0 - value : value, 0, to, (Rounding)immediates[ROUNDING]), to,
                    immediates[FLAGS]);
}

static inline uint64_t float_to_integer(uint64_t bits, Integer to, const int64_t* immediates) {
    Format from = (Format)immediates[SOURCE];
    double value = round_to_integer(widened(flushed(bits, from, immediates[FLAGS] & FLAG_FTZ_SOURCE), from),
                                    (Rounding)immediates[ROUNDING]);
    if (value != value) return from == FORMAT_F64 || to.bits == 64 ? extended(UINT64_C(1) << (to.bits - 1), to) : 0;
    if (value <= -(double)to.sign) return 0 - to.sign;
    if (value >= (double)(to.mask - to.sign)) return to.mask - to.sign;
    return value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value;
}

/* Conversions to and from double precision keep a NaN's sign and the top of its payload. */
static inline uint64_t converted_nan(uint64_t bits, Format from, Format to) {
    if (from != FORMAT_F64 && to != FORMAT_F64) return canonical_nan(to);
    int change = FORMATS[to].fraction_bits - FORMATS[from].fraction_bits;
    uint64_t payload = bits & low_bits(FORMATS[from].fraction_bits);
    payload = (change < 0 ? payload >> -change : payload << change) | UINT64_C(1) << (FORMATS[to].fraction_bits - 1);
    return (bits & sign_bit(from) ? sign_bit(to) : 0) | (FORMATS[to].largest + 1) | payload;
}

static inline uint64_t float_to_float(uint64_t bits, const int64_t* immediates) {
    Format from = (Format)immediates[SOURCE], to = (Format)immediates[TARGET];
    Rounding rounding = (Rounding)immediates[ROUNDING];
    double value = widened(flushed(bits, from, immediates[FLAGS] & FLAG_FTZ_SOURCE), from);
    if (immediates[TO_INTEGER]) value = round_to_integer(value, rounding);
    if (value == value) {
        bits = result_of(value, to, rounding, immediates[FLAGS]);
    } else if (to == FORMAT_TF32 && rounding == ROUNDING_RNA) {
        /* A GPU does this one with integers, and so merely truncates a NaN. */
        bits = ((uint32_t)bits >> 13) - (immediates[FLAGS] & FLAG_SATFINITE ? 1 : 0);
    } else {
        bits = finished(converted_nan(immediates[FLAGS] & FLAG_FTZ_SOURCE ? canonical_nan(from) : bits, from, to), to,
                        immediates[FLAGS]);
    }
    return to == FORMAT_TF32 ? bits << 13 : bits;
}

#define TYPE(name, position) Integer name = integer_type(op->immediates + position)

LANEWISE(any_integers, 1, TYPE(from, SOURCE);
         TYPE(to, TARGET), integer_to_integer(a, from, to, op->immediates[FLAGS] & FLAG_SAT))
LANEWISE(from_any_integer, 1, TYPE(from, SOURCE), integer_to_float(a, from, op->immediates))
LANEWISE(to_integer, 1, TYPE(to, TARGET), float_to_integer(a, to, op->immediates))
LANEWISE(any_floats, 1, , float_to_float(a, op->immediates))

/* Faster ways to the same bits, for the commonest conversions. */
HOT_LANEWISE(wrapped_integer, 1, TYPE(from, SOURCE); TYPE(to, TARGET), extended(extended(a, from), to))
HOT_LANEWISE(s32_to_f32, 1, , bits_of_float((float)(int32_t)a))
HOT_LANEWISE(f16_to_f32, 1, , single_of_small((uint32_t)a, FORMAT_F16))
HOT_LANEWISE(f32_to_f16, 1, , nearest_f16((uint32_t)a))
HOT_LANEWISE(f32_to_bf16, 1, , nearest_bf16((uint32_t)a))

static inline bool is_plainly(const Op* op, int64_t from, int64_t to) {
    const int64_t* given = op->immediates;
    return given[SOURCE] == from && given[TARGET] == to && !given[FLAGS] && given[ROUNDING] == ROUNDING_RN &&
           !given[TO_INTEGER];
}

HANDLER(between_integers) {
    return (op->immediates[FLAGS] & FLAG_SAT ? any_integers : wrapped_integer)(warp, op, mask);
}

HANDLER(from_integer) {
    return (is_plainly(op, 32, FORMAT_F32) && op->immediates[SOURCE + 1] ? s32_to_f32 : from_any_integer)(warp, op,
                                                                                                          mask);
}

HANDLER(between_floats) {
    Handler chosen = is_plainly(op, FORMAT_F16, FORMAT_F32)    ? f16_to_f32
                     : is_plainly(op, FORMAT_F32, FORMAT_F16)  ? f32_to_f16
                     : is_plainly(op, FORMAT_F32, FORMAT_BF16) ? f32_to_bf16
                                                               : any_floats;
    return chosen(warp, op, mask);
}

const OpKind ricci_convert_ops[] = {
    {"integer_to_integer", between_integers},
    {"integer_to_float", from_integer},
    {"float_to_integer", to_integer},
    {"float_to_float", between_floats},
    {NULL},
};
