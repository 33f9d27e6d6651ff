/* A warp's matrix product, D = A * B + C, and how its matrices are spread over registers. */
#ifndef RICCI_PRODUCTS_H
#define RICCI_PRODUCTS_H

#include "formats.h"

enum { LANE_BITS = 5, INDEX_BITS = 7, MOST_IN_A = 1024, MOST_IN_B = 256 * 32, MOST_IN_C = 16 * 256 };

/* The structs of int64_t below are laid over an operation's facts. */

/* A matrix in registers. Each bit of a lane's number, and of an element's index in the lane, adds a step to the
 * element's position in row-major order. B is held transposed, so that its rows run along K too. */
typedef struct {
    int64_t bits, format, is_signed, registers;
    int64_t lane_steps[LANE_BITS], index_steps[INDEX_BITS];
} Fragment;

typedef enum { ALIGNED_SUM, FUSED_CHAIN, INTEGER_SUM, COUNT_AND, COUNT_XOR } Method;

typedef struct {
    int64_t m, n, k, method;
    int64_t block; /* the products that are added at once */
    int64_t kept_bits, result_bits; /* of the fractions of a block's terms, and of its sum */
    int64_t format; /* of that sum */
    int64_t widens; /* the factors become f16 first */
    int64_t adds_c_last, rounding, saturates, negates;
    int64_t rows_per_b; /* if not 0, each group of so many rows is a product of its own, with its own B */
    Fragment a, b, c, d;
} Product;

#define FACTS_IN(Struct) (sizeof(Struct) / sizeof(int64_t))

/* Elements as their bits. The result replaces `c`. */
struct Matrices {
    uint64_t a[MOST_IN_A], b[MOST_IN_B], c[MOST_IN_C];
    double a_values[MOST_IN_A], b_values[MOST_IN_B];
    int32_t a_exponents[MOST_IN_A], b_exponents[MOST_IN_B];
};

/* NULL, with the machine stopped, if there is no memory. */
Matrices* ricci_matrices(Warp* warp, const Op* op);
void ricci_from_registers(const Warp* warp, const int64_t* slots, const Fragment* fragment, uint64_t* matrix);
/* `tag` goes above the 32 bits of each register. */
void ricci_to_registers(Warp* warp, const int64_t* slots, const Fragment* fragment, const uint64_t* matrix,
                        uint64_t tag);
void ricci_multiply(Launch* launch, const Product* product);

static inline int64_t elements_per_register(const Fragment* fragment) {
    return fragment->bits < 32 ? 32 / fragment->bits : 1;
}

static inline int64_t sum_of_steps(const int64_t* steps, uint32_t number) {
    int64_t sum = 0;
    EACH(bit, number) sum += steps[bit];
    return sum;
}

#endif
