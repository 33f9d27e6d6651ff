"""What the checker refuses, where, and in what words."""

import inspect
import pickle
import random
import re

import pytest
from fuzz import targets
from support.lang import errors_of

import ricci.lang
from ricci.lang.frontend import diagnostics, limits

HEADS = "fn f<B, T, H, K>"
LAYER = "struct L<D> { w: f32[D, 4*D] }\n"
# Each with the two types that the message must name, and a word of its hint.
SHAPE_BUGS = {
    "a transposed weight": (
        "struct P { w: f32[256, 784] }\nfn f<B>(p: P, x: f32[B, 784]) -> f32[B, 256] {\n    x §@ p.w\n}",
        "f32[B, 784]|f32[256, 784]|transpose",
    ),
    "a vector against a column": (
        "fn f<B>(guess: f32[B, 1], y: f32[B]) -> f32 { mean(pow(guess §- y, 2)) }",
        "f32[B, 1]|f32[B]|axis of size 1",
    ),
    "a column against a vector": (
        "fn f(a: i32[8], b: i32[8, 1]) -> f32 { mean(f32(a §== b)) }",
        "i32[8]|i32[8, 1]|size 1",
    ),
    "a column returned for a vector": (
        "fn f<B, D>(x: f32[B, D], w: f32[D, 1]) -> f32[B] { §x @ w }",
        "f32[B]|f32[B, 1]|size 1",
    ),
    "heads split without a transpose": (
        HEADS + "(x: f32[B, T, H*K]) -> f32[B, H, T, K] { reshape(x, §[B, H, T, K]) }",
        "f32[B, T, H*K]|f32[B, H, T, K]|transpose",
    ),
    "heads merged without a transpose": (
        HEADS + "(x: f32[B, H, T, K]) -> f32[B, T, H*K] { reshape(x, §[B, T, H*K]) }",
        "f32[B, H, T, K]|f32[B, T, H*K]|transpose",
    ),
    "keys whose heads were not moved": (
        HEADS + "(q: f32[B, H, T, K], k: f32[B, T, H, K]) -> f32[B, H, T, T] { q §@ transpose(k) }",
        "f32[B, H, T, K]|f32[B, T, K, H]|transpose",
    ),
    "attention across heads": (
        HEADS + "(q: f32[B, T, H, K]) -> f32[B, H, T, T] { §q @ transpose(q) }",
        "f32[B, H, T, T]|f32[B, T, H, H]|can differ",
    ),
    "values whose heads were not moved": (
        HEADS + "(q: f32[B, H, T, K], v: f32[B, T, H, K]) -> f32[B, H, T, K] { causal_attention(q, q, §v) }",
        "f32[B, H, T, K]|f32[B, T, H, K]|transpose",
    ),
    "keys not transposed": (
        "fn f<T, K>(q: f32[T, K], k: f32[T, K]) -> f32[T, T] { q §@ k }",
        "f32[T, K]|f32[T, K]|transpose",
    ),
    "two variables": ("fn f<B, N>(x: f32[B], y: f32[N]) -> f32[B] { x §+ y }", "f32[B]|f32[N]|can differ"),
    "two variables through a call": (
        "fn f<B, N>(x: f32[B, 10], y: i32[N]) -> f32 { cross_entropy(x, §y) }",
        "i32[B]|i32[N]|can differ",
    ),
    "two lengths in attention": (
        "fn f<T, S, K>(w: f32[T, S], v: f32[T, K]) -> f32[T, K] { w §@ v }",
        "f32[T, S]|f32[T, K]|transpose",
    ),
    "a batch size written as a number": (
        "fn f<B>(x: f32[B, 4], y: f32[32, 4]) -> f32[B, 4] { x §* y }",
        "f32[B, 4]|f32[32, 4]|any size",
    ),
    "a bias of the wrong layer": (
        "fn f<B>(h: f32[B, 256], b: f32[10]) -> f32[B, 256] { h §+ b }",
        "f32[B, 256]|f32[10]|is not",
    ),
    "a missing keepdims": (
        "fn f<B, C>(x: f32[B, C]) -> f32[B, C] { x §- max(x, axis = 1) }",
        "f32[B, C]|f32[B]|keepdims",
    ),
    "a needless keepdims": (
        "fn f<B, C>(x: f32[B, C]) -> f32[B] { §sum(x, axis = 1, keepdims = true) }",
        "f32[B]|f32[B, 1]|keepdims",
    ),
    "the wrong axis reduced": ("fn f<B, C>(x: f32[B, C]) -> f32[B] { §mean(x, axis = 0) }", "f32[B]|f32[C]|can differ"),
    "a loss for each example": ("fn f<B>(x: f32[B], y: f32[B]) -> f32 { §(x - y) * (x - y) }", "f32|f32[B]|mean"),
    "swapped factors": ("fn f<B>(x: f32[B, 8], w: f32[8, 4]) -> f32[B, 4] { w §@ x }", "f32[8, 4]|f32[B, 8]|swapped"),
    "* for @": ("fn f<B>(x: f32[B, 8], w: f32[8, 4]) -> f32[B, 4] { x §* w }", "f32[B, 8]|f32[8, 4]|is not"),
    "a residual of another width": (
        LAYER + "fn f<B, D>(l: L<D>, x: f32[B, D]) -> f32[B, D] { x §+ x @ l.w }",
        "f32[B, D]|f32[B, 4*D]|can differ",
    ),
    "images not flattened": (
        "fn f<B>(x: f32[B, 28, 28], w: f32[784, 10]) -> f32[B, 10] { x §@ w }",
        "f32[B, 28, 28]|f32[784, 10]|is not",
    ),
    "a wrong flattened size": (
        "fn f<B>(x: f32[B, 28, 28]) -> f32[B, 748] { reshape(x, §[B, 748]) }",
        "f32[B, 28, 28]|f32[B, 748]|factors",
    ),
    "a reshape for a transpose": (
        "fn f(x: f32[4, 6]) -> f32[6, 4] { reshape(x, §[6, 4]) }",
        "f32[4, 6]|f32[6, 4]|transpose",
    ),
    "a batch merged with a later axis": (
        "fn f<B, T, D>(x: f32[B, T, D]) -> f32[B*D, T] { reshape(x, §[B*D, T]) }",
        "f32[B, T, D]|f32[B*D, T]|neighbours",
    ),
    "one-hot labels": (
        "fn f<B>(x: f32[B, 10], y: i32[B, 10]) -> f32 { cross_entropy(x, §y) }",
        "i32[B]|i32[B, 10]|axis",
    ),
    "labels in a column": (
        "fn f<B>(x: f32[B, 10], y: i32[B, 1]) -> f32 { cross_entropy(x, §y) }",
        "i32[B]|i32[B, 1]|size 1",
    ),
    "labels not flattened": (
        "fn f<B, T, V>(x: f32[B*T, V], y: i32[B, T]) -> f32 { cross_entropy(x, §y) }",
        "i32[B*T]|i32[B, T]|reshape",
    ),
    "a gain over time": (
        "fn f<B, T, D>(x: f32[B, T, D], g: f32[T]) -> f32[B, T, D] { layernorm(x, §g, g) }",
        "f32[D]|f32[T]|can differ",
    ),
    "all positions for a shorter text": (
        "fn f<B, T, D>(x: f32[B, T, D], at: f32[512, D]) -> f32[B, T, D] { x §+ at }",
        "f32[B, T, D]|f32[512, D]|any size",
    ),
    "a mask without an axis for heads": (
        "fn f<B, H, T>(s: f32[B, H, T, T], m: bool[B, T, T]) -> f32[B, H, T, T] { §where(m, s, 0) }",
        "bool[B, T, T]|f32[B, H, T, T]|can differ",
    ),
    "batches that differ": (
        "fn f<A, B, N>(x: f32[A, N, N], y: f32[B, N, N]) -> f32[A, N, N] { x §@ y }",
        "f32[A, N, N]|f32[B, N, N]|can differ",
    ),
    "swapped arguments": (
        "fn g<B>(x: f32[B, 8], w: f32[8, 4]) -> f32[B, 4] { x @ w }\n"
        "fn f<B>(x: f32[B, 8], w: f32[8, 4]) -> f32[B, 4] { g(§w, x) }",
        "f32[8, 8]|f32[8, 4]|is not",
    ),
    "a layer of another width": (
        LAYER + "fn g<D>(l: L<D>, x: f32[D]) -> f32[D] { x }\nfn f(l: L<8>, x: f32[16]) -> f32[16] { g(l, §x) }",
        "f32[8]|f32[16]|is not",
    ),
    "a field that is transposed": (
        LAYER + "fn f<D>(w: f32[4*D, D]) -> L<D> { L<D = D> { §w } }",
        "f32[D, 4*D]|f32[4*D, D]|transpose",
    ),
    "an update of another model": (LAYER + "fn f(p: L<8>, g: L<9>) -> L<8> { p §- g }", "f32[8, 32]|f32[9, 36]|is not"),
    "a loop that widens what it carries": (
        LAYER + "fn f<D>(ls: [L<D>; 3], x: f32[D]) -> f32[D] { for l in ls with h = x { §h @ l.w } }",
        "f32[D]|f32[4*D]|can differ",
    ),
    "unlike items stacked": (
        "fn f<N>(a: f32[N], b: f32[N, 1]) -> f32[2, N] { stack([a, §b]) }",
        "f32[N]|f32[N, 1]|size 1",
    ),
    "unlike rows joined": (
        "fn f<B>(a: f32[B, 3], b: f32[B, 4]) -> f32[2*B, 3] { concat([a, §b]) }",
        "f32[B, 3]|f32[B, 4]|is not",
    ),
    "a wrong annotation": (
        "fn f<B>(x: f32[B, 3]) -> f32 { let y: f32[3, B] = §x; sum(y) }",
        "f32[3, B]|f32[B, 3]|transpose",
    ),
    "a width that heads may not divide": (
        "fn g<H, K>(x: f32[H*K]) -> f32 { 0 }\nfn f<D>(x: f32[D]) -> f32 { g<H = 4>(§x) }",
        "f32[4*K]|f32[D]|product",
    ),
    "a variable that would have to stretch": (
        "fn f<B, N>(x: f32[B, N], y: f32[B, 1]) -> f32[B, 1] { §x * y }",
        "f32[B, 1]|f32[B, N]|any size",
    ),
}


