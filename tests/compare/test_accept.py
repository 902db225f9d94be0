"""`accept` covers what it names, and nothing beside or after it."""

import copy

import numpy as np
import pytest
import torch
from nets import Apply, rows
from torch import nn
from traces.trace_nets import diffed

import stillsame


@pytest.fixture(params=["compare", "diff"])
def judge(request, tmp_path):
    def judged(a, b, accept):
        if request.param == "compare":
            return stillsame.compare(a, b, rows(), accept=accept)
        return diffed(tmp_path, a, b, rows(), accept=accept)

    return judged


def twins(*more):
    torch.manual_seed(0)
    a = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), *more).eval()
    return a, copy.deepcopy(a)


def test_a_weight_does_not_cover_the_bias_beside_it(judge):
    a, b = twins()
    b[3].weight.data += 1
    assert judge(a, b, "parameter:3.weight").verdict == "same"
    b[3].bias.data += 1
    report = judge(a, b, "parameter:3.weight")
    assert report.verdict == "differs"
    assert "also_at" not in report.findings[0].evidence
    assert "The parameter finding is not accepted: no rule covers it at 3.bias." in report.notes
    assert judge(a, b, "parameter:3.*").verdict == "same"


def test_parameters_do_not_cover_a_setting_of_their_layer(judge):
    a, b = twins()
    b[3].weight.data += 1
    b[3].eps = 0.1
    assert judge(a, b, "parameter").verdict == "differs"
    report = judge(a, b, ["parameter", "setting:3.eps"])
    assert (report.verdict, report.notes) == ("same", [])


def test_each_attribute_of_another_checkpoint_needs_a_rule():
    a, b = twins()
    for parameter in b.parameters():
        parameter.data += torch.rand_like(parameter)
    assert stillsame.compare(a, b, rows(), accept="parameter:*.weight").verdict == "differs"
    assert stillsame.compare(a, b, rows(), accept="parameter").verdict == "same"


def test_a_transposed_weight_does_not_cover_another_bias():
    a, b = twins()
    b[1].weight.data = b[1].weight.data.T.contiguous()
    assert stillsame.compare(a, b, rows(), accept="transposed-weights").verdict == "same"
    b[1].bias.data += 1
    assert stillsame.compare(a, b, rows(), accept="transposed-weights").verdict == "differs"


class Then(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x)


class Negated(Then):
    def forward(self, x):
        return -self.body(x)


def test_code_after_an_accepted_layer_is_not_passed(judge):
    a, b = twins()
    b[3].eps = 0.1
    assert judge(Then(a).eval(), Then(b).eval(), "setting:body.3.eps").verdict == "same"
    assert judge(Then(a).eval(), Negated(b).eval(), "setting:body.3.eps").verdict != "same"


def test_traces_cannot_vouch_for_the_layers_after_an_accepted_one(tmp_path):
    a, b = twins(Apply(torch.tanh))
    b[3].eps = 0.1
    assert stillsame.compare(a, b, rows(), accept="setting").verdict == "same"
    report = diffed(tmp_path, a, b, rows(), accept="setting")
    assert (report.verdict, report.findings[0].accepted) == ("inconclusive", True)
    assert "record a new trace" in report.checks[0].reason


def test_an_accepted_error_leaves_nothing_compared():
    a, b = twins()
    b.append(Apply(lambda x: 1 // 0))
    assert stillsame.compare(a, b, rows(), accept="raises").verdict == "inconclusive"


def test_an_accepted_finding_that_is_not_confirmed_does_not_pass_the_rest_of_the_gap():
    x = np.arange(5.0)
    (finding,) = stillsame.compare(np.square, np.sqrt, x).findings
    assert not finding.confirmed
    assert stillsame.compare(np.square, np.sqrt, x, accept=finding.kind).verdict == "inconclusive"
