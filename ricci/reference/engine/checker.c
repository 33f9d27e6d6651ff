/* The checker's state, and the entry points that hand the engine's events to its parts. */
#include "checker.h"

#include <string.h>

#include "matmul.h"
#include "watch.h"

enum { STEPS_TO_FIND_A_RACE = 1 << 22 };

void ricci_report(Checker* checker, HazardKind kind, Hazard hazard) {
    bool is_fatal = checker->fatal >> kind & 1;
    if (!checks(checker, kind) || checker->must_stop || (!is_fatal && checker->hazard_count >= MAX_HAZARDS - 1)) return;
    if (checker->has_deferred) {
        uint32_t read = checker->deferred.earlier.op;
        if (kind != HAZARD_KIND_RACE || (hazard.earlier.op != read && hazard.later.op != read)) return;
    } else if (kind == HAZARD_KIND_UNINITIALIZED && is_fatal) {
        checker->has_deferred = true, checker->deferred = hazard;
        return;
    }
    for (const Hazard* each = checker->hazards; each < checker->hazards + checker->hazard_count; each++)
        if (each->problem == hazard.problem && each->earlier.op == hazard.earlier.op &&
            each->later.op == hazard.later.op)
            return;
    checker->hazards[checker->hazard_count++] = hazard;
    checker->must_stop = is_fatal;
}

static inline bool may_go_on(Warp* warp, const Op* op, uint32_t lanes) {
    Checker* checker = warp->worker->checker;
    if (has_failed(checker)) return stop(warp, op, lanes, REASON_NO_MEMORY);
    if (checker->has_deferred && !checker->deadline) checker->deadline = warp->worker->steps + STEPS_TO_FIND_A_RACE;
    bool must_stop = checker->must_stop || (checker->has_deferred && warp->worker->steps > checker->deadline);
    return !must_stop || stop(warp, op, lanes, REASON_HAZARD);
}

/* Clusters */

static size_t shared_pages(const Program* program) { return program->shared_bytes / PAGE_BYTES + 1; }

static bool allocate(const Program* program, Cluster* cluster) {
    if (!(cluster->checks = calloc(1, sizeof(ClusterChecks)))) return false;
    for (Block* block = cluster->blocks; block < cluster->blocks + program->blocks_per_cluster; block++) {
        if (!(block->checks = calloc(1, sizeof(BlockChecks)))) return false;
        if (!(block->checks->pages = calloc(shared_pages(program), sizeof(Page)))) return false;
        if (!(block->checks->visits = calloc(warps_per_cluster(program), sizeof(Visit)))) return false;
        for (Warp* warp = block->warps; warp < block->warps + program->warps_per_block; warp++)
            if (!(warp->checks = calloc(1, sizeof(WarpChecks))) ||
                !(warp->checks->pointers = calloc(program->register_count, sizeof(Pointer))))
                return false;
    }
    return cluster->checks->is_complete = true;
}

bool ricci_watch_start(Worker* worker, Cluster* cluster) {
    const Program* program = worker->program;
    if (!cluster->checks && !allocate(program, cluster)) return false;
    Checker* checker = worker->checker;
    if (!checker->zeros && !(checker->zeros = calloc(program->constant_count + 1, sizeof(Lanes)))) return false;
    cluster->checks->now = 1, cluster->checks->has_released = false;
    for (Block* block = cluster->blocks; block < cluster->blocks + program->blocks_per_cluster; block++) {
        block->checks->serial = cluster->serial * program->blocks_per_cluster + block->rank;
        if (checks(checker, HAZARD_KIND_UNINITIALIZED) && !ricci_reset_undefined(program, block)) return false;
        for (Warp* warp = block->warps; warp < block->warps + program->warps_per_block; warp++) {
            warp->checks->id = block->checks->serial << WARP_BITS | warp->number, warp->checks->time = 1;
            memset(warp->checks->last_access, 0, sizeof(warp->checks->last_access));
        }
    }
    return true;
}

