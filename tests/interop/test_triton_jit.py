"""`from_triton` and `patch_triton` on jit functions, with kernels that really run."""

import copy
import pickle
import threading
from types import SimpleNamespace

import pytest

import ricci

triton = pytest.importorskip("triton", minversion="3.4")
torch = pytest.importorskip("torch")

from recorders import triton_kernels as kernels  # noqa: E402
from support import jit_kernels  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from ricci.interop import triton_choice  # noqa: E402

# Triton's own launcher must not be what makes a test pass.
pytestmark = pytest.mark.filterwarnings("error:.*Triton's own launcher")


@pytest.fixture(params=["from_triton", "patch_triton", "replay"])
def fast(request):
    """Makes a function launch through Ricci, in each way."""
    if request.param == "from_triton":
        yield ricci.from_triton
    else:
        with ricci.patch_triton(replay=request.param == "replay"):
            yield lambda function: function


def operands(where, n=300):
    x, y = torch.rand(2, 304, generator=torch.Generator().manual_seed(n)).to(where)
    return x[:n], y[:n], torch.zeros(n, device=where)


def blocks_for(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


def configs(*blocks, **options):
    return [triton.Config({"BLOCK": block}, **options) for block in blocks]


def test_keywords_defaults_and_grids(where, fast):
    add, before = fast(triton.jit(jit_kernels.add)), triton_choice.count_launches()
    calls = [
        (1, lambda x, y, out: add[3,](x, y, out, 300)),
        (2, lambda x, y, out: add[[3, 1, 1]](x, y, SCALE=2, n=300, out=out)),
        (2, lambda x, y, out: add[blocks_for(300)](x, y, out, 300, 128, 2)),
        (1, lambda x, y, out: add[torch.tensor(2),](x, y, out, 300, BLOCK=256, num_warps=8)),
        (1, lambda x, y, out: add.run(x, y, out, 300, grid=(3,), warmup=False)),
        (1, lambda x, y, out: add[3,].__call__(x, y, out, n=300)),
    ]
    for scale, call in calls * 2:
        x, y, out = operands(where)
        compiled = call(x, y, out)
        assert torch.equal(out, scale * (x + y))
        assert compiled.n_regs > 0 and ".entry add" in compiled.asm["ptx"]
    assert triton_choice.count_launches() - before == 2 * len(calls)


def test_sizes_and_alignments_in_turn(where):
    add = ricci.from_triton(triton.jit(jit_kernels.add))
    for start, n in [(0, 256), (0, 1), (0, 299), (1, 256)] * 2:
        x, y, out = operands(where)
        add[3,](x[start:], y, out, n)
        assert torch.equal(out[:n], x[start : start + n] + y[:n]) and not out[n:].any()


def test_an_empty_grid_launches_nothing(where, fast):
    add, (x, y, out) = fast(triton.jit(jit_kernels.add)), operands(where)
    for grid in (0,), (3, 0), (-1,):
        add[grid](x, y, out, 300)
    add[0,](x[:0], y[:0], out[:0], 0)
    assert not out.any()


def test_none_strides_tuples_and_functions(where, fast):
    x, out = torch.arange(512.0, device=where)[::2], torch.zeros(256, device=where)
    for bias in None, torch.ones(256, device=where):
        fast(kernels.scale)[2,](x, 2, out, 1, bias, 3.0, True, 256, BLOCK=128)
        assert torch.equal(out, -(3 * x + (bias is not None)))
    matrix = torch.arange(768.0, device=where).reshape(6, 128)
    fast(kernels.row_sums)[2, 3]((matrix, matrix.stride()), out, BLOCK=128)
    assert torch.equal(out[:6], matrix.sum(1))
    half = triton.language.constexpr(triton.language.float16)
    for step, function in enumerate((kernels.add_one, kernels.add_two), 1):
        fast(kernels.apply)[1,](out, (function, half))
        assert out[0] == torch.tensor(0.1, dtype=torch.float16) + step


def test_values_that_only_tritons_launcher_would_take(where):
    fill, out = ricci.from_triton(triton.jit(jit_kernels.fill)), torch.zeros(2, device=where)
    for value in 1e300, -float("inf"), 0.1:
        fill[2,](out, value)
        assert torch.equal(out.cpu(), torch.tensor([value] * 2, dtype=torch.float64).float())
    bits = torch.zeros(2, dtype=torch.int32, device=where)
    fill[2,](triton.reinterpret(bits, triton.language.float32), 0.1)
    assert torch.equal(bits, out.view(torch.int32))


def test_narrow_floats_are_converted_as_triton_does(where):
    """Its launcher rounds to float16 and float32, but truncates to bfloat16."""
    widen, out = ricci.from_triton(triton.jit(jit_kernels.widen)), torch.zeros(3, device=where)
    compiled = ricci.from_triton(widen[1,](out, 0.0, 0.0, 0.0))
    for value in 0.1, -0.7, 259:
        single = torch.tensor(value, dtype=torch.float32)
        expected = [single.half().item(), (single.view(torch.int32) & -65536).view(torch.float32).item(), single.item()]
        for launch in widen[1,], compiled[1]:
            launch(out.zero_(), value, value, value)
            assert out.tolist() == expected


def test_a_tensor_may_stand_for_a_float(where, recwarn):
    """On a GPU, that is left to Triton's launcher."""
    out = torch.zeros(3, device=where)
    ricci.from_triton(triton.jit(jit_kernels.widen))[1,](out, 1.0, 2.0, torch.tensor(3.0, device=where))
    assert out.tolist() == [1, 2, 3]


def test_autograd_does_not_see_a_launch(where):
    """Libraries write into saved tensors, and count on that."""
    x, y, out = operands(where)
    version = out._version
    for _ in range(2):
        ricci.from_triton(triton.jit(jit_kernels.add))[3,](x, y, out, 300)
    assert out._version == version and torch.equal(out, x + y)


def test_descriptors(where, fast):
    x = torch.arange(24.0 * 64, device=where).reshape(24, 64)
    for base, rows in *((x[:, :32] + step, 8) for step in range(4)), (x[:, 32:], 8), (x[:, :32].contiguous(), 4):
        out = torch.zeros(24, 32, device=where)
        fast(kernels.read_tiles)[24 // rows,](TensorDescriptor.from_tensor(base, [rows, 32]), out, rows, 32)
        assert torch.equal(out, base)


def test_scratch_comes_from_tritons_allocator(where, monkeypatch):
    x, out, requests = torch.rand(24, 32, device=where), torch.zeros(24, 32, device=where), []
    tiles = ricci.from_triton(kernels.read_tiles_with_scratch)
    triton.set_allocator(triton.runtime._allocation.NullAllocator())  # the manual's examples set another
    with pytest.raises(RuntimeError, match="triton.set_allocator"):
        tiles[3,](x, out, 24, 8, 32)

    def allocate(size, alignment, stream):
        requests.append((size, alignment))
        return torch.empty(size, dtype=torch.int8, device=where)

    triton.set_allocator(allocate)
    try:
        tiles[3,](x, out, 24, 8, 32)
    finally:
        triton.set_allocator(triton.runtime._allocation.NullAllocator())
    assert torch.equal(out, x) and requests == [(3 * 128, 128)]


def test_each_program_is_a_cluster(where, device):
    if device.compute_capability < (9, 0):
        pytest.skip("needs clusters")
    add = ricci.from_triton(triton.jit(jit_kernels.add))
    for programs in 1, 2:
        x, y, out = operands(where)
        add[programs,](x, y, out, 300, BLOCK=256, num_ctas=2)
        assert torch.equal(out, torch.where(torch.arange(300, device=where) < 256 * programs, x + y, 0))


@pytest.mark.parametrize("tuner_is_outside", [False, True])
def test_tuning_and_heuristics_in_either_order(where, fast, tuner_is_outside):
    tune = triton.autotune(configs(128, 256), key=["n"])
    guess = triton.heuristics({"SCALE": lambda args: 1 + (args["n"] > 200)})
    outer, inner = (tune, guess) if tuner_is_outside else (guess, tune)
    function = outer(inner(triton.jit(jit_kernels.add)))
    for n in 300, 100, 300:
        x, y, out = operands(where, n)
        fast(function)[blocks_for(n)](x, y, out, n)
        assert torch.equal(out, (1 + (n > 200)) * (x + y))
    assert (function if tuner_is_outside else function.fn).best_config.kwargs["BLOCK"] in (128, 256)


@pytest.mark.parametrize("which", ["first", "all"])
@pytest.mark.parametrize("option", ["reset_to_zero", "restore_value"])
def test_tuning_has_the_effect_of_one_call(where, monkeypatch, option, which):
    monkeypatch.setenv("RICCI_TRITON_CONFIGS", which)
    tuner = triton.autotune(configs(32, 64, 128), key=["n"], **{option: ["total"]})(triton.jit(jit_kernels.accumulate))
    x, _, total = operands(where)
    for times in 1, 2:
        ricci.from_triton(tuner)[blocks_for(300)](x, total, 300)
        assert torch.equal(total, times * x)


@pytest.mark.parametrize(("which", "blocks"), [("first", [64]), ("all", [64, 128, 64])])
def test_the_cpu_is_not_timed(reference, monkeypatch, which, blocks):
    """The first configuration does not compile."""
    monkeypatch.setenv("RICCI_TRITON_CONFIGS", which)
    timer, launched = (lambda *args, **options: 1 / 0), []
    tuner = triton.autotune(configs(32, 64, 128), key=["n"], do_bench=timer)(triton.jit(jit_kernels.accumulate))
    x, _, total = operands("cpu")
    ricci.from_triton(tuner)[lambda meta: launched.append(meta["BLOCK"]) or (1,)](x, total, 300)
    assert launched == blocks


def test_a_configuration_with_too_many_threads_never_wins(where):
    if triton.__version__.startswith("3.4"):
        pytest.skip("this Triton does not count threads")
    tuner = triton.autotune([triton.Config({}, num_warps=warps) for warps in (64, 2)], key=["value"])
    fill, out = ricci.from_triton(tuner(triton.jit(jit_kernels.fill))), torch.zeros(1, device=where)
    for value in 1.0, 2.0:
        assert fill[1,](out, value).metadata.num_warps == 2 and out.item() == value


def test_a_fault_names_the_configuration(reference, monkeypatch):
    monkeypatch.setenv("RICCI_TRITON_CONFIGS", "all")
    tuner = triton.autotune(configs(64, 128), key=[])(triton.jit(jit_kernels.accumulate))
    x, _, total = operands("cpu", 100)
    with pytest.raises(ricci.CudaError, match=r"(?s)out-of-bounds.*configuration was BLOCK: 128"):
        ricci.from_triton(tuner)[1,](x, total, 300)


def test_an_overrun_names_the_argument_and_the_line(reference):
    x, y, out = operands("cpu")
    with pytest.raises(ricci.CudaError, match=r"jit_kernels.py:8.*out-of-bounds write.*argument 3 \(f32\* out"):
        ricci.from_triton(triton.jit(jit_kernels.add))[3,](x, y, out[:299], 300)


def test_hooks_see_every_launch(where, monkeypatch, recwarn):
    function, seen = triton.jit(jit_kernels.add), []
    add, (x, y, out) = ricci.from_triton(function), operands(where)
    add[3,](x, y, out, 300)
    with monkeypatch.context() as patch:
        patch.setattr(triton.knobs.runtime, "launch_enter_hook", lambda about: seen.append(about.get()["name"]))
        add[3,](x, y, out.zero_(), 300)
    add[3,](x, y, out, 300)
    function.add_pre_run_hook(lambda *args, **keywords: seen.append(args[3]))
    add[3,](x, y, out.zero_(), 300)
    assert seen == ["add", 300] and torch.equal(out, x + y)


@pytest.mark.parametrize("how", ["assign", "set_value", "in_place"])
def test_a_changed_global_is_tritons_error(where, monkeypatch, how):
    if how != "assign" and triton.__version__.startswith("3.4"):
        pytest.skip("this Triton keeps no copy of a global")
    constexpr = triton.language.constexpr
    monkeypatch.setattr(jit_kernels, "LIMIT", constexpr(3))
    monkeypatch.setattr(jit_kernels, "SETTINGS", constexpr(SimpleNamespace(step=1)))
    use, out = ricci.from_triton(triton.jit(jit_kernels.use_globals)), torch.zeros(1, device=where)
    use[1,](out)
    if how == "assign":
        jit_kernels.LIMIT = constexpr(4)
    elif how == "set_value":
        jit_kernels.LIMIT.value = 4
    else:
        jit_kernels.SETTINGS.value.step = 2
    with pytest.raises(RuntimeError, match="has changed since"):
        use[1,](out)
    assert out.item() == 4


def test_a_compiled_kernel_launches_too(where):
    x, y, out = operands(where)
    with ricci.patch_triton():
        compiled = triton.jit(jit_kernels.add)[1,](x, y, out, 300)
        compiled[3, 1, 1](x, y, out, 300, 128, 1)
    assert torch.equal(out, x + y)


def test_threads_with_their_own_grids(where, device):
    fill, outputs = ricci.from_triton(triton.jit(jit_kernels.fill)), torch.zeros(4, 20, 8, device=where)
    fill[1,](outputs, 0.0)

    def work(number):
        with device:
            for row in outputs[number]:
                fill[number + 1,](row, 1.0)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.equal(outputs.sum(2).cpu(), torch.arange(1.0, 5)[:, None].expand(4, 20))


def test_a_capture_records_each_grid(where):
    add = ricci.from_triton(triton.autotune(configs(128, 256), key=[])(triton.jit(jit_kernels.add)))
    fill, (x, y, out) = ricci.from_triton(triton.jit(jit_kernels.fill)), operands(where)
    with pytest.raises(ricci.ArgumentError, match="add cannot be tuned inside"), ricci.capture():
        add[blocks_for(300)](x, y, out, 300)
    add[blocks_for(300)](x, y, out, 300)
    expected = x + y
    expected[:3] = torch.tensor([2.0, 1, 1])
    with ricci.capture() as graph:
        add[blocks_for(300)](x, y, out, 300)
        fill[3,](out, 1.0)
        fill[1,](out, 2.0)
    out.zero_()
    graph.launch()
    assert torch.equal(out, expected)


def test_a_patch_is_undone_and_nests():
    classes = triton.JITFunction, triton.runtime.Autotuner, triton.runtime.Heuristics
    before = [dict(vars(each)) for each in classes]
    outer, inner = ricci.patch_triton(), ricci.patch_triton(replay=True)
    outer.undo()
    outer.undo()
    assert "__getitem__" in vars(triton.JITFunction)
    assert triton.cdiv(7, 2) == 4 and triton.next_power_of_2(n=5) == 8
    inner.undo()
    assert [dict(vars(each)) for each in classes] == before


def test_copies_and_misuse(where):
    function = triton.jit(jit_kernels.add)
    add = ricci.from_triton(function)
    add[3,](*operands(where), 300)
    x, y, out = operands(where)
    ricci.from_triton(copy.copy(function))[3,](x, y, out, 300)
    assert torch.equal(out, x + y) and copy.deepcopy(add) is add and add.arg_names == function.arg_names
    assert ricci.from_triton(add).__wrapped__ is function
    for wrong, message in (
        (lambda: add(x, y, out, 300), "needs a grid"),
        (lambda: pickle.dumps(add), "cannot be pickled"),
        (lambda: ricci.from_triton(jit_kernels.add), "takes a @triton.jit function"),
        (lambda: ricci.patch_triton(replay="yes"), "replay"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            wrong()


@pytest.mark.gpu
@pytest.mark.parametrize("replay", [False, True])
def test_streams_and_graphs_of_pytorch(replay):
    x, y, out = operands("cuda")
    add, graph = triton.autotune(configs(128, 256), key=["n"])(triton.jit(jit_kernels.add)), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with ricci.patch_triton(replay=replay):
        with torch.cuda.stream(torch.cuda.Stream()):
            add[blocks_for(300)](x, y, out, 300)
            torch.cuda._sleep(10**8)
            x += 1
            add[blocks_for(300)](x, y, out, 300)
            assert torch.equal(out, x + y)
        with torch.cuda.graph(graph):
            add[blocks_for(300)](x, y, out, 300)
    x += 1
    graph.replay()
    assert torch.equal(out, x + y)


@pytest.mark.parametrize("wrappers", [0, 1, 2])
def test_torch_compile_still_traces_the_kernel(where, monkeypatch, wrappers):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)  # it would look for a GPU
    add, given = triton.jit(jit_kernels.add), {"BLOCK": 128, "SCALE": 1}
    if wrappers >= 1:
        add = triton.autotune(configs(given.pop("BLOCK"), 256), key=["n"])(add)
    if wrappers == 2:
        add = triton.heuristics({"SCALE": lambda args: 1})(add)
        del given["SCALE"]

    def model(x, y):
        out = torch.empty_like(x)
        add[triton.cdiv(x.numel(), 128),](x * 2, y, out, x.numel(), **given)
        return out + 1

    x, y, _ = operands(where)
    torch.compiler.reset()
    with ricci.patch_triton():
        model(x, y)
        compiled = torch.compile(model, fullgraph=True, backend="eager" if where == "cpu" else "inductor")
        assert torch.equal(compiled(x, y), x * 2 + y + 1)


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_torch_compile_breaks_its_graph_at_a_wrapped_function(where):
    add, (x, y, out) = ricci.from_triton(triton.jit(jit_kernels.add)), operands(where)

    def model(x):
        add[3,](x * 2, y, out, 300)
        return out + 1

    assert torch.equal(torch.compile(model, backend="eager")(x), x * 2 + y + 1)
