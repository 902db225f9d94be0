"""For a command-line target, one reload happens in a new process."""

import json
import os
import subprocess
import sys
import time
from functools import partial

import pytest

from stillsame.backends.remote import same_environment
from stillsame.errors import OutOfResources, StepFailed

TARGET = """
import os, torch

DRAWN_AT_IMPORT = os.getpid() / 1e6


class Scaled(torch.nn.Linear):
    def __init__(self, scale):
        super().__init__(4, 4)
        self.scale, self.unpicklable = scale, lambda: None

    def forward(self, x):
        return super().forward(x) * self.scale


def build(fault):
    print("building")
    if fault == "crash" and os.environ.setdefault("FIRST_PROCESS", str(os.getpid())) != str(os.getpid()):
        os._exit(7)
    return torch.nn.Sequential(Scaled(DRAWN_AT_IMPORT if fault == "global" else 2.0)), torch.randn(3, 4)
"""


@pytest.fixture
def check(tmp_path):
    def run(fault):
        (tmp_path / "model.py").write_text(TARGET)
        command = [
            sys.executable,
            "-m",
            "stillsame",
            "check",
            f"model.py:build,fault={fault}",
            "--checks=state-dict",
            "--json",
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        return done.returncode, json.loads(done.stdout)

    return run


def test_a_value_that_each_process_draws_anew(check):
    code, report = check("global")
    (finding,) = report["findings"]
    assert (code, finding["where"], finding["confirmed"]) == (1, "0.scale", True)
    assert finding["evidence"]["when"] == "after save and load in a new process"
    assert check("none")[0] == 0


def test_a_process_that_dies_is_undecided(check):
    code, report = check("crash")
    assert code == 3
    assert "ended with code 7" in report["checks"][0]["reason"]


def test_a_process_that_hangs_is_ended(monkeypatch):
    monkeypatch.setenv("STILLSAME_TIMEOUT", "2")
    assert same_environment.once(partial(time.sleep, 0), {}) is None
    with pytest.raises(StepFailed, match=r"gave no answer for 2 seconds .* STILLSAME_TIMEOUT"):
        same_environment.once(partial(time.sleep, 3600), {})


def test_running_out_of_memory_there_is_not_the_models_failure():
    with pytest.raises(OutOfResources, match="Memory ran out"):
        same_environment.once(partial(bytearray, 2**62), {})
    with pytest.raises(StepFailed, match="in a new process, ValueError"):
        same_environment.once(partial(bytearray, -1), {})


def test_a_reload_that_hangs_is_undecided(command, monkeypatch, tmp_path):
    (tmp_path / "model.py").write_text(TARGET.replace("os._exit(7)", "__import__('time').sleep(3600)"))
    monkeypatch.setenv("FIRST_PROCESS", str(os.getpid()))
    monkeypatch.setenv("STILLSAME_TIMEOUT", "3")
    outcome = command("check", "model.py:build,fault=crash", "--checks=state-dict", "--json")
    assert (outcome.code, outcome.statuses) == (3, {"state-dict": "inconclusive"})
    assert "gave no answer for 3 seconds" in outcome.report["checks"][0]["reason"]
