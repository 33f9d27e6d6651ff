/* The usual float product of a tensor core, eight columns at a time. matmul.c has the definition, which this matches.
 *
 * Operands have at most 11 significant bits, so their products are exact in single precision while the exponents are
 * moderate. Elements with an extreme exponent, an infinity or a NaN among their terms are left to the definition. */
#include "matmul.h"

enum { WIDTH = 8, MAX_EXPONENT = 50, MAX_SUM_EXPONENT = 2 * MAX_EXPONENT, OF_ZERO = -1000, MAX_K = 64 };

typedef struct {
    float value;
    int32_t exponent, is_extreme;
} Operand;

/* The exponent of a number in `seen_as`, where a subnormal one is not normalized. */
static inline Operand operand_of(uint32_t single, Format seen_as) {
    int32_t exponent = (int32_t)(single >> 23 & 0xFF) - 127, lowest = 1 - bias(seen_as);
    int32_t is_zero = !(single << 1),
            is_extreme = (1 - is_zero) & ((exponent < -MAX_EXPONENT) | (exponent > MAX_EXPONENT));
    exponent = exponent < lowest ? lowest : exponent;
    return (Operand){to_float(single & (uint32_t)(is_extreme - 1)), is_zero | is_extreme ? OF_ZERO : exponent,
                     is_extreme};
}

#define TO_SINGLES(value) \
    for (int64_t at = 0; at < count; at++) singles[at] = (value)

static inline void to_singles(const uint64_t* restrict bits, int64_t count, int64_t format,
                              uint32_t* restrict singles) {
    switch (format) {
        case FORMAT_F16: TO_SINGLES(single_of_small((uint32_t)bits[at], FORMAT_F16)); break;
        case FORMAT_E4M3: TO_SINGLES(single_of_small((uint32_t)bits[at], FORMAT_E4M3)); break;
        case FORMAT_E5M2: TO_SINGLES(single_of_small((uint32_t)bits[at], FORMAT_E5M2)); break;
        case FORMAT_BF16: TO_SINGLES((uint32_t)bits[at] << 16); break;
        case FORMAT_TF32: TO_SINGLES((uint32_t)bits[at] >> 13 << 13); break;
        default: TO_SINGLES((uint32_t)bits[at]);
    }
}

/* Returns whether any is extreme. */
static inline bool decode(const uint32_t* restrict singles, int64_t count, uint32_t sign, Format seen_as,
                          float* restrict values, int32_t* restrict exponents) {
    int32_t any = 0;
    for (int64_t at = 0; at < count; at++) {
        Operand operand = operand_of(singles[at] ^ sign, seen_as);
        values[at] = operand.value, exponents[at] = operand.exponent, any |= operand.is_extreme;
    }
    return any;
}

static inline bool has_extreme(const uint32_t* singles, int64_t count, int64_t stride) {
    bool any = false;
    for (int64_t at = 0; at < count; at++) any |= operand_of(singles[at * stride], FORMAT_F32).is_extreme;
    return any;
}

typedef struct {
    uint32_t singles[MAX_K * WIDTH];
    float values[MAX_K * WIDTH];
    int32_t exponents[MAX_K * WIDTH];
} Columns;

/* Adds `count` products to each of a row's sums. Sets `is_left` for those that it cannot do. */
static inline void add_block(const Matmul* matmul, int64_t count, const float* a, const int32_t* a_exponents,
                             const float* b, const int32_t* b_exponents, uint32_t* restrict sums,
                             int32_t* restrict is_left) {
    int32_t top[WIDTH], even[WIDTH] = {0}, odd[WIDTH] = {0}, kept_bits = (int32_t)matmul->kept_bits;
    int32_t lowest = matmul->format == FORMAT_F16 ? 1 - bias(FORMAT_F16) : -MAX_SUM_EXPONENT;
    float scale[WIDTH];
    ROLLED
    for (int at = 0; at < WIDTH; at++) {
        int32_t exponent = (int32_t)(sums[at] >> 23 & 0xFF) - 127, is_zero = !(sums[at] << 1);
        int32_t is_extreme = (1 - is_zero) & ((exponent < -MAX_SUM_EXPONENT) | (exponent > MAX_SUM_EXPONENT));
        is_left[at] |= is_extreme, sums[at] &= (uint32_t)(is_extreme - 1);
        top[at] = is_zero | is_extreme ? -MAX_SUM_EXPONENT : exponent < lowest ? lowest : exponent;
    }
    for (int64_t k = 0; k < count; k++) {
        ROLLED
        for (int at = 0; at < WIDTH; at++) {
            int32_t exponent = a_exponents[k] + b_exponents[k * WIDTH + at];
            top[at] = exponent > top[at] ? exponent : top[at];
        }
    }
    ROLLED
    for (int at = 0; at < WIDTH; at++) scale[at] = to_float((uint32_t)(127 + kept_bits - top[at]) << 23);
    /* Each term is below 2^(kept_bits + 2), so half of them fit in 32 bits. */
    for (int64_t k = 0; k < count; k += 2) {
        ROLLED
        for (int at = 0; at < WIDTH; at++) {
            even[at] += (int32_t)(a[k] * b[k * WIDTH + at] * scale[at]);
            odd[at] += (int32_t)(a[k + 1] * b[(k + 1) * WIDTH + at] * scale[at]);
        }
    }
    double exact[WIDTH];
    ROLLED
    for (int at = 0; at < WIDTH; at++) {
        float unit = to_float((uint32_t)(127 - kept_bits + top[at]) << 23);
        exact[at] = ((double)(even[at] + (int32_t)(to_float(sums[at]) * scale[at])) + odd[at]) * unit;
    }
    uint64_t kept = ~low_bits(52 - matmul->result_bits);
    if (matmul->format == FORMAT_F32) {
        ROLLED
        for (int at = 0; at < WIDTH; at++)
            sums[at] = (uint32_t)bits_of_float((float)to_double(bits_of_double(exact[at]) & kept));
        return;
    }
    for (int at = 0; at < WIDTH; at++) {
        uint32_t half = (uint32_t)narrowed(exact[at], FORMAT_F16, ROUNDING_RN);
        sums[at] = magnitude(half, FORMAT_F16) ? single_of_small(half, FORMAT_F16) : 0;
    }
}

