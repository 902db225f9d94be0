"""The scoring of `bench real_bugs`, and its record of first results."""

import json
from importlib import import_module
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def cases(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("real_bugs.cases").CASES


def finding(where="model.layers.0.self_attn.q_proj", message="other results", **evidence):
    return {"kind": "computation", "where": where, "message": message, "fix": "", "evidence": evidence}


@pytest.mark.parametrize(
    ("verdict", "findings", "marks"),
    [
        ("differs", [finding(message="the bias is 4 times as large")], (True, True, True)),
        ("differs", [finding(), finding(message="the bias differs")], (True, True, False)),
        ("differs", [finding(proof="with the bias of a", also_at=["v_proj.bias"])], (True, True, False)),
        ("differs", [finding(where=None)], (True, False, False)),
        ("inconclusive", [], (False, False, False)),
    ],
)
def test_only_the_first_findings_own_words_count(cases, verdict, findings, marks):
    scored = cases["LoraBiasMergedUnscaled"].score({"bug": {"verdict": verdict, "findings": findings}})
    assert (scored["found"], scored["located"], scored["named"]) == marks


def test_each_command_has_a_first_result(cases):
    first = json.loads((BENCHMARKS / "real_bugs" / "first_results.json").read_text())
    recorded = {name: ("found" in marks, "twin" in marks) for name, marks in first.items()}
    assert recorded == {name: (bool(case.bug), bool(case.twin)) for name, case in cases.items()}
