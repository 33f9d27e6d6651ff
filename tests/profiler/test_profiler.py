"""`ricci.profile`, `ricci.benchmark` and `ricci profile`, with kernels that really run."""

import copy
import itertools
import json
import pickle
import time

import pytest
from support.interrupting import ctrl_c_at_each_place, interrupted
from support.kernels import from_ptx, ptx
from support.standin import ROOT, run_python, run_script

import ricci

COUNT = "red.global.add.u32 [%d0], 1;"


@pytest.fixture
def counter(device):
    return from_ptx(COUNT), ricci.zeros(1, "uint32")


@pytest.mark.parametrize("serialize", [False, True])
def test_only_launches_inside_count(device, counter, serialize):
    kernel, total = counter
    kernel[1, 1](total)
    with ricci.profile(serialize=serialize) as profile:
        kernel[(3, 2), 32].repeat(4, total)
        assert profile.count("k") == 4
        kernel[1, 1](total)
    kernel[1, 1](total)
    (found,) = profile.kernels
    assert (found.name, found.count, found.grid, found.grid_varies, found.block) == (
        "k",
        5,
        (3, 2, 1),
        True,
        (32, 1, 1),
    )
    assert 0 < found.median_us <= found.p99_us < found.total_us
    assert profile.mean_us("k") == pytest.approx(found.total_us / 5)
    assert found.on_cpu == device.is_reference == ("CPU times" in profile.table())
    assert (profile.dropped, repr(profile)) == (0, "<ricci.Profile: 5 launches of 1 kernel>")


def test_kernels_in_graphs_count(counter):
    kernel, total = counter

    def graph_of(launches):
        batch = ricci.Batch()
        for _ in range(launches):
            batch.add(kernel[1, 1], total)
        return batch.graph()

    earlier = graph_of(3)
    earlier.launch()
    with ricci.profile() as profile:
        later = graph_of(10)
        earlier.launch()
        later.launch()
    assert profile.count("k") == 13
    later.launch()
    with profile:
        later.launch()
    assert (profile.count("k"), total.numpy()[0]) == (23, 36)


