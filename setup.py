"""Builds the compiled core. Everything else is declared in pyproject.toml."""

import os
import re
import runpy
import sys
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
    sys.exit(
        "Ricci needs cuda.h to build. Run `pip install nvidia-cuda-runtime`, "
        "or point CUDA_HOME at a CUDA toolkit (12.5 or newer)."
    )


# A mismatch with NVIDIA's prototypes must stop the build.
FLAGS = [] if sys.platform == "win32" else ["-O2", "-g0", "-fno-plt", "-Werror=incompatible-pointer-types"]

MORE_FLAGS = {
    "_engine": [
        # Results must not depend on whether the compiler fuses a multiply with an add.
        *("-O3", "-ffp-contract=off", "-frounding-math", "-fno-math-errno"),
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
    headers = [*ENGINE.glob("*.h"), write_engine_enums()] if is_engine else Path("ricci").glob("*.h")
    return Extension(
        ".".join(source.with_suffix("").parts),
        [each.as_posix() for each in (source, *(sorted(ENGINE.glob("*.c")) if is_engine else ()))],
        include_dirs=["ricci", GENERATED.as_posix(), cuda_include_directory()],
        depends=[each.as_posix() for each in headers],
        extra_compile_args=FLAGS + MORE_FLAGS.get(source.stem, []) if FLAGS else [],
        libraries=["m"] if is_engine and sys.platform != "win32" else [],
    )


# The engine takes longest, so it starts first, and the other cores are not left idle at the end.
SOURCES = sorted(Path("ricci").rglob("*.pyx"), key=lambda source: (source.stem != "_engine", source))

setup(
    ext_modules=cythonize(
        [extension(source) for source in SOURCES],
        nthreads=os.cpu_count() if sys.platform == "linux" and sys.version_info < (3, 14) else 0,
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "auto_pickle": False, "annotation_typing": False},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
