"""The `tokenizer` check: do both sides encode, decode, pad and truncate alike?"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stillsame.comparison.result import Result
from stillsame.portable.stages.text import BLOCK, SPECIAL_TOKENS
from stillsame.report import Finding
from stillsame.stages.effect import Network, as_tokens, effect
from stillsame.stages.probes import SENTENCE, TEXTS, Probes
from stillsame.stages.source import Answer, Question, Settings, Source
from stillsame.stages.trial import Cause, Difference, Trial, equal_answers
from stillsame.wording import count

_VOCABULARY = ("vocab", "added_tokens")
_SPLITTING = ("normalizer", "pre_tokenizer", "model", "merges", "split_special_tokens", *_VOCABULARY)
# By kind of question, most telling first: its place, what it shows, and the settings that bear on it.
_KINDS: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "split": ("splitting", "the same text gets different token ids", _SPLITTING),
    "token": ("vocabulary", "an id stands for a different token", _VOCABULARY),
    "size": ("vocabulary", "the vocabularies have different sizes", _VOCABULARY),
    "block": ("vocabulary", "some tokens, or texts made of them, get different ids", _SPLITTING),
    "encode": ("special_tokens", "different special tokens are added to a text", ("post_processor",)),
    "pair": (
        "special_tokens",
        "a pair of texts is joined differently",
        ("post_processor", "model_input_names"),
    ),
    "special": ("special_tokens", "a special token differs", SPECIAL_TOKENS),
    "pad": ("padding", "a batch is padded differently", ("padding_side", "pad_token")),
    "truncate": ("truncation", "a long text is cut on the other side", ("truncation_side",)),
    "limit": ("truncation", "a long text is cut at a different length", ("model_max_length",)),
    "decode": (
        "decoding",
        "the same ids decode to a different text",
        ("decoder", "clean_up_tokenization_spaces"),
    ),
}
_ON_TEXT = ("split", "encode", "decode")
_MOST_ADDED_TOKENS = 24
_MOST_TOKENS_SHOWN = 16
_SHRINKING_ROUNDS = 24


def questions(probes: Probes, settings: list[Settings]) -> list[Question]:
    texts = [*TEXTS, *(text for side in settings for text in _with_added_tokens(side)), *probes.texts]
    asked = [Question.of(kind, text) for text in texts for kind in ("split", "decode")]
    asked += [Question.of("encode", text) for text in (SENTENCE, "Hello", "", *probes.texts)]
    asked += [Question.of("special", name) for name in SPECIAL_TOKENS]
    asked += [Question.of("pair", "Hello", "world"), Question.of("pad", "Hello", SENTENCE)]
    return list(
        dict.fromkeys([*asked, Question.of("truncate", SENTENCE), *map(Question.of, ("limit", "size"))])
    )


def blocks(source: Source) -> list[Question]:
    """Questions that cover the whole vocabulary."""
    (answer,) = source.ask("tokenizer", [Question.of("size")])
    return [Question.of("block", n) for n in range(-(-(answer or {}).get("size", 0) // BLOCK))]


def _added_tokens(settings: Settings) -> list[dict[str, Any]]:
    added = settings.get("added_tokens")
    return [token for token in added if isinstance(token, dict)] if isinstance(added, list) else []


def _around(token: dict[str, Any]) -> str:
    """Whether it takes the spaces beside it, counts within a word, and is matched in either case."""
    text = str(token.get("content"))
    return f"{text}a {text} b{text}\nc {text.swapcase()}"


def _with_added_tokens(settings: Settings) -> list[str]:
    added, half = _added_tokens(settings), _MOST_ADDED_TOKENS // 2
    return [_around(token) for token in (*added[:half], *added[-half:])]


def judge(trial: Trial, probes: Probes, network: Network | None) -> Result:
    trial = replace(trial, agree=_agree)
    asked = trial.with_recorded(questions(probes, list(trial.settings)))
    if trial.edited is not None and set(trial.changed_settings).intersection(_SPLITTING):
        asked = list(dict.fromkeys([*asked, *_from_vocabulary(trial)]))
    parts = [
        part for cause in trial.causes(asked) for part in ([cause] if cause.setting else _by_place(cause))
    ]
    # A cause that changes ordinary text comes before one that takes a rare character.
    ordinary = {Question.of(kind, text) for kind in ("split", "encode") for text in (SENTENCE, *probes.texts)}
    parts.sort(key=lambda part: ordinary.isdisjoint(d.question for d in part.differences))
    findings = [_finding(trial, part, network) for part in parts]
    texts = {d.question.arguments[0] for d in trial.compared(asked) if d.question.kind in _ON_TEXT}
    return trial.result(findings, count(len(texts), "text") if texts else None)


def _agree(a: Answer, b: Answer) -> bool:
    if "words" in a and a["words"] != b.get("words"):  # other texts were encoded, so the ids say nothing
        return bool(a.get("vocabulary") == b.get("vocabulary"))
    return equal_answers(a, b)


def _from_vocabulary(trial: Trial) -> Iterator[Question]:
    """Texts and ids that show what differs in the vocabulary, the merges or the added tokens."""
    ours, theirs = map(_added_tokens, trial.settings)
    lone = [token for token in ours if token not in theirs] + [token for token in theirs if token not in ours]
    for token in lone[:_MOST_ADDED_TOKENS]:
        yield from (Question.of(kind, _around(token)) for kind in ("split", "decode"))
    for block in trial.differences(max(map(blocks, trial.sources), key=len))[:2]:
        (number,) = block.question.arguments
        closer = [Question.of("token", n) for n in range(number * BLOCK, (number + 1) * BLOCK)]
        for side in (0, 1):
            (words,) = trial.answers(side, [Question.of("words", number)])
            closer += [Question.of("split", word) for word in (words or {}).get("words", ())]
        found = [difference.question for difference in trial.differences(list(dict.fromkeys(closer)))]
        yield from [*found[:4], *found[-4:]] or [block.question]


def _by_place(cause: Cause) -> Iterator[Cause]:
    """Apart, so that one difference does not hide another, and without those that only follow from one."""
    split = {d.question.arguments[0] for d in cause.differences if d.question.kind == "split"}
    places: dict[str, list[Difference]] = {}
    for difference in sorted(cause.differences, key=_rank):
        kind, arguments = difference.question.kind, difference.question.arguments
        follows = kind in ("encode", "pair", "decode") and arguments[0] in split
        if not follows:
            place = _KINDS[kind][0]
            places.setdefault("splitting" if split and place == "vocabulary" else place, []).append(
                difference
            )
    return (replace(cause, differences=differences) for differences in places.values())


def _rank(difference: Difference) -> tuple[int, bool, int]:
    question = difference.question
    return list(_KINDS).index(question.kind), question.arguments == [""], len(question.key)


def _finding(trial: Trial, cause: Cause, network: Network | None) -> Finding:
    first = _shrunk(trial, cause, min(cause.differences, key=_rank))
    place, message, suspects = _KINDS[first.question.kind]
    start = max(0, _parting(first.a.get("ids", ()), first.b.get("ids", ())) - _MOST_TOKENS_SHOWN // 2)
    example = [[name, _shown(x, start)] for name, x in zip(trial.names, (first.a, first.b), strict=True)]
    evidence = {
        "example": [*_given(first.question), *example],
        **effect(network, _encoded(trial, cause)),
    }
    if first.question.kind in _ON_TEXT:
        evidence["text"] = first.question.arguments[0]
    return trial.finding(cause, message, evidence, suspects=suspects, otherwise=place)


def _encoded(trial: Trial, cause: Cause) -> Iterator[tuple[Any, Any]]:
    """The texts that differ, as the network is given them."""
    kinds = {"split": "encode", "encode": "encode", "pair": "pair"}
    for question in (d.question for d in cause.differences if d.question.kind in kinds):
        whole = Question.of(kinds[question.kind], *question.arguments)
        for found in trial.differences([whole], cause.others):
            if found.a.get("ids") and found.b.get("ids"):
                yield as_tokens(found.a), as_tokens(found.b)


def _shrunk(trial: Trial, cause: Cause, difference: Difference) -> Difference:
    """Cuts pieces out of the text for as long as it still differs, and for the same reason."""
    kind = difference.question.kind
    if kind not in _ON_TEXT or kind == "encode":
        return difference
    size = len(difference.question.arguments[0])
    for _ in range(_SHRINKING_ROUNDS):
        (text,) = difference.question.arguments
        size = min(size, len(text) // 2)
        if not size:
            break
        cuts = (text[:start] + text[start + size :] for start in range(0, len(text), size))
        shorter = [Question.of(kind, cut) for cut in dict.fromkeys(cuts)][:32]
        found = trial.differences(shorter, cause.others)
        if cause.setting is not None:
            equalised = [name for name in trial.changed_settings if name in (cause.setting, *cause.others)]
            left = {d.question for d in trial.differences(shorter, equalised)}
            found = [d for d in found if d.question not in left]
        if found:
            difference = found[0]
        else:
            size //= 2
    return difference


def _parting(a: Any, b: Any) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _given(question: Question) -> list[list[str]]:
    kind, arguments = question.kind, question.arguments
    if kind == "block":
        return [["ids", f"{arguments[0] * BLOCK:,} to {(arguments[0] + 1) * BLOCK - 1:,}, as hashes"]]
    label = {"special": "token", "token": "id"}.get(kind, "text")
    return [[label, " and ".join(repr(argument)[:200] for argument in arguments)]] if arguments else []


def _shown(answer: Answer, start: int) -> str:
    if "error" in answer:
        return f"raises {answer['error']}"
    if "tokens at most" in answer:
        return (
            "no limit" if answer["tokens at most"] is None else f"at most {answer['tokens at most']} tokens"
        )
    rest = {key: value for key, value in answer.items() if value is not None or len(answer) == 1}
    parts = []
    if isinstance(ids := answer.get("ids"), list):
        part = slice(start, start + _MOST_TOKENS_SHOWN)
        words = [*map(repr, rest.pop("tokens", [])[part]), str(rest.pop("ids")[part])]
        parts = [
            " ".join(["..."] * bool(start) + words + ["..."] * (len(ids) > part.stop)) if ids else "none"
        ]
    return ", ".join([*parts, *(f"{key} {json.dumps(v, ensure_ascii=False)}" for key, v in rest.items())])
