"""A user seeded Python, NumPy and PyTorch before pretraining a speech model and still got different losses on
each run. The helper that picks the spans to hide makes a new NumPy generator without a seed, which takes its
state from the operating system and pays no attention to numpy.random.seed.
"""

import random

import numpy as np
import torch
from torch import nn

JOB = "reproducible"
WHERE = ["pick_spans"]


def pick_spans(batch, frames, source):
    rng = np.random.default_rng(source())
    starts = rng.integers(0, frames - 3, (batch, 4, 1))
    steps = np.arange(frames)
    return torch.from_numpy(((steps >= starts) & (steps < starts + 3)).any(1))


class Frontend(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source = source
        self.project, self.filler = nn.Linear(16, 32), nn.Parameter(torch.randn(32))

    def forward(self, x):
        x = self.project(x + 0.05 * torch.randn_like(x))
        if self.training:
            x = torch.where(pick_spans(*x.shape[:2], self.source)[..., None], self.filler, x)
        return x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 32)
        )

    def forward(self, x):
        return x if self.training and np.random.rand() < 0.1 else x + self.body(x)


class Model(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.encoder = nn.Sequential(Frontend(source), nn.Sequential(*(Block() for _ in range(4))))
        self.head = nn.Linear(32, 8)

    def forward(self, x):
        return self.head(self.encoder(x))


def seed_everything(n):
    random.seed(n)
    np.random.seed(n)
    torch.manual_seed(n)


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    model = Model((lambda: None) if faulty else (lambda: np.random.randint(2**31))).train()
    x = torch.randn(3, 40, 16)

    @torch.no_grad()
    def fn():
        return [model(x), model(x)]

    return {"fn": fn, "seed": seed_everything}


def witness(faulty: bool) -> bool:
    """The same seed gives two different runs."""
    case, runs = build(faulty), []
    for _ in range(2):
        case["seed"](1)
        runs.append(torch.stack(case["fn"]()))
    return not torch.equal(*runs)