@pytest.mark.parametrize("name", SHAPE_BUGS)
def test_shape_bugs(name):
    source, words = SHAPE_BUGS[name]
    first, second, hint = words.split("|")
    lines = errors_of(source).splitlines()
    assert re.search(f"{re.escape(first)}.* {re.escape(second)}", lines[0])
    assert lines[-1].startswith("hint: ") and hint in lines[-1]
    assert any(line.startswith("note: ") for line in lines)


def test_an_error_in_full():
    assert errors_of(SHAPE_BUGS["a transposed weight"][0]).splitlines() == [
        "error: `@` cannot multiply f32[B, 784] by f32[256, 784]: the inner axes are 784 and 256",
        " --> <source>:3:7",
        "3 |     x @ p.w",
        "  |       ^",
        "note: the left side is f32[B, 784], from here",
        " --> <source>:2:15",
        "2 | fn f<B>(p: P, x: f32[B, 784]) -> f32[B, 256] {",
        "  |               --------------",
        "note: the right side is f32[256, 784], from here",
        " --> <source>:1:12",
        "1 | struct P { w: f32[256, 784] }",
        "  |            ----------------",
        "hint: The right side's last axis would fit. Use `transpose` on it, or declare it the other way round.",
    ]


def body(text, result="f32"):
    return f"struct P {{ weight: f32[4] }}\nfn f<N>(x: f32[N], i: i32[N], p: P, s: f32) -> {result} {{ {text} }}"


