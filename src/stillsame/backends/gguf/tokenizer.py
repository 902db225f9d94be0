"""Rebuilds llama.cpp's tokenizer from a file's vocabulary, with the tokenizers library.

A file names its pre-tokenizer, and the patterns are in llama.cpp. transformers' loader goes by the
architecture for most names and ignores add_bos_token, which hides the faults that we look for.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from stillsame.backends.gguf.file import GgufFile
from stillsame.backends.gguf.header import damaged

TokenizerSettings = Mapping[str, Any]
"""Named as the file's tokenizer.ggml keys, but for `vocab` (tokens with their ids) and `added_tokens`."""


class Rule(NamedTuple):
    """A pre-tokenizer: its names, and patterns that each split the pieces which the one before left."""

    names: str
    patterns: tuple[str, ...]
    whole_words: bool = False
    """A piece that is a token is taken as it is, whatever the merges would make of it."""


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ENDINGS, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(digits: str, ending: str) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


RULES = (
    Rule("gpt-2 phi-2 mpt olmo jais exaone4 mellum trillion granite-docling", (_GPT2,)),
    Rule("smollm starcoder refact command-r codeshell exaone minerva-7b", (r"\p{N}", _GPT2)),
    Rule("qwen2 deepseek-r1-qwen stablelm2 hunyuan megrez", _by_words(r"\p{N}")),
    Rule("qwen35", _by_words(r"\p{N}", r"\p{L}\p{M}")),
    Rule("llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2", _by_words(r"\p{N}{1,3}"), whole_words=True),
    Rule("dbrx smaug-bpe chatglm-bpe", _by_words(r"\p{N}{1,3}")),
    Rule("tekken", _by_case(r"\p{N}", ""), whole_words=True),
    Rule("gpt-4o llama4 minimax-m2", _by_case(r"\p{N}{1,3}", f"{_ENDINGS}?")),
    Rule("falcon", (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    Rule("default", (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
)
_RULE_NAMED = {name: rule for rule in RULES for name in rule.names.split()}
_UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 2, 3, 4, 5
_SPACE = "\u2581"
# llama.cpp stops at these too, whatever the file's end token is.
_ENDS = (
    "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <end_of_turn> <|endoftext|> "
    "<|end_of_text|> <end_of_utterance> <EOT> _<EOT>"
)


def tokenizer_settings(file: GgufFile) -> dict[str, Any] | None:
    """With llama.cpp's defaults. None if the file has no vocabulary."""

    def given(key: str, kind: type, default: Any) -> Any:
        value = file.metadata.get(f"tokenizer.ggml.{key}")
        if value is not None and type(value) is not kind:
            raise damaged(file.path, f"tokenizer.ggml.{key} has the wrong type")
        return default if value is None else value

    if not (tokens := given("tokens", list, [])):
        return None
    types = given("token_type", np.ndarray, np.ones(len(tokens))).tolist()
    scores = given("scores", np.ndarray, np.zeros(len(tokens))).tolist()
    if min(len(types), len(scores)) < len(tokens):
        raise damaged(file.path, "it has more tokens than types or scores for them")
    model, pre = given("model", str, ""), given("pre", str, "") or "default"
    pieces = model == "llama"
    if pieces:  # the converter spells runs of spaces out
        tokens = [token.replace(" ", _SPACE) if not token.strip(" ") else token for token in tokens]
    used = [(n, token, types[n]) for n, token in enumerate(tokens) if types[n] != _UNUSED]
    settings = {
        "model": model,
        "vocab": [[token, n] for n, token, _ in used],
        "added_tokens": [
            {"id": n, "content": token}
            for n, token, kind in used
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token.strip(_SPACE)
        ],
        "add_bos_token": given("add_bos_token", bool, pieces or _RULE_NAMED.get(pre, RULES[0]).whole_words),
        "add_eos_token": given("add_eos_token", bool, False),
        "bos_token_id": given("bos_token_id", int, 1 if pieces else 11),
        "eos_token_id": given("eos_token_id", int, 2 if pieces else 11),
    }
    if pieces:
        return {**settings, "scores": scores, "add_space_prefix": given("add_space_prefix", bool, True)}
    return {**settings, "pre": pre, "merges": given("merges", list, [])}


def end_tokens(file: GgufFile, settings: TokenizerSettings) -> set[int]:
    stated = (file.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eot", "eom"))
    named = set(_ENDS.split())
    ids = {number for token, number in settings["vocab"] if token in named}
    return {settings["eos_token_id"], *ids, *(number for number in stated if type(number) is int)}


def chat_template(file: GgufFile) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    found = {
        name.removeprefix(key).removeprefix(".") or "default": text
        for name, text in file.metadata.items()
        if (name == key or name.startswith(f"{key}.")) and isinstance(text, str)
    }
    return found if found.keys() - {"default"} else found.get("default")


def why_not_rebuilt(settings: TokenizerSettings) -> str | None:
    if settings["model"] not in ("gpt2", "llama"):
        return f"llama.cpp's {settings['model'][:40]!r} tokenizer is not one that stillsame rebuilds"
    if settings["model"] == "gpt2" and settings["pre"] not in _RULE_NAMED:
        return f"llama.cpp's pre-tokenizer {settings['pre'][:40]!r} is not one that stillsame rebuilds"
    return None


def _splitter(rule: Rule) -> Any:
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    return pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def _with_steps(source: Mapping[str, Any]) -> Any:
    """An empty tokenizer that has the source's normalizer and pre-tokenizer."""
    steps = {name: source.get(name) for name in ("normalizer", "pre_tokenizer")}
    return Tokenizer.from_str(json.dumps({**json.loads(Tokenizer(models.BPE()).to_str()), **steps}))


def rule_like(source: Mapping[str, Any], texts: Sequence[str], preferred: str) -> str | None:
    """The name of the pre-tokenizer that splits these texts where the source's does."""
    if (theirs := _with_steps(source).pre_tokenizer) is None:
        return None
    whole = bool(source["model"].get("ignore_merges"))
    own = [_RULE_NAMED[preferred]] if preferred in _RULE_NAMED else []
    for rule in sorted((*own, *RULES), key=lambda rule: rule.whole_words != whole):
        ours = _splitter(rule)
        if all(ours.pre_tokenize_str(text) == theirs.pre_tokenize_str(text) for text in texts):
            return preferred if rule in own else rule.names.split()[0]
    return None


def adds_space(source: Mapping[str, Any]) -> bool:
    steps = json.dumps([source.get("normalizer"), source.get("pre_tokenizer")])
    return any(f'"{word}"' in steps for word in ("Prepend", "first", "always"))


def composes_accents(source: Mapping[str, Any]) -> bool:
    step = source.get("normalizer") or {}
    return [inner.get("type") for inner in step.get("normalizers", [step])] == ["NFC"]


def rebuilt(settings: TokenizerSettings, source: Mapping[str, Any]) -> Any:
    """`source` has the parts of the source's tokenizer.json. What no file can state is taken from there."""
    vocabulary = dict(map(tuple, settings["vocab"]))
    if settings["model"] == "llama":
        tokenizer = _of_pieces(vocabulary, settings, source)
    else:
        rule = _RULE_NAMED.get(settings["pre"], RULES[0])
        pairs = (merge.partition(" ")[::2] for merge in settings["merges"])
        merges = [(x, y) for x, y in pairs if x in vocabulary and y in vocabulary and x + y in vocabulary]
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.whole_words))
        tokenizer.pre_tokenizer, tokenizer.decoder = _splitter(rule), decoders.ByteLevel()
        if composes_accents(source):
            tokenizer.normalizer = normalizers.NFC()
    theirs = {token["content"]: token for token in source.get("added_tokens", ())}
    for token in settings["added_tokens"]:
        like = theirs.get(token["content"], {})
        options = {name: like.get(name, False) for name in ("lstrip", "rstrip", "normalized")}
        tokenizer.add_tokens([AddedToken(token["content"], **options)])
    ends = [(name, settings[f"{name}_token_id"]) for name in ("bos", "eos") if settings[f"add_{name}_token"]]
    template = [part for part in ("bos", "$A", "eos") if part == "$A" or part in dict(ends)]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=ends)
    return tokenizer


def _of_pieces(vocabulary: dict[str, int], settings: TokenizerSettings, source: Mapping[str, Any]) -> Any:
    """llama.cpp joins the two neighbours that make the token with the best score, as SentencePiece does."""
    scores = settings["scores"]
    ranked = sorted(vocabulary, key=lambda t: -scores[vocabulary[t]] if vocabulary[t] < len(scores) else 0)
    cuts = ((token[:n], token[n:]) for token in ranked if len(token) < 256 for n in range(1, len(token)))
    merges = [(x, y) for x, y in cuts if x in vocabulary and y in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback()])
    if settings["add_space_prefix"] and adds_space(source):
        steps = _with_steps(source)
        tokenizer.normalizer, tokenizer.pre_tokenizer = steps.normalizer, steps.pre_tokenizer
    else:
        prefix = [normalizers.Prepend(_SPACE)] if settings["add_space_prefix"] else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    return tokenizer
