"""Ordering and lifetime beside PyTorch, CuPy and JAX, with work that is really pending.

Each test runs on a GPU, and on the simulator with stand-ins for the frameworks.
"""

import contextlib
import contextvars
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import schedules
from support.effort import eventually, turns
from support.frames import python_run_by
from support.standin import run_python

import ricci
from ricci._core.memory.export import host_memory
from ricci._core.memory.output_pool import OutputPool

LONG = 300_000_000  # ns


@pytest.mark.skipif("RICCI_TEST_SIMULATOR" in os.environ, reason="this is that run")
def test_all_of_these_on_the_simulator():
    result = run_python("-m", "pytest", "-q", __file__, RICCI_TEST_STANDIN=1, RICCI_TEST_SIMULATOR=1)
    assert result.returncode == 0 and " 1 skipped" in result.stdout, result.stdout[-6000:]


@pytest.fixture
def code(world):
    return schedules.Code().module


@pytest.fixture
def mix(code):
    """`out = 3 * a + b + 7 * out + 1`, after a pause."""
    return lambda a, b, out, ns=0, **options: code["mix"].configure(1, 1, **options)(a, b, out, ns)


def cell(value=0):
    return ricci.empty(1, "int32").fill(value)


def elsewhere(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.Context().run, function, *arguments).result()  # outside the caller's blocks


def test_random_programs_give_the_results_of_a_serial_run(world):
    if world.is_simulated:
        world.sim.progress = 0.1
    schedules.run_programs(world, range(int(os.environ.get("RICCI_TEST_PROGRAMS", turns(2000, 50)))))


@pytest.mark.parametrize("kind", ["torch", "cupy", "jax", "own"])
@pytest.mark.parametrize("stream", ["no", "current", "block", "another"])
def test_each_frameworks_arrays_take_a_compiled_path(world, code, kind, stream):
    a, own = cell(2) if kind == "own" else world.new(kind, 2), ricci.Stream()
    out = cell() if kind in ("jax", "own") else world.new(kind, 0)
    if kind == "jax":
        a.block_until_ready()
    chosen = {"current": world.torch_stream(), "another": world.torch_stream(1)}.get(stream)
    launcher = code["mix"].configure(1, 1, stream=chosen)
    with own if stream == "block" else contextlib.nullcontext():
        assert python_run_by(lambda: launcher(a, a, out, 0)) == []
        explanation = launcher.explain(a, a, out, 0)
    is_one_stream = kind == "own" or stream == "no" or (stream == "current" and kind != "jax")
    assert (explanation.fast, explanation.path) == (True, "direct" if is_one_stream else "ordered")
    if stream != "no":
        assert explanation.stream == (own.handle if stream == "block" else chosen.cuda_stream)
    assert ricci.array(out).numpy()[0] == 9 + 7 * (9 + 7 * 9)


@pytest.mark.parametrize("kind", ["torch", "cupy", "jax"])
def test_a_quick_route_waits_for_its_frameworks_pending_work(world, code, mix, kind):
    if kind != "jax":
        world.make_current(kind, world.torch_stream(0) if kind == "torch" else world.cupy_stream("non-blocking"))
    a, out = world.new(kind, 1), cell() if kind == "jax" else world.new(kind, 0)
    for _ in range(2):
        mix(a, a, out)
        ricci.synchronize()
    a = world.update(kind, a, True)
    explanation = code["mix"][1, 1].explain(a, a, out, 0)
    mix(a, a, out)
    assert ricci.array(out).numpy()[0] == 13 + 7 * (5 + 7 * 5)
    if kind != "jax":
        assert explanation.path == "direct"
    elif world.is_simulated:  # where it certainly was not ready
        assert "is not ready" in explanation.reason


@pytest.mark.parametrize("how", ["resize", "replace"])
def test_a_tensor_may_lose_its_storage_under_a_launch_on_a_side_stream(world, mix, how):
    side, a, out = world.torch_stream(1), world.new("torch", 2), world.new("torch", 0)
    for _ in range(2):  # after which the launch takes its fast path
        mix(out, out, out, stream=side)
    storage = weakref.ref(a.untyped_storage())
    mix(a, a, out, 30_000_000, stream=side)
    world.take_storage("torch", a, how)
    assert storage() is not None
    others = [world.new("torch", -1) for _ in range(4)]
    assert ricci.array(out).numpy()[0] == 9 + 7 * 12 and others


def test_a_jax_array_that_is_gone_is_refused(world, code):
    a, out, batch = world.new("jax", 1).block_until_ready(), cell(), ricci.Batch()
    for _ in range(2):
        code["mix"][1, 1](a, a, out, 0)
    batch.add(code["mix"][1, 1], a, a, out, 0)
    graph = batch.graph()
    world.update("jax", a, False)
    for call in (graph.launch, lambda: code["mix"][1, 1](a, a, out, 0)):
        with pytest.raises(ricci.ArgumentError, match="deleted or donated"):
            call()


