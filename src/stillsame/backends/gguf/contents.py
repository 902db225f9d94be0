"""A model as a GGUF file holds it. A source model is put in the same form, to be compared with it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from stillsame.backends.gguf import import_gguf
from stillsame.backends.gguf.architectures import PLAIN, Architecture, Layout, Settings, role_of
from stillsame.backends.gguf.file import EMBEDDING, HEAD, GgufFile
from stillsame.backends.gguf.settings import ROPE_TENSORS, settings_of_file
from stillsame.core.tensors import LazyTensor, Values


@dataclass(frozen=True)
class Contents:
    settings: Settings
    tensors: Mapping[str, LazyTensor]
    """By GGUF name, in the file's layout. The embedding stands in for a missing head, as in llama.cpp."""

    def changed(self, *changes: Change) -> Contents:
        settings, tensors = dict(self.settings), dict[str, LazyTensor | None](self.tensors)
        for change in changes:
            settings.update(change.settings)
            tensors.update(change.tensors)
        return Contents(settings, {name: tensor for name, tensor in tensors.items() if tensor is not None})


@dataclass(frozen=True)
class Change:
    settings: Settings = field(default_factory=dict)
    tensors: Mapping[str, LazyTensor | None] = field(default_factory=dict)
    """None takes one out."""


class Link(NamedTuple):
    """Where a tensor of the file is in a transformers model."""

    parameter: str
    layout: Layout = PLAIN
    half: int | None = None
    """Of a parameter that holds the experts' gate and up projections side by side."""


def contents_of_file(file: GgufFile, architecture: Architecture) -> Contents:
    tensors = {name: tensor for name, tensor in file.tensors.items() if name not in ROPE_TENSORS}
    if EMBEDDING in tensors:
        tensors.setdefault(HEAD, tensors[EMBEDDING])
    return Contents(settings_of_file(file, architecture), tensors)


def links_of(
    model: Any, name: str, architecture: Architecture, settings: Settings
) -> tuple[dict[str, Link], list[str]]:
    """By GGUF name, in the model's order. Then the language model's parameters that have no such name."""
    gguf = import_gguf()
    number = next((key for key, known in gguf.MODEL_ARCH_NAMES.items() if known == name), None)
    layers = settings.get("block_count", 0)
    names = {} if number is None else gguf.get_tensor_name_map(number, layers).mapping
    head = getattr(model.get_output_embeddings(), "weight", None)
    # A file holds the language model alone, without the image encoder.
    text = model.get_decoder() if model.config.get_text_config() is not model.config else model
    own = {id(parameter) for parameter in (*text.parameters(), head)}
    links, unnamed = dict[str, Link](), list[str]()
    for path, parameter in model.named_parameters(remove_duplicate=False):
        if id(parameter) not in own:
            continue
        key = path.replace("language_model.", "")
        stem, _, kind = key.rpartition(".") if key.endswith((".weight", ".bias")) else (key, "", "weight")
        if stem.endswith("experts.gate_up_proj"):
            halves = [names.get(stem.replace("gate_up", part)) for part in ("gate", "up")]
            if all(halves):
                links |= {f"{found[1]}.weight": Link(path, half=n) for n, found in enumerate(halves) if found}
                continue
        if stem in names:
            tensor = f"{names[stem][1]}.{kind}"
            links[tensor] = Link(path, architecture.layout(role_of(tensor), settings))
        elif parameter is head:
            links[HEAD] = Link(path)
        else:
            unnamed.append(path)
    for tensor, link in list(links.items()):  # llama.cpp adds any bias that it finds
        holder, _, kind = link.parameter.rpartition(".")
        if kind == "weight" and getattr(model.get_submodule(holder), "bias", False) is None:
            bias = f"{tensor.removesuffix('weight')}bias"
            links[bias] = Link(f"{holder}.bias", architecture.layout(role_of(bias), settings))
    return links, unnamed


def contents_of_model(model: Any, links: Mapping[str, Link], settings: Settings) -> Contents:
    """Nothing is copied but the one tensor that is being read."""
    parameters = dict(model.named_parameters(remove_duplicate=False))

    @lru_cache(maxsize=1)
    def flat(name: str) -> Values:
        return links[name].layout.stored(part(name).float().cpu().numpy()).reshape(-1)

    def part(name: str) -> torch.Tensor:
        whole: torch.Tensor = parameters[links[name].parameter].detach()
        return whole if (half := links[name].half) is None else whole.chunk(2, 1)[half]

    def read(name: str, start: int, stop: int) -> Values:
        return flat(name)[start:stop]

    tensors = {}
    for name, link in links.items():
        if link.parameter not in parameters:
            continue
        shape = tuple(part(name).shape)[:: -1 if link.layout.transposed else 1]
        tensors[name] = LazyTensor(shape, str(part(name).dtype).removeprefix("torch."), partial(read, name))
    if {EMBEDDING, HEAD} <= links.keys() and part(EMBEDDING).is_set_to(part(HEAD)):
        tensors[HEAD] = tensors[EMBEDDING]
    return Contents(settings, tensors)
