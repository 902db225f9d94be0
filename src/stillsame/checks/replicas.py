"""`replicas`: the ranks that should hold one value of a parameter or buffer do."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from dataclasses import replace

from stillsame.backends.protocol import NotApplicable
from stillsame.backends.ranks import requests
from stillsame.backends.ranks.subject import Spread
from stillsame.backends.ranks.team import Held, named
from stillsame.causes.scene import Scene
from stillsame.causes.values import both_values
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial
from stillsame.report import Finding
from stillsame.trace.pieces import Piece
from stillsame.trace.state import SlotPair
from stillsame.trace.values import Array
from stillsame.wording import count, listing

_FIXES = {
    "parameter": "Start every rank from the same weights, and give each the same gradients and steps.",
    "buffer": "Broadcast it from one rank, or update it from values that are reduced over all.",
}

_Digest = tuple[bytes | None, bytes]
"""Of which piece it is, unless it is a plain tensor, and of its values."""


def run(trial: Trial) -> Result:
    if not isinstance(subject := trial.subject, Spread):
        raise NotApplicable("the model is not distributed")
    digests, role = subject.team.each(_digests, subject.key), subject.roles[0]
    copies = {path: _copies(path, digests, subject) for path in digests[0] if path not in role.private}
    if not any(copies.values()):
        raise NotApplicable("no two ranks hold the same piece of any parameter or buffer")
    drifted = {path: odd for path, groups in copies.items() if (odd := _odd_ones(groups))}
    result = Result("identical")
    if synced := [path for path in drifted if path in role.synced]:
        result.notes.append(
            f"The ranks differ in {listing(synced, limit=3)}, which DDP broadcasts before the next call."
        )
    for kind in _FIXES:
        slots = subject.census().slots
        if paths := [path for path in drifted if slots[path].role == kind and path not in synced]:
            result.status = "differs"
            result.findings.append(_finding(subject, paths, drifted[paths[0]]))
    return result


def _digests(held: Held, key: object) -> dict[str, _Digest]:
    found = {}
    for path, slot in requests.slots(held, key).items():
        if slot.role in _FIXES and isinstance(leaf := slot.read(None).get(""), Array):
            spot = leaf.spot if isinstance(leaf, Piece) else None
            if spot is None or spot.weight is None:  # the terms of a sum are meant to differ
                piece = _hash(b"|".join(axis.tobytes() for axis in spot.indices)) if spot else None
                found[path] = piece, _hash(leaf.data.tobytes())
    return found


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _copies(path: str, digests: list[dict[str, _Digest]], subject: Spread) -> list[dict[int, bytes]]:
    """The groups of ranks that hold the same piece, with what each has."""
    groups: dict[object, dict[int, bytes]] = defaultdict(dict)
    for rank, own in enumerate(digests):
        if path in own:
            piece, values = own[path]
            groups[piece or subject.roles[rank].copies][rank] = values
    return [group for group in groups.values() if len(group) > 1]


def _odd_ones(groups: list[dict[int, bytes]]) -> dict[int, int]:
    """Each rank outside its group's majority, with one inside it. In a tie the lowest rank counts."""
    odd = {}
    for group in groups:
        usual = Counter(group.values()).most_common(1)[0][0]
        sound = next(rank for rank, values in group.items() if values == usual)
        odd.update({rank: sound for rank, values in group.items() if values != usual})
    return odd


def _finding(subject: Spread, paths: list[str], odd: dict[int, int]) -> Finding:
    slot, trees = subject.census().slots[paths[0]], subject.held_at(paths[0])
    rank, sound = next(iter(odd.items()))
    pair = SlotPair(replace(slot, read=lambda _: trees[sound]), replace(slot, read=lambda _: trees[rank]))
    phrase, evidence = both_values(pair, Scene("replicas", "two-models", f"rank {sound}", f"rank {rank}"))
    more = f"; {count(len(paths) - 1, f'more {slot.role}')} drifted too" if paths[1:] else ""
    return Finding(
        check="replicas",
        kind="replica-drift",
        where=slot.path,
        message=f"{slot.role} {slot.name} on {named(sorted(odd))} has parted from that on rank {sound}: "
        f"it {phrase}{more}",
        evidence={
            **evidence,
            "role": slot.role,
            "ranks": sorted(odd),
            **({"also_at": paths[1:]} if more else {}),
        },
        fix=_FIXES[slot.role],
    )