def test_a_pinned_tensor_may_be_dropped_during_cupys_capture(world, mix):
    pinned, out = world.new("pinned tensor", 2), cell()
    mix(pinned, pinned, out)
    ricci.synchronize()
    storage = weakref.ref(pinned.untyped_storage())
    with world.capture("cupy", []):
        del pinned
        assert storage() is not None
    assert eventually(lambda: storage() is None)


def test_another_threads_blocks_leave_this_one_on_the_direct_path(world, code):
    launcher, x = code["mix"][1, 1], world.new("torch", 1)
    launcher(x, x, x, 0)
    with ricci.Stream(), ricci.device("cpu"), ricci.capture():
        assert elsewhere(lambda: (ricci.synchronize(), launcher.explain(x, x, x, 0).path)[1]) == "direct"


@pytest.mark.parametrize("kind", ["default", "torch", "cupy", "jax", "own"])
def test_one_stream_needs_no_event(world, mix, kind):
    if not world.is_simulated:
        pytest.skip("counts the simulator's calls")
    if kind == "torch":
        world.make_current(kind, world.torch_stream(0))
    elif kind == "cupy":
        world.make_current(kind, world.cupy_stream("non-blocking"))
    options = {"stream": ricci.Stream()} if kind == "own" else {}
    x, out = cell() if kind in ("default", "own") else world.new(kind, 1), cell()
    mix(x, x, out, **options)
    before = world.sim.records
    for replay in (False, True):
        mix(x, x, out, replay=replay, **options)
    assert world.sim.records == before


DROPPED = {
    "array": lambda world: cell(),
    "pinned": lambda world: ricci.pinned(1 << 24, "int32"),
    "export": lambda world: world.alias("torch", ricci.empty(1 << 24, "int32")),
    "tensor": lambda world: world.new("torch", 0),
}


@pytest.mark.parametrize("make", DROPPED.values(), ids=DROPPED)
def test_neither_dropping_nor_the_next_allocation_waits(world, mix, make):
    stream, code, arrays = ricci.Stream(), schedules.Code(), [make(world)]
    cell()
    code.module["peek"].configure(1, 1, stream=stream)(arrays[0], LONG)
    del code
    arrays.clear()
    cell()
    assert world.is_pending(stream.handle)


def test_a_long_kernel_keeps_only_its_own_arrays_alive(world, mix):
    slow, quick, out = ricci.Stream(), ricci.Stream(), cell()
    arrays = [world.new("cupy", 1) for _ in range(2)]
    watches = [weakref.ref(each.storage if world.is_simulated else each) for each in arrays]
    mix(arrays[0], arrays[0], out, LONG, stream=slow)
    mix(arrays[1], arrays[1], arrays[1], stream=quick)
    arrays.clear()
    quick.synchronize()
    assert ([each() is None for each in watches], world.is_pending(slow.handle)) == ([False, True], True)
    assert out.numpy()[0] == 5 and watches[0]() is None


def test_chosen_streams_overlap_with_the_frameworks_own(world, mix):
    shared, first, second = (world.new("torch", 1) for _ in range(3))
    stream = ricci.Stream()
    mix(shared, shared, first, LONG, stream=stream)
    mix(shared, shared, second)
    assert (world.read("torch", second), world.is_pending(stream.handle)) == (12, True)


def test_each_threads_default_stream_is_its_own(world, mix):
    one, out = cell(1), cell()
    elsewhere(lambda: mix(one, one, out, LONG, stream=2))
    side = ricci.Stream()
    mix(one, one, out, stream=2)
    mix(one, one, out, stream=side)
    assert out.numpy()[0] == 285


def test_a_reused_handle_is_another_stream(world, mix):
    one, out = cell(1), cell()
    for ns in (LONG, 0):
        handle = world.new_handle()
        mix(one, one, out, ns, stream=handle)
        world.destroy_handle(handle)
    assert out.numpy()[0] == 40


def test_another_thread_reads_what_was_queued_before_a_capture_on_the_same_stream(world, mix):
    world.make_current("cupy", stream := world.cupy_stream("non-blocking"))
    one, out = cell(1), cell()
    mix(one, one, out, LONG, stream=stream)
    with world.capture("cupy", graphs := []):
        mix(one, one, cell())
        assert elsewhere(out.numpy)[0] == 5
    graphs[0].replay()


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_copy_to_the_host_is_refused_in_a_capture_and_does_not_ruin_it(world, mix, framework):
    one, out, stream = cell(1), cell(), ricci.Stream()
    with world.capture(framework, graphs := []), stream:
        for copy in (one.numpy, lambda: ricci.array([1])):
            with pytest.raises(ricci.ArgumentError, match="cannot be captured"):
                copy()
        mix(one, one, out)
    graphs[0].replay()
    assert out.numpy()[0] == 5


