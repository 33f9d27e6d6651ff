"""Saving and restoring nests of arrays."""

import json
import os

import numpy as np
import pytest
from support.lang import each

import ricci.lang
from ricci import dtypes

safetensors = pytest.importorskip("safetensors.numpy")
pytestmark = pytest.mark.usefixtures("device")


def described(tree):
    def describe(x):
        x = x.numpy() if isinstance(x, ricci.Array) else x
        return (str(x.dtype), x.shape, x.tobytes()) if isinstance(x, np.ndarray | np.generic) else repr(x)

    return each(describe, tree)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle.safetensors"


def test_any_nest_comes_back(path):
    x = np.arange(6, dtype="f4").reshape(2, 3)
    tree = {"z": [x.T, (ricci.array(x), [], {})], "z.0": x[::-1], 7: np.float32(2), "__metadata__": x[:0], "": x}
    tree |= {"plain": (10**30, 0.1, float("nan"), "é", None, True)}
    for each_tree in (tree, x, [], 3):
        ricci.lang.save(path, each_tree)
        assert described(ricci.lang.restore(str(path))) == described(each_tree)
    ricci.lang.save(path, tree)
    assert list(ricci.lang.restore(path)) == list(tree)
    assert (safetensors.load_file(path)["z.0"] == x.T).all()


@pytest.mark.parametrize("name", [each.name for each in dtypes.ELEMENTS])
def test_every_dtype(path, name):
    x = np.array([0.5, 1, 2]).astype(dtypes.to_numpy(name))
    ricci.lang.save(path, {"x": x})
    assert described(ricci.lang.restore(path)) == described({"x": x})


def test_pytorchs_tensors_and_sharded_files(torch, tmp_path):
    from safetensors.torch import save_file

    tensors = {"h.0.w": torch.ones(2, 3).bfloat16(), "h.1.w": torch.arange(3), "scale": torch.tensor(0.5)}
    shards = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: x for name, x in tensors.items() if shards[name] == shard}, tmp_path / shard, {"format": "pt"})
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}), "utf-8-sig")
    want = described(each(ricci.array, tensors))
    assert described(ricci.lang.restore(index)) == described(ricci.lang.restore(tmp_path)) == want
    ricci.lang.save(own := tmp_path / "own", torch.nn.ParameterDict({"w": torch.ones(2, 3).T}).state_dict())
    assert ricci.lang.restore(own)["w"].shape == (3, 2)
    for weight_map, message in [
        ({"other": "model-0.safetensors"}, "model-0.safetensors lacks `other`"),
        ({"scale": "../model-0.safetensors"}, "files in its own folder"),
        ({"scale": "model-2.safetensors"}, "model-2.safetensors: no such file"),
    ]:
        index.write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(ricci.RicciError, match=message):
            ricci.lang.restore(index)


def test_damage_is_found_wherever_it_is(path):
    ricci.lang.save(path, tree := {"w": np.arange(4, dtype="f4"), "step": 12})
    data = path.read_bytes()
    flips = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    for damaged in (*flips, b"", data[:-1], data + b"0", data.replace(b'"F32"', b'"I32"')):
        path.write_bytes(damaged)
        try:
            restored = ricci.lang.restore(path)
        except ricci.ArgumentError as error:
            assert "is damaged" in str(error)
        else:  # without its metadata's name, it is some other library's file
            assert described(restored) == described({"w": tree["w"]}) and b'"__metadata__":{"ricci"' not in damaged


def test_what_is_no_checkpoint(path):
    header = json.dumps({"x": {"dtype": "F32", "shape": [0, 2**62], "data_offsets": [0, 0]}}).encode()
    for data, message in [
        (len(header).to_bytes(8, "little") + header, "`x` has a shape that no array can have"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\3\4" + bytes(99), "as from `torch.save`"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ricci.ArgumentError, match=message):
            ricci.lang.restore(path)
    with pytest.raises(ricci.ArgumentError, match="for an index"):
        ricci.lang.save(path.with_suffix(".json"), 1)


def test_a_later_format_is_refused(path):
    safetensors.save_file({}, path, {"ricci": '{"format": 2}'})
    with pytest.raises(ricci.ArgumentError, match="has format 2.*Upgrade"):
        ricci.lang.restore(path)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    ricci.lang.save(path, [1])
    (endless := []).append(endless)
    for tree, message in [({"a": [{1}]}, "`a.0` is a set"), (endless, "contains itself"), ({(1,): 2}, "has a key")]:
        with pytest.raises(ricci.ArgumentError, match=message):
            ricci.lang.save(path, tree)
    with pytest.raises(ricci.ArgumentError, match="takes a path first"):
        ricci.lang.save([2], path)

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        ricci.lang.save(path, [2])
    assert ricci.lang.restore(path) == [1] and list(path.parent.glob(".ricci*")) == []
