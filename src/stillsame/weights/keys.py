"""Pairs the keys of two checkpoints by name, through the prefixes that wrappers add."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from stillsame.wording import listing

# torch's own wrappers may be put around any layer, so these turn up anywhere in a key.
_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


@dataclass(frozen=True)
class Pairing:
    pairs: dict[str, str]
    """From keys of `a` to keys of `b`."""
    notes: list[str]


def paired_keys(a: Collection[str], b: Collection[str]) -> Pairing:
    pairs = {key: key for key in a if key in b}
    ours, theirs = (_unwrapped(key for key in side if key not in pairs) for side in (a, b))
    # Any other prefix, such as a trainer's `model.`, is on all the keys that the two share.
    prefixes = ("", "") if pairs or ours.keys() & theirs.keys() else _outer_prefixes(ours, theirs)
    for name, key in ours.items():
        other = prefixes[1] + name.removeprefix(prefixes[0])
        if name.startswith(prefixes[0]) and other in theirs:
            pairs[key] = theirs[other]
    notes = []
    for side, prefix, keys in zip("ab", prefixes, (pairs, {y: x for x, y in pairs.items()}), strict=True):
        extra = (Counter(key.split(".")) - Counter(other.split(".")) for key, other in keys.items())
        found = dict.fromkeys(f"{part}." for parts in extra for part in parts if part in _WRAPPERS)
        if names := [repr(name) for name in (*found, prefix) if name]:
            notes.append(
                f"The keys of {side} have {listing(names)} in them, as a wrapper adds. That was ignored, "
                "but load_state_dict needs equal keys."
            )
    return Pairing(pairs, notes)


def _unwrapped(keys: Iterable[str]) -> dict[str, str]:
    """The keys by their names without wrappers, but for those that this would confuse."""
    names = {}
    for key in keys:
        *modules, last = key.split(".")
        names[key] = ".".join([*(part for part in modules if part not in _WRAPPERS), last])
    counts = Counter(names.values())
    return {name: key for key, name in names.items() if counts[name] == 1}


def _outer_prefixes(a: Collection[str], b: Collection[str]) -> tuple[str, str]:
    votes: Counter[tuple[str, str]] = Counter()
    for side, (longer, shorter) in enumerate(((a, b), (b, a))):
        for key in longer:
            for dot in re.finditer(r"\.", key):
                if key[dot.end() :] in shorter:
                    votes[("", key[: dot.end()]) if side else (key[: dot.end()], "")] += 1
    best, count = next(iter(votes.most_common(1)), (("", ""), 0))
    return best if 2 * count > min(len(a), len(b)) else ("", "")


def in_layer_order(keys: Iterable[str]) -> list[str]:
    """Files sort their keys as text, which puts layer 10 before layer 2."""
    return sorted(keys, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(12), key))


def patterns(keys: Iterable[str]) -> list[str]:
    """With keys that differ only in their layer's number as one glob, which `accept` takes too."""
    groups: dict[str, list[str]] = {}
    for key in keys:
        groups.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", key), []).append(key)
    return [pattern if len(group) > 1 else group[0] for pattern, group in groups.items()]
