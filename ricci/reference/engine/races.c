/* Compares each access with the earlier ones in the shadow, and adds it to them. */
#include <string.h>

#include "checker.h"

enum { MIN_ROOM = 64 };

/* An access that is being checked. */
typedef struct {
    Checker* checker;
    Shadow* shadow;
    const Warp* warp;
    const AccessEvent* event; /* NULL for a copy */
    Stamp stamp;
    const Clock* clock;
    uint32_t lane; /* the lowest that makes it */
    uint32_t block_time; /* up to which all threads of its own block are known */
    ClockView proxy; /* through which it must see a thread's write; VIEW_KNOWN if it needs no proxy fence */
    bool is_noncoherent; /* ld.global.nc */
    bool leaves_no_stamp;
    Location at; /* in global memory, with the host address for its address */
    uint64_t nbytes;
    const Tree* allocation;
    const AsyncCopy* copy;
    const uint8_t* source; /* of the bytes that the copy writes; NULL if it fills them */
} Accessor;

static void use_clock(Accessor* self, const Clock* clock) {
    const uint32_t* times = times_in(clock, VIEW_KNOWN, clock_key(block_of(self->stamp), AGENT_BLOCK, 0));
    self->clock = clock, self->block_time = times ? times[0] : 0;
}

/* The stamp's lanes that a clock does not know. */
static uint32_t unknown_to(const Clock* clock, ClockView view, Stamp stamp) {
    Agent agent = agent_of(stamp);
    const uint32_t* times;
    if (agent == AGENT_MBARRIER_COPY) {
        uint32_t id = stamp.lanes >> LANE_BITS;
        times = times_in(clock, view, clock_key(block_of(stamp), agent, id / WARP_SIZE));
        return times && times[id % WARP_SIZE] >= stamp.time ? 0 : stamp.lanes;
    }
    times = agent == AGENT_THREAD ? times_in(clock, view, clock_key(block_of(stamp), AGENT_BLOCK, 0)) : NULL;
    if (times && times[0] >= stamp.time) return 0;
    uint32_t lanes = stamp.lanes;
    if ((times = times_in(clock, view, warp_key(stamp.warp, agent))))
        EACH(lane, stamp.lanes) lanes &= ~((uint32_t)(times[lane] >= stamp.time) << lane);
    return lanes;
}

/* The stamp's lanes that do not happen before this access. */
static inline uint32_t unordered(const Accessor* self, Stamp stamp) {
    if (agent_of(stamp) == AGENT_THREAD && block_of(stamp) == block_of(self->stamp)) {
        if (stamp.time <= self->block_time) return 0;
        if (stamp.warp == self->warp->checks->id) {
            if (stamp.time <= self->warp->checks->synced) return 0;
            bool is_alone = agent_of(self->stamp) != AGENT_THREAD || self->stamp.lanes == 1u << self->lane;
            if (is_alone && !(stamp.lanes &= ~(1u << self->lane))) return 0;
        }
    }
    return self->clock ? unknown_to(self->clock, VIEW_KNOWN, stamp) : stamp.lanes;
}

static Party party_in(Stamp stamp, uint32_t lanes) {
    uint32_t lane = agent_of(stamp) == AGENT_MBARRIER_COPY ? stamp.lanes % WARP_SIZE : (uint32_t)lowest_bit(lanes);
    return (Party){stamp.op, block_of(stamp), (stamp.warp & low_bits(WARP_BITS)) * WARP_SIZE + lane, agent_of(stamp),
                   stamp.traits & TRAIT_WRITES};
}

/* Whether a fence by a thread of this block would have acquired the earlier access. */
static bool was_observed(const Accessor* self, Stamp earlier) {
    for (uint32_t number = 0; number < self->warp->program->warps_per_block; number++) {
        const WarpChecks* each = self->warp->block->warps[number].checks;
        EACH_GROUP(group, each, UINT32_MAX) {
            for (int level = 0; level < LEVELS; level++)
                if (!unknown_to(each->clocks[lowest_bit(group)], VIEW_OBSERVED + level, earlier)) return true;
        }
    }
    return false;
}

static void report(const Accessor* self, Problem problem, Stamp earlier, uint32_t lanes, uint64_t address) {
    Party later = party_in(self->stamp, self->stamp.lanes);
    if (earlier.warp == self->stamp.warp && agent_of(earlier) == AGENT_THREAD &&
        agent_of(self->stamp) == AGENT_THREAD) {
        /* Name two different lanes. */
        if (lanes & ~(1u << self->lane)) lanes &= ~(1u << self->lane);
        else if (self->stamp.lanes & ~lanes) later = party_in(self->stamp, self->stamp.lanes & ~lanes);
    }
    if (problem == PROBLEM_UNORDERED && was_observed(self, earlier)) problem = PROBLEM_NOT_ACQUIRED;
    Hazard hazard = {problem, party_in(earlier, lanes), later, self->at.space, self->at.rank, address, self->nbytes};
    ricci_report(self->checker, HAZARD_KIND_RACE, hazard);
}

