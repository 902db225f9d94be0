"""Decoding settings: what the user may give, and what they come to with the model's own config."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from stillsame.core.capabilities.decoding import Tokens
from stillsame.errors import UsageError
from stillsame.wording import listing, suggestion

FILTERS = ("temperature", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class DecodingSettings:
    """Each default is off. The names are those of transformers."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: Tokens = ()
    begin_suppress_tokens: Tokens = ()
    bad_words_ids: tuple[Tokens, ...] = ()
    forced_bos_token_id: Tokens = ()
    forced_eos_token_id: Tokens = ()
    eos_token_id: Tokens = ()
    pad_token_id: Tokens = ()
    min_length: int = 0
    min_new_tokens: int = 0
    max_new_tokens: int = 0

    # No user sets these: they describe ways in which a loop may depart from the above.
    order: tuple[str, ...] = FILTERS
    top_p_edge: int = 0
    """So many more tokens than the nucleus holds."""
    penalty_form: Literal["usual", "unsigned", "new-only", "each-time"] = "usual"
    unseen: Tokens = ()
    """Tokens that may end a text without being returned, so how often they come says nothing."""

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def active(self) -> list[str]:
        """The settings that shape the next token's distribution."""
        names = (*(() if self.greedy else FILTERS), *_PROCESSORS)
        return [name for name in names if getattr(self, name) != getattr(OFF, name)]

    def __str__(self) -> str:
        parts = ["greedy decoding"] if self.greedy else []
        for name in self.active():
            value = getattr(self, name)
            parts.append(name if isinstance(value, tuple) else f"{name}={value:g}")
        return listing(parts, limit=12) or "plain sampling"


OFF = DecodingSettings()
_PROCESSORS = (
    "repetition_penalty",
    "no_repeat_ngram_size",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "min_length",
    "min_new_tokens",
)


def _number(low: float, high: float = math.inf, *, above: bool = False) -> Callable[[Any], bool]:
    def fits(value: Any) -> bool:
        if not isinstance(value, Real) or isinstance(value, bool) or not math.isfinite(value):
            return False
        return (float(value) > low if above else float(value) >= low) and float(value) <= high

    return fits


def _whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(_whole, value))


_Rule = tuple[Callable[[Any], bool], str]
_COUNT: _Rule = (_whole, "a whole number, or 0 for off")
_IDS: _Rule = (_ids, "a list of token ids")
_ID: _Rule = (lambda value: _whole(value) or _ids(value), "a token id or a list of them")
_RULES: dict[str, _Rule] = {
    "temperature": (_number(0), "a number above 0, or 0 for greedy decoding"),
    "top_k": _COUNT,
    "top_p": (_number(0, 1, above=True), "a number above 0 and at most 1, which is off"),
    "min_p": (_number(0, 1), "a number from 0, which is off, to 1"),
    "repetition_penalty": (_number(0, above=True), "a number above 0, or 1 for off"),
    "no_repeat_ngram_size": _COUNT,
    "suppress_tokens": _IDS,
    "begin_suppress_tokens": _IDS,
    "bad_words_ids": (
        lambda value: isinstance(value, list | tuple) and all(_ids(word) and word for word in value),
        "a list of lists of token ids",
    ),
    "forced_bos_token_id": _ID,
    "forced_eos_token_id": _ID,
    "eos_token_id": _ID,
    "pad_token_id": (_whole, "a token id"),
    "min_length": _COUNT,
    "min_new_tokens": _COUNT,
    "max_new_tokens": (lambda value: _whole(value) and value > 0, "a whole number above 0"),
    "do_sample": (lambda value: isinstance(value, bool), "True or False"),
}

# With the value that turns each off.
_NOT_MODELLED: dict[str, Any] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "constraints": None,
    "force_words_ids": None,
    "token_healing": False,
    "assistant_ensemble_weight": None,
}
_NOT_MODELLED_IN_SAMPLING: dict[str, Any] = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
}


def declared(given: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse mistakes, and spell out whether the settings ask for sampling."""
    known = [*_RULES, *_NOT_MODELLED, *_NOT_MODELLED_IN_SAMPLING]
    for name, value in given.items():
        if name not in known:
            hint = suggestion(name, known, otherwise=f"Choose from {listing(_RULES, limit=20)}.")
            raise UsageError(f"there is no decoding setting named {name!r}. {hint}")
        if value is not None and name in _RULES and not _RULES[name][0](value):
            raise UsageError(f"{name} is {value!r}. Give {_RULES[name][1]}.")
    settings = {name: value for name, value in given.items() if value is not None}
    if settings.get("temperature") == 0:
        settings["do_sample"] = False
        del settings["temperature"]
    elif any(settings.get(name) for name in FILTERS):
        settings.setdefault("do_sample", True)
    return settings


def effective(config: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[DecodingSettings, dict[str, Any]]:
    """The settings in force, and the active ones that cannot be modelled."""
    merged = {name: value for name, value in {**config, **given}.items() if value is not None}
    values = {name: _plain(name, merged[name]) for name in _RULES.keys() & merged.keys() - {"do_sample"}}
    if not merged.get("do_sample", True):
        values["temperature"] = 0.0
    if values.get("min_new_tokens"):
        values.pop("min_length", None)  # transformers lets the one replace the other
    settings = DecodingSettings(**values)
    others = _NOT_MODELLED if settings.greedy else {**_NOT_MODELLED, **_NOT_MODELLED_IN_SAMPLING}
    return settings, {name: merged[name] for name, off in others.items() if merged.get(name, off) != off}


def _plain(name: str, value: Any) -> Any:
    if not isinstance(off := getattr(OFF, name), tuple):
        return type(off)(value)
    if name == "bad_words_ids":
        return tuple(tuple(map(int, word)) for word in value)
    return (int(value),) if isinstance(value, Integral) else tuple(map(int, value))
