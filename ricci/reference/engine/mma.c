/* Matrices in a warp's registers: `mma` and `wmma`. Operand 0 is the member mask, which is the whole warp. */
#include <stdlib.h>

#include "access.h"
#include "matmul.h"

Matrices* ricci_matrices(Warp* warp, const Op* op) {
    Worker* worker = warp->worker;
    if (!worker->matrices && !(worker->matrices = malloc(sizeof(Matrices)))) stop(warp, op, 1, REASON_NO_MEMORY);
    return worker->matrices;
}

static uint64_t with_element(uint64_t word, uint64_t element, int64_t bits, int64_t shift) {
    return (word & ~(low_bits(bits) << shift)) | (element & low_bits(bits)) << shift;
}

void ricci_from_registers(const Warp* warp, const int64_t* slots, const Fragment* fragment, uint64_t* matrix) {
    uint64_t mask = low_bits(fragment->bits);
    if (fragment->bits >= 32) EACH_ELEMENT(warp, slots, fragment, (void)shift, matrix[position] = lanes[lane] & mask);
    else EACH_ELEMENT(warp, slots, fragment, matrix[position] = lanes[lane] >> shift & mask);
}

void ricci_to_registers(Warp* warp, const int64_t* slots, const Fragment* fragment, const uint64_t* matrix,
                        uint64_t tag) {
    int64_t bits = fragment->bits;
    if (bits == 32)
        EACH_ELEMENT(warp, slots, fragment, (void)shift, lanes[lane] = (uint32_t)matrix[position] | tag << 32);
    else
        EACH_ELEMENT(warp, slots, fragment,
                     lanes[lane] = with_element((uint32_t)lanes[lane] | tag << 32, matrix[position], bits, shift));
}

/* Operands from 1: the registers of D, A, B and C. Immediates: a `Matmul`. */
COLLECTIVE(multiply) {
    const Op* op = waited_at(warp, 0);
    const Matmul* matmul = (const Matmul*)op->immediates;
    const int64_t *d = op->slots + 1, *a = d + matmul->d.registers, *b = a + matmul->a.registers;
    Matrices* matrices = ricci_matrices(warp, op);
    if (!matrices) return false;
    ricci_from_registers(warp, a, &matmul->a, matrices->a);
    ricci_from_registers(warp, b, &matmul->b, matrices->b);
    ricci_from_registers(warp, b + matmul->b.registers, &matmul->c, matrices->c);
    if (matmul->sparsity && !ricci_read_metadata(warp, op, matmul, matrices)) return false;
    ricci_multiply(warp->worker, matmul);
    ricci_to_registers(warp, d, &matmul->d, matrices->c, 0);
    return true;
}

/* Operands from 1: the address, the stride in elements, the registers. */
COLLECTIVE(load_or_store) {
    const Op* op = waited_at(warp, 0);
    const Placement* placement = (const Placement*)(op->immediates + FIRST_OTHER_IMMEDIATE);
    const Fragment* fragment = &placement->fragment;
    const uint64_t *bases = OPERAND(1), *strides = OPERAND(2);
    int64_t size = fragment->bits / 8, length = placement->line_length;
    bool writes = placement->writes;
    Access access = access_of(warp, op, size, writes ? ACCESS_KIND_STORE : ACCESS_KIND_LOAD);
    for (uint32_t lane = 1; lane < WARP_SIZE; lane++)
        if (address_in(op, bases[lane]) != address_in(op, bases[0]) || (uint32_t)strides[lane] != (uint32_t)strides[0])
            return report_misuse(warp, op, lane,
                                 "lanes give different addresses or strides. Give the whole warp one tile.");
    uint64_t base = bases[0], pitch = ((uint64_t)(uint32_t)strides[0] >> placement->stride_shift) * size;
    for (int line = 0; line < 2; line++) {
        Access start = {warp, op, access.space, size, placement->alignment, access.kind, .is_probe = true};
        if (!ricci_locate(&start, 0, address_in(op, base + line * pitch))) return false;
    }
    EACH_ELEMENT(warp, op->slots + 3, fragment, {
        uint64_t address = address_in(op, base + position / length * pitch + position % length * size);
        uint64_t element = lanes[lane] >> shift;
        uint8_t* host = locate(&access, lane, address);
        if (!host) return false;
        memcpy(writes ? host : (uint8_t*)&element, writes ? (uint8_t*)&element : host, size);
        if (!writes) lanes[lane] = with_element(lanes[lane], element, fragment->bits, shift);
    });
    warp->worker->changes += writes;
    return true;
}

const OpKind ricci_mma_ops[] = {
    {"mma", ricci_wait_for_members, true, multiply, true},
    {"wmma.move", ricci_wait_for_members, true, load_or_store, true},
    {NULL},
};
