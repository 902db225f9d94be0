import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

TARGET = """
import numpy as np
from pathlib import Path
import library

def build():
    return library.forward, np.load(Path(__file__).with_name("inputs.npy"))

def unseeded():
    shift = np.random.default_rng().normal()
    return (lambda x: x + shift), np.ones(3)

def new_inputs():
    return library.forward, np.random.default_rng().normal(size=4)
"""
NETWORK = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8, eps={eps})).eval(), torch.ones(3, 4)
"""


def git(*arguments):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout


def commit(runner, file, text):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(text)
    git("add", file)
    git("commit", "--allow-empty", "-m", runner)
    return git("rev-parse", "HEAD").strip()


@pytest.fixture
def commits(workspace):
    """The library is tracked, and has an edit that is not committed. The target and its data are not."""
    git("init")
    bodies = {
        "start": "x * 2",
        "tidy": "x + x",
        "typo": "x +",
        "mend": "2 * x",
        "change [red]it": "2.5 * x",
        "tidy again": "x * 2.5",
    }
    made = [
        commit(s, "src/library.py", f"def forward(x):\n    return {body}\n") for s, body in bodies.items()
    ]
    Path("src/library.py").write_text("raise SystemExit('work in progress')\n")
    Path("target.py").write_text(TARGET)
    np.save("inputs.npy", np.arange(4.0))
    return made


@pytest.fixture
def bisect(command, python):
    def run(target, good, bad, *more):
        return command(
            "bisect", target, "--git", ".", "--good", good, "--bad", bad, "--python", python, *more
        )

    return run


def test_the_first_bad_commit_is_found_and_the_repository_is_untouched(commits, bisect, contents):
    before, variables = contents("."), dict(os.environ)
    outcome = bisect("target.py:build", commits[0], "HEAD", "--json")
    found = outcome.report["bisect"]
    assert (outcome.code, found["last_good"], found["first_bad"]) == (1, commits[3], commits[4])
    assert list(found["skipped"]) == [commits[2]]
    assert "SyntaxError" in found["skipped"][commits[2]]
    assert '"change [red]it"' in outcome.report["checks"][0]["reason"]
    assert contents(".") == before
    assert os.environ.get("PYTHONPATH") == variables.get("PYTHONPATH")


def test_a_range_with_no_change_is_same(commits, bisect):
    outcome = bisect("target:build", commits[0], commits[3])
    assert outcome.code == 0, outcome
    assert "nothing to bisect" in outcome.out


def test_inputs_that_are_drawn_anew_are_replayed_and_weights_are_refused(commits, bisect):
    assert bisect("target.py:new_inputs", commits[0], commits[1]).code == 0
    outcome = bisect("target.py:unseeded", commits[0], commits[1])
    assert outcome.code == 2
    assert "Two runs of" in outcome.err


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("HEAD", "HEAD~1", "does not come after"),
        ("--all", "HEAD", "is no commit"),
        ("HEAD~3", "HEAD", "given as --good, cannot be used"),
    ],
)
def test_a_bad_range_is_refused(commits, bisect, good, bad, message):
    outcome = bisect("target.py:build", good, bad)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def test_the_layer_is_named_in_a_torch_model(command):
    git("init")
    good, bad = (commit(f"eps {eps}", "model.py", NETWORK.format(eps=eps)) for eps in (1e-5, 1e-3))
    outcome = command("bisect", "model.py:build", "--git", ".", "--good", good, "--bad", bad)
    assert outcome.out.startswith(f"DIFFERS since {bad[:10]}: first at 1.eps (LayerNorm"), outcome


@pytest.mark.parametrize("history", [(), ("--git", ".", "--package", "x")])
def test_one_history_is_needed(command, history):
    outcome = command("bisect", "json:loads", "--good", "1", "--bad", "2", *history)
    assert outcome.code == 2
    assert "either --package NAME or --git REPO" in outcome.err
