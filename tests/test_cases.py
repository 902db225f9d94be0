"""Public bug reports rebuilt in small, each with a sound twin. The expected places are model-labelled.

cases/reports.json holds what each report says. Change it only for a correction that the commit explains.
"""

import importlib.util
import json
import sys
from pathlib import Path

import pytest

import stillsame
from stillsame.core.values import within

CASES = sorted(Path(__file__).parent.glob("cases/*/*.py"))
PAIRS = [path for path in CASES if path.parent.name == "compare"]
FROZEN = json.loads(Path(__file__).with_name("cases").joinpath("reports.json").read_text())


def load(path):
    spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
    case = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


def report_on(case, *, faulty):
    given = case.build(faulty)
    if case.JOB == "generation":
        settings = given.pop("settings")
        return stillsame.check_generation(**given, **settings)
    if case.JOB != "unchanged":
        return getattr(stillsame, case.JOB)(**given)
    operation = given.pop("operation")
    try:
        with stillsame.unchanged(**given) as guard:
            operation()
    except stillsame.Changed as changed:
        return changed.report
    return guard.report


def diff_of(case, folder, *, faulty):
    given = case.build(faulty)
    for side in "ab":
        stillsame.record(given[side], given["inputs"], folder / f"{side}.trace")
    return stillsame.diff(folder / "a.trace", folder / "b.trace")


def essence(report):
    findings = [
        {"kind": f.kind, "where": f.where, "also_at": f.evidence.get("also_at", []), "confirmed": f.confirmed}
        for f in report.findings
    ]
    return {"verdict": report.verdict, "findings": findings}


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_sound_twin_is_same(path):
    report = report_on(load(path), faulty=False)
    assert report.verdict == "same", report


@pytest.mark.parametrize(
    "path", [p for p in CASES if not p.stem.startswith("sound_")], ids=lambda path: path.stem
)
def test_the_fault_is_found_at_its_place(path):
    case = load(path)
    assert case.witness(True)
    report = report_on(case, faulty=True)
    assert report.verdict == "differs", report
    if case.WHERE:  # a fault in a decoding loop lies in no layer
        assert all(any(within(f.where, place) for place in case.WHERE) for f in report.findings), report
    assert essence(report) == FROZEN[path.stem][case.JOB], report


@pytest.mark.parametrize("path", PAIRS, ids=lambda path: path.stem)
def test_two_traces_get_the_verdict_of_the_two_models(path, tmp_path):
    case = load(path)
    sound = diff_of(case, tmp_path, faulty=False)
    assert sound.verdict == "same", sound
    if not path.stem.startswith("sound_"):
        report = diff_of(case, tmp_path, faulty=True)
        assert report.verdict == FROZEN[path.stem]["compare"]["verdict"], report
        assert essence(report) == FROZEN[path.stem]["diff"], report
