"""Damage that waits for the next training step: gradients, the optimizer and the process."""

from __future__ import annotations

from collections.abc import Iterator

from stillsame.checks.damage.harm import Harm
from stillsame.core.capabilities import HasStructure, needs
from stillsame.core.runner import Runner
from stillsame.core.structure import ModelStructure, OptimizerFacts
from stillsame.core.values import Tree, same_leaf


def gradients(old: ModelStructure, new: ModelStructure, notes: list[str]) -> Iterator[Harm]:
    wiped = [
        p
        for p, now in new.tensors.items()
        if p in old.tensors and old.tensors[p].gradient and not now.gradient
    ]
    if wiped:
        notes.append(
            f"The gradient of {wiped[0]} was cleared. That loses a step if you accumulate gradients."
        )
    for path, now in new.tensors.items():
        if now.gradient and path in old.tensors and now.gradient != old.tensors[path].gradient:
            yield Harm(
                "gradients-left", path, "a gradient is left in .grad, and the next backward pass adds to it"
            )


def detached(old: ModelStructure, new: ModelStructure, after: Runner, notes: list[str]) -> Iterator[Harm]:
    message = "it is a new Parameter, while the optimizer holds the old one: it will not learn again"
    kept = [path for path, was in old.tensors.items() if path in new.tensors and was.tied_to == path]
    replaced = [
        path
        for path in kept
        if old.tensors[path].trainable and old.tensors[path].handle is not new.tensors[path].handle
    ]
    if old.optimizer and new.optimizer:
        cut_off = [path for path in kept if path in old.optimizer.trains - new.optimizer.trains]
    else:
        held = (
            needs(after, HasStructure).still_optimised([old.tensors[path] for path in replaced])
            if replaced
            else []
        )
        cut_off = [path for path, is_held in zip(replaced, held, strict=True) if is_held]
    for path in cut_off:
        yield Harm(
            "optimizer-detached", path, message if path in replaced else "the optimizer no longer holds it"
        )
    if replaced and not cut_off:
        notes.append(f"{replaced[0]} is a new Parameter object. No optimizer holds the old one.")


def optimizer(old: OptimizerFacts, new: OptimizerFacts) -> Iterator[Harm]:
    for name in _changed(old.settings, new.settings):
        was, now = old.settings.get(name, "absent"), new.settings.get(name, "absent")
        yield Harm("optimizer-changed", None, f"the optimizer's {name} was {was} and is left {now}")
    for path in (path for path in old.state if path in new.trains):
        if names := _changed(old.state[path], new.state[path]):
            yield Harm("optimizer-changed", path, f"the optimizer's {names[0]} for it has changed")


def _changed(old: Tree, new: Tree) -> list[str]:
    return [k for k in {**old, **new} if k not in old or k not in new or not same_leaf(old[k], new[k])]


def process(old: ModelStructure, new: ModelStructure) -> Iterator[Harm]:
    for name, was in old.process.items():
        if new.process[name] != was:
            yield Harm(
                "process-changed", None, f"the process's {name} was {was} and is left {new.process[name]}"
            )
