/* The special registers that vary within a launch. The others are constants. Immediate 0 is the axis, if any. */
#include <time.h>

#include "machine.h"

#define SPECIAL(name, value)                            \
    HANDLER(name) {                                     \
        uint64_t* result = OPERAND(0);                  \
        ALL_OR_EACH(lane, mask, result[lane] = (value)) \
        return true;                                    \
    }
#define AXIS (op->immediates[0])

SPECIAL(thread_index, warp->program->thread_index[AXIS][warp->number * WARP_SIZE + lane])
SPECIAL(block_index, warp->block->index[AXIS])
SPECIAL(cluster_index, warp->block->cluster->index[AXIS])
SPECIAL(index_in_cluster, warp->block->index[AXIS] % warp->program->cluster[AXIS])
SPECIAL(rank_in_cluster, warp->block->rank)
SPECIAL(linear_block_index, warp->block->cluster->serial * warp->program->blocks_per_cluster + warp->block->rank)
SPECIAL(warp_number, warp->number)
SPECIAL(lane_number, lane)

HANDLER(nanoseconds) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    uint64_t* result = OPERAND(0);
    EACH(lane, mask) result[lane] = now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
    return true;
}

const OpKind ricci_special_ops[] = {
    {"%tid", thread_index},
    {"%ctaid", block_index},
    {"%clusterid", cluster_index},
    {"%cluster_ctaid", index_in_cluster},
    {"%cluster_ctarank", rank_in_cluster},
    {"linear_block_index", linear_block_index},
    {"%warpid", warp_number},
    {"%laneid", lane_number},
    {"%globaltimer", nanoseconds},
    {NULL},
};
