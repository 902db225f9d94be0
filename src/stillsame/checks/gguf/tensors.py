"""The `weights` check: is each tensor of the file the reference's, up to its type? If not, what is it?"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from stillsame.backends.gguf.architectures import PLAIN, Layout, interleaved, role_of
from stillsame.backends.gguf.contents import Change
from stillsame.backends.gguf.file import EMBEDDING, HEAD
from stillsame.checks.gguf.pair import Fault, Pair
from stillsame.checks.gguf.quantisers import Match, match
from stillsame.core.progress import announce
from stillsame.core.tensors import LazyTensor, Values
from stillsame.errors import NotApplicable
from stillsame.report import Finding
from stillsame.wording import count, listing, scientific

_GLIMPSE = 1024
# Each row is held against every other.
_MOST_ROWS = 16_384
_AGAIN = "Convert the model again with a current converter."


@dataclass
class Tensors:
    errors: dict[str, float] = field(default_factory=dict)
    """The relative error of each tensor that its type explains, once any fault is undone."""
    faults: list[Fault] = field(default_factory=list)
    uncompared: list[str] = field(default_factory=list)


class _Slip(NamedTuple):
    """A way in which a converter lays a tensor out wrongly."""

    kind: str
    layout: Callable[[str, LazyTensor, Pair], Layout]
    backwards: bool
    problem: str
    undone: str
    fix: str


def _rotary(name: str, tensor: LazyTensor, pair: Pair) -> Layout:
    layout = interleaved(role_of(name), pair.reference.settings)
    return layout if layout.order is not None and len(layout.order) == tensor.shape[0] else PLAIN


def _plus_one(name: str, tensor: LazyTensor, pair: Pair) -> Layout:
    return Layout(offset=1.0) if len(tensor.shape) == 1 else PLAIN


def _turned(name: str, tensor: LazyTensor, pair: Pair) -> Layout:
    return Layout(transposed=True) if len(tensor.shape) == 2 else PLAIN


_SLIPS = (
    _Slip(
        "rotary-layout",
        _rotary,
        True,
        "the rows of q and k are not permuted: each head is in two halves, where rope here pairs neighbours",
        "with the rows permuted",
        "Convert the model with llama.cpp's convert_hf_to_gguf.py, which permutes attn_q and attn_k.",
    ),
    _Slip(
        "rotary-layout",
        _rotary,
        False,
        "the rows of q and k are permuted for rope once too often",
        "with that permutation undone",
        "Do not permute attn_q and attn_k a second time, nor where the architecture needs none.",
    ),
    _Slip("constant-offset", _plus_one, True, "a norm's weights are too small by 1", "with 1 added", _AGAIN),
    _Slip(
        "constant-offset", _plus_one, False, "a norm's weights are too large by 1", "with 1 taken off", _AGAIN
    ),
    _Slip("transposed-weights", _turned, False, "a matrix is transposed", "with it transposed back", _AGAIN),
)


def compare_tensors(pair: Pair) -> Tensors:
    ours, theirs = pair.reference.tensors, pair.file.tensors
    found, wrong = Tensors(uncompared=list(pair.unnamed)), dict[str, Match]()
    shared = [name for name in ours if name in theirs]
    matched = cache(_matched)  # a tied head is the embedding
    for number, name in enumerate(shared):
        announce("comparing the tensors", number, len(shared))
        try:
            result = matched(ours[name], theirs[name])
        except NotApplicable:
            found.uncompared.append(name)
            continue
        if result.problem is None:
            found.errors[name] = result.error
        else:
            wrong[name] = result
    lone = {**dict.fromkeys(ours), **dict.fromkeys(theirs)}.keys() - set(shared)
    lone = {name for name in lone if not _is_zero_bias(name, ours.get(name) or theirs[name])}
    if pair.unknown and pair.source is not None:
        # The converter may do to each tensor of a role what we do not know of, but not to only some.
        sound = set(map(role_of, found.errors))
        doubtful = [name for name in (*wrong, *sorted(lone)) if role_of(name) not in sound]
        found.uncompared += doubtful
        wrong, lone = {n: m for n, m in wrong.items() if n not in doubtful}, lone - set(doubtful)
    announce("looking for the cause")
    for explain in (_laid_out_wrongly, _moved, _rows_reordered):
        for fault, errors in explain(pair, list(wrong)):
            found.faults.append(fault)
            found.errors.update(errors)
            wrong = {name: result for name, result in wrong.items() if name not in errors}
    found.faults += [*_changed(pair, wrong), *_lone(pair, lone)]
    return found


def _matched(a: LazyTensor, b: LazyTensor) -> Match:
    # A file does not keep axes of length one.
    if [n for n in a.shape if n > 1] != [n for n in b.shape if n > 1]:
        return Match(float("inf"), f"has the shape {list(b.shape)}, where {list(a.shape)} is due")
    return match(a, b)


def _is_zero_bias(name: str, tensor: LazyTensor) -> bool:
    return name.endswith(".bias") and not tensor.values().any()


def _through(step: Callable[[Values], Values], tensor: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    """It is not kept in memory, so each read works on all of it."""

    def read(start: int, stop: int) -> Values:
        return step(tensor.values()).reshape(-1)[start:stop]

    return LazyTensor(shape, tensor.dtype, read)


def _laid_out_wrongly(pair: Pair, names: list[str]) -> Iterator[tuple[Fault, dict[str, float]]]:
    for slip in _SLIPS:
        errors, undo = {}, {}
        for name in names:
            ours, theirs = pair.reference.tensors[name], pair.file.tensors[name]
            layout = slip.layout(name, ours, pair)
            if layout is PLAIN or theirs.shape != ours.shape[:: -1 if layout.transposed else 1]:
                continue
            wrongly, back = (layout.stored, layout.restored)[:: -1 if slip.backwards else 1]
            # Transposed blocks no longer share a scale, so a quantised reference counts as its values.
            dtype = "float32" if layout.transposed or layout.offset else ours.dtype
            guess = LazyTensor.of(np.ascontiguousarray(wrongly(ours.values())), dtype)
            if layout.offset and theirs.is_float:  # adding and taking off 1 each round
                fits = np.allclose(guess.values(), theirs.values(), 2**-22, 2**-22)
                result = Match(0.0, None if fits else "different values")
            else:
                result = match(guess, theirs)
            if result.problem is None:
                errors[name], undo[name] = result.error, _through(back, theirs, ours.shape)
        if errors:
            message = f"in {pair.names[1]}, {slip.problem} ({_named(list(errors))})"
            finding = _finding(pair, slip.kind, list(errors), message, slip.fix)
            yield Fault(finding, Change(tensors=undo), slip.undone), errors
            names = [name for name in names if name not in errors]


def _moved(pair: Pair, names: list[str]) -> Iterator[tuple[Fault, dict[str, float]]]:
    """Tensors that hold what the reference has under another name."""
    ours, theirs = pair.reference.tensors, pair.file.tensors

    @cache
    def glimpse(tensor: LazyTensor) -> LazyTensor:
        return LazyTensor.of(tensor.read(0, min(tensor.size, _GLIMPSE)).copy(), tensor.dtype)

    origins, errors = dict[str, str](), dict[str, float]()
    for name in names:
        others = [
            other for other in (*names, *ours) if other != name and ours[other].shape == theirs[name].shape
        ]
        for other in dict.fromkeys(others):
            near = match(glimpse(ours[other]), glimpse(theirs[name])).problem is None
            if near and (result := match(ours[other], theirs[name])).problem is None:
                origins[name], errors[name] = other, result.error
                break
    if not origins:
        return
    holders = {origin: name for name, origin in origins.items()}
    undo = {name: theirs[holders[name]] if name in holders else ours[name] for name in origins}
    first, file = next(iter(origins)), pair.names[1]
    message = f"in {file}, {first} holds the values of {origins[first]}"
    if origins.get(origins[first]) == first:
        message = f"{first} and {origins[first]} are swapped in {file}"
    elif (first, origins[first]) == (HEAD, EMBEDDING):
        message = f"{file} has no {HEAD} of its own, so llama.cpp uses the embedding, which is not the head"
    if more := len(origins.keys() - {first, origins[first]}):
        message += f", and {count(more, 'more tensor')} of it {'is' if more == 1 else 'are'} misplaced"
    fix = "Correct the converter's mapping of names, and convert the model again."
    finding = _finding(pair, "swapped-weights", list(origins), message, fix, holds=origins)
    back = {name: errors[holders[name]] if name in holders else 0.0 for name in origins}
    yield Fault(finding, Change(tensors=undo), "with each tensor in its place"), back


def _rows_reordered(pair: Pair, names: list[str]) -> Iterator[tuple[Fault, dict[str, float]]]:
    errors, undo = {}, {}
    for name in names:
        ours, theirs = pair.reference.tensors[name], pair.file.tensors[name]
        if ours.shape != theirs.shape or len(ours.shape) != 2 or ours.shape[0] > _MOST_ROWS:
            continue
        x, y = ours.values(), theirs.values()
        if not (np.isfinite(x).all() and np.isfinite(y).all()):
            continue
        # One row rules out a trained tensor, before all are held against all.
        first = LazyTensor.of(x[_nearest(x, y[:1])], ours.dtype), LazyTensor.of(y[:1], theirs.dtype)
        if match(*first).problem is None and (order := _row_order(x, y)) is not None:
            layout = Layout(order)
            result = match(LazyTensor.of(layout.stored(x), ours.dtype), theirs)
            if result.problem is None:
                errors[name], undo[name] = result.error, _through(layout.restored, theirs, ours.shape)
    if errors:
        message = f"{pair.names[1]} has the right rows in a different order in {_named(list(errors))}"
        fix = "Correct how the converter orders these rows, and convert the model again."
        if any(_rotary(name, pair.reference.tensors[name], pair) is not PLAIN for name in errors):
            fix += " For rope, attn_q is permuted by head_count and attn_k by head_count_kv."
        finding = _finding(pair, "permuted-weights", list(errors), message, fix)
        yield Fault(finding, Change(tensors=undo), "with the rows put back in order"), errors


def _row_order(ours: Values, theirs: Values) -> Values | None:
    """None unless it moves some rows, and uses each once."""
    order = _nearest(ours, theirs)
    return None if len(set(order)) < len(order) or order == sorted(order) else np.array(order)


def _nearest(ours: Values, theirs: Values) -> list[int]:
    """For each of their rows, the nearest of ours."""
    x, y = (side[:, :_GLIMPSE].astype(np.float64) for side in (ours, theirs))
    sizes = (x * x).sum(axis=1)
    blocks = np.array_split(y, 1 + len(y) // 256)
    return [row for rows in blocks for row in (sizes - 2 * rows @ x.T).argmin(axis=1).tolist()]


def _changed(pair: Pair, wrong: Mapping[str, Match]) -> Iterator[Fault]:
    ours, theirs = pair.reference.tensors, pair.file.tensors
    reference, file = pair.names
    by_kind = defaultdict(list)
    for name, result in wrong.items():
        reshaped = ours[name].shape != theirs[name].shape and result.error == float("inf")
        by_kind[
            "weight-shape" if reshaped else "parameter" if np.isfinite(result.error) else "non-finite"
        ].append(name)
    for kind, names in by_kind.items():
        first = wrong[names[0]]
        message = f"{names[0]} of {file} ({theirs[names[0]].dtype}) {first.problem}"
        if kind == "parameter":
            scaled = abs(first.factor - 1) > 0.7 * first.error and first.factor
            size = f"{first.factor:.3g} times as large" if scaled else f"off by {scientific(first.error)}"
            message += f" ({size})"
        if len(names) > 1:
            message += f"; so {'does' if len(names) == 2 else 'do'} {count(len(names) - 1, 'more tensor')}"
        fix = (
            f"Check that {file} was made from this revision of {reference}, with no adapter merged or "
            "left out, and that it downloaded whole. Then convert it again."
        )
        undo = None if kind == "weight-shape" else Change(tensors={name: ours[name] for name in names})
        yield Fault(_finding(pair, kind, names, message, fix), undo, f"with the values of {reference} put in")


def _lone(pair: Pair, lone: set[str]) -> Iterator[Fault]:
    ours, (reference, file) = pair.reference.tensors, pair.names
    if names := [name for name in ours if name in lone]:
        finding = _finding(pair, "missing-keys", names, f"{file} lacks {_named(names)}", _AGAIN)
        yield Fault(
            finding, Change(tensors={name: ours[name] for name in names}), f"with those of {reference}"
        )
    if names := [name for name in pair.file.tensors if name in lone]:
        message = f"{file} has {_named(names)}, which {reference} lacks"
        finding = _finding(pair, "unexpected-keys", names, message, f"Check that {file} is of this model.")
        runs = pair.twin is not None and all(name in pair.twin.links for name in names)
        yield Fault(finding, Change(tensors=dict.fromkeys(names)) if runs else None, "with them taken out")


def _named(names: list[str]) -> str:
    return listing(names, limit=2)


def _finding(pair: Pair, kind: str, names: list[str], message: str, fix: str, **evidence: Any) -> Finding:
    first, *others = dict.fromkeys(map(pair.place, names))
    finding = Finding(check="weights", kind=kind, where=first, message=message, fix=fix)
    return replace(
        finding, evidence={"tensors": names, **evidence, **({"also_at": others} if others else {})}
    )
