/* Queues of asynchronous copies, their groups, and the copies of plain bytes. */
#include "async_copy.h"

#include <stdlib.h>

#include "formats.h"
#include "watch.h"

AsyncCopy* ricci_issue(Warp* warp, const Op* op, CopyQueue* queue) {
    static const AsyncCopy EMPTY;
    AsyncCopy* copy = warp->worker->spare_copies;
    if (!copy && !(copy = calloc(1, sizeof(AsyncCopy)))) return stop(warp, op, 1, REASON_NO_MEMORY), NULL;
    warp->worker->spare_copies = copy->next;
    memcpy(copy, &EMPTY, offsetof(AsyncCopy, capacity));
    copy->group = queue->commits;
    *(queue->first ? queue->end : &queue->first) = copy;
    queue->end = &copy->next, queue->issued++;
    warp->block->cluster->has_async_work = true, warp->worker->changes++;
    return copy;
}

bool ricci_add_segment(Warp* warp, const Op* op, AsyncCopy* copy, uint8_t* to, const uint8_t* from, size_t nbytes) {
    Segment* last = copy->count ? &copy->segments[copy->count - 1] : NULL;
    if (!last || (uintptr_t)to < copy->lowest) copy->lowest = (uintptr_t)to;
    if ((uintptr_t)to + nbytes > copy->highest) copy->highest = (uintptr_t)to + nbytes;
    if (last && last->to + last->nbytes == to &&
        (from ? last->from && last->from + last->nbytes == from : !last->from)) {
        last->nbytes += nbytes;
        return true;
    }
    if (copy->count == copy->capacity) {
        Segment* larger = realloc(copy->segments, (2 * copy->capacity + 2) * sizeof(Segment));
        if (!larger) return stop(warp, op, 1, REASON_NO_MEMORY);
        copy->segments = larger, copy->capacity = 2 * copy->capacity + 2;
    }
    copy->segments[copy->count++] = (Segment){to, from, nbytes};
    return true;
}

bool ricci_will_write(const CopyQueue* queue, const uint8_t* host) {
    uintptr_t at = (uintptr_t)host;
    for (const AsyncCopy* each = queue->first; each; each = each->next)
        for (size_t index = 0; each->lowest <= at && at < each->highest && index < each->count; index++)
            if (at - (uintptr_t)each->segments[index].to < each->segments[index].nbytes) return true;
    return false;
}

static void copy_segment(const AsyncCopy* copy, const Segment* segment) {
    if (!segment->from) {
        for (size_t at = 0; at < segment->nbytes; at++) segment->to[at] = (uint8_t)(copy->fill >> 8 * (at & 1));
        return;
    }
    size_t size = copy->reduction.bits / 8;
    for (size_t at = 0; size && at < segment->nbytes; at += size) {
        uint64_t old = 0, value = 0;
        memcpy(&old, segment->to + at, size), memcpy(&value, segment->from + at, size);
        value = ricci_reduced(old, value, &copy->reduction, SPACE_SHARED);
        memcpy(segment->to + at, &value, size);
    }
    if (!size && segment->nbytes == 16) memmove(segment->to, segment->from, 16); /* the usual size needs no call */
    else if (!size) memmove(segment->to, segment->from, segment->nbytes);
    for (size_t at = 0; copy->to_tf32 && at + 4 <= segment->nbytes; at += 4) {
        uint32_t word;
        memcpy(&word, segment->to + at, 4);
        word = (uint32_t)narrowed(to_float(word), FORMAT_TF32, ROUNDING_RN) << 13;
        memcpy(segment->to + at, &word, 4);
    }
}

void ricci_complete(Worker* worker, CopyQueue* queue, AsyncCopy** link) {
    AsyncCopy* copy = *link;
    if (copy->warp) ricci_watch_completion(copy, worker != NULL);
    for (size_t index = 0; worker && index < copy->count; index++) copy_segment(copy, &copy->segments[index]);
    if (worker) worker->changes++, worker->steps += copy->count + copy->nbytes / sizeof(Lanes);
    if (!(*link = copy->next)) queue->end = link;
    queue->completed++;
    if (worker) copy->next = worker->spare_copies, worker->spare_copies = copy;
    else free(copy->segments), free(copy);
}

