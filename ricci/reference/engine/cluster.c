/* The barrier of a cluster, and addresses in the shared memory of its other blocks. */
#include "access.h"
#include "watch.h"

void ricci_release_cluster_barrier(Worker* worker, Cluster* cluster) {
    const Program* program = worker->program;
    uint32_t count = program->blocks_per_cluster * program->warps_per_block;
    for (uint32_t index = count; index--;)
        if (cluster->warps[index].live & ~cluster->warps[index].arrived_at_cluster) return;
    WATCH(worker, ricci_watch_cluster_release(cluster));
    for (uint32_t index = 0; index < count; index++)
        cluster->warps[index].arrived_at_cluster = cluster->warps[index].at_cluster = 0;
    cluster->has_arrivals = false, worker->changes++;
}

HANDLER(arrive) {
    if (warp->owes_cluster_wait & mask)
        return report_as(REASON_BAD_SYNC, warp, op, lowest_bit(warp->owes_cluster_wait & mask),
                         "this thread arrives at the cluster's barrier twice. Run barrier.cluster.wait in between.");
    WATCH(warp->worker, ricci_watch_cluster_arrival(warp, op, mask));
    warp->arrived_at_cluster |= mask, warp->owes_cluster_wait |= mask;
    warp->block->cluster->has_arrivals = true;
    ricci_release_cluster_barrier(warp->worker, warp->block->cluster);
    return true;
}

HANDLER(wait_for_all) {
    if (mask & ~warp->owes_cluster_wait)
        return report_as(
            REASON_BAD_SYNC, warp, op, lowest_bit(mask & ~warp->owes_cluster_wait),
            "this thread waits at the cluster's barrier without arriving. Run barrier.cluster.arrive first.");
    WATCH(warp->worker, ricci_watch_cluster_wait(warp, mask & ~warp->arrived_at_cluster));
    warp->at_cluster |= mask & warp->arrived_at_cluster, warp->owes_cluster_wait &= ~mask;
    return true;
}

/* Operands: result, a shared or generic address, a rank. A rank that is too large faults only when it is used. */
LANEWISE(map_address, 2, , (a & ~(uint64_t)UINT32_MAX) | in_block(warp, (uint32_t)a, (uint32_t)b))
LANEWISE(rank_of_address, 1, , rank_in_address(a))
LANEWISE(in_own_block, 1, , in_block(warp, (uint32_t)a, warp->block->rank))
LANEWISE(is_in_own_block, 1, , rank_in_address(a) == warp->block->rank)

const OpKind ricci_cluster_ops[] = {
    {"cluster.arrive", arrive},
    {"cluster.wait", wait_for_all, true},
    {"mapa", map_address},
    {"getctarank", rank_of_address},
    {"in_own_block", in_own_block},
    {"is_in_own_block", is_in_own_block},
    {NULL},
};
