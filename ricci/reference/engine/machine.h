/* The machine that runs decoded PTX: warps of 32 lanes, and one handler for each operation.
 *
 * A register holds 64 bits in each lane. Bits above an instruction's type mean nothing, so readers mask
 * them, and a predicate is bit 0. Loads and conversions extend to all 64, as they may write a wider register. */
#ifndef RICCI_MACHINE_H
#define RICCI_MACHINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "enums.h" /* generated from enums.py */
#include "regions.h"
#include "vectors.h"

enum { WARP_SIZE = 32, MAX_THREADS = 1024, BARRIERS = 16, WARPGROUP_WARPS = 4, CACHE_LINE = 64, MAX_HELPERS = 63 };

typedef uint64_t Lanes[WARP_SIZE];
typedef struct Warp Warp;
typedef struct Op Op;

/* Runs `op` in the lanes of `mask`. Returns false to stop the worker, with `Worker.stop` filled in. */
typedef bool (*Handler)(Warp* warp, const Op* op, uint32_t mask);
/* Completes an operation for which every lane of `members` has waited, perhaps at different instructions. */
typedef bool (*Collective)(Warp* warp, uint32_t members);

typedef struct {
    const char* name;
    Handler run;
    bool changes_flow; /* it may branch, make lanes wait, or end them */
    Collective collective;
    bool aligned; /* all 32 lanes must be at this very instruction */
} OpKind;

/* An operation's place in PTX's memory model; see semantics.py. */
typedef struct {
    uint8_t order; /* a MemoryOrder */
    uint8_t scope; /* a ThreadScope */
    uint8_t proxy; /* a Proxy */
    uint8_t fence; /* a Fence */
    uint8_t fenced_space; /* a Space */
} Semantics;

struct Op {
    OpKind kind;
    const int64_t* slots; /* operands: a register, or the complement of a constant's index */
    const int64_t* immediates; /* constants from the decoder; each handler's comment lists its own */
    int64_t slot_count;
    int64_t guard; /* a slot, if `guarded` */
    bool guarded, guard_negated;
    Semantics semantics;
};

typedef struct {
    Reason reason;
    Warp* warp;
    const Op* op;
    uint32_t lanes;
    Space space;
    uint64_t address, nbytes, alignment;
    bool write;
    const char* message;
} Stop;

typedef struct {
    uint32_t arrived, expected; /* in threads; `expected` is 0 when all that are left take part */
    uint32_t waiting; /* warps */
    uint32_t votes, voters;
} Barrier;

typedef struct Program Program;
typedef struct Worker Worker;
typedef struct AccessEvent AccessEvent;
typedef struct Counters Counters;
typedef struct Team Team;
typedef struct Claimant Claimant;
typedef struct Cluster Cluster;
typedef struct AsyncCopy AsyncCopy;
typedef struct Matrices Matrices;
typedef struct PendingWgmma PendingWgmma;
/* The search for hazards, and its state; see checker.h. Each pointer to one is NULL in a launch that is not checked. */
typedef struct Checker Checker;
typedef struct ClusterChecks ClusterChecks;
typedef struct BlockChecks BlockChecks;
typedef struct WarpChecks WarpChecks;

/* Asynchronous copies that have not completed, oldest first. */
typedef struct {
    AsyncCopy *first, **end;
    uint64_t issued, completed, commits;
} CopyQueue;

/* A warp's `wgmma` products that have not been waited for, oldest first. The counts are of groups. */
typedef struct {
    PendingWgmma *first, **end;
    uint64_t commits, completed;
} WgmmaQueue;

/* Signs, in a loop's current iteration, that it is waiting for another thread. */
enum { SLEPT = 1, POLLED_MEMORY = 2, POLLED_MBARRIER = 4, POLLED_ATOMICALLY = 8 };

typedef struct {
    const Op* op;
    uint32_t lane;
    int64_t arrivals, bytes; /* what the mbarrier's phase still lacked */
} FailedWait;

typedef struct {
    Cluster* cluster;
    Warp* warps;
    uint8_t* shared;
    uint32_t index[3], rank, live_warps;
    /* The named barriers, then one for each warpgroup. */
    Barrier barriers[BARRIERS + MAX_THREADS / WARP_SIZE / WARPGROUP_WARPS];
    CopyQueue incoming; /* copies that an mbarrier of this block counts */
    BlockChecks* checks;
} Block;

