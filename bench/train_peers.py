"""The same steps in PyTorch and in JAX, with TF32 products as in Ricci, and each library's fused operations."""

from __future__ import annotations

import functools
import os
from typing import Any

from train_models import HEADS, RATE, Model, Trainer, mapped

WARM_UP = 3  # steps before a capture


def _torch_loss(name: str, p: Any, x: Any, y: Any) -> Any:
    from torch.nn import functional as nn

    if name == "mlp":
        return nn.cross_entropy(p["b2"].addmm(p["b1"].addmm(x, p["w1"]).relu(), p["w2"]), y)

    def norm(n: Any, h: Any) -> Any:
        return nn.layer_norm(h, h.shape[-1:], n["gain"], n["bias"])

    h = nn.embedding(x, p["characters"]) + p["positions"]
    for layer in p["layers"]:
        parts = (norm(layer["before_attention"], h) @ layer["qkv"]).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        h = h + nn.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2) @ layer["out"]
        h = h + nn.gelu(norm(layer["before_mlp"], h) @ layer["up"], approximate="tanh") @ layer["down"]
    return nn.cross_entropy((norm(p["last"], h) @ p["head"]).flatten(0, 1), y.flatten())


def in_torch(model: Model, captures: bool = False, compiles: bool = False) -> Trainer:
    import torch

    torch.set_float32_matmul_precision("high")
    p, leaves = mapped(lambda each: torch.tensor(each, device="cuda", requires_grad=True), model.weights), []
    mapped(leaves.append, p)
    x, y = torch.tensor(model.x, device="cuda"), torch.tensor(model.y, device="cuda").long()
    optimizer = torch.optim.Adam(leaves, RATE, fused=True, capturable=captures)
    loss_of = functools.partial(torch.compile(_torch_loss, dynamic=False) if compiles else _torch_loss, model.name)

    def step() -> Any:
        optimizer.zero_grad()
        loss = loss_of(p, x, y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    if not captures:
        return Trainer(step, torch.cuda.synchronize)
    first, graph, side = [each.detach().clone() for each in leaves], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(WARM_UP):
            step()
    with torch.cuda.graph(graph, stream=side):
        loss = step()
    for leaf, values in zip(leaves, first, strict=True):  # so that the losses can be compared
        leaf.detach().copy_(values)
        for moment in optimizer.state[leaf].values():
            moment.zero_()

    def replay(_: object = step) -> Any:  # which holds the tensors that the graph uses
        graph.replay()
        return loss

    return Trainer(replay, torch.cuda.synchronize)


def _jax_loss(name: str, spells_attention: bool, p: Any, x: Any, y: Any) -> Any:
    import jax
    import optax

    def norm(n: Any, h: Any) -> Any:
        return jax.nn.standardize(h, epsilon=1e-5) * n["gain"] + n["bias"]

    def attention(q: Any, k: Any, v: Any) -> Any:
        if not spells_attention:
            return jax.nn.dot_product_attention(q, k, v, is_causal=True)
        q, k, v = (each.swapaxes(1, 2) for each in (q, k, v))
        scores = q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5
        masked = jax.numpy.where(jax.numpy.tri(q.shape[2], dtype=bool), scores, -jax.numpy.inf)
        return (jax.nn.softmax(masked) @ v).swapaxes(1, 2)

    if name == "mlp":
        logits = jax.nn.relu(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]
    else:
        h = p["characters"][x] + p["positions"]
        for layer in p["layers"]:
            parts = (norm(layer["before_attention"], h) @ layer["qkv"]).reshape(*x.shape, 3, HEADS, -1)
            heads = attention(*(parts[:, :, n] for n in range(3)))
            h = h + heads.reshape(h.shape) @ layer["out"]
            h = h + jax.nn.gelu(norm(layer["before_mlp"], h) @ layer["up"]) @ layer["down"]
        logits = norm(p["last"], h) @ p["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def in_jax(model: Model, spells_attention: bool = False) -> Trainer:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    import optax

    optimizer = optax.adam(RATE)
    p, x, y = jax.device_put((model.weights, model.x, model.y))
    state = optimizer.init(p)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(p: Any, state: Any, x: Any, y: Any) -> Any:
        loss, gradient = jax.value_and_grad(functools.partial(_jax_loss, model.name, spells_attention))(p, x, y)
        changes, state = optimizer.update(gradient, state)
        return optax.apply_updates(p, changes), state, loss

    latest = [state]

    def step() -> Any:
        nonlocal p, state
        p, state, latest[0] = update(p, state, x, y)
        return latest[0]

    return Trainer(step, lambda: jax.block_until_ready(latest[0]))
