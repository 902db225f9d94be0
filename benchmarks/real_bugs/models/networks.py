"""Small networks to export. In each, one ordinary layer among others meets a bug.

Each function sets its own seed, so that stillsame builds the weights that were exported.
"""

from collections import OrderedDict

import torch
from torch import nn


class Resize(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode

    def forward(self, x):
        return nn.functional.interpolate(x, size=(7, 7), mode=self.mode, antialias=True)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.head = (
            nn.Linear(4, 8),
            nn.GRU(8, 16, batch_first=True),
            nn.Linear(16, 3),
        )

    def forward(self, x):
        return self.head(self.middle(self.first(x))[0])


class Quarters(nn.Module):
    """The first layer of YOLOv5: every other pixel, from each of four corners."""

    def forward(self, x):
        return torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)


class DoubledBias(nn.Linear):
    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight.T, beta=2.0)


def _around(middle, channels=8):
    layers = OrderedDict(stem=nn.Conv2d(3, 8, 3, padding=1), act=nn.Tanh(), middle=middle)
    return nn.Sequential(layers | {"head": nn.Conv2d(channels, 4, 1)}).eval(), torch.randn(2, 3, 16, 16)


def resizing(mode):
    torch.manual_seed(0)
    return _around(Resize(mode))


def unshuffling():
    torch.manual_seed(0)
    return _around(nn.PixelUnshuffle(2), channels=32)


def recurrent():
    torch.manual_seed(0)
    return Tagger().eval(), torch.randn(2, 10, 4)


def rounding_up():
    torch.manual_seed(0)
    return _around(nn.AvgPool2d(3, stride=2, padding=1, ceil_mode=True))


def padded_average():
    torch.manual_seed(0)
    return _around(nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3, stride=2, count_include_pad=False)))


def padded_maximum():
    torch.manual_seed(0)
    return _around(nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(3, stride=2)))


def slicing():
    torch.manual_seed(0)
    return _around(Quarters(), channels=32)


def _with_statistics(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def doubled_bias():
    torch.manual_seed(0)
    middle = nn.Sequential(DoubledBias(16, 16), _with_statistics(nn.BatchNorm1d(16)))
    layers = OrderedDict(stem=nn.Linear(4, 16), act=nn.Tanh(), middle=middle, head=nn.Linear(16, 3))
    return nn.Sequential(layers).eval(), torch.randn(6, 4)


def normalised():
    torch.manual_seed(0)
    norm = _with_statistics(nn.BatchNorm2d(8))
    return _around(nn.Sequential(nn.Conv2d(8, 8, 3), norm))
