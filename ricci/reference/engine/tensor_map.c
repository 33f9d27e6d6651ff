/* `tensormap.replace`, with which a kernel makes tensor maps of its own. */
#include "tensor_map.h"

#include <string.h>

#include "access.h"

enum { FIELD = FIRST_OTHER_IMMEDIATE, AXIS };

/* PTX orders three of the data types in another way than the driver. */
static uint8_t drivers_data_type(uint64_t type) { return type == 8 ? 10 : type == 9 || type == 10 ? type - 1 : type; }

/* Operands: the map's address, the new value. */
HANDLER(replace_field) {
    int64_t axis = op->immediates[AXIS];
    EACH(lane, mask) {
        Access access = {warp, op, (Space)op->immediates[SPACE], 128, 64, ACCESS_KIND_STORE};
        uint8_t* host = ricci_locate(&access, lane, address_in(op, OPERAND(0)[lane]));
        uint64_t value = OPERAND(1)[lane];
        EncodedMap map;
        if (!host) return false;
        memcpy(&map, host, sizeof(map));
        map.mark = TENSOR_MAP_MARK;
        switch (op->immediates[FIELD]) {
            case TENSOR_MAP_FIELD_GLOBAL_ADDRESS: map.address = value; break;
            case TENSOR_MAP_FIELD_RANK: map.rank = value + 1; break;
            case TENSOR_MAP_FIELD_BOX_DIM: map.box[axis] = clamped((uint32_t)value, 0, UINT16_MAX); break;
            case TENSOR_MAP_FIELD_GLOBAL_DIM: map.last_indices[axis] = value - 1; break;
            case TENSOR_MAP_FIELD_GLOBAL_STRIDE:
                if (axis < 4) map.strides[axis] = value; /* PTX allows a fifth, which no axis uses */
                break;
            case TENSOR_MAP_FIELD_ELEMENT_STRIDE:
                map.element_strides[axis] = clamped((uint32_t)value, 0, UINT8_MAX);
                break;
            case TENSOR_MAP_FIELD_ELEMTYPE: map.data_type = drivers_data_type(value); break;
            case TENSOR_MAP_FIELD_INTERLEAVE_LAYOUT: map.interleave = value; break;
            case TENSOR_MAP_FIELD_SWIZZLE_MODE: map.swizzle = value; break;
            case TENSOR_MAP_FIELD_FILL_MODE: map.nan_fill = value; break;
        }
        memcpy(host, &map, sizeof(map));
    }
    warp->worker->changes++;
    return true;
}

/* Operands: the target in global memory, the source in shared memory. */
HANDLER(copy_map) {
    Access target = {warp, op, SPACE_GLOBAL, 128, 64, ACCESS_KIND_STORE};
    Access source = {warp, op, SPACE_SHARED, 128, 64, ACCESS_KIND_LOAD};
    int lane = lowest_bit(mask);
    uint8_t* to = ricci_locate(&target, lane, OPERAND(0)[lane]);
    const uint8_t* from = to ? ricci_locate(&source, lane, OPERAND(1)[lane]) : NULL;
    if (from) memcpy(to, from, 128), warp->worker->changes++;
    return from != NULL;
}

const OpKind ricci_tensor_map_ops[] = {{"tensormap.replace", replace_field}, {"tensormap.copy", copy_map}, {NULL}};
