"""The `cutile_python_v1` convention: on PTX with cuTile's symbols, and on a cubin that cuTile exported."""

import itertools
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support.echo import echo_ptx
from support.interrupting import interrupted

import ricci
from ricci.ptx import source
from ricci.runtime import cutile_symbols

V1 = "cutile_python_v1"
CUBIN = Path(__file__).parents[1] / "data/foreign/cutile_sm90.cubin"
ALIGNED = "A2f32_1v4l0_2i4t1_p16"


class Tile:
    """A kernel of one matrix and one float, which reports its parameters."""

    def __init__(self, array=ALIGNED, signature="array<f32, 2> x, f32 a", bits=32, symbol=None):
        symbol = symbol or f"echo_Kt1_{array}_Sf32_I16"
        self.module = ricci.load(echo_ptx(["u64", *[f"u{bits}"] * 4, "f32"], symbol))
        self.kernel = self.module.kernel("echo", signature, convention=V1)
        self.format = "<Q4if?" if bits == 32 else "<Q4qf?"

    def received(self):
        *values, ran = struct.unpack(self.format, self.module.symbol("received", "uint8").numpy().tobytes())
        return values if ran else None

    def __call__(self, x):
        self.kernel[1](x, 0.5)
        return self.received()[1:-1]


def host(shape=(8, 16)):
    memory = np.zeros(np.prod(shape) + 4, "float32")
    return memory[-memory.ctypes.data % 16 // 4 :][: np.prod(shape)].reshape(shape)


def test_an_array_expands_to_pointer_shape_and_strides(device):
    tile, x = Tile(), ricci.zeros((3, 8), "float32")
    assert [str(param) for param in tile.kernel.params] == ["array<f32, 2> x", "f32 a"]
    assert tile.kernel[(2, 3),].block == (1, 1, 1)
    tile.kernel[1](x, 1.0)
    assert tile.received() == [x.ptr, 3, 8, 8, 1, 1.0]
    tile.kernel.configure(1, replay=True).repeat(2, x[1:], 2.0)
    assert tile.received() == [x.ptr + 32, 2, 8, 8, 1, 2.0]
    with ricci.Batch() as batch:
        batch.add(tile.kernel[1], x, 3.0)
    assert tile.received() == [x.ptr, 3, 8, 8, 1, 3.0]


def test_views(reference):
    assert Tile()(host()[::2, 4:12]) == [4, 8, 32, 1]
    assert Tile()(ricci.strided(host()[:, :4])) == [8, 4, 16, 1]
    assert Tile("A2f32_3l0")(host().T) == [16, 8, 1, 16]
    assert Tile("A2f32_3l_16")(host()[::-1]) == [8, 16, -16, 1]
    assert Tile("A2f32_g0i")(as_strided(host(), (5, 16), (0, 4))) == [5, 16, 0, 1]
    assert Tile(symbol="echo")(host()[::-1, 1::3]) == [8, 5, -16, 3]


def test_a_stride_that_no_index_uses_is_made_to_fit(reference):
    assert Tile("A2f32_1v64l0_2t1")(host((1, 5))) == [1, 5, 64, 1]
    assert Tile()(host((0, 8))) == [0, 8, 4, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: host()[:, ::2], "axis 1 has stride 2, .* stride 1"),
        (lambda: host((8, 18))[:, :16], "axis 0 has stride 18, .* multiple of 4"),
        (lambda: host()[::-1], "axis 0 has stride -16, .* 0 or more"),
        (lambda: host()[:, :6], "axis 1 has extent 6, .* multiple of 4"),
        (lambda: host()[:, 1:5], "misaligned.*multiple of 16"),
        (lambda: as_strided(host(), (5, 16), (0, 4)), "elements are distinct"),
        (lambda: as_strided(host(), (5, 16), (16, 4)), "elements are distinct"),
        (lambda: as_strided(host(), (2, 4), (18, 4)), "splits an element"),
        (lambda: as_strided(host(), (2**31, 4), (16, 4)), "extent of axis 0 .* overflows the index type i32"),
        (lambda: as_strided(host(), (2, 4), (2**33, 4)), "stride of axis 0 .* overflows"),
        (lambda: as_strided(host(), (2**16, 2**16), (2**18, 4)), "offset .* overflows"),
        (lambda: as_strided(host(), writeable=False), "read-only"),
        (lambda: host().astype("float64"), "expected float32"),
        (lambda: host()[0], "expected 2 axes"),
        (lambda: 4096, "expected an array"),
    ],
)
def test_arrays_that_break_an_assumption(reference, make, message):
    tile = Tile()
    with pytest.raises(ricci.ArgumentError, match=rf"echo, argument 1 \(array<f32, 2> x\): .*{message}"):
        tile(make())
    assert tile.received() is None


def three_vectors(forms, signature="const array<f32, 1> x, const array<f32, 1> y, array<f16, 1> out"):
    module = ricci.load(echo_ptx(["u64", "u32", "u32"] * 3, "echo_Kt1_A1f32{}_A1f32{}_A1f16{}".format(*forms)))
    return module.kernel("echo", signature, convention=V1)[1], module.symbol("received", "uint8")


