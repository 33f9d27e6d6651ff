/* Copies between a tensor and a tile in shared memory, laid out as an H100 does it.
 *
 * Operands: the map, the tile, the mbarrier of a load, the blocks of a multicast, the coordinates, then the offsets
 * of an im2col load. Immediates: the rank; whether it loads, is im2col, multicasts; an `AtomicOp` or NO_REDUCTION; the
 * tile's space. */
#include <string.h>

#include "async_copy.h"
#include "formats.h"
#include "tensor_map.h"
#include "watch.h"

enum { MAP, TILE, BARRIER, BLOCKS, COORDINATES };
enum { RANK, LOADS, IM2COL, MULTICASTS, OPERATION, TILE_SPACE };
enum { CHUNK = 16, TILE_ALIGNMENT = 128, INT32 = 3, INT64 = 5, FIRST_TF32 = 11, DATA_TYPES = 13, NAN_FILL = 0x7FF7 };

static const uint8_t ELEMENT_BYTES[DATA_TYPES] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
static const int8_t ELEMENT_FORMATS[DATA_TYPES] = {NOT_A_FLOAT, NOT_A_FLOAT, NOT_A_FLOAT, NOT_A_FLOAT, NOT_A_FLOAT,
                                                   NOT_A_FLOAT, FORMAT_F16,  FORMAT_F32,  FORMAT_F64,  FORMAT_BF16,
                                                   FORMAT_F32,  FORMAT_F32,  FORMAT_F32};

typedef struct {
    Warp* warp;
    const Op* op;
    uint32_t lane;
    EncodedMap map;
    AsyncCopy* copy;
    Access shared, global;
    uint64_t tile, filled; /* the tile's shared address, and how many of its bytes are done */
    int64_t unit; /* the bytes of one step along axis 0: an element, or a slice if interleaved */
} BoxCopy;

/* A kernel can put anything in a map, so the rules that bound a copy are checked at each use. */
static const char* map_error(const EncodedMap* map) {
    if (map->mark != TENSOR_MAP_MARK)
        return "this is not a tensor map of the reference device. Make it with that current.";
    if (map->data_type >= DATA_TYPES || map->interleave > 2 || map->swizzle > 3)
        return "the tensor map has a type, interleave or swizzle that sm_90 lacks. Set it with tensormap.replace.";
    for (int axis = 0; axis < map->rank && axis < 5; axis++) {
        if (map->element_strides[axis] < 1 || map->element_strides[axis] > 8)
            return "the tensor map's element strides must be from 1 to 8. Set element_stride for every axis.";
        if (!map->is_im2col && (map->box[axis] < 1 || map->box[axis] > 256))
            return "the tensor map's box must be from 1 to 256 on each axis. Set box_dim for every axis.";
    }
    if (map->interleave || map->is_im2col) return NULL;
    int row_bytes = map->box[0] * ELEMENT_BYTES[map->data_type];
    if (row_bytes % CHUNK || (map->swizzle && row_bytes > CHUNK << map->swizzle))
        return "a row of the tensor map's box must be a multiple of 16 bytes, and no wider than its swizzle. "
               "Change box_dim 0.";
    return NULL;
}

/* Moves the next 16 bytes of the tile, of which the first `inside` lie in the tensor. */
static bool move_chunk(BoxCopy* box, uint64_t address, int64_t inside) {
    uint64_t at = box->tile + box->filled;
    at ^= (at >> 7 & low_bits(box->map.swizzle)) << 4;
    uint8_t *shared = locate(&box->shared, box->lane, at), *global = NULL;
    box->filled += CHUNK, box->copy->nbytes += CHUNK;
    if (!shared) return false;
    /* A store writes all of a chunk that the end of a row cuts through. */
    if (inside && !box->op->immediates[LOADS]) inside = CHUNK;
    if (inside) {
        Access partial = {box->warp, box->op, SPACE_GLOBAL, inside, CHUNK, ACCESS_KIND_COPY_READ};
        if (!(global = locate(inside == CHUNK ? &box->global : &partial, box->lane, address))) return false;
    }
    if (!box->op->immediates[LOADS])
        return !inside || ricci_add_segment(box->warp, box->op, box->copy, global, shared, CHUNK);
    return (!inside || ricci_add_segment(box->warp, box->op, box->copy, shared, global, inside)) &&
           (inside == CHUNK || ricci_add_segment(box->warp, box->op, box->copy, shared + inside, NULL, CHUNK - inside));
}

/* Moves `count` units along axis 0, starting from `index`. */
static bool move_run(BoxCopy* box, const int64_t* index, int64_t count) {
    const EncodedMap* map = &box->map;
    uint64_t row = map->address;
    int64_t row_bytes = (map->last_indices[0] + INT64_C(1)) * box->unit;
    for (int axis = 1; axis < map->rank; axis++) {
        if (index[axis] < 0 || index[axis] > map->last_indices[axis]) row_bytes = 0;
        row += index[axis] * map->strides[axis - 1];
    }
    for (int64_t at = index[0] * box->unit; at < (index[0] + count) * box->unit; at += CHUNK)
        if (!move_chunk(box, row + at, at < 0 ? 0 : clamped(row_bytes - at, 0, CHUNK))) return false;
    /* A swizzled row takes the whole span, however short it is. */
    uint64_t span = map->swizzle && !map->interleave ? CHUNK << map->swizzle : 1;
    box->filled = (box->filled + span - 1) / span * span;
    return true;
}