static void isolate(Checker* checker, uint32_t block) {
    if (block >= checker->isolated_count) {
        size_t count = 2 * (size_t)block + 64;
        bool* larger = realloc(checker->is_isolated, count);
        if (!larger) return; /* it only saves work */
        memset(larger + checker->isolated_count, 0, count - checker->isolated_count);
        checker->is_isolated = larger, checker->isolated_count = count;
    }
    checker->is_isolated[block] = true;
}

void ricci_watch_end(Worker* worker, Cluster* cluster) {
    Checker* checker = worker->checker;
    ricci_forget_ordering(checker, cluster);
    for (Block* block = cluster->blocks; block < cluster->blocks + worker->program->blocks_per_cluster; block++) {
        for (size_t page = 0; page < shared_pages(worker->program); page++)
            ricci_clear_page(&checker->shadow, &block->checks->pages[page]);
        if (!cluster->checks->has_released) isolate(checker, block->checks->serial);
    }
}

void ricci_watch_free(Worker* worker, Cluster* cluster) {
    const Program* program = worker->program;
    if (!cluster->checks) return;
    if (cluster->checks->is_complete) ricci_watch_end(worker, cluster);
    for (Block* block = cluster->blocks; block < cluster->blocks + program->blocks_per_cluster; block++) {
        ricci_free_undefined(program, block);
        for (Warp* warp = block->warps; warp < block->warps + program->warps_per_block && warp->checks; warp++)
            free(warp->checks->pointers), free(warp->checks);
        if (block->checks) free(block->checks->pages), free(block->checks->visits);
        free(block->checks);
    }
    free(cluster->checks);
}

void ricci_forget_allocations(Checker* checker) {
    checker->allocation = NULL, checker->allocation_page = checker->recent_page_number = 0;
}

void ricci_free_checker(Checker* checker) {
    ricci_free_clocks(&checker->clocks);
    ricci_free_shadow(&checker->shadow, &checker->pages);
    map_clear(&checker->releases);
    while (checker->findings_count) ricci_free_findings(&checker->findings[--checker->findings_count]);
    free(checker->is_isolated), free(checker->origins), free(checker->zeros);
    map_clear(&checker->origin_indices);
    memset(checker, 0, sizeof(Checker));
}

/* Teams */

Checker* ricci_checker_like(const Checker* model) {
    Checker* checker = calloc(1, sizeof(Checker) + model->earlier_count * sizeof(EarlierWork));
    if (!checker) return NULL;
    memcpy(checker, model, offsetof(Checker, findings));
    checker->earlier = (EarlierWork*)(checker + 1);
    for (uint32_t index = 0; index < model->earlier_count; index++)
        checker->earlier[index] = model->earlier[index], checker->earlier[index].was_heard = false;
    return checker;
}

bool ricci_end_batch(Checker* checker, Findings* findings, uint32_t batch) {
    Footprint own = {0};
    bool has_room = ricci_make_footprint(&checker->shadow, &checker->pages, &own);
    for (size_t index = 0; index < own.count; index++) own.touches[index].batch = (uint8_t)batch;
    has_room = has_room && ricci_merge_footprints(&findings->footprint, &own);
    if (checker->keeps_history) has_room = has_room && ricci_add_writes(&findings->history, checker, 0, NULL);
    free(own.touches), ricci_free_shadow(&checker->shadow, &checker->pages), ricci_forget_allocations(checker);
    /* Its next batch may have earlier blocks, which know nothing of what this one heard. */
    for (uint32_t index = 0; index < checker->earlier_count; index++) checker->earlier[index].was_heard = false;
    return has_room;
}

bool ricci_footprint_of(const Checker* checker, Footprint* footprint) {
    bool has_room = ricci_make_footprint(&checker->shadow, &checker->pages, footprint);
    for (const Findings* each = checker->findings; each < checker->findings + checker->findings_count; each++)
        has_room = has_room && ricci_merge_footprints(footprint, &each->footprint);
    return has_room;
}

