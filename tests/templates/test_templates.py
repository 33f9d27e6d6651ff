"""What all templates share, and the elementwise ones."""

import copy
import itertools
import pickle
from fractions import Fraction

import numpy as np
import pytest
from support import toolkit
from support.guarded import FLOATS, INTEGERS, Guarded, assert_same, random, view
from support.versions import with_older_target, with_older_version

import ricci
from ricci import templates
from ricci.dtypes import to_numpy

NUMBERS = FLOATS + INTEGERS
SCALARS = [*NUMBERS, "bool"]
FORMS = {
    **dict.fromkeys(("vector_add", "axpy", "sum", "max", "sum_of_squares"), NUMBERS),
    **dict.fromkeys(("strided_copy", "tma_copy", "tma_transpose"), ("float8_e4m3fn", "bfloat16", "float32", "int64")),
    "fill": SCALARS,
    "adam": FLOATS,
}
LENGTHS = [0, 1, 3, 17, 1025, 40_001]


def test_every_template_is_listed_here():
    assert {*FORMS, "cast", "clip_norm", "ring_append", "Template"} == set(templates.__all__)


@pytest.mark.parametrize("name", FORMS)
def test_ptxas_assembles_every_form(name):
    for dtype in FORMS[name]:
        assert toolkit.ptxas(getattr(templates, name)(dtype).ptx, "sm_90").startswith(b"\x7fELF")


@pytest.mark.parametrize("source", SCALARS)
def test_ptxas_assembles_every_cast(source):
    texts = [templates.cast(source, target).ptx.partition(".address_size 64") for target in SCALARS]
    (header,) = {"".join(text[:2]) for text in texts}
    entries = [text[2].replace(".entry cast", f".entry cast{index}") for index, text in enumerate(texts)]
    assert toolkit.ptxas(header + "".join(entries), "sm_90").startswith(b"\x7fELF")


@pytest.mark.parametrize("name", [*FORMS, "cast"])
def test_the_version_and_the_target_are_the_lowest(name):
    ptx = (templates.cast("float64", "bfloat16") if name == "cast" else getattr(templates, name)("bfloat16")).ptx
    # ptxas checks the text against its own .target, even where it can no longer make code for a GPU that old.
    target, oldest_machine = ("sm_90", "sm_90") if name.startswith("tma") else ("sm_50", "sm_75")
    assert f".target {target}\n" in ptx
    for machine in (oldest_machine, "sm_120"):
        assert toolkit.ptxas(ptx, machine).startswith(b"\x7fELF")
    for older in filter(None, (with_older_version(ptx), with_older_target(ptx))):
        with pytest.raises(AssertionError, match="requires|not support"):
            toolkit.ptxas(older, "sm_90")


@pytest.mark.parametrize("name", [*FORMS, "cast", "clip_norm", "ring_append"])
def test_a_copied_or_pickled_template_is_the_same_one(name):
    template = getattr(templates, name)(
        *{"cast": ["int8", "float16"], "adam": ["float16"], "clip_norm": []}.get(name, ["int64"])
    )
    assert copy.copy(template) is copy.deepcopy(template) is pickle.loads(pickle.dumps(template)) is template


def test_any_spelling_of_a_dtype_gives_the_same_template(torch):
    assert templates.axpy("float16") is templates.axpy(np.float16) is templates.axpy(torch.float16)
    assert repr(templates.axpy("bf16")) == "<ricci.templates.Template axpy(f32 a, const bf16* x, bf16* y, u64 n)>"


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("offsets", [(0, 0, 0), (1, 1, 1), (1, 0, 0), (0, 3, 0), (0, 0, 1)], ids=str)
def test_vector_add_handles_any_length_and_alignment(device, dtype, offsets):
    for n in LENGTHS:
        hosts = random(dtype, (3, n), n)
        a, b, out = map(Guarded, hosts, offsets)
        templates.vector_add(dtype)(a.array, b.array, out.array)
        assert_same(out.read(), hosts[0] + hosts[1])


@pytest.mark.parametrize("shape", [(1, 1), (1, 256), (3, 96), (500, 32)], ids=str)
def test_any_launch_shape_touches_each_element_once(device, shape):
    x, y = random("int32", (2, 5003))
    total = Guarded(y, 1)
    templates.axpy("int32").kernel[shape](1, Guarded(x, 1).array, total.array, len(x))
    assert_same(total.read(), x + y)