/* The first stamp in a list that is not ordered before this access, or NULL. */
static inline const Stamps* first_unordered(const Accessor* self, const Stamps* list) {
    EACH_STAMP(each, self->shadow, list) {
        if (unordered(self, each->stamp)) return each;
    }
    return NULL;
}

static inline void require_order(const Accessor* self, const Stamps* list, uint64_t address) {
    const Stamps* found = first_unordered(self, list);
    if (found) report(self, PROBLEM_UNORDERED, found->stamp, unordered(self, found->stamp), address);
}

/* For an earlier write that is ordered before this access, but may be hidden from it by a cache. */
static void require_proxy(const Accessor* self, Stamp write, uint64_t address) {
    uint32_t lanes = write.lanes;
    if (self->is_noncoherent && block_of(write) != block_of(self->stamp))
        report(self, PROBLEM_NONCOHERENT, write, lanes, address);
    /* Triton copies over a dead mbarrier with no fence. */
    if (self->proxy != VIEW_TENSOR_MAP && self->checker->facts[write.op].flow == FLOW_OPAQUE) return;
    if (self->proxy && agent_of(write) == AGENT_THREAD &&
        (lanes = unknown_to(self->clock, self->proxy, write)) == write.lanes)
        report(self, PROBLEM_NO_PROXY_FENCE, write, lanes, address);
}

/* The writes in a list all stored one value, so a read need only follow one of them. */
static inline void require_one_write(const Accessor* self, const Stamps* list, uint64_t address) {
    uint32_t readers = agent_of(self->stamp) == AGENT_THREAD ? self->stamp.lanes : 1;
    EACH_STAMP(each, self->shadow, list) {
        if (unordered(self, each->stamp) != each->stamp.lanes) {
            if (self->proxy || self->is_noncoherent) require_proxy(self, each->stamp, address);
            return;
        }
        bool is_own = each->stamp.warp == self->stamp.warp && agent_of(each->stamp) == AGENT_THREAD;
        if (is_own && agent_of(self->stamp) == AGENT_THREAD && !(readers &= ~each->stamp.lanes)) return;
    }
    if (list->stamp.lanes) report(self, PROBLEM_UNORDERED, list->stamp, list->stamp.lanes, address);
}

static bool are_in_scope(const Accessor* self, Stamp other) {
    ThreadScope scope = scope_of(other) < scope_of(self->stamp) ? scope_of(other) : scope_of(self->stamp);
    uint32_t blocks = scope == THREAD_SCOPE_CLUSTER ? self->warp->program->blocks_per_cluster : 1;
    return scope >= THREAD_SCOPE_GPU || (scope && block_of(other) / blocks == block_of(self->stamp) / blocks);
}

static void check_strong(const Accessor* self, const Stamps* list, uint64_t address) {
    bool writes = self->stamp.traits & TRAIT_WRITES, has_seen_writes = false;
    EACH_STAMP(each, self->shadow, list) {
        bool wrote = each->stamp.traits & TRAIT_WRITES;
        if (has_seen_writes && wrote) continue;
        uint32_t lanes = unordered(self, each->stamp);
        /* Whoever follows a strong read also follows the writes that it observed, with no need for a fence. */
        bool observed = each->stamp.traits & TRAIT_OBSERVES && lanes != each->stamp.lanes;
        has_seen_writes |= observed && !scope_of(self->stamp);
        if (has_seen_writes && !writes) return;
        if (!(writes || wrote) || (observed && wrote) || are_in_scope(self, each->stamp)) continue;
        if (lanes) {
            report(self, scope_of(self->stamp) ? PROBLEM_NARROW_ATOMIC : PROBLEM_UNORDERED, each->stamp, lanes,
                   address);
            return;
        }
        if (wrote && (self->proxy || self->is_noncoherent)) require_proxy(self, each->stamp, address);
    }
}

