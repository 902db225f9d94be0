"""The user fine-tuned a head on a frozen base, saved only the trainable parameters and applied them to the
same base, but could not reproduce the predictions. Two BatchNorm layers in the frozen part kept
updating their running statistics, and those were not saved.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
WHERE = ["body.1.entry.norm", "body.2.inner.norm"]


class Unit(nn.Module):
    def __init__(self, cin, cout, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(cin, cout, 3, stride, 1, bias=False)
        self.norm = nn.GroupNorm(2, cout)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))


class Stage(nn.Module):
    def __init__(self, cin, cout, stride):
        super().__init__()
        self.entry = Unit(cin, cout, stride)
        self.inner = Unit(cout, cout)

    def forward(self, x):
        x = self.entry(x)
        return x + self.inner(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = Unit(3, 8)
        self.body = nn.Sequential(Stage(8, 8, 1), Stage(8, 12, 2), Stage(12, 16, 2))
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 5)
        )

    def forward(self, images):
        return self.head(self.body(self.stem(images)))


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
    torch.manual_seed(23)
    base = Net()
    base.body[1].entry.norm = nn.BatchNorm2d(12)
    base.body[2].inner.norm = nn.BatchNorm2d(16)
    fit(base, (torch.randn(4, 3, 12, 12),))
    base.requires_grad_(False).head.requires_grad_(True)
    inputs = (torch.randn(4, 3, 12, 12) + 0.5,)
    a = fit(copy.deepcopy(base), inputs, steps=8)

    saved = {name: p.detach() for name, p in a.named_parameters() if p.requires_grad}
    if not faulty:
        saved.update(a.named_buffers())
    b = copy.deepcopy(base)
    b.load_state_dict(saved, strict=False)
    return {"a": a, "b": b.eval(), "inputs": inputs}


def effect(faulty):
    case = build(faulty)
    return gap(run(case["a"], case["inputs"]), run(case["b"], case["inputs"]))


def witness(faulty):
    return effect(faulty) > 1e-5
