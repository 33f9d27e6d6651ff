/* Keeps each lane's clock, by PTX's memory model. A lane knows its own accesses without its clock saying so. */
#include <string.h>

#include "checker.h"
#include "watch.h"

enum { ALL_LANES = -1, RELEASE_KEY_SHIFT = 56 };

static ClockPool* pool_of(const Warp* warp) { return &warp->worker->checker->clocks; }
static bool releases(Semantics semantics) { return semantics.order >= MEMORY_ORDER_RELEASE; }
static bool acquires(Semantics semantics) {
    return semantics.order == MEMORY_ORDER_ACQUIRE || semantics.order >= MEMORY_ORDER_ACQ_REL;
}

/* Returns the time of the warp's accesses so far, and gives later ones a later time. */
static uint32_t tick(const Warp* warp) {
    uint32_t time = warp->checks->time;
    warp->checks->time = ++warp->block->cluster->checks->now;
    return time;
}

static void add_knowledge(const Warp* warp, uint32_t lanes, Clock** clock) {
    EACH_GROUP(group, warp->checks, lanes)
        ricci_merge_clock(pool_of(warp), clock, warp->checks->clocks[lowest_bit(group)]);
}

/* Adds all that these lanes have done and know to a clock. */
static void publish(const Warp* warp, uint32_t lanes, Clock** clock) {
    uint64_t key = warp_key(warp->checks->id, AGENT_THREAD);
    add_knowledge(warp, lanes, clock);
    ricci_advance_clock(pool_of(warp), clock, key, lanes, tick(warp));
    if (lanes != UINT32_MAX) ricci_advance_clock(pool_of(warp), clock, key, ALL_LANES, warp->checks->synced);
}

static void add_proxy_views(const Warp* warp, Clock** clock, const Clock* other) {
    for (ClockView view = VIEW_ASYNC_SHARED; view <= VIEW_TENSOR_MAP; view++)
        ricci_merge_view(pool_of(warp), clock, view, other, view);
}

static bool has_fenced(const Clock* clock, int level) {
    for (; clock && level < LEVELS; level++)
        if (clock->children[VIEW_FENCED + level]) return true;
    return false;
}

/* Adds only what has passed a fence of at least this scope. The fence may be another thread's, with a barrier since:
 * PTX does not promise that much, but it holds on a GPU, and most code that signals for a whole block relies on it. */
static void publish_fenced(const Warp* warp, uint32_t lanes, int level, Clock** clock) {
    EACH_GROUP(group, warp->checks, lanes) {
        const Clock* own = warp->checks->clocks[lowest_bit(group)];
        if (!has_fenced(own, level)) continue;
        for (int wider = level; wider < LEVELS; wider++)
            ricci_merge_view(pool_of(warp), clock, VIEW_KNOWN, own, VIEW_FENCED + wider);
        add_proxy_views(warp, clock, own);
    }
}

/* What an arrival at an mbarrier or at the cluster's barrier hands on. */
static void publish_arrival(const Warp* warp, const Op* op, uint32_t lanes, Clock** clock) {
    if (releases(op->semantics)) publish(warp, lanes, clock);
    else publish_fenced(warp, lanes, IN_BLOCK, clock);
}

static void assign_lanes(const Warp* warp, uint32_t lanes, Clock* clock) {
    Clock** clocks = warp->checks->clocks;
    for (uint32_t group; lanes; lanes &= ~group) {
        int first = lowest_bit(lanes);
        group = sharing_clock(warp->checks, lanes);
        uint32_t others = (uint32_t)popcount(group) - 1;
        if (clocks[first]) clocks[first]->references -= others;
        if (clock) clock->references += others;
        ricci_assign_clock(pool_of(warp), &clocks[first], clock);
        ALL_OR_EACH(lane, group, clocks[lane] = clock)
    }
}

static void learn(const Warp* warp, uint32_t lanes, Clock* news) {
    EACH_GROUP(group, warp->checks, news ? lanes : 0) {
        Clock* clock = NULL;
        ricci_assign_clock(pool_of(warp), &clock, warp->checks->clocks[lowest_bit(group)]);
        ricci_merge_clock(pool_of(warp), &clock, news);
        assign_lanes(warp, group, clock);
        ricci_assign_clock(pool_of(warp), &clock, NULL);
    }
}

static void learn_time(const Warp* warp, uint32_t lanes, uint64_t key, uint32_t agents, uint32_t time) {
    Clock* news = NULL;
    ricci_advance_clock(pool_of(warp), &news, key, agents, time);
    learn(warp, lanes, news);
    ricci_assign_clock(pool_of(warp), &news, NULL);
}

