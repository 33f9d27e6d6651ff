"""What programs compute, and how Python calls them."""

import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.lang import assert_close, each, on_host
from support.standin import run_script

import ricci.lang
from ricci.lang.calls import calling

MLP = """\
struct Params { w1: f32[784, 256], b1: f32[256], w2: f32[256, 10], b2: f32[10] }

fn forward<B>(p: Params, x: f32[B, 784]) -> f32[B, 10] {
    let h = relu(x @ p.w1 + p.b1);   // B is any batch size
    h @ p.w2 + p.b2
}

fn loss<B>(p: Params, x: f32[B, 784], y: i32[B]) -> f32 {
    cross_entropy(forward(p, x), y)   // mean over the batch
}

fn step<B>(p: Params, x: f32[B, 784], y: i32[B], lr: f32) -> (Params, f32) {
    let (l, g) = value_and_grad(loss)(p, x, y);   // with respect to the first argument
    (p - lr * g, l)                               // arithmetic on a struct applies to each field
}
"""
RNG = np.random.default_rng(0)
SHAPES = {"w1": (784, 256), "b1": 256, "w2": (256, 10), "b2": 10}
PARAMS = {name: RNG.normal(0, 0.05, shape).astype("f4") for name, shape in SHAPES.items()}
IMAGES, LABELS = RNG.random((5, 784), "f4"), np.array([3, 1, 4, 1, 9], "i4")
X = RNG.normal(size=(2, 3, 4)).astype("f4")
INTEGERS = np.array([7, -7, 2**31 - 1, -(2**31)], "i4")


def first_loss():
    logits = np.maximum(IMAGES @ PARAMS["w1"] + PARAMS["b1"], 0) @ PARAMS["w2"] + PARAMS["b2"]
    return np.mean(np.log(np.exp(logits).sum(1)) - logits[range(5), LABELS])


@pytest.fixture
def mlp(reference):
    return ricci.lang.loads(MLP)


def test_a_model_trains_and_leaves_its_inputs_alone(device, tmp_path):
    (tmp_path / "mlp.ri").write_text(MLP)
    mlp, before = ricci.lang.load(str(tmp_path / "mlp.ri")), each(np.copy, PARAMS)
    first, loss = mlp.step(PARAMS, IMAGES, LABELS, 0.01)
    assert_close(loss, first_loss(), 1e-5 if device.is_reference else 1e-3)  # TF32
    kept, params = on_host(first), first
    for _ in range(80):
        params, loss = mlp.step(params, ricci.array(IMAGES), LABELS, lr=0.01)
    assert loss.numpy() < 0.2
    assert list(params) == list(SHAPES) and {array.device for array in params.values()} == {device}
    each(np.testing.assert_array_equal, (PARAMS, on_host(first)), (before, kept))


def test_torch_tensors(device, torch):
    module = ricci.lang.loads("fn f<A, B>(x: f32[A, B], y: bf16[A], s: f32) -> f32[B] { f32(y) @ x * s }")
    home = "cpu" if device.is_reference else f"cuda:{device.index}"
    x, y = torch.randn(4, 3, device=home, requires_grad=True).T, torch.randn(3, device=home).bfloat16()
    result = module.f(x, y, torch.tensor(2.0, device=home))
    torch.testing.assert_close(torch.from_dlpack(result), 2 * y.float() @ x.detach())


@pytest.mark.parametrize(
    "saved",
    [
        MLP.replace("\n", "\r\n").encode(),
        MLP.replace("\n", "\r").encode("utf-8-sig"),
        MLP.replace("    ", "\t").replace("any", "n'importe quelle é").rstrip().encode(),
        MLP.replace("any", "é").encode("cp1252"),
        MLP.encode("utf-16"),
        re.sub(r"(?<=[\w\]])(?=[\])>]| }\n)", ",", MLP).replace("//", "/* \n */ //").encode(),
    ],
    ids=["CRLF", "CR and a mark", "tabs, accents and no last newline", "a code page", "UTF-16", "trailing commas"],
)
def test_source_as_people_save_it(reference, tmp_path, saved):
    (tmp_path / "mlp.ri").write_bytes(saved)
    assert_close(ricci.lang.load(tmp_path / "mlp.ri").loss(PARAMS, IMAGES, LABELS), first_loss())


