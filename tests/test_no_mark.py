"""No call leaves a mark on the model, the inputs, the generators or the process."""

import copy
import random
import tempfile

import numpy as np
import pytest
import torch
from marks import of_model, of_process
from torch import nn

import stillsame
from stillsame.backends.torch.state import snapshot


class Restless(nn.Module):
    """Changes all that it can on every call."""

    def __init__(self, error=None):
        super().__init__()
        self.table = nn.Embedding(8, 8, max_norm=0.5)
        self.norm, self.frozen, self.drop = nn.BatchNorm1d(8), nn.BatchNorm1d(8).eval(), nn.Dropout()
        self.lazy, self.spectral = nn.LazyLinear(8), nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.frozen.requires_grad_(False)
        self.frozen.register_forward_hook(lambda *_: None)
        self.calls, self.seen, self.total, self.array = 0, [], torch.zeros(8), np.zeros(3)
        self.generators = [torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)]
        self.error = error

    def forward(self, x):
        x.add_(
            torch.rand(1, generator=self.generators[0]).item()
            + self.generators[1].random()
            + self.generators[2].random()
        )
        self.calls += 1
        self.seen.append(self.calls)
        self.total += x[0].detach().to(self.total)
        self.array += 1
        self.last = x.detach()
        self.norm.weight.data.mul_(0.9)
        self.norm.bias.data = self.norm.bias.data + 1
        x = (
            self.drop(self.norm(x @ self.table(torch.arange(8, device=x.device))))
            * np.random.rand()
            * random.random()
        )
        if self.error:
            raise self.error
        return self.spectral(self.lazy(self.frozen(x)))


def marks(model, x):
    return {
        **of_model(model, model.total, x),
        **of_process(),
        "plain": (model.calls, list(model.seen), model.array.tolist()),
        "private": (
            model.generators[0].get_state().tolist(),
            model.generators[1].bit_generator.state,
            model.generators[2].getstate(),
        ),
    }


def changed_copy(model):
    other = Restless(model.error)
    other.norm.eps = 0.1
    return other


CALLS = {
    "compare as a": lambda model, x, other: stillsame.compare(model, other, x),
    "compare as b": lambda model, x, other: stillsame.compare(other, model, x),
    "compare through a function": lambda model, x, other: stillsame.compare(lambda x: model(x), other, x),
    "check": lambda model, x, other: stillsame.check(model, x),
    "check with fresh": lambda model, x, other: stillsame.check(model, x, fresh=Restless),
    "check with itself as fresh": lambda model, x, other: stillsame.check(model, x, fresh=lambda: model),
}


@pytest.fixture(scope="module", autouse=True)
def _imports_done():
    """Importing a library may add warning filters of its own."""
    for name in ("compare as a", "compare through a function", "check with fresh"):
        CALLS[name](Restless(), torch.randn(4, 8), Restless())


@pytest.mark.parametrize("large", [False, True], ids=["small", "watched as a large model"])
@pytest.mark.parametrize("error", [None, RuntimeError("halfway"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_everything_is_as_it_was(call, error, large, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if large:
        monkeypatch.setattr(snapshot, "LARGEST_COPY", 32)
    model, x = Restless(error), torch.randn(4, 8)
    other = changed_copy(model)
    before = marks(model, x)
    if isinstance(error, KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            call(model, x, other)
    else:
        assert call(model, x, other).verdict == "differs"
    assert marks(model, x) == before
    assert not list(tmp_path.iterdir())


def test_the_marks_would_show():
    model, x = Restless(), torch.randn(4, 8)
    before = marks(model, x)
    with torch.no_grad():
        model(x)
    after = marks(model, x)
    assert [part for part in before if before[part] == after[part]] == ["process"]


def test_a_backward_pass_that_is_pending_still_works():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    x = torch.randn(4, 8)
    twin = copy.deepcopy(model)
    loss = model(x).square().sum()
    stillsame.check(model, x)
    loss.backward()
    twin(x).square().sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


def test_a_scripted_models_state_is_put_back():
    model = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    before = copy.deepcopy(model.state_dict())
    assert stillsame.check(model, torch.randn(4, 8), checks=["repeat", "state-dict"]).verdict == "same"
    assert model.training
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_it_works_inside_inference_mode():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    with torch.inference_mode():
        assert stillsame.check(model, torch.randn(4, 8)).verdict == "same"
    assert model[1].num_batches_tracked == 0
