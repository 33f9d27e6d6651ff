/* Follows values that were never written, bit by bit, through registers and memory.
 *
 * Such a value is harmless until it is used: padding is copied, and idle lanes' sums are dropped, all the time. */
#include "checker.h"
#include "collective.h"
#include "matmul.h"

/* An origin is an index into `Checker.origins`, shifted left by one. Bit 0 says that the value has been computed with,
 * and not only moved. In memory, origin 0 is a byte that nothing has written. */
enum { COMPUTED = 1, MAX_ORIGINS = 1 << 15, CHUNK = 16, MAX_CLEARED_BYTES = 1 << 18 };

typedef struct {
    uint64_t bits;
    uint16_t origin;
} Undefined;

/* Setting up */

static void free_definedness(Definedness* memory) {
    free(memory->defined), free(memory->origins), *memory = (Definedness){0};
}

static bool reset(Definedness* memory, size_t nbytes) {
    if (memory->has_origins || nbytes > MAX_CLEARED_BYTES) free_definedness(memory);
    if (memory->defined) return memset(memory->defined, 0, nbytes), true;
    memory->defined = calloc(nbytes + 1, 1), memory->origins = calloc(nbytes + 1, sizeof(uint16_t));
    return memory->defined && memory->origins;
}

static void define(WarpChecks* own, int64_t slot, uint32_t lanes) {
    EACH(lane, own->undefined_lanes[slot] & lanes) own->undefined[slot][lane] = 0;
    own->undefined_lanes[slot] &= ~lanes;
}

bool ricci_reset_undefined(const Program* program, Block* block) {
    if (!reset(&block->checks->shared, program->shared_bytes)) return false;
    memset(block->checks->shared.defined, 0xFF, RESERVED_SHARED_BYTES);
    for (Warp* warp = block->warps; warp < block->warps + program->warps_per_block; warp++) {
        WarpChecks* own = warp->checks;
        size_t count = program->register_count;
        if (!own->undefined_lanes) {
            own->undefined_lanes = calloc(count, sizeof(uint32_t)), own->undefined = calloc(count, sizeof(Lanes));
            own->origins = calloc(count, sizeof(*own->origins));
        }
        if (!own->undefined_lanes || !own->undefined || !own->origins) return false;
        for (size_t slot = 0; own->has_undefined && slot < count; slot++) define(own, slot, UINT32_MAX);
        own->has_undefined = false;
        if (!reset(&own->local, program->local_bytes * WARP_SIZE)) return false;
    }
    return true;
}

void ricci_free_undefined(const Program* program, Block* block) {
    if (block->checks) free_definedness(&block->checks->shared);
    for (Warp* warp = block->warps; warp < block->warps + program->warps_per_block && warp->checks; warp++) {
        free(warp->checks->undefined_lanes), free(warp->checks->undefined), free(warp->checks->origins);
        free_definedness(&warp->checks->local);
    }
}

/* Origins and reports */

/* Notes that a lane has got an undefined value: from memory, or if `at` is NULL, from an absent lane. */
static uint16_t new_origin(const Warp* warp, const Op* op, uint32_t lane, const Location* at) {
    Checker* checker = warp->worker->checker;
    void** place = map_place(&checker->origin_indices, index_of(checker, op) + 1);
    if (place && !*place && checker->origin_count + 1 < MAX_ORIGINS) {
        Origin* larger = realloc(checker->origins, (checker->origin_count + 2) * sizeof(Origin));
        if (larger) checker->origins = larger, *place = (void*)(uintptr_t)++checker->origin_count;
        if (larger) larger[checker->origin_count].lanes = 0;
    }
    uint32_t index = place && *place ? (uintptr_t)*place : checker->origin_count;
    if (!index) return checker->failed = true, 0;
    Origin* origin = &checker->origins[index];
    origin->lanes |= 1u << lane, origin->reads[lane].party = party_of(warp, op, lane, false);
    origin->reads[lane].at = at ? *at : (Location){SPACE_GENERIC};
    return index << 1;
}

