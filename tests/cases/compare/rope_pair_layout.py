"""A user copied a decoder's weights into a codebase with a fused projection and got poor logits everywhere
but at the first position. The original rotates neighbouring channels as pairs, the new code pairs
channel i with channel i + d/2, and the converter did not reorder the query and key rows to suit.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
WHERE = ["core.layers.0.attention.rope"]
VOCAB, DIM, HEADS, DEPTH = 100, 64, 4, 3
HEAD = DIM // HEADS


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


def angles(n):
    return torch.arange(n)[:, None] * 10000.0 ** (-torch.arange(0, HEAD, 2) / HEAD)


class Rope(nn.Module):
    def forward(self, x):
        angle = angles(x.shape[2]).to(x.dtype)
        even, odd = x[..., 0::2], x[..., 1::2]
        turned = [even * angle.cos() - odd * angle.sin(), odd * angle.cos() + even * angle.sin()]
        return torch.stack(turned, -1).flatten(-2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(DIM, DIM, bias=False) for _ in range(4))
        self.rope = Rope()

    def forward(self, x):
        q, k, v = (split_heads(f(x), HEADS) for f in (self.wq, self.wk, self.wv))
        scores = self.rope(q) @ self.rope(k).mT / math.sqrt(HEAD)
        return self.wo(merge_heads(scores.masked_fill(future(x.shape[1]), -math.inf).softmax(-1) @ v))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(DIM), Attention()
        self.ffn_norm, self.ffn = RMSNorm(DIM), FeedForward(DIM)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.ffn(self.ffn_norm(x))


class Core(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.layers, self.norm = nn.Sequential(*(Layer() for _ in range(DEPTH))), RMSNorm(DIM)

    def forward(self, ids):
        return self.norm(self.layers(self.embed(ids)))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.output = Core(), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, ids):
        return self.output(self.core(ids))


def turn(x, cos, sin):
    lo, hi = x.chunk(2, -1)
    return x * cos + torch.cat([-hi, lo], -1) * sin


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv_proj, self.o_proj = nn.Linear(DIM, 3 * DIM, bias=False), nn.Linear(DIM, DIM, bias=False)

    def forward(self, h, cos, sin):
        q, k, v = (split_heads(t, HEADS) for t in self.qkv_proj(h).chunk(3, -1))
        y = F.scaled_dot_product_attention(turn(q, cos, sin), turn(k, cos, sin), v, is_causal=True)
        return self.o_proj(merge_heads(y))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.mixer, self.ln2 = nn.RMSNorm(DIM, 1e-6), Mixer(), nn.RMSNorm(DIM, 1e-6)
        self.widen, self.narrow = nn.Linear(DIM, 4 * DIM, bias=False), nn.Linear(2 * DIM, DIM, bias=False)

    def forward(self, h, cos, sin):
        h = h + self.mixer(self.ln1(h), cos, sin)
        gate, up = self.widen(self.ln2(h)).chunk(2, -1)
        return h + self.narrow(F.silu(gate) * up)


class Port(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(VOCAB, DIM), nn.ModuleList(Block() for _ in range(DEPTH))
        self.ln_out, self.lm_head = nn.RMSNorm(DIM, 1e-6), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, ids):
        h = self.table(ids)
        angle = angles(ids.shape[1]).to(h.dtype).repeat(1, 2)
        for block in self.blocks:
            h = block(h, angle.cos(), angle.sin())
        return self.lm_head(self.ln_out(h))


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a, b = as_if_trained(Reference()), Port().eval()
    take(b.table, a.core.embed), take(b.ln_out, a.core.norm), take(b.lm_head, a.output)
    rows = torch.arange(2 * DIM).view(-1, HEAD // 2, 2).mT.flatten()
    for new, old in zip(b.blocks, a.core.layers, strict=False):
        att = old.attention
        take(new.ln1, old.attention_norm), take(new.ln2, old.ffn_norm)
        take(new.mixer.qkv_proj, att.wq, att.wk, att.wv), take(new.mixer.o_proj, att.wo)
        take(new.widen, old.ffn.gate, old.ffn.up), take(new.narrow, old.ffn.down)
        if not faulty:
            weight = new.mixer.qkv_proj.weight.data
            weight[: 2 * DIM] = weight[rows]
    return {"a": a, "b": b, "inputs": (torch.randint(VOCAB, (2, 20)),)}


def witness(faulty: bool) -> bool:
    case = build(faulty)
    with torch.no_grad():
        want, got = case["a"](*case["inputs"]), case["b"](*case["inputs"])
    return bool((want - got).norm() / want.norm() > 1e-5)
