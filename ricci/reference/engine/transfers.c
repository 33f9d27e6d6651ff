/* Queues of asynchronous copies, their groups, and the copies of plain bytes. */
#include "transfers.h"

#include <stdlib.h>

#include "formats.h"

Transfer* ricci_issue(Warp* warp, const Op* op, Queue* queue) {
    Transfer* transfer = calloc(1, sizeof(Transfer));
    if (!transfer) return stop(warp, op, 1, NO_MEMORY), NULL;
    transfer->group = queue->commits;
    *(queue->first ? queue->end : &queue->first) = transfer;
    queue->end = &transfer->following, queue->issued++;
    warp->block->cluster->has_transfers = true, warp->launch->changes++;
    return transfer;
}

bool ricci_add_piece(Warp* warp, const Op* op, Transfer* transfer, uint8_t* to, const uint8_t* from, size_t nbytes) {
    Piece* last = transfer->count ? &transfer->pieces[transfer->count - 1] : NULL;
    if (!last || (uintptr_t)to < transfer->lowest) transfer->lowest = (uintptr_t)to;
    if ((uintptr_t)to + nbytes > transfer->highest) transfer->highest = (uintptr_t)to + nbytes;
    if (last && last->to + last->nbytes == to &&
        (from ? last->from && last->from + last->nbytes == from : !last->from)) {
        last->nbytes += nbytes;
        return true;
    }
    if (transfer->count == transfer->capacity) {
        Piece* larger = realloc(transfer->pieces, (2 * transfer->capacity + 2) * sizeof(Piece));
        if (!larger) return stop(warp, op, 1, NO_MEMORY);
        transfer->pieces = larger, transfer->capacity = 2 * transfer->capacity + 2;
    }
    transfer->pieces[transfer->count++] = (Piece){to, from, nbytes};
    return true;
}

bool ricci_will_write(const Queue* queue, const uint8_t* host) {
    uintptr_t at = (uintptr_t)host;
    for (const Transfer* each = queue->first; each; each = each->following)
        for (size_t index = 0; each->lowest <= at && at < each->highest && index < each->count; index++)
            if (at - (uintptr_t)each->pieces[index].to < each->pieces[index].nbytes) return true;
    return false;
}

static void copy_piece(const Transfer* transfer, const Piece* piece) {
    if (!piece->from) {
        for (size_t at = 0; at < piece->nbytes; at++) piece->to[at] = (uint8_t)(transfer->fill >> 8 * (at & 1));
        return;
    }
    size_t size = transfer->reduction.bits / 8;
    for (size_t at = 0; size && at < piece->nbytes; at += size) {
        uint64_t old = 0, value = 0;
        memcpy(&old, piece->to + at, size), memcpy(&value, piece->from + at, size);
        value = ricci_reduced(old, value, &transfer->reduction, SHARED);
        memcpy(piece->to + at, &value, size);
    }
    if (!size) memmove(piece->to, piece->from, piece->nbytes);
    for (size_t at = 0; transfer->to_tf32 && at + 4 <= piece->nbytes; at += 4) {
        uint32_t word;
        memcpy(&word, piece->to + at, 4);
        word = (uint32_t)narrowed(to_float(word), TF32, NEAREST_EVEN) << 13;
        memcpy(piece->to + at, &word, 4);
    }
}

void ricci_land(Launch* launch, Queue* queue, Transfer** link) {
    Transfer* transfer = *link;
    for (size_t index = 0; launch && index < transfer->count; index++) copy_piece(transfer, &transfer->pieces[index]);
    if (launch) launch->changes++, launch->steps += transfer->count + transfer->nbytes / sizeof(Lanes);
    if (!(*link = transfer->following)) queue->end = link;
    queue->landed++;
    free(transfer->pieces), free(transfer);
}

void ricci_land_first(Launch* launch, Queue* queue, uint64_t count) {
    while (queue->first && queue->landed < count) ricci_land(launch, queue, &queue->first);
}

void ricci_finish_transfers(Launch* launch, Cluster* cluster, bool land) {
    for (uint32_t rank = 0; cluster->has_transfers && rank < launch->blocks_per_cluster; rank++) {
        Block* block = &cluster->blocks[rank];
        ricci_land_first(NULL, &block->incoming, UINT64_MAX);
        for (uint32_t number = 0; number < launch->warps_per_block; number++)
            ricci_finish_products(&block->warps[number]);
        for (uint32_t thread = 0; thread < launch->warps_per_block * WARP_SIZE; thread++) {
            Warp* warp = &block->warps[thread / WARP_SIZE];
            ricci_land_first(NULL, &warp->groups[PLAIN_GROUPS][thread % WARP_SIZE], UINT64_MAX);
            ricci_land_first(land ? launch : NULL, &warp->groups[BULK_GROUPS][thread % WARP_SIZE], UINT64_MAX);
        }
    }
    cluster->has_transfers = false;
}

