"""A GPU that is not there: real CPU tensors that answer, and refuse to mix, as CUDA tensors do.

Nothing is registered with torch, so nothing outlasts the `with` block.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stillsame.backends.torch import private
from stillsame.backends.torch.devices.operations import (
    DEVICE,
    DeviceRequest,
    Kernels,
    binds_to_device,
    may_stay_on_cpu,
    request_of,
)
from stillsame.backends.torch.devices.tags import (
    ANYWHERE,
    ON_DEVICE,
    OriginFinder,
    Tag,
    Tags,
    key_of,
    tensors_in,
)
from stillsame.backends.torch.state.snapshot import is_large_and_plain
from stillsame.core.structure import Nature, Origin, Stray

REFUSAL = "on a GPU this raises"

_ONLY_PARSES = frozenset({"device", "_parse_to"})
_MOVES_ITS_OPERANDS = frozenset({"ctc_loss", "grad", "backward"})
_SECOND_RESULT_ON_CPU: dict[str, Nature] = {"_pack_padded_sequence": "input", "_pad_packed_sequence": "made"}
# What `from_numpy` and constructors such as `torch.FloatTensor` come down to.
_CONSTRUCTORS = frozenset({"lift_fresh", "empty"})
_BLAME: tuple[Nature, ...] = ("left", "outside", "made", "sent", "input")


class Simulation(TorchFunctionMode):
    """Strays of an `excused` group fit with either device. Those that are `placed` are on the right one."""

    def __init__(
        self,
        tags: Tags,
        excused: Collection[str] = (),
        placed: Collection[Origin] = (),
        device: torch.device = DEVICE,
    ) -> None:
        super().__init__()
        self._answers = {"device": device, f"is_{device.type}": True, "is_cpu": False, "get_device": 0}
        self.tags, self._excused, self._placed = tags, excused, placed
        self.refused: Stray | None = None
        self.let_through: dict[Origin, None] = {}
        self.unseen = False
        self.returning = False
        """The model is on its way back, and the simulation ends there."""
        self._kernels = Kernels(self._unannounced)

    @contextmanager
    def active(self, modules: dict[str, nn.Module]) -> Iterator[None]:
        self._origins = OriginFinder(modules)
        with (
            warnings.catch_warnings(),
            private.without_cudnn(),
            private.without_compilation(),
            self._kernels,
            self,
        ):
            warnings.simplefilter("ignore")  # autocast, for one, warns that there is no GPU
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._kernels.announced():
            return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        asked = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name
        if name in _ONLY_PARSES:
            return func(*args, **kwargs)
        if name == "__set__":
            if asked == "data" and private.memory_of(args[0]) is None:  # sparse, so tagged by identity
                self.tags.set(args[0], self._tag(args[1]))
            return func(*args, **kwargs)
        if asked in self._answers and self._claims_device(args[0]):
            return self._answers[asked]
        if name == "type" and len(args) == 1 and not kwargs and self._claims_device(args[0]):
            return func(*args).replace("torch.", "torch.cuda.", 1)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            self._require_cpu(args[0], "numpy", name)
        if name == "_pack_padded_sequence":
            self._require_cpu(args[1], "lengths", name)
        request = request_of(name, func, args, kwargs)
        return self._computed(name, request) if request.target is None else self._delivered(request)

    def _tag(self, tensor: torch.Tensor) -> Tag:
        tag = self.tags.get(tensor)
        if tag is None:
            tag = self._from_here("outside") if private.memory_of(tensor) else ANYWHERE
            self.tags.set(tensor, tag)
        return ON_DEVICE if any(origin in self._placed for origin in tag.origins) else tag

    def _from_here(self, nature: Nature) -> Tag:
        origin = self._origins.origin(nature)
        return ANYWHERE if origin is None else Tag(origins=(origin,))

    def _blamed(self, tag: Tag) -> list[Origin]:
        return [origin for origin in tag.origins if origin.group not in self._excused]

    def _claims_device(self, tensor: torch.Tensor) -> bool:
        tag = self._tag(tensor)
        if tag == ANYWHERE:  # unseen code was most likely handed device tensors
            return self.unseen
        pinned = any(origin.nature == "input" for origin in tag.origins)
        return not (pinned or self._blamed(tag) or tensor.is_meta)

    def _delivered(self, request: DeviceRequest) -> Any:
        """The result of a call that names its device."""
        target, func, args, kwargs = request
        given = {key_of(tensor): self._tag(tensor) for tensor in tensors_in((args, kwargs))}
        source = next(iter(given.values()), None)
        if isinstance(target, torch.Tensor):
            wanted = self._tag(target)
        elif target == "device":
            wanted = ON_DEVICE
        elif source is not None and self._blamed(source):
            wanted = source
        else:
            wanted = self._from_here("made" if source is None else "sent")
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and (had := given.get(key_of(result))) is not None:
            if had == wanted or (self._blamed(had) and self._blamed(wanted)):
                return result
            if not nn.parameter.is_lazy(result) and not self._needs_no_copy(result):
                result = result.clone()
        for tensor in tensors_in(result):
            self.tags.set(tensor, wanted)
        return result

    def _needs_no_copy(self, tensor: torch.Tensor) -> bool:
        """A parameter that has all of its memory to itself, and whose old tag nothing will ask for."""
        return (
            self.returning
            and isinstance(tensor, nn.Parameter)
            and self.tags.get(tensor) == ON_DEVICE
            and is_large_and_plain(tensor)
            and tensor.nbytes == tensor.untyped_storage().nbytes()
        )

    def _computed(self, name: str, request: DeviceRequest) -> Any:
        """The result of a call that runs where its operands are."""
        _, func, args, kwargs = request
        operands = [(tensor, self._tag(tensor)) for tensor in tensors_in((args, kwargs))]
        device = [tensor for tensor, tag in operands if tag.on_device]
        cpu = [(tensor, tag) for tensor, tag in operands if not tag.on_device]
        with self._kernels.noting_uses() as uses:
            result = func(*args, **kwargs)
        bound = any(binds_to_device(uses.get(key_of(tensor), [])) for tensor in device)
        if bound and name not in _MOVES_ITS_OPERANDS:
            self._meet([tag for t, tag in cpu if not may_stay_on_cpu(t, uses.get(key_of(t), []))], name)
        new = [tensor for tensor in tensors_in(result) if self.tags.get(tensor) is None]
        if not new:
            return result
        # `torch.arange(n)` is on the CPU even if `n` is a tensor on the device.
        only_numbers = all(t.ndim == 0 and key_of(t) not in uses for t in device) and name != "__get__"
        tag = ON_DEVICE if device and not only_numbers else self._derived(cpu, uses)
        for tensor in new:
            self.tags.set(tensor, tag)
        if name in _SECOND_RESULT_ON_CPU:
            self.tags.set(result[1], self._from_here(_SECOND_RESULT_ON_CPU[name]))
        return result

    def _derived(self, operands: list[tuple[torch.Tensor, Tag]], used: Collection[int]) -> Tag:
        with private.without_functions():
            tags = [tag for tensor, tag in operands if tensor.ndim]
        tags = tags or [tag for tensor, tag in operands if key_of(tensor) in used]
        if not tags:
            return self._from_here("made")
        return Tag(origins=tuple(dict.fromkeys(origin for tag in tags for origin in tag.origins)))

    def _meet(self, tags: list[Tag], operation: str) -> None:
        if blamed := [origin for tag in tags for origin in self._blamed(tag)]:
            self._refuse(min(blamed, key=lambda origin: _BLAME.index(origin.nature)), operation)
            raise RuntimeError(f"{REFUSAL}: Expected all tensors to be on the same device")
        self.let_through.update(dict.fromkeys(origin for tag in tags for origin in tag.origins))

    def _require_cpu(self, tensor: torch.Tensor, nature: Nature, operation: str) -> None:
        origin = self._origins.origin(nature) if self._tag(tensor).on_device else None
        if origin is None or origin in self._placed:
            return
        if origin.group in self._excused:
            self.let_through[origin] = None
            return
        self._refuse(origin, operation)
        raise (TypeError if nature == "numpy" else RuntimeError)(f"{REFUSAL}: the tensor must be on the CPU")

    def _refuse(self, origin: Origin, operation: str) -> None:
        here = self._origins.origin("made")
        self.refused = Stray(origin, operation.strip("_"), here.source if here else None)

    def _unannounced(self, operator: str, results: list[torch.Tensor]) -> None:
        made = self._from_here("made")
        for tensor in results:
            known = self.tags.get(tensor)
            if operator not in _CONSTRUCTORS and made != ANYWHERE:
                self.unseen = True
                self.tags.set(tensor, ON_DEVICE if known == ON_DEVICE else ANYWHERE)
            elif known is None:
                self.tags.set(tensor, made)
