"""Compares a GGUF file with the transformers model that it came from, or with another GGUF file."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stillsame.api.compare_models import Options, compare_models
from stillsame.api.compare_stages import network_of
from stillsame.api.compare_targets import Comparison, with_loading
from stillsame.backends.gguf.engine import LlamaCpp
from stillsame.backends.gguf.file import open_gguf
from stillsame.backends.gguf.twin import Rows
from stillsame.checks.gguf.judge import judge_network
from stillsame.checks.gguf.pair import pair_of_files, pair_with_source
from stillsame.checks.gguf.stages import FileStages, InFileTerms, in_file_terms
from stillsame.comparison.result import Result, report_of
from stillsame.core.progress import announce
from stillsame.errors import UsageError
from stillsame.report import Report
from stillsame.stages.judge import judge_stages, with_stages
from stillsame.stages.source import Source
from stillsame.targets.inputs.token_rows import token_rows
from stillsame.targets.load import load_target
from stillsame.targets.pretrained import import_transformers
from stillsame.targets.saved_splitting import SavedSplitting
from stillsame.targets.spec import TargetSpec
from stillsame.targets.target import Target

_STAGES = ("tokenizer", "chat-template", "generation-config")
_REBUILT_ON = 16


def compare_gguf(asked: Comparison) -> Report:
    _require_usable(asked)
    # The file that is judged is b, unless only a is one. Each is read before any model loads.
    side = int(asked.specs[1].kind == "gguf")
    names = ("a", "b") if side else ("b", "a")
    announce("reading the GGUF file")
    files = [open_gguf(Path(spec.location)) for spec in asked.specs if spec.kind == "gguf"]
    import_transformers()
    with ExitStack() as stack:
        installed = LlamaCpp.is_installed()
        engines = [
            stack.enter_context(closing(LlamaCpp(f.path, torch.get_num_threads()))) if installed else None
            for f in files
        ]
        splitters = [engine.tokenize if engine else None for engine in engines]
        source = None if len(files) == 2 else _source(asked.specs[1 - side], asked)
        reference: Source
        if source is None:
            pair = pair_of_files(*files)
            held = [FileStages(file, None, split) for file, split in zip(files, splitters, strict=True)]
            reference, notes = held[0], []
        else:
            pair, own = pair_with_source(source.model, files[0], names), SavedSplitting(source)
            held = [FileStages(files[0], own, splitters[0])]
            reference, notes = InFileTerms(own, held[0]), own.notes()
        given = token_rows(
            asked.inputs, asked.batches, asked.input_files, asked.trust, pair.limits, (reference, held[-1])
        )

        a, b = (reference, held[-1]) if side else (held[-1], reference)
        network = None if source is None else network_of(source, {})
        checks = asked.options.checks
        stages = judge_stages(a, b, given.probes, checks=checks, network=network)
        # A file holds the language model alone.
        stages = {name: result for name, result in stages.items() if checks or name in _STAGES}
        stages = in_file_terms(stages, held, names[1])
        rebuilt = partial(_against_rebuilt, pair.source, given.rows, side)
        results = judge_network(pair, given.rows, asked.options.wants, rebuilt, engines[-1])
    for name in set(checks or ()) - results.keys() - stages.keys():
        results[name] = Result("skipped", "it is not offered for a GGUF file").as_requested()
    report = with_stages(report_of(results), stages)
    return with_loading(report, [source] if source else [], [*notes, *given.notes])


def _source(spec: TargetSpec, asked: Comparison) -> Target:
    target = load_target(spec, asked.trust) if spec.kind not in ("weights", "exported") else None
    if target is None or not isinstance(target.model, import_transformers().PreTrainedModel):
        raise UsageError(
            f"A GGUF file is compared with a transformers model or another GGUF file, and {spec.label} is "
            "neither. Give hf:OWNER/NAME or the folder that was converted; merge any adapter first."
        )
    return target


def _against_rebuilt(source: Any, rows: Rows, side: int, rebuilt: Any) -> Result:
    """What no setting or tensor states, such as a patched layer, shows here."""
    if source.training:
        rebuilt.train()
    inputs = {"input_ids": torch.tensor([rows[0][:_REBUILT_ON]], device=source.device), "use_cache": False}
    report = compare_models(*((source, rebuilt) if side else (rebuilt, source)), inputs, Options())
    if report.findings:
        fix = "No GGUF file can hold this. Make the change in the model's config or weights, or accept it."
        return Result("differs", findings=[replace(finding, fix=fix) for finding in report.findings])
    undecided = [check.reason for check in report.checks if check.status == "inconclusive"]
    return Result("inconclusive", undecided[0]) if undecided else Result("rounding")


def _require_usable(asked: Comparison) -> None:
    own = {
        "--device": any(device not in (None, "cpu") for device in asked.devices),
        "a maximum length": asked.options.max_length is not None,
    }
    if unusable := asked.first_unusable(own):
        raise UsageError(f"A GGUF file cannot be compared with {unusable}. Leave that out.")
    if asked.options.tolerance is not None:
        raise UsageError(
            "A GGUF file needs no tolerance. Accept `quantisation` instead: all else still counts."
        )
