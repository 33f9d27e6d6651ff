"""Calls of compiled functions: their memory, their streams, their caches and their faults."""

import gc
import random
import runpy
import sys
import textwrap
import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.effort import turns
from support.foreign import InterfaceArray
from support.lang import each, leaves, on_host
from support.lang_ptx import assert_near, compiling_for, indices, normal, plan_of
from support.models import gpt_loss, mlp_loss
from support.standin import ROOT, run_python

import ricci.lang
from ricci.lang.gpu import compiler, flatten

SOURCE = """
struct Pair<N> { a: f32[N], b: f32[N] }
fn scale<N>(x: f32[N], by: f32) -> f32[N] { x * by }
fn mix<N>(p: Pair<N>, x: f32[N]) -> (Pair<N>, f32) { (Pair { a: p.a + x, b: p.b * 2 - p.a }, sum(p.a)) }
fn swap<N>(p: Pair<N>) -> Pair<N> { Pair { a: p.b, b: p.a } }
fn turn<N>(m: f32[N, N]) -> f32[N, N] { transpose(m) + 1 }
fn square<N>(m: f32[N, N]) -> f32[N, N] { m @ m + m }
fn centre<N>(m: f32[N, N], v: f32[N]) -> (f32[N, N], f32[N]) { (m * v[:, None], v + sum(m, axis = 1)) }
fn roll(x: f32[8]) -> f32[8] { concat([x[1:], x[:1]]) }
fn twice<N>(x: f32[N]) -> (f32[N], f32[N]) { let y = x + 1; (y, x * mean(y)) }
fn look<N, M>(table: f32[N], at: i32[2, M]) -> f32[2, M] {
    gather(table, at)
}
fn bump<N, M>(table: f32[N], at: i32[2, M]) -> f32[N] { table + total(table, at) }
fn next<N, M>(table: f32[N], at: i32[2, M]) -> f32[2, M] { gather(table, at + 1) }
fn total<N, M>(table: f32[N], at: i32[2, M]) -> f32 { sum(gather(table, at)) }
fn counts<N, M>(table: f32[N], at: i32[2, M]) -> f32[N] { grad(total)(table, at) }
"""


@pytest.fixture
def module(device):
    return ricci.lang.loads(SOURCE, backend="ptx", tf32=False)


@pytest.fixture
def compilations(monkeypatch):
    made, real = [], compiler._Planner
    monkeypatch.setattr(compiler, "_Planner", lambda *args: made.append(args) or real(*args))
    return made


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RICCI_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_held_results_are_never_overwritten(module):
    x, held = ricci.array(np.ones(8, "f4")), {}
    holders = {"array": lambda y: y, "view": lambda y: y[2:], "capsule": lambda y: (y.__dlpack__(), y.ptr)}
    for turn in range(12):
        module.scale(x, -1.0)  # whose memory is free for the next
        held[turn] = list(holders.values())[turn % 3](module.scale(x, turn))
    assert all((held[turn].numpy() == turn).all() for turn in held if turn % 3 < 2)
    assert len({each[1] if isinstance(each, tuple) else each.ptr for each in held.values()}) == 12


def test_a_loop_goes_round_in_the_same_memory(module):
    x, seen = ricci.array(np.ones(8, "f4")), set()
    for _ in range(10):
        x = module.scale(x, 2)
        seen.add(x.ptr)
    assert len(seen) == 2 and (x.numpy() == 1024).all()


def test_new_inputs_and_scalars_compile_nothing(module, empty_cache, compilations):
    room = ricci.array(np.arange(64 + 3, dtype="f4"))
    for by in (2, 0.5, np.float32(3), np.float64(4)):
        for x in (normal(64), ricci.array(normal(64)), room[:64], room[3:]):
            assert (module.scale(x, by).numpy() == (x if isinstance(x, np.ndarray) else x.numpy()) * by).all()
    assert len(compilations) == 1


def test_misaligned_arrays(module):
    room = ricci.array(normal(70_001))
    with compiling_for(sm_count=1):
        assert (module.scale(room[1:], 2).numpy() == normal(70_001)[1:] * 2).all()
    assert plan_of(module.scale).alignments[0] == 16


class Attributes(dict):
    __getattr__ = dict.__getitem__


