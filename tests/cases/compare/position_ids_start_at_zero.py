"""A user ran a sentence encoder through a faster implementation and retrieval quality fell without any
error. The checkpoint numbers its tokens from the padding index plus one, and the new implementation
numbers them from zero, so each token reads the wrong row of the position table.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
# The table is fed different indices; the code that computes them sits in its parent.
WHERE = ["backbone.embeddings.places", "backbone.embeddings"]
VOCAB, DIM, HEADS, DEPTH, PAD = 120, 48, 4, 3, 1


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


class Mlp(nn.Module):
    def __init__(self, dim, hidden):
        super().__init__()
        self.fc1 = nn.Linear(dim, hidden)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden, dim)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, DIM, PAD), nn.Embedding(66, DIM, PAD)
        self.norm = nn.LayerNorm(DIM)

    def index(self, real):
        return real.cumsum(1) * real + PAD

    def forward(self, ids):
        return self.norm(self.words(ids) + self.places(self.index(ids != PAD)))


class EmbeddingsV2(Embeddings):
    def __init__(self, first):
        super().__init__()
        self.first = first

    def index(self, real):
        return torch.where(real, torch.arange(real.shape[1]) + self.first, PAD)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.dense = (nn.Linear(DIM, DIM) for _ in range(4))

    def mix(self, q, k, v, keep):
        return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(~keep, -math.inf).softmax(-1) @ v

    def forward(self, x, real):
        q, k, v = (split_heads(f(x), HEADS) for f in (self.query, self.key, self.value))
        return self.dense(merge_heads(self.mix(q, k, v, real[:, None, None])))


class AttentionV2(Attention):
    def mix(self, q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, keep)


class Layer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention, self.norm1 = attention(), nn.LayerNorm(DIM)
        self.mlp, self.norm2 = Mlp(DIM, 2 * DIM), nn.LayerNorm(DIM)

    def forward(self, x, real):
        x = self.norm1(x + self.attention(x, real))
        return self.norm2(x + self.mlp(x))


class Backbone(nn.Module):
    def __init__(self, embeddings, attention):
        super().__init__()
        self.embeddings, self.layers = embeddings, nn.ModuleList(Layer(attention) for _ in range(DEPTH))

    def forward(self, ids):
        x = self.embeddings(ids)
        for layer in self.layers:
            x = layer(x, ids != PAD)
        return x


class SentenceEncoder(nn.Module):
    def __init__(self, embeddings, attention):
        super().__init__()
        self.backbone, self.project = Backbone(embeddings, attention), nn.Linear(DIM, 32)

    def forward(self, ids):
        real = (ids != PAD)[..., None]
        return F.normalize(self.project((self.backbone(ids) * real).sum(1) / real.sum(1)), dim=-1)


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a = as_if_trained(SentenceEncoder(Embeddings(), Attention))
    b = SentenceEncoder(EmbeddingsV2(0 if faulty else PAD + 1), AttentionV2).eval()
    b.load_state_dict(a.state_dict())
    ids = torch.randint(2, VOCAB, (3, 16))
    ids[1, 11:] = ids[2, 7:] = PAD
    return {"a": a, "b": b, "inputs": (ids,)}


def witness(faulty: bool) -> bool:
    case = build(faulty)
    with torch.no_grad():
        want, got = case["a"](*case["inputs"]), case["b"](*case["inputs"])
    return bool((want - got).norm() / want.norm() > 1e-5)
