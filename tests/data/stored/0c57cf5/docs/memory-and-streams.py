import numpy as np, ricci

x = ricci.array(np.arange(6, dtype="float32")).reshape(2, 3)
x[1].fill(7)
print(x.numpy()[1])  # [7. 7. 7.]

stream = ricci.Stream()
with stream:  # makes it current, and does not close it
    start = ricci.Event().record()
    x.fill(1)
print(start.elapsed_ms(stream.record()) >= 0)  # True
