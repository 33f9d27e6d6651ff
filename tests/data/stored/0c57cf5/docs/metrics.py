import numpy as np, ricci

loss = ricci.zeros((), "float32")  # or a torch or CuPy array
with ricci.MetricRing() as ring:
    for step in range(3):
        loss.fill(2.0**-step)
        ring.record("loss", loss, step)
print([(record.step, float(record.values)) for record in ring.drain()])  # [(0, 1.0), (1, 0.5), (2, 0.25)]

ring, batch = ricci.MetricRing(), ricci.Batch()
ring.record("counts", ricci.array(np.arange(3)), batch=batch)
graph = batch.graph()
graph.launch()
graph.launch()
print([record.values.tolist() for record in ring.drain(wait=True)])  # [[0, 1, 2], [0, 1, 2]]
