"""The Keras 3 back end, on JAX or torch."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from stillsame.errors import UsageError, one_line

if TYPE_CHECKING:
    from stillsame.backends.jax_keras.keras.model import KerasModel

_CHOICE = "KERAS_BACKEND"


def open_keras(path: Path, *, trust_pickle: bool) -> KerasModel:
    _import_keras(path)
    from stillsame.backends.jax_keras.keras import files
    from stillsame.backends.jax_keras.keras.model import KerasModel

    return KerasModel(files.open_users(path, trust_pickle=trust_pickle))


def _import_keras(path: Path) -> None:
    """Keras picks its library as it is imported, and by default TensorFlow, which cannot be watched."""
    chooses = "keras" not in sys.modules and _CHOICE not in os.environ
    if chooses:
        os.environ[_CHOICE] = "jax" if importlib.util.find_spec("jax") else "torch"
    try:
        importlib.import_module("keras")
    except (ImportError, ValueError) as error:
        raise UsageError(
            f"{path} needs Keras 3 on JAX or torch ({one_line(error, 80)}). Install stillsame with its keras "
            f"extra, pip install '.[keras]' in a clone, and leave {_CHOICE} unset or set it to jax or torch."
        ) from None
    finally:
        if chooses:
            del os.environ[_CHOICE]