/* Whether this copy puts into a cell what an earlier one does, which may not have landed yet. */
static bool repeats_copy(const Accessor* self, Stamp earlier, uint64_t offset, uint32_t nbytes) {
    const uint8_t *to = self->at.host + offset, *present = to;
    if (!self->source || earlier.op != self->stamp.op || agent_of(earlier) == AGENT_MBARRIER_COPY) return false;
    if (block_of(earlier) == block_of(self->stamp)) {
        const Warp* issuer = &self->warp->block->warps[earlier.warp & low_bits(WARP_BITS)];
        AsyncGroup kind = agent_of(earlier) == AGENT_CP_ASYNC ? ASYNC_GROUP_CP_ASYNC : ASYNC_GROUP_BULK;
        for (const AsyncCopy* copy = issuer->groups[kind][lowest_bit(earlier.lanes)].first; copy; copy = copy->next)
            for (const Segment* each = copy->segments; copy != self->copy && each < copy->segments + copy->count;
                 each++)
                if ((size_t)(to - each->to) < each->nbytes) present = each->from ? each->from + (to - each->to) : NULL;
    }
    return present && !memcmp(self->source + offset, present, nbytes);
}

/* Whether this store puts into a cell what an earlier one did. */
static bool repeats_value(const Accessor* self, Stamp earlier, uint64_t offset, uint32_t nbytes) {
    const AccessEvent* event = self->event;
    if (!event) return repeats_copy(self, earlier, offset, nbytes);
    if (agent_of(earlier) != AGENT_THREAD) return false;
    /* Several threads may set up one mbarrier or tensor map. */
    if (facts_of(self->checker, event->op)->flow == FLOW_OPAQUE) return earlier.op == self->stamp.op;
    uint8_t own[MAX_STORE_BYTES], other[MAX_STORE_BYTES];
    if (!ricci_stored_bytes(self->checker, event, self->lane, self->warp, own)) return false;
    const uint8_t* present = self->at.host;
    /* A lower lane's bytes have not reached memory yet. */
    for (uint32_t lower = event->lanes & low_bits(self->lane); lower && present != other;) {
        uint32_t lane = bit_length(lower) - 1;
        lower &= ~(1u << lane);
        if (event->locations[lane].host != self->at.host) continue;
        ricci_stored_bytes(self->checker, event, lane, self->warp, other);
        present = other;
    }
    return !memcmp(own + offset, present + offset, nbytes);
}

static inline bool is_isolated(const Checker* checker, Stamp stamp) {
    return block_of(stamp) < checker->isolated_count && checker->is_isolated[block_of(stamp)];
}

/* Drops the stamps of a long list that can only race when another in it does. Returns how many are left. */
static uint32_t prune(const Accessor* self, Stamps* list) {
    uint32_t seen[1 << WARP_BITS] = {0}, count = 0;
    bool has_isolated = false;
    for (Stamps* each; (each = next_in(self->shadow, list));) {
        Stamp stamp = each->stamp;
        bool is_needed = true;
        if (stamp.traits == self->stamp.traits && is_isolated(self->checker, stamp)) {
            is_needed = !has_isolated, has_isolated = true;
        } else if (stamp.traits == self->stamp.traits && agent_of(stamp) != AGENT_MBARRIER_COPY &&
                   block_of(stamp) == block_of(self->stamp)) {
            uint32_t* lanes = &seen[stamp.warp & low_bits(WARP_BITS)];
            is_needed = stamp.lanes & ~*lanes, *lanes |= stamp.lanes;
        }
        if (is_needed) list = each, count++;
        else drop_next(self->shadow, list);
    }
    return count;
}

static inline void push(const Accessor* self, Stamps* list) {
    Shadow* shadow = self->shadow;
    uint32_t link = new_link(shadow), room = list->next ? shadow->links[list->next].room - 1 : MIN_ROOM;
    if (!link) return;
    shadow->links[link] = (Link){*list, room};
    *list = (Stamps){self->stamp, link};
    if (room) return;
    room = MIN_ROOM + prune(self, list);
    if (list->next) shadow->links[list->next].room = room;
}

/* Adds this access to a list. With `supersedes`, it takes the place of like ones that happen before it. */
static inline void add(const Accessor* self, Stamps* list, bool supersedes) {
    Stamp own = self->stamp;
    while (list->stamp.lanes) {
        Stamp head = list->stamp;
        bool is_alike = head.traits == own.traits;
        if (is_alike && head.warp == own.warp && agent_of(own) != AGENT_MBARRIER_COPY) {
            if (head.time == own.time && head.op == own.op) {
                list->stamp.lanes |= own.lanes;
                return;
            }
            if (!(head.lanes & ~own.lanes)) break;
        }
        /* Any later write races with an isolated read, so no other read need be kept. */
        if (is_alike && supersedes && !(own.traits & (TRAIT_OBSERVES | TRAIT_WRITES)) &&
            is_isolated(self->checker, head))
            return;
        if (!is_alike || !supersedes || unordered(self, head)) {
            push(self, list);
            return;
        }
        if (!list->next) break;
        list->stamp = next_in(self->shadow, list)->stamp;
        drop_next(self->shadow, list);
    }
    list->stamp = own;
}

