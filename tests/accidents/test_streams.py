"""Standard streams that are closed, or whose reader has gone."""

import json
import os
import subprocess
import sys

import pytest
import torch
from targets.target_fixtures import write

import stillsame

pytestmark = pytest.mark.usefixtures("workspace")


def run(arguments, closed=(), broken=()):
    def damage():
        for descriptor in broken:
            reader, writer = os.pipe()
            os.dup2(writer, descriptor)
            os.close(reader)
        for descriptor in closed:
            os.close(descriptor)

    command = [sys.executable, "-m", "stillsame", *arguments]
    return subprocess.run(
        command, preexec_fn=damage, capture_output=True, text=True, timeout=120, check=False
    )


@pytest.mark.parametrize(
    "damage",
    [{"closed": [1]}, {"closed": [2]}, {"closed": [0, 1, 2]}, {"broken": [1]}, {"broken": [1, 2]}],
    ids=str,
)
def test_the_exit_code_is_still_the_verdict(damage):
    stillsame.record(torch.nn.ReLU(), torch.ones(2), "a.trace")
    done = run(["diff", "a.trace", "a.trace"], **damage)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(("arguments", "code"), [(["--help"], 0), (["diff", "absent", "absent"], 2)])
def test_help_and_errors_need_no_reader(arguments, code):
    assert run(arguments, broken=[1, 2]).returncode == code


def test_a_model_that_prints_does_not_fail_for_want_of_a_reader():
    write("noisy.py", "import numpy\ndef build(): print('x' * 10**5); return abs, numpy.ones(2)")
    pythons = "--python", "-", "--python", sys.executable
    done = run(["compare", "noisy.py:build", "noisy.py:build", *pythons, "--json"], broken=[2])
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "same")
