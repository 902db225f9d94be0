"""An `InferenceSession` that the user made, with whatever providers and options it has."""

from __future__ import annotations

from typing import Any

import numpy as np

from stillsame.backends.runtimes.engine import Engine, Facts
from stillsame.backends.runtimes.graph import Port, Values
from stillsame.core.capabilities import this_python
from stillsame.wording import listing

_CPU = "CPUExecutionProvider"
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class LiveSession(Engine):
    def __init__(self, session: Any) -> None:
        self._session = session

    def facts(self) -> Facts:
        ports = [_port(value) for value in self._session.get_inputs()]
        providers = self._session.get_providers()
        floats = (port.dtype.name for port in ports if port.dtype is not None and port.is_float)
        return Facts(
            "onnx",
            "an ONNX Runtime session",
            "ONNX Runtime session",
            ports,
            {**this_python("onnxruntime"), "providers": ", ".join(providers)},
            dtype := next(floats, "float32"),
            dtype,
            # A provider that did not start is left out of this list, and nothing else tells of it.
            notes=[f"The session has {listing(providers)}{' alone' * (providers == [_CPU])}."],
        )

    def run(self, feeds: Values) -> Values:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, feeds), strict=True))


def _port(value: Any) -> Port:
    name = value.type.removeprefix("tensor(").removesuffix(")")
    name = _NUMPY_NAMES.get(name, name)
    shape = [size if isinstance(size, int) and size > 0 else None for size in value.shape]
    # A scalar and a tensor of unknown rank both show an empty shape.
    return Port(value.name, np.dtype(name) if name in np.sctypeDict else None, shape or None)
