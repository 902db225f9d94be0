"""What a PyTorch model's results may depend on besides the model: libraries, device and numeric flags."""

from __future__ import annotations

from collections.abc import Callable

import torch

from stillsame.backends.torch.state.reachable import named_modules
from stillsame.core.capabilities import this_python


def environment_for(model: object, device: torch.device | None) -> dict[str, str]:
    code = [model, *named_modules(model).values()]
    libraries = sorted({str(getattr(part, "__module__", "")).partition(".")[0] for part in code})
    return {**this_python("torch", *libraries), **_torch_flags("cpu" if device is None else str(device))}


def _torch_flags(device: str) -> dict[str, str]:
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
