"""Sums over the ranks. The cases that need two processes are in tests/scripts/ranks.py."""

import concurrent.futures
import datetime
import random
import re
import subprocess
import types
from unittest import mock

import numpy as np
import pytest
from support.lang import errors_of, on_host
from support.lang_ptx import assert_near, normal
from support.random_programs import RandomProgram
from support.standin import ROOT, run_python

import ricci.lang
from ricci.lang.calls import calling
from ricci.lang.checker import program
from ricci.lang.frontend.source import File
from ricci.lang.gpu import compiler, explanation, machine, watchdog
from ricci.lang.ir import buckets, ranks

CASES = [
    "losses_are_those_of_one_process",
    "every_dtype",
    "gradients",
    "ranks_that_differ",
    "a_wrong_index_on_one_rank",
]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}


def two_ranks(folder, mode, *cases, **options):
    """They meet through a file, so no port can be taken."""

    def run(rank):
        one_gpu = {"NCCL_HOSTID": f"rank{rank}", "NCCL_MAX_CTAS": 4}  # or NCCL refuses two ranks on one GPU
        script, library = ROOT / "tests/scripts/ranks.py", "standin" if mode == "mock" else None
        return run_python(script, rank, folder, mode, *cases, library=library, **LOOPBACK, **one_gpu, **options)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def assert_ended(results, folder, cases, message):
    """The last case kills rank 1."""
    errors = "\n".join(each.stderr for each in results)
    assert [each.stdout.split() for each in results] == [[case.partition(":")[0] for case in cases[:-1]]] * 2, errors
    assert [each.returncode for each in results] == [1, -9] and message in results[0].stderr, errors
    assert np.isfinite(ricci.lang.restore(folder / "run.safetensors")["table"].numpy()).all()


def test_two_ranks_on_the_cpu(torch, reference, tmp_path):
    cases = [f"{case}:{backend}" for case in CASES for backend in ("numpy", "ptx")]
    cases += ["replays", "a_destroyed_group", "death:numpy"]
    assert_ended(two_ranks(tmp_path, "cpu", *cases), tmp_path, cases, "Another rank has ended")


def test_two_ranks_with_a_mock_of_nccl(torch, standin, tmp_path):
    if torch.distributed.is_nccl_available():
        pytest.skip("this PyTorch loads the real NCCL, which Ricci would prefer")
    library, source = tmp_path / "libnccl.so.2", ROOT / "tests/support/libnccl.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2,-Bsymbolic", "-o", library, source], check=True)
    cases = ["calls_of_nccl", "ranks_that_differ", "death"]
    results = two_ranks(tmp_path, "mock", *cases, MOCK_NCCL=library)
    with ricci.device("cpu"):
        assert_ended(results, tmp_path, cases, "another rank has been lost (remote error")


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "cases"), [("gloo", [*CASES, "replays"]), ("nccl", CASES[1:2])])
def test_two_ranks_on_one_gpu(torch, tmp_path, group, cases):
    for result in two_ranks(tmp_path, "gpu", *cases, GROUP_BACKEND=group):
        assert (result.returncode, result.stdout.split()) == (0, cases), result.stderr


@pytest.mark.gpu
def test_a_dead_rank_ends_one_whose_gpu_waits_for_it(torch, tmp_path):
    cases = ["death_inside_a_sum"]
    assert_ended(two_ranks(tmp_path, "gpu", *cases), tmp_path, cases, "ricci: this process ends")