bool ricci_is_copied_from(const Launch* launch, const Block* block) {
    for (uint32_t rank = 0; rank < launch->blocks_per_cluster; rank++)
        for (const Transfer* each = block->cluster->blocks[rank].incoming.first; each; each = each->following)
            if (each->source == block) return true;
    return false;
}

/* Fact: the kind of group. */
HANDLER(commit_group) {
    EACH(lane, mask) warp->groups[op->facts[0]][lane].commits++;
    return true;
}

/* Facts: the kind of group; how many of the latest may stay pending. */
HANDLER(wait_for_groups) {
    EACH(lane, mask) {
        Queue* queue = &warp->groups[op->facts[0]][lane];
        while (queue->first && queue->first->group + op->facts[1] < queue->commits)
            ricci_land(warp->launch, queue, &queue->first);
    }
    return true;
}

static uint8_t* locate_range(Warp* warp, const Op* op, uint32_t lane, int which, uint64_t nbytes, uint64_t alignment) {
    Access access = {warp, op, (Space)op->facts[which], nbytes, alignment, which == 0};
    return ricci_locate(&access, lane, OPERAND(which)[lane]);
}

/* Operands: target, source, the bytes to read. Facts: their spaces; the bytes to write, with zeros for the rest. */
HANDLER(copy_async) {
    uint64_t size = op->facts[2];
    EACH(lane, mask) {
        uint64_t read = (uint32_t)OPERAND(2)[lane];
        if (read > size) return complain(warp, op, lane, "the source size is above the copy's size. Clamp it.");
        uint8_t *to = locate_range(warp, op, lane, 0, size, size), *from = NULL;
        if (!to || (read && !(from = locate_range(warp, op, lane, 1, read, size)))) return false;
        Transfer* transfer = ricci_issue(warp, op, &warp->groups[PLAIN_GROUPS][lane]);
        if (!transfer || !ricci_add_piece(warp, op, transfer, to, from, read)) return false;
        if (!ricci_add_piece(warp, op, transfer, to + read, NULL, size - read)) return false;
    }
    return true;
}

/* Operands: target, source, bytes, the mbarrier of a copy into shared memory, the blocks of a multicast.
 * Facts: the two spaces; whether it multicasts; a `Reduction`. */
HANDLER(copy_bulk) {
    bool loads = op->facts[0] != GLOBAL, multicasts = op->facts[2];
    EACH(lane, mask) {
        uint64_t size = (uint32_t)OPERAND(2)[lane];
        if (size % 16) return complain(warp, op, lane, "a bulk copy's size must be a multiple of 16 bytes. Pad it.");
        if (!size) continue;
        EACH_RANK(rank, warp, multicasts, OPERAND(4)[lane]) {
            uint64_t target = OPERAND(0)[lane], barrier = OPERAND(3)[lane];
            if (multicasts) target = in_block(warp, target, rank), barrier = in_block(warp, barrier, rank);
            Access access = {warp, op, (Space)op->facts[0], size, 16, true};
            uint8_t *to = ricci_locate(&access, lane, target), *from = NULL;
            if (!to || !(from = locate_range(warp, op, lane, 1, size, 16))) return false;
            Transfer* transfer = loads ? ricci_issue_counted(warp, op, lane, barrier, access.owner)
                                       : ricci_issue(warp, op, &warp->groups[BULK_GROUPS][lane]);
            if (!transfer || !ricci_add_piece(warp, op, transfer, to, from, size)) return false;
            transfer->nbytes = size, transfer->reduction = *(const Reduction*)(op->facts + 3);
            if (loads && op->facts[1] != GLOBAL && access.owner != warp->block) transfer->source = warp->block;
        }
    }
    return true;
}

/* Operands: the target, its mbarrier, the values. Facts: the bytes of a value; a `Reduction`. */
HANDLER(store_async) {
    uint64_t size = op->facts[0], count = op->slot_count - 2;
    EACH(lane, mask) {
        Access access = {warp, op, CLUSTER, size * count, size * count, true};
        uint8_t* to = ricci_locate(&access, lane, (uint32_t)OPERAND(0)[lane]);
        Transfer* transfer = to ? ricci_issue_counted(warp, op, lane, OPERAND(1)[lane], access.owner) : NULL;
        if (!transfer || !ricci_add_piece(warp, op, transfer, to, transfer->values, access.nbytes)) return false;
        for (uint64_t at = 0; at < count; at++) memcpy(transfer->values + at * size, &OPERAND(2 + at)[lane], size);
        transfer->nbytes = access.nbytes, transfer->reduction = *(const Reduction*)(op->facts + 1);
    }
    return true;
}

const OpKind ricci_transfer_ops[] = {
    {"commit_group", commit_group}, {"wait_for_groups", wait_for_groups}, {"copy_async", copy_async},
    {"copy_bulk", copy_bulk},       {"store_async", store_async},         {NULL},
};
