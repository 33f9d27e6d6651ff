"""The built-in functions and the prelude against NumPy and PyTorch, on both back ends."""

import numpy as np
import pytest
from support import toolkit
from support.lang import on_host
from support.lang_ptx import DTYPES, assert_near, compare, compiling_for, kinds_of, normal, plan_of

import ricci.lang
from ricci.lang.gpu import sorting


@pytest.fixture(params=["numpy", "ptx"])
def loads(request, device):
    return lambda source: ricci.lang.loads(source, backend=request.param, tf32=False)


def assert_same(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(*(x.astype("f8") if x.dtype.kind == "V" else x for x in (got, want)))


def test_sums_in_dimensions(loads):
    module = loads("""type Ids<B, T> = i64[B, T];
    fn shifted<B, T>(ids: Ids<B, T + 1>) -> (Ids<B, T>, Ids<B, T>) { (ids[:, :T], ids[:, 1:]) }
    fn joined<B, S, T>(a: Ids<B, S>, b: Ids<B, T>) -> Ids<B, S + T - 1> { shifted(concat([a, b], axis = 1)).1 }
    fn split<B, T>(x: i64[B*T + B], like: i64[B]) -> Ids<B, T + 1> { reshape(x, [B, -1]) }""")
    ids = np.arange(6).reshape(2, 3)
    assert [x.numpy().tolist() for x in module.shifted(ids)] == [[[0, 1], [3, 4]], [[1, 2], [4, 5]]]
    assert module.joined(ids, ids[:, :1]).numpy().tolist() == [[1, 2, 0], [4, 5, 3]]
    assert module.split(ids.ravel(), ids[:, 0]).shape == (2, 3)
    with pytest.raises(ricci.ArgumentError, match=r"must be i64\[2, T \+ 1\].* but is i64\[2, 1\]"):
        module.shifted(ids[:, :1])


def test_new_words_are_not_reserved(reference):
    module = ricci.lang.loads("""const u8 = 2; struct i64 { type: f32 } type extern = f32;
    fn f16<i8>(scan: f32[i8]) -> extern { sum(scan) * i8 * u8 }
    fn sort(map: i64) -> f32 { map.type }
    fn f(key: f32[3]) -> f32 { let type = f16(key); sort(i64 { type }) }""")
    assert module.f(np.ones(3, "f4")).item() == 18


@pytest.mark.parametrize("dtype", ["i8", "u8", "i32", "i64"])
def test_integers_and_their_bits(loads, dtype):
    limits = np.iinfo(DTYPES[dtype])
    edges = np.array([0, 1, 2, 7, 8, 31, 32, 64, 100, limits.max, limits.min, limits.max // 3], DTYPES[dtype])
    x, y = (each.ravel() for each in np.meshgrid(edges, -edges if dtype == "i32" else edges))
    wanted = {"x + y": x + y, "x * y": x * y, "-x": -x, "abs(x)": abs(x), "x & y": x & y, "x | y": x | y, "!x": ~x}
    wanted |= {"xor(x, y)": x ^ y, "x << y": x << y, "x >> y": x >> y, "x >> 1 + 1 & 15": x >> 2 & 15}
    wanted |= {"x % 7": np.fmod(x, 7), "x / 7": (x - np.fmod(x, 7)) // 7, "cumsum(x)": x.cumsum(dtype=x.dtype)}
    wanted |= {"sort(x)": np.sort(x), "0 * x + sum(x)": 0 * x + x.sum(dtype=x.dtype), "0 * x + max(x)": 0 * x + x.max()}
    wanted |= {"E(i8(x))": x.astype("i1").astype(x.dtype), "E(i64(x) * 257)": (x.astype("i8") * 257).astype(x.dtype)}
    source = f"fn f<E, N>(x: E[N], y: E[N]) -> [E[N]; {len(wanted)}] {{ [{', '.join(wanted)}] }}"
    module = loads(source + f"fn g(x: f32[5], n: {dtype}) -> ({dtype}[5], f32) {{ ({dtype}(x), f32(n)) }}")
    for got, want in zip(on_host(module.f(x, y)), wanted.values(), strict=True):
        assert_same(got, want)
    whole, number = module.g(np.array([np.nan, 1e30, -np.inf, 2.9, -0.9], "f4"), int(limits.max))
    assert whole.numpy().tolist() == [0, limits.max, limits.min, 2, 0] and number.item() == np.float32(limits.max)


def test_f16_and_wide_products(device):
    source = """fn f<E>(a: E[40, 24], b: E[24, 9], s: E) -> (E[40, 24], E[40, 9], f32[40, 9], E[40, 24]) {
        (a * a * s + 0.1, a @ b, f32(a) @ f32(b), causal_attention(a, a, a))
    }"""
    for dtype in ("f16", "bf16"):
        a, b = normal(40, 24, dtype=dtype), normal(24, 9, dtype=dtype)
        function = compare(source, a, b, 2.0**14, tolerance=2e-2)
        scaled, _, wide, _ = on_host(function(a, b, 2.0**14))
        with np.errstate(over="ignore"):
            assert_same(scaled, a * a * a.dtype.type(2**14) + a.dtype.type(0.1))
        assert_near(wide, a.astype("f4") @ b.astype("f4"), 1e-6)
        products = [kernel.ptx for kernel in plan_of(function).kernels if kernel.name.startswith("matmul")]
        assert len(products) == 2 and all(f".f32.{dtype}.{dtype}.f32" in ptx for ptx in products)


def test_erf_floor_and_round(loads, torch):
    x = np.concatenate([np.linspace(-7, 7, 1401), [1e-30, -0.0, 2.5, -3.5, 1e30, np.inf, -np.inf, np.nan]]).astype("f4")
    erf, floor, rounded = on_host(loads("fn f<N>(x: f32[N]) -> [f32[N]; 3] { [erf(x), floor(x), round(x)] }").f(x))
    np.testing.assert_allclose(erf, torch.tensor(x).double().erf(), 1e-6)
    np.testing.assert_array_equal([floor, rounded], [np.floor(x), np.round(x)])


@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((5, 3), 1), ((33, 2), 0), ((2, 1025), 1), ((2100,), 0)])
def test_sorting_and_running_sums(loads, torch, shape, axis):
    k, type = min(shape[axis], 3), str(list(shape))
    top = str([k if at == axis else n for at, n in enumerate(shape)])
    module = loads(f"""fn f(x: f32{type}) -> (f32{type}, i32{type}, (f32{top}, i32{top})) {{
        (sort(x, {axis}), argsort(x, {axis}), top_k(x, {k}, {axis}))
    }}
    fn running(x: f32{type}) -> f32{type} {{ cumsum(x, {axis}) }}""")
    x = np.round(normal(*shape), 1)  # with ties, and both zeros
    x.ravel()[-4:-1] = [np.inf, -np.inf, -np.nan][: x.size - 1]
    ordered, order, (values, places) = on_host(module.f(x))
    assert_same(ordered, np.sort(x, axis))
    assert (order == np.argsort(x, axis, "stable")).all()
    want = (each.narrow(axis, 0, k).numpy() for each in torch.tensor(x).sort(dim=axis, descending=True, stable=True))
    np.testing.assert_array_equal([values, places], list(want))
    with np.errstate(invalid="ignore"):
        assert_near(module.running(x).numpy(), x.cumsum(axis, "f8").astype("f4"), 1e-6)


@pytest.mark.parametrize(
    ("shape", "k", "dtype", "pairs", "kinds"),
    [
        ((3, 70), 2, "f32", 1 << 25, {"select"}),
        ((2, 1031), 5, "bf16", 1, {"select", "rows"}),
        ((2203,), 16, "i8", 1, {"select", "rows"}),
        ((1500,), 20, "f32", 1, {"merge", "select", "rows"}),
    ],
)
def test_top_k_sorts_no_whole_row(device, monkeypatch, shape, k, dtype, pairs, kinds):
    monkeypatch.setattr(sorting, "_MAX_PAIRS", pairs)
    x = normal(*shape, dtype=dtype)
    x[..., -2:], x[..., 7:40:3] = 127, x.max()  # in the piece that is padded, and ties across pieces
    if dtype != "i8":
        x[..., 50] = np.nan
    sizes = ", ".join(map(str, (*shape[:-1], k)))
    function = compare(f"fn f(x: {dtype}{list(shape)}) -> i32[{sizes}] {{ top_k(x, {k}).1 }}", x)
    assert set(kinds_of(function)) - {"map"} == kinds
    for row in (x, np.full_like(x, -128)):
        want = np.argsort(-np.nan_to_num(row.astype("f8"), nan=np.inf), kind="stable")[..., :k]
        assert (function(row).numpy() == want).all()


def test_top_k_of_too_few(reference):
    with pytest.raises(ricci.CompileError, match=r"(?s)3 elements do not fit in f32\[2\].*<source>:1"):
        ricci.lang.loads("fn f<N>(x: f32[N]) -> (f32[3], i32[3]) { top_k(x, 3) }").f(normal(2))


CACHE = """fn f<S, N>(cache: f32[2, S, 4], rows: f32[2, N, 4], at: i64, pick: i32) -> (f32[2, S, 4], f32[2, 3, 4]) {
    let cache = update(cache, rows, at, axis = 1);
    (cache, slice(cache, pick, 3, axis = 1))
}"""


@pytest.mark.parametrize("donate", [(), "cache"])
def test_slices_and_updates_at_an_offset(loads, donate):
    function, want = loads(CACHE).f, normal(2, 9, 4)
    cache, rows = ricci.array(want), normal(2, 2, 4)
    for at in (0, 7, 3):
        cache, part = function(cache, rows, at, 2, donate=donate)
        want[:, at : at + 2] = rows
        assert (cache.numpy() == want).all() and (part.numpy() == want[:, 2:5]).all()
    for at, pick, message in [
        (8, 0, "With the offset 8, part of a slice of 2 is outside an axis of 9. Use 0 to 7."),
        (-1, 0, "With the offset -1,"),
        (2**32, 0, "With the offset 2147483647,.* shown as the nearest i32"),
        (5, 7, "With the offset 7, part of a slice of 3 .* Use 0 to 6."),
    ]:
        for wrap in (int, lambda n: ricci.array(np.array(n, "i8" if n is at else "i4"))):  # noqa: B023
            with pytest.raises(IndexError, match=message):
                function(cache, rows, wrap(at), wrap(pick), donate=donate)
                ricci.synchronize()
            assert (cache.numpy() == want).all()


def test_writing_one_row_takes_one_launch_and_a_wrong_offset_changes_nothing(device):
    source = (
        "fn f(cache: f32[2, 9, 4], row: f32[2, 1, 4], at: i32) -> f32[2, 9, 4] { update(cache, row, at, axis = 1) }"
    )
    function, want, row = ricci.lang.loads(source, backend="ptx").f, normal(2, 9, 4), normal(2, 1, 4)
    cache = function(ricci.array(want), row, ricci.array(np.array(8, "i4")), donate="cache")
    want[:, 8:] = row
    with pytest.raises(IndexError, match="index 9"):
        function(cache, 2 * row, ricci.array(np.array(9, "i4")), donate="cache")
        ricci.synchronize()
    assert (cache.numpy() == want).all() and kinds_of(function) == ["update"]


def test_an_update_of_a_donated_array_touches_only_its_rows(reference):
    arguments = np.empty((2, 100_000, 4), "f4"), normal(2, 1, 4), 0, 0
    text = ricci.lang.loads(CACHE).f.explain(*arguments, donate="cache")
    assert all("[1, " in line for line in text.splitlines() if line.startswith("    "))


RANDOM = """fn f<N>(seed: i64) -> (i64, f32[N], f32[N], f32[N], f32[N], i32[N]) {
    let k = key(seed);
    let logits = zeros([N, 4]) + log(stack([0.1, 0, 0.6, 0.3]));
    let dropped = dropout(zeros([N]) + 3, 0.25, fold(k, 2));
    (k, uniform(k, [N]), normal(fold(k, 0), [N]), gumbel(fold(k, 1), [N]), dropped, sample(logits, fold(k, 3)))
}"""


def test_a_seed_gives_the_same_bits_on_every_back_end(device):
    on_cpu, as_ptx = (ricci.lang.loads(RANDOM, backend=backend).f for backend in ("numpy", "ptx"))
    for seed in (0, -5, 2**40):
        for got, want in zip(
            on_host(as_ptx(seed, dims={"N": 1001})), on_host(on_cpu(seed, dims={"N": 1001})), strict=True
        ):
            assert got.tobytes() == want.tobytes()
    assert len(as_ptx._caller.cache) == 1
    assert on_cpu(0, dims={"N": 1})[0].item() % 2**64 == 0xE220A8397B1DCDAF  # SplitMix64's first number


def test_random_numbers_have_their_distributions(reference):
    stats, function = pytest.importorskip("scipy.stats"), ricci.lang.loads(RANDOM).f
    (_, *numbers, dropped, samples), (_, others, *_) = (on_host(function(seed, dims={"N": 50_000})) for seed in (1, 2))
    for values, name in zip(numbers, ("uniform", "norm", "gumbel_r"), strict=True):
        assert stats.kstest(values, name).pvalue > 1e-3
    assert set(dropped) == {0, 4} and np.mean(dropped == 0) == pytest.approx(0.25, abs=0.01)
    assert np.bincount(samples) / 50_000 == pytest.approx([0.1, 0, 0.6, 0.3], abs=0.01) and 1 not in samples
    assert np.abs(np.corrcoef([*numbers, others, np.roll(others, 1)]) - np.eye(5)).max() < 0.02


def test_dropout_stores_no_mask(reference):
    source = """fn loss(w: f32[256, 256], x: f32[4096, 256], k: i64) -> f32 { sum(sin(DROPPED @ w)) }
    fn f(w: f32[256, 256], x: f32[4096, 256], k: i64) -> f32[256, 256] { grad(loss)(w, x, k) }"""
    arguments = np.empty((256, 256), "f4"), np.empty((4096, 256), "f4"), 1
    texts = [source.replace("DROPPED", each) for each in ("(2 * (x @ w))", "dropout(x @ w, 0.1, k)")]
    plain, dropped = (ricci.lang.loads(text).f.explain(*arguments).splitlines()[0] for text in texts)
    assert plain == dropped


CONVOLUTIONS = [
    ((2, 9, 9, 3), (8, 3, 3, 3), {"stride": 2, "padding": 1}),
    ((1, 6, 5, 8), (4, 3, 3, 8), {"padding": 1}),
    ((2, 7, 8, 4), (6, 1, 1, 4), {"stride": 2}),
    ((1, 8, 9, 6), (4, 2, 3, 3), {"stride": [3, 1], "padding": [2, 0], "dilation": [1, 2], "groups": 2}),
    ((2, 5, 5, 4), (4, 3, 3, 1), {"padding": 3, "groups": 4}),
]


def with_gradient(types, result):
    return f"""fn loss(x: ({types},)) -> (f32, f32) {{ let y = {result}; (sum(sin(y)), max(y)) }}
    fn f(x: ({types},)) -> ((f32, f32), ({types},)) {{ value_and_grad(loss)(x) }}"""


def by_torch(torch, function, *arrays):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    (loss := (y := function(*tensors)).sin().sum()).backward()
    return (loss.detach().numpy(), y.max().detach().numpy()), tuple(x.grad.numpy() for x in tensors)


def check(loads, torch, result, function, *arrays):
    types = ", ".join(f"f32{list(x.shape)}" for x in arrays)
    assert_near(on_host(loads(with_gradient(types, result)).f(arrays)), by_torch(torch, function, *arrays), 2e-5)


@pytest.mark.parametrize(("image", "filters", "options"), CONVOLUTIONS)
def test_convolutions(loads, torch, image, filters, options):
    def convolve(*x):
        return torch.nn.functional.conv2d(*(each.permute(0, 3, 1, 2) for each in x), **options)

    text = ", ".join(f"{name} = {value}" for name, value in options.items())
    check(loads, torch, f"conv2d(x.0, x.1, {text})", convolve, normal(*image), normal(*filters) / 3)


def test_a_convolution_takes_no_nan_from_pixels_that_are_not_used(loads):
    module = loads(with_gradient("f32[2, 4, 4, 2], f32[2, 1, 1, 2]", "conv2d(sqrt(x.0), x.1, stride = 2)[0]"))
    x, w = np.ones((2, 4, 4, 2), "f4"), normal(2, 1, 1, 2)
    want = on_host(module.f((x, w)))
    x[1], x[:, 1], x[:, :, 3] = -1, -1, -1
    assert_near(on_host(module.f((x, w))), want, 0)


def test_a_convolution_is_one_product_that_stores_no_windows(device):
    source = (
        "fn f(x: bf16[2, 16, 16, 16], w: bf16[16, 3, 3, 16]) -> bf16[2, 16, 16, 16] { relu(conv2d(x, w, padding = 1)) }"
    )
    x = normal(2, 16, 16, 16, dtype="bf16")
    function = compare(source, x, normal(16, 3, 3, 16, dtype="bf16"), tolerance=1e-2)
    assert kinds_of(function) == ["map", "matmul"] and plan_of(function).arena_bytes < 1.5 * x.nbytes
    assert "mma.sync" in plan_of(function).kernels[1].ptx


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1)])
def test_pooling(loads, torch, kind, size, stride, padding):
    pool = getattr(torch.nn.functional, f"{kind}_pool2d")
    text = f"{kind}_pool(x.0, {size}, {stride}, {padding})"
    check(loads, torch, text, lambda x: pool(x.permute(0, 3, 1, 2), size, stride, padding), normal(2, 7, 6, 3))


