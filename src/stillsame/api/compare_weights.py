"""Compares two sides by their weights alone: one is a checkpoint, or that check was asked for by name."""

from __future__ import annotations

from stillsame.api.compare_targets import Comparison, with_loading
from stillsame.api.guards import unless_out_of_resources
from stillsame.comparison.result import report_of
from stillsame.errors import UsageError
from stillsame.report import Report
from stillsame.targets.checkpoints import counterparts, load_state_dicts
from stillsame.weights.judge import judge
from stillsame.weights.layouts import CHECK


def compare_weights(asked: Comparison) -> Report:
    _require_nothing_to_run(asked)
    (a, first), (b, second) = (load_state_dicts(spec, asked.trust) for spec in asked.specs)
    sides = counterparts(a, b, (asked.specs[0].label, asked.specs[1].label))
    result = unless_out_of_resources(judge, *sides, asked.options.tolerance)
    return with_loading(report_of({CHECK: result}), (first, second), [])


def _require_nothing_to_run(asked: Comparison) -> None:
    """Whoever gives these expects a run, and would take `same` for a word on the outputs."""
    options = asked.options
    own = {
        "inputs": bool(asked.input_files)
        or any(x is not None for x in (asked.inputs, asked.batches, asked.inputs_b)),
        "a maximum length": options.max_length is not None,
        "the other checks": bool(set(options.checks or ()) - {CHECK}),
        "the precision": bool(options.precision or options.precision_a),
        "--device": any(asked.devices),
    }
    if unusable := asked.first_unusable(own):
        spec = next((spec for spec in asked.specs if spec.kind == "weights"), None)
        if spec is None:
            raise UsageError(f"The {CHECK} check runs no model. Leave out {unusable}, or that check.")
        runnable = f"model.py:build,weights={spec.label}" if spec.model is None else "a torch.nn.Module"
        raise UsageError(
            f"{spec.label} is a checkpoint, which has no code to run. Pass {runnable} in its place. "
            f"Leave out {unusable} to compare the weights alone."
        )
