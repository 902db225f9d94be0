"""A trace as a JSON document and the arrays that it refers to."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core.values import Array, Label, Leaf
from stillsame.stages.source import Record
from stillsame.traces.model import Batch, Output, StoredAttribute, Trace, Value
from stillsame.traces.sketch import RESULT_WIDTH, WEIGHT_WIDTH, Sketch
from stillsame.traces.values import real

VERSION = 1
_HUGE = 1e30
TABLES = {"results": RESULT_WIDTH, "weights": WEIGHT_WIDTH}

Arrays = dict[str, NDArray[Any]]


def encoded(trace: Trace) -> tuple[dict[str, Any], Arrays]:
    encoder = _Encoder()
    batches = [encoder.batch(batch) for batch in trace.batches]
    spare = trace.spare and encoder.batch(trace.spare)
    attributes = [encoder.attribute(attribute) for attribute in trace.attributes]
    arrays = encoder.arrays()
    document = {
        "version": VERSION,
        "environment": trace.environment,
        "dtype": trace.dtype,
        "exported": trace.exported,
        "modes": trace.modes,
        "batches": batches,
        "attributes": attributes,
        # Readers from before these were added pass them over.
        **(
            {}
            if trace.stages is None
            else {"stages": _stages(trace.stages), "origin": trace.origin, "spare": spare}
        ),
        **({} if trace.served is None else {"served": trace.served}),
        **encoder.values,
        "crc32": crc32(arrays),
    }
    return document, arrays


def _stages(record: Record) -> dict[str, Any]:
    return {
        stage: {
            "settings": description.settings,
            "library": description.library,
            "problem": description.problem,
            "answers": record.answers.get(stage, {}),
        }
        for stage, description in record.descriptions.items()
    }


def crc32(arrays: Arrays) -> int:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, crc)
    return crc


def _finite(sizes: dict[str, float]) -> dict[str, float]:
    """JSON has no infinity."""
    return {path: min(size, _HUGE) for path, size in sizes.items()}


class _Encoder:
    def __init__(self) -> None:
        self.values: dict[str, list[dict[str, Any]]] = {table: [] for table in TABLES}
        self._rows: dict[str, list[NDArray[np.float64]]] = {table: [] for table in TABLES}
        self._numbers: dict[Value, int] = {}
        self._whole: Arrays = {}
        self._names: dict[object, list[str]] = {}

    def arrays(self) -> Arrays:
        tables = {
            table: np.array(self._rows[table], dtype="<f8").reshape(-1, 2 + 2 * width)
            for table, width in TABLES.items()
        }
        return {**tables, **self._whole}

    def batch(self, batch: Batch) -> dict[str, Any]:
        numbers = {layer: number for number, layer in enumerate(batch.layers)}
        layers = [
            {
                "path": layer.key.path,
                "occurrence": layer.key.occurrence,
                "type": layer.layer_type,
                "source": layer.source,
                "call_site": layer.call_site,
                "parent": layer.parent and numbers[layer.parent],
                "inputs": self._all(layer.inputs, "results"),
                "outputs": self._all(layer.outputs, "results"),
            }
            for layer in batch.layers
        ]
        return {
            "inputs": {path: self._leaf(leaf) for path, leaf in batch.inputs.items()},
            "call": batch.call and self._nested((batch.call.args, batch.call.kwargs))["tuple"],
            "outputs": {path: self._leaf(leaf) for path, leaf in batch.outputs.items()},
            "layers": layers,
            "repeatable": batch.repeatable,
            "no_float64": batch.no_float64,
            "partly_native": batch.partly_native,
            "narrow_casts": list(batch.narrow_casts),
            "emulated_rounding": batch.emulated_rounding,
            "own_errors": _finite(batch.own_errors),
            "flip": batch.flip
            and {
                "margin": batch.flip.margin and min(batch.flip.margin, _HUGE),
                "left": _finite(batch.flip.left),
            },
            "samples": {
                path: [None if data is None else self._array(data) for data in (s.native, s.float64, s.parts)]
                for path, s in batch.samples.items()
            },
        }

    def attribute(self, attribute: StoredAttribute) -> list[Any]:
        tensors = self._all(attribute.tensors, "weights")
        return [attribute.module, attribute.name, attribute.role, attribute.text, attribute.number, tensors]

    def _leaf(self, leaf: Leaf | Output) -> dict[str, Any]:
        if isinstance(leaf, Value):
            return {"result": self._value(leaf, "results")}
        if isinstance(leaf, Array):
            return {"array": self._array(real(leaf.data)), "dtype": leaf.dtype}
        return {"label": leaf.text} if isinstance(leaf, Label) else {"opaque": leaf.type_name}

    def _nested(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {"dict": {name: self._nested(item) for name, item in value.items()}}
        if isinstance(value, list | tuple):
            return {type(value).__name__: [self._nested(item) for item in value]}
        return self._leaf(value) if isinstance(value, Array) else value

    def _all(self, values: dict[str, Value], table: str) -> dict[str, int]:
        return {path: self._value(value, table) for path, value in values.items()}

    def _value(self, value: Value, table: str) -> int:
        if value not in self._numbers:
            self._numbers[value] = len(self.values[table])
            readings = [
                [r.layout, r.masked, self._row(r.native, table), r.float64 and self._row(r.float64, table)]
                for r in value.readings
            ]
            self.values[table].append(
                {
                    "shape": list(value.shape),
                    "dtype": value.dtype,
                    "inexact": value.inexact,
                    "checksum": f"{value.checksum:x}",
                    "readings": readings,
                    "array": None if value.data is None else self._array(value.data),
                }
            )
        return self._numbers[value]

    def _row(self, sketch: Sketch, table: str) -> int:
        self._rows[table].append(sketch.row)
        return len(self._rows[table]) - 1

    def _array(self, data: NDArray[Any]) -> str:
        """Equal arrays are stored once, as the inputs are in both of their forms."""
        data = np.asarray(data, dtype=data.dtype.newbyteorder("<"), order="C")
        alike = self._names.setdefault((data.shape, data.dtype, crc32({"": data})), [])
        for name in alike:
            if np.array_equal(self._whole[name], data, equal_nan=True):
                return name
        alike.append(f"array.{len(self._whole)}")
        self._whole[alike[-1]] = data
        return alike[-1]
