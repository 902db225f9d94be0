"""A transformers tokenizer and its chat template, in any version of that library."""

from __future__ import annotations

import json
from typing import Any

from .stage import Stage, digest, plain, shallow_copy

SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
BLOCK = 2000
"""The vocabulary is checked in blocks of this many ids."""
_PARTS = ("normalizer", "pre_tokenizer", "post_processor", "decoder", "added_tokens")
_ATTRIBUTES = (
    "padding_side",
    "truncation_side",
    "model_max_length",
    "model_input_names",
    "clean_up_tokenization_spaces",
    "split_special_tokens",
)
# transformers writes 1e30 for a tokenizer with no limit.
NO_LIMIT = 10**9


class Tokenizer(Stage):
    def __init__(self, tokenizer: Any, takes_types: bool) -> None:
        self.tokenizer, self._takes_types = tokenizer, takes_types
        self._backend = getattr(tokenizer, "backend_tokenizer", None)

    def settings(self) -> dict[str, Any]:
        tokenizer = self.tokenizer
        found = plain({name: getattr(tokenizer, name) for name in _ATTRIBUTES if hasattr(tokenizer, name)})
        found.update({name: self._special(name) for name in SPECIAL_TOKENS})
        if self._backend is None:
            return {**found, "vocab": sorted(map(list, tokenizer.get_vocab().items()))}
        saved = json.loads(self._backend.to_str())
        model = saved["model"]
        vocab, merges = model.pop("vocab"), model.pop("merges", [])
        return {
            **found,
            **{name: saved[name] for name in _PARTS},
            "vocab": list(map(list, vocab.items())) if isinstance(vocab, dict) else vocab,
            "merges": [pair.split(" ") if isinstance(pair, str) else pair for pair in merges],
            "model": model,
        }

    def changed(self, settings: dict[str, Any]) -> Tokenizer:
        tokenizer = shallow_copy(self.tokenizer)
        inner = {name: value for name, value in settings.items() if name not in _ATTRIBUTES + SPECIAL_TOKENS}
        if inner:
            tokenizer._tokenizer = self._rebuilt(inner)
        for name in settings.keys() - inner.keys():
            setattr(tokenizer, name, settings[name])
        return Tokenizer(tokenizer, self._takes_types)

    def _rebuilt(self, settings: dict[str, Any]) -> Any:
        backend: Any = self._backend
        parts = {**self.settings(), **settings}
        model = dict(parts["model"])
        model["vocab"] = parts["vocab"] if model["type"] == "Unigram" else dict(parts["vocab"])
        if model["type"] == "BPE":
            model["merges"] = parts["merges"]
        saved = {"version": "1.0", "model": model, **{name: parts[name] for name in _PARTS}}
        return type(backend).from_str(json.dumps(saved))

    def _special(self, name: str) -> str | None:
        token = self.tokenizer.special_tokens_map.get(name)
        return None if token is None else str(token)

    def _shown(self, ids: list[int]) -> dict[str, Any]:
        return {"ids": list(ids), "tokens": list(map(str, self.tokenizer.convert_ids_to_tokens(ids)))}

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def ask_split(self, text: str) -> dict[str, Any]:
        return self._shown(self._ids(text))

    def ask_encode(self, text: str) -> dict[str, Any]:
        return self._shown(self.tokenizer(text)["input_ids"])

    def ask_pair(self, first: str, second: str) -> dict[str, Any]:
        encoded = self.tokenizer(first, second)
        types = encoded.get("token_type_ids", ()) if self._takes_types else ()
        return {**self._shown(encoded["input_ids"]), "token_type_ids": list(types) if any(types) else None}

    def ask_decode(self, text: str) -> dict[str, Any]:
        ids = self._ids(text)
        whole, bare = (self.tokenizer.decode(ids, skip_special_tokens=skip) for skip in (False, True))
        return {"text": whole, "without special tokens": None if bare == whole else bare}

    def ask_pad(self, short: str, long: str) -> dict[str, Any]:
        encoded = self.tokenizer([short, long], padding=True, return_attention_mask=True)
        mask = encoded["attention_mask"][0]
        return {"side": "right" if mask[0] else "left", "id": encoded["input_ids"][0][mask.index(0)]}

    def ask_truncate(self, text: str) -> dict[str, Any]:
        ids = self._ids(text)
        kept = self.tokenizer(text, add_special_tokens=False, truncation=True, max_length=4)["input_ids"]
        return {"side": "right" if kept == ids[:4] else "left"}

    def ask_limit(self) -> dict[str, Any]:
        limit = self.tokenizer.model_max_length
        return {"tokens at most": int(limit) if limit and limit < NO_LIMIT else None}

    def ask_special(self, name: str) -> dict[str, Any]:
        token = self._special(name)
        return self._shown([] if token is None else [self.tokenizer.convert_tokens_to_ids(token)])

    def ask_size(self) -> dict[str, Any]:
        return {"size": len(self.tokenizer)}

    def ask_token(self, number: int) -> dict[str, Any]:
        known = number < len(self.tokenizer)
        return {"token": self.tokenizer.convert_ids_to_tokens(number) if known else None}

    def ask_words(self, block: int) -> dict[str, Any]:
        ids = list(range(block * BLOCK, min((block + 1) * BLOCK, len(self.tokenizer))))
        tokens = self.tokenizer.convert_ids_to_tokens(ids)
        if self._backend is None:
            words = [self.tokenizer.convert_tokens_to_string([token or ""]) for token in tokens]
        else:
            words = [self._backend.decode([number], skip_special_tokens=False) for number in ids]
        return {"vocabulary": list(map(str, tokens)), "words": words}

    def ask_block(self, block: int) -> dict[str, Any]:
        """A lost merge or a swapped id shows only in a text that holds that very token."""
        found = self.ask_words(block)
        found["ids"] = self._ids("\n".join(found["words"]))
        return {name: digest(value) for name, value in found.items()}


