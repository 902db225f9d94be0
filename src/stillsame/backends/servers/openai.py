"""Any server with OpenAI's routes: /v1/completions, or else /v1/chat/completions."""

from __future__ import annotations

from typing import Any

from stillsame.backends.servers.http import Refused
from stillsame.backends.servers.server import Completion, Prompt, Server, optional, step_of, steps_in, typed

# OpenAI allows 20 in a chat and 5 in a completion, and some servers refuse any.
TOP = 20
_FEWER = (TOP, 5, 0)


class OpenAiServer(Server):
    _top: int | None = None

    def complete(self, prompt: Prompt, count: int, seed: int | None = None) -> Completion:
        """The first call finds out which route there is, and how many log-probabilities it gives."""
        if self._top is not None:
            return self._completed(prompt, count, seed, self._top)
        refusals = []
        for self.chats_only in (False, True):
            for top in _FEWER:
                try:
                    completion = self._completed(prompt, count, seed, top)
                except Refused as refusal:
                    refusals.append(refusal)
                    if refusal.no_such_route:
                        break
                else:
                    self._top = top
                    return completion
        self.chats_only = False
        raise next((refusal for refusal in reversed(refusals) if not refusal.no_such_route), refusals[-1])

    def _completed(self, prompt: Prompt, count: int, seed: int | None, top: int) -> Completion:
        body = self.request(count, seed)
        if self.chats_only:
            body["messages"] = [{"role": "user", "content": prompt}]
            body |= {"logprobs": True, "top_logprobs": top} if top else {}
        else:
            body |= {"prompt": prompt} | ({"logprobs": top} if top else {})
        with self.connection.reply(f"/v1/{'chat/' * self.chats_only}completions", body) as reply:
            return completion_in(reply)

    def request(self, count: int, seed: int | None) -> dict[str, Any]:
        sampling = {"temperature": 0} if seed is None else {"temperature": 1, "top_p": 1, "seed": seed}
        return {"model": self.model, "max_tokens": count, "stream": False, **sampling}


def completion_in(reply: Any) -> Completion:
    choice, usage = reply["choices"][0], reply.get("usage") or {}
    text = (choice["message"].get("content") or "") if "message" in choice else choice["text"]
    given = choice.get("logprobs") or {}
    if given.get("top_logprobs"):
        pairs = zip(given["tokens"], given["top_logprobs"], strict=True)
        steps = [step_of(token, (top or {}).items()) for token, top in pairs]
    else:
        steps = steps_in(given.get("content"))
    read, written = (optional(int, usage.get(key)) or None for key in ("prompt_tokens", "completion_tokens"))
    # Only an end token may be left out. After any other, it is not known what the steps follow.
    whole = (written or 0) - len(steps) <= (choice.get("finish_reason") != "length")
    usable = whole and any(len(step.top) > 1 for step in steps)
    return Completion(typed(str, text), steps if usable else (), read, written)
