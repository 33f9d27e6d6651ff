"""`from_triton` on kernels that tests/recorders/triton_kernels.py recorded, so that Triton is not needed."""

import ast
import dataclasses
import enum
import gc
import json
import lzma
import math
import pickle
import struct
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.standin import run_script

import ricci
from ricci.ptx.source import read

RECORDED = json.loads(lzma.decompress((Path(__file__).parents[1] / "data/foreign/triton.json.xz").read_bytes()))
ROWS = np.arange(20 * 32, dtype="float32").reshape(20, 32)


def compiled(name, **changes):
    record = RECORDED[name]
    params = [SimpleNamespace(name=name, is_constexpr=fixed) for name, fixed in record["params"]]
    # A GPU has to compile the PTX itself unless it is what the cubin was built for.
    fits = ricci.device().compute_capability == (9, 0) and not name.endswith("sm80")
    return SimpleNamespace(
        asm={"ptx": record["ptx"], "cubin": bytes.fromhex(record["cubin"]) if fits else record["ptx"].encode()},
        metadata=SimpleNamespace(**{**record["metadata"], **changes}),
        src=SimpleNamespace(fn=SimpleNamespace(params=params), **ast.literal_eval(record["source"])),
    )


def kernel(name, **changes):
    if ricci.device().compute_capability != (9, 0) and not name.endswith("sm80"):
        pytest.skip("built for sm_90a")
    return ricci.from_triton(compiled(name, **changes))


def scaling(a=2.0, n=256):
    """The arguments of `scale`, of which the third is its output."""
    return [ricci.array(np.arange(256, dtype="float32")), 1, ricci.zeros(256, "float32"), 1, None, a, False, n]


def batched(launcher, *args):
    with ricci.Batch() as batch:
        batch.add(launcher, *args)


def frozen(launcher, *args):
    batch = ricci.Batch()
    batch.add(launcher, *args)
    return batch.graph()


def on_own_stream(k, grid, *args):
    with ricci.Stream() as stream:
        k.configure(grid, stream=stream)(*args)


WAYS = {
    "call": lambda k, grid, *args: k[grid](*args),
    "tuple": lambda k, grid, *args: k[(grid, 1),](*args),
    "dunder": lambda k, grid, *args: k[grid].__call__(*args),
    "stream": on_own_stream,
    "repeat": lambda k, grid, *args: k[grid].repeat(3, *args),
    "replay": lambda k, grid, *args: k.configure(grid, replay=True)(*args),
    "batch": lambda k, grid, *args: batched(k[grid], *args),
    "graph": lambda k, grid, *args: frozen(k[grid], *args).launch(),
    "pickled": lambda k, grid, *args: pickle.loads(pickle.dumps(k))[grid](*args),
}
each_way = pytest.mark.parametrize("launch", WAYS.values(), ids=WAYS)


@each_way
def test_it_takes_the_arguments_that_are_not_constexpr(device, launch):
    scale = kernel("scale")
    assert [param.name for param in scale.params] == ["x", "x_stride", "out", "out_stride", "bias", "a", "negate", "n"]
    for a in (2.0, 3.0):  # a second launch may take the fast path
        args = scaling(a, 240)
        launch(scale, 2, *args)
        np.testing.assert_array_equal(args[2].numpy(), np.where(np.arange(256) < 240, a * np.arange(256), 0))


@each_way
@pytest.mark.parametrize(
    ("position", "make", "message"),
    [
        (7, lambda: 250, r"argument 8 \(i32 n\).*multiple of 16, but got 250.*do_not_specialize"),
        (7, lambda: np.int64(8), "multiple of 16, but got 8"),
        (7, lambda: 2**31, "out of range"),
        (3, lambda: 2, r"argument 4 \(out_stride\).*value 1, but got the int 2"),
        (3, lambda: 1.0, "value 1, but got the float"),
        (4, lambda: ricci.zeros(256, "float32"), "value None, but got a ricci.Array"),
        (2, lambda: ricci.zeros(260, "float32")[1:], r"argument 3 .*specialized.*multiple of 16"),
        (0, lambda: ricci.zeros(256, "float64"), "expected float32"),
    ],
)
def test_specializations_are_checked_on_every_launch(device, launch, position, make, message):
    scale, args = kernel("scale"), scaling()
    scale[2](*scaling())
    out, args[position] = args[2], make()
    with pytest.raises(ricci.ArgumentError, match=message):
        launch(scale, 2, *args)
    assert not out.numpy().any()


