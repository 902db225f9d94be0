"""The insides of processes, process groups, DDP and FSDP2."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist

from stillsame.backends.torch.private.needs import expect, expect_names, needed_for
from stillsame.backends.torch.private.operators import probing
from stillsame.backends.torch.private.tensors import local, pieces

FSDP_INTERNALS = ("__composable_api_", "_is_fsdp_managed_module", "_fsdp_use_orig_params")
"""How the names of the attributes that `fully_shard` adds begin."""
CHECKPOINTED = "_checkpoint_wrapped_module"
BUFFER_SYNC = "_sync_buffers"
"""The method in which DDP broadcasts buffers."""


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _timed_backends() -> list[tuple[Any, timedelta]]:
    groups: Any = list(dist.distributed_c10d._world.pg_map)
    backends = (group._get_backend(device) for group in groups for device in group._device_types)
    # Gloo raises when its time is up. NCCL's watchdog ends the process, so it keeps the user's own limit.
    gloo: list[Any] = [b for b in backends if isinstance(b, getattr(dist, "ProcessGroupGloo", ()))]
    return [(b, b.options._timeout) for b in gloo if hasattr(b, "_set_default_timeout")]


@contextmanager
def limited_waits(seconds: float) -> Iterator[None]:
    """A rank that raises leaves the others in a collective, by default for half an hour."""
    with ExitStack() as stack:
        for backend, before in _timed_backends():
            stack.callback(backend._set_default_timeout, before)
            backend._set_default_timeout(timedelta(seconds=seconds))
        yield


def parameter_groups(fsdp: Iterable[Any]) -> list[Any]:
    states = (module._get_fsdp_state() for module in fsdp)
    return [
        group
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        if group is not None
    ]


def graph_is_open(ddp: Any) -> bool:
    return bool(ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued)


def abandon_reduction(ddp: Any) -> None:
    """After a backward pass that left parameters out, DDP would refuse the user's next call."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        ddp.reducer._reset_state()


def require_distributed(ddp: Iterable[Any], fsdp: Iterable[Any], sharded: Iterable[Any]) -> None:
    """Tried on the user's own wrappers and tensors, since making others would take collectives."""
    with needed_for("a distributed model"), probing() as tensor:
        default_store()
        _timed_backends()
        for wrapper in ddp:
            graph_is_open(wrapper)
            expect_names(wrapper, BUFFER_SYNC)
            expect_names(wrapper.reducer, "_check_reducer_finalized", "_reset_state")
        for group in parameter_groups(fsdp):
            expect_names(group, "mesh_info", "mp_policy", "is_unsharded", "unshard", "wait_for_unshard")
            for parameter in group.fsdp_params:
                expect_names(parameter, "free_unsharded_param")
        for shard in sharded:
            expect(isinstance(local(shard), torch.Tensor), "DTensor._local_tensor")
            for placement in (placement for placement in shard.placements if hasattr(placement, "dim")):
                whole = tensor.reshape([1] * placement.dim + [-1])
                expect(len(pieces(whole, placement, 2)) == 2, "Shard._split_tensor")


def process_target(process: BaseProcess) -> Any:
    """What a process of `multiprocessing`, and so a data loader's worker, is about to run."""
    return vars(process).get("_target")


def set_process_target(process: BaseProcess, target: Any) -> None:
    vars(process)["_target"] = target
