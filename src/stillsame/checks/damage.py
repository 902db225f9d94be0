"""Harm that equal outputs do not rule out: modes, flags, hooks, saved values and the optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stillsame.comparison.by_name.attributes import differing_attributes
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.causes.values import both_values
from stillsame.comparison.result import Result
from stillsame.core.capabilities import HasStructure, needs, state_of
from stillsame.core.runner import Runner
from stillsame.core.structure import ModelStructure, OptimizerFacts
from stillsame.core.values import Array, Tree, same_leaf, within
from stillsame.report import Finding
from stillsame.wording import count


@dataclass(frozen=True)
class Harm:
    kind: str
    where: str | None
    message: str


_FIXES = {
    "layer-changed": "Work on copy.deepcopy(model), or put the layer back.",
    "mode-changed": "Note each module's `training` flag and restore them one by one: train() sets them all.",
    "dtype-changed": "Cast a copy: Module.to(), half() and float() change the model itself.",
    "device-changed": "Move a copy, or move the model back: Module.to() changes the model itself.",
    "weights-changed": "Work on copy.deepcopy(model), or restore a deep copy of the state dict afterwards.",
    "tie-changed": "Tie the weights again afterwards, or restore values in place.",
    "requires-grad-changed": "Note each parameter's requires_grad and restore them one by one.",
    "hook-left": "Keep the handle that registering returns, and call remove() on it in a finally block.",
    "hook-removed": "Remove only your own hooks, by their handles.",
    "gradients-left": "Call zero_grad() afterwards, or use torch.autograd.grad, which stores nothing.",
    "optimizer-detached": "Restore values in place (no assign=True), or build the optimizer again.",
    "optimizer-changed": "Restore a deep copy of optimizer.state_dict(), or use another optimizer.",
    "process-changed": "Set it with a context manager, such as torch.no_grad(), so that it is put back.",
}


def _finding_of(harms: list[Harm], labels: SideLabels) -> Finding:
    """For harms of one kind."""
    first, *others = harms
    places = [
        place for place in dict.fromkeys(harm.where for harm in others) if place and place != first.where
    ]
    evidence = {"when": labels.when, **({"also_at": places} if places else {})}
    return Finding(
        check=labels.check,
        kind=first.kind,
        where=first.where,
        message=first.message,
        evidence=evidence,
        fix=_FIXES[first.kind],
    )


def damage(
    before: Runner,
    after: Runner,
    labels: SideLabels,
    facts: tuple[ModelStructure, ModelStructure] | None = None,
) -> Result:
    """`facts`: taken of the user's own objects, so that identity, gradients and tensor hooks count too."""
    old, new = facts or (needs(before, HasStructure).structure(), needs(after, HasStructure).structure())
    rebuilt = list(_changed_layers(old, new))
    # Whatever lies in a layer that was replaced, or built on its first call, is bound to be new.
    lazy = {path for path, layer in old.layers.items() if layer.lazy}
    harms = [
        *_changed_modes(old, new),
        *_changed_tensors(old, new),
        *_changed_values(before, after, old, new, labels),
    ]
    notes: list[str] = []
    harms += _changed_hooks(old, new, lazy, notes)
    if facts:
        harms += [
            *_left_gradients(old, new, notes),
            *_detached_parameters(old, new, after, notes),
            *_changed_process(old, new),
        ]
        harms += _changed_optimizer(old.optimizer, new.optimizer) if old.optimizer and new.optimizer else []
    replaced = [harm.where for harm in rebuilt if harm.where is not None]
    harms = rebuilt + [
        h for h in harms if h.where is None or not any(within(h.where, path) for path in replaced)
    ]
    findings = [
        _finding_of([h for h in harms if h.kind == kind], labels)
        for kind in dict.fromkeys(h.kind for h in harms)
    ]
    return Result("differs" if findings else "identical", findings=findings, notes=notes)


def with_outputs(state: Result, outputs: Result) -> Result:
    """Where changed outputs trace back to harm that is already listed, they are its evidence."""
    findings, left = list(state.findings), []
    for seen in outputs.findings:
        index = next((i for i, known in enumerate(findings) if _explains(known, seen)), None)
        if index is None:
            left.append(seen)
        elif "gap" not in findings[index].evidence:
            sizes = {
                k: v
                for k, v in seen.evidence.items()
                if k not in ("also_at", "input", "layer_type", "a", "b", "index")
            }
            evidence = {**sizes, **findings[index].evidence}
            findings[index] = replace(
                findings[index], confirmed=seen.confirmed, source=seen.source, evidence=evidence
            )
    # Harm that changes today's results comes before harm that waits for the next step.
    ordered = sorted([*left, *findings], key=lambda f: "gap" not in f.evidence and f not in left)
    return replace(Result.worst([state, outputs]), findings=ordered)


def _explains(known: Finding, seen: Finding) -> bool:
    if known.kind in ("dtype-changed", "device-changed") and seen.kind in (
        "dtype-mismatch",
        "device-mismatch",
        "output-dtype",
    ):
        return True
    same_sort = {"mode-changed": "mode", "hook-left": "hook", "hook-removed": "hook"}.get(known.kind)
    if same_sort is not None and seen.evidence.get("role") != same_sort:
        return False
    if same_sort is None and known.kind not in ("layer-changed", "weights-changed", "dtype-changed"):
        return False
    if known.kind == "layer-changed" and within(known.where or "", seen.where or ""):
        return True  # a layer that only one side has shows in its parent
    places = [known.where, *known.evidence.get("also_at", [])]
    return any(place is not None and within(seen.where or "", place) for place in places)


