"""The training examples: PyTorch alone and as two ranks, and JAX."""

import re

import pytest
from support.compiling import require_nvrtc
from support.standin import run_python

RUN_AND_LIST_THREADS = """import atexit, pathlib, runpy, sys
sys.path.insert(0, "examples")
atexit.register(lambda: print("Left:", [each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")]))
runpy.run_path("examples/train.py", run_name="__main__")
"""


@pytest.mark.parametrize(("ranks", "norm", "steps"), [(1, "cuda", 100), (2, "language", 50)])
def test_the_example_learns_and_follows_pytorch(ranks, norm, steps, tmp_path):
    require_nvrtc()
    for package in ("torch", "sklearn"):
        pytest.importorskip(package)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    (tmp_path / "run.py").write_text(RUN_AND_LIST_THREADS)
    result = run_python(
        *torchrun * (ranks > 1),
        tmp_path / "run.py",
        f"--norm={norm}",
        f"--steps={steps}",
        library=None,
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS=1,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("Left:") == ranks
    assert "gloo" not in result.stdout  # a thread that outlives the group aborts the exit now and then
    accuracy, gap = re.search(r"Test accuracy ([\d.]+)%. The loss stayed within (\S+) of", result.stdout).groups()
    assert float(accuracy) >= 90
    assert float(gap) < 1e-3
    assert re.findall(r"^step +(\d+)", result.stdout, re.MULTILINE) == ["50", "100"][: steps // 50]
    assert re.search(rf"^ +{steps} .*silu_backward", result.stdout, re.MULTILINE), result.stdout


@pytest.mark.parametrize("norm", ["cuda", "language"])
def test_the_jax_example_learns_and_follows_jax(norm):
    require_nvrtc()
    for package in ("jax", "sklearn"):
        pytest.importorskip(package)
    result = run_python("examples/train_jax.py", f"--norm={norm}", "--steps=100", library=None)
    assert result.returncode == 0, result.stdout + result.stderr
    accuracy, gap = re.search(r"Test accuracy ([\d.]+)%. The loss stayed within (\S+) of", result.stdout).groups()
    assert float(accuracy) >= 90
    assert float(gap) < 1e-3
