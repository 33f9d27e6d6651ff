"""Freed memory is kept for reuse, within bounds."""

import json
import time

import pytest
from support.standin import run_script

import ricci
from ricci._core.device.pool import spare_bytes

LIMIT = 2**32 // 64  # of the stand-in's memory


def calls(standin):
    """Unlike `standin.log`, it leaves the pool alone."""
    return [json.loads(line)["call"] for line in standin.library.standin_take_log().splitlines()]


def test_memory_is_reused_across_a_wait_with_no_call_of_the_driver(standin):
    address = ricci.empty(1000, "float32").ptr
    ricci.synchronize()
    calls(standin)
    assert [ricci.empty(shape, dtype).ptr for shape, dtype in ((1000, "int32"), ((30, 33), "float32"))] == [address] * 2
    assert calls(standin) == []
    assert address not in (ricci.empty(1001, "float32").ptr, ricci.empty(500, "float32").ptr)


def test_another_stream_gets_the_memory_only_once_the_work_is_over(standin):
    first, second = ricci.Stream(), ricci.Stream()
    with first:
        x = ricci.empty(1000, "int8")
    address = x.ptr
    first.synchronize()  # a launch by raw address may follow this, so only a wait after the drop counts
    del x
    with second:
        other = ricci.empty(1000, "int8")
        first.synchronize()
        assert (other.ptr == address, ricci.empty(1000, "int8").ptr == address) == (False, True)


def test_the_oldest_memory_goes_past_the_bound_and_all_on_request(standin):
    arrays = [ricci.empty(LIMIT // 4 + 1 - at, "int8") for at in range(6)]
    newest = arrays[-1].ptr
    while arrays:
        del arrays[0]
    assert LIMIT * 3 // 4 < spare_bytes(ricci.device()) <= LIMIT
    ricci.empty(LIMIT + 1, "int8")
    assert ricci.empty(LIMIT // 4 - 4, "int8").ptr == newest
    calls(standin)
    ricci.device().empty_cache()
    assert (spare_bytes(ricci.device()), calls(standin).count("free")) == (0, 4)


def test_many_small_arrays_are_bounded_too(standin):
    [ricci.empty(1, "int8") for _ in range(5000)]
    assert spare_bytes(ricci.device()) == 4096


def test_little_is_kept_when_the_device_is_nearly_full(standin, monkeypatch):
    monkeypatch.setenv("STANDIN_FREE_MIB", "400")
    [ricci.empty(12 << 20, "int8") for _ in range(5)]
    assert spare_bytes(ricci.device()) == 24 << 20
    monkeypatch.delenv("STANDIN_FREE_MIB")
    time.sleep(0.11)  # until the pool looks again
    [ricci.empty(12 << 20, "int8") for _ in range(5)]
    assert spare_bytes(ricci.device()) == 60 << 20
    monkeypatch.setenv("STANDIN_FREE_MIB", "400")
    time.sleep(0.11)
    ricci.synchronize()
    assert spare_bytes(ricci.device()) == 24 << 20


def test_it_is_given_back_before_memory_is_reported_to_have_run_out(standin):
    ricci.empty(1000, "int8")
    calls(standin)
    with pytest.raises(ricci.CudaError, match="bytes are free"):
        ricci.empty(2**33, "int8")
    assert [each for each in calls(standin) if each in ("allocate", "free")] == ["allocate", "free", "allocate"]


def test_exported_memory_and_the_reference_devices_are_not_kept(standin):
    ricci.empty(8, "int8").__dlpack__()
    with ricci.device("cpu") as reference:
        ricci.empty(8, "int8")
    assert spare_bytes(ricci.device()) == spare_bytes(reference) == 0


def test_ricci_sync_keeps_nothing():
    script = "import ricci, ricci._core.device.pool as p; ricci.empty(8, 'int8'); print(p.spare_bytes(ricci.device()))"
    assert [run_script(script, RICCI_SYNC=flag).strip() for flag in (0, 1)] == ["8", "0"]


@pytest.mark.gpu
def test_pytorch_can_take_all_but_the_bound(torch):
    device = ricci.device()
    torch.cuda.empty_cache()
    device.empty_cache()
    [ricci.empty(200 << 20, "int8") for _ in range(20)]
    ricci.synchronize()
    assert 0 < spare_bytes(device) <= min(device.total_memory // 64, 1 << 30)
    device.empty_cache()
    assert spare_bytes(device) == 0
