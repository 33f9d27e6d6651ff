"""The pointer row of the argument table."""

import ml_dtypes
import numpy as np
import pytest
from support.echo import address
from support.foreign import DLPackArray, ExchangeArray, InterfaceArray, OldDLPackArray

import ricci


@pytest.fixture
def gpu_echo(echo, any_device):
    if any_device.is_reference:
        pytest.skip("needs a device whose memory is not the host's")
    return echo


@pytest.mark.parametrize(("ptx", "signature"), [("u64", "f32* x"), ("u64", None), ("u64 .ptr .global .align 4", None)])
def test_pointers_take_arrays_addresses_and_none(echo, ptx, signature):
    kernel = echo([ptx], signature)
    array = ricci.zeros((4, 3), "float32")
    assert kernel(array) == [address(array.ptr)]
    assert kernel(array[1:]) == [address(array.ptr + 12)]
    assert kernel(DLPackArray(array)) == kernel(OldDLPackArray(array)) == [address(array.ptr)]
    assert kernel(array.ptr) == kernel(np.uint64(array.ptr)) == [address(array.ptr)]
    assert kernel(None) == [bytes(8)]


@pytest.mark.parametrize("wrap", [InterfaceArray, ExchangeArray])
def test_pointers_take_each_gpu_protocol(gpu_echo, wrap):
    array = ricci.zeros((4, 3), "float32")
    assert gpu_echo(["u64"], "f32*")(wrap(array)) == [address(array.ptr)]
    gpu_echo(["u64"], "f64*").refuses("expected float64, got a float32", wrap(array))


@pytest.mark.parametrize("value", [1.0, "x", [1.0], b"12345678", True, np.float64(0)], ids=repr)
def test_pointers_refuse_other_things(echo, value):
    echo(["u64"], "f32*").refuses("expected an array, an address or None", value)


def test_addresses_are_range_checked(echo):
    for value in (-8, 2**64):
        echo(["u64"], "void*").refuses("out of range", value)


def test_a_declared_integer_refuses_an_array(echo):
    echo(["u64"], "i64 n").refuses("expected an integer", ricci.zeros(1, "int64"))


@pytest.mark.parametrize(
    ("short", "name"),
    [("bool", "bool"), ("i8", "int8"), ("u8", "uint8"), ("i64", "int64"), ("u32", "uint32"), ("f16", "float16"),
     ("bf16", "bfloat16"), ("f64", "float64"), ("f8e4m3", "float8_e4m3fn"), ("f8e5m2", "float8_e5m2")],
)  # fmt: skip
def test_dtypes_are_checked(echo, short, name):
    kernel = echo(["u64"], f"{short}* x")
    array = ricci.zeros(4, name)
    assert kernel(array) == kernel(DLPackArray(array)) == echo(["u64"], "void*")(array) == [address(array.ptr)]
    kernel.refuses(f"expected {name}, got an int16 ricci.Array", ricci.zeros(4, "int16"))


def test_the_dtype_message_gives_the_remedy(echo, torch):
    kernel = echo(["f32", "u64"], "f32 a, const f32* x", name="saxpy")
    with pytest.raises(ricci.ArgumentError) as caught:
        kernel(2.0, torch.zeros(3, dtype=torch.float64))
    assert str(caught.value) == (
        "saxpy, argument 2 (const f32* x): expected float32, got a float64 torch.Tensor. Convert it with .float()."
    )
    kernel.refuses(r"got a bfloat16 numpy.ndarray. Convert it with \.astype", 2.0, np.zeros(3, ml_dtypes.bfloat16))


@pytest.mark.parametrize(("shape", "strides"), [((3, 4), (1, 3)), ((6,), (2,)), ((5, 3), (0, 1)), ((2, 2), (3, 1))])
def test_views_must_be_contiguous_unless_wrapped(gpu_echo, shape, strides):
    backing = ricci.zeros(12, "float32")
    kernel = gpu_echo(["u64"])
    for view in (
        ExchangeArray(backing, shape, strides),
        InterfaceArray(backing, shape=shape, strides=tuple(4 * each for each in strides)),
    ):
        kernel.refuses(r"not C-contiguous.*ricci\.strided", view)
        assert kernel(ricci.strided(view)) == [address(backing.ptr)]


def test_the_stride_of_a_unit_axis_does_not_matter(gpu_echo):
    backing = ricci.zeros(12, "float32")
    assert gpu_echo(["u64"])(ExchangeArray(backing, (3, 1, 4), (4, 99, 1))) == [address(backing.ptr)]


def test_strided_takes_only_arrays():
    with pytest.raises(ricci.ArgumentError, match="takes an array"):
        ricci.strided([1, 2])


def test_misaligned_addresses_are_refused_where_the_type_is_known(gpu_echo):
    backing = ricci.zeros(4, "float32")
    odd = InterfaceArray(backing, shape=(2,), data=(backing.ptr + 2, False))
    gpu_echo(["u64"], "f32*").refuses("multiple of 4", odd)
    gpu_echo(["u64"], "f32*").refuses("multiple of 4", backing.ptr + 2)
    gpu_echo(["u64 .ptr .global .align 16"], "f32*").refuses("multiple of 16", backing[1:])
    assert gpu_echo(["u64"])(odd) == [address(backing.ptr + 2)]