def _outermost(paths: list[str]) -> list[str]:
    kept: list[str] = []
    for path in paths:
        if not (kept and within(path, kept[-1])):
            kept.append(path)
    return kept


def _changed_layers(old: ModelStructure, new: ModelStructure) -> Iterator[Harm]:
    changed = {}
    for path in {**old.layers, **new.layers}:
        was, now = old.layers.get(path), new.layers.get(path)
        if was is None or now is None:
            changed[path] = f"this layer was {'added' if was is None else 'removed'}"
        elif was.layer_type != now.layer_type and not was.lazy:
            changed[path] = f"this layer was a {was.layer_type} and is now a {now.layer_type}"
    for path in changed:
        if not any(other != path and within(path, other) for other in changed):
            yield Harm("layer-changed", path, changed[path])


def _changed_modes(old: ModelStructure, new: ModelStructure) -> Iterator[Harm]:
    changed = [
        p for p, layer in old.layers.items() if p in new.layers and layer.training != new.layers[p].training
    ]
    for path in _outermost(changed):
        was, now = ("training", "eval") if old.layers[path].training else ("eval", "training")
        yield Harm("mode-changed", path, f"it was in {was} mode and is left in {now} mode")


def _changed_tensors(old: ModelStructure, new: ModelStructure) -> Iterator[Harm]:
    for path, was in old.tensors.items():
        now = new.tensors.get(path)
        if now is None or not (was.saved or now.saved):
            continue
        if was.dtype != now.dtype:
            yield Harm("dtype-changed", path, f"it was {was.dtype} and is left {now.dtype}")
        if was.device != now.device:
            yield Harm("device-changed", path, f"it was on {was.device} and is left on {now.device}")
        if was.tied_to != now.tied_to and was.tied_to in new.tensors:
            tie = (
                f"is now tied to {now.tied_to}"
                if was.tied_to == path
                else f"is no longer tied to {was.tied_to}"
            )
            yield Harm("tie-changed", path, f"it {tie}")
        if was.trainable != now.trainable:
            change = "trainable and is left frozen" if was.trainable else "frozen and is left trainable"
            yield Harm("requires-grad-changed", path, f"it was {change}")


def _changed_values(
    before: Runner, after: Runner, old: ModelStructure, new: ModelStructure, labels: SideLabels
) -> Iterator[Harm]:
    """Saved values count even where these inputs do not show them. A saved counter alone does not."""
    for pair in differing_attributes(state_of(before), state_of(after)):
        was, now = old.tensors.get(pair.attribute.path), new.tensors.get(pair.attribute.path)
        layer = old.layers.get(pair.attribute.module)
        if (
            not pair.attribute.saved
            or layer is None
            or layer.lazy
            or (was and now and was.dtype != now.dtype)
        ):
            continue
        leaves = pair.attribute.read(None).values()
        if (
            pair.a
            and pair.b
            and all(isinstance(x, Array) and not x.inexact and x.data.size == 1 for x in leaves)
            and leaves
        ):
            continue
        yield Harm(
            "weights-changed",
            pair.attribute.path,
            f"{pair.attribute.role} {pair.attribute.name} {both_values(pair, labels)[0]}",
        )


def _changed_hooks(
    old: ModelStructure, new: ModelStructure, lazy: set[str], notes: list[str]
) -> Iterator[Harm]:
    own = 0
    for path, layer in new.layers.items():
        if path not in old.layers or path in lazy:
            continue
        earlier = old.layers[path].hooks
        for hook in (hook for hook in layer.hooks if hook not in earlier):
            own += hook.own
            if not hook.own:
                yield Harm(
                    "hook-left",
                    path,
                    f"the {hook.kind} {hook.name} is left on it, and runs on every later call",
                )
        for hook in (hook for hook in earlier if hook not in layer.hooks and not hook.own):
            yield Harm("hook-removed", path, f"its {hook.kind} {hook.name} is gone")
    if own:
        notes.append(
            f"The model's own library installed {count(own, 'hook')} on it, which may stop it from pickling."
        )


def _left_gradients(old: ModelStructure, new: ModelStructure, notes: list[str]) -> Iterator[Harm]:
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


def _detached_parameters(
    old: ModelStructure, new: ModelStructure, after: Runner, notes: list[str]
) -> Iterator[Harm]:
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


def _changed_optimizer(old: OptimizerFacts, new: OptimizerFacts) -> Iterator[Harm]:
    for name in _changed(old.settings, new.settings):
        was, now = old.settings.get(name, "absent"), new.settings.get(name, "absent")
        yield Harm("optimizer-changed", None, f"the optimizer's {name} was {was} and is left {now}")
    for path in (path for path in old.state if path in new.trains):
        if names := _changed(old.state[path], new.state[path]):
            yield Harm("optimizer-changed", path, f"the optimizer's {names[0]} for it has changed")


def _changed(old: Tree, new: Tree) -> list[str]:
    return [k for k in {**old, **new} if k not in old or k not in new or not same_leaf(old[k], new[k])]


def _changed_process(old: ModelStructure, new: ModelStructure) -> Iterator[Harm]:
    for name, was in old.process.items():
        if new.process[name] != was:
            yield Harm(
                "process-changed", None, f"the process's {name} was {was} and is left {new.process[name]}"
            )
