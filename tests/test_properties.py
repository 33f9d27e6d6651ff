"""Seeded properties: whatever comes in, the outcome is a Ricci error or the right bytes."""

import functools
import gc
import math
import struct
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from fuzz import targets
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import toolkit
from support.echo import Echo, address
from support.foreign import ExchangeArray, InterfaceArray

import ricci

EDGES = [sign * 2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0)]
INTEGERS = st.integers(-300, 300) | st.sampled_from(EDGES) | st.integers(-(2**130), 2**130)
JUNK = st.recursive(
    st.none() | st.booleans() | INTEGERS | st.floats() | st.text(max_size=4) | st.binary(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner),
    max_leaves=4,
)
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
PTX_TYPES = {
    **{f"{sign}{bits}": f"u{bits}" for sign in "iu" for bits in (8, 16, 32, 64)},
    **{"bool": "u8", "f16": "b16", "bf16": "b16", "f32": "f32", "f64": "f64", "const f32*": "u64", "bytes[5]": "b8[5]"},
}


def rounded(value, kind):
    """The nearest value of `kind`, ties to even, in exact arithmetic. None if that overflows."""
    if isinstance(value, float) and (not math.isfinite(value) or not value):
        return np.array(value, kind)
    info, size = ml_dtypes.finfo(kind), abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()  # the denominator is a power of two
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    nearest = round(size / step) * step
    return np.array(math.copysign(nearest, value), kind) if nearest <= float(info.max) else None


def expected_bytes(declared, value):
    """By the table of arguments in the manual. None for a refusal."""
    if declared in FLOATS:
        number = rounded(value, FLOATS[declared]) if isinstance(value, int | float) else None
        return None if number is None else number.tobytes()
    if declared == "bytes[5]":
        return value if isinstance(value, bytes) and len(value) == 5 else None
    if declared == "const f32*":
        is_address = type(value) is int and 0 <= value < 2**64 and value % 4 == 0
        return address(value or 0) if value is None or is_address else None
    if not isinstance(value, int) or (declared == "bool" and value not in (0, 1)):
        return None
    try:
        return value.to_bytes(int(PTX_TYPES[declared][1:]) // 8, "little", signed=declared[0] == "i")
    except OverflowError:
        return None


def plausible(declared):
    usual = st.floats(allow_nan=False) | st.floats(-9, 9) if declared in FLOATS else st.sampled_from([0, 0, 1, 100])
    return st.binary(min_size=5, max_size=5) if declared == "bytes[5]" else usual


def test_any_signature_with_any_arguments(echo):
    made = functools.cache(lambda types: echo([PTX_TYPES[each] for each in types], ", ".join(types)))
    chooser = np.random.default_rng(0)
    signatures = [tuple(map(str, chooser.permutation(list(PTX_TYPES))[: 1 + count % 5])) for count in range(30)]
    outcomes = set()

    @settings(max_examples=400)
    @given(st.sampled_from(signatures), st.data())
    def check(types, data):
        values = [data.draw(plausible(each)) for each in types]
        values[data.draw(st.integers(0, len(types) - 1))] = data.draw(INTEGERS | JUNK.filter(lambda x: x == x))
        expected = list(map(expected_bytes, types, values))
        outcomes.add(None in expected)
        if None in expected:
            made(types).refuses(f"argument {expected.index(None) + 1} ", *values)
        else:
            assert made(types)(*values) == expected

    check()
    assert outcomes == {False, True}


EXTENTS = st.lists(st.integers(0, 4), max_size=3) | st.lists(INTEGERS, max_size=70)


def is_dense(shape, strides, itemsize):
    """Whether walking the elements in C order visits consecutive addresses."""
    wanted = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return (
        0 in shape or strides is None or all(n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True))
    )


@pytest.fixture
def backing(standin):
    with ricci.zeros(1 << 12, "float32") as memory:
        yield memory
    gc.collect()  # Hypothesis leaves old cycles behind


