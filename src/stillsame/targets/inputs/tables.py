"""Files with an example in each row: .txt, .jsonl, .csv, .tsv and .parquet."""

from __future__ import annotations

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from stillsame.errors import UsageError
from stillsame.targets.inputs.examples import Example, Examples, Kind, data_library
from stillsame.targets.inputs.media import MEDIA
from stillsame.targets.inputs.paths import column_of
from stillsame.targets.text import parsed_json, text_lines
from stillsame.wording import count, listing, suggestion

Records = Callable[[], Iterable[tuple[int, Any]]]
"""Each with its number in the file: a value, or a mapping of them by column."""

TABLES = (".txt", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
# Where a table has just one of these, it needs no --column.
_USUAL = ("text", "prompt", "sentence", "question", "query", "messages", "input_ids", "image", "audio")
# A spreadsheet may have a title and empty rows above its header.
_HEADER_WITHIN = 20
_PARQUET_ROWS = 64


def read_table(path: Path) -> Examples:
    suffix = path.suffix.lower()
    if suffix == ".txt":
        return read_records(path, "line", lambda: enumerate(map(str.strip, text_lines(path)), 1))
    if suffix in (".csv", ".tsv"):
        return read_records(path, "row", partial(_cells, path, *_header(path)))
    if suffix == ".parquet":
        return read_records(path, "row", partial(_parquet_values, path))
    return read_records(path, "line", partial(_json_lines, path))


def read_records(path: Path, unit: str, records: Records) -> Examples:
    """Goes through the file once, so that a mistake in its last row shows now."""
    first = next((record for _, record in records() if isinstance(record, Mapping)), None)
    column = None if first is None else _chosen(list(first), path)

    def read() -> Iterator[tuple[Kind | None, Example]]:
        for number, record in records():
            place = f"{unit.capitalize()} {number} of {path}"
            if isinstance(record, Mapping) and column is not None and column not in record:
                raise UsageError(f"{place} has no {column!r}, but {listing(record) or 'nothing'}. Add it.")
            kind, value = _understood(record[column] if isinstance(record, Mapping) else record, path, place)
            yield kind, Example(f"{unit} {number}", value)

    kinds: dict[Kind, str] = {}
    held = empty = 0
    for kind, example in read():
        held, empty = held + bool(kind), empty + (not kind)
        kinds.update({kind: example.name} if kind and kind not in kinds else {})
    if len(kinds) > 1:
        mixed = listing(f"{kind} in {name}" for kind, name in kinds.items())
        raise UsageError(f"{path} holds {mixed}. Give one kind, and check that the files it names exist.")
    notes = [f"Skipped {count(empty, f'empty {unit}')} of {path}."] * (
        bool(empty) and path.suffix.lower() != ".txt"
    )
    return Examples(path, next(iter(kinds), "text"), held, lambda: (x for kind, x in read() if kind), notes)


def is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, dict) and "role" in x for x in value)


def _understood(value: Any, path: Path, place: str) -> tuple[Kind | None, Any]:
    if isinstance(value, Mapping) and "path" in value:  # as the datasets library stores images and audio
        if value.get("bytes"):
            is_sound = (
                value["bytes"].startswith((b"fLaC", b"OggS", b"ID3")) or value["bytes"][8:12] == b"WAVE"
            )
            kind = MEDIA.get(Path(value["path"] or "").suffix.lower(), "audio" if is_sound else "image")
            return kind, value["bytes"]
        value = value["path"]
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        return None, None
    if isinstance(value, str):
        suffix = "." + value.rpartition(".")[2].lower()
        if suffix in MEDIA and len(value.encode(errors="replace")) < 256 and (path.parent / value).is_file():
            return MEDIA[suffix], path.parent / value
        return "text", value
    if is_chat(value):
        # Parquet gives every message the keys that any has, and templates test for keys.
        return "chat", [{key: x for key, x in message.items() if x is not None} for message in value]
    if isinstance(value, list) and all(type(token) is int for token in value):
        return "tokens", value
    raise UsageError(
        f"{place} holds {str(value)[:40]}, which is not text, token ids, an image, audio, or messages with "
        "a role. Name another column with --column, or save arrays with numpy.savez."
    )


