import pytest
from support.standin import run_python


@pytest.mark.gpu
def test_the_suite_also_passes_on_the_standin():
    selection = ["test_devices.py", "test_launch_shapes.py", "test_ordering.py", "test_lifetimes.py", "test_graphs.py"]
    result = run_python("-m", "pytest", "-q", *(f"tests/{name}" for name in selection), RICCI_TEST_STANDIN=1)
    assert result.returncode == 0, result.stdout[-4000:]
