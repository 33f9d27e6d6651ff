"""examples/llama, with small random weights."""

import importlib
import json
import os
import runpy
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.lang import each, on_host
from support.lang_ptx import assert_near, kinds_of, normal
from support.standin import ROOT

import ricci.lang

CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG |= {"hidden_size": 24, "head_dim": 16, "intermediate_size": 40, "vocab_size": 37, "max_position_embeddings": 128}
SHAPES = {"input_layernorm": [24], "post_attention_layernorm": [24], "mlp.down_proj": [24, 40]}
SHAPES |= {"mlp.gate_proj": [40, 24], "mlp.up_proj": [40, 24], "self_attn.o_proj": [24, 64]}
SHAPES |= {"self_attn.q_proj": [64, 24], "self_attn.k_proj": [32, 24], "self_attn.v_proj": [32, 24]}
SCALED = {"factor": 8.0, "original_max_position_embeddings": 16}
PROMPT = [at * at % 37 for at in range(70)]  # more than one piece


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples/llama")
        yield importlib.import_module("generate")
    del sys.modules["generate"], sys.modules["checkpoint"]


def saved(folder, dtype="f32", shards=1, without=(), extra=(), **changes):
    shapes = {f"model.layers.{at}.{name}.weight": shape for at in range(2) for name, shape in SHAPES.items()}
    shapes |= {"model.embed_tokens.weight": [37, 24], "lm_head.weight": [37, 24], "model.norm.weight": [24]}
    shapes |= dict.fromkeys(extra, (8,))
    weights = {name: normal(*shape, dtype=dtype, seed=at) for at, (name, shape) in enumerate(shapes.items())}
    weights = {name: x / x.dtype.type(4) for name, x in weights.items() if name not in without}
    files = {name: f"model{f'-{at % shards}' * (shards > 1)}.safetensors" for at, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: x for name, x in weights.items() if files[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"rope_scaling": None, "extra": ["model.layers.0.self_attn.rotary_emb.inv_freq"]},
        {"dtype": "bf16", "shards": 3, "tie_word_embeddings": True, "without": ["lm_head.weight"]},
        {"dtype": "f16", "rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 0.2, "high_freq_factor": 4.0, **SCALED}},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 50.0, **SCALED}},
        {"model_type": "mistral", "sliding_window": 100, "rms_norm_eps": 0.01},
    ],
    ids=["plain", "tied shards", "linear", "llama3", "yarn", "mistral"],
)
def test_checkpoints_give_the_logits_and_the_text_of_transformers(example, reference, torch, tmp_path, options):
    loader = pytest.importorskip("transformers").AutoModelForCausalLM
    theirs = loader.from_pretrained(saved(tmp_path, **options), dtype=torch.float32)
    model = example.checkpoint.load(tmp_path, "float32")[0]
    text = [*PROMPT, *example.generate(model, PROMPT, 8)]
    with torch.no_grad():
        wanted = theirs(torch.tensor([text])).logits.numpy()
    logits, _ = example.llama.forward(model, example.empty_cache(model, 1, 80), np.array([text], "i4"), 0)
    assert_near(logits.numpy(), wanted, 1e-4)
    assert text[70:] == wanted[0, 69:-1].argmax(-1).tolist()


@pytest.mark.skipif("RICCI_TEST_LLAMA" not in os.environ, reason="set RICCI_TEST_LLAMA to a checkpoint's folder")
@pytest.mark.parametrize("prompt", ["Once upon a time", "def fibonacci(n):\n" + "    # Grüße, 世界. " * 9])
def test_a_real_checkpoint_gives_the_greedy_text_of_transformers(example, reference, torch, prompt):
    transformers, folder = pytest.importorskip("transformers"), os.environ["RICCI_TEST_LLAMA"]
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt).input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"max_new_tokens": 64, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
    wanted = theirs.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), **options)[0].tolist()
    assert [*ids, *example.generate(example.checkpoint.load(folder, "float32")[0], ids, 64)] == wanted


