"""The two sides of a GGUF comparison in one form, and a fault that is found between them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from stillsame.backends.gguf.architectures import ARCHITECTURES, UNKNOWN, Architecture
from stillsame.backends.gguf.contents import Change, Contents, contents_of_file, contents_of_model, links_of
from stillsame.backends.gguf.file import EMBEDDING, HEAD, GgufFile
from stillsame.backends.gguf.settings import ROPE_BASE, ROPE_SCALING, config_of_file, settings_of_config
from stillsame.backends.gguf.twin import Twin, failing_as_a_step, hollow
from stillsame.errors import StepFailed
from stillsame.report import Finding

ARCHITECTURE = "general.architecture"
# These mean the same in every architecture.
_PLAIN_SETTINGS = (
    "embedding_length",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    ROPE_BASE,
)


@dataclass(frozen=True)
class Fault:
    finding: Finding
    """With no effect or proof yet."""
    undo: Change | None = None
    """None if the two sides cannot be run as one model."""
    undone: str = ""
    """As in "with the two put back"."""
    unavoidable: bool = False
    """No GGUF file could be otherwise, so it is a finding only if the inputs show it."""


@dataclass(frozen=True)
class Pair:
    reference: Contents
    file: Contents
    names: tuple[str, str]
    """Of the reference and of the file: a and b, in either order."""
    architecture: str
    twin: Twin | None
    source: Any = None
    """The reference, if that is a transformers model."""
    unknown: str | None = None
    """Why we cannot tell all that llama.cpp and its converter do with this model."""
    unnamed: Sequence[str] = ()
    """The source's parameters that GGUF has no name for."""
    notes: list[str] = field(default_factory=list)
    defaulted: Collection[str] = ()
    """The settings that the file does not state, for which llama.cpp has a default."""

    @property
    def limits(self) -> tuple[int, int]:
        """How many tokens both sides know, and how many the reference takes."""
        table, longest = self.file.tensors.get(EMBEDDING), self.reference.settings.get("context_length")
        return table.shape[0] if table else 1, longest if type(longest) is int and longest > 0 else 2**31

    def place(self, tensor: str) -> str:
        """In the source model's names, if there is one."""
        links = self.twin.links if self.twin and self.source is not None else {}
        return links[tensor].parameter if tensor in links else tensor


def pair_with_source(source: Any, file: GgufFile, names: tuple[str, str]) -> Pair:
    architecture = ARCHITECTURES.get(file.architecture, UNKNOWN)
    config = source.config.get_text_config()
    due = next((name for name, a in ARCHITECTURES.items() if config.model_type in a.model_types), None)
    contents, unknown = contents_of_file(file, architecture), None
    if due is None or architecture is UNKNOWN:
        unknown = (
            f"stillsame does not know how a {config.model_type} model becomes a {file.architecture} file"
        )
        architecture = Architecture((), {}, architecture.layout)
    settings = settings_of_config(config, architecture)
    if unknown:
        plain = {key: file.settings[key] for key in _PLAIN_SETTINGS if key in file.settings}
        contents = replace(contents, settings={**settings, **plain})
    else:
        settings[ARCHITECTURE] = due
        contents = contents.changed(Change({ARCHITECTURE: file.architecture}))
    links, unnamed = links_of(source, file.architecture, architecture, settings)
    reference = contents_of_model(source, links, settings)
    if HEAD not in reference.tensors and HEAD not in file.tensors:  # an encoder
        contents = contents.changed(Change(tensors={HEAD: None}))
    twin = Twin(type(source), source.config, architecture, links)
    pair = Pair(reference, contents, names, file.architecture, twin, source, unknown, unnamed)
    return _with_one_vocabulary(replace(pair, defaulted=_defaulted(file, contents)))


def pair_of_files(a: GgufFile, b: GgufFile) -> Pair:
    first, second = (
        contents_of_file(file, ARCHITECTURES.get(file.architecture, UNKNOWN)).changed(
            Change({ARCHITECTURE: file.architecture})
        )
        for file in (a, b)
    )
    try:
        twin, unknown = _twin_of_file(a.architecture, first), None
    except StepFailed as failure:
        twin, unknown = None, str(failure)
    pair = Pair(first, second, ("a", "b"), b.architecture, twin, unknown=unknown)
    return _with_one_vocabulary(replace(pair, defaulted=_defaulted(b, second)))


def _defaulted(file: GgufFile, contents: Contents) -> set[str]:
    return contents.settings.keys() - file.settings.keys() - {ARCHITECTURE, ROPE_SCALING}


def _twin_of_file(name: str, contents: Contents) -> Twin:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if name not in ARCHITECTURES:
        raise StepFailed(f"stillsame cannot run a {name} file without its source model")
    with failing_as_a_step():
        config = config_of_file(contents.settings, ARCHITECTURES[name], contents.tensors[EMBEDDING].shape[0])
        model = hollow(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)
    links, _ = links_of(model, name, ARCHITECTURES[name], contents.settings)
    if unused := [tensor for tensor in contents.tensors if tensor not in links]:
        raise StepFailed(f"{type(model).__name__} has no place for {unused[0]}")
    return Twin(type(model), config, ARCHITECTURES[name], links)


def _with_one_vocabulary(pair: Pair) -> Pair:
    """Converters add and drop rows past the last token. The tokenizer check finds lost tokens."""
    sides = pair.reference, pair.file
    rows = [side.tensors[EMBEDDING].shape[0] for side in sides if EMBEDDING in side.tensors]
    if len(set(rows)) < 2:
        return pair

    def cut(side: Contents) -> Contents:
        tables: Mapping[str, Any] = {n: side.tensors[n] for n in (EMBEDDING, HEAD) if n in side.tensors}
        shorter = {n: replace(t, shape=(min(t.shape[0], *rows), *t.shape[1:])) for n, t in tables.items()}
        return side.changed(Change(tensors=shorter))

    note = (
        f"The embedding has {rows[0]:,} rows in {pair.names[0]} and {rows[1]:,} in {pair.names[1]}. "
        f"The first {min(rows):,} were compared."
    )
    return replace(pair, reference=cut(sides[0]), file=cut(sides[1]), notes=[note])
