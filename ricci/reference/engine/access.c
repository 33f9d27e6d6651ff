/* Checks each access against the memory that the kernel may touch, and tells the hook of it. */
#include "access.h"

#include "counters.h"
#include "team.h"
#include "watch.h"

const Region* ricci_find_region(const Table* table, uint64_t address, uint64_t nbytes) {
    size_t low = 0, high = table->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (table->regions[middle].end <= address) low = middle + 1;
        else high = middle;
    }
    if (low == table->count) return NULL;
    const Region* region = &table->regions[low];
    return region->start <= address && nbytes <= region->end - address ? region : NULL;
}

static uint8_t* refuse(Access* access, uint32_t lane, Space space, uint64_t address, Reason reason) {
    Stop* why = &access->warp->worker->stop;
    why->space = space, why->address = address, why->nbytes = access->nbytes, why->write = needs_writable(access->kind);
    why->alignment = access->alignment;
    stop(access->warp, access->op, 1u << lane, reason);
    return NULL;
}

/* Sets the block that a shared address names, and takes that part off the address. An address that names no block is
 * left to fail as out of bounds. Returns false, with the worker stopped, for a block that must not be touched. */
static bool find_owner(Access* access, uint32_t lane, uint64_t* address) {
    Warp* warp = access->warp;
    const Program* program = warp->program;
    uint64_t top = *address >> RANK_SHIFT, offset = *address & low_bits(RANK_SHIFT);
    uint32_t rank = rank_in_address(*address);
    bool is_own_only = access->space == SPACE_SHARED;
    /* A GPU takes a bare offset in an access to the block's own memory, and cooperative groups rely on that. */
    if (top >= 2 * RANK_MARK || (!top && is_own_only)) return true;
    const char* message = NULL;
    if (rank == warp->block->rank) {
        *address = offset;
    } else if (offset >= program->shared_bytes) {
        *address -= in_block(warp, 0, warp->block->rank); /* an index so wrong that it changed the top byte */
    } else if (rank >= program->blocks_per_cluster) {
        message = "this address is in a block that the cluster does not have. Check the rank, and configure(cluster=).";
    } else if (is_own_only) {
        message =
            "this address is in another block of the cluster, but the instruction reaches only the block's own "
            "shared memory. Use .shared::cluster or a generic address.";
    } else if (!warp->block->cluster->blocks[rank].live_warps) {
        return report_as(
            REASON_TOO_EARLY, warp, access->op, lane,
            "this address is in the shared memory of a block that has exited. Synchronize the cluster last.");
    } else {
        access->owner = &warp->block->cluster->blocks[rank], *address = offset;
    }
    return !message || report_misuse(warp, access->op, lane, message);
}

