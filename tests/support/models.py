"""The examples' models, in PyTorch."""


def mlp_loss(torch, p, x, y):
    x, y = (torch.tensor(each, device=p["w1"].device) for each in (x, y))
    return torch.nn.functional.cross_entropy((x @ p["w1"] + p["b1"]).relu() @ p["w2"] + p["b2"], y.long())


def gpt_loss(torch, p, x, y):
    nn, place = torch.nn.functional, p["head"].device

    def norm(n, h):
        return nn.layer_norm(h, h.shape[-1:], n["gain"], n["bias"])

    h = nn.embedding(torch.tensor(x, device=place), p["characters"]) + p["positions"]
    for layer in p["layers"]:
        parts = (norm(layer["before_attention"], h) @ layer["qkv"]).chunk(3, -1)
        heads = nn.scaled_dot_product_attention(
            *(z.unflatten(-1, (4, -1)).transpose(1, 2) for z in parts), is_causal=True
        )
        h = h + heads.transpose(1, 2).flatten(2) @ layer["out"]
        h = h + nn.gelu(norm(layer["before_mlp"], h) @ layer["up"], approximate="tanh") @ layer["down"]
    return nn.cross_entropy(
        (norm(p["last"], h) @ p["head"]).flatten(0, 1), torch.tensor(y, device=place).flatten().long()
    )
