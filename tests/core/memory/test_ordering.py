"""Which stream a launch uses, and which waits are queued around it."""

import asyncio
import contextlib
import sys
import threading
import types
import weakref

import pytest
from support.echo import echo_ptx, writer_ptx
from support.foreign import DLPackArray, ExchangeArray, InterfaceArray
from support.standin import run_script
from support.threads import in_another_thread

import ricci


@pytest.fixture
def kernel(standin):
    kernels = [ricci.load(writer_ptx(["u64"] * count))["echo"] for count in range(3)]
    for count, each in enumerate(kernels):
        each[1, 1](*[0] * count)  # so that later calls try the fast path
    standin.log()
    yield lambda *args, **options: kernels[len(args)].configure(1, 1, **options)(*args)
    kernels.clear()
    ExchangeArray.current_stream = 0


def floats():
    return ricci.zeros(4, "float32")


def test_the_stream_rule(standin, kernel):
    tensor, chosen, outer, inner = ExchangeArray(floats()), ricci.Stream(), ricci.Stream(), ricci.Stream()
    kernel(tensor)
    ExchangeArray.current_stream = 50
    kernel(tensor)
    with outer:
        with inner:
            kernel(tensor)
            kernel(tensor, stream=chosen)
        kernel(tensor)
    kernel()
    streams = [launch["stream"] for launch in standin.log("launch")]
    assert streams == [0, 50, inner.handle, chosen.handle, outer.handle, 0]


def test_a_launcher_reads_the_stream_each_time(standin):
    launcher = ricci.load(writer_ptx([]))["echo"][1, 1]
    with ricci.Stream() as stream:
        launcher()
    launcher()
    assert standin.order() == [("launch", stream.handle), ("launch", 0)]


def test_with_blocks_belong_to_their_thread(standin, kernel):
    with ricci.Stream():
        in_another_thread(kernel)
    assert standin.order() == [("launch", 0)]


def test_torchs_stream_is_used_once_it_has_started_cuda():
    script = f"""
import ctypes, json, os, sys, types, ricci
launch = ricci.load({writer_ptx([])!r})["echo"][1, 1]
cuda = sys.modules["torch.cuda"] = types.ModuleType("torch.cuda")
sys.modules["torch"] = types.SimpleNamespace(Tensor=type("Tensor", (), {{}}))
cuda.is_initialized = lambda: cuda._initialized
cuda._initialized, cuda.current_stream = False, lambda index: types.SimpleNamespace(cuda_stream=99, stream_id=3)
launch()
cuda._initialized = True
launch()
take = ctypes.CDLL(os.environ["RICCI_LIBCUDA"]).standin_take_log
take.restype = ctypes.c_char_p
print([json.loads(line)["stream"] for line in take().splitlines() if b"launch" in line])
"""
    assert run_script(script) == "[0, 99]\n"


def test_any_kind_of_stream_can_be_passed(standin, kernel):
    for stream in (55, types.SimpleNamespace(__cuda_stream__=lambda: (0, 55))):
        kernel(stream=stream)
    assert standin.order() == [("launch", 55)] * 2


def test_one_stream_costs_no_extra_calls(standin):
    launcher = ricci.load(writer_ptx(["u64"] * 3))["echo"][1, 1]
    own = floats()
    args = own, ExchangeArray(floats()), InterfaceArray(floats(), stream=1)
    references = sys.getrefcount(args[1])
    standin.log()
    launcher(*args)
    assert [entry["call"] for entry in standin.log()] == ["launch"]
    references -= sys.getrefcount(args[1])
    assert references == 0


def test_a_chosen_stream_waits_once_and_is_not_waited_for(standin, kernel):
    ExchangeArray.current_stream = 50
    kernel(ExchangeArray(floats()), ExchangeArray(floats()), stream=60)
    assert standin.order() == [("wait", 60, 50), ("launch", 60)]


def test_frameworks_that_disagree_are_ordered_both_ways(standin, kernel):
    ExchangeArray.current_stream = 50
    kernel(ExchangeArray(floats()), InterfaceArray(floats(), stream=70))
    assert standin.order() == [("wait", 50, 70), ("launch", 50), ("wait", 70, 50)]


