"""Making tensor maps: what reaches the driver, the rules, and a map as a launch argument."""

import collections
import ctypes
import gc
import pickle
import random
import weakref

import numpy as np
import pytest
from support.echo import echo_ptx
from support.foreign import ExchangeArray
from support.standin import run_python, run_script

import ricci


@pytest.fixture(autouse=True)
def hopper(request):
    if "any_device" in request.fixturenames and request.getfixturevalue("any_device").compute_capability < (9, 0):
        pytest.skip("needs sm_90")


def encoded(standin):
    (call,) = standin.log("encode")
    return call["arguments"]


def strided(shape, strides):
    """A float32 view, with strides in elements, on the current device."""
    backing = ricci.zeros(1 << 16, "float32")
    return ExchangeArray(backing, shape, strides, device_type=1 if backing.device.is_reference else 2)


def test_the_driver_gets_axes_innermost_first_and_its_own_enums(standin):
    array = ricci.zeros((3, 10, 64), "bfloat16")
    ricci.TensorMap(array, [2, 8, 32], swizzle=64, element_strides=np.array([1, 2, 1]), l2_promotion=256, nan_fill=True)
    assert encoded(standin) == [9, 3, array.ptr, [64, 10, 3], [128, 1280], [32, 8, 2], [1, 2, 1], 0, 2, 3, 1]
    ricci.TensorMap(array, (1, 1, 16), swizzle=32, interleave=32, l2_promotion=64)
    assert encoded(standin)[-4:] == [2, 1, 1, 0]
    raw = [12, 2, array.ptr, [64, 3], [256], [8, 2], [1, 3], 0, 1, 2, 1]
    ricci.create_tensor_map(*raw)
    assert encoded(standin) == raw


def test_im2col_corners_go_width_first(standin):
    array = ricci.zeros((2, 5, 6, 16), "float16")
    ricci.TensorMap.im2col(array, (-1, -2), (3, -4), 16, 100, element_strides=(1, 2, 3, 1), swizzle=32)
    want = [6, 4, array.ptr, [16, 6, 5, 2], [32, 192, 960], [-2, -1], [-4, 3], 16, 100, [1, 3, 2, 1], 0, 1, 0, 0]
    assert encoded(standin) == want


def test_a_tensors_layout_is_encoded_once_and_then_only_readdressed(standin):
    first, second = (strided((24, 40), (48, 1)) for _ in range(2))
    ricci.TensorMap(strided((2, 8), (8, 1)), (1, 4))  # the first of a type is read with more care
    standin.log()
    maps = [ricci.TensorMap(each, box) for each, box in ((first, (3, 4)), (second, (3, 4)), (second, (5, 4)))]
    assert [call["arguments"][5] for call in standin.log("encode")] == [[4, 3], [4, 5]]
    assert [int.from_bytes(bytes(each)[:8], "little") for each in maps[:2]] == [first.backing.ptr, second.backing.ptr]
    second.tensor.data += 4
    with pytest.raises(ricci.ArgumentError, match="multiple of 16"):
        ricci.TensorMap(second, (3, 4))


