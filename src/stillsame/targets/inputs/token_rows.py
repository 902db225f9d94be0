"""Rows of token ids for a language model that takes no tensors, such as a GGUF file."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stillsame.errors import StepFailed, UsageError
from stillsame.stages.probes import Probes
from stillsame.stages.source import Question, Source
from stillsame.targets.inputs.examples import Examples
from stillsame.targets.inputs.files import Replay, read_inputs
from stillsame.targets.target import Trust
from stillsame.wording import count

# With padding. Each experiment runs them all once.
MOST_TOKENS = 8192
_MOST_TEXTS = 200
_MADE_LENGTH = 64

PASSAGES = (
    "The ferry leaves the harbour at seven each morning, unless the wind is from the north. On those days "
    "the islanders wait in the cafe by the pier, drink tea, and argue about whether a bridge would ever pay "
    "for itself. The captain, who has made the crossing for thirty years, says nothing and watches the sky.",
    "Question: A train covers 180 km in 2.5 hours. What is its average speed?\nAnswer: Speed is distance "
    "divided by time, so the average speed is 180 / 2.5 = 72 km per hour. At that speed, the train would "
    "need another 50 minutes for the remaining 60 km.",
    'def median(values):\n    """Return the middle value of a list."""\n    ordered = sorted(values)\n'
    "    middle = len(ordered) // 2\n    if len(ordered) % 2 == 1:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "Plants make their own food from light, water and carbon dioxide. The process, called photosynthesis, "
    "takes place in the leaves and gives off oxygen. Animals cannot do this, so they depend on plants, "
    "either by eating them or by eating other animals that do. Without sunlight, almost all life on Earth "
    "would end.",
)


@dataclass(frozen=True)
class TokenRows:
    rows: list[list[int]]
    probes: Probes
    notes: list[str]


def token_rows(
    inputs: object,
    batches: Iterable[object] | None,
    files: Sequence[Path],
    trust: Trust,
    limits: tuple[int, int],
    tokenizers: Sequence[Source],
) -> TokenRows:
    """`limits` are the vocabulary's size and the longest row. The first tokenizer that works is used."""
    vocabulary, longest = limits
    rows: list[list[int]] = []
    texts, chats, notes = list[Any](), list[Any](), list[str]()
    for kind, item in given_items(inputs, batches, files, trust):
        if kind == "tokens":
            row = item
        elif (row := _encoded(item, tokenizers)) is None:
            lack = "tokenizer" if kind == "text" else "chat template"
            raise UsageError(f"Neither side has a {lack} that takes these inputs. Give token ids.")
        else:
            (texts if kind == "text" else chats).append(item)
        if len(row) > (limit := min(longest, MOST_TOKENS)):
            raise UsageError(f"An input has {len(row):,} tokens, over the limit of {limit:,}. Shorten it.")
        if outside := [token for token in row if not 0 <= token < vocabulary]:
            raise UsageError(f"The inputs hold the id {outside[0]}, and there are {vocabulary:,} tokens.")
        if max(map(len, [*rows, row])) * (len(rows) + 1) > MOST_TOKENS:
            notes.append(
                f"Only the first {count(len(rows), 'input')} were run, to stay within {MOST_TOKENS:,} tokens."
            )
            break
        rows += [row] if row else []
    if rows:
        return TokenRows(rows, Probes(texts[:_MOST_TEXTS], chats[:_MOST_TEXTS]), notes)
    if inputs is not None or files or batches is not None:
        raise UsageError("The inputs hold no tokens. Give some text or token ids, or leave the inputs out.")
    length = min(longest, _MADE_LENGTH)
    rows = [(_encoded(text, tokenizers) or [])[:length] for text in PASSAGES]
    if not all(rows) or max(map(max, rows)) >= vocabulary:
        rows = np.random.default_rng(0).integers(vocabulary, size=(len(PASSAGES), length)).tolist()
        notes.append("The inputs are seeded random tokens, for want of a tokenizer.")
    return TokenRows(rows, Probes(), notes)


def _encoded(item: str | list[Any], tokenizers: Sequence[Source]) -> list[int] | None:
    """Of a text or a chat."""
    stage, question = "tokenizer", Question.of("encode", item)
    if not isinstance(item, str):
        chat = {"messages": item, "add_generation_prompt": item[-1].get("role") != "assistant"}
        stage, question = "chat-template", Question.of("chat", chat)
    for source in tokenizers:
        try:
            described = source.describe(stage)
            usable = described is not None and described.problem is None
            (answer,) = source.ask(stage, [question]) if usable else [None]
        except StepFailed:  # the tokenizer check says so
            continue
        if answer and "ids" in answer:
            return list(answer["ids"])
    return None


def given_items(
    inputs: object, batches: Iterable[object] | None, files: Sequence[Path], trust: Trust
) -> Iterator[tuple[str, Any]]:
    """Each "text", "chat" or row of "tokens" that the user gave, with that word."""
    given = [batch for batch in (inputs,) if batch is not None]
    return _items(itertools.chain(given, batches or (), (read_inputs(file, trust) for file in files)))


def _items(batches: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for batch in batches:
        if isinstance(batch, Replay):
            yield from _items(batch.batches)
        elif isinstance(batch, Examples):
            if batch.kind in ("image", "audio"):
                raise UsageError(
                    f"A GGUF file or a server is run on text alone, and {batch.path} holds none. Give texts."
                )
            yield from ((batch.kind, example.value) for example in batch)
        elif isinstance(batch, str):
            yield "text", batch
        elif isinstance(batch, list) and all(isinstance(item, str) for item in batch):
            yield from (("text", text) for text in batch)
        else:
            yield from (("tokens", row) for row in _unpadded(batch))


def _unpadded(batch: Any) -> Iterator[list[int]]:
    named = (
        batch if isinstance(batch, Mapping) else {"input_ids": batch[0] if type(batch) is tuple else batch}
    )
    try:
        ids = np.atleast_2d(_listed(named["input_ids"]))
        real = np.atleast_2d(_listed(named.get("attention_mask", np.ones(ids.shape)))) != 0
        fits = ids.ndim == 2 and ids.dtype.kind in "iu" and real.shape == ids.shape
    except (KeyError, ValueError):
        fits = False
    if not fits or named.keys() - {"input_ids", "attention_mask", "use_cache"}:
        raise UsageError(
            "A GGUF file or a server takes texts, or integer input_ids with any attention_mask. Give those."
        )
    return (row[keep].tolist() for row, keep in zip(ids, real, strict=True))


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values
