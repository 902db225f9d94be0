"""SGLang, by its own /generate route."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stillsame.backends.servers.http import Connection, Refused
from stillsame.backends.servers.server import Completion, Prompt, Server, ids_in, optional, step_of, typed

_TOP = 64


class SgLang(Server):
    engine = "SGLang"
    takes_ids = True

    def __init__(self, connection: Connection, model: str, listed: Mapping[str, Any]) -> None:
        super().__init__(connection, model, listed)
        self.context = optional(int, listed.get("max_model_len"))
        with suppress(Refused), connection.reply("/get_server_info") as info:
            self.version = optional(str, info.get("version"))

    def tokenize(self, text: str, *, special: bool) -> list[int] | None:
        body = {"model": self.model, "prompt": text, "add_special_tokens": special}
        try:
            with self.connection.reply("/v1/tokenize", body) as reply:
                return ids_in(reply["tokens"])
        except Refused as refusal:
            if refusal.no_such_route:  # as in older releases
                return None
            raise

    def complete(self, prompt: Prompt, count: int, seed: int | None = None) -> Completion:
        as_text = isinstance(prompt, str)
        # Its log-probabilities come after the temperature, so greedy is one token kept at temperature 1.
        sampling = {"temperature": 1, "top_k": 1 if seed is None else -1, "top_p": 1, "min_p": 0}
        body = {
            **({"text": prompt} if as_text else {"input_ids": list(prompt)}),
            "sampling_params": {
                **sampling,
                "repetition_penalty": 1,
                "max_new_tokens": count,
                "ignore_eos": True,
            },
            "return_logprob": True,
            "top_logprobs_num": _TOP,
            "return_text_in_logprobs": as_text,
        }
        with self.connection.reply("/generate", body) as reply:
            meta, key = reply["meta_info"], 2 if as_text else 1  # each entry is [log-probability, id, text]
            pairs = zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
            steps = [step_of(chosen[key], ((x[key], x[0]) for x in top)) for chosen, top in pairs]
            return Completion(typed(str, reply.get("text", "")), steps, typed(int, meta["prompt_tokens"]))
