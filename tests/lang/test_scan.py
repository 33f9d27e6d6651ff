"""`scan` and `checkpoint`: what they compute, and what they save."""

import numpy as np
import pytest
from support.lang import on_host
from support.lang_ptx import assert_near, compare, compiling_for, indices, kinds_of, normal, plan_of

import ricci.lang
from ricci.lang.gpu.unrolling import Unrolled
from ricci.lang.ir import specialize

LSTM = """
struct Cell<H> { w: f32[H, 4*H], b: f32[4*H] }
type State<B, H> = (f32[B, H], f32[B, H]);
fn cell<B, H>(state: State<B, H>, x: f32[B, 4*H], p: Cell<H>) -> (State<B, H>, f32[B, H]) {
    let z = x + state.0 @ p.w + p.b;
    let c = sigmoid(z[:, H:2*H]) * state.1 + sigmoid(z[:, :H]) * tanh(z[:, 2*H:3*H]);
    let h = sigmoid(z[:, 3*H:]) * tanh(c);
    ((h, c), h)
}
fn loss<T, B, H>(x: (Cell<H>, f32[T, B, 4*H]), length: i32) -> f32 {
    let ((h, c), all) = scan(cell)((zeros([B, H]), zeros([B, H])), x.1, x.0);
    sum(sin(RESULT))
}
fn f<T, B, H>(x: (Cell<H>, f32[T, B, 4*H]), length: i32) -> (f32, (Cell<H>, f32[T, B, 4*H])) {
    value_and_grad(loss)(x, length)
}"""
RESULTS = {
    "all": lambda all, c: all,
    "c": lambda all, c: c,
    "where(iota(T)[:, None, None] < length, all, 0)": lambda all, c: all[:3],
}


def lstm_arguments(turns, batch=3, width=5):
    return {"w": normal(width, 4 * width) / 3, "b": normal(4 * width)}, normal(turns, batch, 4 * width)


@pytest.mark.parametrize("backend", ["numpy", "ptx"])
@pytest.mark.parametrize("result", RESULTS)
def test_an_lstm_matches_pytorch(device, torch, backend, result):
    (p, x), function = (
        lstm_arguments(6),
        ricci.lang.loads(LSTM.replace("RESULT", result), backend=backend, tf32=False).f,
    )
    w, b, inputs = (torch.tensor(each, requires_grad=True) for each in (p["w"], p["b"], x))
    weights, zeros = [torch.eye(20), w.T, b, 0 * b], [torch.zeros(1, 3, 5)] * 2
    every, _, c = torch.lstm(inputs, zeros, weights, True, 1, 0.0, True, False, False)
    (loss := RESULTS[result](every, c).sin().sum()).backward()
    if "length" in result:
        x[3:] = np.nan  # padding, which spoils the later turns and must not come back from them
    want = loss.detach().numpy(), ({"w": w.grad.numpy(), "b": b.grad.numpy()}, inputs.grad.numpy())
    assert_near(on_host(function((p, x), 3)), want, 1e-5)


def test_the_turns_are_right_in_any_order_that_their_edges_allow(reference):
    source, arguments = LSTM.replace("RESULT", "all"), (lstm_arguments(3), 1)
    want = on_host(ricci.lang.loads(source, backend="ptx").f(*arguments))
    function = ricci.lang.loads(source, backend="ptx").f  # from the disk cache
    function((arguments[0][0], normal(3, 3, 20, seed=1)), 1)
    executable, order = function._caller.recent[-1].executable, []
    waiting = dict(enumerate(Unrolled(executable.plan).launches))
    while waiting:
        order.append(max(at for at, launch in waiting.items() if waiting.keys().isdisjoint(launch.waits)))
        del waiting[order[-1]]
    assert order != sorted(order)
    executable.pickers, executable.waits = [executable.pickers[at] for at in order], None
    assert_near(on_host(function(*arguments)), want, 0)


