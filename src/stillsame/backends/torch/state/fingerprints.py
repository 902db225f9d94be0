"""Fingerprints of a model's state, read apart from the snapshot, to verify that it was put back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.state import generators
from stillsame.backends.torch.state.external import external_tensors
from stillsame.backends.torch.state.reachable import attributes, inner_tensors, named_modules
from stillsame.portable.nested import extended, join

Fingerprints = dict[tuple[str, str], object]
"""By path and aspect, such as ("head.bias", "values")."""

# A model of up to this many bytes is always read whole.
LARGEST_READ_WHOLE = 2**24
# Of a larger one's tensors, a quick reading takes about this many cache lines, evenly spread.
_LINES, _LINE = 1024, 64
_PIECE = 2**24
_LONGEST_CONTAINER, _DEEPEST_CONTAINER = 256, 4
_SETTINGS = (bool, int, float, str, torch.dtype)


def fingerprints(model: object, *, whole: bool) -> Fingerprints:
    """Unless `whole`, a large model's large tensors are sampled."""
    modules = named_modules(model)
    external = external_tensors(model, modules.values())
    found: Fingerprints = {}
    tensors = dict(external)
    with private.without_modes():
        for path, module in modules.items():
            found[path, "class"] = type(module)
            found[path, "mode"] = getattr(module, "training", None)
            if not isinstance(module, torch.jit.ScriptModule):
                found[path, "hooks"] = [(kind, key) for kind, key, _ in private.hooks_of(module)]
            for name, leaf in _held(path, module):
                if isinstance(leaf, torch.Tensor):
                    tensors[name] = leaf
                else:
                    found[name, "value"] = leaf
        sizes = (t.numel() * t.element_size() for t in tensors.values() if not nn.parameter.is_lazy(t))
        whole = whole or sum(sizes) <= LARGEST_READ_WHOLE
        for name, tensor in tensors.items():
            found.update({(name, aspect): value for aspect, value in _of_tensor(tensor, whole).items()})
    return found


def _held(path: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
    parameters, buffers, _ = private.registered(module)
    for name, value in {**attributes(module), **parameters, **buffers}.items():
        yield from _leaves(join(path, name), value, 0)


def _leaves(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Tensors as they are, and all else as its fingerprint."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, _SETTINGS):
        yield path, value if value == value else "nan"
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        sample = value if value.nbytes <= LARGEST_READ_WHOLE else value.flat[:: value.size // _LINES]
        yield path, xxhash.xxh3_64_intdigest(sample.tobytes())
    elif generators.is_generator(value) and not generators.is_global(value):
        yield path, generators.fingerprint(value)
    elif type(value) is torch.ScriptObject:
        yield from _leaves(path, private.script_object_state(value), 0)
    elif isinstance(value, dict | list | tuple) and depth < _DEEPEST_CONTAINER:
        if len(value) > _LONGEST_CONTAINER:
            yield path, len(value)
            return
        for place, (key, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
            yield from _leaves(extended(path, key if isinstance(key, str) else place), item, depth + 1)


def _of_tensor(tensor: torch.Tensor, whole: bool) -> dict[str, object]:
    if nn.parameter.is_lazy(tensor):
        return {"class": type(tensor)}
    return {
        "class": type(tensor),
        "dtype": tensor.dtype,
        "device": tensor.device,
        "shape": None if tensor.is_nested else tuple(tensor.shape),
        "requires_grad": tensor.requires_grad,
        "gradient": tensor.is_leaf and tensor.grad is not None and digest(tensor.grad, whole=whole),
        "values": digest(tensor, whole=whole),
    }


def digest(tensor: torch.Tensor, *, whole: bool) -> int:
    hashed = xxhash.xxh3_64()
    for part in (part for inner in inner_tensors(private.local(tensor)) for part in _plain_parts(inner)):
        data = _bytes_of(part)
        lines = len(data) // _LINE
        if not whole and lines > _LINES:
            # An odd step, so that the lines do not all fall into the same columns.
            data = data[: lines * _LINE].view(lines, _LINE)[:: lines // _LINES | 1].reshape(-1)
        for start in range(0, len(data), _PIECE):
            hashed.update(np.from_dlpack(data[start : start + _PIECE].cpu()).data)
    return hashed.intdigest()


def _plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold its values."""
    opaque = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if opaque or tensor.is_meta or private.is_freed(tensor):
        return []
    tensor = tensor.detach()
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            scales = torch.tensor(
                [tensor.q_scale(), tensor.q_zero_point()], dtype=torch.float64, device="cpu"
            )
            return [tensor.int_repr(), scales]
        return [tensor.int_repr(), tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return [sparse.values(), sparse.indices()]
    return [tensor] if private.storage_key(tensor) else []


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():  # in the order of its memory and with no repeats, which needs no copy
        axes = sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True)
        tensor = tensor.as_strided([size if step else 1 for step, size in axes], [step for step, _ in axes])
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)
