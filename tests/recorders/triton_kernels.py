"""Triton kernels for the tests. Run it to write triton.json.xz, which needs Triton (3.6 was used) and no GPU."""

import json
import lzma
import os
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def scale(x, x_stride, out, out_stride, bias, a, negate, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = a * tl.load(x + at * x_stride, at < n)
    if bias is not None:
        values += tl.load(bias + at, at < n)
    tl.store(out + at * out_stride, tl.where(negate, -values, values), at < n)


@triton.jit
def row_sums(source, out, BLOCK: tl.constexpr):
    x, strides = source
    row = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(out + row, tl.sum(tl.load(x + row * strides[0] + tl.arange(0, BLOCK) * strides[1])))


@triton.jit
def read_tiles(source, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0) * ROWS
    at = (row + tl.arange(0, ROWS))[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + at, source.load([row, 0]))


@triton.jit
def read_tiles_with_scratch(x, out, rows, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    read_tiles(tl.make_tensor_descriptor(x, [rows, COLUMNS], [COLUMNS, 1], [ROWS, COLUMNS]), out, ROWS, COLUMNS)


@triton.jit
def add_one(x):
    return x + 1


@triton.jit
def add_two(x):
    return x + 2


@triton.jit
def apply(out, how):
    tl.store(out, how[0](tl.full([], 0.1, how[1])))


def record(function, types, constants, multiples_of_16, arch=90, **options):
    """What `from_triton` reads of a compiled kernel."""
    attrs = {(function.arg_names.index(name),): [["tt.divisibility", 16]] for name in multiples_of_16}
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), constants, attrs)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    return {
        "params": [(param.name, param.is_constexpr) for param in function.params],
        "source": repr({"signature": source.signature, "constants": source.constants, "attrs": source.attrs}),
        "metadata": {key: value for key, value in compiled.metadata._asdict().items() if key.startswith(METADATA)},
        "ptx": compiled.asm["ptx"],
        "cubin": compiled.asm["cubin"].hex(),
    }


METADATA = ("name", "num_", "shared", "launch_", "global_scratch", "profile_scratch", "tensordesc", "cluster")

if __name__ == "__main__":
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"
    fixed, tile = "constexpr", {"ROWS": 8, "COLUMNS": 32}
    scaling = (
        scale,
        ["*fp32", "i32", "*fp32", fixed, fixed, "fp32", "u1", "i32", fixed],
        {"out_stride": 1, "bias": None, "BLOCK": 128},
        ["out", "n"],
    )
    tiling = (read_tiles, ["tensordesc<fp32[8, 32]>", "*fp32", fixed, fixed], tile, ["out"])
    kernels = {
        "scale": record(*scaling),
        "scale_in_clusters": record(*scaling, num_ctas=2, num_warps=2),
        "scale_with_flags": record(*scaling, launch_pdl=True, launch_cooperative_grid=True),
        "row_sums": record(row_sums, [("*fp32", ("i32", fixed)), "*fp32", fixed], {(0, 1, 1): 1, "BLOCK": 128}, []),
        "tiles": record(*tiling),
        "tiles_sm80": record(*tiling, arch=80),
        "scratch": record(read_tiles_with_scratch, ["*fp32", "*fp32", "i32", fixed, fixed], tile, ["x", "out"]),
    }
    (Path(__file__).parents[1] / "data/foreign/triton.json.xz").write_bytes(lzma.compress(json.dumps(kernels).encode()))
