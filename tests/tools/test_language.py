"""`ricci check`, `ricci run`, `ricci emit`, and the examples that use the language."""

import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from support import toolkit
from support.standin import ROOT, run_python

from ricci import cli

PROGRAM = """struct P<D> { w: f32[D], scales: [bf16; 2] }
fn apply<B, D>(p: P<D>, x: f32[B, D], by: f32 = 1) -> f32[B] { x @ p.w * f32(p.scales[1]) * by }
fn total<B, D>(p: P<D>, x: f32[B, D]) -> f32 { sum(apply(p, x)) }
fn step<B, D>(p: P<D>, x: f32[B, D]) -> (P<D>, f32) { (p - grad(total)(p, x), total(p, x)) }
fn count<N>() -> i32[N] { iota(N) }
"""
X, P = (
    np.arange(6, dtype="f4").reshape(3, 2),
    {"w": np.ones(2, "f4"), "scales.0": np.float32(1), "scales.1": np.float32(2)},
)


@pytest.fixture
def ricci_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.ri").write_text(PROGRAM)
    (tmp_path / "bad.ri").write_text("fn f(x: f32) -> i32 { x }")
    np.save("x.npy", X)
    np.savez("p.npz", **P)
    np.savez("all.npz", x=X, **{f"p.{name}": array for name, array in P.items()})
    return lambda line: (cli.main(line.split()), *capsys.readouterr())


def test_check(ricci_command):
    assert ricci_command("check good.ri good.ri") == (0, "", "")
    status, out, error = ricci_command("check bad.ri missing.ri . good.ri")
    assert (status, out) == (1, "") and "\033" not in error
    assert re.search(r"(?s)--> bad.ri:1:23.*missing.ri: there is no such file.*it is not a file", error)


@pytest.mark.parametrize("plain", ["", "1"])
def test_colour_on_a_terminal(ricci_command, plain):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "NO_COLOR": plain, "TERM": "xterm", "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-m", "ricci", "check", "bad.ri"], stderr=theirs, env=environment)
    assert os.read(ours, 4096).startswith(b"error" if plain else b"\033[1;31merror")
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    "inputs", ["p.npz x.npy 0.5", "by=.5 x=x.npy p=p.npz", "all.npz 0.5", "all.npz:p -o y.npy x.npy 0.5"]
)
def test_ways_to_give_inputs(ricci_command, inputs):
    assert ricci_command(f"run good.ri apply {inputs} -o y.npy") == (0, "", "")
    assert np.load("y.npy").tolist() == [1, 5, 9]


def test_a_result_can_be_the_next_input(ricci_command):
    assert ricci_command("run good.ri step all.npz -o next.npz")[0] == 0
    with np.load("next.npz") as saved:
        assert {name: saved[name].tolist() for name in saved} == {
            "0.w": [-11, -17],
            "0.scales.0": 1,
            "0.scales.1": -13,
            "1": 30,
        }
    assert ricci_command("run good.ri total next.npz:0 x.npy") == (0, "result: float32 = 2847.0\n", "")
    assert ricci_command("run good.ri count --dim N=3") == (0, "result: int32[3] = [0 1 2]\n", "")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run good.ri aply", "Did you mean 'apply'"),
        ("run bad.ri f 1", "bad.ri:1:23"),
        ("run good.ri apply p.npz", "needs x too"),
        ("run good.ri apply p.npz y.npy", "Cannot read y.npy: No such file"),
        ("run good.ri apply p.npz good.ri", "not written by np.save"),
        ("run good.ri apply all.npz:q", "has no 'q'"),
        ("run good.ri apply all.npz x=x.npy", "given twice"),
        ("run good.ri apply all.npz 1 2", "no parameter left"),
        ("run good.ri apply all.npz bye=1", "Did you mean 'by'"),
        ("run good.ri apply all.npz --dim B=4", r"B is 4, from dims"),
        ("run good.ri step all.npz -o next.npy", "Name a .npz file"),
        ("run good.ri apply all.npz -o nowhere/y.npy", "Cannot write"),
        ("run good.ri count", "Add --dim N=SIZE"),
        ("emit good.ri step --dim B=2", "Add --dim D=SIZE"),
        ("emit good.ri step --dim B", "like B=128"),
        ("emit good.ri step --dim B=2,D=2 --target sm_75", "Use sm_80 or newer"),
        ("emit good.ri step --dim B=2,D=2 --target hopper", "Use sm_80 or newer"),
        ("emit good.ri step --dim B=2,D=2 --no-tf32", "Add --target"),
        ("emit good.ri step --dim B=2147483000,D=2 --target sm_80", "more than 2,146,435,072 elements"),
        ("emit good.ri relu", "Call it from a function that gives it"),
    ],
)
def test_refusals(ricci_command, line, words):
    status, out, error = ricci_command(line)
    assert (status, out) == (1, "") and words in error