def test_dicts_of_any_kind_and_order(module):
    a, b, x = (ricci.array(normal(4, seed=seed)) for seed in range(3))
    for p in ({"a": a, "b": b}, {"b": b, "a": a}, OrderedDict(b=b, a=a), Attributes(a=a, b=b), {"b": b, "a": a}):
        assert (module.mix(p, x)[0]["a"].numpy() == a.numpy() + x.numpy()).all()


def test_the_disk_cache_is_used_and_is_disposable(device, empty_cache, compilations):
    def call(source=SOURCE, **options):
        return ricci.lang.loads(source, backend="ptx", **options).square(np.eye(5, dtype="f4")).numpy().trace()

    assert (call(), call(), len(compilations)) == (10, 10, 1)
    for entry in filter(Path.is_file, empty_cache.glob("*/*")):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert (call(), call(tf32=False), call(SOURCE.replace("m + m", "m - m")), len(compilations)) == (10, 10, 0, 4)


def test_the_disk_cache_is_keyed_on_all_the_code_that_compiles(reference, empty_cache, compilations, monkeypatch):
    def call():
        compiler._code_digest.cache_clear()
        ricci.lang.loads(SOURCE, backend="ptx").scale(normal(4), 2)
        compiler._code_digest.cache_clear()

    ran, before = set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: ran.add(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(before)
    package, read = Path(ricci.__file__).parent, Path.read_bytes
    sources = {path for path in map(Path, ran) if path.is_relative_to(package) and path.suffix == ".py"}
    assert {"lang", "ptx", "_base"} <= {path.relative_to(package).parts[0] for path in sources}
    hashed = set()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", lambda path: hashed.add(path) or read(path))
        call()
    assert sources <= hashed and len(compilations) == 1
    edited = package / "lang/ir/ssa.py"
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + (b"#" if path == edited else b""))
    call()
    assert len(compilations) == 2


def test_cached_kernels_quote_their_own_source(reference, empty_cache):
    for name in "xy":
        function = ricci.lang.loads(f"fn f(x: f32[4]) -> f32[4] {{ x * 2 }} // {name}", backend="ptx").f
        function(normal(4))
        assert f"// {name}" in plan_of(function).kernels[0].ptx


@pytest.mark.parametrize("backend", ["ptx", "numpy"])
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("swap", [{"a": 9, "b": 9}]),
        ("turn", [(40, 40)]),
        ("square", [(40, 40)]),
        ("centre", [(70, 70), 70]),
        ("roll", [8]),
        ("twice", [3000]),
    ],
)
def test_donated_arrays_are_closed_and_hold_the_results(device, name, shapes, backend):
    function, rng = ricci.lang.loads(SOURCE, backend=backend, tf32=False)[name], np.random.default_rng(0)
    values = [
        rng.random(x, "f4") if not isinstance(x, dict) else each(lambda n: rng.random(n, "f4"), x) for x in shapes
    ]
    want, given, addresses = on_host(function(*values)), [], []
    for _ in range(3):
        arrays = each(ricci.array, values)
        before = [x.ptr for x in leaves(arrays)]
        given += leaves(arrays)
        got = function(*arrays, donate=function._caller.names)
        assert_near(on_host(got), want, 0)
        addresses.append([x.ptr for x in leaves(got)[: len(before)]] == before)
    assert all("closed" in repr(x) for x in given) and (all(addresses) or backend == "numpy")


