"""The examples' training steps, written in NumPy with their gradients worked out by hand."""

from __future__ import annotations

from typing import Any

import numpy as np

Tree = Any
GELU_SCALE, GELU_CUBIC = (2 / np.pi) ** 0.5, 0.044715


def cross_entropy(logits: Any, labels: Any) -> tuple[Any, Any]:
    """The loss, and its gradient."""
    rows, shifted = np.arange(len(labels)), logits - logits.max(1, keepdims=True)
    chances = np.exp(shifted)
    totals = chances.sum(1, keepdims=True)
    loss = (np.log(totals[:, 0]) - shifted[rows, labels]).mean()
    chances /= totals
    chances[rows, labels] -= 1
    return loss, chances / len(labels)


def mlp_step(p: Tree, x: Any, y: Any, lr: float) -> tuple[Tree, Any]:
    h = np.maximum(x @ p["w1"] + p["b1"], 0)
    loss, d_logits = cross_entropy(h @ p["w2"] + p["b2"], y)
    d_h = (d_logits @ p["w2"].T) * (h > 0)
    g = {"w1": x.T @ d_h, "b1": d_h.sum(0), "w2": h.T @ d_logits, "b2": d_logits.sum(0)}
    return {name: p[name] - lr * g[name] for name in p}, loss


def norm(p: Tree, x: Any) -> tuple[Any, Any]:
    """The result, and a function from its gradient to those of `p` and `x`. The next two are alike."""
    centred = x - x.mean(1, keepdims=True)
    scale = 1 / np.sqrt((centred * centred).mean(1, keepdims=True) + 1e-5)
    unit = centred * scale

    def back(d: Any) -> tuple[Tree, Any]:
        d_unit = d * p["gain"]
        d_x = (d_unit - d_unit.mean(1, keepdims=True) - unit * (d_unit * unit).mean(1, keepdims=True)) * scale
        return {"gain": (d * unit).sum(0), "bias": d.sum(0)}, d_x

    return unit * p["gain"] + p["bias"], back


def gelu(x: Any) -> tuple[Any, Any]:
    square = x * x
    t = np.tanh(x * (GELU_SCALE + GELU_SCALE * GELU_CUBIC * square))
    half = 0.5 + 0.5 * t
    return (
        x * half,
        lambda d: d * (half + x * (1 - t * t) * (0.5 * GELU_SCALE + 1.5 * GELU_SCALE * GELU_CUBIC * square)),
    )


def attention(qkv: Any, batch: int, heads: int) -> tuple[Any, Any]:
    rows, width = len(qkv), qkv.shape[1] // 3
    q, k, v = qkv.reshape(batch, rows // batch, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    scale = (width // heads) ** -0.5
    scores = (q * scale) @ k.swapaxes(2, 3) + np.triu(np.full((rows // batch,) * 2, -np.inf, "float32"), 1)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    weights /= weights.sum(3, keepdims=True)

    def back(d: Any) -> Any:
        d = d.reshape(batch, rows // batch, heads, -1).swapaxes(1, 2)
        d_weights = d @ v.swapaxes(2, 3)
        d_scores = weights * (d_weights - (d_weights * weights).sum(3, keepdims=True))
        parts = d_scores @ k * scale, d_scores.swapaxes(2, 3) @ q * scale, weights.swapaxes(2, 3) @ d
        return np.stack(parts).transpose(1, 3, 0, 2, 4).reshape(rows, -1)

    return (weights @ v).swapaxes(1, 2).reshape(rows, width), back


def layer(p: Tree, x: Any, batch: int, heads: int) -> tuple[Any, Any]:
    first, back_first = norm(p["before_attention"], x)
    mixed, back_attention = attention(first @ p["qkv"], batch, heads)
    x = x + mixed @ p["out"]
    second, back_second = norm(p["before_mlp"], x)
    hidden, back_gelu = gelu(second @ p["up"])

    def back(d: Any) -> tuple[Tree, Any]:
        g, d_up = {"down": hidden.T @ d}, back_gelu(d @ p["down"].T)
        g["up"], (g["before_mlp"], d_x) = second.T @ d_up, back_second(d_up @ p["up"].T)
        d = d + d_x
        g["out"], d_qkv = mixed.T @ d, back_attention(d @ p["out"].T)
        g["qkv"], (g["before_attention"], d_x) = first.T @ d_qkv, back_first(d_qkv @ p["qkv"].T)
        return g, d + d_x

    return x + hidden @ p["down"], back


def each(function: Any, *trees: Tree) -> Tree:
    if isinstance(trees[0], dict):
        return {name: each(function, *(tree[name] for tree in trees)) for name in trees[0]}
    if isinstance(trees[0], list):
        return [each(function, *parts) for parts in zip(*trees, strict=True)]
    return function(*trees)


def gpt_step(p: Tree, state: Tree, text: Any, following: Any, lr: float, heads: int) -> tuple[Tree, Tree, Any]:
    x, backs = (p["characters"][text] + p["positions"]).reshape(text.size, -1), []
    for weights in p["layers"]:
        x, back = layer(weights, x, len(text), heads)
        backs.append(back)
    last, back_last = norm(p["last"], x)
    loss, d = cross_entropy(last @ p["head"], following.ravel())
    g = {"head": last.T @ d, "layers": [], "characters": np.zeros_like(p["characters"])}
    g["last"], d = back_last(d @ p["head"].T)
    while backs:
        of_layer, d = backs.pop()(d)
        g["layers"].insert(0, of_layer)
    g["positions"] = d.reshape(*text.shape, -1).sum(0)
    places = text.reshape(-1, 1) * d.shape[1] + np.arange(d.shape[1])
    np.add.at(g["characters"].ravel(), places.ravel(), d.ravel())  # many times faster than by rows

    step = state["step"] + 1
    m = each(lambda m, g: 0.9 * m + 0.1 * g, state["m"], g)
    v = each(lambda v, g: 0.999 * v + 0.001 * (g * g), state["v"], g)
    correction = (1 - 0.999**step) ** 0.5
    rate = lr * correction / (1 - 0.9**step)
    return (
        each(lambda p, m, v: p - rate * m / (np.sqrt(v) + 1e-8 * correction), p, m, v),
        {"m": m, "v": v, "step": step},
        loss,
    )