static void report(const Warp* warp, const Op* op, uint32_t lane, Problem problem, uint16_t code) {
    Checker* checker = warp->worker->checker;
    if (code >> 1 == 0) return; /* there was no memory to note it */
    const Origin* origin = &checker->origins[code >> 1];
    uint32_t which = origin->lanes >> lane & 1 ? lane : (uint32_t)lowest_bit(origin->lanes);
    Location at = origin->reads[which].at;
    uint64_t address = at.space == SPACE_GLOBAL ? (uintptr_t)at.host : at.address;
    Hazard hazard = {problem, origin->reads[which].party, party_of(warp, op, lane, false), at.space, at.rank, address,
                     1};
    ricci_report(checker, HAZARD_KIND_UNINITIALIZED, hazard);
}

/* Registers */

static inline uint32_t undefined_lanes(const WarpChecks* own, int64_t slot) {
    return slot < 0 ? 0 : own->undefined_lanes[slot];
}

static inline Undefined get(const WarpChecks* own, int64_t slot, uint32_t lane) {
    if (!(undefined_lanes(own, slot) >> lane & 1)) return (Undefined){0};
    return (Undefined){own->undefined[slot][lane], own->origins[slot][lane]};
}

static inline void set(const Warp* warp, int64_t slot, uint32_t lane, Undefined value) {
    WarpChecks* own = warp->checks;
    value.bits &= warp->worker->checker->register_masks[slot];
    if (!value.bits) {
        define(own, slot, 1u << lane);
        return;
    }
    own->undefined[slot][lane] = value.bits, own->origins[slot][lane] = value.origin;
    own->undefined_lanes[slot] |= 1u << lane, own->has_undefined = true;
}

static inline Undefined either(Undefined a, Undefined b) {
    return (Undefined){a.bits | b.bits, a.bits ? a.origin : b.origin};
}
static inline Undefined computed(Undefined value, uint64_t bits) {
    return (Undefined){value.bits ? bits : 0, value.origin | COMPUTED};
}

static Undefined any_of(const WarpChecks* own, const Op* op, int64_t start, int64_t end, uint32_t lane) {
    Undefined all = {0};
    for (int64_t at = start; at < end; at++) all = either(all, get(own, op->slots[at], lane));
    return all;
}

static uint32_t lanes_of(const WarpChecks* own, const Op* op, int64_t start, int64_t end) {
    uint32_t lanes = 0;
    for (int64_t at = start; at < end; at++) lanes |= undefined_lanes(own, op->slots[at]);
    return lanes;
}

static void define_results(WarpChecks* own, const Op* op, const OpFacts* facts, uint32_t lanes) {
    for (int64_t at = facts->first_result; at < facts->end_of_results; at++) define(own, op->slots[at], lanes);
}

static void set_results(const Warp* warp, const Op* op, const OpFacts* facts, uint32_t lane, Undefined value) {
    for (int64_t at = facts->first_result; at < facts->end_of_results; at++) set(warp, op->slots[at], lane, value);
}

/* A warp whose registers hold the undefined bits of this one's. */
static const Warp* shadow_of(const Warp* warp) {
    Checker* checker = warp->worker->checker;
    checker->stand_in.registers = warp->checks->undefined, checker->stand_in.constants = checker->zeros;
    return &checker->stand_in;
}

/* Runs the operation itself on its sources' undefined bits, with its other operands as they are. */
static void rearrange(Warp* warp, const Op* op, const OpFacts* facts, uint32_t lanes) {
    static const int64_t slots[] = {0, 1, 2, 3, 4};
    Checker* checker = warp->worker->checker;
    const Warp* shadow = shadow_of(warp);
    Lanes scratch[5];
    for (int64_t at = 1; at < op->slot_count; at++)
        memcpy(scratch[at], slot(at < facts->end_of_sources ? shadow : warp, op->slots[at]), sizeof(Lanes));
    Op copy = *op;
    copy.slots = slots, checker->stand_in.registers = scratch;
    op->kind.run(&checker->stand_in, &copy, lanes);
    EACH(lane, lanes) {
        Undefined moved = any_of(warp->checks, op, 1, facts->end_of_sources, lane);
        Undefined how = any_of(warp->checks, op, facts->end_of_sources, op->slot_count, lane);
        set(warp, op->slots[0], lane,
            how.bits ? computed(how, UINT64_MAX) : (Undefined){scratch[0][lane], moved.origin});
    }
}

