"""ricci.tune. The reference device plays a timed one too, so that trials and tables are tested with real kernels."""

import gc
import json
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.frames import python_run_by
from support.operators import kernels, over, values

import ricci
from ricci.profiler.benchmark import Timing
from ricci.tuning import search, table, trials


@pytest.fixture
def timed(device, monkeypatch):
    monkeypatch.setattr(search, "is_timed", lambda on: True)
    monkeypatch.setattr("ricci.profiler.benchmark._BUDGET_NS", 0)
    return device


def bump(x, a=1.0, *, block):
    kernels()["bump"].over(len(x), block)(x, a, len(x))


def zeros(n):
    return ricci.zeros(n, "float32")


def test_the_arrays_see_one_call_and_each_shape_is_tuned_once(device, capsys):
    tuned, x, y = ricci.tune(block=[32, 64], isolate=False)(bump), zeros(70), zeros(5)
    assert "not been tuned" in tuned.report()
    assert tuned.best(x) in ({"block": 32}, {"block": 64})
    assert not x.numpy().any()
    tuned(x), tuned(y, 2.0), tuned(x, a=3.0), tuned(y, 4.0)
    assert (x.numpy().tolist(), y.numpy().tolist()) == ([4] * 70, [6] * 5)
    assert capsys.readouterr().err.count("chose block=") == 2
    assert tuned.report().count("* block=") == 2
    assert python_run_by(lambda: tuned(x, 2.0)) == python_run_by(lambda: bump(x, 2.0, block=32))


def test_integers_count_by_their_magnitude_and_options_by_their_value(reference):
    tuned = ricci.tune(block=[32])(lambda x, step, mode, *, block: bump(x, block=block))
    for step, mode in [(64, "a"), (100, "a"), (127, "a"), (128, "a"), (128, "b"), (np.int64(129), "b")]:
        tuned(zeros(3), step, mode)
    assert tuned.report().count("* block") == 3


def test_lists_count_by_their_items(reference):
    tuned = ricci.tune(block=[32])(lambda xs, *, block: [bump(x, block=block) for x in xs])
    for sizes in [(1, 2), (1, 2), (1, 3), (1,)]:
        tuned(list(map(zeros, sizes)))
    assert tuned.report().count("* block") == 3


def test_dicts_dtypes_and_other_objects_run_no_python(reference):
    tuned, x = ricci.tune(block=[32])(lambda parts, settings, *, block: None), zeros(1)
    for dtype, array in [("f4", x), ("f4", x), ("f8", x), ("f8", zeros(2))]:
        tuned({"x": array, "dtype": np.dtype(dtype)}, object())
    assert tuned.report().count("* block") == 3
    assert python_run_by(lambda: tuned({"x": x, "dtype": np.dtype("f4")}, object())) == []


def test_a_candidate_that_cannot_launch_is_skipped_with_its_reason(device):
    tuned = ricci.tune(block=[2048, 32], isolate=False)(bump)
    assert tuned.best(zeros(3)) == {"block": 32}
    assert "block=2048  skipped: " in tuned.report() and "1,024" in tuned.report()
    with pytest.raises(ricci.ArgumentError, match=r"(?s)No candidate of bump.*block=2048.*block=4096"):
        ricci.tune(block=[2048, 4096], isolate=False)(bump)(zeros(3))
    with pytest.raises(ricci.ArgumentError, match=r"^bump, argument 1"):
        ricci.tune(block=[32, 64], isolate=False)(bump)(ricci.zeros(3, "int32"))


