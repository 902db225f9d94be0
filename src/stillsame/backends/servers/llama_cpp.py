"""llama.cpp's llama-server, by its own routes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from stillsame.backends.servers.http import Connection
from stillsame.backends.servers.server import (
    Completion,
    Prompt,
    Server,
    ids_in,
    number,
    optional,
    steps_in,
    template_request,
    typed,
)
from stillsame.core.precision import PRECISIONS

SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
}
_TOP = 64
# It gives no log-probabilities for a token that ends within a character, and fails on a text that does.
# They are taken before the grammar applies.
_WHOLE_CHARACTERS = r"root ::= [\t\n -~]+"


class LlamaServer(Server):
    engine = "llama-server"
    takes_ids = True
    normalises_text = False

    def __init__(self, connection: Connection, model: str, listed: Mapping[str, Any]) -> None:
        super().__init__(connection, model, listed)
        with connection.reply(f"/props?model={quote(model, safe='')}") as props:
            defaults, meta = props["default_generation_settings"], listed.get("meta") or {}
            self.version = optional(str, props.get("build_info"))
            self.context = optional(int, defaults.get("n_ctx"))
            self.template = optional(str, props.get("chat_template")) or None
            self.end_token = optional(str, props.get("eos_token")) or None
            given = defaults.get("params") or {}
            self.sampling = {ours: round(number(given[x]), 6) for x, ours in SAMPLING.items() if x in given}
            bits = 8 * meta["size"] / meta["n_params"] if meta.get("n_params") else None
            self.precisions = precisions_of(str(props.get("model_path") or model), bits)

    def tokenize(self, text: str, *, special: bool) -> list[int]:
        body = {"model": self.model, "content": text, "add_special": special, "parse_special": True}
        with self.connection.reply("/tokenize", body) as reply:
            return ids_in(reply["tokens"])

    def render(self, chat: Mapping[str, Any]) -> dict[str, Any] | None:
        if chat["messages"][-1].get("role") == "assistant":  # it would go on with that message
            return None
        with self.connection.reply(
            "/apply-template", {"model": self.model, **template_request(chat)}
        ) as reply:
            text = typed(str, reply["prompt"])
        return {"text": text, "ids": self.tokenize(text, special=True)}

    def complete(self, prompt: Prompt, count: int, seed: int | None = None) -> Completion:
        body = {
            "model": self.model,
            "prompt": prompt if isinstance(prompt, str) else list(prompt),
            "n_predict": count,
            "n_probs": _TOP,
            "samplers": ["temperature"],
            "temperature": int(seed is not None),
            "seed": seed or 0,
            "grammar": _WHOLE_CHARACTERS,
            "ignore_eos": True,
            "cache_prompt": False,  # or the numbers would depend on earlier requests
            "post_sampling_probs": False,
            "stream": False,
        }
        with self.connection.reply("/completion", body) as reply:
            steps = steps_in(reply["completion_probabilities"], "token" if isinstance(prompt, str) else "id")
            return Completion(typed(str, reply["content"]), steps, typed(int, reply["tokens_evaluated"]))


def precisions_of(path: str, bits: float | None) -> tuple[str, ...]:
    """It states no type. The file's name usually does, and the bits of a weight must bear that out."""
    by_size = ("f32",) if (bits or 0) > 31 else ("f16", "bf16") if (bits or 0) > 15.9 else ()
    file = re.split(r"[/\\]", path)[-1].lower()
    named = [name for name in PRECISIONS if re.search(rf"(?<![a-z0-9]){name}(?![a-z0-9])", file)]
    if by_size:
        return tuple(name for name in by_size if name in named) or by_size
    if quantised := [name for name in named if PRECISIONS[name].quantised]:
        return (max(quantised, key=len),)
    return ("q8_0",) if bits and 8.5 <= bits < 8.7 else ()
