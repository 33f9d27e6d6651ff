"""Builds the compiled core. Everything else is declared in pyproject.toml."""

import os
import re
import runpy
import sys
import sysconfig
from enum import IntEnum
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup


def cuda_include_directory():
    wheels = [Path(entry, "nvidia", package, "include") for entry in sys.path for package in ("cu13", "cuda_runtime")]
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda", "/opt/cuda", "/usr"]
    for directory in wheels + [Path(root, "include") for root in roots if root]:
        if (directory / "cuda.h").is_file() and (directory / "cudaTypedefs.h").is_file():
            return str(directory)
    if sys.platform == "darwin":
        sys.exit(
            "Ricci needs cuda.h to build, which NVIDIA packages only for other systems. Run\n"
            "  pip install --platform manylinux2014_x86_64 --no-deps --target /tmp/cuda 'nvidia-cuda-runtime<14'\n"
            "and build again with CUDA_HOME=/tmp/cuda/nvidia/cu13."
        )
    sys.exit(
        "Ricci needs cuda.h to build. Run `pip install nvidia-cuda-runtime`, "
        "or point CUDA_HOME at a CUDA toolkit (12.5 or newer)."
    )


FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

if sys.platform == "win32":
    # /we4113 and /we4133: a mismatch with NVIDIA's prototypes must stop the build.
    FLAGS = ["/std:c11", "/experimental:c11atomics", "/we4113", "/we4133"]
    MORE_FLAGS = {"_engine": ["/fp:precise"]}  # which fuses no multiply with an add
else:
    # A mismatch with NVIDIA's prototypes must stop the build.
    FLAGS = ["-O2", "-g0", "-Werror=incompatible-pointer-types", *(["-fno-plt"] if sys.platform == "linux" else [])]
    MORE_FLAGS = {
        "_engine": [
            # Results must not depend on whether the compiler fuses a multiply with an add.
            *("-O3", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno", "-pthread"),
            # Direct calls between its files, and a speed that depends less on where the linker puts a loop.
            *("-fvisibility=hidden", "-falign-loops=32"),
        ],
        # The C library clears and copies a map several times faster than the compiler's `rep` instructions.
        "tensor_map": ["-fno-builtin-memset", "-fno-builtin-memcpy"],
    }
ENGINE = Path("ricci/reference/engine")
GENERATED = Path("build/generated")


def write_engine_enums():
    """Writes enums.h from the engine's enums.py, so that Python and C cannot disagree."""
    lines = ["/* Generated from ricci/reference/engine/enums.py. */"]
    for name, value in runpy.run_path(str(ENGINE / "enums.py")).items():
        if isinstance(value, int):
            lines.append(f"enum {{ {name} = {value} }};")
        elif isinstance(value, type) and IntEnum in value.__bases__:
            prefix = re.sub(r"\B(?=[A-Z])", "_", name).upper()
            members = ", ".join(f"{prefix}_{each.name} = {each.value}" for each in value)
            lines += [f"typedef enum {{ {members} }} {name};", f"enum {{ {prefix}_COUNT = {len(value)} }};"]
    header, text = GENERATED / "enums.h", "\n".join(lines) + "\n"
    if not header.exists() or header.read_text() != text:  # an unchanged header must not cause a rebuild
        GENERATED.mkdir(parents=True, exist_ok=True)
        header.write_text(text)
    return header


def extension(source):
    is_engine = source.stem == "_engine"
    headers = [*ENGINE.glob("*.h"), write_engine_enums()] if is_engine else []
    headers += [Path("ricci/_driver_api.h"), Path("ricci/_base/threads.h")]
    return Extension(
        ".".join(source.with_suffix("").parts),
        [each.as_posix() for each in (source, *(sorted(ENGINE.glob("*.c")) if is_engine else ()))],
        include_dirs=["ricci", GENERATED.as_posix(), cuda_include_directory()],
        depends=[each.as_posix() for each in headers],
        extra_compile_args=FLAGS + MORE_FLAGS.get(source.stem, []),
        libraries=["m", "pthread"] if is_engine and sys.platform != "win32" else [],
    )


# The engine takes longest, so it starts first, and the other cores are not left idle at the end.
SOURCES = sorted(Path("ricci").rglob("*.pyx"), key=lambda source: (source.stem != "_engine", source))

if FREE_THREADED:
    if sys.version_info < (3, 14):
        sys.exit("Without the GIL, Ricci needs Python 3.14 or newer. Use that, or a usual build of this Python.")
    runpy.run_path("build_support/core_lock.py")["install"]()

setup(
    ext_modules=cythonize(
        [extension(source) for source in SOURCES],
        # Only forked workers have this file's state, and Python forks them only here.
        nthreads=os.cpu_count() if sys.platform == "linux" and sys.version_info < (3, 14) else 0,
        build_dir="build/cython/free-threaded" if FREE_THREADED else "build/cython",
        compiler_directives={
            "language_level": 3,
            "auto_pickle": False,
            "annotation_typing": False,
            **({"freethreading_compatible": True} if FREE_THREADED else {}),
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