class ChatTemplate(Stage):
    """`owner` is the tokenizer, or the processor of a vision-language model, whose template comes first."""

    def __init__(self, tokenizer: Any, owner: Any) -> None:
        self._tokenizer, self._owner = tokenizer, owner

    def settings(self) -> dict[str, Any]:
        tokens = self._tokenizer.special_tokens_map
        return {
            "chat_template": plain(getattr(self._owner, "chat_template", None)),
            **{name: plain(tokens.get(name)) for name in SPECIAL_TOKENS},
        }

    def changed(self, settings: dict[str, Any]) -> ChatTemplate:
        tokenizer = owner = shallow_copy(self._tokenizer)
        if self._owner is not self._tokenizer:
            owner = shallow_copy(self._owner)
            owner.tokenizer = tokenizer
        for name, value in settings.items():
            setattr(owner if name == "chat_template" else tokenizer, name, value)
        return ChatTemplate(tokenizer, owner)

    def ask_chat(self, chat: dict[str, Any]) -> dict[str, Any]:
        if not getattr(self._owner, "chat_template", None):
            return {"error": "it has no chat template"}
        options = dict(chat)
        messages, owner = options.pop("messages"), self._owner
        if options.pop("undated", False):
            owner = self.changed({"chat_template": _undated(owner.chat_template)})._owner
        if self._owner is not self._tokenizer:
            messages = [_in_parts(message) for message in messages]
        # The library renders it in its sandbox.
        text = owner.apply_chat_template(messages, tokenize=False, **options)
        return {"text": text, "ids": list(self._tokenizer(text, add_special_tokens=False)["input_ids"])}


def _undated(template: Any) -> Any:
    """Where it would print today's date it prints the date's format, so that two days agree."""
    if isinstance(template, dict):
        return {name: _undated(text) for name, text in template.items()}
    hides_the_clock = "{% macro strftime_now(format) %}{{ format }}{% endmacro %}\n"
    return hides_the_clock + template if "strftime_now" in template else template


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return (
        {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
    )
