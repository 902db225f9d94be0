"""The weights and settings that differ between two traces."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stillsame.comparison.noise import FLOAT32_UNIT
from stillsame.core.gap import measure, worst_element
from stillsame.core.values import Array, unit_roundoff, within
from stillsame.traces.diff.gaps import apart
from stillsame.traces.diff.pair import Pair
from stillsame.traces.model import StoredAttribute, Value
from stillsame.wording import count, scientific

WEIGHTS = ("parameter", "buffer")
_BLAME_ORDER = ("parameter", "mode", "buffer", "setting", "generator", "tensor", "method", "hook")
# Four projections measure a distance only roughly.
_WEIGHT_SLACK = 8
_MOST_ORIGINS = 2


@dataclass(frozen=True)
class Change:
    role: str
    name: str
    where: str
    phrase: str
    """Completes the attribute's name, as in 'is 1e-05 in a and 1e-06 in b'."""
    evidence: dict[str, Any] = field(default_factory=dict)
    kind: str | None = None
    """If the role does not say it."""
    doubtful: bool = False
    """It is of a sort that often differs to no effect, as a cache or a field of a shared config does."""


def changes_at(pair: Pair, ours: str, theirs: str, *, same_type: bool) -> list[Change]:
    """Between two called modules, the likeliest cause first."""
    a, b = pair.a.held_by[ours], pair.b.held_by[theirs]
    changes = [change for name in a if name in b and (change := _change(pair, name, a[name], b[name]))]
    if same_type and not pair.other_framework:
        changes += _one_sided(pair, ours, a, b)
    changes += _renamed(pair, *({n: x for n, x in p.items() if n not in q} for p, q in ((a, b), (b, a))))
    modes = pair.a.trace.modes.get(ours), pair.b.trace.modes.get(theirs)
    # A trace cannot try the other mode. Where the layers' code differs anyway, that is the likelier cause.
    acts = any(map(_depends_on_mode, (*a.values(), *b.values())))
    if None not in modes and modes[0] != modes[1] and (acts or same_type):
        training, other = (side.name for side in (pair.sides if modes[0] else pair.sides[::-1]))
        phrase = f"is in training mode in {training} and in eval mode in {other}"
        where = f"{ours}.training".lstrip(".")
        changes.append(
            Change("mode", "training", where, phrase, {"a": modes[0], "b": modes[1]}, doubtful=not acts)
        )
    return sorted(changes, key=_blame_order)


def _depends_on_mode(attribute: StoredAttribute) -> bool:
    """Running statistics, or a rate such as that of a dropout."""
    name = attribute.name.rpartition(".")[2]
    is_rate = name in ("p", "rate") or "drop" in name
    return attribute.role == "buffer" or (is_rate and 0 < (attribute.number or 0) <= 1)


def changed_attributes(pair: Pair) -> Iterator[Change]:
    """Anywhere in the models, under one path."""
    theirs = {attribute.path: attribute for attribute in pair.b.trace.attributes}
    for ours in pair.a.trace.attributes if not pair.other_framework else ():
        change = _change(pair, ours.name, ours, theirs[ours.path]) if ours.path in theirs else None
        if change is not None and not change.doubtful:
            yield change


def origins_of(pair: Pair, derived: Change) -> list[Change]:
    """Config fields with the same two values, or for a buffer the few that differ in its layer's config."""
    if "." in derived.name or derived.role not in ("setting", "buffer", "tensor") or pair.other_framework:
        return []
    theirs = {attribute.path: attribute for attribute in pair.b.trace.attributes}
    layer = derived.where.removesuffix(derived.name).rstrip(".")
    around = (x for x in pair.a.trace.attributes if "." in x.name and within(layer, x.module))
    # Every layer may hold the one config, and the outermost is where the user knows it from.
    fields, held = dict[str, Change](), set[str]()
    for ours in sorted(around, key=lambda attribute: len(attribute.module)):
        if ours.path in theirs and (change := _change(pair, ours.name, ours, theirs[ours.path])):
            fields.setdefault(ours.name, change)
            held |= {ours.name} if ours.module == layer and derived.role != "setting" else set()
    is_flag = str(derived.evidence.get("a")) in ("True", "False")  # any two flags agree half of the time
    found = [
        one
        for name, one in fields.items()
        if name in held or (one.evidence == derived.evidence and not is_flag)
    ]
    return found if len(found) <= _MOST_ORIGINS else []


def _blame_order(change: Change) -> tuple[bool, int, bool, bool]:
    """Where several mirror one setting, the plain number that users set is named."""
    role = change.role if change.role in _BLAME_ORDER else _BLAME_ORDER[-1]
    is_text = isinstance(change.evidence.get("a"), str)
    return change.doubtful, _BLAME_ORDER.index(role), is_text, change.name.startswith("_")


def _change(pair: Pair, name: str, a: StoredAttribute, b: StoredAttribute) -> Change | None:
    doubtful = a.role not in WEIGHTS and (a.role not in ("setting", "method") or "." in a.name)
    # One word means different things in two frameworks, as a batch norm's momentum does.
    doubtful |= pair.other_framework and a.role not in WEIGHTS and "eps" not in a.name
    for path, x in a.tensors.items():
        if path in b.tensors and not _same_weight(x, b.tensors[path], any_order=pair.other_framework):
            phrase, evidence = _two_tensors(pair, x, b.tensors[path])
            return Change(a.role, name, a.path, phrase, evidence, doubtful=doubtful)
    if a.number is not None and b.number is not None:
        if _same_number(a.number, b.number):
            return None
    elif (a.text, a.tensors.keys()) == (b.text, b.tensors.keys()) or _only_spelling(pair, a.name):
        return None
    return _two_values(pair, name, a, b, doubtful=doubtful)


