"""Operators in JAX. Expected values come from the same formulas in JAX's own operations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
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
    values,
)
from support.standin import run_script

import ricci

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.filterwarnings("ignore:.*(runs Python inside this JAX program|run again in Python)")


@pytest.fixture(autouse=True)
def _on_each_device(device):
    if not device.is_reference and jax.default_backend() == "cpu":
        pytest.skip("needs JAX with CUDA")
    with jax.default_device(jax.devices("cpu")[0] if device.is_reference else jax.devices()[device.index]):
        yield


def same(x, *rest):
    return x


def close(got, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=2e-5, atol=2e-6), got, expected)


def test_eager_calls_and_jit_share_one_run_of_the_launch():
    runs, x = [], jnp.asarray(values(3, 4))
    cube = ricci.op(counting(launch_cube, runs), same)
    assert isinstance(cube(x), jax.Array)
    close((cube(x), jax.jit(cube)(x), jax.jit(lambda x: cube(cube(x.T.T)))(x)), (x**3, x**3, x**9))
    assert len(runs) == 1
    close(jax.jit(lambda x: cube(x.T))(x), x.T**3)


def test_gradients_and_vmap():
    cube, x = make_cube(), jnp.asarray(values(3, 4))
    close(jax.jit(jax.vmap(jax.grad(lambda row: cube(row).sum()), 1))(x), 3 * x.T**2)
    close(jax.grad(jax.grad(cube))(2.0), 12)
    with pytest.raises(ricci.ArgumentError, match="has no gradient"):
        jax.grad(ricci.op(launch_cube, same))(2.0)


def test_a_saved_output_reaches_only_the_gradient():
    norm, inputs = make_norm(), (values(3, 8), values(8))

    def slopes(function):
        return jax.jit(jax.value_and_grad(lambda x, w: jnp.sin(function(x, w)).sum(), (0, 1)))(*inputs)

    close(slopes(norm), slopes(expected_norm))
    close(slopes(jax.checkpoint(norm)), slopes(expected_norm))
    with pytest.raises(ricci.ArgumentError, match="no second derivative"):
        jax.grad(lambda x: jax.grad(lambda x: norm(x, inputs[1]).sum())(x).sum())(inputs[0])


def test_numbers_that_are_fixed_traced_or_changing():
    runs, x = [], jnp.asarray(values(5))
    scale = ricci.op(counting(lambda x, a, y: launch_scale(x, 2 * a, y), runs), same)
    close(jax.jit(lambda x: scale(scale(x, 2.0), 3.0))(x), 24 * x)
    for a in range(8):
        close(scale(x, a / 2), a * x)
    assert len(runs) == 1
    traced = jax.jit(scale)
    close([traced(x, 1.5), traced(x, 2.5), traced(x, jnp.float32(3))], [3 * x, 5 * x, 6 * x])
    close(jax.vmap(scale, (None, 0))(x, jnp.arange(2.0)), jnp.stack([0 * x, 2 * x]))
    close(jax.jit(jax.grad(lambda x, a: make_scale()(x, a).sum()))(x, 3.0), jnp.full(5, 3.0))


def test_a_traced_number_may_steer_the_launch_but_not_the_outputs():
    clipped, x = jax.jit(ricci.op(lambda x, a, y: launch_scale(x, max(a, 0.0), y), same)), values(5)
    close([clipped(x, 2.0), clipped(x, -2.0)], [2 * x, 0 * x])
    head = ricci.op(lambda x, n, y: over("scale", n)(x, 1.0, y, n), lambda x, n: (n, x.dtype))
    close(jax.jit(head, static_argnums=1)(x, 2), x[:2])
    with pytest.raises(ricci.ArgumentError, match="static_argnums"):
        jax.jit(head)(x, 2)


def test_an_array_without_axes_stays_an_array_where_the_kernel_takes_a_pointer():
    add = ricci.op(lambda a, b, c: over("add", 1)(a, b, c, 1), same)
    close(jax.jit(add)(jnp.ones(1), 2.0), jnp.array([3.0]))


def test_scratch_zeroed_outputs_and_closed_over_arrays():
    constant, bias = jnp.full(1, 10.0), ricci.zeros(1, "float32")

    def launch(x, total, y):
        doubled = ricci.empty(x.shape, x.dtype)
        launch_scale(x, 2.0, doubled)
        over("total", x.size)(doubled, total, x.size)
        over("add", 1)(total, constant, y, 1)

    sums = jax.jit(ricci.op(launch, lambda x: [(1, x.dtype)] * 2, zeroed="total"))
    for n in (1, 2):
        close(sums(jnp.full(40, float(n))), (np.array([80.0 * n]), np.array([80.0 * n + 10])))
    shifted = jax.jit(ricci.op(lambda x, y: over("add", 1)(x, bias, y, 1), same))
    assert shifted(constant).item() == 10
    bias.fill(5)
    assert shifted(constant).item() == 15


def test_a_long_program_and_a_loop_get_each_calls_own_buffers():
    """On a GPU, XLA records so many calls in a graph."""

    def launch(x, total):
        launch_scale(x, 0.125, part := ricci.empty(x.shape, x.dtype))
        over("total", x.size)(part, total, x.size)

    mean = ricci.op(launch, lambda x: (1, x.dtype), zeroed="total")

    def program(mean, x):
        for _ in range(6):
            x = jnp.sin(x + mean(x))
        return jax.lax.fori_loop(0, 3, lambda _, x: x + mean(x), x)

    ours, inputs = jax.jit(lambda x: program(mean, x)), [jnp.asarray(values(8, seed=seed)) for seed in range(4)]
    for x, y in zip(inputs, list(map(ours, inputs)), strict=True):
        assert_allclose(y, program(lambda x: x.mean(), x), atol=1e-3)


def test_a_launch_that_reads_values_is_run_each_time():
    squared = jax.jit(ricci.op(lambda x, y: launch_scale(x, float(x.numpy().max()), y), same))
    assert [squared(jnp.full(1, n)).item() for n in (2.0, 3.0)] == [4, 9]


def test_only_a_ref_can_be_changed():
    bump = ricci.op(lambda x, a: over("bump", x.size)(x, a, x.size), lambda x, a: [], mutates="x")
    with pytest.raises(ricci.ArgumentError, match="read-only.*new_ref"):
        bump(start := jnp.zeros(3), 1.0)
    bump(ref := jax.new_ref(start), 1.0)
    jax.jit(lambda: bump(ref, 2.0))()
    close((ref[...], start), (np.full(3, 3), np.zeros(3)))


def test_an_output_that_jax_would_narrow_is_refused():
    with pytest.raises(ricci.ArgumentError, match="jax_enable_x64"):
        ricci.op(lambda x, y: y.fill(0), lambda x: (1, "float64"))(jnp.ones(1))


def test_a_fault_becomes_an_exception_and_the_next_call_works(device):
    if not device.is_reference:
        pytest.skip("a fault ends a process's use of a GPU")
    head = ricci.op(lambda x, n, y: over("scale", 32)(x, 1.0, y, n), same)
    with pytest.raises(Exception, match="CudaError.*scale"):
        jax.jit(lambda x: head(x, 5))(jnp.ones(4)).block_until_ready()
    close(jax.jit(lambda x: head(x, 4))(jnp.ones(4)), np.ones(4))


@pytest.mark.parametrize("backend", ["numpy", "ptx"])
def test_a_function_of_the_language(backend):
    program = ricci.lang.loads(NORM, backend=backend, tf32=False)
    norm, layer = ricci.op(program.norm), ricci.op(program.layer)

    def slopes(norm, layer):
        def loss(p, w, x, eps):
            return layer(p, norm(x, w, eps))[0].sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1, 3)))(
            {"w": values(8, 3), "b": values(3)}, values(8), values(5, 8), 0.5
        )

    with jax.default_matmul_precision("highest"):
        close(slopes(norm, layer), slopes(expected_norm, lambda p, x: [jnp.tanh(x @ p["w"] + p["b"])]))


def test_a_tuned_launch_is_tuned_while_jax_traces():
    runs = []

    @ricci.tune(block=[32, 64])
    def launch(x, y, *, block):
        runs.append(block)
        kernels()["cube_float32"].over(x.size, block)(x, y, x.size)

    cube, x = jax.jit(ricci.op(launch, same)), values(70)
    close(cube(x), x**3)
    runs.clear()
    close(cube(2 * x), 8 * x**3)
    assert runs == [] and "block=64" in launch.report()


def test_shard_map(device):
    script = """
import sys; sys.path.insert(0, "tests")
import jax, numpy as np
from jax.sharding import PartitionSpec as P
from support.operators import expected_norm, make_norm, values
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
def slopes(norm):
    whole = jax.shard_map(norm, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
    return jax.jit(jax.grad(lambda x, w: jax.numpy.sin(whole(x, w)).sum(), (0, 1)))(values(2 * mesh.size, 8), values(8))
for got, expected in zip(slopes(make_norm()), slopes(expected_norm)):
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)
"""
    on_cpu = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": 2, "RICCI_DEVICE": "cpu"}
    run_script(script, library=None, **(on_cpu if device.is_reference else {}))