MEANINGS = [
    ("f32", "1 + 2 * 3 - 8 / 16 - -1", 7.5),
    ("f32", "1 / sqrt(f32(K)) + 1 / K + .5e1 + 1_000. + SCALE", 1005.75 + 3**0.5),
    ("f32[B, T, K]", "x / T + zeros([K])", X / 3),
    ("i32[4]", "i / 2", [3, -3, 2**30 - 1, -(2**30)]),
    ("i32[4]", "i % 4", [3, -3, 3, 0]),
    ("i32[4]", "i + 1", [8, -6, -(2**31), 1 - 2**31]),
    ("i32[4]", "i / 0 + i % 0", [0] * 4),
    ("i32[4]", "i32(stack([-1.9, 1e20, -inf, inf - inf]))", [-1, 2**31 - 1, -(2**31), 0]),
    ("bool[4]", "!(i > 0) && i != -7 || i == 7 | false", [True, False, False, True]),
    ("bf16[B, T, K]", "bf16(x) * 1.01 + 1", X.astype(bfloat16) * bfloat16(1.01) + bfloat16(1)),
    ("bf16", "sum(bf16(zeros([1000])) + 1)", 1000),
    ("bf16[4]", "where(i > 0, 1, 0.5)", [1, 0.5, 1, 0.5]),
    ("f32[T]", "sum(x, axis = [0, -1])", X.sum((0, 2))),
    ("f32[1, 1, 1]", "mean(x, keepdims = true)", X.mean(keepdims=True)),
    ("i32[B, K]", "argmax(x, axis = 1)", X.argmax(1)),
    ("i32", "argmax(stack([1, inf - inf, 3]))", 1),
    ("f32[B, 2*T, K]", "concat([x, -x], axis = 1)", np.concatenate([X, -X], 1)),
    ("f32[B, T, K, 2]", "stack([x, -x], axis = -1)", np.stack([X, -X], -1)),
    ("f32[B*T, K]", "reshape(x, [-1, K])", X.reshape(6, 4)),
    ("f32[K, B, T]", "transpose(x, [2, 0, 1])", X.transpose(2, 0, 1)),
    ("f32[B, 1, 1]", "x[:, None, -1, 0..1]", X[:, None, -1, :1]),
    ("f32[T]", "x[-1][..., K - 1]", X[-1, :, 3]),
    ("f32[T, K]", "stack(for t in 0..T { reshape(x, [B, T*K])[0, t*K:(t + 1)*K] })", X[0]),
    ("f32[B, 2, K]", "gather(x, stack([2, 0]), axis = 1)", X[:, [2, 0]]),
    ("f32[T]", "x[0] @ x[-1, 0]", X[0] @ X[1, 0]),
    ("f32", "x[0, 0] @ x[-1, 0]", X[0, 0] @ X[1, 0]),
    ("f32[B, T]", "x[0, 0] @ transpose(x)", X @ X[0, 0]),
    ("(f32, i32)", "for t in 1..T with (a, n) = (0.0, 0) { (a + x[0, t - 1, 0], n + t) }", (X[0, :2, 0].sum(), 3)),
    ("i32", "for a in 0..4 with n = 0 { for b in 0..a with n = n { n + i32([1, 10, 100][b]) } }", 123),
    ("[f32; 2]", "for v in [1.0, 2, 3][1:] { v * v }", [4, 9]),
    ("f32", "((1.0, (2.0, 3.0)), 4).0.1.0", 2),
    ("f32[K]", "zeros(([Moments<K>; 2], Adam<Moments<2*K>>)).0[1].mean", [0] * 4),
    ("(bool, bool, i32)", "(T < K, T > K, 1 << T)", (True, False, 8)),
    ("i32[4]", "i & 0xf_F", [7, 249, 255, 0]),
    ("i32", "i32(i64(6364136223846793005) % 1000)", 5),
    (
        "Pair<f32[K]>",
        "abs(-Pair { a: x[0, 0], b: [x[0, -1]; 2] }) * 2",
        {"a": 2 * abs(X[0, 0]), "b": [2 * abs(X[0, -1])] * 2},
    ),
    ("f32", "{ let p = Pair { a: 3.0, b: [-4.0, 12.0] }; sqrt(sum(p * p)) + sum(where(p > 0, 0, p)) }", 9),
    ("f32", "{ let mean = mean(x); let max = max(x); mean + max + mean(x) }", 2 * X.mean() + X.max()),
    ("f32[B, T, K]", "normalize(x, eps = 1)", (X - X.mean(2, keepdims=True)) / (X.var(2, keepdims=True) + 1) ** 0.5),
    ("f32[2]", "log_softmax(stack([1000.0, -1000]))", [0, -2000]),
    ("f32", "relu(inf - inf)", np.nan),
]


