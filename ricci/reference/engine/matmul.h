/* A warp's matrix product, D = A * B + C, and how its matrices are spread over registers. */
#ifndef RICCI_MATMUL_H
#define RICCI_MATMUL_H

#include "formats.h"

enum { MAX_A_ELEMENTS = 1024, MAX_B_ELEMENTS = 256 * 32, MAX_C_ELEMENTS = 16 * 256 };

/* The structs of int64_t below are laid over an operation's immediates. */

/* A matrix in registers. Each bit of a lane's number, and of an element's index in the lane, adds a stride to the
 * element's position in row-major order. B is held transposed, so that its rows run along K too. */
typedef struct {
    int64_t bits, format, is_signed, registers;
    int64_t lane_strides[LANE_BITS], index_strides[INDEX_BITS];
} Fragment;

typedef struct {
    int64_t m, n, k, accumulation;
    int64_t k_block; /* how many products along K are added in one step */
    int64_t kept_bits, result_bits; /* fraction bits kept in each term of a step, and in its sum */
    int64_t format; /* of that sum */
    int64_t widens; /* A and B are converted to f16 first */
    int64_t adds_c_last, rounding, saturates, negates;
    int64_t rows_per_b; /* if not 0, each group of so many rows is a product of its own, with its own B */
    Fragment a, b, c, d;
} Matmul;

/* Elements as their bits. The result replaces `c`. */
struct Matrices {
    uint64_t a[MAX_A_ELEMENTS], b[MAX_B_ELEMENTS], c[MAX_C_ELEMENTS];
    double a_values[MAX_A_ELEMENTS], b_values[MAX_B_ELEMENTS];
    int32_t a_exponents[MAX_A_ELEMENTS], b_exponents[MAX_B_ELEMENTS];
};

/* NULL, with the worker stopped, if there is no memory. */
Matrices* ricci_matrices(Warp* warp, const Op* op);
void ricci_from_registers(const Warp* warp, const int64_t* slots, const Fragment* fragment, uint64_t* matrix);
/* `tag` goes above the 32 bits of each register. */
void ricci_to_registers(Warp* warp, const int64_t* slots, const Fragment* fragment, const uint64_t* matrix,
                        uint64_t tag);
void ricci_multiply(Worker* worker, const Matmul* matmul);

static inline int64_t elements_per_register(const Fragment* fragment) {
    return fragment->bits < 32 ? 32 / fragment->bits : 1;
}

static inline int64_t sum_of_strides(const int64_t* strides, uint32_t number) {
    int64_t sum = 0;
    EACH(bit, number) sum += strides[bit];
    return sum;
}

#endif
