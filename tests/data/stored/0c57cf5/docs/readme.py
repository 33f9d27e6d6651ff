import numpy as np, ricci

saxpy = ricci.load("examples/saxpy.ptx").kernel("saxpy", "f32 a, const f32* x, f32* y, i32 n")
x, y = ricci.array(np.ones(1000, "float32")), ricci.zeros(1000, "float32")  # or torch or CuPy arrays
saxpy[4, 256](2.0, x, y, 1000)
print(y.numpy()[:3])  # [2. 2. 2.]
try:
    saxpy[4, 256](2.0, x, y, 2**32)  # a wrong argument launches nothing
except ricci.ArgumentError as error:
    assert "argument 4 (i32 n)" in str(error)
