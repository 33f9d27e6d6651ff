"""The rows of the argument table that take numbers and bytes, checked by what the kernel receives."""

import ctypes
import decimal
import enum
import math
import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.echo import address

import ricci

INTEGERS = [(sign, bits) for sign in "iu" for bits in (8, 16, 32, 64)]


class Seven:
    def __index__(self):
        return 7


class Level(enum.IntEnum):
    HIGH = 7


@pytest.mark.parametrize(
    "value",
    [2.5, 3, True, -0.0, math.inf, 1e-50, np.float64(0.1), np.float16(0.1), np.int8(-3), np.uint64(2**64 - 1),
     np.longdouble(1.5), ml_dtypes.bfloat16(1.5), np.True_],
    ids=repr,
)  # fmt: skip
def test_floats_accept_real_numbers(echo, value):
    assert echo(["f32", "f64"])(value, value) == [
        struct.pack("f", float(value)),
        struct.pack("d", float(value)),
    ]


def test_nan_stays_nan(echo):
    half, brain, single = echo(["b16", "b16", "f32"], "f16, bf16, f32")(math.nan, math.nan, math.nan)
    for data, dtype in ((half, "float16"), (brain, ml_dtypes.bfloat16), (single, "float32")):
        assert np.isnan(np.frombuffer(data, dtype)[0])


def test_half_precision_rounds_to_nearest_even(echo):
    kernel = echo(["b16", "b16"], "f16, bf16")

    @given(st.floats(-65504, 65504), st.floats(-(2.0**127), 2.0**127, width=32))
    def check(half, brain):
        assert kernel(half, brain) == [
            np.float16(half).tobytes(),
            np.array(brain, ml_dtypes.bfloat16).tobytes(),
        ]

    check()


def test_narrowing_rounds_only_once(echo):
    # Each is just above a tie, by less than the next wider type can hold.
    got = echo(["b16", "b16", "f32"], "f16, bf16, f32")(1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 2**60 + 2**36 + 1)
    assert got == [struct.pack("H", 0x3C01), struct.pack("H", 0x3F81), struct.pack("f", 2**60 + 2**37)]


@pytest.mark.parametrize(
    ("ptx", "declared", "largest", "too_large"),
    [
        ("b16", "f16", 65519.9, 65520.0),
        ("b16", "f16", -65504, -70000),
        ("b16", "bf16", 3.39e38, 3.4e38),
        ("f32", "f32", 3.4028235e38, 3.5e38),
        ("f32", "f32", 2**127, 2**128),
        ("f64", "f64", 10**308, 10**309),
        ("f64", "f64", 1e308, np.finfo(np.longdouble).max),
    ],
    ids=lambda value: str(value)[:12],
)
def test_floats_refuse_to_overflow(echo, ptx, declared, largest, too_large):
    kernel = echo([ptx], declared)
    assert kernel(largest) != kernel(math.copysign(math.inf, largest))
    kernel.refuses("would become infinite", too_large)


@pytest.mark.parametrize(
    "value", ["1.0", None, 1j, np.complex64(1), np.str_("1"), b"abcd", decimal.Decimal(1), [1.0]], ids=repr
)
def test_floats_refuse_other_things(echo, value):
    echo(["f32"]).refuses(r"echo, argument 1 \(f32\): expected a real number", value)


@pytest.mark.parametrize("ptx", ["f32", "u32"])
def test_numbers_refuse_arrays_even_0d(echo, torch, ptx):
    for array in (
        np.array(1),
        np.ones(1),
        torch.tensor(1),
        ricci.zeros((), "int32"),
        ricci.strided(np.ones(1)),
    ):
        echo([ptx]).refuses(r"\.item\(\)", array)


