"""Runs the twin: what each fault does to the logits, whether undoing it helps, and the cost of quantising."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillsame.backends.gguf.contents import Change, Contents
from stillsame.backends.gguf.file import EMBEDDING, HEAD, types_of
from stillsame.backends.gguf.twin import Rows, Twin
from stillsame.checks.gguf.costs import shares_of_kl
from stillsame.checks.gguf.pair import Fault, Pair
from stillsame.checks.gguf.quantisers import bits
from stillsame.checks.gguf.tensors import Tensors
from stillsame.comparison.quantisation.finding import effect, quantisation_finding
from stillsame.comparison.result import Result
from stillsame.core.padding import Padding
from stillsame.core.progress import announce
from stillsame.core.spill import trim_heap
from stillsame.core.tensors import Values
from stillsame.core.values import Array
from stillsame.errors import StepFailed
from stillsame.report import Finding
from stillsame.wording import count, listing, scientific

Rebuilt = Callable[[Any], Result]
"""Compares the source model with another module."""


@dataclass(frozen=True)
class Outcome:
    outputs: Result
    findings: list[Finding]
    """Those of the faults, with their effects."""
    notes: list[str]
    logits: Values | None = None
    """Of the file as it is."""


def figures(a: Values, b: Values) -> dict[str, Any]:
    return effect({"logits": Array(a, "float32")}, {"logits": Array(b, "float32")}, Padding({}), "logits")


def run_twin(pair: Pair, faults: Sequence[Fault], tensors: Tensors, rows: Rows, rebuilt: Rebuilt) -> Outcome:
    try:
        if pair.twin is None:
            raise StepFailed(pair.unknown)
        if tensors.uncompared:
            raise StepFailed("not all tensors could be matched")
        if any(fault.undo is None for fault in faults):
            raise StepFailed("the two sides have different architectures")
        return _measured(pair, pair.twin, faults, tensors, rows, rebuilt)
    except StepFailed as failure:
        return without_running(pair, faults, tensors, Result("inconclusive", f"not run: {failure}"))


def without_running(pair: Pair, faults: Sequence[Fault], tensors: Tensors, outputs: Result) -> Outcome:
    proof = "the model was not run"
    findings = [replace(f.finding, evidence={**f.finding.evidence, "proof": proof}) for f in faults]
    if quantised := _quantisation(pair, pair.file, tensors, {}, False, proof):
        findings.append(replace(quantised, check="weights"))
    return Outcome(outputs, findings, [])


def _measured(
    pair: Pair, twin: Twin, faults: Sequence[Fault], tensors: Tensors, rows: Rows, rebuilt: Rebuilt
) -> Outcome:
    def logits(contents: Contents, what: str) -> Values:
        announce(f"running {what}")
        return twin.logits(contents, rows)

    reference, file = pair.names
    undos = [fault.undo or Change() for fault in faults]
    sound = pair.file.changed(*undos)
    shares = _shares(pair, twin, sound, tensors, rows)  # first, since it needs the most memory
    trim_heap()  # or the activations of that backward pass would count towards the next peak
    original = logits(pair.reference, reference)
    healthy = logits(sound, f"the weights of {file}") if any(tensors.errors.values()) else original
    cost = figures(original, healthy)
    del original
    # With the source's weights in place of those that their types explain, no difference may be left.
    rest = Result("identical") if pair.source is None else rebuilt(twin.rebuilt(pair.source, sound.settings))
    quantised = _quantisation(pair, sound, tensors, cost, rest.agrees, _proof(pair, rest, bool(faults)))
    if quantised:
        quantised = _with_costs(quantised, pair, shares)
    left = "quantisation" if quantised else "rounding" if cost["gap"] else "nothing"

    findings, notes, as_it_is = [], [], healthy
    for number, fault in enumerate(faults):
        evidence, shows = dict(fault.finding.evidence), False
        try:
            as_it_is = logits(pair.file.changed(*undos[:number], *undos[number + 1 :]), fault.finding.kind)
        except StepFailed as failure:
            evidence["proof"] = str(failure)
        else:
            if shows := not np.array_equal(as_it_is, healthy):
                others = " and the other faults undone" if len(faults) > 1 else ""
                evidence |= {**figures(healthy, as_it_is), "proof": f"{fault.undone}{others}, {left} is left"}
                if not rest.agrees:
                    evidence["proof"] = f"{fault.undone}, its effect goes, but some difference is left"
            elif fault.unavoidable:
                notes.append(f"{fault.finding.message}. These inputs do not show it; longer ones may.")
                continue
            else:
                evidence["proof"] = f"{count(max(map(len, rows)), 'token')} do not show it; longer inputs may"
        findings.append(replace(fault.finding, evidence=evidence, confirmed=shows and rest.agrees))

    shown = [finding for finding in findings if "gap" in finding.evidence]
    own = [*shown, *rest.findings, *filter(None, [quantised])]
    if own:
        outputs = Result("differs", findings=own)
    else:
        reason = f"relative gap {scientific(cost['gap'])} in logits, from casting the weights"
        outputs = Result("rounding", reason) if cost["gap"] else Result("identical")
    if rest.status == "inconclusive":
        outputs = replace(outputs, status="inconclusive", reason=rest.reason)
    return Outcome(
        outputs, findings, notes, as_it_is if len(faults) < 2 and len(shown) == len(faults) else None
    )


def _proof(pair: Pair, rest: Result, faulty: bool) -> str:
    if not rest.agrees:
        return f"with the weights of {pair.names[0]} put in, a difference is left"
    but = "apart from the other findings, " if faulty else ""
    return f"{but}the settings agree, and each tensor is a correct quantisation of the other side's"


def _quantised(pair: Pair, file: Contents, tensors: Tensors) -> list[str]:
    """Those that differ, and that either side holds in blocks."""
    sides = pair.reference, file
    return [
        n for n, error in tensors.errors.items() if error and not all(s.tensors[n].is_float for s in sides)
    ]


def _quantisation(
    pair: Pair, file: Contents, tensors: Tensors, cost: dict[str, Any], confirmed: bool, proof: str
) -> Finding | None:
    sides = pair.reference, file
    if not (names := _quantised(pair, file, tensors)):
        return None
    sizes = [sum(bits(side.tensors[name]) * side.tensors[name].size for name in names) for side in sides]
    coarser = int(sizes[1] <= sizes[0])
    held = {name: sides[coarser].tensors[name] for name in names}
    if HEAD in held and held[HEAD] is held.get(EMBEDDING):
        del held[HEAD]
    schemes = [f"{kind} ({count(number, 'tensor')})" for kind, number in types_of(held)]
    errors = {pair.place(name): tensors.errors[name] for name in held}
    return quantisation_finding(
        cost, errors, schemes, confirmed=confirmed, proof=proof, side=pair.names[coarser], costs_of="tensors"
    )


def _shares(pair: Pair, twin: Twin, file: Contents, tensors: Tensors, rows: Rows) -> dict[str, float]:
    if not (names := _quantised(pair, file, tensors)):
        return {}
    announce("finding the tensors that cost most")
    try:
        shares = shares_of_kl(twin, pair.reference, file, names, rows)
    except StepFailed:
        return {}
    if HEAD in shares and file.tensors[HEAD] is file.tensors.get(EMBEDDING):
        shares[EMBEDDING] = shares.get(EMBEDDING, 0.0) + shares.pop(HEAD)
    return shares


def _with_costs(finding: Finding, pair: Pair, shares: dict[str, float]) -> Finding:
    """Ranked by their effect on the answer. Where that is not known, the ranking by error stays."""
    if not (ranked := sorted(shares, key=shares.__getitem__, reverse=True)[:10]):
        return finding
    costliest = [{"tensor": name, "where": pair.place(name), "share": shares[name]} for name in ranked]
    named = [f"{name} ({shares[name]:.0%}{' of the KL' * (name == ranked[0])})" for name in ranked[:3]]
    return replace(
        finding,
        message=f"{finding.message.partition(';')[0]}; {listing(named)} cost most",
        evidence={**finding.evidence, "costliest": costliest},
        fix="If this effect is acceptable, accept quantisation: any other change still counts. If not, keep "
        "those tensors in a wider type, with llama-quantize's --tensor-type or --token-embedding-type.",
    )
