"""What may differ between two environments: library versions, the device and numeric flags."""

from __future__ import annotations

import platform
import sys
from typing import Any

from ..portable.framework import Framework
from .inventory import placement


def describe(framework: Framework, modules: dict[str, Any]) -> dict[str, str]:
    definers = {kind.__module__.partition(".")[0] for m in modules.values() for kind in type(m).__mro__}
    names = sorted({framework.name, "numpy", *definers})
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    device = placement(framework, modules)[1]
    return {
        "framework": framework.name,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        **{name: str(version) for name, version in versions.items() if isinstance(version, str)},
        "device": device,
        **framework.environment(device),
    }
