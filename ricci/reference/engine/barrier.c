/* A block's sixteen barriers. As on a GPU, a warp arrives once all its lanes have, and counts as 32 threads. */
#include <string.h>

#include "watch.h"

enum { ID, COUNT, VOTE, RESULT }; /* operands; the immediates are a `BarrierMode`, and whether it is aligned */

/* Those of `lanes` that must be looked at: none, if all wait at one instruction with a constant id and no vote. */
static uint32_t unusual(const Warp* warp, uint32_t lanes) {
    if (lanes != UINT32_MAX || !is_converged(warp)) return lanes;
    int64_t mode = waited_at(warp, 0)->immediates[0];
    return waited_at(warp, 0)->slots[ID] < 0 && (mode < BARRIER_MODE_POPC || mode == BARRIER_MODE_WARPGROUP) ? 0
                                                                                                             : lanes;
}

static void release(Block* block, Barrier* barrier) {
    uint32_t id = barrier - block->barriers;
    if (id < BARRIERS) WATCH(block->warps->worker, ricci_watch_barrier_release(block, id));
    EACH(number, barrier->waiting) {
        Warp* warp = &block->warps[number];
        EACH(lane, unusual(warp, warp->at_barrier)) {
            int64_t mode = waited_at(warp, lane)->immediates[0];
            if (mode < BARRIER_MODE_POPC || mode == BARRIER_MODE_WARPGROUP) continue;
            OPERAND_OF(lane, RESULT) = mode == BARRIER_MODE_POPC  ? barrier->votes
                                       : mode == BARRIER_MODE_AND ? barrier->votes == barrier->voters
                                                                  : barrier->votes != 0;
        }
        warp->at_barrier = 0, warp->arrived = false;
    }
    memset(barrier, 0, sizeof(Barrier));
}

static void release_if_complete(Block* block, Barrier* barrier) {
    uint32_t expected = barrier->expected ? barrier->expected : block->live_warps * WARP_SIZE;
    if (barrier->arrived && barrier->arrived >= expected) release(block, barrier);
}

bool ricci_release_barriers(Warp* warp) {
    Block* block = warp->block;
    if (!warp->live) {
        for (int id = 0; id < BARRIERS; id++) release_if_complete(block, &block->barriers[id]);
        return true;
    }
    if (warp->at_barrier != warp->live || warp->arrived) return true;
    int leader = lowest_bit(warp->live);
    uint32_t id = (uint32_t)OPERAND_OF(leader, ID), count = (uint32_t)OPERAND_OF(leader, COUNT);
    if (id >= BARRIERS || count % WARP_SIZE) return stop(warp, waited_at(warp, leader), warp->live, REASON_BAD_BARRIER);
    uint32_t lanes = unusual(warp, warp->live);
    EACH(lane, lanes) {
        if ((uint32_t)OPERAND_OF(lane, ID) != id) return true; /* a deadlock, which the scheduler reports */
    }
    if (waited_at(warp, leader)->immediates[0] == BARRIER_MODE_WARPGROUP)
        id = BARRIERS + warp->number / WARPGROUP_WARPS;
    Barrier* barrier = &block->barriers[id];
    if (count && barrier->expected && count != barrier->expected)
        return report_as(REASON_BAD_SYNC, warp, waited_at(warp, leader), leader,
                         "warps give this barrier different thread counts. Match them.");
    if (id < BARRIERS) WATCH(warp->worker, ricci_watch_barrier_arrival(warp, id));
    barrier->arrived += WARP_SIZE, barrier->expected = count;
    EACH(lane, lanes) {
        if (waited_at(warp, lane)->immediates[0] < BARRIER_MODE_POPC || id >= BARRIERS) continue;
        barrier->voters++, barrier->votes += OPERAND_OF(lane, VOTE) & 1;
    }
    if (waited_at(warp, leader)->immediates[0] == BARRIER_MODE_ARRIVE) {
        warp->at_barrier = 0;
    } else {
        warp->arrived = true, barrier->waiting |= 1u << warp->number;
    }
    release_if_complete(block, barrier);
    return true;
}

HANDLER(barrier) {
    warp->at_barrier |= mask;
    return ricci_release_barriers(warp);
}

const OpKind ricci_barrier_ops[] = {{"barrier", barrier, true}, {NULL}};