@pytest.mark.parametrize(("type", "text", "expected"), MEANINGS, ids=[text for _, text, _ in MEANINGS])
def test_meanings(reference, type, text, expected):
    module = ricci.lang.loads(f"""const SIDE = 12 / 4; const SCALE = sqrt(SIDE);
        struct Pair<P> {{ a: P, b: [P; SIDE - 1] }}
        fn f<B, T, K>(x: f32[B, T, K], i: i32[4]) -> {type} {{ {text} }}""")
    result = module.f(X, INTEGERS)
    assert_close(result, expected, 0 if type.startswith("i32") else 1e-5)
    if isinstance(result, ricci.Array):
        assert result.dtype.name == {"f32": "float32", "i32": "int32", "bf1": "bfloat16", "boo": "bool"}[type[:3]]


def test_a_temporary_is_not_written_over_while_a_view_of_it_is_needed(reference):
    module = ricci.lang.loads("""fn f<N>(x: f32[N, N]) -> (f32[N, N], f32[N, N], f32[N*N], i32[N]) {
        let y = x + 1;
        let turned = transpose(y);
        let z = y * 2;
        (z + turned + transpose(z), x, reshape(x, [N*N]) + 1, iota(N) + i32(x[0]))
    }""")
    x = np.arange(9, dtype="f4").reshape(3, 3)
    for _ in range(2):
        assert_close(module.f(x), (2 * x + 3 * x.T + 5, np.arange(9).reshape(3, 3), np.arange(9) + 1, [0, 2, 4]))


@pytest.mark.filterwarnings("error")
def test_clamping_a_temporary_gives_no_warning(reference):
    module = ricci.lang.loads("fn f<..S>(x: f32[..S]) -> f32[..S] { minimum(maximum(2 * x, -1), 1) }")
    assert_close(module.f(X), np.clip(2 * X, -1, 1))


def test_temporaries_that_need_no_input_are_freed_too(reference):
    module = ricci.lang.loads("fn f() -> i32 { max(for i in 0..1000 with h = iota(16000) { h + 1 }) }")
    tracemalloc.start()
    try:
        assert module.f().numpy() == 16999
        assert tracemalloc.get_traced_memory()[1] < 20e6  # all of them take 64e6
    finally:
        tracemalloc.stop()


def test_a_type_generic_takes_any_tree_and_adam_keeps_f32_moments(reference):
    module = ricci.lang.loads("")
    p = {"z": [np.ones(2, bfloat16), (np.float32(1),)], "a": 1.0}
    state = module.adam_init(p)
    for _ in range(2):
        p, state = module.adam(p, {"a": -3.0, "z": [np.ones(2, bfloat16), (0.0,)]}, state, 0.25)
    assert_close(p, {"a": 1.5, "z": [[0.5, 0.5], (1,)]})
    assert (p["z"][0].dtype, state["v"]["z"][0].dtype, state["step"].numpy()) == (bfloat16, np.float32, 2)
    assert (type(p["z"]), type(p["z"][1])) == (list, tuple)


def test_a_cast_of_a_type_generic_may_come_before_it(reference):
    module = ricci.lang.loads("""fn update<P>(state: Adam<P>, p: P) -> P { adam(p, p, state, 0.25).0 }
        fn add<P>(wide: f32(P), p: P) -> P { P(wide) + p }
        fn twice(x: bf16[2]) -> bf16[2] { add(f32(x), x) }""")
    p = np.ones(2, bfloat16)
    assert_close((module.update(module.adam_init(p), p), module.twice(p)), ([0.75] * 2, [2] * 2))


def test_defaults(reference):
    module = ricci.lang.loads("""fn f<E, N>(s: E = 2, x: E[N] = zeros([2]), t: (f32, bf16) = (0, 1)) -> (E[N], bf16) {
            (x + s, t.1)
        }
        fn g() -> (f32[2], bf16) { f() }""")
    assert_close([module.f(), module.g()], [([2, 2], 1)] * 2)


