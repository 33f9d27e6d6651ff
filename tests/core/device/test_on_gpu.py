"""Behaviour that only real hardware shows."""

import ctypes
import pickle
import threading

import numpy as np
import pytest
from support import toolkit
from support.effort import turns
from support.standin import run_python

import ricci

pytestmark = pytest.mark.gpu

SOURCE = """
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
#define KERNEL extern "C" __global__ void
__device__ void spin(long long cycles) { for (long long start = clock64(); clock64() - start < cycles;); }

KERNEL slow_add(float* x, float amount) { float old = x[threadIdx.x]; spin(40000000); x[threadIdx.x] = old + amount; }
KERNEL count(unsigned* total) { atomicAdd(total, 1); }
KERNEL reverse(int* out, int n) {
  extern __shared__ int tile[];
  __shared__ int bias[256];
  bias[threadIdx.x] = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) tile[i] = i;
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = tile[n - 1 - i] + bias[i % 256];
}
__device__ void read_neighbour(int* out) {
  __shared__ int mine;
  auto cluster = cg::this_cluster();
  mine = blockIdx.x;
  cluster.sync();
  out[blockIdx.x] = *cluster.map_shared_rank(&mine, (cluster.block_rank() + 1) % cluster.num_blocks());
  cluster.sync();
}
KERNEL neighbour(int* out) { read_neighbour(out); }
KERNEL __cluster_dims__(2, 1, 1) paired(int* out) { read_neighbour(out); }
KERNEL everyone(unsigned* total, unsigned* seen) {
  if (threadIdx.x == 0) atomicAdd(total, 1);
  cg::this_grid().sync();
  seen[blockIdx.x] = *(volatile unsigned*)total;
}
KERNEL producer(volatile int* state) {
  asm volatile("griddepcontrol.launch_dependents;");
  spin(100000000);
  state[1] = state[0];
}
KERNEL consumer(volatile int* state) {
  state[0] = 1;
  asm volatile("griddepcontrol.wait;" ::: "memory");
  state[2] = state[1] + 10;
}
"""


@pytest.fixture(scope="module")
def ptx():
    if ricci.device().compute_capability < (9, 0):
        pytest.skip("needs sm_90")
    return toolkit.nvcc(SOURCE, "-ptx", "-arch=sm_90")


@pytest.fixture(scope="module")
def module(ptx):
    return ricci.load(ptx)


@pytest.mark.parametrize("nbytes", [(48 << 10) - 1024, 48 << 10, 200 << 10])
def test_large_shared_memory(ptx, nbytes):
    kernel, n = ricci.load(ptx)["reverse"], nbytes // 4
    out = ricci.zeros(n, "int32")
    kernel.configure(1, 256, shared=nbytes)(out, n)
    np.testing.assert_array_equal(out.numpy(), np.arange(n)[::-1])
    assert kernel.attributes.shared_bytes == 1024
    assert kernel.occupancy(256, 200 << 10) == 1


@pytest.mark.parametrize(
    ("name", "size"), [("neighbour", 2), ("neighbour", 8), ("neighbour", 16), ("paired", None), ("paired", 2)]
)
def test_clusters(module, name, size):
    out = ricci.zeros(32, "int32")
    module[name].configure(32, 32, cluster=size)(out)
    np.testing.assert_array_equal(out.numpy(), np.roll(np.arange(32).reshape(-1, size or 2), -1, axis=1).ravel())


def test_impossible_clusters_are_refused(module):
    for launcher in (module["paired"][3, 32], module["neighbour"].configure(32, 32, cluster=32)):
        with pytest.raises(ricci.ArgumentError, match="cluster"):
            launcher(None)


def test_the_largest_cooperative_grid_runs(module):
    kernel = module["everyone"]
    blocks = kernel.occupancy(256) * ricci.device().sm_count
    total, seen = ricci.zeros(1, "uint32"), ricci.zeros(blocks, "uint32")
    kernel.configure(blocks, 256, cooperative=True)(total, seen)
    assert (seen.numpy() == blocks).all()
    with pytest.raises(ricci.ArgumentError, match="resident"):
        kernel.configure(blocks + 1, 256, cooperative=True)(total, seen)


@pytest.mark.parametrize("pdl", [False, True])
def test_pdl_lets_the_next_kernel_start_early(module, pdl):
    producer, consumer = module["producer"][1, 1], module["consumer"].configure(1, 1, pdl=pdl)
    with ricci.Stream():
        for _ in range(2):  # the first pass loads both kernels, which waits for the device
            state = ricci.zeros(3, "int32")
            producer(state)
            consumer(state)
        assert state.numpy().tolist() == [1, pdl, 10 + pdl]
        batch, state = ricci.Batch(), ricci.zeros(3, "int32")
        batch.add(producer, state)
        batch.add(consumer, state)
        batch.graph().launch()
        assert state.numpy().tolist() == [1, pdl, 10 + pdl]


def test_threads_without_a_context_launch_together(module):
    total = ricci.zeros(1, "uint32")
    launcher, count = module["count"][1, 1], turns(500, 20)

    def work():
        for _ in range(count):
            launcher(total)
        launcher.repeat(count, total)

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total.numpy()[0] == 16 * count


def test_an_array_is_ordered_across_streams(module):
    x = ricci.zeros(32, "float32")
    streams = [ricci.Stream() for _ in range(2)]
    for stream in (*streams, streams[0].handle):
        module["slow_add"].configure(1, 32, stream=stream)(x, 1.0)
    assert not streams[0].done
    assert (x.numpy() == 3).all()


