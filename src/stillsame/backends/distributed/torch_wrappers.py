"""DDP and FSDP2: finding them, and keeping what they hold outside the model's modules."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stillsame.backends.torch import private, shards
from stillsame.backends.torch.state import reachable


@dataclass(frozen=True)
class Wrappers:
    modules: list[nn.Module]
    ddp: list[Any]
    fsdp: list[Any]

    @classmethod
    def of(cls, model: object) -> Wrappers:
        roots = [*reachable.outermost_modules(model).values(), *reachable.named_modules(model).values()]
        modules: dict[int, nn.Module] = {}
        for root in roots:
            modules.update({} if id(root) in modules else {id(m): m for m in root.modules()})
        found = list(modules.values())
        return cls(
            found,
            [module for module in found if isinstance(module, nn.parallel.DistributedDataParallel)],
            [module for module in found if shards.is_fully_sharded(module)],
        )

    @property
    def distributed(self) -> bool:
        return (
            bool(self.fsdp)
            or any(wrapper.process_group.size() > 1 for wrapper in self.ddp)
            or any(map(shards.is_sharded, self.parameters))
        )

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [parameter for module in self.modules for parameter in module.parameters(recurse=False)]

    def require_support(self) -> None:
        """These classes have moved before. Unrecognised, a shard would pass for the whole."""
        for value in (*self.modules, *self.parameters):
            kinds = {kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("torch.")}
            known = shards.is_sharded(value) or shards.is_fully_sharded(value)
            if not known and (sharding := kinds & {"DTensor", "FSDPModule"}):
                raise private.unsupported("a sharded model", f"{min(sharding)} is not where it was")
        if self.distributed:
            private.require_distributed(self.ddp, self.fsdp, filter(shards.is_sharded, self.parameters))

    @property
    def groups(self) -> list[Any]:
        """FSDP's groups of parameters."""
        return private.parameter_groups(self.fsdp)

    @property
    def replica(self) -> int:
        if self.ddp:
            return dist.get_rank(self.ddp[0].process_group)
        ranks: list[int] = self.groups[0].mesh_info.mesh.mesh.flatten().tolist() if self.groups else []
        return ranks.index(dist.get_rank()) if ranks else 0

    @property
    def computing_dtype(self) -> torch.dtype | None:
        """What FSDP casts the weights to before it uses them."""
        return next(
            (group.mp_policy.param_dtype for group in self.groups if group.mp_policy.param_dtype), None
        )

    @property
    def graph_is_open(self) -> bool:
        """The next backward pass fixes DDP's static graph, in C++ where no snapshot could undo that."""
        return any(map(private.graph_is_open, self.ddp))

    def reshard(self) -> None:
        for module in self.fsdp:
            module.reshard()

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        gathered = [
            group for group in self.groups if group.is_unsharded
        ]  # as a call without backward leaves it
        # Such gradients are views of DDP's buckets, which every backward pass overwrites.
        viewing = (p for wrapper in self.ddp if wrapper.gradient_as_bucket_view for p in wrapper.parameters())
        gradients = [(p, p.grad.clone()) for p in viewing if p.grad is not None]
        self.reshard()
        try:
            yield
        finally:
            for parameter, values in gradients:
                parameter.grad.copy_(values)
        for group in gathered:  # a collective, so not after an error
            group.unshard()
            group.wait_for_unshard()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around anything that may call the model."""
        steps = [(wrapper, private.BUFFER_SYNC) for wrapper in self.ddp]
        steps += [(group, name) for group in self.groups for name in ("unshard", "wait_for_unshard")]
        for holder, name in steps:  # they only copy weights, into buffers that must keep their dtype
            vars(holder)[name] = private.without_modes()(getattr(holder, name))
        with ExitStack() as stack:
            for holder, name in steps:
                stack.callback(vars(holder).pop, name, None)
            for wrapper in self.ddp:
                stack.callback(private.abandon_reduction, wrapper)
            stack.callback(self._free_gathered)
            yield

    def _free_gathered(self) -> None:
        for parameter in (parameter for group in self.groups for parameter in group.fsdp_params):
            parameter.free_unsharded_param()
