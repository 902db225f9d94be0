"""A GGUF file, in one part or several: its settings, and tensors that are mapped only while they are read."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from stillsame.backends.gguf import import_gguf
from stillsame.backends.gguf.header import Entry, damaged, read_header
from stillsame.core.tensors import LazyTensor, NamedTensors, Values
from stillsame.errors import NotApplicable, UsageError

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_VALUES_AT_ONCE = 2**17
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# A model is built from these, so one that no tensor bears out could ask for any amount of memory.
_WIDTHS = ("embedding_length", "attention.head_count", "attention.key_length", "rope.dimension_count")


@dataclass(frozen=True)
class GgufFile:
    path: Path
    """Of its first part."""
    metadata: Mapping[str, Any]
    tensors: Mapping[str, LazyTensor]
    """The dtype of a quantised one is its GGUF type, such as Q4_K."""
    bytes: Mapping[str, int]

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Those of the network, without the architecture's prefix. A list of one value repeated is that."""
        prefix, found = f"{self.architecture}.", {}
        for key, value in self.metadata.items():
            if key.startswith(prefix):
                if isinstance(value, np.ndarray):
                    value = value[:1024].tolist()
                    value = value[0] if len(set(value)) == 1 else value
                found[key.removeprefix(prefix)] = value
        return found


def types_of(tensors: Mapping[str, LazyTensor]) -> list[tuple[str, int]]:
    """Each type with its number of tensors, the one that holds most weights first."""
    sizes = Counter[str]()
    for tensor in tensors.values():
        sizes[tensor.dtype] += tensor.size
    return [(kind, sum(t.dtype == kind for t in tensors.values())) for kind, _ in sizes.most_common()]


def open_gguf(path: Path) -> GgufFile:
    """Any part of a split file opens all of them."""
    given = read_header(path)
    paths = _parts(path, given.metadata.get("split.count", 1))
    metadata: dict[str, Any] = {}
    tensors: NamedTensors = {}
    sizes: dict[str, int] = {}
    for number, part in enumerate(paths):
        header = given if part == path else read_header(part)
        if not _is(header.metadata.get("split.no", 0), number):
            raise damaged(part, f"it does not say that it is part {number + 1}")
        metadata = metadata or header.metadata
        for entry in header.entries:
            if entry.name in tensors:
                raise damaged(part, f"the tensor {entry.name!r} comes twice")
            dtype = _FLOATS.get(entry.type, entry.type)
            tensors[entry.name] = LazyTensor(entry.shape, dtype, partial(_read, part, entry))
            sizes[entry.name] = entry.size
    if len(paths) > 1 and not _is(metadata.get("split.tensors.count"), len(tensors)):
        raise damaged(paths[0], f"its parts hold {len(tensors):,} tensors, which is not what it says")
    file = GgufFile(paths[0], metadata, tensors, sizes)
    _require_a_model(file)
    return file


def _is(value: object, number: int) -> bool:
    return type(value) is int and value == number


def _parts(path: Path, parts: object) -> list[Path]:
    if _is(parts, 0) or _is(parts, 1):  # llama-gguf-split leaves 0 in a file that it has merged
        return [path]
    named = _PART.fullmatch(path.name)
    if named is None or not _is(parts, int(named[3])):
        raise UsageError(
            f"{path} is one part of a split GGUF file, but its name does not say which. "
            "Keep the names that end as -00001-of-00003.gguf does."
        )
    paths = []
    for number in range(1, int(named[3]) + 1):
        paths.append(path.with_name(f"{named[1]}-{number:05}-of-{named[3]}{named[4]}"))
        if not paths[-1].is_file():
            raise UsageError(f"{paths[-1]} is missing. Put all {parts} parts of the GGUF file in one folder.")
    return paths


def _require_a_model(file: GgufFile) -> None:
    if not isinstance(file.metadata.get("general.architecture"), str):
        raise damaged(file.path, "it names no architecture")
    kind = str(file.metadata.get("general.type", "model"))
    if kind != "model" or not file.tensors:
        held = "no tensors" if kind == "model" else f"a file of type {kind[:40]!r}"
        raise UsageError(f"{file.path} holds {held}, not a language model. Give the model's own GGUF file.")
    widest = max(max(tensor.shape) for tensor in file.tensors.values())
    for key, limit in {"block_count": len(file.tensors), **dict.fromkeys(_WIDTHS, widest)}.items():
        value = file.settings.get(key, 0)
        for number in value if isinstance(value, list) else [value]:
            if type(number) is not int or not 0 <= number <= limit:
                problem = f"{file.architecture[:40]}.{key} is {str(number)[:40]}, which no tensor bears out"
                raise damaged(file.path, problem)


def _read(path: Path, entry: Entry, start: int, stop: int) -> Values:
    gguf = import_gguf()
    kind = gguf.GGMLQuantizationType[entry.type]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    result = np.empty(stop - start, np.float32)
    for begin in range(start, stop, _VALUES_AT_ONCE):  # dequantising makes several copies
        end = min(begin + _VALUES_AT_ONCE, stop)
        first, last = begin // values, -(-end // values)
        stored = np.asarray(np.memmap(path, np.uint8, "r", entry.start + first * size, (last - first) * size))
        try:
            with np.errstate(all="ignore"):
                part = gguf.dequantize(stored, kind)
        except NotImplementedError:
            raise NotApplicable(f"the gguf package cannot dequantise {entry.type}") from None
        result[begin - start : end - start] = part[begin - first * values : end - first * values]
    return result
