"""One version of a class keeps a function where the other has a child module."""

import torch
from torch import nn

import stillsame


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def forward(self, x):
        return self.act(x)


def test_the_function_is_named_and_its_twin_is_same():
    x, module = torch.randn(3, 4), Block(nn.Tanh()).eval()
    assert stillsame.compare(Block(torch.tanh).eval(), module, x).verdict == "same"
    (finding,) = stillsame.compare(Block(torch.sigmoid).eval(), module, x).findings
    assert (finding.where, finding.confirmed) == ("act", True)
    assert "act" not in vars(module)
