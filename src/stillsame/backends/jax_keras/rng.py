"""Calls a Flax or Keras model again and again, as a program would, and notes what it draws."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from stillsame.backends.jax_keras import recorder, trees, weights
from stillsame.backends.jax_keras.branch import ModelBranch, ModelSnapshot
from stillsame.backends.torch.branch import attempt
from stillsame.backends.torch.state import generators
from stillsame.core.capabilities.rng import Dropout, Event, Recompilation, RngPlan, RngSample, RngSite
from stillsame.core.runner import Inputs
from stillsame.core.values import Array, same_leaf
from stillsame.errors import NotApplicable


class LayeredRngWatcher:
    """Inside `restoring`. A seed reaches the generators in the model too, as building it anew would."""

    def __init__(self, branch: ModelBranch, inputs: Inputs) -> None:
        self._branch, self._model, self._inputs = branch, branch.model, inputs
        self._first_states = self._states()
        self._mark: ModelSnapshot | None = None
        self._salt = 0, 0

    def _states(self) -> list[Any]:
        return [self._model.engine.taken(weight.value) for weight in weights.generators(self._model)]

    def _put_states(self, states: list[Any]) -> None:
        for weight, state in zip(weights.generators(self._model), states, strict=True):
            weight.put(self._model.engine.taken(state))

    def mark(self) -> None:
        self._mark = ModelSnapshot(self._model)

    def sample(self, take: RngPlan) -> RngSample:
        if take.rewind and self._mark:
            states = self._states()
            self._mark.restore()
            self._put_states(states)
        self._salt = (self._salt[0], self._salt[1] + 1) if take.seed is None else (take.seed, 0)
        if take.seed is not None:
            generators.seed_all(take.seed)
            self._model.restart_global_draws()
        if take.seed is not None or self._model.is_given_its_keys:
            self._put_states(self._first_states)
            weights.reseed(self._model, random.getrandbits(30))
        watch, modes = _Watch(self._branch, take, self._salt), self._model.modes()
        with ExitStack() as stack:
            if take.eval_mode:
                self._model.set_mode(training=False)
                stack.callback(self._model.set_mode, training=any(modes.values()))
            given = self._branch.prepare(self._inputs)
            if take.watch:
                stack.enter_context(self._model.hooked(watch.around))
                stack.enter_context(self._model.engine.drawing(watch.drawn))
            result = trees.recorded(attempt(self._branch.call, given))
        dropouts = watch.dropouts if any(modes.values()) and not take.eval_mode else []
        # Users compile these models as a whole, so the cost of an eager call says nothing.
        return RngSample(result, watch.events, dropouts, compiled=True)

    def compilations(self, calls: int) -> list[list[Recompilation]]:
        raise NotApplicable("set-up work is counted only for torch modules")


class _Watch:
    def __init__(self, branch: ModelBranch, take: RngPlan, salt: tuple[int, int]) -> None:
        self.events: list[Event] = []
        self.dropouts: list[Dropout] = []
        self._branch, self._take, self._salt = branch, take, salt
        self._running = [("", branch.model.layers().get(""))]
        self._outermost = sys._getframe(1)

    def around(self, path: str, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._running.append((path, layer))
        try:
            output = call(*args, **kwargs)
            given, made = (trees.recorded(value).get("") for value in (args[0] if args else None, output))
            rate = (
                0.0
                if self._branch.model.is_switched_by_caller(kwargs)
                else self._branch.model.dropout_rate(layer)
            )
            # Judged by its effect, which zeros would hide.
            if 0 < rate < 1 and isinstance(given, Array) and made is not None and given.data.any():
                self.dropouts.append(Dropout(self._site(), "rate", rate, not same_leaf(given, made)))
            return output
        finally:
            self._running.pop()

    def _site(self) -> RngSite:
        path, layer = self._running[-1]
        kind, frame = type(layer).__name__, recorder.users_frame(self._outermost)
        function, file, line = (
            (kind, self._branch.model.library, 0) if frame is None else recorder.function_and_line(frame)
        )
        return RngSite(
            function, file, line, kind, self._branch.shown(path), self._branch.model.dropout_rate(layer) > 0
        )

    def drawn(self, key: int) -> int | None:
        """Given a fingerprint of the key. If this draw is steered, the seed of the key to use instead."""
        site = self._site()
        event = Event("draw", "JAX", site, generator=hash(site.module), before=key, after=key)
        seed = None
        if event.origin in self._take.steered:
            seed = hash((self._salt, len(self.events))) % 2**30
            event = Event("draw", "JAX", site, generator=event.generator, before=seed, after=seed)
        self.events.append(event)
        return seed