def test_imports_and_constants(reference, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    files = {
        "main.ri": 'import "lib/layers.ri"; import "lib/sizes.ri"; fn f(x: f32[D]) -> f32[D] { twice(relu(x)) }\n'
        "fn relu(x: f32[D]) -> f32[D] { x + RAMP } const RAMP: f32[D] = f32(iota(D));",
        "lib/layers.ri": 'import sizes; import "../main.ri"; fn twice(x: f32[D]) -> f32[D] { x / HALF }',
        "lib/sizes.ri": "const D = 2; const HALF = 1 / D;",
        "clash.ri": 'import "lib/sizes.ri"; import "wrong.ri";',
        "wrong.ri": "const D = 3;\nfn g() -> f32 { y }",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    module = ricci.lang.load(tmp_path / "main.ri")
    assert_close(module["f"](np.float32([-1, 1])), [-2, 4])
    assert (module.D, module.HALF, module.RAMP.numpy().tolist()) == (2, 0.5, [0, 1])
    monkeypatch.chdir(tmp_path)
    assert ricci.lang.load('import "lib/sizes.ri";').D == 2
    with pytest.raises(ricci.CompileError, match=r"(?s)`D` is defined twice\n --> clash.ri:1:31"):
        ricci.lang.load("clash.ri")
    with pytest.raises(ricci.CompileError, match="--> wrong.ri:2:17"):
        ricci.lang.loads("import wrong;")


def test_each_shape_is_specialized_once(mlp, monkeypatch):
    made, compiled = [], calling.compiled
    monkeypatch.setattr(calling, "compiled", lambda *args, **more: made.append(args) or compiled(*args, **more))
    monkeypatch.setattr(calling, "MAX_SPECIALIZATIONS", 2)

    def step(rows):
        with ricci.device("cpu"):
            return float(mlp.step(PARAMS, IMAGES[:rows], LABELS[:rows], rows / 10)[1].numpy())

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(step, [2, 3] * 8))) == 2
    assert len(made) == 2
    for rows in (2, 4, 2, 3):
        step(rows)
    assert len(made) == 4


def test_dims(reference):
    module = ricci.lang.loads("fn f<H, K>(x: f32[H*K]) -> f32[H] { sum(reshape(x, [H, K]), axis = 1) }")
    x = np.ones(12, "f4")
    assert_close((module.f(x, dims={"H": 4}), module.f(x, dims={"K": 4})), ([3] * 4, [4] * 3))
    for dims, message in [
        (None, 'determines H. Pass dims={"H": SIZE}'),
        ({"H": 5}, r"`x` must be f32\[5\*K\] \(H is 5, from dims\), but is f32\[12\]"),
        ({"h": 4}, "no dimension 'h'"),
        ({"H": 0}, "from 1 to"),
        ({"H": 4.0}, "an integer"),
        (4, "dims is a dict"),
    ]:
        with pytest.raises(ricci.ArgumentError, match=message):
            module.f(x, dims=dims)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": LABELS[:4]}, r"`y` must be i32\[5\] \(B is 5, from `x`\), but is i32\[4\]"),
        ({"y": LABELS[:, None]}, r"is i32\[5, 1\]. Reshape it"),
        ({"y": LABELS.astype("int64")}, r"`y` must be i32\[5\], but is i64\[5\]. Convert it to int32"),
        ({"y": LABELS.astype("int16")}, "`y` holds int16, where i32 is needed. Convert it to int32"),
        ({"y": LABELS.astype("f4")}, "Convert it to int32"),
        ({"y": LABELS.tolist()}, "but got a list. Pass a NumPy"),
        ({"x": IMAGES.astype("f8")}, "holds float64.*Convert it to float32"),
        ({"x": IMAGES[:0]}, "a dimension is 1 or more"),
        ({"x": np.ma.masked_less(IMAGES, 0.5)}, "masked"),
        ({"x": 1.0}, r"must be f32\[5, 784\].* but is f32\."),
        ({"p": PARAMS | {"w1": PARAMS["w1"].T}}, r"`p.w1` must be f32\[784, 256\].*Transpose it"),
        ({"p": {"w_1": 0, "b1": 0}}, "has the key 'w_1'.*Did you mean 'w1'"),
        ({"p": {"w1": 0, "b1": 0}}, "lacks w2, b2"),
        ({"p": list(PARAMS.values())}, "Pass a dict of w1, b1, w2, b2"),
        ({"lr": "0.1"}, "the str '0.1'"),
        ({"lr": 1e39}, "cannot hold"),
        ({"lr": 10**400}, "cannot hold"),
        ({"lr": True}, "must be f32, but is bool"),
        ({"lrr": 0.1}, "no parameter `lrr`. Did you mean 'lr'"),
        ({"B": 5}, "Pass dims="),
    ],
)
def test_wrong_arguments(mlp, changes, message):
    arguments = {"p": PARAMS, "x": IMAGES, "y": LABELS, "lr": 0.1}
    mlp.step(**arguments)  # so that a cached specialization is there to be misused
    with pytest.raises(ricci.ArgumentError, match=message):
        mlp.step(**arguments | changes)


