"""What two traces say of the stages around the network, and which batches show the network alone."""

from __future__ import annotations

from dataclasses import replace

from stillsame.comparison.result import Result
from stillsame.core.values import Array
from stillsame.errors import UsageError
from stillsame.report import Report
from stillsame.stages import CHECKS
from stillsame.stages.judge import BEFORE_THE_NETWORK, judge_stages, with_config, with_stages
from stillsame.traces.diff.pair import OtherInputs, Pair, Recorded, require_same_inputs
from stillsame.traces.model import Batch, Trace
from stillsame.wording import count, listing

_PREPARED_INPUTS = {"input_ids", "pixel_values", "input_features", "input_values"}


def before_the_networks(a: Trace, b: Trace, names: tuple[str, str]) -> dict[str, Result]:
    if a.stages is not None and b.stages is not None:
        return judge_stages(a.stages, b.stages, names=names)
    held = a.stages or b.stages
    lacking = Result("skipped", f"{names[b.stages is None]} was recorded without this stage")
    return dict.fromkeys(held.descriptions, lacking) if held else {}


def after_the_networks(
    networks: Report,
    a: Trace,
    b: Trace,
    names: tuple[str, str],
    results: dict[str, Result],
    pairs: list[Pair],
) -> Report:
    if a.stages is not None and b.stages is not None:
        tokens = (pair.a.batch.inputs.get("input_ids") for pair in pairs)
        reached = max(
            (ids.data.shape[-1] for ids in tokens if isinstance(ids, Array) and ids.data.ndim), default=None
        )
        networks, config = with_config(networks, a.stages, b.stages, names=names, reached=reached)
        return with_stages(networks, results | config)
    if not results and _PREPARED_INPUTS.intersection(a.batches[0].inputs):
        lacking = [name for name, trace in zip(names, (a, b), strict=True) if trace.stages is None]
        note = (
            f"Only the networks were compared. Not recorded in {listing(lacking)}: {listing(CHECKS)}. "
            "A trace holds those if it is made from a target such as hf:NAME."
        )
        networks = replace(networks, notes=[*networks.notes, note])
    return with_stages(networks, results)


def on_equal_inputs(
    a: Trace, b: Trace, names: tuple[str, str], results: dict[str, Result]
) -> tuple[list[Pair], list[str]]:
    """The batches to judge the networks on, and notes. None, if the stages differ and left no equal batch."""
    explained = any(results[name].findings for name in BEFORE_THE_NETWORK if name in results)
    explained |= a.origin is not None and a.origin == b.origin
    if len(a.batches) != len(b.batches) and not explained:
        raise UsageError(
            f"The traces are not comparable: {names[0]} holds {count(len(a.batches), 'batch', 'batches')} "
            f"and {names[1]} holds {len(b.batches)}. Record both with the same --inputs."
        )
    pairs, notes = [], []

    def add(ours: Batch, theirs: Batch) -> bool:
        sides = Recorded(names[0], a, ours), Recorded(names[1], b, theirs)
        try:
            rearranged, remarks = require_same_inputs(*sides)
        except OtherInputs:
            if not explained:
                raise
            return False
        pairs.append(Pair(*sides, rearranged))
        notes.extend(remarks)
        return True

    equal = [add(ours, theirs) for ours, theirs in zip(a.batches, b.batches, strict=False)]
    if not all(equal) or len(a.batches) != len(b.batches):
        spare = a.spare is not None and b.spare is not None and add(a.spare, b.spare)
        judged = [count(sum(equal), "equal batch", "equal batches")] * any(equal)
        judged += ["one row of fixed values that both traces hold"] * spare
        if judged:
            notes.append(
                "The two sides preprocess the inputs differently, "
                f"so the networks were compared on {listing(judged)}."
            )
    return pairs, notes
