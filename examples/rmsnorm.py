"""A fused RMSNorm for PyTorch, JAX, CuPy and Ricci: once from CUDA C++, and once from the language.

train.py and train_jax.py use them. By itself, this file compares both with NumPy.
"""

from pathlib import Path

import numpy as np

import ricci

EPS = 1e-5
kernels = ricci.compile(Path(__file__).with_suffix(".cu"))


@ricci.tune(block=[32, 128, 512])
def rmsnorm(x, w, y, scale, *, block):
    kernels["rmsnorm"].over(32 * scale.size, block)(x, w, y, scale, scale.size, w.size, EPS)


def rmsnorm_backward(dy, scale, x, w, dx, dw):
    kernels["rmsnorm_backward"].over(32 * scale.size)(dy, scale, x, w, dx, dw, scale.size, w.size)


gradients = ricci.op(rmsnorm_backward, outputs=lambda dy, scale, x, w: [x, w], zeroed="dw")
from_cuda = ricci.op(
    rmsnorm,
    outputs=lambda x, w: [x, (x.shape[:-1], x.dtype)],
    backward=lambda dy, y, scale, x, w: gradients(dy, scale, x, w),
    saved="scale",
)

program = ricci.lang.loads(f"""
fn rmsnorm<..B, D>(x: f32[..B, D], w: f32[D]) -> f32[..B, D] {{
    x / sqrt(mean(x * x, axis = -1, keepdims = true) + {EPS}) * w
}}""")
from_language = ricci.op(program.rmsnorm)

NORMS = {"cuda": from_cuda, "language": from_language}

if __name__ == "__main__":
    x, w = np.random.default_rng(0).standard_normal((2, 5, 100), "float32"), np.linspace(1, 2, 100, dtype="float32")
    for name, norm in NORMS.items():
        y = norm(ricci.array(x), ricci.array(w)).numpy()
        np.testing.assert_allclose(y, x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * w, rtol=1e-5)
        print(f"The {name} version matches NumPy.")
