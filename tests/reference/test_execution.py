"""Control flow, memory spaces and synchronization, with the same expectations of the reference device and of a GPU."""

import ctypes

import numpy as np
import pytest
from support import toolkit
from support.kernels import from_cuda, from_ptx, ptx

import ricci

STORE = "mad.wide.u32 %d1, %r0, 4, %d0; st.global.u32 [%d1], %r1;"


@pytest.fixture(autouse=True)
def hopper(device):
    if device.compute_capability < (9, 0):
        pytest.skip("written for sm_90")


def run(kernel, grid, block, count, *args, **options):
    out = ricci.zeros(count, "int32")
    kernel.configure(grid, block, **options)(out, *args)
    return out.numpy()


def test_indices_in_three_dimensions():
    kernel = from_cuda("""KERNEL k(int* out) {
      int t = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z), lane, below;
      int b = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
      asm("mov.u32 %0, %%laneid;" : "=r"(lane));
      asm("mov.u32 %0, %%lanemask_lt;" : "=r"(below));
      out[b * 105 + t] = b * 1000000 + t * 1000 + lane + __popc(below); }""")
    want = [b * 1000000 + t * 1000 + 2 * (t % 32) for b in range(24) for t in range(105)]
    assert run(kernel, (2, 3, 4), (5, 7, 3), 24 * 105).tolist() == want


