"""Reads `--inputs` files.

NumPy sets aside whatever memory a header asks for, so its headers are checked first.
"""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch

from stillsame.core.limits import LARGEST_ARRAYS, LARGEST_TEXT, MIB
from stillsame.core.values import Array
from stillsame.errors import UsageError, one_line, raise_if_out_of_resources
from stillsame.targets.inputs.examples import Examples
from stillsame.targets.inputs.media import MEDIA, read_media, verify
from stillsame.targets.inputs.tables import TABLES, is_chat, read_records, read_table
from stillsame.targets.lfs import refuse_pointers
from stillsame.targets.target import Trust
from stillsame.targets.text import parsed_json, read_text
from stillsame.traces.file import is_trace, read_trace
from stillsame.traces.replay import rebuilt

_BEYOND_TORCH = {"g": np.dtype("float64"), "G": np.dtype("complex128")}  # long doubles
_WRITE_IT = "Write it with numpy.save or numpy.savez."


@dataclass(frozen=True)
class Replay:
    """The batches that a trace was made from."""

    batches: list[tuple[Any, ...] | dict[str, Any]]


Content = tuple[Any, ...] | dict[str, Any] | Examples | Replay


def require_readable(paths: Iterable[Path | None], trust: Trust) -> None:
    """Asked before a model is loaded, which may take minutes."""
    for path in filter(None, paths):
        if isinstance(content := read_inputs(path, trust), Examples):
            verify(content)


def read_inputs(path: Path, trust: Trust) -> Content:
    """Positional arguments, keyword arguments, examples, or the batches of a trace under any name."""
    refuse_pointers(path)
    if path.is_dir() or path.suffix.lower() in MEDIA:
        return read_media(path)
    reader = _read_trace if is_trace(path) else _READERS.get(path.suffix.lower())
    if reader is None:
        raise UsageError(
            f"{path} is not a kind of file that --inputs reads. Those are {', '.join(_READERS)}, "
            "images, audio, a folder of either, or a trace."
        )
    try:
        content = reader(path, trust) if path.stat().st_size else ()
    except UsageError:
        raise
    # NumPy, zipfile and safetensors share no exception type for a damaged file.
    except Exception as error:
        raise_if_out_of_resources(error)
        raise UsageError(
            f"{path} could not be read as {path.suffix} ({one_line(error, 120)}). Save it again."
        ) from None
    if not content:
        raise UsageError(f"{path} holds no inputs. Save it again, or leave out --inputs.")
    return content


def _read_numpy(path: Path, trust: Trust) -> Content:
    arrays = read_arrays(path, trust_pickle=trust.pickle)
    unnamed = [f"arr_{index}" for index in range(len(arrays))]
    if set(arrays) == set(unnamed):
        return tuple(_tensor(arrays[name], str(path)) for name in unnamed)
    return {name: _tensor(array, f"{name!r} in {path}") for name, array in arrays.items()}


def _read_safetensors(path: Path, trust: Trust) -> Content:
    require_small(path.stat().st_size, path)
    tensors = safetensors.torch.load_file(path)
    for name, tensor in tensors.items():
        _require_values(tensor.numel(), f"{name!r} in {path}")
    return tensors


def _read_trace(path: Path, trust: Trust) -> Content:
    def tensor(array: Array) -> torch.Tensor:
        made = torch.from_numpy(array.data.copy())
        dtype = getattr(torch, array.dtype, None)  # NumPy holds bfloat16 as float32
        return made.to(dtype) if isinstance(dtype, torch.dtype) else made

    batches: list[tuple[Any, ...] | dict[str, Any]] = []
    if (trace := read_trace(path)).served is not None:
        raise UsageError(f"{path} is a trace of a server. Its prompts serve only to record a server again.")
    for batch in trace.batches:
        if batch.call is None:
            raise UsageError(
                f"The inputs of {path} include objects other than tensors, numbers, text, lists and dicts, "
                "so they cannot be replayed. Have the target build them, and leave out --inputs."
            )
        call = rebuilt(batch.call, tensor)
        batches.append(dict(call.kwargs) or call.args)
    return Replay(batches)


def _read_json(path: Path, trust: Trust) -> Content:
    data = parsed_json(_text(path), path, "Give one array, or one object of arrays by argument name.")
    if isinstance(data, dict) and is_chat(data.get("messages")):
        data = [data]
    if isinstance(data, list) and any(isinstance(item, dict) or is_chat(item) for item in data):
        return read_records(path, "item", partial(enumerate, [data] if is_chat(data) else data, 1))
    if isinstance(data, dict):
        return {
            name: _tensor(value, f"{name!r} in {path}") if isinstance(value, list) else value
            for name, value in data.items()
        }
    if not isinstance(data, list):
        raise UsageError(f"{path} holds a single value. Give an array, or an object of arrays by name.")
    if all(isinstance(item, str) for item in data):
        return read_records(path, "item", partial(enumerate, data, 1))
    return (_tensor(data, str(path)),)


