"""The two models of bench/train.py: their weights and data, and their steps in Ricci."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from common import ROOT

import ricci
import ricci.lang

RATE, HEADS = 1e-4, 4  # a higher rate makes losses spike on one batch, and then no two libraries agree
BATCHES = {"mlp": 128, "gpt": 16}


class Model(NamedTuple):
    name: str
    weights: Any
    x: Any
    y: Any


class Trainer(NamedTuple):
    step: Callable[[], Any]  # queues one step, and gives its loss as an array on the GPU
    wait: Callable[[], object]


def model(name: str, scale: int = 1) -> Model:
    """With `scale` times the usual batch."""
    rng, initial = np.random.default_rng(0), runpy.run_path(str(ROOT / f"examples/{name}.py"))["initial"]
    batch = BATCHES[name] * scale
    if name == "mlp":
        data = rng.normal(size=(batch, 784)).astype("float32"), rng.integers(10, size=batch, dtype="int32")
        return Model(name, initial(rng, 784, 256, 10), *data)
    return Model(name, initial(rng, 256, 128, 4, 128), *rng.integers(256, size=(2, batch, 128), dtype="int32"))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: mapped(function, part) for name, part in tree.items()}
    return [mapped(function, part) for part in tree] if isinstance(tree, list) else function(tree)


def in_ricci(model: Model, donates: bool = False) -> Trainer:
    """The first step also reads and checks the program."""
    p, x, y = mapped(ricci.array, model.weights), ricci.array(model.x), ricci.array(model.y)
    m, v = (mapped(lambda each: ricci.zeros(each.shape, each.dtype), p) for _ in range(2))
    state, function = {"m": m, "v": v, "step": ricci.zeros((), "int32")}, None
    options: dict[str, Any] = {"dims": {"H": HEADS}} if model.name == "gpt" else {}
    options |= {"donate": ("p", "state")} if donates else {}

    def step() -> Any:
        nonlocal p, state, function
        if function is None:
            module = ricci.lang.load(ROOT / f"examples/{model.name}.ri")
            function = module.step if model.name == "gpt" else module.adam_step
        p, state, loss = function(p, state, x, y, RATE, **options)
        return loss

    return Trainer(step, ricci.synchronize)