def test_what_was_not_specialized_is_free(device):
    x, out = ricci.array(np.arange(256, dtype="float32")), ricci.zeros(16, "float32")
    kernel("scale")[1](x[1:], 3, out, np.int32(1), None, 1, True, 16)
    np.testing.assert_array_equal(out.numpy(), -(1 + 3 * np.arange(16)))


def test_strided_views_need_no_wrapper(reference):
    x, out = np.arange(64, dtype="float32"), ricci.zeros(32, "float32")
    view = x[::2]
    graph = frozen(kernel("scale")[1], view, 2, out, 1, None, 1.0, False, 32)
    graph.replace(view, view := (x + 1)[::2])
    graph.launch()
    np.testing.assert_array_equal(out.numpy(), view)
    with pytest.raises(ricci.ArgumentError, match="other strides"):
        graph.replace(view, x[:32])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda k: k[2, 128], r"kernel\[\(x, y\),\]"),
        (lambda k: k[2, 1, 1], r"kernel\[\(x, y\),\]"),
        (lambda k: k.over(256), "works on tiles"),
        (lambda k: k.configure(2, 64), "requires the block"),
        (lambda k: k.configure(2, cluster=2), "compiled in"),
        (lambda k: k[2](*scaling(), 128), "takes 8 arguments"),
        (lambda k: k[2](*scaling()[:-1], n=256), "by position"),
        (lambda k: ricci.from_triton(k), "or a CompiledKernel"),
    ],
)
def test_misuse(reference, misuse, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        misuse(kernel("scale"))


def test_hidden_parameters_that_are_not_known_are_refused(reference):
    older = compiled("scale")
    del older.metadata.profile_scratch_size
    with pytest.raises(ricci.ArgumentError, match="its signature implies"):
        ricci.from_triton(older)


@pytest.mark.parametrize("record", RECORDED.values(), ids=RECORDED)
def test_the_cubin_has_the_parameters_of_the_ptx(record):
    entries = [
        read(code)[0].entries[record["metadata"]["name"]] for code in (bytes.fromhex(record["cubin"]), record["ptx"])
    ]
    in_cubin, in_ptx = ([parameter.size for parameter in entry.parameters] for entry in entries)
    assert in_cubin == in_ptx


def test_tuples_shared_memory_and_a_grid_of_two_axes(device):
    row_sums = kernel("row_sums")
    x, out = np.arange(6 * 128, dtype="float32").reshape(6, 128), ricci.zeros(6, "float32")
    row_sums[(2, 3),]((ricci.array(x), (128, 1)), out)
    np.testing.assert_array_equal(out.numpy(), x.sum(axis=1))
    with pytest.raises(ricci.ArgumentError, match=r"source\[1\]\[1\].*value 1"):
        row_sums[6]((ricci.array(x), (128, 2)), out)
    with pytest.raises(ricci.ArgumentError, match="tuple of 2 items, got one of 1"):
        row_sums[6]((out,), out)


@dataclasses.dataclass(frozen=True)
class constexpr:
    value: object


@dataclasses.dataclass(frozen=True)
class Tile:
    value: int
    stages: int


Mode = enum.Enum("Mode", "SUM MAX")
RowsFirst, ColumnsFirst = namedtuple("RowsFirst", "rows columns"), namedtuple("ColumnsFirst", "columns rows")


@pytest.mark.parametrize(
    ("fixed", "other"),
    [
        (4, 8),
        (4, 4.0),
        (True, 1),
        (0, False),
        (0.0, -0.0),
        (math.nan, 0.0),
        ("relu", "gelu"),
        (None, 0),
        (Mode.SUM, Mode.MAX),
        (np.dtype("float32"), np.dtype("float16")),
        (batched, frozen),
        (Tile(1, 2), Tile(1, 3)),
        (RowsFirst(2, 3), ColumnsFirst(2, 3)),
        (((1, 2), (3,)), ((1,), (2, 3))),
        ((2, (constexpr(Mode.SUM), None)), (2, (constexpr(Mode.MAX), None))),
    ],
)
def test_a_constexpr_in_a_tuple_is_checked(reference, fixed, other):
    source, x, out = compiled("row_sums"), ricci.zeros((1, 128), "float32").fill(1), ricci.zeros(1, "float32")
    source.src.constants[0, 1, 1] = constexpr(fixed)
    row_sums = pickle.loads(pickle.dumps(ricci.from_triton(source)))[1]
    for passed in (other, constexpr(other)):
        with pytest.raises(ricci.ArgumentError, match="specialized for the value"):
            row_sums((x, (128, passed)), out)
    for passed in (fixed, constexpr(fixed)):
        row_sums((x, (128, passed)), out.fill(0))
        assert out.numpy() == 128


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("scale_in_clusters", {}),
        ("scale_with_flags", {"launch_pdl": False}),
        ("scale_with_flags", {"launch_cooperative_grid": False}),
    ],
)
def test_launch_attributes(device, name, changes):
    if device.is_reference and name == "scale_in_clusters":
        pytest.skip("needs clusters")
    args = scaling()
    kernel(name, **changes)[2](*args)
    np.testing.assert_array_equal(args[2].numpy(), 2 * np.arange(256))


