/* Finds the instruction that makes a NaN from operands that are not. */
#include "checker.h"
#include "matmul.h"

/* A bit for each lane whose value is a NaN, and above those the same for the upper halves of pairs. */
static uint64_t nan_lanes(const uint64_t* values, const OpFacts* facts, uint32_t mask) {
    uint64_t found = 0;
    EACH(lane, mask) {
        found |= (uint64_t)is_nan(values[lane], (Format)facts->format) << lane;
        if (facts->is_pair) found |= (uint64_t)is_nan(values[lane] >> 16, (Format)facts->format) << (WARP_SIZE + lane);
    }
    return found;
}

static void report(Warp* warp, const Op* op, uint32_t lane, uint64_t operands) {
    Party party = party_of(warp, op, lane, false);
    ricci_report(warp->worker->checker, HAZARD_KIND_NAN, (Hazard){PROBLEM_NAN, party, party, .detail = operands});
}

bool ricci_run_and_find_nan(Warp* warp, const Op* op, uint32_t mask) {
    Checker* checker = warp->worker->checker;
    const OpFacts* facts = facts_of(checker, op);
    Lanes sources[3];
    uint64_t given = 0, count = op->slot_count - 1;
    for (uint64_t at = 0; at < count; at++) {
        memcpy(sources[at], OPERAND(1 + at), sizeof(Lanes));
        given |= nan_lanes(sources[at], facts, mask);
    }
    if (!op->kind.run(warp, op, mask)) return false;
    uint64_t made = nan_lanes(OPERAND(0), facts, mask) & ~given;
    if (!made) return true;
    uint32_t shift = (uint32_t)made ? 0 : 16, lane = lowest_bit(made >> 2 * shift), reported = checker->hazard_count;
    report(warp, op, lane, count);
    for (uint64_t at = 0; at < count && checker->hazard_count > reported; at++)
        checker->hazards[reported].operands[at] = widened(sources[at][lane] >> shift, (Format)facts->format);
    return true;
}

static bool has_nan(const uint64_t* elements, int64_t count, const Fragment* fragment) {
    /* A tf32 operand lies in its register as an f32 does. */
    Format format = fragment->format == FORMAT_TF32 ? FORMAT_F32 : (Format)fragment->format;
    for (int64_t at = 0; at < count; at++)
        if (is_nan(elements[at], format)) return true;
    return false;
}

/* The lanes that hold a NaN in these registers. */
static uint32_t nan_holders(const Warp* warp, const int64_t* slots, const Fragment* fragment) {
    uint32_t found = 0;
    EACH_ELEMENT(warp, slots, fragment,
                 found |= (uint32_t)is_nan(lanes[lane] >> shift, (Format)fragment->format) << lane;
                 (void)position);
    return found;
}

bool ricci_multiply_and_find_nan(Warp* warp, const Op* op, uint32_t members) {
    const OpFacts* facts = facts_of(warp->worker->checker, op);
    const Matmul* matmul = matmul_of(op, facts->flow == FLOW_WGMMA);
    if (matmul->d.format == NOT_A_FLOAT) return op->kind.collective(warp, members);
    const int64_t* d = op->slots + facts->first_result;
    bool had_nan =
        facts->flow == FLOW_MMA
            ? nan_holders(warp, d + matmul->d.registers + matmul->a.registers + matmul->b.registers, &matmul->c)
            : OPERAND(WGMMA_USES_D)[0] & 1 && nan_holders(warp, d, &matmul->d);
    if (!op->kind.collective(warp, members)) return false;
    const Matrices* matrices = warp->worker->matrices;
    uint32_t lanes = had_nan ? 0 : nan_holders(warp, d, &matmul->d);
    int64_t columns = matmul->n * (matmul->rows_per_b ? matmul->m / matmul->rows_per_b : 1);
    if (lanes && !has_nan(matrices->a, matmul->m * matmul->k, &matmul->a) &&
        !has_nan(matrices->b, columns * length_of_b(matmul), &matmul->b))
        report(warp, op, lowest_bit(lanes), 0);
    return true;
}
