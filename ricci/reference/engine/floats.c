/* Floating-point arithmetic. Immediates: the format, flags, and the rounding or the comparison.
 *
 * An approximate instruction gives the correctly rounded value, which lies within the error that PTX allows it. */
#include <fenv.h>

#include "formats.h"

#define FORMAT_AND_FLAGS                   \
    Format id = (Format)op->immediates[0]; \
    int64_t flags = op->immediates[1];     \
    (void)id

static bool with_rounding(Handler compute, Warp* warp, const Op* op, uint32_t mask) {
    static const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    if (op->immediates[2] == ROUNDING_RN) return compute(warp, op, mask);
    /* Called through a volatile pointer, so that no arithmetic moves past a change of mode. */
    volatile Handler opaque = compute;
    fesetround(modes[op->immediates[2]]);
    opaque(warp, op, mask);
    fesetround(FE_TONEAREST);
    return true;
}

/* Defines the f32 and f64 handlers of a correctly rounded operation. `f32` is the f32 result times `scale`, from
 * the sources x, y and z; `f64` is the f64 result. */
#define ROUNDED(name, sources, f32, f64)                                                                             \
    static inline uint64_t name##_scaled(uint64_t a, uint64_t b, uint64_t c, bool flush, float scale) {              \
        float x = to_float(flushed(a, FORMAT_F32, flush)), y = to_float(flushed(b, FORMAT_F32, flush));              \
        float z = to_float(flushed(c, FORMAT_F32, flush));                                                           \
        return (void)y, (void)z, single_result(f32);                                                                 \
    }                                                                                                                \
    static inline uint64_t name##_with_flags(uint64_t a, uint64_t b, uint64_t c, int64_t flags) {                    \
        uint64_t bits = name##_scaled(a, b, c, flags & FLAG_FTZ, 1);                                                 \
        if (may_be_tiny(bits, FORMAT_F32, flags) && is_twice_tiny(name##_scaled(a, b, c, true, 2), FORMAT_F32))      \
            bits--;                                                                                                  \
        return finished(bits, FORMAT_F32, flags);                                                                    \
    }                                                                                                                \
    LANEWISE(name##_plain, sources, , name##_scaled(a, b, c, false, 1))                                              \
    LANEWISE(name##_flagged, sources, , name##_with_flags(a, b, c, op->immediates[1]))                               \
    LANEWISE(name##_double, sources, , double_result(f64, a, b, c))                                                  \
    HANDLER(name##_f32) { return with_rounding(op->immediates[1] ? name##_flagged : name##_plain, warp, op, mask); } \
    HANDLER(name##_f64) { return with_rounding(name##_double, warp, op, mask); }

ROUNDED(add, 2, (x + y) * scale, to_double(a) + to_double(b))
ROUNDED(sub, 2, (x - y) * scale, to_double(a) - to_double(b))
ROUNDED(mul, 2, scale * x * y, to_double(a) * to_double(b))
ROUNDED(div, 2, scale* x / y, to_double(a) / to_double(b))
ROUNDED(fma, 3, fmaf(scale* x, y, scale* z), fma(to_double(a), to_double(b), to_double(c)))
ROUNDED(rcp, 1, scale / x, 1 / to_double(a))
ROUNDED(sqrt, 1, scale* sqrtf(x), sqrt(to_double(a)))

/* An operation on any format, done for each half of a pair. */
#define ANY_FORMAT(name, sources, value)                                                                              \
    static inline uint64_t name##_one(uint64_t a, uint64_t b, uint64_t c, Format id, int64_t flags) {                 \
        return (value);                                                                                               \
    }                                                                                                                 \
    LANEWISE(name, sources, FORMAT_AND_FLAGS,                                                                         \
             flags& FLAG_PAIR                                                                                         \
                 ? (name##_one(a, b, c, id, flags) & 0xFFFF) | name##_one(a >> 16, b >> 16, c >> 16, id, flags) << 16 \
                 : name##_one(a, b, c, id, flags))

#define IN(x) widened(flushed(x, id, flags& FLAG_FTZ), id)
#define HALF(name, sources, x, y, z) ANY_FORMAT(name, sources, result_of(odd_fma(x, y, z), id, ROUNDING_RN, flags))
#define APPROXIMATE(name, sources, value) ANY_FORMAT(name, sources, result_of(value, id, ROUNDING_RN, flags))

HALF(add_half, 2, IN(a), 1, IN(b))
HALF(sub_half, 2, IN(b), -1, IN(a))
HALF(mul_half, 2, IN(a), IN(b), -0.0)
#define IS_FILL(x) (((x) & 0x7FFF) == OUT_OF_BOUNDS_NAN)
ANY_FORMAT(fma_half, 3,
           flags & FLAG_OOB && (IS_FILL(a) || IS_FILL(b))
               ? 0
               : result_of(odd_fma(IN(a), IN(b), IN(c)), id, ROUNDING_RN, flags))

APPROXIMATE(sine, 1, sin(IN(a)))
APPROXIMATE(cosine, 1, cos(IN(a)))
APPROXIMATE(power_of_two, 1, exp2(IN(a)))
APPROXIMATE(logarithm, 1, log2(IN(a)))
APPROXIMATE(hyperbolic_tangent, 1, tanh(IN(a)))
APPROXIMATE(reciprocal_root, 1, 1 / sqrt(IN(a)))
LANEWISE(reciprocal_root_f64, 1, , double_result(1 / sqrt(to_double(a)), a, a, a))
/* div.approx multiplies by a reciprocal, which is flushed when the divisor is above 2^126. */
APPROXIMATE(approximate_quotient, 2, fabs(IN(b)) > 0x1p126 ? IN(a) * copysign(0, IN(b)) : IN(a) / IN(b))

/* The flushing double-precision approximations read and write only the upper word. */
static inline double upper_word(uint64_t bits) { return to_double(flushed(bits, FORMAT_F64, true) & ~low_bits(32)); }

static inline uint64_t coarse(double value) {
    if (value != value) return UINT64_C(0x7FFFFFFF00000000);
    return flushed(bits_of_double(value) + (UINT64_C(1) << 31), FORMAT_F64, true) & ~low_bits(32);
}

LANEWISE(coarse_reciprocal, 1, , coarse(1 / upper_word(a)))
LANEWISE(coarse_reciprocal_root, 1, , coarse(1 / sqrt(upper_word(a))))

static inline uint64_t with_sign(uint64_t bits, uint64_t sign, Format id, int64_t flags) {
    if (is_nan(bits, id)) return id == FORMAT_F64 ? bits | QUIET_BIT_64 : canonical_nan(id);
    return magnitude(flushed(bits, id, flags & FLAG_FTZ), id) | (sign & sign_bit(id));
}

ANY_FORMAT(absolute, 1, with_sign(a, 0, id, flags))
ANY_FORMAT(negated, 1, with_sign(a, ~a, id, flags))
ANY_FORMAT(sign_copied, 2, (a & sign_bit(id)) | magnitude(b, id))
ANY_FORMAT(minimum, 2, min_or_max(a, b, id, flags, false))
ANY_FORMAT(maximum, 2, min_or_max(a, b, id, flags, true))

static inline bool holds(double a, double b, int64_t outcomes) { return OUTCOME(a, b) & outcomes; }

LANEWISE(compare, 2, FORMAT_AND_FLAGS, holds(IN(a), IN(b), op->immediates[2]))

static inline int class_of(uint64_t bits, Format id) {
    uint64_t size = magnitude(bits, id);
    if (size > FORMATS[id].largest) return is_nan(bits, id) ? FLOAT_CLASS_NAN : FLOAT_CLASS_INFINITE;
    return size >> FORMATS[id].fraction_bits ? FLOAT_CLASS_NORMAL : size ? FLOAT_CLASS_SUBNORMAL : FLOAT_CLASS_ZERO;
}

LANEWISE(classify, 1, , (class_of(a, (Format)op->immediates[0]) & op->immediates[2]) != 0)

const OpKind ricci_float_ops[] = {
    {"add.f32", add_f32},
    {"add.f64", add_f64},
    {"add.half", add_half},
    {"sub.f32", sub_f32},
    {"sub.f64", sub_f64},
    {"sub.half", sub_half},
    {"mul.f32", mul_f32},
    {"mul.f64", mul_f64},
    {"mul.half", mul_half},
    {"fma.f32", fma_f32},
    {"fma.f64", fma_f64},
    {"fma.half", fma_half},
    {"div.f32", div_f32},
    {"div.f64", div_f64},
    {"div.approx", approximate_quotient},
    {"rcp.f32", rcp_f32},
    {"rcp.f64", rcp_f64},
    {"rcp.coarse", coarse_reciprocal},
    {"sqrt.f32", sqrt_f32},
    {"sqrt.f64", sqrt_f64},
    {"rsqrt.coarse", coarse_reciprocal_root},
    {"rsqrt.f32", reciprocal_root},
    {"rsqrt.f64", reciprocal_root_f64},
    {"tanh.float", hyperbolic_tangent},
    {"sin.float", sine},
    {"cos.float", cosine},
    {"ex2.float", power_of_two},
    {"lg2.float", logarithm},
    {"copysign.float", sign_copied},
    {"abs.float", absolute},
    {"neg.float", negated},
    {"min.float", minimum},
    {"max.float", maximum},
    {"compare.float", compare},
    {"testp", classify},
    {NULL},
};