def _text(path: Path) -> str:
    return read_text(path, LARGEST_TEXT, "Keep a few rows of it, or save arrays with numpy.savez.")


def _has_too_many_axes(value: Any) -> bool:
    shape = []
    while isinstance(value, list | tuple) and value:
        shape.append(1)
        value = value[0]
    try:
        np.empty(shape)  # the limit depends on NumPy's version
    except ValueError:
        return True
    return False


def _tensor(value: Any, label: str) -> torch.Tensor:
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError:
        if _has_too_many_axes(value):
            raise UsageError(f"{label} has more axes than an array can. Remove the spare brackets.") from None
        raise UsageError(
            f"{label} has rows of unequal length. Pad them to one length, and give the model its mask."
        ) from None
    _require_values(array.size, label)
    if array.dtype.kind not in "biufc":
        raise UsageError(
            f"{label} holds something other than numbers{_first_misfit(value)}. Give arrays of numbers alone."
        )
    dtype = _BEYOND_TORCH.get(array.dtype.char, array.dtype.newbyteorder("="))
    return torch.from_numpy(array.astype(dtype, order="C"))


def _first_misfit(value: Any) -> str:
    for place, item in np.ndenumerate(np.asarray(value, dtype=object)):
        if item is None or isinstance(item, str):
            return f": {json.dumps(item)[:40]} at {list(place)}"
    return ""


def _require_values(size: int, label: str) -> None:
    if size == 0:
        raise UsageError(f"{label} is an empty array, which holds no inputs. Give at least one row.")


_READERS: dict[str, Callable[[Path, Trust], Content]] = {
    ".npy": _read_numpy,
    ".npz": _read_numpy,
    ".safetensors": _read_safetensors,
    ".json": _read_json,
    **dict.fromkeys(TABLES, lambda path, _: read_table(path)),
}


def read_arrays(path: Path, *, trust_pickle: bool) -> dict[str, Any]:
    """By name. Those saved without one are arr_0, arr_1 and so on."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            size = path.stat().st_size
            require_small(size, path)
            array = _array(file, size, str(path), trust_pickle)
            return array.item() if array.shape == () and isinstance(array.item(), dict) else {"arr_0": array}
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            require_small(sum(member.file_size for member in members), path)
            arrays = {}
            for member in members:
                label = f"{member.filename!r} in {path}"
                # Only for these two does zipfile stop unpacking at the size that the archive states.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise UsageError(f"{label} is compressed in a way that NumPy never writes. {_WRITE_IT}")
                with archive.open(member) as stream:
                    name = member.filename.removesuffix(".npy")
                    arrays[name] = _array(stream, member.file_size, label, trust_pickle)
            return arrays


def require_small(size: int, path: Path) -> None:
    if size > LARGEST_ARRAYS:
        raise UsageError(
            f"{path} holds {size // MIB:,} MiB of arrays, over the limit of {LARGEST_ARRAYS // MIB:,} MiB. "
            "Save a few rows of it."
        )


def _array(file: IO[bytes], size: int, label: str, trust_pickle: bool) -> Any:
    npy: Any = np.lib.format
    file.seek(0)
    if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
        raise UsageError(f"{label} is not a NumPy file. {_WRITE_IT}")
    file.seek(0)
    is_first_version = npy.read_magic(file) == (1, 0)
    header = _Bounded(file, min(size, MIB))
    shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(header)
    if dtype.hasobject and not trust_pickle:
        raise UsageError(
            f"{label} holds Python objects, and unpickling them could run code. "
            "Save arrays of numbers with numpy.savez, or pass --trust-pickle if you trust the file."
        )
    needed, present = math.prod(shape) * dtype.itemsize, size - file.tell()
    if not dtype.hasobject and not 0 <= needed <= present:
        raise UsageError(
            f"{label} is cut short or damaged: its header states {needed:,} bytes of numbers, "
            f"and {present:,} follow. Save or copy it again."
        )
    file.seek(0)
    return npy.read_array(file, allow_pickle=trust_pickle)


class _Bounded:
    """A header states its own length too."""

    def __init__(self, file: IO[bytes], largest: int) -> None:
        self._file, self._largest = file, largest

    def read(self, size: int) -> bytes:
        if size > self._largest:
            raise ValueError(f"its header states a length of {size:,} bytes")
        return self._file.read(size)
