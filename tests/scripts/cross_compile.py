"""Compiles every extension for another platform, with warnings as errors, and runs that build where it can.

    python tests/scripts/cross_compile.py linux-aarch64 win-64 osx-arm64
    python tests/scripts/cross_compile.py linux-aarch64 --run -m pytest tests/reference -k "recorded and not samplers"

It needs Cython, setuptools and ziglang from PyPI, and micromamba, which fetches each platform's Python from
conda-forge. `--run` needs qemu-aarch64 with /usr/aarch64-linux-gnu, or wine.
"""

import argparse
import os
import shutil
import subprocess
import sys
from distutils.core import run_setup  # setuptools supplies it
from pathlib import Path
from typing import NamedTuple

import tomllib

ROOT = Path(__file__).resolve().parents[2]
VERSION = "3.14"
WARNINGS = ["-Wall", "-Werror", "-Wno-unused-command-line-argument"]  # the flags are those that setup.py gives Linux
# What Microsoft's compiler lacks must stay out of the C that is written by hand.
STANDARD_C = ["-std=c11", "-D_DEFAULT_SOURCE", "-D_DARWIN_C_SOURCE", "-pedantic", "-Wvla"]
# Cython's output is slow to optimize, and has helpers that nothing calls.
GENERATED_C = ["-O0", "-Wno-unused-function"]


class Target(NamedTuple):
    triple: str
    suffix: str = ".so"
    headers: str = f"include/python{VERSION}"
    link_flags: tuple[str, ...] = ()
    emulator: tuple[str, ...] = ()
    executable: str = f"bin/python{VERSION}"
    wheel_tags: tuple[str, ...] = ()
    macros: tuple[str, ...] = ()


TARGETS = {
    "linux-aarch64": Target(
        "aarch64-linux-gnu.2.28",
        emulator=("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"),
        wheel_tags=("manylinux_2_28_aarch64", "manylinux2014_aarch64"),
    ),
    "win-64": Target(
        "x86_64-windows-gnu",
        ".pyd",
        "include",
        (f"-lpython{VERSION.replace('.', '')}",),
        ("wine",),
        "python.exe",
        ("win_amd64",),
        # MinGW's own `fma` rounds twice. These are Microsoft's, which a real build calls.
        ("-Dfma(x,y,z)=_o_fma(x,y,z)", "-Dfmaf(x,y,z)=_o_fmaf(x,y,z)"),
    ),
    "osx-arm64": Target("aarch64-macos.11.0", link_flags=("-undefined", "dynamic_lookup")),
}


def fetch_python(name, prefix):
    if not prefix.exists():
        command = ["micromamba", "create", "-qy", "-c", "conda-forge", "--platform", name, "-p", prefix]
        systems = {"CONDA_OVERRIDE_GLIBC": "2.36", "CONDA_OVERRIDE_OSX": "14.0", "CONDA_OVERRIDE_WIN": "10"}
        spec = f"python={VERSION}.*=*_cp{VERSION.replace('.', '')}"
        subprocess.run([*command, spec], env={**os.environ, **systems}, check=True)
        (prefix / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # it crashes Wine, and `platform` does without it


def is_stale(product, sources):
    return not product.exists() or any(Path(each).stat().st_mtime > product.stat().st_mtime for each in sources)


def make(product, command):
    product.parent.mkdir(parents=True, exist_ok=True)
    if subprocess.run([*command, "-o", product]).returncode:
        product.unlink(missing_ok=True)  # the compiler leaves an empty file, which would look up to date
    return product.exists()


def build(extension, target, prefix, folder):
    """Returns whether it compiled and linked. The compiler prints why not."""
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target.triple, "-fno-sanitize=undefined"]
    includes = [f"-I{each}" for each in extension.include_dirs] + ["-isystem", prefix / target.headers]
    objects, succeeded = [], True
    for source in map(Path, extension.sources):
        objects.append(product := folder / "objects" / source.with_suffix(".o"))
        extra = GENERATED_C if source.parts[0] == "build" else STANDARD_C
        flags = [*extension.extra_compile_args, *WARNINGS, *extra, *target.macros, "-fPIC", "-DNDEBUG"]
        if is_stale(product, [source, *extension.depends]):
            succeeded &= make(product, [*compiler, *flags, *includes, "-c", source])
    library = folder / "site" / (extension.name.replace(".", "/") + target.suffix)
    if succeeded and is_stale(library, objects):
        search = [f"-L{prefix / 'libs'}"] if target.suffix == ".pyd" else []
        succeeded = make(library, [*compiler, "-O2", "-s", "-shared", *objects, *search, *target.link_flags])
    return succeeded


def run(target, prefix, folder, arguments):
    """Runs the platform's Python on a copy of the checkout, which has that platform's extensions."""
    site, packages = folder / "site", folder / "packages"
    if not packages.exists():
        needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        needed = [each.partition(";")[0] for each in needed]  # pip would judge the markers by this machine
        wheels = ["--only-binary=:all:", "--python-version", VERSION, *(f"--platform={x}" for x in target.wheel_tags)]
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--target", packages, *wheels]
        subprocess.run([*install, *needed, "pytest", "colorama", "hypothesis"], check=True)
    for name in subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], text=True).splitlines():
        if Path(name).exists() and is_stale(site / name, [name]):
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(name, site / name)
    separator = ";" if target.suffix == ".pyd" else ":"
    environment = {**os.environ, "PYTHONPATH": f"{site}{separator}{packages}", "WINEDEBUG": "-all"}
    # Wine's own C library lacks functions that NumPy needs, and that Python comes with Microsoft's.
    environment |= {"WINEPREFIX": str(folder / "wine"), "WINEDLLOVERRIDES": "ucrtbase=n,b"}
    command = [*target.emulator, prefix / target.executable, *arguments]
    return subprocess.run(command, cwd=site, env=environment).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    parser.add_argument("--only", default="", help="builds only the extensions whose names start with this")
    parser.add_argument("--pythons", type=Path, default=ROOT / "build/cross/pythons", help="keeps the Pythons here")
    parser.add_argument("--run", nargs=argparse.REMAINDER, help="the arguments of the platform's Python")
    options = parser.parse_args()
    os.chdir(ROOT)
    extensions = [x for x in run_setup("setup.py", [], "init").ext_modules if x.name.startswith(options.only)]
    status = 0
    for name in options.targets:
        target, prefix, folder = TARGETS[name], options.pythons.resolve() / name, ROOT / "build/cross" / name
        if options.run and not target.emulator:
            parser.error(f"nothing here runs {name}")
        fetch_python(name, prefix)
        failed = [each.name for each in extensions if not build(each, target, prefix, folder)]
        print(f"{name}: {len(extensions) - len(failed)} of {len(extensions)} built", *failed, sep="\n  ", flush=True)
        status |= bool(failed) or bool(options.run and run(target, prefix, folder, options.run))
    return status


if __name__ == "__main__":
    sys.exit(main())
