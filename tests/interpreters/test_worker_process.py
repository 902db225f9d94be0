"""The other process: what it needs, what it leaves alone, and how its end is told."""

import ast
import io
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from interpreters.environments import MODELS, environment

from stillsame import worker
from stillsame.worker import wire

PLAIN = MODELS / "plain.py"


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_a_change_differs_between_two_workers_and_its_twin_is_same(command, with_numpy):
    def compared(scale, *options):
        sides = f"{PLAIN}:build", f"{PLAIN}:build,scale={scale}"
        return command("compare", *sides, "--python", with_numpy, *options)

    assert compared(1).statuses == {"outputs": "identical"}
    assert compared(1.01, "--precision", "float32").statuses == {"outputs": "differs"}
    assert compared(1.1).statuses == {"outputs": "differs"}
    # Neither function shows what it computes in, and bfloat16 would explain 1%.
    (check,) = compared(1.01).report["checks"]
    assert check["status"] == "inconclusive" and "--precision" in check["reason"]


def test_inputs_from_a_file_reach_the_worker(command, with_numpy, tmp_path):
    np.savez(tmp_path / "inputs.npz", x=np.ones((2, 4)))
    outcome = command(
        "summary", f"{PLAIN}:build", "--python", with_numpy, "--inputs", tmp_path / "inputs.npz"
    )
    assert outcome.report["complete"]
    np.savez(tmp_path / "inputs.npz", y=np.ones((2, 4)))
    outcome = command("check", f"{PLAIN}:build", "--python", with_numpy, "--inputs", tmp_path / "inputs.npz")
    assert outcome.code == 2 and "holds 'y'" in outcome.err


def test_nothing_is_written_beside_the_model_or_into_its_environment(command, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    python = environment(tmp_path / "env", lambda name: name.startswith("numpy"))
    shutil.copy(PLAIN, next(tmp_path.glob("env/lib/*/site-packages")) / "installed.py")
    (tmp_path / "model.py").write_text("from installed import build")
    before = list(os.walk(tmp_path))
    assert command("check", tmp_path / "model.py:build", "--python", tmp_path / "env").code == 0
    assert list(os.walk(tmp_path)) == before and python.exists()


def test_prints_go_to_standard_error_and_disturb_nothing(command, with_numpy, tmp_path):
    wrapper = script(tmp_path / "python", f'printf "from a wrapper"; exec {with_numpy} "$@"')
    outcome = command("check", f"{PLAIN}:noisy", "--python", wrapper)
    assert outcome.report["verdict"] == "same"
    assert "from a wrapper" in outcome.err and "a print" in outcome.err


@pytest.mark.parametrize(
    ("how", "told"),
    [
        ("segfault", ["was ended by SIGSEGV while running the model", "plain.py:", "in model"]),
        ("exit", ["exited with code 7 while running the model"]),
        ("sys.exit", ["called sys.exit(0)"]),
        ("hang", ["gave no answer for 3 seconds while running the model", "plain.py:", "STILLSAME_TIMEOUT"]),
    ],
)
def test_a_crash_or_a_hang_is_told(command, with_numpy, monkeypatch, how, told):
    if how == "hang":
        monkeypatch.setenv("STILLSAME_TIMEOUT", "3")
    outcome = command("check", f"{PLAIN}:dying,how={how}", "--python", with_numpy)
    assert (outcome.code, outcome.out) == (2, "")
    assert [words for words in told if words not in outcome.err] == [], outcome.err


@pytest.mark.parametrize(
    ("target", "told"),
    [
        (f"{PLAIN}:raising", "return 1 / 0"),
        (f"{PLAIN}:biuld", "Did you mean 'build'?"),
        (f"{PLAIN}:build,scael=2", "Did you mean 'scale'?"),
        (f"{PLAIN}:dying", "needs the argument how"),
        (f"{MODELS}/torch_nets.py:build", "No module named 'torch'"),
        ("hf:distilbert/distilgpt2", "cannot import transformers"),
    ],
)
def test_a_mistake_in_the_target_is_told(command, with_numpy, target, told):
    outcome = command("check", target, "--python", with_numpy)
    assert outcome.code == 2 and told in outcome.err, outcome.err


def test_an_unfit_interpreter_is_told(command, with_numpy, tmp_path, monkeypatch):
    def refusal(*pythons):
        outcome = command("check", f"{PLAIN}:build", *(part for p in pythons for part in ("--python", p)))
        assert outcome.code == 2
        return outcome.err

    assert "was not found" in refusal(tmp_path / "absent")
    assert "holds no Python" in refusal(tmp_path)
    assert "cannot be run" in refusal(PLAIN)
    assert "exited with code 3 before it took a step" in refusal(script(tmp_path / "other", "exit 3"))
    assert "cannot import NumPy" in refusal(environment(tmp_path / "empty", lambda name: False))
    assert "only compare takes" in refusal(with_numpy, sys.executable)
    monkeypatch.setenv("STILLSAME_TIMEOUT", "soon")
    assert "Give a number of seconds" in refusal(with_numpy)


def test_inputs_of_the_users_own_class_stay_in_their_process(command, with_numpy):
    target = f"{PLAIN}:with_own_object"
    assert command("check", target, "--python", with_numpy).statuses["batch"] in ("identical", "rounding")
    outcome = command("compare", target, target, "--python", with_numpy)
    assert outcome.code == 2 and "a Scaled, which cannot be sent" in outcome.err


def test_a_generator_that_ignores_the_seed_is_found(command, with_numpy):
    def checked(seeded):
        return command(
            "check", f"{PLAIN}:drawing,seeded={seeded}", "--python", with_numpy, "--checks", "seeding"
        )

    assert checked("true").statuses == {"seeding": "identical"}
    assert checked("false").findings == [("ignores-seed", "", True)]


def test_a_sampler_that_ignores_its_settings_is_found(command, with_numpy):
    assert command("check", f"{PLAIN}:sampler,top_k=4", "--python", with_numpy).code == 0
    assert command("check", f"{PLAIN}:sampler,top_k=9", "--python", with_numpy).statuses == {
        "generation": "differs"
    }


def test_arrays_cross_the_wire_whole_and_once():
    arrays = [
        np.array(1.5),
        np.zeros((0, 3), bool),
        np.arange(6, dtype=">i4").reshape(2, 3).T,
        np.array([np.nan, 1j]),
    ]
    stream = io.BytesIO()
    wire.send(stream, {"arrays": arrays, "again": arrays[2], "text": "é\n\udcff"})
    message = wire.receive(io.BytesIO(stream.getvalue()))
    for sent, received in zip(arrays, message["arrays"], strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)
    assert message["again"] is message["arrays"][2] and message["text"] == "é\n\udcff"
    with pytest.raises(EOFError):
        wire.receive(io.BytesIO(stream.getvalue()[:80]))
    with pytest.raises(ValueError, match="an array of object"):
        wire.receive(io.BytesIO(b'[["|O", [1]]]\n12345678{}\n'))


def test_the_worker_keeps_to_python_3_7_and_imports_nothing_else_of_stillsame():
    package = Path(worker.__file__).parents[1]
    shared = ("errors", "portable", "wording")
    files = [package / "errors.py", package / "wording.py"]
    for path in [*files, *package.glob("worker/**/*.py"), *package.glob("portable/*.py")]:
        for node in ast.parse(path.read_text(), feature_version=(3, 7)).body:
            if isinstance(node, ast.ImportFrom):
                assert not (node.module or "").startswith("stillsame"), path
                leaves = node.level > len(path.relative_to(package).parts) - 1
                assert not leaves or node.module.partition(".")[0] in shared, path
