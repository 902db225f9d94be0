"""A user ported a mobile image classifier from a framework with "same" padding; all shapes matched and
accuracy fell. With stride 2 on an even-sized map the original pads only at the bottom and right, while
the port pads all round, so it samples a grid that is one pixel off. Odd-sized maps and stride 1 agree.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
WHERE = ["features.2.spatial.conv"]
PLAN = [(8, 8, 1), (8, 12, 1), (12, 16, 2), (16, 16, 1), (16, 24, 2)]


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


class Conv(nn.Conv2d):
    def margins(self, x):
        out = []
        for n in (x.shape[-1], x.shape[-2]):
            total = max((math.ceil(n / self.stride[0]) - 1) * self.stride[0] + self.kernel_size[0] - n, 0)
            out += [total // 2, total - total // 2]
        return out

    def forward(self, x):
        return super().forward(F.pad(x, self.margins(x)))


class ConvV2(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight, None, self.stride, self.kernel_size[0] // 2, 1, self.groups)


class ConvV3(nn.Conv2d):
    def forward(self, x):
        y = F.conv2d(x, self.weight, None, 1, self.kernel_size[0] // 2, 1, self.groups)
        step = self.stride[0]
        return y[..., (x.shape[-2] - 1) % step :: step, (x.shape[-1] - 1) % step :: step]


class NormV2(nn.BatchNorm2d):
    def forward(self, x):
        scale = self.weight / (self.running_var + self.eps).sqrt()
        return (x - self.running_mean[:, None, None]) * scale[:, None, None] + self.bias[:, None, None]


class Unit(nn.Module):
    def __init__(self, kit, cin, cout, size=1, stride=1, groups=1, act=True):
        super().__init__()
        self.conv = kit[0](cin, cout, size, stride, groups=groups, bias=False)
        self.norm, self.act = kit[1](cout, eps=1e-3), nn.ReLU6() if act else nn.Identity()

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))


class Block(nn.Module):
    def __init__(self, kit, cin, cout, stride):
        super().__init__()
        self.expand = Unit(kit, cin, 3 * cin)
        self.spatial = Unit(kit, 3 * cin, 3 * cin, 3, stride, groups=3 * cin)
        self.project = Unit(kit, 3 * cin, cout, act=False)

    def forward(self, x):
        y = self.project(self.spatial(self.expand(x)))
        return x + y if x.shape == y.shape else y


class Classifier(nn.Module):
    def __init__(self, *kit):
        super().__init__()
        self.stem = Unit(kit, 3, 8, 3, 2)
        self.features = nn.Sequential(*(Block(kit, *row) for row in PLAN))
        self.head = nn.Linear(24, 10)

    def forward(self, x):
        return self.head(self.features(self.stem(x)).mean((2, 3)))


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a = as_if_trained(Classifier(Conv, nn.BatchNorm2d))
    b = Classifier(ConvV2 if faulty else ConvV3, NormV2).eval()
    b.load_state_dict(a.state_dict())
    return {"a": a, "b": b, "inputs": (torch.randn(2, 3, 31, 31),)}  # 31 is odd, so the stem agrees


def witness(faulty: bool) -> bool:
    case = build(faulty)
    with torch.no_grad():
        want, got = case["a"](*case["inputs"]), case["b"](*case["inputs"])
    return bool((want - got).norm() / want.norm() > 1e-5)
