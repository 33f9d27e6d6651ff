"""What only the real CUPTI can show."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.kernels import from_ptx, ptx
from support.standin import run_python

import ricci
from ricci.profiler import internal_kernels

pytestmark = pytest.mark.gpu

COUNT = "red.global.add.u32 [%d0], 1;"
ORDERS = ["ricci torch ricci torch", "torch ricci torch ricci", "nested ricci"]

# Each step prints what it saw of 50 kernels that wait 100 us by the GPU's own clock, and of torch's kernels.
STEPS = f"""
import faulthandler, json, sys, time, torch, ricci
faulthandler.enable()
faulthandler.dump_traceback_later(60, exit=True)
wait = ricci.load({internal_kernels.PTX.replace(internal_kernels.DELAY, "timed_wait")!r})["timed_wait"][1, 1]
x = torch.ones(1000, device="cuda")
x.neg_()
wait(1)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x.neg_()
torch_profile = lambda: torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

def work():
    for _ in range(5):
        x.neg_()
        graph.replay()
    start = time.perf_counter()
    wait.repeat(50, 100_000)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6

def with_ricci():
    with ricci.profile() as p:
        elapsed = work()
    return p.count("timed_wait"), p.mean_us("timed_wait"), p.count("at::native::"), elapsed

def with_torch():
    with torch_profile() as p:
        elapsed = work()
    times = [each.device_time for each in p.events() if "timed_wait" in each.name]
    torchs = sum("at::native::" in each.name for each in p.events())
    return len(times), sum(times) / max(len(times), 1), torchs, elapsed

def with_nested():
    with ricci.profile() as p, torch_profile():
        work()
    return p.count("timed_wait")

for step in sys.argv[1:]:
    try:
        seen = globals()["with_" + step]()
    except ricci.RicciError as error:
        seen = str(error)
    print("seen", json.dumps(seen), flush=True)
"""


@pytest.mark.parametrize("serialize", [False, True])
def test_a_hundred_thousand_launches_are_all_counted(serialize):
    kernel, total = from_ptx(COUNT), ricci.zeros(1, "uint32")
    with ricci.profile(serialize) as profile:
        kernel[1, 1].repeat(100_000, total)
    assert (profile.count("k"), profile.dropped, total.numpy()[0]) == (100_000, 0, 100_000)
    assert profile.kernels[0].registers > 0


@pytest.mark.parametrize("serialize", [False, True])
def test_cooperative_launches_are_all_counted(serialize):
    kernel, total = from_ptx(COUNT), ricci.zeros(1, "uint32")
    with ricci.profile(serialize) as profile:
        kernel.configure(2, 1, cooperative=True).repeat(500, total)
    assert (profile.count("k"), profile.dropped, total.numpy()[0]) == (500, 0, 1000)


def test_a_profile_leaves_out_the_benchmarks_own_kernel():
    kernel, total = from_ptx(COUNT), ricci.zeros(1, "uint32")
    with ricci.profile() as profile, ricci.Stream():
        ricci.benchmark(lambda: kernel[1, 1](total), rounds=5, warmup=1)
    assert [(each.name, each.count) for each in profile.kernels] == [("k", 6)]


def test_the_command_starts_before_cuda_does(tmp_path):
    script = f"import ricci\nricci.load({ptx(COUNT)!r})['k'][1, 1].repeat(3, ricci.zeros(1, 'uint32'))"
    (tmp_path / "script.py").write_text(script)
    result = run_python("-m", "ricci", "profile", tmp_path / "script.py", library=None)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "GPU times: 3 launches of 1 kernel" in result.stdout


@pytest.fixture(scope="module")
def outcomes():
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    # Together, since most of the time goes on importing torch.
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda order: run_python("-c", STEPS, *order.split(), library=None), ORDERS)
    return dict(zip(ORDERS, results, strict=True))


@pytest.mark.parametrize("order", ORDERS)
def test_taking_turns_with_torchs_profiler(outcomes, order):
    result = outcomes[order]
    story = (
        f"{order}: exit {result.returncode}; (count, mean us, torch's kernels, us):\n{result.stdout}\n{result.stderr}"
    )
    assert result.returncode == 0, story
    seen = [json.loads(line[5:]) for line in result.stdout.splitlines() if line.startswith("seen ")]
    for step, outcome in zip(order.split(), seen, strict=True):
        if step == "nested":
            assert outcome == 50 or "one after the other" in str(outcome), story
            continue
        assert isinstance(outcome, list), story
        count, mean_us, torchs, elapsed_us = outcome
        # Times in processor cycles, the unit of torch's clock, would add up to more than has passed.
        fits = count * mean_us <= elapsed_us * 1.02
        # torch.profiler is known to lose the first few records of its later runs.
        assert count == 50 and (torchs == 10 if step == "ricci" else torchs > 0), story
        assert mean_us >= 98 and fits, story
