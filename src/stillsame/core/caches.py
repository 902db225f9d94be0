"""Tells a model's cache from its answers. It goes by paths, which are all that a trace keeps of an object."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from stillsame.portable.nested import within

# A container under one of the names in common use. A lone tensor of such a name is an answer.
_NAMED = re.compile(
    r"(?:^|(?<=\.))(?:(?:\w+_)?cache|cache_params|past_key_values?|past|presents?|mems)(?=[.\[])"
)
# An object that holds keys and values for each layer, under whatever name or position.
_BY_LAYER = re.compile(r"(?:^|\.)layers\[\d+\]\.(?:keys|values)$")
# Exporters give each tensor a name of its own, such as present.0.key.
_FLATTENED = re.compile(r"(?:present|past_key_values)[._](?:\w+_)?\d+")


@lru_cache(maxsize=4096)
def _cache_around(path: str) -> str | None:
    holder = named.end() if (named := _NAMED.search(path)) else None
    if holder is None and (by_layer := _BY_LAYER.search(path)):
        holder = by_layer.start()
    return path if _FLATTENED.search(path) else None if holder is None else path[:holder]


def cache_paths(*sides: Collection[str]) -> set[str]:
    """Those that lie in a cache. One side's object shows that the other's plain tuple is a cache too."""
    paths = [path for side in sides for path in side]
    caches = {cache for path in paths if (cache := _cache_around(path)) is not None}
    return {path for path in paths if any(within(path, cache) for cache in caches)}


def is_cache_name(path: str) -> bool:
    """An object of this name would be a cache."""
    return _cache_around(f"{path}.") is not None


def paired_across_layouts(
    a: Mapping[str, tuple[int, ...]], b: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, str], set[str]]:
    """For two caches in different layouts: the tensors that pair up, and all the paths in either cache.

    Takes each side's shapes by path. Both are empty unless each side has a cache, and their paths differ.
    """
    cached = cache_paths(a, b) if a.keys() != b.keys() else set()
    ours, theirs = ([path for path in side if path in cached] for side in (a, b))
    if not (ours and theirs) or set(ours) == set(theirs):
        return {}, set()
    # Lone numbers and flags are the cache's bookkeeping.
    pairs = {path: path for path in ours if a[path] and a[path] == b.get(path)}
    x, y = (_by_role(path for path in side if path not in pairs) for side in (ours, theirs))
    pairs.update({x[role]: y[role] for role in x if role in y and a[x[role]] and a[x[role]] == b[y[role]]})
    return pairs, cached


def _by_role(paths: Iterable[str]) -> dict[object, str]:
    """Only where one path alone has that role: a wrong guess would raise a false alarm."""
    found: dict[object, list[str]] = {}
    for path in paths:
        found.setdefault(_role(path), []).append(path)
    return {role: alike[0] for role, alike in found.items() if len(alike) == 1}


def _role(path: str) -> object:
    """The layer, and what is kept of it."""
    # A tuple for each layer holds keys and values, then those of the cross-attention.
    if legacy := re.search(r"(?:\w|\])\[(\d+)\]\[([0-3])\]$", path):
        return legacy[1], int(legacy[2]) > 1, ("key", "value")[int(legacy[2]) % 2]
    words = re.findall("[a-z]+", path.replace("past_key_values", ""))
    kept = [word.removesuffix("s") for word in words if word.removesuffix("s") in ("key", "value")]
    layer = re.findall(r"\d+", path)[-1:]
    what = kept[-1] if kept else re.findall(r"[A-Za-z_]+|$", path)[-2:][0]
    return "".join(layer), bool({"cross", "encoder"} & set(words)), what