void ricci_free_spare_copies(Worker* worker) {
    for (AsyncCopy* copy; (copy = worker->spare_copies);)
        worker->spare_copies = copy->next, free(copy->segments), free(copy);
}

void ricci_complete_first(Worker* worker, CopyQueue* queue, uint64_t count) {
    while (queue->first && queue->completed < count) ricci_complete(worker, queue, &queue->first);
}

void ricci_finish_async_work(Worker* worker, Cluster* cluster, bool completes_stores) {
    const Program* program = worker->program;
    for (uint32_t rank = 0; cluster->has_async_work && rank < program->blocks_per_cluster; rank++) {
        Block* block = &cluster->blocks[rank];
        ricci_complete_first(NULL, &block->incoming, UINT64_MAX);
        for (uint32_t number = 0; number < program->warps_per_block; number++)
            ricci_discard_wgmmas(&block->warps[number]);
        for (uint32_t thread = 0; thread < program->warps_per_block * WARP_SIZE; thread++) {
            Warp* warp = &block->warps[thread / WARP_SIZE];
            ricci_complete_first(NULL, &warp->groups[ASYNC_GROUP_CP_ASYNC][thread % WARP_SIZE], UINT64_MAX);
            ricci_complete_first(completes_stores ? worker : NULL, &warp->groups[ASYNC_GROUP_BULK][thread % WARP_SIZE],
                                 UINT64_MAX);
        }
    }
    cluster->has_async_work = false;
}

bool ricci_is_copied_from(const Program* program, const Block* block) {
    for (uint32_t rank = 0; rank < program->blocks_per_cluster; rank++)
        for (const AsyncCopy* each = block->cluster->blocks[rank].incoming.first; each; each = each->next)
            if (each->source == block) return true;
    return false;
}

/* Immediate: the kind of group. */
HANDLER(commit_group) {
    EACH(lane, mask) warp->groups[op->immediates[0]][lane].commits++;
    WATCH(warp->worker, ricci_watch_commit(warp, mask, op->immediates[0]));
    return true;
}

/* Immediates: the kind of group; how many of the latest may stay pending; whether it waits only for reads. */
HANDLER(wait_group) {
    WATCH(warp->worker, ricci_watch_wait(warp, mask, op->immediates[0], op->immediates[1], op->immediates[2]));
    EACH(lane, mask) {
        CopyQueue* queue = &warp->groups[op->immediates[0]][lane];
        while (queue->first && queue->first->group + op->immediates[1] < queue->commits)
            ricci_complete(warp->worker, queue, &queue->first);
    }
    return true;
}

static uint8_t* locate_source(Warp* warp, const Op* op, uint32_t lane, uint64_t nbytes, uint64_t alignment) {
    Access access = {warp, op, (Space)op->immediates[1], nbytes, alignment, ACCESS_KIND_COPY_READ};
    return ricci_locate(&access, lane, OPERAND(1)[lane]);
}

/* Operands: target, source, the bytes to read. Immediates: their spaces; the bytes to write, with zeros for the rest.
 */
