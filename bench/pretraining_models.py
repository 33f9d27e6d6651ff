"""The models of pretraining.ri in PyTorch, and their weights, which both contenders start from."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn import functional


class Sizes(NamedTuple):
    batch: int
    length: int
    vocabulary: int
    layers: int
    width: int
    hidden: int


FULL = {"gpt2": Sizes(16, 1024, 50304, 12, 768, 3072), "llama": Sizes(8, 2048, 32003, 12, 1024, 2816)}
TINY = {"gpt2": Sizes(2, 16, 50, 2, 128, 512), "llama": Sizes(2, 16, 51, 2, 256, 64)}


def initial(model: str, sizes: Sizes) -> Any:
    _, length, vocabulary, layers, width, hidden = sizes

    def matrix(rows: int, columns: int = width) -> torch.Tensor:
        return 0.02 * torch.randn(rows, columns)

    def affine() -> Any:
        return {"weight": torch.ones(width), "bias": torch.zeros(width)}

    def dense(rows: int, columns: int = width) -> Any:
        return {"weight": matrix(rows, columns), "bias": torch.zeros(rows)}

    def gpt2_layer() -> Any:
        attention = {"first": affine(), "qkv": dense(3 * width), "out": dense(width)}
        return attention | {"second": affine(), "up": dense(hidden), "down": dense(width, hidden)}

    def llama_layer() -> Any:
        attention = {"q": matrix(width), "k": matrix(width // 4), "v": matrix(width // 4), "out": matrix(width)}
        mlp = {"gate": matrix(hidden), "up": matrix(hidden), "down": matrix(width, hidden)}
        return {"first": torch.ones(width), **attention, "second": torch.ones(width), **mlp}

    if model == "gpt2":
        stack = [gpt2_layer() for _ in range(layers)]
        return {"tokens": matrix(vocabulary), "places": matrix(length), "layers": stack, "last": affine()}
    stack = [llama_layer() for _ in range(layers)]
    return {"tokens": matrix(vocabulary), "layers": stack, "last": torch.ones(width), "head": matrix(vocabulary)}


def texts(sizes: Sizes, count: int) -> torch.Tensor:
    """Tokens with Zipf's frequencies, so that there is something to learn, and indices repeat as in real text."""
    chances = 1 / torch.arange(1, sizes.vocabulary + 1)
    return torch.multinomial(chances, count * sizes.batch * (sizes.length + 1), True).view(count, sizes.batch, -1)


def _split(x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(-1, (-1, 64)).transpose(1, 2)


def _attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape)
    return heads.transpose(1, 2).flatten(2)


def gpt2(p: Any, text: torch.Tensor) -> torch.Tensor:
    x = functional.embedding(text[:, :-1], p["tokens"]) + p["places"]
    width = x.shape[-1:]
    for layer in p["layers"]:
        qkv = functional.linear(functional.layer_norm(x, width, **layer["first"]), **layer["qkv"])
        x = x + functional.linear(_attend(*_split(qkv).chunk(3, 1)), **layer["out"])
        h = functional.linear(functional.layer_norm(x, width, **layer["second"]), **layer["up"])
        x = x + functional.linear(functional.gelu(h, approximate="tanh"), **layer["down"])
    logits = functional.linear(functional.layer_norm(x, width, **p["last"]), p["tokens"])
    return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def llama(p: Any, text: torch.Tensor) -> torch.Tensor:
    x, linear = functional.embedding(text[:, :-1], p["tokens"]), functional.linear
    angles = torch.arange(x.shape[1], device=x.device)[:, None] * 10000 ** (-torch.arange(32, device=x.device) / 32)
    cos, sin = angles.cos(), angles.sin()

    def normed(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, gain.shape, gain, 1e-6)

    def turned(x: torch.Tensor) -> torch.Tensor:
        a, b = _split(x).chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    for layer in p["layers"]:
        h = normed(x, layer["first"])
        q, k, v = (linear(h, layer[name]) for name in "qkv")
        x = x + linear(_attend(turned(q), turned(k), _split(v)), layer["out"])
        h = normed(x, layer["second"])
        x = x + linear(functional.silu(linear(h, layer["gate"])) * linear(h, layer["up"]), layer["down"])
    return functional.cross_entropy(linear(normed(x, p["last"]), p["head"]).flatten(0, 1), text[:, 1:].flatten())
