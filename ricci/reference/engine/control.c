/* Branches, and the end of a thread. Each lane's `pc` has already moved past the operation. */
#include "watch.h"

/* Lanes that have left a loop wait to reconverge with those still in it. In case the loop is waiting for them, they
 * run on after 16 iterations of spinning on a lock or an mbarrier, 512 on a flag, or 65,536 of any other loop. */
enum { STARVATION_LIMIT = 1 << 16, COST_OF_CONTENDING = 1 << 12, COST_OF_WATCHING = 1 << 7 };
enum { POLLING_LOOPS_PER_TURN = 64 };

/* A loop may be waiting for another warp, or for lanes of its own that it keeps from running. */
static void note_loop(Warp* warp, uint32_t looping) {
    Worker* worker = warp->worker;
    bool spinning = warp->polled && worker->changes == warp->changes_seen;
    warp->stuck_on_mbarrier = spinning && (warp->polled & ~SLEPT) == POLLED_MBARRIER;
    worker->polled |=
        warp->polled & POLLED_MEMORY || warp->polled == SLEPT || (spinning && warp->polled & POLLED_ATOMICALLY);
    uint32_t cost = !spinning                                              ? 1
                    : warp->polled & (POLLED_ATOMICALLY | POLLED_MBARRIER) ? COST_OF_CONTENDING
                                                                           : COST_OF_WATCHING;
    warp->yielded = spinning || (warp->polled && ++warp->polling_loops % POLLING_LOOPS_PER_TURN == 0);
    warp->polled = 0, warp->changes_seen = worker->changes;
    if (!(runnable(warp) & ~looping)) {
        warp->starvation = 0;
    } else if ((warp->starvation += cost) >= STARVATION_LIMIT) {
        warp->starvation = 0, warp->parked |= looping;
    }
}

/* Immediates: the target. */
HANDLER(jump) {
    uint32_t target = (uint32_t)op->immediates[0];
    ALL_OR_EACH(lane, mask, warp->pc[lane] = target)

    if (&warp->program->ops[target] <= op) note_loop(warp, mask);
    return true;
}

/* The target has been through local memory, where a kernel can overwrite it. */
HANDLER(jump_indirect) {
    const uint64_t* target = OPERAND(0);
    EACH(lane, mask) {
        if (target[lane] >= warp->program->op_count) return stop(warp, op, 1u << lane, REASON_BAD_JUMP);
        warp->pc[lane] = (uint32_t)target[lane];
    }
    return true;
}

HANDLER(exit_thread) {
    WATCH(warp->worker, ricci_watch_exit(warp, op, mask));
    warp->live &= ~mask;
    if (!warp->live) warp->block->live_warps--, warp->block->cluster->live_warps--;
    if (!warp->block->live_warps && ricci_is_copied_from(warp->program, warp->block))
        return report_as(REASON_TOO_EARLY, warp, op, lowest_bit(mask),
                         "the block exits while a copy from its shared memory is under way. "
                         "Wait for the copy in the block that gets it, then synchronize the cluster.");
    if (warp->block->cluster->has_arrivals) ricci_release_cluster_barrier(warp->worker, warp->block->cluster);
    return ricci_release_collectives(warp) && ricci_release_barriers(warp);
}

HANDLER(ask_host) { return stop(warp, op, mask, REASON_REQUESTED); }

/* Threads run one at a time and every write is visible at once, so a fence or a sleep has nothing to do. It only tells
 * the scheduler that the loop around it may be waiting. */
HANDLER(note_sleep) { return warp->polled |= SLEPT, true; }

HANDLER(fence) {
    WATCH(warp->worker, ricci_watch_fence(warp, op, mask));
    return op->semantics.fence == FENCE_PROXY || note_sleep(warp, op, mask);
}

/* Kernels run one at a time, so the previous grid has always finished. */
HANDLER(wait_for_grid) { return WATCH(warp->worker, ricci_watch_grid_wait(warp, mask)), true; }

HANDLER(launch_dependents) { return true; }

/* Follows a load that could see another thread's write, such as a volatile one. */
HANDLER(note_poll) { return warp->polled |= POLLED_MEMORY, true; }

const OpKind ricci_control_ops[] = {
    {"jump", jump, true},         {"jump_indirect", jump_indirect, true},
    {"exit", exit_thread, true},  {"stop", ask_host, true},
    {"poll", note_poll},          {"fence", fence},
    {"grid.wait", wait_for_grid}, {"grid.launch_dependents", launch_dependents},
    {"nanosleep", note_sleep},    {NULL},
};
