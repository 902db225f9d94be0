"""`[tool.stillsame]` in pyproject.toml: the models that a bare `stillsame check` checks."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillsame.cli.targets.text import read_text
from stillsame.core.limits import LARGEST_SETTINGS
from stillsame.errors import UsageError, one_line
from stillsame.report import AcceptRules
from stillsame.wording import listing, suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_EXAMPLE = 'as in targets = ["model.py:build"]'
_SHARED = ("checks", "accept")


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
        raise UsageError(f"{file} cannot be read ({one_line(error, 120)}). Mend that line.") from None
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