/* Finds the region that holds the access, checks it, and caches the region. */
static OUTLINED uint8_t* look_up(Access* access, uint32_t lane, uint64_t given) {
    Warp* warp = access->warp;
    const Table* tables = warp->program->tables;
    Space space = access->space;
    uint64_t address = given, nbytes = access->nbytes;
    /* Round to the nearest window, so that a negative index is still reported in its variable's space. */
    uint64_t window = (given + (UINT64_C(1) << (WINDOW_SHIFT - 1))) >> WINDOW_SHIFT;
    /* A kernel's parameters also count as global memory. */
    if (space == SPACE_GENERIC || (space == SPACE_GLOBAL && window == SPACE_PARAM)) {
        space = window >= SPACE_SHARED && window <= SPACE_PARAM ? (Space)window : SPACE_GLOBAL;
        if (space != SPACE_GLOBAL) address -= window << WINDOW_SHIFT;
    }
    /* A device function's parameters lie in local memory, below the addresses of the kernel's. */
    if (space == SPACE_PARAM && address < warp->program->local_bytes) space = SPACE_LOCAL;
    access->owner = warp->block;
    if (space == SPACE_CLUSTER) space = SPACE_SHARED;
    if (space == SPACE_SHARED && !find_owner(access, lane, &address)) return NULL;
    const Region* region;
    bool writable = space == SPACE_SHARED || space == SPACE_LOCAL;
    if (space == SPACE_GLOBAL) {
        region = find_in_tree(warp->worker->allocated, address, nbytes);
        if (!region) region = ricci_find_region(&tables[TABLE_KIND_LENT], address, nbytes);
        writable = region != NULL;
        if (!region) region = ricci_find_region(&tables[TABLE_KIND_LENT_READ_ONLY], address, nbytes);
    } else {
        static const int table_of[] = {[SPACE_SHARED] = TABLE_KIND_SHARED,
                                       [SPACE_LOCAL] = TABLE_KIND_LOCAL,
                                       [SPACE_CONST] = TABLE_KIND_CONST,
                                       [SPACE_PARAM] = TABLE_KIND_PARAM};
        region = ricci_find_region(&tables[table_of[space]], address, nbytes);
    }
    if (address & (access->alignment - 1)) return refuse(access, lane, space, address, REASON_MISALIGNED);
    if (!region) return refuse(access, lane, space, address, REASON_OUT_OF_BOUNDS);
    if (needs_writable(access->kind) && !writable) return refuse(access, lane, space, address, REASON_READ_ONLY);
    access->found_in = space, access->prefix = given - address;
    access->start = region->start + access->prefix, access->room = region->end - region->start - nbytes + 1;
    uintptr_t base = (uintptr_t)(space == SPACE_SHARED  ? access->owner->shared
                                 : space == SPACE_LOCAL ? warp->local
                                                        : NULL);
    access->host = (uint8_t*)(base + region->host);
    access->lane_stride = space == SPACE_LOCAL ? warp->program->local_bytes : 0;
    return access->host + (address - region->start) + lane * access->lane_stride;
}

static inline uint8_t* locate_unwatched(Access* access, uint32_t lane, uint64_t address) {
    return is_cached(access, address) ? cached_host(access, lane, address) : look_up(access, lane, address);
}

/* A copy is several accesses, and its modifiers describe only the one to its destination. */
static Semantics semantics_of(const Access* access) {
    Semantics own = access->op->semantics;
    switch (access->kind) {
        case ACCESS_KIND_COPY_READ: return (Semantics){.proxy = own.proxy};
        case ACCESS_KIND_TENSOR_MAP_READ: return (Semantics){.proxy = PROXY_TENSORMAP};
        case ACCESS_KIND_MBARRIER_SIGNAL: return (Semantics){MEMORY_ORDER_RELEASE, THREAD_SCOPE_CLUSTER, PROXY_GENERIC};
        default: return own;
    }
}

static Location location_of(const Access* access, uint64_t address, uint8_t* host) {
    return (Location){access->found_in, access->owner->rank, address - access->prefix, host};
}

/* Completes an event whose locations are set, and hands it to the checker and the hook. */
static OUTLINED bool announce(Access* access, AccessEvent* event, uint32_t mask) {
    Worker* worker = access->warp->worker;
    event->warp = access->warp, event->op = access->op, event->kind = access->kind;
    event->semantics = semantics_of(access), event->nbytes = access->nbytes, event->lanes = mask;
    if (worker->checker && !ricci_watch_access(worker->checker, event)) return false;
    if (worker->counters) ricci_count_access(worker->counters, event);
    return !worker->hook || worker->hook(worker->hook_context, event) ||
           stop(access->warp, access->op, mask, REASON_HOOK);
}

static inline bool needs_claim(const Access* access) {
    return access->warp->worker->claimant && access->found_in == SPACE_GLOBAL;
}

static OUTLINED bool announce_lane(Access* access, uint32_t lane, uint64_t address, uint8_t* host) {
    AccessEvent event;
    event.locations[lane] = location_of(access, address, host), event.neighbours = (Neighbours){0};
    return announce(access, &event, 1u << lane);
}

