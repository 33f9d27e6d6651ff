/* `wgmma`: each of four warps multiplies 16 rows, with operands that descriptors find in shared memory.
 *
 * Compilers copy accumulators from register to register while a product is under way, so it is computed when it is
 * issued. Until it is waited for, its results carry a tag that only such copies may see, and its operands in shared
 * memory must stay as they are. */
#include <stdlib.h>

#include "products.h"
#include "transfers.h"

enum { ROWS = 16, ROW_BYTES = 32, CHUNK = 16, CORE_ROWS = 8 };
enum { GROUP_BITS = 20, TAG = 0xD1A };

typedef struct {
    int64_t transposes_a, transposes_b;
    Product product; /* whose `a` has no registers if A is in shared memory */
} Facts;

enum { A_DESCRIPTOR = 1, B_DESCRIPTOR, USES_D, REGISTERS }; /* operands; the registers are those of D, then of A */

struct PendingProduct {
    PendingProduct* following;
    const Op* op;
    uint64_t group, a_descriptor, b_descriptor, digest;
};

/* The address of a 16-byte chunk: a part of one row, or if `transposed`, of eight rows at one k. */
static uint64_t chunk_address(uint64_t descriptor, bool transposed, uint64_t row, uint64_t k, uint64_t size) {
    uint64_t start = (descriptor & 0x3FFF) << 4, base_offset = descriptor >> 49 & 7;
    uint64_t leading = (descriptor >> 16 & 0x3FFF) << 4, stride = (descriptor >> 32 & 0x3FFF) << 4;
    uint64_t span = descriptor >> 62 ? 256 >> (descriptor >> 62) : CHUNK; /* of the swizzle */
    uint64_t line = transposed ? k : row, along = (transposed ? row : k) * size;
    bool swaps = transposed && span == CHUNK;
    uint64_t address = start + line % CORE_ROWS * span + line / CORE_ROWS * (swaps ? leading : stride);
    address += along % span + along / span * (swaps ? stride : leading);
    return (address ^ (((address >> 7) - base_offset) & (span / CHUNK - 1)) << 4) & 0x3FFFF;
}

/* Folds an operand into `digest`, and unless `matrix` is NULL, copies it there. */
static bool read_operand(Warp* warp, const Op* op, uint64_t descriptor, bool is_a, uint64_t* matrix, uint64_t* digest) {
    const Facts* facts = (const Facts*)op->facts;
    const Product* product = &facts->product;
    bool transposed = is_a ? facts->transposes_a : facts->transposes_b;
    int64_t size = product->b.bits / 8, per_chunk = CHUNK / size, rows = is_a ? ROWS : product->n;
    int64_t first_row = is_a ? warp->number % WARPGROUP_WARPS * ROWS : 0;
    Access access = {warp, op, SHARED, CHUNK, CHUNK};
    for (int64_t row = 0; row < rows; row += transposed ? per_chunk : 1)
        for (int64_t k = 0; k < product->k; k += transposed ? 1 : per_chunk) {
            uint64_t words[2];
            const uint8_t* host = locate(&access, 0, chunk_address(descriptor, transposed, first_row + row, k, size));
            if (!host) return false;
            memcpy(words, host, CHUNK);
            for (int half = 0; half < 2; half++) *digest = ((*digest ^ *digest >> 31) + words[half]) * 0x100000001B3;
            for (int64_t at = 0; matrix && at < per_chunk; at++)
                matrix[row * product->k + k + at * (transposed ? product->k : 1)] =
                    words[at * size / 8] >> at * size % 8 * 8 & low_bits(8 * size);
        }
    return true;
}

static bool read_operands(Warp* warp, const PendingProduct* pending, Matrices* all, uint64_t* digest) {
    bool a_is_shared = !((const Facts*)pending->op->facts)->product.a.registers;
    *digest = 0;
    return (!a_is_shared ||
            read_operand(warp, pending->op, pending->a_descriptor, true, all ? all->a : NULL, digest)) &&
           read_operand(warp, pending->op, pending->b_descriptor, false, all ? all->b : NULL, digest);
}

/* Looks only at an operand's start, since a kernel may let rows that it does not need run into other buffers. */
static bool is_being_copied_over(Warp* warp, const PendingProduct* pending) {
    uint64_t descriptors[] = {pending->b_descriptor, pending->a_descriptor};
    Access access = {warp, pending->op, SHARED, CHUNK, CHUNK};
    for (int which = 0; which < (((const Facts*)pending->op->facts)->product.a.registers ? 1 : 2); which++) {
        const uint8_t* start = locate(&access, 0, chunk_address(descriptors[which], false, 0, 0, 1));
        if (start && ricci_will_write(&warp->block->incoming, start)) return true;
    }
    return false;
}

