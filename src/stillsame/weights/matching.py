"""Works out what became of each tensor of `a` in `b`: by name first, then by value. It has no words."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from stillsame.core.progress import announce
from stillsame.core.tensors import Checkpoint, LazyTensor, NamedTensors
from stillsame.weights.difference import Difference, difference
from stillsame.weights.fusions import Fusion, Parts
from stillsame.weights.keys import in_layer_order, paired_keys
from stillsame.weights.lookup import Lookup
from stillsame.weights.relations import Relation, found_among, reordering

_MOST_ALIKE = 0.01
"""Two tensors of a model are further apart than this, so a smaller gap is no mix-up of two."""


@dataclass
class Pair:
    key: str
    key_b: str
    a: LazyTensor
    b: LazyTensor
    difference: Difference | None = None
    """None if the shapes differ, or if it was matched by value."""
    layout: Relation | None = None
    """Set if `b` holds the same values in another order or shape."""

    @property
    def explained(self) -> bool:
        return self.layout is not None or (self.difference is not None and self.difference.agrees)


@dataclass
class Matching:
    """Keys that are only in one side, fusions and ties are listed for `a`, then for `b`."""

    named: list[Pair] = field(default_factory=list)
    renamed: list[Pair] = field(default_factory=list)
    swapped: list[Pair] = field(default_factory=list)
    """The key is in both, but its values are under another key of both."""
    alone: tuple[NamedTensors, NamedTensors] = field(default_factory=lambda: ({}, {}))
    fused: tuple[dict[str, Fusion], dict[str, Fusion]] = field(default_factory=lambda: ({}, {}))
    copies: tuple[dict[str, str], dict[str, str]] = field(default_factory=lambda: ({}, {}))
    """For a key that is alone: one in both sides that has the same values in its own."""
    saved_once: list[str] = field(default_factory=list)
    """Names of a tied tensor which the other side has under another of its names."""
    ignored: list[str] = field(default_factory=list)
    """Keys of one side that the other, a model, skips when it loads."""
    unreadable: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def matched(a: Checkpoint, b: Checkpoint) -> Matching:
    pairing = paired_keys(a.tensors, b.tensors)
    found = Matching(notes=pairing.notes)
    readable = {x: y for x, y in pairing.pairs.items() if x not in a.unreadable and y not in b.unreadable}
    found.unreadable = [key for key in pairing.pairs if key not in readable]
    found.named = list(_measured(readable, a.tensors, b.tensors))
    _find_swaps(found)

    sides, paired = (a, b), (set(pairing.pairs), set(pairing.pairs.values()))
    left = [
        {key: side.tensors[key] for key in in_layer_order(side.tensors.keys() - keys - {*side.unreadable})}
        for side, keys in zip(sides, paired, strict=True)
    ]
    announce("matching the other keys by value")
    for own, side, keys in zip(left, sides, paired, strict=True):
        found.saved_once += _drop_tied(own, [side.tensors[key] for key in keys])
        for key in own.keys() & side.unsaved:
            del own[key]
    found.renamed = list(_by_value(*left))
    for own, used in zip(left, ([p.a for p in found.renamed], [p.b for p in found.renamed]), strict=True):
        found.saved_once += _drop_tied(own, used)
    for number in (0, 1):
        found.fused[number].update(_fusions(left[number], left[1 - number]))
    for number, side in enumerate(sides):
        for key in list(left[number]):
            if any(re.search(pattern, key) for pattern in sides[1 - number].ignores):
                found.ignored.append(key)
                del left[number][key]
        shared = {key: side.tensors[key] for key in in_layer_order(paired[number] - {*side.unreadable})}
        found.copies[number].update(_copies(left[number], shared))
        found.alone[number].update(left[number])
        found.alone[number].update(
            {k: side.tensors[k] for k in side.unreadable if k not in paired[number] | side.unsaved}
        )
    return found


def _measured(keys: dict[str, str], a: NamedTensors, b: NamedTensors) -> Iterator[Pair]:
    known: dict[object, Pair] = {}  # so that a tensor that both sides tie is read once
    for number, key in enumerate(in_layer_order(keys)):
        announce("comparing weights", number, len(keys))
        pair = Pair(key, keys[key], a[key], b[keys[key]])
        first = known.setdefault((pair.a.identity or key, pair.b.identity or key), pair)
        if first is not pair:
            pair.difference, pair.layout = first.difference, first.layout
        elif pair.a.size == pair.b.size:
            found = difference(pair.a, pair.b)
            if pair.a.shape == pair.b.shape:
                pair.difference = found
            elif found.agrees:
                pair.layout = Relation("reshaped")
            if not found.agrees and found.same_extremes:
                pair.layout = reordering(pair.a, pair.b)
        yield pair


def _find_swaps(found: Matching) -> None:
    """A tensor of `b` that has the values of another of `a`: two were exchanged, or one was written twice."""
    sources = Lookup({pair.key: pair.a for pair in found.named}, lambda tensor: tensor.first)
    suspects = [
        pair
        for pair in found.named
        if not pair.explained and pair.difference and pair.difference.relative > _MOST_ALIKE
    ]
    for pair in suspects:
        if pair.b.is_constant():  # zeros are equal to other zeros by chance
            continue
        alike = {key: tensor for key, tensor in sources.like(pair.b).items() if tensor is not pair.a}
        for key, relation in found_among(pair.b, alike):
            if relation.in_place:
                found.swapped.append(Pair(key, pair.key, alike[key], pair.b))
                break
    swapped = {pair.key_b for pair in found.swapped}
    found.named = [pair for pair in found.named if pair.key not in swapped]


def _drop_tied(left: NamedTensors, matched: list[LazyTensor]) -> list[str]:
    identities = {tensor.identity for tensor in matched} - {None}
    tied = [key for key, tensor in left.items() if tensor.identity in identities]
    for key in tied:
        del left[key]
    return tied


def _by_value(a: NamedTensors, b: NamedTensors) -> Iterator[Pair]:
    """Takes what it finds out of both. Among equal tensors, the most similar name is the likeliest."""
    sizes = {tensor.size for tensor in a.values()} & {tensor.size for tensor in b.values()}
    lookup = Lookup({key: tensor for key, tensor in b.items() if tensor.size in sizes}, lambda t: t.extremes)
    for key, tensor in [item for item in a.items() if item[1].size in sizes]:
        parts = set(key.split("."))
        alike = [name for name in lookup.like(tensor) if name in b]
        alike.sort(key=lambda name: (b[name].shape != tensor.shape, -len(parts & set(name.split(".")))))
        for name, relation in found_among(tensor, {name: b[name] for name in alike}):
            yield Pair(key, name, a.pop(key), b.pop(name), layout=None if relation.in_place else relation)
            break


def _fusions(wholes: NamedTensors, others: NamedTensors) -> Iterator[tuple[str, Fusion]]:
    """Takes what it finds out of both."""
    parts = Parts(others if wholes else {})
    for key, whole in list(wholes.items()):
        if fusion := parts.fused_in(whole):
            del wholes[key]
            for part in fusion.parts:
                del others[part]
            yield key, fusion


def _copies(alone: NamedTensors, shared: NamedTensors) -> Iterator[tuple[str, str]]:
    lookup = Lookup(shared, lambda tensor: tensor.first)
    for key, tensor in alone.items():
        if len(tensor.shape) > 1 and not tensor.is_constant():
            alike = lookup.like(tensor)
            yield from [(key, name) for name, found in found_among(tensor, alike) if found.in_place][:1]
