"""The `chat-template` check: do both sides make the same prompt of a conversation?"""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stillsame.comparison.result import Result
from stillsame.report import Finding
from stillsame.stages.effect import Network, as_tokens, effect
from stillsame.stages.probes import CHAT_WITH_PICTURE, CHATS, Probes
from stillsame.stages.source import Answer, Question, Source
from stillsame.stages.trial import Cause, Difference, Trial
from stillsame.wording import count

_MOST_LINES = 12
_WIDEST_LINE = 120


def questions(probes: Probes, sources: Sequence[Source]) -> dict[Question, str]:
    """Each with the words for it."""
    chats = dict(CHATS)
    if all(source.describe("preprocessing") for source in sources):
        chats |= CHAT_WITH_PICTURE
    for number, messages in enumerate(probes.chats, 1):
        replies = bool(messages) and messages[-1].get("role") == "assistant"
        chats[f"your chat {number}"] = {"messages": list(messages), "add_generation_prompt": not replies}
    date = {} if any(source.reads_clock for source in sources) else {"undated": True}
    return {
        Question.of("chat", {"add_generation_prompt": True, **chat, **date}): name
        for name, chat in chats.items()
    }


def judge(trial: Trial, probes: Probes, network: Network | None) -> Result:
    if all(side.get("chat_template", True) is None for side in trial.settings):
        return Result.does_not_apply("neither side has a chat template")
    trial = replace(trial, agree=_agree)
    named = questions(probes, trial.sources)
    asked = trial.with_recorded(named)
    compared = trial.compared(asked)
    findings = [_finding(trial, cause, named, len(compared), network) for cause in trial.causes(asked)]
    doubled, notes = _doubled_start(trial, compared[0], network) if compared else ([], [])
    result = trial.result([*findings, *doubled], count(len(compared), "chat") if compared else None)
    return replace(result, notes=notes)


def _agree(a: Answer, b: Answer) -> bool:
    # llama.cpp leaves the first token out of the text, and adds it while tokenizing.
    return a.get("text") == b.get("text") or ("ids" in a and a["ids"] == b.get("ids"))


def _finding(
    trial: Trial, cause: Cause, named: dict[Question, str], total: int, network: Network | None
) -> Finding:
    first = cause.differences[0]
    answers = list(zip(trial.names, (first.a, first.b), strict=True))
    example = [["chat", f"with {named.get(first.question, 'messages of your own')}"]]
    if refusals := [[name, f"refuses it: {x['error']}"] for name, x in answers if "error" in x]:
        example += refusals
    else:
        example += _diff(first.a.get("text", ""), first.b.get("text", ""), trial.names)
    pairs = ((as_tokens(d.a), as_tokens(d.b)) for d in cause.differences if "ids" in d.a and "ids" in d.b)
    message = f"the template gives a different prompt for {len(cause.differences)} of {count(total, 'chat')}"
    return trial.finding(cause, message, {"example": example, **effect(network, pairs)})


def _diff(a: str, b: str, names: tuple[str, str]) -> list[list[str]]:
    """The lines that differ, each labelled with its side, and one line around them."""
    ours, theirs = a.splitlines(keepends=True), b.splitlines(keepends=True)

    def rows() -> Iterator[list[str]]:
        for group in difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_grouped_opcodes(1):
            for change, i, j, k, m in group:
                if change == "equal":
                    yield from (["both", _clipped(line, 0)] for line in ours[i:j])
                    continue
                same = itertools.takewhile(
                    lambda pair: pair[0] == pair[1],
                    zip("".join(ours[i:j]), "".join(theirs[k:m]), strict=False),
                )
                skip = max(0, len(list(same)) - _WIDEST_LINE // 2)
                for name, lines in zip(names, (ours[i:j], theirs[k:m]), strict=True):
                    yield from ([name, _clipped(line, 0 if n else skip)] for n, line in enumerate(lines))

    found = list(rows())
    more = [["", f"and {count(len(found) - _MOST_LINES, 'more line')}"]] if len(found) > _MOST_LINES else []
    return found[:_MOST_LINES] + more


def _clipped(line: str, start: int) -> str:
    return (
        "..." * bool(start)
        + repr(line[start : start + _WIDEST_LINE])
        + "..." * (len(line) > start + _WIDEST_LINE)
    )


def _doubled_start(
    trial: Trial, chat: Difference, network: Network | None
) -> tuple[list[Finding], list[str]]:
    """A template that writes the BOS token, before a tokenizer that adds one too."""
    doubles, may_double = [], []
    starts = [_ids(source, Question.of("special", "bos_token")) for source in trial.sources]
    start = next(filter(None, starts), None)
    if start is None or "error" in chat.a or "error" in chat.b:
        return [], []
    for name, source, answer in zip(trial.names, trial.sources, (chat.a, chat.b), strict=True):
        ids = answer.get("ids", [])
        if ids[:2] == start * 2:
            doubles.append(name)
        elif ids[:1] == start == _ids(source, Question.of("encode", "Hello"))[:1]:
            may_double.append(name)
    if len(doubles) == 1 and "ids" in chat.a and "ids" in chat.b:
        example = [
            [name, f"{x['ids'][:6]} ..."] for name, x in zip(trial.names, (chat.a, chat.b), strict=True)
        ]
        finding = Finding(
            check=trial.stage,
            kind="doubled-bos",
            where=trial.stage,
            message=f"the prompts of {doubles[0]} start with the BOS token twice",
            evidence={"example": example, **effect(network, [(as_tokens(chat.a), as_tokens(chat.b))])},
            fix="Let either the template or the tokenizer add it, not both.",
        )
        return [finding], []
    if doubles:
        return [], [f"The chat prompts of {' and '.join(doubles)} start with the BOS token twice."]
    if len(may_double) == 1:
        return [], [
            f"In {may_double[0]} both the chat template and the tokenizer add the BOS token, so it is "
            "doubled if a rendered prompt is tokenized without add_special_tokens=False."
        ]
    return [], []


def _ids(source: Source, question: Question) -> list[int]:
    (answer,) = source.ask("tokenizer", [question]) if source.describe("tokenizer") else [None]
    return list((answer or {}).get("ids", []))
