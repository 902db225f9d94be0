"""Models behind their outputs alone, and a small decoder with a switch for each known slip."""

import copy
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

_OWN = threading.local()


def hidden(model, dtype=torch.float32):
    """As a runtime would run it: on NumPy arrays, in a thread whose model and operators cannot be seen."""
    thread = ThreadPoolExecutor(1)
    thread.submit(setattr, _OWN, "model", copy.deepcopy(model).to(dtype)).result()
    return lambda x: torch.from_numpy(thread.submit(_answer, x.numpy(), dtype).result())


def _answer(x, dtype):
    with torch.no_grad():
        x = torch.from_numpy(x)
        return _OWN.model(x.to(dtype) if x.is_floating_point() else x).float().numpy()


@dataclass(frozen=True)
class Settings:
    activation: object = F.gelu
    eps: float = 1e-5
    scale: float = 1.0
    base: float = 1e4
    interleaved: bool = False
    offset: int = 0
    cap: float | None = None
    causal: bool = True
    fused: bool = False


class Block(nn.Module):
    def __init__(self, width, settings):
        super().__init__()
        self.settings = settings
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def rotated(self, x):
        pairs = x.shape[-1] // 2
        angles = torch.arange(x.shape[-2])[:, None] * self.settings.base ** (-torch.arange(pairs) / pairs)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = (x[..., ::2], x[..., 1::2]) if self.settings.interleaved else x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def forward(self, x):
        own = self.settings
        normed = F.layer_norm(x, x.shape[-1:], self.norm.weight, self.norm.bias, own.eps)
        q, k, v = self.qkv(normed).unflatten(-1, (3, -1, 16)).permute(2, 0, 3, 1, 4)
        q, k = self.rotated(q), self.rotated(k)
        if own.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=own.causal, scale=own.scale / 4)
        else:
            scores = q @ k.mT * (own.scale / 4)
            if own.cap:
                scores = torch.tanh(scores / own.cap) * own.cap
            if own.causal:
                scores = scores.masked_fill(
                    torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf
                )
            mixed = scores.softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        spread = x.float().pow(2).mean(-1, keepdim=True)
        return x + self.down(own.activation(self.up((x * torch.rsqrt(spread + own.eps)).to(x.dtype))))


class Decoder(nn.Module):
    def __init__(self, seed=0, width=64, **settings):
        super().__init__()
        torch.manual_seed(seed)
        self.settings = replace(Settings(), **settings)
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(80, width)
        self.blocks = nn.Sequential(*(Block(width, self.settings) for _ in range(2)))
        self.head = nn.Linear(width, 256, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.1 if "blocks" not in name else 1.5 * weight.shape[1] ** -0.5)
        self.eval()

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]) + self.settings.offset)
        return self.head(self.blocks(x))


def prompts(seed=0, shape=(8, 32)):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed))


def runtime(dtype):
    return hidden(Decoder(), getattr(torch, dtype))
