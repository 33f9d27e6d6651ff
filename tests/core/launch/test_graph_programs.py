"""Plain, replayed, batched and frozen launches must compute the same, on every device."""

import ctypes
import random
import threading

import numpy as np
import pytest
from support.kernels import from_cuda

import ricci

LENGTH, ARRAYS = 96, 4
# Neither commutes with the other, nor with itself.
STEPS = {
    "mix": "KERNEL k(unsigned* x, const unsigned* y, unsigned c) {{ int i = {i}; x[i] = x[i] * 31 + y[i] + c; }}",
    "turn": "KERNEL k(unsigned* x, const unsigned* y, unsigned c) {{ int i = {i}; x[i] = (x[i] >> 3) ^ y[i] * c; }}",
}


def step(name):
    return from_cuda(STEPS[name].format(i="blockIdx.x * blockDim.x + threadIdx.x"))


def random_program(seed):
    """Rounds of launches, with a copy after each. The same kernels come round with other arguments and grids."""
    chooser = random.Random(seed)
    shapes = [[chooser.choice(list(STEPS)) for _ in range(chooser.randint(1, 6))] for _ in range(3)]
    return [
        (
            [
                (
                    name,
                    chooser.randint(0, 3),
                    chooser.choice([8, 32]),
                    *chooser.sample(range(ARRAYS), 2),
                    chooser.randrange(9),
                )
                for name in chooser.choice(shapes)
            ],
            chooser.randrange(3),
            chooser.sample(range(ARRAYS), 2) if chooser.random() < 0.3 else None,
        )
        for _ in range(40)
    ]


def in_numpy(program, arrays):
    for launches, _, copy in program:
        for name, grid, block, target, source, constant in launches:
            x, y = arrays[target][: grid * block], arrays[source][: grid * block]
            x[:] = x * 31 + y + constant if name == "mix" else (x >> 3) ^ y * constant
        if copy:
            arrays[copy[0]][:] = arrays[copy[1]]
    return arrays


def on_device(program, arrays, way):
    streams, spare = [ricci.Stream() for _ in range(3)], ricci.zeros(LENGTH, "uint32")
    for launches, stream, copy in program:
        batch = ricci.Batch()
        with streams[stream]:
            for name, grid, block, target, source, constant in launches:
                launcher = step(name).configure(grid, block, replay=way == "replayed")
                args = [spare if way == "frozen" and each == 0 else arrays[each] for each in (target, source)]
                launcher(*args, constant) if way in ("plain", "replayed") else batch.add(launcher, *args, constant)
        if way == "frozen":
            graph = batch.graph()
            if any(grid and 0 in pair for _, grid, _, *pair, _ in launches):
                graph.replace(spare, arrays[0])
            graph.launch(streams[stream])
        batch.submit(streams[stream])
        if copy:
            arrays[copy[0]].copy_from(arrays[copy[1]])
    return [array.numpy() for array in arrays]


@pytest.mark.parametrize("way", ["plain", "replayed", "batched", "frozen"])
def test_random_programs(device, way):
    for seed in range(8):
        program, start = random_program(seed), np.random.default_rng(seed).integers(0, 2**32, (ARRAYS, LENGTH), "u4")
        got = on_device(program, [ricci.array(row) for row in start], way)
        np.testing.assert_array_equal(got, in_numpy(program, start), f"seed {seed}")


