"""A user turned on fused attention for a decoder that divides its attention scores by the layer number.
The first layer agreed and everything after it did not. The fused call is not given the layer's scale
and uses the usual 1/sqrt(d), which happens to be right for layer one only.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
WHERE = ["transformer.h.1.attn"]
VOCAB, DIM, HEADS, DEPTH = 110, 48, 4, 4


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


class Mlp(nn.Module):
    def __init__(self, dim, hidden):
        super().__init__()
        self.fc1 = nn.Linear(dim, hidden)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden, dim)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class Attention(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index
        self.inward, self.outward = nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM)

    def mix(self, q, k, v):
        scores = q @ k.mT / math.sqrt(q.shape[-1]) / (self.index + 1)
        return scores.masked_fill(future(q.shape[2]), -math.inf).softmax(-1) @ v

    def forward(self, x):
        q, k, v = (split_heads(t, HEADS) for t in self.inward(x).chunk(3, -1))
        return self.outward(merge_heads(self.mix(q, k, v)))


class AttentionV2(Attention):
    def mix(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class AttentionV3(Attention):
    def mix(self, q, k, v):
        scale = q.shape[-1] ** -0.5 / (self.index + 1)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)


class Block(nn.Module):
    def __init__(self, attn):
        super().__init__()
        self.ln1, self.attn, self.ln2, self.mlp = (
            nn.LayerNorm(DIM),
            attn,
            nn.LayerNorm(DIM),
            Mlp(DIM, 3 * DIM),
        )

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.mlp(self.ln2(x))


class Transformer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCAB, DIM), nn.Embedding(64, DIM)
        self.h, self.ln = nn.Sequential(*(Block(attention(i)) for i in range(DEPTH))), nn.LayerNorm(DIM)

    def forward(self, ids):
        return self.ln(self.h(self.tokens(ids) + self.places(torch.arange(ids.shape[1]))))


class CausalLM(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.transformer = Transformer(attention)

    def forward(self, ids):
        return F.linear(self.transformer(ids), self.transformer.tokens.weight)


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a, b = as_if_trained(CausalLM(Attention)), CausalLM(AttentionV2 if faulty else AttentionV3).eval()
    b.load_state_dict(a.state_dict())
    return {"a": a, "b": b, "inputs": (torch.randint(VOCAB, (2, 20)),)}


def witness(faulty: bool) -> bool:
    case = build(faulty)
    with torch.no_grad():
        want, got = case["a"](*case["inputs"]), case["b"](*case["inputs"])
    return bool((want - got).norm() / want.norm() > 1e-5)
