import numpy as np, ricci, ricci.lang

mlp = ricci.lang.load("examples/mlp.ri")
rng = np.random.default_rng(0)
shapes = {"w1": (20, 64), "b1": 64, "w2": (64, 3), "b2": 3}
p = {name: ricci.array(rng.normal(0, 0.1, shape).astype("float32")) for name, shape in shapes.items()}
x, y = ricci.array(rng.random((32, 20), "float32")), ricci.array(rng.integers(3, size=32, dtype="int32"))

state = mlp.adam_init(p)
for step in range(300):
    p, state, loss = mlp.adam_step(p, state, x, y, 0.02 * 0.995**step, donate=("p", "state"))
print(loss.numpy() < 0.1)  # True
