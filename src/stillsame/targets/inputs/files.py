"""Reads `--inputs` files."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from stillsame.errors import UsageError, one_line
from stillsame.stored.file import is_trace, read_trace
from stillsame.stored.replay import rebuilt
from stillsame.targets.target import Trust
from stillsame.trace.values import Array
from stillsame.wording import listing


@dataclass(frozen=True)
class Prompts:
    """Text that still needs a tokenizer, by its line or place in the file."""

    lines: dict[int, str]


@dataclass(frozen=True)
class Replay:
    """The batches that a trace was made from."""

    batches: list[tuple[Any, ...] | dict[str, Any]]


Content = tuple[Any, ...] | dict[str, Any] | Prompts | Replay


def read_inputs(path: Path, trust: Trust) -> Content:
    """Positional arguments, keyword arguments, prompts, or the batches of a trace under any name."""
    reader = _read_trace if is_trace(path) else _READERS.get(path.suffix.lower())
    if reader is None:
        raise UsageError(
            f"{path} is not a kind of file that --inputs reads. Those are {listing(_READERS)}, or a trace."
        )
    try:
        content = reader(path, trust) if path.stat().st_size else ()
    except UsageError:
        raise
    # NumPy, zipfile and safetensors share no exception type for a damaged file.
    except Exception as error:
        raise UsageError(
            f"{path} could not be read as {path.suffix} ({one_line(error, 120)}). Save it again."
        ) from None
    if not (content.lines if isinstance(content, Prompts) else content):
        raise UsageError(f"{path} holds no inputs. Save it again, or leave out --inputs.")
    return content


def _read_numpy(path: Path, trust: Trust) -> Content:
    with path.open("rb") as file:
        # np.load takes whatever it does not recognise for a pickle.
        if not file.read(6).startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
            raise UsageError(f"{path} is not a NumPy file. Write it with numpy.save or numpy.savez.")
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=trust.pickle)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise UsageError(
                f"{path} holds Python objects, and unpickling them could run code. "
                "Save arrays of numbers with numpy.savez, or pass --trust-pickle if you trust the file."
            ) from None
    if isinstance(loaded, np.ndarray) and loaded.shape == () and isinstance(loaded.item(), dict):
        arrays = loaded.item()
    unnamed = [f"arr_{index}" for index in range(len(arrays))]
    if set(arrays) == set(unnamed):
        return tuple(_tensor(arrays[name], str(path)) for name in unnamed)
    return {name: _tensor(array, f"{name!r} in {path}") for name, array in arrays.items()}


def _read_safetensors(path: Path, trust: Trust) -> Content:
    return safetensors.torch.load_file(path)


def _read_trace(path: Path, trust: Trust) -> Content:
    def tensor(array: Array) -> torch.Tensor:
        made = torch.from_numpy(array.data.copy())
        dtype = getattr(torch, array.dtype, None)  # NumPy holds bfloat16 as float32
        return made.to(dtype) if isinstance(dtype, torch.dtype) else made

    batches: list[tuple[Any, ...] | dict[str, Any]] = []
    for batch in read_trace(path).batches:
        if batch.call is None:
            raise UsageError(
                f"The inputs of {path} include objects other than tensors, numbers, text, lists and dicts, "
                "so they cannot be replayed. Have the target build them, and leave out --inputs."
            )
        call = rebuilt(batch.call, tensor)
        batches.append(dict(call.kwargs) or call.args)
    return Replay(batches)


def _read_json(path: Path, trust: Trust) -> Content:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"{path} gives {repeated[0]!r} twice. Remove one.")
        return dict(pairs)

    try:
        data = json.loads(_text(path), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. "
            "Give one array, or one object of arrays by argument name."
        ) from None
    if isinstance(data, dict):
        return {
            name: _tensor(value, f"{name!r} in {path}") if isinstance(value, list) else value
            for name, value in data.items()
        }
    if not isinstance(data, list):
        raise UsageError(f"{path} holds a single value. Give an array, or an object of arrays by name.")
    if all(isinstance(item, str) for item in data):
        return Prompts({number: item for number, item in enumerate(data, start=1) if item.strip()})
    return (_tensor(data, str(path)),)


def _read_prompts(path: Path, trust: Trust) -> Content:
    # Not splitlines(), which also breaks at form feeds and Unicode separators inside a prompt.
    lines = (line.strip() for line in re.split(r"\r*\n|\r", _text(path)))
    return Prompts({number: line for number, line in enumerate(lines, start=1) if line})


def _text(path: Path) -> str:
    data = path.read_bytes()
    try:
        # The standard library's detector knows UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} is not UTF-8 text (see line {line}). Save it as UTF-8.") from None
    # Joined files carry a byte-order mark in the middle, and `copy` on Windows ends them with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a")


def _tensor(value: Any, label: str) -> torch.Tensor:
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError:
        raise UsageError(
            f"{label} has rows of unequal length. Pad them to one length, and give the model its mask."
        ) from None
    if array.size == 0:
        raise UsageError(f"{label} is an empty array, which holds no inputs. Give at least one row.")
    if array.dtype.kind not in "biufc":
        raise UsageError(f"{label} holds something other than numbers. Give arrays of numbers alone.")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


_READERS: dict[str, Callable[[Path, Trust], Content]] = {
    ".npy": _read_numpy,
    ".npz": _read_numpy,
    ".safetensors": _read_safetensors,
    ".json": _read_json,
    ".txt": _read_prompts,
}
