#include "team.h"

#include <fenv.h>
#include <stdatomic.h>

#include "checker.h"
#include "claims.h"
#include "counters.h"

enum { STEPS_BETWEEN_LOOKS = 1 << 10, STEPS_PER_PAUSE = 1 << 20, LEADER = 1, MAX_BATCHES = MAX_OWNERS - LEADER };
enum { SCATTERING_PRIME = 131 }; /* above MAX_BATCHES, so that it permutes any number of them */

typedef struct {
    Worker worker;
    Claimant claimant;
    Counters counters;
    Findings findings;
    Thread thread;
    bool is_running, is_done;
    uint8_t padding[CACHE_LINE];
} Helper;

struct Team {
    Worker* leader;
    uint64_t first, batch_count; /* the clusters from `first` are cut into batches of equal size */
    uint32_t helper_count;
    Helper* helpers[MAX_HELPERS];
    _Atomic(bool) must_pause, has_failed;
    _Atomic(int) batches_left, next_for_helper;
    int next_for_leader;
    int scattered; /* the last so many batches are only the helpers' */
    uint8_t padding[CACHE_LINE];
    Claims claims;
    Claimant claimant;
};

static uint64_t start_of_batch(const Team* team, uint64_t batch) {
    uint64_t count = team->leader->program->cluster_count - team->first, longer = count % team->batch_count;
    return team->first + count / team->batch_count * batch + (batch < longer ? batch : longer);
}

/* Neighbouring batches tend to read the same memory in step, and would contend for its claims. */
static int next_helpers_batch(Team* team) {
    int batch = atomic_fetch_sub(&team->next_for_helper, 1), first = (int)team->batch_count - team->scattered;
    return batch < first ? batch : first + (batch - first) * SCATTERING_PRIME % team->scattered;
}

static bool take_batch(Worker* worker) {
    Team* team = worker->team;
    if (worker == team->leader && team->next_for_leader + team->scattered == (int)team->batch_count) return false;
    if (atomic_fetch_sub(&team->batches_left, 1) <= 0) return false;
    int batch = worker == team->leader ? team->next_for_leader++ : next_helpers_batch(team);
    if (worker != team->leader) worker->claimant->owner = LEADER + 1 + batch;
    worker->started = start_of_batch(team, batch), worker->end = start_of_batch(team, batch + 1);
    return true;
}

/* Whether the checker has found what only a run in order can report. */
static bool has_doubts(const Worker* worker) {
    const Checker* checker = worker->checker;
    bool is_helper = worker->team && worker != worker->team->leader;
    return checker &&
           (has_failed(checker) || checker->must_stop || checker->has_deferred || (is_helper && checker->hazard_count));
}

static bool must_stop(Team* team) { return atomic_load(&team->must_pause) || atomic_load(&team->has_failed); }

/* Helpers */

static void help(void* argument) {
    Helper* helper = argument;
    Worker* worker = &helper->worker;
    Team* team = worker->team;
    fesetenv(FE_DFL_ENV);
    for (uint64_t deadline = worker->steps + STEPS_PER_PAUSE; !helper->is_done && !must_stop(team);) {
        Reason reason = ricci_run(worker, STEPS_BETWEEN_LOOKS);
        bool is_well = (reason == REASON_PAUSED || reason == REASON_FINISHED) && !has_doubts(worker);
        if (is_well && reason == REASON_FINISHED && worker->checker)
            is_well = ricci_end_batch(worker->checker, &helper->findings, worker->claimant->owner);
        if (!is_well) atomic_store(&team->has_failed, true);
        else if (reason == REASON_FINISHED) helper->is_done = !take_batch(worker);
        if (worker->steps >= deadline) atomic_store(&team->must_pause, true);
    }
    if (helper->is_done) ricci_free_worker(worker);
}

static void free_helper(Helper* helper) {
    ricci_free_worker(&helper->worker);
    if (helper->worker.checker) ricci_free_checker(helper->worker.checker), free(helper->worker.checker);
    ricci_free_findings(&helper->findings), ricci_free_claimant(&helper->claimant);
    free(helper->counters.totals), free(helper);
}

