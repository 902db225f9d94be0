"""Runs git, pip, uv and the user's interpreter, whose environment is only ever read."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from stillsame.backends.remote.lifetime import TiedProcess
from stillsame.core.drafts import temporary_folder
from stillsame.errors import UsageError, one_line

# For Python 3.7. The working directory is dropped first, or a json.py there would be imported.
_DESCRIBE = """
import sys
sys.path[:] = [folder for folder in sys.path if folder]
import json, os, platform
print(json.dumps({"prefix": sys.prefix, "paths": sys.path, "markers": {
    "python_version": "%d.%d" % sys.version_info[:2], "python_full_version": platform.python_version(),
    "implementation_name": sys.implementation.name, "platform_machine": platform.machine(),
    "platform_python_implementation": platform.python_implementation()}}))
"""


class ProgramFailed(Exception):
    """The message is the program's own last word on it."""

    def __init__(self, message: str, stderr: str = "") -> None:
        super().__init__(message)
        self.stderr = stderr


def output_of(
    *command: str | Path, variables: Mapping[str, str] | None = None, cwd: Path | None = None
) -> str:
    # No .pyc may land in the user's environment.
    environment = {**(os.environ if variables is None else variables), "PYTHONDONTWRITEBYTECODE": "1"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    try:
        # A program that is ended leaves its temporary files, so they go where they are removed from.
        with (
            temporary_folder() as folder,
            closing(
                TiedProcess(command, (), env={**environment, "TMPDIR": str(folder)}, cwd=cwd, **pipes)
            ) as done,
        ):
            stdout, stderr = done.communicate()
    except (OSError, ValueError) as error:
        raise ProgramFailed(one_line(error)) from None
    if done.returncode:
        lines = [line.strip() for line in stderr.decode(errors="replace").splitlines() if line.strip()]
        errors = [line for line in lines if re.match(r"(?i)error|fatal|\w+Error", line)]
        said = (errors or lines or [f"exit code {done.returncode}"])[-1]
        # An index's address may hold a password, and reports get pasted.
        raise ProgramFailed(re.sub(r"(?<=://)[^/\s]*@", "", said)[:200], "\n".join(lines))
    return os.fsdecode(stdout)


@dataclass(frozen=True)
class Interpreter:
    python: Path
    prefix: str
    paths: list[str]
    markers: dict[str, str]

    @classmethod
    def at(cls, python: Path) -> Interpreter:
        try:
            return cls(python, **json.loads(output_of(python, "-c", _DESCRIBE).splitlines()[-1]))
        except (ProgramFailed, ValueError, IndexError, TypeError) as error:
            raise UsageError(f"--python {python} does not run ({error}). Give a working Python 3.") from None
