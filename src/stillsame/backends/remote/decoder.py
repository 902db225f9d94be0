"""The worker's decoder, for the `generation` check. The loop's calls of the model are not watched."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from stillsame.backends.remote import messages
from stillsame.backends.remote.runner import RemoteRunner
from stillsame.backends.torch.decoding.values import tokens_in
from stillsame.core.capabilities.decoding import (
    LayerResult,
    Logits,
    LoopFailed,
    Request,
    Rounded,
    Setup,
    Tokens,
    Watch,
)
from stillsame.core.runner import Inputs
from stillsame.errors import NotApplicable, StepFailed, UsageError

_LONGEST_MADE_PROMPT = 12


class RemoteDecoder:
    def __init__(self, request: Request) -> None:
        runner: RemoteRunner = request.model.runner
        prompt = _prompt_in(request) if isinstance(request.prompt, Inputs) else tokens_in(request.prompt)
        if not prompt or min(prompt) < 0:
            raise UsageError(
                "With --python, the prompt must be token ids. Give a list of ints, none below 0."
            )
        settings = json.dumps(dict(request.settings))
        self._session = runner.session("decoding", "open_decoder", prompt=prompt, settings=settings)
        setup = self._session.ask("setup")
        self.setup = Setup(
            prompt, **{**setup, "config": json.loads(setup["config"]), "notes": tuple(setup["notes"])}
        )

    def generate(self, seed: int, count: int) -> list[Tokens]:
        answer = self._session.ask("generate", seed, count)
        if failure := messages.to_failure(answer.get("failure")):
            raise LoopFailed(failure)
        return [tuple(text) for text in answer["texts"]]

    def logits(self, texts: Sequence[Tokens], last: Sequence[int]) -> list[Logits]:
        try:
            return list(self._session.ask("logits", list(texts), list(last)))
        except StepFailed as failure:  # its cause tells the core that the model itself refused the text
            raise StepFailed(str(failure)) from failure

    def rounded(self, text: Tokens, last: int) -> Rounded:
        return Rounded(*self._session.ask("rounded", text, last))

    def watch(self, how: Watch) -> None:
        return None

    def layers(self, text: Tokens) -> list[LayerResult]:
        return []

    def spelling(self, token: int) -> None:
        return None


def _prompt_in(request: Request) -> Tokens:
    """The first row of a batch that was made for the forward pass."""
    if not getattr(request.model, "generates", False):
        raise NotApplicable(
            "there is no prompt, nor a decoder-only transformers model with a generation config"
        )
    given: dict[str, Any] = {
        **dict(zip(["input_ids"], request.prompt.args, strict=False)),
        **request.prompt.kwargs,
    }
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        raise NotApplicable("the inputs hold no plain prompt to decode from")
    real = ids[0][mask[0] != 0] if isinstance(mask, torch.Tensor) and mask.shape == ids.shape else ids[0]
    positions = getattr(request.model.config, "max_position_embeddings", None) or 2 * _LONGEST_MADE_PROMPT
    if not len(real):
        raise NotApplicable("the inputs hold no plain prompt to decode from")
    return tuple(real[: min(_LONGEST_MADE_PROMPT, positions // 2)].tolist())
