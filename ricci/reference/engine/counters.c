#include "counters.h"

enum { SECTOR_BYTES = 32, BANKS = 32, WORD_BYTES = 4 };

static uint64_t* totals_of(const Warp* warp, const Op* op) {
    return warp->worker->counters->totals[op - warp->program->ops];
}

void ricci_count_access(Counters* counters, const AccessEvent* event) {
    bool is_data = event->kind < ACCESS_KIND_MBARRIER_ARRIVE && event->kind != ACCESS_KIND_TENSOR_MAP_READ;
    EACH(lane, is_data ? event->lanes : 0) {
        const Location* at = &event->locations[lane];
        if (at->space != SPACE_GLOBAL && at->space != SPACE_SHARED) continue;
        totals_of(event->warp, event->op)[at->space == SPACE_GLOBAL ? COUNT_GLOBAL_BYTES : COUNT_SHARED_BYTES] +=
            event->nbytes;
        if (counters->moves_in_bulk[event->op - event->warp->program->ops]) continue;
        Request* request = at->space == SPACE_GLOBAL ? &counters->global : &counters->shared;
        if (!request->lanes || event->nbytes > request->nbytes) request->nbytes = event->nbytes;
        const Region* skew = at->space == SPACE_GLOBAL ? ricci_find_region(&counters->skews, at->address, 1) : NULL;
        request->lanes |= 1u << lane, request->addresses[lane] = at->address - (skew ? skew->host : 0);
        request->is_load = event->kind == ACCESS_KIND_LOAD && !event->op->kind.collective;
    }
}

/* Those of `lanes` that come first among the lanes whose addresses lie in one piece of this size. */
static uint32_t distinct(const Request* request, uint32_t lanes, uint64_t piece_bytes) {
    uint64_t pieces[WARP_SIZE], highest = 0;
    uint32_t found = 0, count = 0;
    EACH(lane, lanes) {
        uint64_t piece = request->addresses[lane] / piece_bytes;
        uint32_t earlier = piece > highest ? 0 : count;
        while (earlier && pieces[earlier - 1] != piece) earlier--;
        if (earlier) continue;
        found |= 1u << lane, pieces[count++] = piece, highest = piece > highest ? piece : highest;
    }
    return found;
}

static void count_global(const Request* request, uint64_t* totals) {
    uint64_t useful_bytes = popcount(distinct(request, request->lanes, request->nbytes)) * request->nbytes;
    totals[COUNT_GLOBAL_REQUESTS]++;
    totals[COUNT_GLOBAL_SECTORS] += popcount(distinct(request, request->lanes, SECTOR_BYTES));
    totals[COUNT_IDEAL_SECTORS] += (useful_bytes + SECTOR_BYTES - 1) / SECTOR_BYTES;
}

static bool is_paired(const Request* request, uint32_t distance) {
    EACH(lane, request->lanes) {
        uint32_t other = lane ^ distance;
        if (request->lanes >> other & 1 && request->addresses[other] != request->addresses[lane]) return false;
    }
    return true;
}

/* A wavefront serves 128 bytes, so wide accesses go half or a quarter of the warp at a time. A load in which lanes
 * share their addresses in pairs takes twice as many lanes. */
static void count_shared(const Request* request, uint64_t* totals) {
    uint64_t width = request->nbytes < WORD_BYTES ? WORD_BYTES : request->nbytes, size = BANKS * WORD_BYTES / width;
    if (size < WARP_SIZE && request->is_load && (is_paired(request, 1) || is_paired(request, 2))) size *= 2;
    for (uint32_t first = 0; first < WARP_SIZE; first += size) {
        uint32_t in_bank[BANKS] = {0}, most = 0;
        EACH(lane, distinct(request, request->lanes & low_bits(size) << first, width)) {
            uint32_t count = ++in_bank[request->addresses[lane] / WORD_BYTES % BANKS & -(width / WORD_BYTES)];
            most = count > most ? count : most;
        }
        totals[COUNT_SHARED_WAVEFRONTS] += most, totals[COUNT_IDEAL_WAVEFRONTS] += most != 0;
    }
}

void ricci_count_operation(Warp* warp, const Op* op, uint32_t mask) {
    Counters* counters = warp->worker->counters;
    uint64_t* totals = totals_of(warp, op);
    totals[COUNT_INSTRUCTIONS]++, totals[COUNT_LANES] += popcount(mask);
    if (counters->global.lanes) count_global(&counters->global, totals);
    if (counters->shared.lanes) count_shared(&counters->shared, totals);
    counters->global.lanes = counters->shared.lanes = 0;
}
