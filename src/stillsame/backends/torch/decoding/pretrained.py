"""A transformers model that can generate: decoder-only, or an encoder and a decoder."""

from __future__ import annotations

import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stillsame.core.capabilities.decoding import Request, Tokens
from stillsame.core.runner import Inputs
from stillsame.errors import (
    NotApplicable,
    StepFailed,
    UsageError,
    is_coding_error,
    one_line,
    raise_if_out_of_resources,
)
from stillsame.portable.pretrained import effective_settings

_NEW_TOKENS = 16
_FEW_TOKENS = 4
_LONGEST_MADE_PROMPT = 12
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_TEXT_INPUTS = frozenset({"input_ids", "attention_mask", "token_type_ids", "position_ids", "labels"})


def generating_part(model: object) -> Any:
    """The model, or the one inside a wrapper such as an adapter's, if transformers can decode from it."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or not isinstance(model, nn.Module) or not hasattr(model, "generation_config"):
        return None
    if not hasattr(model, "generate"):
        return None
    inner: Any = next((module for module in model.modules() if isinstance(module, base)), None)
    return inner if inner is not None and inner.can_generate() else None


def tokenizer_of(model: object) -> Any:
    name = getattr(generating_part(model), "name_or_path", None)
    if not name:
        return None
    try:
        with _quiet():
            tokenizer = sys.modules["transformers"].AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
    except Exception:  # none is saved with the model; the callers do without
        return None
    # Given a folder with no tokenizer, transformers 5 builds one that knows only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None


class PretrainedModel:
    batches = True

    def __init__(self, request: Request, prompt: Tokens | Inputs, device: torch.device | None) -> None:
        self._model, self._device, self._settings = request.model, device, dict(request.settings)
        self.root = generating_part(request.model)
        self.notes: list[str] = []
        self.config = effective_settings(request.model.generation_config)
        self._two_parts = bool(self.root.config.is_encoder_decoder)
        self._signals: dict[str, Any] = {}
        self._encoded: Any = None
        self._prompt_is_made = isinstance(prompt, Inputs)
        self.given = self._prompt_in(prompt) if isinstance(prompt, Inputs) else prompt
        self.prompt = (self._start(),) if self._two_parts else self.given
        room = self._positions() - len(self.prompt)
        self._new = self._settings.get("max_new_tokens", min(_NEW_TOKENS, room))
        if request.generate is None and room < 1:
            raise UsageError(
                f"the prompt has {len(self.prompt):,} tokens, which leaves the model no room. Shorten it."
            )
        self.config["max_new_tokens"] = None if request.generate else self._new

    def _positions(self) -> int:
        config = self.root.config.get_text_config(decoder=True)
        limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), sys.maxsize)

    def _start(self) -> int:
        for name in ("decoder_start_token_id", "bos_token_id"):
            if isinstance(token := self.config.get(name), int):
                return token
        raise NotApplicable("the generation config names no token for the decoder to start from")

    def _prompt_in(self, inputs: Inputs) -> Tokens:
        """The first row of a batch that was made for the forward pass."""
        given = dict(zip(inspect.signature(self.root.forward).parameters, inputs.args, strict=False))
        given = {k: v[:1] for k, v in {**given, **inputs.kwargs}.items() if torch.is_tensor(v) and v.ndim}
        given = {k: v for k, v in given.items() if not k.startswith("decoder_") and k != "labels"}
        if "input_ids" in given and given["input_ids"].ndim == 2 and given.keys() <= _TEXT_INPUTS:
            ids = given["input_ids"]
            real = (
                ids[given["attention_mask"] != 0] if _same_shape(given.get("attention_mask"), ids) else ids[0]
            )
            longest = len(real) if self._two_parts else min(_LONGEST_MADE_PROMPT, self._positions() // 2)
            if len(real):
                return tuple(real[:longest].tolist())
        elif self._two_parts and self.root.main_input_name in given.keys() - {"input_ids"}:
            self._signals = given
            return ()
        raise NotApplicable("the inputs hold no plain prompt to decode from")

    def prepare(self, as_found: Callable[[], object]) -> None:
        try:
            if self._signals:  # sound or pictures: the encoder is most of the cost, so it runs once
                self._encoded = self.root.get_encoder()(**self._signals, return_dict=True)
            self.forward([self.prompt])
        except Exception as error:
            raise_if_out_of_resources(error)
            if self._prompt_is_made:
                kind = StepFailed if is_coding_error(one_line(error)) else NotApplicable
                raise kind(f"it cannot score a prompt alone ({one_line(error, 100)})") from error
            raise UsageError(
                f"the model cannot score the prompt ({one_line(error, 160)}). Check the prompt's ids."
            ) from error
        mixin = sys.modules["transformers"].GenerationMixin
        if self._signals and type(self.root).generate is not mixin.generate:
            self.notes.append(
                "Decoding was checked with transformers' common loop. "
                f"What {type(self.root).__name__}.generate adds around it was not."
            )

    def _tensor(self, rows: Sequence[Sequence[int]]) -> torch.Tensor:
        return torch.tensor(rows, device=self._device)

    def _text(self, rows: Sequence[Tokens]) -> dict[str, Any]:
        """Padded on the left for a decoder, and on the right for an encoder, as transformers asks."""
        width, pad = max(map(len, rows)), self._pad()

        def filled(row: Sequence[int], value: int) -> list[int]:
            filling = [value] * (width - len(row))
            return [*row, *filling] if self._two_parts else [*filling, *row]

        inputs = {"input_ids": self._tensor([filled(row, pad) for row in rows])}
        if self._takes("attention_mask"):
            inputs["attention_mask"] = self._tensor([filled([1] * len(row), 0) for row in rows])
        return inputs

    def _context(self, count: int) -> dict[str, Any]:
        if not self._signals:
            return self._text([self.given] * count)
        hidden = self._encoded.last_hidden_state
        inputs = {"encoder_outputs": type(self._encoded)(last_hidden_state=hidden.expand(count, -1, -1))}
        if (mask := self._signals.get("attention_mask")) is not None:
            inputs["attention_mask"] = mask.expand(count, -1)
        return inputs

    def _takes(self, name: str) -> bool:
        parameters = inspect.signature(self.root.forward).parameters
        return name in parameters or all(
            p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values()
        )

    def _pad(self) -> int:
        size = getattr(self.root.config.get_text_config(decoder=True), "vocab_size", sys.maxsize)
        end = self._settings.get("eos_token_id", self.config.get("eos_token_id"))
        known = (self.config.get("pad_token_id"), *(end if isinstance(end, list | tuple) else [end]))
        return next((token for token in known if isinstance(token, int) and 0 <= token < size), 0)

    def forward(self, texts: Sequence[Tokens]) -> list[torch.Tensor]:
        """The texts are of one length."""
        if self._two_parts:
            inputs = {**self._context(len(texts)), "decoder_input_ids": self._tensor(texts)}
        else:
            inputs = self._text(texts)
        with _quiet():
            return list(self._model(**inputs, use_cache=False, return_dict=True).logits)

    def whole(self, returned: Tokens) -> Tokens:
        """An encoder-decoder's loop may give the prompt, the start token, both or neither before its text."""
        if not self._two_parts:
            return returned
        if returned[: len(self.given)] == self.given:
            returned = returned[len(self.given) :]
        return returned if returned[:1] == self.prompt else self.prompt + returned

    def generate(self, count: int) -> list[Tokens]:
        options = {"max_new_tokens": self._new, **self._settings}
        if not options.get("do_sample", self.config.get("do_sample")):
            options = {name: value for name, value in options.items() if name not in _SAMPLING}
        elif "temperature" in options:
            options["temperature"] = float(options["temperature"])
        return self._decode(self._context(count), options)

    def step_by_step(self, *, padded: bool, cached: bool) -> Tokens | None:
        """A few greedy steps, for their logits."""
        new = min(_FEW_TOKENS, self._positions() - len(self.prompt) - padded)
        if new < 1 or (padded and (self._signals or not self._takes("attention_mask"))):
            return None
        extra = 1 if self._two_parts else min(3, self._positions() - len(self.prompt) - new)
        longer = (self.given * 4)[:extra] + self.given
        inputs = self._text([self.given, longer]) if padded else self._context(1)
        options: dict[str, Any] = {"do_sample": False, "num_beams": 1}
        options |= {"max_new_tokens": new, "min_new_tokens": new}
        if not cached:
            options |= {"use_cache": False, "cache_implementation": None}
        text = self._decode(inputs, options)[0]
        return text[extra:] if padded and not self._two_parts else text

    def _decode(self, inputs: dict[str, Any], options: dict[str, Any]) -> list[Tokens]:
        options = {"pad_token_id": self._pad(), **options, "num_return_sequences": 1}
        with _quiet():
            if self._signals:
                output = sys.modules["transformers"].GenerationMixin.generate(self.root, **inputs, **options)
            else:
                output = self._model.generate(**inputs, **options)
        return [tuple(row) for row in getattr(output, "sequences", output).tolist()]


def _same_shape(mask: torch.Tensor | None, ids: torch.Tensor) -> bool:
    return mask is not None and mask.shape == ids.shape


@contextmanager
def _quiet() -> Iterator[None]:
    """Its advice would be about our calls, not the user's."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
