/* The reference device's own encoding of a tensor map. Axis 0 is the innermost. */
#ifndef RICCI_TENSOR_MAP_H
#define RICCI_TENSOR_MAP_H

#include <stdint.h>

/* Marks a map as this device's. Bit 21 must be clear, because Ricci clears that bit in the maps of small tensors. */
#define TENSOR_MAP_MARK UINT64_C(0x70616D2069430952)

typedef struct {
    uint64_t address, mark;
    uint64_t strides[4]; /* of the axes from 1 on */
    uint32_t last_indices[5];
    uint16_t box[5]; /* for im2col: channels, then pixels */
    int16_t lower[3], upper[3];
    uint8_t element_strides[5];
    uint8_t rank, data_type, interleave, swizzle, l2_promotion, nan_fill, is_im2col;
} EncodedMap;

#endif
