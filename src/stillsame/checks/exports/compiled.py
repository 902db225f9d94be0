"""`compile`: torch.compile gives what the model gives."""

from __future__ import annotations

from functools import partial

from stillsame.backends.conversion import Compilation
from stillsame.checks.exports.judging import Conversion, after_one_call, harm, summed_up
from stillsame.checks.exports.narrowing import narrowed
from stillsame.checks.exports.probes import probes_of
from stillsame.checks.results import Result
from stillsame.checks.trial import Trial


def run(trial: Trial) -> Result:
    probes = probes_of(trial)
    converter, first = probes.converter, probes.groups[0][0].side
    conversion = Conversion(
        "compile",
        "the compiled model",
        "after torch.compile",
        trial.tolerance,
        again=lambda side: converter.compiled(Compilation()),
        narrow=partial(narrowed, converter),
    )
    with converter.compiled(Compilation()) as compiled:
        # One compiled model serves every form of input, by compiling again where it has to.
        results = [conversion.on_each([probe for group in probes.groups for probe in group], compiled)]
        if results[0].status in ("identical", "rounding"):
            afterwards = converter.after_compiled_call(compiled, first.inputs)
            results.append(harm(after_one_call(first), afterwards, "compile", trial.tolerance))
    return summed_up(results, probes)
