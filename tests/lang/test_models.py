"""The models of examples/models, with small random weights."""

import runpy
import sys

import numpy as np
import pytest
from support.standin import ROOT

MODELS = ROOT / "examples/models"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(MODELS)
    yield
    for path in MODELS.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def run(device, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(MODELS / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize(
    ("name", "sizes"), [("lstm", (8, 2, 9)), ("resnet", (4, 4, 64)), ("gpt2", (2, 1, 2, 9)), ("lora", (2, 1, 2, 9))]
)
def test_losses_follow_pytorchs(device, torch, monkeypatch, name, sizes):
    # With AVX2, oneDNN writes out of bounds in the gradient of a strided 1x1 convolution of four channels.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    ours, theirs = runpy.run_path(str(ROOT / "bench/model_pairs.py"))[name](*sizes)
    got, want = ([float(step(0)) for _ in range(5)] for step in (ours, theirs))
    np.testing.assert_allclose(got, want, 1e-4 if device.is_reference else 1e-2)
    assert got[0] - got[-1] == pytest.approx(want[0] - want[-1], rel=0.05)


@pytest.mark.parametrize("arguments", [("lstm", "--length", 8), ("resnet", "--width", 2), ("lora",)], ids=str)
def test_the_scripts_train(run, arguments):
    if "resnet" in arguments:
        pytest.importorskip("sklearn")
    first, last = (float(line.split()[-1]) for line in run(*arguments, "--steps", 12))
    assert last < first


def test_a_resumed_run_repeats_the_uninterrupted_one(run, tmp_path):
    safetensors = pytest.importorskip("safetensors.numpy")
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    run("gpt2", "--steps", 2, "--checkpoint", resumed)
    assert run("gpt2", "--steps", 4, "--checkpoint", resumed) == run("gpt2", "--steps", 4, "--checkpoint", whole)[1:]
    np.testing.assert_equal(safetensors.load_file(resumed), safetensors.load_file(whole))
