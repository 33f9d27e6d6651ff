/* Atomics. Kernels run one at a time, lanes in turn, and threads on memory of their own, so each is a plain read and
 * write.
 *
 * Operands: the address, then for each element its result, its value, and the replacement of a compare-and-swap. */
#include "access.h"
#include "formats.h"
#include "reduction.h"

static uint64_t integer_update(uint64_t old, uint64_t value, int64_t operation, Integer type) {
    switch (operation) {
        case ATOMIC_OP_ADD: return old + value;
        case ATOMIC_OP_MIN: return sort_key(value, type) < sort_key(old, type) ? value : old;
        case ATOMIC_OP_MAX: return sort_key(value, type) > sort_key(old, type) ? value : old;
        case ATOMIC_OP_AND: return old & value;
        case ATOMIC_OP_OR: return old | value;
        case ATOMIC_OP_XOR: return old ^ value;
        case ATOMIC_OP_INC: return old >= value ? 0 : old + 1;
        case ATOMIC_OP_DEC: return !old || old > value ? value : old - 1;
        default: return value;
    }
}

static uint64_t float_update(uint64_t old, uint64_t value, const Reduction* how, Space space) {
    Format id = (Format)how->format;
    int64_t operation = how->operation;
    if (operation != ATOMIC_OP_ADD) return min_or_max(old, value, id, 0, operation == ATOMIC_OP_MAX);
    if (id == FORMAT_F64 && space == SPACE_GLOBAL && (is_nan(old, id) || is_nan(value, id)))
        return is_nan(value, id) ? value : old;
    if (id == FORMAT_F64) return double_result(to_double(old) + to_double(value), old, value, value);
    if (id != FORMAT_F32) return narrowed(odd_fma(widened(old, id), 1, widened(value, id)), id, ROUNDING_RN);
    bool flush = space == SPACE_GLOBAL && !(how->flags & FLAG_NOFTZ);
    return flushed(single_result(to_float(flushed(old, id, flush)) + to_float(flushed(value, id, flush))), id, flush);
}

uint64_t ricci_reduced(uint64_t old, uint64_t value, const Reduction* how, Space space) {
    if (how->format == NOT_A_FLOAT)
        return integer_update(old, value, how->operation, integer_type((int64_t[]){how->bits, how->is_signed}));
    uint64_t low = float_update(old, value, how, space);
    if (!(how->flags & FLAG_PAIR)) return low;
    return (low & 0xFFFF) | float_update(old >> 16, value >> 16, how, space) << 16;
}

HANDLER(atomic) {
    enum { MAX_ELEMENTS = 8 };
    const int64_t* immediates = op->immediates;
    const Reduction* how = (const Reduction*)(immediates + FIRST_OTHER_IMMEDIATE);
    size_t size = how->bits / 8;
    uint64_t all = low_bits(how->bits);
    bool swaps = how->operation == ATOMIC_OP_CAS;
    Access access = access_of(warp, op, size, ACCESS_KIND_ATOMIC);
    /* Generic addresses may lead each lane to another space, which decides how floats are added. */
    bool is_generic = access.space == SPACE_GENERIC;
    uint8_t* hosts[WARP_SIZE];
    if (!is_generic && !ricci_locate_lanes(&access, OPERAND(0), mask, hosts)) return false;
    EACH(lane, mask) {
        uint64_t old[MAX_ELEMENTS] = {0};
        bool expected = true;
        uint8_t* host = is_generic ? locate(&access, lane, address_in(op, OPERAND(0)[lane])) : hosts[lane];
        if (!host) return false;
        for (int index = 0; index < immediates[ELEMENTS]; index++) {
            memcpy(&old[index], host + index * size, size);
            expected &= !swaps || old[index] == (OPERAND(2 + 3 * index)[lane] & all);
        }
        for (int index = 0; expected && index < immediates[ELEMENTS]; index++) {
            uint64_t fresh =
                ricci_reduced(old[index], OPERAND(2 + swaps + 3 * index)[lane] & all, how, access.found_in) & all;
            memcpy(host + index * size, &fresh, size);
            warp->worker->changes += fresh != old[index];
        }
        for (int index = 0; index < immediates[ELEMENTS]; index++) OPERAND(1 + 3 * index)[lane] = old[index];
    }
    warp->polled |= POLLED_ATOMICALLY | (access.found_in == SPACE_GLOBAL ? POLLED_MEMORY : 0);
    return true;
}

const OpKind ricci_atomic_ops[] = {{"atomic", atomic}, {NULL}};