uint8_t* ricci_locate(Access* access, uint32_t lane, uint64_t address) {
    uint8_t* host = locate_unwatched(access, lane, address);
    access->is_quiet = access->is_probe || !(is_watched(access->warp->worker) || needs_claim(access));
    if (!host || access->is_quiet) return host;
    if (needs_claim(access) && !ricci_claim_access(access, address, host, access->nbytes)) return NULL;
    return !is_watched(access->warp->worker) || announce_lane(access, lane, address, host) ? host : NULL;
}

static inline Neighbours neighbours_of(const uint64_t* bases, uint64_t address_mask, uint64_t nbytes, uint32_t lanes) {
    uint64_t both = 0;
    for (uint64_t lane = 0; lane < WARP_SIZE - 1; lane++) {
        uint64_t step = (bases[lane + 1] - bases[lane]) & address_mask;
        both |= ((uint64_t)(step == nbytes) | (uint64_t)(step == 0) << WARP_SIZE) << lane;
    }
    return (Neighbours){(uint32_t)both & lanes & lanes >> 1, (uint32_t)(both >> WARP_SIZE) & lanes & lanes >> 1};
}

/* For lanes in one region. */
static OUTLINED bool claim_lanes(const Access* access, uint32_t lanes, Neighbours neighbours, uint8_t* const* hosts) {
    for (uint32_t run; lanes && needs_claim(access); lanes &= ~run) {
        run = linked_lanes(lanes, neighbours.following | neighbours.repeating);
        uint8_t *start = hosts[lowest_bit(run)], *last = hosts[bit_length(run) - 1];
        if (!ricci_claim_access(access, access->start + (start - access->host), start, last - start + access->nbytes))
            return false;
    }
    return true;
}

VECTORIZED(bool, locate_lanes, (Access * access, const uint64_t* bases, uint32_t mask, uint8_t** hosts),
           (access, bases, mask, hosts)) {
    const Op* op = access->op;
    int first = lowest_bit(mask);
    if (!look_up(access, first, address_in(op, bases[first]))) return false;
    /* Fast path: every lane's address is in the first lane's region. */
    const Access region = *access;
    const uint64_t offset = op->immediates[OFFSET], address_mask = op->immediates[ADDRESS_MASK];
    uint64_t outside = 0, all_bits = 0;
    ALL_OR_EACH(lane, mask, {
        uint64_t address = (bases[lane] + offset) & address_mask, into = address - region.start;
        outside |= into | (region.room - 1 - into), all_bits |= address;
        hosts[lane] = (uint8_t*)((uintptr_t)region.host + into);
    })
    if (region.lane_stride) {
        EACH(lane, mask) hosts[lane] += lane * region.lane_stride;
    }
    bool is_one_region = !(outside >> 63) && !(all_bits & (region.alignment - 1));
    if (is_one_region && !is_watched(access->warp->worker) && !needs_claim(access)) return true;
    AccessEvent event;
    event.neighbours = is_one_region && !region.lane_stride ? neighbours_of(bases, address_mask, region.nbytes, mask)
                                                            : (Neighbours){0};
    if (is_one_region && needs_claim(access) && !claim_lanes(access, mask, event.neighbours, hosts)) return false;
    if (is_one_region && !is_watched(access->warp->worker)) return true;
    if (is_one_region) {
        const Location model = location_of(access, 0, NULL);
        ALL_OR_EACH(lane, mask,
                    event.locations[lane] = (Location){
                        model.space, model.rank, model.address + ((bases[lane] + offset) & address_mask), hosts[lane]})
    }
    EACH(lane, is_one_region ? 0 : mask) {
        uint64_t address = address_in(op, bases[lane]);
        if (!(hosts[lane] = locate_unwatched(access, lane, address))) return false;
        if (!claim_lanes(access, 1u << lane, (Neighbours){0}, hosts)) return false;
        event.locations[lane] = location_of(access, address, hosts[lane]);
    }
    return !is_watched(access->warp->worker) || announce(access, &event, mask);
}

bool ricci_locate_lanes(Access* access, const uint64_t* bases, uint32_t mask, uint8_t** hosts) {
    return locate_lanes(access, bases, mask, hosts);
}