static bool move_box(BoxCopy* box, const int64_t* start) {
    const EncodedMap* map = &box->map;
    int64_t index[5];
    memcpy(index, start, sizeof(index));
    for (int axis = 0; axis < map->rank;) {
        if (!move_run(box, index, map->interleave ? 1 : map->box[0])) return false;
        for (axis = !map->interleave; axis < map->rank; index[axis] = start[axis], axis++) {
            /* An interleaved copy takes one slice of the channels, whatever its box says. */
            int64_t extent = map->interleave && axis == map->rank - 2 ? 1 : map->box[axis];
            if ((index[axis] += map->element_strides[axis]) < start[axis] + extent) break;
        }
    }
    return true;
}

static bool move_pixels(BoxCopy* box, int64_t* position, const int64_t* offsets) {
    const EncodedMap* map = &box->map;
    for (int pixel = 0; pixel < map->box[1]; pixel++) {
        int64_t index[5];
        for (int axis = 0; axis < map->rank; axis++) index[axis] = position[axis] + offsets[axis];
        if (!move_run(box, index, map->box[0])) return false;
        for (int axis = 1; axis < map->rank; axis++) {
            position[axis] += map->element_strides[axis];
            if (axis == map->rank - 1 || position[axis] <= (int64_t)map->last_indices[axis] + map->upper[axis - 1])
                break;
            position[axis] = map->lower[axis - 1];
        }
    }
    return true;
}

static const char* copy_error(const BoxCopy* box, const int64_t* start) {
    const EncodedMap* map = &box->map;
    const int64_t* immediates = box->op->immediates;
    if (map->rank != immediates[RANK]) return "the tensor map has another rank than this instruction. Match them.";
    if (map->is_im2col != immediates[IM2COL])
        return "one of the map and the instruction is im2col, and one tiled. Match them.";
    if (map->is_im2col && map->interleave) return "interleaved im2col maps are not implemented here. Use a GPU.";
    if (start[0] * box->unit % CHUNK) return "the innermost coordinate must be a multiple of 16 bytes. Round it down.";
    for (int axis = 0; axis < map->rank; axis++)
        if (!immediates[LOADS] && start[axis] < 0)
            return "a store cannot start at a negative coordinate. Clip the tile.";
    return NULL;
}

static bool copy_for_lane(Warp* warp, const Op* op, uint32_t lane, uint32_t block) {
    bool loads = op->immediates[LOADS];
    BoxCopy box = {warp, op, lane};
    Space space = (Space)op->immediates[TILE_SPACE];
    Access descriptor = {warp, op, SPACE_GENERIC, 128, 64, ACCESS_KIND_TENSOR_MAP_READ};
    AccessKind writing = destination_kind(op->immediates[OPERATION] != NO_REDUCTION), reading = ACCESS_KIND_COPY_READ;
    Access tile = {warp, op, space, CHUNK, TILE_ALIGNMENT, loads ? writing : reading, .is_probe = true};
    const uint8_t* encoded = ricci_locate(&descriptor, lane, OPERAND(MAP)[lane]);
    if (!encoded) return false;
    memcpy(&box.map, encoded, sizeof(box.map));
    if (map_error(&box.map)) return report_misuse(warp, op, lane, map_error(&box.map));
    int64_t start[5] = {0}, offsets[5] = {0}, rank = op->immediates[RANK];
    for (int axis = 0; axis < rank; axis++) start[axis] = (int32_t)OPERAND(COORDINATES + axis)[lane];
    for (int64_t at = COORDINATES + rank; at < op->slot_count; at++)
        offsets[at - COORDINATES - rank + 1] = (uint16_t)OPERAND(at)[lane];
    box.unit = box.map.interleave ? 8 << box.map.interleave : ELEMENT_BYTES[box.map.data_type];
    if (copy_error(&box, start)) return report_misuse(warp, op, lane, copy_error(&box, start));
    uint32_t barrier = (uint32_t)OPERAND(BARRIER)[lane];
    box.tile = (uint32_t)OPERAND(TILE)[lane];
    if (op->immediates[MULTICASTS])
        box.tile = in_block(warp, box.tile, block), barrier = in_block(warp, barrier, block);
    if (!ricci_locate(&tile, lane, box.tile)) return false;
    box.shared = (Access){warp, op, space, CHUNK, CHUNK, tile.kind};
    box.global = (Access){warp, op, SPACE_GLOBAL, CHUNK, CHUNK, loads ? reading : writing};
    box.copy = loads ? ricci_issue_with_mbarrier(warp, op, lane, barrier, tile.owner)
                     : ricci_issue(warp, op, &warp->groups[ASYNC_GROUP_BULK][lane]);
    if (!box.copy) return false;
    box.copy->fill = box.map.nan_fill ? NAN_FILL : 0;
    box.copy->to_tf32 = loads && box.map.data_type >= FIRST_TF32;
    int type = box.map.data_type;
    if (op->immediates[OPERATION] != NO_REDUCTION)
        box.copy->reduction = (Reduction){op->immediates[OPERATION], 8 * ELEMENT_BYTES[type],
                                          type == INT32 || type == INT64, ELEMENT_FORMATS[type]};
    if (!(box.map.is_im2col ? move_pixels(&box, start, offsets) : move_box(&box, start))) return false;
    return WATCH(warp->worker, ricci_watch_issue(warp, op, lane, box.copy)), true;
}

HANDLER(copy_tensor) {
    EACH(lane, mask) {
        EACH_RANK(block, warp, op->immediates[MULTICASTS], OPERAND(BLOCKS)[lane]) {
            if (!copy_for_lane(warp, op, lane, block)) return false;
        }
    }
    return true;
}

const OpKind ricci_tensor_copy_ops[] = {{"cp.async.bulk.tensor", copy_tensor}, {NULL}};
