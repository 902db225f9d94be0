import json
import math
import pickle
import subprocess
import sys

import pytest
import torch
from nets import Apply, decoders, mlps, rows, tokens
from torch import nn

import stillsame


@pytest.fixture
def two_faults():
    a, b = decoders()
    for block in b.blocks:
        block.norm1.eps = 1e-3
    b.blocks[2].mlp[1] = nn.ReLU()
    ids = tokens()
    return lambda **options: stillsame.compare(a, b, ids, **options)


def test_the_dict_has_the_documented_fields(two_faults):
    data = two_faults().to_dict()
    assert list(data) == ["schema", "verdict", "checks", "findings", "notes"]
    assert (data["schema"], data["verdict"]) == (1, "differs")
    unseen = pytest.approx(0, abs=1e-7)
    assert data["checks"] == [{"name": "outputs", "status": "differs", "reason": None, "resolution": unseen}]
    fields = ["check", "kind", "where", "source", "message", "confirmed", "accepted", "evidence", "fix"]
    assert list(data["findings"][0]) == fields
    assert data["findings"][0]["evidence"]["gap"] > 100 * data["findings"][0]["evidence"]["rounding"]


def test_the_dict_is_strict_json_even_with_nan():
    report = stillsame.compare(*mlps(nn.Identity(), Apply(lambda x: x * math.nan)), rows())
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["findings"][0]["evidence"]["gap"] is None


def test_only_same_is_true_and_passes_the_assertion(two_faults):
    same = stillsame.compare(torch.relu, torch.relu, rows())
    assert same
    same.assert_same()
    for report in (two_faults(), stillsame.compare(print, print, ())):
        assert not report
        with pytest.raises(AssertionError) as raised:
            report.assert_same()
        assert isinstance(raised.value, stillsame.Changed)
        assert raised.value.report is report
        assert str(pickle.loads(pickle.dumps(raised.value))) == str(report)


def test_accepted_findings_stay_come_last_and_no_longer_decide(two_faults):
    report = two_faults(accept="setting:blocks.*.norm1.eps")
    assert [(f.kind, f.accepted) for f in report.findings] == [
        ("activation-variant", False),
        ("setting", True),
    ]
    assert report.verdict == "differs"
    report = two_faults(accept=["setting", "activation-variant:blocks.2.*"])
    assert (report.verdict, len(report.findings)) == ("same", 2)


def test_accepting_one_place_does_not_hide_the_others(two_faults):
    report = two_faults(accept=["setting:blocks.0.*", "activation-variant", "settings"])
    assert report.verdict == "differs"
    assert report.notes == [
        "The accept rule 'settings' matched no finding.",
        "The setting finding is not accepted: no rule covers it at blocks.1.norm1.eps.",
    ]


def test_the_text_leads_with_verdict_and_place(two_faults):
    heading, cause, *_ = str(two_faults()).splitlines()
    assert heading.startswith("DIFFERS: first at blocks.0.norm1.eps (LayerNorm, nets.py:")
    assert heading.endswith("whose input was equal")
    assert "eps is 1e-05 in a and 0.001 in b" in cause


def test_names_stay_text():
    a, b = nn.Sequential(), nn.Sequential()
    a.add_module("[red]\x1b[2J\n", nn.ReLU())
    b.add_module("[red]\x1b[2J\n", nn.Tanh())
    assert r"first at [red]\x1b[2J\n" in str(stillsame.compare(a, b, rows()))


def test_importing_loads_no_framework():
    code = "import sys, stillsame; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