def test_cluster_indices():
    kernel = from_cuda("""KERNEL k(int* out) {
      int rank, id, size;
      asm("mov.u32 %0, %%cluster_ctarank; mov.u32 %1, %%clusterid.y; mov.u32 %2, %%cluster_nctarank;"
          : "=r"(rank), "=r"(id), "=r"(size));
      out[blockIdx.y * 4 + blockIdx.x] = size * 100 + id * 10 + rank; }""")
    want = [400 + y // 2 * 10 + y % 2 * 2 + x % 2 for y in range(4) for x in range(4)]
    assert run(kernel, (4, 4), 1, 16, cluster=(2, 2)).tolist() == want


def test_threads_that_have_exited_do_not_hold_up_a_barrier():
    kernel = from_cuda("""KERNEL k(int* out, int n) {
      __shared__ int tile[128];
      if (threadIdx.x >= n) return;
      tile[threadIdx.x] = threadIdx.x;
      int count = __syncthreads_count(threadIdx.x % 2);
      out[threadIdx.x] = tile[n - 1 - threadIdx.x] + 1000 * count; }""")
    assert run(kernel, 1, 128, 45, 45).tolist() == [22044 - index for index in range(45)]


def test_named_barriers_pair_a_producer_with_a_consumer():
    kernel = from_cuda("""KERNEL k(int* out) {
      __shared__ int slot[32];
      int lane = threadIdx.x % 32, sum = 0;
      if (threadIdx.x >= 64) return;
      for (int i = 0; i < 5; i++) {
        if (threadIdx.x >= 32) {
          slot[lane] = lane + i;
          asm volatile("bar.arrive 1, 64; bar.sync 2, 64;" ::: "memory");
        } else {
          asm volatile("bar.sync 1, 64;" ::: "memory");
          sum += slot[lane];
          asm volatile("bar.arrive 2, 64;" ::: "memory");
        } }
      if (threadIdx.x < 32) out[lane] = sum; }""")
    assert run(kernel, 1, 96, 32).tolist() == [5 * lane + 10 for lane in range(32)]


def test_lanes_at_different_instructions_shuffle_together():
    body = """and.b32 %r2, %r0, 1; setp.eq.u32 %p0, %r2, 0; @%p0 bra EVEN;
        mul.lo.u32 %r3, %r0, 100; shfl.sync.bfly.b32 %r4, %r3, 1, 31, -1; add.u32 %r1, %r4, 7; bra DONE;
        EVEN: shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;
        DONE:"""
    want = [lane + 6 if lane % 2 else 100 * (lane + 1) for lane in range(32)]
    assert run(from_ptx(body + STORE), 1, 32, 32).tolist() == want


def test_parts_of_a_warp_vote_apart():
    kernel = from_cuda("""KERNEL k(int* out) {
      unsigned mine = 0xFFu << (threadIdx.x & 24);
      out[threadIdx.x] = __reduce_add_sync(mine, threadIdx.x) + 1000 * __popc(__ballot_sync(mine, threadIdx.x % 3));
    }""")
    groups = np.arange(32).reshape(4, 8)
    assert run(kernel, 1, 32, 32).tolist() == np.repeat(groups.sum(1) + 1000 * (groups % 3 > 0).sum(1), 8).tolist()


def test_lanes_meet_again_after_a_path_that_was_moved_to_the_end():
    body = f"""setp.lt.u32 %p0, %r0, 5; mov.u32 %r2, 0; @%p0 bra RARE;
        JOIN: activemask.b32 %r1; add.u32 %r1, %r1, %r2; {STORE} ret;
        RARE: add.u32 %r2, %r2, 1; setp.le.u32 %p1, %r2, %r0; @%p1 bra RARE; bra JOIN;"""
    assert run(from_ptx(body), 1, 32, 32).tolist() == [0, 1, 2, 3, 4] + [-1] * 27


def test_a_lane_can_wait_for_a_later_lane_and_a_later_warp():
    kernel = from_cuda("""KERNEL k(volatile int* out) {
      int turn = blockDim.x - 1 - threadIdx.x;
      while (out[0] != turn);
      out[1 + turn] = threadIdx.x;
      __threadfence();
      out[0] = turn + 1; }""")
    assert run(kernel, 1, 70, 71).tolist() == [70, *range(69, -1, -1)]


def test_blocks_can_wait_for_later_blocks_without_a_cooperative_launch():
    kernel = from_cuda("""KERNEL k(int* out) {
      if (threadIdx.x == 0) { atomicAdd(out, 1); while (atomicAdd(out, 0) < gridDim.x); }
      __syncthreads();
      out[1 + blockIdx.x] = *(volatile int*)out; }""")
    assert run(kernel, 100, 64, 101).tolist() == [100] * 101


def test_the_largest_cooperative_grid(device):
    kernel = from_cuda("""#include <cooperative_groups.h>
      KERNEL k(int* out) {
        if (threadIdx.x == 0) atomicAdd(out, 1);
        cooperative_groups::this_grid().sync();
        out[1 + blockIdx.x] = *(volatile int*)out; }""")
    blocks = kernel.occupancy(256) * device.sm_count
    assert (run(kernel, blocks, 256, 1 + blocks, cooperative=True) == blocks).all()


def test_one_function_reads_every_space_through_a_generic_pointer():
    kernel = from_cuda("""__constant__ int table[2] = {0, 1000}; __device__ int cell[2] = {0, 20000};
      struct Pair { int values[2]; };
      __device__ __noinline__ int second(const int* p) {
        return p[1] + 100000 * (__isShared(p) + 2 * __isLocal(p) + 4 * __isConstant(p) + 8 * __isGlobal(p)); }
      KERNEL k(int* out, const __grid_constant__ Pair pair) {
        __shared__ int tile[2];
        int mine[2] = {0, 30};
        tile[1] = 400;
        out[0] = second(tile), out[1] = second(mine), out[2] = second(table), out[3] = second(cell);
        out[4] = second(pair.values) % 100000; }""")
    assert run(kernel, 1, 1, 5, ricci.pack("i32[2]", [0, 5])).tolist() == [100400, 200030, 401000, 820000, 5]


def test_mutual_recursion_keeps_each_calls_registers():
    kernel = from_cuda("""__device__ __noinline__ int odd(int n);
      __device__ __noinline__ int even(int n) { return n < 2 ? n : odd(n - 1) * 2 + even(n - 2); }
      __device__ __noinline__ int odd(int n) { return n < 2 ? 1 : even(n - 1) - odd(n - 2) + n; }
      KERNEL k(int* out) { out[threadIdx.x] = even(threadIdx.x); }""")

    def even(n):
        return n if n < 2 else odd(n - 1) * 2 + even(n - 2)

    def odd(n):
        return 1 if n < 2 else even(n - 1) - odd(n - 2) + n

    assert run(kernel, 1, 12, 12).tolist() == list(map(even, range(12)))


def test_hand_written_ptx():
    before = """.global .u32 grid[2][3] = {{1, 2}, {4, 5, 6}};
        .const .f32 halves[] = {0.5, -1.5e0};
        .global .u64 pointer = generic(grid) + 12;
        .func (.reg .u32 sum) plus(.reg .u32 a, .reg .u32 b) { add.u32 sum, a, b; ret; }
        """
    body = """.reg .v2 .u32 v;
        ld.global.u64 %d2, [pointer]; ld.u32 %r2, [%d2+-8];   // grid[0][1]
        ld.const.f32 %f0, halves[1]; mul.f32 %f0, %f0, -4.0; cvt.rzi.u32.f32 %r3, %f0;
        mov.v2.u32 v, {%r2, %r3};
        { .reg .u32 %r2; AGAIN: mov.u32 %r2, (1 << 4) + 010 * WARP_SZ / 0x4; mov.u32 %r3, v.y;
          call (%r1), plus, (%r2, %r3); }
        { .reg .u32 %r2; AGAIN: add.u32 %r2, v.x, 0; call (%r1), plus, (%r1, %r2); }
        setp.ne.u32 %p0, %r0, 0; @!%p0 setp.eq.u32 %p0|%p1, %r0, 0; @%p1 trap;"""
    toolkit.ptxas(ptx(body, before))
    assert run(from_ptx(body + STORE, before), 1, 1, 1).tolist() == [16 + 64 + 6 + 2]


def test_matrices_move_between_shared_memory_and_lanes():
    kernel = from_cuda("""KERNEL k(int* out) {
      __shared__ __align__(16) unsigned short from[4][8][8], to[4][8][8];
      int lane = threadIdx.x;
      for (int i = lane; i < 256; i += 32) (&from[0][0][0])[i] = i;
      __syncwarp();
      unsigned r[4], source = __cvta_generic_to_shared(from[lane / 8][lane % 8]);
      unsigned target = __cvta_generic_to_shared(to[lane / 8][lane % 8]);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(source) : "memory");
      out[256 + lane] = r[1];
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(r[3]));
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                   :: "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(target) : "memory");
      __syncwarp();
      for (int i = lane; i < 256; i += 32) out[i] = (&to[0][0][0])[i]; }""")
    got, matrices = run(kernel, 1, 32, 288), np.arange(256).reshape(4, 8, 8)
    assert got[:256].reshape(4, 8, 8).tolist() == [*matrices[:3].transpose(0, 2, 1).tolist(), matrices[3].tolist()]
    assert got[256:].view("u2").tolist() == matrices[1].T.ravel().tolist()


def test_malloc_and_free():
    kernel = from_cuda("""KERNEL k(int* out, int n) {
      volatile int* mine = (int*)malloc(n * sizeof(int));
      for (int i = 0; i < n; i++) mine[i] = i * threadIdx.x;
      out[threadIdx.x] = mine[n - 1];
      free((void*)mine); }""")
    assert run(kernel, 1, 40, 40, 5).tolist() == list(range(0, 160, 4))


def test_printf(capfd):
    kernel = from_cuda(r"""KERNEL k(int* out, double x, long long big) {
      printf("[%d|%5u|%-4x|%#o|%+03d|%.3d|%c|%hd|%%]\n", -7, 42u, 255, 8, 5, 12, 'q', 70000);
      printf("[%lld|%llX|%s|%-5s|%.2s|%p]\n", big, big, "text", "ab", "cut", (void*)4096);
      printf("[%f|%10.3e|%g|%G|%08.2f|%a|%.1a|%f]\n", x, x, 1e-5, 1e20f, x, x, 1.97, x / 0); }""")
    run(kernel, 1, 1, 1, -2.5, -(2**40))
    ricci.synchronize()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out.splitlines() == [
        "[-7|   42|ff  |010|+05|012|q|4464|%]",
        "[-1099511627776|FFFFFF0000000000|text|ab   |cu|0x1000]",
        "[-2.500000|-2.500e+00|1e-05|1E+20|-0002.50|-0x1.4p+1|0x2.0p+0|-inf]",
    ]


@pytest.mark.parametrize("options", [(), ("-G",)])
def test_tiles_wider_than_a_warp(options):
    source = """#include <cooperative_groups.h>
      #include <cooperative_groups/reduce.h>
      namespace cg = cooperative_groups;
      KERNEL k(int* out) {
        auto tile = cg::tiled_partition<64>(cg::this_thread_block());
        out[threadIdx.x] = cg::reduce(tile, (int)threadIdx.x, cg::plus<int>()); }"""
    assert run(from_cuda(source, *options), 2, 128, 128).tolist() == [2016] * 64 + [6112] * 64


def test_blocks_wait_for_later_ones_in_loops_that_write_or_do_not_look_like_waits():
    counting = from_cuda("""KERNEL k(int* out) {
      atomicAdd(out, 1);
      for (int n = 1; atomicAdd(out, 0) < gridDim.x; n++) ((volatile int*)out)[1 + blockIdx.x] = n; }""")
    assert run(counting, 100, 1, 101)[0] == 100
    plain = from_ptx("""mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r1, 1; @%p0 st.global.cg.u32 [%d0], 7; @%p0 ret;
        WAIT: ld.global.cg.u32 %r1, [%d0]; setp.eq.u32 %p1, %r1, 0; @%p1 bra WAIT; st.global.u32 [%d0+4], %r1;""")
    if ricci.device().is_reference:  # NVIDIA's compiler may take such a load out of its loop
        assert run(plain, 2, 1, 2).tolist() == [7, 7]


def test_parameters_count_as_global_memory():
    kernel = from_cuda("""struct Pair { int values[2]; };
      __device__ __noinline__ int peek(const int* p) { return __isGlobal(p) ? __ldg(p + 1) : -1; }
      KERNEL k(int* out, const __grid_constant__ Pair pair) { *out = peek(pair.values); }""")
    assert run(kernel, 1, 1, 1, ricci.pack("i32[2]", [4, 5])).tolist() == [5]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("(~0) >> 60", 15),
        ("(-1U) >> 60", 15),
        ("-16 >> 60", -1),
        ("(-1 < 1U)", 0),
        ("(-8 / 2U) >> 60", 7),
        ("-7 / 2", -3),
        ("0xFFFFFFFFFFFFFFFF == -1", 1),
        ("(1.0 < 2.0) ? (.s64)5 : 6", 5),
        ("((.u64)-1) >> 63", 1),
    ],
)
def test_constant_expressions(expression, value):
    assert run(from_ptx(f"mov.b64 %d2, {expression}; cvt.u32.u64 %r1, %d2; {STORE}"), 1, 1, 1).tolist() == [value]


