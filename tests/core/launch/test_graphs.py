"""Replay, batches and frozen graphs: what reaches the driver, and what they refuse."""

import contextlib
import contextvars
import gc
import threading
import weakref

import numpy as np
import pytest
from support.echo import address, echo_ptx, writer_ptx
from support.foreign import DLPackArray, ExchangeArray, InterfaceArray
from support.kernels import from_ptx
from support.standin import run_script

import ricci


@pytest.fixture
def kernel(standin):
    made = ricci.load(writer_ptx(["u64", "u32"])).kernel("echo", "f32* x, i32 n")
    made[1, 1](None, 0)  # so that later calls try the fast path
    standin.expect([8, 4])
    standin.log()
    yield made
    made._source.close()
    ExchangeArray.current_stream = 0


def floats(count=4):
    return ricci.zeros(count, "float32")


def calls(standin):
    return [each["call"] for each in standin.log("instantiate", "update", "graph", "launch")]


def numbers(standin):
    return [int.from_bytes(bytes.fromhex(each["parameters"][1]), "little") for each in standin.log("launch")]


def submitted(kernel, values, **options):
    batch = ricci.Batch()
    for value in values:
        batch.add(kernel[1, 1], floats() if value is None else None, value or 0)
    batch.submit(**options)


def test_replay_keeps_a_graph_for_each_stream_and_updates_it_when_needed(standin, kernel):
    x, stream = floats(), ricci.Stream()
    kernel.configure(1, 1, replay=True)(x, 1)
    assert calls(standin) == ["instantiate", "graph", "launch"]
    kernel.configure(1, 1, replay=True)(x, 1)
    assert calls(standin) == ["graph", "launch"]
    launcher = kernel.configure(7, 2, replay=True)
    launcher.repeat(2, x, 1)
    assert calls(standin) == ["update", *["graph", "launch"] * 2]
    with stream:
        launcher(x, 2)
    launcher(x, 3)
    launches = standin.log("instantiate", "launch")
    assert [each.get("stream") for each in launches] == [None, stream.handle, 0]
    assert (launches[-1]["grid"], launches[-1]["parameters"]) == ([7, 1, 1], [address(x.ptr).hex(), "03000000"])


def test_options_go_into_the_node_or_make_the_launch_plain(standin, kernel):
    kernel.configure(4, 1, cluster=2, cooperative=True, replay=True)(None, 0)
    assert standin.log("launch")[0]["attributes"].keys() == {"2", "4"}
    kernel.configure(4, 1, pdl=True, replay=True)(None, 0)
    assert calls(standin) == ["launch"]


def test_a_dependent_launch_has_a_programmatic_edge_and_a_graph_of_its_own(standin, kernel):
    for pdl in (True, False):
        for _ in range(2):
            with ricci.Batch() as batch:
                for _ in range(3):
                    batch.add(kernel.configure(1, 1, pdl=pdl), None, 1)
        *edges, last = standin.log("programmatic", "instantiate")
        assert last["call"] == "instantiate"
        assert [(each["after"], each["node"]) for each in edges] == ([(0, 1), (1, 2)] if pdl else [])


def test_everything_launches_plainly_during_a_capture(standin, kernel):
    stream, batch = ricci.Stream(), ricci.Batch()
    batch.add(kernel[1, 1], None, 1)
    graph = batch.graph()
    standin.log()
    standin.set(capturing=stream.handle)
    with stream:
        kernel.configure(1, 1, replay=True)(None, 1)
        for _ in range(3):
            submitted(kernel, [1])
        graph.launch()
    standin.set(capturing=0)  # a stream that is dropped during its capture would be kept
    assert calls(standin) == ["launch"] * 5


