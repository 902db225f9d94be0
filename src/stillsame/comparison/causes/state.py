"""Causes in what two models hold: weights, buffers, settings and caches."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from stillsame.comparison.causes.labels import Cause, SideLabels
from stillsame.comparison.causes.values import attributes_behind, both_values
from stillsame.comparison.fault import Fault
from stillsame.core.state import AttributePair
from stillsame.core.values import Array
from stillsame.wording import listing

_FIXES = {
    "parameter": "Load the same weights into both; look for a key that was left out, renamed or overwritten.",
    "buffer": "Give both the same buffer: a checkpoint of parameters alone leaves it out.",
    "tensor": "Give both the same tensor; register it as a buffer so that a checkpoint carries it.",
    "setting": "Set {name} to the same value in both.",
    "mode": "Call eval() on both, or train() on both.",
    "generator": "Seed this generator the same way in both, or draw from torch's global one.",
    "hook": "Remove the hook, or register it on both.",
    "method": "Give both the same function.",
}


def attribute(fault: Fault, labels: SideLabels) -> Cause | None:
    """Two models hold different values in a parameter, buffer or setting."""
    if fault.nature != "state":
        return None
    attribute = fault.attributes[0].attribute
    phrase, evidence = both_values(fault.attributes[0], labels)
    message = f"{attribute.role} {attribute.name} {phrase}"
    fix = _FIXES[attribute.role].format(name=attribute.name)
    if attribute.role == "mode":
        training, other = (labels.a, labels.b) if evidence["a"] else (labels.b, labels.a)
        message = f"this layer is in training mode in {training} and in eval mode in {other}"
    elif attribute.role == "generator":
        message, evidence = (
            f"the private generator {attribute.name} is in a different state in {labels.b}",
            {},
        )
    elif attribute.role == "buffer" and not attribute.saved:
        fix = "It is computed, not loaded: build both with the same settings, and do not cast it to half."
    if more := [
        pair.attribute.name for pair in fault.attributes[1:] if pair.attribute.module == attribute.module
    ]:
        message += f"; {listing(more)} differ{'s' * (len(more) == 1)} too"
    evidence |= attributes_behind(fault, lambda pair: pair.attribute.role)
    return Cause(attribute.role, message, fix, evidence)


def with_origins(cause: Cause, fault: Fault, labels: SideLabels) -> Cause:
    """The settings that the layer was built from are what the user can change."""
    if not fault.origins:
        return cause
    values = listing(f"{pair.attribute.path}, which {both_values(pair, labels)[0]}" for pair in fault.origins)
    names = [pair.attribute.path for pair in fault.origins]
    return replace(
        cause,
        message=f"{cause.message}; the layer is built from {values}",
        fix=f"Set {listing(names)} to the same value in both, and build the model again.",
        evidence={**cause.evidence, "built_from": names},
    )


def rearranged_weights(fault: Fault, labels: SideLabels) -> Cause | None:
    """A weight of one name holds the same numbers in another arrangement."""
    kind = _rearrangement(fault.attributes[0]) if fault.nature == "state" else None
    if kind is None:
        return None
    name = fault.attributes[0].attribute.name
    behind = attributes_behind(fault, lambda pair: _rearrangement(pair) or pair.attribute.role)
    if kind == "transposed-weights":
        fix = "Transpose it exactly once when converting."
        return Cause(kind, f"{name} is transposed in {labels.b}", fix, behind)
    message = f"{name} holds the same numbers in a different order in {labels.b}"
    return Cause(kind, message, "Keep its order when converting, or reorder the next layer too.", behind)


def _rearrangement(pair: AttributePair) -> str | None:
    if not (pair.a and pair.b and pair.a.holds_tensors):
        return None
    x, y = pair.a.read(None).get(""), pair.b.read(None).get("")
    if not (isinstance(x, Array) and isinstance(y, Array) and x.inexact and x.data.size == y.data.size > 2):
        return None
    if not np.array_equal(np.sort(x.data, axis=None), np.sort(y.data, axis=None)):
        return None
    orders = itertools.permutations(range(x.data.ndim))
    transposed = any(np.array_equal(x.data.transpose(order), y.data) for order in orders)
    return "transposed-weights" if transposed else "permuted-weights"


def changed_by_block(fault: Fault, labels: SideLabels) -> Cause | None:
    """Code that should only have looked at the model changed one of its attributes."""
    if labels.relation != "after-block" or not fault.attributes:
        return None
    before, after = fault.attributes[0].a, fault.attributes[0].b
    attribute = fault.attributes[0].attribute
    if fault.failure and after and after.inference and not (before and before.inference):
        return Cause(
            "inference-tensor",
            f"{attribute.name} now holds a tensor made in inference mode, which autograd refuses to use",
            f"Use torch.no_grad() in place of inference_mode(), or clear {attribute.name} afterwards.",
            attributes_behind(fault),
        )
    phrase, evidence = both_values(fault.attributes[0], labels)
    evidence |= attributes_behind(fault)
    raising = f"; the model now raises {fault.failure.error}" if fault.failure else ""
    message = f"{attribute.role} {attribute.name} {phrase}{raising}"
    return Cause(
        "state-changed", message, f"Put {attribute.name} back afterwards, or work on a copy.", evidence
    )


def detached_weights(fault: Fault, labels: SideLabels) -> Cause | None:
    """A layer keeps its own references to weights, and they are no longer the registered ones."""
    if not fault.attributes or labels.relation not in ("reload", "copy", "moved"):
        return None
    live, other = fault.attributes[0].a, fault.attributes[0].b
    if not (live and other and other.mirrors_saved and live.holds_tensors and not live.mirrors_saved):
        return None
    return Cause(
        "detached-weights",
        f"the layer computes from {live.name}, which has come apart from the registered weights: what it "
        "holds is in no state dict, so saving or moving the model swaps different values in",
        f"Read the registered weights in forward, or refresh {live.name} whenever one of them is replaced.",
        attributes_behind(fault),
    )


def stale_cache(fault: Fault, labels: SideLabels) -> Cause | None:
    """The live model computes from a cache that no longer fits its weights."""
    if not fault.cache or labels.relation not in ("reload", "copy", "moved"):
        return None
    name = fault.attributes[0].attribute.name
    return Cause(
        "stale-cache",
        f"the live model is the wrong one, not {labels.b}: it computes from {name}, a cache that was filled "
        "earlier and no longer fits its weights",
        f"Clear {name} whenever the weights change, or do not cache what depends on them.",
        attributes_behind(fault),
    )


_UNSAVED_FIXES = {
    "buffer": "Register the buffer with persistent=True, then save again.",
    "parameter": "Keep the layer in an nn.ModuleList or nn.ModuleDict, not a plain list or dict.",
    "tensor": "Register it as a buffer or parameter (or use ParameterList), then save again.",
    "setting": "Pass it to the constructor when loading, or save it with get_extra_state().",
    "generator": "Save its state with get_extra_state(), or draw from torch's global generator.",
    "hook": "Register the hook again after loading, or move its work into forward.",
    "method": "Patch the new instance too, or put the change into the class.",
}


def unsaved_state(fault: Fault, labels: SideLabels) -> Cause | None:
    """Something that decides the results does not come back from the checkpoint."""
    if labels.relation not in ("reload", "copy", "moved") or not fault.attributes or fault.failure:
        return None
    attribute = fault.attributes[0].attribute
    phrase, evidence = both_values(fault.attributes[0], labels)
    evidence |= attributes_behind(fault)
    if labels.relation != "reload":
        step = (
            "_apply or train" if labels.relation == "moved" else "__getstate__, __setstate__ or __deepcopy__"
        )
        message = f"{attribute.role} {attribute.name} does not survive: it {phrase}"
        return Cause("not-restored", message, f"Look at what the module's own {step} does to it.", evidence)
    if attribute.saved:
        fix = (
            "See that it is saved, unrounded, and that no load hook or key sharing its memory overwrites it."
        )
        message = f"{attribute.role} {attribute.name} does not come back from the checkpoint: it {phrase}"
        return Cause("not-restored", message, fix, evidence)
    message = (
        f"{attribute.role} {attribute.name} affects the results but is not in the checkpoint: it {phrase}"
    )
    return Cause("unsaved-state", message, _UNSAVED_FIXES.get(attribute.role, _FIXES["tensor"]), evidence)


def shared_with_original(fault: Fault, labels: SideLabels) -> Cause | None:
    """A deep copy still reaches into the model that it was copied from."""
    if labels.relation != "changed-original":
        return None
    return Cause(
        "shared-with-original",
        "the copy still uses the original's weights here, so it changes when the original is trained",
        "Do not capture the module in a closure or weak reference: patch with types.MethodType, or subclass.",
        proof="with this layer's earlier result put in, the copy's outputs no longer move"
        if fault.confirmed
        else None,
    )