def test_read_only_memory_needs_a_const_pointer(gpu_echo):
    backing = ricci.zeros(4, "float32")
    frozen = InterfaceArray(backing, data=(backing.ptr, True))
    gpu_echo(["u64"], "f32* y").refuses("read-only", frozen)
    assert gpu_echo(["u64"], "const f32* x")(frozen) == gpu_echo(["u64"])(frozen) == [address(backing.ptr)]


def test_host_memory_must_be_pinned(gpu_echo, torch):
    kernel = gpu_echo(["u64"], "f32*")
    kernel.refuses(r"not pinned.*ricci\.array", np.zeros(4, "float32"))
    kernel.refuses(r"not pinned.*\.cuda\(\)", torch.zeros(4))
    pinned = ricci.pinned(4, "float32")
    assert kernel(pinned) == kernel(np.asarray(pinned)) == kernel(torch.from_dlpack(pinned)) == [address(pinned.ptr)]


def test_an_interface_to_host_memory_is_refused(gpu_echo):
    host = np.zeros(4, "float32")
    gpu_echo(["u64"]).refuses(
        "not GPU memory", InterfaceArray(ricci.zeros(4, "float32"), data=(host.ctypes.data, False))
    )


def test_other_kinds_of_device_are_refused(gpu_echo):
    gpu_echo(["u64"]).refuses("DLPack device type 10", ExchangeArray(ricci.zeros(4, "float32"), device_type=10))


def test_empty_arrays_may_have_null_pointers(echo, torch):
    kernel = echo(["u64"], "f32*")
    empty = ricci.zeros((0, 3), "float32")
    assert kernel(empty) == kernel(InterfaceArray(empty)) == kernel(torch.zeros(0)) == [bytes(8)]


def test_a_closed_array_is_refused(echo):
    with ricci.zeros(4, "float32") as array:
        pass
    echo(["u64"]).refuses("closed", array)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def test_torch_tensors_without_data_are_refused(echo, torch, place):
    kernel = echo(["u64"])
    with torch._subclasses.FakeTensorMode():
        fake = torch.zeros(4, device=place)
    freed = torch.zeros(8, device=place)
    tail = freed[4:]
    freed.untyped_storage().resize_(0)
    for tensor in (fake, freed, tail):
        kernel.refuses("null pointer|cannot read|freed", tensor)
    kernel.refuses("null pointer|cannot read", torch.zeros(4, device="meta"))
    kernel.refuses("cannot read", torch.eye(3, device=place).to_sparse())


def test_torch_views_must_be_contiguous(echo, torch, place):
    matrix = torch.zeros(4, 6, device=place)
    for view in (matrix.T, matrix[:, :3], matrix[0].expand(3, 6)):
        echo(["u64"]).refuses(r"\.contiguous\(\)", view)


@pytest.mark.gpu
def test_torch_tensors_pass_their_own_address(gpu_echo, torch):
    kernel = gpu_echo(["u64"], "f32*")
    matrix = torch.zeros(4, 6, device="cuda")
    for tensor in (matrix, matrix[2], matrix[1, 1], torch.nn.Parameter(matrix), torch.zeros(4).pin_memory()):
        assert kernel(tensor) == [address(tensor.data_ptr())]
    assert kernel(ricci.strided(matrix.T[1:])) == [address(matrix.data_ptr() + 4)]


@pytest.mark.parametrize(
    "overrides",
    [{"shape": (-1,)}, {"shape": (2**62, 2**62)}, {"shape": (2**70,)}, {"shape": (1,) * 65}, {"shape": None},
     {"strides": (4, 4)}, {"typestr": 4}, {"typestr": ">f4"}, {"typestr": "|O"}, {"data": None}, {"data": (0, False)},
     {"data": (-1, False)}, {"stream": 0}, {"stream": "a"}, {"mask": object()}],
    ids=lambda overrides: str(overrides)[:24],
)  # fmt: skip
def test_malformed_interfaces_are_refused(gpu_echo, overrides):
    gpu_echo(["u64"]).refuses("echo, argument 1", InterfaceArray(ricci.zeros(4, "float32"), **overrides))


def test_many_array_types_do_not_confuse_the_reader(gpu_echo):
    kernel = gpu_echo(["u64"])
    array = ricci.zeros(4, "float32")
    for index in range(200):
        kind = type(f"Kind{index}", ((DLPackArray, ExchangeArray, object)[index % 3],), {})
        if index % 3 == 2:
            kernel.refuses("expected an array", kind())
        else:
            assert kernel(kind(array)) == [address(array.ptr)]


def test_torch_tensors_are_read_alike_on_first_sight_and_afterwards(torch):
    from ricci._core.memory.transfer import find_array

    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.complex64, torch.float8_e5m2):
        base = torch.zeros(4, 6, 8).to(dtype)
        for tensor in (base, base[1:, ::2], base.permute(2, 0, 1), base[2, 3, 4], torch.nn.Parameter(base, False)):
            for _ in range(3):
                found = find_array(tensor, "x")
                assert (found.address, found.shape, found.device) == (tensor.data_ptr(), tuple(tensor.shape), None)
                strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
                assert found.strides == (None if tensor.is_contiguous() else strides)
                assert str(dtype) == f"torch.{ricci.dtypes.BY_CODE[found.code].name}"
    moved = torch.zeros(4)
    find_array(moved, "x")
    moved.data = torch.zeros(2, 5, dtype=torch.float64)
    assert (find_array(moved, "x").address, find_array(moved, "x").shape) == (moved.data_ptr(), (2, 5))
