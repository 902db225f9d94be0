"""A causal model that follows no library's conventions: a module or function from ids to logits."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from stillsame.backends.torch.decoding.values import logits_in, tokens_in
from stillsame.backends.torch.state.reachable import named_modules
from stillsame.core.capabilities.decoding import Request, Tokens
from stillsame.errors import UsageError, one_line, raise_if_out_of_resources

_NEW_TOKENS = 12
_OWN_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class PlainModel:
    batches = False

    def __init__(self, request: Request, prompt: Tokens, device: torch.device | None) -> None:
        self._model, self._device = request.model, device
        self.prompt = prompt
        self.root = named_modules(request.model).get("")
        self.notes: list[str] = []
        self.config: dict[str, Any] = {}
        self._options = {} if request.generate else self._own_options(request)
        self._form: Callable[[Tokens], Any] = self._row

    def _row(self, ids: Tokens) -> torch.Tensor:
        return torch.tensor([ids], device=self._device)

    def _column(self, ids: Tokens) -> torch.Tensor:
        return self._row(ids).T

    def prepare(self, as_found: Callable[[], object]) -> None:
        """Find by experiment how the model takes its ids."""

        def tried(form: Callable[[Tokens], Any], ids: Tokens) -> torch.Tensor:
            as_found()
            self._form = form
            return self.forward([ids])[0]

        errors: list[Exception] = []
        forms: list[Callable[[Tokens], Any]] = [self._row, lambda ids: np.array([ids]), list]
        for form in [*forms, lambda ids: self._row(ids)[0]]:
            try:
                tried(form, self.prompt)
                break
            except Exception as error:
                raise_if_out_of_resources(error)
                errors.append(error)
        else:
            raise UsageError(
                f"the model cannot score the prompt ({one_line(errors[0], 160)}). Check the prompt's ids, "
                "and pass a model or function from ids [batch, length] to logits [batch, length, vocabulary]."
            ) from errors[0]

        def reads_context(form: Callable[[Tokens], Any]) -> bool:
            last = self.prompt[-1]
            return not torch.equal(*(tried(form, (first, last))[-1] for first in (0, 1)))

        # A model that takes time first sees a row of ids as a batch of one-token texts.
        try:
            if not errors and self.root is not None and not reads_context(form):
                form = self._column if reads_context(self._column) else form
        except Exception as error:  # it has no such layout
            raise_if_out_of_resources(error)
        self._form = form

    def forward(self, texts: Sequence[Tokens]) -> list[torch.Tensor]:
        (ids,) = texts
        output = self._model(self._form(ids))
        logits = logits_in(output)
        if logits is None:
            raise TypeError(f"it returns a {type(output).__name__} that holds no logits")
        if logits.numel() // logits.shape[-1] not in (1, len(ids)):
            raise TypeError(f"it returns the shape {list(logits.shape)} for {len(ids)} ids")
        return [logits.reshape(-1, logits.shape[-1])]

    def whole(self, returned: Tokens) -> Tokens:
        return returned

    def generate(self, count: int) -> list[Tokens]:
        texts = [
            tokens_in(self._model.generate(self._row(self.prompt), **self._options)) for _ in range(count)
        ]
        if None in texts:
            raise UsageError(f"model.generate does not return token ids. {_PASS_A_LOOP}")
        return [text for text in texts if text is not None]

    def _own_options(self, request: Request) -> dict[str, Any]:
        """For a method like `generate(ids, max_new_tokens, temperature=1.0, top_k=None)`."""
        if not isinstance(self._model, nn.Module) or not callable(getattr(self._model, "generate", None)):
            raise UsageError(f"the model has no generate method. {_PASS_A_LOOP}")
        method: Any = self._model.generate
        taken = dict(list(inspect.signature(method).parameters.items())[1:])
        options = {"max_new_tokens": _NEW_TOKENS} if "max_new_tokens" in taken else {}
        options.update((k, v) for k, v in request.settings.items() if k != "do_sample" or k in taken)
        if options.get("top_k") == 0 and "top_k" in taken and taken["top_k"].default is None:
            del options["top_k"]
        try:
            inspect.signature(method).bind(None, **options)
        except TypeError as error:
            raise UsageError(f"model.generate cannot be called ({error}). {_PASS_A_LOOP}") from None
        defaults = {name: taken[name].default for name in (*_OWN_SETTINGS, "do_sample") if name in taken}
        self.config = {name: value for name, value in defaults.items() if isinstance(value, int | float)}
        return options


_PASS_A_LOOP = "Pass generate=, a function from the prompt's ids to the whole text's."
