/* Shadow memory: for each cell of real memory, the accesses that a later one could still race with.
 *
 * It is made page by page. A page's cells start as wide as its first access, and split at a narrower one. */
#ifndef RICCI_SHADOW_H
#define RICCI_SHADOW_H

#include "machine.h"
#include "map.h"

enum { PAGE_BITS = 8, PAGE_BYTES = 1 << PAGE_BITS, WARP_BITS = 5, STAMP_OP_BITS = 23 };

/* A stamp's traits: its `Agent`, then its `ThreadScope`, which is NONE for a weak access, then these flags. */
enum { AGENT_MASK = 7, SCOPE_SHIFT = 3, TRAIT_WRITES = 1 << 6, TRAIT_OBSERVES = 1 << 7 };
/* Its lanes are neighbours that share the cell out in order, where otherwise each accesses all of it. */
enum { TRAIT_COALESCED = 1 << 8 };

/* One access, or the same one by several lanes of a warp. */
typedef struct {
    uint32_t warp; /* the block's serial number, then WARP_BITS for the warp's number in it */
    uint32_t time;
    uint32_t lanes; /* 0 for no access. For AGENT_MBARRIER_COPY: its mbarrier's id, then LANE_BITS for the lane. */
    uint32_t op : STAMP_OP_BITS, traits : 32 - STAMP_OP_BITS;
} Stamp;

/* A list of stamps, newest first. The head lies in the page, and the rest in `Shadow.links`. */
typedef struct {
    Stamp stamp;
    uint32_t next; /* 0 at the end */
} Stamps;

typedef struct {
    Stamps stamps;
    uint32_t room; /* how many more may be put before this one until the list is pruned */
} Link;

/* WRITES has the last weak write, and any that stored the same value unordered. The others have what came since. */
enum { WRITES, READS, STRONG, LISTS };

typedef struct {
    Stamps* lists[LISTS]; /* one for each cell; NULL until there is such an access */
    uint64_t owner; /* in global memory: the serial number of its allocation, or 0 in a host array */
    uint8_t cell_bits;
    bool has_narrow_scope;
} Page;

typedef struct {
    Link* links;
    uint32_t used, capacity, unused;
    /* Pages and their lists are cut from chunks. Each chunk, and each spare list, starts with a pointer to the next. */
    void *chunks, *spare_lists[PAGE_BITS + 1]; /* by `cell_bits` */
    char* room;
    size_t room_bytes, chunk_bytes;
    bool failed; /* it ran out of memory */
} Shadow;

/* A host array may start anywhere in a page, which would make every warp's access split its cells. So its shadow is
 * moved down by that skew, and the skew goes into the top byte, where it keeps moved arrays apart. */
enum { SKEW_SHIFT = 56 };

static inline uint64_t skewed(uint64_t host, uint64_t skew) { return (host - skew) | skew << SKEW_SHIFT; }
static inline uint64_t unskewed(uint64_t address) { return (address & low_bits(SKEW_SHIFT)) + (address >> SKEW_SHIFT); }

static inline Agent agent_of(Stamp stamp) { return (Agent)(stamp.traits & AGENT_MASK); }
static inline ThreadScope scope_of(Stamp stamp) { return (ThreadScope)(stamp.traits >> SCOPE_SHIFT & 7); }
static inline uint32_t block_of(Stamp stamp) { return stamp.warp >> WARP_BITS; }

/* The thread in its block, of those that made the access, that came last. */
static inline uint32_t last_thread(Stamp stamp) {
    uint32_t lane =
        agent_of(stamp) == AGENT_MBARRIER_COPY ? stamp.lanes % WARP_SIZE : (uint32_t)bit_length(stamp.lanes) - 1;
    return (stamp.warp & low_bits(WARP_BITS)) * WARP_SIZE + lane;
}

/* The stamp for one of 2^bits equal parts of its cell. */
static inline Stamp part_of_stamp(Stamp stamp, uint32_t part, uint32_t bits) {
    if (!(stamp.traits & TRAIT_COALESCED) || !stamp.lanes) return stamp;
    uint32_t first = lowest_bit(stamp.lanes), count = bit_length(stamp.lanes) - first, each = count >> bits;
    stamp.lanes = (uint32_t)low_bits(each ? each : 1) << (first + (part * count >> bits));
    if (each <= 1) stamp.traits &= ~TRAIT_COALESCED;
    return stamp;
}

static inline Stamps* next_in(const Shadow* shadow, const Stamps* list) {
    return list->next ? &shadow->links[list->next].stamps : NULL;
}

#define EACH_STAMP(each, shadow, list) \
    for (const Stamps* each = (list)->stamp.lanes ? (list) : NULL; each; each = next_in(shadow, each))

bool ricci_grow_links(Shadow* shadow);

/* The index of a link to fill in; 0 if there is no memory. This may move all links. */
static inline uint32_t new_link(Shadow* shadow) {
    uint32_t link = shadow->unused;
    if (link) return shadow->unused = shadow->links[link].stamps.next, link;
    return shadow->used + 1 < shadow->capacity || ricci_grow_links(shadow) ? ++shadow->used : 0;
}

/* Removes the stamp that follows this one. */
static inline void drop_next(Shadow* shadow, Stamps* list) {
    uint32_t link = list->next;
    list->next = shadow->links[link].stamps.next;
    shadow->links[link].stamps.next = shadow->unused, shadow->unused = link;
}

static inline void clear_stamps(Shadow* shadow, Stamps* list) {
    while (list->next) drop_next(shadow, list);
    list->stamp.lanes = 0;
}

/* Gives a page this kind of list, and cells on whose edges these bytes start and end. False if there is no memory. */
bool ricci_fit_page(Shadow* shadow, Page* page, int list, uint32_t offset, uint32_t nbytes);
void ricci_clear_page(Shadow* shadow, Page* page);
/* The page of global memory that holds an address. It starts empty for each new owner. NULL if there is no memory. */
Page* ricci_page_at(Shadow* shadow, Map* pages, uint64_t address, uint64_t owner);
/* Forgets all accesses to some bytes of global memory. */
void ricci_forget(Shadow* shadow, Map* pages, uint64_t address, uint64_t nbytes);
void ricci_free_shadow(Shadow* shadow, Map* pages);

#endif
