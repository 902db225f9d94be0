"""Models for the tests of traces. Their weights come from a formula, so no generator's stream matters."""

import torch
from torch import nn

import stillsame


def wave(*shape, phase=0.0, size=1.0):
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return ((steps * steps * 37 + steps * 11 + phase * 101) % 257 / 128 - 1).reshape(shape).float() * size


def filled(model):
    with torch.no_grad():
        for number, parameter in enumerate(model.parameters()):
            parameter.copy_(wave(*parameter.shape, phase=number, size=2 * parameter.shape[-1] ** -0.5))
    return model.eval()


class Block(nn.Module):
    def __init__(self, eps, approximate):
        super().__init__()
        self.norm = nn.LayerNorm(16, eps=eps)
        self.up, self.act, self.down = nn.Linear(16, 32), nn.GELU(approximate), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, eps=1e-5, approximate="none"):
        super().__init__()
        self.blocks = nn.Sequential(Block(eps, approximate), Block(eps, approximate))
        self.head = nn.Linear(16, 10)

    def forward(self, x, attention_mask=None):
        return self.head(self.blocks(x))


def stack(**settings):
    return filled(Stack(**settings))


def batch():
    return wave(3, 7, 16, phase=40)


def diffed(folder, a, b, inputs=None, inputs_b=None, full=False, **options):
    inputs = batch() if inputs is None else inputs
    stillsame.record(a, inputs, folder / "a.trace", full=full)
    stillsame.record(b, inputs if inputs_b is None else inputs_b, folder / "b.trace", full=full)
    return stillsame.diff(folder / "a.trace", folder / "b.trace", **options)


def with_forward(model, path, change):
    """Changes a layer's code and none of its attributes: `change(forward, x)` gives the new result."""
    layer = model.get_submodule(path)
    kind = type(layer)
    methods = {"forward": lambda self, x: change(lambda y: kind.forward(self, y), x)}
    layer.__class__ = type(kind.__name__, (kind,), methods)
    return model
