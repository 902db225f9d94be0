"""A round trip through torch.distributed.checkpoint, in which each rank writes and reads its own shards."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

from stillsame.backends.torch import private
from stillsame.backends.torch.checkpoints import Misfits


def save(model: nn.Module, path: Path) -> None:
    import torch.distributed.checkpoint as dcp

    api: Any = dcp
    # Of a tensor that every rank holds, rank 0's is the one that DDP goes by.
    planner = api.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    try:
        api.save(private.unwrapped(model).state_dict(), checkpoint_id=path, planner=planner)
    except api.CheckpointException as error:
        raise _first_cause(error) from error


def load(model: nn.Module, path: Path) -> Misfits:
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
