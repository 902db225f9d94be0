"""A row scored alone came out slightly different from the same row scored in a batch. One layer rounds its
input to eight bits with a scale taken from the largest value in the entire batch, so the other rows
decide how this one is rounded.
"""

import torch
import torch.nn.functional as F
from torch import nn

JOB = "check"
WHERE = ["trunk.blocks.2.inner.0"]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.inner = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        return x + self.inner(self.norm(x))


class Trunk(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Net(nn.Module):
    def __init__(self, features=10, width=24):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(features, width), nn.Tanh())
        self.trunk = Trunk(width, 4)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4))

    def forward(self, rows):
        return self.head(self.trunk(self.stem(rows)))


class Dense(nn.Linear):
    def __init__(self, width, dims):
        super().__init__(width, width)
        self.dims = dims

    def forward(self, x):
        step = x.detach().abs().amax(self.dims, keepdim=True).clamp_min(1e-8) / 127
        rounded = (x / step).round() * step
        return super().forward(x + (rounded - x).detach())


def fit(model, inputs, steps=5, lr=0.05, after_step=None):
    """A few gradient steps towards a fixed random target; returns the model in eval mode."""
    model.train()
    params = [p for p in model.parameters() if p.requires_grad]
    target = None
    for _ in range(steps):
        out = model(*[t.clone() for t in inputs])
        if target is None:
            target = torch.randn_like(out)
        grads = torch.autograd.grad(F.mse_loss(out, target), params, allow_unused=True)
        with torch.no_grad():
            for p, g in zip(params, grads, strict=False):
                if g is not None:
                    p.sub_(lr * g)
        if after_step:
            after_step()
    return model.eval()


def run(model, inputs):
    with torch.no_grad():
        return model(*inputs)


def gap(a, b):
    return float((a - b).abs().max() / a.abs().max())


def make(faulty):
    net = Net()
    net.trunk.blocks[2].inner[0] = Dense(24, (0, 1) if faulty else (1,))
    return net


def build(faulty):
    torch.manual_seed(7)
    inputs = (torch.randn(6, 10),)
    model = fit(make(faulty), inputs)
    return {"model": model, "inputs": inputs, "fresh": lambda: make(faulty)}


def effect(faulty):
    case = build(faulty)
    model, (rows,) = case["model"], case["inputs"]
    return gap(run(model, (rows,)), torch.cat([run(model, (row[None],)) for row in rows]))


def witness(faulty):
    return effect(faulty) > 1e-5
