"""The Adam template, against PyTorch's optimizers."""

import numpy as np
import pytest
from support import toolkit
from support.guarded import FLOATS, Guarded, assert_same, random
from support.standin import run_python

import ricci
from ricci import templates
from ricci.dtypes import to_numpy

REPEATS = "repeat that step's bias correction. Pass an array"


@pytest.mark.parametrize(("dtype", "tolerance"), list(zip(FLOATS, (1e-3, 8e-3, 2e-6, 1e-13), strict=True)))
@pytest.mark.parametrize(("decay", "decoupled"), [(0, False), (0.3, False), (0.3, True)])
@pytest.mark.parametrize(("n", "offsets"), [(5003, (1, 1, 1, 1)), (1031, (0, 1, 0, 0))], ids=["aligned", "not"])
def test_adam_follows_torch(device, torch, dtype, tolerance, decay, decoupled, n, offsets):
    options = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-2, "weight_decay": decay}
    zeros = np.zeros(n, to_numpy("float32" if dtype == "float16" else dtype))
    param, grad, mean, square = map(Guarded, (*random(dtype, (2, n)), zeros, zeros), offsets)
    expected = torch.from_numpy(param.read().astype("float64"))
    optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)([expected], **options)
    for step in range(1, 5):
        grad.array.copy_from(random(dtype, n, step))
        expected.grad = torch.from_numpy(grad.read().astype("float64"))
        optimizer.step()
        templates.adam(dtype)(param.array, grad.array, mean.array, square.array, step, decoupled=decoupled, **options)
        state = optimizer.state[expected]
        for ours, theirs in ((param, expected), (mean, state["exp_avg"]), (square, state["exp_avg_sq"])):
            actual = ours.read().astype("float64")
            np.testing.assert_allclose(actual, theirs.numpy(), rtol=tolerance, atol=tolerance / 4)
            theirs.copy_(torch.from_numpy(actual))  # so that only one step's rounding is compared


def test_adam_has_torchs_defaults(device, torch):
    hosts = random("float64", (2, 100)) * 1e-7
    param, grad, expected = ricci.array(hosts[0]), ricci.array(hosts[1]), torch.tensor(hosts[0])
    moments, optimizer = ricci.zeros((2, 100), "float64"), torch.optim.Adam([expected])
    for step in (1, 2):
        expected.grad = torch.tensor(hosts[1]) * step
        optimizer.step()
        templates.adam("float64")(param, grad.copy_from(hosts[1] * step), moments[0], moments[1], step)
    np.testing.assert_allclose(param.numpy(), expected.numpy(), rtol=1e-12)


def fresh(dtype="float32", moments="float32", n=8):
    """A weight of 1, its gradient, and the moments."""
    return ricci.empty(n, dtype).fill(1), ricci.empty(n, dtype).fill(1e-3), *(ricci.zeros(n, moments) for _ in "mv")


@pytest.mark.parametrize("dtype", FLOATS)
def test_float32_moments_keep_small_gradients_for_any_weights(device, torch, dtype):
    param, grad, mean, square = fresh(dtype, n=37)
    expected = torch.ones(37, dtype=torch.float64)
    optimizer = torch.optim.Adam([expected], lr=0.02)
    for step in range(1, 11):  # a row of an embedding that is used once
        expected.grad = torch.from_numpy(grad.numpy().astype("float64"))
        optimizer.step()
        templates.adam(dtype)(param, grad, mean, square, step, lr=0.02)
        grad.fill(0)
        expected.copy_(torch.from_numpy(expected.numpy().astype(to_numpy(dtype)).astype("float64")))
    np.testing.assert_allclose(square.numpy(), optimizer.state[expected]["exp_avg_sq"], rtol=1e-5)
    np.testing.assert_allclose(param.numpy().astype("float64"), expected, rtol=1e-6)


@pytest.mark.parametrize("on_device", [False, True])
def test_bfloat16_moments_follow_a_slow_decay(device, on_device):
    param, grad, mean, square = fresh("bfloat16", "bfloat16", 9)
    values = np.array([1, -1, 3, 1e-3, 700, -0.02, 5e-9, np.nan, 0], param.dtype)
    grad.copy_from(values)
    counter, expected = ricci.zeros(1, "int32"), values.astype("float64")
    for step in range(1, 3001):
        given = counter.fill(step) if on_device else step
        templates.adam("bfloat16")(param, grad, mean, square, given, betas=(0.99, 0.999))
        if step == 2000:
            np.testing.assert_allclose(mean.numpy().astype("float64"), expected, rtol=0.01)
            grad.fill(0)
    # Rounded to the nearest, it would have stopped at a quarter of the square, and stayed there.
    share = (1 - 0.999**2000) * 0.999**1000
    np.testing.assert_allclose(square.numpy().astype("float64"), share * expected**2, rtol=0.05)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_float16_moments_are_refused(device, dtype):
    arrays = fresh(dtype, "float16")
    with pytest.raises(ricci.ArgumentError, match="Make both moments float32"):
        templates.adam(dtype)(*arrays, 1)
    assert arrays[0].numpy().tolist() == [1] * 8


