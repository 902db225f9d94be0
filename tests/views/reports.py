"""Real reports for the views to show."""

import copy

import torch
from nets import decoders, tokens
from torch import nn

import stillsame

HOSTILE = "<script>window.pwned=1</script>[red]|`x`*y*\"'&\x1b[31m$\\frac$ @all"


def gelu_report(**options):
    a, b = decoders()
    b.blocks[1].mlp[1] = nn.GELU("tanh")
    return stillsame.compare(a, b, tokens(), **options)


def hostile_report():
    """A layer's name, its class and a setting's value are all markup."""
    a = nn.Sequential(nn.Linear(4, 4))
    a.add_module(HOSTILE.replace(".", "_"), type(HOSTILE, (nn.LayerNorm,), {})(4))
    b = copy.deepcopy(a)
    b[1].eps = 0.1
    return stillsame.compare(a, b, torch.randn(3, 4))
