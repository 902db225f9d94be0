"""Compares a running server with its source model, or with another server."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from stillsame.api.compare_stages import network_of
from stillsame.api.compare_targets import Comparison, with_loading
from stillsame.api.server_traces import report_on
from stillsame.backends.registry import running
from stillsame.backends.servers.discovery import connect
from stillsame.backends.servers.http import Refused
from stillsame.backends.servers.server import Server
from stillsame.backends.torch.decoding.pretrained import generating_part
from stillsame.backends.torch.decoding.rows import token_batch
from stillsame.checks.servers.by_twin import Served
from stillsame.checks.servers.embeddings import judge_embeddings
from stillsame.checks.servers.language_model import AFTER_A_LONG_PROMPT, NEW_TOKENS, LanguageModelCheck
from stillsame.checks.servers.pair import judge_transcripts
from stillsame.checks.servers.prompts import Translator
from stillsame.checks.servers.stages import (
    STAGES,
    server_stages,
    splits_otherwise,
    stage_notes,
    with_bos_named,
)
from stillsame.checks.servers.transcript import environment_of, transcribe
from stillsame.comparison.result import Result
from stillsame.core.runner import Inputs
from stillsame.errors import NotApplicable, StepFailed, UsageError
from stillsame.generation.scoring import Scorer
from stillsame.portable.stages.files import ModelFiles
from stillsame.report import Report
from stillsame.stages.judge import judge_stages
from stillsame.stages.probes import Probes
from stillsame.stages.source import Source
from stillsame.targets.inputs import server_prompts
from stillsame.targets.inputs.fit import fitted
from stillsame.targets.load import load_target
from stillsame.targets.pretrained import is_sentence_model
from stillsame.targets.saved_splitting import SavedSplitting
from stillsame.targets.spec import TargetSpec
from stillsame.targets.stages import stages_of
from stillsame.targets.target import Target

_Network = Callable[[], dict[str, Result]]


def compare_servers(asked: Comparison) -> Report:
    _require_usable(asked)
    if all(spec.kind == "server" for spec in asked.specs):
        return _two_servers(asked)
    side = int(asked.specs[1].kind == "server")
    given = (asked.options.precision_a, asked.options.precision)[side]
    with _connected(asked.specs[side]) as server:  # first, since a model takes long to load
        served = Served("ab"[side], [given] if given else server.precisions)
        return _against_the_source(asked, server, served, _source(asked, 1 - side))


def _connected(spec: TargetSpec) -> AbstractContextManager[Server]:
    return connect(spec.location, spec.arguments)


def _two_servers(asked: Comparison) -> Report:
    options = asked.options
    given = server_prompts.texts(asked.inputs, asked.batches, asked.input_files, asked.trust)
    with ExitStack() as stack:
        servers = [stack.enter_context(_connected(spec)) for spec in asked.specs]
        stages = _stages(list(map(server_stages, servers)), given.probes, asked)
        network = {}
        if options.runs_networks:
            long = server_prompts.long_text(servers, options.max_length) if options.wants("length") else None
            a, b = (
                transcribe(server, precision, given.prompts, long, options.wants)
                for server, precision in zip(servers, (options.precision_a, options.precision), strict=True)
            )
            network = judge_transcripts(a, b, "ab")
    report = report_on(stages, network, options.checks)
    environments = dict(zip("ab", map(environment_of, servers), strict=True))
    return replace(report, notes=[*given.notes, *report.notes], environments=environments)


def _stages(
    sources: list[Source], probes: Probes, asked: Comparison, network: Any = None
) -> dict[str, Result]:
    checks = asked.options.checks
    results = judge_stages(sources[0], sources[1], probes, checks=checks, network=network)
    return with_bos_named({name: r for name, r in results.items() if checks or name in STAGES}, sources)


def _source(asked: Comparison, side: int) -> Target:
    spec = asked.specs[side]
    runnable = spec.kind in ("pretrained", "file", "module", "object")
    target = load_target(spec, asked.trust, asked.devices[side]) if runnable else None
    if target is None or not (is_sentence_model(target.model) or _is_decoder(target.model)):
        raise UsageError(
            "A server is compared with a causal language model of transformers, a sentence-transformers "
            f"model or another server, and {spec.label} is none of these. Give hf:OWNER/NAME, or its folder."
        )
    if target.model.training:
        raise UsageError(f"{spec.label} is in training mode, and a server never is. Call .eval() on it.")
    return target


def _is_decoder(model: Any) -> bool:
    return generating_part(model) is not None and not model.config.is_encoder_decoder


def _against_the_source(asked: Comparison, server: Server, served: Served, source: Target) -> Report:
    own, notes = _stages_to_meet(server, source)
    notes.insert(0, _what_it_is(server, served))
    if is_sentence_model(source.model):
        stated: dict[str, Any] = {}
        probes, network = _embeddings(asked, server, served, source, notes)
    else:
        config = source.model.generation_config
        stated = config.to_diff_dict() if config.do_sample else {}
        notes += stage_notes(server, own, stated, served.name)
        probes, network = _language_model(asked, server, served, source, own, notes)
    sources = [own, server_stages(server, own, stated)]
    stages = _stages(sources if served.name == "b" else sources[::-1], probes, asked, network_of(source, {}))
    if is_sentence_model(source.model):  # it is given no chats
        stages.pop("chat-template", None)
    if not stated and asked.options.checks is None:
        stages.pop("generation-config", None)
    elif not stated and "generation-config" in stages:
        why = "the model asks for no sampling settings, so there are none to compare. Leave this check out"
        stages["generation-config"] = Result("skipped", why)
    try:
        results = network() if asked.options.runs_networks else {}
    except (StepFailed, NotApplicable) as failure:
        results = {"outputs": Result("inconclusive", f"{served.names['ours']} could not score: {failure}")}
    except Refused as refusal:
        if not stages.get("tokenizer", Result("skipped")).findings or "context" in refusal.reason:
            raise
        results = {
            "outputs": Result("inconclusive", f"the server refuses the model's tokens ({refusal.reason})")
        }
    report = report_on(stages, results, asked.options.checks)
    return with_loading(replace(report, environments={served.name: environment_of(server)}), [source], notes)


def _stages_to_meet(server: Server, source: Target) -> tuple[Source, list[str]]:
    """With notes. An engine may split text as transformers does, or as tokenizer.json states."""
    loaded, saved = stages_of(source), SavedSplitting(source)
    if saved.notes() and splits_otherwise(server, loaded):
        return saved, saved.notes()
    return loaded, []


def _what_it_is(server: Server, served: Served) -> str:
    engine = " ".join(filter(None, [server.engine, server.version]))
    shown = served.precisions is server.precisions and " or ".join(server.precisions)
    return f"{served.name} is {engine}, serving {server.model}{f' in {shown}' if shown else ''}."


def _language_model(
    asked: Comparison, server: Server, served: Served, source: Target, own: Source, notes: list[str]
) -> tuple[Probes, _Network]:
    model, config = source.model, source.model.config.get_text_config()
    files = ModelFiles(source.repository.name, source.repository.options) if source.repository else None
    if (tokenizer := files.tokenizer() if files else None) is None:
        raise UsageError(
            f"{source.spec.label} has no tokenizer. Give hf:OWNER/NAME, or a folder that holds one."
        )
    positions = getattr(config, "max_position_embeddings", None) or server_prompts.NO_LIMIT
    given = server_prompts.rows(
        asked.inputs,
        asked.batches,
        asked.input_files,
        asked.trust,
        (config.vocab_size, positions - NEW_TOKENS),
        own,
    )
    server_prompts.require_room(server, max(map(len, given.rows)) + NEW_TOKENS)
    notes += given.notes
    long = None
    if asked.options.wants("length"):
        length = server_prompts.long_length(
            [server], asked.options.max_length, positions, 2 * AFTER_A_LONG_PROMPT
        )
        long = tokenizer(server_prompts.filler(8 * length), verbose=False)["input_ids"][:length]

    def network() -> dict[str, Result]:
        with running(model, served.names["ours"]) as runner:
            translator = Translator(server, tokenizer, config.vocab_size)
            scorer = Scorer(runner, partial(token_batch, model))
            samples = bool(model.generation_config.do_sample)
            check = LanguageModelCheck(server, translator, scorer, served, asked.options.wants, samples)
            return check.run(given.rows, long)

    return given.probes, network


def _embeddings(
    asked: Comparison, server: Server, served: Served, source: Target, notes: list[str]
) -> tuple[Probes, _Network]:
    given = server_prompts.texts(asked.inputs, asked.batches, asked.input_files, asked.trust)
    notes += given.notes
    model = source.model

    def network() -> dict[str, Result]:
        tensors = model.tokenizer(
            given.prompts, padding=True, truncation=True, max_length=model.max_seq_length, return_tensors="pt"
        )
        with running(model, served.names["ours"]) as runner:
            inputs = Inputs.of(fitted(dict(tensors), source))
            return judge_embeddings(server, runner, given.prompts, inputs, served, asked.options.wants)

    return given.probes, network


def _require_usable(asked: Comparison) -> None:
    own = {
        "a tolerance": asked.options.tolerance is not None,
        "the weights check": "weights" in (asked.options.checks or ()),
    }
    if unusable := asked.first_unusable(own):
        raise UsageError(f"A server cannot be compared with {unusable}. Leave that out.")