bool ricci_add_writes(History* history, const Checker* checker, uint32_t launch, const Move* move) {
    bool has_room = ricci_add_to_history(history, &checker->shadow, &checker->pages, launch, move);
    for (const Findings* each = checker->findings; each < checker->findings + checker->findings_count; each++)
        has_room = has_room && ricci_add_to_history(history, &each->history.shadow, &each->history.pages, launch, move);
    return has_room;
}

/* Operations */

bool ricci_run_watched(Warp* warp, const Op* op, uint32_t mask) {
    Checker* checker = warp->worker->checker;
    const OpFacts* facts = facts_of(checker, op);
    if (warp->checks->has_undefined && !(mask = ricci_follow_undefined(warp, op, mask))) return may_go_on(warp, op, 1);
    if (checker->extent_count) ricci_follow_pointers(warp, op, mask);
    bool finds_nan = checks(checker, HAZARD_KIND_NAN) && facts->format != NOT_A_FLOAT;
    if (facts->flow <= FLOW_REARRANGE && !finds_nan) return op->kind.run(warp, op, mask);
    checker->active = mask, checker->published_lanes = 0;
    return (finds_nan ? ricci_run_and_find_nan : op->kind.run)(warp, op, mask) && may_go_on(warp, op, mask);
}

bool ricci_complete_watched(Warp* warp, const Op* op, uint32_t members) {
    Checker* checker = warp->worker->checker;
    Flow flow = (Flow)facts_of(checker, op)->flow;
    /* The lanes make such an access together, so it follows all that they did before, and precedes the rest. */
    bool is_joint = flow == FLOW_LOAD_MATRIX || flow == FLOW_STORE_MATRIX || flow == FLOW_FRAGMENT;
    bool multiplies = flow == FLOW_MMA || flow == FLOW_WGMMA,
         finds_nan = multiplies && checks(checker, HAZARD_KIND_NAN);
    bool follows = checks(checker, HAZARD_KIND_UNINITIALIZED);
    checker->events = 0, warp->checks->wgmmas += flow == FLOW_WGMMA;
    if (follows) ricci_follow_collective(warp, op, members);
    (is_joint ? ricci_watch_warp_sync : ricci_share_knowledge)(warp, members);
    if (!(finds_nan ? ricci_multiply_and_find_nan(warp, op, members) : op->kind.collective(warp, members)))
        return false;
    if (is_joint) ricci_watch_warp_sync(warp, members);
    if (follows && multiplies) ricci_follow_product(warp, op);
    return may_go_on(warp, op, members);
}

/* Accesses */

Location ricci_location_of(const Warp* warp, const uint8_t* host) {
    const Program* program = warp->program;
    for (uint32_t rank = 0; rank < program->blocks_per_cluster; rank++) {
        uintptr_t offset = (uintptr_t)host - (uintptr_t)warp->block->cluster->blocks[rank].shared;
        if (offset < program->shared_bytes) return (Location){SPACE_SHARED, rank, offset, (uint8_t*)host};
    }
    return (Location){SPACE_GLOBAL, warp->block->rank, (uintptr_t)host, (uint8_t*)host};
}

bool ricci_stored_bytes(const Checker* checker, const AccessEvent* event, uint32_t lane, const Warp* warp,
                        uint8_t* bytes) {
    const Op* op = event->op;
    const OpFacts* facts = facts_of(checker, op);
    const int64_t* sources = op->slots + facts->first_source;
    if (facts->flow == FLOW_STORE) {
        uint64_t count = facts->end_of_sources - facts->first_source, size = event->nbytes / count;
        for (uint64_t index = 0; index < count; index++) {
            uint64_t value = slot(warp, sources[index])[lane];
            memcpy(bytes + index * size, &value, size);
        }
    } else if (facts->flow == FLOW_STORE_MATRIX) {
        for (uint32_t column = 0; column < MATRIX_SIDE; column++) {
            uint32_t half = matrix_half(op, lane % MATRIX_SIDE, column);
            uint16_t value = (uint16_t)(slot(warp, sources[lane / MATRIX_SIDE])[half / 2] >> half % 2 * 16);
            memcpy(bytes + 2 * column, &value, 2);
        }
    } else if (facts->flow == FLOW_FRAGMENT) {
        ElementPlace place = moved_element(op, checker->events);
        uint64_t value = slot(warp, sources[place.index])[lane] >> place.shift;
        memcpy(bytes, &value, event->nbytes);
    } else {
        return false;
    }
    return true;
}

