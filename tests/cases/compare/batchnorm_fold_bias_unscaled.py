"""A user folded batch norms into the convolutions before deployment and saw the scores move slightly. The
folding adds a convolution's own bias without multiplying it by the norm's scale. Only the strided
convolutions have a bias, and it is small, so most layers fold correctly.
"""

import torch
import torch.nn.functional as F
from torch import nn

JOB = "compare"
# The convolution and its norm become one layer in b, so either name is right.
WHERE = ["stages.1.down.bn", "stages.1.down.conv"]
WIDTHS = (12, 20, 32)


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


def take(dst, *sources):
    """Fill one layer from one or several (stacked) layers of the reference."""
    with torch.no_grad():
        for name, p in dst.named_parameters(recurse=False):
            p.copy_(torch.cat([getattr(s, name) for s in sources]))


class Unit(nn.Module):
    def __init__(self, cin, cout, size=3, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(cin, cout, size, stride, size // 2, bias=stride > 1)
        self.bn, self.act = nn.BatchNorm2d(cout), nn.SiLU()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class Residual(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.first, self.second = Unit(c, c // 2, 1), Unit(c // 2, c)

    def forward(self, x):
        return x + self.second(self.first(x))


class Stage(nn.Module):
    def __init__(self, cin, cout):
        super().__init__()
        self.down = Unit(cin, cout, stride=1 if cin == cout else 2)
        self.blocks = nn.Sequential(Residual(cout), Residual(cout))

    def forward(self, x):
        return self.blocks(self.down(x))


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = Unit(3, WIDTHS[0])
        self.stages = nn.Sequential(*(Stage(i, o) for i, o in zip(WIDTHS[:1] + WIDTHS, WIDTHS, strict=False)))
        self.head = nn.Conv2d(WIDTHS[-1], 10, 1)

    def forward(self, x):
        return self.head(self.stages(self.stem(x)))


class Port(nn.Module):
    def __init__(self, convs):
        super().__init__()
        self.ops, self.predict = nn.ModuleList(convs), nn.Conv2d(WIDTHS[-1], 10, 1)

    def forward(self, x):
        ops = iter(self.ops)
        x = F.silu(next(ops)(x))
        for _ in WIDTHS:
            x = F.silu(next(ops)(x))
            for _ in range(2):
                h = F.silu(next(ops)(x))
                x = x + F.silu(next(ops)(h))
        return self.predict(x)


@torch.no_grad()
def fold(unit, faulty):
    conv, bn = unit.conv, unit.bn
    out = nn.Conv2d(conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding)
    scale = bn.weight * (bn.running_var + bn.eps).rsqrt()
    out.weight.copy_(conv.weight * scale[:, None, None, None])
    out.bias.copy_(bn.bias - bn.running_mean * scale)
    if conv.bias is not None:
        out.bias += conv.bias if faulty else conv.bias * scale
    return out


def build(faulty: bool) -> dict:
    torch.manual_seed(0)
    a = as_if_trained(Reference())
    units = [m for m in a.modules() if isinstance(m, Unit)]
    for unit in units:
        if unit.conv.bias is not None:  # a bias in front of a batch norm hardly trains
            nn.init.normal_(unit.conv.bias, std=5e-4)
    b = Port([fold(unit, faulty) for unit in units]).eval()
    take(b.predict, a.head)
    return {"a": a, "b": b, "inputs": (torch.randn(2, 3, 24, 24),)}


def witness(faulty: bool) -> bool:
    case = build(faulty)
    with torch.no_grad():
        want, got = case["a"](*case["inputs"]), case["b"](*case["inputs"])
    return bool((want - got).norm() / want.norm() > 1e-5)