def test_batch_normalization(loads, torch):
    module = loads("")
    x, gain, bias, layer = normal(3, 4, 2, 5) + 2, normal(5), normal(5, seed=1), torch.nn.BatchNorm2d(5)
    layer.weight.data, layer.bias.data, image = (
        torch.tensor(gain),
        torch.tensor(bias),
        torch.tensor(x).permute(0, 3, 1, 2),
    )
    y, running = module.batch_norm(x, gain, bias, {"mean": np.zeros(5, "f4"), "variance": np.ones(5, "f4")})
    assert_near(y.numpy(), layer(image).permute(0, 2, 3, 1).detach().numpy(), 1e-5)
    assert_near(on_host(running), {"mean": layer.running_mean.numpy(), "variance": layer.running_var.numpy()}, 1e-5)
    want = layer.eval()(image).permute(0, 2, 3, 1).detach().numpy()
    assert_near(module.batch_norm_inference(x, gain, bias, running).numpy(), want, 1e-5)


@pytest.mark.parametrize(
    "attention", ["grouped_causal_attention(#)", "grouped_attention(#, iota(5)[:, None] >= iota(5)[None])"]
)
def test_the_parts_of_a_llama(loads, torch, attention):
    functional = torch.nn.functional

    def block(q, k, v, gain):
        turns = torch.polar(torch.tensor(1.0), torch.arange(2, 7)[:, None] * 1e4 ** (-torch.arange(3) / 3))
        q, k = (torch.complex(*each.chunk(2, -1)) * turns for each in (functional.rms_norm(q, [6], gain, 1e-6), k))
        q, k = (torch.cat([each.real, each.imag], -1) for each in (q, k))
        return functional.silu(functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))

    text = attention.replace("#", "rotary(rms_norm(x.0, x.3), 2), rotary(x.1, 2), x.2")
    check(loads, torch, f"silu({text})", block, normal(4, 5, 6), normal(2, 5, 6), normal(2, 5, 3), normal(6))


