"""When the driver is told to free things."""

import numpy as np
import pytest
from support.echo import echo_ptx
from support.standin import run_python, run_script

import ricci


def calls(standin, *kinds):
    return [entry["call"] for entry in standin.log(*kinds)]


def test_an_array_is_freed_on_its_last_stream(standin):
    array, stream = ricci.zeros(4, "float32"), ricci.Stream()
    with stream:
        array.fill(1)
    standin.log()
    array.close()
    assert [(each["call"], each["stream"]) for each in standin.log()] == [("free", stream.handle)]


def test_an_array_outlives_the_work_on_a_stream_that_was_closed(standin):
    array, stream = ricci.zeros(4, "float32"), ricci.Stream()
    with stream:
        array.fill(1)
    address = array.ptr
    standin.set(busy=1)
    stream.close()
    array.close()
    for busy in (1, 0):
        standin.set(busy=busy)
        ricci.empty(1, "int8")
        assert (address in [each["address"] for each in standin.log("free")]) != busy


def test_views_keep_the_memory(standin):
    with ricci.array(np.arange(4)) as array:
        tail = array[2:]
    assert not standin.log("free")
    assert tail.numpy().tolist() == [2, 3]


def test_exported_memory_is_freed_only_after_a_wait_for_the_device(standin):
    array = ricci.zeros(4, "float32")
    capsule = array.__dlpack__()
    del array
    ricci.synchronize()
    assert not standin.log("free")
    del capsule
    assert not standin.log("free")
    ricci.synchronize()
    assert calls(standin) == ["sync device", "free"]


def drop_exports(count, nbytes):
    arrays = [ricci.empty(nbytes, "uint8").__dlpack__() for _ in range(count)]
    return arrays.clear


def drop_pinned(count, nbytes):
    return [ricci.pinned(nbytes, "uint8") for _ in range(count)].clear


def drop_modules(count, nbytes):
    """Their code is small. It is their variables that count."""
    kernels = [ricci.load(echo_ptx([]) + f".global .b8 table[{nbytes}];")["echo"] for _ in range(count)]
    assert all(kernel.attributes for kernel in kernels)
    return kernels.clear


@pytest.mark.parametrize(
    ("prepare", "count", "nbytes"), [(drop_exports, 1, 64 << 20), (drop_pinned, 256, 2), (drop_modules, 2, 32 << 20)]
)
def test_what_needs_a_wait_is_freed_by_a_later_allocation_that_finds_the_gpu_idle(standin, prepare, count, nbytes):
    drop = prepare(count, nbytes)
    standin.log()
    drop()
    standin.set(busy=1)
    kept = [ricci.empty(2, "uint8")]
    assert calls(standin, "sync device", "free", "unload") == []
    standin.set(busy=0)
    kept.append(ricci.empty(2, "uint8"))
    assert len(standin.log("free", "unload")) == count


def test_a_busy_gpu_is_waited_for_once_a_gibibyte_has_gathered(standin):
    standin.set(busy=1)
    drop_modules(2, 512 << 20)()
    assert not standin.log("unload")
    ricci.empty(2, "uint8")
    assert calls(standin, "sync device", "unload") == ["sync device", "unload", "unload"]


def test_finalizers_leave_a_capture_alone(standin):
    with ricci.Stream() as stream:
        array, exported = ricci.zeros(4, "float32"), ricci.empty(64 << 20, "uint8").__dlpack__()
        module = ricci.load(echo_ptx([]))
        module["echo"][1, 1]()
        standin.set(capturing=stream.handle)
        standin.log()
        del array, exported, module
        assert standin.log() == []
        standin.set(capturing=0)
    standin.destroy_captured_graph()
    ricci.synchronize()
    assert sorted(calls(standin, "free", "unload")) == ["free", "free", "unload"]


def test_a_captured_graph_keeps_what_was_made_or_dropped_during_its_capture(standin):
    earlier, unrelated = ricci.zeros(4, "float32"), ricci.zeros(4, "float32")
    address = unrelated.ptr
    with ricci.Stream() as stream:
        standin.set(capturing=stream.handle)
        inside = ricci.empty(4, "float32")
        ricci.load(echo_ptx(["u64"] * 2))["echo"][1, 1](earlier, inside)
        del earlier, unrelated
        standin.set(capturing=0)
    del inside
    ricci.synchronize()
    assert [each.get("address") for each in standin.log("free", "unload")] == [address]
    standin.destroy_captured_graph()
    ricci.synchronize()
    assert sorted(calls(standin, "free", "unload")) == ["free", "free", "unload"]


