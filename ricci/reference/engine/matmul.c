/* The arithmetic of an H100's tensor cores. */
#include "matmul.h"

#include <fenv.h>

enum { NO_EXPONENT = -10000 }; /* the exponent of zero, so low that it never decides the alignment */

static double value_of(uint64_t bits, Format id) { return widened(id == FORMAT_TF32 ? bits >> 13 : bits, id); }

/* The exponent as it is encoded: a subnormal number is not normalized. */
static int32_t exponent_of(uint64_t bits, Format id) {
    uint64_t size = magnitude(id == FORMAT_TF32 ? bits >> 13 : bits, id);
    int32_t field = (int32_t)(size >> FORMATS[id].fraction_bits);
    return size ? (field ? field : 1) - bias(id) : NO_EXPONENT;
}

static double power_of_two(int exponent) { return to_double((uint64_t)(exponent + 1023) << 52); }

typedef struct {
    const double *a, *b;
    const int32_t *a_exponents, *b_exponents;
} Terms;

/* Products are exact. They and `c` are aligned to the largest exponent, cut off there, and added without error. */
static uint64_t add_block(const Matmul* matmul, Terms terms, int64_t first, uint64_t c) {
    Format id = (Format)matmul->format;
    double c_value = widened(c, id), plain = c_value;
    int32_t top = exponent_of(c, id);
    for (int64_t k = first; k < first + matmul->k_block; k++) {
        int32_t exponent = terms.a_exponents[k] + terms.b_exponents[k];
        top = exponent > top ? exponent : top;
        plain += terms.a[k] * terms.b[k];
    }
    if (!isfinite(plain)) return narrowed(plain, id, ROUNDING_RN);
    if (top < NO_EXPONENT / 2) return 0;
    int unit = top - (int)matmul->kept_bits;
    double scale = power_of_two(-unit);
    int64_t sum = (int32_t)(c_value * scale);
    for (int64_t k = first; k < first + matmul->k_block; k++) sum += (int32_t)(terms.a[k] * terms.b[k] * scale);
    uint64_t size = sum < 0 ? -sum : sum;
    if (id == FORMAT_F16) return rounded(sum < 0, size, unit, id, ROUNDING_RN);
    if (size && unit + bit_length(size) > bias(id) + 1)
        return narrowed(sum < 0 ? -INFINITY : INFINITY, id, ROUNDING_RZ);
    return rounded(sum < 0, size, unit, id, ROUNDING_RZ) & ~low_bits(FORMATS[id].fraction_bits - matmul->result_bits);
}

static uint64_t converted(uint64_t bits, int64_t from, int64_t to) {
    return from == to ? bits : narrowed(widened(bits, (Format)from), (Format)to, ROUNDING_RN);
}

static uint64_t float_element(const Matmul* matmul, Terms terms, uint64_t c) {
    Format id = (Format)matmul->format;
    c = converted(c, matmul->c.format, id);
    uint64_t sum = matmul->adds_c_last ? 0 : c;
    if (matmul->accumulation == ACCUMULATION_ALIGNED_SUM) {
        for (int64_t k = 0; k < matmul->k; k += matmul->k_block) {
            sum = add_block(matmul, terms, k, sum);
            if (!magnitude(sum, id)) sum = 0; /* a sum of zero is always +0 */
        }
    } else {
        for (int64_t k = 0; k < matmul->k;) {
            float chain = matmul->k_block == matmul->k ? 0.0f : -0.0f;
            for (int64_t end = k + matmul->k_block; k < end; k++)
                chain = fmaf((float)terms.a[k], (float)terms.b[k], chain);
            sum = single_result(to_float(sum) + chain);
        }
    }
    if (matmul->adds_c_last) sum = narrowed(odd_fma(widened(sum, id), 1, widened(c, id)), id, ROUNDING_RN);
    return converted(sum, id, matmul->d.format);
}

static uint64_t double_element(const Matmul* matmul, const uint64_t* a, const uint64_t* b, uint64_t c) {
    for (int64_t k = 0; k < matmul->k; k++)
        c = double_result(fma(to_double(a[k]), to_double(b[k]), to_double(c)), a[k], b[k], c);
    return c;
}