@pytest.mark.parametrize(("sign", "bits"), INTEGERS)
def test_declared_integers_take_exactly_their_range(echo, sign, bits):
    kernel = echo([f"u{bits}"], f"{sign}{bits} n")
    limits = np.iinfo(f"{sign}{bits // 8}")
    for value in (limits.min, limits.max, 1):
        assert kernel(value) == [value.to_bytes(bits // 8, "little", signed=sign == "i")]
    for value in (limits.min - 1, limits.max + 1, 2**64, -(2**64), 10**5000):
        kernel.refuses(f"out of range. Pass a value from {limits.min} to {limits.max}", value)


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_undeclared_integers_take_either_sign(echo, bits):
    kernel = echo([f"u{bits}"])
    for value in (-(2 ** (bits - 1)), -1, 2**bits - 1):
        assert kernel(value) == [(value % 2**bits).to_bytes(bits // 8, "little")]
    for value in (-(2 ** (bits - 1)) - 1, 2**bits):
        kernel.refuses("out of range", value)


@pytest.mark.parametrize("value", [Seven(), Level.HIGH, np.int64(7), np.uint8(7), True, np.True_], ids=type)
def test_integers_accept_indexes_and_bools(echo, value):
    expected = 1 if isinstance(value, bool | np.bool_) else 7
    assert echo(["u32", "u64"])(value, value) == [struct.pack("i", expected), struct.pack("q", expected)]


@pytest.mark.parametrize("value", [2.0, np.float32(2), np.float64(2), "2", None, b"abcd"], ids=repr)
def test_integers_refuse_other_things(echo, value):
    echo(["u32"]).refuses("expected an integer", value)


def test_a_ctypes_scalar_must_have_the_declared_type(echo):
    kernel = echo(["u32", "f32", "f64", "u8", "u64", "u64"], "i32, f32, f64, bool, u64, f32*")
    kinds = ctypes.c_int, ctypes.c_float, ctypes.c_double, ctypes.c_bool, ctypes.c_size_t, ctypes.c_void_p
    given = [kind(value) for kind, value in zip(kinds, (-7, 0.1, 0.1, True, 2**64 - 1, None), strict=True)]
    assert kernel(*given) == list(map(bytes, given))
    for position, wrong in enumerate(
        (ctypes.c_uint(1), ctypes.c_double(1), ctypes.c_int64(1), ctypes.c_char(1), ctypes.c_uint(1), ctypes.c_int(4))
    ):
        kernel.refuses(r"own type. Pass its \.value", *given[:position], wrong, *given[position + 1 :])
    kernel.refuses("own type", ctypes.c_int.__ctype_be__(1), *given[1:])
    kernel.refuses("aligned|multiple", *given[:5], ctypes.c_void_p(2))


def test_without_a_signature_a_ctypes_integer_must_have_the_size(echo):
    kernel = echo(["u32"])
    assert [kernel(each) for each in (ctypes.c_int(-1), ctypes.c_uint(2**32 - 1))] == [[b"\xff" * 4]] * 2
    for wrong in (ctypes.c_int64(1), ctypes.c_float(1), (ctypes.c_int * 1)()):
        kernel.refuses("expected an integer", wrong)


def test_bool_is_one_byte_of_0_or_1(echo):
    kernel = echo(["u8"], "bool flag")
    assert [kernel(value) for value in (True, False, np.True_, 1)] == [[b"\1"], [b"\0"], [b"\1"], [b"\1"]]
    kernel.refuses("from 0 to 1", 2)


def test_size_only_accepts_sized_values(echo):
    kernel = echo(["b32", "b64"])
    array = ricci.zeros(4, "float32")
    assert kernel(np.float32(2), np.float64(2)) == [struct.pack("f", 2), struct.pack("d", 2)]
    assert kernel(b"abcd", array) == [b"abcd", address(array.ptr)]
    assert kernel(ctypes.c_int(2), None) == [struct.pack("i", 2), bytes(8)]


@pytest.mark.parametrize("ptx", ["b32", "b64"])
@pytest.mark.parametrize("value", [2, 2.0, True])
def test_size_only_asks_for_a_signature(echo, ptx, value):
    echo([ptx]).refuses("Declare a signature", value)


def test_size_only_refuses_other_sizes(echo):
    kernel = echo(["b32"])
    kernel.refuses("exactly 4 bytes, got a numpy.float64 of 8", np.float64(2))
    kernel.refuses("exactly 4 bytes", b"abc")
    kernel.refuses("expected a NumPy scalar or 4 bytes", None)
    kernel.refuses("expected a NumPy scalar or 4 bytes", ricci.zeros(1, "int32"))


class Pair(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("scale", ctypes.c_double))


def test_structs_accept_every_form(echo):
    expected = struct.pack("id", 3, 0.5)
    record = np.frombuffer(expected, np.dtype([("count", "i4"), ("scale", "f8")], align=True))[0]
    spread = memoryview(bytes(byte for each in expected for byte in (each, 0)))[::2]
    kernel = echo(["b8[16]"])
    for value in (expected, bytearray(expected), spread, Pair(3, 0.5), ricci.pack("i32, f64", 3, 0.5)):
        assert kernel(value) == [expected]
    assert kernel(record) == [record.tobytes()]
    assert echo(["b8[2]"])(np.float16(1.5)) == [struct.pack("e", 1.5)]


@pytest.mark.parametrize(
    "value", [bytes(15), bytes(17), np.float64(1), ricci.pack("i32", 1), ctypes.c_int(1)], ids=type
)
def test_structs_refuse_other_sizes(echo, value):
    echo(["b8[16]"]).refuses("exactly 16 bytes", value)


@pytest.mark.parametrize("value", [1, 1.0, None, "12345678", np.zeros(8, "uint8"), np.zeros(1, "O,")[0]], ids=type)
def test_structs_refuse_other_things(echo, value):
    echo(["b8[8]"]).refuses("expected a struct of 8 bytes", value)


def test_argument_count_is_checked(echo):
    kernel = echo(["f32", "u32"], "f32 a, i32 n")
    kernel.refuses(r"echo takes 2 arguments \(f32 a, i32 n\), but got 1", 1.0)
    kernel.refuses("but got 3", 1.0, 2, 3)
    assert echo([])() == []


def test_keywords_need_names(echo):
    launcher = echo(["u32"], "i32").kernel[1, 1]
    for call in (launcher, launcher.__call__):
        with pytest.raises(ricci.ArgumentError, match="by position"):
            call(1, stream=0)


def test_the_largest_parameter_space_works(echo):
    data = np.random.default_rng(0).bytes(32760)
    assert echo(["b8[32760]", "u32"])(data, 5) == [data, struct.pack("i", 5)]


def test_many_parameters_work(echo):
    values = list(range(1000, 1300))
    assert echo(["u64"] * 300)(*values) == [address(value) for value in values]


def test_an_overaligned_parameter_arrives(echo, any_device):
    ptx = """.version 8.0
    .target sm_70
    .address_size 64
    .visible .global .u64 received;
    .visible .entry echo(.param .u8 a, .param .f32 b, .param .align 64 .b8 c[128]) {
        .reg .u64 %word; ld.param.u64 %word, [c+120]; st.global.u64 [received], %word; ret; }"""
    kernel = echo(["u8", "f32", "b8[128]"])
    kernel.module = ricci.load(ptx)
    kernel.kernel = kernel.module.kernel("echo", "u8, f32, tensormap")
    data = bytes(range(128))
    if kernel.standin:
        assert kernel(1, 2.0, data)[2] == data
    else:
        kernel.kernel[1, 1](1, 2.0, data)
        assert kernel.module.symbol("received", "uint8").numpy().tobytes() == data[120:]
