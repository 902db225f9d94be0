"""The model passed every test on a laptop and crashed with a device mismatch on the first GPU batch. A
small recurrent layer creates its starting state inside forward without naming a device.
"""

import torch
import torch.nn.functional as F
from torch import nn

JOB = "check"
WHERE = ["tower.cells.2.post.0"]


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


class Scan(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = nn.Conv1d(width, width, 1)
        self.value = nn.Conv1d(width, width, 1)

    def start(self, x):
        return torch.zeros(x.shape[:2], dtype=x.dtype)

    def forward(self, x):
        gate, value = self.gate(x).sigmoid(), self.value(x).tanh()
        state, states = self.start(x), []
        for t in range(x.shape[-1]):
            state = gate[..., t] * state + (1 - gate[..., t]) * value[..., t]
            states.append(state)
        return torch.stack(states, -1)


class ScanB(Scan):
    def start(self, x):
        return x.new_zeros(x.shape[:2])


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


def make(faulty):
    net = Net()
    net.tower.cells[2].post[0] = (Scan if faulty else ScanB)(12)
    return net


def build(faulty):
    torch.manual_seed(9)
    inputs = (torch.randn(4, 6, 20),)
    model = fit(make(faulty), inputs)
    return {"model": model, "inputs": inputs, "fresh": lambda: make(faulty)}


def witness(faulty):
    """The meta device stands in for a GPU."""
    case = build(faulty)
    model = case["model"].to("meta")
    try:
        run(model, [t.to("meta") for t in case["inputs"]])
    except RuntimeError as error:
        return "device" in str(error)
    return False