def test_a_dlpack_producer_is_told_the_stream(standin, kernel):
    array = DLPackArray(floats())
    kernel(array)
    kernel(array, stream=60)
    assert array.streams == [1, 60]
    assert standin.order() == [("launch", 0), ("launch", 60)]


@pytest.mark.parametrize("wrap", [ExchangeArray, InterfaceArray])
def test_a_foreign_array_is_held_until_the_launch_is_over(standin, kernel, wrap):
    array, stream = wrap(floats()), ricci.Stream()
    watch = weakref.ref(array)
    standin.set(busy=1)
    kernel(array, stream=stream)
    del array
    kernel()
    assert watch() is not None
    standin.set(busy=0)
    kernel()
    assert watch() is None


def test_an_array_follows_its_last_stream(standin, kernel):
    first, second = ricci.Stream(), ricci.Stream()
    with first:
        array = floats()
    kernel(array, stream=first)
    kernel(array[2:], stream=second)
    kernel(array, stream=second)
    array.numpy()
    assert standin.order() == [
        ("launch", first.handle),
        ("wait", second.handle, first.handle),
        ("launch", second.handle),
        ("launch", second.handle),
        ("wait", 0, second.handle),
    ]


def test_a_struct_counts_as_its_arrays(standin):
    ExchangeArray.current_stream = 50
    with ricci.device(1):
        packed = ricci.pack("f32*", ExchangeArray(floats()))
    ricci.load(echo_ptx(["b8[8]"]))["echo"][1, 1](packed)
    ExchangeArray.current_stream = 0
    assert [(launch["device"], launch["stream"]) for launch in standin.log("launch")] == [(1, 50)]


def test_a_raw_stream_is_not_touched_after_its_launch(standin, kernel):
    array = floats()
    kernel(array, stream=60)
    standin.log()
    array.numpy()
    assert standin.log("record", "wait") == [{"call": "wait", "stream": 0, "for": 60}]


def test_exports_wait_for_the_last_stream(standin):
    with ricci.Stream() as stream:
        array = floats()
    array.__dlpack__(stream=-1)
    assert standin.order() == []
    array.__dlpack__(stream=60)
    assert standin.order() == [("wait", 60, stream.handle)]
    assert array.__cuda_array_interface__["stream"] == 1
    assert standin.order() == [("wait", 0, 60)]  # where the first consumer may have written it


def test_copies_follow_the_same_rule(standin):
    ExchangeArray.current_stream = 50
    target, source = floats(), ExchangeArray(floats())
    standin.log()
    target.copy_from(source)
    ExchangeArray.current_stream = 0
    assert [(each["call"], each["stream"]) for each in standin.log("wait", "copy")] == [
        ("wait", 50),
        ("copy", 50),
    ]


def test_a_closed_stream_is_refused(standin):
    stream = ricci.Stream()
    launcher = ricci.load(writer_ptx([]))["echo"].configure(1, 1, stream=stream)
    stream.close()
    stream.close()
    for use in (launcher, stream.synchronize, stream.__enter__, stream.record):
        with pytest.raises(ricci.ArgumentError, match="closed"):
            use()


def test_arrays_of_one_variable_are_ordered_with_each_other(standin):
    module, stream = ricci.load(echo_ptx([])), ricci.Stream()
    with stream:
        module.symbol("received", "uint8").fill(1)
    standin.log()
    module.symbol("received", "uint8").numpy()
    assert standin.order() == [("wait", 0, stream.handle)]


def test_a_closed_stream_is_still_waited_for(standin, kernel):
    stream, array = ricci.Stream(), floats()
    handle = ExchangeArray.current_stream = stream.handle
    kernel(ExchangeArray(floats()), array)
    standin.log()
    stream.close()
    ExchangeArray.current_stream = 0
    kernel(array)
    assert [(each["call"], each.get("for", each["stream"])) for each in standin.log()] == [
        ("record", handle),
        ("destroy stream", handle),
        ("wait", handle),
        ("launch", 0),
    ]


