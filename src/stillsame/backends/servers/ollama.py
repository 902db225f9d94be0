"""Ollama, by its own routes: those under /v1 put any prompt into the template."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stillsame.backends.servers.http import Connection
from stillsame.backends.servers.llama_cpp import SAMPLING
from stillsame.backends.servers.server import Completion, Prompt, Server, number, optional, steps_in, typed
from stillsame.core.precision import PRECISIONS

_TOP = 20


class Ollama(Server):
    engine = "Ollama"
    normalises_text = False

    def __init__(self, connection: Connection, model: str, listed: Mapping[str, Any]) -> None:
        super().__init__(connection, model, listed)
        with connection.reply("/api/version") as reply:
            self.version = typed(str, reply["version"])
        with connection.reply("/api/show", {"model": model}) as shown:
            level = str(shown["details"].get("quantization_level")).lower()
            self.precisions = (level,) if level in PRECISIONS else ()
            # It shows the Modelfile's parameters, and not its own defaults.
            for name, *values in map(str.split, filter(str.strip, shown.get("parameters", "").splitlines())):
                if name in SAMPLING:
                    self.sampling[SAMPLING[name]] = number(float(values[0]))

    def render(self, chat: Mapping[str, Any]) -> dict[str, Any] | None:
        # It goes on with a last message of the assistant, and has its own forms for tools and thinking.
        plain = chat.keys() <= {"messages", "add_generation_prompt"}
        if not plain or chat["messages"][-1].get("role") == "assistant":
            return None
        body = {"messages": chat["messages"], "_debug_render_only": True, "options": {"num_predict": 1}}
        with self.connection.reply("/api/chat", {"model": self.model, "stream": False, **body}) as reply:
            text = optional(str, (reply.get("_debug_info") or {}).get("rendered_template"))
            return None if text is None else {"text": text}

    def complete(self, prompt: Prompt, count: int, seed: int | None = None) -> Completion:
        off = {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
        options = {**off, "temperature": int(seed is not None), "seed": seed or 0, "num_predict": count}
        body = {"prompt": prompt, "raw": True, "logprobs": True, "top_logprobs": _TOP, "options": options}
        with self.connection.reply("/api/generate", {"model": self.model, "stream": False, **body}) as reply:
            read, written = (optional(int, reply.get(key)) for key in ("prompt_eval_count", "eval_count"))
            found = Completion(typed(str, reply["response"]), steps_in(reply.get("logprobs")), read, written)
        # It leaves out tokens that make no whole character, and does not say where. A shorter text has none.
        if 0 < len(found.steps) < min(written or 0, count):
            return self.complete(prompt, len(found.steps), seed)
        return found
