"""A file's tokenizer, chat template and end tokens, as the stage checks take them."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from stillsame.backends.gguf import tokenizer
from stillsame.backends.gguf.file import GgufFile
from stillsame.comparison.result import Result
from stillsame.errors import StepFailed, one_line, raise_if_out_of_resources
from stillsame.portable.stages.stage import digest
from stillsame.portable.stages.text import BLOCK
from stillsame.report import Finding
from stillsame.stages.probes import TEXTS
from stillsame.stages.source import Answer, Description, Question, Settings, Source

Tokenize = Callable[[str, bool], list[int]]
"""From a text, and whether to add special tokens."""

_KEYS = {"vocab": "tokens", "added_tokens": "token_type"}


class FileStages(Source):
    """`source` has the source's tokenizer settings. `engine` stands in where we cannot rebuild the file's."""

    editable = reads_clock = True

    def __init__(self, file: GgufFile, source: Source | None = None, engine: Tokenize | None = None) -> None:
        self._file, self._source, self._engine = file, source, engine
        self.settings = tokenizer.tokenizer_settings(file)
        self._built: dict[tuple[str, ...], Any] = {}

    @cached_property
    def conventions(self) -> Settings:
        described = self._source and self._source.describe("tokenizer")
        return described.settings if described and "model" in described.settings else {}

    @property
    def untested(self) -> str | None:
        """Why texts cannot be split."""
        return None if self._engine or self.settings is None else tokenizer.why_not_rebuilt(self.settings)

    def describe(self, stage: str) -> Description | None:
        if self.settings is None:
            return Description(problem="the file has no vocabulary") if stage == "tokenizer" else None
        if stage == "chat-template":
            return Description({"chat_template": tokenizer.chat_template(self._file)})
        if stage == "generation-config":
            return Description({"eos_token_id": self._ends()})
        return Description(self.settings) if stage == "tokenizer" else None

    def _ends(self) -> list[int]:
        """llama.cpp stops at more tokens than a source does, and no file can change that."""
        ends = tokenizer.end_tokens(self._file, self.settings or {})
        described = self._source and self._source.describe("generation-config")
        theirs = described.settings.get("eos_token_id") if described else None
        theirs = [theirs] if isinstance(theirs, int) else theirs
        return sorted(ends if theirs is None else ends.intersection(theirs) or ends)

    def ask(
        self, stage: str, questions: Sequence[Question], settings: Settings | None = None
    ) -> list[Answer | None]:
        if stage == "chat-template":
            template = (settings or {}).get("chat_template", tokenizer.chat_template(self._file))
            return [self._chat(template, *question.arguments) for question in questions]
        if stage != "tokenizer":
            return [None] * len(questions)
        return [self._answer(settings or {}, question.kind, *question.arguments) for question in questions]

    def ids(self, text: str, special: bool, changes: Settings | None = None) -> list[int] | None:
        settings = {**(self.settings or {}), **(changes or {})}
        if self.settings is None:
            return None
        if tokenizer.why_not_rebuilt(settings):
            return self._engine(text, special) if self._engine else None
        return list(self._tokenizer(changes or {}).encode(text, add_special_tokens=special).ids)

    def _tokenizer(self, changes: Settings) -> Any:
        if (key := tuple(sorted(changes))) not in self._built:
            # Each takes tens of megabytes.
            self._built = {name: built for name, built in self._built.items() if not name}
            try:
                self._built[key] = tokenizer.rebuilt({**(self.settings or {}), **changes}, self.conventions)
            except Exception as error:  # tokenizers raises a bare Exception
                raise_if_out_of_resources(error)
                raise StepFailed(f"the file's tokenizer cannot be built ({one_line(error, 120)})") from error
        return self._built[key]

    @cached_property
    def _tokens(self) -> dict[int, str]:
        return {number: token for token, number in (self.settings or {})["vocab"]}

    def _answer(self, changes: Settings, kind: str, given: Any = None, *_: Any) -> Answer | None:
        settings = {**(self.settings or {}), **changes}
        tokens = {n: token for token, n in changes["vocab"]} if "vocab" in changes else self._tokens
        ids = None
        if kind in ("split", "encode"):
            ids = self.ids(given, kind == "encode", changes)
        elif kind == "special" and given in ("bos_token", "eos_token") and self._source_has(given):
            ids = [settings[f"{given}_id"]]
        elif kind == "size":
            return {"size": max(tokens, default=-1) + 1}
        elif kind == "token":
            return {"token": tokens.get(given)}
        elif kind in ("block", "words"):
            numbers = range(given * BLOCK, min((given + 1) * BLOCK, max(tokens, default=-1) + 1))
            found: Answer = {"vocabulary": [str(tokens.get(number)) for number in numbers]}
            if not tokenizer.why_not_rebuilt(settings):
                decode = self._tokenizer(changes).decode
                found["words"] = [decode([number], skip_special_tokens=False) for number in numbers]
                if kind == "block":
                    found["ids"] = self.ids("\n".join(found["words"]), False, changes)
            return found if kind == "words" else {name: digest(value) for name, value in found.items()}
        return None if ids is None else {"ids": ids, "tokens": [tokens.get(number, "") for number in ids]}

    def _source_has(self, special: str) -> bool:
        """Where the tokenizer names none, the converter takes the config's."""
        return self._source is None or self.conventions.get(special) is not None

    def _chat(self, template: str | dict[str, str] | None, chat: dict[str, Any]) -> Answer:
        from transformers.utils.chat_template_utils import render_jinja_template

        settings, options = self.settings or {}, dict(chat)
        if isinstance(template, dict):
            template = template.get("tool_use" if "tools" in chat else "default") or template.get("default")
        if not template:
            return {"error": "it has no chat template"}
        options |= {name: self._tokens.get(settings[f"{name}_id"], "") for name in ("bos_token", "eos_token")}
        try:  # in the library's sandbox
            rendered = render_jinja_template([options.pop("messages")], chat_template=template, **options)
        except Exception as error:  # to refuse a chat is behaviour too
            raise_if_out_of_resources(error)
            return {"error": one_line(error, 120)}
        text = rendered[0][0]
        # llama.cpp takes a first BOS out of the text where its tokenizer will add one.
        start = options["bos_token"] if settings["add_bos_token"] else ""
        ids = self.ids(text.removeprefix(start), True)
        return {"text": text, **({} if ids is None else {"ids": ids})}