def test_streams_that_only_read_an_array_do_not_wait_for_each_other(standin):
    module, array, streams = ricci.load(writer_ptx(["u64"])), floats(), [ricci.Stream() for _ in range(2)]
    first, second = (each.handle for each in streams)
    for stream in streams * 2:
        module.kernel("echo", "const f32* x").configure(1, 1, stream=stream)(array)
    assert [each for each in standin.order() if each[0] == "wait"] == [("wait", first, 0), ("wait", second, 0)]
    module["echo"][1, 1](array)
    assert sorted(standin.order()) == [("launch", 0), ("wait", 0, first), ("wait", 0, second)]


def test_streams_that_take_turns_to_read_stay_on_the_direct_path_until_a_write(standin):
    module, array, streams = ricci.load(writer_ptx(["u64"])), floats(), [ricci.Stream() for _ in range(3)]
    readers = [module.kernel("echo", "const f32* x").configure(1, 1, stream=each) for each in streams]
    for _ in range(2):
        for reader in readers:
            assert reader.explain(array).path != "direct"
            reader(array)
        standin.order()
        for reader in readers:
            reader(array)
            assert reader.explain(array).path == "direct"
        assert standin.order() == [("launch", each.handle) for each in streams]
        module["echo"][1, 1](array)
        assert sorted(standin.order()) == [("launch", 0), *sorted(("wait", 0, each.handle) for each in streams)]


def test_a_raw_stream_of_another_gpu_selects_it_or_is_refused(standin, kernel):
    with ricci.device(1):
        owner = ricci.Stream()
    handle = owner.handle + 16 * 1000  # one that Ricci has never seen
    for stream in (owner.handle, handle):
        kernel(stream=stream)
        assert [(each["device"], each["stream"]) for each in standin.log("launch")] == [(1, stream)]
        with pytest.raises(ricci.ArgumentError, match="stream is on GPU 1 .* arrays are on GPU 0"):
            kernel(floats(), stream=stream)
    kernel(InterfaceArray(floats(), stream=handle))
    assert standin.order() == [("wait", 0, handle), ("launch", 0), ("wait", handle, 0)]


def test_a_with_block_belongs_to_its_task(standin, kernel):
    async def launch(stream):
        with stream or contextlib.nullcontext():
            await asyncio.sleep(0)
            kernel()

    async def together():
        await asyncio.gather(*map(launch, streams))

    streams = [ricci.Stream(), ricci.Stream(), None]
    asyncio.run(together())
    assert standin.order() == [("launch", each.handle if each else 0) for each in streams]


@pytest.mark.parametrize("kind", ["stream", "device"])
def test_a_block_that_is_left_in_another_thread_ends_there_and_no_other_does(standin, kernel, kind):
    item = ricci.Stream() if kind == "stream" else ricci.device(1)

    def suspended():
        with item:
            yield

    def finish():
        with item:
            next(generator, None)
            kernel()

    next(generator := suspended())
    thread = threading.Thread(target=finish)
    thread.start()
    thread.join()
    kernel()
    inside = (0, item.handle) if kind == "stream" else (1, 0)
    assert [(each["device"], each["stream"]) for each in standin.log("launch")] == [inside, (0, 0)]


def test_the_stream_of_a_pinned_interface_array_is_used(standin, kernel):
    kernel(InterfaceArray(ricci.pinned(4, "float32"), stream=0x7770))
    assert standin.order() == [("launch", 0x7770)]


@pytest.mark.parametrize("is_captured", [True, False])
def test_the_default_stream_is_left_alone_while_a_blocking_one_is_captured(kernel, standin, is_captured):
    array, stream = floats(), ricci.Stream()
    standin.log()
    standin.set(capturing=stream.handle if is_captured else 0x77, capture_blocks=1)
    kernel(array, stream=stream)
    assert [each["call"] for each in standin.log()] == ["sync device", "launch"]
    with pytest.raises(ricci.ArgumentError, match="CUDA forbids the default stream"):
        array.fill(1)
    standin.set(capturing=0)


def test_allocating_avoids_the_default_stream_while_a_blocking_one_is_captured(kernel, standin):
    stream = ricci.Stream()
    standin.set(capturing=stream.handle, capture_blocks=1)
    kernel(ricci.empty(4, "float32"), stream=stream)
    assert [entry["stream"] not in (0, stream.handle) for entry in standin.log("allocate")] == [True]
