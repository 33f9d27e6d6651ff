"""The models of examples/models, each as a step in Ricci and a step in PyTorch from the same weights.

A step takes its number, which chooses its batch, and gives the loss.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as nn

import ricci

EXAMPLES = Path(__file__).parents[1] / "examples/models"
BATCHES = 16  # which are on the device before the first step, and are then repeated


class Pair(NamedTuple):
    ours: Callable[[int], Any]
    theirs: Callable[[int], Any]


def example(name: str) -> Any:
    sys.path.insert(0, str(EXAMPLES))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(EXAMPLES))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: mapped(function, part) for name, part in tree.items()}
    return [mapped(function, part) for part in tree] if isinstance(tree, list | tuple) else function(tree)


def tensor(array: Any) -> Any:
    return torch.tensor(array, device="cpu" if ricci.device().is_reference else "cuda")


def parameters(weights: Any) -> tuple[Any, list[Any]]:
    tree, leaves = mapped(lambda array: tensor(array).requires_grad_(), weights), list[Any]()
    mapped(leaves.append, tree)
    return tree, leaves


def pair(
    function: Any,
    state: list[Any],
    donate: tuple[str, ...],
    batches: list[Any],
    loss_of: Any,
    optimizer: Any,
    *rest: Any,
) -> Pair:
    """Ricci's step is `function(*state, *batch, *rest)`, and gives the parts of the state that `donate` names."""
    state = mapped(ricci.array, state)

    def ours(step: int) -> Any:
        *state[: len(donate)], loss = function(*state, *batches[step % BATCHES], *rest, donate=donate)
        return loss

    def theirs(step: int) -> Any:
        optimizer.zero_grad()
        (loss := loss_of(*batches[step % BATCHES])).backward()
        optimizer.step()
        return loss.detach()

    return Pair(ours, theirs)


def texts(rows: int, length: int) -> list[Any]:
    return [[tensor(example("text").batch(step, rows, length))] for step in range(BATCHES)]


def lstm(width: int, rows: int, length: int) -> Pair:
    module = example("lstm")
    p, leaves = parameters(weights := module.initial(np.random.default_rng(0), width))

    def loss_of(text: Any) -> Any:
        layer = [p["input"].T.contiguous(), p["hidden"].T.contiguous(), p["bias"], 0 * p["bias"]]
        zeros = [p["bias"].new_zeros(1, rows, width)] * 2
        hs, _, _ = torch.lstm(nn.embedding(text[:, :-1], p["embedding"]), zeros, layer, True, 1, 0.0, True, False, True)
        return nn.cross_entropy((hs @ p["head"]).flatten(0, 1), text[:, 1:].flatten())

    state = [weights, module.lstm.adam_init(weights)]
    optimizer = torch.optim.Adam(leaves, 1e-3)
    return pair(module.lstm.step, state, ("p", "state"), texts(rows, length), loss_of, optimizer, 1e-3)


