"""Where two traces part. Inner layers may differ while the models are the same, so not every gap counts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from stillsame.traces.diff.gaps import SketchBudget
from stillsame.traces.diff.links import Link, Links, Step, informative, steps_of
from stillsame.traces.diff.pair import Pair
from stillsame.traces.model import StoredCall, Value

# A real fault fades by less than this on its way; what a permuted or folded layer does is undone to rounding.
_UNDONE = 1e-3
_LAYERS_FOLLOWED = 16
# A gap just past its allowance may have begun a layer earlier, just within it.
_GROWTH = 30
_MOST_PARTINGS = 50


@dataclass(frozen=True)
class Divergence:
    link: Link
    ours: StoredCall
    """The call whose own code made the difference."""
    theirs: StoredCall
    input_equal: bool
    same_job: bool
    """Both calls are one layer. Otherwise one of them stands for several, and their weights cannot match."""
    earlier: list[Value]
    """Tensors of either trace that came just before, latest first."""

    @property
    def handed_to(self) -> StoredCall | None:
        return self.link.ours.layer if self.link.ours.part == "inputs" else None


def divergences(pair: Pair, noise: SketchBudget) -> list[Divergence]:
    """The first place, then those on other branches, whose inputs are still equal."""
    links = Links(pair, noise)
    found: list[Divergence] = []
    tainted: set[StoredCall] = set()
    for step in links.ours.steps:
        if step.layer.parent is None and step.part == "inputs":
            continue
        if found and (step.part == "inputs" or step.layer in tainted or not links.inputs_agree(step.layer)):
            continue
        link = links.of(step)
        if link is None or link.agrees or (not found and not _counts(link)) or _undone(links, link):
            continue
        divergence = _divergence(links, link)
        tainted.update(_outwards(divergence.ours))
        # Once they have parted, a gap within the allowance is about, and a layer may merely enlarge it.
        if not found or _inputs_identical(links, step.layer):
            found.append(divergence)
        if len(found) == _MOST_PARTINGS:
            break
    if found and noise.wide and noise.ceiling > found[0].link.size and not _clean(links, found[0]):
        ceiling = min(found[0].link.size / _GROWTH, noise.floor * _GROWTH)
        return divergences(pair, replace(noise, ceiling=ceiling)) if ceiling < noise.ceiling else found
    return found


def _counts(link: Link) -> bool:
    return link.ours.part == "outputs" or informative(link.ours.value) or informative(link.theirs.value)


def _input_gaps(links: Links, layer: StoredCall) -> Iterator[Link]:
    return filter(None, (links.of(step) for step in steps_of(layer, "inputs") if informative(step.value)))


def _inputs_identical(links: Links, layer: StoredCall) -> bool:
    return all(link.gap.identical for link in _input_gaps(links, layer))


def _clean(links: Links, divergence: Divergence) -> bool:
    """The gap is made here, and not merely enlarged."""
    return all(
        link.size < divergence.link.size / _GROWTH for link in _input_gaps(links, divergence.link.ours.layer)
    )


def _outwards(layer: StoredCall | None) -> Iterator[StoredCall]:
    while layer is not None:
        yield layer
        layer = layer.parent


def _undone(links: Links, link: Link) -> bool:
    """A layer around it, or one that its result is handed on to, agrees again."""
    step = link.ours
    around = _outwards(step.layer if step.part == "inputs" else step.layer.parent)
    for layer in itertools.chain(around, itertools.islice(_downstream(links, step), _LAYERS_FOLLOWED)):
        results = (links.of(made) for made in steps_of(layer, "outputs") if informative(made.value))
        known = [result for result in results if result is not None]
        if known and all(result.agrees and result.size < _UNDONE * link.size for result in known):
            return True
    return False


def _downstream(links: Links, step: Step) -> Iterator[StoredCall]:
    # A tensor that an earlier step made has other uses, which this step's fault does not reach.
    own = links.ours.first[step.value] == step
    waiting = list(links.ours.consumers[step.value]) if own else [step.layer] * (step.part == "inputs")
    seen = set(waiting)
    for layer in waiting:
        yield layer
        for made in steps_of(layer, "outputs"):
            following = [other for other in links.ours.consumers[made.value] if other not in seen]
            if made.value is not step.value:
                waiting += following
                seen.update(following)


def _divergence(links: Links, link: Link) -> Divergence:
    ours, theirs = (
        step.layer.parent if step.part == "inputs" and step.layer.parent else step.layer
        for step in (link.ours, link.theirs)
    )
    earlier = []
    for flow, step in ((links.ours, link.ours), (links.theirs, link.theirs)):
        before = reversed(flow.steps[: flow.steps.index(step)])
        alike = (other.value for other in before if other.value.lengths == step.value.lengths)
        earlier += list(dict.fromkeys(itertools.islice(alike, 6)))
    shared = any(
        given.agrees and given.theirs.value in theirs.inputs.values() for given in _input_gaps(links, ours)
    )
    same_job = shared or ours.key == theirs.key or ours.layer_type == theirs.layer_type
    return Divergence(link, ours, theirs, links.inputs_agree(ours), same_job, earlier)
