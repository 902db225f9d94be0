"""The WeightDropout fault without fastai, for any torch.

build("lstm"):   swaps nn.LSTM's weight through _parameters. Fails on torch 1.4, not on 2.13.
build("cached"): an analogue, not the upstream bug. A layer keeps its own list of weights and
                 refreshes it only in _apply, as nn.LSTM did in torch 1.4. Fails on every torch.
"""

import torch
from torch import nn
from torch.nn import functional as F


class CachingLinear(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self._cache = [self.weight, self.bias]

    def _apply(self, *args, **kwargs):
        result = super()._apply(*args, **kwargs)
        self._cache = [self.weight, self.bias]
        return result

    def forward(self, x):
        return F.linear(x, *self._cache)


class DropWeight(nn.Module):
    def __init__(self, inner, target):
        super().__init__()
        self.inner, self.target = inner, target
        self.raw = nn.Parameter(getattr(inner, target).data)

    def forward(self, x):
        self.inner._parameters[self.target] = F.dropout(self.raw, 0.2, self.training)
        out = self.inner(x)
        return out[0] if isinstance(out, tuple) else out


def build(kind="cached", steps=40):
    torch.manual_seed(0)
    if kind == "lstm":
        model = DropWeight(nn.LSTM(8, 8), "weight_hh_l0")
    else:
        model = DropWeight(CachingLinear(8), "weight")
    model.double().float()  # reallocates every parameter, as a move to a GPU does
    x = torch.randn(6, 4, 8)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        optimiser.zero_grad()
        F.mse_loss(model(x), x.roll(1, 0).tanh()).backward()
        optimiser.step()
    return model.eval(), (x,)