@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_a_graph_keeps_what_it_uses_for_exactly_as_long_as_it_lives(world, framework):
    code, out, theirs = schedules.Code(), cell(), world.new("cupy", 2)
    arrays = [cell(1), ricci.pinned(1, "int32").fill(4), code.module.symbol("total", "int32")]
    watches = [weakref.ref(theirs.storage if world.is_simulated else theirs)]
    watches += [weakref.ref(host_memory(each)[1]) for each in arrays]
    with world.capture(framework, graphs := []):
        code.module["mix"][1, 1](arrays[0], theirs, arrays[2], 0)
        code.module["mix"][1, 1](arrays[2], np.asarray(arrays[1]), out, 0)
    del code, arrays, theirs
    for expected in (23, 23 * 7 + 3 * 48 + 5):
        gc.collect()
        ricci.synchronize()
        spoilers = [cell(-1), world.new("cupy", -1), ricci.pinned(1, "int32").fill(-1), schedules.Code()]
        graphs[0].replay()
        assert out.numpy()[0] == expected and None not in [each() for each in watches] and spoilers
    graphs.clear()
    assert eventually(lambda: all(each() is None for each in watches))


@pytest.mark.parametrize("how", ["replace", "resize"])
def test_a_result_in_a_donated_tensor_outlives_a_move_and_is_refused_after_a_resize(world, code, mix, how):
    tensor, out, batch = world.new("torch", 1), cell(), ricci.Batch()
    result = OutputPool(ricci.device(), ricci.Array, []).reuse_donated(tensor, np.dtype("int32"), out)
    batch.add(code["mix"][1, 1], result, result, out, 0)
    graph = batch.graph()
    calls = [lambda: mix(result, result, out), graph.launch]
    for call in calls:
        call()
    world.take_storage("torch", tensor, how)
    if how == "replace":
        for call in calls:
            call()
    else:
        for call in (*calls, result.numpy, result.__dlpack__, lambda: result[:1].fill(0)):
            with pytest.raises(ricci.ArgumentError, match="donated tensor, whose storage has been freed or resized"):
                call()
    assert out.numpy()[0] == (2000 if how == "replace" else 40)


def test_a_kernel_never_writes_a_jax_array(world, code, mix):
    x, out, batch = world.new("jax", 1), cell(), ricci.Batch()
    for call in (lambda: mix(out, out, x), lambda: batch.add(code["mix"][1, 1], out, out, x, 0)):
        with pytest.raises(ricci.ArgumentError, match="argument 3 .*JAX array is read-only"):
            call()
    batch.add(code["mix"][1, 1], x, x, out, 0)
    graph = batch.graph()
    with pytest.raises(ricci.ArgumentError, match="read-only"):
        graph.replace(out, world.new("jax", 2))
    graph.launch()
    assert (world.read("jax", x), out.numpy()[0]) == (1, 5)


@pytest.mark.parametrize("way", ["plain", "replay", "batch", "graph", "chosen"])
def test_only_a_written_tensor_gets_a_new_version(world, code, way):
    x, out, batch = world.new("torch", 1), world.new("torch", 0), ricci.Batch()
    launcher = code["mix"].configure(1, 1, replay=way == "replay", stream=ricci.Stream() if way == "chosen" else None)
    for _ in range(3):
        before = x._version, out._version
        if way in ("batch", "graph"):
            batch.add(launcher, out, out, cell(), 0)
            batch.add(launcher, x, x, out, 0)
            batch.submit() if way == "batch" else batch.graph().launch()
        else:
            launcher(x, x, out, 0)
        assert x._version == before[0] and out._version > before[1]


@pytest.mark.parametrize("way", ["plain", "replay", "batch"])
@pytest.mark.parametrize("by_stream", [False, True])
def test_green_contexts_are_ordered_and_get_no_cached_graph(world, code, way, by_stream):
    one, out, batch = cell(1), cell(), ricci.Batch()
    code["mix"][1, 1](one, one, out, LONG // 3)
    with world.green_context() as handle:
        launcher = code["mix"].configure(1, 1, replay=way == "replay", stream=handle if by_stream else None)
        for _ in range(3):
            launcher(one, one, out, LONG // 10) if way != "batch" else batch.add(launcher, one, one, out, LONG // 10)
            batch.submit()
        assert elsewhere(out.numpy)[0] == 2000
        if world.is_simulated:
            assert [(kind, stream.context) for kind, stream in world.sim.launches[-3:]] == [("kernel", 9)] * 3
