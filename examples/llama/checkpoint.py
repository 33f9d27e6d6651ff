"""Reads a folder that `transformers` saved into the `Model` of llama.ri."""

import json
import math
from pathlib import Path

import numpy as np

import ricci
import ricci.lang

LAYER = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "hidden_act": "silu"}


def read_json(path):
    try:
        return {name: value for name, value in json.loads(path.read_bytes()).items() if value is not None}
    except (OSError, ValueError, AttributeError) as error:
        raise ValueError(f"Cannot read {path}: {error}. Pass the folder of a whole checkpoint.") from None


def rope(config, width):
    """The frequencies for heads of that width, and their `stretch`."""
    given = config | (config.get("rope_scaling") or config.get("rope_parameters", {}))
    given = {name: value for name, value in given.items() if value is not None}
    kind, base = given.get("rope_type", given.get("type", "default")), given["rope_theta"]
    trained = given.get("original_max_position_embeddings", config["max_position_embeddings"])
    frequencies, stretch = base ** (-np.arange(0, width, 2) / width), 1.0
    # Each kind slows a share of each frequency down by the factor.
    if kind in ("default", "dynamic"):  # which differ only beyond the longest text that `load` allows
        return frequencies, stretch
    if kind == "linear":
        slowed = 1
    elif kind == "llama3":
        turns = frequencies * trained / (2 * math.pi)
        slowed = np.interp(turns, [given["low_freq_factor"], given["high_freq_factor"]], [1, 0])
    elif kind == "yarn" and "mscale_all_dim" not in given:
        turns = given.get("beta_fast", 32), given.get("beta_slow", 1)
        first, last = (width / 2 * math.log(trained / (2 * math.pi * each), base) for each in turns)
        first, last = (math.floor(first), math.ceil(last)) if given.get("truncate", True) else (first, last)
        slowed = np.interp(np.arange(width // 2), [max(first, 0), min(last, width - 1) + 1e-9], [0, 1])
        stretch = given.get("attention_factor", 1 + 0.1 * math.log(max(given["factor"], 1)))
    else:
        raise ValueError(f"This example lacks the model's rope scaling, {kind!r}. Add it to `rope`.")
    return frequencies * (1 - slowed + slowed / given["factor"]), stretch


def load(folder, dtype=None):
    """Gives the model on the current device, the tokens that end a text, and the most tokens in one."""
    folder = Path(folder)
    config = DEFAULTS | read_json(folder / "config.json")
    if config.get("model_type") not in ("llama", "mistral") or config["hidden_act"] != "silu":
        raise ValueError(f"{folder} holds a {config.get('model_type')!r} with {config['hidden_act']}. Pass a Llama.")
    if "quantization_config" in config or config.get("partial_rotary_factor", 1) != 1:
        raise ValueError(f"{folder} is quantized, or turns only part of each head. Pass a plain Llama.")
    if not any(folder.glob("*.safetensors")):
        raise ValueError(f"{folder} has no .safetensors file. Download those, or write them with `save_pretrained`.")
    single = folder / "model.safetensors"
    stored = ricci.lang.restore(single if single.exists() else folder)
    stored = {name.removeprefix("model."): x for name, x in stored.items() if not name.endswith(".inv_freq")}
    dtype = dtype or max(stored.values(), key=lambda x: x.size).dtype

    def take(name):
        if f"{name}.weight" not in stored:
            raise ValueError(f"{folder} lacks the weights of `{name}`. Pass a whole model for generating text.")
        with stored.pop(f"{name}.weight") as x:
            return ricci.array(x if x.dtype == dtype else x.numpy().astype(dtype))

    try:
        layers = [
            {ours: take(f"layers.{at}.{theirs}") for ours, theirs in LAYER.items()}
            for at in range(config["num_hidden_layers"])
        ]
        frequencies, stretch = rope(config, layers[0]["q"].shape[0] // config["num_attention_heads"])
    except KeyError as name:
        raise ValueError(f"{folder / 'config.json'} lacks {name}. Pass the model's own.") from None
    tables = ["embed_tokens", "lm_head"]
    if config.get("tie_word_embeddings"):  # either may be the one that was saved
        tables = [name for name in tables if f"{name}.weight" in stored] or tables
    tables = [take(name) for name in tables]
    model = {"embedding": tables[0], "layers": layers, "norm": take("norm"), "head": tables[-1], "stretch": stretch}
    if stored:
        raise ValueError(f"{folder} has `{min(stored)}`, which this model would ignore. Add it to llama.ri.")
    model |= {"eps": config["rms_norm_eps"], "frequencies": ricci.array(frequencies.astype("float32"))}

    generation = folder / "generation_config.json"
    ends = (config | (read_json(generation) if generation.exists() else {})).get("eos_token_id", [])
    longest = min(config["max_position_embeddings"], config.get("sliding_window", math.inf))
    return model, set(ends if isinstance(ends, list) else [ends]), longest
