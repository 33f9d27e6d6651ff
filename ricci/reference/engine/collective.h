/* What the checker needs to know of operations across a warp. */
#ifndef RICCI_COLLECTIVE_H
#define RICCI_COLLECTIVE_H

#include "machine.h"

/* The lane that a waiting lane's shuffle reads, which is itself if the one that it names is out of range. */
static inline uint32_t shuffle_source(const Warp* warp, uint32_t lane, bool* in_range) {
    int64_t mode = waited_at(warp, lane)->immediates[0];
    int self = lane, step = OPERAND_OF(lane, 4) & 31;
    int limit = OPERAND_OF(lane, 5) & 31, segment = OPERAND_OF(lane, 5) >> 8 & 31;
    int bound = (self & segment) | (limit & ~segment);
    int source = mode == SHUFFLE_MODE_UP     ? self - step
                 : mode == SHUFFLE_MODE_DOWN ? self + step
                 : mode == SHUFFLE_MODE_BFLY ? self ^ step
                                             : (self & segment) | (step & ~segment);
    *in_range = mode == SHUFFLE_MODE_UP ? source >= bound : source <= bound;
    return *in_range ? source : self;
}

#endif
