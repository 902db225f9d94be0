"""What a trace keeps of a model's weights and settings."""

from __future__ import annotations

import hashlib
import math

from stillsame.core.state import ModelState
from stillsame.core.values import Array, Leaf, Tree
from stillsame.traces.model import StoredAttribute, Value
from stillsame.traces.values import weight_value

_LONGEST_TEXT = 80


def attributes_of(model_state: ModelState, *, whole: bool) -> list[StoredAttribute]:
    attributes: list[StoredAttribute] = []
    known: dict[int, dict[str, Value]] = {}  # tied weights are read once
    for attribute in model_state.attributes.values():
        if attribute.role == "mode":
            continue
        if attribute.identity is not None and attribute.identity in known:
            attributes.append(
                StoredAttribute(
                    attribute.module, attribute.name, attribute.role, "", None, known[attribute.identity]
                )
            )
        elif tree := attribute.read(None):
            tensors = {
                path: weight_value(leaf, whole=whole)
                for path, leaf in tree.items()
                if isinstance(leaf, Array) and (leaf.data.ndim or attribute.holds_tensors)
            }
            rest = {path: leaf for path, leaf in tree.items() if path not in tensors}
            attributes.append(
                StoredAttribute(
                    attribute.module, attribute.name, attribute.role, _text(rest), _number(rest), tensors
                )
            )
            if attribute.identity is not None and not rest:
                known[attribute.identity] = tensors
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
