"""In a port where no module keeps its name, a fault is placed where it is made, not where paths next join."""

import copy
import operator

import pytest
import torch
from nets import VOCAB, WIDTH, Attention, only_finding, tokens
from torch import nn

import stillsame


class PostNormBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.norm1, self.norm2 = Attention(), nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.act, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = self.norm1(x + self.attn(x))
        return self.norm2(x + self.down(self.act(self.up(x))))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(*(PostNormBlock() for _ in range(3)))
        # The second is given normalised values, so its variance does not move with an earlier fault.
        self.norms = nn.Sequential(nn.LayerNorm(WIDTH, eps=1e-12), nn.LayerNorm(WIDTH, eps=0.1))

    def forward(self, ids):
        return self.norms(self.blocks(self.embed(ids)))


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = Encoder(), Encoder()

    def forward(self, ids):
        return self.left(ids) @ self.right(ids).mT


class ShutGate(nn.Module):
    """The gate is one half whatever it is given."""

    def __init__(self):
        super().__init__()
        self.embed, self.first = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        nn.init.normal_(self.gate.weight, std=1e-8)

    def forward(self, ids):
        x = self.second(self.first(self.embed(ids)).tanh())
        return x * self.gate(x).sigmoid()


def renamed(model):
    for module in [m for m in model.modules() if not type(m).__module__.startswith("torch.")]:
        names = {old: f"part{place}" for place, old in enumerate(module._modules)}
        module._modules = {names[old]: child for old, child in module._modules.items()}
        aliases = {old: property(operator.attrgetter(new)) for old, new in names.items()}
        module.__class__ = type("Ported", (type(module),), aliases)
    return model


def bent(x):
    return x + 1e-3 * torch.sin(5 * x)


def in_weight(layer):
    layer.weight.data += 1e-4 * layer.weight.data.flip(0)


def at_end(layer):
    forward = type(layer).forward
    layer.__class__ = type("Changed", (type(layer),), {"forward": lambda self, x: bent(forward(self, x))})


def at_start(layer):
    forward = type(layer).forward
    layer.__class__ = type("Changed", (type(layer),), {"forward": lambda self, x: forward(self, bent(x))})


def report_on(kind, fault=None, *paths):
    port = copy.deepcopy(model := kind().eval())
    for path in paths:
        fault(port.get_submodule(path))
    return stillsame.compare(model, renamed(port), tokens())


@pytest.mark.parametrize("kind", [Encoder, TwoTowers, ShutGate])
def test_new_names_alone_change_nothing(kind):
    assert report_on(kind).verdict == "same"


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (Encoder, "blocks.0.attn.v"),
        (ShutGate, "first"),
        (TwoTowers, "left.embed"),
        (TwoTowers, "right.embed"),
    ],
)
def test_a_later_value_that_agrees_all_the_same_does_not_clear_an_early_fault(kind, path):
    finding = only_finding(report_on(kind, in_weight, path))
    assert (finding.where, finding.confirmed) == (path, True)
    assert f"the weight {path}.weight differs" in finding.message


@pytest.mark.parametrize(
    ("fault", "path", "words"),
    [
        (at_end, "blocks.0.norm2", "at the end of this layer"),  # q, k, v and the residual all use it
        (at_end, "blocks.1.attn.v", "at the end of this layer"),
        (at_start, "blocks.1.attn.q", "at the start of this layer"),  # k and v get the sound values
        (at_start, "blocks.1.act", "at the start of this layer"),
    ],
)
def test_extra_steps_are_one_finding_at_the_layer_that_takes_them(fault, path, words):
    finding = only_finding(report_on(Encoder, fault, path))
    assert (finding.where, finding.confirmed) == (path, True) and words in finding.message


def test_extra_steps_are_listed_for_the_blocks_that_have_them():
    finding = only_finding(report_on(Encoder, at_end, "blocks.0.norm1", "blocks.2.norm1"))
    assert (finding.where, finding.confirmed) == ("blocks.0.norm1", True)
    assert finding.evidence["also_at"] == ["blocks.2.norm1"]
