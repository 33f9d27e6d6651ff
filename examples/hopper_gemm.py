"""A matrix product for Hopper, with three tensor maps and a cluster launch. Without a GPU it runs on the CPU."""

from pathlib import Path

import numpy as np

import ricci

SOURCE = Path(__file__).with_name("hopper_gemm.cu")
SHARED_BYTES = 129 * 1024  # room for the kernel's `Shared`


def gemm(kernel, a, b, c):
    """c = a @ b.T for float16 arrays, whose rows must be multiples of 16 bytes. The maps cut off tiles at the edges."""
    (m, k), (n, _) = a.shape, b.shape
    maps = (
        ricci.TensorMap(a, box=(128, 64), swizzle=128),
        ricci.TensorMap(b, box=(64, 64), swizzle=128),
        ricci.TensorMap(c, box=(64, 128)),
    )
    grid = (2 * -(-m // 256), -(-n // 128))
    kernel.configure(grid, 384, shared=SHARED_BYTES, cluster=2)(*maps, k)


def main():
    kernel = ricci.compile(SOURCE, arch="sm_90a")["hopper_gemm"]
    a, b = (np.random.default_rng(rows).normal(size=(rows, 328)).astype("float16") for rows in (300, 200))
    c = ricci.empty((300, 200), "float16")
    gemm(kernel, ricci.array(a), ricci.array(b), c)
    np.testing.assert_allclose(c.numpy(), a.astype("float64") @ b.astype("float64").T, rtol=1e-3, atol=1e-3)
    print(f"A 300 x 200 x 328 product on {c.device} matches NumPy.")


if __name__ == "__main__":
    main()
