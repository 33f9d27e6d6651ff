"""A layer imports only from itself and from those before it, in Python and in Cython."""

import graphlib
import re

import pytest
from support.standin import ROOT, run_script

PACKAGE = ROOT / "ricci"
LAYERS = [
    *("_version", "errors", "_base", "dtypes", "_driver", "ptx"),
    *("_core.device", "_core.memory", "_core.launch", "_core", "_device"),
    *("reference.engine", "reference.hardware", "reference.shape", "reference.decoder", "reference.instructions"),
    *("reference.linker", "reference.state", "reference.checks", "reference.run", "reference.driver"),
    *("reference", "runtime", "templates", "profiler", "metrics", "tracing", "tuning"),
    *("lang.frontend", "lang.checker", "lang.ir", "lang.gpu", "lang.calls", "lang"),
    *("operators", "interop", "tools", "__init__", "cli", "__main__"),
]
SOURCES = sorted(each for each in PACKAGE.rglob("*") if each.suffix in (".py", ".pyx", ".pxd", ".pyi"))
# The modules that imports name, wherever they stand, and those that `imported` or `import_module` is given.
IMPORT = re.compile(
    r"""^\ *from\ (?P<package>ricci[\w.]*|\.[\w.]*)\ c?import\ (?P<names>\([^)]*\)|.*)
    | ^\ *c?import\ (?P<module>ricci[\w.]*) | \bimport(?:ed|_module)\("(?P<late>ricci[\w.]*)" """,
    re.MULTILINE | re.VERBOSE,
)


def rank(module):
    name = module.removeprefix("ricci").lstrip(".") or "__init__"
    return next((at for at, layer in enumerate(LAYERS) if f"{name}.".startswith(f"{layer}.")), None)


def is_module(name):
    path = ROOT / name.replace(".", "/")
    return path.name in {each.stem for each in path.parent.glob("*")}


def imports(text):
    for found in IMPORT.finditer(text):
        if found["package"]:
            for name in re.findall(r"(?:^|[(,])\s*(\w+)", found["names"]):
                yield inner if is_module(inner := f"{found['package']}.{name}") else found["package"]
        else:
            yield found["module"] or found["late"]


def upward_imports(module, text):
    return [each for each in imports(text) if each.startswith(".") or rank(each) > rank(module)]


def test_imports_point_down():
    modules = {".".join(each.relative_to(ROOT).with_suffix("").parts) + each.suffix: each for each in SOURCES}
    assert [name for name in modules if rank(name) is None] == [], "add the new layer to LAYERS"
    upward = {name: upward_imports(name, path.read_text()) for name, path in modules.items()}
    assert {name: found for name, found in upward.items() if found} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import ricci",
        "from ricci import Array",
        "from ricci import dtypes, templates",
        "    from ricci.runtime.kernel import (\n    Kernel,\n)",
        "from ricci._core.launch.library cimport Function",
        "cimport ricci._core.memory.views",
        'imported("ricci.reference.driver.table")',
        "from ..launch import shape",
    ],
)
def test_each_way_of_importing_is_seen(line):
    assert upward_imports("ricci._core.device.stream", line)


def cycle_in(sources):
    """Some modules that import each other in a circle, or None. `sources` has (module, text) pairs."""
    graph = graphlib.TopologicalSorter()
    for module, text in sources:
        graph.add(module, *(each for each in imports(text) if each != module))
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def sources_under(package):
    for path in SOURCES:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if f"{module}.".startswith(f"{package}."):
            yield module, path.read_text()


def test_the_reference_device_has_no_cycle():
    assert cycle_in(sources_under("ricci.reference")) is None


@pytest.mark.parametrize("header", ["if TYPE_CHECKING:", "def later():"])
def test_a_hidden_cycle_is_seen(header):
    added = "ricci.reference.decoder.forms", f"{header}\n    from ricci.reference.decoder.rules import rule"
    assert added[0] in cycle_in([*sources_under("ricci.reference"), added])


@pytest.mark.parametrize("package", ["ptx.builder", "reference.instructions", "templates"])
def test_a_package_that_imports_its_modules_is_entered_at_its_top(package):
    """Python locks a module before its package. The package locks them the other way, so two threads can deadlock."""
    inner = re.compile(rf"^ *(from|import) ricci\.{package}\.", re.MULTILINE)
    outside = [each for each in SOURCES if not each.is_relative_to(PACKAGE / package.replace(".", "/"))]
    assert [each for each in outside if inner.search(each.read_text())] == []


@pytest.mark.parametrize("use", ["ricci._base.lazy.ml_dtypes.bfloat16", "import ricci.tuning.agreement"])
def test_numpy_is_entered_at_its_top(use):
    script = f"""if True:
        import sys, ricci
        sys.addaudithook(lambda event, args: event == "import" and print(args[0], "numpy" in sys.modules))
        {use}
    """
    assert "numpy._core._multiarray_umath False" not in run_script(script).splitlines()


def test_the_top_of_the_package_stays_small():
    assert len([each for each in PACKAGE.iterdir() if each.is_file() and each.suffix != ".so"]) <= 16


def test_code_above_the_seam_asks_for_capabilities():
    asking = [each for each in SOURCES if re.search(r"\.is_reference\b", each.read_text())]
    assert asking == [PACKAGE / "_core/device/device.pyx"]  # for the device's own name
