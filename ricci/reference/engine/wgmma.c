/* `wgmma`: each of four warps multiplies 16 rows, with operands that descriptors find in shared memory.
 *
 * Compilers copy accumulators from register to register while a product is under way, so it is computed when it is
 * issued. Until it is waited for, its results carry a tag in their upper 32 bits, which makes any use but a copy an
 * error, and its operands in shared memory must not change. */
#include <stdlib.h>

#include "async_copy.h"
#include "matmul.h"
#include "watch.h"

enum { ROWS = 16, CHUNK = 16, CORE_ROWS = 8 };
enum { GROUP_BITS = 20, TAG = 0xD1A };

enum {
    A_DESCRIPTOR = 1,
    B_DESCRIPTOR,
    REGISTERS = WGMMA_USES_D + 1
}; /* operands; the registers are those of D, then of A */

struct PendingWgmma {
    PendingWgmma* next;
    const Op* op;
    uint64_t group, a_descriptor, b_descriptor, checksum;
};

/* The address of a 16-byte chunk: a part of one row, or if `transposed`, of eight rows at one k. */
static inline uint64_t chunk_address(uint64_t descriptor, bool transposed, uint64_t row, uint64_t k, uint64_t size) {
    uint64_t start = (descriptor & 0x3FFF) << 4, base_offset = descriptor >> 49 & 7;
    uint64_t leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
    uint64_t span_bits = descriptor >> 62 ? 8 - (descriptor >> 62) : 4, span = UINT64_C(1)
                                                                               << span_bits; /* of the swizzle */
    uint64_t line = transposed ? k : row, along = (transposed ? row : k) * size;
    bool swaps = transposed && span == CHUNK;
    uint64_t address = start + line % CORE_ROWS * span + line / CORE_ROWS * (swaps ? leading : stride);
    address += (along & (span - 1)) + (along >> span_bits) * (swaps ? stride : leading);
    return (address ^ (((address >> 7) - base_offset) & (span / CHUNK - 1)) << 4) & 0x3FFFF;
}

static inline void unpack_chunk(const uint8_t* host, int64_t size, int64_t stride, uint64_t* elements) {
    for (int64_t at = 0; at < CHUNK / size; at++) {
        uint64_t element = 0;
        memcpy(&element, host + at * size, size);
        elements[at * stride] = element;
    }
}

/* Folds an operand into `checksum`, and unless `matrix` is NULL, copies it there. */
static bool read_operand(Warp* warp, const Op* op, uint64_t descriptor, bool is_a, uint64_t* matrix,
                         uint64_t* checksum) {
    const WgmmaImmediates* immediates = (const WgmmaImmediates*)op->immediates;
    const Matmul* matmul = &immediates->matmul;
    bool transposed = is_a ? immediates->transposes_a : immediates->transposes_b;
    int64_t size = matmul->b.bits / 8, per_chunk = CHUNK / size, rows = is_a ? ROWS : matmul->n;
    int64_t first_row = is_a ? warp->number % WARPGROUP_WARPS * ROWS : 0,
            length = is_a ? matmul->k : length_of_b(matmul);
    Access access = {warp, op, SPACE_SHARED, CHUNK, CHUNK, ACCESS_KIND_WGMMA_READ, .is_probe = !matrix};
    uint64_t sum = *checksum;
    for (int64_t row = 0; row < rows; row += transposed ? per_chunk : 1)
        for (int64_t k = 0; k < length; k += transposed ? 1 : per_chunk) {
            uint64_t words[2];
            const uint8_t* host = locate(&access, 0, chunk_address(descriptor, transposed, first_row + row, k, size));
            if (!host) return false;
            memcpy(words, host, CHUNK);
            sum = ((sum ^ sum >> 31) + words[0] + (words[1] ^ words[1] >> 29) * UINT64_C(0x9E3779B97F4A7C15)) *
                  0x100000001B3;
            if (!matrix) continue;
            /* With constant sizes, so that each is unrolled. */
            if (size == 2) unpack_chunk(host, 2, transposed ? length : 1, matrix + row * length + k);
            else if (size == 1) unpack_chunk(host, 1, 1, matrix + row * length + k);
            else unpack_chunk(host, 4, 1, matrix + row * length + k);
        }
    *checksum = sum;
    return true;
}

static bool read_operands(Warp* warp, const PendingWgmma* pending, Matrices* matrices, uint64_t* checksum) {
    bool a_is_shared = !((const WgmmaImmediates*)pending->op->immediates)->matmul.a.registers;
    *checksum = 0;
    return (!a_is_shared ||
            read_operand(warp, pending->op, pending->a_descriptor, true, matrices ? matrices->a : NULL, checksum)) &&
           read_operand(warp, pending->op, pending->b_descriptor, false, matrices ? matrices->b : NULL, checksum);
}

/* Whether a pending copy writes to an operand. It looks only at the operand's start, because a kernel may let rows that
 * it does not need run into other buffers. */
static bool is_being_copied_over(Warp* warp, const PendingWgmma* pending) {
    uint64_t descriptors[] = {pending->b_descriptor, pending->a_descriptor};
    Access access = {warp, pending->op, SPACE_SHARED, CHUNK, CHUNK, ACCESS_KIND_WGMMA_READ, .is_probe = true};
    for (int which = 0; which < (((const WgmmaImmediates*)pending->op->immediates)->matmul.a.registers ? 1 : 2);
         which++) {
        const uint8_t* start = locate(&access, 0, chunk_address(descriptors[which], false, 0, 0, 1));
        if (start && ricci_will_write(&warp->block->incoming, start)) return true;
    }
    return false;
}

