/* Barriers that live in shared memory, and count both arrivals and the bytes of asynchronous copies.
 *
 * Operand 0 is the address, and the first immediates are those of an access. */
#include <string.h>

#include "async_copy.h"
#include "watch.h"

enum { LIMIT = 1 << 20, VALID = 1, MODE = FIRST_OTHER_IMMEDIATE };

typedef struct {
    int64_t pending, expected, bytes;
    uint64_t phase, mark;
} State;

static State unpacked(uint64_t word) {
    Integer byte_count = {21, low_bits(21), LIMIT};
    return (State){word & (LIMIT - 1), word >> 20 & (LIMIT - 1), extended(word >> 40, byte_count), word >> 61 & 1,
                   word >> 62};
}

static uint64_t word_at(const uint8_t* host) {
    uint64_t word;
    return memcpy(&word, host, 8), word;
}

/* Writes the mbarrier's state, and starts the next phase if this one is complete. */
static void store(Block* owner, uint8_t* host, State state) {
    Worker* worker = owner->warps->worker;
    if (!state.pending && !state.bytes) {
        state.phase ^= 1, state.pending = state.expected;
        WATCH(worker, ricci_watch_mbarrier_phase(owner, host));
    }
    uint64_t word = state.pending | state.expected << 20 | (state.bytes & low_bits(21)) << 40;
    word |= state.phase << 61 | state.mark << 62;
    memcpy(host, &word, 8);
    worker->changes++;
}

typedef struct {
    uint8_t* host; /* NULL if the worker has stopped */
    Block* owner;
} Found;

static Found locate_barrier(Access access, uint32_t lane, uint64_t address) {
    bool must_be_valid = access.kind != ACCESS_KIND_STORE;
    uint8_t* host = ricci_locate(&access, lane, address);
    const char* message = NULL;
    if (host && access.found_in != SPACE_SHARED) message = "an mbarrier must be in shared memory. Move it there.";
    else if (host && must_be_valid && unpacked(word_at(host)).mark != VALID)
        message =
            access.owner == access.warp->block
                ? "this mbarrier is not initialized, or was overwritten. Run mbarrier.init, then synchronize the block."
                : "this mbarrier of another block is not initialized. Run mbarrier.init, then synchronize the cluster.";
    Reason reason = access.found_in == SPACE_SHARED ? REASON_TOO_EARLY : REASON_MISUSE;
    if (message) report_as(reason, access.warp, access.op, lane, message);
    return (Found){message ? NULL : host, access.owner};
}

static uint8_t* operand_barrier(Warp* warp, const Op* op, uint32_t lane, AccessKind kind) {
    Access access = access_of(warp, op, 8, kind);
    uint64_t address = address_in(op, OPERAND(0)[lane]);
    if (access.space == SPACE_SHARED && address >> RANK_SHIFT)
        access.space = SPACE_CLUSTER; /* to reach the clearer message below */
    Found found = locate_barrier(access, lane, address);
    if (!found.host || found.owner == warp->block) return found.host;
    return report_misuse(warp, op, lane, "a thread may only arrive at an mbarrier of another block. Use its own."),
           NULL;
}

AsyncCopy* ricci_issue_with_mbarrier(Warp* warp, const Op* op, uint32_t lane, uint64_t barrier, const Block* target) {
    Found found =
        locate_barrier((Access){warp, op, SPACE_CLUSTER, 8, 8, ACCESS_KIND_MBARRIER_SIGNAL}, lane, (uint32_t)barrier);
    if (found.host && found.owner != target)
        return report_misuse(warp, op, lane, "the mbarrier is not in the block that is written to. Map both."), NULL;
    AsyncCopy* copy = found.host ? ricci_issue(warp, op, &found.owner->incoming) : NULL;
    if (copy) copy->barrier = found.host;
    return copy;
}

/* Completes the copies that this barrier counts, oldest first, until its phase ends. */
static void complete_copies(Warp* warp, Block* owner, uint8_t* host) {
    CopyQueue* queue = &owner->incoming;
    uint64_t phase = unpacked(word_at(host)).phase;
    for (AsyncCopy** link = &queue->first; *link && unpacked(word_at(host)).phase == phase;) {
        AsyncCopy done = **link;
        if (done.barrier != host) {
            link = &(*link)->next;
            continue;
        }
        if (done.then_arrive) ricci_complete_first(warp->worker, done.then_arrive, done.issued_before);
        WATCH(warp->worker, ricci_watch_mbarrier_signal(owner, &done));
        ricci_complete(warp->worker, queue, link);
        State state = unpacked(word_at(host));
        state.bytes -= done.nbytes, state.pending -= done.then_arrive && state.pending;
        store(owner, host, state);
    }
}

/* Operand 1: the count of arrivals. */
HANDLER(initialize) {
    EACH(lane, mask) {
        uint32_t count = (uint32_t)OPERAND(1)[lane];
        uint8_t* host = operand_barrier(warp, op, lane, ACCESS_KIND_STORE);
        if (!host) return false;
        if (!count || count >= LIMIT)
            return report_as(REASON_BAD_SYNC, warp, op, lane, "an mbarrier's count must be from 1 to 2^20 - 1.");
        WATCH(warp->worker, ricci_watch_mbarrier_init(warp->block, host));
        store(warp->block, host, (State){count, count, 0, 0, VALID});
    }
    return true;
}

