/* Looks for hazards while a worker runs. The handlers tell it of each access and each synchronization.
 *
 * ordering.c keeps the clocks that say what happens before what, races.c compares each access with the shadow,
 * divergence.c checks barriers, undefined.c follows unwritten values, pointers.c follows pointers, and nans.c finds
 * the first NaN. */
#ifndef RICCI_CHECKER_H
#define RICCI_CHECKER_H

#include "async_copy.h"
#include "clock.h"
#include "footprints.h"

enum { MAX_STORE_BYTES = 64, MAX_HAZARDS = 64, REMEMBERED_GROUPS = 64, WGMMA_GROUPS = ASYNC_GROUP_COUNT, GROUP_KINDS };

/* One side of a hazard. */
typedef struct {
    uint32_t op, block, thread;
    Agent agent;
    bool writes;
} Party;

typedef struct {
    Problem problem;
    Party earlier, later;
    Space space;
    uint32_t rank;
    uint64_t address, nbytes; /* in global memory, the host address, unless it is out of bounds */
    uint64_t detail; /* see `Problem` */
    double operands[3];
} Hazard;

/* What the checker needs to know of an operation, from checks/flows.py. */
typedef struct {
    int64_t flow; /* a Flow */
    int64_t first_result, end_of_results, first_source, end_of_sources; /* positions among its slots */
    int64_t first_control, end_of_controls; /* slots that must be defined, such as addresses */
    int64_t observes; /* it is a strong read whose result is used */
    int64_t is_strong; /* it is a plain load that counts as relaxed */
    int64_t extent; /* unless it is 0: the number of the variable that its result points into */
    int64_t keeps_pointer; /* its result points where its first source does */
    int64_t result_bits; /* a mask of those that can vary */
    int64_t format; /* of an operation that can make a NaN; otherwise NOT_A_FLOAT */
    int64_t is_pair; /* it works on each half of its registers separately */
} OpFacts;

/* An array or a variable, from checks/extents.py. Extents are numbered from 1. */
typedef struct {
    uint64_t space, start, nbytes;
    uint64_t parameter, address; /* for an argument: where the pointer to it is among the parameters, and its value */
    uint64_t run_bytes, axis_count; /* a strided view is runs of bytes with gaps between them */
    struct {
        uint64_t stride, length;
    } axes[MAX_STRIDED_AXES]; /* the widest stride first */
} Extent;

typedef struct {
    uint32_t lanes;
    int32_t extent;
} Pointer;

/* For each byte of shared or local memory: its defined bits, and the origin of the others. */
typedef struct {
    uint8_t* defined;
    uint16_t* origins;
    bool has_origins;
} Definedness;

/* The last undefined value that each lane got from one operation. */
typedef struct {
    uint32_t lanes;
    struct {
        Party party;
        Location at;
    } reads[WARP_SIZE];
} Origin;

/* A launch or a copy that may run at the same time as this launch. */
typedef struct {
    Footprint footprint;
    bool is_previous_grid; /* griddepcontrol.wait orders it */
    bool was_heard; /* this launch has acquired a flag or a lock that it wrote */
} EarlierWork;

struct WarpChecks {
    uint32_t id; /* as in a stamp */
    uint32_t time; /* of its accesses now. It moves on whenever the warp publishes them. */
    uint32_t synced; /* every lane knows of every lane's accesses up to this time, whatever its clock says */
    Clock* clocks[WARP_SIZE];
    uint32_t arrival_times[BARRIERS];
    uint32_t wgmmas; /* issued so far, which is the time of that agent */
    uint32_t commits[GROUP_KINDS][WARP_SIZE], commit_times[GROUP_KINDS][REMEMBERED_GROUPS][WARP_SIZE];
    uint32_t last_access[WARP_SIZE]; /* the operation, if the lane has made one since its last barrier */

    /* For each register. A lane's undefined bits are 0 unless it is among the register's `undefined_lanes`. */
    bool has_undefined;
    uint32_t* undefined_lanes;
    Lanes* undefined;
    uint16_t (*origins)[WARP_SIZE];
    Pointer* pointers;
    Definedness local;
};

/* An mbarrier, or the barrier of a cluster. */
typedef struct {
    Clock *arriving, *completed;
} Phases;

typedef struct {
    Clock* clock;
    uint32_t warps, earlier_warps; /* that have arrived; that took part the last time */
    const Op* op; /* at which the first of them did */
} BarrierChecks;

