/* Loads and stores. The host is little-endian, like a GPU. */
#include <string.h>

#include "access.h"

/* Operands: the address, then each element. */
#define LOAD_OR_STORE(name, Element, kind, statement)                                         \
    HANDLER(name) {                                                                           \
        uint8_t* hosts[WARP_SIZE];                                                            \
        Access access = access_of(warp, op, sizeof(Element), kind);                           \
        if (!ricci_locate_lanes(&access, OPERAND(0), mask, hosts)) return false;              \
        for (int64_t index = 1, end = op->slot_count; index < end; index++) {                 \
            uint64_t* lanes = OPERAND(index);                                                 \
            ALL_OR_EACH_IN_ORDER(lane, mask, {                                                \
                uint8_t* host = hosts[lane] + (index - 1) * sizeof(Element);                  \
                Element value;                                                                \
                statement;                                                                    \
            })                                                                                \
        }                                                                                     \
        warp->worker->changes += kind == ACCESS_KIND_STORE && access.found_in != SPACE_LOCAL; \
        return true;                                                                          \
    }
#define LOAD(name, Element) \
    LOAD_OR_STORE(name, Element, ACCESS_KIND_LOAD, (memcpy(&value, host, sizeof(value)), lanes[lane] = (uint64_t)value))
#define STORE(name, Element) \
    LOAD_OR_STORE(name, Element, ACCESS_KIND_STORE, (value = (Element)lanes[lane], memcpy(host, &value, sizeof(value))))

LOAD(load_u8, uint8_t)
LOAD(load_s8, int8_t)
LOAD(load_u16, uint16_t)
LOAD(load_s16, int16_t)
LOAD(load_u32, uint32_t)
LOAD(load_s32, int32_t)
LOAD(load_64, uint64_t)
STORE(store_8, uint8_t)
STORE(store_16, uint16_t)
STORE(store_32, uint32_t)
STORE(store_64, uint64_t)

/* Operand `which` is a frame, and the immediate of the same number an offset in it. */
static uint8_t* locate_in_frame(Warp* warp, const Op* op, uint32_t lane, int which, uint64_t nbytes, bool write) {
    Access access = byte_access(warp, op, SPACE_LOCAL, nbytes, write ? ACCESS_KIND_STORE : ACCESS_KIND_LOAD);
    return ricci_locate(&access, lane, OPERAND(which)[lane] + op->immediates[which]);
}

/* Operands: the frames to copy to and from. Immediates: the offsets in them, and the size. */
HANDLER(copy_between_frames) {
    EACH(lane, mask) {
        uint8_t* target = locate_in_frame(warp, op, lane, 0, op->immediates[2], true);
        uint8_t* source = target ? locate_in_frame(warp, op, lane, 1, op->immediates[2], false) : NULL;
        if (!source) return false;
        memmove(target, source, op->immediates[2]);
    }
    return true;
}

/* Operands: the frame, then the registers. Immediates: their offset in the frame; whether to save or restore them. */
HANDLER(spill) {
    EACH(lane, mask) {
        uint8_t* saved = locate_in_frame(warp, op, lane, 0, 8 * (op->slot_count - 1), op->immediates[1]);
        if (!saved) return false;
        for (int64_t index = 1; index < op->slot_count; index++, saved += 8) {
            if (op->immediates[1]) memcpy(saved, &OPERAND(index)[lane], 8);
            else memcpy(&OPERAND(index)[lane], saved, 8);
        }
    }
    return true;
}

const OpKind ricci_memory_ops[] = {
    {"load.u8", load_u8},
    {"load.s8", load_s8},
    {"load.u16", load_u16},
    {"load.s16", load_s16},
    {"load.u32", load_u32},
    {"load.s32", load_s32},
    {"load.u64", load_64},
    {"load.s64", load_64},
    {"store.8", store_8},
    {"store.16", store_16},
    {"store.32", store_32},
    {"store.64", store_64},
    {"copy_between_frames", copy_between_frames},
    {"spill", spill},
    {NULL},
};
