"""The path of an inputs file, with the column to read. This loads no framework."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path, PurePath

from stillsame.errors import UsageError
from stillsame.targets.spec import TargetSpec

_WITH_COLUMNS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")


class _Column(type(Path())):  # type: ignore[misc]
    """Whatever hands the file on, hands its column on with it."""

    column: str | None = None


def with_column(files: tuple[Path, ...], column: str | None) -> tuple[Path, ...]:
    if column is None:
        return files
    if not any(file.suffix.lower() in _WITH_COLUMNS for file in files):
        raise UsageError(
            "A column is named, but the inputs are no .csv, .tsv, .jsonl or .parquet file. Leave it out."
        )
    named = tuple(map(_Column, files))
    for file in named:
        file.column = column
    return named


def column_of(path: Path) -> str | None:
    return path.column if isinstance(path, _Column) else None


def input_file(inputs: object, column: str | None, specs: Sequence[TargetSpec]) -> tuple[Path, ...]:
    """For the library: the file that `inputs` names, if any. The user's own function may take text itself."""
    own = all(spec.kind in ("object", "file", "module") for spec in specs)
    if not isinstance(inputs, str | PurePath) or (own and column is None):
        return with_column((), column)
    if not Path(inputs).exists():
        raise UsageError(f"There is no file {inputs}. Give the path of a file of inputs, or tensors.")
    return with_column((Path(inputs),), column)