def test_code_does_not_grow_with_the_turns(reference):
    function = ricci.lang.loads(LSTM.replace("RESULT", "all")).f
    short, long = (function.explain(lstm_arguments(turns, 32, 32), 1).splitlines() for turns in (64, 4096))
    assert len(long) <= len(short) + 6  # a longer sum takes another pass
    # The weights' gradient is one product after the loop, and no product of the forward turns is repeated.
    assert sum(line.startswith(" " * 12 + "matmul") for line in long) == 2


def test_lists_tuples_integers_and_reversal(device):
    source = """struct Layer { w: f32[3, 3], on: bool }
    fn layer(h: f32[3], l: Layer, scale: f32) -> (f32[3], Layer) {
        (where(l.on, scale * (h @ l.w), h), Layer { w: -l.w, on: !l.on })
    }
    fn count(n: i32, x: (u8[3], bool)) -> (i32, (i32, bf16[3], ())) { (n * 2 + i32(x.1), (n, bf16(x.0), ())) }
    fn f<L, T>(layers: [Layer; L], x: f32[3], bytes: u8[T, 3], bits: bool[T])
        -> ((f32[3], [Layer; L]), (i32, (i32[T], bf16[T, 3], ()))) {
        (scan(layer)(x, layers, scale = 2), scan(count, reverse = true)(0, (bytes, bits)))
    }"""
    layers = [{"w": normal(3, 3, seed=at), "on": np.array(at != 1)} for at in range(3)]
    arguments = layers, normal(3), normal(4, 3, dtype="u8"), np.array([False, True, False, True])
    (h, turned), (n, (counts, numbers, _)) = on_host(compare(source, *arguments)(*arguments))
    assert_near(h, 4 * normal(3) @ layers[0]["w"] @ layers[2]["w"], 1e-5)
    assert_near(turned, [{"w": -each["w"], "on": ~each["on"]} for each in layers], 0)
    assert (n, counts.tolist(), numbers.tolist()) == (0b1010, [5, 2, 1, 0], arguments[2].tolist())


@pytest.mark.parametrize("most", [0, 1000], ids=["loop", "unrolled"])
def test_a_list_is_unrolled_unless_it_is_too_long(device, monkeypatch, capsys, most):
    monkeypatch.setattr(specialize, "_MAX_UNROLLED", most)
    source = """fn turn(h: f32, x: (f32, f32)) -> (f32, (f32, f32)) { (print(h * x.0 + x.1), (h, x.1)) }
    fn f(xs: [f32; 3], ys: f32[3]) -> (f32, [(f32, f32); 3]) { scan(turn, reverse = true)(1, (xs, ys)) }"""
    function = ricci.lang.loads(source, backend="ptx").f
    assert on_host(function([2, 3, 4], np.float32([5, 6, 7]))) == (83, [(39, 5), (11, 6), (1, 7)])
    assert capsys.readouterr().out.endswith("x.1 = [83. 39. 11.]\n")
    assert ("scan" in kinds_of(function)) == (not most)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_nested_scans_with_swapped_carries_and_a_lookup(device, turns):
    source = """fn inner(s: (f32[6], f32[6]), i: i32, table: f32[5, 6]) -> ((f32[6], f32[6]), f32[4]) {
        ((s.1, sin(s.0) + gather(table, i)), s.0[:4])
    }
    fn outer<T>(s: (f32[6], f32[6]), ids: i32[T], table: f32[5, 6]) -> ((f32[6], f32[6]), f32[T, 4]) {
        scan(inner)(s, ids, table)
    }
    fn loss<T>(table: f32[5, 6], ids: i32[T, T]) -> f32 { sum(sin(scan(outer)((table[0], table[1]), ids, table).1)) }
    fn f<T>(table: f32[5, 6], ids: i32[T, T]) -> (f32[5, 6], f32) {
        let (l, g) = value_and_grad(loss)(table, ids);
        (table - g, l)
    }"""
    function, table, ids = (
        compare(source, normal(5, 6), indices(5, turns, turns)),
        ricci.array(normal(5, 6)),
        indices(5, turns, turns),
    )
    if turns > 1:
        ids[0, 0] = 5
        with pytest.raises(IndexError, match="(?s)index 5 is outside.*<source>:2"):
            function(table, ricci.array(ids), donate="table")
        assert (table.numpy() == normal(5, 6)).all()


