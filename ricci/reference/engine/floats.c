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
    HOT_LANEWISE(name##_plain, sources, , name##_scaled(a, b, c, false, 1))                                          \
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
    LANEWISE(name##_any, sources, FORMAT_AND_FLAGS,                                                                   \
             flags& FLAG_PAIR                                                                                         \
                 ? (name##_one(a, b, c, id, flags) & 0xFFFF) | name##_one(a >> 16, b >> 16, c >> 16, id, flags) << 16 \
                 : name##_one(a, b, c, id, flags))

static inline bool is_f32(const Op* op, int64_t allowed_flags) {
    return op->immediates[0] == FORMAT_F32 && !(op->immediates[1] & ~allowed_flags);
}

/* The handler of such an operation, with a faster way to the same bits for f32 with no flags but `allowed`. */
#define WITH_F32(name, sources, allowed, value)                                                                        \
    HOT_LANEWISE(name##_f32, sources, uint32_t flushes = 0 - (uint32_t)(op->immediates[1] != 0); (void)flushes, value) \
    HANDLER(name) { return (is_f32(op, allowed) ? name##_f32 : name##_any)(warp, op, mask); }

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

/* Taylor's series in double precision, which rounds to the same f32 as `exp2` does for every argument. */
static inline uint32_t single_power_of_two(uint32_t bits, uint32_t flushes) {
    static const double terms[] = {1.0,
                                   0.6931471805599453,
                                   0.24022650695910072,
                                   0.05550410866482158,
                                   0.009618129107628477,
                                   0.0013333558146428443,
                                   0.0001540353039338161,
                                   1.5252733804059841e-05,
                                   1.321548679014431e-06,
                                   1.01780860092397e-07,
                                   7.054911620801123e-09,
                                   4.4455382718708116e-10,
                                   2.5678435993488206e-11};
    uint32_t size = bits & 0x7FFFFFFF, limit = 0x43480000; /* 200 */
    double x = to_float((bits & 0x80000000) | (size < limit ? size : limit));
    double shifted = x + 0x1.8p52, rest = x - (shifted - 0x1.8p52),
           sum = terms[12]; /* the nearest integer is in the low bits */
    for (int power = 11; power >= 0; power--) sum = sum * rest + terms[power];
    uint32_t result = (uint32_t)bits_of_float((float)to_double(bits_of_double(sum) + (bits_of_double(shifted) << 52)));
    return (result & ~(flushes & (0 - (uint32_t)(result < 0x800000)))) | (0 - (uint32_t)(size > 0x7F800000)) >> 1;
}

APPROXIMATE(sine, 1, sin(IN(a)))
APPROXIMATE(cosine, 1, cos(IN(a)))
APPROXIMATE(power_of_two, 1, exp2(IN(a)))
WITH_F32(power_of_two, 1, FLAG_FTZ, single_power_of_two((uint32_t)a, flushes))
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

static inline uint32_t single_min_or_max(uint32_t a, uint32_t b, bool greatest) {
    bool a_is_nan = a << 1 > 0xFF000000, b_is_nan = b << 1 > 0xFF000000;
    int32_t a_rank = (int32_t)(a ^ (0 - (a >> 31)) >> 1), b_rank = (int32_t)(b ^ (0 - (b >> 31)) >> 1);
    uint32_t takes_a = 0 - (uint32_t)(b_is_nan | (!a_is_nan & ((a_rank > b_rank) == greatest)));
    return (a_is_nan & b_is_nan) ? 0x7FFFFFFF : (a & takes_a) | (b & ~takes_a);
}

WITH_F32(absolute, 1, 0, single_result(to_float(a & 0x7FFFFFFF)))
WITH_F32(negated, 1, 0, single_result(to_float(a ^ 0x80000000)))
WITH_F32(minimum, 2, 0, single_min_or_max((uint32_t)a, (uint32_t)b, false))
WITH_F32(maximum, 2, 0, single_min_or_max((uint32_t)a, (uint32_t)b, true))

static inline bool holds(double a, double b, int64_t outcomes) { return OUTCOME(a, b) & outcomes; }

LANEWISE(compare_any, 2, FORMAT_AND_FLAGS, holds(IN(a), IN(b), op->immediates[2]))

static inline uint32_t single_holds(float a, float b, uint32_t outcomes) {
    return HAS_OUTCOME(a, b, outcomes) | (((a != a) | (b != b)) & !!(outcomes & OUTCOME_UNORDERED));
}

HOT_LANEWISE(compare_f32, 2, uint32_t outcomes = (uint32_t)op->immediates[2],
             single_holds(to_float(a), to_float(b), outcomes))
HANDLER(compare) { return (is_f32(op, 0) ? compare_f32 : compare_any)(warp, op, mask); }

static inline int class_of(uint64_t bits, Format id) {
    uint64_t size = magnitude(bits, id);
    if (size > FORMATS[id].largest) return is_nan(bits, id) ? FLOAT_CLASS_NAN : FLOAT_CLASS_INFINITE;
    return size >> FORMATS[id].fraction_bits ? FLOAT_CLASS_NORMAL : size ? FLOAT_CLASS_SUBNORMAL : FLOAT_CLASS_ZERO;
}

LANEWISE(classify, 1, , (class_of(a, (Format)op->immediates[0]) & op->immediates[2]) != 0)

const OpKind ricci_float_ops[] = {
    {"add.f32", add_f32},
    {"add.f64", add_f64},
    {"add.half", add_half_any},
    {"sub.f32", sub_f32},
    {"sub.f64", sub_f64},
    {"sub.half", sub_half_any},
    {"mul.f32", mul_f32},
    {"mul.f64", mul_f64},
    {"mul.half", mul_half_any},
    {"fma.f32", fma_f32},
    {"fma.f64", fma_f64},
    {"fma.half", fma_half_any},
    {"div.f32", div_f32},
    {"div.f64", div_f64},
    {"div.approx", approximate_quotient_any},
    {"rcp.f32", rcp_f32},
    {"rcp.f64", rcp_f64},
    {"rcp.coarse", coarse_reciprocal},
    {"sqrt.f32", sqrt_f32},
    {"sqrt.f64", sqrt_f64},
    {"rsqrt.coarse", coarse_reciprocal_root},
    {"rsqrt.f32", reciprocal_root_any},
    {"rsqrt.f64", reciprocal_root_f64},
    {"tanh.float", hyperbolic_tangent_any},
    {"sin.float", sine_any},
    {"cos.float", cosine_any},
    {"ex2.float", power_of_two},
    {"lg2.float", logarithm_any},
    {"copysign.float", sign_copied_any},
    {"abs.float", absolute},
    {"neg.float", negated},
    {"min.float", minimum},
    {"max.float", maximum},
    {"compare.float", compare},
    {"testp", classify},
    {NULL},
};
