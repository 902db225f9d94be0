"""A model that is distributed over the ranks of a process group.

Rank 0 judges, and has every rank take each step together with it, so that collectives always meet.
"""

from __future__ import annotations

import sys

from stillsame.backends.distributed.protocol import RankRunner
from stillsame.core.runner import Runner


def share_of(runner: Runner) -> RankRunner | None:
    """This rank's share of the model, or None if the model is not distributed."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    from stillsame.backends.distributed.torch_runner import torch_share

    return torch_share(runner)
