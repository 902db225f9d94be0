"""Finds the renamed or fused tensors that break the pattern of the others, as a converter's bug does."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from stillsame.core.tensors import LazyTensor
from stillsame.weights.fusions import Fusion
from stillsame.weights.keys import in_layer_order
from stillsame.weights.matching import Pair
from stillsame.weights.relations import relation
from stillsame.wording import listing

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

_MOST_NUMBERS = 4


class Outlier(NamedTuple):
    key: str
    """The new name, or that of the fused tensor."""
    message: str


class _Move(NamedTuple):
    source: str
    target: str
    tensor: LazyTensor


def among_renamed(pairs: Iterable[Pair]) -> list[Outlier]:
    moves = _telling(_Move(pair.key, pair.key_b, pair.a) for pair in pairs)
    wrong = {move.target: (move, due) for move, due in (*_crossed_layers(moves), *_crossed_names(moves))}
    return [
        Outlier(
            move.target,
            f"b's {move.target} has the values of a's {move.source}, "
            f"but the other renamed keys suggest {due.source}",
        )
        for move, due in wrong.values()
    ]


def among_fused(fusions: Mapping[str, Fusion], whole: str, split: str) -> list[Outlier]:
    """`whole` and `split` name the sides."""
    moves = _telling(_Move(part, key, x) for key, f in fusions.items() for part, x in f.tensors.items())
    words = {
        move.target: f"holds {split}'s {move.source}, but the order of the layers suggests {due.source}"
        for move, due in _crossed_layers(moves)
    }
    for key, usual in _other_orders(fusions):
        words.setdefault(
            key,
            f"is {split}'s {listing(fusions[key].parts, 4)}, in that order, "
            f"but {usual} is {listing(fusions[usual].parts, 4)}",
        )
    # Constant parts look the same however they are joined.
    plain = [key for key, f in fusions.items() if not any(x.is_constant() for x in f.tensors.values())]
    for keys in _grouped(plain, lambda key: (_template(key), fusions[key].whole.shape)).values():
        usual = _typical(keys, lambda key: fusions[key].how)
        for key in keys:
            if fusions[key].how != fusions[usual].how:
                words.setdefault(
                    key, f"has its parts {fusions[key].how}, but {usual} has them {fusions[usual].how}"
                )
    return [Outlier(key, f"{whole}'s {key} {words[key]}") for key in in_layer_order(words)]


def _telling(moves: Iterable[_Move]) -> list[_Move]:
    """Zeros are matched with any other zeros, so where they went says nothing."""
    return [move for move in moves if not move.tensor.is_constant()]


def _crossed_layers(moves: list[_Move]) -> Iterator[tuple[_Move, _Move]]:
    """Each with the move whose source was due. Layers may be numbered anew, but keep their order."""
    for group in _grouped(moves, lambda move: (_template(move.source), _template(move.target))).values():
        group.sort(key=lambda move: _numbers(move.source))
        # The numbers may change places in the name, as in layers.3.norm1 and norm1.3.
        length = len(_numbers(group[0].target))
        orders = itertools.permutations(range(length)) if length <= _MOST_NUMBERS else [tuple(range(length))]
        crossed = min((_out_of_order(group, order) for order in orders), key=len)
        yield from ((move, due) for move, due in crossed if _differ(move.tensor, due.tensor))


def _out_of_order(group: list[_Move], order: tuple[int, ...]) -> list[tuple[_Move, _Move]]:
    by_target = sorted(group, key=lambda move: [_numbers(move.target)[place] for place in order])
    return [(move, due) for move, due in zip(by_target, group, strict=True) if move.target != due.target]


def _crossed_names(moves: list[_Move]) -> Iterator[tuple[_Move, _Move]]:
    """Two tensors of one layer that each got the name which the other gets in most layers."""
    usual = {
        source: _template(_typical(group, lambda move: _template(move.target)).target)
        for source, group in _grouped(moves, lambda move: _template(move.source)).items()
    }
    unusual = [move for move in moves if _template(move.target) != usual[_template(move.source)]]
    for layer in _grouped(unusual, lambda move: _numbers(move.source)).values():
        meant_for = {usual[_template(move.source)]: move for move in layer}
        for move in layer:
            if (due := meant_for.get(_template(move.target))) and _differ(move.tensor, due.tensor):
                yield move, due


def _other_orders(fusions: Mapping[str, Fusion]) -> Iterator[tuple[str, str]]:
    """Each with a key that has the usual order. A layer's weight and bias must have one order too."""
    roles = {key: _roles(fusion.parts) for key, fusion in fusions.items()}
    for keys in _grouped(fusions, lambda key: (_layer_template(key), frozenset(roles[key]))).values():
        sure = [key for key in keys if sum(x.is_constant() for x in fusions[key].tensors.values()) < 2]
        # If as many have one order as another, a weight's counts before a bias's.
        usual = _typical(sorted(sure or keys, key=lambda key: -fusions[key].whole.size), roles.__getitem__)
        for key in keys:
            held = dict(zip(roles[key], fusions[key].tensors.values(), strict=True))
            places = zip(roles[key], roles[usual], strict=True)
            if sure and any(own != due and _differ(held[own], held[due]) for own, due in places):
                yield key, usual


def _roles(parts: list[str]) -> tuple[tuple[str, int], ...]:
    """What each part is in its layer: its name, and its rank among those of that name, as experts have."""
    groups = _grouped(in_layer_order(parts), _layer_template)
    roles = {part: (name, rank) for name, group in groups.items() for rank, part in enumerate(group)}
    return tuple(roles[part] for part in parts)


def _differ(a: LazyTensor, b: LazyTensor) -> bool:
    """Equal tensors are matched in any order."""
    found = relation(a, b)
    return found is None or not found.in_place


def _template(key: str) -> str:
    return re.sub(r"\d+", "0", key)


def _layer_template(key: str) -> str:
    return _template(re.sub(r"(weight|kernel|bias)$", "", key))


def _numbers(key: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", key)))


def _grouped(items: Iterable[T], by: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return groups


def _typical(items: list[T], by: Callable[[T], Hashable]) -> T:
    """The first of the most common sort."""
    counts = Counter(map(by, items))
    return max(items, key=lambda item: counts[by(item)])
