"""What the user's environment holds. It is only ever read."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from stillsame.cli.bisect.programs import ProgramFailed, output_of
from stillsame.errors import UsageError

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
