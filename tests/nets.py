"""Small real networks that the tests plant faults in."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH, HEADS = 50, 16, 2


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def mix(self, q, k, v):
        future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)
        return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf).softmax(-1) @ v

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.out(self.mix(q, k, v).transpose(1, 2).flatten(2))


class FusedAttention(Attention):
    def mix(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.embed(ids))))


def tokens():
    return torch.randint(VOCAB, (3, 10))


def fused(model):
    """A harmless rewrite, so that a planted fault has to be told from rounding."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if type(module) is Attention:
            module.__class__ = FusedAttention
    return model


def decoders():
    a = Decoder().eval()
    return a, fused(a)


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 4)).eval()


def mlps(middle_a, middle_b):
    """Two networks with the same outer layers."""
    a = mlp(middle_a)
    b = copy.deepcopy(a)
    b[1] = middle_b.eval()
    return a, b


def rows():
    return torch.randn(16, 8)


def convnet():
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(24, 5),
    )
    model(images())  # moves the running statistics off their defaults
    return model.eval()


def images():
    return torch.randn(4, 3, 8, 8)


def only_finding(report):
    assert report.verdict == "differs", report
    assert len(report.findings) == 1, report
    return report.findings[0]


def gist(report):
    finding = only_finding(report)
    return finding.kind, finding.where, finding.confirmed


def statuses(report):
    return {check.name: check.status for check in report.checks}


def reason(report, name):
    return next(check.reason for check in report.checks if check.name == name)
