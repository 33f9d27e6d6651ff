"""Grids that count clusters, and shared addresses that pass between a cluster's blocks."""

import numpy as np
import pytest
from support import toolkit
from support.kernels import from_cuda, from_ptx, ptx

import ricci

# out: the number of blocks that ran, then the grid as they saw it.
COUNTING = ptx(
    """setp.eq.u32 %p0, %r0, 0; @%p0 red.global.add.u32 [%d0], 1;
    mov.u32 %r1, %nctaid.x; mov.u32 %r2, %nctaid.y; st.global.u32 [%d0+4], %r1; st.global.u32 [%d0+8], %r2;""",
    directives=".blocksareclusters .reqntid 32, 1, 1 .reqnctapercluster 2, 2, 1",
).replace(".version 8.0", ".version 9.0")
RANKS = """.shared .align 16 .b32 s[8]; mov.u32 %r1, %cluster_ctarank; xor.b32 %r2, %r1, 1; mov.u32 %r3, s;
    mapa.shared::cluster.u32 %r4, %r3, %r2; barrier.cluster.arrive; barrier.cluster.wait;"""
SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"


@pytest.fixture
def counting(device):
    if device.compute_capability < (9, 0) or (9, 0) not in device.ptx_versions():
        pytest.skip("needs sm_90 and CUDA 13")
    return ricci.load(COUNTING)["k"]


@pytest.mark.parametrize("grid", [(4, 1), (1, 1), (3, 5)])
def test_a_grid_may_count_clusters(counting, grid):
    out = ricci.zeros(3, "int32")
    counting[grid, 32](out)
    assert out.numpy().tolist() == [4 * grid[0] * grid[1], 2 * grid[0], 2 * grid[1]]


def test_a_replayed_grid_counts_clusters_too(counting):
    out = ricci.zeros(3, "int32")
    for grid in (3, 3, 3, 5):
        counting.configure(grid, replay=True)(out)
    assert out.numpy().tolist() == [4 * 14, 10, 2]


def test_limits_on_a_grid_of_clusters_count_its_blocks(counting, device):
    out = ricci.zeros(3, "int32")
    with pytest.raises(ricci.ArgumentError, match="grid y is 32,768, but it counts clusters of 2 .* limit is 32,767"):
        counting[(1, 32768),](out)
    resident = counting.occupancy(32) * device.sm_count
    with pytest.raises(ricci.ArgumentError, match=f"It has {4 * resident:,} blocks"):
        counting.configure(resident, cooperative=True)(out)
    with pytest.raises(ricci.ArgumentError, match="Leave cluster= out"):
        counting.configure((2, 2), cluster=(2, 2))(out)
    assert not out.numpy().any()


def test_a_cubin_tells_that_its_grid_counts_clusters(standin):
    standin.set(required_cluster=2)
    ricci.load(toolkit.ptxas(COUNTING))["k"][3](None)
    assert [each["grid"] for each in standin.log("launch")] == [[3, 1, 1]]
    with pytest.raises(ricci.ArgumentError, match="not a multiple of the cluster"):
        ricci.load(toolkit.ptxas(COUNTING.replace(".blocksareclusters", "")))["k"][3](None)


@pytest.mark.parametrize(("cluster", "blocks"), [(", (2, 1, 1)", 6), ("", 3)])
def test_block_size_in_cuda_cpp(counting, cluster, blocks):
    kernel = from_cuda(
        f"KERNEL __block_size__((32, 1, 1){cluster}) k(int* n) {{ atomicAdd(n, !threadIdx.x); n[1] = gridDim.x; }}"
    )
    out, batch = ricci.zeros(2, "int32"), ricci.Batch()
    kernel[3](out)
    assert out.numpy().tolist() == [blocks, blocks]
    batch.add(kernel[3], out)
    batch.graph().launch()
    assert out.numpy().tolist() == [2 * blocks, blocks]


@pytest.mark.parametrize(
    "mine", ["cluster.map_shared_rank(&value, rank)", "&value", "cluster.map_shared_rank(dynamic, rank)"]
)
def test_a_shared_address_names_its_block_wherever_it_goes(device, mine):
    kernel = from_cuda(
        """#include <cooperative_groups.h>
        KERNEL __cluster_dims__(4, 1, 1) k(int* out) {
            extern __shared__ int dynamic[];
            __shared__ int value;
            __shared__ int* inbox;
            auto cluster = cooperative_groups::this_cluster();
            unsigned rank = cluster.block_rank();
            value = dynamic[0] = 100 + blockIdx.x;
            cluster.sync();
            *cluster.map_shared_rank(&inbox, (rank + 1) % 4) = MINE;
            cluster.sync();
            out[3 * blockIdx.x] = *inbox;
            out[3 * blockIdx.x + 1] = cluster.query_shared_rank(inbox);
            out[3 * blockIdx.x + 2] = cluster.map_shared_rank(&value, rank) == &value;
            cluster.sync();
        }""".replace("MINE", mine)
    )
    out = ricci.zeros((8, 3), "int32")
    kernel.configure(8, 1, shared=4)(out)
    assert out.numpy().tolist() == [[100 + sender, sender % 4, 1] for sender in (3, 0, 1, 2, 7, 4, 5, 6)]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    "access",
    [
        "ld.shared::cta.u32 %r5, [%r4];",
        "st.shared.u32 [%r4], 1;",
        "atom.shared.add.u32 %r5, [%r4], 1;",
        "cp.async.ca.shared.global [%r4], [%d0], 4;",
        "mbarrier.arrive.shared.b64 _, [%r4];",
        "cp.async.bulk.global.shared::cta.bulk_group [%d0], [%r4], 16;",
    ],
)
def test_an_access_to_the_own_block_with_anothers_address_is_reported(reference, access, rank):
    kernel = from_ptx(f"{RANKS} setp.eq.u32 %p0, %r1, {rank}; @%p0 {access} {SYNC}")
    with pytest.raises(ricci.CudaError, match=rf"block \({rank}, 0, 0\).*in another block of the cluster"):
        kernel.configure(2, 1, cluster=2)(ricci.zeros(4, "int32"))


def test_an_offset_alone_is_in_the_own_block(reference):
    body = """st.shared.u32 [s], %r1; and.b32 %r3, %r3, 0x3FFFF; ld.shared.u32 %r5, [%r3];
        mad.wide.u32 %d0, %r1, 4, %d0; st.global.u32 [%d0], %r5;"""
    out = np.full(2, 9, "int32")
    from_ptx(RANKS + body).configure(2, 1, cluster=2)(out)
    assert out.tolist() == [0, 1]


@pytest.mark.parametrize(("offset", "where"), [(32, "0 bytes past the end of s"), (-2048, "2,048 bytes before")])
@pytest.mark.parametrize("space", ["shared", "shared::cluster"])
def test_an_overrun_in_a_cluster_is_still_an_overrun(reference, space, offset, where):
    kernel = from_ptx(f"{RANKS} setp.eq.u32 %p0, %r1, 1; @%p0 ld.{space}.u32 %r5, [%r3+{offset}]; {SYNC}")
    with pytest.raises(ricci.CudaError, match=f"out-of-bounds read .* {where}"):
        kernel.configure(2, 1, cluster=2)(None)
