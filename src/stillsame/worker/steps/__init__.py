"""What the other process may ask of a subject. Each step takes plain data and answers with plain data."""

from __future__ import annotations

from typing import Any

from . import changes, files, looks, sessions

STEPS: dict[str, Any] = {
    name: getattr(module, name) for module in (looks, changes, files, sessions) for name in module.STEPS
}
