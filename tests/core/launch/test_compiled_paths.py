"""Each way of calling runs no Python of Ricci's, and `explain` says so. The frameworks' rows are in
test_beside_frameworks.py."""

import ctypes
import types

import numpy as np
import pytest
from support.echo import address, echo_ptx
from support.foreign import ExchangeArray, InterfaceArray
from support.frames import python_run_by

import ricci
from ricci import templates

ROWS = [
    "go(a, b, c, 256)",
    "add[1, 256](a, b, c, 256)",
    "add.over(256)(a, b, c, 256)",
    "add.over((16, 16), shared=1024)(a, b, c, 256)",
    "add.configure(1, 256, shared=1024, stream=own)(x, y, z, 256)",
    "go(a, b, c, n32)",
    "go(a, b, c, nc)",
    "go(a, None, c, True)",
    "go(ricci.strided(a), b, c, 256)",
    "packed(ricci.pack('const f32*, const f32*, f32*, i32', a, b, c, 256))",
    "mapped(ricci.TensorMap(a, (16,)))",
    "go(x, y, ricci.empty(256, 'float32'), 256)",
    "go(x, y, ricci.empty((16, 16), np.float32), 256)",
    "go(x, y, ricci.empty(subclassed_shape, x.dtype), 256)",
    "vector_add(a, b, c)",
    "vector_add(*lists[:3])",
    "total(a, out)",
    "adam(*lists, 3, lr=0.1, betas=(0.9, 0.95))",
    "adam(*lists, out, lr=out)",
    "adam(*(each[0] for each in lists), 3)",
    "clip_norm(lists[0], 1.0, out)",
    "graph.launch()",
]


def load(types, signature):
    return ricci.load(echo_ptx(types)).kernel("echo", signature)


@pytest.fixture
def scope(standin):
    x, y, z, *rows = (ricci.zeros(256, "float32") for _ in range(3 + 4 * 100))
    a, b, c, *rows = map(ExchangeArray, (x, y, z, *rows))
    add = load(["u64", "u64", "u64", "u32"], "const f32* a, const f32* b, f32* c, i32 n")
    go, packed, mapped = add[1, 256], load(["b8[32]"], "bytes[32]")[1, 1], load(["b8[128]"], "tensormap")[1, 1]
    lists, out, own = [rows[at::4] for at in range(4)], ricci.zeros(1, "float32"), ricci.Stream()
    with ricci.capture() as graph:
        z.copy_from(ricci.pinned(256, "float32"))
        go(x, y, z, 256)
    scope = dict(locals(), ricci=ricci, np=np, n32=np.int32(256), nc=ctypes.c_int(256), total=templates.sum())
    scope["subclassed_shape"] = type("Size", (tuple,), {})((16, 16))  # as PyTorch's is
    scope |= {name: getattr(templates, name)() for name in ("vector_add", "adam", "clip_norm")}
    yield scope
    scope.clear()


def test_each_row_runs_no_python(standin, scope):
    with standin.keeping():  # the templates' code
        assert {row: ran for row in ROWS if (ran := python_run_by(lambda row=row: eval(row, scope)))} == {}


def test_no_row_goes_through_the_ordering_of_streams(standin, scope, monkeypatch):
    """Only that changes the thread's capture mode. RICCI_DEVICE is set, since reading it must not run Python either."""
    monkeypatch.setenv("RICCI_DEVICE", "cuda")

    def is_ordered(row):
        assert python_run_by(lambda: eval(row, scope)) == []
        standin.log()
        ricci.empty(256, "float32")  # for the pool, which the log has emptied
        standin.set(watches_gil=1)
        eval(row, scope)
        standin.set(watches_gil=0)
        return "cuThreadExchangeStreamCaptureMode" in [each["name"] for each in standin.log("with the GIL")]

    with standin.keeping():
        assert is_ordered("go.repeat(1, a, b, c, 256)")
        assert [row for row in ROWS if is_ordered(row)] == []


def test_the_watch_sees_python(scope):
    assert "read" in python_run_by(lambda: scope["go"](InterfaceArray(scope["x"]), None, None, 0))


@pytest.mark.parametrize("row", [row for row in ROWS if row.startswith(("go(", "add", "packed", "mapped"))])
def test_explain_finds_each_row_direct_and_launches_nothing(standin, scope, row):
    eval(row, scope)
    standin.log()
    opening = row.index("(") if row.startswith(("go", "packed", "mapped")) else row.rindex("(")
    explanation = eval(f"{row[:opening]}.explain{row[opening:]}", scope)
    assert (explanation.fast, explanation.path, explanation.reason) == (True, "direct", None)
    assert standin.log("launch", "wait", "record") == []


def test_explain_says_what_would_be_sent(standin, scope):
    x, own = scope["x"], scope["own"]
    explanation = scope["add"].configure((2, 3), 64, shared=16, stream=own).explain(x, None, x[4:], -2)
    assert [data for _, data in explanation.parameters] == [*map(address, (x.ptr, 0, x.ptr + 16)), b"\xfe\xff\xff\xff"]
    assert (explanation.stream, explanation.path, explanation.device) == (own.handle, "ordered", x.device)
    assert str(explanation).splitlines()[:2] == [
        "echo: grid (2, 3, 1), block (64, 1, 1), 16 bytes of dynamic shared memory",
        f"On GPU 0 (Stand-in), stream {own.handle:#x}",
    ]
    assert str(explanation).endswith("argument 4 (i32 n): 0xfffffffe")


def test_explain_gives_the_reason_for_a_slow_call(standin, scope):
    go, x = scope["go"], scope["x"]
    slow = go.explain(x, InterfaceArray(x, stream=77), None, 1)
    assert (slow.fast, slow.path, slow.stream) == (False, "general", 77)
    assert "argument 2 (const f32* b): this support.InterfaceArray has no DLPack exchange table" in slow.reason
    with ricci.capture():
        assert "being captured" in go.explain(x, x, x, 1).reason
    with ricci.device("cpu"):
        assert "reference device" in go.explain(None, None, None, 1).reason
    assert "list's addresses" in load(["u64"], "f32**")[1, 1].explain([x]).reason
    with pytest.raises(ricci.ArgumentError, match="takes 4 arguments"):
        go.explain(x)


def test_real_cupy_arrays_are_read_by_their_attributes(standin):
    """Such an array needs no GPU until it is computed with."""
    cupy = pytest.importorskip("cupy")
    backing, launcher = ricci.zeros(64, "float32"), load(["u64"], "f32* x")[1, 1]

    def wrap(start, *shape, dtype="float32", strides=None):
        memory = cupy.cuda.UnownedMemory(start, 256, types.SimpleNamespace(), 0)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)

    launcher(wrap(backing.ptr, 8, 8))
    for array, offset in ((wrap(backing.ptr, 8, 8)[2:], 64), (ricci.strided(wrap(backing.ptr, 8, 8).T), 0)):
        explanation = launcher.explain(array)
        assert (explanation.path, explanation.parameters[0][1]) == ("direct", address(backing.ptr + offset))
    for wrong, message in (
        (wrap(backing.ptr, 8, 8).T, "not C-contiguous"),
        (wrap(backing.ptr, 8, dtype="int32"), "int32"),
        (wrap(backing.ptr + 2, 8), "align|multiple"),
        (wrap(4096, 8), "cannot read|not GPU memory"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            launcher(wrong)
