"""Every public call that runs a model, on one that is healthy but writes into itself as it runs."""

import os
import random

import torch
from torch import nn

import stillsame


class Net(nn.Module):
    accident = None
    """Called in the middle of each forward pass."""

    def __init__(self, approximate="none"):
        super().__init__()
        self.table, self.norm = nn.Embedding(8, 8, max_norm=0.5), nn.BatchNorm1d(8)
        self.act, self.drop = nn.GELU(approximate), nn.Dropout()

    def forward(self, ids):
        x = self.norm(self.table(ids).flatten(0, 1)).unflatten(0, ids.shape)
        if Net.accident:
            Net.accident()
        return self.drop(self.act(x))


IDS = torch.arange(8).reshape(2, 4)


def _with(model, approximate):
    other = Net(approximate)
    other.load_state_dict(model.state_dict())
    return other


def _unchanged(model):
    with stillsame.unchanged(model, IDS) as guard:
        pass
    return guard.report


def _resume(model):
    return stillsame.check_resume(
        lambda: {"model": Net().eval()},
        lambda state: state["model"](IDS).sum(),
        save=lambda state, path: torch.save(state["model"].state_dict(), path),
        load=lambda state, path: state["model"].load_state_dict(torch.load(path)),
        steps=2,
    )


def calls_on(model):
    twin, other = _with(model, "none"), _with(model, "tanh")
    return {
        "compare": lambda: stillsame.compare(model, other, IDS),
        "gradients": lambda: stillsame.compare(model, twin, IDS, gradients=True),
        "check": lambda: stillsame.check(model, IDS, fresh=Net),
        "unchanged": lambda: _unchanged(model),
        "reproducible": lambda: stillsame.reproducible(lambda: Net()(IDS)),
        "resume": lambda: _resume(model),
        "record": lambda: stillsame.record(model, IDS, "model.trace"),
    }


def moments(total, count):
    """The same few of `total` on every run. With HUNT=50, fifty times as many."""
    count *= int(os.environ.get("HUNT", "1"))
    return sorted(random.Random(0).sample(range(total), min(count, total)))