@pytest.mark.parametrize(
    ("dtype", "counter", "rate", "tolerance"),
    [("float32", "int32", "float32", 2e-6), ("float32", "float32", None, 2e-6), ("float64", "int64", "float64", 1e-13)],
)
@pytest.mark.parametrize("decoupled", [False, True])
def test_a_graph_counts_its_own_steps(device, torch, dtype, counter, rate, tolerance, decoupled):
    options = {"betas": (0.8, 0.999), "weight_decay": 0.1}
    expected = torch.from_numpy(random(dtype, 203).astype("float64"))
    optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)([expected], lr=0.25, **options)
    param, grad, mean, square = fresh(dtype, dtype, 203)
    param.copy_from(random(dtype, 203))
    step, one, lr = ricci.zeros((), counter), ricci.empty((), counter).fill(1), ricci.zeros(1, rate) if rate else 0.25
    batch = ricci.Batch()
    batch.add(*templates.vector_add(counter).bind(step, one, step))
    batch.add(*templates.adam(dtype).bind(param, grad, mean, square, step, lr=lr, decoupled=decoupled, **options))
    graph = batch.graph()
    for turn in range(8):
        if rate:
            lr.fill(0.5**turn)
            optimizer.param_groups[0]["lr"] = 0.5**turn
        grad.copy_from(random(dtype, 203, turn + 1))
        expected.grad = torch.from_numpy(grad.numpy().astype("float64"))
        optimizer.step()
        graph.launch()
    np.testing.assert_allclose(param.numpy(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("step", [1, 2, 999, 12_345, 2**24 + 1, 2**40])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0, 0), (0.99, 1 - 1e-7)], ids=str)
def test_the_kernels_bias_correction_is_exact_at_any_step(device, step, betas):
    param, grad, mean, square = fresh()
    templates.adam()(param.fill(0), grad.fill(1), mean, square, ricci.array(np.array(step)), lr=1, betas=betas, eps=0)
    first, second = ((1 - beta) / (1 - beta**step) for beta in betas)
    np.testing.assert_allclose(param.numpy(), -first / second**0.5, rtol=1e-6)


@pytest.mark.parametrize(("step", "lr"), [(0, 0.1), (-3, 0.1), (1.5, 0.1), (np.nan, 0.1), (1, -0.1), (1, np.nan)])
def test_a_wrong_step_or_rate_on_the_device_changes_nothing_and_is_raised(device, step, lr):
    arrays = fresh()
    templates.adam()(*arrays, ricci.array(np.float32(step)), lr=ricci.array(np.float32(lr)))
    assert (arrays[0].numpy() == 1).all() and not arrays[2].numpy().any()
    with pytest.raises(
        ricci.ArgumentError, match=f"changed nothing, because its array `{'lr' if step == 1 else 'step'}`"
    ):
        templates.adam()(*arrays, ricci.array(np.int32(1)))
    templates.adam()(*([each] for each in arrays), ricci.array(np.int32(0)))
    with pytest.raises(ricci.ArgumentError, match="`step` held no whole number"):
        ricci.synchronize()


def test_a_wrong_step_that_was_never_raised_fails_the_process():
    script = "import ricci; ricci.templates.adam()(*(ricci.zeros(1, 'float32') for _ in range(5)))"
    result = run_python("-c", script, RICCI_DEVICE="cpu")
    assert result.returncode == 1 and "was never raised. adam: an earlier call changed nothing" in result.stderr


@pytest.mark.parametrize("rate_is_array", [False, True])
def test_a_number_as_the_step_is_refused_in_a_graph_but_not_in_a_batch(device, rate_is_array):
    arrays, batch = fresh(), ricci.Batch()
    batch.add(*templates.adam().bind(*arrays, 1, lr=ricci.array(np.float32(0.5)) if rate_is_array else 0.5))
    with pytest.raises(ricci.ArgumentError, match=REPEATS):
        batch.graph()
    assert_same(arrays[0].numpy(), np.ones(8, "float32"))
    batch.submit()
    np.testing.assert_allclose(arrays[0].numpy(), 0.5, rtol=1e-4)


def test_a_number_as_the_step_is_refused_in_a_capture(standin):
    with ricci.device(0), ricci.Stream() as stream:
        arrays, step, batch = fresh(), ricci.zeros(1, "int32"), ricci.Batch()
        launcher, *args = templates.adam().bind(*arrays, 1)
        launcher(*args)
        batch.add(launcher, *args)
        templates.adam()(*arrays, step)
        standin.allowed += 5  # two templates, which stay loaded, and the word that they report to
        standin.log()
        standin.set(capturing=stream.handle)
        for call in (lambda: templates.adam()(*arrays, 1), lambda: launcher(*args), batch.submit):
            with pytest.raises(ricci.ArgumentError, match=REPEATS):
                call()
        assert not standin.log("launch")
        templates.adam()(*arrays, step)
        standin.set(capturing=0)
        assert len(standin.log("launch")) == 1


@pytest.mark.gpu
def test_pytorchs_graphs_take_a_step_on_the_device_and_no_other(torch):
    param, grad, mean, square = (torch.full((8,), value, device="cuda") for value in (1.0, 0.5, 0.0, 0.0))
    step, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step += 1
        with pytest.raises(ricci.ArgumentError, match=REPEATS):
            templates.adam()(param, grad, mean, square, 1)
        templates.adam()(param, grad, mean, square, step, lr=0.1)
    for _ in range(5):
        graph.replay()
    np.testing.assert_allclose(param.cpu(), 0.5, rtol=1e-5)  # A constant gradient moves a weight by lr at each step.


@pytest.mark.parametrize("dtype", FLOATS)
def test_ptxas_assembles_the_forms_that_read_the_step(reference, dtype):
    for counter, rate in (("uint64", "bfloat16"), ("float32", "float64"), ("float64", "float16"), ("int32", None)):
        lr = ricci.zeros(1, rate) if rate else 0.1
        launcher, *_ = templates.adam(dtype).bind(
            *fresh(dtype, "float32" if dtype == "float16" else dtype), ricci.zeros(1, counter), lr=lr
        )
        assert toolkit.ptxas(launcher.kernel._source.image.data.decode(), "sm_90").startswith(b"\x7fELF")
