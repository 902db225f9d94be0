"""A compiled model differs: which stage of the compiler brings that in, and in which module?"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from stillsame.comparison.pipeline import compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import state_of
from stillsame.core.capabilities.conversion import (
    Compilation,
    Converter,
    Convertible,
    NothingCompiled,
    OneStepCompiler,
    Stage,
)
from stillsame.core.progress import announce
from stillsame.core.run import Call
from stillsame.core.runner import Plan
from stillsame.core.values import within
from stillsame.errors import StepFailed, Unsupported
from stillsame.report import Finding

_MOST_CAUSES = 3
_KEEP_OUT = "Until then, keep this module out of the graph with torch.compiler.disable."
_STAGES: dict[Stage, tuple[str, str]] = {
    "eager": (
        "graph capture",
        "Look for code that behaves differently when traced, "
        "such as a branch on torch.compiler.is_compiling().",
    ),
    "aot_eager": (
        "AOT autograd or its decompositions",
        "Look for a custom operator that misdeclares what it writes or returns, or a wrong decomposition.",
    ),
    "inductor": (
        "the back end's passes or generated code",
        "Look at any passes and options of your own, or report it to the back end's makers.",
    ),
}


def narrow_compiled(a: Side, b: Side, result: Result) -> Result:
    """Gives a `fused-path` finding its stage and module, if a side came compiled."""
    try:
        return _narrow_compiled(a, b, result)
    except Unsupported as lack:  # the finding stands as it is
        return replace(result, notes=[*result.notes, f"The compiled code was not searched: {lack}"])


def _narrow_compiled(a: Side, b: Side, result: Result) -> Result:
    fused = [finding for finding in result.findings if finding.kind == "fused-path"]
    for side in (b, a) if fused else ():
        converter = side.runner.converter() if isinstance(side.runner, Convertible) else None
        if converter is None or not converter.is_compiled or isinstance(converter, OneStepCompiler):
            continue
        if found := _findings(converter, Side(converter.uncompiled(), side.inputs), fused[0]):
            # The search holds a side against itself. Only the first finding's proof speaks of the other side.
            found = [replace(f, confirmed=f.confirmed and fused[0].confirmed) for f in found]
            found = [_as_named_in(a, finding, fused[0]) for finding in found]
            return replace(result, findings=[*found, *(f for f in result.findings if f not in fused)])
    return result


def narrowed(converter: Converter, plain: Side, result: Result) -> Result:
    """For a model against its own compiled form, where any difference is the compiler's."""
    search = _in_one_step if isinstance(converter, OneStepCompiler) else _findings
    return replace(result, findings=search(converter, plain, result.findings[0]) or result.findings)


def _as_named_in(a: Side, finding: Finding, seen: Finding) -> Finding:
    if finding.where in state_of(a.runner).layer_types:
        return finding
    message = f"{finding.message}; the module is {finding.where or 'the top level'} in b"
    return replace(finding, where=seen.where, message=message)


@dataclass
class _CompileBisector:
    converter: Converter
    plain: Side
    harmless: type[StepFailed] = NothingCompiled
    """What a compilation raises that only clears its module, and does not end the search."""

    def differs(self, how: Compilation) -> bool:
        return bool(self._compared(how).findings)

    def mended_without(self, paths: tuple[str, ...]) -> bool:
        """A comparison that could not decide shows no difference, and proves nothing either."""
        return self._compared(Compilation(without=paths)).agrees

    def uncompiled(self) -> Result:
        return compare_steady_sides(self.plain, Side(self.plain.runner, self.plain.inputs))

    def _compared(self, how: Compilation) -> Result:
        announce(f"compiling {how.only or 'the model'}, up to {how.last_stage or 'the last stage'}")
        try:
            with self.converter.compiled(how) as compiled:
                return compare_steady_sides(self.plain, Side(compiled, self.plain.inputs))
        except self.harmless:
            return self.uncompiled()

    def first_stage(self, without: tuple[str, ...]) -> Stage | None:
        """None if it takes the whole compiler."""
        early: tuple[Stage, ...] = ("eager", "aot_eager")
        return next((stage for stage in early if self.differs(Compilation(stage, without=without))), None)

    def smallest(self, call: Call, how: Compilation) -> Call:
        children = {child.key.path: child for child in call.children if child.key.path != call.key.path}
        for path, child in children.items():
            if path not in how.without and self.differs(replace(how, only=path)):
                return self.smallest(child, how)
        return call

    def alike(self, root: Call, culprit: Call, how: Compilation) -> list[str]:
        """Other modules of its type that show it too."""
        paths = {call.key.path: None for call in root.walk() if call.layer_type == culprit.layer_type}
        done = (culprit.key.path, *how.without)
        unrelated = (p for p in paths if not any(within(p, other) or within(other, p) for other in done))
        return [path for path in unrelated if self.differs(replace(how, only=path))]


