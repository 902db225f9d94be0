"""Generated networks on [batch, length, width]. Each layer can also be written out in another way."""

import copy
import math
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

TOKENS = 11


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Convolution(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class Dropout(nn.Dropout):
    """Torch lays a mask out in the order of its input's memory, which a rewrite may change."""

    def forward(self, x):
        return super().forward(x.contiguous())


class BatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


class Recurrence(nn.RNN):
    def forward(self, x):
        return super().forward(x)[0]


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, x):
        q, k, v = self.project(x)[:, None].chunk(3, -1)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]


def _attention(self, x):
    q, k, v = self.project(x).chunk(3, -1)
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf).softmax(-1) @ v


def _layer_norm(self, x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + self.eps).sqrt() * self.weight + self.bias


def _batch_norm(self, x):
    mean, var = (
        (x.mean((0, 1)), x.var((0, 1), correction=0))
        if self.training
        else (self.running_mean, self.running_var)
    )
    return (x - mean) * (self.weight * (var + self.eps).rsqrt()) + self.bias


def _convolution(self, x):
    windows = functional.pad(x, (0, 0, 1, 1)).unfold(1, 3, 1)
    return torch.einsum("blik,oik->blo", windows, self.weight) + self.bias


def _recurrence(self, x):
    states = [torch.zeros_like(x[:, 0])]
    for step in (x @ self.weight_ih_l0.T + self.bias_ih_l0 + self.bias_hh_l0).unbind(1):
        states.append((step + states[-1] @ self.weight_hh_l0.T).tanh())
    return torch.stack(states[1:], 1)


# By name: how to build it for a width, and its forward in other words.
LAYERS = {
    "linear": (
        lambda w: nn.Linear(w, w),
        lambda self, x: self.bias + (x[..., None, :] * self.weight).sum(-1),
    ),
    "layer norm": (nn.LayerNorm, _layer_norm),
    "batch norm": (BatchNorm, _batch_norm),
    "convolution": (lambda w: Convolution(w, w, 3, padding=1), _convolution),
    "attention": (Attention, _attention),
    "recurrence": (lambda w: Recurrence(w, w, batch_first=True), _recurrence),
    "gelu": (lambda w: nn.GELU(), lambda self, x: x / 2 * (1 + torch.erf(x / math.sqrt(2)))),
    "silu": (lambda w: nn.SiLU(), lambda self, x: x / (1 + torch.exp(-x))),
    "relu": (lambda w: nn.ReLU(), lambda self, x: (x + x.abs()) / 2),
    "tanh": (lambda w: nn.Tanh(), lambda self, x: 2 * torch.sigmoid(2 * x) - 1),
    "softmax": (lambda w: nn.Softmax(-1), lambda self, x: (x - x.logsumexp(-1, keepdim=True)).exp()),
    "dropout": (
        lambda w: Dropout(0.2),
        lambda self, x: functional.dropout(x.contiguous(), self.p, self.training),
    ),
}
_EMBEDDING = lambda self, x: functional.one_hot(x, TOKENS).to(self.weight) @ self.weight  # noqa: E731
_REWRITES = {type(build(2)): forward for build, forward in LAYERS.values()} | {nn.Embedding: _EMBEDDING}


@dataclass(frozen=True)
class Network:
    layers: list
    """Names, and lists of names for residual blocks."""
    shape: tuple[int, int, int]
    tokens: bool
    training: bool
    dtype: torch.dtype
    seed: int

    def build(self):
        """With new weights on each call."""
        width = self.shape[-1]

        def layer(entry):
            return Residual(*map(layer, entry)) if isinstance(entry, list) else LAYERS[entry][0](width)

        first = nn.Embedding(TOKENS, width) if self.tokens else nn.Linear(width, width)
        model = nn.Sequential(first, *map(layer, self.layers))
        with torch.no_grad():  # norms start as the identity, which would hide mistakes
            for tensor in model.state_dict().values():
                if tensor.is_floating_point():
                    tensor += 0.1 * torch.rand_like(tensor)
        return model.to(self.dtype).train(self.training)

    def with_inputs(self):
        torch.manual_seed(self.seed)
        x = torch.randint(TOKENS, self.shape[:2]) if self.tokens else torch.randn(self.shape).to(self.dtype)
        return self.build(), x


def networks(dtypes=(torch.float32, torch.float64, torch.bfloat16)):
    names = st.sampled_from(list(LAYERS))
    return st.builds(
        Network,
        layers=st.lists(names | st.lists(names, min_size=1, max_size=3), min_size=1, max_size=5),
        shape=st.tuples(*map(st.sampled_from, ([2, 1, 3], [5, 2, 3], [8, 3, 5, 16]))),
        tokens=st.booleans(),
        training=st.booleans(),
        dtype=st.sampled_from(dtypes),
        seed=st.sampled_from(range(1000)),
    )


def layer_paths(model):
    return [path for path, layer in model.named_modules() if type(layer) in _REWRITES]


def _with_forward(layer, forward):
    layer.__class__ = type(type(layer).__name__, (type(layer),), {"forward": forward})


def rewritten(model, paths):
    """An algebraically equal copy."""
    model = copy.deepcopy(model)
    for layer in map(model.get_submodule, paths):
        _with_forward(layer, _REWRITES[type(layer)])
    return model


def changed(model, path, size, *, in_weights):
    """A copy with one change at `path`, and the place that a finding should name."""
    model = copy.deepcopy(model)
    layer = model.get_submodule(path)
    if in_weights and (parameters := list(layer.named_parameters(recurse=False))):
        name, weight = parameters[0]
        with torch.no_grad():
            weight += size * weight.abs().mean() * torch.randn_like(weight)
        return model, f"{path}.{name}"
    forward = type(layer).forward
    _with_forward(layer, lambda self, x: (y := forward(self, x)) + size * torch.sin(3 * y))
    return model, path


def true_gap(a, b, x):
    """By plain PyTorch, in float64."""
    outputs = []
    for model in (a, b):
        torch.manual_seed(0)
        outputs.append(copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x).detach())
    return float((outputs[0] - outputs[1]).norm() / outputs[0].norm().clamp(min=1e-30))