static Undefined result_in_lane(const Warp* warp, const Op* op, const OpFacts* facts, uint32_t lane) {
    const WarpChecks* own = warp->checks;
    Undefined all = any_of(own, op, facts->first_source, facts->end_of_sources, lane);
    switch (facts->flow) {
        case FLOW_MOVE: return all;
        case FLOW_ADD:
        case FLOW_SUBTRACT:
        case FLOW_MULTIPLY:
        case FLOW_MULTIPLY_ADD: return computed(all, all.bits | (0 - all.bits));
        case FLOW_BITWISE: return computed(all, all.bits);
        case FLOW_AND:
        case FLOW_OR: {
            /* A defined 0 decides a bit of `and`, and a defined 1 a bit of `or`. */
            uint64_t flip = facts->flow == FLOW_OR ? UINT64_MAX : 0;
            for (int at = 1; at <= 2; at++) all.bits &= (OPERAND(at)[lane] ^ flip) | get(own, op->slots[at], lane).bits;
            return all;
        }
        case FLOW_SELECT: {
            Undefined condition = get(own, op->slots[3], lane);
            if (!(condition.bits & 1)) return get(own, op->slots[OPERAND(3)[lane] & 1 ? 1 : 2], lane);
            return computed(condition, any_of(own, op, 1, 3, lane).bits | (OPERAND(1)[lane] ^ OPERAND(2)[lane]));
        }
        default:
            if (!facts->is_pair) return computed(all, facts->result_bits);
            return computed(all, (all.bits & 0xFFFF ? 0xFFFF : 0) | (all.bits & 0xFFFF0000 ? 0xFFFF0000 : 0));
    }
}

static bool is_arithmetic(const OpFacts* facts) { return facts->flow <= FLOW_REARRANGE; }

void ricci_check_guard(Warp* warp, const Op* op, uint32_t lanes) {
    WarpChecks* own = warp->checks;
    const OpFacts* facts = facts_of(warp->worker->checker, op);
    if (!own->has_undefined) return;
    EACH(lane, undefined_lanes(own, op->guard) & lanes) {
        Undefined guard = get(own, op->guard, lane);
        if (is_arithmetic(facts)) set_results(warp, op, facts, lane, computed(guard, UINT64_MAX));
        else report(warp, op, lane, PROBLEM_IN_BRANCH, guard.origin);
    }
}

uint32_t ricci_follow_undefined(Warp* warp, const Op* op, uint32_t mask) {
    WarpChecks* own = warp->checks;
    const OpFacts* facts = facts_of(warp->worker->checker, op);
    if (is_arithmetic(facts)) {
        uint32_t active = mask & ~(op->guarded ? undefined_lanes(own, op->guard) : 0);
        uint32_t lanes = lanes_of(own, op, facts->first_source, op->slot_count) & active;
        if (lanes && facts->flow == FLOW_REARRANGE) rearrange(warp, op, facts, lanes);
        else
            EACH(lane, lanes) set_results(warp, op, facts, lane, result_in_lane(warp, op, facts, lane));
        define_results(own, op, facts, active & ~lanes);
        return mask;
    }
    uint32_t lanes = lanes_of(own, op, facts->first_control, facts->end_of_controls) & mask;
    if (lanes) {
        Undefined control = any_of(own, op, facts->first_control, facts->end_of_controls, lowest_bit(lanes));
        report(warp, op, lowest_bit(lanes), facts->flow <= FLOW_ASYNC_COPY ? PROBLEM_IN_ADDRESS : PROBLEM_IN_BRANCH,
               control.origin);
    }
    /* What a collective operation reads must stay as it is until all its lanes are there. */
    if (!op->kind.collective) define_results(own, op, facts, mask);
    /* A launch that is going to fail runs on for a while, and a wild access would only hide why. */
    return warp->worker->checker->has_deferred && !op->kind.changes_flow ? mask & ~lanes : mask;
}

/* Across lanes */

