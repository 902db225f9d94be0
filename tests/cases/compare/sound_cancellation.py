"""A user folded the input standardisation of a sensor model into its first layer and the outputs moved in
the fourth digit. Nothing is wrong with the algebra: readings near 1000 that vary by about 1 are now
multiplied first and centred afterwards, so large terms cancel and leave their rounding behind.
"""

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
WHERE = []
SENSORS, DIM = 24, 48


def as_if_trained(model):
    """Move weights, norm parameters and running statistics away from their defaults."""
    with torch.no_grad():
        for m in model.modules():
            if isinstance(m, (nn.Linear, nn.Conv1d, nn.Conv2d)):
                m.weight.normal_(0, m.weight[0].numel() ** -0.5)
            elif "Norm" in type(m).__name__:
                m.weight.uniform_(0.7, 1.3)
                if getattr(m, "bias", None) is not None:
                    m.bias.normal_(0, 0.1)
                if getattr(m, "running_var", None) is not None:
                    m.running_mean.normal_(0, 0.2)
                    m.running_var.uniform_(0.5, 1.5)
    return model.eval()


class Mlp(nn.Module):
    def __init__(self, dim, hidden):
        super().__init__()
        self.fc1 = nn.Linear(dim, hidden)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden, dim)

    def forward(self, x):
        return self.fc2(self.act(self.fc1(x)))


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", 1000 + 20 * torch.randn(SENSORS))
        self.register_buffer("spread", 0.5 + torch.rand(SENSORS))
        self.project = nn.Linear(SENSORS, DIM)

    def forward(self, x):
        return self.project((x - self.centre) / self.spread)


class StemV2(Stem):
    def forward(self, x):
        weight = self.project.weight / self.spread
        return F.linear(x, weight, self.project.bias - weight @ self.centre)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(DIM), Mlp(DIM, 2 * DIM)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Forecaster(nn.Module):
    def __init__(self, stem):
        super().__init__()
        self.stem, self.blocks = stem(), nn.Sequential(*(Block() for _ in range(3)))
        self.head = nn.Linear(DIM, 6)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a, b = as_if_trained(Forecaster(Stem)), Forecaster(StemV2).eval()
    b.load_state_dict(a.state_dict())
    return {"a": a, "b": b, "inputs": (a.stem.centre + a.stem.spread * torch.randn(16, SENSORS),)}


def witness(faulty: bool) -> bool:
    """In float64 the gap vanishes, so it was rounding."""
    case = build(faulty)
    inputs = [x.double() if x.is_floating_point() else x for x in case["inputs"]]
    with torch.no_grad():
        want, got = case["a"].double()(*inputs), case["b"].double()(*inputs)
    return bool((want - got).norm() / want.norm() > 1e-9)