def test_damaged_files(ricci_command, tmp_path):
    array, archive = (tmp_path / "x.npy").read_bytes(), bytearray((tmp_path / "p.npz").read_bytes())
    archive[archive.index(b"PK\1\2") + 10] = 9  # Deflate64, which Windows writes and zipfile does not read
    for data in (array.replace(b"(3, 2)", b"(3, 2("), archive):
        (tmp_path / "damaged").write_bytes(data)
        status, _, error = ricci_command("run good.ri apply damaged")
        assert status == 1 and "Cannot read damaged" in error


def test_emit_shows_each_pass(ricci_command):
    def after(name):
        status, out, _ = ricci_command(f"emit good.ri step --dim B=128 --dim D=7 --after {name}")
        assert status == 0
        return out

    assert after("parse").startswith("Definition fn step\n  Name B\n")
    assert re.search(r"%\d+: f32 = call total<B = B, D = D>|total<D = D, B = B>", after("check"))
    assert re.search(r"f32\[7\] = gradient %\d+ %\d+ +// good.ri:4:60", after("specialize"))
    assert " = gradient" not in after("differentiate")
    assert [after(name).count("= matmul") for name in ("specialize", "differentiate", "simplify")] == [2, 3, 2]
    assert ricci_command("emit good.ri step --dim B=128,D=7")[1] == after("simplify")


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    ("line", "instructions"),
    [
        ("mlp.ri adam_step --dim B=128,D=784,H=256,C=10", "mma.sync cp.async"),
        ("mlp.ri step --dim B=33,D=65,H=17,C=3 --no-tf32", "fma.rn"),
        ("gpt.ri step --dim B=16,V=256,T=128,L=2,H=4,K=32", "ldmatrix red.global"),
    ],
)
def test_emit_prints_one_module_that_assembles(line, instructions, target, capsys, monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    assert cli.main(f"emit {line} --target {target}".split()) == 0
    ptx, name = capsys.readouterr().out, line.split()[0]
    assert ptx.count(".target") == 1 and all(each in ptx for each in instructions.split())
    assert ("tf32" in ptx) != ("--no-tf32" in line) and toolkit.ptxas(ptx, target)
    quoted, source = re.findall(rf"// {name}:(\d+): (.*)", ptx), (ROOT / "examples" / name).read_text().split("\n")
    assert len(quoted) > 10 and all(source[int(number) - 1].strip().startswith(text) for number, text in quoted)


def test_emit_needs_no_driver(tmp_path):
    (tmp_path / "é.ri").write_text("fn f<N>(a: bf16[N, N]) -> bf16[N, N] { a @ a }  // é", "utf-8")
    line = "-m", "ricci", "emit", tmp_path / "é.ri", "f", "--dim", "N=4096", "--target", "sm_90a"
    result = run_python(*line, library="/nowhere/libcuda.so")
    assert "wgmma" in result.stdout and toolkit.ptxas(result.stdout, "sm_90a"), result.stderr


def example(device, *arguments):
    where = "cpu" if device.is_reference else "cuda"
    script = ROOT / "examples" / arguments[0]
    # BLAS's idle threads spin, which on a busy machine costs several times the work itself.
    result = run_python(script, *arguments[1:], library=None, RICCI_DEVICE=where, OMP_NUM_THREADS=1)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_mlp_learns_the_digits(device):
    pytest.importorskip("sklearn")
    assert float(re.findall(r"test accuracy (.*)%", example(device, "mlp.py"))[-1]) >= 95


def test_the_gpt_learns_a_text_and_goes_on_with_it(device, tmp_path):
    (tmp_path / "text").write_text("one café, two teas; " * 40, "utf-8")
    assert example(device, "gpt.py", tmp_path / "text", "--steps", 150, "--sample", 28).endswith(
        "one café, two teas; " * 3 + "\n"
    )
    assert "step 2: loss" in example(device, "gpt.py", "--steps", 2, "--sample", 2)
