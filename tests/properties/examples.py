"""The same few examples on every run. With HUNT=50, fifty times as many, and new ones each time."""

import os

from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

_HUNT = int(os.environ.get("HUNT", "0"))

if not _HUNT:
    # It would also draw the constants of whichever modules earlier tests happened to import.
    providers._get_local_constants = providers.Constants


def examples(count):
    return settings(
        max_examples=count * (_HUNT or 1),
        derandomize=not _HUNT,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
