/* 8x8 matrices of 16-bit values, spread over a warp: each lane holds two neighbours in a row.
 *
 * Operands: members, the address of a row, a register for each matrix. Immediates: those of an access; whether to
 * transpose.
 */
#include <string.h>

#include "access.h"

enum { SIDE = 8, TRANSPOSE = FIRST_OTHER_IMMEDIATE };

typedef uint16_t Matrix[SIDE][SIDE];

static uint16_t* element(Matrix matrix, int lane, int half, bool transpose) {
    int row = lane / 4, column = lane % 4 * 2 + half;
    return transpose ? &matrix[column][row] : &matrix[row][column];
}

static void to_lanes(uint64_t* lanes, Matrix matrix, bool transpose) {
    for (int lane = 0; lane < WARP_SIZE; lane++)
        lanes[lane] = *element(matrix, lane, 0, transpose) | (uint32_t)*element(matrix, lane, 1, transpose) << 16;
}

static void from_lanes(Matrix matrix, const uint64_t* lanes, bool transpose) {
    for (int lane = 0; lane < WARP_SIZE; lane++)
        for (int half = 0; half < 2; half++)
            *element(matrix, lane, half, transpose) = (uint16_t)(lanes[lane] >> 16 * half);
}

static bool move_matrices(Warp* warp, bool store) {
    const Op* op = waited_at(warp, 0);
    int count = (int)op->slot_count - 2;
    uint8_t* rows[WARP_SIZE];
    Access access = access_of(warp, op, sizeof(uint16_t), store ? ACCESS_KIND_STORE : ACCESS_KIND_LOAD);
    if (!ricci_locate_lanes(&access, OPERAND(1), (uint32_t)low_bits(count * SIDE), rows)) return false;
    for (int index = 0; index < count; index++) {
        Matrix matrix;
        if (store) from_lanes(matrix, OPERAND(2 + index), op->immediates[TRANSPOSE]);
        for (int row = 0; row < SIDE; row++) {
            uint8_t* host = rows[index * SIDE + row];
            memcpy(store ? host : (uint8_t*)matrix[row], store ? (uint8_t*)matrix[row] : host, sizeof(matrix[row]));
        }
        if (!store) to_lanes(OPERAND(2 + index), matrix, op->immediates[TRANSPOSE]);
    }
    warp->worker->changes += store;
    return true;
}

COLLECTIVE(load_matrices) { return move_matrices(warp, false); }
COLLECTIVE(store_matrices) { return move_matrices(warp, true); }

/* Operands: members, result, source. */
COLLECTIVE(transpose_matrix) {
    const Op* op = waited_at(warp, 0);
    Matrix matrix;
    from_lanes(matrix, OPERAND(2), false);
    to_lanes(OPERAND(1), matrix, true);
    return true;
}

const OpKind ricci_matrix_move_ops[] = {
    {"ldmatrix", ricci_wait_for_members, true, load_matrices, true},
    {"stmatrix", ricci_wait_for_members, true, store_matrices, true},
    {"movmatrix", ricci_wait_for_members, true, transpose_matrix, true},
    {NULL},
};