def test_what_the_driver_is_given(standin):
    with ricci.device(0):
        args = scaling()
        standin.expect([8, 4, 8, 4, 1, 4, 8, 8])
        for name, changes, grid, block, attributes in (
            ("scale", {"shared": 64}, [3, 1, 1], [128, 1, 1], set()),
            ("scale_in_clusters", {}, [6, 1, 1], [64, 1, 1], {"4"}),
            ("scale_in_clusters", {"cluster_dims": [1, 2, 1]}, [3, 2, 1], [64, 1, 1], {"4"}),
            ("scale_with_flags", {}, [3, 1, 1], [128, 1, 1], {"2", "6"}),
        ):
            source = compiled(name, **changes)
            source.asm["cubin"] = source.asm["ptx"].encode()  # the stand-in reads only PTX
            scale = ricci.from_triton(source)
            scale[3](*args)
            scale[3](*args)
            first, second = standin.log("launch")
            assert first == second
            assert (first["grid"], first["block"], set(first["attributes"])) == (grid, block, attributes)
            assert first["shared"] == source.metadata.shared
            expected = struct.pack("<QiQf?iQQ", args[0].ptr, 1, args[2].ptr, 2.0, False, 256, 0, 0)
            assert "".join(first["parameters"]) == expected.hex()


def test_a_grid_too_large_for_its_clusters(reference):
    with pytest.raises(ricci.ArgumentError, match="each program is 2 blocks"):
        kernel("scale_in_clusters")[2**30]


def descriptor(base, **changes):
    fields = {"shape": [20, 32], "strides": [32, 1], "block_shape": [8, 32], "padding": "zero"}
    return SimpleNamespace(base=base, **{**fields, **changes})


both_abis = pytest.mark.parametrize("name", ["tiles", "tiles_sm80"])


