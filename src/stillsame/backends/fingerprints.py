"""Fingerprints of any live model's state, and what differs between two readings."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from stillsame.backends.registry import require_torch_basics
from stillsame.errors import Unsupported

Reading = Mapping[tuple[str, str], object]


def fingerprints(model: object, *, whole: bool) -> Reading:
    """Empty for a file or a model in another process, which are not the caller's objects."""
    if not callable(model) or isinstance(model, type):
        return {}
    try:
        return _of_live_model(model, whole)
    except Unsupported:  # then nothing runs, and the call says why
        return {}


def _of_live_model(model: object, whole: bool) -> Reading:
    require_torch_basics()
    from stillsame.backends.torch.state import fingerprints as of_torch

    if "jax" in sys.modules or "keras" in sys.modules:
        from stillsame.backends.jax_keras.branch import fingerprints as of_layers
        from stillsame.backends.jax_keras.recognition import model_for

        if (layered := model_for(model)) is not None:
            return of_layers(layered)
    return of_torch.fingerprints(model, whole=whole)


def differences(before: Reading, after: Reading) -> list[tuple[str, str]]:
    absent = object()
    return [key for key in {**before, **after} if before.get(key, absent) != after.get(key, absent)]
