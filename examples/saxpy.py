"""Loads a PTX file, launches its kernel, and shows what a wrong argument gets."""

from pathlib import Path

import numpy as np

import ricci

module = ricci.load(Path(__file__).with_name("saxpy.ptx"))
saxpy = module.kernel("saxpy", "f32 a, const f32* x, f32* y, i32 n")

x, y = ricci.array(np.arange(1000, dtype="float32")), ricci.zeros(1000, "float32").fill(1)
saxpy[4, 256](2.0, x, y, 1000)
np.testing.assert_array_equal(y.numpy(), 2 * np.arange(1000) + 1)
print(f"saxpy on {y.device}: {y.numpy()[:5]} ...")

try:
    saxpy[4, 256](2.0, ricci.zeros(1000, "float64"), y, 1000)
except ricci.ArgumentError as error:
    print(f"A wrong argument is refused: {error}")
