"""Keras cannot change its library within a process, so its tests run again in a new one."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# Those that depend on the library under Keras. torch.compile alone would take longer than all the others.
CHOSEN = "(TestKeras and not compiled) or sound_model or is_a_side"


@pytest.mark.skipif(not find_spec("keras"), reason="needs the keras extra")
def test_keras_passes_on_torch_too():
    files = [HERE / "test_keras_contract.py", HERE / "test_keras.py"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", CHOSEN, *files]
    done = subprocess.run(
        command, env={**os.environ, "KERAS_BACKEND": "torch"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
