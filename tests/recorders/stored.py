"""Writes pickles and .npz files, as users store them, into a folder: `python stored.py FOLDER`.

Run it once for each release that changes a stored format. Never write an existing folder again.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))
os.environ["RICCI_DEVICE"] = "cpu"

from interop.test_triton_recorded import compiled  # noqa: E402
from support.echo import echo_ptx  # noqa: E402

import ricci  # noqa: E402

CUDA = """
__device__ int total = 5;
template <int STEP> __global__ void add() { atomicAdd(&total, STEP); }
template <typename T> __global__ void twice(const T* x, T* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }
"""
PROGRAM = """struct Layer<D> { w: f32[D, D], b: bf16[D] }
fn make(scale: f32) -> ([Layer<2>; 2], i32[3]) {
    (for i in 0..2 { Layer { w: zeros([2, 2]) + scale * (i + 1), b: zeros(bf16[2]) + 0.5 } }, iota(3))
}
fn total<D>(layers: [Layer<D>; 2], ids: i32[3]) -> f32 { sum(layers) + f32(sum(ids)) }
"""


def objects():
    saxpy = ricci.load((HERE.parents[1] / "examples/saxpy.ptx").read_text())
    yield "module", saxpy
    yield "kernel", saxpy.kernel("saxpy", "f32 a, const f32* x, f32* y, i32 n")
    yield "undeclared_kernel", saxpy["saxpy"]
    module = ricci.compile(CUDA)
    yield "compiled", (module, module["add<1>"], module["twice<float>"])
    yield "triton_kernel", ricci.from_triton(compiled("scale"))
    tile = ricci.load(echo_ptx(["u64", "u32", "u32", "f32"], "echo_Kt1_A1f32_Sf32"))
    yield "cutile_kernel", (tile, tile.kernel("echo", "array<f32, 1> x, f32 a", convention="cutile_python_v1"))
    x = ricci.array(np.ones(4, "float32"))
    with ricci.MetricRing() as ring, ricci.profile() as profile:
        saxpy["saxpy"][1, 4](2.0, x, x, 4)
        ring.record("loss", x, step=7)
    errors = [ricci.CudaError("a", 700, "CUDA_ERROR_ILLEGAL_ADDRESS"), ricci.PtxError("b", log="c")]
    errors += [ricci.CompileError("d", "e"), ricci.ArgumentError("f"), ricci.DriverNotFound("g")]
    yield "results", (ricci.device(), ring.drain(), profile.kernels, errors)


folder = Path(sys.argv[1]).resolve()
folder.mkdir()
os.chdir("/")  # NVRTC writes the working directory into its PTX
for name, value in objects():
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))
(folder / "program.ri").write_text(PROGRAM)
subprocess.run(
    [sys.executable, "-m", "ricci", "run", "program.ri", "make", "3", "-o", "made.npz"], cwd=folder, check=True
)