static void follow_shuffle(Warp* warp, uint32_t members) {
    Undefined values[WARP_SIZE], choices[WARP_SIZE];
    EACH(lane, members) {
        const Op* op = waited_at(warp, lane);
        bool in_range;
        uint32_t source = shuffle_source(warp, lane, &in_range);
        choices[lane] = computed(any_of(warp->checks, op, 4, 6, lane), UINT64_MAX);
        if (members >> source & 1) values[lane] = get(warp->checks, waited_at(warp, source)->slots[3], source);
        else values[lane] = (Undefined){UINT64_MAX, new_origin(warp, op, lane, NULL)};
    }
    EACH(lane, members) {
        set(warp, waited_at(warp, lane)->slots[1], lane, either(choices[lane], values[lane]));
        set(warp, waited_at(warp, lane)->slots[2], lane, choices[lane]);
    }
}

void ricci_follow_collective(Warp* warp, const Op* op, uint32_t members) {
    const Checker* checker = warp->worker->checker;
    const OpFacts* facts = facts_of(checker, op);
    bool has_undefined = warp->checks->has_undefined;
    if (facts->flow == FLOW_SHUFFLE && (has_undefined || members != UINT32_MAX)) follow_shuffle(warp, members);
    if (!has_undefined || facts->flow == FLOW_SHUFFLE || facts->flow == FLOW_MMA || facts->flow == FLOW_WGMMA) return;
    Undefined all = {0};
    uint32_t lanes = 0;
    EACH(lane, facts->flow == FLOW_ACROSS_LANES || facts->flow == FLOW_BALLOT ? members : 0) {
        Undefined own = any_of(warp->checks, waited_at(warp, lane), facts->first_source, facts->end_of_sources, lane);
        all = either(all, own), lanes |= (uint32_t)(own.bits != 0) << lane;
    }
    EACH(lane, members) {
        const Op* own = waited_at(warp, lane);
        set_results(warp, own, facts_of(checker, own), lane,
                    computed(all, facts->flow == FLOW_BALLOT ? lanes : UINT64_MAX));
    }
}

/* Matrix products: an element is undefined if one in its row of A, in its column of B, or its own in C is. */

static void find_undefined_rows(const Warp* warp, const int64_t* slots, const Fragment* fragment, int64_t k,
                                uint16_t* rows) {
    uint32_t any = 0;
    for (int64_t index = 0; index < fragment->registers; index++) any |= undefined_lanes(warp->checks, slots[index]);
    if (!any) return;
    EACH_ELEMENT(shadow_of(warp), slots, fragment, {
        if (lanes[lane] >> shift & low_bits(fragment->bits))
            rows[position / k] = warp->checks->origins[slots[index / per_register]][lane];
    });
}

void ricci_follow_product(Warp* warp, const Op* op) {
    Checker* checker = warp->worker->checker;
    const OpFacts* facts = facts_of(checker, op);
    if (!warp->checks->has_undefined && !checker->has_undefined_rows) return;
    const Matmul* matmul = matmul_of(op, facts->flow == FLOW_WGMMA);
    const int64_t *d = op->slots + facts->first_result, *a = d + matmul->d.registers, *b = a + matmul->a.registers;
    const int64_t* c = facts->flow == FLOW_MMA ? b + matmul->b.registers : OPERAND(WGMMA_USES_D)[0] & 1 ? d : NULL;
    uint16_t *rows = checker->undefined_rows[0], *columns = checker->undefined_rows[1], sums[MAX_C_ELEMENTS];
    find_undefined_rows(warp, a, &matmul->a, matmul->k, rows);
    if (facts->flow == FLOW_MMA) find_undefined_rows(warp, b, &matmul->b, length_of_b(matmul), columns);
    memset(sums, 0, matmul->m * matmul->n * sizeof(uint16_t));
    if (c) find_undefined_rows(warp, c, &matmul->c, 1, sums);
    define_results(warp->checks, op, facts, UINT32_MAX);
    EACH_ELEMENT(warp, d, &matmul->d, {
        int64_t row = position / matmul->n, column = position % matmul->n, result = d[index / per_register];
        if (matmul->rows_per_b) column += row / matmul->rows_per_b * matmul->n;
        uint16_t origin = rows[row] ? rows[row] : columns[column] ? columns[column] : sums[position];
        Undefined element = {low_bits(matmul->d.bits) << shift, origin | COMPUTED};
        if (origin) set(warp, result, lane, either(element, get(warp->checks, result, lane)));
        (void)lanes;
    });
    memset(checker->undefined_rows, 0, sizeof(checker->undefined_rows));
    checker->has_undefined_rows = false;
}

