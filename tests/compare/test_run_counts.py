"""How often `compare` runs the two models, which is most of what it costs."""

import copy

import pytest
import torch
from torch import nn

import stillsame

# Not on the model, where every run would be undone.
CALLS = []


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU("tanh")) for _ in range(3))
        self.blocks, self.head = nn.ModuleList(blocks), nn.Linear(16, 8)

    def forward(self, x):
        CALLS.append(None)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class ExactGelu(nn.Module):
    def forward(self, x):
        return nn.functional.gelu(x)


class SpelledOutGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))


def with_activation(kind):
    def change(model):
        for block in model.blocks:
            block[2] = kind()

    return change


def other_weight(model):
    model.blocks[1][1].weight.data.mul_(1.01)


@pytest.mark.parametrize(
    ("change", "kinds", "most"),
    [
        (lambda model: None, [], 2),
        (with_activation(SpelledOutGelu), [], 4),
        (with_activation(ExactGelu), ["activation-variant"], 6),
        (other_weight, ["parameter"], 7),
    ],
    ids=["identical", "harmless", "activation", "weight"],
)
def test_the_models_run_no_more_often_than_the_evidence_needs(change, kinds, most):
    a = Counted().eval()
    b = copy.deepcopy(a)
    change(b)
    CALLS.clear()
    report = stillsame.compare(a, b.eval(), torch.randn(32, 16))
    assert [finding.kind for finding in report.findings] == kinds
    assert all(finding.confirmed for finding in report.findings)
    assert 2 <= len(CALLS) <= most


@pytest.mark.parametrize("accept", [None, "parameter"])
def test_a_confirmed_cause_is_not_explained_on_every_batch_unless_it_is_accepted(accept):
    a = Counted().eval()
    b = copy.deepcopy(a)
    other_weight(b)
    first, *more = torch.randn(12, 32, 16)
    CALLS.clear()
    report = stillsame.compare(a, b, first, batches=more, accept=accept)
    assert [finding.where for finding in report.findings] == ["blocks.1.1.weight"]
    assert any("10 more batches" in note for note in report.notes) == (accept is None)
    assert (len(CALLS) <= 2 * 7 + 10 * 2) == (accept is None)
