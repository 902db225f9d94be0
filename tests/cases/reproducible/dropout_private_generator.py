"""A user set every seed before each of two training passes in one process and got different activations. The
fused dropout-and-add layer keeps a random state of its own, set up once when it is first used, and later
seeding never reaches it. The ordinary dropout layers in the same model do obey the seed.
"""

import random

import numpy as np
import torch
from torch import nn

JOB = "reproducible"
WHERE = ["Merge"]


class Merge(nn.Module):
    def __init__(self, rate, index, persistent):
        super().__init__()
        self.rate, self.index, self.persistent, self._state = rate, index, persistent, None

    def forward(self, x, branch):
        if not self.training:
            return x + branch
        if self.persistent and self._state is None:
            self._state = torch.Generator().manual_seed(1000 + self.index)
        keep = torch.rand(branch.shape, generator=self._state) >= self.rate
        return torch.addcmul(x, branch, keep.to(x.dtype), value=1 / (1 - self.rate))


class Block(nn.Module):
    def __init__(self, index, persistent):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 32))
        self.merge = Merge(0.2, index, persistent)

    def forward(self, x):
        return self.merge(x, self.mlp(self.norm(x)))


class Model(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.embed = nn.Sequential(nn.Embedding(50, 32), nn.Dropout(0.1))
        self.encoder = nn.Sequential(*(Block(i, persistent) for i in range(3)))
        self.head = nn.Linear(32, 6)

    def forward(self, ids):
        return self.head(self.encoder(self.embed(ids)))


def seed_everything(n):
    random.seed(n)
    np.random.seed(n)
    torch.manual_seed(n)


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    model, ids = Model(faulty).train(), torch.randint(50, (4, 10))

    @torch.no_grad()
    def fn():
        return [model(ids), model(ids)]

    return {"fn": fn, "seed": seed_everything}


def witness(faulty: bool) -> bool:
    """The same seed gives two different runs."""
    case, runs = build(faulty), []
    for _ in range(2):
        case["seed"](1)
        runs.append(torch.stack(case["fn"]()))
    return not torch.equal(*runs)
