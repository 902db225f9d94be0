"""Turns torch values into recorded ones, and back."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import fractions
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from stillsame.backends.torch import nested, shards
from stillsame.core import spill
from stillsame.core.pieces import Piece
from stillsame.core.values import Array, Label, Leaf, Opaque, Tree, join, same_leaf
from stillsame.errors import raise_if_out_of_resources
from stillsame.portable.contents import contents

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128)
_LABELS = (
    str,
    bytes,
    enum.Enum,
    type,
    range,
    slice,
    PurePath,
    decimal.Decimal,
    fractions.Fraction,
    datetime.date,
)
_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_LARGEST_DENSE_COPY = 2**26


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def rounded(tensor: torch.Tensor, dtype: str | None) -> torch.Tensor:
    """The same dtype, with only the digits that the named one holds."""
    if dtype is None or not tensor.is_floating_point():
        return tensor
    return tensor.to(getattr(torch, dtype)).to(tensor.dtype)


class Copier:
    """Copies values at once, since a later layer may overwrite them, and keeps each tensor once."""

    def __init__(self) -> None:
        self._seen: dict[int, Array] = {}

    def tree(self, value: Any) -> Tree:
        tree: Tree = {}
        for path, item in contents(value, nested.leaves(value), _is_array):
            for suffix, leaf in _leaves(item).items():
                tree[join(path, suffix)] = self._kept(item, leaf) if isinstance(leaf, Array) else leaf
        return tree

    def _kept(self, item: object, view: Array) -> Array:
        # Values are compared, not versions: a write through `.data` leaves the version alone.
        known = self._seen.get(id(item))
        if known is None or known.dtype != view.dtype or not same_leaf(known, view):
            known = self._seen[id(item)] = dataclasses.replace(view, data=spill.kept(view.data))
        return known


def _is_array(item: Any) -> bool:
    return isinstance(item, torch.Tensor | np.ndarray)


def view_of(item: Any) -> Leaf:
    """One leaf, sharing memory with the tensor where it can."""
    return next(iter(_leaves(item).values()), None) or Label(repr(item))


def _leaves(item: Any) -> Tree:
    if item is None or isinstance(item, torch.dtype | torch.device):
        return {}  # where and how a result is held is not part of it
    if shards.is_sharded(item):
        leaf, spot = view_of(shards.local(item)), shards.spot_of(item)
        if isinstance(leaf, Array) and spot is not None:
            return {"": Piece(leaf.data, leaf.dtype, spot)}
        return {"": Opaque("DTensor that is not yet reduced")}
    if isinstance(item, torch.Tensor):
        return _tensor_leaves(shards.local(item))
    if isinstance(item, _LABELS):
        return {"": Label(repr(item))}
    if isinstance(item, set | frozenset):
        return {"": Label("{" + ", ".join(sorted(map(repr, item))) + "}")}
    if isinstance(item, np.ndarray | np.generic | int | float | complex):
        data = np.asarray(item)
        return {
            "": Array(data, data.dtype.name) if data.dtype.kind in "biufc" else Label(repr(data.tolist()))
        }
    if hasattr(item, "__array__"):
        return _leaves(np.asarray(item))
    return {"": Opaque(type(item).__name__)}


def _tensor_leaves(tensor: torch.Tensor) -> Tree:
    try:
        name = dtype_name(tensor.dtype)
        tensor = tensor.detach()
        if tensor.is_nested:
            tensor = torch.nested.to_padded_tensor(tensor, 0.0)
        elif tensor.is_quantized:
            tensor = tensor.dequantize()
        elif tensor.layout != torch.strided and tensor.numel() > _LARGEST_DENSE_COPY:
            sparse = tensor.to_sparse_coo().coalesce()
            return {"values": view_of(sparse.values()), "indices": view_of(sparse.indices())}
        elif tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if tensor.numel() and not tensor.data_ptr():  # a wrapper, as torchao's are, has no memory of its own
            tensor = tensor.dequantize()
            if not tensor.data_ptr():
                raise BufferError
        if is_inexact(tensor.dtype) and tensor.dtype not in _NUMPY_FLOATS:
            tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
        # Through DLPack, because `.numpy()` marks the user's storage as never to be resized.
        return {"": Array(np.from_dlpack(tensor.cpu().resolve_conj().resolve_neg()), name)}
    except (RuntimeError, TypeError, ValueError, BufferError) as error:
        raise_if_out_of_resources(error)
        return {"": Opaque(f"{type(tensor).__name__} with no readable values")}


def replaced(value: Any, replacements: Tree) -> Any:
    """The structure of `value`, with recorded arrays in place of its own."""

    def change(path: str, leaf: Any) -> Any:
        new = replacements.get(path)
        if not isinstance(new, Array):
            return leaf
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            tensor = torch.tensor(new.data, dtype=leaf.dtype, device=leaf.device)
            if shards.is_sharded(leaf):
                return shards.sharded_like(tensor, leaf)
            # The layout is kept, or a later `.view` would fail.
            return (
                torch.empty_like(shards.local(leaf)).copy_(tensor) if tensor.shape == leaf.shape else tensor
            )
        if isinstance(leaf, torch.Tensor) and leaf.layout in _SPARSE and new.data.shape == leaf.shape:
            return torch.tensor(new.data, dtype=leaf.dtype, device=leaf.device).to_sparse(layout=leaf.layout)
        if isinstance(leaf, int | float) and new.data.ndim == 0:
            return new.data.item()
        return new.data.copy() if isinstance(leaf, np.ndarray) else leaf

    return nested.mapped(change, value)
