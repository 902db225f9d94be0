"""A bare `stillsame check`: every model of the project, each whatever became of the others."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stillsame.api.guards import guarded
from stillsame.cli.config import Configured, find_models
from stillsame.errors import UsageError, one_line
from stillsame.report import Report
from stillsame.report.project import Entry

Prepare = Callable[[str, dict[str, Any]], Callable[[], Report]]
"""From a target and the command's options to the work of checking it."""


def check_project(prepare: Prepare, options: dict[str, Any]) -> Callable[[], list[Entry]]:
    folder, models = find_models()
    if options["input_files"]:
        raise UsageError("--inputs needs a TARGET. In pyproject.toml, give each target its own inputs.")
    # A path on the command line starts at the user's folder, and one in the file at the file's.
    pythons = tuple(str(Path(name).absolute()) if os.sep in name else name for name in options["pythons"])

    def work() -> list[Entry]:
        start = Path.cwd()
        try:
            return [_checked(model, folder, prepare, {**options, "pythons": pythons}) for model in models]
        finally:
            os.chdir(start)

    return work


def _checked(model: Configured, folder: Path, prepare: Prepare, options: dict[str, Any]) -> Entry:
    os.chdir(folder)
    own = {
        "checks": options["checks"] or tuple(model.checks or ()),
        "accept": (*model.accept, *options["accept"]),
        "input_files": (model.inputs,) if model.inputs else (),
        "pythons": options["pythons"] or ((model.python,) if model.python else ()),
    }
    try:
        return Entry(model.target, guarded(prepare(model.target, {**options, **own}))())
    except UsageError as error:
        return Entry(model.target, None, str(error))
    except SystemExit as error:
        return Entry(
            model.target, None, f"The model's code called sys.exit({error.code!r}). Remove that call."
        )
    except Exception as error:  # the other models are still owed their verdicts
        why = f"stillsame itself failed ({one_line(error)}). Check this target alone for the details."
        return Entry(model.target, None, why, our_fault=True)
