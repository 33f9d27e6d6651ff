"""Arrays that share memory give NumPy's answer in every template, or are refused."""

import collections
import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support.guarded import assert_same, random, view
from support.standin import run_script

import ricci
from ricci import templates


def copy_or_refuse(template, source, target, size, change=lambda each: each):
    """Whether it copied, which it must do just if each element of the target has memory of its own."""
    expected, places = np.arange(size, dtype="int32"), np.arange(size, dtype="int32")
    memory, read, written = ricci.array(expected), source(places), target(places)
    is_safe = len(set(written.flat)) == written.size and not set(written.flat) & set(read.flat)
    if template is templates.strided_copy and len(set(written.flat)) == written.size:
        is_safe |= np.array_equal(read, written)
    if is_safe:
        template("int32")(view(memory, source), view(memory, target))
        target(expected)[...] = change(read)
    else:
        with pytest.raises(ricci.ArgumentError, match="overlaps"):
            template("int32")(view(memory, source), view(memory, target))
    assert_same(memory.numpy(), expected)
    return is_safe


def laid_out(start, shape, strides):
    return lambda a: as_strided(a[start:], shape, [4 * stride for stride in strides])


def test_strided_copy_refuses_just_the_views_that_share_an_element(device):
    rng, outcomes = np.random.default_rng(0), collections.Counter()
    for _ in range(400):
        shape = rng.integers(1, 5, rng.integers(1, 4)).tolist()
        views = [laid_out(rng.integers(100, 110), shape, rng.integers(-9, 10, len(shape)).tolist()) for _ in "xy"]
        outcomes[copy_or_refuse(templates.strided_copy, *views, 256)] += 1
    assert min(outcomes[True], outcomes[False]) > 100


@pytest.mark.parametrize("name", ["tma_copy", "tma_transpose"])
def test_tma_refuses_just_the_views_that_share_an_element(device, name):
    if device.compute_capability < (9, 0):
        pytest.skip("needs sm_90")
    change, outcomes = np.transpose if name == "tma_transpose" else np.asarray, set()
    for start, first, second in itertools.product((0, 8, 12, 200), (4, 8, 24), (0, 4, 16, 24)):
        views = laid_out(0, (8, 8), (first, 1)), laid_out(start, (8, 8), (second, 1))
        outcomes.add(copy_or_refuse(getattr(templates, name), *views, 400, change))
    assert outcomes == {False, True}


def test_large_views_that_interleave_are_told_apart(reference):
    whole = np.empty((64, 512, 512, 4), "uint8")
    templates.strided_copy("uint8").bind(whole[..., 0].swapaxes(1, 2), whole[..., 3])
    templates.strided_copy("uint8").bind(whole[:, ::2, ::-1], whole[:, 1::2])
    with pytest.raises(ricci.ArgumentError, match="out overlaps x"):
        templates.strided_copy("uint8").bind(whole[:, :-1, :, 1], whole[:, 1:, :, 1])


@pytest.mark.parametrize("n", [1, 100, 50_000])
@pytest.mark.parametrize("name", ["sum", "sum_of_squares", "max"])
def test_a_reduction_may_write_into_its_own_input(device, name, n):
    values = random("int64", n)
    for index in (0, n - 1):
        x = ricci.array(values)
        getattr(templates, name)("int64")(x, x[index : index + 1])
        assert x.numpy()[index] == {"sum": values.sum(), "sum_of_squares": values @ values, "max": values.max()}[name]


def test_a_cast_works_in_place_only_between_dtypes_of_one_size(reference):
    x = np.arange(5000, dtype="int32")
    for out in (x.view("int16")[:5000], x.view("int16")[5000:]):
        with pytest.raises(ricci.ArgumentError, match="out overlaps x"):
            templates.cast("int32", "int16")(x, out)
    templates.cast("int32", "float32")(x, x.view("float32"))
    assert x.view("float32").tolist() == list(range(5000))


def test_a_finalizer_at_exit_can_call_templates():
    script = """import numpy as np
from ricci import templates
class Last:
    x, total, copy, sum = np.arange(6, dtype="f4"), np.zeros(1, "f4"), templates.strided_copy(), templates.sum()
    def use(self):
        self.copy(self.x[::2], self.x[1::2])
        self.sum(self.x, self.total)
        print(self.total.item())
    __del__ = use
last = Last()
last.use()"""
    assert run_script(script, RICCI_DEVICE="cpu") == "12.0\n" * 2
