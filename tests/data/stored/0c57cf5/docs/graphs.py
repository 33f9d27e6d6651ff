import numpy as np, ricci

saxpy = ricci.load("examples/saxpy.ptx").kernel("saxpy", "f32 a, const f32* x, f32* y, i32 n")
x, y = ricci.array(np.ones(1000, "float32")), ricci.zeros(1000, "float32")
saxpy.configure(4, 256, replay=True)(1.0, x, y, 1000)

for step in range(3):
    with ricci.Batch() as batch:  # submits at the end, or discards after an exception
        batch.add(saxpy[4, 256], step, x, y, 1000)
        batch.add(saxpy[4, 256], 1.0, y, y, 1000)

batch.add(saxpy[4, 256], 100.0, x, y, 1000)
graph = batch.graph()
graph.launch()
graph.replace(x, ricci.zeros(1000, "float32").fill(2))
graph.launch()
print(y.numpy()[0])  # 316.0
