/* Decides what runs next.
 *
 * Within a warp, the lanes with the lowest pc go first, so diverged lanes reconverge. Warps take
 * turns. One cluster is resident at a time, and more only when the resident ones seem to wait for others. */
#include <fenv.h>
#include <stdlib.h>
#include <string.h>

#include "counters.h"
#include "team.h"
#include "watch.h"

enum {
    STEPS_PER_TURN = 1 << 14,
    /* After so many rounds in which no cluster ends, the number of resident clusters doubles. */
    POLLING_ROUNDS_BEFORE_DOUBLING = 32,
    ROUNDS_BEFORE_DOUBLING = 256,
    /* A lone cluster that keeps writing, and shows no sign of waiting, is probably just long. */
    BUSY_STEPS_BEFORE_DOUBLING = 1 << 26,
    IDLE_ROUNDS_BETWEEN_CHECKSUMS = 256,
    MAX_POISONED_LOCAL_BYTES = 4096,
    STUCK_TURNS_BEFORE_REPORT = 1 << 14,
    SHUFFLED_CLUSTERS = 8, /* that start together in a shuffled schedule */
};

const OpKind* const ricci_op_tables[] = {
    ricci_control_ops,     ricci_barrier_ops,    ricci_collective_ops, ricci_special_ops,     ricci_memory_ops,
    ricci_atomic_ops,      ricci_integer_ops,    ricci_bit_ops,        ricci_float_ops,       ricci_convert_ops,
    ricci_matrix_move_ops, ricci_async_copy_ops, ricci_mbarrier_ops,   ricci_tensor_copy_ops, ricci_mma_ops,
    ricci_wgmma_ops,       ricci_cluster_ops,    ricci_tensor_map_ops, ricci_texture_ops,     NULL,
};

static uint32_t passing_guard(const Warp* warp, const Op* op) {
    const uint64_t* guard = slot(warp, op->guard);
    uint64_t lanes = 0;
    for (uint64_t lane = 0; lane < WARP_SIZE; lane++) lanes |= (guard[lane] & 1) << lane;
    return (uint32_t)(op->guard_negated ? ~lanes : lanes);
}

static bool run_observed(Warp* warp, const Op* op, uint32_t mask) {
    if (!(warp->checks ? ricci_run_watched : op->kind.run)(warp, op, mask)) return false;
    if (warp->worker->counters) ricci_count_operation(warp, op, mask);
    return true;
}

/* Runs the lanes of `group` from `at` until they branch, wait, or reach other lanes at `rejoin`. */
static inline bool run_group(Warp* warp, uint32_t group, uint32_t at, uint32_t rejoin, bool is_observed) {
    const Op* ops = warp->program->ops;
    uint32_t first = at, mask = 0;
    for (; at != rejoin; at++) {
        const Op* op = &ops[at];
        if (is_observed && op->guarded && warp->checks) ricci_check_guard(warp, op, group);
        mask = op->guarded ? group & passing_guard(warp, op) : group;
        if (!mask) continue;
        if (op->kind.changes_flow) break;
        if (!(is_observed ? run_observed : op->kind.run)(warp, op, mask)) return false;
    }
    warp->worker->steps += at - first + 1;
    ALL_OR_EACH(lane, group, warp->pc[lane] = at + (at != rejoin))
    return at == rejoin || (is_observed ? run_observed : ops[at].kind.run)(warp, &ops[at], mask);
}

/* A number below `limit`, from xorshift64*. */
static uint64_t random_below(Worker* worker, uint64_t limit) {
    uint64_t state = worker->random;
    state ^= state >> 12, state ^= state << 25, state ^= state >> 27;
    worker->random = state;
    return (state * UINT64_C(0x2545F4914F6CDD1D) >> 32) % limit;
}

/* In a shuffled schedule, half of the turns are passed up, and the rest have lengths of every order. */
static uint64_t turn_length(Worker* worker) {
    if (!worker->random) return STEPS_PER_TURN;
    return random_below(worker, 2) ? STEPS_PER_TURN >> random_below(worker, bit_length(STEPS_PER_TURN)) : 0;
}

