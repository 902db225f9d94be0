"""Public bug reports rebuilt in small, each with a sound twin. The expected places are model-labelled."""

import importlib.util
import sys
from pathlib import Path

import pytest

import stillsame
from stillsame.trace.values import within

CASES = sorted(Path(__file__).parent.glob("cases/*/*.py"))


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
