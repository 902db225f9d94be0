"""vLLM: OpenAI's routes with token ids, and routes of its own for the tokenizer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stillsame.backends.servers.http import Connection, Refused
from stillsame.backends.servers.openai import TOP, OpenAiServer, completion_in
from stillsame.backends.servers.server import (
    Completion,
    Prompt,
    Token,
    ids_in,
    optional,
    step_of,
    template_request,
    typed,
)


class Vllm(OpenAiServer):
    engine = "vLLM"
    takes_ids = True

    def __init__(self, connection: Connection, model: str, listed: Mapping[str, Any]) -> None:
        super().__init__(connection, model, listed)
        self.context = optional(int, listed.get("max_model_len"))
        with suppress(Refused), connection.reply("/version") as reply:
            self.version = typed(str, reply["version"])

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        return self._ids({"prompt": text, "add_special_tokens": special})

    def render(self, chat: Mapping[str, Any]) -> dict[str, Any]:
        ids = self._ids(template_request({**chat, "messages": list(map(_as_sent, chat["messages"]))}))
        with self.connection.reply("/detokenize", {"model": self.model, "tokens": ids}) as reply:
            return {"text": typed(str, reply["prompt"]), "ids": ids}

    def _ids(self, body: dict[str, Any]) -> list[int]:
        with self.connection.reply("/tokenize", {"model": self.model, **body}) as reply:
            return ids_in(reply["tokens"])

    def complete(self, prompt: Prompt, count: int, seed: int | None = None) -> Completion:
        if isinstance(prompt, str):
            return super().complete(prompt, count, seed)
        own = {
            "prompt": list(prompt),
            "logprobs": TOP,
            "return_tokens_as_token_ids": True,
            "ignore_eos": True,
        }
        with self.connection.reply("/v1/completions", self.request(count, seed) | own) as reply:
            found = completion_in(reply)
            steps = [step_of(_id(s.token), ((_id(t), x) for t, x in s.top.items())) for s in found.steps]
            return replace(found, steps=steps)


def _id(token: Token) -> int:
    label, _, digits = str(token).partition(":")
    if label != "token_id":
        raise ValueError("tokens come as text, though ids were asked for")
    return int(digits)


def _as_sent(message: Mapping[str, Any]) -> dict[str, Any]:
    """The API takes a call's arguments as JSON text, where a template takes an object."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = dict(call.get("function") or {})
        if not isinstance(function.get("arguments"), str):
            function["arguments"] = json.dumps(function.get("arguments"))
        calls.append({**call, "function": function})
    return {**message, "tool_calls": calls} if calls else dict(message)
