"""What a trace keeps of a model's weights and settings."""

from __future__ import annotations

import hashlib
import math

from stillsame.stored.model import Attribute, Value
from stillsame.stored.values import weight_value
from stillsame.trace.state import Census
from stillsame.trace.values import Array, Leaf, Tree

_LONGEST_TEXT = 80


def attributes_of(census: Census, *, whole: bool) -> list[Attribute]:
    attributes: list[Attribute] = []
    known: dict[int, dict[str, Value]] = {}  # tied weights are read once
    for slot in census.slots.values():
        if slot.role == "mode":
            continue
        if slot.identity is not None and slot.identity in known:
            attributes.append(Attribute(slot.module, slot.name, slot.role, "", None, known[slot.identity]))
        elif tree := slot.read(None):
            tensors = {
                path: weight_value(leaf, whole=whole)
                for path, leaf in tree.items()
                if isinstance(leaf, Array) and (leaf.data.ndim or slot.holds_tensors)
            }
            rest = {path: leaf for path, leaf in tree.items() if path not in tensors}
            attributes.append(
                Attribute(slot.module, slot.name, slot.role, _text(rest), _number(rest), tensors)
            )
            if slot.identity is not None and not rest:
                known[slot.identity] = tensors
    return attributes


def _text(tree: Tree) -> str:
    parts = [str(leaf) if _is_position(path) else f"{path}={leaf}" for path, leaf in tree.items()]
    text = ", ".join(parts)
    if len(text) <= _LONGEST_TEXT:
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    return f"{text[: _LONGEST_TEXT - 20]}... #{digest[:12]}"


def _is_position(path: str) -> bool:
    return not path.strip("[]0123456789")


def _number(tree: Tree) -> float | None:
    leaf: Leaf | None = tree.get("") if len(tree) == 1 else None
    if not isinstance(leaf, Array) or leaf.data.dtype.kind not in "iuf":
        return None
    number: float = leaf.data.item()
    return number if math.isfinite(number) else None