def test_the_trace_has_each_launch(device, counter, tmp_path):
    kernel, total = counter
    with ricci.profile() as profile:
        kernel[2, 8].repeat(3, total)
    profile.save(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [each for each in events if each["ph"] == "X"]
    assert [(each["name"], each["args"]["grid"]) for each in slices] == [("k", [2, 1, 1])] * 3
    assert sum(each["dur"] for each in slices) == pytest.approx(profile.kernels[0].total_us)
    assert ("CPU times" in events[0]["args"]["name"]) == device.is_reference


def test_misuse_is_explained(reference, tmp_path):
    profile = ricci.profile()
    profile.stop()
    with pytest.raises(ricci.RicciError, match="never started"):
        profile.count()
    with profile, pytest.raises(ricci.RicciError, match="already running"):
        ricci.profile().start()
    assert (profile.count("gemm"), profile.kernels, profile.table()) == (0, [], "No kernels were recorded.")
    for action, message in [
        (lambda: profile.mean_us("gemm"), "No kernel with 'gemm'"),
        (lambda: profile.count(3), "part of a name"),
        (lambda: profile.save(1), "takes a path"),
        (lambda: profile.save(tmp_path / "no" / "trace.json"), "cannot be written"),
        (lambda: pickle.dumps(profile), "Send its `kernels`"),
        (lambda: ricci.profile(print), "True or False"),
        (lambda: copy.deepcopy(profile), "Send its `kernels`"),
        (lambda: ricci.benchmark(print, cold="yes"), "cold is True or False"),
        (lambda: ricci.benchmark(None), "takes a function"),
        (lambda: ricci.benchmark(print, rounds=0), "rounds must be an int of at least 1"),
        (lambda: ricci.benchmark(print, warmup=1.5), "warmup must be an int"),
    ]:
        with pytest.raises(ricci.RicciError, match=message):
            action()


def test_an_exception_stops_the_profile(reference):
    kernel, total = from_ptx(COUNT), ricci.zeros(1, "uint32")
    with pytest.raises(ZeroDivisionError), ricci.profile() as profile:
        kernel[1, 1](total)
        raise ZeroDivisionError
    kernel[1, 1](total)
    assert profile.count() == 1


def test_a_profile_outlasts_a_fault_and_ctrl_c_at_any_point(reference):
    kernel, total = from_ptx(COUNT), ricci.zeros(1, "uint32")

    def block():
        with ricci.profile() as profile, profile:
            with pytest.raises(ricci.CudaError):
                kernel[1, 1](8)
            kernel[1, 1](total)
        assert profile.count() == 1

    for _ in ctrl_c_at_each_place("profiler", block):
        block()


def test_a_signal_handler_may_stop_a_profile_at_any_point(reference):
    x, fill = ricci.empty(1, "float32"), ricci.templates.fill()
    for place in itertools.count():
        p = ricci.profile()
        with interrupted("profiler", place, p.stop) as results, p:
            pass
        if not results:
            break
        fill(1, x)
        assert p.count() == 0
    assert place > 3


def test_only_the_outermost_block_stops_the_profile(reference):
    kernel, total = from_ptx(COUNT), ricci.zeros(1, "uint32")
    with ricci.profile() as profile:
        with profile:
            kernel[1, 1](total)
        kernel[1, 1](total)
    kernel[1, 1](total)
    assert profile.count() == 2


def test_importing_ricci_loads_no_profiler():
    script = (
        "import sys, ricci; print([name for name in sys.modules if 'ricci.profiler' in name or '_activity' in name])"
    )
    assert run_script(script) == "[]\n"


@pytest.mark.parametrize("rounds", [1, 7, None])
def test_benchmark_calls_the_function_as_often_as_it_says(device, counter, rounds):
    kernel, total = counter
    timing = ricci.benchmark(lambda: kernel[1, 1](total), rounds=rounds, warmup=2)
    assert total.numpy()[0] == timing.rounds + 2
    assert timing.rounds == rounds if rounds else 5 <= timing.rounds <= 1000
    assert 0 < timing.q1_us <= timing.median_us <= timing.q3_us
    assert ("CPU time" in str(timing)) == device.is_reference


@pytest.mark.parametrize("cold", [False, True])
def test_a_cold_benchmark_overwrites_the_cache_before_each_timed_call(device, monkeypatch, cold):
    events, fill, cache = [], ricci.Array.fill, device.attribute("l2_cache_size")
    monkeypatch.setattr(ricci.Array, "fill", lambda x, value: events.append(x.nbytes >= cache) or fill(x, value))
    timing = ricci.benchmark(lambda: events.append("call"), rounds=3, warmup=1, cold=cold)
    assert events == ["call", *([True, "call"] if cold else ["call"]) * 3]
    assert timing.cold is cold and ("cold cache" if cold else "warm cache") in str(timing)
    assert pickle.loads(pickle.dumps(timing)) == timing


def test_benchmark_reports_microseconds(reference):
    assert ricci.benchmark(lambda: time.sleep(0.002), rounds=3).q1_us >= 1999


def profile_script(tmp_path, ending, *options, arguments=()):
    (tmp_path / "beside.py").write_text(f"PTX = {ptx(COUNT)!r}")
    (tmp_path / "script.py").write_text(
        "import os, sys, beside, ricci\n"
        "ricci.load(beside.PTX)['k'][1, 1].repeat(3, ricci.zeros(1, 'uint32'))\n"
        f"print(__name__, sys.argv[1:], flush=True)\n{ending}\n"
    )
    return run_python("-m", "ricci", "profile", *options, tmp_path / "script.py", *arguments, RICCI_DEVICE="cpu")


@pytest.mark.parametrize(
    ("ending", "code", "complaint"),
    [
        ("os.fork() and os.wait()", 0, ""),
        ("sys.exit(7)", 7, ""),
        ("sys.exit('gave up')", 1, "gave up"),
        ("ricci.device('tpu')", 1, 'script.py", line 4'),
        ("raise KeyboardInterrupt", -2, "KeyboardInterrupt"),
    ],
)
def test_the_command_reports_however_the_script_ends(tmp_path, ending, code, complaint):
    arguments = ["--", "-o", "x", "--help"]
    result = profile_script(tmp_path, ending, "-o", tmp_path / "trace.json", arguments=arguments)
    assert result.returncode == code, result.stderr
    assert complaint in result.stderr
    assert result.stdout.startswith(f"__main__ {arguments}\n")
    assert result.stdout.count("CPU times, on the reference device: 3 launches of 1 kernel") == 1
    assert json.loads((tmp_path / "trace.json").read_text())["otherData"]["launches"] == 3


def test_the_command_runs_a_script_as_python_does(tmp_path):
    (tmp_path / "script.py").write_text(f"""import concurrent.futures, os, pickle, threading, ricci
def late(n: int):
    threading.main_thread().join()
    ricci.load({ptx(COUNT)!r})["k"][1, 1](ricci.zeros(1, "uint32"))
    print(os.path.isfile(__file__), pickle.loads(pickle.dumps(late)).__annotations__, flush=True)
os.chdir("..")
idle = concurrent.futures.ThreadPoolExecutor()
idle.submit(int).result()
threading.Thread(target=late, args=[1]).start()""")
    result = run_python("-m", "ricci", "profile", "script.py", cwd=tmp_path, RICCI_DEVICE="cpu", PYTHONPATH=ROOT)
    expected = ["True {'n': <class 'int'>}", "CPU times, on the reference device: 1 launch of 1 kernel"]
    assert result.stdout.splitlines()[:2] == expected, result.stderr


@pytest.mark.parametrize(("output", "message"), [("no/trace.json", "does not exist"), ("script.py", "overwrite")])
def test_the_command_checks_its_output_first(tmp_path, output, message):
    result = profile_script(tmp_path, "", "-o", tmp_path / output)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_the_command_needs_a_script():
    result = run_python("-m", "ricci", "profile", "python", "train.py")
    assert result.returncode == 1
    assert "There is no file python" in result.stderr


def test_a_finalizer_at_exit_can_profile_and_benchmark():
    script = """import numpy as np, ricci
class Last:
    def use(self):
        x = ricci.array(np.ones(4, "float32"))
        with ricci.profile() as p:
            ricci.benchmark(lambda: ricci.templates.axpy()(1, x, x), rounds=2, cold=True)
        print(p.count("axpy"), x.numpy().tolist())
    __del__ = use
last = Last()
last.use()"""
    assert run_script(script, RICCI_DEVICE="cpu") == "5 [32.0, 32.0, 32.0, 32.0]\n" * 2