/* A warp's last access to the shared memory of another block. */
typedef struct {
    Stamp stamp;
    uint32_t phase; /* of the cluster's barrier then */
    uint64_t address;
} Visit;

struct BlockChecks {
    uint32_t serial;
    Page* pages; /* of its shared memory */
    BarrierChecks barriers[BARRIERS];
    Map mbarriers; /* `Phases`, by host address */
    Definedness shared;
    Visit* visits; /* by each warp of the cluster */
    Clock* exited; /* what its threads knew when they exited */
    uint32_t phases_awaited; /* at the cluster's barrier */
};

struct ClusterChecks {
    uint32_t now; /* the latest time that was handed out */
    bool is_complete; /* all its parts were allocated */
    bool has_released; /* to other clusters */
    Phases barrier;
    uint32_t phase; /* how often that has completed */
    Map releases; /* the clock of each flag within one block or the cluster; see `release_key` */
};

/* Neighbouring lanes of an event that have one clock, and whose addresses are the same or follow on. */
typedef struct {
    uint32_t first, lanes;
    uint64_t nbytes; /* of them all; the event's own if they share an address */
} Run;

struct Checker {
    /* Filled in by Python. */
    const OpFacts* facts;
    const uint64_t* register_masks;
    uint32_t enabled, fatal; /* a bit for each HazardKind */
    bool has_observers; /* whether any operation `observes`. If none does, releases need no record. */
    bool specializes_warps;
    bool acquires_widely; /* whether any operation acquires beyond the cluster */
    int producer; /* a Producer */
    const Extent* extents;
    Table host_arrays; /* with those that overlap or touch merged */
    EarlierWork* earlier;
    uint32_t extent_count, earlier_count;
    bool keeps_history;
    const Program* program;

    Findings findings[MAX_HELPERS]; /* of a team whose work was kept */
    uint32_t findings_count;
    Hazard hazards[MAX_HAZARDS];
    uint32_t hazard_count;
    bool must_stop, failed;
    /* A read that comes too early finds nothing written, and the race shows only at the write. So an undefined value
     * stops the launch only if no such race is found within some more steps. */
    bool has_deferred;
    Hazard deferred;
    uint64_t deadline;

    ClockPool clocks;
    Shadow shadow;
    Map pages, releases; /* of global memory */
    Page* recent_page;
    uint64_t recent_page_number;
    const Tree* allocation; /* the one that was looked up last, which may be NULL */
    uint64_t allocation_page;
    const Region* host_array; /* likewise */
    /* For each block: whether it has ended, and no other cluster can ever be ordered after it. */
    bool* is_isolated;
    size_t isolated_count;

    Origin* origins; /* from 1 */
    uint32_t origin_count;
    Map origin_indices; /* by operation */
    Warp stand_in; /* lets handlers run on undefined bits */
    Lanes* zeros; /* its constants */

    /* About the operation that is running. */
    uint32_t active, events;
    Run runs[WARP_SIZE];
    uint32_t run_count;
    uint32_t published_lanes;
    Clock* published[LEVELS];
    int32_t extents_in_use[2]; /* of its first two addresses */
    Location copy_target;
    bool has_undefined_rows;
    uint16_t undefined_rows[2][256]; /* an origin, or 0, for each row of A and each column of B */
};

static inline bool checks(const Checker* checker, HazardKind kind) { return checker->enabled >> kind & 1; }
static inline bool has_failed(const Checker* checker) {
    return checker->failed || checker->clocks.failed || checker->shadow.failed;
}
static inline uint32_t index_of(const Checker* checker, const Op* op) { return op - checker->program->ops; }
static inline const OpFacts* facts_of(const Checker* checker, const Op* op) {
    return &checker->facts[index_of(checker, op)];
}

static inline uint32_t warps_per_cluster(const Program* program) {
    return program->blocks_per_cluster * program->warps_per_block;
}

/* The key in a clock of 32 agents: the lanes of a warp, or for AGENT_MBARRIER_COPY, neighbouring mbarriers. */
static inline uint64_t clock_key(uint32_t block, Agent agent, uint32_t index) {
    return (uint64_t)block << 20 | (uint64_t)agent << 16 | index;
}

static inline uint64_t warp_key(uint32_t warp, Agent agent) {
    return clock_key(warp >> WARP_BITS, agent, warp & low_bits(WARP_BITS));
}