@pytest.mark.parametrize(
    ("before", "body", "value"),
    [
        (".global .u32 a = 1, b = 2;", "ld.global .u32 %r1, [b];", 2),
        (".global .u32 a[3][2] = {{1}, {3, 4}};", "mov.u32 %r2, 1; ld.global.u32 %r1, a[%r2];", 3),
        (".shared .u32 s<3>;", "st.shared.u32 [s2], 9; ld.shared.u32 %r1, [s2];", 9),
        ("", ".global .u32 z = 5; .global .u64 y = z; ld.global.u64 %d2, [y]; ld.global.u32 %r1, [%d2];", 5),
        ("", "mov.v4.u32 {%r2, %r1, %r3, %r4}, %ntid;", 1),
        ("", "add.u32 %r1, %r0, 1; L: .branchtargets N<2>; brx.idx %r1, L; N0: mov.u32 %r1, 3; N1:", 1),
    ],
)
def test_rare_syntax(before, body, value):
    source = ptx(body + STORE, before)
    toolkit.ptxas(source)
    assert run(ricci.load(source)["k"], 1, 1, 1).tolist() == [value]


def test_an_accumulator_may_hold_decimal_constants(device):
    kernel = from_ptx(f"""mov.b32 %r2, 0x3C003C00; .reg .f32 %sum, %half; mov.f32 %half, 0f3F000000;
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
            {{%sum, _, _, _}}, {{%r2, %r2, %r2, %r2}}, {{%r2, %r2}}, {{%half, 0., 0., 0.}};
        mov.b32 %r1, %sum; {STORE}""")
    assert (run(kernel, 1, 32, 32).view("float32") == 16.5).all()
