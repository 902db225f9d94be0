"""Reads and writes trace files: safetensors, with one JSON document as metadata."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from stillsame.core.drafts import drafted
from stillsame.core.limits import LARGEST_HEADER
from stillsame.errors import UsageError, one_line
from stillsame.traces.decoding import decoded
from stillsame.traces.encoding import VERSION, encoded
from stillsame.traces.model import Trace

_KEY = "stillsame-trace"
_OPENING = b'{"__metadata__":{"%s"' % _KEY.encode()
_AGAIN = "Record it again."


def as_path(given: object, name: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"{name} is a {type(given).__name__}. Pass the path of a trace file.")
    return Path(given)


def require_writable(path: Path) -> None:
    """Asked before the model runs. A slip of the hand must not cost the user a checkpoint or a script."""
    try:
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Name the file to write, as in {path / 'model.trace'}.")
        if not path.parent.is_dir():
            raise UsageError(f"There is no folder {path.parent} to write {path.name} into. Make it first.")
        if path.exists() and not (path.is_file() and (is_trace(path) or not path.stat().st_size)):
            raise UsageError(f"{path} exists and is not a trace. Remove it, or write to another file.")
    except (OSError, ValueError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(f"{path} cannot be written ({one_line(error, 120)}). Give another path.") from None


def is_trace(path: Path) -> bool:
    """By how it opens, so that a damaged trace is still told from another kind of file."""
    try:
        with path.open("rb") as file:
            return file.read(8 + len(_OPENING))[8:] == _OPENING
    except OSError:
        return False


def write_trace(trace: Trace, path: Path) -> None:
    document, arrays = encoded(trace)
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    with drafted(path, (safetensors.SafetensorError,)) as draft:
        safetensors.numpy.save_file(arrays, draft, metadata={_KEY: text})
        with draft.open("rb") as file:
            if int.from_bytes(file.read(8), "little") > LARGEST_HEADER:
                raise UsageError(
                    f"The list of layer calls for {path} is over {LARGEST_HEADER >> 20} MiB. "
                    "Record fewer batches, or a part of the model."
                )


def read_trace(path: Path) -> Trace:
    try:
        if not path.is_file():
            raise UsageError(f"There is no file {path}. Check the path, which starts at {Path.cwd()}.")
        document = _document(path)
        try:
            arrays = safetensors.numpy.load_file(path)
        except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # also a dtype NumPy lacks
            raise UsageError(f"{path} is cut short or damaged ({one_line(error, 80)}). {_AGAIN}") from None
        return decoded(document, arrays)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({one_line(error, 120)}). Check its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is a damaged trace: {str(error)[:120]}. {_AGAIN}") from None


def _document(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        opening = file.read(64)
        size = int.from_bytes(opening[:8], "little")
        if opening.startswith(b"version https://git-lfs"):
            raise UsageError(f"{path} is a Git LFS pointer, not the trace itself. Run git lfs pull.")
        if opening[8:9] != b"{":
            raise UsageError(f"{path} is not a trace. Make one with stillsame record.")
        if size > LARGEST_HEADER:
            raise UsageError(
                f"{path} claims a header of {size:,} bytes, and a trace's is at most "
                f"{LARGEST_HEADER >> 20} MiB. It is damaged, or no trace. Make one with stillsame record."
            )
        file.seek(8)
        header = file.read(size)
    if len(header) < size:
        raise UsageError(f"{path} is cut short, as by a copy that did not finish. {_AGAIN}")
    metadata = json.loads(header).get("__metadata__")
    if not isinstance(metadata, dict) or not isinstance(metadata.get(_KEY), str):
        raise UsageError(f"{path} is a safetensors file, but not a trace. Make one with stillsame record.")
    document = json.loads(metadata[_KEY])
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("it states no version")
    if version > VERSION:
        raise UsageError(
            f"{path} is a trace of version {version}, and this stillsame reads up to version {VERSION}. "
            "Upgrade stillsame."
        )
    return dict(document)
