"""GluonNLP 0.8 against 0.9, by traces and by bisection."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.legacy

INCIDENTS = Path(__file__).parents[1] / "incidents"
GELU, ROBERTA = INCIDENTS / "gluonnlp_gelu.py:build", INCIDENTS / "gluonnlp_roberta_epsilon.py:build"


@pytest.mark.parametrize(
    ("target", "finding"),
    [(GELU, ("activation-variant", "2")), (ROBERTA, ("setting", "encoder.layer_norm._epsilon"))],
    ids=["gelu", "epsilon"],
)
def test_diff_names_what_changed_in_gluonnlp_0_9(command, legacy, tmp_path, target, finding):
    old, new = tmp_path / "old.trace", tmp_path / "new.trace"
    command("record", target, "-o", old, "--python", legacy("gluonnlp-0.8.3"))
    command("record", target, "-o", new, "--python", legacy("gluonnlp-0.9.0"), "--inputs", old)
    report = command("diff", old, new).report
    assert [(found["kind"], found["where"]) for found in report["findings"]] == [finding]
    assert "The environments differ: gluonnlp 0.8.3 -> 0.9.0." in report["notes"]


def test_hybridizing_is_cleared_of_blame(command, legacy, tmp_path, monkeypatch):
    (tmp_path / "hybrid.py").write_text(
        "import gluonnlp_gelu\n"
        "def build():\n"
        "    model, inputs = gluonnlp_gelu.build()\n"
        "    model.hybridize()\n"
        "    return model, inputs\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(INCIDENTS))
    for name, target in (("eager", GELU), ("hybrid", tmp_path / "hybrid.py:build")):
        command("record", target, "-o", tmp_path / name, "--python", legacy("gluonnlp-0.9.0"))
    assert command("diff", tmp_path / "eager", tmp_path / "hybrid").code == 0


def test_bisect_finds_the_release_that_changed_the_gelu(command, legacy):
    between = "--package", "gluonnlp", "--good", "0.8.1", "--bad", "0.10.0"
    report = command("bisect", GELU, *between, "--python", legacy("mxnet-1.6.0")).report
    assert (report["bisect"]["last_good"], report["bisect"]["suspects"]) == ("0.8.3", ["0.9.0.post0"])
    assert report["findings"][0]["where"] == "2"
