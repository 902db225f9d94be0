"""Keras cannot change its library within a process, so its tests run again in a new one."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_keras_passes_on_torch_too():
    files = [HERE / "test_keras_contract.py", HERE / "test_keras.py"]
    # torch.compile alone would take longer than all of this folder.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not compiled", *files]
    done = subprocess.run(
        command, env={**os.environ, "KERAS_BACKEND": "torch"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
