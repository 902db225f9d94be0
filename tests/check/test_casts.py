"""The `dtype` check casts as users do, and finds what that loses."""

import pytest
import torch
from nets import mlp, only_finding, rows, statuses
from torch import nn

import stillsame
from stillsame.backends.torch.state import casting, snapshot


class Rotary(nn.Module):
    def __init__(self, kept_as):
        super().__init__()
        turns = torch.polar(torch.ones(8), torch.arange(8) / 3)
        if kept_as == "parameter":
            self.turns = nn.Parameter(turns)
        elif kept_as == "attribute":
            self.turns = turns
        else:
            turns = torch.view_as_real(turns) if kept_as == "pairs" else turns
            self.register_buffer("turns", turns, persistent=kept_as != "unsaved buffer")

    def forward(self, x):
        turns = self.turns if self.turns.ndim == 1 else torch.view_as_complex(self.turns)
        return torch.view_as_real(x * turns).sum(-1)


@pytest.fixture(params=[False, True], ids=["small", "large"], autouse=True)
def _size(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(snapshot, "LARGEST_COPY", 32)
        monkeypatch.setattr(snapshot, "LARGE_TENSOR", 256)


@pytest.mark.parametrize("kept_as", ["buffer", "unsaved buffer", "parameter"])
def test_complex_values_that_a_cast_makes_real(kept_as):
    model = mlp(Rotary(kept_as))
    finding = only_finding(stillsame.check(model, rows(), checks="dtype"))
    assert (finding.check, finding.where, finding.confirmed) == ("dtype", "1.turns", True)
    assert model[1].turns.imag.any()


def test_also_in_a_float64_model():
    report = stillsame.check(mlp(Rotary("buffer")).double(), rows().double(), checks="dtype")
    assert only_finding(report).where == "1.turns"


@pytest.mark.parametrize("kept_as", ["pairs", "attribute"])
def test_those_that_it_leaves_alone_are_sound(kept_as):
    assert statuses(stillsame.check(mlp(Rotary(kept_as)), rows(), checks="dtype")) == {"dtype": "identical"}


def with_own(method, harm):
    def cast(self, *arguments):
        self[0].bias.data = self[0].bias.data + harm
        return getattr(nn.Sequential, method)(self, *arguments)

    return type("Net", (nn.Sequential,), {method: cast})(*mlp()).eval()


@pytest.mark.parametrize("method", ["to", "double", "float"])
def test_a_cast_method_of_the_models_own(method):
    assert only_finding(stillsame.check(with_own(method, 1), rows(), checks="dtype")).where == "0.bias"
    assert stillsame.check(with_own(method, 0), rows(), checks="dtype").verdict == "same"


def test_two_round_trips_copy_each_weight_once(monkeypatch):
    monkeypatch.setattr(snapshot, "LARGE_TENSOR", 256)
    model = with_own("double", 0)[:1]
    size = model[0].weight.nbytes
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as seen:
        casting.through_wider_dtype_deferred(model)
    assert sum(e.self_cpu_memory_usage for e in seen.events() if e.self_cpu_memory_usage >= size) == size
