"""A user drew several train-mode passes to estimate uncertainty, and from the second pass on they were all
the same. One layer wants a fixed random projection and gets its generator from torch.manual_seed, which also
resets the global generator, so every dropout mask drawn afterwards repeats.
"""

import torch
from torch import nn

JOB = "reproducible"
WHERE = ["Features"]


class Features(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared

    def forward(self, x):
        source = torch.manual_seed(7) if self.shared else torch.Generator().manual_seed(7)
        angles = x @ torch.randn(x.shape[-1], 16, generator=source) / x.shape[-1] ** 0.5
        return torch.cat([angles.cos(), angles.sin()], -1)


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.body = nn.Sequential(nn.Linear(32, 32), inner, nn.Dropout(0.2), nn.Linear(32, 32))

    def forward(self, x):
        return x + self.body(self.norm(x))


class Model(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(12, 32), nn.Dropout(0.1))
        self.trunk = nn.Sequential(
            Block(nn.GELU()), Block(Features(shared)), Block(nn.GELU()), Block(nn.GELU())
        )
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.trunk(self.stem(x)))


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    model, x = Model(faulty).train(), torch.randn(6, 12)

    @torch.no_grad()
    def fn():
        return [model(x) for _ in range(4)]

    return {"fn": fn, "seed": torch.manual_seed}


def witness(faulty: bool) -> bool:
    """Two draws of one run that should be independent are identical."""
    case = build(faulty)
    case["seed"](1)
    draws = case["fn"]()
    return any(torch.equal(x, y) for i, x in enumerate(draws) for y in draws[:i])