COLLECTIVE(multiply) {
    const Op* op = waited_at(warp, 0);
    const Product* product = &((const Facts*)op->facts)->product;
    const int64_t* d = op->slots + REGISTERS;
    Products* products = &warp->products;
    if ((warp->number | (WARPGROUP_WARPS - 1)) >= warp->launch->warps_per_block)
        return complain(warp, op, 0, "this needs a whole warpgroup of 128 threads. Use a block that has one.");
    const uint64_t *as = OPERAND(A_DESCRIPTOR), *bs = OPERAND(B_DESCRIPTOR);
    for (uint32_t lane = 1; lane < WARP_SIZE; lane++)
        if (as[lane] != as[0] || bs[lane] != bs[0])
            return complain(warp, op, lane, "lanes give different descriptors. Give the whole warpgroup the same.");
    Matrices* all = ricci_matrices(warp, op);
    PendingProduct* pending = all ? malloc(sizeof(PendingProduct)) : NULL;
    if (!pending) return stop(warp, op, 1, NO_MEMORY);
    *pending = (PendingProduct){NULL, op, products->commits, as[0], bs[0]};
    *(products->first ? products->end : &products->first) = pending, products->end = &pending->following;
    warp->block->cluster->has_transfers = true, warp->launch->changes++;
    if (!read_operands(warp, pending, all, &pending->digest)) return false;
    ricci_from_registers(warp, d + product->d.registers, &product->a, all->a);
    if (OPERAND(USES_D)[0] & 1) ricci_from_registers(warp, d, &product->d, all->c);
    else memset(all->c, 0, ROWS * product->n * sizeof(uint64_t));
    ricci_multiply(warp->launch, product);
    uint64_t tag = (uint64_t)TAG << GROUP_BITS | (products->commits & low_bits(GROUP_BITS));
    ricci_to_registers(warp, d, &product->d, all->c, tag);
    return true;
}

COLLECTIVE(commit) { return warp->products.commits++, true; }

static void drop_oldest(Products* products) {
    PendingProduct* oldest = products->first;
    products->first = oldest->following;
    free(oldest);
}

/* Fact: how many of the latest groups may stay pending. */
COLLECTIVE(wait) {
    Products* own = &warp->products;
    uint64_t pending = waited_at(warp, 0)->facts[0], digest;
    if (own->commits - own->landed > pending) own->landed = own->commits - pending;
    /* Once one warp has waited, the operands are free for all four. */
    for (uint32_t number = warp->number & -WARPGROUP_WARPS, end = number + WARPGROUP_WARPS; number < end; number++) {
        Warp* member = number < warp->launch->warps_per_block ? &warp->block->warps[number] : warp;
        for (Products* products = &member->products; products->first && products->first->group < own->landed;) {
            if (!read_operands(member, products->first, NULL, &digest)) return false;
            if (digest != products->first->digest)
                return complain(member, products->first->op, 0,
                                "an operand in shared memory changed while this was under way. Wait for the copies "
                                "into it first, and run wgmma.wait_group before it is written again.");
            if (is_being_copied_over(member, products->first))
                return complain(member, products->first->op, 0,
                                "a copy into an operand was under way at the same time as this. Wait for the copy "
                                "first, and run wgmma.wait_group before the operand's stage is freed.");
            drop_oldest(products);
        }
    }
    return true;
}

/* Operands: the registers that the next instruction reads, and that may hold results. */
HANDLER(require_landed) {
    const Products* products = &warp->products;
    for (int64_t index = 0; index < op->slot_count; index++) {
        uint64_t tag = OPERAND(index)[lowest_bit(mask)] >> 32;
        bool is_pending = ((tag - products->landed) & low_bits(GROUP_BITS)) <= products->commits - products->landed;
        if (tag >> GROUP_BITS == TAG && is_pending && products->first)
            return complain(warp, op, lowest_bit(mask),
                            "this reads the result of a wgmma that is still under way. "
                            "Run wgmma.commit_group and wgmma.wait_group first.");
    }
    return true;
}

void ricci_finish_products(Warp* warp) {
    while (warp->products.first) drop_oldest(&warp->products);
    /* The next block reuses these registers, and its warps must count alike. */
    warp->products.landed = warp->products.commits = warp->launch->steps;
}

const OpKind ricci_warpgroup_ops[] = {
    {"wgmma", ricci_gather, true, multiply, true},
    {"wgmma.commit", ricci_gather, true, commit, true},
    {"wgmma.wait", ricci_gather, true, wait, true},
    {"wgmma.require_landed", require_landed},
    {NULL},
};
