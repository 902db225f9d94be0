"""Remembers a model as it is, and puts it back.

Runs happen on the user's own objects, because a copy is not the same model: `deepcopy` clones private
generators, leaves patched methods bound to the original, and is refused by many healthy models.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch import private, shards
from stillsame.backends.torch.arrays import Copier, view_of
from stillsame.backends.torch.state import generators, reachable
from stillsame.core import spill
from stillsame.core.values import same_leaf, same_tree
from stillsame.portable.containers import remember_array, remember_dict, remember_items

# Up to this many bytes of parameters are simply copied; more are watched and copied only if written.
LARGEST_COPY = 2**26
# From this many bytes on, avoiding a copy of one tensor is worth some bookkeeping.
LARGE_TENSOR = 2**20

_PutBack = Callable[[], bool]
_PLAIN_CONTAINERS = frozenset({dict, OrderedDict, set, list})


class Snapshot:
    """Which object holds what. The values inside tensors are `KeptValues`' job."""

    def __init__(self, roots: Iterable[object], *, deep: bool = True) -> None:
        self.objects: list[Any] = reachable.everything(roots) if deep else list(roots)
        # Most of a model's containers are empty tables of hooks, which need no step of their own.
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        for value in self.objects:
            (self._empty if type(value) in _PLAIN_CONTAINERS and not value else self._filled).append(value)
        self._steps = [step for value in self._filled for step in _remember(value)]

    @cached_property
    def tensors(self) -> list[torch.Tensor]:
        return [value for value in self._filled if isinstance(value, torch.Tensor)]

    def retaken(self) -> Snapshot:
        """The same objects, as they are now."""
        return Snapshot(self.objects, deep=False)

    def restore(self) -> bool:
        """Put back whatever changed, and say whether anything had."""
        filled = list(filter(None, self._empty))
        for container in filled:
            container.clear()
        return sum(step() for step in self._steps) + len(filled) > 0


def _remember(value: Any) -> Iterator[_PutBack]:
    if isinstance(value, dict):
        yield remember_dict(value)
    elif isinstance(value, list | set | deque):
        yield remember_items(value)
    elif isinstance(value, torch.Tensor):
        yield _remember_tensor(value)
        if reachable.inner_tensors(value)[0] is not value:
            yield remember_dict(vars(value))
    elif isinstance(value, np.ndarray) and value.flags.writeable and value.nbytes <= LARGEST_COPY:
        yield remember_array(value)
    elif generators.is_generator(value):
        yield _remember_generator(value)
    elif isinstance(value, torch.jit.ScriptModule):
        yield _remember_script(value)
    elif isinstance(value, nn.Module):
        yield _remember_class(value)
    if (slots := reachable.slot_values(value)) is not None:
        yield _remember_slots(value, slots)


def _remember_slots(value: object, before: dict[Any, Any]) -> _PutBack:
    def put_back() -> bool:
        now = reachable.slot_values(value) or {}
        added = now.keys() - before.keys()
        changed = [slot for slot, item in before.items() if slot not in now or now[slot] is not item]
        for slot in added:
            slot.__delete__(value)
        for slot in changed:
            slot.__set__(value, before[slot])
        return bool(added or changed)

    return put_back


def _remember_class(value: object) -> _PutBack:
    """A lazy layer or parameter becomes another class on its first call."""
    kind = type(value)

    def put_back() -> bool:
        changed = type(value) is not kind
        if changed:
            value.__class__ = kind
        return changed

    return put_back


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    key = private.storage_key(tensor)
    place = (tensor.shape, tensor.stride(), tensor.storage_offset()) if key and not tensor.is_nested else ()
    return key, tensor.dtype, *place


def _remember_tensor(tensor: torch.Tensor) -> _PutBack:
    data, needs_grad, put_class_back = tensor.data, tensor.requires_grad, _remember_class(tensor)
    grad, layout = tensor.grad if tensor.is_leaf else None, _layout(data)

    def put_back() -> bool:
        moved = _layout(tensor.data) != layout
        if moved:
            tensor.data = data
        if tensor.is_leaf and tensor.requires_grad != needs_grad:
            tensor.requires_grad = needs_grad
        if tensor.is_leaf and tensor.grad is not grad:
            tensor.grad = grad
        return put_class_back() or moved

    return put_back


def _remember_generator(generator: Any) -> _PutBack:
    state = generators.state_of(generator)

    def put_back() -> bool:
        changed = not same_tree(Copier().tree(generators.state_of(generator)), Copier().tree(state))
        if changed:
            generators.set_state(generator, state)
        return changed

    return put_back


