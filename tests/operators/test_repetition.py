"""An operator runs its launch once, and still gives what running it each time would."""

import copy
import dataclasses
import pickle
import threading
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.operators import (
    counting,
    expected_norm,
    launch_cube,
    launch_scale,
    make_cube,
    make_norm,
    over,
    values,
)

import ricci

pytestmark = pytest.mark.filterwarnings("error:.*run again in Python")


def same(x, *rest):
    return x


def test_the_launch_runs_once_for_each_shape_and_dtype(device):
    runs = []
    cube = ricci.op(counting(launch_cube, runs), same)
    for seed, (shape, dtype) in enumerate(3 * [((5,), "float32"), ((5,), "float64"), ((1, 5), "float32"), ((), "f4")]):
        x = values(*shape, seed=seed).astype(dtype)
        y = cube(ricci.array(x))
        assert (type(y), y.dtype, y.shape) == (ricci.Array, x.dtype, shape)
        assert_allclose(y.numpy(), x**3, rtol=1e-6)
    assert len(runs) == 4


def test_numpy_arrays_give_numpy_arrays(reference):
    cube, x = make_cube(), values(6, 4)
    for view in (x, x.T, x[1:, ::2], x.ravel()[1:], x[:0]) * 2:
        y = cube(view)
        assert type(y) is np.ndarray
        assert_allclose(y, view**3, rtol=1e-6)


def test_a_new_number_is_passed_through_arithmetic_too(device):
    runs, x = [], values(7)
    scale = ricci.op(counting(lambda x, a, b, y: launch_scale(x, -(1 - a) / b**2 + abs(a), y), runs), same)
    for a, b in [(2.0, 3), (-0.5, 2), (np.float32(4), np.int64(5))]:
        assert_allclose(scale(ricci.array(x), a, b).numpy(), (-(1 - a) / b**2 + abs(a)) * x, rtol=1e-6)
    assert len(runs) == 1
    with pytest.raises(ZeroDivisionError):
        scale(ricci.array(x), 1.0, 0)


def test_each_number_is_checked_against_its_parameter(device):
    shift = ricci.op(lambda x, k, y: over("shift", x.size)(x, k, y, x.size), same)
    x = ricci.array(np.arange(3, dtype="int32"))
    assert shift(x, -7).numpy().tolist() == [-7, -6, -5]
    for wrong in (2**15, 1.5):
        with pytest.raises(ricci.ArgumentError, match="argument 2"):
            shift(x, wrong)


def test_a_branch_reruns_the_launch_only_when_it_goes_the_other_way(device):
    runs, x = [], values(4)
    clipped = ricci.op(counting(lambda x, a, y: launch_scale(x, a if a > 0 else 0.0, y), runs), same)
    for a in (1.0, 2.0, -1.0, -2.0, 3.0):
        assert_array_equal(clipped(ricci.array(x), a).numpy(), np.float32(max(a, 0)) * x)
    assert len(runs) == 2


@pytest.mark.parametrize(
    "read", [float, np.sqrt, np.float32, lambda a: {4.0: 2.0, 9.0: 3.0}[a], lambda a: float(f"{a:.1f}"), round]
)
def test_any_other_use_of_a_number_ties_the_launch_to_its_value(device, read):
    scale, x = ricci.op(lambda x, a, y: launch_scale(x, read(a), y), same), values(4)
    for a in (4.0, 9.0, 4.0):
        assert_allclose(scale(ricci.array(x), a).numpy(), read(a) * x, rtol=1e-6)


def test_a_numbers_exact_type_is_the_callers(reference):
    scale = ricci.op(lambda x, a, y: launch_scale(x, a if type(a) is float else -a, y), same)
    assert [scale(np.ones(1, "float32"), a).item() for a in (2.0, 3, 4.0)] == [2, -3, 4]


