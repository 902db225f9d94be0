"""The `config` check: does the file state the settings that the reference has?"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stillsame.backends.gguf.architectures import ARCHITECTURES, UNKNOWN
from stillsame.backends.gguf.contents import Change
from stillsame.backends.gguf.settings import ROPE_SCALING, SIZES, RopeScaling, config_name, same_setting
from stillsame.checks.gguf.pair import ARCHITECTURE, Fault, Pair
from stillsame.report import Finding

_CONTEXT = "context_length"
# The tensors' shapes say the same, and the tensors are compared.
_SHOWN_BY_TENSORS = ("vocab_size", "attention.value_length", "feed_forward_length")


def setting_faults(pair: Pair) -> Iterator[Fault]:
    ours, theirs = pair.reference.settings, pair.file.settings
    # A file may say more than the source's config does, but two files must say the same.
    for key in ours if pair.source is not None else {**ours, **theirs}:
        x, y = ours.get(key), theirs.get(key)
        unread = key not in theirs and key in ("expert_count", "expert_used_count") and not x
        if key not in (_CONTEXT, *_SHOWN_BY_TENSORS) and not unread and not same_setting(x, y):
            yield _fault(pair, key, x, y)


def context_notes(pair: Pair) -> list[str]:
    x, y = (side.settings.get(_CONTEXT) for side in (pair.reference, pair.file))
    if x is None or x == y:
        return []
    return [
        f"The context length is {shown(x)} in {pair.names[0]} and {shown(y)} in {pair.names[1]}. "
        "llama.cpp takes its default context size from it."
    ]


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    return "not set" if value is None else str(value)[:100]


def _fault(pair: Pair, key: str, x: Any, y: Any) -> Fault:
    reference, file = pair.names
    name = key if pair.source is None else config_name(pair.source.config.get_text_config(), key)
    in_file = key if key == ARCHITECTURE else f"{pair.architecture}.{key}"
    due = f"{name if name != key else 'it'} is {shown(x)} in {reference}"
    message = f"{in_file} is {shown(y)} in {file}, but {due}"
    fix = f"Convert the model again, or correct {file} in place: gguf-set-metadata FILE {in_file} {shown(x)}"
    fixed = pair.source is not None and key in ARCHITECTURES.get(pair.architecture, UNKNOWN).fixed
    structural = key in SIZES or key == ARCHITECTURE
    if fixed:
        message = (
            f"{name} is {shown(x)} in {reference}, but llama.cpp runs every {pair.architecture} file "
            f"as if it were {shown(y)}"
        )
        fix = "No GGUF file of this architecture can state it. Accept the effect, or use another engine."
    elif structural:
        fix = f"Check that {file} was converted from this model, and convert it again."
    elif key in pair.defaulted and None not in (x, y):
        message = f"{file} has no {in_file}, so llama.cpp uses {shown(y)}, but {due}"
        fix = f"Convert the model again, with a converter that writes {in_file} = {shown(x)}."
    elif key == ROPE_SCALING or None in (x, y):
        fix = "Convert the model again with a current converter, from a folder with the right config.json."
    values = [str(value) if isinstance(value, RopeScaling) else value for value in (x, y)]
    finding = Finding(
        check="config",
        kind="norm-epsilon" if key.endswith("epsilon") else "setting",
        where=f"config.{name}",
        message=message,
        evidence={**dict(zip(pair.names, values, strict=True)), "key": in_file},
        fix=fix,
    )
    return Fault(finding, None if structural else Change({key: x}), f"with {shown(x)} put in", fixed)
