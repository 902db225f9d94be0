"""`[tool.stillsame]` in pyproject.toml, and the bare `stillsame check` that checks each model in it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillsame.api.guards import guarded
from stillsame.core.limits import LARGEST_SETTINGS
from stillsame.errors import UsageError, one_line
from stillsame.report import AcceptRules, Report
from stillsame.report.project import Entry
from stillsame.targets.text import read_text
from stillsame.wording import listing, suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_EXAMPLE = 'as in targets = ["model.py:build"]'
_SHARED = ("checks", "accept")
Prepare = Callable[[str, dict[str, Any]], Callable[[], Report]]
"""From a target and the command's options to the work of checking it."""


@dataclass(frozen=True)
class Configured:
    target: str
    checks: list[str] | None
    accept: list[str]
    inputs: Path | None
    python: str | None


def find_models() -> tuple[Path, list[Configured]]:
    """From the nearest pyproject.toml that has the table. Its paths start at the folder that is returned."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        file = folder / "pyproject.toml"
        if file.is_file() and (table := _table(file)) is not None:
            try:
                return folder, _models(table)
            except UsageError as error:
                raise UsageError(f"[tool.stillsame] in {file}: {error}") from None
        if (folder / ".git").exists():
            break
    raise UsageError(
        f"Give a TARGET, or list your models under [tool.stillsame] in pyproject.toml, {_EXAMPLE}."
    )


def _table(file: Path) -> Any:
    text = read_text(file, LARGEST_SETTINGS, "Give a TARGET instead.")
    try:
        tool = tomllib.loads(text).get("tool")
    except ValueError as error:
        raise UsageError(f"{file} cannot be read ({one_line(error, 120)}). Fix that line.") from None
    except RecursionError:
        raise UsageError(f"{file} is nested too deeply to be read. Flatten it, or give a TARGET.") from None
    return tool.get("stillsame") if isinstance(tool, dict) else None


def _models(table: Any) -> list[Configured]:
    _require_keys(table, ("targets", *_SHARED))
    targets = table.get("targets")
    if not (isinstance(targets, list) and targets):
        raise UsageError(f"targets must list at least one model, {_EXAMPLE}.")
    return [_model({"target": entry} if isinstance(entry, str) else entry, table) for entry in targets]


def _model(entry: Any, shared: dict[str, Any]) -> Configured:
    _require_keys(entry, ("target", "inputs", "python", *_SHARED))
    for key in ("target", "inputs", "python"):
        if not isinstance(entry.get(key, None if key == "target" else ""), str):
            raise UsageError(
                f'{key} must be text, as in {{ target = "model.py:build", inputs = "batch.npz" }}.'
            )
    accept = [*_texts(shared, "accept"), *_texts(entry, "accept")]
    AcceptRules(accept)
    checks = _texts(entry if "checks" in entry else shared, "checks") or None
    inputs = Path(entry["inputs"]) if "inputs" in entry else None
    return Configured(entry["target"], checks, accept, inputs, entry.get("python"))


def _texts(table: dict[str, Any], key: str) -> list[str]:
    value = table.get(key, [])
    if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise UsageError(f'{key} must be a list of texts, as in {key} = ["a", "b"].')
    if key == "checks" and key in table and not value:
        raise UsageError("checks is empty. Name at least one, or leave it out to run them all.")
    return value


def _require_keys(table: Any, known: tuple[str, ...]) -> None:
    if not isinstance(table, dict):
        raise UsageError(f"{table!r} is not a table. It may hold {listing(known)}.")
    for key in (key for key in table if key not in known):
        raise UsageError(f"there is no setting {key!r}. {suggestion(key, known)}")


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
