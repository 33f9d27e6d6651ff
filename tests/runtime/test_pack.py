import copy
import ctypes
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.echo import address

import ricci

C_TYPES = {
    "bool": ctypes.c_bool, "i8": ctypes.c_int8, "u16": ctypes.c_uint16, "i32": ctypes.c_int32,
    "i64": ctypes.c_int64, "f32": ctypes.c_float, "f64": ctypes.c_double, "void*": ctypes.c_void_p,
}  # fmt: skip


@given(st.lists(st.tuples(st.sampled_from(list(C_TYPES)), st.sampled_from([None, 1, 3])), min_size=1, max_size=8))
def test_the_layout_is_that_of_c(fields):
    members = [
        (f"m{at}", C_TYPES[name] * length if length else C_TYPES[name]) for at, (name, length) in enumerate(fields)
    ]
    values = [(1,) * length if length else 1 for _, length in fields]
    expected = type("Struct", (ctypes.Structure,), {"_fields_": members})(*values)
    signature = ", ".join(f"{name}[{length}]" if length else name for name, length in fields)
    assert bytes(ricci.pack(signature, *values)) == bytes(expected)


def test_a_list_of_arrays_reaches_the_kernel(echo):
    arrays = [ricci.zeros(2, "float32") for _ in range(299)]
    table = ricci.pack("f32*[300] tensors, i32 count", [*arrays, None], 299)
    expected = b"".join(address(each.ptr) for each in arrays) + struct.pack("Qi4x", 0, 299)
    assert echo(["b8[2408]"])(table) == [expected]


def test_arrays_are_checked_at_packing_and_again_at_launch(echo):
    array = ricci.zeros(2, "float32")
    with pytest.raises(ricci.ArgumentError, match=r"field 1 \(f64\*\[2\] xs\), item 1: expected float64"):
        ricci.pack("f64*[2] xs", [None, array])
    nested = ricci.pack("i64, bytes[8]", 1, ricci.pack("f32*", array))
    kernel = echo(["b8[16]"])
    assert kernel(nested) == [address(1) + address(array.ptr)]
    array.close()
    kernel.refuses("closed", nested)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_points_to_the_copies_of_its_arrays(reference, duplicate):
    x, raw = np.zeros(2, "float32"), bytearray(b"abcdefgh")
    packed = ricci.pack("bytes[8], bytes[8], f32x2", ricci.pack("f32*", ricci.strided(x)), raw, (1, 2))
    raw[0] = 0  # its scalars were fixed
    other_x, other = duplicate((x, packed)) if duplicate is not copy.copy else (x, duplicate(packed))
    assert bytes(other) == address(other_x.ctypes.data) + b"abcdefgh" + struct.pack("2f", 1, 2)


def test_a_struct_keeps_its_arrays_alive(standin):
    packed = ricci.pack("f32*", ricci.zeros(2, "float32"))
    assert not standin.log("free")
    del packed
    assert standin.log("free")


def test_a_nested_struct_brings_its_alignment():
    inner = ricci.pack("f64", 1.0)
    assert bytes(ricci.pack("bytes[8], i8", inner, 2)) == struct.pack("db7x", 1.0, 2)
    with pytest.raises(ricci.ArgumentError, match=r"bytes\[7\]"):
        ricci.pack("i8, bytes[8]", 2, inner)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("i32, f32", 1), "takes 2 arguments"),
        (("i32[3]", [1, 2]), "a list of 3, got 2 items"),
        (("i32[3]", np.arange(3)), "a list of 3, got a numpy.ndarray"),
        (("i8 small", 128), r"field 1 \(i8 small\).*out of range"),
        (("",), "at least one field"),
        (([], 1), "A signature is text"),
        (("f32*[5000]", []), "40,000 bytes"),
    ],
)
def test_bad_structs_are_refused(arguments, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        ricci.pack(*arguments)