def test_the_example_gives_the_losses_of_one_process(torch, reference, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    arguments = "examples/data_parallel.py", "--steps=40", f"--checkpoint={tmp_path / 'run'}"
    result = run_python(*torchrun, *arguments, library=None, CUDA_VISIBLE_DEVICES="", **LOOPBACK)
    assert result.returncode == 0, result.stderr
    mlp, rng, losses = ricci.lang.load(ROOT / "examples/mlp.ri"), np.random.default_rng(0), []
    shapes = {"w1": (16, 64), "b1": 64, "w2": (64, 4), "b2": 4}
    state = mlp.adam_init(p := {name: rng.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()})
    for step in range(1, 41):
        x = np.random.default_rng(step).standard_normal((240, 16), "float32")
        p, state, loss = mlp.adam_step(p, state, x, x[:, :4].argmax(1).astype("i4"), 0.01)
        losses.append(float(loss))
    np.testing.assert_allclose(list(map(float, re.findall(r"loss (\S+)", result.stdout))), losses[19::20], 1e-4)
    assert_near(on_host(ricci.lang.restore(tmp_path / "run")[0]), on_host(p), 1e-4)


@pytest.mark.parametrize("backend", ["numpy", "ptx"])
def test_without_a_group_they_give_their_argument(device, backend):
    source = "fn f<P>(p: P) -> (P, P) { (all_sum(p), all_mean(p)) }"
    p = {"a": normal(3), "b": [normal(2, 2, dtype="bf16")]}
    assert_near(on_host(ricci.lang.loads(source, backend=backend).f(p)), (p, p), 0)


@pytest.fixture
def twins(monkeypatch, reference):
    """Loads for two ranks that have the same values, so that one process can play both."""

    def add_up(values):
        values += values

    both = mock.MagicMock(members=[0, 1], add_up=add_up)
    monkeypatch.setattr(ranks, "of_group", lambda group: both)
    monkeypatch.setattr(buckets, "_FEWEST_BYTES", 1)
    return lambda source, **options: ricci.lang.loads(source, group="twins", tf32=False, **options)


@pytest.mark.parametrize("seed", range(3))
def test_means_anywhere_in_random_programs(twins, torch, seed):
    made = RandomProgram(rng := random.Random(seed), torch, length=10, models=True)
    source = re.sub(r"(let \w+: .*?] = )(.*);", lambda m: f"{m[1]}{rng.choice(['all_mean', ''])}({m[2]});", made.source)
    source = source.replace("{ value_and_grad(loss)(x) }", "{ all_mean(value_and_grad(loss)(x)) }")
    inputs, dims = tuple(x.detach().float().numpy() for x in made.inputs), {name: made.sizes[name] for name in "ABC"}
    wanted = on_host(ricci.lang.loads(made.source).both(inputs, dims=dims))
    for backend in ("numpy", "ptx"):
        with ricci.sanitize():
            assert_near(on_host(twins(source, backend=backend).both(inputs, dims=dims)), wanted, 1e-3)


def test_sums_beside_externs_and_lookups_in_scans(twins):
    source = """extern fn same(x: f32[3]) -> f32[3];
    fn turn(h: f32[3], i: i32, table: f32[4, 3]) -> (f32[3], ()) { (all_sum(same(all_sum(h))) + gather(table, i), ()) }
    fn f(h: f32[3], ids: i32[2], table: f32[4, 3]) -> f32[3] { scan(turn)(h, ids, table).0 }"""
    function = twins(source, backend="ptx", externs={"same": lambda x, out: out.copy_from(x)}).f
    h, table = ricci.array(normal(3)), normal(4, 3)
    assert_near(function(h, np.int32([1, 2]), table).numpy(), 16 * normal(3) + 4 * table[1] + table[2], 1e-6)
    with pytest.raises(IndexError, match="The index 4"):
        function(h, np.int32([1, 4]), table, donate="h")
    assert (h.numpy() == normal(3)).all()


def test_mistakes():
    assert "`all_mean` needs floats" in errors_of("fn f(x: i32[3]) -> i32[3] { all_mean(§x) }")
    assert "`all_sum` needs numbers" in errors_of("fn f(x: bool[3]) -> bool[3] { all_sum(§x) }")
    with pytest.raises(ricci.ArgumentError, match="group is a torch.distributed group"):
        ricci.lang.loads("", group=-100)


def test_buckets_are_sent_while_the_backward_pass_runs(reference):
    source = """fn loss(p: [f32[1024, 1024]; 8], x: f32[64, 1024]) -> f32 { sum(for w in p with h = x { tanh(h @ w) }) }
    fn f(p: [f32[1024, 1024]; 8], x: f32[64, 1024]) -> [f32[1024, 1024]; 8] { p - all_mean(0.1 * grad(loss)(p, x)) }"""
    item = program.check(File("test.ri", source, ROOT))["f"]
    compiled = calling.compiled(item, {}, ranks=mock.Mock(members=[0, 1]))
    plan = compiler.cached_plan(compiled, machine.of_target("sm_90a", True), (), {}, lambda kernel: None)
    needs = []
    for launch in plan.launches:
        needs.append({*launch.waits, *(earlier for at in launch.waits for earlier in needs[at])})
    assert "\n".join(explanation.described("f", compiled, plan)).count(f"of f32[{2 << 20}]") == 4
    assert sum("matmul" in kernel.name for kernel in plan.kernels) <= 3  # wherever its gradient lies in its bucket
    waited = [len(needs[at]) for at, launch in enumerate(plan.launches) if launch.kind == "all_sum"]
    assert waited == sorted(set(waited))


@pytest.mark.parametrize(("count", "ends"), [(1, True), (2, False)])
def test_the_watchdog_ends_only_a_process_that_is_stuck(monkeypatch, count, ends):
    dog, clock = object.__new__(watchdog.Watchdog), iter(range(99))
    dog.counts, dog.communicator = np.array([count, 0]), None
    dog.ranks = types.SimpleNamespace(loss=None, timeout=datetime.timedelta(seconds=30))
    monkeypatch.setattr(watchdog, "time", types.SimpleNamespace(sleep=lambda seconds: None, monotonic=clock.__next__))
    monkeypatch.setattr(watchdog, "_end", mock.Mock(side_effect=SystemExit))
    with pytest.raises(SystemExit if ends else StopIteration):
        dog._watch()
    assert next(clock, None) == (32 if ends else None)
