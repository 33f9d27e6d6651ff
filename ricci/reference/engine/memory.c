/* Loads and stores, and the check behind them. The host is little-endian, like a GPU. */
#include <string.h>

#include "access.h"

static const Region* find(const Table* table, uint64_t address, uint64_t nbytes) {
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
    why->space = space, why->address = address, why->nbytes = access->nbytes, why->write = access->write;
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
        message = "this address is in the shared memory of a block that has exited. Synchronize the cluster last.";
    } else {
        access->owner = &warp->block->cluster->blocks[rank], *address = offset;
    }
    return !message || report_misuse(warp, access->op, lane, message);
}

uint8_t* ricci_locate(Access* access, uint32_t lane, uint64_t given) {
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
        if (!region) region = find(&tables[TABLE_KIND_LENT], address, nbytes);
        writable = region != NULL;
        if (!region) region = find(&tables[TABLE_KIND_LENT_READ_ONLY], address, nbytes);
    } else {
        static const int table_of[] = {[SPACE_SHARED] = TABLE_KIND_SHARED,
                                       [SPACE_LOCAL] = TABLE_KIND_LOCAL,
                                       [SPACE_CONST] = TABLE_KIND_CONST,
                                       [SPACE_PARAM] = TABLE_KIND_PARAM};
        region = find(&tables[table_of[space]], address, nbytes);
    }
    if (address & (access->alignment - 1)) return refuse(access, lane, space, address, REASON_MISALIGNED);
    if (!region) return refuse(access, lane, space, address, REASON_OUT_OF_BOUNDS);
    if (access->write && !writable) return refuse(access, lane, space, address, REASON_READ_ONLY);
    access->found_in = space;
    access->start = region->start + (given - address), access->room = region->end - region->start - nbytes + 1;
    uintptr_t base = (uintptr_t)(space == SPACE_SHARED  ? access->owner->shared
                                 : space == SPACE_LOCAL ? warp->local
                                                        : NULL);
    access->host = (uint8_t*)(base + region->host);
    access->lane_stride = space == SPACE_LOCAL ? warp->program->local_bytes : 0;
    return access->host + (address - region->start) + lane * access->lane_stride;
}

/* Finds each lane's address on the host. */
static bool locate_lanes(Access* access, uint32_t mask, uint8_t** hosts) {
    const Op* op = access->op;
    const uint64_t* base = slot(access->warp, op->slots[0]);
    int first = lowest_bit(mask);
    if (!ricci_locate(access, first, address_in(op, base[first]))) return false;
    /* Fast path: every lane's address is in the first lane's region. */
    const Access region = *access;
    const uint64_t offset = op->immediates[OFFSET], address_mask = op->immediates[ADDRESS_MASK];
    uint64_t outside = 0, all_bits = 0;
    ALL_OR_EACH(lane, mask, {
        uint64_t address = (base[lane] + offset) & address_mask, into = address - region.start;
        outside |= into | (region.room - 1 - into), all_bits |= address;
        hosts[lane] = (uint8_t*)((uintptr_t)region.host + into + lane * region.lane_stride);
    })
    if (!(outside >> 63) && !(all_bits & (region.alignment - 1))) return true;
    EACH(lane, mask) {
        if (!(hosts[lane] = locate(access, lane, address_in(op, base[lane])))) return false;
    }
    return true;
}

/* Operands: the address, then each element. */
#define LOAD_OR_STORE(name, Element, write, statement)                       \
    HANDLER(name) {                                                          \
        uint8_t* hosts[WARP_SIZE];                                           \
        Access access = access_of(warp, op, sizeof(Element), write);         \
        if (!locate_lanes(&access, mask, hosts)) return false;               \
        for (int64_t index = 1; index < op->slot_count; index++) {           \
            uint64_t* lanes = OPERAND(index);                                \
            EACH(lane, mask) {                                               \
                uint8_t* host = hosts[lane] + (index - 1) * sizeof(Element); \
                Element value;                                               \
                statement;                                                   \
            }                                                                \
        }                                                                    \
        warp->worker->changes += write && access.found_in != SPACE_LOCAL;    \
        return true;                                                         \
    }
#define LOAD(name, Element) \
    LOAD_OR_STORE(name, Element, false, (memcpy(&value, host, sizeof(value)), lanes[lane] = (uint64_t)value))
#define STORE(name, Element) \
    LOAD_OR_STORE(name, Element, true, (value = (Element)lanes[lane], memcpy(host, &value, sizeof(value))))

LOAD(load_u8, uint8_t)
LOAD(load_s8, int8_t)
LOAD(load_u16, uint16_t)
LOAD(load_s16, int16_t)
LOAD(load_u32, uint32_t)
LOAD(load_s32, int32_t)
LOAD(load_64, uint64_t)
STORE(store_8, uint8_t)
STORE(store_16, uint16_t)
STORE(store_32, uint32_t)
STORE(store_64, uint64_t)

/* Operand `which` is a frame, and the immediate of the same number an offset in it. */
static uint8_t* locate_in_frame(Warp* warp, const Op* op, uint32_t lane, int which, uint64_t nbytes) {
    Access access = byte_access(warp, op, SPACE_LOCAL, nbytes, true);
    return ricci_locate(&access, lane, OPERAND(which)[lane] + op->immediates[which]);
}

/* Operands: the frames to copy to and from. Immediates: the offsets in them, and the size. */
HANDLER(copy_between_frames) {
    EACH(lane, mask) {
        uint8_t* target = locate_in_frame(warp, op, lane, 0, op->immediates[2]);
        uint8_t* source = target ? locate_in_frame(warp, op, lane, 1, op->immediates[2]) : NULL;
        if (!source) return false;
        memmove(target, source, op->immediates[2]);
    }
    return true;
}

/* Operands: the frame, then the registers. Immediates: their offset in the frame; whether to save or restore them. */
HANDLER(spill) {
    EACH(lane, mask) {
        uint8_t* saved = locate_in_frame(warp, op, lane, 0, 8 * (op->slot_count - 1));
        if (!saved) return false;
        for (int64_t index = 1; index < op->slot_count; index++, saved += 8) {
            if (op->immediates[1]) memcpy(saved, &OPERAND(index)[lane], 8);
            else memcpy(&OPERAND(index)[lane], saved, 8);
        }
    }
    return true;
}

const OpKind ricci_memory_ops[] = {
    {"load.u8", load_u8},
    {"load.s8", load_s8},
    {"load.u16", load_u16},
    {"load.s16", load_s16},
    {"load.u32", load_u32},
    {"load.s32", load_s32},
    {"load.u64", load_64},
    {"load.s64", load_64},
    {"store.8", store_8},
    {"store.16", store_16},
    {"store.32", store_32},
    {"store.64", store_64},
    {"copy_between_frames", copy_between_frames},
    {"spill", spill},
    {NULL},
};
