/* Operations across a warp. Operand 0 is the member mask, and immediate 0 is the variant.
 *
 * A lane waits until every member has exited, or waits at the same variant with the same mask. */
#include "collective.h"

#include <string.h>

#include "watch.h"

#define IMMEDIATES (waited_at(warp, lowest_bit(members))->immediates)

static bool complete(Warp* warp, const Op* op, uint32_t members) {
    if (!(warp->checks ? ricci_complete_watched(warp, op, members) : op->kind.collective(warp, members))) return false;
    warp->at_collective &= ~members;
    return true;
}

bool ricci_release_collectives(Warp* warp) {
    for (uint32_t unseen = warp->at_collective; unseen;) {
        const Op* op = waited_at(warp, lowest_bit(unseen));
        uint32_t wanted = (uint32_t)OPERAND_OF(lowest_bit(unseen), 0), present = 0;
        EACH(lane, unseen) {
            const Op* other = waited_at(warp, lane);
            bool alike = other == op || (!op->kind.aligned && other->kind.collective == op->kind.collective &&
                                         other->immediates[0] == op->immediates[0]);
            if (alike && (uint32_t)OPERAND_OF(lane, 0) == wanted) present |= 1u << lane;
        }
        unseen &= ~present;
        if (wanted & warp->live & ~present) continue;
        if (op->kind.aligned && present != UINT32_MAX) return stop(warp, op, present, REASON_PARTIAL_WARP);
        if (!complete(warp, op, present)) return false;
    }
    return true;
}

bool ricci_wait_for_members(Warp* warp, const Op* op, uint32_t mask) {
    const uint64_t* wanted = OPERAND(0);
    uint64_t in_all = mask;
    for (int lane = 0; lane < WARP_SIZE; lane++) in_all &= wanted[lane];
    if (in_all == UINT32_MAX) {
        warp->at_collective = UINT32_MAX;
        return complete(warp, op, UINT32_MAX);
    }
    EACH(lane, mask) {
        if (wanted[lane] >> lane & 1) continue;
        return stop(warp, op, 1u << lane, REASON_NOT_A_MEMBER);
    }
    warp->at_collective |= mask;
    return ricci_release_collectives(warp);
}

COLLECTIVE(synchronize) { return WATCH(warp->worker, ricci_watch_warp_sync(warp, members)), true; }

/* Operands: members, result, whether the source lane was in range, value, lane or distance, limits. */
VECTORIZED(bool, shuffle, (Warp * warp, uint32_t members), (warp, members)) {
    Lanes values;
    if (members == UINT32_MAX && is_converged(warp)) {
        const Op* op = waited_at(warp, 0);
        const uint64_t *steps = OPERAND(4), *limits = OPERAND(5);
        uint64_t *results = OPERAND(1), *are_in_range = OPERAND(2);
        int mode = (int)op->immediates[0];
        int32_t sources[WARP_SIZE];
        memcpy(values, OPERAND(3), sizeof(values));
        for (int lane = 0; lane < WARP_SIZE; lane++)
            sources[lane] = named_lane(mode, lane, (int)steps[lane], (int)limits[lane]);
        for (int lane = 0; lane < WARP_SIZE; lane++) results[lane] = values[sources[lane] < 0 ? lane : sources[lane]];
        for (int lane = 0; lane < WARP_SIZE; lane++) are_in_range[lane] = sources[lane] >= 0;
        return true;
    }
    memset(values, 0, sizeof(values));
    EACH(lane, members) values[lane] = OPERAND_OF(lane, 3);
    EACH(lane, members) {
        bool in_range;
        uint32_t source = shuffle_source(warp, lane, &in_range);
        OPERAND_OF(lane, 1) = values[source];
        OPERAND_OF(lane, 2) = in_range;
    }
    return true;
}

/* Operands: members, result, predicate. */
COLLECTIVE(vote) {
    int64_t mode = IMMEDIATES[0];
    uint32_t ballot = 0;
    EACH(lane, members) ballot |= (uint32_t)(OPERAND_OF(lane, 2) & 1) << lane;
    uint32_t result = mode == VOTE_MODE_BALLOT ? ballot
                      : mode == VOTE_MODE_ANY  ? ballot != 0
                                               : ballot == members || (mode == VOTE_MODE_UNI && !ballot);
    EACH(lane, members) OPERAND_OF(lane, 1) = result;
    return true;
}

/* Operands: members, result, whether all match, value. Immediates: whether all must match; the width. */
COLLECTIVE(match) {
    const int64_t* immediates = IMMEDIATES;
    Lanes values;
    EACH(lane, members) values[lane] = OPERAND_OF(lane, 3) & low_bits(immediates[1]);
    EACH(lane, members) {
        uint32_t peers = 0;
        EACH(other, members) peers |= (uint32_t)(values[other] == values[lane]) << other;
        OPERAND_OF(lane, 1) = immediates[0] && peers != members ? 0 : peers;
        OPERAND_OF(lane, 2) = peers == members;
    }
    return true;
}

/* Operands: members, result, value. Immediates: the operation; the integer type. */
COLLECTIVE(reduce) {
    int64_t mode = IMMEDIATES[0];
    Integer type = integer_type(IMMEDIATES + 1);
    uint64_t total = OPERAND_OF(lowest_bit(members), 2);
    EACH(lane, members & (members - 1)) {
        uint64_t value = OPERAND_OF(lane, 2);
        switch (mode) {
            case ATOMIC_OP_ADD: total += value; break;
            case ATOMIC_OP_AND: total &= value; break;
            case ATOMIC_OP_OR: total |= value; break;
            case ATOMIC_OP_XOR: total ^= value; break;
            default: total = (sort_key(value, type) < sort_key(total, type)) == (mode == ATOMIC_OP_MIN) ? value : total;
        }
    }
    EACH(lane, members) OPERAND_OF(lane, 1) = total;
    return true;
}

/* Operands: members, the leader's lane, whether this is the leader. */
COLLECTIVE(elect) {
    uint32_t leader = lowest_bit(members);
    EACH(lane, members) OPERAND_OF(lane, 1) = leader, OPERAND_OF(lane, 2) = lane == leader;
    return true;
}

HANDLER(active_mask) {
    uint64_t* result = OPERAND(0);
    EACH(lane, mask) result[lane] = mask;
    return true;
}

const OpKind ricci_collective_ops[] = {
    {"bar.warp.sync", ricci_wait_for_members, true, synchronize},
    {"shfl", ricci_wait_for_members, true, shuffle},
    {"vote", ricci_wait_for_members, true, vote},
    {"match", ricci_wait_for_members, true, match},
    {"redux", ricci_wait_for_members, true, reduce},
    {"elect", ricci_wait_for_members, true, elect},
    {"active_mask", active_mask},
    {NULL},
};
