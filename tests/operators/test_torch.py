"""Operators in PyTorch. Expected values come from the same formulas in PyTorch's own operators."""

import contextlib
import functools
import io

import numpy as np
import pytest
from support.frames import python_run_by
from support.operators import (
    NORM,
    counting,
    expected_norm,
    kernels,
    launch_cube,
    launch_scale,
    make_cube,
    make_norm,
    make_scale,
    over,
)

import ricci
from ricci.operators import _calls

torch = pytest.importorskip("torch")
close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error:.*run again in Python")


@pytest.fixture
def randn(device):
    torch.manual_seed(0)
    where = "cpu" if device.is_reference else f"cuda:{device.index}"
    return lambda *shape, grad=False, dtype=None: torch.randn(shape, device=where, requires_grad=grad, dtype=dtype)


def same(x, *rest):
    return x


def make_bump():
    return ricci.op(lambda x, a: over("bump", x.size)(x, a, x.size), lambda x, a: [], mutates="x")


def assert_same_gradients(ours, theirs, *inputs):
    got, expected = ours(*inputs), theirs(*inputs)
    close(got, expected)
    pull, wanted = torch.randn_like(expected), [each for each in inputs if torch.is_tensor(each) and each.requires_grad]
    close(torch.autograd.grad(got, wanted, pull), torch.autograd.grad(expected, wanted, pull))


def test_any_dense_tensor_gives_a_tensor(randn):
    runs, x = [], randn(4, 6)
    cube = ricci.op(counting(launch_cube, runs), same)
    lazy = torch.complex(x, x).conj().imag
    for view in (x, x.T.reshape(4, 6), randn(6, 4).T, randn(25)[1:].view(4, 6), x[0].expand(4, 6), lazy) * 2:
        close(cube(view), view**3)
    close(cube(torch.nn.Parameter(x, requires_grad=False)), x**3)
    assert len(runs) == 1
    assert cube(x[:0]).shape == (0, 6)
    assert "_call" not in python_run_by(lambda: cube(x[:0].clone()))
    assert all(cube(each.to("meta")).is_meta for each in (x, x[:0]))


def test_gradients_of_any_order(randn):
    cube, x = make_cube(name="cubed"), randn(5, grad=True, dtype=torch.float64)
    assert "cubed" in cube(x).grad_fn.name()
    assert torch.autograd.gradcheck(cube, x) and torch.autograd.gradgradcheck(cube, x)
    with torch.no_grad():
        assert not cube(x).requires_grad
    for a in (2.0, 3.0):
        assert_same_gradients(make_scale(), lambda x, a: a * x, randn(5, grad=True), a)


def test_a_saved_output_reaches_only_the_gradient(randn):
    norm, inputs = make_norm(), (randn(3, 8, grad=True), randn(8, grad=True))
    for _ in range(2):
        assert_same_gradients(norm, expected_norm, *inputs)
    (first,) = torch.autograd.grad(norm(*inputs).square().sum(), inputs[0], create_graph=True)
    with pytest.raises(ricci.ArgumentError, match="no second derivative.*`r`"):
        first.sum().backward()


def test_an_unused_output_has_a_gradient_of_zeros(randn):
    def launch(x, doubled, cubed):
        launch_scale(x, 2.0, doubled)
        launch_cube(x, cubed)

    both = ricci.op(launch, lambda x: [x, x], lambda grad, ys, x: 2 * grad[0] + 3 * x * x * grad[1])
    assert_same_gradients(lambda x: both(x)[1], lambda x: x**3, randn(4, grad=True))


def test_only_what_the_gradient_reads_is_saved(randn):
    x = randn(4, grad=True)
    make_cube()(x).relu_().sum().backward()
    close(x.grad, 3 * x.relu() ** 2)
    y = make_cube()(inner := x + 0)
    inner.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        y.sum().backward()


def test_a_gradient_that_is_missing_or_wrong_is_named(randn):
    x = randn(3, grad=True)
    with pytest.raises(ricci.ArgumentError, match="has no gradient"):
        ricci.op(launch_cube, same)(x).sum().backward()
    with pytest.raises(ricci.ArgumentError, match="gave 3 gradients for 1 input"):
        ricci.op(launch_cube, same, lambda grad, y, x: (x, x, x))(x).sum().backward()
    cube = make_cube()
    cube(x.detach())
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        cube(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))


def test_a_change_in_place_is_seen_by_autograd(randn):
    bump, x = make_bump(), randn(4, 4)
    for view in (x, x, x.T, x[1:, 1]):
        expected, version = view + 2, x._version
        bump(view, 2.0)
        close(view, expected)
        assert x._version > version
    with pytest.raises(ricci.ArgumentError, match="changes `x`, which requires a gradient"):
        bump(x.requires_grad_(), 1.0)
    with torch.no_grad():
        bump(x, 1.0)