def test_a_donation_that_is_refused_loses_nothing(module):
    room = ricci.array(normal(12))
    p, x = {"a": room[:4], "b": room[4:8]}, room[8:]
    for arguments, donate, message in (
        ((p, room[6:10]), "p", "`p.b` is donated, but shares its memory with `x`"),
        ((p, p["a"]), ["x"], "`x` is donated, but shares its memory with `p.a`"),
        (({"a": x, "b": x}, p["a"]), "p", "shares its memory"),
        ((p, x), "q", "no parameter .*q.* to donate"),
        ((p, x), (0,), "no parameter .* to donate"),
        ((p, x), True, "donate names parameters"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            module.mix(*arguments, donate=donate)
    assert (room.numpy() == normal(12)).all() and module.mix(p, x, donate="p")[0]["b"].ptr == room.ptr + 16
    with pytest.raises(ricci.ArgumentError, match="`p.a` is closed. If it was donated"):
        module.mix(p, x)


def test_a_donated_host_array_is_left_alone_and_a_parameter_may_be_called_donate(module):
    x = normal(4)
    assert (module.scale(x, 2, donate=("x", "by")).numpy() == 2 * normal(4)).all() and (x == normal(4)).all()
    assert ricci.lang.loads("fn f(donate: f32) -> f32 { -donate }", backend="ptx").f(donate=2).numpy() == -2


@pytest.mark.parametrize("name", ["look", "counts"])
@pytest.mark.parametrize("wrong", [5, -1, 2**31 - 1, -(2**31)])
def test_an_index_out_of_range_is_reported_once(module, name, wrong):
    table, good = ricci.array(normal(5)), indices(5, 2, 300)
    bad = good.copy()
    bad[1, 7] = wrong
    want, message = module[name](table, good).numpy(), rf"(?s)The index {wrong}, at \[1, 7\].*axis of 5.*gather\(table"
    with pytest.raises(IndexError, match=message):
        module[name](table, bad)
    with pytest.raises(IndexError, match=message):
        module[name](table, ricci.array(bad)).numpy()
    assert (module[name](table, ricci.array(good)).numpy() == want).all()


def test_wrong_indices_from_the_host_lose_no_donation(module):
    table, bad = ricci.array(normal(5)), np.array([[0], [5]], "i4")
    with pytest.raises(IndexError, match=r"index 5, at \[1, 0\]"):
        module.bump(table, bad, donate="table")
    assert (table.numpy() == normal(5)).all()
    with pytest.raises(IndexError, match="left its donated arrays unchanged"):
        module.bump(table, ricci.array(bad), donate="table")


def test_leaves_whose_paths_spell_the_same_stay_apart(device):
    tree = {"a.b": np.ones(1, "f4"), "a": {"b": np.full(1, 3, "f4")}, "c[0]": 5.0, "c": [7.0]}
    for backend in ("numpy", "ptx"):
        got = on_host(ricci.lang.loads("fn f<T>(t: T) -> T { t * 2 }", backend=backend).f(tree))
        assert got == {"a.b": 2, "a": {"b": 6}, "c[0]": 10, "c": [14]}


def test_each_thread_hears_of_its_own_wrong_indices(module, device):
    table, rounds = ricci.array(normal(5)), turns(300, 150)

    def work(index):
        raised = 0
        for _ in range(rounds):
            try:
                module.next(table, np.full((2, 1), index, "i4"))
            except IndexError:
                raised += 1
        return raised

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (3, 4))) == [0, rounds]


@pytest.mark.gpu
def test_an_index_from_the_gpu_is_reported_later(torch):
    module, table = ricci.lang.loads(SOURCE), torch.ones(5, device="cuda")
    look = module.look
    good, bad = (torch.tensor([[0], [last]], dtype=torch.int32, device="cuda") for last in (4, 5))
    look(table, good)
    assert torch.from_dlpack(look(table, bad)).isnan().tolist() == [[False], [True]]
    with pytest.raises(IndexError, match="earlier call of look"):
        look(table, good)
    for later in (lambda _: ricci.synchronize(), lambda y: module.scale(y[0], 2, donate="x").numpy()):
        with pytest.raises(IndexError, match="earlier call of look"):
            later(look(table, bad))
    assert look(table, good).numpy().sum() == 2


def test_threads_and_streams_share_a_function(module, device):
    rounds = turns(300, 3)

    def work(index):
        with device, ricci.Stream() if index % 2 else device:
            p, x = each(ricci.array, {"a": np.zeros(600, "f4"), "b": np.zeros(600, "f4")}), np.full(600, index, "f4")
            for _ in range(rounds):
                p, total = module.mix(p, ricci.array(x))
                _, second = module.twice(p["a"])
            return float(total.numpy()), float(second.numpy()[-1])

    with ThreadPoolExecutor(6) as pool:
        for index, (total, last) in enumerate(pool.map(work, range(6))):
            assert (total, last) == (600 * index * (rounds - 1), index * rounds * (index * rounds + 1))


