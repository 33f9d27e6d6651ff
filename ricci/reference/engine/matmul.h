/* A warp's matrix product, D = A * B + C, and how its matrices are spread over registers. */
#ifndef RICCI_MATMUL_H
#define RICCI_MATMUL_H

#include "access.h"
#include "formats.h"

enum { MAX_A_ELEMENTS = 1024, MAX_B_ELEMENTS = 256 * 64, MAX_C_ELEMENTS = 16 * 256, MAX_SPARSE_K = 64 };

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
    /* If A is sparse, `k` counts the elements that it keeps, B is twice as long, and the last operand is the metadata.
     */
    int64_t sparsity, selector;
    Fragment a, b, c, d;
} Matmul;

/* The immediates of `wmma.load` or `wmma.store`, after those of an access. A line is a row or a column, whichever is
 * dense. */
typedef struct {
    int64_t writes, line_length;
    int64_t alignment; /* of each line: the GPU moves this many bytes at once */
    int64_t stride_shift; /* turns a stride in elements smaller than a byte into bytes */
    Fragment fragment;
} Placement;

typedef struct {
    int64_t transposes_a, transposes_b;
    Matmul matmul; /* whose `a` has no registers if A is in shared memory */
} WgmmaImmediates;

enum { WGMMA_USES_D = 3 }; /* the operand that says whether to add to the accumulator */

/* Elements as their bits. The result replaces `c`. */
struct Matrices {
    uint64_t a[MAX_A_ELEMENTS], b[MAX_B_ELEMENTS], c[MAX_C_ELEMENTS];
    double a_values[MAX_A_ELEMENTS], b_values[MAX_B_ELEMENTS];
    int32_t a_exponents[MAX_A_ELEMENTS], b_exponents[MAX_B_ELEMENTS];
    uint8_t left[MAX_C_ELEMENTS / 8]; /* a bit for each element of `c` that ricci_add_aligned_sums did not do */
    uint8_t positions[MAX_A_ELEMENTS]; /* along K, of a sparse A's elements */
};

/* NULL, with the worker stopped, if there is no memory. */
Matrices* ricci_matrices(Warp* warp, const Op* op);
void ricci_from_registers(const Warp* warp, const int64_t* slots, const Fragment* fragment, uint64_t* matrix);
/* `tag` goes above the 32 bits of each register. */
void ricci_to_registers(Warp* warp, const int64_t* slots, const Fragment* fragment, const uint64_t* matrix,
                        uint64_t tag);
/* Fills in `positions`. Like a handler, it returns false to stop the worker. */
bool ricci_read_metadata(Warp* warp, const Op* op, const Matmul* matmul, Matrices* matrices);
void ricci_multiply(Worker* worker, const Matmul* matmul);
/* Returns whether it did every element. */
bool ricci_add_aligned_sums(const Matmul* matmul, Matrices* matrices);

/* The format that decides the exponents of A or B. */
static inline Format format_seen(const Matmul* matmul, const Fragment* fragment) {
    return matmul->widens ? FORMAT_F16 : (Format)fragment->format;
}

static inline int64_t length_of_b(const Matmul* matmul) { return matmul->sparsity ? 2 * matmul->k : matmul->k; }

static inline int64_t elements_per_register(const Fragment* fragment) {
    return fragment->bits < 32 ? 32 / fragment->bits : 1;
}

static inline int64_t sum_of_strides(const int64_t* strides, uint32_t number) {
    int64_t sum = 0;
    EACH(bit, number) sum += strides[bit];
    return sum;
}

static inline void find_lane_parts(const Fragment* fragment, int64_t* parts) {
    parts[0] = 0;
    for (int bit = 0; bit < LANE_BITS; bit++)
        for (int lane = 0; lane < 1 << bit; lane++)
            parts[lane + (1 << bit)] = parts[lane] + fragment->lane_strides[bit];
}

/* Runs the body for each element, with its register's `lanes`, its `lane`, its `shift` there and its `position`. */
#define EACH_ELEMENT(warp, slots, fragment, ...)                                                 \
    do {                                                                                         \
        int64_t per_register = elements_per_register(fragment), lane_parts[WARP_SIZE];           \
        int index_bits = lowest_bit((uint32_t)per_register);                                     \
        find_lane_parts(fragment, lane_parts);                                                   \
        /* Backwards, since a GPU reads only the first copy of an element that is held twice. */ \
        for (int64_t index = (fragment)->registers * per_register - 1; index >= 0; index--) {    \
            uint64_t* lanes = slot(warp, (slots)[index >> index_bits]);                          \
            int64_t shift = (index & (per_register - 1)) * (fragment)->bits;                     \
            int64_t index_part = sum_of_strides((fragment)->index_strides, (uint32_t)index);     \
            for (uint32_t lane = 0; lane < WARP_SIZE; lane++) {                                  \
                int64_t position = lane_parts[lane] + index_part;                                \
                __VA_ARGS__;                                                                     \
            }                                                                                    \
        }                                                                                        \
    } while (0)

typedef struct {
    int64_t index, shift; /* of a register among the fragment's, and of an element in it */
} ElementPlace;

/* The element that `wmma.load` or `wmma.store` moves in its access of this number. */
static inline ElementPlace moved_element(const Op* op, uint32_t access) {
    const Fragment* fragment = &((const Placement*)(op->immediates + FIRST_OTHER_IMMEDIATE))->fragment;
    int64_t per_register = elements_per_register(fragment);
    int64_t index = fragment->registers * per_register - 1 - access / WARP_SIZE;
    return (ElementPlace){index / per_register, index % per_register * fragment->bits};
}

static inline const Matmul* matmul_of(const Op* op, bool is_wgmma) {
    return is_wgmma ? &((const WgmmaImmediates*)op->immediates)->matmul : (const Matmul*)op->immediates;
}

typedef struct {
    bool is_a;
    int64_t row; /* the first that it has a part of */
    int64_t row_bytes; /* how much it has of each row; 0 if it lies within one */
} WgmmaChunk;

/* The 16 bytes that `wgmma` reads in its access of this number. */
static inline WgmmaChunk wgmma_chunk(const Op* op, int64_t access) {
    const WgmmaImmediates* immediates = (const WgmmaImmediates*)op->immediates;
    const Matmul* matmul = &immediates->matmul;
    int64_t size = matmul->b.bits / 8, per_chunk = 16 / size;
    int64_t in_a = matmul->a.registers ? 0 : matmul->m * matmul->k / per_chunk;
    bool is_a = access < in_a;
    int64_t length = is_a ? matmul->k : length_of_b(matmul);
    if (!is_a) access -= in_a;
    if (is_a ? immediates->transposes_a : immediates->transposes_b)
        return (WgmmaChunk){is_a, access / length * per_chunk, size};
    return (WgmmaChunk){is_a, access * per_chunk / length, 0};
}

enum { MATRIX_SIDE = 8 };

/* For `ldmatrix` and `stmatrix`: twice the lane that holds an element, plus 1 if it is in the register's upper half. */
static inline uint32_t matrix_half(const Op* op, uint32_t row, uint32_t column) {
    return op->immediates[FIRST_OTHER_IMMEDIATE] ? column * MATRIX_SIDE + row : row * MATRIX_SIDE + column;
}

#endif