static inline void write_cell(const Accessor* self, Page* page, uint32_t cell, uint64_t address) {
    Stamps* writes = &page->lists[WRITES][cell];
    const Stamps* rival = first_unordered(self, writes);
    if (page->lists[STRONG]) check_strong(self, &page->lists[STRONG][cell], address);
    if (rival && repeats_value(self, rival->stamp, address - self->at.address, 1 << page->cell_bits)) {
        add(self, writes, false);
        return;
    }
    if (rival) report(self, PROBLEM_UNORDERED, rival->stamp, unordered(self, rival->stamp), address);
    else if (self->proxy && writes->stamp.lanes) require_proxy(self, writes->stamp, address);
    if (page->lists[READS]) {
        require_order(self, &page->lists[READS][cell], address);
        clear_stamps(self->shadow, &page->lists[READS][cell]);
    }
    if (page->lists[STRONG]) clear_stamps(self->shadow, &page->lists[STRONG][cell]);
    clear_stamps(self->shadow, writes);
    writes->stamp = self->stamp;
}

static inline void read_cell(const Accessor* self, Page* page, uint32_t cell, uint64_t address) {
    if (page->lists[WRITES]) require_one_write(self, &page->lists[WRITES][cell], address);
    if (page->lists[STRONG]) check_strong(self, &page->lists[STRONG][cell], address);
    if (!self->leaves_no_stamp) add(self, &page->lists[READS][cell], true);
}

static void access_cell_strongly(const Accessor* self, Page* page, uint32_t cell, uint64_t address) {
    bool writes = self->stamp.traits & TRAIT_WRITES;
    if (page->lists[WRITES] && writes) require_order(self, &page->lists[WRITES][cell], address);
    if (page->lists[WRITES]) require_one_write(self, &page->lists[WRITES][cell], address);
    if (page->lists[READS] && writes) require_order(self, &page->lists[READS][cell], address);
    page->has_narrow_scope |= scope_of(self->stamp) < THREAD_SCOPE_GPU;
    if (page->has_narrow_scope) check_strong(self, &page->lists[STRONG][cell], address);
    add(self, &page->lists[STRONG][cell], true);
}

static uint64_t owner_of(const Accessor* self) { return self->allocation ? self->allocation->contents->serial : 0; }

static void check_earlier_work(const Accessor* self) {
    Checker* checker = self->checker;
    Touch own = {
        self->at.address,     self->at.address + self->nbytes, owner_of(self), 0, self->stamp.traits & TRAIT_WRITES,
        scope_of(self->stamp)};
    bool has_waited = times_in(self->clock, VIEW_KNOWN, clock_key(0, AGENT_PREVIOUS_GRID, 0));
    for (uint32_t index = 0; index < checker->earlier_count; index++) {
        const EarlierWork* work = &checker->earlier[index];
        const Touch* other = work->is_previous_grid && has_waited ? NULL : ricci_find_conflict(&work->footprint, own);
        if (!other) continue;
        Hazard hazard = {work->is_previous_grid ? PROBLEM_BEFORE_GRID_WAIT : PROBLEM_OTHER_STREAM,
                         {other->op, .writes = other->writes},
                         party_in(self->stamp, self->stamp.lanes),
                         SPACE_GLOBAL,
                         0,
                         own.start > other->start ? own.start : other->start,
                         self->nbytes,
                         index};
        ricci_report(checker, work->is_previous_grid ? HAZARD_KIND_RACE : HAZARD_KIND_STREAM, hazard);
    }
}

static inline Page* page_of(const Accessor* self, uint64_t address) {
    Checker* checker = self->checker;
    if (self->at.space == SPACE_SHARED)
        return &self->warp->block->cluster->blocks[self->at.rank].checks->pages[address >> PAGE_BITS];
    if (address >> PAGE_BITS != checker->recent_page_number) {
        checker->recent_page = ricci_page_at(self->shadow, &checker->pages, address, owner_of(self));
        checker->recent_page_number = address >> PAGE_BITS;
    }
    return checker->recent_page;
}

