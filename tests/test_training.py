"""The training example, alone and as two ranks."""

import re

import pytest
from support.compiling import require_nvrtc
from support.standin import run_python

RUN_AND_LIST_THREADS = """import atexit, pathlib, runpy
atexit.register(lambda: print("Left:", [each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")]))
runpy.run_path("examples/train.py", run_name="__main__")
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_example_learns_and_follows_pytorch(ranks, tmp_path):
    require_nvrtc()
    for package in ("torch", "sklearn"):
        pytest.importorskip(package)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    (tmp_path / "run.py").write_text(RUN_AND_LIST_THREADS)
    result = run_python(*torchrun * (ranks > 1), tmp_path / "run.py", library=None, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("Left:") == ranks
    assert "gloo" not in result.stdout  # a thread that outlives the group aborts the exit now and then
    accuracy, gap = re.search(r"Test accuracy ([\d.]+)%. The loss stayed within (\S+) of", result.stdout).groups()
    assert float(accuracy) >= 95
    assert float(gap) < 1e-3
    assert re.findall(r"^step +(\d+)", result.stdout, re.MULTILINE) == ["50", "100", "150", "200", "250", "300"]
    assert re.search(r"^ +300 .*silu_backward", result.stdout, re.MULTILINE), result.stdout