def test_ignored_labels(loads, torch):
    module = loads(
        """fn f(x: f32[4, 7], y: i64[4]) -> (f32, f32[4, 7]) { value_and_grad(masked_cross_entropy)(x, y) }"""
    )
    x, y = torch.tensor(normal(4, 7), requires_grad=True), np.array([3, -100, 0, 6])
    (loss := torch.nn.functional.cross_entropy(x, torch.tensor(y))).backward()
    spoilt = np.where(y[:, None] < 0, np.nan, normal(4, 7))
    assert_near(on_host(module.f(spoilt, y)), (loss.detach().numpy(), x.grad.numpy()), 1e-5)
    loss, gradient = on_host(module.f(spoilt, np.full(4, -100)))
    assert loss == 0 and not gradient.any()


def test_adamw_with_clipping_and_with_decay_for_matrices_only(loads, torch):
    module = loads("""fn decayed<E, ..S>(p: E[..S], by: f32) -> E[..S] { where(rank(p) >= 2, p * E(1 - by), p) }
    fn step<P>(p: P, g: P, state: Adam<P>) -> (P, Adam<P>) { adamw(p, clip_by_global_norm(g, 2), state, 0.1, 0.5) }
    fn picky<P>(p: P, g: P, state: Adam<P>) -> (P, Adam<P>) {
        adam(map(decayed)(p, 0.05), clip_by_global_norm(g, 2), state, 0.1)
    }""")
    for function, decay in ((module.step, 0.5), (module.picky, 0)):
        p = [normal(3, 2), normal(2)]
        tensors, state = [torch.tensor(x, requires_grad=True) for x in p], module.adam_init(p)
        groups = [{"params": tensors[:1]}, {"params": tensors[1:], "weight_decay": decay}]
        optimizer = torch.optim.AdamW(groups, 0.1, weight_decay=0.5)
        for seed in (1, 2, 3):
            g = [normal(*x.shape, seed=seed) * seed / 3 for x in tensors]
            p, state = function(p, g, state)
            for tensor, each in zip(tensors, g, strict=True):
                tensor.grad = torch.tensor(each)
            torch.nn.utils.clip_grad_norm_(tensors, 2)
            optimizer.step()
        assert_near(on_host(p), [x.detach().numpy() for x in tensors], 1e-5)