def exported_and_dropped(stream):
    arrays = [ricci.zeros(4, "float32").__dlpack__()]
    return arrays.clear, ["free"]


def pinned_inside(stream):
    return lambda: ricci.pinned(4, "float32"), ["free"]


def launched_on_a_raw_handle(stream):
    things = [ricci.load(echo_ptx(["u64"]))["echo"], ricci.zeros(4, "float32")]

    def launch():
        with ricci.Stream(0):
            things.pop(0).configure(1, 1, stream=stream.handle)(things.pop())

    return launch, ["free", "unload"]


@pytest.mark.parametrize("prepare", [exported_and_dropped, pinned_inside, launched_on_a_raw_handle])
def test_a_captured_graph_keeps_what_no_finalizer_could_trace_to_it(standin, prepare):
    stream = ricci.Stream()
    capture, freed = prepare(stream)
    with stream:
        standin.set(capturing=stream.handle)
        capture()
        standin.set(capturing=0)
    standin.log()
    for _ in range(2):
        ricci.synchronize()
    assert not standin.log("free", "unload")
    standin.destroy_captured_graph()
    for _ in range(2):
        ricci.synchronize()
    assert sorted(calls(standin, "free", "unload")) == freed


def test_what_graphs_kept_does_not_pile_up_without_a_wait(standin):
    with ricci.Stream() as stream:
        standin.set(capturing=stream.handle)
        ricci.empty(64 << 20, "uint8")
        standin.set(capturing=0)
    standin.destroy_captured_graph()
    standin.log()
    small = ricci.empty(1, "uint8")
    assert calls(standin, "free") == ["free"] and small.ptr


def test_a_kernel_outlives_its_module_and_a_symbol_outlives_both(standin):
    module = ricci.load(echo_ptx([]))
    kernel, symbol = module["echo"], module.symbol("received", "uint8")
    del module
    kernel[1, 1]()
    del kernel
    ricci.synchronize()
    assert not standin.log("unload")
    del symbol
    ricci.synchronize()
    assert calls(standin) == ["sync device", "unload"]


def test_an_array_closed_during_packing_outlives_the_launch(standin):
    array = ricci.zeros(4, "float32")

    class Closes:
        def __index__(self):
            array.close()
            return 1

    ricci.load(echo_ptx(["u64", "u32"]))["echo"][1, 1](array, Closes())
    assert calls(standin, "launch", "free") == ["launch", "free"]


def test_out_of_memory_gives_both_sizes(standin):
    with pytest.raises(ricci.CudaError, match="8,589,934,592 bytes.*3,221,225,472 of 4,294,967,296 bytes are free"):
        ricci.empty(2**31, "float32")


def test_a_gpu_without_pools_still_allocates():
    script = "import ricci; print(ricci.array([1, 2]).numpy()); ricci.synchronize()"
    assert run_script(script, STANDIN_POOLS=0) == "[1 2]\n"


def test_exit_with_live_objects_is_quiet():
    script = f"""
import ricci
module = ricci.load({echo_ptx(["u64"])!r})
array, stream, pinned = ricci.zeros(4, "int8"), ricci.Stream(), ricci.pinned(4, "int8")
module["echo"].configure(1, 1, stream=stream)(array)
event, capsule = stream.record(), array.__dlpack__()
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_forked_child_is_told_to_use_spawn():
    script = """
import os, ricci
array = ricci.zeros(4, "int8")
if os.fork() == 0:
    try: array.numpy()
    except ricci.CudaError as error: print(error, flush=True)
    del array
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert "spawn" in run_script(script)


def test_close_spares_a_consumer_that_holds_only_the_array(standin):
    array = ricci.zeros(4, "float32")
    address = array.__cuda_array_interface__["data"][0]
    array.close()
    ricci.synchronize()
    assert address not in [each["address"] for each in standin.log("free")]
    del array
    ricci.synchronize()
    assert address in [each["address"] for each in standin.log("free")]