def test_arguments_overlap_only_as_their_alias_groups_allow(reference):
    x, y = host((8,)), host((8,))
    halves = x.view("float16")
    (apart, received), (grouped, _) = three_vectors(["", "", ""]), three_vectors(["_g0", "_g1", "_g0g2"])
    for launch, arguments in (apart, (x, y, halves)), (apart, (y, x[::2], halves[1::4])), (grouped, (y, x, halves)):
        with pytest.raises(ricci.ArgumentError, match="argument 3 .* overlaps echo, argument [12].*alias_groups"):
            launch(*arguments)
    assert not received.numpy().any()
    apart(x[::2], x[::2], halves[2::4])
    assert received.numpy()[-1]
    grouped(x, y, halves)


def test_a_signal_handlers_call_hides_no_overlap(reference):
    (launch, _), x, y = three_vectors(["", "", ""]), host((8,)), host((8,))
    for place in itertools.count():
        with (
            interrupted("runtime/cutile_arrays.py", place, lambda: launch(y, y, x.view("float16"))) as results,
            pytest.raises(ricci.ArgumentError, match="overlaps echo, argument 1"),
        ):
            launch(x, y, x.view("float16"))
        if not results:
            break
    assert place > 3


def test_a_wide_index_type(reference):
    tile = Tile("A2f32_3l0_iw", "const array<f32, 2, i64>, f32", 64)
    assert tile(np.broadcast_to(host((4,)), (2**31, 4))) == [2**31, 4, 0, 1]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Tile(signature="array<f16, 2>, f32"), r"exported for \(array<f32, 2>, f32\)"),
        (lambda: Tile(signature="array<f32, 2, i64>, f32"), "exported for"),
        (lambda: Tile(signature="array<f32, 2>, i32"), "exported for"),
        (lambda: Tile(signature="array<f32, 1>, f32", symbol="echo"), "rank and index type"),
        (lambda: Tile(signature="array<f32>, f32"), "an element type, a rank"),
        (lambda: Tile(signature="array<float, 2>, f32"), "Write f32"),
        (lambda: Tile(signature=None), "needs a signature"),
        (lambda: Tile(symbol="echo_Kt2_A2f32_Sf32"), "cutile_python_v2"),
        (lambda: Tile().module.kernel("echo", "array<f32, 2>, f32"), "Pass convention="),
        (lambda: Tile().module.kernel("echo", "f32", convention="cutile"), "The convention is None or"),
        (lambda: Tile().kernel[2, 3], r"kernel\[\(x, y\),\]"),
        (lambda: Tile().kernel.configure(1, 128), "requires the block"),
        (lambda: Tile().kernel[1](host()), "takes 2 arguments"),
    ],
)
def test_misuse(reference, misuse, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        misuse()


def test_it_pickles_with_its_assumptions_and_closes_with_its_module(reference):
    tile = Tile()
    with pytest.raises(ricci.ArgumentError, match="stride 1"):
        pickle.loads(pickle.dumps(tile.kernel))[1](host()[:, ::2], 1.0)
    tile(host())
    tile.module.close()
    with pytest.raises(ricci.ArgumentError, match="closed"):
        tile(host())


def test_the_exported_cubin_has_the_parameters_that_its_symbols_spell():
    found = {
        cutile_symbols.read(symbol)[1].type: [parameter.size for parameter in entry.parameters]
        for symbol, entry in source.read(CUBIN)[0].entries.items()
    }
    assert found == {"array<f32, 2>": [4, *[8, 4, 4, 4, 4] * 3], "array<f32, 2, i64>": [4, *[8] * 15]}


def exported(index):
    if ricci.device().compute_capability != (9, 0) or ricci.device()._driver.version < (13, 0):
        pytest.skip("built for sm_90 and CUDA 13")
    module, array = ricci.load(CUBIN), f"array<f32, 2, {index}>"
    (symbol,) = [name for name in module.kernels if ("_w_" in name) == (index == "i64")]
    return module.kernel(symbol, f"f32 a, const {array} x, const {array} y, {array} out", convention=V1)


@pytest.mark.gpu
@pytest.mark.parametrize("index", ["i32", "i64"])
@pytest.mark.parametrize("way", ["call", "replay", "batch"])
def test_the_exported_cubin_runs(index, way):
    axpy, values = exported(index), np.arange(37 * 20, dtype="float32").reshape(37, 20)
    x, y, out = ricci.array(values), ricci.array(values % 7), ricci.zeros(values.shape, "float32")
    for a in (2.0, 3.0):
        if way == "batch":
            with ricci.Batch() as batch:
                batch.add(axpy[(3, 2),], a, x, y, out)
        else:
            axpy.configure((3, 2), replay=way == "replay")(a, x, y, out)
        np.testing.assert_array_equal(out.numpy(), a * values + values % 7)


@pytest.mark.gpu
def test_the_exported_cubin_takes_torch_views(torch):
    whole = torch.arange(64.0 * 64, device="cuda").reshape(64, 64)
    x, y, out = whole[:32, 4:24], whole.T[32:, 33:53], torch.zeros(32, 20, device="cuda")
    with pytest.raises(ricci.ArgumentError, match="argument 3 .* exported for stride 1"):
        exported("i32")[(2, 2),](2.0, x, y, out)
    assert not out.any()
    exported("i64")[(2, 2),](2.0, x, y, out)
    assert torch.equal(out, 2 * x + y)
    exported("i32")[(2, 2),](3.0, x, whole[32:, :20], out)
    assert torch.equal(out, 3 * x + whole[32:, :20])
