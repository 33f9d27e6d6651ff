/* Logic, shifts and bit fields. The first two immediates are the type, and the third is a mode. */
#include "machine.h"

#define TYPED(name, sources, value) LANEWISE(name, sources, Integer type = integer_type(op->immediates), value)
#define HOT_TYPED(name, sources, value) HOT_LANEWISE(name, sources, Integer type = integer_type(op->immediates), value)
/* PTX says that only the low byte of a position or length counts, but on a GPU that holds only for 32 bits. */
#define FIELD(count) (type.bits == 64 ? (uint32_t)(count) : (count) & 0xFF)
#define MODE (op->immediates[2])

static inline uint64_t shifted_right(uint64_t value, uint64_t distance, Integer type) {
    uint64_t fill = 0 - (uint64_t)((value & type.sign) != 0);
    return ((extended(value, type) ^ fill) >> (distance & 63) & (0 - (uint64_t)(distance < 64))) ^ fill;
}

static inline uint64_t shifted_left(uint64_t value, uint64_t distance) {
    return value << (distance & 63) & (0 - (uint64_t)(distance < 64));
}

static inline uint64_t reversed(uint64_t value, uint64_t bits) {
    uint64_t result = 0;
    for (; bits; bits--, value >>= 1) result = result << 1 | (value & 1);
    return result;
}

static inline uint64_t top_bit(uint64_t value, Integer type, bool as_shift) {
    uint64_t length = bit_length((value & type.sign ? ~value : value) & type.mask);
    return length && as_shift ? type.bits - length : length - 1;
}

static inline uint64_t nth_set_bit(uint32_t bits, uint32_t base, int64_t count) {
    int step = count < 0 ? -1 : 1;
    if (!count) return base < 32 && bits >> base & 1 ? base : UINT64_MAX;
    for (uint32_t at = base; at < 32; at += step)
        if (bits >> at & 1 && !(count -= step)) return at;
    return UINT64_MAX;
}

static inline uint64_t extracted(uint64_t value, uint64_t at, uint64_t length, Integer type) {
    uint64_t field = shifted_right(value, at, type) & low_bits(length);
    return type.sign && length && length < 64 && field >> (length - 1) ? field | ~low_bits(length) : field;
}

static inline uint64_t inserted(uint64_t field, uint64_t value, uint64_t at, uint64_t length) {
    uint64_t place = shifted_left(low_bits(length), at);
    return (value & ~place) | (shifted_left(field, at) & place);
}

static inline uint64_t limited(uint64_t count, bool clamp) { return clamp && (uint32_t)count >= 32 ? 32 : count & 31; }
static inline uint64_t joined(uint64_t low, uint64_t high) { return high << 32 | (uint32_t)low; }

static inline uint64_t looked_up(uint64_t a, uint64_t b, uint64_t c, uint64_t table) {
    uint64_t result = 0;
    for (int row = 0; row < 8; row++)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

/* prmt. A mode such as .f4e is given as four selectors, of which the low two bits of `selector` pick one. */
static inline uint64_t permuted(uint64_t bytes, uint64_t selector, uint64_t named_mode) {
    uint64_t result = 0;
    if (named_mode) selector = named_mode >> (selector & 3) * 16;
    for (int at = 0; at < 32; at += 8, selector >>= 4) {
        uint64_t byte = bytes >> (selector & 7) * 8 & 0xFF;
        result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << at;
    }
    return result;
}

HOT_LANEWISE(bitwise_and, 2, , a& b)
HOT_LANEWISE(bitwise_or, 2, , a | b)
HOT_LANEWISE(bitwise_xor, 2, , a ^ b)
LANEWISE(bitwise_not, 1, , ~a)
TYPED(is_zero, 1, !(a & type.mask))
LANEWISE(truth_table, 4, , looked_up(a, b, c, e))
HOT_LANEWISE(shift_left, 2, , shifted_left(a, (uint32_t)b))
HOT_TYPED(shift_right, 2, shifted_right(a, (uint32_t)b, type))
LANEWISE(funnel_left, 3, , joined(a, b) << limited(c, MODE) >> 32)
LANEWISE(funnel_right, 3, , joined(a, b) >> limited(c, MODE))
TYPED(count_ones, 1, popcount(a& type.mask))
TYPED(count_leading_zeros, 1, type.bits - bit_length(a & type.mask))
TYPED(reverse, 1, reversed(a, type.bits))
TYPED(find_top_bit, 1, top_bit(a, type, MODE))
LANEWISE(find_nth, 3, , nth_set_bit((uint32_t)a, (uint32_t)b, (int32_t)c))
TYPED(extract, 3, extracted(a, FIELD(b), FIELD(c), type))
TYPED(insert, 4, inserted(a, b, FIELD(c), FIELD(e)))
/* The position and the length are constants, and the field lies within 64 bits. */
HOT_LANEWISE(deposit, 2, uint64_t at = OPERAND(3)[0];
             uint64_t place = low_bits(OPERAND(4)[0]) << at, (b & ~place) | (a << at & place))
TYPED(extend, 2, extracted(a, 0, limited(b, MODE), type))
LANEWISE(make_mask, 2, , low_bits(limited(b, MODE)) << limited(a, MODE))
HOT_LANEWISE(permute, 3, , permuted(joined(a, b), c, MODE))

/* One half of the product of two polynomials over GF(2). */
static uint64_t carryless_product(uint64_t a, uint64_t b, bool high) {
    uint64_t half = 0;
    for (int bit = high; bit < 64; bit++)
        if (b >> bit & 1) half ^= high ? a >> (64 - bit) : a << bit;
    return half;
}

LANEWISE(carryless_mad, 3, , carryless_product(a, b, op->immediates[0]) ^ c)

const OpKind ricci_bit_ops[] = {
    {"and", bitwise_and},
    {"or", bitwise_or},
    {"xor", bitwise_xor},
    {"not", bitwise_not},
    {"cnot", is_zero},
    {"lop3", truth_table},
    {"shl", shift_left},
    {"shr", shift_right},
    {"shf.l", funnel_left},
    {"shf.r", funnel_right},
    {"popc", count_ones},
    {"clz", count_leading_zeros},
    {"brev", reverse},
    {"bfind", find_top_bit},
    {"fns", find_nth},
    {"bfe", extract},
    {"bfi", insert},
    {"deposit", deposit},
    {"szext", extend},
    {"bmsk", make_mask},
    {"prmt", permute},
    {"clmad", carryless_mad},
    {NULL},
};
