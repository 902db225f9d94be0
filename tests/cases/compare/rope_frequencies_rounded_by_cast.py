"""A checkpoint stored in float16 was loaded into a serving copy that was cast to half and later back to
float32. The state dicts were identical, yet the logits drifted, more at later positions. The cast also
rounded the rotary frequency table, a buffer that is not part of the state dict.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
WHERE = ["model.layers.0.attn.rotary"]
VOCAB, DIM, HEADS, DEPTH = 100, 64, 4, 3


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


class Rotary(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.register_buffer("rates", 10000.0 ** (-torch.arange(0, dim, 2) / dim), persistent=False)

    def forward(self, x):
        angle = torch.arange(x.shape[2])[:, None] * self.rates
        lo, hi = x.chunk(2, -1)
        return torch.cat([lo * angle.cos() - hi * angle.sin(), hi * angle.cos() + lo * angle.sin()], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(DIM, DIM, bias=False) for _ in range(4))
        self.rotary = Rotary(DIM // HEADS)

    def mix(self, q, k, v):
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future(q.shape[2]), -math.inf)
        return scores.softmax(-1) @ v

    def forward(self, x):
        q, k, v = (split_heads(f(x), HEADS) for f in (self.q, self.k, self.v))
        return self.o(merge_heads(self.mix(self.rotary(q), self.rotary(k), v)))


class AttentionV2(Attention):
    def mix(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Layer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = (
            RMSNorm(DIM),
            attention(),
            RMSNorm(DIM),
            FeedForward(DIM),
        )

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Trunk(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.layers = nn.Sequential(*(Layer(attention) for _ in range(DEPTH)))
        self.norm = RMSNorm(DIM)

    def forward(self, ids):
        return self.norm(self.layers(self.embed(ids)))


class CausalLM(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.model, self.head = Trunk(attention), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, ids):
        return self.head(self.model(ids))


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a, b = as_if_trained(CausalLM(Attention)), CausalLM(AttentionV2).eval()
    checkpoint = {name: value.half() for name, value in a.state_dict().items()}
    a.load_state_dict(checkpoint)
    if faulty:
        b.half()
    b.load_state_dict(checkpoint)
    return {"a": a, "b": b.float(), "inputs": (torch.randint(VOCAB, (2, 48)),)}


def witness(faulty: bool) -> bool:
    case = build(faulty)
    with torch.no_grad():
        want, got = case["a"](*case["inputs"]), case["b"](*case["inputs"])
    return bool((want - got).norm() / want.norm() > 1e-5)