def test_map_pairs_nests_and_gives_several(loads):
    module = loads("""fn both<E, ..S>(x: E[..S], y: f32[..S], n: i32 = 2) -> (E[..S], bool[..S]) {
        (x * E(n), f32(x) > y)
    }
    fn f<P>(p: P, q: f32(P)) -> (P, bool(P)) { map(both)(p, q) }
    fn unit<..S>(x: f32[..S]) -> f32[..S] { x / sqrt(sum(x * x)) }
    fn units<P>(p: P) -> P { map(unit)(p) }""")
    p = {"a": np.array([3, 4], "f4"), "b": [np.array(5, "i4")]}
    want = (
        {"a": np.array([6, 8], "f4"), "b": [np.array(10, "i4")]},
        {"a": np.array([True, False]), "b": [np.array(True)]},
    )
    assert_near(on_host(module.f(p, {"a": np.array([0, 9], "f4"), "b": [1.0]})), want, 0)
    assert_near(on_host(module.units([p["a"], -2.0])), [np.array([0.6, 0.8], "f4"), np.array(-1, "f4")], 1e-6)
    with pytest.raises(ricci.CompileError, match=r"(?s)the leaf `.b\[0\]` to `unit`.*found i32.*<source>:6"):
        module.units(p)


def test_print_shows_values_that_no_result_needs(loads, capsys):
    module = loads("""fn turn(h: f32, x: f32) -> (f32, ()) { (h + print(x * h), ()) }
    fn loss(x: f32[2]) -> f32 { let _ = print((x + 1, 7)); scan(turn)(1, x).0 }
    fn f(x: f32[2]) -> f32[2] { grad(loss)(x) }""")
    assert module.f(ricci.array(np.array([2, 3], "f4")), donate="x").numpy().tolist() == [4, 3]
    assert capsys.readouterr().out.splitlines() == [
        "<source>:2:41: (x + 1, 7)[0] = [3. 4.]",
        "<source>:2:41: (x + 1, 7)[1] = 7",
        "<source>:1:45: x * h = [2. 9.]",
    ]