static bool add_helper(Team* team) {
    const Worker* leader = team->leader;
    Helper* helper = calloc(1, sizeof(Helper));
    if (!helper) return false;
    Worker* worker = &helper->worker;
    ricci_begin(worker, leader->program);
    worker->allocated = leader->allocated, worker->team = team, worker->claimant = &helper->claimant;
    helper->claimant = (Claimant){&team->claims, .may_be_undone = true};
    helper->thread = (Thread){help, helper};
    bool is_whole = !leader->checker || (worker->checker = ricci_checker_like(leader->checker));
    if (leader->counters) {
        worker->counters = &helper->counters, helper->counters.moves_in_bulk = leader->counters->moves_in_bulk;
        helper->counters.skews = leader->counters->skews;
        is_whole &=
            (helper->counters.totals = calloc(leader->program->op_count, sizeof(*helper->counters.totals))) != NULL;
    }
    if (!is_whole || !take_batch(worker)) return free_helper(helper), false;
    team->helpers[team->helper_count++] = helper;
    return true;
}

static void join_helpers(Team* team) {
    for (Helper** each = team->helpers; each < team->helpers + team->helper_count; each++) {
        if ((*each)->is_running) ricci_join_thread(&(*each)->thread);
        (*each)->is_running = false;
    }
}

/* Forming and ending */

static bool claim_copies(Team* team, const Warp* warp, const CopyQueue* queue) {
    for (const AsyncCopy* copy = queue->first; copy; copy = copy->next)
        for (const Segment* each = copy->segments; each < copy->segments + copy->count; each++)
            for (int writes = !each->from; writes < 2; writes++) {
                Location at = ricci_location_of(warp, writes ? each->to : each->from);
                if (at.space == SPACE_GLOBAL && !ricci_claim(&team->claimant, at.host, each->nbytes, writes, NULL))
                    return false;
            }
    return true;
}

/* The leader's accesses so far come before all of the helpers' anyway. But its pending copies have yet to move their
 * bytes, and a helper's checker could not see a race with any of them. */
static bool claim_the_past(Team* team) {
    const Worker* leader = team->leader;
    bool is_claimed = true;
    for (uint32_t index = 0; leader->first && index < warps_per_cluster(leader->program); index++) {
        const Warp* warp = &leader->first->warps[index];
        if (!warp->number) is_claimed &= claim_copies(team, warp, &warp->block->incoming);
        for (int kind = 0; kind < ASYNC_GROUP_COUNT; kind++)
            for (int lane = 0; lane < WARP_SIZE; lane++)
                is_claimed &= claim_copies(team, warp, &warp->groups[kind][lane]);
    }
    Footprint past = {0};
    if (leader->checker) is_claimed &= ricci_footprint_of(leader->checker, &past);
    for (size_t index = 0; index < past.count; index++) {
        Touch touch = past.touches[index];
        is_claimed &=
            ricci_claim(&team->claimant, (uint8_t*)(uintptr_t)touch.start, touch.end - touch.start, touch.writes, NULL);
    }
    return free(past.touches), is_claimed;
}

static void end_team(Team* team) {
    Worker* leader = team->leader;
    leader->team = NULL, leader->claimant = NULL, leader->end = leader->program->cluster_count,
    leader->stays_alone = true;
    while (team->helper_count) free_helper(team->helpers[--team->helper_count]);
    ricci_free_claimant(&team->claimant), ricci_free_claims(&team->claims), free(team);
}

static void form_team(Worker* leader, uint32_t helper_count, uint32_t granule_bits) {
    uint64_t left = leader->program->cluster_count - leader->started;
    if (!left || leader->resident > 1 || leader->program->cooperative || leader->hook || leader->random) return;
    Team* team = calloc(1, sizeof(Team));
    if (!team || !ricci_make_mutex(&team->claims.mutex)) {
        free(team);
        return;
    }
    team->leader = leader, team->first = leader->end = leader->started, team->claims.granule_bits = granule_bits;
    team->batch_count = left < MAX_BATCHES ? left : MAX_BATCHES;
    team->scattered = (int)(team->batch_count * (helper_count - 1) / (helper_count + 1)); /* spares two shares */
    atomic_init(&team->batches_left, (int)team->batch_count),
        atomic_init(&team->next_for_helper, (int)team->batch_count - 1);
    team->claimant = (Claimant){&team->claims, LEADER};
    leader->team = team, leader->claimant = &team->claimant;
    if (!claim_the_past(team)) end_team(team);
}