def test_launches_follow_torchs_stream(module, torch):
    slow_add, side = module["slow_add"][1, 32], torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(32, device="cuda")
        slow_add(x, 1.0)
        x *= 10
        slow_add(x.data_ptr(), 1.0)
        assert (x == 21).all()


def test_a_chosen_stream_waits_for_torch_and_holds_the_tensor(module, torch):
    x, stream = torch.zeros(32, device="cuda"), ricci.Stream()
    launcher = module["slow_add"].configure(1, 32, stream=stream)
    module["slow_add"][1, 32](x, 1.0)
    launcher(x, 1.0)
    stream.synchronize()
    assert (x == 2).all()
    launcher(x, 1.0)
    del x
    fresh = torch.zeros(32, device="cuda")
    torch.cuda.synchronize()
    assert (fresh == 0).all()


def test_torch_streams_are_accepted(module, torch):
    side, x = torch.cuda.Stream(), ricci.zeros(32, "float32")
    module["slow_add"].configure(1, 32, stream=side)(x, 1.0)
    assert not side.query()
    assert (torch.from_dlpack(x) == 1).all()


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64", "bool"])
def test_arrays_go_to_torch_and_back(torch, name):
    array = ricci.zeros((2, 3), name)
    tensor = torch.from_dlpack(array)
    tensor[1] = 1
    assert (tensor.data_ptr(), tensor.dtype) == (array.ptr, getattr(torch, name))
    assert ricci.array(tensor.T).numpy().tolist() == [[0, 1]] * 3
    assert ricci.array(tensor).numpy().tolist() == array.numpy().tolist() == tensor.tolist()


def test_cupy_arrays_launch_on_their_stream(module):
    cupy = pytest.importorskip("cupy")
    own = ricci.zeros(32, "float32")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.ones(32, "float32")
        module["slow_add"][1, 32](x, 1.0)
        ricci.templates.vector_add().over(32)(x, x, own, 32)
        assert (x == 2).all()
    assert (own.numpy() == 4).all()
    assert cupy.asarray(own).data.ptr == own.ptr


def test_a_capture_on_a_blocking_stream_comes_after_the_default_streams_work(module):
    cupy = pytest.importorskip("cupy")
    x, blocking, other = ricci.zeros(32, "float32"), cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    for _ in range(5):
        module["slow_add"][1, 32](x, 1.0)
    blocking.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    for array in (x, ricci.empty(32, "float32")):
        module["slow_add"].configure(1, 32, stream=blocking)(array, 10.0)
    graph = blocking.end_capture()
    graph.launch(other)
    ricci.synchronize()
    assert (x.numpy() == 15).all()


def test_a_kernel_writes_pinned_memory(module):
    x = ricci.pinned(32, "float32")
    module["slow_add"][1, 32](x, 1.0)
    assert (np.asarray(x) == 1).all()


def test_launches_and_finalizers_work_inside_a_torch_graph(ptx, torch):
    module, total = ricci.load(ptx), ricci.zeros(1, "uint32")
    doomed = [ricci.zeros(4, "int8"), ricci.pinned(64 << 20, "int8"), ricci.Stream()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        module["count"][1, 1](total)
        doomed.clear()
    graph.replay()
    graph.replay()
    assert total.numpy()[0] == 2


def test_a_wait_on_a_full_device_leaves_a_capture_alone(module, torch):
    cuda, blocks, side = ctypes.CDLL("libcuda.so.1"), [], ricci.Stream()
    x, y, graph = ricci.zeros(32, "float32"), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    slow_add = module["slow_add"].configure(1, 32, stream=side)
    slow_add(x, 1.0)
    y += 1
    ricci.device().empty_cache()
    slow_add.repeat(40, x, 1.0)
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="relaxed")
            y += 1
            for bits in range(37, -1, -1):
                while cuda.cuMemAlloc_v2(ctypes.byref(block := ctypes.c_uint64()), ctypes.c_size_t(1 << bits)) == 0:
                    blocks.append(block)
            ricci.device().empty_cache()
            is_done = cuda.cuStreamQuery(ctypes.c_void_p(side.handle)) == 0
            while blocks:
                cuda.cuMemFree_v2(blocks.pop())
            graph.capture_end()
    finally:
        for block in blocks:
            cuda.cuMemFree_v2(block)
    graph.replay()
    assert is_done and y.tolist() == [2] * 4


def test_a_raw_function_can_be_borrowed(ptx):
    total = ricci.zeros(1, "uint32")
    cuda, module, function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuModuleLoadData(ctypes.byref(module), ptx) == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(function), module, b"count") == 0
    ricci.Kernel.from_handle(function.value)[1, 3](total)
    typed = ricci.Kernel.from_handle(function, "u32* total")
    typed[1, 4](total)
    assert (typed.name, total.numpy()[0]) == ("count", 7)
    with pytest.raises(ricci.ArgumentError, match="4 bytes against 8"):
        ricci.Kernel.from_handle(function, "i32")
    with pytest.raises(ricci.ArgumentError, match="borrowed"):
        pickle.dumps(typed)


def test_ricci_sync_names_the_faulting_kernel(ptx):
    script = f"import ricci; ricci.load({ptx!r})['count'][1, 1](8)"
    assert (
        "Running count failed with CUDA_ERROR_ILLEGAL_ADDRESS"
        in run_python("-c", script, library=None, RICCI_SYNC=1).stderr
    )
