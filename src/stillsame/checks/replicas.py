"""`replicas`: the ranks that should hold one value of a parameter or buffer do."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from dataclasses import replace

from stillsame.backends.distributed import requests
from stillsame.backends.distributed.runner import DistributedRunner
from stillsame.backends.distributed.team import Held, named
from stillsame.checks.context import CheckContext
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.causes.values import both_values
from stillsame.comparison.result import Result
from stillsame.core.capabilities import state_of
from stillsame.core.pieces import Piece
from stillsame.core.state import AttributePair
from stillsame.core.values import Array
from stillsame.errors import NothingToCheck
from stillsame.report import Finding
from stillsame.wording import count, listing

_FIXES = {
    "parameter": "Start every rank from the same weights, and give each the same gradients and steps.",
    "buffer": "Broadcast it from one rank, or update it from values that are reduced over all.",
}

_Digest = tuple[bytes | None, bytes]
"""Of which piece it is, unless it is a plain tensor, and of its values."""


def run(context: CheckContext) -> Result:
    if not isinstance(runner := context.runner, DistributedRunner):
        raise NothingToCheck("the model is not distributed")
    digests, role = runner.team.each(_digests, runner.key), runner.roles[0]
    copies = {path: _copies(path, digests, runner) for path in digests[0] if path not in role.private}
    if not any(copies.values()):
        raise NothingToCheck("no two ranks hold the same piece of any parameter or buffer")
    drifted = {path: odd for path, groups in copies.items() if (odd := _odd_ones(groups))}
    result = Result("identical")
    if synced := [path for path in drifted if path in role.synced]:
        result.notes.append(
            f"The ranks differ in {listing(synced, limit=3)}, which DDP broadcasts before the next call."
        )
    for kind in _FIXES:
        attributes = state_of(runner).attributes
        if paths := [path for path in drifted if attributes[path].role == kind and path not in synced]:
            result.status = "differs"
            result.findings.append(_finding(runner, paths, drifted[paths[0]]))
    return result


def _digests(held: Held, key: object) -> dict[str, _Digest]:
    found = {}
    for path, attribute in requests.attributes(held, key).items():
        if attribute.role in _FIXES and isinstance(leaf := attribute.read(None).get(""), Array):
            spot = leaf.spot if isinstance(leaf, Piece) else None
            if spot is None or spot.weight is None:  # the terms of a sum are meant to differ
                piece = _hash(b"|".join(axis.tobytes() for axis in spot.indices)) if spot else None
                found[path] = piece, _hash(leaf.data.tobytes())
    return found


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _copies(
    path: str, digests: list[dict[str, _Digest]], runner: DistributedRunner
) -> list[dict[int, bytes]]:
    """The groups of ranks that hold the same piece, with what each has."""
    groups: dict[object, dict[int, bytes]] = defaultdict(dict)
    for rank, own in enumerate(digests):
        if path in own:
            piece, values = own[path]
            groups[piece or runner.roles[rank].copies][rank] = values
    return [group for group in groups.values() if len(group) > 1]


def _odd_ones(groups: list[dict[int, bytes]]) -> dict[int, int]:
    """Each rank outside its group's majority, with one inside it. In a tie the lowest rank counts."""
    odd = {}
    for group in groups:
        usual = Counter(group.values()).most_common(1)[0][0]
        sound = next(rank for rank, values in group.items() if values == usual)
        odd.update({rank: sound for rank, values in group.items() if values != usual})
    return odd


def _finding(runner: DistributedRunner, paths: list[str], odd: dict[int, int]) -> Finding:
    attribute, trees = state_of(runner).attributes[paths[0]], runner.held_at(paths[0])
    rank, sound = next(iter(odd.items()))
    pair = AttributePair(
        replace(attribute, read=lambda _: trees[sound]), replace(attribute, read=lambda _: trees[rank])
    )
    phrase, evidence = both_values(
        pair, SideLabels("replicas", "two-models", f"rank {sound}", f"rank {rank}")
    )
    more = f"; {count(len(paths) - 1, f'more {attribute.role}')} drifted too" if paths[1:] else ""
    return Finding(
        check="replicas",
        kind="replica-drift",
        where=attribute.path,
        message=f"{attribute.role} {attribute.name} on {named(sorted(odd))} "
        f"has parted from that on rank {sound}: "
        f"it {phrase}{more}",
        evidence={
            **evidence,
            "role": attribute.role,
            "ranks": sorted(odd),
            **({"also_at": paths[1:]} if more else {}),
        },
        fix=_FIXES[attribute.role],
    )
