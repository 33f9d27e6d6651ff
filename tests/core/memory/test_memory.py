from copy import copy as shallow_copy
from copy import deepcopy

import ml_dtypes
import numpy as np
import pytest

import ricci

NAMES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "bfloat16", "float32", "float64", "complex64",
         "complex128", "float8_e4m3fn"]  # fmt: skip
pytestmark = pytest.mark.usefixtures("any_device")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4)], ids=str)
def test_arrays_round_trip(name, shape):
    original = np.random.default_rng(0).integers(0, 9, shape).astype(getattr(ml_dtypes, name, name))
    array = ricci.array(original)
    assert (array.shape, array.dtype, array.nbytes) == (shape, original.dtype, original.nbytes)
    for copy in (
        array.numpy(),
        ricci.array(array).numpy(),
        ricci.pinned(shape, name).copy_from(array).numpy(),
    ):
        assert (copy.shape, copy.dtype, copy.tobytes()) == (shape, original.dtype, original.tobytes())


def test_any_host_layout_is_copied_in_order(torch):
    matrix = np.arange(24).reshape(4, 6)
    for view in (
        matrix.T,
        matrix[::-1, 1::2],
        np.broadcast_to(matrix[0], (3, 6)),
        matrix.tolist(),
        np.int8(3),
    ):
        np.testing.assert_array_equal(ricci.array(view).numpy(), view)
    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).requires_grad_()
    assert ricci.array(tensor.T).numpy().tolist() == [[0, 3], [1, 4], [2, 5]]


def test_records_round_trip():
    records = np.array([(1, 0.5), (2, 1.5)], "i1,f8")
    assert ricci.array(records).numpy().tolist() == records.tolist()
    assert ricci.empty(3, records.dtype).fill((7, 2.5)).numpy().tolist() == [(7, 2.5)] * 3


def test_dtypes_have_many_spellings(torch):
    for spelling in ("float32", "f4", "f32", np.float32, np.dtype("float32"), torch.float32, "torch.float32"):
        assert ricci.empty(1, spelling).dtype == np.float32
    assert ricci.empty(1, torch.bfloat16).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("dtype", ["i8", "u8", "f16", "nonsense", None, object, "U3", ">f4", "O,i4", 3], ids=repr)
def test_bad_dtypes_are_refused(dtype):
    with pytest.raises(ricci.ArgumentError, match="ambiguous|not a dtype|cannot hold"):
        ricci.zeros(1, dtype)


@pytest.mark.parametrize("shape", [-1, (2, -3), 2.0, "3", None, (2**40, 2**40), (0, 2**70), (1,) * 65], ids=range(8))
def test_bad_shapes_are_refused(shape):
    with pytest.raises(ricci.ArgumentError, match="shape"):
        ricci.empty(shape, "float32")


@pytest.mark.parametrize("data", [[1, [2]], "text", None, [object()], np.array(["a"]), np.array([None])], ids=range(6))
def test_what_is_not_numeric_is_refused(data):
    with pytest.raises(ricci.ArgumentError):
        ricci.array(data)


@pytest.mark.parametrize("make", [ricci.zeros, ricci.pinned])
@pytest.mark.parametrize("name", NAMES)
def test_fill_sets_only_its_view(make, name):
    value = {"bool": True, "complex64": 1 + 2j, "complex128": 1 + 2j}.get(name, 3)
    array = make(1001, name)
    array[1:-1].fill(value)
    assert array.numpy().tolist() == [0, *[value] * 999, 0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("int8", 128),
        ("int32", 1.5),
        ("float16", 1e6),
        ("float32", "1"),
        ("float8_e4m3fn", 1e6),
        ("complex64", [1]),
    ],
)
def test_fill_refuses_what_the_dtype_cannot_hold(name, value):
    with pytest.raises(ricci.ArgumentError, match="fill"):
        ricci.zeros(2, name).fill(value)


def test_copy_from_needs_the_same_shape_and_dtype():
    array = ricci.zeros(2, "float32")
    for source in (np.zeros(3, "float32"), np.zeros(2), ricci.zeros((1, 2), "float32"), [1]):
        with pytest.raises(ricci.ArgumentError, match=r"this array is float32 \(2,\)"):
            array.copy_from(source)
    assert array.copy_from([1, 2.5]).numpy().tolist() == [1, 2.5]
    with pytest.raises(ricci.ArgumentError, match="expected an integer"):
        ricci.zeros(2, "int32").copy_from([1, 2.5])


def test_overlapping_copies_move():
    array = ricci.array(np.arange(5))
    array[1:].copy_from(array[:-1])
    assert array.numpy().tolist() == [0, 0, 1, 2, 3]


def test_views_match_numpy():
    original = np.arange(24).reshape(6, 4)
    array = ricci.array(original)
    for index in (2, -1, slice(1, 4), slice(-2, None), slice(4, 2), slice(0, 99), np.int8(1)):
        np.testing.assert_array_equal(array[index].numpy(), original[index], strict=True)
    for shape in ((24,), (2, -1, 3), ((3, 8),), (-1,)):
        np.testing.assert_array_equal(array.reshape(*shape).numpy(), original.reshape(*shape), strict=True)
    assert [row.shape for row in array] == [(4,)] * 6