def resnet(width: int, rows: int, side: int, dtype: Any = torch.float32) -> Pair:
    module, rng = example("resnet"), np.random.default_rng(0)
    p, leaves = parameters(weights := module.initial(rng, width, 1000))
    labels = rng.integers(1000, size=(BATCHES, rows))
    batches = [[tensor(rng.standard_normal((rows, side, side, 3), "f4")).to(dtype), tensor(each)] for each in labels]
    moments: dict[int, list[Any]] = {}

    def unit(u: Any, x: Any, stride: int = 1) -> Any:
        y = nn.conv2d(x, u["w"].permute(0, 3, 1, 2).to(dtype), None, stride, u["w"].shape[1] // 2)  # channels last
        if id(u) not in moments:
            moments[id(u)] = [torch.zeros_like(u["gain"]), torch.ones_like(u["gain"])]
        return nn.batch_norm(y, *moments[id(u)], u["gain"], u["bias"], training=True)

    def block(b: Any, x: Any) -> Any:
        if "skip" in b:
            return block(b["then"], (unit(b["skip"], x, 2) + unit(b["b"], unit(b["a"], x, 2).relu())).relu())
        return (x + unit(b["b"], unit(b["a"], x).relu())).relu()

    def loss_of(images: Any, labels: Any) -> Any:
        x = nn.max_pool2d(unit(p["stem"], images.permute(0, 3, 1, 2), 2).relu(), 3, 2, 1)
        for each in (*p["first"], *p["stages"]):
            x = block(each, x)
        return nn.cross_entropy((x.mean((2, 3)) @ p["w"].to(dtype)).float() + p["b"], labels)

    state, optimizer = [weights, *module.resnet.start(weights)], torch.optim.SGD(leaves, 1e-3, 0.9)
    return pair(module.resnet.step, state, ("p", "velocity", "running"), batches, loss_of, optimizer, 1e-3)


def transformer_loss(p: Any, layers: list[list[Callable[[Any], Any]]], text: Any) -> Any:
    """Each layer has its four dense functions."""

    def norm(n: Any, h: Any) -> Any:
        return nn.layer_norm(h, h.shape[-1:], n["weight"], n["bias"])

    h = nn.embedding(text[:, :-1], p["wte"]) + p["wpe"][: text.shape[1] - 1]
    for norms, (qkv, out, up, down) in zip(p["h"], layers, strict=True):
        parts = (each.unflatten(-1, (-1, 64)).transpose(1, 2) for each in qkv(norm(norms["ln_1"], h)).chunk(3, -1))
        h = h + out(nn.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
        h = h + down(nn.gelu(up(norm(norms["ln_2"], h)), approximate="tanh"))
    return nn.cross_entropy((norm(p["ln_f"], h) @ p["wte"].T).flatten(0, 1), text[:, 1:].flatten())


def denses(layer: Any) -> list[Any]:
    return [layer["attn"]["c_attn"], layer["attn"]["c_proj"], layer["mlp"]["c_fc"], layer["mlp"]["c_proj"]]


def gpt2(layers: int, heads: int, rows: int, length: int) -> Pair:
    module = example("gpt2")
    p, leaves = parameters(weights := module.initial(np.random.default_rng(0), layers, heads, 256, length))
    functions = [[lambda x, d=d: x @ d["weight"] + d["bias"] for d in denses(layer)] for layer in p["h"]]
    groups = [
        {"params": [x for x in leaves if (x.ndim > 1) == bool(decay)], "weight_decay": decay} for decay in (0.1, 0)
    ]
    optimizer = torch.optim.AdamW(groups, 1e-4)

    def clip(*_: Any) -> None:
        torch.nn.utils.clip_grad_norm_(leaves, 1)

    optimizer.register_step_pre_hook(clip)
    state, loss_of = [weights, module.gpt2.adam_init(weights)], functools.partial(transformer_loss, p, functions)
    return pair(module.gpt2.step, state, ("p", "state"), texts(rows, length), loss_of, optimizer, 1e-4, 0.0)


def lora(layers: int, heads: int, rows: int, length: int) -> Pair:
    module, rng = example("lora"), np.random.default_rng(0)
    whole = example("gpt2").initial(rng, layers, heads, 256, length)
    base, (p, leaves) = mapped(tensor, whole), parameters(weights := module.initial(rng, layers, 64 * heads))

    def dense(d: Any, adapter: Any) -> Callable[[Any], Any]:
        groups = d["weight"].unflatten(0, (-1, 32))
        scale = groups.abs().amax(1, keepdim=True) / 7
        w = ((groups / scale).round() * scale).flatten(0, 1)
        return lambda x: x @ w + d["bias"] + (x @ adapter["a"] @ adapter["b"] if adapter else 0)

    functions = [
        list(map(dense, denses(h), (a["qkv"], None, None, a["down"]))) for h, a in zip(base["h"], p, strict=True)
    ]
    state = [weights, module.lora.adam_init(weights), module.lora.quantize(whole)]
    loss_of, optimizer = functools.partial(transformer_loss, base, functions), torch.optim.AdamW(leaves, 1e-3)
    return pair(module.lora.step, state, ("p", "state"), texts(rows, length), loss_of, optimizer, 1e-3)