/* Memory */

/* The undefined bits of a few bytes, which have one origin. */
typedef struct {
    uint8_t bits[MAX_STORE_BYTES];
    uint16_t origin;
} Bytes;

/* Some bytes of any space. Both pointers are NULL if they are always defined. */
typedef struct {
    Definedness* memory;
    Contents* contents;
    uint64_t offset;
} Place;

static inline Place place_of(const Warp* warp, const Location* at, const Tree* allocation) {
    if (at->space == SPACE_SHARED)
        return (Place){&warp->block->cluster->blocks[at->rank].checks->shared, NULL, at->address};
    if (at->space == SPACE_LOCAL) return (Place){&warp->checks->local, NULL, at->host - warp->local};
    if (at->space != SPACE_GLOBAL || !allocation || !allocation->contents->is_tracked) return (Place){0};
    uint64_t offset = (uintptr_t)at->host - allocation->region.host;
    return (Place){NULL, offset < allocation->region.end - allocation->region.start ? allocation->contents : NULL,
                   offset};
}

static inline Place place_in_event(Checker* checker, const AccessEvent* event, uint32_t lane) {
    const Location* at = &event->locations[lane];
    return place_of(event->warp, at,
                    at->space == SPACE_GLOBAL ? allocation_at(checker, event->warp, at->address) : NULL);
}

static inline bool is_defined(Place place, uint64_t nbytes) {
    uint64_t missing = 0;
    if (place.memory && nbytes % 4 == 0) {
        for (uint32_t at = 0, word; at < nbytes; at += 4)
            memcpy(&word, place.memory->defined + place.offset + at, 4), missing |= ~word;
    } else if (place.memory) {
        for (uint64_t at = 0; at < nbytes; at++) missing |= place.memory->defined[place.offset + at] ^ 0xFF;
    } else if (place.contents) {
        for (uint64_t at = place.offset, end = at + nbytes; at < end; at = (at | 7) + 1)
            missing |= (~marks_around(place.contents, at) & 0xFF) >> at % 8 & low_bits(end - at);
    }
    return !missing;
}

/* Returns whether any bit is undefined. */
static bool read_bytes(const Warp* warp, const Op* op, uint32_t lane, Location at, Place place, uint64_t nbytes,
                       Bytes* bytes) {
    int64_t first = -1;
    bytes->origin = 0;
    for (int64_t index = nbytes; index--;) {
        uint64_t offset = place.offset + index;
        bytes->bits[index] = place.memory                         ? ~place.memory->defined[offset]
                             : is_written(place.contents, offset) ? 0
                                                                  : 0xFF;
        if (!bytes->bits[index]) continue;
        /* Something that Ricci cannot see has written here, through a raw address. */
        if (place.contents && at.host[index] != POISON) return false;
        if (place.memory && !(bytes->origin & COMPUTED)) bytes->origin = place.memory->origins[offset];
        first = index;
    }
    at.address += first, at.host += first;
    if (first >= 0 && !bytes->origin) bytes->origin = new_origin(warp, op, lane, &at);
    return first >= 0;
}

static inline void define_bytes(Place place, uint64_t nbytes) {
    if (place.memory && nbytes == 4) memset(place.memory->defined + place.offset, 0xFF, 4);
    else if (place.memory) memset(place.memory->defined + place.offset, 0xFF, nbytes);
    else if (place.contents) mark_written(place.contents, place.offset, nbytes);
}

