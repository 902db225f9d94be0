"""A plain function that computes in JAX or Keras, and the model behind it if there is one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from stillsame.backends.jax_keras import trees
from stillsame.backends.jax_keras.engine import Engine
from stillsame.backends.jax_keras.model import Around, Model, Weight
from stillsame.core.runner import Inputs


class Function(Model):
    is_module = False

    def __init__(self, function: Callable[..., Any], engine: Engine, behind: Model | None) -> None:
        self.given, self.engine, self._behind = function, engine, behind
        self.library = behind.library if behind else "JAX"

    def layers(self) -> dict[str, Any]:
        return self._behind.layers() if self._behind else {}

    def met_layers(self) -> dict[str, Any]:
        return self._behind.met_layers() if self._behind else {}

    def weights(self) -> list[Weight]:
        return self._behind.weights() if self._behind else []

    def settings(self, path: str, layer: Any) -> Mapping[str, Any]:
        return self._behind.settings(path, layer) if self._behind else {}

    def set(self, path: str, name: str, value: object) -> None:
        if self._behind:
            self._behind.set(path, name, value)

    def holders(self) -> list[object]:
        return [self.given, *(self._behind.holders() if self._behind else ())]

    def hooked(self, around: Around) -> AbstractContextManager[object]:
        return self._behind.hooked(around) if self._behind else nullcontext()

    def surroundings(self) -> AbstractContextManager[object]:
        return self._behind.surroundings() if self._behind else nullcontext()

    def call(self, inputs: Inputs) -> Any:
        with self._behind.in_force() if self._behind else nullcontext():
            try:
                return super().call(inputs)
            except AttributeError as error:
                if not (trees.is_jax_array(error.obj) and hasattr(torch.Tensor, error.name or "")):
                    raise
            # It converts torch's tensors by itself, as with `x.numpy()`.
            return super().call(trees.map_arrays(trees.as_tensor, inputs))

    def modes(self) -> dict[str, bool]:
        return self._behind.modes() if self._behind else {}

    def set_mode(self, *, training: bool) -> None:
        if self._behind:
            self._behind.set_mode(training=training)

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        if self._behind:
            self._behind.set_modes(modes)

    def versions(self) -> dict[str, str]:
        return self._behind.versions() if self._behind else {}
