"""The summary of a GGUF file: its tensors by name, and the settings that llama.cpp will run it with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from stillsame.backends.gguf.architectures import UNKNOWN
from stillsame.backends.gguf.file import GgufFile, open_gguf, types_of
from stillsame.backends.gguf.settings import ROPE_SCALING, settings_of_file
from stillsame.backends.gguf.tokenizer import chat_template, tokenizer_settings
from stillsame.checks.gguf.settings import shown
from stillsame.core.tensors import Checkpoint, LazyTensor
from stillsame.errors import NotApplicable, UsageError
from stillsame.report.summary import Flag, Summary
from stillsame.weights.outline import summary_of_weights
from stillsame.wording import count, listing


def summary_of_gguf(path: Path, *, has_inputs: bool) -> Summary:
    if has_inputs:
        raise UsageError(f"summary does not run the GGUF file {path}. Leave out the inputs.")
    file = open_gguf(path)
    unreadable = [name for name, tensor in file.tensors.items() if not _readable(tensor)]
    values = {name: replace(tensor, dtype="float32") for name, tensor in file.tensors.items()}
    summary = summary_of_weights(Checkpoint(values, unreadable))
    sizes, types = dict[str, int](), dict[str, set[str]]()
    for name, tensor in file.tensors.items():
        parts = name.split(".")
        for layer in (".".join(parts[:depth]) for depth in range(len(parts))):
            sizes[layer] = sizes.get(layer, 0) + file.bytes[name]
            types.setdefault(layer, set()).add(tensor.dtype)
    layers = [
        replace(layer, bytes=sizes[layer.name], dtype=_only(types[layer.name])) for layer in summary.layers
    ]
    return replace(
        summary,
        layers=layers,
        memory=replace(summary.memory, parameters=sizes[""]),
        flags=[*summary.flags, *_flags(file)],
        notes=[
            *_notes(file),
            *([f"The values of {listing(unreadable, 3)} cannot be read."] if unreadable else []),
        ],
    )


def _only(types: set[str]) -> str:
    return next(iter(types)) if len(types) == 1 else "mixed"


def _readable(tensor: LazyTensor) -> bool:
    try:
        tensor.read(0, 1)
    except NotApplicable:
        return False
    return True


def _flags(file: GgufFile) -> Iterator[Flag]:
    if (
        (settings := tokenizer_settings(file))
        and settings["model"] == "gpt2"
        and settings["pre"] == "default"
    ):
        message = "It names no pre-tokenizer, so llama.cpp splits text by a default rule. Convert it again."
        yield Flag("default-pre-tokenizer", ["tokenizer.ggml.pre"], message)


def _notes(file: GgufFile) -> Iterator[str]:
    kinds = listing((f"{number} {kind}" for kind, number in types_of(file.tensors)), 12)
    yield f"A GGUF file of the architecture {file.architecture[:40]}. Its tensors: {kinds}."
    settings = {**file.settings, ROPE_SCALING: settings_of_file(file, UNKNOWN)[ROPE_SCALING]}
    stated = [f"{key[:60]} {shown(value)}" for key, value in settings.items()]
    yield f"Settings: {listing(stated, 40)}."
    if (words := tokenizer_settings(file)) is None:
        yield "It has no vocabulary."
        return
    tokens = {number: token for token, number in words["vocab"]}
    start, end = (repr(tokens.get(words[f"{name}_token_id"]))[:40] for name in ("bos", "eos"))
    pre = f", pre-tokenizer {words['pre'][:40]}" if "pre" in words else ""
    yield (
        f"Tokenizer: {words['model'][:40]}{pre}, {count(len(tokens), 'token')}. BOS is {start} and is "
        f"{'' if words['add_bos_token'] else 'not '}added; EOS is {end}. "
        f"It has {'a' if chat_template(file) else 'no'} chat template."
    )
