"""GPT-2 written from scratch, with other names and another structure, on transformers' weights.

    stillsame compare examples/gpt2_port.py:original examples/gpt2_port.py:port
    stillsame compare examples/gpt2_port.py:original examples/gpt2_port.py:port,slips=gelu

`slips` plants typical porting mistakes, joined by `+`: gelu, epsilon, transpose, qkv, positions, scale.
"""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

NAME = "distilbert/distilgpt2"


class Mixer(nn.Module):
    """Attention with separate projections, where transformers has one fused and transposed."""

    def __init__(self, width, heads, slips):
        super().__init__()
        self.heads, self.scale = heads, 1.0 if "scale" in slips else None
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):  # position, batch, channel
        q, k, v = (
            f(x).unflatten(-1, (self.heads, -1)).permute(1, 2, 0, 3)
            for f in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return self.merge(mixed.permute(2, 0, 1, 3).flatten(2))


class Expander(nn.Module):
    def __init__(self, width, slips):
        super().__init__()
        self.form = "none" if "gelu" in slips else "tanh"
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return self.narrow(F.gelu(self.widen(x), approximate=self.form))


class Residual(nn.Module):
    def __init__(self, width, inner, eps):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(width, eps), inner

    def forward(self, x):
        return x + self.inner(self.norm(x))


class Port(nn.Module):
    def __init__(self, config, slips):
        super().__init__()
        width, eps = config.n_embd, 1e-6 if "epsilon" in slips else config.layer_norm_epsilon
        self.first_position = 1 if "positions" in slips else 0
        self.words = nn.Embedding(config.vocab_size, width)
        self.places = nn.Parameter(torch.empty(config.n_positions, width))
        self.steps = nn.Sequential()
        for _ in range(config.n_layer):
            self.steps.append(Residual(width, Mixer(width, config.n_head, slips), eps))
            self.steps.append(Residual(width, Expander(width, slips), eps))
        self.last_norm = nn.LayerNorm(width, eps)

    def forward(self, input_ids):
        x = self.words(input_ids.T) + self.places[self.first_position :][: input_ids.shape[1], None]
        return {"logits": (self.last_norm(self.steps(x)) @ self.words.weight.T).transpose(0, 1)}


@torch.no_grad()
def convert(source, slips=()):
    def take(layer, weight, bias):
        layer.weight.copy_(weight)
        layer.bias.copy_(bias)

    model, old = Port(source.config, slips).eval(), source.transformer
    model.words.weight.copy_(old.wte.weight)
    model.places.copy_(old.wpe.weight)
    take(model.last_norm, old.ln_f.weight, old.ln_f.bias)
    for block, mix, expand in zip(old.h, model.steps[0::2], model.steps[1::2], strict=True):
        take(mix.norm, block.ln_1.weight, block.ln_1.bias)
        take(expand.norm, block.ln_2.weight, block.ln_2.bias)
        order = ("key", "query", "value") if "qkv" in slips else ("query", "key", "value")
        fused, merge = block.attn.c_attn, block.attn.c_proj
        for name, weight, bias in zip(order, fused.weight.T.chunk(3), fused.bias.chunk(3), strict=True):
            take(getattr(mix.inner, name), weight, bias)
        # This one is square, so forgetting its transposition raises no error.
        take(mix.inner.merge, merge.weight if "transpose" in slips else merge.weight.T, merge.bias)
        take(expand.inner.widen, block.mlp.c_fc.weight.T, block.mlp.c_fc.bias)
        take(expand.inner.narrow, block.mlp.c_proj.weight.T, block.mlp.c_proj.bias)
    return model


def original():
    model = transformers.GPT2LMHeadModel.from_pretrained(NAME, use_cache=False).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)("Is this still the same model, after the port?")
    return model, torch.tensor([tokens["input_ids"]])


def port(slips=""):
    model, inputs = original()
    return convert(model, slips.split("+")), inputs
