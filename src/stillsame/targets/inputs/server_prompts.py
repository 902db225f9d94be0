"""The prompts that a server is tried on."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stillsame.backends.servers.http import Refused
from stillsame.backends.servers.server import Server
from stillsame.errors import UsageError
from stillsame.stages.probes import Probes
from stillsame.stages.source import Source
from stillsame.targets.inputs.token_rows import PASSAGES, TokenRows, given_items, token_rows
from stillsame.targets.target import Trust
from stillsame.wording import count

NO_LIMIT = 2**30
# Past the 512 tokens that llama.cpp reads at a time.
_LONG = 1024
_MADE_TOKENS = 24
# The twin runs on all of them some forty times.
_MOST_TOKENS, _MOST_ROWS = 1024, 16
_MOST_TEXTS, _MOST_PROBES = 32, 200
_CUTS = 4
_CHARACTERS_A_TOKEN = 3


@dataclass(frozen=True)
class Texts:
    prompts: list[str]
    probes: Probes
    notes: list[str]


def texts(inputs: object, batches: Iterable[object] | None, files: Sequence[Path], trust: Trust) -> Texts:
    """For a side that has no tokenizer here. Chats go to the template alone."""
    items = list(itertools.islice(given_items(inputs, batches, files, trust), _MOST_PROBES))
    if any(kind == "tokens" for kind, _ in items):
        raise UsageError(
            "Token ids need a language model to score them. Give texts, or leave out the inputs."
        )
    own, chats = ([item for kind, item in items if kind == wanted and item] for wanted in ("text", "chat"))
    notes = [f"The first {_MOST_TEXTS} texts were sent as prompts."] * (len(own) > _MOST_TEXTS)
    notes += ["The chats were tried on the template alone, and built-in prompts on the network."] * bool(
        chats
    )
    words = [passage.split(" ") for passage in PASSAGES]
    made = [" ".join(row[: len(row) * n // _CUTS]).rstrip() for row in words for n in range(1, _CUTS + 1)]
    return Texts(own[:_MOST_TEXTS] or made, Probes(own, chats), notes)


def rows(
    inputs: object,
    batches: Iterable[object] | None,
    files: Sequence[Path],
    trust: Trust,
    limits: tuple[int, int],
    tokenizer: Source,
) -> TokenRows:
    """`limits` are the vocabulary's size and the longest row."""
    found = token_rows(inputs, batches, files, trust, limits, [tokenizer])
    if inputs is None and batches is None and not files:
        return replace(found, rows=[row[:_MADE_TOKENS] for row in found.rows])
    sizes = (n * longest for n, longest in enumerate(itertools.accumulate(map(len, found.rows), max), 1))
    kept = max(1, min(_MOST_ROWS, sum(size <= _MOST_TOKENS for size in sizes)))
    if kept == len(found.rows):
        return found
    note = f"Only the first {count(kept, 'input')} went through the network, which is run many times."
    return replace(found, rows=found.rows[:kept], notes=[note])


def require_room(server: Server, tokens: int) -> None:
    if server.context is not None and server.context <= tokens:
        raise UsageError(
            f"{server.connection.address} has a context of {count(server.context, 'token')}, and a prompt "
            f"with its answer needs {tokens + 1:,}. Start it with a longer context, or give shorter inputs "
            "or a smaller --max-length."
        )


def long_length(servers: Sequence[Server], asked: int | None, positions: int, answer: int) -> int:
    """The long prompt's, which leaves room for the answer. One that was asked for has to fit."""
    length = min(asked or _LONG, positions) - answer
    if asked is None:
        length = min(length, *((server.context or NO_LIMIT) - answer - 1 for server in servers))
    for server in servers:
        require_room(server, max(length, 1) + answer - 1)
    return max(length, 1)


def filler(characters: int) -> str:
    parts = (f"Part {number}. {text}\n\n" for number, text in enumerate(itertools.cycle(PASSAGES), 1))
    text = ""
    while len(text) < characters:
        text += next(parts)
    return text[:characters].rpartition(" ")[0].rstrip() or text[:characters]


def long_text(servers: Sequence[Server], asked: int | None) -> str:
    """Cut until each server that can count its tokens has room for it."""
    length = long_length(servers, asked, NO_LIMIT, 32)
    text = filler(_CHARACTERS_A_TOKEN * length)
    while (most := max(_tokens_in(text, server) for server in servers)) > length and len(text) > 1:
        text = filler(len(text) * length // most)
    return text


def _tokens_in(text: str, server: Server) -> int:
    try:
        return len(server.tokenize(text, special=True) or ())
    except Refused:  # a gateway may pass on OpenAI's routes alone
        return 0
