"""A user moved a small decoder to a flatter rewrite with fused kernels and kept the checkpoint. The first
block's keys and values matched, while later states were off in the fourth digit. The original uses the
tanh form of GELU and the rewrite calls the erf form.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
WHERE = ["decoder.blocks.0.mlp.act"]
VOCAB, DIM, HEADS, DEPTH = 120, 48, 4, 4


def as_if_trained(model):
    """Move weights, norm parameters and running statistics away from their defaults."""
    with torch.no_grad():
        for m in model.modules():
            if isinstance(m, (nn.Linear, nn.Conv1d, nn.Conv2d)):
                m.weight.normal_(0, m.weight[0].numel() ** -0.5)
            elif "Norm" in type(m).__name__:
                m.weight.uniform_(0.7, 1.3)
                if getattr(m, "bias", None) is not None:
                    m.bias.normal_(0, 0.1)
                if getattr(m, "running_var", None) is not None:
                    m.running_mean.normal_(0, 0.2)
                    m.running_var.uniform_(0.5, 1.5)
    return model.eval()


def split_heads(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(x):
    return x.transpose(1, 2).flatten(2)


def future(n):
    return torch.ones(n, n, dtype=torch.bool).triu(1)


def take(dst, *sources):
    """Fill one layer from one or several (stacked) layers of the reference."""
    with torch.no_grad():
        for name, p in dst.named_parameters(recurse=False):
            p.copy_(torch.cat([getattr(s, name) for s in sources]))


class Activation(nn.Module):
    def forward(self, x):
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        return x * (1 + inner.tanh()) / 2


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(DIM, 4 * DIM), Activation(), nn.Linear(4 * DIM, DIM)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(DIM, DIM) for _ in range(4))

    def forward(self, x):
        q, k, v = (split_heads(f(x), HEADS) for f in (self.query, self.key, self.value))
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future(x.shape[1]), -math.inf)
        return self.out(merge_heads(scores.softmax(-1) @ v))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(DIM), Attention()
        self.norm2, self.mlp = nn.LayerNorm(DIM), Mlp()

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCAB, DIM), nn.Embedding(64, DIM)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm = nn.LayerNorm(DIM)

    def forward(self, ids):
        return self.norm(self.blocks(self.tokens(ids) + self.places(torch.arange(ids.shape[1]))))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder, self.head = Decoder(), nn.Linear(DIM, VOCAB)

    def forward(self, ids):
        return self.head(self.decoder(ids))


class Layer(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode
        self.ln_a, self.ln_b = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.w_in, self.w_out = nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM)
        self.w_up, self.w_down = nn.Linear(DIM, 4 * DIM), nn.Linear(4 * DIM, DIM)

    def forward(self, h):
        q, k, v = (split_heads(t, HEADS) for t in self.w_in(self.ln_a(h)).chunk(3, -1))
        h = h + self.w_out(merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)))
        return h + self.w_down(F.gelu(self.w_up(self.ln_b(h)), approximate=self.mode))


class Port(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, DIM), nn.Embedding(64, DIM)
        self.h = nn.ModuleList(Layer(mode) for _ in range(DEPTH))
        self.ln_f, self.unembed = nn.LayerNorm(DIM), nn.Linear(DIM, VOCAB)

    def forward(self, ids):
        h = self.wte(ids) + self.wpe.weight[: ids.shape[1]]
        for layer in self.h:
            h = layer(h)
        return self.unembed(self.ln_f(h))


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a, b = as_if_trained(Reference()), Port("none" if faulty else "tanh").eval()
    d = a.decoder
    take(b.wte, d.tokens), take(b.wpe, d.places), take(b.ln_f, d.norm), take(b.unembed, a.head)
    for new, old in zip(b.h, d.blocks, strict=False):
        take(new.ln_a, old.norm1), take(new.ln_b, old.norm2)
        take(new.w_in, old.attn.query, old.attn.key, old.attn.value), take(new.w_out, old.attn.out)
        take(new.w_up, old.mlp.fc1), take(new.w_down, old.mlp.fc2)
    return {"a": a, "b": b, "inputs": (torch.randint(VOCAB, (2, 20)),)}


def witness(faulty: bool) -> bool:
    case = build(faulty)
    with torch.no_grad():
        want, got = case["a"](*case["inputs"]), case["b"](*case["inputs"])
    return bool((want - got).norm() / want.norm() > 1e-5)