@pytest.mark.filterwarnings("ignore:.*requires a gradient")
def test_a_closed_over_tensor_is_followed_to_new_memory(randn):
    layer, x = torch.nn.Module(), randn(4)
    layer.bias = torch.nn.Parameter(randn(4))
    shifted = ricci.op(lambda x, y: over("add", 4)(x, layer.bias, y, 4), same)
    for change in (
        lambda: None,
        lambda: setattr(layer.bias, "data", randn(4)),
        lambda: setattr(layer, "bias", torch.nn.Parameter(randn(4))),
    ):
        old = layer.bias.data  # noqa: F841 (its memory stays valid, and wrong)
        change()
        close(shifted(x), x + layer.bias.detach())
    with pytest.warns(RuntimeWarning, match="argument 2 .* requires a gradient, but gets none"):
        shifted(randn(2, 2))


@pytest.mark.parametrize("is_new", [True, False])
def test_pytorchs_own_work_inside_the_launch_is_done_each_time(randn, is_new):
    workspace = randn(1)

    def launch(x, y):
        total = torch.zeros_like(workspace) if is_new else workspace.zero_()
        over("total", x.size)(x, total, x.size)
        over("scale", 1)(total.mul_(2), 1.0, y, 1)

    twice_the_sum = ricci.op(launch, lambda x: (1, x.dtype))
    with pytest.warns(RuntimeWarning, match="calls PyTorch's zero"):
        for x in (randn(8), randn(8), randn(8)):
            close(twice_the_sum(x), 2 * x.sum()[None])


def test_whatever_watches_the_dispatcher_sees_the_operator(randn):
    cube, x, seen = make_cube(name="watched"), randn(3), []

    class Dispatch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs)

    class Function(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    cube(x)
    overload = cube.torch_op(x)
    for mode in (Dispatch, Function):
        seen.clear()
        with mode():
            y = cube(x)
        close(y, x**3)
        assert seen.count(str(overload)) == 1
    if not torch.cuda.is_available():  # or it would keep CUPTI from the tests of Ricci's profiler
        with torch.autograd.profiler.profile(use_kineto=False) as profile:
            cube(x)
        assert overload.name() in {each.name for each in profile.function_events}


def test_each_operator_and_each_kind_of_arguments_has_a_name_of_its_own(randn):
    x = randn(3)
    first, second = (ricci.op(launch_scale, same, name="tests::my scale") for _ in range(2))
    overloads = [first.torch_op(x, 1.0), first.torch_op(x, 1), second.torch_op(x, 1.0)]
    assert len(set(overloads)) == 3 and all(each.namespace == "tests" for each in overloads)
    close([each(x, 2) for each in overloads], [2 * x] * 3)


def test_torch_func(randn):
    cube, x = make_cube(), randn(3, 4)
    close(torch.func.vmap(cube, in_dims=1)(x), x.T**3)
    close(torch.func.vmap(torch.func.grad(lambda row: cube(row).sum()))(x), 3 * x**2)
    close(torch.func.grad(lambda x: torch.func.vmap(cube, in_dims=1)(x).sum())(x), 3 * x**2)


def test_vmap_over_nothing_and_over_what_is_changed(randn):
    assert torch.func.vmap(make_cube(), in_dims=1)(randn(3, 0)).shape == (0, 3)
    bump, x = make_bump(), randn(3, 4)
    expected = x + 1
    close(torch.func.vmap(lambda row: (bump(row, 1.0), row)[1])(x), expected)
    accumulate = ricci.op(lambda x, sum: over("add", 4)(x, sum, sum, 4), lambda x, sum: [], mutates="sum")
    with pytest.raises(ricci.ArgumentError, match="changes `sum`, so vmap must map"):
        torch.func.vmap(lambda row: (accumulate(row, x[0]), row)[1])(x)


def test_outputs_are_like_pytorchs_own(randn):
    ones = ricci.op(lambda x, shape, y: y.fill(1), lambda x, shape: (shape, "int16"))
    for shape in [(), (0, 3), (3, 0, 2), (2, 1, 3)]:
        y = ones(x := randn(1), shape)
        like = torch.ones(shape, dtype=torch.int16, device=x.device)
        assert torch.equal(y, like) and (y.stride(), y.device) == (like.stride(), like.device)
    for current, expected in ((1, "quick"), (0, "general")):
        assert _calls.QuickMaker(str, ("quick",), lambda: "general", lambda at=current: at, 1)() == expected


def test_pytorchs_settings_and_host_values_are_followed(randn):
    x, host = randn(1).fill_(1), torch.ones(1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([host]), 0.5)

    def launch(x, y):
        launch_scale(x, torch.initial_seed() + schedule.get_last_lr()[0] + torch.backends.cuda.matmul.allow_tf32, y)

    operator = ricci.op(launch, same)
    for seed, rate, is_allowed in [
        (1, 10.0, False),
        (2, 10.0, False),
        (2, 10.0, True),
        (2, 20.0, True),
        (2, 20.0, False),
    ]:
        torch.manual_seed(seed)
        schedule._last_lr = [rate]
        torch.backends.cuda.matmul.allow_tf32 = is_allowed
        assert operator(x).item() == seed + rate + is_allowed
    listed = ricci.op(lambda x, y: launch_scale(x, host.tolist()[0], y), same)
    with pytest.warns(RuntimeWarning, match="run again in Python"):
        assert [(listed(x).item(), host.add_(1))[0] for _ in range(3)] == [1, 2, 3]


def test_opcheck(randn):
    cases = [(make_norm(), (randn(3, 8, grad=True), randn(8, grad=True))), (make_bump(), (randn(4), 2.0))]
    for operator, args in cases:
        assert set(torch.library.opcheck(operator.torch_op(*args), args).values()) == {"SUCCESS"}


def test_compile_has_one_graph_for_all_shapes(randn):
    norm, scale, bump, graphs = make_norm(), make_scale(), make_bump(), []

    def ours(x, w, counter):
        bump(counter, 1.0)
        return scale(norm(x + 1, w, eps=0.5), 3.0) * counter

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=backend)
    for rows in (3, 5):
        counter, inputs = randn(1).zero_() + 1, (randn(rows, 8, grad=True), randn(8, grad=True))
        assert_same_gradients(
            functools.partial(compiled, counter=counter), lambda x, w: 6 * expected_norm(x + 1, w, 0.5), *inputs
        )
        assert counter.item() == 2
    assert len(graphs) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_export(randn, strict):
    scale = make_scale()

    class Model(torch.nn.Module):
        def forward(self, x):
            return scale(x.sin(), 2.0)

    exported = torch.export.export(Model(), (randn(4),), dynamic_shapes=[{0: torch.export.Dim("n")}], strict=strict)
    assert f"torch.ops.{scale.torch_op(randn(1), 1.0)}" in exported.graph_module.code
    torch.export.save(exported, saved := io.BytesIO())
    close(torch.export.load(io.BytesIO(saved.getvalue())).module()(x := randn(7)), 2 * x.sin())


