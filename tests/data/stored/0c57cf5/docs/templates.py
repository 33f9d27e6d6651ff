import numpy as np, ricci
from ricci import templates

x, y = ricci.array(np.arange(4, dtype="float32")), ricci.empty(4, "float32")
templates.fill("float32")(1.0, y)
templates.axpy("float32")(2.0, x, y)
print(y.numpy())  # [1. 3. 5. 7.]

total = ricci.empty(1, "float32")
templates.sum("float32")(y, total)
print(total.numpy())  # [16.]

launcher, *args = templates.vector_add().bind(x, y, y)
launcher(*args)
templates.vector_add().over(4)(x, y, y, 4)
print(y.numpy())  # [ 1.  5.  9. 13.]

param, mean, square = (ricci.zeros(4, "float32") for _ in range(3))
templates.adam()(param, y, mean, square, 1, lr=0.5)
print(param.numpy().round(3))  # [-0.5 -0.5 -0.5 -0.5]

matrix, turned = ricci.array(np.arange(32, dtype="int32").reshape(4, 8)), ricci.empty((8, 4), "int32")
if ricci.device().compute_capability >= (9, 0):
    templates.tma_transpose("int32")(matrix, turned)
    assert (turned.numpy() == matrix.numpy().T).all()

ring, offset = ricci.pinned(4, "uint64"), ricci.pinned(1, "uint64").fill(3)
templates.ring_append()(ring, offset, 4, 9, ricci.array(np.array([1, 2], "uint64")), 2)
print(ring.numpy(), offset.numpy())  # [1 2 0 9] [2]
