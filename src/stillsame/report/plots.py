"""The pictures of the HTML report, as SVG that takes its colours from the page's style sheet."""

from __future__ import annotations

import base64
import math
import re
import struct
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import escape
from numpy.typing import NDArray

from stillsame.report.exhibit import LayerGap, Sample
from stillsame.wording import count, printable, scientific

_WIDTH, _HEIGHT = 960, 330
_EQUAL, _LARGEST = 1e-17, 10.0
_GAP_TICKS = {_EQUAL: "equal", 1e-12: "1e-12", 1e-9: "1e-9", 1e-6: "1e-6", 1e-3: "1e-3", 1.0: "1"}
_MOST_MARKERS = 200
_MOST_CELLS = (96, 192)
_MOST_KINDS, _LONGEST_NAME, _ROW = 60, 52, 22
# From dark blue to yellow, ever brighter, so that it can be read without telling red from green.
_COLOURS = np.array([(0, 34, 78), (66, 78, 108), (125, 124, 120), (188, 174, 108), (254, 232, 56)])


@dataclass(frozen=True)
class _Scale:
    """Maps values from `low` to `high` on to pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def whole_numbers(self, most: int) -> dict[float, str]:
        """Ticks at round numbers, by pixel."""
        least = max((self.high - self.low) / most, 1)
        power = 10 ** math.floor(math.log10(least))
        step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least)
        first = math.ceil(self.low / step) * step
        return {self(number): f"{number:,}" for number in range(first, math.floor(self.high) + 1, step)}


def gaps_by_layer(layers: list[LayerGap], fault: int | None) -> str:
    """Every layer has a gap. `fault` is the position of the first that differs."""
    x = _Scale(0.5, len(layers) + 0.5, 80, _WIDTH - 20)
    y = _Scale(math.log10(_EQUAL) - 0.5, math.log10(_LARGEST) + 0.5, _HEIGHT - 50, 35)

    def height(gap: float | None) -> float:
        size = _EQUAL if gap is None else _LARGEST if math.isnan(gap) else min(max(gap, _EQUAL), _LARGEST)
        return y(math.log10(size))

    points = [(x(number), height(layer.gap)) for number, layer in enumerate(layers, 1)]
    parts, legend = [], []
    if any(layer.rounding is not None for layer in layers):
        steps = "".join(f"V{height(layer.rounding)}H{x(n + 0.5)}" for n, layer in enumerate(layers, 1))
        parts.append(_path("band", f"M{x.start},{height(None)}{steps}V{height(None)}Z"))
        legend.append((_path("band", "M0,-6h28v12h-28Z"), "the model's own rounding"))
    parts.append(_path("curve", "M" + "L".join(f"{across},{up}" for across, up in points)))
    if len(layers) <= _MOST_MARKERS:
        parts.append(_path("dots", "".join(f"M{across},{up}h0" for across, up in points)))
    legend.append((_path("curve", "M0,0h28") + _path("dots", "M14,0h0"), "gap between the two"))
    if fault is not None:
        parts += [_path("guide", f"M{points[fault][0]},{y.start}V{y.end}"), _diamond(*points[fault])]
        legend.append((_diamond(14, 0), "first divergence"))
    for place, (symbol, label) in enumerate(legend):
        text = _text(36, 0, label, "start")
        parts.append(f'<g transform="translate({x.start + 15 + 260 * place},15)">{symbol}{text}</g>')
    return _svg(
        *parts,
        _x_axis(x, y.start, "layer calls, in the order they ran"),
        _y_axis(y, x.start, {height(gap): label for gap, label in _GAP_TICKS.items()}, "relative gap"),
    )


def error_map(sample: Sample) -> str:
    with np.errstate(all="ignore"):
        a, b = (np.atleast_2d(x).astype(np.result_type(x, np.float64)) for x in (sample.a, sample.b))
        error = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b)).reshape(-1, a.shape[-1])
    finite = np.isfinite(error)
    largest = float(error[finite].max(initial=0))
    shades = np.where(finite, error, 0) / (largest or 1) + ~finite
    rows, columns = shades.shape
    for axis, most in enumerate(_MOST_CELLS):  # by the largest, so that one bad element still shows
        length = shades.shape[axis]
        shades = np.maximum.reduceat(
            shades, np.linspace(0, length, min(length, most), False, dtype=int), axis
        )
    x, y = _Scale(-0.5, columns - 0.5, 80, _WIDTH - 140), _Scale(-0.5, rows - 0.5, 10, _HEIGHT - 50)
    bar = _Scale(0, 1, y.end, y.start)
    sizes = {bar(part): scientific(part * largest) for part in ((0, 0.25, 0.5, 0.75, 1) if largest else (0,))}
    if not finite.all():
        sizes[bar(1)] = f"{scientific(largest)}+" if largest else "not finite"
    return _svg(
        _image(shades, x.start, x.end, y),
        _image(np.linspace(1, 0, 256)[:, None], x.end + 20, x.end + 34, y),
        _x_axis(x, y.end, "last axis"),
        _y_axis(y, x.start, y.whole_numbers(8), "other axes, flattened"),
        _y_axis(bar, x.end + 34, sizes, "absolute error", on_the_right=True),
    )


def gaps_by_tensor(gaps: dict[str, float]) -> str:
    """A row for each kind of tensor, and a column for each numbered layer. Some gap is above zero."""
    rows: dict[str, dict[int, tuple[float, str]]] = {}
    for key, gap in gaps.items():
        number = re.search(r"(?<![^.])\d{1,4}(?![^.])", key)
        name = re.sub(r"(?<![^.])\d+(?![^.])", "*", key)
        cells, layer = rows.setdefault(name, {}), int(number[0]) if number else -1
        cells[layer] = max(cells.get(layer, (0.0, "")), (gap if math.isfinite(gap) else 1.0, key))
    shown = sorted(rows, key=lambda name: -max(rows[name].values())[0])[:_MOST_KINDS]
    sizes = [math.log10(gap) for name in shown for gap, _ in rows[name].values() if gap] or [0.0]
    shade = _Scale(min(min(sizes), max(sizes) - 1), max(sizes), 0, 255)
    last = max(0, *(layer for name in shown for layer in rows[name]))
    x = _Scale(-0.5, last + 0.5, 440, _WIDTH - 140)
    parts, palette = [], _palette()
    for row, name in enumerate(name for name in rows if name in shown):
        top, label = 10 + row * _ROW, name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"
        parts.append(_text(x.start - 8, top + _ROW / 2, escape(printable(label)), "end"))
        for layer, (gap, key) in rows[name].items():
            left, right = (x.start, x.end) if layer < 0 else (x(layer - 0.5), x(layer + 0.5))
            colour = bytes(palette[int(shade(math.log10(gap)))]).hex() if gap else None
            fill = f'fill="#{colour}"' if colour else 'class="band"'
            width = max(right - left - 1, 1)
            parts.append(
                f'<rect x="{left}" y="{top}" width="{width:.1f}" height="{_ROW - 1}" {fill}>'
                f"<title>{escape(printable(key))}: {scientific(gap) if gap else 'equal'}</title></rect>"
            )
    bottom = 10 + len(shown) * _ROW
    bar = _Scale(shade.low, shade.high, 160, 10)
    ticks = {bar(size): scientific(10**size) for size in (bar.low, (bar.low + bar.high) / 2, bar.high)}
    rest = f"; {count(len(rows) - len(shown), 'row')} that moved less left out" if rows.keys() - shown else ""
    return _svg(
        *parts,
        _x_axis(x, bottom, f"layer number{rest}") if last or rest else "",
        _image(np.linspace(1, 0, 256)[:, None], x.end + 20, x.end + 34, _Scale(0, 1, bar.end, bar.start)),
        _y_axis(bar, x.end + 34, ticks, "relative gap", on_the_right=True),
        height=max(bottom + 50, 170),
    )


def _svg(*parts: str, height: int = _HEIGHT) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}">{"".join(parts)}</svg>'


def _path(style: str, outline: str) -> str:
    return f'<path class="{style}" d="{outline}"/>'


def _diamond(x: float, y: float) -> str:
    return _path("fault", f"M{x},{y}m0,-7l7,7l-7,7l-7,-7Z")


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" dy=".35em" text-anchor="{anchor}">{text}</text>'


def _x_axis(x: _Scale, y: float, title: str) -> str:
    ticks = x.whole_numbers(10)
    lines = _path("axis", f"M{x.start},{y}H{x.end}" + "".join(f"M{at},{y}v5" for at in ticks))
    labels = "".join(_text(at, y + 16, label) for at, label in ticks.items())
    return lines + labels + _text((x.start + x.end) / 2, y + 38, title)


def _y_axis(y: _Scale, x: float, ticks: dict[float, str], title: str, *, on_the_right: bool = False) -> str:
    out, anchor, title_at = (1, "start", _WIDTH - 12) if on_the_right else (-1, "end", 12)
    lines = _path("axis", f"M{x},{y.start}V{y.end}" + "".join(f"M{x},{at}h{5 * out}" for at in ticks))
    labels = "".join(_text(x + 9 * out, at, label, anchor) for at, label in ticks.items())
    return f'{lines}{labels}<g transform="rotate(-90)">{_text(-(y.start + y.end) / 2, title_at, title)}</g>'


def _image(shades: NDArray[Any], left: float, right: float, y: _Scale) -> str:
    """One pixel for each value from 0 to 1. A shape for each would make the page many times as large."""
    data = base64.b64encode(_png(np.rint(shades * 255).astype(np.uint8))).decode()
    return (
        f'<image x="{left}" y="{y.start}" width="{right - left}" height="{y.end - y.start}" '
        f'preserveAspectRatio="none" href="data:image/png;base64,{data}"/>'
    )


def _palette() -> NDArray[np.uint8]:
    stops = np.linspace(0, 255, len(_COLOURS))
    return np.stack([np.interp(np.arange(256), stops, part) for part in _COLOURS.T], axis=1).astype(np.uint8)


def _png(pixels: NDArray[np.uint8]) -> bytes:
    chunks = [
        (b"IHDR", struct.pack(">II5B", *pixels.shape[::-1], 8, 3, 0, 0, 0)),  # 8-bit indices into a palette
        (b"PLTE", _palette().tobytes()),
        (b"IDAT", zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes())),  # each row starts "no filter"
        (b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks
    )