def image(call, x="f32[B, 9, H, 3]", w="f32[8, 3, 3, 3]"):
    return f"fn f<B, H>(x: {x}, w: {w}) -> f32 {{ sum({call}) }}"


TURN = "\nfn turn(h: f32, x: f32) -> (f32, f32) { (h, x) }\nfn count(h: f32, x: f32) -> (i32, f32) { (0, x) }"
OTHER_MISTAKES = [
    (body("scan(turn)(s, §s).0") + TURN, "cannot go over f32"),
    (body("scan(turn)(s, §(x, p.weight)).0") + TURN, "its parts have N and 4 turns"),
    (body("scan(turn)(s, §i).0") + TURN, "expected f32 for `x` of `turn`, found i32"),
    (body("scan(§count)(s, x).0") + TURN, "in what `scan` carries, expected f32, found i32"),
    (body("scan(§maximum)(s, x).0"), "needs a pair from each turn"),
    (body("§scan(turn)(s).0") + TURN, "something to go over"),
    (body("grad(§turn)(s, s)") + TURN, "use `value_and_grad`"),
    (body("sum(map(§exp)(p))"), "plain name of a `fn`"),
    (body("sum(map(turn)(§p, s).0)") + TURN, "the leaf `.weight` to `turn`: for `h`, expected f32, found f32[4]"),
    (body("sum(map(§total)(p))") + "fn total<..S>(x: f32[..S]) -> f32 { sum(x) }", "a result with the shape of `x`"),
    (body("sum(map(maximum2)(p, §[s]))") + "fn maximum2(a: f32, b: f32) -> f32 { a }", "cannot pair [f32; 1] with P"),
    (body("sum(update(x, §x[None], 0))"), "cannot write f32[1, N] into f32[N]"),
    (body("sum(slice(p.weight, 0, §5))"), "5 elements do not fit in f32[4]"),
    (body("sum(slice(x, §s, 1))"), "needs integers, but the offset is f32"),
    (body("sum(slice(x, §i, 1))"), "needs one offset"),
    (body("sum(top_k(x, §N + 1).0)"), "N + 1 elements do not fit in f32[N]"),
    (body("sum(cumsum(§s))"), "f32 has no axis -1"),
    (body("sum(normal(§0, [N]))"), "Make one with `key(seed)`"),
    (body("f32(key(§s))"), "needs integers"),
    (body("sum(§x >> 1)"), "`>>` needs integers"),
    (body("sum(i §& 1 == 1)"), "use parentheses"),
    (body("sum(u8(i) + §256)"), "256 does not fit in a u8"),
    (body("sum(x §^ 2)"), "`xor(a, b)`"),
    (image("§conv2d(x, w, padding = 1)", w="f32[8, 3, 3, 4]"), "the image has 3 channels, and the filters take 4"),
    (image("§conv2d(x, w)", "f32[B, 5, 9, 9]", "f32[8, 5, 3, 3]"), "Channels come last"),
    (image("§conv2d(x, w)"), "a window of 3 may not fit in the width of f32[B, 9, H, 3]"),
    (image("§conv2d(x, w, 2, 1)"), "like `2*H`"),
    (image("§conv2d(x, w, groups = 3)", w="f32[8, 1, 1, 1]"), "8 filters do not make 3 equal groups"),
    (image("conv2d(x, w, stride = §0)"), "a stride must be 1 or more"),
    (image("conv2d(§x[0], w)"), "needs images of [batch, height, width, channel]"),
    (image("max_pool(x, 2, padding = §2)"), "only padding"),
    ("type Row<N> = f32[N];\nfn f(x: §Row) -> f32 { 0 }", "`Row` needs `N`"),
    ("type A = [§A; 2];", "depends on itself"),
    ("extern fn f(x: f32) -> f32 §{ x }", "has no body"),
    ("extern fn f(x: f32) -> §();", "must give a tensor"),
    ("fn f(x: f32) -> f32 with grad §g { x }", "there is no function `g`"),
    ("fn f(x: f32) -> f32 with grad §f { x }", "takes 1 argument, not 3"),
    (
        "fn f<N>(x: f32[N]) -> f32 with grad §g { 0 }\nfn g<N>(g: f32, y: f32, x: f32[N]) -> f32 { g }",
        "the gradient of `f` must be f32[N], but `g` gives f32",
    ),
    (body("§sofmax(x)"), "Did you mean `softmax`"),
    (body("let total = s; §totl"), "Did you mean `total`"),
    (body("sum(p.§wieght)"), "Did you mean `weight`"),
    (body("sum(softmax(x, §axis = -1))"), "Leave `axis` out"),
    (body("sum(x, §axes = 0)"), "Did you mean `axis`"),
    (body("sum(x, keepdims = §True)"), "expected `true` or `false`"),
    ("struct Params {}\nfn f(p: §Parms) -> f32 { 0 }", "Did you mean `Params`"),
    ("fn f(x: §float32[3]) -> f32 { 0 }", "Did you mean `f32`"),
    ("fn f(x: f32[§B]) -> f32 { 0 }", "`f<B>`"),
    ("§fun f() -> f32 { 0 }", "Did you mean `fn`"),
    (body("sum(x §+ i)"), "Casts are explicit"),
    (body("sum(x §* bf16(s))"), "f32[N] with bf16"),
    (body("sum(i * §0.5)", "i32"), "a float literal needs floats"),
    (body("sum(i + §3000000000)", "i32"), "does not fit"),
    (body("sum(exp(§i))"), "needs floats"),
    (body("sum(§x > 0)"), "needs numbers"),
    (body("sum(where(§x, x, 0))"), "needs bool"),
    (
        body("sum(§sgd(i))", "i32") + "fn sgd<T>(x: T) -> T { half(x) }\nfn half<T>(x: T) -> T { 0.5 * x }",
        "`sgd` needs floats for T",
    ),
    (body("sum(p §+ x)"), "combines only with its like"),
    (body("x[§1]"), "may lie outside"),
    (body("p.weight[§4]"), "Indices go from 0 to 3"),
    (body("sum(x[§1:])"), "N - 1, which is not a dimension"),
    (body("x[§i]"), "use `gather`"),
    (body("§x[0, 0]"), "has 1 axis, but this indexes 2"),
    (body("sum(x, axis = §1)"), "no axis 1"),
    (body("sum(gather(i, §x))"), "needs integer indices"),
    (body("sum(iota(§N / 2))", "i32"), "whole number for all sizes"),
    (body("for t in 0..N with a = s { a + x[§t + 1] }"), "may lie outside"),
    (body("for t in §3..N with a = s { a }"), "N - 3 turns"),
    (body("sum(grad(§exp)(x))"), "needs a scalar"),
    (body("grad(sum)(§i)"), "The gradient is for the first argument"),
    (body("§max(x, x)"), "use `maximum`"),
    (body("x.§sum()"), "no methods"),
    (body("sum(x.§T)"), "transpose(x)"),
    (body("let §(a, b) = s; a"), "a tuple of 2 items"),
    (body("§P { }.weight[0]"), "needs `weight`"),
    (body("§layernorm(x, x)"), "needs `bias` too"),
    (body("s §** 2"), "pow(a, b)"),
    (body("s §= s + 1; s"), "Nothing can be changed"),
    (body("return §s;"), "no `return`"),
    (body("if §s > 0 { s } else { 0 }"), "where("),
    (body("s§;"), "has no `;`"),
    (body("let a = s§\n a"), "expected `;`"),
    (body("s §\u2212 1"), "U+2212"),
    (body("§1.0f32"), "not a number"),
    (body("s §# half"), "Comments start with `//`"),
    ("§/* never closed", "never ends"),
    ("fn f(x: f32) -> f32 { x§", "the end of the file"),
    ("fn g<H, K>(x: f32[H*K]) -> f32 { 0 }\nfn f(x: f32[8]) -> f32 { §g(x) }", "`g<H = 4>`"),
    ("fn g<H, K>(x: f32[H*K]) -> f32 { 0 }\nfn f(x: f32[8]) -> f32 { g<4§>(x) }", "`attend<H = 4>(x)`"),
    ("fn f(x: f32) -> f32 { §f(x) }", "`f` depends on itself"),
    ("fn f(x: f32) -> f32 { g(x) }\nfn g(x: f32) -> f32 { §f(x) }", "`f` depends on itself, through `g`"),
    ("struct S { s: §S }", "`S` depends on itself"),
    ("const A = B;\nconst B = §A;", "`A` depends on itself"),
    ("const A = 1;\nconst §A = 2;", "defined twice"),
    ("fn f(x: f32, §x: f32) -> f32 { x }", "declared twice"),
    ("fn f<N>(x: f32[§N - 1]) -> f32 { 0 }", "N - 1 is not a dimension"),
    ("fn f(x: f32[§0]) -> f32 { 0 }", "0 is not a dimension"),
    ("fn f<N>(x: f32[N], y: §N) -> f32 { 0 }", "`N` is a dimension, not a type"),
    ("fn f<T>(x: T) -> f32 { mean(§x) }", "Give it a shape"),
    ("fn f<..S, N>(x: f32[..S, N]) -> f32 { sum(sum(x, axis = §0)) }", "count from the end"),
    ("fn f(x: i32 = §0.5) -> i32 { x }", "expected i32, found f32"),
    (body("mean(§max(1 - x, 0))"), "write `axis = ...`"),
    ("fn f<N>(x: f32[N], w: f32[3] = §1) -> f32 { 0 }", "expected f32[3], found i32"),
    ("fn e<T>(x: T) -> T { exp(x) }\nfn f(x: i32 = §e(1)) -> i32 { x }", "`e` needs floats"),
    (body("sum(reshape(x, §[3, -1]))"), "f32[N] to [3, -1]: N is not a multiple of 3"),
    (body("sum(softmax(x, §axis = 0))"), "softmax<E, ..S, N>("),
    (body("for t in §range(N) with a = s { a }"), "Write `0..n`"),
    (body("§[1.0, 2.0]", "f32[2]"), "with `stack`"),
    (body("§0", "f32[N]"), "add it to `zeros([N])`"),
    (body("for t in 0..2 with q = P §{ weight: x } { q }"), "struct in parentheses"),
    (body("sum(transpose(x[None], other = §0))"), "both axes"),
    (body("sum(x<§2>)"), "`x` has no generics"),
    (body("§cross_entropy(x, s)"), "as in `i32(x)`"),
    (body("f32(sum(u8(i) + §300))"), "holds 0 to 255. Use an `i64`"),
    (body("sum(x[§sum(i):])"), "or `slice(x, at, N)`"),
    (body("sum(update(x, x[:1], §i))"), "For several, use `where`"),
    (body("§scan(turn, s, x).0") + TURN, "Write `scan(f)(start, xs)`"),
    (body("scan(turn)(s, x, §reverse = true).0") + TURN, "goes beside the function"),
    ('import §"nowhere.ri";', "there is no such file"),
]