def test_a_sequence_gets_a_graph_on_second_sight_and_only_changed_nodes_are_updated(standin, kernel):
    submitted(kernel, [1, 2, 3])
    assert calls(standin) == ["launch"] * 3
    submitted(kernel, [1, 2, 3])
    assert calls(standin) == ["instantiate", "graph", *["launch"] * 3]
    submitted(kernel, [1, 9, 3])
    log = standin.log("instantiate", "update", "launch")
    assert [each["node"] for each in log if each["call"] != "launch"] == [1]
    assert [each["parameters"][1][:2] for each in log[1:]] == ["01", "09", "03"]


def test_the_cache_is_bounded_and_does_not_thrash(standin, kernel):
    before, launchers = standin.settle(), (kernel[1, 1], kernel.configure(1, 1, cooperative=True))
    for _ in range(6):
        for pattern in range(300):
            with ricci.Batch() as batch:
                for bit in range(9):
                    batch.add(launchers[pattern >> bit & 1], None, 0)
        made = len(standin.log("instantiate"))
    assert made == 0
    assert before + 100 < standin.live <= before + 2 * 256


def test_closing_a_module_drops_its_graphs(standin):
    before, module = standin.settle(), ricci.load(echo_ptx([]))
    launcher = module["echo"].configure(1, 1, replay=True)
    launcher()
    module.close()
    ricci.synchronize()
    assert standin.live == before
    with pytest.raises(ricci.ArgumentError, match="closed"):
        launcher()


@pytest.mark.parametrize("failing", ["cuGraphCreate", "cuGraphInstantiateWithFlags", "cuGraphExecKernelNodeSetParams"])
def test_a_driver_that_cannot_make_or_update_a_graph_gets_plain_launches(standin, kernel, failing):
    standin.fail(failing, 2)
    for value in range(1, 5):
        kernel.configure(1, 1, replay=True)(None, value)
        submitted(kernel, [value, value])
    assert numbers(standin) == [value for value in range(1, 5) for _ in range(3)]


def test_a_batch_defers_only_its_own_launches(standin, kernel):
    with ricci.Batch() as batch:
        batch.add(kernel[1, 1], None, 1)
        batch.add(kernel[0, 1], None, 5)
        kernel[1, 1](None, 2)
        assert (len(batch), repr(batch)) == (1, "<ricci.Batch of 1 launch on GPU 0 (Stand-in)>")
    batch.submit()
    assert numbers(standin) == [2, 1]
    with pytest.raises(KeyError), batch:
        batch.add(kernel[1, 1], None, 3)
        raise KeyError
    batch.submit()
    assert numbers(standin) == []


