"""The steps of comparing a GGUF file's network with a reference, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from stillsame.backends.gguf.engine import LlamaCpp
from stillsame.backends.gguf.twin import Rows
from stillsame.checks.gguf.engine import judge_engine
from stillsame.checks.gguf.network import Rebuilt, run_twin, without_running
from stillsame.checks.gguf.pair import Pair
from stillsame.checks.gguf.quantisers import by_table
from stillsame.checks.gguf.settings import context_notes, setting_faults
from stillsame.checks.gguf.tensors import Tensors, compare_tensors
from stillsame.comparison.result import Result
from stillsame.wording import count, listing

_NOT_RUN = (
    "llama.cpp itself was not run: the logits are those of transformers with the file's settings and "
    "dequantised weights. Where llama-cpp-python is installed, the engine is judged too."
)


def judge_network(
    pair: Pair, rows: Rows, wanted: Callable[[str], bool], rebuilt: Rebuilt, engine: LlamaCpp | None
) -> dict[str, Result]:
    """The checks `config`, `weights` and `outputs`, or those of them that are `wanted`."""
    tensors = compare_tensors(pair) if wanted("weights") or wanted("outputs") else Tensors()
    faults = [*setting_faults(pair), *tensors.faults]
    if wanted("outputs"):
        outcome = run_twin(pair, faults, tensors, rows, rebuilt)
    else:
        outcome = without_running(pair, faults, tensors, Result("skipped"))
    outputs = outcome.outputs
    if pair.twin is None or outputs.status in ("inconclusive", "skipped"):
        outputs = replace(outputs, notes=["llama.cpp itself was not run."])
    elif engine is not None:
        outputs = Result.worst([outputs, judge_engine(pair, pair.twin, engine, rows, outcome.logits)])
    elif pair.unknown:
        outputs = replace(outputs, status="inconclusive", reason=pair.unknown, notes=[_NOT_RUN])
    else:
        outputs = replace(outputs, notes=[_NOT_RUN])
    results = {"config": _config(pair, outcome.notes), "weights": _weights(pair, tensors), "outputs": outputs}
    for name in ("config", "weights"):
        if own := [finding for finding in outcome.findings if finding.check == name]:
            undecided = results[name].status == "inconclusive"
            results[name] = replace(results[name], findings=own)
            results[name] = (
                results[name] if undecided else replace(results[name], status="differs", reason=None)
            )
    return {name: result for name, result in results.items() if wanted(name)}


def _config(pair: Pair, notes: list[str]) -> Result:
    partly = pair.unknown and pair.source is not None
    reason = "in the width, the epsilon and the rope base; no other setting was compared" if partly else None
    context = context_notes(pair)
    reason = reason or ("apart from the context length" if context else None)
    return Result("identical", reason, notes=[*notes, *context])


def _weights(pair: Pair, tensors: Tensors) -> Result:
    notes = list(pair.notes)
    if rough := sum(
        by_table(tensor) for side in (pair.reference, pair.file) for tensor in side.tensors.values()
    ):
        notes.append(
            f"{count(rough, 'tensor')} of the types IQ1 to IQ3 were judged by the size of their error alone, "
            "so a change smaller than that error would pass."
        )
    if tensors.uncompared:
        names = tensors.uncompared
        reason = f"{count(len(names), 'tensor')} could not be compared: {listing(names, 3)}"
        return Result("inconclusive", reason, notes=notes)
    if not any(tensors.errors.values()):
        return Result("identical", notes=notes)
    return Result("rounding", "each tensor is within what its type explains", notes=notes)