static void find_runs(Checker* checker, const AccessEvent* event) {
    Clock* const* clocks = event->warp->checks->clocks;
    uint32_t following = event->neighbours.following,
             repeating = needs_writable(event->kind) ? 0 : event->neighbours.repeating;
    if ((following | repeating) && memcmp(clocks, clocks + 1, (WARP_SIZE - 1) * sizeof(Clock*))) {
        EACH(lane, following | repeating) {
            if (clocks[lane] != clocks[lane + 1]) following &= ~(1u << lane), repeating &= ~(1u << lane);
        }
    }
    Run* run = checker->runs;
    for (uint32_t lanes = event->lanes; lanes; lanes &= ~run++->lanes) {
        uint32_t first = lowest_bit(lanes), repeats = repeating >> first & 1;
        uint32_t linked = linked_lanes(lanes, repeats ? repeating : following);
        *run = (Run){first, linked, repeats ? event->nbytes : event->nbytes * (bit_length(linked) - first)};
    }
    checker->run_count = (uint32_t)(run - checker->runs);
}

bool ricci_watch_access(Checker* checker, const AccessEvent* event) {
    const OpFacts* facts = facts_of(checker, event->op);
    Warp* warp = (Warp*)event->warp;
    if (facts->flow == FLOW_REQUEST) return true; /* Python reads a string for printf */
    const Location* first = &event->locations[lowest_bit(event->lanes)];
    bool is_plain = facts->flow == FLOW_LOAD || facts->flow == FLOW_STORE || facts->flow == FLOW_ATOMIC;
    bool is_private = first->space != SPACE_GLOBAL && first->space != SPACE_SHARED &&
                      !(is_plain && event->op->immediates[SPACE] == SPACE_GENERIC);
    bool is_constant = is_private && first->space != SPACE_LOCAL;
    if (!is_constant) find_runs(checker, event);
    else checker->run_count = 0;
    if (checker->extent_count) ricci_check_extent(checker, event);
    if (event->kind == ACCESS_KIND_COPY_READ || event->kind == ACCESS_KIND_COPY_WRITE ||
        event->kind == ACCESS_KIND_COPY_REDUCE) {
        /* The rest is checked in ranges, once the copy has been issued. */
        if (first->space == SPACE_GLOBAL) allocation_at(checker, warp, first->address);
        return may_go_on(warp, event->op, event->lanes);
    }
    if (!is_private) {
        Semantics semantics = facts->is_strong ? (Semantics){MEMORY_ORDER_RELAXED, THREAD_SCOPE_GPU} : event->semantics;
        uint32_t index = index_of(checker, event->op), *last_access = warp->checks->last_access;
        ALL_OR_EACH(lane, event->lanes, last_access[lane] = index)
        ricci_check_races(checker, event, semantics);
        if (is_plain && semantics.order) ricci_order_strong_access(checker, event, semantics);
    }
    if (checks(checker, HAZARD_KIND_UNINITIALIZED) && !is_constant) ricci_follow_access(checker, event);
    checker->events++;
    return may_go_on(warp, event->op, event->lanes);
}

void ricci_watch_issue(Warp* warp, const Op* op, uint32_t lane, AsyncCopy* copy) {
    copy->warp = warp, copy->op = op, copy->lane = lane, copy->allocation = warp->worker->checker->allocation;
    ricci_check_copy_races(warp, lane, copy, ricci_order_copy(warp, op, lane, copy));
}

void ricci_watch_completion(AsyncCopy* copy, bool takes_effect) {
    Checker* checker = copy->warp->worker->checker;
    if (takes_effect && checks(checker, HAZARD_KIND_UNINITIALIZED)) ricci_follow_copy(copy);
    ricci_assign_clock(&checker->clocks, &copy->clock, NULL);
}