def test_over_and_bind_give_launchers(device):
    x = ricci.array(np.arange(6, dtype="float32").reshape(2, 3))
    templates.vector_add().over(5)(x, x, x, 5)
    launcher, *args = templates.axpy().bind(2.0, x, x)
    assert isinstance(launcher, ricci.Launcher)
    assert x.numpy().tolist() == [[0, 2, 4], [6, 8, 5]]
    launcher(*args)
    assert x.numpy().tolist() == [[0, 6, 12], [18, 24, 15]]


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("offsets", [(0, 0), (3, 3), (0, 1)], ids=str)
def test_axpy(device, dtype, offsets):
    for n in LENGTHS:
        x, y = random(dtype, (2, n), n)
        result = Guarded(y, offsets[1])
        templates.axpy(dtype)(-0.5 if dtype in FLOATS else 101, Guarded(x, offsets[0]).array, result.array)
        if dtype in FLOATS:  # the product is exact, so fusing changes nothing
            wide = "float64" if dtype == "float64" else "float32"
            assert_same(result.read(), (y.astype(wide) - x.astype(wide) / 2).astype(x.dtype))
        else:
            assert_same(result.read(), x * x.dtype.type(101) + y)


@pytest.mark.parametrize("dtype", SCALARS)
@pytest.mark.parametrize("offset", [0, 1, 7])
def test_fill(device, dtype, offset):
    value = -0.1 if dtype in FLOATS else True if dtype == "bool" else int(random(dtype, 1)[0])
    for n in LENGTHS:
        out = Guarded(random(dtype, n), offset)
        templates.fill(dtype)(value, out.array)
        assert_same(out.read(), np.full(n, value, to_numpy(dtype)))


def hard_values(dtype):
    """Values of every size, with ties of each narrower float and their nearest neighbours."""
    if dtype == "bool":
        return random(dtype, 300)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        ties = [2**top + 2 ** (top - bits) for top in range(64) for bits in (8, 11, 24, 53) if top >= bits]
        near = [sign * tie + step for tie in ties for sign in (1, -1) for step in (-1, 0, 1)]
        chosen = [each for each in (0, limits.min, limits.max, *near) if limits.min <= each <= limits.max]
        return np.concatenate([np.array(chosen, dtype), random(dtype, 300) >> random("uint8", 300).astype(dtype) % 8])
    ties = [odd + 2.0**-bits for bits in (8, 11, 24) for odd in (1, 1 + 2.0 ** (1 - bits))]
    near = [tie + step for tie in ties for step in (0, 2**-22, -(2**-22), 2**-45, -(2**-45))]
    special = [0, np.inf, np.nan, 65519.99, 65520, 3.4e38, 1e300, 2.0**-25, 2.0**-134, 2.0**-134 + 2.0**-170, 1e-320]
    scaled = np.ldexp(random("float64", 300), np.random.default_rng(1).integers(-30, 66, 300))
    values = np.concatenate([near, special, scaled, random("float64", 100) * 100])
    return np.concatenate([values, -values]).astype(to_numpy(dtype))


def nearest_bfloat16(value):
    """ml_dtypes and torch go through float32, which rounds twice."""
    if value == 0 or not np.isfinite(float(value)):
        return value
    exact = Fraction(value)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    quantum = Fraction(2) ** (max(exponent, -126) - 7)
    return np.copysign(float(round(exact / quantum) * quantum), float(value))


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
@pytest.mark.parametrize("source", SCALARS)
def test_every_cast_rounds_once(device, source):
    for target in SCALARS:
        values = hard_values(source)
        exact = values.astype("float64") if source in FLOATS else values
        if source in FLOATS and target in INTEGERS:
            fits = (np.trunc(exact) >= np.iinfo(target).min) & (exact < float(np.iinfo(target).max + 1))
            values, exact = values[fits], exact[fits]
        if target == "bfloat16":
            exact = np.array([nearest_bfloat16(each) for each in exact.tolist()], "float64")
        expected = exact.astype(to_numpy(target))
        for offsets in [(0, 0), (3, 3), (0, 1)]:
            out = Guarded(random(target, len(values)), offsets[1])
            templates.cast(source, target)(Guarded(values, offsets[0]).array, out.array)
            assert_same(out.read(), expected)


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(["int8", "float16", "float32", "int64"], 2)))
def test_long_casts_between_sizes(device, source, target):
    values = random("int8", 70_001).astype(source)
    out = Guarded(random(target, len(values)), 5)
    templates.cast(source, target)(Guarded(values, 5).array, out.array)
    assert_same(out.read(), values.astype(target))


@pytest.mark.parametrize("target", ["int8", "uint16", "int32", "uint64"])
def test_floats_saturate_when_cast_to_integers(device, target):
    out = ricci.empty(2, target)
    templates.cast("float32", target)(ricci.array(np.array([-1e30, np.inf], "float32")), out)
    assert out.numpy().tolist() == [np.iinfo(target).min, np.iinfo(target).max]


