"""The user fine-tuned with an early stage frozen in eval mode, and its BatchNorm statistics began to move
after the first validation. The validation routine restores only the root's mode, and train() then
recurses into the frozen stage.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

JOB = "unchanged"
WHERE = ["body.0"]


class Unit(nn.Module):
    def __init__(self, cin, cout, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(cin, cout, 3, stride, 1, bias=False)
        self.norm = nn.BatchNorm2d(cout)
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
    torch.manual_seed(14)
    inputs = (torch.randn(4, 3, 12, 12),)
    held_out = torch.randn(4, 3, 12, 12)
    model = fit(Net(), inputs).train()
    model.body[0].eval().requires_grad_(False)

    def validate():
        modes = {module: module.training for module in model.modules()}
        score = float(run(model.eval(), (held_out,)).square().mean())
        if faulty:
            model.train(modes[model])
        else:
            for module, mode in modes.items():
                module.training = mode
        return score

    return {"model": model, "inputs": inputs, "operation": validate}


def effect(faulty):
    """Change in the output in the modes the model is left in; eval-mode output is unaffected."""
    case = build(faulty)
    before = run(copy.deepcopy(case["model"]), case["inputs"])
    case["operation"]()
    return gap(before, run(case["model"], case["inputs"]))


def witness(faulty):
    return effect(faulty) > 1e-5
