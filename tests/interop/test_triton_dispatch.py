"""Which kernel a jit function's call gets, and what reaches the driver. Triton's own `run` is the oracle."""

import collections
import enum
import gc
import random
import struct
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ricci

triton = pytest.importorskip("triton", minversion="3.4")
torch = pytest.importorskip("torch")

from recorders import triton_kernels as kernels  # noqa: E402
from support import foreign, jit_kernels, triton_scale  # noqa: E402
from support.triton_standin import Driver, GpuTensor  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from ricci.interop import triton_jit  # noqa: E402
from ricci.interop.triton_launch import Variant  # noqa: E402

tl = triton.language
Pair = collections.namedtuple("Pair", "first second")
Other = collections.namedtuple("Other", "second first")
Size = enum.IntEnum("Size", {"ONE": 1, "SIXTEEN": 16, "ODD": 17})


@pytest.fixture
def driver(standin, monkeypatch):
    """Triton's driver for the stand-in's GPUs."""
    config, made = triton.runtime.driver, Driver()
    monkeypatch.setattr(config, "_active" if hasattr(config, "_active") else "active", made)
    monkeypatch.setattr(triton_jit, "handed_over", collections.Counter())
    with standin.keeping(), ricci.device(0):  # Triton's caches hold the loaded kernels
        yield made


def without_compiler(function):
    """Each kernel is only a record of what Triton specialized for, and cannot run."""

    class Compiled(SimpleNamespace):
        def _init_handles(self):
            pass

    function.device_caches[0]  # the first use sets `compile`
    function.compile = lambda source, **options: Compiled(source=source, **options)
    return function


