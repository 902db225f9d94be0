"""The user seeded torch, NumPy and Python, and two train-mode passes still disagreed, while eval was stable.
A masking layer draws from its own NumPy generator, which none of those seeds reaches."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

JOB = "check"
WHERE = ["tower.cells.0.post.0"]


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


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.source = np.random.default_rng()

    def draw(self, x):
        return torch.as_tensor(self.source.random((x.shape[0], 1, x.shape[2]))).to(x)

    def forward(self, x):
        x = F.gelu(x)
        return x * (self.draw(x) > 0.2) if self.training else x


class GateB(Gate):
    def __init__(self):
        nn.Module.__init__(self)

    def draw(self, x):
        return torch.rand_like(x[:, :1])


def fit(model, inputs, steps=5, lr=0.05, after_step=None):
    """A few plain gradient steps towards a fixed random target; returns the model in eval mode."""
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
    net.tower.cells[0].post[0] = Gate() if faulty else GateB()
    return net


def build(faulty):
    torch.manual_seed(11)
    inputs = (torch.randn(4, 6, 20),)
    model = make(faulty)
    if faulty:  # only so that this case is the same on every run
        model.tower.cells[0].post[0].source = np.random.default_rng(0)
    return {"model": fit(model, inputs), "inputs": inputs, "fresh": lambda: make(faulty)}


def effect(faulty):
    case = build(faulty)
    outputs = []
    for _ in range(2):
        torch.manual_seed(0)
        np.random.seed(0)
        outputs.append(run(case["model"].train(), case["inputs"]))
    return gap(*outputs)


def witness(faulty):
    return effect(faulty) > 1e-5
