import ricci

saxpy = ricci.load("examples/saxpy.ptx").kernel("saxpy", "f32 a, const f32* x, f32* y, i32 n")
x, y = ricci.zeros(1000, "float32"), ricci.zeros(1000, "float32")

with ricci.profile() as p:
    saxpy[4, 256].repeat(10, 2.0, x, y, 1000)
print(p.count("saxpy"), p.dropped)  # 10 0
print(p.kernels[0].grid)  # (4, 1, 1)

timing = ricci.benchmark(lambda: saxpy[4, 256](2.0, x, y, 1000), rounds=20)
print(timing.rounds, timing.q1_us <= timing.median_us <= timing.q3_us)  # 20 True
