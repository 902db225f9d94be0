"""Two models of different frameworks, each made to take the other's inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stillsame.backends.jax_keras.across.ported import Ported
from stillsame.backends.jax_keras.recognition import model_for
from stillsame.backends.jax_keras.runner import LayeredRunner
from stillsame.backends.torch.runner import TorchRunner
from stillsame.core.capabilities import fitted_to
from stillsame.core.runner import Runner


@dataclass(frozen=True)
class TorchBesideOthers(TorchRunner):
    """A torch model in a process that has JAX or Keras too."""

    def fitted_to(self, other: Runner) -> Runner:
        return beside(self, other) if isinstance(other, LayeredRunner) else super().fitted_to(other)


def runner_among_frameworks(given: object, reset: Callable[[Any], object] | None) -> Runner | None:
    """None if it is no model at all."""
    if (model := model_for(given)) is not None:
        return LayeredRunner(model, reset)
    return TorchBesideOthers.of(given, reset) if callable(given) else None


def beside(runner: Runner, other: Runner) -> Runner:
    kinds = {type(side.model) for side in (runner, other) if isinstance(side, LayeredRunner)}
    both_layered = isinstance(runner, LayeredRunner) and isinstance(other, LayeredRunner)
    if both_layered and len(kinds) == 1:
        return runner
    # Flax and Keras keep channels last, so it is theirs to follow the other side's order.
    follows = isinstance(runner, LayeredRunner) and not both_layered
    return Ported(runner, fitted_to(other, runner) if follows else None)