struct Warp {
    const Program* program;
    Worker* worker;
    Block* block;
    Lanes *registers, *constants;
    uint8_t* local;
    uint32_t pc[WARP_SIZE]; /* the index of each lane's next operation */
    uint32_t number;
    /* Masks of lanes. */
    uint32_t live; /* have not exited */
    uint32_t at_collective; /* wait for other lanes, at a shuffle for example */
    uint32_t at_barrier; /* wait at a barrier of the block */
    uint32_t at_cluster; /* wait at the cluster's barrier */
    uint32_t arrived_at_cluster; /* have arrived in that barrier's current phase */
    uint32_t owes_cluster_wait; /* have arrived there, and not yet run barrier.cluster.wait */
    uint32_t parked; /* have looped for so long that the other lanes go first */
    bool arrived; /* the block's barrier has counted this warp */
    /* For detecting spin loops; see control.c. */
    bool yielded, stuck_on_mbarrier;
    uint32_t polled, polling_loops, starvation;
    uint64_t changes_seen;
    FailedWait failed_wait;
    CopyQueue groups[ASYNC_GROUP_COUNT][WARP_SIZE];
    WgmmaQueue wgmmas;
    WarpChecks* checks;
};

/* The blocks that start and end together: one, unless the launch has clusters. */
struct Cluster {
    Cluster* next;
    Block* blocks;
    Warp* warps;
    void* storage;
    uint64_t serial;
    uint32_t index[3], live_warps;
    uint32_t stuck_turns; /* consecutive turns in which its warps only spun on mbarriers */
    bool has_async_work, has_arrivals;
    ClusterChecks* checks;
};

/* What a launch runs: its code, its shape and its memory map. Nothing here changes once the launch has started, so
 * workers can share it. */
struct Program {
    /* Filled in by Python. */
    const Op* ops;
    Lanes* constants;
    uint64_t op_count, entry, register_count, constant_count;
    uint64_t local_bytes, shared_bytes;
    uint32_t grid[3], block[3], cluster[3];
    uint64_t max_resident; /* clusters */
    bool cooperative;
    Table tables[TABLE_KIND_COUNT];

    /* Derived by ricci_prepare. */
    uint32_t warps_per_block, blocks_per_cluster;
    uint64_t cluster_count;
    uint16_t thread_index[3][MAX_THREADS];
};

/* Hears of an access that has passed its checks, before any bytes move. Returns false to stop the worker. */
typedef bool (*AccessHook)(void* context, const AccessEvent* event);

/* All that changes while one host thread runs a program's clusters. */
struct Worker {
    const Program* program;
    const Tree* allocated; /* the device's memory, which Python replaces after the kernel's malloc or free */
    AccessHook hook; /* NULL if nobody watches */
    void* hook_context;
    Checker* checker;
    Counters* counters; /* NULL unless a profile counts */
    Team* team; /* NULL while it works alone; see team.h */
    Claimant* claimant; /* likewise */
    bool stays_alone; /* it has had a team */
    uint64_t helped; /* how many clusters that team's helpers ran, if their work was kept */
    uint64_t random; /* the state of a shuffled schedule; 0 for the usual one */
    Stop stop;
    Matrices* matrices; /* scratch space for one matrix product, allocated on first use */
    AsyncCopy* spare_copies; /* a list of completed ones, to reuse */
    uint64_t steps; /* operations run: the scheduler's clock */
    uint64_t changes; /* writes that another thread could see */

    /* The scheduler's state. In a round, each resident cluster has one turn. */
    uint64_t started, end; /* it has yet to start the clusters between these */
    uint64_t resident;
    Cluster *first, *spare; /* lists: the resident clusters; finished ones to reuse */
    Cluster** turn; /* the link to the cluster that runs next */
    uint32_t next_warp;
    bool ran, advanced; /* in this turn: some warp ran; some warp did more than spin on an mbarrier */
    bool polled; /* in this round, some warp seemed to wait for another block */
    uint64_t changes_seen, rounds, polling_rounds, idle_rounds, quiet_rounds, checksum;
    uint64_t admitted_at; /* `steps` when it last started a cluster */
};

/* Also gives each lane its copy of the constants. */
void ricci_prepare(Program* program, const uint64_t* constants);
/* `worker` must be zeroed, and `program` must outlive it. */
void ricci_begin(Worker* worker, const Program* program);
/* Runs about so many steps, or more with a team. */
Reason ricci_resume(Worker* worker, uint64_t steps);
void ricci_end(Worker* worker);
/* The same two for one worker, whatever its team does. */
Reason ricci_run(Worker* worker, uint64_t steps);
void ricci_free_worker(Worker* worker);