@pytest.mark.parametrize("compiles", [False, True])
def test_autocast_widens_only_what_the_launch_refuses(randn, compiles):
    cube, copy = make_cube(), ricci.op(lambda x, y: y.copy_from(x), same, lambda grad, y, x: grad)
    x, w = randn(4, 4), randn(4, 4, grad=True)

    def model():
        return cube(x @ w), copy(x @ w)

    with torch.autocast(x.device.type, torch.bfloat16):
        wide, narrow = (torch.compile(model, fullgraph=True, backend="aot_eager") if compiles else model)()
        expected = (x @ w).float() ** 3
    assert (wide.dtype, narrow.dtype) == (torch.float32, torch.bfloat16)
    close(torch.autograd.grad(wide.sum(), w), torch.autograd.grad(expected.sum(), w))
    with pytest.raises(ricci.ArgumentError, match="cube_bfloat16"):
        cube(x.bfloat16())


@pytest.mark.parametrize("backend", ["numpy", "ptx"])
def test_a_function_of_the_language(randn, backend):
    program = ricci.lang.loads(NORM, backend=backend, tf32=False)
    norm, layer = ricci.op(program.norm), ricci.op(program.layer)
    for _ in range(3):
        assert_same_gradients(norm, expected_norm, randn(2, 3, 8, grad=True), randn(8, grad=True))
    assert_same_gradients(
        lambda x, w: norm(x, eps=0.5, w=w), lambda x, w: expected_norm(x, w, 0.5), randn(2, 3, 8), randn(8, grad=True)
    )
    w, b, x = randn(4, 3, grad=True), randn(3, grad=True), randn(5, 4, grad=True)
    assert_same_gradients(lambda w, b, x: layer({"b": b, "w": w}, x)[0], lambda w, b, x: (x @ w + b).tanh(), w, b, x)
    close(layer({"w": w, "b": b}, x)[1].long(), (x @ w + b).argmax(-1))


