"""One rank's share of a model under DDP, FSDP2 or DTensor."""

from __future__ import annotations

from dataclasses import fields

from stillsame.backends.distributed.protocol import RankRunner
from stillsame.backends.distributed.torch.runner import TorchRankRunner
from stillsame.backends.distributed.torch.wrappers import Wrappers
from stillsame.backends.torch.runner import TorchRunner
from stillsame.core.runner import Runner


def torch_share(runner: Runner) -> RankRunner | None:
    if not isinstance(runner, TorchRunner) or runner.info.exported:
        return None
    wrappers = Wrappers.of(runner.model)
    wrappers.require_support()
    if not wrappers.distributed:
        return None
    return TorchRankRunner(**{part.name: getattr(runner, part.name) for part in fields(TorchRunner)})