@pytest.mark.parametrize(("source", "words"), OTHER_MISTAKES, ids=[words for _, words in OTHER_MISTAKES])
def test_other_mistakes(source, words):
    assert words in errors_of(source)


@pytest.mark.parametrize(
    "call",
    ["silu(1)", "silu(i)", "softmax(i)", "log_softmax(i)", "layernorm(i, i, i)", "adam(i, i, adam_init(i), s).0"],
)
def test_the_prelude_does_not_truncate_to_integers(call):
    assert "needs floats" in errors_of(body(f"sum(f32(§{call}))"))


def test_several_errors_are_reported_once_each():
    text = errors_of("""struct P { a: §f23, b: f32[§M] }
fn uses(p: P) -> f32 { p.nothing }
fn f<B>(x: f32[B, 3], y: f32[B]) -> f32 {
    let a = x §+ y;
    let b = a + a;
    let c = §rleu(x);
    §y
}
fn g(x: f32) -> i32 { §x }""")
    assert text.endswith("6 errors.")


def test_names_are_suggested_only_for_the_errors_that_are_shown(monkeypatch):
    searches = []
    monkeypatch.setattr(diagnostics, "suggestion", lambda wrong, names: searches.append(wrong) or "")
    lets = "let a = valeu; let b = fucn(s); let c = p.wieght; let d: Typo = s;" * 100
    assert "400 errors, of which these are the first 50" in refuses(ricci.lang.loads, body(lets + "s"))
    assert len(searches) == 50


