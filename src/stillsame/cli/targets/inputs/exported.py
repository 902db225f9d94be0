"""Suits a transformers model's inputs to the exported file that it is compared with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from stillsame.backends.registry import Opened
from stillsame.cli.targets.inputs.fit import argument_names
from stillsame.cli.targets.pretrained import is_transformers_model
from stillsame.cli.targets.target import Target
from stillsame.wording import listing

Shapes = Mapping[str, list[int | None] | None]


def sized(made: dict[str, Any], targets: Sequence[Target], notes: list[str]) -> dict[str, Any]:
    """Made inputs have no claim to their sizes, so they take those that the file fixes."""
    for target in _files(targets):
        shapes = target.model.input_shapes
        names = list(shapes) if made.keys() & shapes.keys() else list(made)  # renamed ones go by order
        wanted = {name: shape for name, shape in zip(names, shapes.values(), strict=False) if name in made}
        # An input that the file dropped, such as a mask, follows the one that has its shape.
        changes = {
            made[name].shape: [size or own for size, own in zip(shape, made[name].shape, strict=True)]
            for name, shape in wanted.items()
            if shape is not None and len(shape) == made[name].ndim
        }
        new = {name: _resized(value, changes.get(value.shape, value.shape)) for name, value in made.items()}
        if changed := [f"{name} {list(new[name].shape)}" for name in made if new[name] is not made[name]]:
            notes.append(
                f"The made inputs have the sizes that {target.spec.label} fixes: {listing(changed)}."
            )
        made = new
    return made


def _resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Rows repeat; along other axes the last entry does, which keeps padding in one stretch."""
    for axis, (size, own) in enumerate(zip(shape, tensor.shape, strict=True)):
        if size != own:
            places = torch.arange(size)
            tensor = tensor.index_select(axis, places.clamp(max=own - 1) if axis else places % own)
    return tensor


def completed(inputs: dict[str, Any], targets: Sequence[Target], notes: list[str]) -> dict[str, Any]:
    """With what a file demands and transformers leaves optional. It may give the file a supply of its own."""
    model = next(target.model for target in targets if is_transformers_model(target.model))
    for target in _files(targets):
        opened: Opened = target.model
        lacking = {name: shape for name, shape in opened.input_shapes.items() if name not in inputs}
        made = _defaults(lacking, inputs)
        inputs = inputs | {name: value for name, value in made.items() if name in argument_names(model)}
        if made:
            notes.append(f"{target.spec.label} also needs {listing(made, limit=3)}, so defaults were made.")
        if opened.module is None and made.keys() - inputs.keys():
            graph: Any = opened.runner
            target.model = replace(opened, runner=replace(graph, supply=partial(_defaults, lacking)))
        mask = inputs.get("attention_mask")
        named = inputs.keys() & opened.input_shapes.keys()
        if named and "attention_mask" not in named and mask is not None and not mask.all():
            notes.append(f"{target.spec.label} takes no attention_mask, so it sees the inputs' padding.")
    return inputs


def _files(targets: Sequence[Target]) -> Iterator[Target]:
    return (target for target in targets if isinstance(target.model, Opened))


def _defaults(lacking: Shapes, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    ids = inputs.get("input_ids")
    if ids is None or ids.ndim != 2:
        return {}
    rows, length = ids.shape
    known = {
        "attention_mask": torch.ones_like(ids),
        "token_type_ids": torch.zeros_like(ids),
        "position_ids": torch.arange(length).repeat(rows, 1),
        "use_cache_branch": torch.tensor([False]),
    }
    for name, shape in lacking.items():
        if name.startswith("past_key_values") and shape:  # an empty cache
            known[name] = torch.zeros(rows, *(size or 0 for size in shape[1:]))
    return {name: known[name] for name in lacking if name in known}