def test_any_cuda_array_interface(standin, backing):
    kernel, accepted = Echo(standin, ["u64"], "f32*"), []
    sound = {"shape": (4, 2), "strides": (8, 4), "typestr": "<f4", "data": (backing.ptr, False), "stream": None}
    changes = {
        "shape": EXTENTS.map(tuple) | JUNK,
        "strides": st.lists(st.sampled_from([0, 4, 8, -4, 16, 2**62]), max_size=3).map(tuple) | JUNK,
        "typestr": st.sampled_from(["<f4", "=f4", "|f4", ">f4", "<f8", "<i4", "<f", "|O", "<f04", "|V4", "<U1"]) | JUNK,
        "data": st.tuples(st.sampled_from([0, 1, 2, 4, 2**64]).map(lambda at: backing.ptr + at) | JUNK, JUNK) | JUNK,
        "stream": JUNK,
        "mask": JUNK,
        "version": JUNK,
    }

    @settings(max_examples=500)
    @given(st.lists(st.sampled_from(list(changes)), max_size=2, unique=True), st.data())
    def check(keys, data):
        fields = sound | {key: data.draw(changes[key]) for key in keys}
        try:
            (got,) = kernel(InterfaceArray(backing, **fields))
        except ricci.ArgumentError:
            assert repr(fields) != repr(sound)
            return
        accepted.append(fields)
        shape, (start, is_read_only) = list(fields["shape"]), fields["data"]
        assert got == address(start or 0)
        assert np.dtype(fields["typestr"]) == np.float32
        assert min(shape, default=0) >= 0 and is_dense(shape, fields["strides"], 4)
        assert 0 in shape or (0 <= start - backing.ptr < backing.nbytes and start % 4 == 0 and not is_read_only)
        assert fields.get("mask") is None

    check()
    assert len(accepted) > 20


def test_any_dlpack_tensor(any_device, echo):
    backing, kernel, accepted = ricci.zeros(64, "float32"), echo(["u64"], "f32*"), []
    home = 1 if any_device.is_reference else 2
    words = st.integers(-3, 9) | st.sampled_from([2**31, 2**32, 2**62, 2**63 - 1, -(2**63), 2**62 + 1])

    @settings(max_examples=500)
    @given(
        st.lists(st.tuples(st.integers(0, 3) | words, words), max_size=3),
        st.booleans(),
        st.sampled_from([(2, 32, 1, 0)] * 6 + [(2, 32, 2, 0), (2, 0, 1, 0), (0, 32, 1, 0), (255, 255, 255, 255)]),
        st.sampled_from([(home, 0)] * 6 + [(2, 99), (2, -1), (0, 0), (4, 0), (-1, -1)]),
        st.sampled_from([0, 0, 0, 4, 2]),
        st.sampled_from([None] * 6 + [-1, 65, 2**31 - 1]),
    )
    @example([(2, 2**62 + 1)], True, (2, 32, 1, 0), (home, 0), 0, None)
    def check(axes, has_strides, dtype, where, offset, ndim):
        shape, strides = [each[0] for each in axes], [each[1] for each in axes] if has_strides else None
        array = ExchangeArray(backing, shape, strides)
        tensor = array.tensor
        tensor.dtype, tensor.device, tensor.byte_offset, tensor.ndim = dtype, where, offset, ndim or len(shape)
        try:
            # The first call must refuse too, and it is the one that the fast path sees.
            kernel.kernel[1, 1](array)
        except ricci.ArgumentError:
            return
        accepted.append(shape)
        assert kernel(array) == [address(backing.ptr + offset)]
        assert (dtype, where, ndim) == ((2, 32, 1, 0), (home, 0), None)
        assert 0 in shape or (min(shape, default=1) > 0 and math.prod(shape) < 2**53 and offset % 4 == 0)
        assert is_dense(shape, strides, 1)

    check()
    assert len(accepted) > 20