/* Eight columns of one row. Returns a bit for each that is left as it was. */
static inline uint32_t multiply_row(const Matmul* matmul, const float* a, const int32_t* a_exponents, const Columns* b,
                                    uint32_t skipped, uint64_t* c) {
    uint32_t sums[WIDTH] = {0};
    int32_t is_left[WIDTH] = {0}, any = 0;
    Format id = (Format)matmul->format;
    if (!matmul->adds_c_last) to_singles(c, WIDTH, id, sums);
    if (matmul->k == 16 && matmul->k_block == 16) {
        add_block(matmul, 16, a, a_exponents, b->values, b->exponents, sums, is_left);
    } else {
        for (int64_t k = 0; k < matmul->k; k += matmul->k_block)
            add_block(matmul, matmul->k_block, a + k, a_exponents + k, b->values + k * WIDTH, b->exponents + k * WIDTH,
                      sums, is_left);
    }
    ROLLED
    for (int at = 0; at < WIDTH; at++) any |= is_left[at];
    if (!any && !skipped && id == FORMAT_F32 && !matmul->adds_c_last) {
        ROLLED
        for (int at = 0; at < WIDTH; at++) c[at] = sums[at];
        return 0;
    }
    for (int at = 0; at < WIDTH; at++) {
        if ((skipped |= (uint32_t)is_left[at] << at) >> at & 1) continue;
        double sum = to_float(sums[at]);
        c[at] = narrowed(matmul->adds_c_last ? odd_fma(sum, 1, widened(c[at], id)) : sum, id, ROUNDING_RN);
    }
    return skipped;
}

VECTORIZED(bool, multiply, (const Matmul* matmul, Matrices* matrices), (matmul, matrices)) {
    int64_t m = matmul->m, n = matmul->n, k = matmul->k;
    uint32_t singles[MAX_A_ELEMENTS], extreme_rows = 0, any = 0;
    float a[MAX_A_ELEMENTS];
    int32_t a_exponents[MAX_A_ELEMENTS];
    Columns b;
    to_singles(matrices->a, m * k, matmul->a.format, singles);
    if (decode(singles, m * k, matmul->negates ? 1u << 31 : 0, format_seen(matmul, &matmul->a), a, a_exponents))
        for (int64_t row = 0; row < m; row++) extreme_rows |= (uint32_t)has_extreme(singles + row * k, k, 1) << row;
    for (int64_t first = 0; first < n; first += WIDTH) {
        uint32_t extreme_columns = 0;
        to_singles(matrices->b + first * k, WIDTH * k, matmul->b.format, singles);
        for (int64_t along = 0; along < k; along++)
            for (int at = 0; at < WIDTH; at++) b.singles[along * WIDTH + at] = singles[at * k + along];
        if (decode(b.singles, WIDTH * k, 0, format_seen(matmul, &matmul->b), b.values, b.exponents))
            for (int at = 0; at < WIDTH; at++) extreme_columns |= (uint32_t)has_extreme(b.singles + at, k, WIDTH) << at;
        for (int64_t row = 0; row < m; row++) {
            uint32_t skipped = extreme_rows >> row & 1 ? (uint32_t)low_bits(WIDTH) : extreme_columns;
            skipped =
                multiply_row(matmul, a + row * k, a_exponents + row * k, &b, skipped, matrices->c + row * n + first);
            matrices->left[(row * n + first) / WIDTH] = (uint8_t)skipped, any |= skipped;
        }
    }
    return !any;
}

bool ricci_add_aligned_sums(const Matmul* matmul, Matrices* matrices) {
    if (matmul->accumulation == ACCUMULATION_ALIGNED_SUM && !matmul->sparsity && matmul->c.format == matmul->format &&
        matmul->d.format == matmul->format)
        return multiply(matmul, matrices);
    memset(matrices->left, 0xFF, matmul->m * matmul->n / 8);
    return false;
}
