"""The profiler's side of CUPTI, against a stand-in and against NVIDIA's header."""

import ctypes
import itertools
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from support import cupti as support
from support import toolkit
from support.interrupting import ctrl_c_at_each_place, interrupted
from support.standin import run_script

import ricci
from ricci._core.memory.adapters import torch as torch_adapter
from ricci.profiler import _activity, internal_kernels
from ricci.profiler import cupti as binding

TORCH_PROFILER = "torch.autograd.profiler"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return support.build(tmp_path_factory.mktemp("cupti"))


@pytest.fixture
def cupti(standin, library, monkeypatch):
    monkeypatch.setenv("RICCI_LIBCUPTI", str(library))
    monkeypatch.delitem(sys.modules, TORCH_PROFILER, raising=False)
    with ricci.device(0):
        ricci.synchronize()
        yield support.StandInCupti(library)


def pretend_torch_profiled(monkeypatch, running=False):
    tracker = types.SimpleNamespace(_step_dict={"ProfilerStep": 0})
    module = types.SimpleNamespace(KinetoStepTracker=tracker, _is_profiler_enabled=running)
    monkeypatch.setitem(sys.modules, TORCH_PROFILER, module)


def saved(profile, tmp_path):
    profile.save(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    return trace, [each for each in trace["traceEvents"] if each["ph"] == "X"]


def test_offsets_and_constants_are_those_of_nvidias_header(tmp_path):
    folders = [Path(entry, "nvidia/cu13/include") for entry in sys.path]
    folders = [each for each in folders if (each / "cupti_activity.h").exists() or (each / "cuda.h").exists()]
    if not any((each / "cupti_activity.h").exists() for each in folders):
        pytest.skip("needs CUPTI's headers, which the test extra installs")
    expected = {
        f"offsetof(CUpti_ActivityKernel{version}, {field})": offset
        for field, offset in _activity.record_offsets().items()
        for version in (9, 10)
    }
    expected |= {
        "CUPTI_ACTIVITY_KIND_KERNEL": binding.KERNEL,
        "CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL": binding.CONCURRENT_KERNEL,
        "CUPTI_ACTIVITY_FLAG_FLUSH_FORCED": binding.FLUSH_FORCED,
        "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED": binding.HELD_BY_ANOTHER,
    }
    checks = [f'_Static_assert({name} == {value}, "{name}");' for name, value in expected.items()]
    (tmp_path / "check.c").write_text("\n".join(["#include <stddef.h>", "#include <cupti_activity.h>", *checks]))
    includes = [f"-I{each}" for each in (*folders, "/usr/local/cuda/include")]
    result = subprocess.run(["cc", "-fsyntax-only", *includes, tmp_path / "check.c"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_ptxas_assembles_the_profilers_internal_kernels():
    assert toolkit.ptxas(internal_kernels.PTX).startswith(b"\x7fELF")


@pytest.mark.parametrize(("serialize", "kind"), [(False, 10), (True, 3)])
def test_records_become_statistics(cupti, serialize, kind):
    with ricci.profile(serialize) as profile:
        assert cupti["kind"] == kind
        cupti.emit("short", 3, ns=500)
        cupti.emit("growing", 200, ns=1000, growth=1000)
        cupti.emit("a copy", kind=1)
    growing, short = profile.kernels
    times = np.arange(1, 201)
    assert (growing.count, growing.total_us, growing.mean_us) == (200, times.sum(), times.mean())
    assert (growing.median_us, growing.p99_us) == (np.median(times), np.percentile(times, 99, method="inverted_cdf"))
    assert (short.grid, short.block, short.registers, short.on_cpu) == ((5, 2, 1), (32, 4, 3), 40, False)
    assert profile.mean_us() == (times.sum() + 1.5) / 203
    assert profile.table().splitlines() == [
        "GPU times: 203 launches of 2 kernels",
        "count   total us  mean us  median us  p99 us  grid  registers  kernel",
        "  200  20,100.00   100.50     100.50  198.00   5x2         40  growing",
        "    3       1.50     0.50       0.50    0.50   5x2         40  short",
    ]
    assert (cupti["kind"], cupti["subscribed"], cupti["attached"], profile.dropped) == (0, 0, 0, 0)


def test_names_match_mangled_or_not(cupti):
    with ricci.profile() as profile:
        cupti.emit("_ZN2ns12_GLOBAL__N_14normIfLi256EEEvPT_", 2)
        cupti.emit(None)
    spellings = ["4normIf", "ns::norm<float, 256>", "void ns::(anonymous namespace)::norm<float, 256>(float*)"]
    assert [profile.count(each) for each in (*spellings, "norm<double", "(unnamed)")] == [2, 2, 2, 0, 1]


def test_thousands_of_kernels_stay_apart(cupti):
    with ricci.profile() as profile:
        for index in range(5000):
            cupti.emit(f"k{index}", index % 3 + 1)
    assert {each.name: each.count for each in profile.kernels} == {f"k{i}": i % 3 + 1 for i in range(5000)}


def test_a_long_run_keeps_exact_totals_and_the_latest_launches(cupti):
    launches = 2_000_000  # more than all buffers together hold
    with ricci.profile() as profile:
        cupti.emit("long", launches, ns=1, growth=1)
    (kernel,) = profile.kernels
    assert (kernel.count, kernel.total_us, profile.dropped) == (launches, launches * (launches + 1) / 2000, 0)
    assert (kernel.median_us, kernel.p99_us) == pytest.approx((1000, 1980), rel=0.04)
    assert "a sample" in profile.table()
    durations = np.frombuffer(profile._accumulators[False].launches(), "uint64").reshape(200_000, -1)[:, 1]
    assert durations.max() == launches
    assert (durations > launches - 200_000).sum() >= 199_998


def test_every_launch_is_counted_or_dropped(cupti):
    cupti.set(hoards=1)
    with ricci.profile() as profile:
        cupti.emit("no times", 4, start=0, ns=0)
        cupti.emit("flood", 1_300_000)
    assert profile.dropped > 4
    assert profile.count("flood") + profile.dropped == 1_300_004
    assert f"{profile.dropped:,} records dropped" in profile.table()


def test_callbacks_need_no_gil(cupti, library):
    with ricci.profile() as profile:
        # PyDLL keeps the GIL while it waits for the thread.
        ctypes.PyDLL(str(library)).standin_emit_from_a_thread(ctypes.c_long(20_000))
        assert profile.count("from_a_thread") == 20_000


def test_the_trace_keeps_names_as_text_and_overlaps_apart(cupti, tmp_path):
    name, start = '"},{"ph":\\\n\x1b</script>é', 1_700_000_000 * 10**9
    with ricci.profile() as profile:
        cupti.emit(name, start=start + 1, ns=2000)
        cupti.emit(b"not utf-8 \xff", start=start + 1002, ns=2000)
        cupti.emit(name, start=start + 5001, grid=9)
    trace, slices = saved(profile, tmp_path)
    assert [(each["name"], each["ts"], each["dur"], each["tid"]) for each in slices] == [
        (name, 0, 2, 1),
        ("not utf-8 \ufffd", 1.001, 2, 2),
        (name, 5, 1, 1),
    ]
    assert slices[2]["args"] == {"grid": [9, 2, 1], "block": [32, 4, 3], "shared_bytes": 128, "registers": 40}
    assert {each["args"]["name"] for each in trace["traceEvents"] if each["ph"] == "M"} == {"GPU 1", "stream 7"}
    assert trace["otherData"] == {"launches": 3, "launches_in_trace": 3, "dropped": 0}
    assert "\x1b" not in profile.table()
    assert "5x2*" in profile.table()


def test_another_profiler_is_left_alone(cupti):
    cupti.set(subscribed=1, attached=1)
    with pytest.raises(ricci.RicciError, match="Another profiler holds CUPTI.*Nsight"):
        ricci.profile().start()
    assert (cupti["subscribed"], cupti["attached"]) == (1, 1)


def test_torchs_leftover_subscription_is_taken_over(cupti, monkeypatch):
    cupti.set(subscribed=1)
    pretend_torch_profiled(monkeypatch)
    with ricci.profile() as profile:
        cupti.emit("after")
    assert (profile.count("after"), cupti["has_clock"]) == (1, 1)


@pytest.mark.parametrize(
    ("running", "knobs", "message"),
    [(True, {}, "Stop it first"), (False, {"version": 22}, "first, or in"), (False, {"held_outside": 1}, "holds")],
)
def test_when_torch_cannot_be_followed(cupti, monkeypatch, running, knobs, message):
    cupti.set(subscribed=1, **knobs)
    pretend_torch_profiled(monkeypatch, running)
    with pytest.raises(ricci.RicciError, match=message):
        ricci.profile().start()


def test_torchs_private_signs_are_still_there(torch):
    if torch.cuda.is_available():
        pytest.skip("would hold CUPTI; test_profiler_on_gpu.py covers it in other processes")
    assert not torch_adapter.has_profiled()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert torch_adapter.is_profiling()
    assert torch_adapter.has_profiled()
    assert not torch_adapter.is_profiling()


def test_an_old_cupti_stays_attached(cupti):
    cupti.set(version=22)
    ricci.profile().start().stop()
    assert (cupti["kind"], cupti["subscribed"], cupti["attached"]) == (0, 0, 1)


def test_a_failed_start_lets_go(cupti):
    cupti.set(enable_error=35)
    with pytest.raises(ricci.RicciError, match="cuptiActivityEnable returned CUPTI_ERROR_MADE_UP.*administrator"):
        ricci.profile().start()
    cupti.set(enable_error=0)
    with ricci.profile() as profile:
        cupti.emit("second try")
    assert profile.count() == 1


def test_a_displaced_profile_never_reports_zero(cupti):
    profile = ricci.profile().start()
    cupti.set(kind=0)
    for action in (profile.stop, profile.count, profile.table):
        with pytest.raises(ricci.RicciError, match="stopped reporting.*one after the other"):
            action()
    assert cupti["subscribed"] == 0


@pytest.mark.parametrize(("path", "message"), [("/no/such.so", "cannot be opened"), ("libm.so.6", "is not CUPTI")])
def test_a_wrong_library_is_explained(cupti, monkeypatch, path, message):
    monkeypatch.setenv("RICCI_LIBCUPTI", path)
    with pytest.raises(ricci.RicciError, match=f"RICCI_LIBCUPTI.*{message}"):
        ricci.profile().start()


def test_a_missing_cupti_is_explained():
    script = """
import ricci
from ricci._core.memory.adapters import torch as torch_adapter
from cuda import pathfinder
def missing(name):
    raise pathfinder.DynamicLibNotFoundError(name)
pathfinder.load_nvidia_dynamic_lib = missing
try:
    ricci.profile().start()
except ricci.RicciError as error:
    print(error)
"""
    assert "checkout[cupti]" in run_script(script)


@pytest.mark.parametrize("soname", ["libcupti.so.12", "libcupti.so.13"])
def test_a_loaded_copy_is_shared_and_released_at_exit_by_the_parent_only(tmp_path, soname):
    script = f"""
import atexit, ctypes, os, sys
cupti = ctypes.CDLL({os.fspath(support.build(tmp_path, soname))!r})
state = lambda library, name: ctypes.c_int.in_dll(library, "standin_" + name).value
atexit.register(lambda: print("attached", state(cupti, "attached")))
import ricci
from ricci._core.memory.adapters import torch as torch_adapter
ricci.profile().start().stop()
print("contexts", state(ctypes.CDLL(os.environ["RICCI_LIBCUDA"]), "contexts"), flush=True)
profile = ricci.profile().start()
if not os.fork():
    profile.stop()
    try:
        profile.count()
    except ricci.RicciError as error:
        print("parent" in str(error))
    sys.exit()
os.wait()
"""
    assert run_script(script).splitlines() == ["contexts 0", "True", "attached 1", "attached 0"]


def test_ctrl_c_at_any_point_lets_go_of_cupti(cupti):
    def block():
        with ricci.profile():
            cupti.emit("k")

    for _ in ctrl_c_at_each_place("profiler", block):
        assert (cupti["kind"], cupti["subscribed"], cupti["attached"]) == (0, 0, 0)
    with ricci.profile() as profile:
        cupti.emit("k", 3)
    assert profile.count("k") == 3


def test_a_signal_handler_may_stop_and_read_a_profile_that_is_stopping(cupti):
    for place in itertools.count():
        profile = ricci.profile().start()
        cupti.emit("k", 3)
        with interrupted("profiler", place, lambda profile=profile: profile.stop() or profile.table()) as results:
            profile.stop()
        assert (profile.count("k"), cupti["subscribed"], cupti["attached"]) == (3, 0, 0)
        if not results:
            break
    assert place > 10


def test_the_benchmarks_own_launches_take_no_place_in_the_trace(cupti, tmp_path):
    with ricci.profile() as profile:
        cupti.emit("k", 2)
        cupti.emit(internal_kernels.DELAY, 200_000)
    assert [each["name"] for each in saved(profile, tmp_path)[1]] == ["k", "k"]
