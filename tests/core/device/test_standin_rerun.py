import pytest
from support.standin import run_python


@pytest.mark.gpu
def test_the_suite_also_passes_on_the_standin():
    selection = ["device/test_devices", "launch/test_launch_shapes", "launch/test_graphs"]
    selection += ["memory/test_ordering", "memory/test_lifetimes"]
    result = run_python("-m", "pytest", "-q", *(f"tests/core/{name}.py" for name in selection), RICCI_TEST_STANDIN=1)
    assert result.returncode == 0, result.stdout[-4000:]