COLLECTIVE(multiply) {
    const Op* op = waited_at(warp, 0);
    const Matmul* matmul = &((const WgmmaImmediates*)op->immediates)->matmul;
    const int64_t* d = op->slots + REGISTERS;
    WgmmaQueue* queue = &warp->wgmmas;
    if ((warp->number | (WARPGROUP_WARPS - 1)) >= warp->program->warps_per_block)
        return report_misuse(warp, op, 0, "this needs a whole warpgroup of 128 threads. Use a block that has one.");
    const uint64_t *as = OPERAND(A_DESCRIPTOR), *bs = OPERAND(B_DESCRIPTOR);
    for (uint32_t lane = 1; lane < WARP_SIZE; lane++)
        if (as[lane] != as[0] || bs[lane] != bs[0])
            return report_misuse(warp, op, lane,
                                 "lanes give different descriptors. Give the whole warpgroup the same.");
    Matrices* matrices = ricci_matrices(warp, op);
    PendingWgmma* pending = matrices ? malloc(sizeof(PendingWgmma)) : NULL;
    if (!pending) return stop(warp, op, 1, REASON_NO_MEMORY);
    *pending = (PendingWgmma){NULL, op, queue->commits, as[0], bs[0]};
    *(queue->first ? queue->end : &queue->first) = pending, queue->end = &pending->next;
    warp->block->cluster->has_async_work = true, warp->worker->changes++;
    if (!read_operands(warp, pending, matrices, &pending->checksum)) return false;
    ricci_from_registers(warp, d + matmul->d.registers, &matmul->a, matrices->a);
    if (OPERAND(WGMMA_USES_D)[0] & 1) ricci_from_registers(warp, d, &matmul->d, matrices->c);
    else memset(matrices->c, 0, ROWS * matmul->n * sizeof(uint64_t));
    if (matmul->sparsity && !ricci_read_metadata(warp, op, matmul, matrices)) return false;
    ricci_multiply(warp->worker, matmul);
    uint64_t tag = (uint64_t)TAG << GROUP_BITS | (queue->commits & low_bits(GROUP_BITS));
    ricci_to_registers(warp, d, &matmul->d, matrices->c, tag);
    return true;
}

COLLECTIVE(commit) { return WATCH(warp->worker, ricci_watch_wgmma_commit(warp)), warp->wgmmas.commits++, true; }

static void drop_oldest(WgmmaQueue* queue) {
    PendingWgmma* oldest = queue->first;
    queue->first = oldest->next;
    free(oldest);
}

/* Immediate: how many of the latest groups may stay pending. */
COLLECTIVE(wait_for_groups) {
    WgmmaQueue* own = &warp->wgmmas;
    uint64_t pending = waited_at(warp, 0)->immediates[0], checksum;
    WATCH(warp->worker, ricci_watch_wgmma_wait(warp, pending));
    if (own->commits - own->completed > pending) own->completed = own->commits - pending;
    /* Once one warp has waited, the operands are free for all four. */
    for (uint32_t number = warp->number & -WARPGROUP_WARPS, end = number + WARPGROUP_WARPS; number < end; number++) {
        Warp* member = number < warp->program->warps_per_block ? &warp->block->warps[number] : warp;
        for (WgmmaQueue* queue = &member->wgmmas; queue->first && queue->first->group < own->completed;) {
            if (!read_operands(member, queue->first, NULL, &checksum)) return false;
            if (checksum != queue->first->checksum)
                return report_as(REASON_TOO_EARLY, member, queue->first->op, 0,
                                 "an operand in shared memory changed while this was under way. Wait for the copies "
                                 "into it first, and run wgmma.wait_group before it is written again.");
            if (is_being_copied_over(member, queue->first))
                return report_as(REASON_TOO_EARLY, member, queue->first->op, 0,
                                 "a copy into an operand was under way at the same time as this. Wait for the copy "
                                 "first, and run wgmma.wait_group before the operand's stage is freed.");
            drop_oldest(queue);
        }
    }
    return true;
}

/* Operands: the registers that the next instruction reads, and that may hold results. */
HANDLER(require_complete) {
    const WgmmaQueue* queue = &warp->wgmmas;
    for (int64_t index = 0; queue->first && index < op->slot_count; index++) {
        uint64_t tag = OPERAND(index)[lowest_bit(mask)] >> 32;
        bool is_pending = ((tag - queue->completed) & low_bits(GROUP_BITS)) <= queue->commits - queue->completed;
        if (tag >> GROUP_BITS == TAG && is_pending)
            return report_as(REASON_TOO_EARLY, warp, op, lowest_bit(mask),
                             "this reads the result of a wgmma that is still under way. "
                             "Run wgmma.commit_group and wgmma.wait_group first.");
    }
    return true;
}

void ricci_discard_wgmmas(Warp* warp) {
    while (warp->wgmmas.first) drop_oldest(&warp->wgmmas);
    /* The next block reuses these registers. Give all its warps one fresh count, so that old tags mean nothing. */
    warp->wgmmas.completed = warp->wgmmas.commits = warp->worker->steps;
}

const OpKind ricci_wgmma_ops[] = {
    {"wgmma", ricci_wait_for_members, true, multiply, true},
    {"wgmma.commit", ricci_wait_for_members, true, commit, true},
    {"wgmma.wait", ricci_wait_for_members, true, wait_for_groups, true},
    {"wgmma.require_complete", require_complete},
    {NULL},
};
