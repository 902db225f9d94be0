"""A user loaded separate query, key and value matrices into a sequence-first trainer that keeps them in
one matrix. Every shape fitted and the model was much worse. The loader stacks all queries, then all
keys, then all values, while the trainer reads the rows group by group: two query heads, a key, a value.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
# The fused output still holds the right numbers; they are dealt to the wrong heads inside the attention.
WHERE = ["model.layers.0.self_attn"]
VOCAB, DIM, HEADS, GROUPS, HEAD, DEPTH = 100, 64, 4, 2, 16, 3
SHARE = HEADS // GROUPS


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
        self.q_proj = nn.Linear(DIM, HEADS * HEAD)
        self.k_proj, self.v_proj = nn.Linear(DIM, GROUPS * HEAD), nn.Linear(DIM, GROUPS * HEAD)
        self.o_proj = nn.Linear(HEADS * HEAD, DIM)

    def forward(self, x):
        q = split_heads(self.q_proj(x), HEADS)
        k, v = (split_heads(f(x), GROUPS).repeat_interleave(SHARE, 1) for f in (self.k_proj, self.v_proj))
        scores = (q @ k.mT / math.sqrt(HEAD)).masked_fill(future(x.shape[1]), -math.inf)
        return self.o_proj(merge_heads(scores.softmax(-1) @ v))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.self_attn, self.norm2, self.mlp = (
            RMSNorm(DIM),
            Attention(),
            RMSNorm(DIM),
            FeedForward(DIM),
        )

    def forward(self, x):
        x = x + self.self_attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.layers, self.norm = nn.Sequential(*(Layer() for _ in range(DEPTH))), RMSNorm(DIM)

    def forward(self, ids):
        return self.norm(self.layers(self.embed(ids)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.head = Trunk(), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, ids):
        return self.head(self.model(ids))


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln = nn.RMSNorm(DIM, 1e-6)
        self.packed, self.dense = nn.Linear(DIM, (HEADS + 2 * GROUPS) * HEAD), nn.Linear(HEADS * HEAD, DIM)

    def forward(self, h):  # sequence, batch, channel
        parts = self.packed(self.ln(h)).unflatten(-1, (GROUPS, SHARE + 2, HEAD)).split([SHARE, 1, 1], 3)
        q, k, v = (t.flatten(2, 3).permute(1, 2, 0, 3) for t in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return h + self.dense(y.permute(2, 0, 1, 3).flatten(2))


class Expansion(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln = nn.RMSNorm(DIM, 1e-6)
        self.fc1, self.fc2 = nn.Linear(DIM, 4 * DIM, bias=False), nn.Linear(2 * DIM, DIM, bias=False)

    def forward(self, h):
        gate, up = self.fc1(self.ln(h)).chunk(2, -1)
        return h + self.fc2(F.silu(gate) * up)


class Port(nn.Module):
    def __init__(self):
        super().__init__()
        self.lookup = nn.Embedding(VOCAB, DIM)
        self.stack = nn.Sequential(*(kind() for _ in range(DEPTH) for kind in (Mixing, Expansion)))
        self.final, self.readout = nn.RMSNorm(DIM, 1e-6), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, ids):
        return self.readout(self.final(self.stack(self.lookup(ids.T)))).transpose(0, 1)


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a, b = as_if_trained(Reference()), Port().eval()
    take(b.lookup, a.model.embed), take(b.final, a.model.norm), take(b.readout, a.head)
    sizes = [HEADS * HEAD, GROUPS * HEAD, GROUPS * HEAD]
    rows = torch.cat([r.view(GROUPS, -1) for r in torch.arange(sum(sizes)).split(sizes)], 1).flatten()
    for mixing, expansion, old in zip(b.stack[0::2], b.stack[1::2], a.model.layers, strict=False):
        att = old.self_attn
        take(mixing.ln, old.norm1), take(mixing.dense, att.o_proj)
        take(mixing.packed, att.q_proj, att.k_proj, att.v_proj)
        (
            take(expansion.ln, old.norm2),
            take(expansion.fc1, old.mlp.gate, old.mlp.up),
            take(expansion.fc2, old.mlp.down),
        )
        if not faulty:
            for p in mixing.packed.parameters():
                p.data = p.data[rows]
    return {"a": a, "b": b, "inputs": (torch.randint(VOCAB, (2, 20)),)}


def witness(faulty: bool) -> bool:
    case = build(faulty)
    with torch.no_grad():
        want, got = case["a"](*case["inputs"]), case["b"](*case["inputs"])
    return bool((want - got).norm() / want.norm() > 1e-5)
