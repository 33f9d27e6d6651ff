/* What the checker needs to know of operations across a warp. */
#ifndef RICCI_COLLECTIVE_H
#define RICCI_COLLECTIVE_H

#include "machine.h"

/* The lane that a shuffle's operands name; -1 if it is out of range. */
static inline int named_lane(int mode, int self, int step, int limits) {
    int limit = limits & 31, segment = limits >> 8 & 31, bound = (self & segment) | (limit & ~segment);
    step &= 31;
    if (mode == SHUFFLE_MODE_UP) return self - step >= bound ? self - step : -1;
    int source = mode == SHUFFLE_MODE_DOWN   ? self + step
                 : mode == SHUFFLE_MODE_BFLY ? self ^ step
                                             : (self & segment) | (step & ~segment);
    return source <= bound ? source : -1;
}

/* The lane that a waiting lane's shuffle reads, which is itself if the one that it names is out of range. */
static inline uint32_t shuffle_source(const Warp* warp, uint32_t lane, bool* in_range) {
    int source =
        named_lane((int)waited_at(warp, lane)->immediates[0], lane, (int)OPERAND_OF(lane, 4), (int)OPERAND_OF(lane, 5));
    return (*in_range = source >= 0) ? (uint32_t)source : lane;
}

#endif
