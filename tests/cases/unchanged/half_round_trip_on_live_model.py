"""Exporting a compact copy of the trunk nudged the predictions of the model still in memory. The export
casts the live module to half precision and back, which restores the dtype but not the lost digits.
"""

import copy
import io

import torch
import torch.nn.functional as F
from torch import nn

JOB = "unchanged"
WHERE = ["trunk"]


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


def build(faulty):
    torch.manual_seed(18)
    inputs = (torch.randn(6, 10),)
    model = fit(Net(), inputs)

    def export():
        part = model.trunk if faulty else copy.deepcopy(model.trunk)
        file = io.BytesIO()
        torch.save(part.half().state_dict(), file)
        part.float()
        return file.getvalue()

    return {"model": model, "inputs": inputs, "operation": export}


def effect(faulty):
    case = build(faulty)
    before = run(case["model"].eval(), case["inputs"])
    case = build(faulty)
    case["operation"]()
    return gap(before, run(case["model"].eval(), case["inputs"]))


def witness(faulty):
    return effect(faulty) > 1e-5
