"""Runs one method of an ExecuTorch program."""

from __future__ import annotations

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from stillsame.backends.runtimes.engine import Engine, Facts
from stillsame.backends.runtimes.executorch.signature import Signature, read_signature
from stillsame.backends.runtimes.graph import Port, Values
from stillsame.core.capabilities import this_python
from stillsame.errors import UsageError, one_line
from stillsame.wording import listing, suggestion

FORWARD = "forward"
# By torch's number for each.
_DTYPES = {
    0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 7: "float64",
    11: "bool", 15: "bfloat16",
}  # fmt: skip


class LoadedMethod(Engine):
    """With no signature, inputs go by order, and those that are no tensors have to be given too."""

    def __init__(self, method: Any, signature: Signature | None = None) -> None:
        self._method, meta = method, method.metadata
        self._names = signature.names if signature else [f"input_{i}" for i in range(meta.num_inputs())]
        self._fixed = signature.fixed if signature else {}
        self._tensors: dict[str, tuple[str | None, list[int | None]]] = {}
        for place, name in enumerate(self._names):
            try:
                tensor = meta.input_tensor_meta(place)
            except IndexError:  # a number or a flag
                continue
            self._tensors[name] = _DTYPES.get(tensor.dtype()), list(tensor.sizes())

    def facts(self) -> Facts:
        dtypes = [dtype for dtype, _ in self._tensors.values()]
        with_outputs = [*dtypes, *_output_dtypes(self._method.metadata)]
        floats = next((dtype for dtype in with_outputs if dtype and "float" in dtype), "float32")
        return Facts(
            "executorch",
            "an ExecuTorch program",
            "ExecuTorch program",
            [self._port(name) for name in self._names if name not in self._fixed],
            {**this_python(), "executorch": version("executorch")},
            floats,
            floats,
        )

    def _port(self, name: str) -> Port:
        dtype, sizes = self._tensors.get(name, (None, []))
        return Port(name, np.dtype(dtype.replace("bfloat16", "float32")) if dtype else None, sizes)

    def run(self, feeds: Values) -> Values:
        import torch

        given = dict(self._fixed)
        for name, array in feeds.items():
            given[name] = torch.from_numpy(array) if name in self._tensors else array.item()
            if self._tensors.get(name, (None,))[0] == "bfloat16":
                given[name] = given[name].bfloat16()
        try:
            results = self._method.execute([given[name] for name in self._names])
        except RuntimeError as error:  # it gives only a code
            ports = [self._port(name) for name in feeds]
            if unfit := [f"{p.name} {p.shape}" for p in ports if not p.admits(feeds[p.name].shape)]:
                raise RuntimeError(f"{error}. It was exported for {listing(unfit)}, at most") from None
            raise
        return {f"output_{place}": result for place, result in enumerate(results)}


def _output_dtypes(meta: Any) -> list[str | None]:
    try:
        return [_DTYPES.get(meta.output_tensor_meta(0).dtype())]
    except IndexError:
        return []


class ProgramInFile(Engine):
    def __init__(self, source: Path | bytes, method: str) -> None:
        from executorch.runtime import Runtime

        label = source if isinstance(source, Path) else "the ExecuTorch program"
        self._content, self._name = source.read_bytes() if isinstance(source, Path) else source, method
        self._runtime = Runtime.get()
        try:
            methods = self._runtime.load_program(self._content).method_names
        except RuntimeError as error:
            raise UsageError(
                f"{label} is damaged, perhaps cut short ({one_line(error)}). Export or copy it again."
            ) from None
        if method not in methods:
            raise UsageError(
                f"{label} has no method {method!r}; name one with method=. {suggestion(method, methods)}"
            )
        self._signature = read_signature(self._content, method)
        try:
            self._facts = self._loaded().facts()
        except RuntimeError as error:
            lacking = [
                b for b in self._signature.backends if not self._runtime.backend_registry.is_available(b)
            ]
            cause = f"it lacks {listing(lacking)}" if lacking else one_line(error)
            raise UsageError(
                f"This build of ExecuTorch cannot load {label} ({cause}). Export it with the weights inside, "
                f"for a back end among {listing(self._runtime.backend_registry.registered_backend_names)}."
            ) from None

    def _loaded(self) -> LoadedMethod:
        """Each run gets a new one, since a method keeps its buffers between calls."""
        self._program = self._runtime.load_program(self._content)  # the method needs it alive
        return LoadedMethod(self._program.load_method(self._name), self._signature)

    def facts(self) -> Facts:
        # Other delegates, such as Core ML's, may compute in float16 behind float32 inputs.
        return replace(self._facts, widths_known=set(self._signature.backends) <= {"XnnpackBackend"})

    def run(self, feeds: Values) -> Values:
        return self._loaded().run(feeds)
