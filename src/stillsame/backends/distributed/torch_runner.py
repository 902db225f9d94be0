"""The part of a model under DDP, FSDP2 or DTensor that one rank holds, and its checkpoints."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stillsame.backends.distributed.protocol import Mailbox, RankRunner, Role
from stillsame.backends.distributed.torch_mailbox import StoreMailbox
from stillsame.backends.distributed.torch_wrappers import Wrappers
from stillsame.backends.torch import nested, private, shards
from stillsame.backends.torch.arrays import Copier, dtype_name, rounded
from stillsame.backends.torch.backward import TorchBackward
from stillsame.backends.torch.branch import ActiveModel, attempt, set_modes
from stillsame.backends.torch.checkpoints import Misfits
from stillsame.backends.torch.float64.constants import size_and_bits
from stillsame.backends.torch.runner import BUILD_SEED, TorchRunner
from stillsame.backends.torch.state import fresh
from stillsame.backends.torch.state.attributes import detached, take_model_state
from stillsame.backends.torch.state.snapshot import KeptValues, Snapshot
from stillsame.core.capabilities import Loaded
from stillsame.core.capabilities.differentiation import Backward, Wanted
from stillsame.core.run import ROOT, Call, Failure, Run
from stillsame.core.runner import NATIVE, Inputs, Plan, Runner
from stillsame.core.state import Attribute, ModelState
from stillsame.core.values import Array
from stillsame.errors import StepFailed, UsageError

_Values = tuple[tuple[torch.Tensor, torch.Tensor], ...]


@dataclass(frozen=True)
class TorchRankRunner(TorchRunner, RankRunner):
    """The wrappers keep their own references to the weights, so a branch cannot swap tensors for copies.

    It keeps the values that differ instead, and writes them in while it is activated.
    """

    values: _Values = ()

    @cached_property
    def _wrappers(self) -> Wrappers:
        return Wrappers.of(self.model)

    def _modules(self) -> dict[str, nn.Module]:
        """A layer inside a checkpoint wrapper goes by the wrapper's path, as it does in a state dict."""
        return {path.replace(f".{private.CHECKPOINTED}", ""): m for path, m in super()._modules().items()}

    def _wrapping(self) -> list[object]:
        return self._wrappers.ddp

    @property
    def dtype(self) -> str | None:
        cast_to = self._wrappers.computing_dtype
        return dtype_name(cast_to) if cast_to else super().dtype

    @contextmanager
    def connected(self) -> Iterator[Mailbox]:
        mailbox = StoreMailbox()
        with private.limited_waits(mailbox.timeout):
            yield mailbox

    def at_rest(self) -> AbstractContextManager[None]:
        return self._wrappers.at_rest()

    def require_whole(self, batches: list[Inputs]) -> None:
        if any(map(shards.is_sharded, nested.tensors([(b.args, b.kwargs) for b in batches]).values())):
            raise UsageError(
                "the inputs hold a DTensor. Pass whole tensors, with a function that shards them and calls "
                "the model."
            )

    def digest(self, inputs: Inputs) -> bytes:
        digest = hashlib.sha256()
        for path, leaf in Copier().tree((inputs.args, inputs.kwargs)).items():
            digest.update(
                f"{path}={leaf}".encode() + (leaf.data.tobytes() if isinstance(leaf, Array) else b"")
            )
        return digest.digest()

    @contextmanager
    def activated(self) -> Iterator[dict[str, nn.Module]]:
        found = tuple((tensor, tensor.clone()) for tensor, _ in self.values)
        try:
            _write(self.values)
            with super().activated() as modules:
                yield modules
        finally:
            _write(found)

    @contextmanager
    def restoring(self) -> Iterator[ActiveModel]:
        with super().restoring() as active, self._wrappers.in_use():
            yield active

    def after(self, work: Callable[[Any], object]) -> TorchRankRunner:
        with super().restoring() as active:
            kept = KeptValues(active.snapshot)
            with kept.watching(), self._wrappers.in_use():
                attempt(work, self.model)
                self._wrappers.reshard()
            written = tuple((tensor, tensor.clone()) for tensor, _ in kept.written())
            return replace(self, branch=Snapshot(self._roots()), values=self.values + written)

    after_adjusting = after

    def _taking(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor, own = super()._taking(tensor), self.placement.device
        # It may have come from another rank.
        return tensor.to(own) if own and tensor.device.type == own.type else tensor

    def model_state(self) -> ModelState:
        """Without hooks: they are what makes the model distributed, so none may be swapped out."""
        changed = {private.storage_key(tensor) for tensor, _ in self.values}

        def kept(attribute: Attribute) -> Attribute:
            tensors = nested.tensors(attribute.handle).values() if changed and attribute.holds_tensors else ()
            return (
                detached(attribute) if any(private.storage_key(t) in changed for t in tensors) else attribute
            )

        with self.activated() as modules:
            whole = take_model_state(modules)
            attributes = {
                path: kept(attribute)
                for path, attribute in whole.attributes.items()
                if attribute.role != "hook"
            }
        return replace(whole, attributes=attributes)

    def _tensors(self) -> dict[str, Any]:
        attributes = self.model_state().attributes.items()
        return {
            path: attribute.handle
            for path, attribute in attributes
            if isinstance(attribute.handle, torch.Tensor)
        }

    def role(self) -> Role:
        tensors, ddp = self._tensors(), self._wrappers.ddp
        synced = {id(b) for w in ddp if w.will_sync_module_buffers() for b in w.modules_buffers}
        ignored = {
            id(tensor)
            for wrapper in ddp
            for name, tensor in (*wrapper.module.named_parameters(), *wrapper.module.named_buffers())
            if name in wrapper.parameters_to_ignore
        }
        split = (
            tensor.shape[placement.dim]
            for tensor in filter(shards.is_sharded, tensors.values())
            for placement in tensor.placements
            if hasattr(placement, "dim")
        )
        copies = dist.get_process_group_ranks(ddp[0].process_group) if ddp else range(dist.get_world_size())
        return Role(
            self._wrappers.replica,
            tuple(copies),
            frozenset(path for path, tensor in tensors.items() if id(tensor) in synced),
            frozenset(path for path, tensor in tensors.items() if id(tensor) in ignored),
            frozenset(split),
        )

    def weight_sums(self, round_to: str | None) -> dict[str, tuple[tuple[int, ...], int, int]]:
        return {
            path: (spot.team, *size_and_bits(rounded(shards.local(tensor).detach().double(), round_to)))
            for path, tensor in self._tensors().items()
            if shards.is_sharded(tensor) and tensor.is_floating_point() and (spot := shards.spot_of(tensor))
        }

    def backward(self, wanted: Wanted) -> Backward:
        if self._wrappers.graph_is_open:
            raise StepFailed("a backward pass would fix DDP's static graph; take one training step first")
        kind = _Reduced if self._wrappers.ddp or self._wrappers.fsdp else TorchBackward
        return kind(self, wanted, self.info, ModelState({}, {}))

    def fresh(self, build: Callable[[], object] | None) -> tuple[Runner, bool]:
        if build is None:  # a config would give the whole model, which may fit on no rank
            return self.after(fresh.scramble), False
        with replace(self, seed=BUILD_SEED).restoring():
            new = fresh.built(build, self.placement)
        if new is self.model:
            return self.fresh(None)
        # Whether it has the same weights could differ by rank, so it is always scrambled.
        return self._other(new).after(fresh.scramble), True

    def _other(self, model: object) -> TorchRankRunner:
        if not Wrappers.of(model).distributed:
            raise UsageError(
                "the model is distributed, but fresh() or load() returned one that is not. "
                "Wrap or shard the new instance as the model is."
            )
        other = super()._other(model)
        return TorchRankRunner(**{part.name: getattr(other, part.name) for part in fields(other)})

    def save(self, how: str | Callable[[Any, Path], object], path: Path) -> Runner:
        with self.restoring():
            attempt(_save_shards if isinstance(how, str) else how, self.model, path)
        return self

    def load(self, file_format: str, path: Path, modes: dict[str, bool]) -> Loaded:
        misfits: list[list[str]] = []

        def load(model: nn.Module) -> None:
            misfits.extend(_load_shards(model, path))
            set_modes(model, modes)

        return Loaded(self.after(load), *misfits)


class _Reduced(TorchBackward):
    def run(self, inputs: Inputs, plan: Plan = NATIVE) -> Run:
        if plan.precision == "native":
            return super().run(inputs, plan)
        why = "DDP and FSDP reduce gradients in the weights' own dtype"
        return Run(Call(ROOT, "", None, None, {}), Failure(why, None, None, None, []))


def _write(values: _Values) -> None:
    for tensor, new in values:
        tensor.copy_(new)


def torch_share(runner: Runner) -> RankRunner | None:
    if not isinstance(runner, TorchRunner) or runner.info.exported:
        return None
    wrappers = Wrappers.of(runner.model)
    wrappers.require_support()
    if not wrappers.distributed:
        return None
    return TorchRankRunner(**{part.name: getattr(runner, part.name) for part in fields(TorchRunner)})


def _save_shards(model: nn.Module, path: Path) -> None:
    """Through torch.distributed.checkpoint, in which each rank writes and reads its own."""
    import torch.distributed.checkpoint as dcp

    api: Any = dcp
    # Of a tensor that every rank holds, rank 0's is the one that DDP goes by.
    planner = api.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    try:
        api.save(private.unwrapped(model).state_dict(), checkpoint_id=path, planner=planner)
    except api.CheckpointException as error:
        raise _first_cause(error) from error


def _load_shards(model: nn.Module, path: Path) -> Misfits:
    import torch.distributed.checkpoint as dcp

    api: Any = dcp
    model = private.unwrapped(model)
    state, metadata = model.state_dict(), api.FileSystemReader(path).read_metadata()
    # A value that is itself a dict, such as extra state, is stored under one key for each thing in it.
    saved = dict.fromkeys(route[0] for route in metadata.planner_data.values())
    missing = [key for key, value in state.items() if key not in saved and isinstance(value, torch.Tensor)]
    wanted = {key: value for key, value in state.items() if key not in missing}
    try:
        api.load(wanted, checkpoint_id=path)
    except api.CheckpointException as error:
        raise _first_cause(error) from error
    model.load_state_dict(wanted, strict=False)
    return missing, [key for key in saved if key not in state]


def _first_cause(error: Any) -> Exception:
    """Its own error is no `Exception`, and holds the tracebacks of all ranks."""
    rank, (cause, _) = min(error.failures.items())
    return RuntimeError(f"rank {rank}: {cause}")