def test_every_dtype(standin):
    types = {"uint8": 0, "int8": 0, "bool": 0, "float8_e4m3fn": 0, "uint16": 1, "int16": 1, "uint32": 2, "int32": 3}
    types |= {"uint64": 4, "complex64": 4, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
    for name, number in types.items():
        ricci.TensorMap(ricci.zeros(64, name), 16)
        assert encoded(standin)[0] == number


def test_a_stride_that_is_never_used_need_not_be_valid(standin):
    ricci.TensorMap(strided((1, 3, 1, 5), (7, 8, 1, 1)), (1, 1, 1, 4))
    assert encoded(standin)[3:5] == [[5, 1, 3, 1], [32, 32, 96]]


@pytest.mark.parametrize(("version", "rows", "cleared"), [(13010, 512, True), (13010, 513, False), (13020, 2, False)])
def test_small_tensors_get_the_workaround_on_drivers_that_need_it(version, rows, cleared):
    script = (
        f"import ricci; x = ricci.zeros(({rows}, 64), 'float32'); first = ricci.TensorMap(x, (1, 4))\n"
        "print(bytes(first)[8:16].hex(), bytes(first.rebind(x))[8:16].hex())"
    )
    word = "ffffdfffffffffff" if cleared else "f" * 16
    assert run_script(script, STANDIN_VERSION=version).split() == [word, word]


def test_an_older_gpu_gets_a_plain_message():
    result = run_python("-c", "import ricci; ricci.TensorMap(ricci.zeros(8, 'f4'), (4,))", STANDIN_CAPABILITY=80)
    assert "ArgumentError: Tensor maps need sm_90 (Hopper) or newer, but GPU 0" in result.stderr


@pytest.mark.parametrize(
    ("shape", "strides", "box", "options", "message"),
    [
        ((8, 10), None, (4, 4), {}, r"stride of axis 0 is 40 bytes.* multiple of 16.* row to 48 bytes \(12 elements\)"),
        ((2, 8, 8), (66, 8, 1), (1, 4, 4), {}, "stride of axis 0 is 264 bytes.* Pad it to 272"),
        ((8, 8), (1, 8), (4, 4), {}, "stride of axis 1 is 32 bytes, but the last axis must be dense"),
        ((2, 8), (2**38, 1), (1, 4), {}, "stride of axis 0 .* below 2.40"),
        ((2, 8), (-8, 1), (1, 4), {}, "stride of axis 0 is -32 bytes"),
        ((0, 8), None, (1, 4), {}, "extent of axis 0 is 0"),
        ((2**32 + 1,), None, (4,), {}, "extent of axis 0 is 4,294,967,297.* Split"),
        ((), None, (), {}, "0 axes"),
        ((1, 1, 1, 1, 1, 4), None, (1,) * 6, {}, "6 axes"),
        ((8, 8), None, (257, 4), {}, "box of axis 0 is 257, but must be from 1 to 256"),
        ((8, 8), None, (4, 0), {}, "box of axis 1 is 0"),
        ((8, 8), None, (4, 6), {}, "box of axis 1 is 6, or 24 bytes.* Use 8"),
        ((8, 64), None, (4, 32), {"swizzle": 64}, "128 bytes.* swizzle's 64 bytes. Use 16 or less, or a wider"),
        ((8, 8), None, (256, 256), {}, "262,144 bytes, more than the 228 KiB"),
        ((8, 8), None, (4,), {}, "box has 1 entries, but needs 2"),
        ((8, 8), None, range(10**9), {}, "box has 1,000,000,000 entries"),
        ((8, 8), None, (4, 4.0), {}, "box takes integers; got the float 4.0"),
        ((8, 8), None, (4, 2**32 + 4), {}, "box of axis 1 is 4,294,967,300"),
        ((8, 8), None, (4, 2**70), {}, "far out of range"),
        ((8, 8), None, None, {}, "box is a list of 2 integers; got None"),
        ((8, 8), None, (4, 4), {"element_strides": (9, 1)}, "element stride of axis 0 is 9"),
        ((8, 8), None, (4, 4), {"element_strides": [1] * 7}, "element_strides has 7 entries"),
        ((8, 8), None, (4, 4), {"swizzle": 3}, "swizzle is 3, but is a size in bytes. Use one of 0, 32, 64, 128"),
        ((8, 8), None, (4, 4), {"l2_promotion": 32}, "Use one of 0, 64, 128, 256"),
        ((8, 8), None, (4, 4), {"nan_fill": "yes"}, "True or False"),
        ((8, 8), None, (4, 4), {"interleave": 16}, "interleaved map needs rank 3 to 5"),
        ((2, 8, 8), None, (1, 4, 4), {"interleave": 32}, "Pass swizzle=32"),
        ((2, 8, 12), None, (1, 4, 4), {"interleave": 32, "swizzle": 32}, "48 bytes, but must be a multiple of 32"),
        ((2, 2, 8, 8), None, (1, 1, 4), {"interleave": 16}, "slice of 16 bytes.* 4 elements"),
    ],
)
def test_broken_rules(any_device, shape, strides, box, options, message):
    with pytest.raises(ricci.ArgumentError, match=f"TensorMap: .*{message}"):
        ricci.TensorMap(strided(shape, strides), box, **options)


def test_arrays_that_cannot_be_mapped(any_device):
    for array, options, message in (
        (ricci.zeros(64, "float32")[1:], {}, "must be a multiple of 16 bytes"),
        (ricci.zeros(64, "int32"), {"nan_fill": True}, "needs float16"),
        (ricci.zeros(64, "complex128"), {}, "cannot hold complex128"),
        (4096, {}, "use create_tensor_map"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            ricci.TensorMap(array, (4,), **options)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((8, 8), ((), (), 4, 8), "im2col map needs rank 3 to 5"),
        ((2, 4, 4, 8), ((0,), (0, 0), 4, 8), "lower_corner has 1 entries, but needs 2.* spatial axis"),
        ((2, 4, 4, 8), ((0, -129), (0, 0), 4, 8), "corners of axis 2 are -129 and 0.* from -128 to 127"),
        ((2, 2, 4, 4, 8), ((0, 0, 0), (16, 0, 0), 4, 8), "corners of axis 1 .* from -16 to 15"),
        ((2, 4, 6, 8), ((2, 0), (-2, 0), 4, 8), "axis 1 are 2 and -2, which leave none of its 4 positions"),
        ((2, 4, 8), (0, 0, 260, 8), "channels is 260"),
        ((2, 4, 8), (0, 0, 4, 1025), "pixels is 1,025, but must be from 1 to 1,024"),
    ],
)
def test_broken_im2col_rules(any_device, shape, arguments, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        ricci.TensorMap.im2col(ricci.zeros(shape, "float32"), *arguments)


RAW = {"data_type": 7, "rank": 2, "global_address": 4096, "global_dim": [128, 4], "global_stride": [512]}
RAW |= {"box_dim": [128, 2], "element_strides": [1, 1], "interleave": 0, "swizzle": 0, "l2_promotion": 0, "oob_fill": 0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank": 6}, "rank is 6"),
        ({"data_type": 16}, "data_type is 16"),
        ({"swizzle": 128}, "swizzle is 128.* enum value"),
        ({"global_address": 2**60}, "is not the address"),
        ({"global_dim": [128] * 1000}, "global_dim has 1,000 entries, but needs 2"),
        ({"global_stride": [4, 512]}, "needs 1. Give one for each axis but the innermost"),
        ({"global_stride": [520]}, r"global_stride\[0\] is 520 bytes"),
        ({"box_dim": [128, 300]}, r"box_dim\[1\] is 300"),
        ({"data_type": 13, "global_dim": [127, 4]}, "multiple of 2"),
        ({"data_type": 14, "global_dim": [130, 4]}, "multiple of 128. Pad it to 256"),
        ({"data_type": 14, "box_dim": [64, 2]}, "exactly 128"),
        ({"data_type": 14, "swizzle": 6}, "does not take swizzle 6"),
        ({"data_type": 15, "global_address": 4112}, "multiple of 32"),
        ({"data_type": 13, "oob_fill": 1}, "NaN fill"),
    ],
)
def test_broken_raw_rules(any_device, change, message):
    with pytest.raises(ricci.ArgumentError, match=f"create_tensor_map: .*{message}"):
        ricci.create_tensor_map(**RAW | change)


def test_a_batch_follows_a_map_of_an_address_by_either_path(standin):
    old, new, out = (ricci.zeros((4, 128), "float32") for _ in range(3))
    launcher, batch = ricci.load(echo_ptx(["u64", "b8[128]"]))["echo"][1, 1], ricci.Batch()
    for _ in range(2):  # the second takes the fast path
        batch.add(launcher, old, ricci.create_tensor_map(**RAW | {"global_address": old.ptr}))
    batch.add(launcher, out, ricci.create_tensor_map(**RAW | {"global_address": old.ptr}))
    graph = batch.graph()
    graph.replace(old, new)
    standin.expect([8, 128])
    graph.launch()
    sent = [bytes.fromhex(each["parameters"][1])[:8] for each in standin.log("launch")]
    assert sent == [new.ptr.to_bytes(8, "little")] * 3


def test_packed_types_and_atom_swizzles_need_blackwell(reference):
    for change in ({"data_type": 13}, {"swizzle": 4, "box_dim": [32, 2]}):
        with pytest.raises(ricci.ArgumentError, match="needs sm_100 or newer, but the reference device is sm_90"):
            ricci.create_tensor_map(**RAW | change)
    script = f"import ricci; print(len(bytes(ricci.create_tensor_map(**{RAW | {'data_type': 15, 'swizzle': 6}}))))"
    assert run_script(script, STANDIN_CAPABILITY=100) == "128\n"


def test_rebind(any_device):
    first, second = (ricci.zeros((8, 16), "float32") for _ in range(2))
    tensor_map = ricci.TensorMap(first, (4, 8), swizzle=32)
    before = bytes(tensor_map)
    assert bytes(tensor_map.rebind(second)) == bytes(ricci.TensorMap(second, (4, 8), swizzle=32)) != before
    assert (bytes(tensor_map), len(before)) == (before, 128)
    for other, message in (
        (ricci.zeros((8, 16), "int32"), "the array is int32"),
        (ricci.zeros((4, 16), "float32"), r"the array is float32 \(4, 16\)"),
        (strided((8, 16), (32, 1)), r"byte strides \(128, 4\)"),
        (ricci.zeros(129, "float32")[1:].reshape(8, 16), "multiple of 16"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            tensor_map.rebind(other)
    with pytest.raises(ricci.ArgumentError, match="made from an address"):
        ricci.create_tensor_map(**RAW).rebind(first)
    with pytest.raises(ricci.ArgumentError, match="cannot be pickled"):
        pickle.dumps(tensor_map)
    assert repr(tensor_map).startswith("<ricci.TensorMap float32 (8, 16), box (4, 8), swizzle 32, on ")


@pytest.mark.parametrize("signature", [None, "i8, tensormap", "i8, bytes[128]"])
def test_a_map_is_passed_by_value(echo, signature):
    kernel = echo(["u8", "b8[128]"], signature)
    for array in (ricci.zeros((8, 16), "float32"), strided((8, 12), (16, 1))):
        tensor_map = ricci.TensorMap(array, (4, 8))
        assert kernel(1, tensor_map) == [b"\1", bytes(tensor_map)]
        assert kernel(1, ricci.pack("tensormap", tensor_map)) == [b"\1", bytes(tensor_map)]
    echo(["u64"]).refuses("goes by value", tensor_map)


def test_a_map_whose_array_has_gone_is_refused(echo):
    kernel, own, foreign = echo(["b8[128]"]), ricci.zeros(64, "float32"), strided((64,), None)
    closed, moved = ricci.TensorMap(own, (4,)), ricci.TensorMap(foreign, (4,))
    own.close()
    foreign.tensor.data += 256
    kernel.refuses("closed", closed)
    kernel.refuses("has moved in memory.*rebind", moved)


def test_a_map_keeps_its_array_and_can_be_cached_on_it(any_device):
    array = strided((64,), None)
    array.map, alive = ricci.TensorMap(array, (4,)), weakref.ref(array)
    tensor_map = array.map
    del array
    gc.collect()
    assert alive() is tensor_map.array
    del tensor_map
    gc.collect()
    assert alive() is None


def test_a_map_counts_as_its_array_for_device_and_stream(standin):
    kernel = ricci.load(echo_ptx(["b8[128]"]))["echo"][1, 1]
    with ricci.device(1), ricci.Stream() as stream:
        array = ricci.zeros(64, "float32")
    tensor_map = ricci.TensorMap(array, (4,))
    assert [each["device"] for each in standin.log("encode")] == [1]
    kernel(tensor_map)
    assert standin.order() == [("wait", 0, stream.handle), ("launch", 0)]
    kernel(tensor_map)
    kernel(tensor_map.rebind(ricci.zeros(64, "float32")))
    assert [each["device"] for each in standin.log("launch")] == [1, 0]
    with pytest.raises(ricci.ArgumentError, match="not pinned"):
        ricci.TensorMap(np.zeros(64, "float32"), (4,))


def random_layout(chooser, address):
    """The driver's arguments, mostly valid, and im2col's extra ones or None."""

    def mostly(good, *bad):
        return chooser.choice(bad) if chooser.random() < 0.02 else good

    is_im2col, interleave = chooser.random() < 0.4, chooser.choice([0, 0, 0, 1, 2])
    rank = mostly(chooser.randint(3 if interleave or is_im2col else 1, 5), 1, 2)
    data_type = chooser.choice(list(DTYPES)) if is_im2col else mostly(chooser.randrange(13), 13, 14, 15)
    size = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4, 1, 1, 1)[data_type]
    swizzle = mostly(1 if interleave == 2 else chooser.randrange(4), 0, 2)
    extents = [mostly(chooser.choice([2, 5, 64, 256]), 2**31, 2**32, 2**32 + 1) for _ in range(rank)]
    strides, covered = [], extents[0] * size
    for extent in extents[1:]:
        strides.append(mostly(-(-covered // 32) * 32, covered + 8, covered + 16, 0, 32))
        covered = min(strides[-1] * extent, 2**41)
    inner = mostly(chooser.choice([16, 32, 16 << swizzle]) // size, 0, 1, 4, 12, 256, 257)
    box = [inner, *(mostly(chooser.choice([1, 2, 3, chooser.randint(1, 256)]), 0, 257) for _ in range(rank - 1))]
    steps = [mostly(chooser.choice([1, 1, 2, 8]), 0, 9) for _ in range(rank)]
    options = [interleave, swizzle, chooser.randrange(4), mostly(int(data_type > 5 and chooser.random() < 0.5), 1)]
    corners = [[mostly(chooser.randint(-3, 1), 15, 16, -17, 127, 128) for _ in range(rank - 2)] for _ in range(2)]
    window = [*corners, inner, mostly(chooser.randint(1, 1024), 0, 1025)] if is_im2col else None
    return [data_type, rank, address + mostly(0, 8, 16), extents, strides, box, steps, *options], window


DTYPES = {0: (1, 8), 3: (0, 32), 6: (2, 16), 7: (2, 32), 8: (2, 64), 9: (4, 16)}  # DLPack's kind and bits


def through_ricci(arguments, window, backing):
    if window is None:
        return ricci.create_tensor_map(*arguments)
    data_type, _, address, extents, strides, _, steps, interleave, swizzle, promotion, fill = arguments
    kind, bits = DTYPES[data_type]
    array = ExchangeArray(backing, extents[::-1], [*(each * 8 // bits for each in strides[::-1]), 1])
    array.tensor.data, array.tensor.dtype = address, (kind, bits, 1, 0)
    sizes = {"interleave": 16 * interleave, "swizzle": swizzle and 16 << swizzle}
    sizes |= {"l2_promotion": promotion and 32 << promotion, "nan_fill": bool(fill), "element_strides": steps[::-1]}
    return ricci.TensorMap.im2col(array, window[0][::-1], window[1][::-1], *window[2:], **sizes)


def through_the_driver(driver, arguments, window):
    data_type, rank, address, extents, strides, box, steps, *options = arguments
    room = np.zeros(256, "uint8")
    target = room[-room.ctypes.data % 128 :][:128]
    wide, narrow = ctypes.c_uint64 * 5, ctypes.c_int * 5
    head = (
        ctypes.c_void_p(target.ctypes.data),
        data_type,
        rank,
        ctypes.c_void_p(address),
        wide(*extents),
        wide(*strides),
    )
    if window is None:
        code = driver.cuTensorMapEncodeTiled(*head, narrow(*box), narrow(*steps), *options)
    else:
        corners = narrow(*window[0]), narrow(*window[1])
        code = driver.cuTensorMapEncodeIm2col(*head, *corners, *window[2:], narrow(*steps), *options)
    return None if code else target


@pytest.mark.gpu
def test_a_layout_seen_before_gives_the_bytes_of_a_new_encoding(torch):
    if ricci.device().compute_capability < (9, 0):
        pytest.skip("needs sm_90")
    for rows in (4, 511, 513, 40000):
        for tensor in [torch.empty(rows + skip, 64, device="cuda")[skip:] for skip in (0, 1, 3, 50000)]:
            raw = ricci.create_tensor_map(7, 2, tensor.data_ptr(), [64, rows], [256], [16, 2], [1, 1], 0, 2, 0, 0)
            assert bytes(ricci.TensorMap(tensor, (2, 16), swizzle=64)) == bytes(raw)


@pytest.mark.gpu
def test_ricci_and_the_driver_agree_on_a_seeded_sweep():
    if ricci.device().compute_capability != (9, 0):
        pytest.skip("written for Hopper")
    driver, chooser, backing = ctypes.CDLL("libcuda.so.1"), random.Random(0), ricci.zeros(256, "uint8")
    outcomes = collections.Counter()
    for _ in range(20000):
        arguments, window = case = random_layout(chooser, backing.ptr)
        theirs = through_the_driver(driver, arguments, window)
        try:
            ours = np.frombuffer(bytes(through_ricci(arguments, window, backing)), "uint8").copy()
        except ricci.ArgumentError as error:
            # The driver lets a broken rule of its own header through. No real array has the other's shape.
            allowed = ("needs the swizzle of 32 bytes", "impossible shape")
            assert theirs is None or any(each in str(error) for each in allowed), (case, error)
            outcomes["refused"] += 1
        else:
            assert theirs is not None, case
            ours[10] |= theirs[10] & 1 << 5  # the workaround bit
            assert ours.tobytes() == theirs.tobytes(), case
            outcomes["tiled" if window is None else "im2col"] += 1
    assert min(outcomes[each] for each in ("refused", "tiled", "im2col")) > 2000