def test_tensor_maps_follow_the_turns(device):
    source = """fn turn(h: bf16[128, 128], w: bf16[128, 128]) -> (bf16[128, 128], ()) { (h @ w * 0.1, ()) }
    fn f(h: bf16[128, 128], ws: bf16[3, 128, 128]) -> bf16[128, 128] { scan(turn)(h, ws).0 }"""
    with compiling_for(sm_count=2):
        function = compare(source, normal(128, 128, dtype="bf16"), normal(3, 128, 128, dtype="bf16"), tolerance=2e-2)
    assert bool(plan_of(function).loops[0].body.maps) == (device.target == "sm_90")


TOWER = """
struct Layer<D> { up: f32[D, 4*D], down: f32[4*D, D] }
fn layer<T, D>(l: Layer<D>, h: f32[T, D], mask: f32[T, T], key: i64) -> f32[T, D] {
    let h = h + softmax(h @ transpose(h) / D + mask) @ normalize(h);
    h + dropout(gelu(normalize(h) @ l.up), 0.1, key) @ l.down
}
fn loss<L, T, D>(p: [Layer<D>; L], x: f32[T + 1, D]) -> f32 {
    let mask = where(iota(T + 1)[:, None] < iota(T + 1)[None], -inf, 0.0);
    let h = for i in 0..L with h = x { LAYER(p[i], h, mask, key(i)) };
    sum(sin(h[:T]))
}
fn f<L, T, D>(p: [Layer<D>; L], x: f32[T + 1, D]) -> [Layer<D>; L] { p - grad(loss)(p, x) }"""


def tower(layer, **options):
    return ricci.lang.loads(TOWER.replace("LAYER", layer), **options).f


@pytest.mark.parametrize("backend", ["numpy", "ptx"])
def test_a_checkpoint_changes_neither_gradients_nor_masks(device, backend):
    p, x = [{"up": normal(4, 16, seed=at) / 2, "down": normal(16, 4, seed=at) / 4} for at in range(2)], normal(7, 4)
    want = on_host(tower("layer", backend="numpy")(p, x))
    x[-1] = np.nan
    assert_near(on_host(tower("checkpoint(layer)", backend=backend, tf32=False)(p, x)), want, 1e-5)


@pytest.mark.parametrize("backend", ["numpy", "ptx"])
@pytest.mark.parametrize(
    ("start", "following"),
    [("where(seen, s, -inf)", "0.5 * s"), ("s", "where(seen, 0.5 * s, -inf)")],
    ids=["from the start", "from a turn"],
)
def test_a_mask_is_carried_from_turn_to_turn(device, backend, start, following):
    source = f"""
    fn turn(s: f32[4], v: f32[4], seen: bool[4]) -> (f32[4], f32) {{ ({following}, sum(softmax(s) * v)) }}
    fn loss(s: f32[4], vs: f32[3, 4], seen: bool[4]) -> f32 {{
        let (last, sums) = scan(turn)({start}, vs, seen);
        sum(sums) + sum(softmax(last) * vs[2])
    }}
    fn f(s: f32[4], vs: f32[3, 4], seen: bool[4]) -> (f32, f32[4]) {{ value_and_grad(loss)(s, vs, seen) }}"""
    scores, values, seen = normal(4), normal(3, 4), np.array([True, False, True, True])
    want = on_host(ricci.lang.loads(source, backend="numpy").f(scores, values, seen))
    values[1:, 1] = np.nan
    assert np.isfinite(want[1]).all()
    assert_near(on_host(ricci.lang.loads(source, backend=backend).f(scores, values, seen)), want, 1e-5)


def test_a_checkpoint_saves_memory(reference):
    def arena(layer, count):
        p = [{"up": np.empty((256, 1024), "f4"), "down": np.empty((1024, 256), "f4")}] * count
        text = tower(layer).explain(p, np.empty((1024, 256), "f4"))
        return int(text.split(" bytes")[0].split()[-1].replace(",", ""))

    plain, frugal = (arena(layer, 8) - arena(layer, 3) for layer in ("layer", "checkpoint(layer)"))
    assert frugal < plain / 4
