"""A server's tokenizer, template and sampling defaults, as a source for the judge of stages."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from stillsame.backends.servers.http import Refused
from stillsame.backends.servers.server import Server
from stillsame.comparison.result import Result
from stillsame.generation.settings import OFF
from stillsame.report import Finding
from stillsame.stages.probes import SENTENCE, TEXTS
from stillsame.stages.source import Answer, PartialSource, Question, Source
from stillsame.wording import count, listing

STAGES = ("tokenizer", "chat-template", "generation-config")
_DECOMPOSED = "e\u0301"


def server_stages(
    server: Server, reference: Source | None = None, stated: Mapping[str, Any] | None = None
) -> Source:
    """`stated` are the sampling settings that the reference asks for. No others are compared."""
    composed = reference is not None and _composes_alone(reference, server)

    @cache
    def tokenize(text: str, special: bool = False) -> list[int] | None:
        # No file can make llama.cpp compose accents, so only the user's own texts are held to that.
        if composed and text in TEXTS:
            text = unicodedata.normalize("NFC", text)
        return server.tokenize(text, special=special)

    def chat(given: dict[str, Any]) -> Answer | None:
        try:
            return server.render(given)
        except Refused as refusal:
            # An engine may need a flag for tools, which says nothing of the template.
            return None if refusal.no_such_route or "tools" in given else {"error": refusal.reason}

    try:
        tokenizes = tokenize(SENTENCE) is not None
    except Refused:  # a gateway may pass on OpenAI's routes alone
        tokenizes = False
    renders = chat({"messages": [{"role": "user", "content": SENTENCE}], "add_generation_prompt": True})
    has_template = reference is None or _setting(reference, "chat-template", "chat_template") is not None
    end = tokenize(server.end_token) if tokenizes and server.end_token else None
    sampling = {name: x for name, x in server.sampling.items() if stated is None or name in stated}
    settings: dict[str, Mapping[str, Any]] = {"generation-config": sampling} if sampling else {}
    if server.template and has_template:
        settings["chat-template"] = {"chat_template": server.template}
    return PartialSource(
        split=tokenize if tokenizes else None,
        encode=(lambda text: tokenize(text, True)) if tokenizes else None,
        chat=chat if renders and has_template else None,
        special={"eos_token": end[0]} if end and len(end) == 1 else {},
        settings=settings,
    )


def splits_otherwise(server: Server, reference: Source) -> bool:
    try:
        pairs = ((server.tokenize(text, special=False), _ids(reference, "split", text)) for text in TEXTS)
        return any(theirs not in (None, ours) for theirs, ours in pairs)
    except Refused:
        return False


def _composes_alone(reference: Source, server: Server) -> bool:
    ids = _ids(reference, "split", _DECOMPOSED)
    return not server.normalises_text and ids is not None and ids == _ids(reference, "split", "é")


def _setting(source: Source, stage: str, name: str) -> Any:
    described = source.describe(stage)
    return described.settings.get(name) if described else None


def _ids(source: Source, kind: str, text: str) -> list[int] | None:
    described = source.describe("tokenizer")
    usable = described is not None and described.problem is None
    (answer,) = source.ask("tokenizer", [Question.of(kind, text)]) if usable else [None]
    return (answer or {}).get("ids")


def with_bos_named(
    results: dict[str, Result], sources: Sequence[Source], names: Sequence[str] = "ab"
) -> dict[str, Result]:
    """The commonest cause of other special tokens gets words of its own."""
    if not (result := results.get("tokenizer")) or not result.findings:
        return results
    a, b = (_ids(source, "encode", SENTENCE) for source in sources)
    if not a or not b or (a != b[1:] and b != a[1:]):
        return results
    longer = int(len(b) > len(a))
    named = bos_finding(names[longer], names[1 - longer], (a, b)[longer][0])
    findings = [
        replace(
            named, confirmed=True, evidence={**f.evidence, "proof": "without that token, the ids are equal"}
        )
        if f.where == "tokenizer.special_tokens" and "text" in f.evidence
        else f
        for f in result.findings
    ]
    return results | {"tokenizer": replace(result, findings=findings)}


def bos_finding(adds: str, lacks: str, token: int | None) -> Finding:
    which = "one more token to" if token is None else f"the BOS token (id {token}) in front of"
    return Finding(
        check="tokenizer",
        kind="tokenizer",
        where="tokenizer.add_bos_token",
        message=f"{adds} adds {which} each prompt, and {lacks} does not",
        fix=(
            "Set add_bos_token the same way on both sides. In a GGUF file it is tokenizer.ggml.add_bos_token."
        ),
    )


def by_counts(counts: Sequence[tuple[int, int | None]], texts: Sequence[str], names: Sequence[str]) -> Result:
    """For a server with no route for tokens: it still says how many a prompt came to."""
    known = [(text, ours, theirs) for text, (ours, theirs) in zip(texts, counts, strict=True) if theirs]
    if not known:
        return Result("skipped", f"{names[1]} does not show its tokens")
    if not (off := [row for row in known if row[1] != row[2]]):
        return Result(
            "identical", f"in the number of tokens of {count(len(known), 'prompt')}; no ids are shown"
        )
    text, ours, theirs = min(off, key=lambda row: row[1])
    example = [
        ["text", repr(text)[:200]],
        *([n, count(x, "token")] for n, x in zip(names, (ours, theirs), strict=True)),
    ]
    finding = Finding(
        check="tokenizer",
        kind="tokenizer",
        where="tokenizer",
        message=f"{len(off)} of {count(len(known), 'prompt')} get a different number of tokens",
        fix=f"Give {names[1]} the tokenizer of {names[0]}, and its template if prompts are sent as chats.",
    )
    if {row[2] - row[1] for row in known} == {theirs - ours} and abs(theirs - ours) == 1:
        finding = bos_finding(names[theirs > ours], names[theirs < ours], None)
    return Result("differs", findings=[replace(finding, evidence={"example": example})])


def stage_notes(server: Server, reference: Source, stated: Mapping[str, Any], name: str) -> list[str]:
    """On what was left out of the comparison."""
    accents = "The model's tokenizer composes accents (NFC), which llama.cpp does for no file."
    own = [
        f"{key}={value:g}"
        for key, value in server.sampling.items()
        if key not in stated and value != getattr(OFF, key)
    ]
    note = f"By default {name} samples with {listing(own)}, which the model does not ask for."
    return [note] * bool(own) + [accents] * _composes_alone(reference, server)
