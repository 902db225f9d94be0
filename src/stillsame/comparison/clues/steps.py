"""The operators that two sides run at one place: which differ, and in which arguments."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from stillsame.core.run import INPUT, Operand, Operator
from stillsame.wording import listing

_MOST_NAMED = 5
_MOST_ITEMS = 8
# More steps than this on one side alone are another way to write the layer.
_MOST_TO_MOVE = 2
# They copy, cast or make room, which any two ways to write one formula do differently.
_NO_ARITHMETIC = re.compile(
    r"_?to_copy|clone|copy_?|set_?|detach_?|alias|lift_fresh\w*|_unsafe_view|(new_)?empty\w*|Cast\w*|Convert"
    r"|convert_element_type|_local_scalar_dense|Shape(Of)?|Constant\w*|" + INPUT
)
# Libraries spell one argument differently.
_SPELLINGS = {
    "dim": "axis",
    "dims": "axis",
    "axes": "axis",
    "epsilon": "eps",
    "strides": "stride",
    "dilations": "dilation",
    "group": "groups",
    "kernel_shape": "kernel_size",
    "kernel": "kernel_size",
    "cube_coeff": "cubic_coeff_a",
}
# These say the same in every library that has them.
_PORTABLE = {
    *_SPELLINGS.values(),
    *("align_corners", "interpolation", "antialias", "ceil_mode", "count_include_pad", "negative_slope"),
    *("cubic_coeff_a", "coordinate_transformation_mode", "exclude_outside"),
}
# What an elementwise operator calls its second operand.
_SAID = dict.fromkeys(("other", "A", "B"), "the constant")
# Within one library, these follow from other arguments.
_IMPLIED = ("coordinate_transformation_mode", "exclude_outside")
_NO_BOUND = (("min", -math.inf), ("max", math.inf))
_RESIZING = re.compile(r"_?upsample_(?:bi|tri)?(nearest|linear|cubic)(_exact)?\dd(_aa)?")


class Argument(NamedTuple):
    """One that the two sides give different values."""

    name: str
    operators: tuple[Operator, Operator]
    values: tuple[Any, Any]

    def in_words(self) -> str:
        ours, theirs = map(_name, self.operators)
        other = f" (in {theirs})" if ours.lower() != theirs.lower() else ""
        is_flag = any(isinstance(value, bool) for value in self.values)  # a graph writes 0 and 1
        a, b = (_text(bool(value) if is_flag else value) for value in self.values)
        return f"{_SAID.get(self.name, self.name)} of {ours} is {a} in {{a}} and {b} in {{b}}{other}"


@dataclass(frozen=True)
class Steps:
    only: tuple[list[Operator], list[Operator]]
    """Those of each side that the other does not run."""
    arguments: list[Argument]
    repeated: Operator | None = None
    """One that both run, and that already applies the factor which only one side multiplies by."""
    rewritten: bool = False
    """Much else differs too, so an argument that differs may be harmless."""

    def __bool__(self) -> bool:
        return bool(self.arguments or any(self.only))

    def operators(self, side: int) -> list[Operator]:
        return [*(argument.operators[side] for argument in self.arguments), *self.only[side]]

    def in_words(self) -> str:
        if self.arguments:
            phrases = (argument.in_words() for argument in self.arguments)
            return listing(dict.fromkeys(phrases), limit=3) + ", among other changes" * self.rewritten
        a, b = (listing(dict.fromkeys(map(call_text, own)), limit=_MOST_NAMED) for own in self.only)
        if a and b:
            return f"{{a}} runs {a} where {{b}} runs {b}"
        again = f", a factor that both apply in {_name(self.repeated)} too" if self.repeated else ""
        return (f"only {{a}} runs {a}" if a else f"only {{b}} runs {b}") + again

    def advice(self) -> str | None:
        if self.rewritten:
            return None
        if self.arguments:
            name, operators, (value, _) = self.arguments[0]
            what = f"{_SAID.get(name, name)} of {_name(operators[1])}"
            if value is None:
                return f"Leave out {what} in {{b}}, as in {{a}}."
            return f"Set {what} to {_text(value)} in {{b}}, as in {{a}}."
        a, b = (list(dict.fromkeys(map(call_text, own))) for own in self.only)
        if (a and b) or len(a + b) > _MOST_TO_MOVE:
            return None
        if self.repeated:
            return f"Apply the factor once: take {listing(a + b)} out of {'{a}' if a else '{b}'}."
        if a:
            return f"Add {listing(a)} to {{b}}, or take it out of {{a}}."
        return f"Take {listing(b)} out of {{b}}, or add it to {{a}}."


def compared(
    a: Sequence[Operator], b: Sequence[Operator], *, one_library: bool, layer_type: str = ""
) -> Steps:
    """`layer_type`: of the module that the operators of the side with modules belong to."""
    a, b = (
        [op for op in side if not op.view and not _NO_ARITHMETIC.fullmatch(op.key.name)] for side in (a, b)
    )
    a, b = _once_a_call(a), _once_a_call(b)
    if not one_library:
        arguments = [*_portable_differences(a, b), *_other_conventions(a, b, layer_type)]
        alike = [call_text(op).lower() for op in a] == [call_text(op).lower() for op in b]
        return Steps(([], []) if alike else (a, b), arguments)
    everything = a
    a, b = _unmatched(a, b)
    shared = [op for op in everything if op not in a]
    arguments = []
    for ours in list(a):
        theirs = next((op for op in b if _form(op) == _form(ours)), None)
        if theirs is not None:
            x, y = _arguments(ours), _arguments(theirs)
            names = [name for name in {**x, **y} if not _same(x.get(name), y.get(name))]
            names = [name for name in names if name not in _IMPLIED or names == [name]]
            arguments += [Argument(name, (ours, theirs), (x.get(name), y.get(name))) for name in names]
            a.remove(ours)
            b.remove(theirs)
    extra = _factor(*a, *b) if len(a) + len(b) == 1 else None
    repeated = next((op for op in shared if extra and _same(_factor(op), extra)), None)
    changed = {_name(argument.operators[0]) for argument in arguments}
    return Steps((a, b), arguments, repeated, len(changed) > 1 or len(a + b) > _MOST_TO_MOVE)


def _form(operator: Operator) -> tuple[str, bool]:
    """A product with a number is not the same step as a product of two tensors."""
    return _name(operator), _SAID.keys().isdisjoint(_arguments(operator))


def _factor(operator: Operator) -> Any:
    return _arguments(operator).get("other" if _name(operator) == "mul" else "scale")


def call_text(operator: Operator) -> str:
    """As in mul(0.25) or softmax(axis=1)."""
    given = {
        name: value for name, value in _arguments(operator).items() if value or name in ("axis", "value")
    }
    texts = [_text(v) if name in _SAID else f"{name}={_text(v)}" for name, v in given.items()]
    return f"{_name(operator)}({', '.join(texts)})" if texts else _name(operator)


def _once_a_call(operators: list[Operator]) -> list[Operator]:
    """An operator is listed for each of its results, which share its arguments."""
    return list({id(op.arguments or op): op for op in operators}.values())


def _unmatched(a: list[Operator], b: list[Operator]) -> tuple[list[Operator], list[Operator]]:
    """A step that only moved is left out too."""
    x, y = ([call_text(op) for op in side] for side in (a, b))
    changed = [block for block in SequenceMatcher(None, x, y, False).get_opcodes() if block[0] != "equal"]
    ours = [i for _, start, stop, _, _ in changed for i in range(start, stop)]
    theirs = [i for _, _, _, start, stop in changed for i in range(start, stop)]
    for i in list(ours):
        if (j := next((j for j in theirs if y[j] == x[i]), None)) is not None:
            ours.remove(i)
            theirs.remove(j)
    return [a[i] for i in ours], [b[j] for j in theirs]


def _portable_differences(a: list[Operator], b: list[Operator]) -> Iterator[Argument]:
    """Operators of two libraries do not pair up, so an argument counts only if each side has it once."""
    for name in sorted(_PORTABLE):
        ours, theirs = ([op for op in side if name in _arguments(op)] for side in (a, b))
        if len(ours) == len(theirs) == 1:
            x, y = _arguments(ours[0])[name], _arguments(theirs[0])[name]
            # An axis means the same only in one layout.
            if not _same(x, y) and (name != "axis" or _shape(ours[0]) == _shape(theirs[0])):
                yield Argument(name, (ours[0], theirs[0]), (x, y))


def _other_conventions(a: list[Operator], b: list[Operator], layer_type: str) -> Iterator[Argument]:
    """torch runs its GRU as plain operators, so no argument shows when it applies the reset gate."""
    for graph, model in ((b, a), (a, b)) if layer_type == "GRU" else ():
        for node in (op for op in graph if model and op.key.name == "GRU"):
            if not node.arguments.get("linear_before_reset"):
                named = replace(model[0], key=node.key)
                if graph is b:
                    yield Argument("linear_before_reset", (named, node), (1, 0))
                else:
                    yield Argument("linear_before_reset", (node, named), (0, 1))


def _name(operator: Operator) -> str:
    name = operator.key.name.strip("_")
    if name.startswith("scaled_dot_product"):  # each kernel has a name of its own
        return "scaled_dot_product_attention"
    return name.removeprefix("native_")


def _shape(operator: Operator) -> tuple[int, ...]:
    return next((x.shape for x in operator.arguments.values() if isinstance(x, Operand)), ())


def _arguments(operator: Operator) -> dict[str, Any]:
    """The plain ones, each in one spelling."""
    plain = {}
    for name, value in operator.arguments.items():
        items = value if isinstance(value, list) else [value]
        if 0 < len(items) <= _MOST_ITEMS and all(isinstance(item, int | float | str) for item in items):
            name = _SPELLINGS.get(name, name)
            if name == "axis" and (rank := len(_shape(operator))):
                items = [item % rank if isinstance(item, int) else item for item in items]
            plain[name] = items[0] if len(set(items)) == 1 else items
    plain = {name: value for name, value in plain.items() if (name, value) not in _NO_BOUND}
    if _name(operator) == "scaled_dot_product_attention" and _shape(operator):
        plain.setdefault("scale", _shape(operator)[-1] ** -0.5)
    plain = _as_resizing(operator.key.name, plain)
    if operator.key.name == "LeakyRelu" and "alpha" in plain:
        plain["negative_slope"] = plain.pop("alpha")
    return plain


def _as_resizing(name: str, plain: dict[str, Any]) -> dict[str, Any]:
    """torch says by an operator's name what a graph says by its attributes."""
    if resizing := _RESIZING.fullmatch(name):
        how, is_exact, antialias = resizing[1], bool(resizing[2]), bool(resizing[3])
        places = "asymmetric" if how == "nearest" and not is_exact else "half_pixel"
        places = "align_corners" if plain.get("align_corners") else places
        plain = {"cubic_coeff_a": -0.5 if antialias else -0.75, **plain}
        plain |= {"antialias": antialias, "exclude_outside": antialias}
    elif places := plain.pop("coordinate_transformation_mode", ""):
        how, _, flavour = str(plain.pop("mode", "nearest")).removeprefix("bi").partition("_")
        plain = {"cubic_coeff_a": -0.75, "exclude_outside": False if name == "Resize" else None, **plain}
        plain["antialias"] = flavour == "pillow" or bool(plain.get("antialias"))
    else:
        return plain
    plain |= {"interpolation": how, "align_corners": places == "align_corners"}
    plain |= {} if how == "cubic" else {"cubic_coeff_a": None}
    if not plain["align_corners"]:
        plain["coordinate_transformation_mode"] = places.removeprefix("pytorch_")
    return {name: value for name, value in plain.items() if value is not None}


def _same(x: Any, y: Any) -> bool:
    """A file keeps its numbers in float32. An argument that is off may be left out."""
    if isinstance(x, float) and isinstance(y, float):
        return math.isclose(x, y, rel_tol=2e-7)
    return bool(x == y or not (x or y))


def _text(value: Any) -> str:
    return "not given" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