static inline void check_bytes(const Accessor* self) {
    int list = scope_of(self->stamp) ? STRONG : self->stamp.traits & TRAIT_WRITES ? WRITES : READS;
    if (self->checker->earlier_count && self->at.space == SPACE_GLOBAL) check_earlier_work(self);
    for (uint64_t address = self->at.address, end = address + self->nbytes; address < end;) {
        uint32_t offset = address % PAGE_BYTES;
        uint32_t part = end - address < PAGE_BYTES - offset ? end - address : PAGE_BYTES - offset;
        Page* page = page_of(self, address);
        if (!page) return;
        bool fits = page->lists[list] && !((offset | part) & ((1u << page->cell_bits) - 1));
        if (!fits && !ricci_fit_page(self->shadow, page, list, offset, part)) return;
        uint32_t bits = page->cell_bits;
        for (uint32_t cell = offset >> bits; cell < (offset + part) >> bits; cell++, address += 1u << bits) {
            if (list == READS) read_cell(self, page, cell, address);
            else if (list == WRITES) write_cell(self, page, cell, address);
            else access_cell_strongly(self, page, cell, address);
        }
    }
}

void ricci_check_races(Checker* checker, const AccessEvent* event, Semantics semantics) {
    const WarpChecks* own = event->warp->checks;
    Accessor self = {
        checker, &checker->shadow, event->warp, event, {own->id, own->time, 0, index_of(checker, event->op)}};
    self.nbytes = event->nbytes, self.is_noncoherent = semantics.proxy == PROXY_READONLY;
    bool writes = event->kind == ACCESS_KIND_STORE || event->kind == ACCESS_KIND_ATOMIC;
    if (event->kind == ACCESS_KIND_WGMMA_READ) {
        self.stamp.warp &= -WARPGROUP_WARPS, self.stamp.time = own->wgmmas, self.stamp.traits = AGENT_WGMMA;
        self.proxy = VIEW_ASYNC_SHARED;
    } else if (event->kind == ACCESS_KIND_TENSOR_MAP_READ) {
        self.proxy = VIEW_TENSOR_MAP;
    } else if (event->kind >= ACCESS_KIND_MBARRIER_ARRIVE) {
        self.leaves_no_stamp = true; /* it need only follow mbarrier.init */
    } else {
        bool is_strong = semantics.order && semantics.proxy == PROXY_GENERIC;
        self.stamp.traits = (is_strong ? semantics.scope << SCOPE_SHIFT : 0) | (writes ? TRAIT_WRITES : 0) |
                            (facts_of(checker, event->op)->observes ? TRAIT_OBSERVES : 0);
    }
    use_clock(&self, own->clocks[lowest_bit(event->lanes)]);
    for (uint32_t lanes = event->lanes; lanes; lanes &= ~self.stamp.lanes) {
        uint32_t lane = self.lane = lowest_bit(lanes);
        self.stamp.lanes = 1u << lane, self.at = event->locations[lane];
        if (self.at.space != SPACE_SHARED && self.at.space != SPACE_GLOBAL) continue;
        if (self.at.space == SPACE_GLOBAL)
            self.allocation = allocation_at(checker, event->warp, self.at.address),
            self.at.address = (uintptr_t)self.at.host;
        if (own->clocks[lane] != self.clock) use_clock(&self, own->clocks[lane]);
        /* Neighbours that read one address are checked as one. */
        while (!writes && ++lane < WARP_SIZE && lanes >> lane & 1 && event->locations[lane].host == self.at.host &&
               own->clocks[lane] == self.clock)
            self.stamp.lanes |= 1u << lane;
        check_bytes(&self);
    }
}

void ricci_check_copy_races(Warp* warp, uint32_t lane, const AsyncCopy* copy, Stamp stamp) {
    Checker* checker = warp->worker->checker;
    Accessor self = {checker,     &checker->shadow, warp, NULL, stamp, .lane = lane, .allocation = copy->allocation,
                     .copy = copy};
    Semantics semantics = copy->op->semantics;
    uint32_t writing = (agent_of(stamp) == AGENT_BULK_READ ? AGENT_BULK_WRITE : agent_of(stamp)) | TRAIT_WRITES |
                       (semantics.order ? semantics.scope << SCOPE_SHIFT : 0);
    use_clock(&self, warp->checks->clocks[lane]);
    for (const Segment* each = copy->segments; each < copy->segments + copy->count; each++)
        for (int writes = !each->from || each->from == copy->values; writes < 2; writes++) {
            self.at = ricci_location_of(warp, writes ? each->to : each->from), self.nbytes = each->nbytes;
            self.stamp.traits = writes ? writing : stamp.traits, self.source = each->from;
            if (semantics.proxy == PROXY_ASYNC)
                self.proxy = self.at.space == SPACE_SHARED ? VIEW_ASYNC_SHARED : VIEW_ASYNC_GLOBAL;
            check_bytes(&self);
        }
}