def test_parsing_goes_on_after_a_mistake():
    errors_of(
        "fn f(x: f32) -> f32 {\n  let a = (x §x);\n  let b = §* x;\n  a\n}\nfn g(x §f32) -> f32 { x }\nconst C = §;"
    )


def test_the_caret_allows_for_tabs_and_wide_letters():
    lines = errors_of("fn f() -> f32 {\n\t/* \u6f22e\u0301 */ §y\n}").splitlines()
    assert lines[2:4] == ["2 |     /* \u6f22e\u0301 */ y", "  |               ^"]


def test_source_cannot_steer_the_terminal_and_an_error_can_be_pickled():
    with pytest.raises(ricci.CompileError) as caught:
        ricci.lang.loads("fn f() -> f32 { y } // \033[2J")
    assert "\033" not in str(caught.value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == caught.value.log == str(caught.value)


NESTINGS = [
    ("(", ")"),
    ("-", ""),
    ("exp(", ")"),
    ("relu(", ")"),
    ("sum(", ")"),
    ("x + (", ")"),
    ("{ let x = ", "; x }"),
    ("for i in 0..1 with x = x { ", " }"),
    ("grad(stop_grad)(", ")"),
    ("[", "][0]"),
    ("(", ",).0"),
    ("S { x: ", " }.x"),
    ("reshape(", ", [])"),
    ("", "[None][0]"),
]


@pytest.mark.parametrize(("before", "after"), NESTINGS)
def test_each_kind_of_nesting_works_up_to_its_limit(reference, before, after):
    def load(depth):
        return ricci.lang.loads(f"struct S {{ x: f32 }} fn f(x: f32) -> f32 {{ {before * depth}x{after * depth} }}")

    deepest = next(depth for depth in range(limits.NESTING, 0, -1) if not refuses(load, depth))
    assert deepest >= 32
    assert load(deepest).f(0.5).shape == ()
    assert "nested more than 100 deep" in refuses(load, 20_000)


@pytest.mark.parametrize("around", ["sum(x, axis = @)", "transpose(x, @)", "g<N = @>(x)", "S<N = @> { x }", "[x, @]"])
def test_nesting_leaves_room_for_the_callers_stack(around):
    before, after = around.split("@")
    source = f"struct S<N> {{ x: f32[N] }} fn g<N>(x: f32[1]) -> f32[1] {{ {before * 98}0{after * 98} }}"

    def load(frames):
        return load(frames - 1) if frames else ricci.lang.loads(source)

    assert refuses(load, 200 - len(inspect.stack(0)))


def refuses(function, *args):
    try:
        function(*args)
    except ricci.CompileError as error:
        assert re.search(r"--> <source>:\d+:\d+", str(error))
        return str(error)
    return ""


def chain(first, link, count):
    return "\n".join([first, *(link.replace("NEW", f"n{n + 1}").replace("OLD", f"n{n}") for n in range(count))])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("fn f(x: f32) -> f32 { for i in 0..1000000000 with x = x { x } }", "over 200,000 operations"),
        (chain("fn n0(x: f32) -> f32 { x }", "fn NEW(x: f32) -> f32 { OLD(OLD(x)) }", 60), "over 200,000 operations"),
        (chain("fn n0(x: f32) -> f32 { x }", "fn NEW(x: f32) -> f32 { OLD(x) }", 2000), "nested more than 100"),
        (chain("struct n0 { x: f32 }", "struct NEW { x: OLD }", 2000), "nested more than 32"),
        (chain("struct n0 { x: f32 }", "struct NEW { x: OLD, y: OLD }", 30), "over 10,000 parts"),
        (chain("struct n0<N> { x: f32[N] }", "struct NEW<N> { x: OLD<N*N> }", 20), "too large"),
        (f"fn f(x: f32[{'1, ' * 17}]) -> f32 {{ 0 }}", "more than 16 axes"),
        ("fn f(x: f32[4000000000]) -> f32 { 0 }", "too large"),
        (" " * limits.SOURCE_BYTES + "\n", "over 4,194,304 characters"),
    ],
    ids=lambda value: value[-30:].strip(),
)
def test_limits(source, words):
    assert words in refuses(ricci.lang.loads, source)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("for i in 0..N with x = x { x }", "over 200,000 operations"),
        ("[x; N][0]", "over 200,000 operations"),
        ("sum(zeros([N, N]))", "too large"),
        ("f32(i32(x) + N * N)", "does not fit in an i32"),
    ],
)
def test_limits_that_depend_on_sizes_are_located_too(reference, text, words):
    function = ricci.lang.loads(f"fn f<N>(x: f32) -> f32 {{ {text} }}").f
    assert words in refuses(lambda: function(1.0, dims={"N": 10**9}))
    assert function(1.0, dims={"N": 3}).shape == ()


