"""The Llama of examples/llama in PyTorch, and random weights for both."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn import functional


class Sizes(NamedTuple):
    """By default, those of Llama 3.2 1B."""

    tokens: int = 128256
    layers: int = 16
    width: int = 2048
    groups: int = 8
    heads: int = 32
    head_width: int = 64
    hidden: int = 8192
    context: int = 1024


def random_model(sizes: Sizes, texts: int, dtype: torch.dtype, device: str) -> tuple[Any, Any]:
    """With tied embeddings, and a cache that is full of random rows."""
    generator, width = torch.Generator(device).manual_seed(0), sizes.width
    queries, keys = sizes.heads * sizes.head_width, sizes.groups * sizes.head_width

    def normal(*shape: int, scale: float = 0, mean: float = 0) -> torch.Tensor:
        return (mean + torch.randn(shape, generator=generator, device=device) * (scale or shape[-1] ** -0.5)).to(dtype)

    shapes = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    shapes |= {"gate": (sizes.hidden, width), "up": (sizes.hidden, width), "down": (width, sizes.hidden)}
    layers = [
        {name: normal(*shape) for name, shape in shapes.items()}
        | {name: normal(width, scale=0.1, mean=1) for name in ("attention_norm", "mlp_norm")}
        for _ in range(sizes.layers)
    ]
    table, norm = normal(sizes.tokens, width), normal(width, scale=0.1, mean=1)
    frequencies = 500000 ** -(torch.arange(0, sizes.head_width, 2, device=device) / sizes.head_width)
    model = {"embedding": table, "layers": layers, "norm": norm, "head": table, "frequencies": frequencies}
    shape = texts, sizes.groups, sizes.context, sizes.head_width
    cache = [{name: normal(*shape, scale=1) for name in ("keys", "values")} for _ in layers]
    return model | {"eps": 1e-5, "stretch": 1.0}, cache


def forward(model: Any, cache: Any, tokens: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    """For one token of each text. It updates the cache in place."""
    texts, groups, context, width = cache[0]["keys"].shape
    angles, x = at * model["frequencies"], model["embedding"][tokens]
    cos, sin, seen = angles.cos(), angles.sin(), torch.arange(context, device=at.device)[None] <= at

    def normed(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x.float(), gain.shape, eps=model["eps"]).to(x.dtype) * gain

    def heads(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """The heads of one group are the rows of one attention, so that they read its keys once."""
        return functional.linear(x, weight).view(texts, groups, -1, width)

    def turned(x: torch.Tensor) -> torch.Tensor:
        a, b = x.float().chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

    for p, own in zip(model["layers"], cache, strict=True):
        h = normed(x, p["attention_norm"])
        own["keys"][:, :, at[None]], own["values"][:, :, at[None]] = turned(heads(h, p["k"])), heads(h, p["v"])
        mixed = functional.scaled_dot_product_attention(turned(heads(h, p["q"])), own["keys"], own["values"], seen)
        x = x + functional.linear(mixed.reshape(texts, 1, -1), p["o"])
        h = normed(x, p["mlp_norm"])
        gated = functional.silu(functional.linear(h, p["gate"])) * functional.linear(h, p["up"])
        x = x + functional.linear(gated, p["down"])
    return functional.linear(normed(x, model["norm"]), model["head"])


def sample(logits: torch.Tensor, temperature: float, top_k: int) -> torch.Tensor:
    best, places = logits.topk(top_k)
    chosen = (best.float() / temperature - torch.empty_like(best, dtype=torch.float32).exponential_().log()).argmax(-1)
    return places.gather(-1, chosen[..., None])[..., 0].int()