static uint64_t integer_element(const Matmul* matmul, const uint64_t* a, const uint64_t* b, uint64_t c) {
    Integer a_type = integer_type((int64_t[]){matmul->a.bits, matmul->a.is_signed});
    Integer b_type = integer_type((int64_t[]){matmul->b.bits, matmul->b.is_signed});
    int64_t sum = (int32_t)c;
    for (int64_t k = 0; k < matmul->k; k++) {
        if (matmul->accumulation == ACCUMULATION_INTEGER_SUM)
            sum += (int64_t)extended(a[k], a_type) * (int64_t)extended(b[k], b_type);
        else sum += popcount(matmul->accumulation == ACCUMULATION_POPC_AND ? a[k] & b[k] : a[k] ^ b[k]);
    }
    return matmul->saturates ? clamped(sum, INT32_MIN, INT32_MAX) : sum;
}

static void decode(const Matmul* matmul, const uint64_t* bits, int64_t count, const Fragment* fragment, double sign,
                   double* values, int32_t* exponents) {
    int64_t format = fragment->format, seen_as = format_seen(matmul, fragment);
    for (int64_t at = 0; at < count; at++) {
        values[at] = sign * value_of(bits[at], (Format)format);
        exponents[at] = exponent_of(converted(bits[at], format, seen_as), (Format)seen_as);
    }
}

void ricci_multiply(Worker* worker, const Matmul* matmul) {
    static const int host_rounding[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    Matrices* matrices = worker->matrices;
    int64_t m = matmul->m, n = matmul->n, k = matmul->k, per_b = matmul->rows_per_b ? matmul->rows_per_b : m;
    bool is_integer = matmul->format == NOT_A_FLOAT, is_double = matmul->format == FORMAT_F64;
    worker->steps += m * n * k / 256;
    if (ricci_add_aligned_sums(matmul, matrices)) return;
    if (!is_integer && !is_double) {
        decode(matmul, matrices->a, m * k, &matmul->a, matmul->negates ? -1 : 1, matrices->a_values,
               matrices->a_exponents);
        decode(matmul, matrices->b, m / per_b * n * length_of_b(matmul), &matmul->b, 1, matrices->b_values,
               matrices->b_exponents);
    }
    /* The elements of a column of B that meet those which a sparse A keeps. */
    uint64_t chosen_bits[MAX_SPARSE_K];
    double chosen_values[MAX_SPARSE_K];
    int32_t chosen_exponents[MAX_SPARSE_K];
    /* Called through a volatile pointer, so that no arithmetic moves past a change of mode. */
    uint64_t (*volatile in_doubles)(const Matmul*, const uint64_t*, const uint64_t*, uint64_t) = double_element;
    if (is_double) fesetround(host_rounding[matmul->rounding]);
    for (int64_t row = 0; row < m; row++)
        for (int64_t column = 0; column < n; column++) {
            if (!(matrices->left[(row * n + column) / 8] >> column % 8 & 1)) continue;
            int64_t a = row * k, b = (row / per_b * n + column) * length_of_b(matmul);
            Terms terms = {matrices->a_values + a, matrices->b_values + b, matrices->a_exponents + a,
                           matrices->b_exponents + b};
            const uint64_t* b_bits = matrices->b + b;
            if (matmul->sparsity) {
                for (int64_t at = 0; at < k; at++) {
                    int64_t from = b + matrices->positions[a + at];
                    chosen_bits[at] = matrices->b[from], chosen_values[at] = matrices->b_values[from];
                    chosen_exponents[at] = matrices->b_exponents[from];
                }
                b_bits = chosen_bits, terms.b = chosen_values, terms.b_exponents = chosen_exponents;
            }
            uint64_t* c = &matrices->c[row * n + column];
            *c = is_integer  ? integer_element(matmul, matrices->a + a, b_bits, *c)
                 : is_double ? in_doubles(matmul, matrices->a + a, b_bits, *c)
                             : float_element(matmul, terms, *c);
        }
    if (is_double) fesetround(FE_TONEAREST);
}
