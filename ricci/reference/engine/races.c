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
    Location at; /* in global memory, with the address of its shadow */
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
            if (stamp.traits & self->stamp.traits & TRAIT_COALESCED && stamp.lanes == self->stamp.lanes) return 0;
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

static inline bool keeps_reads(const Accessor* self) {
    return self->checker->producer != PRODUCER_OTHER && self->at.space == SPACE_GLOBAL;
}

/* Two compilers load one element in several threads and store it from one, where their user wrote one load and then one
 * store. So a read does not race with a warp of its block that has read the element too.
 *
 * In Triton that must be the same instruction, so that a stencil in place is still found. Its warps never diverge, and
 * it has no barrier for one. The language's spare threads read the last element again, and drop it. */
static bool is_replica(const Accessor* self, Stamp earlier, uint64_t address) {
    bool writes = self->stamp.traits & TRAIT_WRITES, is_triton = self->checker->producer == PRODUCER_TRITON;
    Stamp read = writes ? earlier : self->stamp, write = writes ? self->stamp : earlier;
    if (!keeps_reads(self) || agent_of(write) != AGENT_THREAD || read.traits & ~TRAIT_COALESCED) return false;
    if (is_triton && read.warp == write.warp) return true;
    const Page* page = self->checker->recent_page;
    if (block_of(read) != block_of(write) || !page->lists[READS]) return false;
    EACH_STAMP(each, self->shadow, &page->lists[READS][address % PAGE_BYTES >> page->cell_bits]) {
        if (each->stamp.warp == write.warp && (each->stamp.op == read.op || !is_triton)) return true;
    }
    return false;
}

static void report(const Accessor* self, Problem problem, Stamp earlier, uint32_t lanes, uint64_t address) {
    if (is_replica(self, earlier, address)) return;
    Party later = party_in(self->stamp, self->stamp.lanes);
    if (earlier.warp == self->stamp.warp && agent_of(earlier) == AGENT_THREAD &&
        agent_of(self->stamp) == AGENT_THREAD) {
        /* Name two different lanes. */
        if (lanes & ~(1u << self->lane)) lanes &= ~(1u << self->lane);
        else if (self->stamp.lanes & ~lanes) later = party_in(self->stamp, self->stamp.lanes & ~lanes);
    }
    if (problem == PROBLEM_UNORDERED && was_observed(self, earlier)) problem = PROBLEM_NOT_ACQUIRED;
    Hazard hazard = {problem,       party_in(earlier, lanes), later,       self->at.space,
                     self->at.rank, unskewed(address),        self->nbytes};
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
    EACH_STAMP(each, self->shadow, list) {
        uint32_t lanes = unordered(self, each->stamp);
        if (lanes) report(self, PROBLEM_UNORDERED, each->stamp, lanes, address);
    }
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
        uint32_t lanes = unordered(self, each->stamp);
        if (lanes && each->stamp.traits & TRAIT_COALESCED) continue;
        if (lanes != each->stamp.lanes) {
            if (self->proxy || self->is_noncoherent) require_proxy(self, each->stamp, address);
            return;
        }
        bool is_own = each->stamp.warp == self->stamp.warp && agent_of(each->stamp) == AGENT_THREAD;
        if (is_own && agent_of(self->stamp) == AGENT_THREAD && !(readers &= ~each->stamp.lanes)) return;
    }
    if (list->stamp.lanes) report(self, PROBLEM_UNORDERED, list->stamp, unordered(self, list->stamp), address);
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
    /* Triton stores every thread's replica of an element. Those of a sum of products differ in their last bits, since
     * each thread fuses its own product into the sum. */
    if (self->checker->producer == PRODUCER_TRITON && self->at.space == SPACE_SHARED && earlier.op == self->stamp.op &&
        block_of(earlier) == block_of(self->stamp))
        return true;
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

static inline bool is_alike(const Accessor* self, Stamp stamp) {
    return !((stamp.traits ^ self->stamp.traits) & ~TRAIT_COALESCED);
}

