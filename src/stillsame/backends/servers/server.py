"""What any server may offer, and what it gives back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from stillsame.backends.servers.http import Connection

T = TypeVar("T")
Token = int | str
"""An id after a prompt of ids, and else the token's text."""
Prompt = str | Sequence[int]

_LOWEST = -1e4


class Step(NamedTuple):
    token: Token
    top: dict[Token, float]
    """The log-probabilities of the most likely tokens, before any temperature or filter."""


@dataclass(frozen=True)
class Completion:
    text: str
    steps: Sequence[Step] = ()
    """Empty if the server gives text alone."""
    read: int | None = None
    """How many tokens the prompt came to."""
    written: int | None = None


class Server:
    """A method returns None if this engine has no such route."""

    engine = "an OpenAI-compatible server"
    takes_ids = False
    normalises_text = True
    """Its tokenizer can apply a Unicode normal form, which llama.cpp's cannot."""

    def __init__(self, connection: Connection, model: str, listed: Mapping[str, Any]) -> None:
        """`listed` is the model's entry in /v1/models."""
        self.connection, self.model = connection, model
        self.version: str | None = None
        self.context: int | None = None
        self.precisions: tuple[str, ...] = ()
        """What it may work in, going by what it says of itself. The finest comes first."""
        self.template: str | None = None
        """As Jinja."""
        self.end_token: str | None = None
        self.sampling: dict[str, float] = {}
        """Its defaults, under transformers' names."""
        self.chats_only = False
        """It reads a text prompt as a user's message."""

    def tokenize(self, text: str, *, special: bool) -> list[int] | None:
        """`special`: with the tokens that it adds to a prompt."""
        return None

    def render(self, chat: Mapping[str, Any]) -> dict[str, Any] | None:
        """From `messages` and the template's variables to the prompt's `text`, and its `ids` if known."""
        return None

    def complete(self, prompt: Prompt, count: int, seed: int | None = None) -> Completion:
        """Greedy, or with a seed drawn at temperature 1."""
        raise NotImplementedError

    def embed(self, texts: Sequence[str]) -> list[list[float]]:
        with self.connection.reply("/v1/embeddings", {"model": self.model, "input": list(texts)}) as reply:
            rows = sorted(reply["data"], key=lambda row: row["index"])
            vectors = [list(map(number, row["embedding"])) for row in rows]
            if len(vectors) != len(texts) or len(set(map(len, vectors))) != 1 or not vectors[0]:
                raise ValueError("there is not one vector for each text")
            return vectors


def typed(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise TypeError(f"{type(value).__name__} where {kind.__name__} belongs")
    return value


def optional(kind: type[T], value: Any) -> T | None:
    return None if value is None else typed(kind, value)


def ids_in(value: Any) -> list[int]:
    return [typed(int, item) for item in typed(list, value)]


def number(value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise ValueError(f"{str(value)[:20]} where a finite number belongs")
    return float(value)


def step_of(token: Any, top: Iterable[tuple[Any, Any]]) -> Step:
    """Tokens that are ruled out are left out, and so are two that are spelled alike."""
    kind: type[Token] = int if type(token) is int else str
    found: dict[Token, list[float]] = {}
    for other, value in top:
        if value != -math.inf and number(value) > _LOWEST:
            found.setdefault(typed(kind, other), []).append(float(value))
    return Step(typed(kind, token), {other: own[0] for other, own in found.items() if len(own) == 1})


def steps_in(entries: Any, key: str = "token") -> list[Step]:
    """The form of OpenAI's chat route, which llama-server and Ollama use too."""
    return [
        step_of(entry[key], ((x[key], x["logprob"]) for x in entry.get("top_logprobs") or ()))
        for entry in entries or ()
    ]


def template_request(chat: Mapping[str, Any]) -> dict[str, Any]:
    own = ("messages", "tools", "add_generation_prompt")
    variables = {name: value for name, value in chat.items() if name not in own}
    return {name: chat[name] for name in own if name in chat} | {"chat_template_kwargs": variables}