def test_candidates_that_disagree_are_named_and_change_nothing(device):
    @ricci.tune(block=[8, 32, 5], isolate=False)
    def whole_blocks(x, *, block):
        kernels()["bump"][len(x) // block, block](x, 1.0, len(x))

    x = zeros(64)
    with pytest.raises(
        ricci.ArgumentError, match=r"\(block=8\), \(block=32\):\n  \(block=5\): x\[60\] is 0.0, against 1.0 \(4 of"
    ):
        whole_blocks(x)
    assert not x.numpy().any()


def test_an_output_that_holds_its_result_already_hides_no_wrong_candidate(device):
    def double(x, y, *, block):
        kernels()["scale"][len(x) // block, block](x, 2.0, y, len(x))

    x, y = ricci.array(values(64)), ricci.array(2 * values(64))
    with pytest.raises(ricci.ArgumentError, match=r"y\[60\] is"):
        ricci.tune(block=[5, 32], isolate=False)(double)(x, y)
    ricci.tune(block=[8, 32], isolate=False)(double).best(x, y)
    assert_array_equal(y.numpy(), 2 * values(64))


def test_what_is_returned_or_closed_over_is_compared_and_restored(device):
    other, out, module = zeros(4), zeros(4), ricci.compile("__device__ int calls; __global__ void count() { calls++; }")

    def fill(x, *, value):
        module["count"][1, 1]()
        over("bump", 4)(out, value, 4)
        over("bump", 4)(other, 1.0, 4)

    with pytest.raises(ricci.ArgumentError, match="value=2.0"):
        ricci.tune(value=[1.0, 1.0, 2.0], isolate=False)(fill)(zeros(1))
    with pytest.raises(ricci.ArgumentError, match=r"the result\[1\]\[0\] is 2"):
        ricci.tune(value=[1, 2], isolate=False)(lambda x, value: (x, zeros(1).fill(value)))(zeros(1))
    ricci.tune(value=[1.0, 1.00001], isolate=False)(fill)(zeros(1))
    assert_allclose(out.numpy(), 1, rtol=1e-4)
    assert module.symbol("calls", "int32").item() == 1


def test_tolerances_and_workspaces(reference):
    def fill(x, workspace, *, value):
        x.fill(1 + value / 1000), workspace.fill(value)

    for options in ({}, {"rtol": 0.01}, {"ignore": "workspace"}):
        with pytest.raises(ricci.ArgumentError, match="different results"):
            ricci.tune(value=[1, 2], **options)(fill)(zeros(2), zeros(2))
    for options in ({"rtol": 0.01}, {"atol": 0.01}):
        ricci.tune(value=[1, 2], ignore="workspace", **options)(fill)(zeros(2), zeros(2))


def test_pytorchs_work_around_the_launches_has_its_effect_once(device, torch):
    where = "cpu" if device.is_reference else f"cuda:{device.index}"
    x, calls = torch.arange(12.0, device=where).reshape(3, 4), torch.zeros((), device=where)
    weight = torch.ones(12, device=where, requires_grad=True)
    loss = (weight * weight).sum()

    @ricci.tune(block=[32, 64])
    def function(x, weight, *, block):
        calls.add_(1), x.mul_(2)
        y = torch.empty(x.numel(), device=x.device)
        kernels()["add"].over(x.numel(), block)(x.contiguous(), weight, y, x.numel())
        return y.sum()

    assert (function(x.T, weight).item(), calls.item(), x.sum().item()) == (2 * 66 + 12, 1, 2 * 66)
    loss.backward()  # the weight was only read, so its version is as it was


def test_an_array_that_the_function_sets_up_once_is_set_up(device):
    kept = []

    @ricci.tune(block=[32], isolate=False)
    def shifted(x, y, *, block):
        if not kept:
            kept.append(zeros(3))
            bump(kept[0], 5.0, block=block)
        over("add", 3)(x, kept[0], y, 3)

    shifted(zeros(3), y := zeros(3))
    assert y.numpy().tolist() == [5] * 3


def test_candidates_compile_side_by_side(reference, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    module = ricci.compile("template <int N> __global__ void put(float* x) { x[0] = N / N; }")
    meeting, build, met = threading.Barrier(2), type(module._program).build, []

    def build_together(*args):
        if len(met) < 2:
            met.append(meeting.wait(60))
        return build(*args)

    monkeypatch.setattr(type(module._program), "build", build_together)
    ricci.tune(n=[1, 2])(lambda x, n: module[f"put<{n}>"][1, 1](x))(x := zeros(1))
    assert (sorted(met), x.item()) == ([0, 1], 1)


def test_a_capture_takes_a_known_choice_and_refuses_to_tune(device):
    tuned, x = ricci.tune(block=[32, 64], isolate=False)(bump), zeros(3)
    with pytest.raises(ricci.ArgumentError, match="not tuned yet.*before the capture"), ricci.capture():
        tuned(x)
    tuned.best(x)
    with ricci.capture() as graph:
        tuned(x)
    graph.launch()
    assert x.numpy().tolist() == [1] * 3


def test_a_captured_stream_refuses_to_tune(standin):
    with ricci.device(0), ricci.Stream() as stream:
        x = zeros(3)
        standin.set(capturing=stream.handle)
        with pytest.raises(ricci.ArgumentError, match="not tuned yet"):
            ricci.tune(block=[32, 64])(bump)(x)
        standin.set(capturing=0)
    stream.close()


def test_an_operator_repeats_the_candidate_that_was_chosen(device):
    runs = []

    @ricci.tune(block=[32, 64], isolate=False)
    def launch(x, step, y, *, block):
        runs.append(block)
        kernels()["scale"].over(x.size, block)(x, step, y, x.size)

    scale, x = ricci.op(launch, lambda x, step: x), values(70)
    for step in (8, 9, 10, 11):
        runs.clear()
        assert_array_equal(scale(ricci.array(x), step).numpy(), step * x)
    assert runs == []


def test_the_fastest_is_chosen_and_a_fault_stays_in_another_process(timed, tmp_path):
    module = ricci.compile("""
        __global__ void spin(float* x, long long at, int turns) {
            float sum = 0;
            for (int i = 0; i < turns; i++) sum += sinf(x[1] * i);
            x[at] = 1 + sum;
            printf("done\\n");
        }""")
    ways = {"slow": (0, 50_000), "wild": (1 << 40, 1), "stray": (4, 1), "fast": (0, 1)}
    calls = []

    def spin(x, *, way):
        calls.append(way)
        module["spin"][1, 1](x, *ways[way])

    def make():
        return ricci.tune(way=list(ways), table=tmp_path / "table.json")(spin)

    with pytest.warns(RuntimeWarning, match="faults, and is skipped") as caught:
        make()(x := zeros(4))
    assert (len(caught), calls[-1], x.numpy().tolist()) == (2, "fast", [1, 0, 0, 0])
    stored = json.loads((tmp_path / "table.json").read_text())
    (entry,) = stored["entries"]
    assert (stored["version"], entry["choice"], entry["shapes"]) == (1, "way='fast'", "x: float32[4]")
    assert timed.name in entry["gpu"] and entry["candidates"]["way='wild'"].startswith("skipped")
    calls.clear()
    (again := make())(x)
    assert calls == ["fast"] and "table.json" in again.report()


def test_a_function_that_uses_the_host_between_its_launches_is_protected_too(timed):
    module, seen = ricci.compile("__global__ void put(float* x, long long at) { x[at] += 1; }"), zeros(1)

    @ricci.tune(at=[1 << 40, 0])
    def function(x, *, at):
        module["put"][1, 1](x, 0)
        seen.fill(seen.item() + x.item())
        module["put"][1, 1](seen, at)

    with pytest.warns(RuntimeWarning, match=r"\(at=1099511627776\) .* faults"):
        function(x := zeros(1))
    assert (x.item(), seen.item()) == (1, 2)


def test_a_candidate_without_launches_does_not_win_for_free(timed, monkeypatch):
    def measure(call, *options):
        return Timing(1 if call.keywords["by_kernel"] else 2, 0, 0, 1, False)

    monkeypatch.setattr(search, "measure", measure)
    tuned = ricci.tune(by_kernel=[False, True])(lambda x, by_kernel: bump(x, 0.0, block=32) if by_kernel else None)
    assert tuned.best(zeros(3)) == {"by_kernel": True}


def test_a_candidate_that_hangs_is_skipped(timed, monkeypatch):
    module = ricci.compile(
        "__global__ void spin(volatile float* x) { for (unsigned long long i = 1; i; i++) x[0] = i; }"
    )
    start = trials.Trials._start
    monkeypatch.setattr(
        trials.Trials, "_start", lambda self: (start(self), monkeypatch.setattr(trials, "PATIENCE_SECONDS", 0.1))
    )
    with pytest.warns(RuntimeWarning), pytest.raises(ricci.ArgumentError, match="did not end"):
        ricci.tune(block=[1])(lambda x, block: module["spin"][1, block](x))(zeros(1))


def test_a_gpus_trials_run_in_another_process(standin):
    with ricci.device(0), ricci.compile("__global__ void put(float* x) { x[0] = 1; }") as module:
        standin.log()
        tuned = ricci.tune(block=[32, 64])(lambda x, block: module["put"][1, block](x))
        tuned(zeros(1))
        assert len(standin.log("launch")) == 4  # for results, the first twice since it changes nothing here; the call
        assert tuned.report().count(" us") == 2
    del tuned
    gc.collect()


def test_without_a_second_process_it_says_so_and_goes_on(timed, monkeypatch):
    monkeypatch.setattr("sys.executable", "/no/such/python")
    with pytest.warns(RuntimeWarning, match="tuned in this process"):
        ricci.tune(block=[32, 64])(bump)(x := zeros(3))
    assert x.numpy().tolist() == [1] * 3


def test_other_code_or_shapes_get_entries_of_their_own(timed, tmp_path):
    def run(text, n):
        module = ricci.compile(f"template <int N> __global__ void put(float* x) {{ x[0] = {text}; }}")
        tune = ricci.tune(block=[32], table=tmp_path / "table.json", isolate=False)
        tune(lambda x, block: module["put<1>"][1, block](x))(zeros(n))
        return len(json.loads((tmp_path / "table.json").read_text())["entries"])

    assert [run("N", 1), run("N", 1), run("N", 2), run("N + 1", 1)] == [1, 1, 2, 3]


def test_the_reference_device_stores_no_times(reference, tmp_path):
    (tuned := ricci.tune(block=[32, 64], table=tmp_path / "table.json")(bump))(zeros(3))
    assert list(tmp_path.iterdir()) == [] and " us" not in tuned.report()


def test_writers_lose_no_entry_and_agree_on_the_first_choice(tmp_path):
    path, chosen = tmp_path / "table.json", []

    def write(rank):
        for shapes in ("shared", f"rank {rank}"):
            entry = table.add(path, table.Key("f", "gpu", "code", shapes), {"choice": str(rank), "candidates": {}})
            chosen.extend([entry["choice"]] if shapes == "shared" else [])

    threads = [threading.Thread(target=write, args=(rank,)) for rank in range(6)]
    [each.start() for each in threads]
    [each.join() for each in threads]
    assert len(set(chosen)) == 1 and len(json.loads(path.read_text())["entries"]) == 7
    for encoding in ("utf-8-sig", "utf-16"):
        (copy := tmp_path / encoding).write_text(path.read_text().replace("\n", "\r\n"), encoding)
        assert table.find(copy, table.Key("f", "gpu", "code", "rank 3"))["choice"] == "3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "ricci.tune", "vers', "not JSON"),
        ('{"name": "mine"}', "not a tuning table"),
        ('{"format": "ricci.tune", "version": 2}', "version 2"),
        ('{"format": "ricci.tune", "version": 1, "entries": [{}]}', "damaged entry"),
    ],
)
def test_a_table_that_cannot_be_read_is_named_and_left_alone(timed, tmp_path, text, message):
    (path := tmp_path / "table.json").write_text(text)
    with pytest.raises(ricci.ArgumentError, match=message):
        ricci.tune(block=[32], table=path)(bump)(zeros(1))
    assert path.read_text() == text


def test_a_table_that_cannot_be_written_does_not_stop_the_call(timed, tmp_path):
    (tmp_path / "table.json.lock").mkdir()
    with pytest.warns(RuntimeWarning, match="is not saved"):
        ricci.tune(block=[32], table=tmp_path / "table.json", isolate=False)(bump)(x := zeros(1))
    assert x.item() == 1


MISTAKES = {
    "1 to 10,000 candidates": lambda: ricci.tune(a=range(200), b=range(200)),
    "list of values for block": lambda: ricci.tune(block=128),
    "no parameter 'blok'.*'block'": lambda: ricci.tune(blok=[1])(bump),
    "no parameter 'w'": lambda: ricci.tune(block=[1], ignore="w")(bump),
    "rtol is a number": lambda: ricci.tune(block=[1], rtol=-1),
    "table is a path": lambda: ricci.tune(block=[1], table=3),
    "decorates a function": lambda: ricci.tune(block=[1])(3),
    "tunes `block`": lambda: ricci.tune(block=[1])(bump)(zeros(1), block=1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(reference, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        MISTAKES[message]()