@both_abis
@each_way
def test_descriptors(device, name, launch):
    tiles, x = kernel(name), ricci.array(ROWS)
    narrow = np.full((24, 32), np.nan, "float32")
    narrow[:10, :24] = ROWS[::2, :24]
    for source, expected in (
        (x, np.pad(ROWS, ((0, 4), (0, 0)))),
        (descriptor(x, shape=[10, 24], strides=[64, 1], padding="nan"), narrow),
    ):
        out = ricci.zeros((24, 32), "float32")
        launch(tiles, 3, source, out)
        np.testing.assert_array_equal(out.numpy(), expected)


@both_abis
def test_a_graph_rebinds_descriptors(device, name):
    x, out = ricci.array(ROWS), ricci.zeros((16, 32), "float32")
    graph = frozen(kernel(name)[2], descriptor(x), out)
    graph.replace(x, ricci.array(-ROWS))
    graph.launch()
    np.testing.assert_array_equal(out.numpy(), -ROWS[:16])


@both_abis
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: descriptor(x, block_shape=[16, 32]), r"block shape \[8, 32\]"),
        (lambda x: descriptor(x, strides=[33, 1]), "multiples of 16 bytes"),
        (lambda x: descriptor(x, shape=[2**31, 32]), "each extent"),
        (lambda x: descriptor(x, shape=None), "lists of integers"),
        (lambda x: descriptor(x.reshape(-1)[1:], shape=[19, 32]), "multiple of 16"),
        (lambda x: descriptor(x[:19]), r"reaches outside the descriptor's base, which has the shape \[19, 32\]"),
        (lambda x: descriptor(x, shape=[20, 36]), "reaches outside"),
        (lambda x: descriptor(x, strides=[36, 1]), "reaches outside"),
        (lambda x: descriptor(x, strides=[-32, 1]), "reaches outside"),
        (lambda x: descriptor(ROWS[:, :16], shape=[19, 32]), "reaches outside"),
        (lambda x: x.reshape(-1), "expected 2 axes"),
        (lambda x: ricci.zeros((20, 32), "int32"), "expected float32"),
        (lambda x: x.ptr, "expected a TensorDescriptor"),
    ],
)
def test_bad_descriptors(reference, name, make, message):
    out = ricci.zeros((8, 32), "float32")
    with pytest.raises(ricci.ArgumentError, match=message):
        kernel(name)[1](make(ricci.array(ROWS)), out)
    assert not out.numpy().any()


def offsets(shape, strides):
    return {int(np.dot(index, strides)) for index in np.ndindex(*shape)}


@given(
    st.tuples(st.integers(1, 6), st.integers(1, 12)),
    st.tuples(st.sampled_from([4, 8, 12, 16, 24]), st.sampled_from([1, 1, 1, 2])),
    st.tuples(st.integers(1, 6), st.integers(1, 12)),
    st.sampled_from([0, 4, 8, 12, 16, 24]),
)
def test_a_descriptor_reaches_only_its_bases_elements(base_shape, base_strides, shape, stride):
    memory = np.zeros(256, "float32")
    base = np.lib.stride_tricks.as_strided(memory, base_shape, [4 * each for each in base_strides])
    with ricci.device("cpu"):
        launch, claimed = kernel("tiles_sm80")[0], descriptor(base, shape=shape, strides=[stride, 1])
        if not offsets(shape, (stride, 1)) <= offsets(base_shape, base_strides):
            with pytest.raises(ricci.ArgumentError, match="reaches outside"):
                launch(claimed, None)
        elif base_strides[1] == 1:
            launch(claimed, None)


@pytest.mark.gpu
@each_way
def test_a_kernel_that_uses_its_scratch_memory(launch):
    with ricci.device(0):
        tiles = kernel("scratch")
        for sign in (1, -1):
            out = ricci.zeros((24, 32), "float32")
            launch(tiles, 3, ricci.array(sign * ROWS), out, 20)
            np.testing.assert_array_equal(out.numpy(), np.pad(sign * ROWS, ((0, 4), (0, 0))))