/* A read of a flag or an mbarrier. If it does not acquire, a later fence will. */
static void observe(const Warp* warp, uint32_t lane, int level, Clock* news, bool acquire) {
    Clock** clock = &warp->checks->clocks[lane];
    if (acquire) ricci_merge_clock(pool_of(warp), clock, news);
    else
        ricci_merge_view(pool_of(warp), clock, VIEW_OBSERVED + level, news, VIEW_KNOWN),
            add_proxy_views(warp, clock, news);
}

static int level_of(const Warp* warp, ThreadScope scope) {
    if (scope >= THREAD_SCOPE_GPU) return IN_GRID;
    return scope == THREAD_SCOPE_CLUSTER && warp->program->blocks_per_cluster > 1 ? IN_CLUSTER : IN_BLOCK;
}

/* Fences */

/* The views that a fence adds the lanes' own accesses to, as bits. */
static uint32_t views_of_fence(const Warp* warp, Semantics semantics) {
    if (semantics.fence != FENCE_PROXY)
        return releases(semantics) ? 1 << (VIEW_FENCED + level_of(warp, (ThreadScope)semantics.scope)) : 0;
    if (semantics.proxy == PROXY_TENSORMAP) return acquires(semantics) << VIEW_TENSOR_MAP;
    if (semantics.proxy != PROXY_ASYNC) return 0;
    return (semantics.fenced_space != SPACE_GLOBAL) << VIEW_ASYNC_SHARED | (semantics.fenced_space <= SPACE_GLOBAL)
                                                                               << VIEW_ASYNC_GLOBAL;
}

void ricci_watch_fence(Warp* warp, const Op* op, uint32_t lanes) {
    ClockPool* pool = pool_of(warp);
    Semantics semantics = op->semantics;
    bool is_acquiring = semantics.fence != FENCE_PROXY && acquires(semantics);
    EACH_GROUP(group, warp->checks, lanes) {
        Clock *clock = NULL, *done = NULL;
        ricci_assign_clock(pool, &clock, warp->checks->clocks[lowest_bit(group)]);
        for (int level = 0; is_acquiring && level <= level_of(warp, (ThreadScope)semantics.scope); level++)
            ricci_merge_view(pool, &clock, VIEW_KNOWN, clock, VIEW_OBSERVED + level);
        if (clock != warp->checks->clocks[lowest_bit(group)]) assign_lanes(warp, group, clock);
        publish(warp, group, &done);
        EACH(view, views_of_fence(warp, semantics)) ricci_merge_view(pool, &clock, (ClockView)view, done, VIEW_KNOWN);
        assign_lanes(warp, group, clock);
        ricci_assign_clock(pool, &clock, NULL), ricci_assign_clock(pool, &done, NULL);
    }
}

/* Flags, locks and counters */

static Map* releases_at(const Warp* warp, int level) {
    return level == IN_GRID ? &warp->worker->checker->releases : &warp->block->cluster->checks->releases;
}

static uint64_t release_key(const Warp* warp, int level, const uint8_t* host) {
    return (uintptr_t)host | (uint64_t)(level == IN_BLOCK ? warp->block->rank + 1 : 0) << RELEASE_KEY_SHIFT;
}

/* CUDA's own samples take a ticket with an atomic, and then read what the other blocks wrote with no second fence. */
static bool takes_ticket(const AccessEvent* event, uint32_t lane) {
    if (event->kind != ACCESS_KIND_ATOMIC) return false;
    const Reduction* how = (const Reduction*)(event->op->immediates + FIRST_OTHER_IMMEDIATE);
    bool counts = how->operation == ATOMIC_OP_ADD || how->operation == ATOMIC_OP_INC || how->operation == ATOMIC_OP_DEC;
    return counts && slot(event->warp, event->op->slots[2])[lane] & low_bits(how->bits);
}

/* Sets what the lanes of this instruction release. An atomic makes an event for each lane, and they share the work. */
static void prepare_release(Checker* checker, const Warp* warp, uint32_t lane, Semantics semantics, int widest) {
    if (checker->published_lanes >> lane & 1) return;
    uint32_t lanes = checker->published_lanes =
        sharing_clock(warp->checks, checker->active >> lane << lane | 1u << lane);
    for (int level = 0; level <= widest; level++) {
        Clock** clock = &checker->published[level];
        ricci_assign_clock(&checker->clocks, clock, level && releases(semantics) ? checker->published[0] : NULL);
        if (!releases(semantics)) publish_fenced(warp, lanes, level, clock);
        else if (!level) publish(warp, lanes, clock);
    }
}

