import os

import pytest
import torch
import torch.nn.functional as F
from nets import Apply, gist, mlp, rows, statuses
from torch import nn

import stillsame


def repeat(model, **options):
    return stillsame.check(model, rows(), checks=["repeat"], **options)


class Stateful(nn.Module):
    def __init__(self, matters):
        super().__init__()
        self.matters, self.calls = matters, 0
        self.register_buffer("mean", torch.zeros(8))
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.mean(0), 0.1)
        effects = {
            "calls": self.calls > 2,
            "mean": self.mean,
            "generator": torch.rand(8, generator=self.generator),
        }
        return x + effects.get(self.matters, 0)


def test_dropout_that_ignores_the_mode():
    assert gist(repeat(mlp(Apply(F.dropout)))) == ("random-in-eval", "1", True)
    assert statuses(repeat(mlp(nn.Dropout()).train())) == {"repeat": "identical"}


@pytest.mark.parametrize(
    ("name", "kind"), [("calls", "drift"), ("mean", "drift"), ("generator", "random-in-eval")]
)
def test_state_that_a_call_leaves_behind(name, kind):
    assert gist(repeat(mlp(Stateful(name)))) == (kind, f"1.{name}", True)


def test_state_that_affects_no_result_is_no_damage():
    assert statuses(repeat(mlp(Stateful(None)))) == {"repeat": "identical"}


def test_reset_serves_state_that_is_carried_on_purpose():
    assert repeat(mlp(Stateful("mean")), reset=lambda model: model[1].mean.zero_()).verdict == "same"


def test_entropy_is_named_once_and_the_round_trip_is_not_blamed():
    model = mlp(Apply(lambda x: x + int.from_bytes(os.urandom(4), "big") / 2**32))
    report = stillsame.check(model, rows(), checks=["repeat", "state-dict"])
    assert gist(report) == ("unrepeatable", "1", True)
    assert statuses(report) == {"repeat": "differs", "state-dict": "inconclusive"}


class Cached(nn.Module):
    def __init__(self, key):
        super().__init__()
        self.key, self.cache = key, {}

    def forward(self, x):
        return x * self.cache.setdefault(self.key(x), x.std() if self.key is len else len(x) ** 0.5)


@pytest.mark.parametrize("key", [len, torch.Tensor.dim], ids=["values left out", "size left out"])
def test_a_cache_that_is_keyed_by_too_little(key):
    assert gist(repeat(mlp(Cached(key)))) == ("drift", "1.cache", True)


def test_a_cache_that_is_keyed_by_all_it_depends_on():
    assert repeat(mlp(Cached(lambda x: x.shape))).verdict == "same"


def test_a_module_that_eval_cannot_reach_does_not_excuse_drift():
    model = mlp(Stateful("mean"))
    model.kernels = {"plain": nn.Identity()}
    assert gist(stillsame.compare(model, model, rows())) == ("drift", "1.mean", True)