/* Every table of operations, each ended by a row with no name, and then NULL. */
extern const OpKind* const ricci_op_tables[];

extern const OpKind ricci_control_ops[], ricci_barrier_ops[], ricci_collective_ops[], ricci_special_ops[],
    ricci_memory_ops[], ricci_atomic_ops[], ricci_integer_ops[], ricci_bit_ops[], ricci_float_ops[],
    ricci_convert_ops[], ricci_matrix_move_ops[], ricci_async_copy_ops[], ricci_mbarrier_ops[], ricci_tensor_copy_ops[],
    ricci_mma_ops[], ricci_wgmma_ops[], ricci_cluster_ops[], ricci_tensor_map_ops[], ricci_texture_ops[];

/* The ricci_release functions wake the lanes whose wait is over. Call them when lanes start to wait, or exit. */
bool ricci_release_collectives(Warp* warp);
/* The handler of every collective operation. Operand 0 is the member mask. */
bool ricci_wait_for_members(Warp* warp, const Op* op, uint32_t mask);
bool ricci_release_barriers(Warp* warp);
void ricci_release_cluster_barrier(Worker* worker, Cluster* cluster);
void ricci_discard_wgmmas(Warp* warp);
/* Whether a copy from this block's shared memory to another block is still pending. */
bool ricci_is_copied_from(const Program* program, const Block* block);
void ricci_free_spare_copies(Worker* worker);
/* Empties a cluster's queues. Pending bulk stores take effect if `completes_stores`; all else is dropped. */
void ricci_finish_async_work(Worker* worker, Cluster* cluster, bool completes_stores);

#ifdef __GNUC__
static inline int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }
static inline int bit_length(uint64_t bits) { return bits ? 64 - __builtin_clzll(bits) : 0; }
#else
#include <intrin.h>
static inline int lowest_bit(uint32_t bits) {
    unsigned long index;
    return _BitScanForward(&index, bits), (int)index;
}

static inline int bit_length(uint64_t bits) {
    unsigned long index;
    return _BitScanReverse64(&index, bits) ? (int)index + 1 : 0;
}
#endif

static inline uint64_t popcount(uint64_t value) {
    value -= value >> 1 & UINT64_MAX / 3;
    value = (value & UINT64_MAX / 5) + (value >> 2 & UINT64_MAX / 5);
    return ((value + (value >> 4)) & UINT64_MAX / 17) * (UINT64_MAX / 255) >> 56;
}

static inline uint64_t low_bits(uint64_t count) { return count >= 64 ? UINT64_MAX : (UINT64_C(1) << count) - 1; }

static inline uint64_t* slot(const Warp* warp, int64_t index) {
    return index < 0 ? warp->constants[~index] : warp->registers[index];
}

/* The operation at which a lane waits. */
static inline const Op* waited_at(const Warp* warp, int lane) { return &warp->program->ops[warp->pc[lane] - 1]; }

/* Whether all 32 lanes are at one instruction, as they mostly are. */
static inline bool is_converged(const Warp* warp) {
    uint32_t spread = 0;
    for (int lane = 0; lane < WARP_SIZE; lane++) spread |= warp->pc[lane] ^ warp->pc[0];
    return !spread;
}

static inline bool is_uniform(const uint64_t* lanes) {
    uint64_t spread = 0;
    for (int lane = 0; lane < WARP_SIZE; lane++) spread |= lanes[lane] ^ lanes[0];
    return !spread;
}

static inline bool is_watched(const Worker* worker) { return worker->hook || worker->checker || worker->counters; }

static inline uint32_t runnable(const Warp* warp) {
    return warp->live & ~warp->at_collective & ~warp->at_barrier & ~warp->at_cluster;
}

static inline bool stop(Warp* warp, const Op* op, uint32_t lanes, Reason reason) {
    Stop* why = &warp->worker->stop;
    why->reason = reason, why->warp = warp, why->op = op, why->lanes = lanes;
    return false;
}

static inline bool report_as(Reason reason, Warp* warp, const Op* op, uint32_t lane, const char* message) {
    warp->worker->stop.message = message;
    return stop(warp, op, 1u << lane, reason);
}

static inline bool report_misuse(Warp* warp, const Op* op, uint32_t lane, const char* message) {
    return report_as(REASON_MISUSE, warp, op, lane, message);
}

