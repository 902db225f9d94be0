"""The Flax back ends, linen and nnx, and the checkpoint that they share: arrays by path, in msgpack."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from flax import serialization

from stillsame.backends.jax_keras.jax.engine import JaxEngine, is_key
from stillsame.backends.jax_keras.model import Misfits

SWITCHES = ("deterministic", "use_running_average")
"""The attributes and arguments through which Flax's layers are put into eval mode."""


def write_checkpoint(arrays: Mapping[str, Any], path: Path) -> None:
    plain = {key: jax.random.key_data(array) if is_key(array) else array for key, array in arrays.items()}
    path.write_bytes(serialization.msgpack_serialize(plain))


def read_checkpoint(arrays: Mapping[str, Any], path: Path) -> tuple[dict[str, Any], Misfits]:
    """New values for the arrays that the file has."""
    saved = serialization.msgpack_restore(path.read_bytes())
    loaded = {key: JaxEngine().like(saved[key], array) for key, array in arrays.items() if key in saved}
    for key, array in loaded.items():
        if array.shape != arrays[key].shape:
            raise ValueError(
                f"{key} is {list(array.shape)} in it, and {list(arrays[key].shape)} in a new model"
            )
    return loaded, ([key for key in arrays if key not in saved], [key for key in saved if key not in arrays])
