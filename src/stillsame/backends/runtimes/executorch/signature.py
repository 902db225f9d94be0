"""What a .pte file says of a method's inputs, and the runtime does not: their names and fixed values.

ExecuTorch's own reader imports the whole exporter and runs flatc, so this reads the few fields directly.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# The places of fields in the tables of program.fbs, which only ever appends to them.
_PLANS = 1
_NAME, _CONTAINERS, _VALUES, _INPUTS, _DELEGATES = 0, 1, 2, 3, 7
_KIND, _VALUE = 0, 1
_NULL, _INT, _BOOL, _DOUBLE, _TENSOR, _STRING = range(1, 7)


@dataclass(frozen=True)
class Signature:
    names: list[str]
    fixed: dict[str, Any]
    """The numbers and flags, such as use_cache=False, for which it takes only the exported value."""
    backends: list[str]


class _Table:
    def __init__(self, content: bytes, pointer: int) -> None:
        from flatbuffers import Table, number_types

        self._content, self._types = content, number_types
        self._table = Table(content, Table(content, 0).Indirect(pointer))

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def number(self, field: int, kind: str) -> Any:
        flags = getattr(self._types, f"{kind}Flags")
        return self._table.GetSlot(4 + 2 * field, flags.py_type(0), flags)

    def text(self, field: int) -> str:
        return self._table.String(self._table.Pos + at).decode() if (at := self._offset(field)) else ""

    def table(self, field: int) -> _Table:
        return _Table(self._content, self._table.Pos + self._offset(field))

    def places(self, field: int) -> range:
        """Of the entries of a vector of tables or of 32-bit numbers."""
        if not (at := self._offset(field)):
            return range(0)
        return range(start := self._table.Vector(at), start + 4 * self._table.VectorLen(at), 4)

    def tables(self, field: int) -> list[_Table]:
        return [_Table(self._content, place) for place in self.places(field)]

    def integers(self, field: int) -> list[int]:
        return [self._table.Get(self._types.Int32Flags, place) for place in self.places(field)]


def read_signature(content: bytes, method: str) -> Signature:
    plan = next(plan for plan in _Table(content, 0).tables(_PLANS) if plan.text(_NAME) == method)
    values = [_Table(content, plan.places(_VALUES)[index]) for index in plan.integers(_INPUTS)]
    names = _names(plan.table(_CONTAINERS).text(0))
    if len(set(names)) != len(values):
        names = [f"input_{place}" for place in range(len(values))]
    fixed = {
        name: _constant(kind, value.table(_VALUE))
        for name, value in zip(names, values, strict=True)
        if (kind := value.number(_KIND, "Uint8")) in (_NULL, _INT, _BOOL, _DOUBLE, _STRING)
    }
    return Signature(names, fixed, list(dict.fromkeys(part.text(0) for part in plan.tables(_DELEGATES))))


def _constant(kind: int, value: _Table) -> Any:
    if kind in (_NULL, _STRING):
        return None if kind == _NULL else value.text(0)
    return value.number(0, {_INT: "Int64", _BOOL: "Bool", _DOUBLE: "Float64"}[kind])


def _names(encoded: str) -> list[str]:
    """From the tree of positional and keyword arguments, as torch writes it in JSON."""
    try:
        positional, keywords = json.loads(encoded)[1]["children_spec"]
    except (ValueError, LookupError):  # a method that only returns a constant has none
        return []
    return [*_leaves(positional, ["input"]), *_leaves(keywords, [])]


def _leaves(node: dict[str, Any], path: list[str]) -> Iterator[str]:
    if node["type"] is None:
        yield "_".join(path)
    children = node["children_spec"]
    keys = json.loads(node["context"]) if node["type"] == "builtins.dict" else range(len(children))
    for key, child in zip(keys, children, strict=True):
        yield from _leaves(child, [*path, str(key)])
