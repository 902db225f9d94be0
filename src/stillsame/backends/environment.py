"""What a model's results may depend on besides the model: libraries, device and numeric flags."""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable, Iterable

from stillsame.backends.protocol import Subject

# Each before those that it may run on.
_FRAMEWORKS = ("keras", "flax", "mxnet", "jax", "torch")


def environment_of(subject: Subject) -> dict[str, str]:
    """A subject with an `environment` method speaks for itself. The others are PyTorch or ONNX, run here."""
    if own := getattr(subject, "environment", None):
        stated = {str(name): str(value) for name, value in own().items()}
        return {"framework": next((name for name in _FRAMEWORKS if name in stated), "numpy"), **stated}
    from stillsame.backends.torch.subject import TorchSubject

    found = {"python": platform.python_version(), "platform": f"{platform.system()} {platform.machine()}"}
    if not isinstance(subject, TorchSubject):
        return {"framework": "onnx", **found, **_versions(["numpy", "onnx", "onnxruntime"]), "device": "cpu"}
    from stillsame.backends.torch.reachable import named_modules

    code = [subject.model, *named_modules(subject.model).values()]
    libraries = sorted({str(getattr(part, "__module__", "")).partition(".")[0] for part in code})
    device = subject.placement.device
    return {
        "framework": "torch",
        **found,
        **_versions(["numpy", "torch", *libraries]),
        **_torch_flags("cpu" if device is None else str(device)),
    }


def _versions(names: Iterable[str]) -> dict[str, str]:
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    return {name: str(version) for name, version in versions.items() if version is not None}


def _torch_flags(device: str) -> dict[str, str]:
    import torch

    kind = device.partition(":")[0]
    readers: dict[str, Callable[[], object]] = {
        "device": lambda: device,
        "matmul precision": torch.get_float32_matmul_precision,
        "deterministic": torch.are_deterministic_algorithms_enabled,
        "autocast": lambda: torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
    }
    if kind == "cuda":
        readers |= {
            "gpu": lambda: torch.cuda.get_device_name(device),
            "cuda": lambda: torch.version.cuda,
            "cudnn": torch.backends.cudnn.version,
            "cudnn tf32": lambda: torch.backends.cudnn.allow_tf32,
            "cudnn benchmark": lambda: torch.backends.cudnn.benchmark,
        }
    else:
        readers |= {
            "cpu instructions": torch.backends.cpu.get_cpu_capability,
            "threads": torch.get_num_threads,
            "mkldnn": lambda: torch.backends.mkldnn.enabled,
        }
    flags = {}
    for name, read in readers.items():
        try:
            flags[name] = str(read())
        except RuntimeError:  # since 2.9, the old precision flags cannot be read once the new ones are set
            flags[name] = "set in another way"
    return flags
