"""`pytest --ricci` and `ricci exec SCRIPT.py`."""

import importlib.util
import re

import pytest
from support.standin import ROOT, run_python


def needs(*modules):
    """Only the child processes import them."""
    return pytest.mark.skipif(not all(map(importlib.util.find_spec, modules)), reason=f"needs {modules}")


def run_pytest(*arguments, **options):
    plugin = "-p", "pytest_ricci", "-p", "no:cacheprovider", "--noconftest"
    return run_python("-m", "pytest", "-q", *plugin, *arguments, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, **options)


def run_exec(folder, code, *arguments, flags=()):
    (folder / "script.py").write_text(code)
    return run_python("-m", "ricci", "exec", *flags, folder / "script.py", *arguments, RICCI_DEVICE="cpu")


@needs("torch")
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_suites_written_for_a_gpu_pass(place):
    if place == "cuda" and not importlib.import_module("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    result = run_pytest("--ricci", "tests/tools/cuda_suite.py", "examples/triton_ci", library=None, RICCI_DEVICE=place)
    assert result.returncode == 0, result.stdout + result.stderr
    if importlib.util.find_spec("triton"):
        assert "skipped" not in result.stdout and re.search(r"Ricci made ([\d,]+) of \1 Triton", result.stdout)


def test_without_its_flag_the_plugin_does_nothing(tmp_path):
    (tmp_path / "test_light.py").write_text(
        "import os, sys\n"
        "def test():\n"
        "    assert not {'torch', 'triton', 'numpy', 'ricci'} & set(sys.modules)\n"
        "    assert 'RICCI_SANITIZE' not in os.environ\n"
    )
    result = run_pytest(tmp_path / "test_light.py", RICCI_DEVICE="cpu")
    assert result.returncode == 0, result.stdout
    assert "need --ricci" in run_pytest(tmp_path / "test_light.py", "--ricci-no-sanitize").stderr


@needs("xdist")
def test_the_installed_plugin_with_its_options_and_a_worker(tmp_path):
    """Naming it with -p too must not load it twice."""
    tomllib = pytest.importorskip("tomllib")
    ((name, module),) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
        "pytest11"
    ].items()
    (about := tmp_path / "ricci-0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: ricci\nVersion: 0\n")
    (about / "entry_points.txt").write_text(f"[pytest11]\n{name} = {module}\n")
    (tmp_path / "conftest.py").write_text("import os\nassert os.environ['RICCI_SANITIZE'] == '0'\n")
    (tmp_path / "test_two.py").write_text(
        "import ricci\n"
        "from ricci._base import settings\n"
        "from ricci.interop import triton_jit\n"
        "def test_options():\n"
        "    assert not settings.sanitizes() and settings.checks_all_triton_configs()\n"
        "    triton_jit.handed_over['add', 'a reason'] += 2\n"
        "def test_fault():\n"
        "    ricci.from_triton(None)\n"
    )
    flags = "--ricci", "--ricci-no-sanitize", "--ricci-all-configs"
    options = {"cwd": tmp_path, "PYTHONPATH": ROOT, "RICCI_DEVICE": "cpu"}
    said = run_python("-m", "pytest", "-p", "pytest_ricci", "-n", 1, *flags, **options).stdout
    assert "1 failed, 1 passed" in said and "Ricci made 0 of 2 Triton launches.\n2 of add went" in said, said
    assert "test_two.py:8: ArgumentError" in said and "triton_kernel.py" not in said
    assert run_python("-m", "pytest", "-k", "options", *flags, **options).returncode == 0


def test_a_script_gets_its_arguments_and_no_framework_that_it_does_not_import(tmp_path):
    code = (
        "import os, sys\n"
        "print(__name__, sys.argv[1:], {'torch', 'triton'} & set(sys.modules), os.environ['RICCI_SANITIZE'])\n"
        "sys.exit(3)"
    )
    result = run_exec(tmp_path, code, "--size", "2", flags=["--no-sanitize"])
    assert (result.returncode, result.stdout) == (3, "__main__ ['--size', '2'] set() 0\n")


@needs("torch", "triton")
def test_a_scripts_mistakes_are_named(tmp_path):
    code = f"""import runpy, sys
sys.path.append({str(ROOT / "tests")!r})
import triton, torch, ricci
from support import jit_kernels
runpy.run_path({str(ROOT / "examples/triton_ci/softmax.py")!r}, run_name="__main__")
row = torch.zeros(1, device="cuda")
table = torch.tensor([row.data_ptr() + 4], device="cuda")
for mistake in (
    lambda: triton.jit(jit_kernels.fill_through_tables)[1,](torch.tensor([table.data_ptr()], device="cuda")),
    lambda: torch.cuda.CUDAGraph(),
):
    try:
        mistake()
    except ricci.RicciError as error:
        print(error)
triton.jit(jit_kernels.race)[2,](torch.zeros(1, dtype=torch.int32, device="cuda"))
"""
    result = run_exec(tmp_path, code)
    assert re.search("(?s)softmax matches PyTorch.*out-of-bounds write.*cannot capture", result.stdout), result.stderr
    assert result.returncode == 1 and re.search(r"(?s)HazardError: race.*jit_kernels.py:\d+", result.stderr)