static void write_bytes(const Warp* warp, const Op* op, uint32_t lane, Space space, Place place, uint64_t nbytes,
                        const Bytes* bytes) {
    uint64_t count = 0;
    for (uint64_t index = 0; index < nbytes; index++) {
        count += bytes->bits[index] != 0;
        if (place.contents) mark_byte(place.contents, place.offset + index, !bytes->bits[index]);
        if (!place.memory) continue;
        place.memory->defined[place.offset + index] = ~bytes->bits[index];
        place.memory->origins[place.offset + index] = bytes->origin, place.memory->has_origins = true;
    }
    /* Bytes that were only moved, along with defined ones, are the padding of a struct. */
    if (space == SPACE_GLOBAL && count && (count == nbytes || bytes->origin & COMPUTED))
        report(warp, op, lane, PROBLEM_IN_RESULT, bytes->origin);
}

static void copy_bytes(const Warp* warp, const Op* op, uint32_t lane, Location to, Location from,
                       const Tree* allocation, uint64_t nbytes) {
    for (uint64_t part; nbytes;
         nbytes -= part, to.address += part, to.host += part, from.address += part, from.host += part) {
        Place target = place_of(warp, &to, allocation), source = place_of(warp, &from, allocation);
        Bytes bytes;
        part = nbytes < CHUNK ? nbytes : CHUNK;
        if (is_defined(source, part) || !read_bytes(warp, op, lane, from, source, part, &bytes))
            define_bytes(target, part);
        else write_bytes(warp, op, lane, to.space, target, part, &bytes);
    }
}

static Undefined part_of(const Bytes* bytes, uint64_t offset, uint64_t nbytes, int shift) {
    uint64_t bits = 0;
    memcpy(&bits, bytes->bits + offset, nbytes);
    return (Undefined){bits << shift, bytes->origin};
}

static void add_bits(const Warp* warp, int64_t slot, uint32_t lane, Undefined more) {
    if (more.bits) set(warp, slot, lane, either(more, get(warp->checks, slot, lane)));
}

/* Hands undefined bytes that a lane has read to the registers that get them. */
static void deliver(Checker* checker, const AccessEvent* event, uint32_t lane, const Bytes* bytes) {
    const Op* op = event->op;
    const OpFacts* facts = facts_of(checker, op);
    const int64_t* results = op->slots + facts->first_result;
    int64_t count = facts->end_of_results - facts->first_result;
    if (facts->flow == FLOW_LOAD) {
        for (int64_t index = 0, size = event->nbytes / count; index < count; index++)
            add_bits(event->warp, results[index], lane, part_of(bytes, index * size, size, 0));
    } else if (facts->flow == FLOW_LOAD_MATRIX) {
        for (uint32_t column = 0; column < MATRIX_SIDE; column++) {
            uint32_t half = matrix_half(op, lane % MATRIX_SIDE, column);
            add_bits(event->warp, results[lane / MATRIX_SIDE], half / 2, part_of(bytes, 2 * column, 2, half % 2 * 16));
        }
    } else if (facts->flow == FLOW_FRAGMENT) {
        ElementPlace place = moved_element(op, checker->events);
        add_bits(event->warp, results[place.index], lane, part_of(bytes, 0, event->nbytes, place.shift));
    } else if (facts->flow == FLOW_WGMMA) {
        WgmmaChunk chunk = wgmma_chunk(op, checker->events);
        for (int64_t index = 0; index < CHUNK; index++)
            if (bytes->bits[index])
                checker->undefined_rows[!chunk.is_a][chunk.row + (chunk.row_bytes ? index / chunk.row_bytes : 0)] =
                    bytes->origin;
        checker->has_undefined_rows = true;
    } else {
        set_results(event->warp, op, facts, lane, (Undefined){UINT64_MAX, bytes->origin | COMPUTED});
    }
}

