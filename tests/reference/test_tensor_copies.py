"""Tiles through tensor maps, bulk copies and mbarriers, with the same expectations of every device."""

import itertools
import random
import re

import numpy as np
import pytest
from support import tiles
from support.foreign import InterfaceArray
from support.kernels import from_cuda, from_ptx

import ricci


@pytest.fixture(autouse=True)
def hopper(request):
    if "device" in request.fixturenames and request.getfixturevalue("device").compute_capability < (9, 0):
        pytest.skip("needs sm_90")


def numbered(shape, dtype):
    size = np.dtype(dtype).itemsize
    return np.random.default_rng(0).integers(1, 200, (*shape[:-1], shape[-1] * size), "uint8").view(dtype)


def view_of(array, shape):
    """The first `shape` of a Ricci array, as another library's strided view."""
    if array.device.is_reference:
        return np.asarray(array)[tuple(map(slice, shape))]
    return InterfaceArray(array, shape=tuple(shape), strides=np.empty(array.shape, array.dtype).strides)


def random_case(chooser, rank, swizzle):
    dtype = chooser.choice(["uint8", "float16", "int32", "float64"])
    chunk = 16 // np.dtype(dtype).itemsize
    shape = [*(chooser.randint(1, 6) for _ in range(rank - 1)), chooser.randint(1, 12 * chunk)]
    box = [chooser.randint(1, 12 if axis == rank - 2 else 2) for axis in range(rank - 1)]
    box.append(chunk * chooser.choice([chooser.randint(1, (swizzle or 256) // 16), (swizzle or 256) // 16]))
    if swizzle == 0:
        box[-1] = min(box[-1], 8 * chunk)
    steps = [chooser.choice([1, 1, 2, 3]) for _ in range(rank - 1)] + [1]
    start = [*(chooser.randint(-1, extent) for extent in shape[:-1]), chunk * chooser.randint(-1, shape[-1] // chunk)]
    padded = numbered([*(extent + 1 for extent in shape[:-1]), -(-shape[-1] // chunk) * chunk + chunk], dtype)
    return padded, shape, box, steps, start, chooser.choice([0, 128, 384])


every_layout = pytest.mark.parametrize(("rank", "swizzle"), [*itertools.product(range(1, 6), (0, 32, 64, 128))])


@every_layout
def test_loads(device, rank, swizzle):
    chooser = random.Random(rank * 1000 + swizzle)
    for _ in range(12):
        padded, shape, box, steps, start, at = case = random_case(chooser, rank, swizzle)
        tile = tiles.gathered(padded[tuple(map(slice, shape))], np.ix_(*tiles.indices(start, box, steps)))
        tensor_map = ricci.TensorMap(view_of(ricci.array(padded), shape), box, swizzle=swizzle, element_strides=steps)
        got = tiles.move("tile", tensor_map, start, tile.nbytes, at=at)
        assert (got == tiles.in_shared(tile, swizzle, at)).all(), case[1:]


@every_layout
def test_stores(device, rank, swizzle):
    chooser = random.Random(rank * 1000 + swizzle + 1)
    for _ in range(12):
        padded, shape, box, steps, start, at = case = random_case(chooser, rank, swizzle)
        # The GPU writes whole 16-byte chunks, even past the end of a row.
        chunk, start, array = 16 // padded.itemsize, [max(each, 0) for each in start], ricci.array(padded)
        reach = [*shape[:-1], -(-shape[-1] // chunk) * chunk]
        index = tiles.indices(start, box, steps)
        tile = numbered([len(each) for each in index], padded.dtype)[::-1]
        tensor_map = ricci.TensorMap(view_of(array, shape), box, swizzle=swizzle, element_strides=steps)
        tiles.move("store", tensor_map, start, shared=tiles.in_shared(tile, swizzle, at), at=at)
        kept = [each[each < limit] for each, limit in zip(index, reach, strict=True)]
        padded[np.ix_(*kept)] = tile[tuple(slice(len(each)) for each in kept)]
        assert array.numpy().tobytes() == padded.tobytes(), case[1:]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_nan_fill(device, dtype):
    array = ricci.zeros((1, 8), dtype).fill(1)
    got = tiles.move("tile", ricci.TensorMap(array, (2, 8), nan_fill=True), (0, 0), 2 * array.nbytes)
    assert (got[: array.nbytes].view(array.dtype) == 1).all()
    assert (got[array.nbytes : 2 * array.nbytes].view("uint16") == 0x7FF7).all()


def test_a_tf32_map_rounds_as_it_loads(device):
    array = ricci.array(np.array([0x3F801000, 0x3F803000, 0x7F7FFFFF, 0xFFC01234], "uint32"))
    got = tiles.move("tile", ricci.create_tensor_map(11, 1, array.ptr, [4], [], [4], [1], 0, 0, 0, 0), (0,), 16)
    assert got[:16].view("uint32").tolist() == [0x3F800000, 0x3F804000, 0x7F800000, 0x7FFFE000]


@pytest.mark.parametrize(("interleave", "swizzle"), [(16, 0), (16, 64), (32, 32)])
@pytest.mark.parametrize("spatial", [(11,), (3, 11)])
def test_interleaved_loads(device, interleave, swizzle, spatial):
    host = numbered((3, 4, *spatial, interleave // 2), "uint16")
    start, box = (1, 2, *[1] * (len(spatial) - 1), 5), (2, 1, *[3] * (len(spatial) - 1), 8)
    tile = tiles.gathered(host, np.ix_(*tiles.indices((*start, 0), (*box, interleave // 2)))).reshape(-1, 64)
    tensor_map = ricci.TensorMap(ricci.array(host), box, interleave=interleave, swizzle=swizzle)
    want = tiles.in_shared(tile.reshape(-1, (swizzle or 16) // 2), swizzle)
    assert (tiles.move("tile", tensor_map, start, tile.nbytes) == want).all()


def pixels_from(start, shape, lower, upper, steps):
    """The positions that im2col visits, starting at one of them."""
    axes = [
        range(0, 100),
        *(range(a, n + b, s) for n, a, b, s in zip(shape[1:], lower, upper, steps[1:], strict=False)),
    ]
    return itertools.dropwhile(lambda position: position != start, itertools.product(*axes))


@pytest.mark.parametrize("swizzle", [0, 32, 128])
@pytest.mark.parametrize(
    ("spatial", "lower", "upper", "steps", "start", "offsets"),
    [
        ((9,), (-2,), (1,), (1,), (-1,), (2,)),
        ((4, 5), (-1, 0), (-1, -2), (1, 1), (1, 2), (2, 1)),
        ((6, 7), (-1, -1), (0, 0), (3, 2), (2, 1), (0, 1)),
        ((3, 2, 4), (0, -1, -2), (-1, 0, 1), (1, 1, 2), (0, -1, 0), (1, 0, 2)),
    ],
)
def test_im2col_loads(device, swizzle, spatial, lower, upper, steps, start, offsets):
    host, channels, steps = numbered((2, *spatial, 40), "float16"), (swizzle or 48) // 2, (1, *steps, 1)
    visited = np.array(list(itertools.islice(pixels_from((0, *start), host.shape, lower, upper, steps), 37)))
    tile = tiles.gathered(host, [*(visited + np.array((0, *offsets))).T[:, :, None], 8 + np.arange(channels)])
    tensor_map = ricci.TensorMap.im2col(
        ricci.array(host), lower, upper, channels, 37, swizzle=swizzle, element_strides=steps
    )
    got = tiles.move("im2col", tensor_map, (0, *start, 8), tile.nbytes, offsets=offsets)
    assert (got == tiles.in_shared(tile, swizzle)).all()


def test_an_im2col_store(device):
    array, tile = ricci.zeros((2, 4, 5, 8), "uint16"), numbered((12, 8), "uint16")
    tensor_map = ricci.TensorMap.im2col(array, (0, 0), (0, -1), 8, 12)
    tiles.move("store.im2col_no_offs", tensor_map, (0, 2, 1, 0), shared=tiles.in_shared(tile))
    want = np.zeros(array.shape, "uint16")
    for position, row in zip(pixels_from((0, 2, 1), array.shape, (0, 0), (0, -1), (1, 1, 1)), tile, strict=False):
        want[position] = row
    assert (array.numpy() == want).all()


def test_a_rebound_map_reads_the_new_array(device):
    first, second = ricci.zeros((4, 8), "int32"), numbered((4, 8), "int32")
    tensor_map = ricci.TensorMap(first, (4, 8))
    assert tiles.move("tile", tensor_map.rebind(ricci.array(second)), (0, 0), 128)[:128].tobytes() == second.tobytes()
    assert not tiles.move("tile", tensor_map, (0, 0), 128)[:128].any()


@pytest.mark.parametrize("steps", [(0,), (4,), (0, 8), (8, 0), (0, 0), (4, 4), (8, 16)])
def test_rows_may_repeat_or_overlap(device, steps):
    flat = np.arange(1, 257, dtype="int32")
    array, shape, strides = ricci.array(flat), (*[3] * len(steps), 8), (*(4 * each for each in steps), 4)
    expected = np.lib.stride_tricks.as_strided(flat, shape, strides)
    if device.is_reference:
        view = np.lib.stride_tricks.as_strided(np.asarray(array), shape, strides, writeable=False)
    else:
        view = InterfaceArray(array, shape=shape, strides=strides)
    raw = ricci.create_tensor_map(
        3, len(shape), array.ptr, shape[::-1], strides[-2::-1], shape[::-1], [1] * len(shape), 0, 0, 0, 0
    )
    for tensor_map in (ricci.TensorMap(view, shape), raw):
        got = tiles.move("tile", tensor_map, [0] * len(shape), expected.nbytes)
        assert (got == tiles.in_shared(expected.copy())).all()


def test_an_expanded_torch_tensor_has_a_map(device, torch):
    row = torch.arange(8, dtype=torch.int32)
    view = row.to("cpu" if device.is_reference else f"cuda:{device.index}").expand(2, 1, 4, 8)
    got = tiles.move("tile", ricci.TensorMap(view, (2, 1, 4, 8)), [0] * 4, 256)
    assert (got == tiles.in_shared(row.repeat(2, 1, 4, 1).numpy())).all()


def test_torch_views_with_their_outer_axes_swapped(device, torch):
    tensor = torch.arange(3 * 5 * 16, dtype=torch.float32).reshape(3, 5, 16)
    view = (tensor if device.is_reference else tensor.cuda()).transpose(0, 1)[1:, :, 4:12]
    for _ in range(2):
        got = tiles.move("tile", ricci.TensorMap(view, (2, 3, 8)), (1, 0, 0), 192)
        assert got[:192].view("float32").tolist() == view[1:3].flatten().tolist()


def test_libcudacxx_pipelines_maps_in_structs_and_barriers(device):
    kernel = from_cuda("""#include <cuda.h>
      #include <cuda/barrier>
      namespace cde = cuda::device::experimental;
      struct Maps { CUtensorMap from, to; };
      KERNEL k(const __grid_constant__ Maps maps, const int* bias) {
        __shared__ alignas(128) int tile[8][32], added[32], again[32];
        #pragma nv_diag_suppress static_var_with_dynamic_init
        __shared__ cuda::barrier<cuda::thread_scope_block> full;
        if (threadIdx.x == 0) { init(&full, blockDim.x); cde::fence_proxy_async_shared_cta(); }
        __syncthreads();
        cuda::memcpy_async(again + threadIdx.x % 32, bias + threadIdx.x % 32, cuda::aligned_size_t<4>(4), full);
        if (threadIdx.x == 0) {
          cde::cp_async_bulk_tensor_2d_global_to_shared(tile, &maps.from, 0, blockIdx.x * 8, full);
          cde::cp_async_bulk_global_to_shared(added, bias, sizeof(added), full);
          full.wait(cuda::device::barrier_arrive_tx(full, 1, sizeof(tile) + sizeof(added)));
        } else full.arrive_and_wait();
        tile[threadIdx.x / 32][threadIdx.x % 32] += added[threadIdx.x % 32] + again[threadIdx.x % 32];
        cde::fence_proxy_async_shared_cta();
        __syncthreads();
        if (threadIdx.x == 0) {
          cde::cp_async_bulk_tensor_2d_shared_to_global(&maps.to, 0, blockIdx.x * 8, tile);
          cde::cp_async_bulk_commit_group();
          cde::cp_async_bulk_wait_group_read<0>();
        } }""")
    host, bias = np.arange(21 * 32, dtype="int32").reshape(21, 32), np.arange(32, dtype="int32") * 1000
    out = ricci.zeros(host.shape, "int32")
    maps = [ricci.TensorMap(each, (8, 32)) for each in (ricci.array(host), out)]
    kernel[3, 256](ricci.pack("tensormap, tensormap", *maps), ricci.array(bias))
    assert (out.numpy() == host + 2 * bias).all()


RING = """#include <cuda/ptx>
  namespace ptx = cuda::ptx;
  __device__ void wait(uint64_t* barrier, int parity) { while (!ptx::mbarrier_try_wait_parity(barrier, parity)); }
  KERNEL k(const int* in, int* out, int rounds, int announced) {
    __shared__ alignas(16) int stage[2][32];
    __shared__ uint64_t full[2], empty[2];
    if (threadIdx.x < 2) ptx::mbarrier_init(full + threadIdx.x, 1), ptx::mbarrier_init(empty + threadIdx.x, 32);
    ptx::fence_proxy_async();
    __syncthreads();
    int sum = 0;
    for (int i = 0; i < rounds; i++) {
      if (threadIdx.x == 32) {
        wait(empty + i % 2, i / 2 % 2 ^ 1);
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, full + i % 2, announced);
        ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, stage[i % 2], in + 32 * i, 128, full + i % 2);
      } else if (threadIdx.x < 32) {
        if (WAITS) wait(full + i % 2, i / 2 % 2);
        sum += stage[i % 2][threadIdx.x];
        ptx::mbarrier_arrive(empty + i % 2);
      } }
    if (threadIdx.x < 32) out[threadIdx.x] = sum; }"""
ROWS = np.arange(9 * 32, dtype="int32").reshape(9, 32)


def test_a_producer_warp_feeds_a_consumer(device):
    out = ricci.zeros(32, "int32")
    from_cuda(RING, "-DWAITS=1")[2, 64](ricci.array(ROWS), out, 9, 128)
    assert (out.numpy() == ROWS.sum(0)).all()


def test_a_copy_that_is_not_waited_for_has_not_landed(reference):
    out = np.zeros(32, "int32")
    from_cuda(RING, "-DWAITS=0")[1, 64](ROWS, out, 1, 128)
    assert (out == -1).all()


def test_cp_async_lands_group_by_group(device):
    kernel = from_ptx(
        """ld.global.u32 %r1, [%d0+60]; setp.ne.u32 %p0, %r1, 0;
        cp.async.cg.shared.global [s], [%d0], 16, 6; cp.async.ca.shared.global [s+16], [%d0+16], 8, %p0;
        cp.async.commit_group; cp.async.ca.shared.global [s+24], [%d0+4], 4; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.v4.u32 {%r1, %r2, %r3, %r4}, [s];
        ld.shared.v4.u32 {%r5, %r6, %r7, %r8}, [s+16];
        cp.async.wait_all; ld.shared.u32 %r8, [s+24];
        st.global.v4.u32 [%d0], {%r1, %r2, %r3, %r4}; st.global.v4.u32 [%d0+16], {%r5, %r6, %r7, %r8};""",
        ".shared .align 16 .b8 s[32];",
    )
    data = ricci.array(np.full(16, 0x01020304, "int32"))
    kernel[1, 1](data)
    *first, early, late = data.numpy()[:8].tolist()
    assert (first, late) == ([0x01020304, 0x0304, 0, 0, 0, 0], 0x01020304)
    assert early == -1 or not device.is_reference


@pytest.mark.parametrize(("announced", "message"), [(256, "waits for 128 more bytes"), (64, "got 64 bytes too many")])
def test_a_wrong_byte_count_is_reported(reference, announced, message):
    with pytest.raises(ricci.CudaError, match=f"an mbarrier can never complete. .* 0 arrivals and {message}"):
        from_cuda(RING, "-DWAITS=1")[50, 64](ROWS, np.zeros(32, "int32"), 1, announced)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("mbarrier.arrive.shared.b64 _, [b];", "not initialized"),
        ("mbarrier.init.b64 [%d0], 1;", "must be in shared memory"),
        ("mbarrier.init.shared.b64 [b], 0;", "count must be from 1"),
        ("mbarrier.init.shared.b64 [b], 1; mbarrier.arrive.shared.b64 _, [b], 2;", "more arrivals"),
        ("cp.async.bulk.global.shared::cta.bulk_group [%d0], [s], 24;", "multiple of 16"),
        ("cp.async.bulk.global.shared::cta.bulk_group [%d0], [s], 512;", "reaching 256 bytes past the end of s"),
        ("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%d0, {0}], [s];", "not a tensor map"),
    ],
)
def test_misuse_is_reported(reference, body, message):
    with pytest.raises(ricci.CudaError, match=message):
        from_ptx(body, ".shared .u64 b; .shared .align 128 .b8 s[256];")[1, 1](ricci.zeros(1024, "uint8"))


@pytest.mark.parametrize(
    ("mode", "start", "at", "message"),
    [
        ("tile", (0, 3), 0, "innermost coordinate must be a multiple of 16 bytes"),
        ("store", (-1, 0), 0, "negative coordinate"),
        ("tile", (0, 0), 16, "must be a multiple of 128"),
        ("tile", (0, 0), tiles.ROOM - 128, "past the end of room"),
        ("tile", (0, 0, 0), 0, "another rank"),
    ],
)
def test_what_faults_a_gpu_is_reported(reference, mode, start, at, message):
    with pytest.raises(ricci.CudaError, match=message):
        tiles.move(mode, ricci.TensorMap(ricci.zeros((8, 16), "int32"), (4, 16)), start, 256, at=at)


def test_a_map_cannot_reach_memory_that_the_launch_was_not_given(reference):
    host = np.zeros(64, "int32")
    raw = ricci.create_tensor_map(3, 1, host.ctypes.data, [64], [], [4], [1], 0, 0, 0, 0)
    with pytest.raises(ricci.CudaError, match="out-of-bounds read"):
        tiles.move("tile", raw, (0,), 16)
    with pytest.raises(ricci.CudaError, match=re.escape("12 bytes past the end of argument 1 (tensormap map)")):
        tiles.move("store", ricci.TensorMap(host[:5], (8,)), (0,))
    assert not host[5:].any()
