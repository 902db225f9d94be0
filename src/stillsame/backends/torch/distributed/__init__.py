"""One rank's share of a model under DDP, FSDP2 or DTensor."""

from __future__ import annotations

from dataclasses import fields

from stillsame.backends.protocol import Subject
from stillsame.backends.ranks.protocol import Share
from stillsame.backends.torch.distributed.share import TorchShare
from stillsame.backends.torch.distributed.wrappers import Wrappers
from stillsame.backends.torch.subject import TorchSubject


def torch_share(subject: Subject) -> Share | None:
    if not isinstance(subject, TorchSubject) or subject.exported:
        return None
    wrappers = Wrappers.of(subject.model)
    wrappers.require_support()
    if not wrappers.distributed:
        return None
    return TorchShare(**{part.name: getattr(subject, part.name) for part in fields(TorchSubject)})