void ricci_recruit(Worker* leader, uint32_t count, uint32_t granule_bits) {
    if (!leader->team && count && !leader->stays_alone) form_team(leader, count, granule_bits);
    while (leader->team && leader->team->helper_count < count && leader->team->helper_count < MAX_HELPERS &&
           add_helper(leader->team)) {
    }
    if (leader->team && !leader->team->helper_count) leader->team->scattered = 0;
}

bool ricci_disband(Worker* worker) {
    Team* team = worker->team;
    atomic_store(&team->has_failed, true);
    if (worker != team->leader) return false;
    join_helpers(team);
    for (uint32_t index = 0; index < team->helper_count; index++) ricci_undo(&team->helpers[index]->claimant);
    end_team(team);
    return true;
}

/* Makes the helpers' work the leader's own. */
static void commit(Team* team) {
    Worker* leader = team->leader;
    for (Helper** each = team->helpers; each < team->helpers + team->helper_count; each++) {
        for (uint64_t op = 0; leader->counters && op < leader->program->op_count; op++)
            for (int count = 0; count < COUNT_COUNT; count++)
                leader->counters->totals[op][count] += (*each)->counters.totals[op][count];
        if (leader->checker) leader->checker->findings[leader->checker->findings_count++] = (*each)->findings;
        (*each)->findings = (Findings){0};
    }
    leader->helped = leader->program->cluster_count - leader->started, leader->started += leader->helped;
    end_team(team);
}

/* Running */

Reason ricci_run_team(Worker* leader) {
    Team* team = leader->team;
    atomic_store(&team->must_pause, false);
    for (Helper** each = team->helpers; each < team->helpers + team->helper_count; each++)
        if (!(*each)->is_done && !((*each)->is_running = ricci_start_thread(&(*each)->thread)))
            return ricci_disband(leader), REASON_PAUSED;
    bool is_done = false;
    for (uint64_t deadline = leader->steps + STEPS_PER_PAUSE; !is_done && !must_stop(team);) {
        Reason reason = ricci_run(leader, STEPS_BETWEEN_LOOKS);
        bool is_stopped = reason != REASON_PAUSED && reason != REASON_FINISHED;
        if (leader->team && (is_stopped || has_doubts(leader))) ricci_disband(leader);
        if (!leader->team) return is_stopped ? reason : REASON_PAUSED;
        is_done = reason == REASON_FINISHED && !take_batch(leader);
        if (leader->steps >= deadline) atomic_store(&team->must_pause, true);
    }
    join_helpers(team);
    if (atomic_load(&team->has_failed)) return ricci_disband(leader), REASON_PAUSED;
    for (uint32_t index = 0; index < team->helper_count; index++) is_done &= team->helpers[index]->is_done;
    return is_done ? (commit(team), REASON_FINISHED) : REASON_PAUSED;
}

bool ricci_claim_access(const Access* access, uint64_t address, uint8_t* host, uint64_t nbytes) {
    Worker* worker = access->warp->worker;
    bool writes = needs_writable(access->kind), is_recorded = writes && worker->claimant->may_be_undone;
    const Tree* allocation = is_recorded && worker->checker ? find_node(worker->allocated, address, 1) : NULL;
    /* The host may be watching for a write of this scope, which could then not be taken back. */
    bool is_final = is_recorded && access->op->semantics.scope == THREAD_SCOPE_SYS;
    return (!is_final && ricci_claim(worker->claimant, host, nbytes, writes, allocation)) || ricci_disband(worker) ||
           stop(access->warp, access->op, 1, REASON_HOOK);
}
