"""Which stream a launch uses, and which waits are queued around it."""

import sys
import threading
import types
import weakref

import pytest
from support.echo import echo_ptx
from support.foreign import DLPackArray, ExchangeArray, InterfaceArray
from support.standin import run_script

import ricci


@pytest.fixture
def kernel(standin):
    kernels = [ricci.load(echo_ptx(["u64"] * count))["echo"] for count in range(3)]
    for count, each in enumerate(kernels):
        each[1, 1](*[0] * count)  # so that later calls try the express path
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
    launcher = ricci.load(echo_ptx([]))["echo"][1, 1]
    with ricci.Stream() as stream:
        launcher()
    launcher()
    assert standin.order() == [("launch", stream.handle), ("launch", 0)]


def test_with_blocks_belong_to_their_thread(standin, kernel):
    with ricci.Stream():
        thread = threading.Thread(target=kernel)
        thread.start()
        thread.join()
    assert standin.order() == [("launch", 0)]


def test_torchs_stream_is_used_once_it_has_started_cuda():
    script = f"""
import ctypes, json, os, sys, types, ricci
launch = ricci.load({echo_ptx([])!r})["echo"][1, 1]
cuda = sys.modules["torch.cuda"] = types.ModuleType("torch.cuda")
sys.modules["torch"] = types.SimpleNamespace(Tensor=type("Tensor", (), {{}}))
cuda._initialized, cuda.current_stream = False, lambda index: types.SimpleNamespace(cuda_stream=99)
launch()
cuda._initialized = True
launch()
take = ctypes.CDLL(os.environ["RICCI_LIBCUDA"]).standin_take_log
take.restype = ctypes.c_char_p
print([json.loads(line)["stream"] for line in take().splitlines()])
"""
    assert run_script(script) == "[0, 99]\n"


def test_any_kind_of_stream_can_be_passed(standin, kernel):
    for stream in (55, types.SimpleNamespace(__cuda_stream__=lambda: (0, 55))):
        kernel(stream=stream)
    assert standin.order() == [("launch", 55)] * 2


def test_one_stream_costs_no_extra_calls(standin):
    launcher = ricci.load(echo_ptx(["u64"] * 3))["echo"][1, 1]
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
    assert standin.order() == [("wait", 0, stream.handle)]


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
    launcher = ricci.load(echo_ptx([]))["echo"].configure(1, 1, stream=stream)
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


def test_a_stream_that_a_framework_borrows_outlives_the_arrays_last_used_on_it(standin, kernel):
    stream, array = ricci.Stream(), floats()
    ExchangeArray.current_stream = stream.handle
    kernel(ExchangeArray(floats()), array)
    stream.close()
    assert not standin.log("destroy stream")
    ExchangeArray.current_stream = 60
    kernel(ExchangeArray(floats()), array)
    assert len(standin.log("destroy stream")) == 1


def test_the_stream_of_a_pinned_interface_array_is_used(standin, kernel):
    kernel(InterfaceArray(ricci.pinned(4, "float32"), stream=0x7770))
    assert standin.order() == [("launch", 0x7770)]


@pytest.mark.parametrize("is_captured", [True, False])
def test_the_default_stream_is_waited_for_through_another_while_a_blocking_one_is_captured(
    kernel, standin, is_captured
):
    array, stream = floats(), ricci.Stream()
    standin.log()
    standin.set(capturing=stream.handle if is_captured else 0x77, capture_blocks=1)
    kernel(array, stream=stream)
    log = standin.log("blocking stream", "fill", "sync", "wait", "launch")
    go_between = log[0]["stream"]
    assert [(entry["call"], entry.get("for", entry["stream"])) for entry in log] == [
        ("blocking stream", go_between),
        ("fill", go_between),
        ("sync" if is_captured else "wait", go_between),
        ("launch", stream.handle),
    ]


def test_allocating_avoids_the_default_stream_while_a_blocking_one_is_captured(kernel, standin):
    stream = ricci.Stream()
    standin.set(capturing=stream.handle, capture_blocks=1)
    kernel(ricci.empty(4, "float32"), stream=stream)
    assert [entry["stream"] not in (0, stream.handle) for entry in standin.log("allocate")] == [True]