void ricci_order_strong_access(Checker* checker, const AccessEvent* event, Semantics semantics) {
    const Warp* warp = event->warp;
    bool observes = facts_of(checker, event->op)->observes, writes = event->kind != ACCESS_KIND_LOAD;
    EACH(lane, checker->has_observers ? event->lanes : 0) {
        const Location* at = &event->locations[lane];
        const Clock* own = warp->checks->clocks[lane];
        bool may_release = writes && (releases(semantics) || has_fenced(own, IN_BLOCK));
        int widest = level_of(warp, at->space == SPACE_SHARED && semantics.scope > THREAD_SCOPE_CLUSTER
                                        ? THREAD_SCOPE_CLUSTER
                                        : (ThreadScope)semantics.scope);
        if (may_release) prepare_release(checker, warp, lane, semantics, level_of(warp, (ThreadScope)semantics.scope));
        for (int level = 0; level <= widest; level++) {
            if (level == IN_CLUSTER && warp->program->blocks_per_cluster == 1) continue;
            Map* map = releases_at(warp, level);
            uint64_t key = release_key(warp, level, at->host);
            Clock *earlier = map_get(map, key), *published = may_release ? checker->published[level] : NULL;
            if (observes) observe(warp, lane, level, earlier, acquires(semantics) || takes_ticket(event, lane));
            if (!writes || !(earlier || published)) continue;
            Clock** place = (Clock**)map_place(map, key);
            if (!place) checker->failed = true;
            /* An atomic carries earlier releases on, and a store ends them. */
            else if (event->kind == ACCESS_KIND_ATOMIC) ricci_merge_clock(&checker->clocks, place, published);
            else ricci_assign_clock(&checker->clocks, place, published);
            warp->block->cluster->checks->has_released |= published && level == IN_GRID;
        }
    }
}

/* Barriers */

void ricci_watch_warp_sync(Warp* warp, uint32_t members) {
    WarpChecks* own = warp->checks;
    bool is_whole = !(warp->live & ~members);
    if (is_whole) own->synced = tick(warp);
    if (is_whole && sharing_clock(own, ALL_LANES) == UINT32_MAX) return;
    Clock* clock = NULL;
    publish(warp, is_whole ? UINT32_MAX : members, &clock);
    assign_lanes(warp, is_whole ? UINT32_MAX : members, clock);
    ricci_assign_clock(pool_of(warp), &clock, NULL);
}

/* Lanes that meet at a shuffle or a vote go on together, so on a GPU what one has acquired, all have. Cooperative
 * groups rely on that. Their own accesses stay unordered, since a compiler may move those across it. */
void ricci_share_knowledge(Warp* warp, uint32_t members) {
    if (sharing_clock(warp->checks, members) == members) return;
    Clock* clock = NULL;
    add_knowledge(warp, members, &clock);
    assign_lanes(warp, members, clock);
    ricci_assign_clock(pool_of(warp), &clock, NULL);
}

void ricci_watch_barrier_arrival(Warp* warp, uint32_t id) {
    BarrierChecks* barrier = &warp->block->checks->barriers[id];
    ricci_check_arrival(warp, id);
    add_knowledge(warp, ALL_LANES, &barrier->clock);
    barrier->warps |= 1u << warp->number;
    warp->checks->synced = warp->checks->arrival_times[id] = tick(warp);
}

void ricci_watch_barrier_release(Block* block, uint32_t id) {
    BarrierChecks* barrier = &block->checks->barriers[id];
    uint32_t waiting = block->barriers[id].waiting, all = (uint32_t)low_bits(block->warps->program->warps_per_block);
    ClockPool* pool = pool_of(block->warps);
    ricci_check_absentees(block, id);
    if (waiting == all || !block->barriers[id].expected) {
        /* One entry stands for the whole block. As on a GPU, threads that have exited count as having arrived. */
        EACH(number, all & ~waiting) add_knowledge(&block->warps[number], ALL_LANES, &barrier->clock);
        uint64_t key = clock_key(block->checks->serial, AGENT_BLOCK, 0);
        ricci_advance_clock(pool, &barrier->clock, key, 1, block->cluster->checks->now);
        EACH(number, waiting) tick(&block->warps[number]);
    } else {
        EACH(number, barrier->warps) {
            const WarpChecks* each = block->warps[number].checks;
            ricci_advance_clock(pool, &barrier->clock, warp_key(each->id, AGENT_THREAD), ALL_LANES,
                                each->arrival_times[id]);
        }
    }
    EACH(number, waiting) assign_lanes(&block->warps[number], ALL_LANES, barrier->clock);
    ricci_assign_clock(pool, &barrier->clock, NULL);
    barrier->earlier_warps = barrier->warps, barrier->warps = 0;
}