def example(name, **options):
    """The step, the first weights, a maker of batches, and the loss in PyTorch."""
    rng, initial = np.random.default_rng(0), runpy.run_path(str(ROOT / f"examples/{name}.py"))["initial"]
    module, is_small = ricci.lang.load(ROOT / f"examples/{name}.ri", backend="ptx", **options), turns(False, True)
    if name == "mlp":
        batch, *sizes = (33, 50, 24, 10) if is_small else (128, 784, 256, 10)
        truth = rng.normal(size=(sizes[0], 10))

        def images():
            x = rng.normal(size=(batch, sizes[0])).astype("f4")
            return x, (x @ truth).argmax(1).astype("i4")

        return module, module.adam_step, initial(rng, *sizes), images, mlp_loss
    batch, *sizes = (2, 19, 9, 2, 16) if is_small else (16, 256, 128, 4, 128)

    def text():
        runs = (rng.integers(sizes[0], size=(batch, 1)) + 3 * np.arange(sizes[1] + 1)).astype("i4") % sizes[0]
        return runs[:, :-1], runs[:, 1:]

    return module, lambda *args, **more: module.step(*args, dims={"H": 4}, **more), initial(rng, *sizes), text, gpt_loss


@pytest.mark.parametrize("donate", [(), ("p", "state")], ids=["kept", "donated"])
@pytest.mark.parametrize("name", ["mlp", "gpt"])
def test_the_examples_follow_pytorch(device, torch, name, donate):
    module, step, p, batch, loss_of = example(name)
    home, losses = "cpu" if device.is_reference else f"cuda:{device.index}", []
    theirs = each(lambda x: torch.tensor(x, device=home, requires_grad=True), p)
    optimizer, state = torch.optim.Adam(leaves(theirs), 1e-3), module.adam_init(p)
    for _ in range(turns(100, 4)):
        x, y = batch()
        p, state, ours = step(p, state, x, y, 1e-3, donate=donate)
        optimizer.zero_grad()
        (loss := loss_of(torch, theirs, x, y)).backward()
        optimizer.step()
        losses.append(loss.item())
        assert ours.numpy() == pytest.approx(losses[-1], turns(1e-2, 1e-3))
    assert losses[-1] < turns(0.6, 1.2) * losses[0]


@pytest.mark.parametrize("donate", [(), ("p", "state")], ids=["kept", "donated"])
def test_any_order_that_the_branches_allow_gives_the_same(reference, donate):
    module, step, p, batch, _ = example("gpt")
    arguments, rng = (p, on_host(module.adam_init(p)), *batch(), 1e-3), random.Random(0)
    want = on_host(step(*arguments, donate=donate))
    executable = module.step._caller.recent[-1].executable
    pickers, waits, executable.waits = executable.pickers, executable.waits, None
    for choose in (max, rng.choice, rng.choice):
        order = []
        while ready := [at for at, before in enumerate(waits) if at not in order and set(before) <= set(order)]:
            order.append(choose(ready))
        executable.pickers = [pickers[at] for at in order]
        assert order != sorted(order)
        assert_near(on_host(step(*arguments, donate=donate)), want, 1e-6)


def test_the_arena_is_reused(reference):
    source = "fn f(x: f32[64, 64]) -> f32[64, 64] { for i in 0..30 with h = x { tanh(h @ x) } }"
    function = ricci.lang.loads(source, backend="ptx").f
    function(normal(64, 64))
    assert (plan_of(function).arena_bytes, len(plan_of(function).kernels)) == (2 * 64 * 64 * 4, 2)


def test_one_graph_has_the_branches_and_only_changed_nodes_are_updated(standin):
    source = "fn f(a: f32[16, 16], s: f32) -> [f32[16, 16]; 6] { for i in 0..6 { (a + i) @ a @ a * s } }"
    with ricci.device(0):
        function, a = ricci.lang.loads(source).f, ricci.zeros((16, 16), "float32")
        for scalar in (1, 1, 1, 2):
            function(a, scalar)
    launches, log = plan_of(function).launches, standin.log()
    branched, calls = {each["node"] for each in log if each["call"] == "branch"}, [each["call"] for each in log]
    edges = {(each["node"], each["after"]) for each in log if each["call"] == "edge"}
    edges |= {(node, node - 1) for node in range(1, len(launches)) if node not in branched}
    assert branched and edges == {(node, earlier) for node, each in enumerate(launches) for earlier in each.waits}
    assert (calls.count("instantiate"), calls.count("update")) == (1, 6)


def test_a_result_in_another_librarys_memory_is_ordered_after_that_librarys_stream(standin):
    with ricci.device(0):
        scale, backing = ricci.lang.loads(SOURCE).scale, ricci.zeros(4, "float32")
        result = scale(InterfaceArray(backing, stream=0x7770), 2, donate="x")
        assert [each["stream"] for each in standin.log("launch")] == [0x7770]
        result.numpy()
        assert [each["call"] for each in standin.log()][:1] == ["wait"]
        with pytest.raises(ricci.ArgumentError, match="`x` is read-only. Leave `x` out of donate"):
            scale(InterfaceArray(backing, data=(backing.ptr, True)), 2, donate="x")