@pytest.mark.parametrize(("dtype", "texts"), [("float32", 1), ("bfloat16", 1), ("bfloat16", 8)])
def test_the_kernels_give_pytorchs_logits_and_cache(device, torch, dtype, texts):
    peer = runpy.run_path(str(ROOT / "bench/llama_peer.py"))
    sizes = peer["Sizes"](
        *((67, 1, 64, 2, 4, 16, 96, 24) if device.is_reference else (4099, 2, 512, 2, 8, 64, 1536, 512))
    )
    model, cache = peer["random_model"](sizes, texts, getattr(torch, dtype), "cpu")
    ours, our_cache = each(lambda x: ricci.array(x) if torch.is_tensor(x) else x, (model, cache))
    model, cache = each(lambda x: x.float() if torch.is_tensor(x) else x, (model, cache))
    forward = ricci.lang.load(ROOT / "examples/llama/llama.ri", backend="ptx").forward
    addresses, tokens = each(lambda x: x.ptr, our_cache), torch.arange(texts, dtype=torch.int32)[:, None]
    for at in (0, sizes.context // 2, sizes.context - 1):
        logits, our_cache = forward(ours, our_cache, ricci.array(tokens), at, donate="cache")
        wanted = peer["forward"](model, cache, tokens, torch.tensor(at)), cache
        found = each(lambda x: x.astype("f4"), on_host((logits, our_cache)))
        assert_near(found, each(torch.Tensor.numpy, wanted), 4e-3 if dtype == "float32" else 3e-2)
    assert each(lambda x: x.ptr, our_cache) == addresses and len(forward._caller.cache) == 1


def test_a_key_is_turned_by_the_kernel_that_stores_it(device):
    source = """fn f(cache: f32[2, 9, 16], key: f32[2, 1, 16], cos: f32[8], sin: f32[8]) -> f32[2, 9, 16] {
        let (a, b) = (key[.., :8], key[.., 8:]);
        update(cache, concat([a * cos - b * sin, b * cos + a * sin], axis = -1), 4, axis = 1)
    }"""
    function, wanted, key = ricci.lang.loads(source, backend="ptx").f, normal(2, 9, 16), normal(2, 1, 16)
    found = function(ricci.array(wanted), key, cos := normal(8), sin := normal(8, seed=1), donate="cache")
    turned = (key[:, 0, :8] + 1j * key[:, 0, 8:]) * (cos + 1j * sin)
    wanted[:, 4] = np.concatenate([turned.real, turned.imag], -1)
    assert_near(found.numpy(), wanted, 1e-6)
    assert kinds_of(function)[0] == "update"


def test_the_cache_gives_the_text_of_reading_it_all(example, device, tmp_path):
    model = example.checkpoint.load(saved(tmp_path))[0]
    text = [*PROMPT, *example.generate(model, PROMPT, 6)]
    logits = example.llama.forward(model, example.empty_cache(model, 1, 76), np.array([text], "i4"), 0)[0].numpy()
    assert_near(logits[0, range(69, 75), text[70:]], logits[0, 69:75].max(-1), 1e-2 * (not device.is_reference))


def test_tokens_are_drawn_with_the_chances_of_the_likeliest(example, reference, tmp_path):
    model = example.checkpoint.load(saved(tmp_path))[0]
    arguments = model, example.empty_cache(model, 2000, 1), np.ones((2000, 1), "i4"), 0
    logits = example.llama.forward(*arguments)[0].numpy()[0, 0]
    weights = np.exp(logits / 0.2) * (logits >= np.sort(logits)[-3])
    counts = np.bincount(example.llama.step(*arguments, 0.2, 5, dims={"N": 3})[0].numpy().ravel(), minlength=37)
    np.testing.assert_allclose(counts / 2000, weights / weights.sum(), atol=0.035)
    assert np.count_nonzero(counts) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "gemma"}, "holds a 'gemma'"),
        ({"quantization_config": {"bits": 4}}, "is quantized"),
        ({"rope_scaling": {"type": "longrope"}}, "lacks the model's rope scaling, 'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ({"without": ["lm_head.weight"]}, "lacks the weights of `lm_head`"),
        ({"num_hidden_layers": 1}, "has `layers.1.input_layernorm.weight`, which this model would ignore"),
        ({"extra": ["model.layers.0.self_attn.q_proj.bias"]}, "q_proj.bias`, which this model would ignore"),
        ({"num_attention_heads": None}, "lacks 'num_attention_heads'"),
    ],
)
def test_other_models_are_refused(example, reference, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        example.checkpoint.load(saved(tmp_path, **options))


def test_the_script(example, device, tmp_path, monkeypatch, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(37)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(saved(tmp_path, "bf16", shards=2) / "tokenizer.json"))

    def run(prompt="w3 w4", *options):
        monkeypatch.setattr(sys, "argv", ["generate.py", str(tmp_path), prompt, "--tokens=9", *options])
        example.main()
        return capsys.readouterr()

    text, rate = run()
    assert text == run().out != run("w3 w4", "--seed=1").out and len(text.split()) == 11 and "9 tokens, at" in rate
    assert len(run("w1 " * 126).out.split()) == 128
    end = text.split()[6]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [99, int(end[1:])]}))
    assert run().out.split() == text.split()[: text.split().index(end, 2)]
    with pytest.raises(SystemExit, match="The prompt has 0 tokens"):
        run("")
    with pytest.raises(SystemExit):
        run("w3 \udcff")
    assert "not text" in capsys.readouterr().err
    for name in ("model-1.safetensors", "model-0.safetensors", "config.json", "tokenizer.json"):
        (tmp_path / name).unlink()
        with pytest.raises(SystemExit, match="has no .safetensors file" if "0" in name else f"Cannot read .*{name}"):
            run()
