"""`device`: the model survives a move to another device and back, and runs while it is there."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from stillsame.checks.context import CheckContext
from stillsame.comparison.causes.labels import SideLabels
from stillsame.comparison.pipeline import compare_sides, compare_steady_sides
from stillsame.comparison.result import Result
from stillsame.comparison.side import Side
from stillsame.core.capabilities import Movable, OnSecondDevice, Trainable, in_eval_mode, needs, with_seed
from stillsame.core.runner import Runner
from stillsame.core.structure import Diagnosis, Stray
from stillsame.errors import NotApplicable, StepFailed
from stillsame.report import Finding

_ROUND_TRIP = SideLabels(
    "device", "moved", "the model", "the moved model", "after a move to another device and back"
)
_ELSEWHERE = SideLabels(
    "device", "two-models", "the model", "the model on the other device", "on another device"
)

_TF32 = "The CPU and the GPU were compared with TF32 off. Where it is on, expect gaps of about 1e-3."
_RANDOM = (
    "The model draws random numbers in eval mode, and each device draws others, so they were not compared."
)

_MIXED_DEVICES = re.compile(
    r"same device|should be the same|Placeholder storage|two devices|device type tensor to numpy"
)

_MEETS = "so on a GPU it meets a device tensor in {operation} and raises"
# For each nature of a stray: the kind, the message and the fix.
_WORDS = {
    "made": (
        "cpu-tensor-in-forward",
        f"a tensor is made on the CPU whatever device the model is on, {_MEETS}",
        "Make it on the input's device: pass device=x.device, or use x.new_zeros(...) or .to(x.device).",
    ),
    "left": (
        "left-behind-by-move",
        f"model.to(device) leaves {{where}} on the CPU, {_MEETS}",
        "Register it: register_buffer (persistent=False for a cache) or nn.Parameter for a tensor, "
        "nn.ModuleList or nn.ModuleDict for layers.",
    ),
    "outside": (
        "left-behind-by-move",
        f"a tensor from outside the model, such as a global, stays on the CPU when the model moves, {_MEETS}",
        "Make it a buffer with register_buffer, or move it where it is used with .to(x.device).",
    ),
    "sent": (
        "device-mismatch",
        f"a tensor is sent to the CPU whatever device the model is on, {_MEETS}",
        "Bring it back with .to(x.device), or leave it there: .long(), not .type(torch.LongTensor).",
    ),
    "input": (
        "device-mismatch",
        f"the batch_sizes of a packed sequence always stay on the CPU, {_MEETS}",
        "Move a copy where it is used, with .to(x.device).",
    ),
    "numpy": (
        "device-mismatch",
        "a tensor on the model's device is handed to NumPy, which raises on a GPU",
        "Call .cpu() before .numpy(), and bring any result back with .to(x.device).",
    ),
    "lengths": (
        "device-mismatch",
        "the lengths of a packed sequence are on the model's device, which raises on a GPU",
        "Pass lengths.cpu() to pack_padded_sequence.",
    ),
}


def there_and_back(context: CheckContext) -> Result:
    return context.held_against(needs(context.runner, Movable).moved("device"), _ROUND_TRIP)


def run(context: CheckContext) -> Result:
    context.require_module()
    round_trip = there_and_back(context)
    parts = list(_on_second_device(context))
    result = Result.worst([round_trip, *parts])
    unseen = next((part for part in parts if part.status == "skipped"), None)
    if unseen is not None and result.agrees:
        reason = f"a move there and back changes nothing, but {unseen.reason}"
        return replace(result, status="skipped", reason=reason, nothing_to_check=unseen.nothing_to_check)
    return result


def _on_second_device(context: CheckContext) -> Iterator[Result]:
    try:
        elsewhere, real = needs(context.runner, Movable).on_second_device()
    except NotApplicable as reason:
        yield Result.skipped(reason)
        return
    reported: set[tuple[str, str | None]] = set()
    runs = True
    try:
        for mode, home, there in _modes(context.runner, elsewhere):
            for side in context.sides:
                result = _runs_there(Side(home, side.inputs), Side(there, side.inputs), mode, real=real)
                if mode is not None:  # what the present modes showed is not news in another
                    result.findings = [f for f in result.findings if (f.kind, f.where) not in reported]
                reported.update((finding.kind, finding.where) for finding in result.findings)
                runs &= result.status != "skipped"
                yield result
    except StepFailed as failure:
        yield Result("inconclusive", f"the model's mode could not be changed: {failure}")
        return
    if real and not reported and runs:
        there = in_eval_mode(elsewhere)
        for side in context.in_eval_mode:
            yield _agreement(side, Side(there, side.inputs), context.tolerance)


def _modes(home: Runner, there: Runner) -> Iterator[tuple[str | None, Runner, Runner]]:
    yield None, home, there
    if (evaluating := in_eval_mode(home)) is not home:
        yield "eval", evaluating, in_eval_mode(there)
    try:
        training = needs(home, Trainable).in_train_mode()
    except StepFailed:  # it refuses training mode at home too, as an exported program does
        return
    if training is not home:
        yield "training", training, needs(there, Trainable).in_train_mode()


def _runs_there(home: Side, there: Side, mode: str | None, *, real: bool) -> Result:
    if real and there.native.failure is None:
        return Result("identical")
    found = cast(OnSecondDevice, there.runner).diagnosis(there.inputs)
    if mode and (real or found.strays or found.failure) and home.native.failure:
        return Result("identical")  # the mode is at fault, not the device
    if found.strays:
        return Result("differs", findings=[_finding(stray, found, mode) for stray in found.strays])
    if real and (failure := there.native.failure) and not _MIXED_DEVICES.search(failure.error):
        # A kernel for GPUs alone, or an operator that MPS lacks, is no fault of the model's.
        place = f" in {failure.where}" if failure.where else ""
        return Result.skipped(NotApplicable(f"the other device cannot run it{place}: {failure.error}"))
    if real:
        return compare_steady_sides(home, there, _ELSEWHERE)
    if found.failure:
        return Result("inconclusive", f"the simulated GPU could not run the model: {found.failure}")
    if found.unseen:
        return Result.does_not_apply(f"there is no GPU, and the simulated one cannot tell: {found.unseen}")
    return Result("identical")


def _agreement(home: Side, there: Side, tolerance: float | None) -> Result:
    if home.native.failure:
        return Result("identical")
    # Not by the bits: a GPU adds up in another order each time, and that is rounding.
    if compare_steady_sides(home, Side(with_seed(home.runner, 1), home.inputs)).findings:
        return Result("identical", notes=[_RANDOM])
    result = compare_sides(home, there, _ELSEWHERE, tolerance)
    result.notes.append(_TF32)
    return result


def _finding(stray: Stray, found: Diagnosis, mode: str | None) -> Finding:
    origin = stray.origin
    kind, message, fix = _WORDS[origin.nature]
    device = "the CPU" if origin.nature in ("numpy", "lengths") else "the device"
    others = ", and the other stray tensors where they belong" * (len(found.strays) > 1)
    outcome = "runs" if found.confirmed else "still raises"
    evidence: dict[str, Any] = {
        "when": _ELSEWHERE.when if mode is None else f"{_ELSEWHERE.when}, in {mode} mode",
        "layer_type": origin.layer_type,
        "proof": f"with this tensor on {device}{others}, the model {outcome} on a simulated GPU",
        "raises_at": stray.met_at,
    }
    if stray.also_at:
        evidence["also_at"] = list(stray.also_at)
    return Finding(
        check="device",
        kind=kind,
        where=origin.where,
        source=origin.source or stray.met_at,
        message=message.format(where=origin.where or "a tensor", operation=f"`{stray.operation}`"),
        confirmed=found.confirmed,
        evidence=evidence,
        fix=fix,
    )