def test_a_number_may_decide_the_outputs_and_the_grid(device):
    head = ricci.op(lambda x, n, y: over("scale", n)(x, 1.0, y, n), lambda x, n: (n, x.dtype))
    for n in (3, 40, 3):
        assert_array_equal(head(ricci.array(values(50)), n).numpy(), values(50)[:n])


def test_a_value_that_keeps_changing_the_launch_says_so_once(device):
    scale, x = ricci.op(lambda x, a, y: launch_scale(x, float(a), y), same), ricci.array(np.ones(1, "float32"))
    with pytest.warns(RuntimeWarning, match="keeps changing") as caught:
        assert [scale(x, float(a)).item() for a in range(25)] == list(range(25))
    assert len(caught) == 1


@dataclasses.dataclass(frozen=True)
class Settings:
    factor: float


def test_other_arguments_are_told_apart(device):
    def launch(x, mode, y, *, twice=False):
        factor = {"half": 0.5, None: 1.0, (2, 3): 6.0}[mode] if not isinstance(mode, Settings) else mode.factor
        launch_scale(x, factor * (2 if twice else 1), y)

    scale, x = ricci.op(launch, same), ricci.array(np.ones(1, "float32"))
    for _ in range(2):
        assert [scale(x, each).item() for each in ("half", None, (2, 3), Settings(7), Settings(8))] == [0.5, 1, 6, 7, 8]
        assert [scale(x, mode=None, twice=each).item() for each in (True, False)] == [2, 1]
        assert scale(mode="half", x=x).item() == 0.5
    with pytest.raises(ricci.ArgumentError, match="cannot be hashed"):
        scale(x, {1, 2})


def test_nests_of_arrays(device):
    add = ricci.op(lambda p, y: over("add", y.size)(p["a"], p["rest"][0], y, y.size), lambda p: p["a"])
    for seed in range(2):
        a, b = values(5, seed=seed), values(5, seed=seed + 2)
        assert_array_equal(add({"a": ricci.array(a), "rest": [ricci.array(b)]}).numpy(), a + b)


def test_one_array_given_twice_does_not_tie_the_arguments(device):
    add = ricci.op(lambda a, b, c: over("add", c.size)(a, b, c, c.size), same)
    a, b = ricci.array(values(5)), ricci.array(values(5, seed=1))
    assert_array_equal(add(a, a).numpy(), 2 * values(5))
    assert_array_equal(add(a, b).numpy(), values(5) + values(5, seed=1))


FACTOR = 2.0


def test_what_the_launch_closes_over_is_followed(device, monkeypatch):
    bias, holder, table = ricci.zeros(1, "float32"), types.SimpleNamespace(factor=1.0), {"factor": [1.0]}

    def factor():
        return FACTOR * holder.factor * table["factor"][0]

    def launch(x, y):
        launch_scale(x, factor(), y)
        over("add", 1)(y, bias, y, 1)

    operator, x = ricci.op(launch, same), ricci.array(np.ones(1, "float32"))
    assert operator(x).item() == 2
    bias.fill(1)
    assert operator(x).item() == 3
    bias = ricci.array(np.full(1, 100, "float32"))
    assert operator(x).item() == 102
    holder.factor = 3.0
    assert operator(x).item() == 106
    table["factor"][0] = 2.0
    assert operator(x).item() == 112
    monkeypatch.setitem(globals(), "FACTOR", 5.0)
    assert operator(x).item() == 130


def test_an_operator_inside_another_is_followed_and_rare_changes_cost_nothing(reference):
    factor = 0.0
    inner, x = ricci.op(lambda x, y: launch_scale(x, factor, y), same), ricci.array(np.ones(1, "float32"))
    outer = ricci.op(lambda x, y: y.copy_from(inner(x)), same)
    for factor in map(float, range(18)):
        assert [outer(x) for _ in range(100)][-1].item() == factor


