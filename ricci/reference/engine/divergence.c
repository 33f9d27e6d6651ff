/* Finds barriers of a block that complete here, but whose outcome PTX leaves undefined. */
#include <string.h>

#include "checker.h"

enum { COUNT = 1 }; /* among a barrier's operands */
enum { MODE, IS_ALIGNED }; /* its immediates */

static void report(const Warp* warp, uint32_t lane, Problem problem, Party earlier, uint32_t id) {
    Hazard hazard = {problem, earlier, party_of(warp, waited_at(warp, lane), lane, false), .detail = id};
    ricci_report(warp->worker->checker, HAZARD_KIND_SYNC, hazard);
}

/* Whether it is `__syncthreads`: one that the whole block must reach at one instruction. */
static bool is_for_all(const Warp* warp, const Op* op) {
    return op->immediates[IS_ALIGNED] && !(uint32_t)OPERAND(COUNT)[lowest_bit(warp->live)];
}

/* Whether the warp knows that one of those that used this barrier the last time had arrived. */
static bool follows_last_use(const Warp* warp, uint32_t id) {
    const Block* block = warp->block;
    EACH(number, block->checks->barriers[id].earlier_warps) {
        const WarpChecks* other = block->warps[number].checks;
        EACH_GROUP(group, warp->checks, warp->live) {
            const Clock* clock = warp->checks->clocks[lowest_bit(group)];
            const uint32_t* all = times_in(clock, VIEW_KNOWN, clock_key(block->checks->serial, AGENT_BLOCK, 0));
            const uint32_t* times = times_in(clock, VIEW_KNOWN, warp_key(other->id, AGENT_THREAD));
            if ((all && all[0] >= other->arrival_times[id]) || (times && times[0] >= other->arrival_times[id]))
                return true;
        }
    }
    return false;
}

void ricci_check_arrival(Warp* warp, uint32_t id) {
    Checker* checker = warp->worker->checker;
    BarrierChecks* barrier = &warp->block->checks->barriers[id];
    if (!checks(checker, HAZARD_KIND_SYNC)) return;
    uint32_t leader = lowest_bit(warp->live), spread = 0;
    const Op* op = waited_at(warp, leader);
    ALL_OR_EACH(lane, warp->live, spread |= warp->pc[lane] ^ warp->pc[leader]; warp->checks->last_access[lane] = 0)
    EACH(lane, spread && op->immediates[IS_ALIGNED] ? warp->live : 0) {
        if (waited_at(warp, lane) != op)
            report(warp, lane, PROBLEM_DIFFERENT_BARRIERS, party_of(warp, op, leader, false), id);
    }
    if (barrier->warps && barrier->op != op && is_for_all(warp, op) && !checker->specializes_warps) {
        const Warp* first = &warp->block->warps[lowest_bit(barrier->warps)];
        report(warp, leader, PROBLEM_DIFFERENT_BARRIERS, party_of(first, barrier->op, 0, false), id);
    }
    if (barrier->earlier_warps && !(barrier->earlier_warps >> warp->number & 1) && !follows_last_use(warp, id)) {
        const Warp* other = &warp->block->warps[lowest_bit(barrier->earlier_warps)];
        report(warp, leader, PROBLEM_BARRIER_COUNT, party_of(other, barrier->op, 0, false), id);
    }
    if (!barrier->warps) barrier->op = op;
}

/* Whether control can pass from one operation to a later one without going back. */
static bool leads_to(Checker* checker, uint32_t from, uint32_t to) {
    bool* is_reached = calloc(to - from + 1, sizeof(bool));
    if (!is_reached) return checker->failed = true, false;
    is_reached[0] = true;
    for (uint32_t at = from; at < to; at++) {
        const Op* op = &checker->program->ops[at];
        if (!is_reached[at - from]) continue;
        Flow flow = (Flow)checker->facts[at].flow;
        if (flow == FLOW_JUMP && op->immediates[0] > at && op->immediates[0] <= to)
            is_reached[op->immediates[0] - from] = true;
        if (op->guarded || (flow != FLOW_JUMP && flow != FLOW_LEAVE)) is_reached[at + 1 - from] = true;
    }
    bool leads = is_reached[to - from];
    return free(is_reached), leads;
}

/* A thread may return before a barrier. It must not branch around one, and go on with the code that follows it. */
void ricci_check_absentees(Block* block, uint32_t id) {
    Checker* checker = block->warps->worker->checker;
    if (!checks(checker, HAZARD_KIND_SYNC) || !block->barriers[id].waiting) return;
    const Warp* present = &block->warps[lowest_bit(block->barriers[id].waiting)];
    const Op* op = waited_at(present, lowest_bit(present->live));
    uint32_t barrier = index_of(checker, op), harmless = 0;
    for (uint32_t number = 0; is_for_all(present, op) && number < checker->program->warps_per_block; number++) {
        const Warp* warp = &block->warps[number];
        EACH(lane, ~warp->live) {
            uint32_t last = warp->checks->last_access[lane];
            warp->checks->last_access[lane] = 0;
            if (last <= barrier || last == harmless) continue;
            if (leads_to(checker, barrier, harmless = last))
                report(present, lowest_bit(present->live), PROBLEM_SKIPPED_BARRIER,
                       party_of(warp, &checker->program->ops[last], lane, false), id);
        }
    }
}