def test_the_language_has_second_derivatives_and_compiles(randn):
    norm = ricci.op(ricci.lang.loads(NORM, float64=True).norm)
    x, w = randn(2, 3, grad=True, dtype=torch.float64), randn(3, grad=True, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(norm, (x, w), fast_mode=True)
    assert_same_gradients(torch.compile(norm, fullgraph=True, backend="aot_eager"), expected_norm, x, w)


def test_a_struct_of_the_language_is_a_dict_under_compile_too(randn):
    source = "struct Pair<N> { a: f32[N], b: f32[N] } fn pair<N>(x: f32[N]) -> Pair<N> { Pair { a: x, b: x * x } }"
    pair = ricci.op(ricci.lang.loads(source).pair)
    compiled = torch.compile(lambda x: pair(x)["b"], fullgraph=True, backend="aot_eager")
    assert_same_gradients(compiled, torch.square, randn(3, grad=True))


def test_a_triton_function_is_an_operator_and_can_be_tuned(randn):
    triton = pytest.importorskip("triton")
    from support.triton_scale import scale

    fast, runs = ricci.from_triton(scale), []

    @ricci.tune(block=[32, 33, 64])
    def launch(x, a, y, *, block):
        runs.append(block)
        fast[(triton.cdiv(x.size, block),)](x, a, y, x.size, BLOCK=block)

    operator = ricci.op(launch, same)
    for _ in range(3):
        runs.clear()
        close(operator(x := randn(100), 2.0), 2 * x)
    assert runs == [] and "power of 2" in launch.report()


def test_a_wrong_index_in_the_language_is_raised(randn, device):
    pick, table = ricci.op(ricci.lang.loads(NORM, backend="ptx").pick), randn(4)
    ids = torch.tensor([3, 0], dtype=torch.int32, device=table.device)
    close(pick(table, ids), table[ids])
    with pytest.raises(IndexError, match="4"):
        pick(table, ids + 1)
        device.synchronize()


def test_tensors_on_the_cpu_say_that_they_leave_the_gpu_idle(any_device):
    with contextlib.nullcontext() if any_device.is_reference else pytest.warns(RuntimeWarning, match="on the CPU"):
        assert make_cube()(torch.tensor([2.0])).item() == 8


@pytest.mark.gpu
def test_a_captured_graph_repeats_forward_and_backward():
    norm = make_norm()
    x, w = torch.randn(3, 8, device="cuda", requires_grad=True), torch.randn(8, device="cuda", requires_grad=True)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.autograd.grad(norm(x, w).sum(), x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        (slope,) = torch.autograd.grad(norm(x, w).sum(), x)
        first_seen = make_cube()(slope)
    x.detach().normal_()
    graph.replay()
    (expected,) = torch.autograd.grad(expected_norm(x, w).sum(), x)
    close((slope, first_seen), (expected, expected**3))


@pytest.mark.gpu
def test_a_captured_graph_has_the_scratch_and_the_languages_kernels():
    def launch(x, y):
        launch_scale(x, 2.0, doubled := ricci.empty(x.shape, x.dtype))
        over("total", x.size)(doubled, y, x.size)

    total, norm = ricci.op(launch, lambda x: (1, x.dtype), zeroed="y"), ricci.op(ricci.lang.loads(NORM).norm)
    x, w = torch.rand(3, 8, device="cuda"), torch.rand(8, device="cuda")
    norm(x, w)
    kernels()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = total(norm(x, w))
    for _ in range(2):
        x.uniform_()
        graph.replay()
        close(y, 2 * expected_norm(x, w).sum()[None])


@pytest.mark.gpu
def test_a_call_follows_pytorchs_current_stream():
    cube, x = make_cube(), torch.zeros(8, device="cuda")
    torch.cuda.synchronize()
    for value in (1, 2, 3):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)
            assert cube(x.fill_(value)).tolist() == [value**3] * 8


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(mode):
    norm = make_norm()
    compiled = torch.compile(lambda x, w: norm(x.T.sin(), w), fullgraph=True, mode=mode)
    for _ in range(3):
        inputs = torch.randn(8, 3, device="cuda", requires_grad=True), torch.randn(8, device="cuda", requires_grad=True)
        assert_same_gradients(compiled, lambda x, w: expected_norm(x.T.sin(), w), *inputs)


@pytest.mark.gpu
def test_cupy_arrays_give_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    cube, x = make_cube(), cupy.arange(12, dtype="float32").reshape(3, 4)
    for view in (x, x.T, x) * 2:
        with cupy.cuda.Stream():
            y = cube(view)
            assert type(y) is cupy.ndarray
            np.testing.assert_array_equal(y.get(), view.get() ** 3)