static void follow_atomic(const AccessEvent* event, uint32_t lane, Place place) {
    const Warp* warp = event->warp;
    const Op* op = event->op;
    Location at = event->locations[lane];
    Bytes bytes;
    Undefined old = {0}, given = {0};
    if (!is_defined(place, event->nbytes) && read_bytes(warp, op, lane, at, place, event->nbytes, &bytes))
        old = (Undefined){UINT64_MAX, bytes.origin};
    for (int64_t result = 1; warp->checks->has_undefined && result < op->slot_count; result += 3)
        given = either(given, any_of(warp->checks, op, result + 1, result + 3, lane));
    for (int64_t result = 1; result < op->slot_count; result += 3) set(warp, op->slots[result], lane, old);
    bool replaces = ((const Reduction*)(op->immediates + FIRST_OTHER_IMMEDIATE))->operation == ATOMIC_OP_EXCH;
    Undefined fresh = replaces ? given : computed(either(old, given), UINT64_MAX);
    if (!fresh.bits) {
        define_bytes(place, event->nbytes);
        return;
    }
    memset(bytes.bits, 0xFF, event->nbytes), bytes.origin = fresh.origin;
    write_bytes(warp, op, lane, at.space, place, event->nbytes, &bytes);
}

static void follow_store(Checker* checker, const AccessEvent* event) {
    const Warp* warp = event->warp;
    const Op* op = event->op;
    const OpFacts* facts = facts_of(checker, op);
    uint32_t lanes =
        warp->checks->has_undefined ? lanes_of(warp->checks, op, facts->first_source, facts->end_of_sources) : 0;
    if (!lanes)
        EACH_RUN(run, checker) define_bytes(place_in_event(checker, event, run->first), run->nbytes);
    EACH(lane, lanes ? event->lanes : 0) {
        Place place = place_in_event(checker, event, lane);
        Bytes bytes;
        bool is_undefined = facts->flow == FLOW_STORE_MATRIX ? lanes : lanes >> lane & 1;
        if (!is_undefined || !ricci_stored_bytes(checker, event, lane, shadow_of(warp), bytes.bits)) {
            define_bytes(place, event->nbytes);
            continue;
        }
        uint32_t holder = lanes >> lane & 1 ? lane : (uint32_t)lowest_bit(lanes);
        bytes.origin = any_of(warp->checks, op, facts->first_source, facts->end_of_sources, holder).origin;
        write_bytes(warp, op, lane, event->locations[lane].space, place, event->nbytes, &bytes);
    }
}

void ricci_follow_access(Checker* checker, const AccessEvent* event) {
    const OpFacts* facts = facts_of(checker, event->op);
    uint32_t first = lowest_bit(event->lanes);
    if (facts->flow == FLOW_COPY) {
        /* Its target is located first. */
        if (event->kind == ACCESS_KIND_STORE) checker->copy_target = event->locations[first];
        else
            copy_bytes(event->warp, event->op, first, checker->copy_target, event->locations[first], NULL,
                       event->nbytes);
    } else if (event->kind == ACCESS_KIND_STORE) {
        follow_store(checker, event);
    } else if (event->kind == ACCESS_KIND_ATOMIC) {
        EACH(lane, event->lanes) follow_atomic(event, lane, place_in_event(checker, event, lane));
    } else if ((event->kind == ACCESS_KIND_LOAD || event->kind == ACCESS_KIND_WGMMA_READ) &&
               facts->flow != FLOW_OPAQUE) {
        uint32_t suspects = 0;
        EACH_RUN(run, checker)
            suspects |= is_defined(place_in_event(checker, event, run->first), run->nbytes) ? 0 : run->lanes;
        EACH(lane, suspects) {
            Place place = place_in_event(checker, event, lane);
            Bytes bytes;
            if (!is_defined(place, event->nbytes) &&
                read_bytes(event->warp, event->op, lane, event->locations[lane], place, event->nbytes, &bytes))
                deliver(checker, event, lane, &bytes);
        }
    }
}

void ricci_follow_copy(const AsyncCopy* copy) {
    for (const Segment* each = copy->segments; each < copy->segments + copy->count; each++) {
        Location to = ricci_location_of(copy->warp, each->to);
        if (!each->nbytes) continue;
        /* A reduction reads its target too. */
        if (copy->reduction.bits) copy_bytes(copy->warp, copy->op, copy->lane, to, to, copy->allocation, each->nbytes);
        if (each->from && each->from != copy->values)
            copy_bytes(copy->warp, copy->op, copy->lane, to, ricci_location_of(copy->warp, each->from),
                       copy->allocation, each->nbytes);
        else define_bytes(place_of(copy->warp, &to, copy->allocation), each->nbytes);
    }
}
