"""A user rebuilt a decoder on library norms and fused attention, loading the same state dict. The logits
were close but never lined up to float32 accuracy. One of the two norms in each layer is built without
the checkpoint's epsilon (1e-6) and falls back to 1e-5.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
WHERE = ["model.layers.0.post_norm"]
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

    def mix(self, q, k, v):
        scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future(q.shape[2]), -math.inf)
        return scores.softmax(-1) @ v

    def forward(self, x):
        return self.o(merge_heads(self.mix(*(split_heads(f(x), HEADS) for f in (self.q, self.k, self.v)))))


class AttentionV2(Attention):
    def mix(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class NormV2(nn.Module):
    def __init__(self, dim, eps=1e-5):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(dim))
        self.eps = eps

    def forward(self, x):
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class Layer(nn.Module):
    def __init__(self, pre_norm, attn, post_norm):
        super().__init__()
        self.pre_norm, self.attn, self.post_norm, self.mlp = pre_norm, attn, post_norm, FeedForward(DIM)

    def forward(self, x):
        x = x + self.attn(self.pre_norm(x))
        return x + self.mlp(self.post_norm(x))


class Trunk(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embed, self.layers, self.norm = nn.Embedding(VOCAB, DIM), nn.Sequential(*layers), RMSNorm(DIM)

    def forward(self, ids):
        return self.norm(self.layers(self.embed(ids)))


class CausalLM(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.model, self.head = Trunk(layers), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, ids):
        return self.head(self.model(ids))


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a = as_if_trained(CausalLM([Layer(RMSNorm(DIM), Attention(), RMSNorm(DIM)) for _ in range(DEPTH)]))
    with torch.no_grad():  # a residual stream of about 0.2, as early layers of real decoders have
        a.model.embed.weight.mul_(0.2)
        for layer in a.model.layers:
            layer.attn.o.weight.mul_(0.2), layer.mlp.down.weight.mul_(0.2)
    extra = {} if faulty else {"eps": 1e-6}
    b = CausalLM([Layer(NormV2(DIM, eps=1e-6), AttentionV2(), NormV2(DIM, **extra)) for _ in range(DEPTH)])
    b.load_state_dict(a.state_dict())
    return {"a": a, "b": b.eval(), "inputs": (torch.randint(VOCAB, (2, 24)),)}


def witness(faulty: bool) -> bool:
    case = build(faulty)
    with torch.no_grad():
        want, got = case["a"](*case["inputs"]), case["b"](*case["inputs"])
    return bool((want - got).norm() / want.norm() > 1e-5)