#define HANDLER(name) static bool name(Warp* warp, const Op* op, uint32_t mask)
#define HOT_HANDLER(name) VECTORIZED(bool, name, (Warp * warp, const Op* op, uint32_t mask), (warp, op, mask))
#define COLLECTIVE(name) static bool name(Warp* warp, uint32_t members)
#define OPERAND(position) slot(warp, op->slots[position])
/* One waiting lane's operand. */
#define OPERAND_OF(lane, position) slot(warp, waited_at(warp, lane)->slots[position])[lane]
#define EACH(lane, lanes)                                                                             \
    for (uint32_t lane##s_left = (lanes), lane; lane##s_left && (lane = lowest_bit(lane##s_left), 1); \
         lane##s_left &= lane##s_left - 1)

/* Like EACH, with a second copy of the body for a full warp, which the compiler can unroll and vectorize. */
#define ALL_OR_EACH(lane, lanes, ...) ALL_OR_EACH_AS(INDEPENDENT, lane, lanes, __VA_ARGS__)
/* For lanes that may write to one place. */
#define ALL_OR_EACH_IN_ORDER(lane, lanes, ...) ALL_OR_EACH_AS(UNROLLED, lane, lanes, __VA_ARGS__)
#define ALL_OR_EACH_AS(hint, lane, lanes, ...)                                  \
    if ((lanes) == UINT32_MAX) {                                                \
        hint for (uint32_t lane = 0; lane < WARP_SIZE; lane++) { __VA_ARGS__; } \
    } else {                                                                    \
        EACH(lane, lanes) {                                                     \
            __VA_ARGS__;                                                        \
        }                                                                       \
    }

/* A handler's body that stores `value` in operand 0, from the sources a, b, c and e. `setup` runs once. */
#define IN_EACH_LANE(sources, setup, value)                                                    \
    {                                                                                          \
        uint64_t* result = OPERAND(0);                                                         \
        const uint64_t *as = OPERAND(1), *bs = OPERAND(sources > 1 ? 2 : 1);                   \
        const uint64_t *cs = OPERAND(sources > 2 ? 3 : 1), *es = OPERAND(sources > 3 ? 4 : 1); \
        setup;                                                                                 \
        ALL_OR_EACH(lane, mask, {                                                              \
            uint64_t a = as[lane], b = bs[lane], c = cs[lane], e = es[lane];                   \
            (void)b, (void)c, (void)e;                                                         \
            result[lane] = (value);                                                            \
        })                                                                                     \
        return true;                                                                           \
    }
#define LANEWISE(name, sources, setup, value) HANDLER(name) IN_EACH_LANE(sources, setup, value)
#define HOT_LANEWISE(name, sources, setup, value) HOT_HANDLER(name) IN_EACH_LANE(sources, setup, value)

/* An integer type, as two immediates: its width, and whether it is signed. */
typedef struct {
    uint64_t bits, mask, sign;
} Integer;

static inline Integer integer_type(const int64_t* immediates) {
    Integer type = {immediates[0], low_bits(immediates[0]), immediates[1] ? UINT64_C(1) << (immediates[0] - 1) : 0};
    return type;
}

static inline uint64_t extended(uint64_t value, Integer type) { return ((value & type.mask) ^ type.sign) - type.sign; }
/* A key whose unsigned order is the order of the type's values. */
static inline uint64_t sort_key(uint64_t value, Integer type) { return (value & type.mask) ^ type.sign; }

static inline int64_t clamped(int64_t value, int64_t lowest, int64_t highest) {
    return value < lowest ? lowest : value > highest ? highest : value;
}

/* For types of up to 32 bits. */
static inline int64_t saturated(int64_t value, Integer type) {
    return clamped(value, -(int64_t)type.sign, type.mask - type.sign);
}

/* Whether the comparison has one of these `Outcome`s. It has no branch, so that loops over it are vectorized. */
#define HAS_OUTCOME(a, b, outcomes)                                                                    \
    ((((a) < (b)) & !!((outcomes) & OUTCOME_LESS)) | (((a) == (b)) & !!((outcomes) & OUTCOME_EQUAL)) | \
     (((a) > (b)) & !!((outcomes) & OUTCOME_GREATER)))

#define OUTCOME(a, b) \
    ((a) < (b) ? OUTCOME_LESS : (a) == (b) ? OUTCOME_EQUAL : (a) > (b) ? OUTCOME_GREATER : OUTCOME_UNORDERED)

#endif
