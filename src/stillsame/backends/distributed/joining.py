"""Makes one value, or one run, out of what each rank recorded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from stillsame.core.gap import measure
from stillsame.core.padding import Padding
from stillsame.core.pieces import Joined, Piece, Spot, assembled
from stillsame.core.run import ROOT, Arithmetic, Call, CallKey, Run, constant_fingerprint
from stillsame.core.runner import Edits, Perturbation
from stillsame.core.values import Array, Leaf, Opaque, Tree, paired_paths, same_leaf

Part = Literal["inputs", "outputs"]
Place = tuple[CallKey, Part, str]
AxisRule = Callable[[list[Array], Leaf | None], int | None]
"""From some ranks' plain tensors and the reference's, the axis along which they are pieces of one."""

# Among copies about as far off as the worst, the first is shown, so that rounding does not change the choice.
_AS_BAD = 0.9


def as_the_reference(arrays: list[Array], reference: Leaf | None) -> int | None:
    if not isinstance(reference, Array) or reference.data.ndim != arrays[0].data.ndim:
        return None
    whole = reference.data.shape
    short = {
        axis for array in arrays for axis, length in enumerate(array.data.shape) if length != whole[axis]
    }
    axis = short.pop() if len(short) == 1 else None
    return axis if axis is not None and sum(a.data.shape[axis] for a in arrays) == whole[axis] else None


def side_by_side(arrays: list[Array], reference: Leaf | None) -> int | None:
    """For holding a model against itself: whatever the tensors are to each other, none is left out."""
    return arrays[0].data.ndim - 1 if arrays[0].data.ndim else None


@dataclass
class Joiner:
    teams: Sequence[tuple[int, ...]]
    """The groups of ranks that each compute the model once."""
    rule: AxisRule
    spots: dict[Place, dict[int, Spot]] = field(default_factory=dict)
    """By rank, for the places where plain tensors were found to be pieces."""

    def run(self, runs: list[Run], reference: Run | None) -> Run:
        calls, guides = [run.calls() for run in runs], reference.calls() if reference else {}
        padding = Padding.of(runs[0].root.inputs)
        done: dict[tuple[int, ...], Leaf] = {}  # a layer's output is the next one's input

        def tree(key: CallKey, part: Part) -> Tree:
            trees = {rank: getattr(own[key], part) or {} for rank, own in enumerate(calls) if key in own}
            guide = (getattr(guides[key], part) or {}) if key in guides else {}
            partners = {ours: guide[theirs] for theirs, ours in paired_paths(guide, trees[0])}
            joined = {}
            for path in dict.fromkeys(path for own in trees.values() for path in own):
                leaves = {rank: own[path] for rank, own in trees.items() if path in own}
                if (identity := (*map(id, leaves.values()), id(partners.get(path)))) not in done:
                    done[identity] = self.leaf(leaves, partners.get(path), padding)
                    if key == ROOT and len(leaves) < len(runs):
                        done[identity] = Opaque("value that only some ranks return")
                joined[path] = done[identity]
                self._remember((key, part, path), leaves, joined[path])
            return joined

        def call(own: Call) -> Call:
            inputs = own.inputs if own.key == ROOT else tree(own.key, "inputs")
            outputs = None if own.outputs is None else tree(own.key, "outputs")
            return replace(own, inputs=inputs, outputs=outputs, children=list(map(call, own.children)))

        return Run(
            call(runs[0].root),
            changed_state=any(run.changed_state for run in runs),
            arithmetic=_of_all([run.arithmetic for run in runs]),
            written_inputs={path: key for run in runs for path, key in run.written_inputs.items()},
        )

    def leaf(self, leaves: Mapping[int, Leaf], reference: Leaf | None, padding: Padding) -> Leaf:
        """The whole value. Where copies of it differ, the one farthest from the reference."""
        held = {rank: leaf for rank, leaf in leaves.items() if isinstance(leaf, Array)}
        if len(held) < len(leaves):
            return _worst(list(leaves.values()), reference, padding)
        for team in self.teams:
            held.update(self._as_pieces({rank: held[rank] for rank in team if rank in held}, reference))
        copies = wholes(held)
        worst = _worst(list(copies.values()), reference, padding)
        return Joined(worst.data, worst.dtype, held) if isinstance(worst, Array) else worst

    def _as_pieces(self, held: dict[int, Array], reference: Leaf | None) -> dict[int, Array]:
        arrays, shapes = list(held.values()), {rank: array.data.shape for rank, array in held.items()}
        if len(arrays) < 2 or isinstance(arrays[0], Piece) or len(set(map(len, shapes.values()))) > 1:
            return held
        axis = self.rule(arrays, reference)
        if axis is None or len({shape[:axis] + shape[axis + 1 :] for shape in shapes.values()}) > 1:
            return held
        return {rank: Piece(x.data, x.dtype, Spot.along(axis, shapes, rank)) for rank, x in held.items()}

    def _remember(self, place: Place, leaves: Mapping[int, Leaf], joined: Leaf) -> None:
        held = joined.held if isinstance(joined, Joined) else {}
        self.spots[place] = {
            rank: piece.spot
            for rank, piece in held.items()
            if isinstance(piece, Piece) and not isinstance(leaves[rank], Piece)
        }

    def for_rank(self, edits: Edits, rank: int) -> Edits:
        """With whole values cut down to the pieces that this rank has there."""

        def own(place: Place, leaf: Leaf) -> Leaf:
            if not isinstance(leaf, Array):
                return leaf
            spot = self.spots.get(place, {}).get(rank)
            return Array(
                spot.cut(leaf.data) if spot and spot.whole == leaf.data.shape else leaf.data, leaf.dtype
            )

        def cut(trees: Mapping[CallKey, Tree], part: Part) -> dict[CallKey, Tree]:
            return {key: {p: own((key, part, p), x) for p, x in tree.items()} for key, tree in trees.items()}

        return Edits(edits.attributes, cut(edits.feed, "inputs"), cut(edits.swap, "outputs"))

    def output_spots(self, rank: int) -> dict[str, Spot]:
        found = self.spots.items()
        return {path: spots[rank] for (key, _, path), spots in found if key == ROOT and rank in spots}


def wholes(held: Mapping[int, Array]) -> dict[tuple[int, ...], Leaf]:
    """Each copy of the whole tensor, by the ranks that hold it."""
    found: dict[tuple[int, ...], Leaf] = {}
    for rank, array in held.items():
        if not isinstance(array, Piece):
            found[rank,] = array
        elif (team := array.spot.team) not in found:
            pieces = [piece for other in team if isinstance(piece := held.get(other), Piece)]
            found[team] = (
                assembled(pieces) if len(pieces) == len(team) else Opaque("tensor with pieces missing")
            )
    return found


def _worst(copies: list[Leaf], reference: Leaf | None, padding: Padding) -> Leaf:
    if reference is None or all(same_leaf(copies[0], copy) for copy in copies[1:]):
        return copies[0]
    gaps = [measure(reference, copy, padding.keep(reference)).distance for copy in copies]
    return next(copy for copy, gap in zip(copies, gaps, strict=True) if gap >= _AS_BAD * max(gaps))


def _of_all(parts: list[Arithmetic]) -> Arithmetic:
    return Arithmetic(
        frozenset().union(*(part.constants for part in parts)),
        frozenset().union(*(part.narrow_casts for part in parts)),
        tuple(map(hash, zip(*(part.choices for part in parts), strict=False))),
        any(part.partly_native for part in parts),
        any(part.quantised for part in parts),
        islands=frozenset().union(*(part.islands for part in parts)),
    )


@dataclass(frozen=True)
class Fingerprints:
    """Lets the pieces of a sharded weight count as the one constant that they make up.

    Otherwise each would pass for a constant that only one side has, and be allowed a rounding of its own.
    """

    whole: dict[int, int]
    """By that of a piece."""

    @classmethod
    def of(cls, sums: list[dict[str, tuple[tuple[int, ...], int, int]]]) -> Fingerprints:
        whole = {}
        for own in sums:
            for path, (team, size, bits) in own.items():
                pieces = (sums[rank][path][1:] for rank in team if path in sums[rank])
                whole[constant_fingerprint([(size, bits)])] = constant_fingerprint(pieces)
        return cls(whole)

    def as_whole(self, run: Run) -> Run:
        constants = frozenset(self.whole.get(piece, piece) for piece in run.arithmetic.constants)
        return replace(run, arithmetic=replace(run.arithmetic, constants=constants))

    def for_pieces(self, perturbation: Perturbation | None) -> Perturbation | None:
        if perturbation is None:
            return None
        spared = {piece for piece, whole in self.whole.items() if whole in perturbation.spare}
        return replace(perturbation, spare=perturbation.spare | spared)
