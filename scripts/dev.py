"""Set up .venv, then run the demo, the tests or the linters. Needs only Python.

usage: python scripts/dev.py demo | test [PYTEST ARGUMENTS] | lint
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STAMP = VENV / "installed.sha256"
OLDEST_PYTHON = (3, 10)

DEMO = ("compare", "hf:distilbert/distilgpt2", "hf:distilbert/distilgpt2,activation_function=gelu")


def main(arguments: list[str]) -> int:
    command, *rest = arguments or [""]
    if command not in ("demo", "test", "lint") or (rest and command != "test"):
        print(__doc__, file=sys.stderr)
        return 0 if command in ("-h", "--help") else 2
    install()
    if command == "demo":
        return demo()
    if command == "test":
        # One thread a worker, and huge pages: copying weights is mostly page faults otherwise.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        return run("pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal", *rest)
    # All three run, so that one pass shows everything there is to mend.
    return max(run("ruff", "check", "."), run("ruff", "format", "--check", "."), run("mypy", "--strict"))


def demo() -> int:
    code = run("stillsame", *DEMO)
    if code != 1:
        print(f"error: the two models should differ (exit code 1), but the code was {code}.", file=sys.stderr)
        return code or 1
    print("\nstillsame exited with 1, for `differs`: the right answer for these two.", file=sys.stderr)
    return 0


def install() -> None:
    # The folder counts too: an editable install points at it, and it may have been moved.
    wanted = hashlib.sha256(os.fsencode(ROOT))
    for name in ("pyproject.toml", "constraints.txt"):
        wanted.update((ROOT / name).read_bytes())
    if PYTHON.exists() and STAMP.exists() and STAMP.read_text() == wanted.hexdigest():
        return
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"error: stillsame needs Python 3.10 or newer, and this is {sys.version.split()[0]}.")
    # With no stamp, an earlier set-up was cut short and may have left no pip.
    if not (PYTHON.exists() and STAMP.exists()):
        try:
            venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"error: could not create {VENV} ({error}). On Debian or Ubuntu, install python3-venv.")
    print("Installing into .venv. The first time takes a few minutes.", file=sys.stderr)
    if run("pip", "install", "--quiet", "--constraint", "constraints.txt", "--editable", ".[dev]"):
        sys.exit("error: pip could not install the dependencies. Its messages above say why.")
    STAMP.write_text(wanted.hexdigest())


def run(module: str, *arguments: str) -> int:
    print("$", module, *arguments, file=sys.stderr, flush=True)
    code = subprocess.run([str(PYTHON), "-m", module, *arguments], cwd=ROOT, check=False).returncode
    return code if code >= 0 else 128 - code  # as a shell reports a signal


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
