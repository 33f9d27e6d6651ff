"""Trains a small JAX model on scikit-learn's digits, with a Ricci operator inside `jit` and `grad`.

It needs jax, scikit-learn and the nvrtc extra, and runs with or without a GPU:

    python examples/train_jax.py
    python examples/train_jax.py --norm language
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
from rmsnorm import EPS, NORMS
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

BATCH, LEARNING_RATE = 128, 0.2
jax.config.update("jax_default_matmul_precision", "highest")  # so that the two runs can be compared closely


def built_in_norm(x, w):
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + EPS) * w


def predict(norm, weights, x):
    return jax.nn.silu(norm(x @ weights["hidden"], weights["norm"])) @ weights["out"]


def train(norm, x, y, steps):
    random = np.random.default_rng(0)
    hidden, out = (random.standard_normal((64, width), "float32") / 8 for width in (64, 10))
    weights, losses = {"hidden": hidden, "norm": jnp.ones(64), "out": out}, []

    def loss_of(weights, x, y):
        return -jax.nn.log_softmax(predict(norm, weights, x))[jnp.arange(len(y)), y].mean()

    @jax.jit
    def step(weights, x, y):
        loss, gradients = jax.value_and_grad(loss_of)(weights, x, y)
        return jax.tree.map(lambda weight, gradient: weight - LEARNING_RATE * gradient, weights, gradients), loss

    for _ in range(steps):
        chosen = random.permutation(len(x))[:BATCH]
        weights, loss = step(weights, x[chosen], y[chosen])
        losses.append(loss)
    return weights, np.array(losses)


def main():
    parser = argparse.ArgumentParser(description="Trains a small JAX model on digits, with a Ricci operator.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--norm", choices=NORMS, default="cuda", help="where the fused RMSNorm comes from")
    options = parser.parse_args()
    norm, steps = NORMS[options.norm], max(options.steps, 1)
    images, digits = load_digits(return_X_y=True)
    split = train_test_split(images.astype("float32") / 16, digits, test_size=0.2, random_state=0, stratify=digits)
    x, test_x, y, test_y = split

    weights, losses = train(norm, x, y, steps)
    for step in range(50, steps + 1, 50):
        print(f"step {step:4}  loss {losses[step - 1]:.4f}")
    accuracy = (predict(norm, weights, test_x).argmax(1) == test_y).mean()
    gap = np.abs(losses - train(built_in_norm, x, y, steps)[1]).max()
    print(f"Test accuracy {accuracy:.1%}. The loss stayed within {gap:.1e} of a pure JAX run's.")
    return 0 if gap < 1e-3 else "The two runs differ."


if __name__ == "__main__":
    sys.exit(main())
