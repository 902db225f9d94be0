"""Reads and writes trace files: safetensors, with one JSON document as metadata."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
import xxhash

from stillsame.core.drafts import drafted
from stillsame.core.limits import LARGEST_HEADER
from stillsame.core.values import Array
from stillsame.errors import UsageError, one_line
from stillsame.traces.decoding import decoded
from stillsame.traces.encoding import VERSION, encoded
from stillsame.traces.model import Trace, Value
from stillsame.traces.values import real

_KEY = "stillsame-trace"
# Beside the document, where readers that do not know it pass it over. The document has the arrays' checksum.
_CHECKSUM_KEY = "stillsame-header-xxh64"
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
        safetensors.numpy.save_file(arrays, draft, metadata={_KEY: text, _CHECKSUM_KEY: _checksum({})})
        with draft.open("rb+") as file:
            size = int.from_bytes(file.read(8), "little")
            if size > LARGEST_HEADER:
                raise UsageError(
                    f"The list of layer calls for {path} is over {LARGEST_HEADER >> 20} MiB. "
                    "Record fewer batches, or a part of the model."
                )
            # safetensors writes metadata in any order, and a trace is told by the key that comes first.
            header = {**json.loads(file.read(size)), "__metadata__": {_KEY: text}}
            header["__metadata__"][_CHECKSUM_KEY] = _checksum(header)
            file.seek(8)
            file.write(json.dumps(header, separators=(",", ":")).encode().ljust(size))


def _checksum(header: dict[str, Any]) -> str:
    return xxhash.xxh64_hexdigest(json.dumps(header, sort_keys=True, separators=(",", ":")).encode())


def read_trace(path: Path) -> Trace:
    try:
        if not path.is_file():
            raise UsageError(f"There is no file {path}. Check the path, which starts at {Path.cwd()}.")
        document, has_checksum = _document(path)
        try:
            arrays = safetensors.numpy.load_file(path)
        except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # also a dtype NumPy lacks
            raise UsageError(f"{path} is cut short or damaged ({one_line(error, 80)}). {_AGAIN}") from None
        trace = decoded(document, arrays)
        if not has_checksum:
            _require_consistent(trace)
        return trace
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path} cannot be read ({one_line(error, 120)}). Check its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is a damaged trace: {str(error)[:120]}. {_AGAIN}") from None


def _require_consistent(trace: Trace) -> None:
    """Without a checksum, damage shows only in what a trace states twice."""
    for batch in trace.batches:
        for path, value in batch.layers[0].inputs.items():
            given = batch.inputs.get(path)
            if isinstance(given, Array) and real(given.data).shape != value.shape:
                raise ValueError("an input in it has a different shape than it states")
        for leaf in (*batch.inputs.values(), *batch.outputs.values()):
            data = leaf.data if isinstance(leaf, Array | Value) else None
            if (
                data is not None
                and str(getattr(leaf, "dtype", "")).startswith("float")
                and data.dtype.kind != "f"
            ):
                raise ValueError("an array in it has a different dtype than it states")


def _document(path: Path) -> tuple[dict[str, Any], bool]:
    """With whether a checksum vouches for it."""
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
    parsed = json.loads(header)
    metadata = parsed.get("__metadata__")
    # The first traces have the one key and no checksum. Damage to either key's name must not pass for that.
    stated = None
    if isinstance(metadata, dict) and len(metadata) > 1 and metadata.keys() & {_KEY, _CHECKSUM_KEY}:
        stated = metadata.pop(_CHECKSUM_KEY, None)
        if stated != _checksum(parsed):
            raise ValueError("its header does not match its checksum")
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
    return dict(document), stated is not None