def test_pinned_memory_has_been_read_when_a_call_returns(standin):
    with ricci.device(0):
        ricci.lang.loads(SOURCE).scale(ricci.pinned(4, "float32"), 2)
    calls = [each["call"] for each in standin.log()]
    assert "sync" in calls[calls.index("copy") : calls.index("launch")]


def test_a_first_call_after_the_main_thread_has_ended():
    script = """
        import atexit, ricci.lang
        atexit.register(lambda: print(ricci.lang.loads("", backend="ptx").relu(2.0).numpy()))
        import concurrent.futures.thread
    """
    assert run_python("-c", textwrap.dedent(script), library=None, RICCI_DEVICE="cpu").stdout == "2.0\n"


def test_what_cannot_be_compiled_runs_on_the_cpu_only_if_asked(standin, monkeypatch, empty_cache):
    monkeypatch.setattr(flatten, "MAX_COUNT", 3)
    SOURCE = "fn scale<N>(x: f32[N], by: f32) -> f32[N] { cumsum(x) * by }"
    with ricci.device(0):
        for backend in (None, "ptx"):
            with pytest.raises(ricci.ArgumentError, match='more than 3 elements. To run it .* backend="numpy"'):
                ricci.lang.loads(SOURCE, backend=backend).scale(ricci.array(normal(4)), 2)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            ricci.lang.loads(SOURCE, backend="numpy").scale(normal(4), 2)
            ricci.lang.loads(SOURCE, float64=True).scale(np.ones(4), 2)
    assert not standin.log("launch")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backend": "cuda"}, '"ptx", "numpy"'), ({"tf32": "no"}, "tf32"), ({"backend": "ptx", "float64": True}, "NumPy")],
)
def test_wrong_options(options, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        ricci.lang.loads(SOURCE, **options)


@pytest.mark.gpu
def test_torch_tensors_go_in_and_out_in_place_on_the_current_stream(torch):
    module, stream = ricci.lang.loads(SOURCE), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for turn in range(4):
            x = torch.zeros(1000, device="cuda")
            torch.cuda._sleep(2_000_000)
            result = module.scale(x.add_(turn), 2.0, donate="x" if turn % 2 else ())
            tensor = torch.from_dlpack(result)
            assert tensor.data_ptr() == result.ptr and (result.ptr == x.data_ptr()) == bool(turn % 2)
            assert tensor.sum().item() == 2000 * turn
    weights = torch.ones(1000, device="cuda")
    result, weights.data = module.scale(weights, 3.0, donate="x"), torch.zeros(1, device="cuda")
    assert torch.zeros(1000, device="cuda").data_ptr() != result.ptr and (result.numpy() == 3).all()
    deep = torch.randn([2] * 9, device="cuda").permute(*range(8, -1, -1))
    assert torch.equal(torch.from_dlpack(module.relu(deep)), deep.relu())
    m = torch.randn(9, 9, device="cuda")
    for view in (m.T, m.flip(0), m[:1].expand(9, 9)):
        assert torch.equal(torch.from_dlpack(module.turn(view)), view.T + 1)


@pytest.mark.gpu
def test_a_step_inside_a_torch_graph(torch):
    module, graph = ricci.lang.loads(SOURCE), torch.cuda.CUDAGraph()
    a, b, x = torch.ones(3, 5000, device="cuda")
    at = torch.zeros(2, 3, dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph):
        _, total = module.mix({"a": a, "b": b}, x, donate="p")
        looked = module.look(module.twice(a)[1], at)
    for _ in range(3):
        graph.replay()
        module.twice(x)
    del module
    gc.collect()
    ricci.synchronize()
    graph.replay()
    assert (a == 5).all() and total.numpy() == 4 * 5000 and (looked.numpy() == 30).all()


@pytest.mark.gpu
def test_other_libraries_arrays():
    cupy = pytest.importorskip("cupy")
    x = cupy.arange(64, dtype="float32").reshape(8, 8)
    for view in (x, x.T):
        assert (cupy.asarray(ricci.lang.loads(SOURCE).turn(view)) == view.T + 1).all()