VECTORIZED(bool, run_warp, (Warp * warp), (warp)) {
    uint64_t deadline = warp->worker->steps + turn_length(warp->worker);
    warp->yielded = false;
    while (!warp->yielded && warp->worker->steps < deadline) {
        uint32_t ready = runnable(warp) & ~warp->parked, group = 0, earliest = UINT32_MAX, rejoin = UINT32_MAX;
        if (!ready) {
            if (!warp->parked) break;
            warp->parked = 0;
            continue;
        }
        bool spread = !is_converged(warp);
        if (!spread) earliest = warp->pc[0], group = ready;
        EACH(lane, spread ? ready : 0) {
            uint32_t at = warp->pc[lane];
            if (at == earliest) {
                group |= 1u << lane;
            } else if (at < earliest) {
                rejoin = earliest, earliest = at, group = 1u << lane;
            } else if (at < rejoin) {
                rejoin = at;
            }
        }
        /* Two calls, so that the usual one is compiled with no test for the checker or the counters. */
        if (!(warp->checks || warp->worker->counters ? run_group(warp, group, earliest, rejoin, true)
                                                     : run_group(warp, group, earliest, rejoin, false)))
            return false;
    }
    return true;
}

static void free_clusters(Worker* worker, Cluster* cluster) {
    while (cluster) {
        Cluster* next = cluster->next;
        ricci_finish_async_work(worker, cluster, false);
        WATCH(worker, ricci_watch_free(worker, cluster));
        free(cluster->blocks), free(cluster->warps), free(cluster->storage), free(cluster);
        cluster = next;
    }
}