# Each program writes the end of its 256 bytes of the first scratch, and reports both pointers.
SCRATCH_PTX = """.version 8.0
.target sm_70
.address_size 64
.visible .entry k(.param .u64 out, .param .u64 scratch, .param .u64 profile) {
    .reg .u32 %block; .reg .u64 %out, %scratch, %profile, %own;
    ld.param.u64 %out, [out]; ld.param.u64 %scratch, [scratch]; ld.param.u64 %profile, [profile];
    mov.u32 %block, %ctaid.x; mad.wide.u32 %own, %block, 256, %scratch; st.global.u32 [%own+252], %block;
    st.global.u64 [%out], %scratch; st.global.u64 [%out+8], %profile;
    ret;
}"""


def scratch_kernel(profile_size=0):
    metadata = {**RECORDED["scale"]["metadata"], "name": "k", "profile_scratch_size": profile_size}
    function = SimpleNamespace(params=[SimpleNamespace(name="out", is_constexpr=False)])
    return ricci.from_triton(
        SimpleNamespace(
            asm={"ptx": SCRATCH_PTX, "cubin": SCRATCH_PTX.encode()},
            metadata=SimpleNamespace(**{**metadata, "global_scratch_size": 256, "global_scratch_align": 1024}),
            src=SimpleNamespace(fn=function, signature={"out": "*i64"}, constants={}, attrs={}),
        )
    )


@each_way
@pytest.mark.parametrize("profile_size", [0, 8])
def test_scratch_is_allocated_only_when_it_has_a_size(device, launch, profile_size):
    out = ricci.zeros(2, "int64")
    launch(scratch_kernel(profile_size), 5, out)
    scratch, profile = out.numpy()
    assert scratch and scratch % 1024 == 0
    assert bool(profile) == bool(profile_size)


def test_graphs_keep_their_own_scratch(device):
    k, outs = scratch_kernel(), [ricci.zeros(2, "int64") for _ in range(2)]
    graphs = [frozen(k[5], out) for out in outs]
    gc.collect()
    device.synchronize()
    for graph in graphs:
        graph.launch()
    assert abs(outs[0].numpy()[0] - outs[1].numpy()[0]) >= 5 * 256


def test_scratch_follows_the_grid(reference):
    out = ricci.zeros(2, "int64")
    scratch_kernel()[0](out)
    with pytest.raises(ricci.ArgumentError, match="bytes of scratch memory"):
        scratch_kernel()[(2**31 - 1, 65535, 65535),](out)
    assert not out.numpy().any()


@pytest.mark.parametrize("captured", [False, True])
def test_scratch_outlives_its_launch_only_in_a_capture(standin, captured):
    with ricci.device(1):
        stream, out, k = ricci.Stream(), ricci.zeros(2, "int64"), scratch_kernel()
    with stream:
        k[1](out)
        before = standin.settle()
        standin.set(capturing=stream.handle * captured)
        k[1](out)
        standin.set(capturing=0)
    stream.device.empty_cache()
    assert standin.live == before + 2 * captured  # the memory, and what ties it to the graph
    standin.destroy_captured_graph()
    assert standin.settle() == before
    stream.close()


def test_neither_triton_nor_torch_is_imported(reference):
    script = (
        f"import pickle, sys; kernel = pickle.loads({pickle.dumps(scratch_kernel())!r});"
        "print(kernel.name, {'triton', 'torch', 'ricci.runtime.cuda'} & set(sys.modules))"
    )
    assert run_script(script) == "k set()\n"


def test_the_fast_path_checks_specializations_too(standin):
    with ricci.device(0):
        source, args = compiled("scale"), scaling()
        source.asm["cubin"] = source.asm["ptx"].encode()
        launcher = ricci.from_triton(source)[2]
        launcher(*args)
        standin.log()
        for position, value in ((7, 250), (3, 2), (2, args[2][1:])):
            with pytest.raises(ricci.ArgumentError, match="specialized"):
                launcher(*args[:position], value, *args[position + 1 :])
        assert not standin.log("launch")
