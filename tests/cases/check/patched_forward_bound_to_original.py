"""The user kept a deep copy as a best-so-far snapshot, and its predictions kept moving as the original
trained on. One unit had its forward replaced by a wrapper holding a weak reference to the module;
deepcopy leaves that reference pointing at the original, and pickling refuses it.
"""

import copy
import functools
import weakref

import torch
import torch.nn.functional as F
from torch import nn

JOB = "check"
WHERE = ["body.1.inner"]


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


class Handle:
    def __init__(self, module):
        self.module = module

    def __call__(self):
        return self.module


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


def wrapped_forward(handle, x):
    module = handle()
    return type(module).forward(module, x.contiguous())


def make(faulty):
    net = Net()
    unit = net.body[1].inner
    unit.forward = functools.partial(wrapped_forward, weakref.ref(unit) if faulty else Handle(unit))
    return net


def build(faulty):
    torch.manual_seed(4)
    inputs = (torch.randn(4, 3, 12, 12),)
    model = fit(make(faulty), inputs)
    return {"model": model, "inputs": inputs, "fresh": lambda: make(faulty)}


def effect(faulty):
    case = build(faulty)
    snapshot = copy.deepcopy(case["model"])
    before = run(snapshot, case["inputs"])
    fit(case["model"], case["inputs"], steps=10, lr=0.2)
    return gap(before, run(snapshot, case["inputs"]))


def witness(faulty):
    return effect(faulty) > 1e-5
