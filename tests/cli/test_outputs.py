"""Reports for CI, and a project's models in pyproject.toml."""

import codecs
from pathlib import Path
from xml.etree import ElementTree

import pytest

TANH = "mlp.py:build,approximate=tanh"
PROJECT = """
[tool.stillsame]
checks = ["repeat"]
targets = ["missing.py:build", "mlp.py:build", { target = "noisy.py:build", checks = ["repeat", "inputs"] }]
"""
NOISY = """import torch
class Noisy(torch.nn.Identity):
    def forward(self, x): return x + torch.rand(2)
def build(): return Noisy(), torch.ones(2)
"""


def test_every_output_at_once(command):
    files = ("--html", "out/report.html", "--junit", "out/junit.xml", "--repro", "repro")
    outcome = command("compare", "mlp.py:build", TANH, "--markdown", *files)
    assert (outcome.code, outcome.out[:11]) == (1, "### DIFFERS")
    assert "<svg" in Path("out/report.html").read_text(encoding="utf-8")
    assert ElementTree.parse("out/junit.xml").getroot().get("failures") == "1"
    assert {path.name for path in Path("repro").iterdir()} == {"repro.py", "arrays.npz", "finding.txt"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--json", "--markdown"], "Give one"),
        (["--html", "."], "is a folder"),
        (["--repro", "."], "holds other things"),
        (["--junit", "mlp.py/junit.xml"], "inside a file"),
        (["--dynamic-axes", "x"], "names no axes"),
    ],
)
def test_a_bad_option_is_refused_before_the_work(command, options, words):
    outcome = command("check", "mlp.py:build", *options)
    assert (outcome.code, outcome.out) == (2, "")
    assert words in outcome.err


def test_gradients_timing_and_dynamic_axes(command, monkeypatch):
    monkeypatch.setattr("stillsame.checks.timing._MOST_PAIRS", 12)
    report = command("compare", "mlp.py:build", "mlp.py:build", "--gradients", "--timing", "--json").report
    assert [check["name"] for check in report["checks"]] == ["outputs", "gradients", "cost"]
    assert (
        "in place of"
        in command("check", "mlp.py:build", "--checks", "torchscript", "--dynamic-axes", "0=0").out
    )


def test_a_bare_check_goes_on_past_a_model_that_fails(command, monkeypatch):
    Path("pyproject.toml").write_text(PROJECT)
    Path("noisy.py").write_text(NOISY)
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    outcome = command("check", "--junit", "junit.xml", "--html", "all.html")
    assert outcome.code == 1
    assert [line.split()[0] for line in outcome.out.splitlines()[-3:]] == ["ERROR", "SAME", "DIFFERS"]
    assert len(ElementTree.parse("junit.xml").getroot()) == 3
    accepted = command("check", "--accept", "random-in-eval", "--json")
    assert (accepted.code, accepted.report["verdict"]) == (2, "error")


@pytest.mark.parametrize(
    ("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")]
)
def test_accepted_findings_in_a_file_saved_on_windows(command, mark, encoding):
    text = '[tool.stillsame]\r\ntargets = ["noisy.py:build"]\r\n'
    text += 'checks = ["repeat"]\r\naccept = ["random-in-eval"]\r\n'
    Path("pyproject.toml").write_bytes(mark + text.encode(encoding))
    Path("noisy.py").write_text(NOISY)
    assert command("check").code == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Give a TARGET"),
        ("[tool.stillsame", "cannot be read"),
        ("[tool.stillsame]\ntarget = ['a']", "Did you mean 'targets'?"),
        ("[tool.stillsame]\ntargets = []", "at least one model"),
        ("[tool.stillsame]\ntargets = ['a']\nchecks = 'repeat'", "must be a list"),
        ("[tool.stillsame]\ntargets = [{inputs = 'x.npy'}]", "target must be text"),
    ],
)
def test_a_bad_configuration_names_cause_and_remedy(command, text, words):
    Path("pyproject.toml").write_text(text)
    outcome = command("check")
    assert outcome.code == 2
    assert words in outcome.err
