import numpy as np, ricci

module = ricci.load("examples/saxpy.ptx")
print(module.kernels)  # ['saxpy']
print(module["saxpy"])  # <ricci.Kernel saxpy(f32, .u64, .u64, .u32)>
saxpy = module.kernel("saxpy", "f32 a, const f32* x, f32* y, i32 n")

x, y = ricci.zeros(1000, "float32"), ricci.zeros(1000, "float32")
table = ricci.pack("f32*[3] tensors, i32 count", [x, y, None], 2)
print(len(bytes(table)))  # 32

saxpy[4, 256](2.0, x, y, 1000)
saxpy.over(1000)(2.0, x, y, 1000)  # enough blocks of 256 threads
saxpy.configure(4, 256, shared=0, stream=ricci.Stream())(2.0, x, y, 1000)
saxpy[4, 256].repeat(10, 2.0, x, y, 1000)  # packs once and loops in C
