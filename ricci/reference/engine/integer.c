/* Integer arithmetic. The first two immediates, where it matters, are the type. */
#include "machine.h"

#define TYPED(name, sources, value) LANEWISE(name, sources, Integer type = integer_type(op->immediates), value)
#define HOT_TYPED(name, sources, value) HOT_LANEWISE(name, sources, Integer type = integer_type(op->immediates), value)
#define X(value) ((int64_t)extended(value, type))

static inline uint64_t high_product(uint64_t a, uint64_t b, Integer type) {
    if (type.bits < 64) return extended(a, type) * extended(b, type) >> type.bits;
    uint64_t a_low = (uint32_t)a, a_high = a >> 32, b_low = (uint32_t)b, b_high = b >> 32;
    uint64_t middle = a_high * b_low + (a_low * b_low >> 32);
    uint64_t high = a_high * b_high + (middle >> 32) + ((a_low * b_high + (uint32_t)middle) >> 32);
    return high - (a & type.sign ? b : 0) - (b & type.sign ? a : 0);
}

/* Dividing by zero gives what a GPU gives. The divisor -1 is set apart because the host would trap on it. */
static inline uint64_t quotient(uint64_t a, uint64_t b, Integer type) {
    if (!X(b)) return UINT64_MAX;
    if (!type.sign) return (a & type.mask) / (b & type.mask);
    return X(b) == -1 ? 0 - a : (uint64_t)(X(a) / X(b));
}

static inline uint64_t remainder_of(uint64_t a, uint64_t b, Integer type) {
    return X(b) ? a - quotient(a, b, type) * b : UINT64_MAX;
}

HOT_LANEWISE(move, 1, , a)
HOT_LANEWISE(selected, 3, , b ^ ((a ^ b) & (0 - (c & 1))))
HOT_LANEWISE(add, 2, , a + b)
HOT_LANEWISE(subtract, 2, , a - b)
LANEWISE(negate, 1, , 0 - a)
HOT_LANEWISE(multiply, 2, , a* b)
HOT_LANEWISE(multiply_add, 3, , a* b + c)
HOT_TYPED(multiply_add_wide, 3, extended(a, type) * extended(b, type) + c)
TYPED(multiply_add_high, 3, high_product(a, b, type) + c)
TYPED(add_saturating, 2, saturated(X(a) + X(b), type))
TYPED(subtract_saturating, 2, saturated(X(a) - X(b), type))
TYPED(divide, 2, quotient(a, b, type))
TYPED(modulo, 2, remainder_of(a, b, type))
TYPED(absolute, 1, a& type.sign ? 0 - a : a)
HOT_TYPED(minimum, 2, sort_key(a, type) < sort_key(b, type) ? a : b)
HOT_TYPED(maximum, 2, sort_key(a, type) > sort_key(b, type) ? a : b)
TYPED(add_absolute_difference, 3, c + (sort_key(a, type) < sort_key(b, type) ? b - a : a - b))
/* Immediate 2: the outcomes. */
HOT_LANEWISE(compare, 2, Integer type = integer_type(op->immediates);
             int64_t outcomes = op->immediates[2], HAS_OUTCOME(sort_key(a, type), sort_key(b, type), outcomes))

/* Operands: sum, carry out, two terms, carry in. */
HANDLER(add_with_carry) {
    uint64_t all = low_bits(op->immediates[0]);
    EACH(lane, mask) {
        uint64_t a = OPERAND(2)[lane] & all, carry = OPERAND(4)[lane] & 1, sum = (a + OPERAND(3)[lane] + carry) & all;
        OPERAND(0)[lane] = sum;
        OPERAND(1)[lane] = carry ? sum <= a : sum < a;
    }
    return true;
}

/* Immediates: the types of the parts of a and of b; the first part of b to use. */
static inline uint64_t dot_product(uint64_t a, uint64_t b, uint64_t sum, const int64_t* immediates) {
    Integer left = integer_type(immediates), right = integer_type(immediates + 2);
    for (uint64_t part = 0; part < 32 / left.bits; part++)
        sum += extended(a >> part * left.bits, left) * extended(b >> (immediates[4] + part) * 8, right);
    return sum;
}

LANEWISE(dot, 3, , dot_product(a, b, c, op->immediates))

/* Immediates: the types of the parts of the result, of a and of b; a `SimdOp`; a `SimdResult`; the outcomes. */
static inline uint64_t simd_result(uint64_t a, uint64_t b, uint64_t c, const int64_t* immediates) {
    Integer part = integer_type(immediates), left = integer_type(immediates + 2), right = integer_type(immediates + 4);
    uint64_t result = immediates[7] == SIMD_RESULT_ACCUMULATE ? c : 0;
    for (uint64_t at = 0; at < 32; at += part.bits) {
        int64_t x = extended(a >> at, left), y = extended(b >> at, right), value;
        switch (immediates[6]) {
            case SIMD_OP_ADD: value = x + y; break;
            case SIMD_OP_SUB: value = x - y; break;
            case SIMD_OP_AVRG: value = (x + y + (x + y >= 0)) >> 1; break;
            case SIMD_OP_ABSDIFF: value = x < y ? y - x : x - y; break;
            case SIMD_OP_MIN: value = x < y ? x : y; break;
            case SIMD_OP_MAX: value = x < y ? y : x; break;
            default: value = (OUTCOME(x, y) & immediates[8]) != 0;
        }
        if (immediates[7] == SIMD_RESULT_SATURATE) value = saturated(value, part);
        result += immediates[7] == SIMD_RESULT_ACCUMULATE ? (uint64_t)value : (value & part.mask) << at;
    }
    return result;
}

LANEWISE(simd, 3, , simd_result(a, b, c, op->immediates))

const OpKind ricci_integer_ops[] = {
    {"move", move},
    {"select", selected},
    {"add", add},
    {"sub", subtract},
    {"neg", negate},
    {"mul", multiply},
    {"mad", multiply_add},
    {"mad.wide", multiply_add_wide},
    {"mad.hi", multiply_add_high},
    {"add.sat", add_saturating},
    {"sub.sat", subtract_saturating},
    {"div", divide},
    {"rem", modulo},
    {"abs", absolute},
    {"min", minimum},
    {"max", maximum},
    {"sad", add_absolute_difference},
    {"compare", compare},
    {"add_with_carry", add_with_carry},
    {"dot", dot},
    {"simd", simd},
    {NULL},
};