def test_a_result_reads_as_a_number(loads):
    loss, count, row = loads("fn f(x: f32[2]) -> (bf16, i32, f32[2]) { (bf16(sum(x)), 3, x) }").f(np.ones(2, "f4"))
    assert (float(loss), loss.item(), f"{loss:.3f}", f"{loss}", int(count), f"{count:02d}") == (
        2,
        2,
        "2.000",
        "2.0",
        3,
        "03",
    )
    with pytest.raises(ricci.ArgumentError, match="not one number"):
        float(row)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_these_kernels_assemble(reference, target):
    source = """fn f(x: f16[128, 128], n: i64[40], b: u8[40], at: i64)
        -> (f16[128, 128], f32[40], i64[40], i8[40], u8[40]) {
        let noise = erf(normal(key(at), [40])) + floor(cumsum(sort(f32(b))));
        (x @ x, noise, (cumsum(n) << n) / max(n) + i64(noise) % n, i8(round(noise)) >> 1, update(b, !b[:4], at))
    }"""
    function = ricci.lang.loads(source, backend="ptx").f
    with compiling_for(target=target, sm_count=2):
        function(
            normal(128, 128, dtype="f16"), normal(40, dtype="i64"), ricci.array(normal(40, dtype="u8")), 1, donate="b"
        )
    assert all(toolkit.ptxas(kernel.ptx, target) for kernel in plan_of(function).kernels)
