"""A trace from its JSON document and arrays. Nothing in them is trusted: a misfit raises ValueError."""

from __future__ import annotations

import json
import math
from typing import Any, TypeVar

import numpy as np

from stillsame.comparison.own_rounding import Flip
from stillsame.core.run import CallKey
from stillsame.core.runner import Inputs
from stillsame.core.values import Array, Label, Leaf, Opaque
from stillsame.stages.source import Description, Record
from stillsame.traces.encoding import TABLES, Arrays, crc32
from stillsame.traces.model import (
    OWN_LAYOUT,
    Batch,
    Output,
    OutputSample,
    Reading,
    StoredAttribute,
    StoredCall,
    Trace,
    Value,
)
from stillsame.traces.replay import DEEPEST
from stillsame.traces.sketch import Sketch

T = TypeVar("T")

_MOST_AXES = 64
_LARGEST_SUM = 1e60


def decoded(document: dict[str, Any], arrays: Arrays) -> Trace:
    try:
        _require(document["crc32"] == crc32(arrays), "its arrays do not match their checksum")
        return _Decoder(document, arrays).trace()
    except KeyError as error:
        raise ValueError(f"it lacks {str(error)[:60]}") from None


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _a(kind: type[T], value: Any) -> T:
    _require(type(value) is kind, f"it holds {type(value).__name__} where {kind.__name__} belongs")
    return value  # type: ignore[no-any-return]


def _text_or_none(value: Any) -> str | None:
    return None if value is None else _a(str, value)


def _index(value: Any, length: int) -> int:
    _require(0 <= _a(int, value) < length, "a number in it is out of range")
    return int(value)


def _items(value: Any) -> list[tuple[str, Any]]:
    return list(_a(dict, value).items())


def _sizes(value: Any) -> dict[str, float]:
    return {path: _a(float, size) for path, size in _items(value)}


def _flip(entry: Any) -> Flip | None:
    if entry is None:
        return None
    margin = _a(dict, entry)["margin"]
    return Flip(None if margin is None else _a(float, margin), _sizes(entry["left"]))


def _stages(entries: Any) -> Record:
    descriptions, answers = {}, {}
    for stage, entry in _items(entries):
        library, problem = (_text_or_none(_a(dict, entry)[key]) for key in ("library", "problem"))
        descriptions[stage] = Description(_a(dict, entry["settings"]), library, problem)
        answers[stage] = {key: _a(dict, answer) for key, answer in _items(entry["answers"])}
        for question in map(json.loads, answers[stage]):
            _require(_a(list, question) and _a(str, question[0]), "a question in it has no kind")
    return Record(descriptions, answers)


