/* Turns a kernel's addresses into the host's. Every access goes through here, and is checked. */
#ifndef RICCI_ACCESS_H
#define RICCI_ACCESS_H

#include "machine.h"

/* One instruction's access. It caches the region that it last hit, because its lanes mostly share one. */
typedef struct {
    Warp* warp;
    const Op* op;
    Space space;
    uint64_t nbytes, alignment;
    bool write;

    Space found_in;
    uint64_t start, room, lane_stride;
    uint8_t* host;
    Block* owner; /* of shared memory */
} Access;

/* NULL, with the worker's `stop` filled in, for an address that the kernel must not use. */
uint8_t* ricci_locate(Access* access, uint32_t lane, uint64_t address);

static inline uint8_t* locate(Access* access, uint32_t lane, uint64_t address) {
    if (address - access->start < access->room && !(address & (access->alignment - 1)))
        return access->host + (address - access->start) + lane * access->lane_stride;
    return ricci_locate(access, lane, address);
}

/* As on an H100, a shared address has its block's rank in the top byte, so it means the same in every block of the
 * cluster. In a cluster, RANK_MARK is set too, so that block 0's addresses differ from bare offsets. */
enum { RANK_SHIFT = 24, RANKS = 0x40, RANK_MARK = 0x40 };

static inline uint32_t rank_in_address(uint64_t address) { return address >> RANK_SHIFT & (RANKS - 1); }

static inline uint32_t in_block(const Warp* warp, uint32_t address, uint32_t rank) {
    uint32_t top = (warp->program->blocks_per_cluster > 1 ? RANK_MARK : 0) | (rank < RANKS ? rank : RANKS - 1);
    return (address & (uint32_t)low_bits(RANK_SHIFT)) | top << RANK_SHIFT;
}

/* The first immediates of every memory operation. Operand 0 is the address register. */
enum { SPACE, OFFSET, ADDRESS_MASK, ELEMENTS, FIRST_OTHER_IMMEDIATE };

static inline uint64_t address_in(const Op* op, uint64_t base) {
    return (base + op->immediates[OFFSET]) & op->immediates[ADDRESS_MASK];
}

static inline Access access_of(Warp* warp, const Op* op, uint64_t element_bytes, bool write) {
    uint64_t nbytes = element_bytes * op->immediates[ELEMENTS];
    Access access = {warp, op, (Space)op->immediates[SPACE], nbytes, nbytes, write};
    return access;
}

/* An access to bytes that need no alignment. */
static inline Access byte_access(Warp* warp, const Op* op, Space space, uint64_t nbytes, bool write) {
    Access access = {warp, op, space, nbytes, 1, write};
    return access;
}

#endif