def test_a_method_follows_its_object(device):
    class Layer:
        factor = 2.0

        def launch(self, x, y):
            launch_scale(x, self.doubled, y)

        @property
        def doubled(self):
            return 2 * self.factor

    layer, x = Layer(), ricci.array(np.ones(1, "float32"))
    operator = ricci.op(layer.launch, same)
    assert operator(x).item() == 4
    Layer.factor = 3.0
    assert operator(x).item() == 6
    layer.factor = 4.0
    assert operator(x).item() == 8


def test_scratch_is_made_anew_for_each_call(device):
    def launch(x, y):
        total, doubled, wide = ricci.zeros(1, "float32"), ricci.empty(x.shape, x.dtype), ricci.empty(3, "float64")
        launch_scale(x, 2.0, doubled)
        over("total", x.size)(doubled, total, x.size)
        y[0][:1].copy_from(total)
        y[1].copy_from(wide.fill(1.5).view("float32"))
        y[0][1:].fill(0)

    runs = []
    operator = ricci.op(counting(launch, runs), lambda x: ((2, 6), "float32"))
    for n in (1, 2, 3):
        result = operator(ricci.array(np.full(40, n, "float32"))).numpy()
        assert (result[0].tolist(), result[1].view("float64").tolist()) == ([80 * n, 0, 0, 0, 0, 0], [1.5] * 3)
    assert len(runs) == 1


@pytest.mark.parametrize("from_host", [False, True])
def test_an_array_that_the_launch_makes_once_and_keeps(device, from_host):
    kept = []

    def launch(x, y):
        if not kept:
            kept.append(ricci.array(np.full(1, 5, "float32")) if from_host else ricci.zeros(1, "float32").fill(5))
        over("bump", 1)(kept[0], 1.0, 1)
        over("add", 1)(x, kept[0], y, 1)

    operator, x = ricci.op(launch, same), ricci.zeros(1, "float32")
    assert [operator(x).item() for _ in range(4)] == [6, 7, 8, 9]


def test_a_launch_that_reads_values_is_run_each_time_and_says_so(device):
    operator = ricci.op(lambda x, y: launch_scale(x, float(x.numpy().max()), y), same)
    with pytest.warns(RuntimeWarning, match="reads an argument's values") as caught:
        assert [operator(ricci.array(np.full(1, n, "float32"))).item() for n in (2, 3, 4)] == [4, 9, 16]
    assert len(caught) == 1


def test_a_table_of_addresses_is_not_repeated(device):
    gather = ricci.compile("__global__ void first(const float* const* xs, float* y) { y[0] = xs[1][0]; }")["first"]
    operator = ricci.op(lambda a, b, y: gather[1, 1]([a, b], y), same)
    arrays = [ricci.array(np.full(1, n, "float32")) for n in range(3)]
    with pytest.warns(RuntimeWarning, match="run again in Python"):
        assert [operator(arrays[0], each).item() for each in arrays] == [0, 1, 2]


def in_batch(x, y):
    with ricci.Batch() as batch:
        batch.add(over("scale", x.size), x, 2.0, y, x.size)


def on_a_stream(x, y):
    with ricci.Stream() as stream:
        launch_scale(x, 2.0, y)
    stream.synchronize()


def repeated(x, y):
    y.fill(0)
    over("add", x.size).repeat(2, x, y, y, x.size)


