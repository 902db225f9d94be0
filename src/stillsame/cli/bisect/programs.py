"""Runs git, pip, uv and the user's interpreter."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from stillsame.errors import one_line


class ProgramFailed(Exception):
    """The message is the program's own last word on it."""


def output_of(
    *command: str | Path, variables: Mapping[str, str] | None = None, cwd: Path | None = None
) -> str:
    # No .pyc may land in the user's environment.
    environment = {**(os.environ if variables is None else variables), "PYTHONDONTWRITEBYTECODE": "1"}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, cwd=cwd, check=False
        )
    except (OSError, ValueError) as error:
        raise ProgramFailed(one_line(error)) from None
    if done.returncode:
        lines = [line.strip() for line in done.stderr.decode(errors="replace").splitlines() if line.strip()]
        errors = [line for line in lines if re.match(r"(?i)error|fatal|\w+Error", line)]
        said = (errors or lines or [f"exit code {done.returncode}"])[-1]
        # An index's address may hold a password, and reports get pasted.
        raise ProgramFailed(re.sub(r"(?<=://)[^/\s]*@", "", said)[:200])
    return os.fsdecode(done.stdout)