def random_calls(seed, count):
    """Each differs from the one before in one argument, which is how a key that is too coarse shows."""
    choose = random.Random(seed).choice
    integers = [0, 1, 2, -1, 15, 16, -16, 48, 2**31 - 1, 2**31, -(2**31), -(2**31) - 16, 2**32 + 1, 2**63 - 1, 2**63]
    integers += [2**64 - 1, True, False, *Size]
    tensors = [GpuTensor((16, 16), dtype, at) for dtype in (torch.float32, torch.float16) for at in (0, 1, 4, 8)]
    memory = torch.zeros(64)
    tensors += [memory.view(dtype)[at:] for dtype in (torch.bool, torch.int8, torch.uint8) for at in (0, 8, 16, 256)]
    tensors += [triton.reinterpret(memory[at:], dtype) for dtype in (tl.int32, tl.uint32) for at in (0, 1)]
    descriptors = [TensorDescriptor(each, [16, 16], [16, 1], [rows, 16]) for each in tensors[:8:4] for rows in (8, 16)]
    constants = [0, 1, 2, 2**70, 2**71, 1.0, 0.0, -0.0, True, False, None, "1", "a", tl.float16, tl.float32, torch.half]
    constants += [kernels.add_one, kernels.add_two, tl.constexpr(2), tl.constexpr(3), (), (1,), (2,), Pair(1, 2), *Size]
    constants += [Other(1, 2), ((1,), 2), ((1, 2),)]
    others = [None, 1.0, 1e300, np.float64(2), kernels.add_one, kernels.add_two, tl.constexpr(2), tl.constexpr(3)]

    def value(depth=0):
        if depth < 2 and choose(range(5)) == 0:
            items = value(depth + 1), value(depth + 1)
            return choose([items, items[:1], Pair(*items), Other(*items)])
        return choose(choose([integers, integers, tensors, tensors, descriptors, others]))

    makers = {name: value for name in "abcf"} | dict.fromkeys("EG", lambda: choose(constants))
    makers |= {
        "d": lambda: choose(integers),
        "num_warps": lambda: choose([2, 4]),
        "debug": lambda: choose([True, False]),
    }
    for _ in range(count // 40):
        call = {name: make() for name, make in makers.items()}
        name = choose(list(makers))
        for _ in range(40):
            call[name] = makers[name]()
            keywords = {key: each for key, each in call.items() if key != name or name in "abcdE" or choose(range(8))}
            yield [keywords.pop(key) for key in "abcdE"[: choose(range(6))]], keywords


@pytest.mark.filterwarnings("error:.*Triton's own launcher")
@pytest.mark.parametrize(
    "options", [{}, {"do_not_specialize": ["a", 3], "do_not_specialize_on_alignment": ["b", "f"]}], ids=["all", "some"]
)
def test_the_choice_is_tritons_own(driver, monkeypatch, options):
    function, misses = without_compiler(triton.jit(**options)(jit_kernels.anything)), []
    choose = triton_jit.choose
    monkeypatch.setattr(triton_jit, "choose", lambda *call: misses.append(call) or choose(*call))
    variant = Variant(triton.jit(jit_kernels.fill).warmup(GpuTensor((1,)), 0.0, grid=(1,)))
    monkeypatch.setattr(triton_jit, "Variant", lambda compiled: variant)  # the grid is empty, so any will do
    fast = ricci.from_triton(function)
    for args, keywords in random_calls(0, 8000):
        expected = function.run(*args, grid=None, warmup=True, **keywords)
        assert fast[0,](*args, **keywords) is expected, (args, keywords)
    assert 1000 < len(misses) < 4000


def python_calls_of(action):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        action()
    finally:
        sys.setprofile(None)
    return [each.co_name for each in calls[1:] if each.co_filename != foreign.__file__]  # that plays the tensors' C


def test_a_known_call_runs_only_the_users_python(driver, standin):
    def grid(meta):
        return (4096 // meta["BLOCK"], 2)

    def scale(args):
        return 3

    configs = [triton.Config({"BLOCK": 128}, num_warps=2), triton.Config({"BLOCK": 256})]
    add = triton.heuristics({"SCALE": scale})(triton.autotune(configs, key=["n"])(triton.jit(jit_kernels.add)))
    x, y, out = (GpuTensor((4096,)) for _ in range(3))
    with ricci.patch_triton():
        for _ in range(2):
            add[grid](x, y, out=out, n=4096)
        standin.log()
        standin.expect([8, 8, 8, 4])
        call = add[grid]
        assert python_calls_of(lambda: call(y, x, out=out, n=4096)) == ["scale", "grid"]
    (launch,) = standin.log("launch")
    assert (launch["grid"], launch["block"]) == ([32, 2, 1], [64, 1, 1])
    assert bytes.fromhex("".join(launch["parameters"])) == struct.pack(
        "QQQi", y.data_ptr(), x.data_ptr(), out.data_ptr(), 4096
    )
    assert not driver.launches


def test_an_operator_repeats_the_launch_with_each_new_float(driver, standin):
    fast, runs = ricci.from_triton(triton_scale.scale), []

    def launch(x, a, n, y):
        runs.append(None)
        fast[1,](x, a, y, n, BLOCK=128)

    operator, x = ricci.op(launch, lambda x, a, n: x), ricci.zeros(100, "float32")
    for factor, n in ((2.0, 100), (0.5, 96), (3.0, 100), (1e39, 96), (4.0, 96)):
        runs.clear()
        standin.expect([8, 4, 8, 4])
        operator(x, factor, n)
        sent = standin.log("launch")[-1]["parameters"]
        assert struct.unpack("fi", bytes.fromhex(sent[1] + sent[3])) == (factor if factor < 5 else np.inf, n)
    assert not runs and not driver.launches


@pytest.mark.parametrize("pair", [lambda *both: both, Pair], ids=["plain", "named"])
def test_an_operator_repeats_the_launch_with_a_float_in_a_tuple(driver, standin, pair):
    fast, runs = ricci.from_triton(triton.jit(jit_kernels.anything)), []

    def launch(x, a, y):
        runs.append(None)
        fast[1,](y, pair(a, torch.Size([1])), None, 5, 0)

    operator, x = ricci.op(launch, lambda x, a: x), ricci.zeros(100, "float32")
    for factor in (2.0, 0.5, 3.0):
        standin.expect([8, 4, 8])
        operator(x, factor)
        assert bytes.fromhex(standin.log("launch")[-1]["parameters"][1]) == struct.pack("f", factor)
    assert len(runs) == 1


def test_descriptors_are_expanded_without_python(driver):
    source, out = TensorDescriptor(GpuTensor((24, 32)), [24, 32], [32, 1], [8, 32]), GpuTensor((24, 32))
    tiles = ricci.from_triton(triton.jit(kernels.read_tiles.fn))
    compiled = ricci.from_triton(tiles[3,](source, out, 8, 32))
    compiled[3](source, out)
    tiles[3,](source, out, 8, 32)  # the first call may have met a new type of tensor
    assert python_calls_of(lambda: tiles[3,](source, out, 8, 32)) == []
    assert python_calls_of(lambda: compiled[3](source, out)) == []
    source.shape = [25, 32]
    with pytest.raises(ricci.ArgumentError, match="reaches outside"):
        compiled[3](source, out)


def test_a_repeated_descriptor_is_copied_and_keeps_no_tensor(driver, standin):
    first, second, wide, out = (GpuTensor(shape) for shape in [(24, 32), (24, 32), (12, 64), (24, 32)])
    tiles, references = ricci.from_triton(triton.jit(kernels.read_tiles.fn)), sys.getrefcount(first)
    standin.expect([128, 4, 4, 8, 8, 8])

    def launch(base, rows=23, padding="zero"):
        """The rows and the fill of the maps that the driver had to encode."""
        source = TensorDescriptor(base, [rows, 32], [32, 1], [8, 32])
        source.padding = padding
        tiles[3,](source, out, 8, 32)
        *others, launched = standin.log()
        address, given_rows = map(bytes.fromhex, launched["parameters"][:2])
        assert address[:8] + given_rows == struct.pack("Qi", base.data_ptr(), rows)
        return [(each["arguments"][3][1], each["arguments"][-1]) for each in others if each["call"] == "encode"]

    assert [launch(each) for each in (first, first, second, wide, first)] == [[(23, 0)], [], [], [], []]
    assert launch(first, padding="nan") == [(23, 1)] and launch(first, 22) == [(22, 0)]
    gc.collect()
    assert sys.getrefcount(first) == references


def test_the_tuners_cache_and_configurations_are_read_at_each_call(driver, standin):
    hooked = []
    first, second = triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 256}, num_warps=8, pre_hook=hooked.append)
    tuner = triton.autotune([first, second], key=["n", "SCALE"])(triton.jit(jit_kernels.add))
    x, half = GpuTensor((512,)), GpuTensor((512,), torch.float16)

    def launch(*args, **keywords):
        ricci.from_triton(tuner)[lambda meta: (512 // meta["BLOCK"],)](*args, **keywords)
        last = standin.log("launch")[-1]
        return last["grid"][0], last["block"][0]

    calls = [((x, x, half, 512), {}), ((x,), {"out": half, "n": 512, "y": x}), ((x, x, half), {"SCALE": 2, "n": 512})]
    for args, keywords in calls:
        tuner.cache.clear()
        assert launch(*args, **keywords) == (4, 128)
        (key,) = tuner.cache
        tuner.cache[key] = second
        hooked.clear()
        assert launch(*args, **keywords) == (2, 256) and tuner.best_config is second
        assert [(each["n"], each["BLOCK"], each["num_warps"]) for each in hooked] == [(512, 256, 8)]
    second.kwargs["BLOCK"], second.num_warps = 128, 4
    assert launch(*args, **keywords) == (4, 128)
    with pytest.raises(TypeError, match="multiple values"):
        launch(*args, **keywords, num_warps=4)


def test_a_subclass_may_give_another_address(driver, standin):
    class Shifted(GpuTensor):
        def data_ptr(self):
            return super().data_ptr() + 4

    fill = ricci.from_triton(triton.jit(jit_kernels.fill))
    standin.expect([8, 4])
    for out in [GpuTensor((2,)), Shifted((2,))] * 2:
        assert fill[1,](out, 1.0) is fill.warmup(out, 1.0, grid=(1,))
        assert standin.log("launch")[0]["parameters"][0] == struct.pack("Q", out.data_ptr()).hex()


def test_a_grid_function_may_replace_an_argument(driver, standin):
    fill, out = ricci.from_triton(triton.jit(jit_kernels.fill)), GpuTensor((1,))
    standin.expect([8, 4])
    fill[lambda meta: meta.update(value=2.0) or (1,)](out, 1.0)
    assert standin.log("launch")[0]["parameters"][1] == struct.pack("f", 2).hex()


@pytest.mark.filterwarnings("ignore:.*Triton's own launcher")
def test_tritons_launcher_gets_a_replaced_argument_too(driver):
    fill, out = ricci.from_triton(triton.jit(jit_kernels.fill)), torch.zeros(1)
    fill[lambda meta: meta.update(value=2.0) or (1,)](out, 1.0)
    assert driver.launches == [((1, 1, 1), (out, 2.0))]


def test_a_hook_may_change_its_configuration(driver, standin):
    config = triton.Config({"value": 0.0}, pre_hook=lambda args: config.kwargs.update(value=args["value"] + 1))
    standin.expect([8, 4])
    ricci.from_triton(triton.autotune([config], key=[])(triton.jit(jit_kernels.fill)))[1,](GpuTensor((1,)))
    assert standin.log("launch")[0]["parameters"][1] == struct.pack("f", 1).hex()


@pytest.mark.filterwarnings("error:.*Triton's own launcher")
def test_from_triton_may_be_inside_a_wrapper(driver, standin):
    out, guess = GpuTensor((1,)), triton.heuristics({"value": lambda args: 1.0})
    fill = ricci.from_triton(guess(ricci.from_triton(triton.jit(jit_kernels.fill))))
    fill[1,](out)
    assert python_calls_of(lambda: fill[1,](out)) == ["<lambda>"] and len(standin.log("launch")) == 2


def test_a_proxy_may_be_inside_a_wrapper(driver, standin):
    class Proxy:
        def __getattr__(self, name):
            return getattr(function, name)

    function = triton.jit(jit_kernels.fill)
    with ricci.patch_triton():
        triton.heuristics({"value": lambda args: 1.0})(Proxy())[1,](GpuTensor((1,)))
    assert len(standin.log("launch")) == 1


def test_a_heuristic_may_give_the_grid(driver, standin):
    fill, out = (
        triton.heuristics({"grid": lambda args: (2 * args["grid"][0],)})(triton.jit(jit_kernels.fill)),
        GpuTensor((8,)),
    )
    fill[3,](out, 1.0)
    ricci.from_triton(fill)[3,](out, 1.0)
    assert tuple(standin.log("launch")[0]["grid"]) == driver.launches[0][0] == (6, 1, 1)
    with pytest.raises(TypeError, match="multiple values"):
        ricci.from_triton(fill.fn)[3,](out, 1.0, warmup=True)


def test_tritons_caches_and_knobs_are_followed(driver, monkeypatch):
    function, out = triton.jit(jit_kernels.fill), GpuTensor((1,))
    fill = ricci.from_triton(function)
    kernels = [fill[1,](out, 1.0)]
    for change in (
        function.device_caches[0][0].clear,
        function.device_caches.clear,
        lambda: monkeypatch.setattr(triton.knobs.runtime, "debug", True),
    ):
        assert fill[1,](out, 1.0) is kernels[-1]
        change()
        kernels.append(fill[1,](out, 1.0))
    assert len(set(map(id, kernels))) == 4 and kernels[-1].metadata.debug


def test_each_gpu_has_its_own_kernel(driver, standin):
    function = triton.jit(jit_kernels.fill)
    tensors = []
    for index in 0, 1:
        with ricci.device(index):
            tensors.append(GpuTensor((1,)))
    for index in 0, 1, 1, 0:
        compiled = ricci.from_triton(function)[1,](tensors[index], 1.0)
        assert compiled in function.device_caches[index][0].values()
        assert standin.log("launch")[0]["device"] == index
    assert driver.device == 0


def test_replay_goes_through_a_graph(driver, standin):
    fill, out = triton.jit(jit_kernels.fill), GpuTensor((8,))
    with ricci.patch_triton(replay=True):
        for programs in range(1, 9):
            fill[programs,](out, 1.0)
    log = standin.log()
    assert [each["grid"][0] for each in log if each["call"] == "launch"] == list(range(1, 9))
    assert any("graph" in each["call"] for each in log)


def test_calls_keep_nothing(driver, standin):
    value, grid, out = float("1.5"), lambda meta: (1,), GpuTensor((1,))
    tuner = triton.autotune([triton.Config({"value": value}), triton.Config({"value": 2.5})], key=[])
    fill = triton.heuristics({"out": lambda args: args["out"]})(tuner(triton.jit(jit_kernels.fill)))
    counts = []
    for _ in range(3):
        compiled = ricci.from_triton(fill)[grid](out=out)
        with pytest.raises(TypeError):
            ricci.from_triton(fill)[lambda meta: 1](out=out)
        gc.collect(1)
        counts.append([sys.getrefcount(each) for each in (value, grid, out, compiled)])
    assert counts[1] == counts[2]


class Subclass(triton.runtime.Autotuner):
    def run(self, *args, **keywords):
        self.calls = getattr(self, "calls", 0) + 1
        return super().run(*args, **keywords)


def subclassed(function):
    return Subclass(function, function.arg_names, [triton.Config({}), triton.Config({}, num_warps=2)], [], None, None)


def test_a_subclass_keeps_its_own_run(driver, standin):
    fill, out = subclassed(triton.jit(jit_kernels.fill)), GpuTensor((1,))
    with ricci.patch_triton():
        for _ in range(3):
            fill[1,](out, 1.0)
    assert fill.calls == 3 and len(standin.log("launch")) == 2 + 3 and not driver.launches


def hooked(function, monkeypatch):
    function.add_pre_run_hook(lambda *args, **keywords: None)
    return function


def newer(function, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.0.0")
    return function


def linked(function, monkeypatch):
    (library,) = Path(triton.__file__).parent.glob("backends/nvidia/lib/libdevice*.bc")
    return triton.heuristics({"extern_libs": lambda args: (("own", str(library)),)})(function)


@pytest.mark.parametrize(
    ("change", "make", "reason"),
    [
        (hooked, lambda: GpuTensor((1,)), "pre-run hook"),
        (linked, lambda: GpuTensor((1,)), "linked with own"),
        (newer, lambda: GpuTensor((1,)), "this is 4.0.0"),
        (lambda function, _: subclassed(function), lambda: GpuTensor((1,)), "without ricci.patch_triton"),
        (lambda function, _: function, lambda: torch.zeros(1), "host memory"),
    ],
)
def test_the_rest_goes_to_triton_and_says_so_once(driver, standin, monkeypatch, change, make, reason):
    fill, out = ricci.from_triton(change(triton.jit(jit_kernels.fill), monkeypatch)), make()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for programs in 1, 2, 3:
            fill[programs,](out, 1.0)
    assert driver.launches[-3:] == [((programs, 1, 1), (out, 1.0)) for programs in (1, 2, 3)]
    assert not standin.log("launch")
    with pytest.raises(ricci.ArgumentError, match=reason), ricci.capture():
        fill[1,](out, 1.0)
    (warning,) = said
    assert reason in str(warning.message) and "fill goes" in str(warning.message) and warning.filename == __file__


@pytest.mark.parametrize(
    "call",
    [
        lambda fill, out: fill[1,](out),
        lambda fill, out: fill[1,](out, 1.0, 2.0),
        lambda fill, out: fill[1,](out, 1.0, out=out),
        lambda fill, out: fill[1,](out, 1.0, colour=1),
        lambda fill, out: fill[1,](out, [1.0]),
        lambda fill, out: fill[1,](out, *range(300)),
        lambda fill, out: fill[1](out, 1.0),
        lambda fill, out: fill[()](out, 1.0),
        lambda fill, out: fill[lambda meta: meta["BLOCK"]](out, 1.0),
    ],
)
def test_a_wrong_call_raises_what_it_does_in_triton(driver, standin, call):
    function, out = triton.jit(jit_kernels.fill), GpuTensor((1,))
    with pytest.raises((TypeError, LookupError)) as expected:
        call(function, out)
    with pytest.raises(expected.type) as raised:
        call(ricci.from_triton(function), out)
    assert str(raised.value) == str(expected.value) and not standin.log("launch")