WAYS = {
    "views": lambda x, y: [launch_scale(x[row], 2.0, y[row]) for row in range(len(x))],
    "addresses": lambda x, y: [over("scale", 8)(x.ptr + at, 2.0, y.ptr + at, 8) for at in (0, 32, 64)],
    "aligned": lambda x, y: x.ptr % 16 == 0 and not (y.ptr + 32) & 15 and x.ptr != 0 and launch_scale(x, 2.0, y),
    "struct": lambda x, y: over("job", 24)(ricci.pack("const f32* x, f32* y, f32 a, i32 n", x, y, 2.0, 24)),
    "struct of addresses": lambda x, y: over("job", 24)(
        ricci.pack("u64 x, u64 y, f32 a, i32 n", x.ptr, y.ptr, 2.0, 24)
    ),
    "template": lambda x, y: ricci.templates.vector_add()(x, x, y),
    "batch": in_batch,
    "stream": on_a_stream,
    "repeat": repeated,
    "operator": lambda x, y: y.copy_from(ricci.op(launch_scale, same)(x, 2.0)),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_launching_is_repeated(device, way):
    runs = []
    operator = ricci.op(counting(WAYS[way], runs), same)
    inputs = [ricci.array(values(3, 8, seed=seed)) for seed in range(2)]
    for x, y in zip(inputs, list(map(operator, inputs)), strict=True):
        assert_array_equal(y.numpy(), 2 * x.numpy())
    assert len(runs) == 1


@pytest.mark.parametrize(
    "of", [lambda a, b: a == b, lambda a, b: b - a, lambda a, b: a % 64, lambda a, b: a >> 4 & 0xFF, lambda a, b: a < b]
)
def test_arithmetic_on_addresses_gets_the_real_ones(reference, of):
    operator = ricci.op(lambda a, b, y: y.fill(int(of(a.ptr, b.data_ptr()))), lambda a, b: (1, "int64"))
    rows = ricci.zeros((3, 4), "float32")
    with pytest.warns(RuntimeWarning, match="computes with an argument's address"):
        for a, b in [(rows[0], rows[1]), (rows[1], rows[1]), (rows[2], rows[0])]:
            assert operator(a, b).item() == of(a.ptr, b.ptr)


def test_tensor_maps_follow_the_arguments(device):
    if device.compute_capability < (9, 0):
        pytest.skip("needs TMA")
    runs = []
    operator = ricci.op(counting(lambda x, y: ricci.templates.tma_copy()(x, y), runs), same)
    inputs = [ricci.array(values(16, 32, seed=seed)) for seed in range(2)]
    for x, y in zip(inputs, list(map(operator, inputs)), strict=True):
        assert_array_equal(y.numpy(), x.numpy())
    assert len(runs) == 1


def test_outputs_that_are_zeroed_saved_or_several(device):
    def launch(x, counts, echo):
        over("count", x.size)(counts, x, x.size)
        echo.copy_from(x)

    histogram = ricci.op(launch, lambda x: [(3, "int32"), x], zeroed="counts")
    for data in ([0, 2, 2], [1, 1, 1]):
        counts, echo = histogram(ricci.array(np.array(data, "int32")))
        assert (counts.numpy().tolist(), echo.numpy().tolist()) == (np.bincount(data, minlength=3).tolist(), data)
    x, w = values(3, 8), values(8)
    assert_allclose(make_norm()(ricci.array(x), ricci.array(w), eps=0.5).numpy(), expected_norm(x, w, 0.5), rtol=1e-5)


def test_an_input_is_changed_in_place_also_through_a_copy(device):
    bump = ricci.op(lambda x, a: over("bump", x.size)(x, a, x.size), lambda x, a: [], mutates="x")
    x = ricci.zeros(4, "float32")
    assert [bump(x, 1.0), bump(x[1:], 2.0), bump(x[1:], 4.0)] == [None] * 3
    assert x.numpy().tolist() == [1, 7, 7, 7]


def test_inside_a_capture_the_launches_join_the_graph(device):
    cube, x = make_cube(), ricci.array(values(5))
    cube(x)
    with ricci.capture() as graph:
        y = cube(cube(x))
    x.fill(2)
    graph.launch()
    assert y.numpy().tolist() == [512] * 5


def test_a_module_that_grows_keeps_its_variables(device):
    module = ricci.compile("__device__ int n; template <int K> __global__ void next(int* y) { y[0] = n += K; }")
    operator, x = ricci.op(lambda x, y: module["next<1>"][1, 1](y), same), ricci.zeros(1, "int32")
    assert [operator(x).item(), operator(x).item()] == [1, 2]
    module["next<10>"][1, 1](x)
    assert operator(x).item() == 13


def test_the_reference_device_still_checks_each_access(reference):
    def launch(x, n, y):
        over("scale", 32)(x, 1.0, y, n)

    head, x = ricci.op(launch, same), ricci.zeros(4, "float32")
    head(x, 4)
    with pytest.raises(ricci.CudaError, match="argument 1"):
        head(x, 5)


def test_threads_share_an_operator(device):
    scale, wrong = ricci.op(launch_scale, same), []

    def work(a):
        with device:
            x = ricci.array(np.ones(3, "float32"))
            wrong.extend(y for _ in range(20) if (y := scale(x, a).numpy().tolist()) != [a] * 3)

    threads = [threading.Thread(target=work, args=(float(a),)) for a in range(4)]
    [each.start() for each in threads]
    [each.join() for each in threads]
    assert wrong == []


CUBE = ricci.op(launch_cube, lambda x: x)


def test_copies_and_pickles(device):
    assert pickle.loads(pickle.dumps(CUBE)) is CUBE
    cube = ricci.op(launch_cube, same, name="pickled")
    assert copy.deepcopy(cube) is copy.copy(cube) is cube
    assert pickle.loads(pickle.dumps(cube))(ricci.array(np.full(1, 2, "float32"))).item() == 8
    with pytest.raises(ricci.ArgumentError, match="cannot be pickled"):
        pickle.dumps(make_cube())


def test_a_copied_object_gets_an_operator_of_its_own(reference):
    class Layer:
        def __init__(self):
            self.factor, self.operator = 2.0, ricci.op(self.launch, same)

        def launch(self, x, y):
            launch_scale(x, self.factor, y)

    layer, x = Layer(), np.ones(1, "float32")
    twin, alone = copy.deepcopy(layer), copy.deepcopy(layer.operator)
    layer.factor, twin.factor = 3.0, 4.0
    assert [each(x).item() for each in (layer.operator, twin.operator, alone)] == [3, 4, 2]


def test_a_placeholder_that_is_kept_cannot_be_launched(device):
    kept = []
    ricci.op(lambda x, y: (launch_cube(x, y), kept.extend([x, y[1:]])), same)(ricci.zeros(3, "float32"))
    for array in kept:
        with pytest.raises(ricci.ArgumentError, match="closed"):
            over("bump", 1)(array, 1.0, 1)


MISTAKES = {
    "may write to the input `x`.*mutates=": lambda x: ricci.op(lambda x, y: launch_cube(y, x), same)(x),
    "never writes the output `y`": lambda x: ricci.op(lambda x, y: None, same)(x),
    "`outputs` gave the int 3": lambda x: ricci.op(launch_cube, lambda x: 3)(x),
    "shape with the float": lambda x: ricci.op(launch_cube, lambda x: ((1.5,), "float32"))(x),
    "is not a dtype": lambda x: ricci.op(launch_cube, lambda x: ((1,), "real"))(x),
    "`launch` cannot be called with 3 arguments": lambda x: ricci.op(launch_cube, lambda x: [x, x])(x),
    "`outputs` cannot be called with 2 arguments": lambda x: make_cube()(x, x),
    "got `z` and has no such parameter": lambda x: make_cube()(x, z=1),
    "got no array": lambda x: make_cube()(3.0),
    "arrays of NumPy and Ricci": lambda x: ricci.op(launch_scale, same)(x, np.ones(1)),
    "takes a function for `outputs`": lambda x: ricci.op(launch_cube),
    "zeroed names 'yy'.*Did you mean 'y'": lambda x: ricci.op(launch_cube, same, zeroed="yy"),
    "saved names `x`, which is not an output": lambda x: ricci.op(launch_cube, same, saved="x")(x),
    "has no outputs and changes nothing": lambda x: ricci.op(lambda x: None, lambda x: None)(x),
    "name is a string": lambda x: make_cube(name=3),
    "argument 1.*float64": lambda x: ricci.op(lambda x, y: over("cube_float64", 1)(x, y, 1), same)(x),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(reference, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        MISTAKES[message](ricci.zeros(3, "float32"))
