"""Does llama.cpp compute what the file says? Its logits are held against the twin's, and each layer too.

The engine rounds activations to 8 bits, and that is chaotic: a twin that rounds alike gives the size of the
noise, not its values. So layers are judged one at a time, each on the input that the engine's really had.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stillsame.backends.gguf.engine import LlamaCpp
from stillsame.backends.gguf.replay import Replay, Spot, rounded_logits
from stillsame.backends.gguf.twin import Rows, Twin, kept_positions
from stillsame.checks.gguf.network import figures
from stillsame.checks.gguf.pair import Pair
from stillsame.comparison.result import Result
from stillsame.core.progress import announce
from stillsame.core.tensors import Values
from stillsame.core.values import unit_roundoff
from stillsame.errors import StepFailed
from stillsame.report import Finding
from stillsame.wording import count, scientific

# No model has so many heads, so that axis is told from the positions.
_REPLAYED = 23
# In multiples of the rounded twin's distance from the exact one.
_ALLOWED = 4
_FLOAT32 = 16 * unit_roundoff("float32")
_FIX = (
    "The file is not at fault here. Try another version of llama.cpp, check that it supports this model's "
    "config, and report it with this finding."
)


def judge_engine(pair: Pair, twin: Twin, engine: LlamaCpp, rows: Rows, exact: Values | None) -> Result:
    """`exact` are the twin's logits for the file as it is, if they are at hand."""
    try:
        announce("running llama.cpp")
        observed = engine.logits(rows, kept_positions(rows))
        exact = twin.logits(pair.file, rows) if exact is None else exact
        observed = observed[:, : exact.shape[1]]
        announce("measuring the rounding that is due")
        gaps, due = _spread(exact, observed), _spread(exact, rounded_logits(twin, pair.file, rows))
        announce("replaying the layers of llama.cpp")
        findings, layers = _layers(pair, twin, engine, max(rows, key=len)[:_REPLAYED])
        version = engine.version()
    except StepFailed as failure:
        return Result("inconclusive", f"in llama.cpp: {failure}")
    evidence = {**figures(exact, observed), "rounding": float(due[0]), "when": "in llama.cpp"}
    if not findings and not (gaps <= _ALLOWED * due).all():
        message = "llama.cpp's logits are further from what the file states than its rounding explains"
        findings = [Finding(check="outputs", kind="unexplained", where=None, message=message, fix=_FIX)]
    note = (
        f"llama.cpp was run for {pair.names[1]}, on the CPU (llama-cpp-python {version}). "
        f"Its logits are {scientific(gaps[0])} from "
        f"those of the dequantised weights, where its rounding explains {scientific(due[0])}. "
        f"{count(layers, 'layer')} were judged on their own inputs."
    )
    findings = [replace(finding, evidence={**evidence, **finding.evidence}) for finding in findings]
    resolution = _ALLOWED * float(due[0])
    return Result(
        "differs" if findings else "rounding", findings=findings, notes=[note], resolution=resolution
    )


def _spread(exact: Values, other: Values) -> Values:
    """The median and the ninth decile of the positions' gaps. Where a router's choice flips, one is large."""
    gaps = [_gap(x - x.mean(), y - y.mean()) for x, y in zip(exact, other, strict=True)]
    return np.asarray(np.quantile(gaps, [0.5, 0.9]) + _FLOAT32)


def _gap(ours: Values, theirs: Values) -> float:
    gap = float(np.linalg.norm(ours - theirs) / (np.linalg.norm(ours) or 1))
    return gap if np.isfinite(gap) else 1e30


def _layers(pair: Pair, twin: Twin, engine: LlamaCpp, row: Sequence[int]) -> tuple[list[Finding], int]:
    seen, observed = engine.layers(row, [name for name in twin.links if name.endswith(".weight")])
    exact, rounding = Replay(twin, pair.file, seen), Replay(twin, pair.file, seen, rounding=True)
    exact.run(row)
    rounding.run(row)
    wrong = {}
    for spot, ours in exact.made.items():
        gap, due = _gap(ours, exact.engine[spot]), _gap(ours, rounding.made[spot]) + _FLOAT32
        if gap > _ALLOWED * due:
            wrong[spot] = gap, due
    layers = len({spot.tensor for spot in exact.made})
    if not wrong:
        return [], layers
    # The twin runs freely, but for taking the engine's values where they are wrong.
    patched = [Replay(twin, pair.file, seen, rounds, wrong).run(row) for rounds in (False, True)]
    left = _spread(patched[0], observed[:, : patched[0].shape[1]])
    closes = bool((left <= _ALLOWED * _spread(*patched)).all())
    first, *others = dict.fromkeys(_place(twin, spot) for spot in wrong)
    spot, (gap, due) = next(iter(wrong.items()))
    what = "this layer's output" if spot.output else f"the input of {_layer(twin, spot).rpartition('.')[2]}"
    message = (
        f"from equal inputs, llama.cpp computes {what} differently from what the file states: "
        f"{scientific(gap)} off, "
        f"where its rounding explains {scientific(due)}"
    )
    rest = "only rounding is left" if closes else "a difference is left"
    evidence = {
        "layer_gap": gap,
        "proof": f"with the engine's values put in at {count(1 + len(others), 'place')}, {rest}",
        **({"also_at": others} if others else {}),
    }
    finding = Finding(
        check="outputs",
        kind="computation",
        where=first,
        message=message,
        confirmed=closes,
        evidence=evidence,
        fix=_FIX,
    )
    return [finding], layers


def _layer(twin: Twin, spot: Spot) -> str:
    return twin.links[spot.tensor].parameter.rpartition(".")[0]


def _place(twin: Twin, spot: Spot) -> str:
    """A wrong input was made by the code of the module around the layer, such as rope and attention."""
    return _layer(twin, spot) if spot.output else _layer(twin, spot).rpartition(".")[0]