HANDLER(invalidate) {
    EACH(lane, mask) {
        uint8_t* host = operand_barrier(warp, op, lane, ACCESS_KIND_STORE);
        if (!host) return false;
        memset(host, 0, 8);
    }
    return true;
}

/* Operands from 1: the state before, arrivals, more bytes to expect. */
HANDLER(arrive) {
    EACH(lane, mask) {
        int64_t count = (uint32_t)OPERAND(2)[lane], bytes = (int32_t)OPERAND(3)[lane];
        Access access = access_of(warp, op, 8, ACCESS_KIND_MBARRIER_ARRIVE);
        Found found = locate_barrier(access, lane, address_in(op, OPERAND(0)[lane]));
        uint8_t* host = found.host;
        if (!host) return false;
        if (count > unpacked(word_at(host)).pending) complete_copies(warp, found.owner, host);
        State state = unpacked(word_at(host));
        OPERAND(1)[lane] = word_at(host);
        state.pending -= count, state.bytes += bytes, state.expected -= op->immediates[MODE] & ARRIVAL_DROP ? count : 0;
        if (state.pending < 0 || state.expected < 0)
            return report_as(REASON_BAD_SYNC, warp, op, lane,
                             "more arrivals than this phase of the mbarrier expects. Check its count.");
        if (state.bytes <= -LIMIT || state.bytes >= LIMIT)
            return report_misuse(warp, op, lane, "an mbarrier counts up to 2^20 - 1 bytes. Expect fewer in one phase.");
        if (op->immediates[MODE] & ARRIVAL_NO_COMPLETE && !state.pending && !state.bytes)
            return report_as(REASON_BAD_SYNC, warp, op, lane,
                             "this arrival completes the phase. Leave .noComplete out.");
        WATCH(warp->worker, ricci_watch_mbarrier_arrival(warp, op, lane, found.owner, host));
        store(found.owner, host, state);
    }
    return true;
}

/* Arrives once the thread's copies so far have completed. Without .noinc (the mode), the pending count rises by one. */
HANDLER(arrive_after_copies) {
    EACH(lane, mask) {
        uint8_t* host = operand_barrier(warp, op, lane, ACCESS_KIND_MBARRIER_ARRIVE);
        AsyncCopy* copy = host ? ricci_issue(warp, op, &warp->block->incoming) : NULL;
        if (!copy) return false;
        copy->barrier = host, copy->then_arrive = &warp->groups[ASYNC_GROUP_CP_ASYNC][lane];
        copy->issued_before = copy->then_arrive->issued;
        State state = unpacked(word_at(host));
        state.pending += op->immediates[MODE] && state.pending < LIMIT - 1;
        WATCH(warp->worker, ricci_watch_issue(warp, op, lane, copy));
        store(warp->block, host, state);
    }
    return true;
}

/* Operands from 1: the result; the state that an arrival returned or, with .parity (the mode), the phase's parity. */
HANDLER(test_phase) {
    /* Mostly all lanes ask the same, and then the first one's answer is everyone's. */
    if (mask == UINT32_MAX && !is_watched(warp->worker) && is_uniform(OPERAND(0)) && is_uniform(OPERAND(2))) {
        uint64_t* results = OPERAND(1);
        if (!test_phase(warp, op, 1)) return false;
        for (int lane = 1; lane < WARP_SIZE; lane++) results[lane] = results[0];
        if (!results[0]) warp->failed_wait.lane = WARP_SIZE - 1;
        return true;
    }
    EACH(lane, mask) {
        uint64_t phase = op->immediates[MODE] ? OPERAND(2)[lane] & 1 : unpacked(OPERAND(2)[lane]).phase;
        uint8_t* host = operand_barrier(warp, op, lane, ACCESS_KIND_MBARRIER_TEST);
        if (!host) return false;
        if (unpacked(word_at(host)).phase == phase) complete_copies(warp, warp->block, host);
        State state = unpacked(word_at(host));
        if ((OPERAND(1)[lane] = state.phase != phase)) {
            WATCH(warp->worker, ricci_watch_mbarrier_wait(warp, op, lane, host));
            continue;
        }
        warp->polled |= POLLED_MBARRIER;
        warp->failed_wait = (FailedWait){op, lane, state.pending, state.bytes};
    }
    return true;
}

LANEWISE(pending_count, 1, , unpacked(a).pending)

const OpKind ricci_mbarrier_ops[] = {
    {"mbarrier.init", initialize},
    {"mbarrier.inval", invalidate},
    {"mbarrier.arrive", arrive},
    {"mbarrier.arrive_after_copies", arrive_after_copies},
    {"mbarrier.test", test_phase},
    {"mbarrier.pending_count", pending_count},
    {NULL},
};
