/* Turns a kernel's addresses into the host's. Every access goes through here, to be checked and to reach the hook. */
#ifndef RICCI_ACCESS_H
#define RICCI_ACCESS_H

#include "machine.h"

/* One instruction's access. It caches the region that it last hit, because its lanes mostly share one. */
typedef struct {
    Warp* warp;
    const Op* op;
    Space space;
    uint64_t nbytes, alignment;
    AccessKind kind;
    bool is_probe; /* the engine's own check rather than the kernel's access, so the hook does not hear of it */

    /* Set by `locate`. */
    Space found_in;
    Block* owner; /* of shared memory */
    uint64_t prefix; /* the window or block rank in the address */
    uint64_t start, room; /* the addresses that hit the cache; `room` is 0 when it is empty */
    bool is_quiet; /* an access that hits the cache needs no event and no claim */
    uint64_t lane_stride;
    uint8_t* host;
} Access;

/* Where one lane's bytes are. */
typedef struct {
    Space space; /* never generic or cluster */
    uint32_t rank; /* of the block that owns shared memory; otherwise of the warp's own */
    uint64_t address; /* within that space, and within that block's or that thread's part of it */
    uint8_t* host;
} Location;

/* Some of the lanes whose next lane takes part too, with the bytes that follow on, or with the same bytes. */
typedef struct {
    uint32_t following, repeating;
} Neighbours;

/* The lanes from the lowest, as far as `links` leads from each to the next. */
static inline uint32_t linked_lanes(uint32_t lanes, uint32_t links) {
    uint32_t lowest = lanes & (0 - lanes), ones = links | (lowest - 1);
    return (ones ^ (ones + 1)) & lanes;
}

/* What the hook hears. ld, st, atom, red, ldmatrix and stmatrix make one event for the warp. The rest make one for each
 * lane, and for each piece that the instruction moves. An asynchronous copy makes its events when it is issued. */
struct AccessEvent {
    const Warp* warp;
    const Op* op;
    AccessKind kind;
    Semantics semantics;
    uint64_t nbytes; /* at each location */
    uint32_t lanes;
    Neighbours neighbours;
    Location locations[WARP_SIZE]; /* set only for `lanes` */
};

static inline bool needs_writable(AccessKind kind) { return kind >= ACCESS_KIND_STORE; }

static inline bool is_cached(const Access* access, uint64_t address) {
    return address - access->start < access->room && !(address & (access->alignment - 1));
}

static inline uint8_t* cached_host(const Access* access, uint32_t lane, uint64_t address) {
    return access->host + (address - access->start) + lane * access->lane_stride;
}

/* The region that holds all of these bytes, or NULL. */
const Region* ricci_find_region(const Table* table, uint64_t address, uint64_t nbytes);

/* Like `locate`, but not inlined. */
uint8_t* ricci_locate(Access* access, uint32_t lane, uint64_t address);

/* The host address of one lane's access. NULL, with the worker stopped, if the kernel must not make it. */
static inline uint8_t* locate(Access* access, uint32_t lane, uint64_t address) {
    return access->is_quiet && is_cached(access, address) ? cached_host(access, lane, address)
                                                          : ricci_locate(access, lane, address);
}

/* Locates every lane of `mask` at once, from its base address and the operation's offset. */
bool ricci_locate_lanes(Access* access, const uint64_t* bases, uint32_t mask, uint8_t** hosts);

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

static inline Access access_of(Warp* warp, const Op* op, uint64_t element_bytes, AccessKind kind) {
    uint64_t nbytes = element_bytes * op->immediates[ELEMENTS];
    Access access = {warp, op, (Space)op->immediates[SPACE], nbytes, nbytes, kind};
    return access;
}

/* An access to bytes that need no alignment. */
static inline Access byte_access(Warp* warp, const Op* op, Space space, uint64_t nbytes, AccessKind kind) {
    Access access = {warp, op, space, nbytes, 1, kind};
    return access;
}

#endif