HANDLER(copy_async) {
    uint64_t size = op->immediates[2];
    const uint64_t *targets = OPERAND(0), *sources = OPERAND(1), *sizes = OPERAND(2);
    Access target = {warp, op, (Space)op->immediates[0], size, size, ACCESS_KIND_COPY_WRITE};
    Access source = {warp, op, (Space)op->immediates[1], size, size, ACCESS_KIND_COPY_READ};
    EACH(lane, mask) {
        uint64_t read = (uint32_t)sizes[lane];
        if (read > size) return report_misuse(warp, op, lane, "the source size is above the copy's size. Clamp it.");
        uint8_t *to = locate(&target, lane, targets[lane]), *from = NULL;
        if (to && read)
            from = read == size ? locate(&source, lane, sources[lane]) : locate_source(warp, op, lane, read, size);
        if (!to || (read && !from)) return false;
        AsyncCopy* copy = ricci_issue(warp, op, &warp->groups[ASYNC_GROUP_CP_ASYNC][lane]);
        if (!copy || !ricci_add_segment(warp, op, copy, to, from, read)) return false;
        if (read < size && !ricci_add_segment(warp, op, copy, to + read, NULL, size - read)) return false;
        WATCH(warp->worker, ricci_watch_issue(warp, op, lane, copy));
    }
    return true;
}

/* Operands: target, source, bytes, the mbarrier of a copy into shared memory, the blocks of a multicast.
 * Immediates: the two spaces; whether it multicasts; a `Reduction`. */
HANDLER(copy_bulk) {
    bool loads = op->immediates[0] != SPACE_GLOBAL, multicasts = op->immediates[2];
    const Reduction* reduction = (const Reduction*)(op->immediates + 3);
    EACH(lane, mask) {
        uint64_t size = (uint32_t)OPERAND(2)[lane];
        if (size % 16)
            return report_misuse(warp, op, lane, "a bulk copy's size must be a multiple of 16 bytes. Pad it.");
        if (!size) continue;
        EACH_RANK(rank, warp, multicasts, OPERAND(4)[lane]) {
            uint64_t target = OPERAND(0)[lane], barrier = OPERAND(3)[lane];
            if (multicasts) target = in_block(warp, target, rank), barrier = in_block(warp, barrier, rank);
            Access access = {warp, op, (Space)op->immediates[0], size, 16, destination_kind(reduction->bits)};
            uint8_t *to = ricci_locate(&access, lane, target), *from = NULL;
            if (!to || !(from = locate_source(warp, op, lane, size, 16))) return false;
            AsyncCopy* copy = loads ? ricci_issue_with_mbarrier(warp, op, lane, barrier, access.owner)
                                    : ricci_issue(warp, op, &warp->groups[ASYNC_GROUP_BULK][lane]);
            if (!copy || !ricci_add_segment(warp, op, copy, to, from, size)) return false;
            copy->nbytes = size, copy->reduction = *reduction;
            if (loads && op->immediates[1] != SPACE_GLOBAL && access.owner != warp->block) copy->source = warp->block;
            WATCH(warp->worker, ricci_watch_issue(warp, op, lane, copy));
        }
    }
    return true;
}

/* Operands: the target, its mbarrier, the values. Immediates: the bytes of a value; a `Reduction`. */
HANDLER(store_async) {
    uint64_t size = op->immediates[0], count = op->slot_count - 2;
    const Reduction* reduction = (const Reduction*)(op->immediates + 1);
    EACH(lane, mask) {
        Access access = {warp, op, SPACE_CLUSTER, size * count, size * count, destination_kind(reduction->bits)};
        uint8_t* to = ricci_locate(&access, lane, (uint32_t)OPERAND(0)[lane]);
        AsyncCopy* copy = to ? ricci_issue_with_mbarrier(warp, op, lane, OPERAND(1)[lane], access.owner) : NULL;
        if (!copy || !ricci_add_segment(warp, op, copy, to, copy->values, access.nbytes)) return false;
        for (uint64_t at = 0; at < count; at++) memcpy(copy->values + at * size, &OPERAND(2 + at)[lane], size);
        copy->nbytes = access.nbytes, copy->reduction = *reduction;
        WATCH(warp->worker, ricci_watch_issue(warp, op, lane, copy));
    }
    return true;
}

const OpKind ricci_async_copy_ops[] = {
    {"commit_group", commit_group}, {"wait_group", wait_group}, {"cp.async", copy_async},
    {"cp.async.bulk", copy_bulk},   {"st.async", store_async},  {NULL},
};
