"""After the user drew one saliency map, memory grew with every later prediction although the outputs were
right. The helper's forward hook is never removed, so it keeps collecting activations.
"""

import torch
import torch.nn.functional as F
from torch import nn

JOB = "unchanged"
WHERE = ["body.2.entry"]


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


class Recorder:
    def __init__(self):
        self.seen = []

    def __call__(self, module, args, output):
        self.seen.append(output)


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


def build(faulty):
    torch.manual_seed(16)
    inputs = (torch.randn(4, 3, 12, 12),)
    model = fit(Net(), inputs)

    def saliency():
        recorder = Recorder()
        handle = model.body[2].entry.register_forward_hook(recorder)
        with torch.enable_grad():
            score = model(*inputs)[:, 0].sum()
            features = recorder.seen.pop()
            (slope,) = torch.autograd.grad(score, features)
        if not faulty:
            handle.remove()
        return (slope.mean((2, 3), keepdim=True) * features.detach()).sum(1).relu()

    return {"model": model, "inputs": inputs, "operation": saliency}


def witness(faulty):
    case = build(faulty)
    case["operation"]()
    run(case["model"], case["inputs"])
    return any(hook.seen for module in case["model"].modules() for hook in module._forward_hooks.values())