def _only_spelling(pair: Pair, name: str) -> bool:
    """Frameworks spell one setting differently, and a config also notes its version and origin."""
    holder, _, field_name = name.rpartition(".")
    return pair.other_framework or field_name.endswith("version") or bool(holder and field_name[:1] == "_")


def _two_values(
    pair: Pair,
    name: str,
    a: StoredAttribute,
    b: StoredAttribute,
    *,
    doubtful: bool = False,
    kind: str | None = None,
) -> Change:
    x, y = (side.text or ", ".join(map(str, side.tensors.values())) for side in (a, b))
    evidence = {"a": x if a.number is None else a.number, "b": y if b.number is None else b.number}
    return Change(
        a.role, name, a.path, f"is {x} in {pair.a.name} and {y} in {pair.b.name}", evidence, kind, doubtful
    )


def _one_sided(
    pair: Pair, module: str, a: dict[str, StoredAttribute], b: dict[str, StoredAttribute]
) -> Iterator[Change]:
    """A new version brings new settings, and renames weights, so only weights that are new by value count."""
    for side, held, other in ((pair.a, a, b), (pair.b, b, a)):
        if len(_weights(held)) > len(_weights(other)) or any(x.role == "hook" for x in held.values()):
            for name, attribute in held.items():
                if name not in other and (attribute.role == "hook" or name in _weights(held)):
                    where = f"{module}.{name}".lstrip(".")
                    yield Change(attribute.role, name, where, f"exists only in {side.name}")


def _renamed(pair: Pair, a: dict[str, StoredAttribute], b: dict[str, StoredAttribute]) -> Iterator[Change]:
    """Of attributes that have no namesake: weights pair up by size, and a norm has one epsilon."""
    ours, theirs = _weights(a), _weights(b)
    lost = {n: x for n, x in ours.items() if not any(_same_weight(x, y) for y in theirs.values())}
    spare = {n: y for n, y in theirs.items() if not any(_same_weight(x, y) for x in ours.values())}
    for name, x in lost.items():
        if others := [other for other, y in spare.items() if y.size == x.size]:
            phrase = f"holds different values in {pair.a.name} than {others[0]} does in {pair.b.name}"
            yield Change(a[name].role, name, a[name].path, phrase)
    epsilons = [[x for x in side.values() if "eps" in x.name and x.number is not None] for side in (a, b)]
    if len(epsilons[0]) == len(epsilons[1]) == 1:
        (first,), (second,) = epsilons
        if not _same_number(first.number or 0, second.number or 0):
            yield _two_values(pair, first.name, first, second, kind="norm-epsilon")


def _weights(held: dict[str, StoredAttribute]) -> dict[str, Value]:
    return {name: x.tensors[""] for name, x in held.items() if x.role in WEIGHTS and "" in x.tensors}


def _same_number(a: float, b: float) -> bool:
    """Some libraries keep a setting in float32."""
    return a == b or (float in (type(a), type(b)) and math.isclose(a, b, rel_tol=2 * FLOAT32_UNIT))


def _same_weight(a: Value, b: Value, *, any_order: bool = True) -> bool:
    """Up to one rounding. Frameworks transpose, split and fuse the axes of the same weights."""
    unit = max(FLOAT32_UNIT, *(unit_roundoff(x.dtype) for x in (a, b) if x.inexact and a.dtype != b.dtype), 0)
    if any_order and a.size == b.size and (a.checksum == b.checksum or a.dtype != b.dtype):
        return abs(a.sketch.norm - b.sketch.norm) <= unit * a.sketch.norm
    gap = apart(a, b, "by-shape")
    if gap.identical or not gap.inexact:
        return gap.identical
    return gap.native <= _WEIGHT_SLACK * unit * gap.scale


def _two_tensors(pair: Pair, a: Value, b: Value) -> tuple[str, dict[str, Any]]:
    if a.shape != b.shape:
        return f"is {a} in {pair.a.name} and {b} in {pair.b.name}", {}
    if a.checksum == b.checksum and math.isclose(a.sketch.norm, b.sketch.norm):
        return "holds the same values in a different order", {}
    if a.data is None or b.data is None:
        gap = apart(a, b, "equal")
        size = f" (relative gap about {scientific(gap.relative(gap.native))})"
        return f"holds different values{size if math.isfinite(gap.native) else ''}", {}
    x, y = Array(a.data, a.dtype), Array(b.data, b.dtype)
    index, ours, theirs, differing = worst_element(x, y)
    relative = measure(x, y).relative
    size = f" (relative gap {scientific(relative)})" if math.isfinite(relative) else ""
    phrase = (
        f"differs in {differing:,} of {count(a.size, 'value')}{size}, "
        f"most at {index}: {ours!s} in {pair.a.name} and {theirs!s} in {pair.b.name}"
    )
    return phrase, {"index": index, "a": ours.item(), "b": theirs.item()}
