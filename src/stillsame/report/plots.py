"""The two pictures of the HTML report, as SVG that takes its colours from the page's style sheet.

No name from a model is drawn, so nothing here can be read as markup.
"""

from __future__ import annotations

import base64
import math
import struct
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.report.exhibit import LayerGap, Sample
from stillsame.wording import scientific

_WIDTH, _HEIGHT = 960, 330
_EQUAL, _LARGEST = 1e-17, 10.0
_GAP_TICKS = {_EQUAL: "equal", 1e-12: "1e-12", 1e-9: "1e-9", 1e-6: "1e-6", 1e-3: "1e-3", 1.0: "1"}
_MOST_MARKERS = 200
_MOST_CELLS = (96, 192)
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


def _svg(*parts: str) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(parts)}</svg>'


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


def _png(pixels: NDArray[np.uint8]) -> bytes:
    stops = np.linspace(0, 255, len(_COLOURS))
    palette = np.stack([np.interp(np.arange(256), stops, channel) for channel in _COLOURS.T], axis=1)
    chunks = [
        (b"IHDR", struct.pack(">II5B", *pixels.shape[::-1], 8, 3, 0, 0, 0)),  # 8-bit indices into a palette
        (b"PLTE", palette.astype(np.uint8).tobytes()),
        (b"IDAT", zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes())),  # each row starts "no filter"
        (b"IEND", b""),
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks
    )