@pytest.mark.filterwarnings("error")
def test_narrow_numpy_scalars_are_numbers(reference):
    module = ricci.lang.loads("fn f(x: f32, i: i32) -> f32 { x + f32(i) }")
    assert_close(module.f(np.float16(2), np.uint8(3)), 5)


def test_a_bf16_result_that_does_not_fit_in_memory(reference, monkeypatch):
    def refuse(value):
        raise MemoryError

    monkeypatch.setattr("ricci.runtime.memory.array", refuse)
    with pytest.raises(ricci.RicciError, match=r"no memory for bf16\[4\]"):
        ricci.lang.loads("fn f() -> bf16[4] { zeros(bf16[4]) }").f()


def test_other_wrong_calls(mlp):
    module = ricci.lang.loads("fn f<L>(a: [f32; L], b: [i32; L], t: (f32, f32)) -> f32 { a[0] }")
    closed, endless = ricci.zeros(1, "float32"), []
    closed.close()
    endless.append(endless)
    for call, message in [
        (lambda: mlp.loss(PARAMS), r"needs x, y too. It is loss<B>\(p: Params"),
        (lambda: mlp.relu(1, 2), "takes 1 argument, but got 2"),
        (lambda: mlp.relu(1, x=2), "twice"),
        (lambda: mlp.relu(closed), "is closed"),
        (lambda: mlp.relu(endless), "nested more than 32"),
        (lambda: mlp.softmax(LABELS[0] > 0), "must be bool"),
        (lambda: mlp.layernorm(LABELS, LABELS, LABELS > 0), r"\(E is i32, from `x`\)"),
        (lambda: mlp.relu(LABELS > 0), "needs numbers for T"),
        (lambda: mlp.setp, "no function or constant 'setp'. Did you mean 'step'"),
        (lambda: module.f([1, 2], [1], (1, 2)), r"`b` must have 2 items \(L is 2, from `a`\), but has 1"),
        (lambda: module.f([], [], (1, 2)), "got 0 items"),
        (lambda: module.f([1], [0.5], (1, 2)), r"`b\[0\]` must be i32"),
        (lambda: module.f([1], [2**31], (1, 2)), "cannot hold"),
        (lambda: module.f([1], [1], (1,)), "got 1 item"),
        (lambda: ricci.lang.load("nowhere.ri"), "there is no such file"),
        (lambda: ricci.lang.load(b"fn"), "takes a path"),
    ]:
        with pytest.raises(ricci.ArgumentError, match=message):
            call()
    assert not hasattr(mlp, "setp") and "step" in dir(mlp)


@pytest.mark.parametrize("label", [10, -1, 2**31 - 1])
@pytest.mark.parametrize("function", ["loss", "grad(loss)"])
def test_an_index_out_of_range_is_reported_where_the_program_uses_it(reference, label, function):
    module = ricci.lang.loads(f"{MLP} fn f(p: Params, x: f32[2, 784], y: i32[2]) -> f32 {{ sum({function}(p, x, y)) }}")
    with pytest.raises(IndexError, match=rf"index {label}, at \[1\].*axis of 10.*\n --> <source>:9:5"):
        module.f(PARAMS, IMAGES[:2], np.array([0, label], "i4"))


def test_importing_ricci_does_not_load_the_language_nor_checking_numpy():
    script = (
        "import sys, ricci; print('ricci.lang' in sys.modules); ricci.lang.loads(''); print('numpy' in sys.modules)"
    )
    assert run_script(script).split() == ["False", "False"]
