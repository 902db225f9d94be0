"""What the weights at a place tell: one that differs, some that a side lacks, or the bias behind offsets."""

from __future__ import annotations

from collections.abc import Mapping

from stillsame.comparison.by_name.experiment import Experiment
from stillsame.comparison.clues import constants
from stillsame.comparison.clues.relation import Relation
from stillsame.comparison.clues.scales import line_in_words
from stillsame.comparison.clues.words import Clue
from stillsame.core.state import ModelState
from stillsame.wording import listing

# More layers than this are a stretch of the model, and no one place.
_MOST_LAYERS = 8
_OTHER = {"a": "b", "b": "a"}

Layers = Mapping[str, set[str]]
"""By side, the modules that run there."""


class Weights:
    def __init__(self, experiment: Experiment, layers: Layers) -> None:
        self._runners = {"a": experiment.a.runner, "b": experiment.b.runner}
        self._states = dict(zip("ab", experiment.states, strict=True))
        self._rounding = constants.rounding_between(*self._runners.values())
        self._layers = layers
        self._held = {
            side: constants.tensors_in(state, layers[side]) if len(layers[side]) <= _MOST_LAYERS else {}
            for side, state in self._states.items()
        }

    def _all(self, side: str) -> constants.Tensors:
        return constants.all_tensors(self._runners[side], self._states[side])

    def _holders(self, side: str) -> dict[str, str]:
        """By the path of each tensor."""
        state = self._states[side]
        return {path: constants.holder(state, state.attributes[path]) for path in self._held[side]}

    def differing(self, side: str) -> Clue | None:
        """Across several layers one may have been folded into another, and so differ rightly."""
        other = _OTHER[side]
        if len(set(self._holders(side).values())) != 1:
            found = self._beside_a_norm(side)
        elif len(set(self._holders(other).values())) == 1:
            found = constants.misfit(self._held[side], self._held[other], self._rounding, paired=True)
        elif len(self._layers[side]) == 1 and self._runners[other].info.exported:
            found = constants.misfit(self._held[side], self._all(other), self._rounding, paired=False)
        else:
            return None
        return self._in_words(found, side, stale=other) if found else None

    def differing_part(self, side: str) -> Clue | None:
        """One side has several weights in one tensor, as a fused q, k and v."""
        for own in (side, _OTHER[side]):
            if found := constants.fused_misfit(self._held[own], self._held[_OTHER[own]], self._rounding):
                return self._in_words(found, own, stale=_OTHER[side])
        return None

    def _in_words(self, found: constants.Misfit, side: str, *, stale: str) -> Clue:
        other = _OTHER[side]
        here, there = f"{{{side}}}", f"{{{other}}}"
        copy = f"its copy in {there}" + f", {found.other}," * (found.other != found.name)
        words = f"the weight {found.name} differs: {copy} {found.words.format(a=here, b=there)}"
        ours, theirs = _tied_to(self._states[side], found.name), _tied_to(self._states[other], found.other)
        if not (ours or theirs):
            return Clue(
                words, f"Convert or export again from the current weights, or copy it into {{{stale}}}."
            )
        words += f"; in {there if theirs else here} it is tied to {listing(theirs or ours, limit=2)}"
        if ours and theirs:
            return Clue(
                words, "A change to one tied weight changes both. Untie them before merging or editing."
            )
        return Clue(words, "Tie them on both sides or on neither: see tie_word_embeddings in the config.")

    def _beside_a_norm(self, side: str) -> constants.Misfit | None:
        """One matrix among vectors, which an export folds into it."""
        other = _OTHER[side]
        matrices = [(name, x) for name, x in self._held[side].items() if x.squeeze().ndim > 1]
        if len(matrices) != 1 or not self._runners[other].info.exported:
            return None
        return constants.folded_misfit(*matrices[0], self._all(other), self._rounding)

    def one_sided(self) -> Clue | None:
        """One side runs all the other's weights, and more layers with weights."""
        for side, other in _OTHER.items():
            ours, theirs = self._held[side], self._held[other]
            if not theirs or constants.without_copy(theirs, ours, self._rounding):
                continue
            own = constants.without_copy(ours, self._all(other), self._rounding)
            modules = self._holders(side)
            shared = {module for path, module in modules.items() if path not in own}
            if extra := list(dict.fromkeys(modules[path] for path in own if modules[path] not in shared)):
                return Clue(
                    f"only {{{side}}} has the weights of {listing(extra, limit=3)}, and the others are equal",
                    f"Load or merge these weights into {{{other}}}. If only {{{side}}} should have them, as "
                    "with an adapter against its base model, accept this finding.",
                )
        return None

    def behind(self, relation: Relation | None) -> Clue | None:
        """The bias that the offsets are a multiple of."""
        for side, tensors in self._held.items():
            for name, times in constants.behind_offsets(relation, tensors):
                larger = f"larger by {abs(times):.7g} in {'{b}' if times > 0 else '{a}'}"
                return Clue(
                    f"the offsets are {line_in_words(times, 0, name)} of {{{side}}}",
                    f"Give that bias one factor on both sides: it is now {larger}.",
                )
        return None


def _tied_to(state: ModelState, path: str) -> list[str]:
    held = state.attributes.get(path)
    if held is None or held.identity is None:
        return []
    return [p for p, x in state.attributes.items() if x.identity == held.identity and x.saved and p != path]
