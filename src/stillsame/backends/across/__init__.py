"""Two models of different frameworks, each made to take the other's inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from stillsame.backends.across.ported import Ported
from stillsame.backends.layered.recognition import model_for
from stillsame.backends.layered.subject import LayeredSubject
from stillsame.backends.protocol import Subject
from stillsame.backends.torch.subject import TorchSubject


@dataclass(frozen=True)
class TorchBesideOthers(TorchSubject):
    """A torch model in a process that has JAX or Keras too."""

    def fitted_to(self, other: Subject) -> Subject:
        return beside(self, other) if isinstance(other, LayeredSubject) else super().fitted_to(other)


def subject_among_frameworks(given: object, reset: Callable[[Any], object] | None) -> Subject | None:
    """None if it is no model at all."""
    if (model := model_for(given)) is not None:
        return LayeredSubject(model, reset)
    return TorchBesideOthers.of(given, reset) if callable(given) else None


def beside(subject: Subject, other: Subject) -> Subject:
    kinds = {type(side.model) for side in (subject, other) if isinstance(side, LayeredSubject)}
    both_layered = isinstance(subject, LayeredSubject) and isinstance(other, LayeredSubject)
    if both_layered and len(kinds) == 1:
        return subject
    # Flax and Keras keep channels last, so it is theirs to follow the other side's order.
    follows = isinstance(subject, LayeredSubject) and not both_layered
    return cast(Subject, Ported(subject, other.fitted_to(subject) if follows else None))
