"""The terminal view of a summary."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from stillsame.report.summary import Layer, Summary, TensorForm
from stillsame.wording import count, listing, printable

_MOST_ROWS = 60
_MOST_INPUTS = 6
_HEADINGS = ("Layer", "Output", "Parameters", "Memory", "")
_RIGHT_ALIGNED = ("Parameters", "Memory")


@dataclass(frozen=True)
class _Node:
    """A layer, standing for a run of identical neighbours."""

    layer: Layer
    labels: list[str]
    children: list[_Node]

    @property
    def levels(self) -> int:
        return max((1 + child.levels for child in self.children), default=0)

    def rows(self, depth: int) -> int:
        return 1 + sum(child.rows(depth - 1) for child in self.children if depth)

    def signature(self) -> object:
        inner = [(child.labels, child.signature()) for child in self.children]
        return replace(self.layer, name="", parent=None), inner


@dataclass(frozen=True)
class _Usual:
    """What the totals say once, so that rows mention only what departs from it."""

    dtype: str | None
    device: str | None
    mode: str | None
    all_frozen: bool
    complete: bool


class Parts(NamedTuple):
    """A summary in words, for any view to lay out."""

    rows: list[list[str]]
    totals: list[tuple[str, str]]
    remarks: list[tuple[str, str]]
    headings: tuple[str, ...] = _HEADINGS
    right_aligned: tuple[str, ...] = _RIGHT_ALIGNED


def parts(summary: Summary) -> Parts:
    roots = _tree(summary.layers)
    levels = max((root.levels for root in roots), default=0)
    depth = _fitting_depth(roots, levels) if summary.depth is None else summary.depth
    usual = _usual(summary)
    remarks = [("flag", f"{flag.message} [{flag.kind}]") for flag in summary.flags]
    remarks += [("note", note) for note in summary.notes]
    if depth < levels:
        shown = f"The tree shows {depth} of {levels} levels. Use --depth, or depth= in Python, for more."
        remarks.append(("note", shown))
    rows = [row for root in roots for row in _rows(root, usual, depth)]
    return Parts(rows, list(_totals(summary, usual)), remarks)


def render(summary: Summary) -> Text:
    """The tree first, so that the totals and flags are what stays on the screen."""
    rows, totals, remarks, *_ = parts(summary)
    lines = [*_table(rows), Text()] if rows else []
    lines += [_labelled(f"{label:<12}", text) for label, text in totals]
    lines += [Text()] if remarks else []
    lines += [
        _labelled(f"{word}: ", text, "bold yellow" if word == "flag" else "bold") for word, text in remarks
    ]
    return Text("\n").join(lines)


def _labelled(label: str, text: str, style: str = "bold") -> Text:
    return Text.assemble((label, style), printable(text))


def _tree(layers: list[Layer]) -> list[_Node]:
    inside: dict[str | None, list[Layer]] = {}
    for layer in layers:
        inside.setdefault(layer.parent, []).append(layer)

    def folded(parent: str | None) -> list[_Node]:
        nodes: list[_Node] = []
        for layer in inside.get(parent, []):
            label = layer.name.removeprefix(parent or "").removeprefix(".")
            node = _Node(layer, [label], folded(layer.name))
            # Only numbered layers fold: `query`, `key` and `value` are worth their names.
            if (
                nodes
                and _same_series(nodes[-1].labels[0], label)
                and nodes[-1].signature() == node.signature()
            ):
                nodes[-1].labels.append(label)
            else:
                nodes.append(node)
        return nodes

    return folded(None)


def _same_series(a: str, b: str) -> bool:
    stem_a, stem_b = ("".join(itertools.filterfalse(str.isdigit, label)) for label in (a, b))
    return stem_a == stem_b


def _fitting_depth(roots: list[_Node], levels: int) -> int:
    fitting = (d for d in range(levels, 0, -1) if sum(root.rows(d) for root in roots) <= _MOST_ROWS)
    return next(fitting, 1)


def _usual(summary: Summary) -> _Usual:
    def commonest(values: Iterable[str | None]) -> str | None:
        return next(
            (value for value, _ in Counter(values).most_common() if value not in (None, "mixed")), None
        )

    return _Usual(
        commonest(layer.dtype for layer in summary.layers),
        commonest(layer.device for layer in summary.layers),
        summary.layers[0].mode if summary.layers else None,
        all_frozen=not summary.trainable,
        complete=summary.complete,
    )


def _rows(node: _Node, usual: _Usual, depth: int, guide: str = "", indent: str = "") -> Iterator[list[str]]:
    layer, copies = node.layer, len(node.labels)
    label = node.labels[0] if copies == 1 else f"{node.labels[0]}..{node.labels[-1]}"
    kind = layer.type if copies == 1 else f"{copies} x {layer.type or 'layer'}"
    yield [
        guide + (f"{label} ({kind})" if label and kind else label or kind or "(all)"),
        _outputs(layer.outputs, usual.dtype),
        f"{layer.parameters:,}" if layer.parameters else "",
        _size(layer.bytes) if layer.bytes else "",
        ", ".join(_remarks(node, usual)),
    ]
    for child in node.children if depth else ():
        branch, stem = ("└─ ", "   ") if child is node.children[-1] else ("├─ ", "│  ")
        yield from _rows(child, usual, depth - 1, indent + branch, indent + stem)


def _outputs(outputs: list[TensorForm], usual_dtype: str | None) -> str:
    if not outputs:
        return ""
    first, more = outputs[0], len(outputs) - 1
    dtype = "" if first.dtype == usual_dtype else f" {first.dtype}"
    return f"{_shape(first)}{dtype}" + (f" +{count(more, 'tensor')}" if more else "")


def _shape(form: TensorForm) -> str:
    if not form.shape:
        return "scalar"
    return "[" + ", ".join("ragged" if size is None else str(size) for size in form.shape) + "]"


def _remarks(node: _Node, usual: _Usual) -> Iterator[str]:
    layer = node.layer
    if len(node.labels) > 1 and layer.bytes:
        yield "sizes of one"
    if not layer.registered:
        yield "not registered"
    if layer.tied_to:
        yield "tied"
    if layer.frozen and not usual.all_frozen:
        yield "partly frozen" if layer.trainable else "frozen"
    if layer.lazy:
        yield "lazy"
    if layer.dtype not in (None, usual.dtype):
        yield "mixed dtypes" if layer.dtype == "mixed" else str(layer.dtype)
    if layer.device not in (None, usual.device):
        yield "mixed devices" if layer.device == "mixed" else f"on {layer.device}"
    if layer.mode != usual.mode:
        yield f"{layer.mode} mode"
    if layer.calls and layer.calls > 1:
        yield f"{layer.calls} calls"
    elif _never_called(node):
        yield "not called" if usual.complete else "not reached"


def _never_called(node: _Node) -> bool:
    """A list of layers is never called itself, which is not worth a remark."""
    return node.layer.calls == 0 and all(map(_never_called, node.children))


def _table(rows: list[list[str]]) -> Iterator[Text]:
    # Names come from models, so nothing here is read as markup or as a control code.
    cells = [list(_HEADINGS), *([printable(cell) for cell in row] for row in rows)]
    used = [column for column in range(len(_HEADINGS)) if any(row[column] for row in rows)]
    widths = {column: max(cell_len(row[column]) for row in cells) for column in used}
    for number, row in enumerate(cells):
        padded = []
        for column, width in widths.items():
            gap = " " * (width - cell_len(row[column]))
            padded.append(gap + row[column] if _HEADINGS[column] in _RIGHT_ALIGNED else row[column] + gap)
        yield Text.assemble(("  ".join(padded).rstrip(), "" if number else "bold"))


def _totals(summary: Summary, usual: _Usual) -> Iterator[tuple[str, str]]:
    parameters = f"{summary.parameters:,}"
    if summary.trainable and summary.frozen:
        parameters += f": {summary.trainable:,} trainable, {summary.frozen:,} frozen"
    elif summary.parameters and not summary.weights_only:
        parameters += ", all trainable" if summary.trainable else ", all frozen"
    yield "Parameters", parameters
    ties = [f"{layer.name or 'the model'} uses {path}" for layer in summary.layers for path in layer.tied_to]
    if ties:
        yield "Tied", f"{listing(ties, limit=2)}; counted once"
    memory = summary.memory
    sizes = {"parameters": memory.parameters, "buffers": memory.buffers, "layer outputs": memory.outputs}
    if held := [f"{_size(size)} of {what}" for what, size in sizes.items() if size]:
        yield "Memory", ", ".join(held)
    if summary.weights_only:
        yield "Checkpoint", ", ".join(filter(None, [usual.dtype, "weights with no code"]))
        return
    if usual.mode:
        state = [usual.dtype, usual.device and f"on {usual.device}", f"{usual.mode} mode"]
        yield "Model", ", ".join(filter(None, [count(len(summary.layers), "module"), *state]))
    if summary.inputs:
        forms = (f"{form.name} {_shape(form)} {form.dtype}" for form in summary.inputs)
        yield "Inputs", listing(forms, limit=_MOST_INPUTS)
    how = {
        "not-run": "unknown: the model was not run. Give inputs to see them",
        "inferred": "inferred, with no arithmetic on the weights",
        "real-run": "from a real run",
    }
    yield "Shapes", how[summary.shapes] + ("" if summary.complete else ", up to where the model stopped")


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"