def test_any_raw_tensor_map_reaches_the_driver_whole_or_not_at_all(standin):
    sound = [7, 3, 1 << 20, [64, 8, 2], [256, 2048], [16, 8, 1], [1, 1, 1], 0, 2, 0, 0]
    numbers = st.integers(0, 8) | st.sampled_from([16, 32, 256, 257, 4096, 2**32 + 1, 2**32 + 16, 2**40]) | INTEGERS
    accepted = []

    @settings(max_examples=1000)
    @given(st.lists(st.tuples(st.integers(0, 10), st.integers(0, 1), numbers | JUNK, st.booleans()), max_size=2))
    def check(changes):
        arguments = [list(each) if isinstance(each, list) else each for each in sound]
        for position, item, value, is_whole in changes:
            if is_whole or not isinstance(sound[position], list):
                arguments[position] = value
            elif arguments[position] == sound[position]:
                arguments[position][item] = value
        try:
            ricci.create_tensor_map(*arguments)
        except ricci.ArgumentError:
            assert repr(arguments) != repr(sound) and not standin.log("encode")
            return
        accepted.append(arguments)
        (call,) = standin.log("encode")
        assert call["arguments"] == [list(each) if isinstance(each, tuple) else each for each in arguments]
        _, _, start, extents, strides, box, steps, *_ = arguments
        assert start % 16 == 0 and all(each % 16 == 0 and 0 <= each < 2**40 for each in strides)
        assert min(extents + box + steps) >= 1 and max(extents) <= 2**32 and max(box) <= 256 and max(steps) <= 8

    check()
    assert len(accepted) > 50


def test_any_map_of_a_view_describes_that_view(standin, backing):
    accepted = []
    axes = st.tuples(
        st.integers(0, 9), st.sampled_from([1, 4, 16, 160, 1600, 0, -16, 3]), st.sampled_from([1, 4, 0, 8])
    )

    @settings(max_examples=400)
    @given(st.lists(axes, max_size=2), st.sampled_from([4, 8, 5]), st.sampled_from([4, 8, 3, 257]))
    def check(outer, width, tile):
        shape, strides, box = (list(each) for each in zip(*outer, (width, 1, tile), strict=True))
        standin.log()
        try:
            made = ricci.TensorMap(InterfaceArray(backing, shape=shape, strides=[4 * n for n in strides]), box)
        except ricci.ArgumentError:
            assert not standin.log("encode")
            return
        accepted.append(shape)
        _, rank, start, extents, byte_strides, tiles, *_ = standin.log("encode")[0]["arguments"]
        assert (rank, start, extents, tiles) == (len(shape), backing.ptr, shape[::-1], box[::-1])
        for extent, given_stride, stride in zip(shape[-2::-1], strides[-2::-1], byte_strides, strict=True):
            assert extent == 1 or stride == 4 * given_stride
        assert struct.unpack_from("Q", bytes(made)) == (backing.ptr,)

    check()
    assert max(map(len, accepted)) == 3


@pytest.mark.parametrize("form", ["ptx", "cubin"])
def test_truncated_code_is_refused_or_has_whole_kernels(device, form):
    ptx = (targets.TESTS / "data/corpus/nvcc.ptx").read_text()
    whole = ptx.encode() if form == "ptx" else toolkit.ptxas(ptx, device.target)
    if form == "cubin" and device.is_reference:
        pytest.skip("the reference device runs no cubin")
    complete = ricci.load(whole)

    @settings(max_examples=60)
    @given(st.integers(0, len(whole) - 1))
    def check(length):
        try:
            module = ricci.load(whole[:length])
        except ricci.PtxError:
            return
        assert whole[:length].count(b"{") == whole[:length].count(b"}") or form == "cubin"
        assert all(module[name].params == complete[name].params for name in module)

    check()


@pytest.mark.parametrize("target", [each for each in targets.SEEDS if each is not targets.run_code])
def test_the_fuzzers_targets_hold_for_spliced_seeds(target):
    @given(st.sampled_from(targets.SEEDS[target]), st.lists(st.tuples(*[st.integers(0, 1 << 20)] * 3), max_size=4))
    def check(data, splices):
        for at, origin, length in splices:
            at, origin = at % len(data), origin % len(data)
            data = data[:at] + data[origin : origin + 1 + length % 9] + data[at + length % 3 :]
        target(data)

    check()


@settings(max_examples=40)
@given(st.sampled_from(targets.SMALL_PTX), st.randoms(use_true_random=True))
def test_mutated_kernels_run_or_are_refused(path, chooser):
    targets.run_code(targets.mutated(path.read_text(), chooser).encode())
