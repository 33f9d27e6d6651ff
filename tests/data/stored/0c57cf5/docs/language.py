import numpy as np, ricci.lang

tour = ricci.lang.load("tour.ri")
params = {"w": np.zeros((4, 3), "float32"), "b": np.zeros(3, "float32")}
x, y = np.eye(4, dtype="float32"), np.array([0, 1, 2, 0], "int32")
for _ in range(100):
    params, loss = tour.step(params, x, y)
print(loss.shape, loss.numpy() < 0.05)  # () True

print(tour.powers(2.0, dims={"N": 4}).numpy())  # [1. 2. 4. 8.]
print(tour.heads(x, dims={"H": 4}).shape, tour.two_heads(x).shape)  # (4, 4, 1) (2, 4, 2)
print(tour.clip({"a": 30.0, "b": [40.0]}, 5.0)["a"].numpy(), tour.curvature(0.0).numpy())  # 3.0 -1.0