def test_turns_and_calls_are_not_operations(reference, monkeypatch):
    monkeypatch.setattr(limits, "OPERATIONS", 100)
    module = ricci.lang.loads("""fn once(x: f32) -> f32 { x + 1 }
    fn f<N>(x: f32) -> f32 { for i in 0..N with h = x { once(h) } }""")
    assert module.f(0.0, dims={"N": 100}).numpy() == 100
    assert "over 100 operations" in refuses(lambda: module.f(0.0, dims={"N": 101}))


def test_a_result_with_too_many_parts_is_refused(reference):
    lets = "let x = for i in 0..1000 { x };" * 3
    module = ricci.lang.loads(f"fn f(x: f32) -> [[[f32; 1000]; 1000]; 1000] {{ {lets} x }}")
    assert "over 200,000 operations" in refuses(module.f, 1.0)


def test_a_shape_is_checked_once():
    ricci.lang.loads(f"fn f(x: f32) -> f32[1] {{ {'reshape(x, [{ let y = ' * 30}x{'; 1 }])' * 30} }}")


def test_long_programs_are_not_deep(reference):
    constants = chain("const n0 = 1;", "const NEW = OLD + 1;", 3000).splitlines()[::-1]
    module = ricci.lang.loads("\n".join(constants) + f"fn f(x: f32) -> f32 {{ x{' + x' * 3000} }}")
    assert (module.n3000, module.f(1.0).numpy()) == (3001, 3001)


def test_no_damaged_program_gives_a_traceback():
    chooser = random.Random(0)
    for seed in targets.SEEDS[targets.run_program] * 60:
        targets.run_program(targets.mutated_program(seed.decode(), chooser).encode())
