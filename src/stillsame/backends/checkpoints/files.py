"""Opens a checkpoint's file, or its shards by their index, without reading the values."""

from __future__ import annotations

import json
import pickle
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import safetensors
import torch

from stillsame.backends.checkpoints import is_index
from stillsame.backends.checkpoints.memory import numpy_values, state_dicts_in
from stillsame.backends.formats import ModelFile
from stillsame.backends.torch.archives import require_intact, silenced
from stillsame.core.limits import LARGEST_HEADER
from stillsame.core.tensors import Checkpoint, LazyTensor, NamedTensors, Values
from stillsame.errors import UsageError, one_line, raise_if_out_of_resources
from stillsame.wording import listing

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_AGAIN = "Download or save the checkpoint again."


def open_checkpoint(path: Path, *, trust_pickle: bool) -> dict[str, Checkpoint]:
    """Its state dicts, by the entry that nests each, or under "" for a bare one."""
    if is_index(path):
        return {"": _sharded(path, trust_pickle)}
    file = ModelFile(path)
    if is_safetensors(path):
        return {"": Checkpoint(_safetensors(path))}
    if not file.members:
        return state_dicts_in(unpickled(path, trust_pickle=trust_pickle), str(path))
    require_intact(path)
    with zipfile.ZipFile(path) as archive:
        records = [entry for entry in archive.infolist() if "/data/" in entry.filename]
    mapped = all(record.compress_type == zipfile.ZIP_STORED for record in records)
    content = unpickled(path, trust_pickle=trust_pickle, mapped=mapped)
    # When it maps a file, torch takes the pickle's word for a tensor's size, and reads on past its end.
    if mapped and Counter(_storage_sizes(content).values()) - Counter(r.file_size for r in records):
        raise UsageError(f"{path} is damaged: a tensor's data is not of the size that it states. {_AGAIN}")
    return state_dicts_in(content, str(path))


def is_safetensors(path: Path) -> bool:
    try:
        with path.open("rb") as file:  # after its length, the header is a JSON object
            return file.read(9)[8:] == b"{" or path.suffix.lower() == ".safetensors"
    except OSError as error:
        raise not_a_checkpoint(path, error) from None


def unpickled(path: Path, *, trust_pickle: bool, mapped: bool = False) -> Any:
    """Without trust, torch's restricted reader builds tensors and plain containers, and nothing else."""
    try:
        with silenced():
            return torch.load(path, map_location="cpu", weights_only=not trust_pickle, mmap=mapped)
    except Exception as error:
        raise_if_out_of_resources(error)
        if isinstance(error, pickle.UnpicklingError) and not trust_pickle:
            raise UsageError(
                f"{path} is not a plain file of tensors, and unpickling it could run code. "
                "Save the state_dict alone, or pass --trust-pickle if you trust the file."
            ) from None
        if isinstance(error, ImportError | AttributeError) and trust_pickle:
            raise UsageError(
                f"{path} holds an object whose class cannot be imported ({one_line(error, 120)}). "
                "Install its library or put its module on PYTHONPATH, or save the state_dict alone."
            ) from None
        raise not_a_checkpoint(path, error) from None


def not_a_checkpoint(path: Path, error: Exception) -> UsageError:
    return UsageError(
        f"{path} is damaged or is not a checkpoint ({one_line(error, 120)}). "
        "Give a safetensors file, or a state_dict written by torch.save."
    )


def _storage_sizes(content: Any) -> dict[int, int]:
    sizes, seen, pending = {}, set(), [content]
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, dict | list | tuple):
            pending += item.values() if isinstance(item, dict) else item
        elif type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided:
            storage = item.untyped_storage()
            if not item.is_meta and storage.nbytes():
                sizes[storage.data_ptr()] = storage.nbytes()
    return sizes


def _safetensors(path: Path) -> NamedTensors:
    """The library checks the header against the file. Its own reads would keep every page mapped."""
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length), object_pairs_hook=_once_each)
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise not_a_checkpoint(path, error) from None
    metadata = header.pop("__metadata__", None) or {}
    if not header:
        raise UsageError(f"{path} holds no tensors. {_AGAIN}")
    tensors = {key: _stored(path, 8 + length, entry) for key, entry in header.items()}
    # `save_model` writes a tied tensor once, and lists its other names here.
    for dropped, kept in metadata.items():
        if kept in header and dropped not in header:
            tensors[kept] = tensors[dropped] = replace(tensors[kept], identity=(path, kept))
    return tensors


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]} is listed twice")
    return found


def _stored(path: Path, data_start: int, entry: dict[str, Any]) -> LazyTensor:
    (first, last), shape, name = entry["data_offsets"], tuple(entry["shape"]), _DTYPES.get(entry["dtype"])
    dtype = getattr(torch, name or "uint8")
    if name is None:  # such as 4-bit floats, which are compared as bytes
        name, shape = f"{entry['dtype']} bytes", (last - first,)

    def read(start: int, stop: int) -> Values:
        data = np.empty((stop - start) * dtype.itemsize, np.uint8)
        with path.open("rb") as file:
            file.seek(data_start + first + start * dtype.itemsize)
            if file.readinto(data.data) != len(data):
                raise UsageError(
                    f"{path} changed while it was read. Wait until it is written, and try again."
                )
        if dtype == torch.float32 or not len(data):
            return data.view(np.float32)
        return numpy_values(torch.from_numpy(data).view(dtype))

    return LazyTensor(shape, name, read)


def _sharded(index: Path, trust_pickle: bool) -> Checkpoint:
    shards: dict[str, set[str]] = {}
    for key, name in _weight_map(index).items():
        shards.setdefault(name, set()).add(key)
    whole = Checkpoint({})
    for name, listed in sorted(shards.items()):
        path = index.parent / name
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts or is_index(path):
            raise UsageError(f"{index} lists {name}, which is no shard in its folder. {_AGAIN}")
        if not path.is_file():
            raise UsageError(f"{index} lists the shard {name}, which is missing. Put it beside the index.")
        shard = open_checkpoint(path, trust_pickle=trust_pickle).get("", Checkpoint({}))
        if absent := sorted(listed - shard.tensors.keys()):
            raise UsageError(
                f"{index} places {listing(absent, 3)} in {name}, which holds no such key. {_AGAIN}"
            )
        tied = {shard.tensors[key].identity for key in listed} - {None}
        if extra := [key for key, t in shard.tensors.items() if key not in listed and t.identity not in tied]:
            raise UsageError(
                f"{name} holds {listing(extra, 3)}, which {index} does not place there. {_AGAIN}"
            )
        whole.tensors.update(shard.tensors)
        whole.unreadable.extend(shard.unreadable)
        whole.notes.extend(shard.notes)
    return whole


def _weight_map(index: Path) -> dict[str, str]:
    try:
        with index.open("rb") as file:
            content = json.loads(file.read(LARGEST_HEADER))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{index} is damaged ({one_line(error, 120)}). {_AGAIN}") from None
    found = content.get("weight_map") if isinstance(content, dict) else None
    if not found or not isinstance(found, dict) or not all(isinstance(name, str) for name in found.values()):
        raise UsageError(f"{index} has no weight_map from keys to shards. Give the index of a checkpoint.")
    return found
