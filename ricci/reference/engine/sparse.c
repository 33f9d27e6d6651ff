/* The metadata of a sparse product, which says where along K each element of the compressed A belongs. */
#include "matmul.h"

enum { ROWS = 16, HALF_ROWS = 8, QUAD = 4 };

/* Four bits place one chunk's elements: two of its four, two pairs of its eight if they have 4 bits, or one of its two
 * if they have 32. So they always give two of the chunk's quarters. */
static uint64_t chunk_code(const uint64_t* lanes, const Matmul* matmul, int64_t row, int64_t chunk, int64_t chunks) {
    int64_t is_lower = row / HALF_ROWS, first = row % HALF_ROWS * QUAD + matmul->selector * chunks / QUAD;
    /* With wide elements a lane has four chunks of both of its rows, and with narrow ones eight of one row. */
    if (matmul->a.bits >= 16) return lanes[first + chunk / 4] >> (16 * is_lower + chunk % 4 * 4) & 15;
    return lanes[first + chunk / 8 * 2 + is_lower] >> chunk % 8 * 4 & 15;
}

bool ricci_read_metadata(Warp* warp, const Op* op, const Matmul* matmul, Matrices* matrices) {
    const uint64_t* lanes = OPERAND(op->slot_count - 1);
    int64_t kept = matmul->a.bits == 32 ? 1 : matmul->a.bits == 4 ? 4 : 2, chunks = matmul->k / kept;
    for (int64_t row = 0; row < ROWS; row++)
        for (int64_t chunk = 0; chunk < chunks; chunk++) {
            uint64_t code = chunk_code(lanes, matmul, row, chunk, chunks), quarters[] = {code & 3, code >> 2};
            if (kept == 1 && code != 0x4 && code != 0xE)
                return report_misuse(warp, op, row % HALF_ROWS * QUAD,
                                     "the metadata of tf32 is 0x4 or 0xE for each pair.");
            if (quarters[0] == quarters[1] || (matmul->sparsity == SPARSITY_ORDERED && quarters[0] > quarters[1]))
                return report_misuse(warp, op, row % HALF_ROWS * QUAD,
                                     "the metadata repeats an index, or must be ordered and is not. Use 0x4, 0x8, "
                                     "0x9, 0xC, 0xD or 0xE for each chunk, and check the selector.");
            /* A widened A has the low halves of its registers first, which are the even chunks. */
            int64_t place = matmul->widens ? chunk % 2 * chunks / 2 + chunk / 2 : chunk;
            for (int64_t at = 0; at < kept; at++)
                matrices->positions[row * matmul->k + place * kept + at] =
                    2 * kept * chunk + quarters[2 * at / kept] * kept / 2 + (kept == 4 ? at % 2 : 0);
        }
    return true;
}
