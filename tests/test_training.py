"""The training example, alone and as two ranks."""

import re

import pytest
from support.compiling import require_nvrtc
from support.standin import run_python


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_example_learns_and_follows_pytorch(ranks):
    require_nvrtc()
    for package in ("torch", "sklearn"):
        pytest.importorskip(package)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    result = run_python(*torchrun * (ranks > 1), "examples/train.py", library=None, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stdout + result.stderr
    accuracy, gap = re.search(r"Test accuracy ([\d.]+)%. The loss stayed within (\S+) of", result.stdout).groups()
    assert float(accuracy) >= 95
    assert float(gap) < 1e-3
    assert re.findall(r"^step +(\d+)", result.stdout, re.MULTILINE) == ["50", "100", "150", "200", "250", "300"]
    assert re.search(r"^ +300 .*silu_backward", result.stdout, re.MULTILINE), result.stdout
