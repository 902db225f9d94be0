"""Runs any runner, and keeps of it what a trace holds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from stillsame.comparison.noise import HARMFUL
from stillsame.comparison.own_rounding import error_of, flip_in, trusted
from stillsame.comparison.side import Side
from stillsame.core.capabilities import environment_of, modes_of, state_of
from stillsame.core.parts import FAR_SMALLER, small_parts
from stillsame.core.progress import announce
from stillsame.core.run import ROOT, Arithmetic, Call, CallKey, Island, Run
from stillsame.core.runner import Perturbation, Plan, Runner
from stillsame.core.values import Array, Leaf, Tree, same_leaf, unit_roundoff
from stillsame.errors import NotApplicable, StepFailed, UsageError
from stillsame.traces.model import Batch, Output, OutputSample, StoredCall, Trace, Value
from stillsame.traces.replay import replayable
from stillsame.traces.sketch import sample_places
from stillsame.traces.values import attributes_of, result_value, with_float64

_LARGEST_OUTPUT_KEPT = 4096
_USUAL_ROUNDINGS = 250
_MOST_USUAL_ROUNDING = 0.05

_Place = tuple[CallKey, str, str]


def trace_of(runner: Runner, sides: Sequence[Side], *, full: bool) -> Trace:
    batches = batches_of(sides, full=full)
    announce("taking the weights' fingerprints")
    attributes = attributes_of(state_of(runner), whole=full)
    return Trace(
        environment_of(runner), runner.info.dtype, runner.info.exported, modes_of(runner), attributes, batches
    )


def batches_of(sides: Sequence[Side], *, full: bool) -> list[Batch]:
    return [_Recording(side, full).batch() for side in sides]


def _rounds_more(island: Island) -> bool:
    """Than a constant folded in float32 does. A trace cannot be run again to measure by how much."""
    return island.by_address or island.dtype != "float32"


class _Recording:
    def __init__(self, side: Side, full: bool) -> None:
        if failure := side.native.failure:
            place = f" in {failure.where}" if failure.where else ""
            raise UsageError(
                f"The model raises{place} ({failure.error}), so there is nothing to record. "
                "stillsame check looks for the cause."
            )
        self._side = side
        self._full = full
        self._padding = side.padding
        self._wide: dict[_Place, Value] = {}
        self._values: dict[object, Value] = {}
        self._sketched: dict[Array, Value] = {}

    def batch(self) -> Batch:
        native = self._side.native
        announce("running in float64")
        exact, no_float64 = self._sketch_float64()
        arithmetic = exact.arithmetic if exact else Arithmetic()
        errors = self._own_errors(exact)
        announce("recording the layers")
        watched = self._side.run(Plan(layers=True))
        if watched.failure:  # only hooks break it, so its outputs can still be kept
            watched = native
        # Hooks switch fused and compiled paths off, so only another plain run shows self-disagreement.
        repeatable = self._alike(native, watched) or self._alike(native, self._side.run(Plan()))
        outputs: dict[str, Output] = {}
        for path, leaf in native.outputs.items():
            if isinstance(leaf, Array):
                twin = watched.outputs.get(path)
                array = twin if isinstance(twin, Array) and _same_array(leaf, twin) else leaf
                small = array.data.size <= _LARGEST_OUTPUT_KEPT
                outputs[path] = self._value(array, (ROOT, "outputs", path), whole=small)
            else:
                outputs[path] = leaf
        return Batch(
            inputs=native.root.inputs,
            call=replayable(self._side.inputs, native.root.inputs),
            outputs=outputs,
            layers=list(self._layers(watched.root, None)),
            repeatable=repeatable,
            no_float64=no_float64,
            partly_native=arithmetic.partly_native or any(map(_rounds_more, arithmetic.islands)),
            narrow_casts=tuple(sorted(arithmetic.narrow_casts)),
            emulated_rounding={} if arithmetic.narrow_casts else self._emulated_rounding(outputs, errors),
            own_errors={path: error for path, error in errors.items() if error > HARMFUL},
            flip=flip_in(self._side, Plan("float64"), exact) if exact and errors else None,
            samples=self._samples(exact),
        )

    def _own_errors(self, exact: Run | None) -> dict[str, float]:
        """For the outputs whose rounding is larger than usual."""
        native, wide = self._side.native.outputs, exact.outputs if exact else {}
        errors = {
            path: error_of(leaf, wide[path], self._padding) for path, leaf in native.items() if path in wide
        }
        return {path: error for path, error in errors.items() if error > usual_rounding(native[path])}

    def _samples(self, exact: Run | None) -> dict[str, OutputSample]:
        samples = {}
        for path, leaf in self._side.native.outputs.items():
            # A wider net than `diff` needs, so that two near outputs both get a sample or neither needs one.
            keep = self._padding.keep(leaf)
            if isinstance(leaf, Array) and small_parts(leaf, keep, FAR_SMALLER / 2):
                shape, wide = leaf.data.shape, exact.outputs.get(path) if exact else None
                places = np.unravel_index(sample_places(leaf.data.size), shape)
                masks = [np.broadcast_to(mask, shape)[places] for mask in small_parts(leaf, keep)]
                samples[path] = OutputSample(
                    leaf.data[places],
                    wide.data[places] if isinstance(wide, Array) and wide.data.shape == shape else None,
                    np.array(masks, dtype=np.uint8).reshape(len(masks), len(places[0])),
                )
        return samples

    def _alike(self, run: Run, again: Run) -> bool:
        return run.outputs.keys() == again.outputs.keys() and all(
            self._padding.gap(leaf, again.outputs[path]).relative <= usual_rounding(leaf)
            for path, leaf in run.outputs.items()
        )

    def _emulated_rounding(self, outputs: dict[str, Output], errors: dict[str, float]) -> dict[str, float]:
        """Tells cancellation from a bad kernel. It costs a run, so only unusual rounding gets it."""
        unusual = {
            path: reading.float64
            for path, value in outputs.items()
            if isinstance(value, Value) and value.inexact and (reading := value.main_reading).float64
            if path in errors
        }
        try:
            perturbed = (
                self._side.run(Plan("float64", perturbation=Perturbation(0, results=True))).outputs
                if unusual
                else {}
            )
        except (NotApplicable, StepFailed):
            return {}
        moved = {
            path: wide.distance(result_value(array, self._padding, whole=False).main_reading.native)
            for path, wide in unusual.items()
            if isinstance(array := perturbed.get(path), Array)
        }
        return {path: distance for path, distance in moved.items() if math.isfinite(distance)}

    def _sketch_float64(self) -> tuple[Run | None, str | None]:
        """Only the sketches and the outputs outlive this, so two runs' layers are never held at once."""
        try:
            run = trusted(self._side.run(Plan("float64", layers=True)), self._side)
        except (NotApplicable, StepFailed) as refusal:
            return None, str(refusal)
        if run.failure:
            return None, run.failure.error
        sketched: dict[Array, Value] = {}
        for call in run.root.walk():
            for part in ("inputs", "outputs"):
                for path, array in _arrays(call, part):
                    if array not in sketched:
                        sketched[array] = result_value(array, self._padding, whole=False)
                    self._wide[call.key, part, path] = sketched[array]
        return replace(run, root=replace(run.root, children=[])), None

    def _layers(self, call: Call, parent: StoredCall | None) -> Iterator[StoredCall]:
        inputs, outputs = (
            {path: self._value(array, (call.key, part, path)) for path, array in _arrays(call, part)}
            for part in ("inputs", "outputs")
        )
        layer = StoredCall(call.key, call.layer_type, call.source, call.call_site, parent, inputs, outputs)
        yield layer
        for child in call.children:
            yield from self._layers(child, layer)

    def _value(self, array: Array, place: _Place, *, whole: bool = False) -> Value:
        if array not in self._sketched:
            self._sketched[array] = result_value(array, self._padding, whole=whole or self._full)
        native, wide = self._sketched[array], self._wide.get(place)
        identity = _identity(native), wide and _identity(wide)
        if identity not in self._values:
            self._values[identity] = with_float64(native, wide)
        return self._values[identity]


def _arrays(call: Call, part: str) -> Iterator[tuple[str, Array]]:
    tree: Tree = call.inputs if part == "inputs" else call.outputs or {}
    for path, leaf in tree.items():
        # A lone number that a layer is handed is a flag or a position, as a rule.
        if isinstance(leaf, Array) and (leaf.data.ndim or part == "outputs"):
            yield path, leaf


def usual_rounding(leaf: Leaf | Value) -> float:
    if not (isinstance(leaf, Array | Value) and leaf.inexact):
        return 0.0
    return min(_USUAL_ROUNDINGS * unit_roundoff(leaf.dtype), _MOST_USUAL_ROUNDING)


def _same_array(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and same_leaf(a, b)


def _identity(value: Value) -> object:
    return value.shape, value.dtype, value.checksum, value.sketch.row.tobytes()