@pytest.mark.parametrize(
    "misuse",
    [lambda a: a[::2], lambda a: a[0, 0], lambda a: a[6], lambda a: a[1.0], lambda a: a.reshape(5),
     lambda a: a.reshape(-1, -1),     lambda a: a[0][0], bool],
)  # fmt: skip
def test_other_views_are_refused(misuse):
    with pytest.raises(ricci.ArgumentError):
        misuse(ricci.zeros(6, "int8"))


@pytest.mark.parametrize("write_combined", [False, True])
def test_numpy_views_pinned_memory_in_place(write_combined):
    array = ricci.pinned((2, 2), "int32", write_combined)
    view = np.asarray(array)
    assert not view.any()
    view[1] = 5
    assert ricci.array(array).numpy().tolist() == [[0, 0], [5, 5]]
    array.close()
    ricci.synchronize()
    assert view.sum() == 10


def test_numpy_does_not_view_gpu_memory(any_device):
    array = ricci.zeros(2, "int8")
    if any_device.is_reference:
        assert np.asarray(array).ctypes.data == array.ptr
    else:
        with pytest.raises(ricci.ArgumentError, match=r"\.numpy\(\)"):
            np.asarray(array)


def test_pinned_memory_exports_through_dlpack(torch):
    array = ricci.pinned((2, 3), "float32")
    torch.from_dlpack(array)[1] = 2
    assert np.from_dlpack(array).tolist() == [[0] * 3, [2] * 3]
    torch.from_dlpack(array.__dlpack__(copy=True)).zero_()
    assert array.numpy().sum() == 6


def test_dlpack_can_ask_for_a_host_copy():
    assert np.from_dlpack(ricci.array([1, 2]), device="cpu").tolist() == [1, 2]
    with pytest.raises(BufferError):
        ricci.array([1, 2]).__dlpack__(dl_device=(2, 9))


def test_a_closed_array_refuses_everything():
    array = ricci.zeros(2, "int8")
    array.close()
    array.close()
    for use in (
        array.numpy,
        array.__dlpack__,
        lambda: array.ptr,
        lambda: array[:1],
        lambda: array.fill(0),
        lambda: ricci.array(array),
    ):
        with pytest.raises(ricci.ArgumentError, match="closed"):
            use()
    assert repr(array) == "<ricci.Array int8 (2,) closed>"


def test_records_are_checked_field_by_field(any_device):
    array = ricci.zeros(2, [("a", "i1"), ("b", "f4", (2,))])
    assert array.copy_from([(1, [2, 3]), (4, 5.0)]).numpy()["b"].tolist() == [[2, 3], [5, 5]]
    for record, message in (
        ((1.7, 0), "field a"),
        ((1, 1e300), "field b"),
        ((1,), "2 fields"),
        ((1, [1] * 3), "shape"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            array.fill(record)


def test_fills_without_a_scalar_type_are_checked(any_device):
    assert ricci.zeros(1, "complex64").fill(10**30).numpy() == np.complex64(1e30)
    with pytest.raises(ricci.ArgumentError, match="cannot hold"):
        ricci.zeros(1, "float8_e4m3fn").fill(np.inf)


def test_lists_of_arrays_are_stacked(device, torch):
    losses = [ricci.array(np.float32(1)), torch.tensor(2.0, requires_grad=True), np.float32(3)]
    assert ricci.array(losses).numpy().tolist() == [1, 2, 3]
    rows = [torch.nn.Parameter(torch.ones(2)), ricci.zeros(2, "float32")]
    assert ricci.zeros((2, 2), "float64").copy_from(rows).numpy().tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize("duplicate", [shallow_copy, deepcopy])
@pytest.mark.parametrize("make", [ricci.zeros, ricci.pinned])
def test_a_copy_of_an_array_has_its_own_memory(device, duplicate, make):
    original = make((2, 3), "int16").fill(5)
    with ricci.device("cpu"):
        copied = duplicate(original[1])
    original.fill(0)
    assert (copied.numpy().tolist(), repr(copied)) == ([5, 5, 5], repr(original[1]))


def test_an_array_has_a_size_a_rank_and_views_of_other_dtypes(device):
    values = np.arange(24, dtype="float32").reshape(2, 3, 4)
    x = ricci.array(values)
    assert (x.size, x.ndim, x[0][0][0].size, x[0][0][0].ndim) == (24, 3, 1, 0)
    for dtype in ("int32", "uint8", "complex64", "i4,f4"):
        assert x.view(dtype).numpy().tobytes() == values.tobytes()
        assert x.view(dtype).shape == values.view(dtype).shape
    x.view("int32")[1].fill(0)
    assert x.numpy().sum() == values[0].sum()
    for wrong, message in ((x.reshape(8, 3), "multiple of 8 bytes"), (x.reshape(-1)[1:3], "start at a multiple")):
        with pytest.raises(ricci.ArgumentError, match=message):
            wrong.view("float64")


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3), (2000,), (300_000,), (2, 400_000), (700, 3, 500)], ids=str)
def test_an_array_prints_as_numpy_does(device, shape):
    values = np.arange(np.prod(shape, dtype=int), dtype="int32").reshape(shape)
    x = ricci.array(values)
    assert (str(x), f"{x}") == (str(values), f"{values}")
    x.close()
    assert "closed" in str(x)