def _in_one_step(converter: Converter, plain: Side, seen: Finding) -> list[Finding]:
    """With no stage to stop at and no way to leave a layer out, only the layer can be found."""
    # A layer that changes its state does not compile alone.
    search = _CompileBisector(converter, plain, harmless=StepFailed)
    culprit = search.smallest(plain.run(Plan(layers=True)).root, Compilation())
    alone = "compiling this layer alone shows it" if culprit.key.path else "no smaller layer shows it alone"
    fix = "Look for Python code that behaves differently when traced: it runs once, on arrays with no values."
    return [_laid_to(culprit, seen, f"{compiler_name(converter)} changes the results; {alone}", fix, {})]


def compiler_name(converter: Converter) -> str:
    return converter.compiler if isinstance(converter, OneStepCompiler) else "torch.compile"


def _findings(converter: Converter, plain: Side, seen: Finding) -> list[Finding]:
    """Empty if compiling anew does not show the difference."""
    search, root = _CompileBisector(converter, plain), plain.run(Plan(layers=True)).root
    causes: list[tuple[Stage, Call, list[str]]] = []
    without: tuple[str, ...] = ()
    mended = False
    try:
        while not mended and len(causes) < _MOST_CAUSES:
            how = Compilation(search.first_stage(without), without=without)
            if not causes and how.last_stage is None and not search.differs(how):
                break
            culprit = search.smallest(root, how)
            also_at: list[str] = []
            causes.append((how.last_stage or "inductor", culprit, also_at))
            if culprit is root:
                mended = search.uncompiled().agrees
                break
            without += (culprit.key.path,)
            mended = search.mended_without(without)
            if not mended and (alike := search.alike(root, culprit, how)):
                also_at += alike
                without += tuple(alike)
                mended = search.mended_without(without)
    except StepFailed:  # a part does not compile alone; what is known so far stands, unconfirmed
        mended = False
    return [_finding(seen, *cause, mended=mended) for cause in causes]


def _finding(seen: Finding, stage: Stage, culprit: Call, also_at: list[str], *, mended: bool) -> Finding:
    words, fix = _STAGES[stage]
    where = culprit.key.path
    left = "these modules" if also_at else "this module" if where else "the model"
    evidence = {
        "stage": stage,
        **({"also_at": also_at} if also_at else {}),
        "proof": f"with {left} left uncompiled, the outputs {'agree' if mended else 'still differ'}",
    }
    alone = "compiling this module alone shows it" if where else "no smaller module shows it alone"
    what = f"makes it fail ({seen.message})" if seen.kind == "raises" else "changes the results"
    message = f"torch.compile {what}, in {words}; {alone}"
    finding = _laid_to(culprit, seen, message, f"{fix} {_KEEP_OUT}" if where else fix, evidence)
    return replace(finding, confirmed=mended)


def _laid_to(culprit: Call, seen: Finding, message: str, fix: str, evidence: dict[str, Any]) -> Finding:
    sizes = {k: v for k, v in seen.evidence.items() if k not in ("also_at", "input", "layer_gap", "role")}
    return replace(
        seen,
        kind="fused-path",
        where=culprit.key.path,
        source=culprit.source,
        message=message,
        evidence={**sizes, "layer_type": culprit.layer_type, **evidence},
        fix=fix,
    )