def test_a_refused_launch_leaves_the_queue_as_it_was(standin, kernel):
    batch = ricci.Batch()
    batch.add(kernel[1, 1], floats(), 1)
    with ricci.device(1):
        elsewhere, stream = floats(), ricci.Stream()
    for arguments, message in (
        ((kernel[1, 1], floats(), 1.5), "expected an integer"),
        ((kernel[1, 1], floats()), "takes 2 arguments"),
        ((kernel[1, 1], np.zeros(4, "float32"), 2), "not pinned"),
        ((kernel[1, 1], elsewhere, 2), "would run on GPU 1 .* this batch is on GPU 0"),
        ((kernel.configure(1, 1, shared=1 << 20), floats(), 2), "too much"),
        ((kernel, floats(), 2), r"batch.add\(kernel\[grid, block\]"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            batch.add(*arguments)
    with pytest.raises(ricci.ArgumentError, match="stream is on GPU 1"):
        batch.submit(stream)
    batch.add(kernel[1, 1], floats(), 3)
    batch.submit()
    assert numbers(standin) == [1, 3]


def test_a_batch_takes_its_launchers_stream_and_refuses_a_second(standin, kernel):
    first, second, batch = ricci.Stream(), ricci.Stream(), ricci.Batch()
    batch.add(kernel[1, 1], None, 1)
    batch.add(kernel.configure(1, 1, stream=first), None, 2)
    for contradict in (lambda: batch.add(kernel.configure(1, 1, stream=second), None, 3), lambda: batch.submit(second)):
        with pytest.raises(ricci.ArgumentError, match="one stream"):
            contradict()
    batch.submit()
    assert standin.order() == [("launch", first.handle)] * 2


@pytest.mark.parametrize("frozen", [False, True])
def test_work_is_ordered_when_it_is_submitted(standin, kernel, frozen):
    own, tensor, batch, other = floats(), ExchangeArray(floats()), ricci.Batch(), ricci.Stream()
    batch.add(kernel[1, 1], own, 1)
    batch.add(kernel[1, 1], tensor, 2)
    run = batch.graph().launch if frozen else batch.submit
    with other:
        own.fill(1)
    ExchangeArray.current_stream = 50
    standin.log()
    run()
    assert standin.order() == [("wait", 50, other.handle), ("launch", 50), ("launch", 50)]


@pytest.mark.parametrize("wrap", [lambda x: x, ExchangeArray, InterfaceArray, DLPackArray])
def test_arrays_live_until_submission(standin, kernel, wrap):
    backing, batch = floats(), ricci.Batch()
    array, pointer = wrap(backing), backing.ptr
    batch.add(kernel[1, 1], array, 1)
    if array is backing:
        backing.close()
    del array, backing
    gc.collect()
    ricci.synchronize()
    assert pointer not in [each["address"] for each in standin.log("free")]
    batch.submit()
    ricci.synchronize()
    ricci.synchronize()
    assert pointer in [each["address"] for each in standin.log("free")]


def test_a_tensor_that_moves_before_submission_is_refused(standin, kernel):
    tensor, batch = ExchangeArray(floats()), ricci.Batch()
    batch.add(kernel[1, 1], tensor, 1)
    tensor.tensor.data += 4
    for use in (batch.submit, batch.graph):
        with pytest.raises(ricci.ArgumentError, match="argument 1 .* has moved in memory"):
            use()
    assert (len(batch), calls(standin)) == (1, [])


def test_each_use_of_a_shared_tensor_is_checked_at_submission(standin, kernel):
    tensors, batch = [ExchangeArray(floats()) for _ in range(200)], ricci.Batch()
    kernel[1, 1](tensors[0], 0)
    for tensor in tensors * 2:
        batch.add(kernel[1, 1], tensor, 1)
    tensors[150].tensor.data += 4
    batch.add(kernel[1, 1], tensors[150], 1)
    tensors[150].tensor.data -= 4  # right for its first two uses, and wrong for the last
    with pytest.raises(ricci.ArgumentError, match="has moved in memory"):
        batch.submit()


def test_a_graph_keeps_its_arrays_and_module_until_it_is_closed(standin):
    before, array, batch = standin.settle(), ExchangeArray(floats()), ricci.Batch()
    with ricci.load(echo_ptx(["u64"])) as module:
        batch.add(module["echo"][1, 1], array)
        graph, alive = batch.graph(), weakref.ref(array)
    del array, module
    ricci.synchronize()
    graph.launch()
    assert (len(batch), len(graph), calls(standin)[-2:]) == (0, 1, ["graph", "launch"])
    graph.close()
    assert (alive(), standin.settle()) == (None, before)
    with pytest.raises(ricci.ArgumentError, match="closed"):
        graph.launch()


def test_replace_reaches_maps_packs_strided_views_and_cluster_launches(standin):
    module = ricci.load(echo_ptx(["u64", "b8[128]", "b8[16]"]))
    old, new, bystander, batch = floats(64), floats(64), floats(), ricci.Batch()

    def arguments(x):
        return ricci.strided(x), ricci.TensorMap(x, (4,)), ricci.pack("f32*, f32*", bystander, x)

    standin.expect([8, 128, 16])
    batch.add(module["echo"].configure(2, 1, cluster=2), *arguments(old))
    graph = batch.graph()
    graph.replace(old[:], new)
    graph.launch()
    (launch,) = standin.log("launch")
    assert launch["parameters"] == [address(new.ptr).hex(), *(bytes(each).hex() for each in arguments(new)[1:])]
    assert launch["attributes"] == {"4": [2, 1, 1]}
    graph.launch()
    assert calls(standin) == ["graph", "launch"]


def test_what_replace_refuses_changes_nothing(standin, kernel):
    whole, other, raw, batch = floats(8), floats(8), floats(8), ricci.Batch()
    for value in (whole, whole[4:], other, raw, raw.ptr + 4):
        batch.add(kernel[1, 1], value, 0)
    graph = batch.graph()
    with ricci.device(1):
        elsewhere = floats(8)
    for old, new, message in (
        (other, floats(4), r"float32 \(8,\), but the new one is float32 \(4,\)"),
        (other, ricci.zeros(8, "int32"), "the new one is int32"),
        (other, ExchangeArray(floats(16), (8,), (2,)), "not C-contiguous"),
        (other, elsewhere, "is on GPU 1"),
        (other, np.zeros(8, "float32"), "not pinned"),
        (other, 5, "two arrays"),
        (floats(8), other, "not used in this graph"),
        (other, raw, "the new array overlaps echo, argument 1"),
        (whole[4:], floats(4), "argument 1 .* overlaps the old array"),
        (raw, floats(8), "the raw address in echo, argument 1 .* overlaps"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            graph.replace(old, new)
    standin.log()
    graph.launch()
    assert [each["parameters"][0] for each in standin.log("launch")][:3] == [
        address(each.ptr).hex() for each in (whole, whole[4:], other)
    ]


def test_ricci_sync_makes_a_batch_wait_for_each_launch():
    script = (
        "import ctypes, os, ricci; x = ricci.zeros(4, 'float32'); batch = ricci.Batch()\n"
        "for _ in range(3): batch.add(ricci.templates.vector_add().over(4), x, x, x, 4); batch.submit()\n"
        "take = ctypes.CDLL(os.environ['RICCI_LIBCUDA']).standin_take_log; take.restype = ctypes.c_char_p\n"
        "print(b'instantiate' in take())"
    )
    assert (run_script(script, RICCI_SYNC=1), run_script(script)) == ("False\n", "True\n")


def test_a_batch_is_not_shared_between_threads_while_one_adds(standin, kernel):
    batch, errors = ricci.Batch(), []

    def interfere():
        with pytest.raises(ricci.ArgumentError, match="is using this Batch"):
            batch.submit()
        errors.append("refused")

    class Slow:
        def __index__(self):
            thread = threading.Thread(target=interfere)
            thread.start()
            thread.join()
            return 1

    batch.add(kernel[1, 1], None, Slow())
    assert (len(errors), len(batch)) == (1, 1)
    batch.close()


def test_threads_that_share_a_batch_run_each_launch_once(device):
    batch, out, added = ricci.Batch(), floats(1), []
    count = from_ptx("red.global.add.f32 [%d0], 1.0;")[1, 1]

    def work():
        for _ in range(300):
            with contextlib.suppress(ricci.ArgumentError):
                batch.add(count, out)
                added.append(1)
                batch.submit()

    threads = [threading.Thread(target=contextvars.copy_context().run, args=[work]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    batch.submit()
    assert out.numpy()[0] == len(added) > 0


def test_replace_reads_no_other_array(standin, kernel):
    reads = []

    class Watched(InterfaceArray):
        def __getattribute__(self, name):
            reads.append(name)
            return super().__getattribute__(name)

    old, batch = floats(), ricci.Batch()
    for value in (old, Watched(floats())):
        batch.add(kernel[1, 1], value, 0)
    graph = batch.graph()
    reads.clear()
    graph.replace(old, floats())
    assert not reads


def test_random_replacements_leave_each_launch_with_its_latest_array(standin, kernel):
    random, pool, batch = np.random.default_rng(0), [floats() for _ in range(12)], ricci.Batch()
    bound = [pool[index] for index in random.integers(6, size=20)]
    for array in bound:
        batch.add(kernel[1, 1], array, 0)
    graph = batch.graph()
    for first, second, launches in random.integers(12, size=(300, 3)):
        old, new = pool[first], pool[second]
        if old in bound and (new is old or new not in bound):
            graph.replace(old, new)
            bound = [new if each is old else each for each in bound]
        else:
            with pytest.raises(ricci.ArgumentError, match="not used|overlaps"):
                graph.replace(old, new)
        if launches < 4:
            graph.launch()
            sent = [each["parameters"][0] for each in standin.log("launch")]
            assert sent == [address(each.ptr).hex() for each in bound]


def test_a_graph_refuses_a_tensor_that_has_moved_until_it_is_replaced_by_one_of_the_frozen_shape(standin, kernel):
    tensor, batch = ExchangeArray(floats(64), (8,)), ricci.Batch()
    batch.add(kernel[1, 1], tensor, 8)
    graph = batch.graph()
    tensor.tensor.data += 32
    tensor.shape[0] = 2
    for attempt, message in (
        (graph.launch, "has moved"),
        (lambda: graph.replace(tensor, floats(2)), r"float32 \(8,\)"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            attempt()
    tensor.shape[0] = 8
    graph.replace(tensor, tensor)
    graph.launch()
    assert [each["parameters"][0] for each in standin.log("launch")] == [address(tensor.tensor.data).hex()]


def test_an_empty_tensor_has_not_moved(standin, kernel):
    batch = ricci.Batch()
    batch.add(kernel[1, 1], ExchangeArray(floats(), (0,)), 3)
    batch.graph().launch(ricci.Stream())
    assert numbers(standin) == [3]


CHANGES = {
    "dtype": lambda torch, x: setattr(x, "data", x.data.view(torch.int32)),
    "layout": lambda torch, x: x.t_(),
    "size": lambda torch, x: x.resize_(2, 4),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_tensor_that_changes_at_the_same_address_is_refused(torch, device, change, is_frozen):
    fill, batch = ricci.templates.fill().over(16), ricci.Batch()
    x = torch.zeros(4, 4, device="cpu" if device.is_reference else "cuda")
    whole = x.view(16)
    fill(0.0, x, 16)
    batch.add(fill, 1.0, x, 16)
    run = batch.graph().launch if is_frozen else batch.submit
    change(torch, x)
    with pytest.raises(ricci.ArgumentError, match="has been given another dtype, size or layout"):
        run()
    assert not whole.any()
    x.data = whole.view(2, 8)  # as good as the first shape
    run()
    assert whole.all()


@pytest.mark.parametrize(("shape", "strides"), [((2, 4), (4, 1)), ((4, 4), (1, 4))])
def test_the_fast_path_of_a_graph_also_sees_such_changes(standin, kernel, shape, strides):
    tensor, batch = ExchangeArray(floats(16), (4, 4), (4, 1)), ricci.Batch()
    kernel[1, 1](tensor, 0)
    batch.add(kernel[1, 1], tensor, 1)
    graph = batch.graph()
    graph.launch()
    tensor.shape[:], tensor.strides[:] = shape, strides
    with pytest.raises(ricci.ArgumentError, match="another dtype, size or layout since. Make the graph again"):
        graph.launch()


@pytest.mark.parametrize("way", ["batch", "replay"])
def test_a_cached_graph_does_not_keep_a_dropped_module(standin, way):
    before, launcher = standin.settle(), ricci.load(echo_ptx([]))["echo"].configure(1, 1, replay=way == "replay")
    for _ in range(3):
        with ricci.Batch() as batch:
            batch.add(launcher) if way == "batch" else launcher()
    assert standin.log("instantiate")
    del launcher
    ricci.synchronize()
    assert standin.live == before
