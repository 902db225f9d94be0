"""A user compared a plain decoder with a fused rewrite, both in bfloat16, and saw gaps of about one
percent. Nothing is wrong: the plain version rounds to eight bits after each step and the fused kernels
round once.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
WHERE = []
VOCAB, DIM, HEADS, DEPTH = 100, 64, 4, 4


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


class RMSNorm(nn.Module):
    def __init__(self, dim, eps=1e-6):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * self.weight


class FeedForward(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.gate = nn.Linear(dim, 2 * dim, bias=False)
        self.up = nn.Linear(dim, 2 * dim, bias=False)
        self.act = nn.SiLU()
        self.down = nn.Linear(2 * dim, dim, bias=False)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(DIM, DIM, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (split_heads(f(x), HEADS) for f in (self.q, self.k, self.v))
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future(x.shape[1]), -math.inf)
        return self.o(merge_heads(scores.softmax(-1) @ v))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = (
            RMSNorm(DIM),
            Attention(),
            RMSNorm(DIM),
            FeedForward(DIM),
        )

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(VOCAB, DIM), nn.Sequential(*(Layer() for _ in range(DEPTH)))
        self.norm, self.head = RMSNorm(DIM), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, ids):
        return self.head(self.norm(self.layers(self.embed(ids))))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_a, self.ln_b = nn.RMSNorm(DIM, 1e-6), nn.RMSNorm(DIM, 1e-6)
        self.w_in, self.w_out = nn.Linear(DIM, 3 * DIM, bias=False), nn.Linear(DIM, DIM, bias=False)
        self.widen, self.narrow = nn.Linear(DIM, 4 * DIM, bias=False), nn.Linear(2 * DIM, DIM, bias=False)

    def forward(self, h):
        q, k, v = (split_heads(t, HEADS) for t in self.w_in(self.ln_a(h)).chunk(3, -1))
        h = h + self.w_out(merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)))
        gate, up = self.widen(self.ln_b(h)).chunk(2, -1)
        return h + self.narrow(F.silu(gate) * up)


class Port(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.h = nn.Embedding(VOCAB, DIM), nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.ln_f, self.readout = nn.RMSNorm(DIM, 1e-6), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, ids):
        return self.readout(self.ln_f(self.h(self.table(ids))))


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a, b = as_if_trained(Reference()), Port().eval()
    take(b.table, a.embed), take(b.ln_f, a.norm), take(b.readout, a.head)
    for new, old in zip(b.h, a.layers, strict=False):
        take(new.ln_a, old.norm1), take(new.ln_b, old.norm2)
        take(new.w_in, old.attn.q, old.attn.k, old.attn.v), take(new.w_out, old.attn.o)
        take(new.widen, old.mlp.gate, old.mlp.up), take(new.narrow, old.mlp.down)
    return {"a": a.bfloat16(), "b": b.bfloat16(), "inputs": (torch.randint(VOCAB, (2, 20)),)}


def witness(faulty: bool) -> bool:
    """In float64 the gap vanishes, so it was rounding."""
    case = build(faulty)
    inputs = [x.double() if x.is_floating_point() else x for x in case["inputs"]]
    with torch.no_grad():
        want, got = case["a"].double()(*inputs), case["b"].double()(*inputs)
    return bool((want - got).norm() / want.norm() > 1e-9)
