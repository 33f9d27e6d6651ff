/* Follows which array or variable each pointer came from, and checks that its accesses stay inside.
 *
 * A pointer that goes through memory, or through arithmetic other than adding an offset, is not checked. */
#include "checker.h"
#include "tensor_map.h"

/* In place of an extent's number: a value that depends on a pointer in some other way, such as the distance between
 * two. Adding it to a pointer may rightly lead into another array. */
enum { MIXED = -1 };
/* Adding more than this is taken for adding a pointer that was not followed. */
static const uint64_t MAX_OFFSET = UINT64_C(1) << 40;

static inline int32_t extent_in(const WarpChecks* own, int64_t slot, uint32_t lanes) {
    if (slot < 0 || !(own->pointers[slot].lanes & lanes)) return 0;
    return lanes & ~own->pointers[slot].lanes ? MIXED : own->pointers[slot].extent;
}

static inline void set_extent(WarpChecks* own, int64_t slot, uint32_t lanes, int32_t extent) {
    Pointer* pointer = &own->pointers[slot];
    uint32_t others = pointer->lanes & ~lanes;
    if (!extent) pointer->lanes = others;
    else *pointer = (Pointer){others | lanes, others && pointer->extent != extent ? MIXED : extent};
}

static int32_t derived_extent(const Warp* warp, const Op* op, const OpFacts* facts, uint32_t mask) {
    const WarpChecks* own = warp->checks;
    int32_t extent = 0;
    int64_t position = 0, lane = lowest_bit(mask);
    for (int64_t at = facts->first_source; at < op->slot_count - (facts->flow == FLOW_SELECT); at++) {
        int32_t each = extent_in(own, op->slots[at], mask);
        if (each && extent && (facts->flow != FLOW_SELECT || each != extent)) return MIXED;
        if (each) extent = each, position = at;
    }
    if (!extent) return 0;
    switch (facts->flow) {
        case FLOW_SELECT:
            return extent_in(own, op->slots[1], mask) == extent_in(own, op->slots[2], mask) ? extent : MIXED;
        case FLOW_MULTIPLY_ADD: return position == 3 ? extent : MIXED;
        case FLOW_SUBTRACT:
            if (position != 1) return MIXED;
            /* fall through */
        case FLOW_ADD: {
            int64_t offset = op->slots[3 - position];
            bool is_wide = warp->worker->checker->register_masks[op->slots[0]] >> 32;
            return offset < 0 || !is_wide || slot(warp, offset)[lane] + MAX_OFFSET < 2 * MAX_OFFSET ? extent : MIXED;
        }
        default: return facts->keeps_pointer && position == 1 ? extent : MIXED;
    }
}

void ricci_follow_pointers(Warp* warp, const Op* op, uint32_t mask) {
    Checker* checker = warp->worker->checker;
    const OpFacts* facts = facts_of(checker, op);
    WarpChecks* own = warp->checks;
    int32_t extent = (int32_t)facts->extent;
    if (facts->flow <= FLOW_REARRANGE) {
        uint32_t pointing = 0;
        for (int64_t at = 0; at < op->slot_count; at++)
            pointing |= op->slots[at] < 0 ? 0 : own->pointers[op->slots[at]].lanes;
        if (!pointing && !extent) return;
        /* A predicate says nothing of where a pointer leads. */
        if (!extent && checker->register_masks[op->slots[0]] != 1) extent = derived_extent(warp, op, facts, mask);
    } else {
        for (int which = 0; which < 2; which++) {
            int64_t at = facts->first_control + which;
            checker->extents_in_use[which] = at < facts->end_of_controls ? extent_in(own, op->slots[at], mask) : 0;
        }
        if (facts->flow == FLOW_SHUFFLE && extent_in(own, op->slots[3], mask)) extent = MIXED;
    }
    for (int64_t at = facts->first_result; at < facts->end_of_results; at++)
        set_extent(own, op->slots[at], mask, extent);
}

static bool holds(const Extent* extent, uint64_t address, uint64_t nbytes) {
    uint64_t offset = address - extent->start;
    if (offset >= extent->nbytes) return false;
    for (uint64_t axis = 0; axis < extent->axis_count; axis++) {
        if (offset / extent->axes[axis].stride >= extent->axes[axis].length) return false;
        offset %= extent->axes[axis].stride;
    }
    return offset + nbytes <= extent->run_bytes;
}

/* The array that a tensor map describes: the one that it came with, or the only one that starts at its address. */
static int32_t extent_of_map(const Checker* checker, const Location* at) {
    const EncodedMap* map = (const EncodedMap*)at->host;
    int32_t found = 0;
    for (uint32_t number = 1; number <= checker->extent_count; number++) {
        const Extent* each = &checker->extents[number - 1];
        if (!each->parameter || each->address != map->address) continue;
        if (at->space == SPACE_PARAM && each->parameter == at->address) return number;
        found = found ? MIXED : (int32_t)number;
    }
    return found;
}

static void load_parameters(Checker* checker, const AccessEvent* event) {
    uint64_t address = event->locations[lowest_bit(event->lanes)].address, count = event->op->slot_count - 1;
    if (event->nbytes != 8 * count) return;
    for (uint32_t number = 1; number <= checker->extent_count; number++) {
        uint64_t offset = checker->extents[number - 1].parameter - address;
        if (offset >= event->nbytes) continue;
        uint32_t lanes = event->op->slots[0] < 0 ? event->lanes : 0;
        EACH(lane, event->lanes & ~lanes) lanes |= (uint32_t)(event->locations[lane].address == address) << lane;
        set_extent(event->warp->checks, event->op->slots[1 + offset / 8], lanes, number);
    }
}

void ricci_check_extent(Checker* checker, const AccessEvent* event) {
    const Location* first = &event->locations[lowest_bit(event->lanes)];
    Flow flow = (Flow)facts_of(checker, event->op)->flow;
    if (event->kind == ACCESS_KIND_TENSOR_MAP_READ)
        checker->extents_in_use[0] = checker->extents_in_use[1] = extent_of_map(checker, first);
    if (flow == FLOW_LOAD && first->space == SPACE_PARAM) load_parameters(checker, event);
    int32_t number = checker->extents_in_use[event->kind == ACCESS_KIND_COPY_READ];
    if (number <= 0 || flow > FLOW_ASYNC_COPY || event->kind == ACCESS_KIND_TENSOR_MAP_READ ||
        event->kind == ACCESS_KIND_MBARRIER_SIGNAL)
        return;
    const Extent* extent = &checker->extents[number - 1];
    uint32_t suspects = 0;
    EACH_RUN(run, checker)
        suspects |= holds(extent, event->locations[run->first].address, run->nbytes) ? 0 : run->lanes;
    EACH(lane, suspects) {
        const Location* at = &event->locations[lane];
        if (holds(extent, at->address, event->nbytes) || at->space != extent->space) continue;
        Party party = party_of(event->warp, event->op, lane, needs_writable(event->kind));
        Hazard hazard = {PROBLEM_OUTSIDE_EXTENT, party,     party, at->space, at->rank, at->address,
                         event->nbytes,          number - 1};
        ricci_report(checker, HAZARD_KIND_BOUNDS, hazard);
        return;
    }
}