static size_t whole_lines(size_t nbytes) { return (nbytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

static Cluster* new_cluster(Worker* worker) {
    const Program* program = worker->program;
    size_t register_bytes = program->register_count * sizeof(Lanes),
           local_bytes = whole_lines(program->local_bytes * WARP_SIZE);
    size_t shared_bytes = whole_lines(program->shared_bytes);
    Cluster* cluster = calloc(1, sizeof(Cluster));
    if (!cluster) return NULL;
    cluster->blocks = calloc(program->blocks_per_cluster, sizeof(Block));
    cluster->warps = calloc(program->blocks_per_cluster * program->warps_per_block, sizeof(Warp));
    cluster->storage = calloc(program->blocks_per_cluster,
                              CACHE_LINE + shared_bytes + program->warps_per_block * (register_bytes + local_bytes));
    if (!cluster->blocks || !cluster->warps || !cluster->storage) {
        free_clusters(worker, cluster);
        return NULL;
    }
    uint8_t* unused = (uint8_t*)whole_lines((uintptr_t)cluster->storage);
    for (uint32_t rank = 0; rank < program->blocks_per_cluster; rank++) {
        Block* block = &cluster->blocks[rank];
        block->cluster = cluster, block->rank = rank;
        block->warps = &cluster->warps[rank * program->warps_per_block];
        block->shared = unused, unused += shared_bytes;
        for (uint32_t number = 0; number < program->warps_per_block; number++) {
            Warp* warp = &block->warps[number];
            warp->program = program, warp->worker = worker, warp->block = block;
            warp->number = number, warp->constants = program->constants;
            warp->registers = (Lanes*)unused, unused += register_bytes;
            warp->local = unused, unused += local_bytes;
        }
    }
    return cluster;
}

static void reset_block(Worker* worker, Block* block) {
    const Program* program = worker->program;
    uint32_t threads = program->block[0] * program->block[1] * program->block[2], rank = block->rank;
    for (int axis = 0; axis < 3; axis++) {
        block->index[axis] = block->cluster->index[axis] * program->cluster[axis] + rank % program->cluster[axis];
        rank /= program->cluster[axis];
    }
    block->live_warps = program->warps_per_block;
    memset(block->barriers, 0, sizeof(block->barriers));
    memset(block->shared, POISON, program->shared_bytes);
    memset(block->shared, 0, RESERVED_SHARED_BYTES);
    worker->steps += program->shared_bytes / sizeof(Lanes);
    for (uint32_t number = 0; number < program->warps_per_block; number++) {
        Warp* warp = &block->warps[number];
        warp->live = (uint32_t)low_bits(threads - number * WARP_SIZE);
        warp->parked = warp->starvation = warp->arrived_at_cluster = warp->owes_cluster_wait = 0;
        warp->polled = warp->polling_loops = 0, warp->changes_seen = worker->changes;
        if (program->local_bytes <= MAX_POISONED_LOCAL_BYTES)
            memset(warp->local, POISON, program->local_bytes * WARP_SIZE);
        for (int lane = 0; lane < WARP_SIZE; lane++) warp->pc[lane] = (uint32_t)program->entry;
    }
}

/* Starts up to `count` more clusters. */
static bool admit(Worker* worker, uint64_t count) {
    const Program* program = worker->program;
    for (; count && worker->started < worker->end && worker->resident < program->max_resident; count--) {
        Cluster* cluster = worker->spare ? worker->spare : new_cluster(worker);
        if (!cluster) return false;
        worker->spare = cluster->next;
        uint64_t position = cluster->serial = worker->started++;
        for (int axis = 0; axis < 3; axis++) {
            uint32_t extent = program->grid[axis] / program->cluster[axis];
            cluster->index[axis] = position % extent, position /= extent;
        }
        cluster->live_warps = program->blocks_per_cluster * program->warps_per_block;
        for (uint32_t rank = 0; rank < program->blocks_per_cluster; rank++) reset_block(worker, &cluster->blocks[rank]);
        cluster->next = NULL;
        *worker->turn = cluster;
        worker->turn = &cluster->next;
        worker->resident++, worker->admitted_at = worker->steps;
        if (worker->checker && !ricci_watch_start(worker, cluster)) return false;
    }
    return true;
}

static uint64_t checksum_of_registers(const Worker* worker) {
    const Program* program = worker->program;
    uint64_t checksum = 0;
    for (const Cluster* cluster = worker->first; cluster; cluster = cluster->next)
        for (uint32_t index = 0; index < program->blocks_per_cluster * program->warps_per_block; index++) {
            const Warp* warp = &cluster->warps[index];
            for (uint64_t at = 0; runnable(warp) && at < program->register_count; at++)
                for (int lane = 0; lane < WARP_SIZE; lane++)
                    checksum = checksum * 0x100000001B3 + warp->registers[at][lane];
            checksum = checksum * 0x100000001B3 + runnable(warp);
        }
    return checksum | 1;
}

/* In a cooperative grid: whether neither memory nor any register has changed for hundreds of rounds. */
static bool is_livelocked(Worker* worker) {
    const Program* program = worker->program;
    bool may_wait = worker->polled || worker->random; /* in a shuffled round, perhaps nobody ran */
    worker->idle_rounds = may_wait && worker->changes == worker->changes_seen ? worker->idle_rounds + 1 : 0;
    if (!worker->idle_rounds) worker->checksum = 0;
    if (!program->cooperative || !worker->idle_rounds || worker->idle_rounds % IDLE_ROUNDS_BETWEEN_CHECKSUMS)
        return false;
    uint64_t earlier = worker->checksum;
    return (worker->checksum = checksum_of_registers(worker)) == earlier;
}

static Reason report_livelock(Worker* worker) {
    const Program* program = worker->program;
    for (Cluster* cluster = worker->first; cluster; cluster = cluster->next)
        for (uint32_t index = 0; index < program->blocks_per_cluster * program->warps_per_block; index++) {
            Warp* warp = &cluster->warps[index];
            if (!runnable(warp)) continue;
            stop(warp, &program->ops[warp->pc[lowest_bit(runnable(warp))]], runnable(warp), REASON_LIVELOCK);
            return REASON_LIVELOCK;
        }
    return REASON_PAUSED;
}

static bool seems_to_wait(const Worker* worker) {
    if (worker->polling_rounds >= POLLING_ROUNDS_BEFORE_DOUBLING) return true;
    if (worker->resident > 1 || worker->random) return worker->rounds >= ROUNDS_BEFORE_DOUBLING;
    return worker->quiet_rounds >= ROUNDS_BEFORE_DOUBLING ||
           worker->steps - worker->admitted_at >= BUSY_STEPS_BEFORE_DOUBLING;
}

/* Called when every resident cluster has had its turn, so `turn` is the end of their list. */
static bool start_round(Worker* worker) {
    const Program* program = worker->program;
    uint64_t wanted = program->cooperative ? program->cluster_count : worker->random ? SHUFFLED_CLUSTERS : 1;
    if (worker->resident) {
        worker->rounds++, worker->polling_rounds += worker->polled;
        worker->quiet_rounds = worker->changes == worker->changes_seen ? worker->quiet_rounds + 1 : 0;
        wanted = seems_to_wait(worker) ? worker->resident : 0;
        if (wanted && worker->team && !ricci_disband(worker)) wanted = 0;
    }
    if (wanted) worker->rounds = worker->polling_rounds = worker->quiet_rounds = 0;
    worker->polled = false, worker->changes_seen = worker->changes;
    bool admitted = admit(worker, wanted);
    worker->turn = &worker->first;
    return admitted;
}

static void end_turn(Worker* worker, Cluster* cluster) {
    cluster->stuck_turns = worker->advanced ? 0 : cluster->stuck_turns + 1;
    worker->next_warp = 0, worker->ran = worker->advanced = false;
    if (cluster->live_warps) {
        worker->turn = &cluster->next;
        return;
    }
    ricci_finish_async_work(worker, cluster, true);
    WATCH(worker, ricci_watch_end(worker, cluster));
    *worker->turn = cluster->next;
    cluster->next = worker->spare, worker->spare = cluster;
    worker->resident--, worker->rounds = worker->polling_rounds = 0;
}

Reason ricci_run(Worker* worker, uint64_t steps) {
    const Program* program = worker->program;
    uint64_t deadline = worker->steps + steps;
    while (worker->steps < deadline) {
        Cluster* cluster = *worker->turn;
        if (!cluster) {
            if (is_livelocked(worker) && report_livelock(worker) == REASON_LIVELOCK) return REASON_LIVELOCK;
            if (!start_round(worker)) return REASON_NO_MEMORY;
            if (!worker->first) return REASON_FINISHED;
        } else if (worker->random && !worker->next_warp && !worker->ran && random_below(worker, 4)) {
            worker->turn = &cluster->next; /* it passes up its turn */
        } else if (worker->next_warp < program->blocks_per_cluster * program->warps_per_block) {
            Warp* warp = &cluster->warps[worker->next_warp];
            if (runnable(warp)) {
                uint64_t before = worker->steps;
                worker->ran = true;
                if (!run_warp(warp)) return worker->stop.reason;
                if (worker->steps == before) {
                    /* It passed up its turn. */
                } else if (!warp->yielded || !warp->stuck_on_mbarrier) {
                    worker->advanced = true;
                } else if (cluster->stuck_turns > STUCK_TURNS_BEFORE_REPORT) {
                    stop(warp, warp->failed_wait.op, 1u << warp->failed_wait.lane, REASON_STUCK_ON_MBARRIER);
                    return REASON_STUCK_ON_MBARRIER;
                }
            }
            worker->next_warp++;
        } else if (cluster->live_warps && !worker->ran) {
            Warp* stuck = cluster->warps;
            while (!stuck->live) stuck++;
            stop(stuck, waited_at(stuck, lowest_bit(stuck->live)), stuck->live, REASON_DEADLOCK);
            return REASON_DEADLOCK;
        } else {
            end_turn(worker, cluster);
        }
    }
    return REASON_PAUSED;
}

void ricci_prepare(Program* program, const uint64_t* constants) {
    const uint32_t *block = program->block, *grid = program->grid, *cluster = program->cluster;
    program->warps_per_block = (block[0] * block[1] * block[2] + WARP_SIZE - 1) / WARP_SIZE;
    program->blocks_per_cluster = cluster[0] * cluster[1] * cluster[2];
    program->cluster_count = (uint64_t)grid[0] * grid[1] * grid[2] / program->blocks_per_cluster;
    for (uint32_t thread = 0, x = 0, y = 0, z = 0; thread < program->warps_per_block * WARP_SIZE; thread++) {
        program->thread_index[0][thread] = x, program->thread_index[1][thread] = y,
        program->thread_index[2][thread] = z;
        if (++x == block[0]) x = 0, y++;
        if (y == block[1]) y = 0, z++;
    }
    for (uint64_t index = 0; index < program->constant_count; index++)
        for (int lane = 0; lane < WARP_SIZE; lane++) program->constants[index][lane] = constants[index];
}

void ricci_begin(Worker* worker, const Program* program) {
    worker->program = program, worker->turn = &worker->first, worker->end = program->cluster_count;
}

Reason ricci_resume(Worker* worker, uint64_t steps) {
    /* The process may flush subnormals, as after torch.set_flush_denormal. */
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    worker->stop.reason = worker->team ? ricci_run_team(worker) : ricci_run(worker, steps);
    fesetenv(&callers);
    return worker->stop.reason;
}

void ricci_end(Worker* worker) {
    if (worker->team) ricci_disband(worker);
    ricci_free_worker(worker);
}

void ricci_free_worker(Worker* worker) {
    free_clusters(worker, worker->first);
    free_clusters(worker, worker->spare);
    ricci_free_spare_copies(worker);
    free(worker->matrices);
    worker->first = worker->spare = NULL, worker->matrices = NULL;
}
