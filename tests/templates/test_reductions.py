"""The reduction templates."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.effort import turns
from support.guarded import FLOATS, INTEGERS, Guarded, assert_same, random
from support.interrupting import ctrl_c, signalled

import ricci
from ricci import templates
from ricci.dtypes import to_numpy

CASES = [(0, 0), (1, 1), (5, 3), (1000, 0), (33_001, 1), (150_003, 5)]  # length and offset


def reduced(template, values, result, offset=0):
    out = Guarded(random(result, 1))
    template(values.dtype)(Guarded(values, offset).array, out.array)
    return out.read()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("power", [1, 2])
def test_float_sums_accumulate_in_32_bits_or_more(device, dtype, power):
    result = "float64" if dtype == "float64" else "float32"
    for n, offset in CASES:
        values = (random("float64", n, n) + 3).astype(to_numpy(dtype))
        (total,) = reduced(templates.sum if power == 1 else templates.sum_of_squares, values, result, offset)
        expected = math.fsum(values.astype("float64") ** power)
        assert float(total) == pytest.approx(expected, rel=8 * float(np.finfo(result).eps))


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("power", [1, 2])
def test_integer_sums_accumulate_in_64_bits(device, dtype, power):
    result = "uint64" if dtype.startswith("u") else "int64"
    for n, offset in CASES:
        values = random(dtype, n, n)
        total = reduced(templates.sum if power == 1 else templates.sum_of_squares, values, result, offset)
        assert_same(total, (values.astype(result) ** power).sum(keepdims=True))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_max(device, dtype):
    lowest = -np.inf if dtype in FLOATS else np.iinfo(dtype).min
    assert reduced(templates.max, random(dtype, 0), dtype).tolist() == [lowest]
    for n, offset in CASES[1:]:
        values = random(dtype, n, n)
        for each in (values, np.minimum(values, -values)):
            assert_same(reduced(templates.max, each, dtype, offset), each.max(keepdims=True))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("position", [0, 777, 20_002, -1])
def test_max_propagates_nan_from_anywhere(device, dtype, position):
    values = random(dtype, 40_002)
    values[[position, 100]] = np.nan, np.inf
    assert np.isnan(reduced(templates.max, values, dtype, 1).astype("float64")[0])


@pytest.mark.parametrize("grid", [1, 2, 600, 1500, (3, 2)], ids=str)
def test_any_grid_is_correct(device, grid):
    values, out = random("int32", 50_001), ricci.empty(1, "int64")
    templates.sum("int32").kernel[grid,](ricci.array(values), out, len(values))
    assert out.numpy()[0] == values.sum(dtype="int64")


def test_repeats_give_the_same_bits_and_leave_the_scratch_clean(device):
    values, outs = random("float32", 20_000 if device.is_reference else 5_000_000), ricci.empty((300, 1), "float32")
    x, launcher = ricci.array(values), templates.sum().over(len(values))
    assert launcher.grid[0] > 1
    for index in range(len(outs)):  # more launches than there are slots
        launcher(x, outs[index], len(values))
    assert np.unique(outs.numpy()).tolist() == [pytest.approx(values.sum(dtype="float64"), abs=0.05)]


def test_launches_that_fault_do_not_use_up_the_scratch(reference):
    total, out = templates.sum("int16"), ricci.empty(1, "int64")
    values = random("int16", 100_000)
    x, short = ricci.array(values), ricci.array(values[:-1000])
    for faults in range(1, 261):  # twice as many as there are slots
        with pytest.raises(ricci.CudaError):
            total.kernel[3](short, out, len(values))
        if faults in (1, 127, 128, 129, 260):
            total(x, out.fill(0))
            assert out.numpy()[0] == values.sum(dtype="int64")


def test_a_reduction_outlasts_ctrl_c_and_a_signal_handlers_own(reference):
    values, module = random("int8", 1 << 23), ricci.load(templates.sum("int8").ptx)
    x, outs = ricci.array(values), ricci.zeros((2, 1), "int64")
    arrivals = np.asarray(module.symbol("arrivals", "uint32"))

    def total(x, out):
        module["sum"][64](x, out, len(x))

    with signalled(arrivals.any, lambda: total(x[:100_000], outs[1])):
        total(x, outs[0])
    assert outs.numpy().ravel().tolist() == [values.sum(dtype="int64"), values[:100_000].sum(dtype="int64")]
    with pytest.raises(KeyboardInterrupt), signalled(arrivals.any, ctrl_c):
        total(x, outs[1])
    total(x, outs[1])
    assert outs.numpy()[1, 0] == values.sum(dtype="int64")


def test_streams_and_threads_do_not_disturb_each_other(device):
    rounds, scale, repeats = turns((200, 10, 5), (3, 1, 1))

    def work(seed):
        values = random("int32", 20_000 * (seed + 1) * scale, seed)
        with device, ricci.Stream():
            x, outs = ricci.array(values), ricci.empty((rounds, 1), "int64")
            for index in range(rounds):
                launcher, *args = templates.sum("int32").bind(x, outs[index])
                launcher.repeat(repeats, *args)
            return set(outs.numpy().flat) == {values.sum(dtype="int64")}

    assert templates.sum("int32").kernel.name == "sum"  # loaded now, so that all threads share one module
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))


@pytest.mark.gpu
def test_captured_reductions_replay_side_by_side(torch):
    inputs, outs = torch.zeros(2, 1 << 20, device="cuda"), torch.zeros(2, 1, device="cuda")
    graphs, streams = [torch.cuda.CUDAGraph() for _ in outs], [torch.cuda.Stream() for _ in outs]
    for graph, x, out in zip(graphs, inputs, outs, strict=True):
        templates.sum()(x, out)
        with torch.cuda.graph(graph):
            for _ in range(20):
                templates.sum()(x, out)
    for _ in range(turns(10, 1)):
        inputs.random_(0, 10)  # small whole numbers, whose sums are exact
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert torch.equal(outs, inputs.sum(1, keepdim=True))
