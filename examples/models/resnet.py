"""Trains the ResNet-18 in resnet.ri on scikit-learn's digits (UCI's optical digits, by E. Alpaydin and C. Kaynak)."""

import argparse
from pathlib import Path

import numpy as np

import ricci.lang

resnet = ricci.lang.load(Path(__file__).with_name("resnet.ri"))


def initial(rng, width, classes):
    def unit(outputs, size, inputs):
        w = rng.normal(0, (2 / (size * size * inputs)) ** 0.5, (outputs, size, size, inputs)).astype("float32")
        return {"w": w, "gain": np.ones(outputs, "float32"), "bias": np.zeros(outputs, "float32")}

    def block(c):
        return {"a": unit(c, 3, c), "b": unit(c, 3, c)}

    def stage(c):
        return {"a": unit(2 * c, 3, c), "b": unit(2 * c, 3, 2 * c), "skip": unit(2 * c, 1, c), "then": block(2 * c)}

    return {
        "stem": unit(width, 7, 3),
        "first": [block(width), block(width)],
        "stages": (stage(width), stage(2 * width), stage(4 * width)),
        "w": rng.normal(0, 0.01, (8 * width, classes)).astype("float32"),
        "b": np.zeros(classes, "float32"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--width", type=int, default=64, help="the channels of the first stage")
    options = parser.parse_args()
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise SystemExit("This example needs scikit-learn for its data: pip install scikit-learn") from None
    rng, digits = np.random.default_rng(0), load_digits()
    images = np.kron(digits.images[..., None] / 16, np.ones((4, 4, 3))).astype("float32")  # 32 by 32, in colour
    p = initial(rng, options.width, 10)
    velocity, running = resnet.start(p)
    for step in range(1, options.steps + 1):
        batch = rng.integers(len(images), size=32)
        p, velocity, running, loss = resnet.step(
            p, velocity, running, images[batch], digits.target[batch], 0.01, donate=("p", "velocity", "running")
        )
        if step in (1, options.steps) or step % 20 == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    main()
