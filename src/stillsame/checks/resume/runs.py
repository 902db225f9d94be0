"""Runs the user's training loop, unbroken or through a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stillsame.backends.torch.state.generators import seeded
from stillsame.backends.torch.state.training_state import (
    global_generators,
    parts_of,
    recorded,
    trained_weights,
    weight_identities,
)
from stillsame.core.drafts import temporary_folder
from stillsame.core.state import Part, Sort
from stillsame.core.values import Opaque, Tree, same_tree
from stillsame.errors import UsageError, one_line, raise_if_out_of_resources

State = MutableMapping[str, Any]
Results = dict[str, Tree]
"""After one step, by the path of each part: what it holds. The loss is under `LOSS`."""

LOSS = "the loss"
_FIRST_PROCESS, _NEW_PROCESS = 0, 0x5711_5A3E


@dataclass(frozen=True)
class Lost:
    sort: Sort
    before: Tree
    after: Tree


@dataclass
class Resumed:
    before_break: Results = field(default_factory=dict)
    lost: dict[str, Lost] = field(default_factory=dict)
    """The parts that are not as they were when saved, or cannot be looked into."""
    detached: bool = False
    """After loading, an optimizer holds other parameters than the modules do."""
    steps: list[Results] = field(default_factory=list)
    error: tuple[str, str] | None = None
    """Which of the user's functions raised, and what."""


@dataclass(frozen=True)
class Loop:
    setup: Callable[[], State]
    step: Callable[[State], object]
    save: Callable[[State, Path], object]
    load: Callable[[State, Path], object]
    steps: int

    @property
    def break_at(self) -> int:
        return self.steps // 2

    def require_new_objects(self) -> None:
        """Before any step: a model that `setup` only hands out would be trained for good."""
        with seeded(_FIRST_PROCESS):
            first, second = (parts_of(self._built()) for _ in range(2))
        if weight_identities(first, "weights") & weight_identities(second, "weights"):
            raise UsageError(
                "setup() returned the same model twice. Build it inside setup, anew on each call."
            )

    def learns_before_break(self) -> bool:
        """Otherwise a new instance is as good as the saved one, whatever the checkpoint holds."""
        with seeded(_FIRST_PROCESS):
            untrained = trained_weights(parts_of(self._built()))
        with seeded(_FIRST_PROCESS):
            return not untrained or not same_tree(
                untrained, trained_weights(parts_of(self._until_break()[0]))
            )

    def unbroken(self) -> list[Results]:
        """The results from the break on, that step's own first."""
        with seeded(_FIRST_PROCESS):
            state, results = self._until_break()
            return [results, *(_mistakes_raise("step(state)", self._stepped, state) for _ in self._rest())]

    def resumed(self, restoring: Collection[str] = ()) -> Resumed:
        """`restoring`: parts to take from the saved run itself, once the checkpoint is loaded."""
        run, doing = Resumed(), "save"
        with temporary_folder() as folder, seeded(_FIRST_PROCESS):
            path = folder / "checkpoint"
            state, run.before_break = self._until_break()
            saved = {**parts_of(state), **global_generators()}
            values = {name: part.read() for name, part in saved.items()}
            try:
                self.save(state, path)
                with seeded(_NEW_PROCESS):
                    new, doing = self._built(), "load"
                    loaded = self.load(new, path)
                    new = (
                        loaded if isinstance(loaded, MutableMapping) and loaded.keys() >= new.keys() else new
                    )
                    parts = {**parts_of(new), **global_generators()}
                    run.lost = dict(_lost(values, parts))
                    run.detached = _is_detached(parts) and not _is_detached(saved)
                    for name in restoring:
                        parts[name].take_from(saved[name].handle)
                    doing = "step"
                    run.steps += (self._stepped(new) for _ in self._rest())
            except UsageError:
                raise
            except Exception as error:  # it ran unbroken, so the checkpoint is at fault
                raise_if_out_of_resources(error)
                run.error = doing, one_line(error)
        return run

    def _rest(self) -> range:
        return range(self.break_at, self.steps)

    def _built(self) -> State:
        state = _mistakes_raise("setup()", self.setup)
        if not isinstance(state, MutableMapping):
            raise UsageError(
                f"setup() returned a {type(state).__name__}. Return a dict with the model in it."
            )
        return state

    def _until_break(self) -> tuple[State, Results]:
        state = self._built()
        for _ in range(self.break_at - 1):
            _mistakes_raise("step(state)", self.step, state)
        return state, _mistakes_raise("step(state)", self._stepped, state)

    def _stepped(self, state: State) -> Results:
        loss = self.step(state)
        results = {path: part.read() for path, part in parts_of(state).items() if part.is_result}
        return {LOSS: recorded(loss), **results}


def _mistakes_raise(name: str, function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise UsageError(
            f"{name} raised {one_line(error)}, with no checkpoint involved. Fix that first."
        ) from error


def _lost(values: dict[str, Tree], parts: dict[str, Part]) -> Iterator[tuple[str, Lost]]:
    for name, before in values.items():
        if (part := parts.get(name)) is not None:
            after = part.read()
            hidden = part.sort == "data" and before.get("") == Opaque("iterator")
            if hidden or not same_tree(before, after):
                yield name, Lost(part.sort, before, after)


def _is_detached(parts: dict[str, Part]) -> bool:
    return not weight_identities(parts, "optimizer") <= weight_identities(parts, "weights")
