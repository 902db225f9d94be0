"""Watching leaves no mark, and the judging needs no framework."""

import cProfile
import os
import random
import sys
import time
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from numpy.random import default_rng
from torch import nn

import stillsame
from stillsame import randomness
from stillsame.core.capabilities.rng import Dropout, RngSample, RngSite
from stillsame.core.values import Array


class Elsewhere:
    """Held by a class, where a look at what a function refers to does not find them."""

    generators = (torch.Generator().manual_seed(1), default_rng(1), random.Random(1))


def process_state():
    held = Elsewhere.generators
    return {
        "hooks": (sys.gettrace(), sys.getprofile(), torch._C._len_torch_dispatch_stack()),
        "names": (dict(vars(np.random)), default_rng, time.time, os.urandom, random._urandom),
        "global": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "private": (held[0].get_state().tolist(), held[1].bit_generator.state, held[2].getstate()),
        "settings": (dict(os.environ), torch.backends.cudnn.deterministic, torch.get_num_threads()),
    }


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_everything_is_put_back(error):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def seed(n):
        torch.manual_seed(n)
        os.environ["A_SEED_OF_THE_USERS"] = str(n)
        torch.backends.cudnn.deterministic = True

    def step():
        a, b, c = Elsewhere.generators
        noise = torch.rand(1, generator=a) + b.random() + c.random() + default_rng().random()
        loss = (model(x) * noise).cos().mean()  # bounded: once it is NaN, all runs agree
        loss.backward()
        optimizer.step()
        if error:
            raise error
        return loss, time.time(), os.urandom(4)

    stillsame.reproducible(lambda: 1)  # importing the compiler sets variables of its own
    before, weights = process_state(), {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises((stillsame.UsageError, KeyboardInterrupt)) if error else nullcontext():
        report = stillsame.reproducible(step, seed=seed)
        assert {finding.kind for finding in report.findings} == {"ignores-seed", "drift"}
    assert process_state() == before
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert model[0].weight.grad is None and not optimizer.state


def test_a_profiler_goes_on_afterwards():
    with cProfile.Profile() as profile:
        stillsame.reproducible(lambda: torch.rand(2))
        assert sys.getprofile() is profile


def test_watched_code_sees_numpys_own_types(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("from numpy.random import RandomState\nRandomState().rand()")
    monkeypatch.syspath_prepend(tmp_path)

    def fn():
        import imported_late

        class Own(np.random.RandomState):
            pass

        state = imported_late.RandomState(np.random.randint(2**31))
        assert isinstance(state, np.random.RandomState) and issubclass(Own, np.random.RandomState)
        return state.rand(4)

    assert stillsame.reproducible(fn).verdict == "same"
    assert sys.modules.pop("imported_late").RandomState is np.random.RandomState


class Unwatchable:
    """A back end that sees results alone: one layer, whose dropout has this source."""

    def __init__(self, source):
        self.source, self.seeded, self.own, self.seed = source, random.Random(), random.Random(0), None

    def sample(self, take):
        if take.seed is not None:
            self.seed = take.seed
            self.seeded.seed(take.seed)
        value = Array(np.array([self.source(self)]), "float64")
        site = RngSite("Net.forward", "net.py", 1, "LSTM", "lstm")
        return RngSample({"": value}, dropouts=[Dropout(site, "dropout", 0.5, drew=None)])

    def mark(self):
        pass


@pytest.mark.parametrize(
    ("source", "kinds"),
    [
        (lambda layer: layer.seeded.random(), []),
        (lambda layer: layer.own.random(), ["unrepeatable"]),
        (lambda layer: layer.seed + 0.5, ["repeated-draws"]),
        (lambda layer: 1.0, ["dead-dropout"]),
    ],
)
def test_a_back_end_that_cannot_watch_is_judged_by_its_results(source, kinds):
    assert [finding.kind for finding in randomness.of_model(Unwatchable(source)).findings] == kinds
