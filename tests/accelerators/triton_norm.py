"""An RMS norm, and the same as a Triton kernel that is launched outside torch.library."""

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def rms(X, W, Y, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    x = tl.load(X + at).to(tl.float32)
    # Not tl.sum, which cannot be interpreted if torch has imported Triton before TRITON_INTERPRET was set.
    tl.store(Y + at, x / tl.sqrt(tl.reduce(x * x, 0, add) / N + 1e-6) * tl.load(W + tl.arange(0, N)))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(64) + 0.5)

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class FusedNorm(Norm):
    def forward(self, x):
        y = torch.empty_like(x)
        rms[(x.numel() // 64,)](x, self.weight, y, 64)
        return y