/* Those of `lanes` that have the same clock as the lowest. */
static inline uint32_t sharing_clock(const WarpChecks* own, uint32_t lanes) {
    const Clock* first = own->clocks[lowest_bit(lanes)];
    uint32_t same = 0;
    for (int lane = 0; lane < WARP_SIZE; lane++) same |= (uint32_t)(own->clocks[lane] == first) << lane;
    return same & lanes;
}

#define EACH_GROUP(group, own, lanes)                                                                           \
    for (uint32_t group##s_left = (lanes), group; group##s_left && (group = sharing_clock(own, group##s_left)); \
         group##s_left &= ~group)

#define EACH_RUN(run, checker) \
    for (const Run* run = (checker)->runs; run < (checker)->runs + (checker)->run_count; run++)

static inline Party party_of(const Warp* warp, const Op* op, uint32_t lane, bool writes) {
    return (Party){op - warp->program->ops, warp->block->checks->serial, warp->number * WARP_SIZE + lane, AGENT_THREAD,
                   writes};
}

/* The allocation that holds a global address; NULL in a host array. */
static inline const Tree* allocation_at(Checker* checker, const Warp* warp, uint64_t address) {
    const Tree* last = checker->allocation;
    if (last ? address - last->region.start >= last->region.end - last->region.start
             : address >> PAGE_BITS != checker->allocation_page)
        checker->allocation = find_node(warp->worker->allocated, address, 1),
        checker->allocation_page = address >> PAGE_BITS;
    return checker->allocation;
}

/* checker.c */
void ricci_report(Checker* checker, HazardKind kind, Hazard hazard);
/* Where a copy's host address lies: in a block of the warp's cluster, or else in global memory. */
Location ricci_location_of(const Warp* warp, const uint8_t* host);
/* The bytes that one lane of a store writes, taken from this warp's registers. False for other writes. */
bool ricci_stored_bytes(const Checker* checker, const AccessEvent* event, uint32_t lane, const Warp* warp,
                        uint8_t* bytes);
/* Call it when the allocations change. */
void ricci_forget_allocations(Checker* checker);
void ricci_free_checker(Checker* checker);
/* For a helper: a new checker with the same settings, in one allocation; NULL if there is no memory. */
Checker* ricci_checker_like(const Checker* model);
/* These three return false if there is no memory. The first moves a helper's shadow into its findings. */
bool ricci_end_batch(Checker* checker, Findings* findings, uint32_t batch);
bool ricci_footprint_of(const Checker* checker, Footprint* footprint);
bool ricci_add_writes(History* history, const Checker* checker, uint32_t launch, const Move* move);

/* ordering.c */
void ricci_forget_ordering(Checker* checker, Cluster* cluster);
void ricci_share_knowledge(Warp* warp, uint32_t members);
void ricci_order_strong_access(Checker* checker, const AccessEvent* event, Semantics semantics);
/* Gives a copy its time, and returns the stamp of its reads or writes. */
Stamp ricci_order_copy(Warp* warp, const Op* op, uint32_t lane, AsyncCopy* copy);

/* races.c */
void ricci_check_races(Checker* checker, const AccessEvent* event, Semantics semantics);
/* When the last threads of a block exit. */
void ricci_check_block_end(const Warp* warp, const Op* op, uint32_t lane);
void ricci_check_copy_races(Warp* warp, uint32_t lane, const AsyncCopy* copy, Stamp stamp);

/* divergence.c */
void ricci_check_arrival(Warp* warp, uint32_t id);
void ricci_check_absentees(Block* block, uint32_t id);

/* undefined.c */
bool ricci_reset_undefined(const Program* program, Block* block);
void ricci_free_undefined(const Program* program, Block* block);
/* Before an operation runs. Returns the lanes in which to run it. */
uint32_t ricci_follow_undefined(Warp* warp, const Op* op, uint32_t mask);
void ricci_follow_collective(Warp* warp, const Op* op, uint32_t members);
/* After `mma` or `wgmma` has run. */
void ricci_follow_product(Warp* warp, const Op* op);
void ricci_follow_access(Checker* checker, const AccessEvent* event);
void ricci_follow_copy(const AsyncCopy* copy);

/* pointers.c */
void ricci_follow_pointers(Warp* warp, const Op* op, uint32_t mask);
void ricci_check_extent(Checker* checker, const AccessEvent* event);

/* nans.c. These run the operation. */
bool ricci_run_and_find_nan(Warp* warp, const Op* op, uint32_t mask);
bool ricci_multiply_and_find_nan(Warp* warp, const Op* op, uint32_t members);

#endif