@pytest.mark.parametrize("way", ["replayed", "batched", "frozen"])
def test_threads_that_share_a_stream_and_a_graph(device, way):
    kernel = from_cuda("KERNEL k(int* x, int c) { atomicAdd(x, c); }")
    launcher, totals = kernel.configure(1, 1, replay=True), ricci.zeros((4, 1), "int32")
    batch = ricci.Batch()
    for row in range(4):
        batch.add(launcher, totals[row], row + 1)
    graph = batch.graph()

    def work(row):
        mine = totals[row]
        for index in range(200):
            if way == "replayed":
                launcher(mine, row + 1)
            elif way == "batched":
                with ricci.Batch() as own:
                    own.add(launcher, mine, index + row + 1)
                    own.add(launcher, mine, -index)
            elif index % 4 == 0:
                graph.launch()

    threads = [threading.Thread(target=work, args=(row,)) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals.numpy().ravel().tolist() == [200, 400, 600, 800]


def test_clusters_cooperative_grids_and_large_shared_memory_survive_updates(device):
    kernel = from_cuda("""#include <cooperative_groups.h>
      KERNEL k(int* out, int c, bool meet) {
        extern __shared__ volatile int room[];
        unsigned size, bytes;
        asm("mov.u32 %0, %%cluster_nctarank; mov.u32 %1, %%dynamic_smem_size;" : "=r"(size), "=r"(bytes));
        room[bytes / 4 - 1] = c;
        if (meet) cooperative_groups::this_grid().sync();
        out[blockIdx.x] = room[bytes / 4 - 1] + 100 * size; }""")
    for options, size in (({"cluster": 2}, 2), ({"cluster": 4}, 4), ({"cooperative": True}, 1), ({"pdl": True}, 1)):
        for constant in range(4):
            grid, shared, outs = 4 + 4 * (constant % 2), 16 + (constant << 15), ricci.zeros((3, 8), "int32")
            launcher = kernel.configure(grid, 1, shared=shared, replay=True, **options)
            meet, batch, decoy = "cooperative" in options, ricci.Batch(), ricci.zeros(8, "int32")
            launcher(outs[0], constant, meet)
            batch.add(launcher, outs[1], constant, meet)
            batch.submit()
            batch.add(launcher, decoy, constant, meet)
            graph = batch.graph()
            graph.replace(decoy, outs[2])
            graph.launch()
            assert outs.numpy().tolist() == [[constant + 100 * size] * grid + [0] * (8 - grid)] * 3, options


def test_templates_in_a_graph_follow_a_replaced_array(device):
    if device.compute_capability < (9, 0):
        pytest.skip("needs sm_90")
    first, second = (np.arange(64 * 64, dtype="int32").reshape(64, 64) * each for each in (1, 3))
    source, turned, total = ricci.array(first), ricci.empty((64, 64), "int32"), ricci.empty(1, "int64")
    batch = ricci.Batch()
    batch.add(*ricci.templates.tma_transpose("int32").bind(source, turned))
    batch.add(*ricci.templates.sum("int32").bind(turned, total))
    graph = batch.graph()
    graph.launch()
    assert total.numpy() == first.sum()
    graph.replace(source, ricci.array(second))
    graph.launch()
    assert (turned.numpy() == second.T).all()
    assert total.numpy() == second.sum()


def test_torch_tensors(device, torch):
    where = "cpu" if device.is_reference else "cuda"
    x, y, z = (torch.full((64,), value, device=where) for value in (0.0, 1.0, 10.0))
    axpy, batch = ricci.templates.axpy().over(64), ricci.Batch()
    for scale in range(4):
        batch.add(axpy, scale, y, x, 64)
        batch.add(axpy, 1, y * 2, x, 64)
        batch.submit()
    batch.add(axpy, 1, y, x, 64)
    graph = batch.graph()
    graph.launch()
    graph.replace(y, z)
    graph.launch()
    assert x.tolist() == [6 + 8 + 1 + 10] * 64


def test_a_fault_in_a_batch_names_its_kernel_and_argument(reference):
    kernel, x = from_cuda("KERNEL k(int* x, int i) { x[i] += 1; }"), np.zeros(2, "int32")
    for _ in range(3):
        with pytest.raises(ricci.CudaError, match="past the end of argument 1"), ricci.Batch() as batch:
            for index in (0, 2, 1):
                batch.add(kernel[1, 1], x, index)
    assert x.tolist() == [3, 0]
    with pytest.raises(ricci.CudaError, match="past the end of argument 1"), ricci.Batch() as batch:
        batch.add(kernel[1, 1], x, 1)
        batch.add(kernel[1, 1], x[:1], 1)  # the first launch's memory is not this one's


ADD = """.version 7.0\n.target sm_70\n.address_size 64\n.entry k(.param .u64 p, .param .u32 c) {
    .reg .u64 %p; .reg .u32 %c; ld.param.u64 %p, [p]; ld.param.u32 %c, [c]; red.global.add.u32 [%p], %c; }"""


@pytest.mark.gpu
def test_everything_can_be_captured_by_torch_on_first_use(torch):
    def still_capturing():
        status, stream = ctypes.c_int(), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        return ctypes.CDLL("libcuda.so.1").cuStreamIsCapturing(stream, ctypes.byref(status)) == 0 and status.value == 1

    total, captured, batch = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph(), ricci.Batch()
    module = ricci.load(ADD)
    module["k"].configure(1, 1, replay=True)(total, 0)
    batch.add(module["k"][1, 1], total, 0)
    doomed = [ricci.zeros(1 << 25, "float32"), ricci.pinned(8, "int8"), ricci.Stream(), ricci.Event().record()]
    doomed += [batch.graph(), module, ricci.load(ADD)]
    doomed[4].launch()
    with torch.cuda.graph(captured):
        kernel = ricci.load(ADD)["k"]
        assert still_capturing()
        kernel.configure(1, 1, replay=True)(total, 1)
        for _ in range(3):
            batch.add(kernel[1, 1], total, 10)
            batch.submit()
        assert still_capturing()
        batch.add(kernel[1, 1], total, 100)
        graph = batch.graph()
        graph.launch()
        assert still_capturing()
        while doomed:
            name = repr(doomed[-1])
            doomed.pop().close()
            assert still_capturing(), name
    assert total.item() == 0
    for _ in range(2):
        captured.replay()
    assert total.item() == 262