void ricci_watch_cluster_arrival(Warp* warp, const Op* op, uint32_t lanes) {
    publish_arrival(warp, op, lanes, &warp->block->cluster->checks->barrier.arriving);
}

void ricci_watch_exit(Warp* warp, const Op* op, uint32_t lanes) {
    Block* block = warp->block;
    if (warp->program->blocks_per_cluster > 1) {
        publish(warp, lanes, &block->cluster->checks->barrier.arriving);
        add_knowledge(warp, lanes, &block->checks->exited);
    }
    if (block->live_warps == 1 && lanes == warp->live) ricci_check_block_end(warp, op, lowest_bit(lanes));
}

void ricci_watch_cluster_release(Cluster* cluster) {
    const Program* program = cluster->warps->program;
    Phases* barrier = &cluster->checks->barrier;
    ricci_assign_clock(pool_of(cluster->warps), &barrier->completed, barrier->arriving);
    cluster->checks->phase++;
    for (uint32_t index = 0; index < program->blocks_per_cluster * program->warps_per_block; index++)
        ricci_watch_cluster_wait(&cluster->warps[index], cluster->warps[index].at_cluster);
}

void ricci_watch_cluster_wait(Warp* warp, uint32_t lanes) {
    learn(warp, lanes, warp->block->cluster->checks->barrier.completed);
    if (lanes) warp->block->checks->phases_awaited = warp->block->cluster->checks->phase;
}

void ricci_watch_grid_wait(Warp* warp, uint32_t lanes) {
    learn_time(warp, lanes, clock_key(0, AGENT_PREVIOUS_GRID, 0), 1, 1);
}

/* mbarriers. Their scope is not checked, because CUTLASS arrives at other blocks with the default of .cta. */

static Phases* phases_of(Block* owner, const uint8_t* host) {
    void** place = map_place(&owner->checks->mbarriers, (uintptr_t)host);
    if (place && !*place) *place = calloc(1, sizeof(Phases));
    if (place && *place) return *place;
    owner->warps->worker->checker->failed = true;
    return &owner->cluster->checks->barrier; /* any will do, since the worker stops */
}

static void forget_phases(ClockPool* pool, Phases* phases) {
    ricci_assign_clock(pool, &phases->arriving, NULL), ricci_assign_clock(pool, &phases->completed, NULL);
}

void ricci_watch_mbarrier_init(Block* owner, const uint8_t* host) {
    forget_phases(pool_of(owner->warps), phases_of(owner, host));
}

void ricci_watch_mbarrier_arrival(Warp* warp, const Op* op, uint32_t lane, Block* owner, const uint8_t* host) {
    Checker* checker = warp->worker->checker;
    if (!(checker->published_lanes >> lane & 1)) {
        /* The lanes that arrive at one mbarrier together publish once. */
        const uint64_t* addresses = OPERAND(0);
        checker->published_lanes = 0;
        EACH(other, checker->active)
            checker->published_lanes |= (uint32_t)(addresses[other] == addresses[lane]) << other;
        checker->published_lanes |= 1u << lane;
        publish_arrival(warp, op, checker->published_lanes, &phases_of(owner, host)->arriving);
    }
}

void ricci_watch_mbarrier_signal(Block* owner, const AsyncCopy* copy) {
    ricci_merge_clock(pool_of(owner->warps), &phases_of(owner, copy->barrier)->arriving, copy->clock);
}

void ricci_watch_mbarrier_phase(Block* owner, const uint8_t* host) {
    Phases* phases = phases_of(owner, host);
    ricci_assign_clock(pool_of(owner->warps), &phases->completed, phases->arriving);
}

void ricci_watch_mbarrier_wait(Warp* warp, const Op* op, uint32_t lane, const uint8_t* host) {
    observe(warp, lane, IN_BLOCK, phases_of(warp->block, host)->completed, acquires(op->semantics));
}

/* Asynchronous work */

