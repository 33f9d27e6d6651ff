"""Regenerates the PTX of the cases in launches.py. Needs nvcc and Triton, but no GPU.

python tests/recorders/corpus/generate.py [NAME ...]
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
import triton_products  # noqa: F401
import triton_training  # noqa: F401
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton_kernels import KERNELS

DIRECTORY = Path(__file__).resolve().parents[2] / "data/corpus"
EXAMPLES = DIRECTORY.parents[2] / "examples"
NVCC_OPTIONS = {
    # nvcc makes no jump tables unless asked.
    "calls": ["-lineinfo", "--jump-table-density=50"],
    "cluster_split_k": ["-arch=sm_90a"],
    "clusters": ["-arch=sm_90a"],
    "debug": ["-G"],
    "debug_mlp": ["-G"],
    "fast_math": ["--use_fast_math", "-lineinfo"],
    "fp8_block_scales": ["-arch=sm_90a"],
    "hashing": [],
    "hopper_gemm": ["-arch=sm_90a"],
    "im2col_convolution": ["-arch=sm_90a"],
    "int4_gemm": [],
    "kmeans_f64": [],
    "learning": ["-lineinfo"],
    "math_library": [],
    "pingpong_attention": ["-arch=sm_90a"],
    "quantization": [],
    "science": [],
    "sorting": [],
    "synchronization": ["-lineinfo"],
    "tensor_cores": [],
}


def from_nvcc(name):
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary).resolve()
        for source in (f"{name}.cu", "common.cuh", "hopper.cuh"):
            shutil.copy((DIRECTORY if (DIRECTORY / source).exists() else EXAMPLES) / source, directory)
        target = [] if any(each.startswith("-arch") for each in NVCC_OPTIONS[name]) else ["-arch=sm_90"]
        command = ["nvcc", "-ptx", *target, "--frandom-seed=1", *NVCC_OPTIONS[name], f"{name}.cu"]
        subprocess.run(command, cwd=directory, check=True)
        ptx = (directory / f"{name}.ptx").read_text()
    # DWARF spells the directory in bytes. A relative path of the same length keeps the offsets right.
    path = bytes(directory)
    relative = iter((b"./" * len(path))[: len(path)] * 100)
    spelled = r"\b" + r"(?:,\s*|\s*\.b8\s+)".join(map(str, path)) + r"\b"
    return re.sub(spelled, lambda found: re.sub(r"\b\d+", lambda _: str(next(relative)), found[0]), ptx)


def from_triton(name):
    function, types, options, aligned, constants = KERNELS[name]
    signature = dict(zip(function.arg_names, types + ["constexpr"] * len(constants), strict=True))
    attributes = {(function.arg_names.index(each),): [["tt.divisibility", 16]] for each in aligned}
    source = (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, constants, attributes)
    compiled = triton.compile(source, target=GPUTarget("cuda", options.pop("target", 90), 32), options=options)
    ptx = re.sub(r"\s*\.section\s+\.debug_\w+\s*\{[^}]*\}", "", compiled.asm["ptx"])
    # Nothing else in the PTX tells the recorder these sizes.
    scratch = compiled.metadata.global_scratch_size
    return (
        f"// Dynamic shared bytes: {compiled.metadata.shared}\n"
        + f"// Scratch bytes: {scratch}\n" * bool(scratch)
        + ptx
    )


def with_relative_paths(ptx):
    ptx = re.sub(r'(\.file\s+\d+\s+")[^"]*/(?:include|site-packages)/', r"\1", ptx)
    return re.sub(r'(\.file\s+\d+\s+")/[^"]*/', r"\1", ptx)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*NVCC_OPTIONS, *KERNELS]:
        output = DIRECTORY / f"{name}.ptx"
        output.write_text(with_relative_paths(from_triton(name) if name in KERNELS else from_nvcc(name)))
        target = re.search(r"\.target (\w+)", output.read_text())[1]
        with tempfile.TemporaryDirectory() as temporary:
            subprocess.run(["ptxas", f"-arch={target}", output, "-o", Path(temporary, "cubin")], check=True)
        print(f"{output.name}: {output.stat().st_size} bytes", flush=True)