class InFileTerms(Source):
    """The source's stages, with the settings that a correct file would have, so that they can be put in."""

    def __init__(self, source: Source, file: FileStages) -> None:
        self._source, self._file = source, file

    def describe(self, stage: str) -> Description | None:
        described = self._source.describe(stage)
        if stage != "tokenizer" or described is None or described.problem:
            return described and replace(described, library=None)
        return self._tokenizer

    def ask(
        self, stage: str, questions: Sequence[Question], settings: Settings | None = None
    ) -> list[Answer | None]:
        return self._source.ask(stage, questions)

    @cached_property
    def _tokenizer(self) -> Description:
        theirs, file = self._file.conventions, self._file.settings or {}
        asked = [Question.of(kind, "Hello") for kind in ("split", "encode")]
        asked += [Question.of("special", name) for name in ("bos_token", "eos_token")]
        plain, whole, start, end = ((answer or {}).get("ids", []) for answer in self.ask("tokenizer", asked))
        settings: dict[str, Any] = {
            "add_bos_token": whole[: len(plain)] != plain,
            "add_eos_token": whole[-len(plain) :] != plain,
            **{key: ids[0] for key, ids in (("bos_token_id", start), ("eos_token_id", end)) if ids},
        }
        if theirs and theirs["model"].get("type") == "BPE":
            added = [{"id": token["id"], "content": token["content"]} for token in theirs["added_tokens"]]
            tokens = {n: token for token, n in theirs["vocab"]} | {t["id"]: t["content"] for t in added}
            settings["vocab"] = [[tokens[number], number] for number in sorted(tokens)]
            settings["added_tokens"] = added
            settings["merges"] = [" ".join(pair) for pair in theirs["merges"]]
            settings["add_space_prefix"] = tokenizer.adds_space(theirs)
            if "pre" in file and (rule := tokenizer.rule_like(theirs, TEXTS, file["pre"])):
                settings["pre"] = rule
        return Description(settings)


def in_file_terms(results: dict[str, Result], files: Sequence[FileStages], side: str) -> dict[str, Result]:
    """With the file's own keys in each fix, and what could not be tried."""
    results = {n: replace(r, findings=[_reworded(f, side) for f in r.findings]) for n, r in results.items()}
    if (result := results.get("tokenizer")) is None:
        return results
    if untested := next(filter(None, (file.untested for file in files)), None):
        reason = f"no text was split, as {untested}; llama-cpp-python, if installed, would be used"
        results["tokenizer"] = replace(result, status="inconclusive", reason=reason)
    conventions = files[-1].conventions
    if tokenizer.composes_accents(conventions):
        result.notes.append(
            "The source's tokenizer composes accents (NFC), which llama.cpp does for no file. "
            "Texts were composed for both sides."
        )
    if (files[-1].settings or {}).get("add_space_prefix") and "Metaspace" in str(
        conventions.get("pre_tokenizer")
    ):
        result.notes.append(
            "llama.cpp adds a space before every text and after each special token, and the source's "
            "tokenizer only where there is none. No file can change that, so both were run its way."
        )
    return results


def _reworded(finding: Finding, side: str) -> Finding:
    stage, _, name = (finding.where or "").partition(".")
    due = finding.evidence.get("a" if side == "b" else "b")
    if "a" not in finding.evidence:
        return finding
    if stage == "chat-template":
        fix = "Convert it again, or write a copy: gguf-new-metadata --chat-template-file TEMPLATE FILE NEW"
    elif stage != "tokenizer":
        return finding
    elif name == "pre":
        fix = f"Convert the model again, or write a copy: gguf-new-metadata --pre-tokenizer {due} FILE NEW"
    elif isinstance(due, int):
        fix = (
            f"Convert the model again, or run {side} with --override-kv "
            f"tokenizer.ggml.{name}={type(due).__name__}:{json.dumps(due)}"
        )
    else:
        fix = (
            f"Convert the model again, with the tokenizer that gives tokenizer.ggml.{_KEYS.get(name, name)}."
        )
    message = finding.message
    return replace(finding, fix=fix, message=f"tokenizer.ggml.{message}" if name == "pre" else message)