Stamp ricci_order_copy(Warp* warp, const Op* op, uint32_t lane, AsyncCopy* copy) {
    WarpChecks* own = warp->checks;
    Stamp stamp = {own->id, own->time, 1u << lane, index_of(warp->worker->checker, op)};
    if (!copy->barrier) {
        stamp.traits = op->semantics.proxy == PROXY_ASYNC ? AGENT_BULK_READ : AGENT_CP_ASYNC;
        return stamp;
    }
    if (copy->then_arrive) {
        /* This arrival vouches for the thread's copies so far, and releases nothing else. */
        tick(warp);
        ricci_advance_clock(pool_of(warp), &copy->clock, warp_key(own->id, AGENT_CP_ASYNC), 1u << lane, stamp.time);
        return stamp;
    }
    publish(warp, 1u << lane, &copy->clock); /* its signal is a release */
    /* Copies that signal one mbarrier complete in order, so it serves as their agent. */
    Location at = ricci_location_of(warp, copy->barrier);
    uint32_t id = at.rank << 15 | at.address / 8;
    stamp.traits = AGENT_MBARRIER_COPY, stamp.lanes = id << LANE_BITS | lane, stamp.time = own->time;
    uint64_t key = clock_key(block_of(stamp), AGENT_MBARRIER_COPY, id / WARP_SIZE);
    ricci_advance_clock(pool_of(warp), &copy->clock, key, 1u << id % WARP_SIZE, stamp.time);
    return stamp;
}

static void commit(WarpChecks* own, uint32_t lanes, int64_t kind, uint32_t time) {
    EACH(lane, lanes) own->commit_times[kind][own->commits[kind][lane]++ % REMEMBERED_GROUPS][lane] = time;
}

/* The time of the last group that a wait covers; 0 if it covers none. */
static uint32_t awaited_time(const WarpChecks* own, uint32_t lane, int64_t kind, uint64_t pending) {
    uint32_t commits = own->commits[kind][lane];
    if (commits <= pending) return 0;
    if (pending >= REMEMBERED_GROUPS) pending = REMEMBERED_GROUPS - 1;
    return own->commit_times[kind][(commits - pending - 1) % REMEMBERED_GROUPS][lane];
}

void ricci_watch_commit(Warp* warp, uint32_t lanes, int64_t kind) { commit(warp->checks, lanes, kind, tick(warp)); }

void ricci_watch_wait(Warp* warp, uint32_t lanes, int64_t kind, uint64_t pending, bool reads_only) {
    WarpChecks* own = warp->checks;
    for (uint32_t group; lanes; lanes &= ~group) {
        uint32_t time = awaited_time(own, lowest_bit(lanes), kind, pending);
        group = 0;
        EACH(lane, lanes) group |= (uint32_t)(awaited_time(own, lane, kind, pending) == time) << lane;
        Agent agent = kind == ASYNC_GROUP_BULK ? AGENT_BULK_READ : AGENT_CP_ASYNC;
        learn_time(warp, group, warp_key(own->id, agent), group, time);
        if (kind == ASYNC_GROUP_BULK && !reads_only)
            learn_time(warp, group, warp_key(own->id, AGENT_BULK_WRITE), group, time);
    }
}

void ricci_watch_wgmma_commit(Warp* warp) { commit(warp->checks, 1, WGMMA_GROUPS, warp->checks->wgmmas); }

/* A warpgroup is one agent, because a wait by one of its warps frees the operands of all four. */
void ricci_watch_wgmma_wait(Warp* warp, uint64_t pending) {
    uint64_t key = warp_key(warp->checks->id & -WARPGROUP_WARPS, AGENT_WGMMA);
    learn_time(warp, ALL_LANES, key, ALL_LANES, awaited_time(warp->checks, 0, WGMMA_GROUPS, pending));
}

static void forget_warp(Warp* warp) {
    assign_lanes(warp, ALL_LANES, NULL);
    warp->checks->synced = warp->checks->wgmmas = 0;
    memset(warp->checks->commits, 0, sizeof(warp->checks->commits));
}

void ricci_forget_ordering(Checker* checker, Cluster* cluster) {
    ClockPool* pool = &checker->clocks;
    for (Block* block = cluster->blocks; block < cluster->blocks + checker->program->blocks_per_cluster; block++) {
        for (uint32_t number = 0; number < checker->program->warps_per_block; number++)
            forget_warp(&block->warps[number]);
        for (int id = 0; id < BARRIERS; id++) ricci_assign_clock(pool, &block->checks->barriers[id].clock, NULL);
        memset(block->checks->barriers, 0, sizeof(block->checks->barriers));
        EACH_ENTRY(entry, &block->checks->mbarriers) {
            if (entry->value) forget_phases(pool, entry->value);
            free(entry->value);
        }
        map_clear(&block->checks->mbarriers);
        ricci_assign_clock(pool, &block->checks->exited, NULL), block->checks->phases_awaited = 0;
        memset(block->checks->visits, 0, warps_per_cluster(checker->program) * sizeof(Visit));
    }
    forget_phases(pool, &cluster->checks->barrier), cluster->checks->phase = 0;
    EACH_ENTRY(entry, &cluster->checks->releases) ricci_assign_clock(pool, (Clock**)&entry->value, NULL);
    map_clear(&cluster->checks->releases);
}