static inline bool has_plain_lanes(Stamp stamp) {
    return !(stamp.traits & TRAIT_COALESCED) && agent_of(stamp) != AGENT_MBARRIER_COPY;
}

/* Drops the stamps of a long list that can only race when another in it does. Returns how many are left. */
static uint32_t prune(const Accessor* self, Stamps* list) {
    uint32_t seen[1 << WARP_BITS] = {0}, coalesced[1 << WARP_BITS] = {0}, count = 0;
    bool has_isolated = false;
    for (Stamps* each; (each = next_in(self->shadow, list));) {
        Stamp stamp = each->stamp;
        bool is_needed = true;
        if (is_alike(self, stamp) && is_isolated(self->checker, stamp)) {
            is_needed = !has_isolated, has_isolated = true;
        } else if (keeps_reads(self) && stamp.op != self->stamp.op) {
            /* Its turn comes when its own operation is added. */
        } else if (is_alike(self, stamp) && has_plain_lanes(stamp) && block_of(stamp) == block_of(self->stamp)) {
            uint32_t* lanes = &seen[stamp.warp & low_bits(WARP_BITS)];
            is_needed = stamp.lanes & ~*lanes, *lanes |= stamp.lanes;
        } else if (is_alike(self, stamp) && stamp.traits & TRAIT_COALESCED &&
                   block_of(stamp) == block_of(self->stamp)) {
            uint32_t* lanes = &coalesced[stamp.warp & low_bits(WARP_BITS)];
            is_needed = stamp.lanes != *lanes, *lanes = stamp.lanes;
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
        bool alike = is_alike(self, head), may_go = !keeps_reads(self) || head.op == own.op;
        if (alike && may_go && head.warp == own.warp && has_plain_lanes(own)) {
            if (head.time == own.time && head.op == own.op && head.traits == own.traits) {
                list->stamp.lanes |= own.lanes;
                return;
            }
            if (!(head.lanes & ~own.lanes)) break;
        }
        bool is_superseded = alike && supersedes;
        if (is_superseded && is_isolated(self->checker, head)) {
            /* Whatever conflicts with this access races with an isolated one, so one of those is enough. */
            if (!(own.traits & (TRAIT_OBSERVES | TRAIT_WRITES))) return;
            const Stamps* next = next_in(self->shadow, list);
            is_superseded = next && is_alike(self, next->stamp) && is_isolated(self->checker, next->stamp);
        } else {
            is_superseded = is_superseded && may_go && !unordered(self, head);
        }
        if (!is_superseded) {
            push(self, list);
            return;
        }
        if (!list->next) break;
        list->stamp = next_in(self->shadow, list)->stamp;
        drop_next(self->shadow, list);
    }
    list->stamp = own;
}

static inline void replace_all(const Accessor* self, Page* page, uint32_t cell) {
    for (int list = 0; list < LISTS; list++)
        if (page->lists[list] && !(list == READS && keeps_reads(self)))
            clear_stamps(self->shadow, &page->lists[list][cell]);
    page->lists[WRITES][cell].stamp = self->stamp;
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
    if (page->lists[READS]) require_order(self, &page->lists[READS][cell], address);
    replace_all(self, page, cell);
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
    uint64_t host = (uintptr_t)self->at.host;
    Touch own = {
        host, host + self->nbytes, owner_of(self), 0, self->stamp.traits & TRAIT_WRITES, scope_of(self->stamp)};
    bool has_waited = times_in(self->clock, VIEW_KNOWN, clock_key(0, AGENT_PREVIOUS_GRID, 0));
    for (uint32_t index = 0; index < checker->earlier_count; index++) {
        EarlierWork* work = &checker->earlier[index];
        if (work->was_heard || (work->is_previous_grid && has_waited)) continue;
        const Touch* other = ricci_find_conflict(&work->footprint, own);
        /* Kernels can order themselves through memory, which a footprint says too little to check. */
        if (!other && self->stamp.traits & TRAIT_OBSERVES && checker->acquires_widely)
            work->was_heard = ricci_find_conflict(&work->footprint, (Touch){own.start, own.end, own.owner});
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

static inline Page* fitted_page(const Accessor* self, int list, uint64_t address, uint32_t nbytes) {
    Page* page = page_of(self, address);
    if (!page || (page->lists[list] && !((address | nbytes) & ((1u << page->cell_bits) - 1)))) return page;
    return ricci_fit_page(self->shadow, page, list, address % PAGE_BYTES, nbytes) ? page : NULL;
}

/* For a read of several cells: whether this one has no reads, and the writes that the one before has passed with. */
static inline bool is_like_previous(const Accessor* self, const Page* page, uint32_t cell) {
    const Stamps* writes = page->lists[WRITES];
    return writes && !page->lists[STRONG] && !self->leaves_no_stamp && !page->lists[READS][cell].stamp.lanes &&
           !memcmp(&writes[cell], &writes[cell - 1], sizeof(Stamps));
}

static inline void check_bytes(const Accessor* self) {
    int list = scope_of(self->stamp) ? STRONG : self->stamp.traits & TRAIT_WRITES ? WRITES : READS;
    if (self->checker->earlier_count && self->at.space == SPACE_GLOBAL) check_earlier_work(self);
    for (uint64_t address = self->at.address, end = address + self->nbytes; address < end;) {
        uint32_t offset = address % PAGE_BYTES;
        uint32_t part = end - address < PAGE_BYTES - offset ? end - address : PAGE_BYTES - offset;
        Page* page = fitted_page(self, list, address, part);
        if (!page) return;
        uint32_t bits = page->cell_bits;
        for (uint32_t cell = offset >> bits; cell < (offset + part) >> bits; cell++, address += 1u << bits) {
            if (list == READS && cell > offset >> bits && is_like_previous(self, page, cell))
                page->lists[READS][cell].stamp = self->stamp;
            else if (list == READS) read_cell(self, page, cell, address);
            else if (list == WRITES) write_cell(self, page, cell, address);
            else access_cell_strongly(self, page, cell, address);
        }
    }
}

/* Whether a coalesced access to a cell is so plainly in order that its lanes need not be told apart. */
static inline bool is_in_order(const Accessor* self, const Page* page, uint32_t cell) {
    if (page->lists[STRONG] && page->lists[STRONG][cell].stamp.lanes) return false;
    const Stamps* writes = page->lists[WRITES] ? &page->lists[WRITES][cell] : NULL;
    if (writes && writes->stamp.lanes && (self->is_noncoherent || first_unordered(self, writes))) return false;
    return !(self->stamp.traits & TRAIT_WRITES && page->lists[READS] &&
             first_unordered(self, &page->lists[READS][cell]));
}

/* Checks a run of weak accesses a cell at a time, while its cells are wider than one lane's bytes and in order. Returns
 * the lanes that are left. */
static inline uint32_t check_coalesced(Accessor* self, const Run* run) {
    int list = self->stamp.traits & TRAIT_WRITES ? WRITES : READS;
    uint32_t lane_bits = lowest_bit(self->nbytes), lane = run->first, traits = self->stamp.traits;
    uint64_t address = self->at.address, end = address + run->nbytes;
    self->stamp.traits |= TRAIT_COALESCED;
    for (bool goes_on = true; goes_on && address < end;) {
        uint32_t offset = address % PAGE_BYTES,
                 part = end - address < PAGE_BYTES - offset ? end - address : PAGE_BYTES - offset;
        Page* page = fitted_page(self, list, address, part);
        if (!page || page->cell_bits <= lane_bits || address % self->nbytes) break;
        uint32_t bits = page->cell_bits, count = 1 << (bits - lane_bits);
        for (uint32_t cell = offset >> bits; cell < (offset + part) >> bits;
             cell++, address += 1u << bits, lane += count) {
            self->lane = lane, self->stamp.lanes = (uint32_t)low_bits(count) << lane;
            if (!(goes_on = is_in_order(self, page, cell))) break;
            if (list == WRITES) replace_all(self, page, cell);
            else add(self, &page->lists[READS][cell], true);
        }
    }
    self->stamp.traits = traits;
    return run->lanes & ~(uint32_t)low_bits(lane);
}

static inline uint64_t shadow_address(const Accessor* self) {
    Checker* checker = self->checker;
    uint64_t host = (uintptr_t)self->at.host;
    if (self->allocation &&
        host - self->allocation->region.host < self->allocation->region.end - self->allocation->region.start)
        return host;
    if (!checker->host_array || host < checker->host_array->start || host >= checker->host_array->end)
        checker->host_array = ricci_find_region(&checker->host_arrays, host, 1);
    return checker->host_array ? skewed(host, checker->host_array->start % PAGE_BYTES) : host;
}

static inline void go_to_lane(Accessor* self, uint32_t lane) {
    self->lane = lane, self->stamp.lanes = 1u << lane, self->at = self->event->locations[lane];
    if (self->at.space != SPACE_GLOBAL) return;
    self->allocation = allocation_at(self->checker, self->warp, self->at.address);
    self->at.address = shadow_address(self);
}

static void note_visit(const Accessor* self) {
    const Warp* warp = self->warp;
    Cluster* cluster = warp->block->cluster;
    cluster->blocks[self->at.rank].checks->visits[warp - cluster->warps] =
        (Visit){self->stamp, cluster->checks->phase, self->at.address};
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
    bool is_plain =
        !(self.stamp.traits & ~TRAIT_WRITES) && !self.proxy && !self.leaves_no_stamp && !checker->earlier_count;
    EACH_RUN(run, checker) {
        go_to_lane(&self, run->first);
        if (self.at.space != SPACE_SHARED && self.at.space != SPACE_GLOBAL) continue;
        if (own->clocks[run->first] != self.clock) use_clock(&self, own->clocks[run->first]);
        if (self.at.rank != event->warp->block->rank && !self.leaves_no_stamp) note_visit(&self);
        if (run->nbytes == event->nbytes) {
            self.stamp.lanes = run->lanes;
            check_bytes(&self);
            continue;
        }
        EACH(lane, is_plain ? check_coalesced(&self, run) : run->lanes) go_to_lane(&self, lane), check_bytes(&self);
    }
}

void ricci_check_block_end(const Warp* warp, const Op* op, uint32_t lane) {
    Checker* checker = warp->worker->checker;
    const Block* block = warp->block;
    Hazard hazard = {.later = party_of(warp, op, lane, false), .space = SPACE_SHARED, .rank = block->rank};
    for (uint32_t thread = 0; block->cluster->has_async_work && thread < warp->program->warps_per_block * WARP_SIZE;
         thread++) {
        const AsyncCopy* copy = block->warps[thread / WARP_SIZE].groups[ASYNC_GROUP_BULK][thread % WARP_SIZE].first;
        if (!copy || !copy->count) continue;
        hazard.problem = PROBLEM_EXIT_DURING_COPY,
        hazard.address = ricci_location_of(warp, copy->segments->from).address;
        hazard.earlier = party_of(copy->warp, copy->op, copy->lane, false), hazard.earlier.agent = AGENT_BULK_READ;
        ricci_report(checker, HAZARD_KIND_RACE, hazard);
    }
    /* Even a relaxed barrier of the cluster keeps a block alive. */
    for (const Visit* each = block->checks->visits; each < block->checks->visits + warps_per_cluster(warp->program);
         each++) {
        if (!each->stamp.lanes || each->phase < block->checks->phases_awaited ||
            !unknown_to(block->checks->exited, VIEW_KNOWN, each->stamp))
            continue;
        hazard.problem = PROBLEM_EXIT_DURING_VISIT, hazard.address = each->address;
        hazard.earlier = party_in(each->stamp, each->stamp.lanes);
        ricci_report(checker, HAZARD_KIND_RACE, hazard);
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
            if (self.at.space == SPACE_GLOBAL) self.at.address = shadow_address(&self);
            self.stamp.traits = writes ? writing : stamp.traits, self.source = each->from;
            if (semantics.proxy == PROXY_ASYNC)
                self.proxy = self.at.space == SPACE_SHARED ? VIEW_ASYNC_SHARED : VIEW_ASYNC_GLOBAL;
            check_bytes(&self);
        }
}