def _matches(names: Sequence[str], path: Path) -> list[str]:
    column = column_of(path)
    if column in names:
        return [name for name in names if name == column]
    wanted = _USUAL if column is None else (column.strip().casefold(),)
    return [name for name in names if name.strip().casefold() in wanted]


def _chosen(names: Sequence[str], path: Path, *, may_be_data: bool = False) -> str:
    """`may_be_data`: the names may be the first row of a file with no header."""
    column, found = column_of(path), _matches(names, path)
    if len(found) == 1 or (len(names) == 1 and column is None and not may_be_data):
        return (found or names)[0]
    if column is None:
        lacking = " If it has no header, add one, or save it as .txt." * (may_be_data and not found)
        raise UsageError(
            f"{path} has the columns {listing(map(repr, names), 12)}. Name one with --column.{lacking}"
        )
    if found:
        raise UsageError(f"{path} has {len(found)} columns named {column!r}. Rename all but one.")
    raise UsageError(f"{path} has no column {column!r}. {suggestion(column, names, limit=12)}")


def _json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text_lines(path), 1):
        if line.strip():
            yield number, parsed_json(line, f"Line {number} of {path}", "Give one JSON value on each line.")


def _parquet_values(path: Path) -> Iterator[tuple[int, Any]]:
    with data_library("pyarrow.parquet").ParquetFile(path) as file:
        column = _chosen(file.schema_arrow.names, path)
        batches = file.iter_batches(_PARQUET_ROWS, columns=[column])
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)


def _header(path: Path) -> tuple[str, int, list[str]]:
    """The delimiter, which a spreadsheet takes from the locale, and the header with its row number."""
    delimiters = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
    start = list(islice(text_lines(path), _HEADER_WITHIN))
    rows = [
        (delimiter, number, cells)
        for delimiter in delimiters
        for number, cells in enumerate(csv.reader(start, delimiter=delimiter, skipinitialspace=True), 1)
    ]
    if not any(map(str.strip, start)):
        raise UsageError(f"{path} holds no inputs. Save it again, or leave out --inputs.")

    def under_a_title(delimiter: str, number: int, cells: list[str]) -> bool:
        """Under a row that is as full, a cell that reads "question" or "text" is data."""
        above = (other for own, n, other in rows if own == delimiter and n < number)
        return bool(column_of(path)) or all(_filled(other) < _filled(cells) for other in above)

    if named := [row for row in rows if _matches(row[2], path) and under_a_title(*row)]:
        # A title may be the column's name, and is then alone in its row.
        header = min(named, key=lambda row: (_filled(row[2]) < 2, row[1], -len(row[2])))
    else:
        header = max(rows, key=lambda row: (min(2, _filled(row[2])), -row[1]))
    _chosen([name for name in header[2] if name], path, may_be_data=True)
    return header


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _cells(path: Path, delimiter: str, top: int, header: list[str]) -> Iterator[tuple[int, Any]]:
    index, number = header.index(_matches(header, path)[0]), 0
    try:
        rows = csv.reader(text_lines(path), delimiter=delimiter, skipinitialspace=True, strict=True)
        for number, cells in enumerate(rows, 1):
            if number <= top or cells == header or not any(map(str.strip, cells)):
                continue
            if any(cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
            cell = cells[index].strip() if index < len(cells) else ""
            yield number, _list_in(cell) or cell
    except csv.Error as error:
        number += "under a header" not in str(error)
        raise UsageError(
            f"Row {number} of {path} cannot be read ({error}). Put text that holds {delimiter!r} or a "
            "double quote in double quotes, and double the ones inside, or save the file as .jsonl."
        ) from None


def _list_in(cell: str) -> list[Any] | None:
    """A cell holds chat messages as JSON."""
    try:
        found = json.loads(cell) if cell.startswith("[") else None
    except (ValueError, RecursionError):
        return None
    return found if is_chat(found) else None
