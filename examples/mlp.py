"""Trains mlp.ri on scikit-learn's handwritten digits (UCI's optical digits, by E. Alpaydin and C. Kaynak)."""

from pathlib import Path

import numpy as np

import ricci.lang

mlp = ricci.lang.load(Path(__file__).with_name("mlp.ri"))


def initial(rng, inputs, hidden, classes):
    def weights(rows, columns):
        return rng.normal(0, (2 / rows) ** 0.5, (rows, columns)).astype("float32")

    b1, b2 = np.zeros(hidden, "float32"), np.zeros(classes, "float32")
    return {"w1": weights(inputs, hidden), "b1": b1, "w2": weights(hidden, classes), "b2": b2}


def main():
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise SystemExit("This example needs scikit-learn for its data: pip install scikit-learn") from None
    rng, digits = np.random.default_rng(0), load_digits()
    x, y = digits.data.astype("float32") / 16, digits.target.astype("int32")
    test, train = np.split(rng.permutation(len(x)), [len(x) // 5])
    params = initial(rng, 64, 256, 10)
    for epoch in range(1, 31):
        for batch in np.array_split(rng.permutation(train), len(train) // 32):
            params, loss = mlp.step(params, x[batch], y[batch], 0.2)
        if epoch % 5 == 0:
            accuracy = mlp.accuracy(params, x[test], y[test]).numpy()
            print(f"epoch {epoch}: loss {loss.numpy():.4f}, test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