def _remember_script(module: torch.jit.ScriptModule) -> _PutBack:
    before = private.script_attributes(module)

    def put_back() -> bool:
        now = private.script_attributes(module)
        changed = [
            name
            for name, value in before.items()
            if now[name] is not value and not (isinstance(value, int | float | str) and now[name] == value)
        ]
        for name in changed:
            private.set_script_attribute(module, name, before[name])
        return bool(changed)

    return put_back


def _with_memory(snapshot: Snapshot) -> list[torch.Tensor]:
    """A wrapper subclass may lack `equal`, `clone` or `copy_`, so the tensors inside it stand for it."""
    parts = (part for tensor in snapshot.tensors for part in reachable.inner_tensors(tensor))
    tensors = (t for t in parts if not nn.parameter.is_lazy(t) and not t.is_meta)
    return [t for t in tensors if not private.is_freed(t)]


def _worth_watching(snapshot: Snapshot, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    # Weights that are offloaded to the CPU are plain tensors.
    offloads = any(isinstance(value, nn.Module) and private.device_hooks(value) for value in snapshot.objects)
    weights = (t for t in tensors if isinstance(t, nn.Parameter) or (offloads and is_large_and_plain(t)))
    watched = [t for t in weights if private.storage_key(t)]
    if sum(shards.local(t).nbytes for t in watched) <= LARGEST_COPY:
        return []
    # Compiled kernels write behind the dispatcher's back, as batch norm does to its buffers.
    compiled = any(isinstance(value, nn.Module) and private.is_compiled(value) for value in snapshot.objects)
    return [] if compiled else watched


def storage_keys(snapshot: Snapshot) -> frozenset[int | None]:
    return frozenset(map(private.storage_key, snapshot.tensors))


def costly_storages(snapshot: Snapshot) -> frozenset[int | None]:
    """The keys of plain parameters' memory, if there is too much of it to copy without need."""
    watched = _worth_watching(snapshot, _with_memory(snapshot))
    others = {private.storage_key(t) for t in snapshot.tensors if type(t) is not nn.Parameter}
    return frozenset(map(private.storage_key, watched)) - others


class KeptValues:
    """Undoes writes into the memory of a snapshot's tensors."""

    def __init__(self, snapshot: Snapshot) -> None:
        tensors = _with_memory(snapshot)
        watched = _worth_watching(snapshot, tensors)
        self._watched: dict[int | None, list[torch.Tensor]] = {}
        for tensor in watched:
            self._watched.setdefault(private.storage_key(tensor), []).append(shards.local(tensor).data)
        exempt = set(map(id, watched))
        copied = [shards.local(t).data for t in tensors if id(t) not in exempt]
        self._copies = [(data, data.clone()) for data in copied]
        self.changed = False

    def watching(self) -> AbstractContextManager[Any]:
        return _WriteWatch(self._keep) if self._watched else nullcontext()

    @contextmanager
    def restored(self) -> Iterator[KeptValues]:
        try:
            with self.watching():
                yield self
        finally:
            self.changed = self.restore()

    def _keep(self, written: torch.Tensor) -> None:
        if (key := private.storage_key(written)) in self._watched:
            # Watched until it is copied: a model may run out of memory here, and write again.
            self._copies += [(data, _set_aside(data)) for data in self._watched[key]]
            del self._watched[key]

    def written(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor whose values have changed, with those that it had."""
        return [(data, kept) for data, kept in self._copies if not _same_bits(data, kept)]

    def restore(self) -> bool:
        changed = self.written()
        for data, kept in changed:
            with torch.inference_mode(data.is_inference()):
                data.copy_(kept)
            if kept.layout == torch.strided and not kept.is_nested:
                spill.note_read(kept.nbytes)
        return bool(changed)


def _set_aside(data: torch.Tensor) -> torch.Tensor:
    """A copy that is only ever read. A large one takes no room on an accelerator, and little in memory."""
    if not is_large_and_plain(data):
        return data.clone()
    with private.without_modes():
        kept = spill.kept(np.from_dlpack(data.reshape(-1).view(torch.uint8).cpu()))
        return torch.from_numpy(kept).view(data.dtype).reshape(data.shape)


def is_large_and_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and tensor.is_floating_point()
        and tensor.nbytes >= LARGE_TENSOR
        and tensor.is_contiguous()
    )


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.layout == torch.strided and not a.is_nested and torch.equal(a, b.to(a.device)):
        return True
    return (
        same_leaf(view_of(a), view_of(b))
        if is_large_and_plain(a)
        else same_tree(Copier().tree(a), Copier().tree(b))
    )


class _WriteWatch(private.WatchingMode):
    def __init__(self, before_write: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in private.written_tensors(func, args, kwargs or {}):
            self._before_write(tensor)
        return func(*args, **(kwargs or {}))


@contextmanager
def restored(roots: Iterable[object]) -> Iterator[Snapshot]:
    snapshot = Snapshot(roots)
    try:
        yield snapshot
    finally:
        snapshot.restore()
