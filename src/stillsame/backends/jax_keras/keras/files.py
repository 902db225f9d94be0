"""Keras's own files: `.keras` for a whole model, and `.weights.h5` for its state."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from stillsame.backends.jax_keras.keras import private
from stillsame.errors import UsageError

WHOLE = ".keras"
WEIGHTS = ".weights.h5"


def custom_objects(layers: Iterable[Any]) -> dict[str, Any]:
    """The user's own classes and functions, which the program that loads the file would have as well."""
    found = {}
    for layer in layers:
        for value in (layer, *private.attributes(layer).values()):
            thing = value if inspect.isfunction(value) else type(value)
            saves = thing is value or hasattr(thing, "from_config")
            if saves and thing.__module__.partition(".")[0] != "keras":
                found[thing.__name__] = found[keras.saving.get_registered_name(thing)] = thing
    return found


def open_own(path: Path, layers: Iterable[Any]) -> Any:
    # The file is the one just written, so it holds no code that the model did not bring.
    return keras.saving.load_model(path, custom_objects(layers), compile=False, safe_mode=False)


def open_users(path: Path, *, trust_pickle: bool) -> Any:
    if path.suffix != WHOLE:
        raise UsageError(
            f"{path} is a Keras model, which Keras opens only under a name that ends in {WHOLE}."
        )
    try:
        with private.own_globals():
            return keras.saving.load_model(path.absolute(), compile=False, safe_mode=not trust_pickle)
    except Exception as error:  # its layers' own code raises whatever it likes
        raise UsageError(f"{path} {_refusal(error)}") from None


def _refusal(error: BaseException) -> str:
    while error.__context__ is not None and "could not be deserialized properly" in str(error):
        error = error.__context__  # each enclosing layer adds its whole config
    text = " ".join(str(error).split())
    if "arbitrary code execution" in text:
        return (
            "holds Python code, such as a Lambda layer, which opening it would run. If you trust it, "
            "pass --trust-pickle, or load it yourself with safe_mode=False and pass the model."
        )
    if text.startswith("Could not locate"):
        return (
            f"needs code that is not loaded ({text.partition('. ')[0]}). Load it in a function of your own, "
            "with custom_objects=, and pass that model."
        )
    why = f"{type(error).__name__}: {text[:200]}"
    return f"cannot be loaded by Keras {keras.__version__} ({why}). Save it again."