class _Decoder:
    def __init__(self, document: dict[str, Any], arrays: Arrays) -> None:
        self._document = document
        self._arrays = arrays
        for table, width in TABLES.items():
            rows = arrays[table]
            fits = rows.dtype == np.float64 and rows.shape[1:] == (2 + 2 * width,)
            sound = fits and (np.abs(rows) < _LARGEST_SUM).all() and (rows[:, :2] >= 0).all()
            _require(sound, f"its table of {table} is malformed")
        self._values = {
            table: [self._value(_a(dict, entry), table) for entry in _a(list, document[table])]
            for table in TABLES
        }

    def trace(self) -> Trace:
        document = self._document
        batches = [self._batch(_a(dict, entry)) for entry in _a(list, document["batches"])]
        _require(batches or "served" in document, "it holds no run")
        return Trace(
            environment={name: _a(str, text) for name, text in _items(document["environment"])},
            dtype=_text_or_none(document["dtype"]),
            exported=_a(bool, document["exported"]),
            modes={path: _a(bool, mode) for path, mode in _items(document["modes"])},
            attributes=[self._attribute(_a(list, entry)) for entry in _a(list, document["attributes"])],
            batches=batches,
            stages=_stages(document["stages"]) if "stages" in document else None,
            origin=_text_or_none(document.get("origin")),
            spare=self._batch(_a(dict, document["spare"])) if document.get("spare") else None,
            served=_a(dict, document["served"]) if "served" in document else None,
        )

    def _value(self, entry: dict[str, Any], table: str) -> Value:
        rows = self._arrays[table]
        shape = tuple(_index(length, 2**48) for length in _a(list, entry["shape"]))
        _require(len(shape) <= _MOST_AXES and math.prod(shape) < 2**64, "a shape in it is too large")
        readings = []
        for layout, masked, native, wide in (_a(list, item) for item in _a(list, entry["readings"])):
            float64 = None if wide is None else Sketch(rows[_index(wide, len(rows))])
            sketch = Sketch(rows[_index(native, len(rows))])
            readings.append(Reading(_a(str, layout), _a(bool, masked), sketch, float64))
        first = [(reading.layout, reading.masked) for reading in readings[:1]]
        _require(first == [(OWN_LAYOUT, False)], "a tensor in it has no sketch")
        data = None if entry["array"] is None else self._arrays[_a(str, entry["array"])]
        _require(data is None or data.shape == shape, "an array in it has a different shape than it states")
        checksum = int(_a(str, entry["checksum"]), 16)
        return Value(shape, _a(str, entry["dtype"]), _a(bool, entry["inexact"]), checksum, (*readings,), data)

    def _all(self, numbers: Any, table: str) -> dict[str, Value]:
        values = self._values[table]
        return {path: values[_index(number, len(values))] for path, number in _items(numbers)}

    def _attribute(self, entry: list[Any]) -> StoredAttribute:
        module, name, role, text, number, tensors = entry[:6]
        is_number = type(number) in (int, float) and abs(number) <= np.finfo(np.float64).max.item()
        _require(number is None or is_number, "a setting in it is no number")
        return StoredAttribute(
            _a(str, module),
            _a(str, name),
            _a(str, role),
            _a(str, text),
            number,
            self._all(tensors, "weights"),
        )

    def _batch(self, entry: dict[str, Any]) -> Batch:
        layers: list[StoredCall] = []
        for item in (_a(dict, item) for item in _a(list, entry["layers"])):
            layers.append(
                StoredCall(
                    CallKey(_a(str, item["path"]), _a(int, item["occurrence"])),
                    _a(str, item["type"]),
                    _text_or_none(item["source"]),
                    _text_or_none(item["call_site"]),
                    layers[_index(item["parent"], len(layers))] if layers else None,
                    self._all(item["inputs"], "results"),
                    self._all(item["outputs"], "results"),
                )
            )
        _require(layers, "a run in it has no layers")
        call = None
        if entry["call"] is not None:
            args, kwargs = (self._nested(part, 0) for part in _a(list, entry["call"]))
            call = Inputs(_a(tuple, args), _a(dict, kwargs))
        return Batch(
            inputs={path: self._input(_a(dict, leaf)) for path, leaf in _items(entry["inputs"])},
            call=call,
            outputs={path: self._output(_a(dict, leaf)) for path, leaf in _items(entry["outputs"])},
            layers=layers,
            repeatable=_a(bool, entry["repeatable"]),
            no_float64=_text_or_none(entry["no_float64"]),
            partly_native=_a(bool, entry["partly_native"]),
            narrow_casts=tuple(_a(str, dtype) for dtype in _a(list, entry["narrow_casts"])),
            emulated_rounding=_sizes(entry["emulated_rounding"]),
            # The first release wrote none of these.
            own_errors=_sizes(entry.get("own_errors", {})),
            flip=_flip(entry.get("flip")),
            samples={
                path: self._sample(*_a(list, names)) for path, names in _items(entry.get("samples", {}))
            },
        )

    def _sample(self, *names: Any) -> OutputSample:
        native, wide, parts = (None if name is None else self._arrays[_a(str, name)] for name in names)
        if native is None or parts is None or native.dtype.kind != "f" or parts.shape[1:] != native.shape:
            raise ValueError("a sample in it is malformed")
        _require(
            native.ndim == 1 and (wide is None or wide.shape == native.shape), "a sample in it is malformed"
        )
        return OutputSample(native, wide, parts)

    def _input(self, leaf: dict[str, Any]) -> Leaf:
        if "array" not in leaf:
            return _not_numbers(leaf)
        data, dtype = self._arrays[_a(str, leaf["array"])], _a(str, leaf["dtype"])
        if dtype.startswith("complex"):
            _require(data.shape[-1:] == (2,), "a complex input in it lacks a part")
            data = np.asarray(data[..., 0] + 1j * data[..., 1])
        return Array(data, dtype)

    def _output(self, leaf: dict[str, Any]) -> Output:
        return self._all(leaf, "results")["result"] if "result" in leaf else _not_numbers(leaf)

    def _nested(self, value: Any, depth: int) -> Any:
        _require(depth <= DEEPEST, f"its inputs are nested over {DEEPEST} deep")
        if not isinstance(value, dict | list):
            return value
        value = _a(dict, value)
        if "dict" in value:
            return {name: self._nested(item, depth + 1) for name, item in _items(value["dict"])}
        for kind in (list, tuple):
            if kind.__name__ in value:
                return kind(self._nested(item, depth + 1) for item in _a(list, value[kind.__name__]))
        return _a(Array, self._input(value))


def _not_numbers(leaf: dict[str, Any]) -> Label | Opaque:
    return Label(_a(str, leaf["label"])) if "label" in leaf else Opaque(_a(str, leaf["opaque"]))
