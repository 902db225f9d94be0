"""Calling the model twice on one tensor gave two answers, and the tensor itself had changed. The front end
adds a position table in place to what it receives, which after a crop is still a view of the caller's
data.
"""

import torch
import torch.nn.functional as F
from torch import nn

JOB = "check"
WHERE = ["front.1"]


class Cell(nn.Module):
    def __init__(self, width, dilation):
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation)
        self.norm = nn.GroupNorm(1, width)
        self.post = nn.Sequential(nn.GELU(), nn.Conv1d(width, width, 1))

    def forward(self, x):
        return x + self.post(self.norm(self.conv(x)))


class Tower(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cells = nn.Sequential(*(Cell(width, d) for d in (1, 2, 4)))

    def forward(self, x):
        return self.cells(x)


class Net(nn.Module):
    def __init__(self, channels=6, width=12):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(channels, width, 5, padding=2), nn.GELU())
        self.tower = Tower(width)
        self.head = nn.Conv1d(width, 3, 1)

    def forward(self, signal):
        return self.head(self.tower(self.front(signal)))


class Crop(nn.Module):
    def forward(self, x):
        return x[..., 2:-2]


class Offset(nn.Module):
    def __init__(self, channels, length=64):
        super().__init__()
        self.table = nn.Parameter(0.1 * torch.randn(channels, length))

    def forward(self, x):
        x += self.table[:, : x.shape[-1]]
        return x


class OffsetB(Offset):
    def forward(self, x):
        return x + self.table[:, : x.shape[-1]]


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
    net.front = nn.Sequential(Crop(), (Offset if faulty else OffsetB)(6), *net.front)
    return net


def build(faulty):
    torch.manual_seed(8)
    inputs = (torch.randn(4, 6, 20),)
    model = fit(make(faulty), inputs)
    return {"model": model, "inputs": inputs, "fresh": lambda: make(faulty)}


def effect(faulty):
    case = build(faulty)
    return gap(run(case["model"], case["inputs"]), run(case["model"], case["inputs"]))


def witness(faulty):
    case = build(faulty)
    kept = case["inputs"][0].clone()
    run(case["model"], case["inputs"])
    return not torch.equal(kept, case["inputs"][0])
