"""What accelerators and the simulated second device need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from stillsame.backends.torch.private.needs import Need, expect
from stillsame.backends.torch.private.operators import probing, without_functions
from stillsame.backends.torch.private.tensors import storage_key

_DEEPEST_TRANSFORM = 64


def memory_of(tensor: torch.Tensor) -> tuple[int, object] | None:
    """A key that views share, and a weak handle that stops the key from being used again."""
    with without_functions():
        for _ in range(_DEEPEST_TRANSFORM):  # inside vmap or grad
            if not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                break
            tensor = torch._C._functorch.get_unwrapped(tensor)
        key = storage_key(tensor)
        if key is None:
            return None
        return key, torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())


def _tf32_switches() -> dict[str, Any]:
    backends: Any = torch.backends
    parts = {kind: getattr(backends.cudnn, kind, backends.cudnn) for kind in ("conv", "rnn")}
    return {"matmul": backends.cuda.matmul, **parts}


def uses_tf32(kind: str) -> bool:
    """On CUDA, for "matmul", "conv" or "rnn"."""
    switch = _tf32_switches()[kind]
    return bool(
        switch.fp32_precision == "tf32" if hasattr(torch.backends.cudnn, "conv") else switch.allow_tf32
    )


@contextmanager
def without_tf32() -> Iterator[None]:
    """Torch has old and new switches, and refuses to read the old while the two disagree. So both are set."""
    backends: Any = torch.backends
    switches = _tf32_switches()
    with ExitStack() as stack:
        for old, kinds in ((backends.cuda.matmul, ["matmul"]), (backends.cudnn, ["conv", "rnn"])):
            if not any(map(uses_tf32, kinds)):
                continue
            new = [switches[kind] for kind in kinds] if hasattr(backends.cudnn, "conv") else []
            for switch in new:
                stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            with suppress(RuntimeError):  # they disagree already
                if old is backends.cudnn:
                    stack.callback(setattr, old, "allow_tf32", old.allow_tf32)
                    old.allow_tf32 = False
                else:  # this one has three levels
                    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                    torch.set_float32_matmul_precision("highest")
            for switch in new:
                switch.fp32_precision = "ieee"
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Recurrent layers hand their weights to cuDNN once those claim to be on a GPU."""
    before = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)


def _probe() -> None:
    with probing() as tensor, without_cudnn():
        expect(not torch.backends.cudnn.enabled, "_set_cudnn_enabled")
        # Not through `vmap`, which on torch 2.6 imports the compiler, and in here that import would break.
        found = [memory_of(tensor), memory_of(torch._C._functorch._add_batch_dim(tensor, 0, 1))]
        expect({memory and memory[0] for memory in found} == {storage_key(tensor)}, "get_unwrapped")


SIMULATION = Need("simulating a second device", _probe)
