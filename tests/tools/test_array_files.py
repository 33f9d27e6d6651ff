"""`ricci run` on .npy and .npz files as people save them."""

import os
import zipfile

import numpy as np
import pytest
from ml_dtypes import bfloat16

from ricci import cli

PROGRAM = """struct Layer<D> { w: f32[D], b: f32 }
struct Net<D> { layers: [Layer<D>; 2] }
fn scaled<M, N>(x: f32[M, N], by: f32 = 1) -> f32[M, N] { x * by }
fn half<M, N>(x: bf16[M, N]) -> bf16[M, N] { x }
fn whole<M, N>(x: i32[M, N]) -> i32[M, N] { x }
fn last<D>(net: Net<D>) -> f32[D] { net.layers[1].w + net.layers[1].b }
fn twice<T>(p: T) -> T { p * 2 }
"""
X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the saved arrays, or the message."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.ri").write_text(PROGRAM)

    def run(*arguments):
        if cli.main(["run", "m.ri", *arguments, "-o", "out.npz"]):
            assert not os.path.exists("out.npz")
            return capsys.readouterr().err
        with np.load("out.npz") as saved:
            return {name: saved[name].tolist() for name in saved}

    return run


@pytest.mark.parametrize("dtype", ["float64", "float16", ">f4", ">f8", bfloat16, "int64", "uint8"], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_any_real_dtype_byte_order_and_layout(run, dtype, order):
    np.save("x.npy", X.astype(dtype, order=order))
    for function in ("scaled", "half", *["whole"] * (np.dtype(dtype).kind in "iu")):
        assert run(function, "x.npy") == {"result": X.tolist()}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("args", "keywords", "inputs"),
    [
        ((), {"x": X, "by": 0.5}, "in.npz"),
        ((X, 0.5), {}, "in.npz"),
        ((X,), {"by": 0.5}, "in.npz"),
        ((X,), {}, "in.npz 0.5"),
        ((), {"images": X}, "x=in.npz by=0.5"),
        ((), {"result": X}, "in.npz 0.5"),
        ((), {"x": X, "lr": 0.5, "note": "text", "options": {"a": 1}}, "in.npz:x in.npz:lr"),
    ],
)
def test_ways_to_name_arguments(run, save, args, keywords, inputs):
    save("in.npz", *args, **keywords)
    assert run("scaled", *inputs.split()) == {"result": (X / 2).tolist()}


@pytest.mark.parametrize("path", ["epoch=3/x.npz", "x=1/x.npz", "a b/größe.NPZ", "12:30/x.npz", "d.npz:1/checkpoint"])
def test_any_path(run, path):
    os.mkdir(os.path.dirname(path))
    with open(path, "wb") as file:
        np.savez(file, x=X)
    assert run("scaled", path) == run("scaled", f"x={path}") == {"result": X.tolist()}


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_a_pipe(run, tmp_path, save):
    with open("saved", "wb") as file:
        save(file, X)
    reader, writer = os.pipe()
    os.write(writer, (tmp_path / "saved").read_bytes())
    os.close(writer)
    assert run("scaled", f"/dev/fd/{reader}") == {"result": X.tolist()}
    os.close(reader)


@pytest.mark.parametrize("separator", "./")
@pytest.mark.parametrize("start", [[], ["net"]])
def test_a_struct_spelled_with_dots_or_slashes(run, separator, start):
    parts = {("1", "b"): 10, ("0", "w"): X[0], ("1", "w"): X[1].astype("float64"), ("0", "b"): 0.0}
    np.savez("net.npz", **{separator.join([*start, "layers", *key]): value for key, value in parts.items()})
    assert run("last", "net.npz") == {"result": [13, 14, 15]}


def test_any_struct_comes_back_under_its_own_names(run):
    names = ["0.weight", "2.weight", "dense/kernel:0", "file", "blocks.0.w", "blocks.1.w"]
    with zipfile.ZipFile("p.npz", "w") as archive:
        for index, name in enumerate(names):
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, np.float64(index))
    assert run("twice", "p.npz") == {name: 2 * index for index, name in enumerate(names)}


@pytest.mark.parametrize(
    ("function", "arrays", "words"),
    [
        ("scaled", {"x": X.astype("float64") * 1e300}, "holds 1e+300, which f32 cannot"),
        ("scaled", {"x": X.astype("int64") + 2**24}, "holds 16777217, which f32 cannot"),
        ("whole", {"x": X.astype("int64") + 2**31}, "holds 2147483648, which i32 cannot"),
        ("whole", {"x": X}, "int32"),
        ("scaled", {"x": X * 1j}, "`x` in in.npz holds complex64"),
        ("scaled", {"x": "text"}, "only real numbers"),
        ("scaled", {"x": {"w": X}}, "`x` in it holds Python objects"),
        ("scaled", {"x": X, "epoch": 3}, "NAME=in.npz:NAME"),
        ("scaled", {"x.a": X, "x.b": X}, "`x` is one array"),
        ("scaled", {}, "has no arrays"),
        ("twice", {"a": X, "a.b": X}, "do not form a struct"),
        ("last", {"layers.0.w": X, "layers/0/w": X}, "under two spellings"),
    ],
)
def test_a_refusal_names_the_cause(run, function, arrays, words):
    np.savez("in.npz", **arrays)
    assert words in run(function, "in.npz")


def test_a_pytorch_checkpoint_is_named_as_no_array(run, torch):
    torch.save({"x": torch.ones(2, 3)}, "model.pt")
    assert "Save the arrays with np.savez" in run("scaled", "model.pt")


def test_a_header_that_claims_too_much_is_refused(run):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**25, 2**25)})
    assert "Cannot read x.npy" in run("scaled", "x.npy")