def adam(x, step=1, **options):
    templates.adam()(x[:4], x[4:8], x[8:12], x[12:], step, **options)


MISTAKES = {
    r"out has shape \(4,\), but a has \(8,\)": lambda x: templates.vector_add()(x[:8], x[:8], x[8:12]),
    r"y has shape \(2, 4\), but x has \(8,\)": lambda x: templates.axpy()(2, x[:8], x[8:].reshape(2, 4)),
    "y overlaps x": lambda x: templates.axpy()(2, x[:8], x[1:9]),
    "argument x: expected an array, got the int": lambda x: templates.axpy()(2, x.ptr, x),
    "argument x: expected float64, got a float32": lambda x: templates.axpy("float64")(2, x, x),
    "not C-contiguous": lambda x: templates.fill()(2, ricci.strided(view(x, lambda each: each[::-1]))),
    r"fill takes 2 arguments \(value, out\), but got 1": lambda x: templates.fill()(x),
    "fill has no option 'out'": lambda x: templates.fill()(2, out=x),
    "expected a real number": lambda x: templates.fill()("2", x),
    "n is the int -1": lambda x: templates.fill().over(-1),
    "adam has no int32 form": lambda x: templates.adam("int32"),
    "is not a dtype": lambda x: templates.sum("real"),
    "step is the int 0": lambda x: adam(x, 0),
    "a beta is the int 1": lambda x: adam(x, betas=(0.9, 1)),
    "betas is the float": lambda x: adam(x, betas=0.9),
    "lr is the float nan": lambda x: adam(x, lr=np.nan),
    "Did you mean 'weight_decay'": lambda x: adam(x, weightdecay=0.1),
    "step is an array of int16": lambda x: adam(x, ricci.zeros(1, "int16")),
    "lr is an array of int32": lambda x: adam(x, lr=ricci.zeros(1, "int32")),
    r"step has shape \(2,\)": lambda x: adam(x, ricci.zeros(2, "int32")),
    "exp_avg overlaps lr": lambda x: adam(x, lr=x[9:10]),
    "exp_avg_sq: expected float32": lambda x: templates.adam()(x[:4], x[4:8], x[8:12], ricci.zeros(4, "float64"), 1),
    "exp_avg overlaps exp_avg_sq": lambda x: templates.adam()(x[:4], x[4:8], x[8:12], x[8:12], 1),
    r"out has shape \(8,\). Pass an array of one element": lambda x: templates.sum()(x[:8], x[8:]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained_and_launch_nothing(device, message):
    values = random("float32", 16)
    x = ricci.array(values)
    with pytest.raises(ricci.ArgumentError, match=message):
        MISTAKES[message](x)
    assert_same(x.numpy(), values)


@pytest.mark.gpu
def test_indices_pass_32_bits():
    n = 2**32 + 4099
    if ricci.device().memory_info()[0] < 2 * n + 2**30:
        pytest.skip("needs 10 GB of GPU memory")
    tail = np.arange(1, 101, dtype="uint8")
    x, y = ricci.zeros(n + 1, "uint8"), ricci.zeros(n + 1, "uint8")
    total, largest = ricci.empty(1, "uint64"), ricci.empty(1, "uint8")

    def summed(array, reduction=templates.sum):
        reduction("uint8")(array, total)
        return int(total.numpy()[0])

    templates.fill("uint8")(1, x[:n])
    assert (summed(x), x[n - 1 :].numpy().tolist()) == (n, [1, 0])
    x[n - 100 : n].copy_from(tail)
    templates.max("uint8")(x, largest)
    assert largest.numpy()[0] == 100
    assert summed(x, templates.sum_of_squares) == n - 100 + int(np.square(tail, dtype="int64").sum())

    templates.vector_add("uint8")(x[:n], x[:n], y[:n])
    templates.axpy("uint8")(1, x[:n], y[1:])  # misaligned, so an element at a time
    assert summed(y[: n - 100]) == 3 * (n - 100) - 1
    assert y[n - 99 :].numpy().tolist() == (tail + 2 * np.append(tail[1:], 0).astype("uint8")).tolist()

    rows = n // 4096
    templates.strided_copy("uint8")(
        view(x[: rows * 4096], lambda a: a.reshape(rows, 4096)[::-1]), y[: rows * 4096].reshape(rows, 4096)
    )
    assert y[:4096].numpy().tolist() == [1] * 3999 + tail[:97].tolist()
    assert summed(y[4096 : rows * 4096]) == (rows - 1) * 4096
    x.close()
    y.close()
