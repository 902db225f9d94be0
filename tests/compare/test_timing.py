"""Timing, on a clock that the layers move themselves, so that nothing here depends on the machine."""

import random

import pytest
import torch
from nets import Apply, mlps, only_finding, reason, rows, statuses
from torch import nn

import stillsame
from stillsame.backends.torch.run import stopwatch
from stillsame.checks.timing import _Ratio


class Clock:
    def __init__(self):
        self.now, self.noise = 0.0, random.Random(0)

    def layer(self, seconds):
        def take_time(x):
            self.now += seconds * self.noise.uniform(0.9, 1.1)
            return x

        return Apply(take_time)


@pytest.fixture
def compare(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: clock.now)

    def run(extra, **options):
        middles = (nn.Sequential(clock.layer(0.1), clock.layer(0.1 + more)) for more in (0, extra))
        return stillsame.compare(*mlps(*middles), rows(), **options)

    return run


def test_a_slowdown_is_placed_but_decides_nothing_without_a_budget(compare):
    report = compare(0.04, timing=True)
    assert report.verdict == "same"
    assert "1.1 slowed most" in report.notes[0]


def test_past_the_budget_it_differs(compare):
    finding = only_finding(compare(0.04, timing_budget=0.1))
    assert (finding.check, finding.kind, finding.where) == ("cost", "slower", "1.1")
    assert finding.evidence["interval"][0] < 1.2 < finding.evidence["interval"][1]


def test_within_the_budget_and_too_close_to_tell(compare):
    assert statuses(compare(0, timing_budget=0.1)) == {"outputs": "identical", "cost": "rounding"}
    report = compare(0.02, timing_budget=0.1)
    assert report.verdict == "inconclusive"
    assert "inside the interval" in reason(report, "cost")


def test_the_interval_holds_the_median_as_often_as_it_says():
    draws = random.Random(0)
    intervals = [_Ratio.of([draws.lognormvariate(0, 1) for _ in range(20)]) for _ in range(2000)]
    assert 0 < sum(not ratio.low <= 1 <= ratio.high for ratio in intervals) <= 20


def test_timing_leaves_no_mark():
    a, b = (model.train() for model in mlps(nn.BatchNorm1d(8), nn.BatchNorm1d(8)))
    x = rows()
    with stillsame.unchanged(a, x), stillsame.unchanged(b, x):
        state = torch.get_rng_state()
        assert "times as long" in stillsame.compare(a, b, x, timing=True).notes[0]
        assert torch.equal(torch.get_rng_state(), state)


def test_a_budget_is_a_share():
    with pytest.raises(stillsame.UsageError, match="timing_budget"):
        stillsame.compare(torch.sin, torch.sin, rows(), timing_budget="10%")
