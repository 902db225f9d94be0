"""Decides which inputs a command runs on, and suits them to an exported file on the other side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stillsame.backends.registry import Opened
from stillsame.core import progress
from stillsame.errors import UsageError
from stillsame.stages.probes import Probes
from stillsame.targets.inputs.encoding import Encoder, encoder_for
from stillsame.targets.inputs.examples import Example, Examples
from stillsame.targets.inputs.files import Replay, read_inputs
from stillsame.targets.inputs.fit import argument_names, check_names, fitted
from stillsame.targets.inputs.made import SENTENCES, can_make_inputs, made_inputs, with_decoder_tokens
from stillsame.targets.inputs.media import image_of, sound_of
from stillsame.targets.libraries.timm_models import is_timm_model
from stillsame.targets.pretrained import is_transformers_model
from stillsame.targets.target import Target, Trust
from stillsame.wording import listing

Shapes = Mapping[str, list[int | None] | None]


_ROWS = 8
# Where every batch is kept in memory, as by `check` and `record`.
_MOST_MEDIA = 64
_MOST_PROBES = 200


@dataclass(frozen=True)
class Stream:
    examples: Examples
    encoder: Encoder
    batch: Callable[[Sequence[Example]], Any]
    """Some of the examples, as the targets take them."""
    in_first: int
    """How many the first batch holds."""


@dataclass(frozen=True)
class ChosenInputs:
    first: Any
    more: list[Any] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    made_for: Target | None = None
    """The target whose config and tokenizer they come from, if they were made."""
    stream: Stream | None = None
    """All of a file's examples, of which `first` holds the first few."""
    probes: Probes = field(default_factory=Probes)
    """What they were before any tokenizer or processor, for each side's own to be tried on."""


def choose_inputs(
    targets: Sequence[Target], file: Path | None, trust: Trust, *, streamed: bool = False
) -> ChosenInputs:
    """The file if there is one, else the first target's own inputs, else made ones.

    `streamed`: the caller takes a file's examples from `stream`, so `more` stays empty.
    """
    progress.announce("preparing inputs")
    if file is not None:
        content = read_inputs(file, trust)
        if isinstance(content, Examples):
            return _from_examples(targets, content, streamed)
        notes: list[str] = []
        batches = content.batches if isinstance(content, Replay) else [content]
        first, *more = (_as_taken(batch, targets, file, notes) for batch in batches)
        return ChosenInputs(first, more, notes)
    if givers := [target for target in targets if target.inputs is not None]:
        labels = list(dict.fromkeys(target.spec.label for target in givers))
        notes = [f"Both sides ran on the inputs of {labels[0]}."] if len(labels) > 1 else []
        return ChosenInputs(givers[0].inputs, notes=notes)
    for target in targets:
        if can_make_inputs(target.model):
            notes = []
            made = suited(made_inputs(target, notes), target, targets, notes)
            return ChosenInputs(made, notes=notes, made_for=target, probes=Probes(texts=SENTENCES))
    if all(target.spec.kind == "exported" for target in targets):
        files = " and ".join(dict.fromkeys(target.spec.label for target in targets))
        raise UsageError(f"No inputs can be made for {files}, as for any exported file. Pass --inputs FILE.")
    builder = next(target for target in targets if target.spec.kind != "exported")
    raise UsageError(
        f"{builder.spec.label} gives no inputs. Return (model, inputs) from it, or pass --inputs FILE."
    )


def _from_examples(targets: Sequence[Target], examples: Examples, streamed: bool) -> ChosenInputs:
    encoder, notes = encoder_for(examples, targets), list(examples.notes)

    def batch(some: Sequence[Example], notes: list[str] | None = None) -> Any:
        encoded = encoder.encode(some)
        return _as_taken(encoded, targets, examples.path, [] if notes is None else notes)

    rest, size = iter(examples), min(_ROWS, encoder.most_rows)
    if not streamed and examples.kind in ("image", "audio") and len(examples) > _MOST_MEDIA:
        rest = islice(rest, _MOST_MEDIA)
        notes.append(f"The first {_MOST_MEDIA} of the {len(examples):,} in {examples.path} were used.")
    groups = iter(lambda: list(islice(rest, size)), [])
    first = batch(next(groups), notes)
    if streamed:
        return ChosenInputs(
            first, [], notes, stream=Stream(examples, encoder, batch, size), probes=_probes(examples)
        )
    return ChosenInputs(first, list(map(batch, groups)), notes, probes=_probes(examples))


def _probes(examples: Examples) -> Probes:
    if examples.kind == "image":
        return Probes(images={x.name: np.asarray(image_of(x)) for x in islice(examples, _ROWS)})
    if examples.kind == "audio":
        return Probes(audio={x.name: sound_of(x) for x in islice(examples, _ROWS)})
    values = [example.value for example in islice(examples, _MOST_PROBES)]
    return Probes(texts=values * (examples.kind == "text"), chats=values * (examples.kind == "chat"))


def _as_taken(batch: Any, targets: Sequence[Target], file: Path, notes: list[str]) -> Any:
    target = next((side for side in targets if side.spec.kind != "exported"), targets[0])
    if is_transformers_model(target.model) and isinstance(batch, tuple) and len(batch) == 1:
        batch = {target.model.main_input_name: batch[0]}
    if isinstance(batch, dict):
        for side in targets:
            check_names(batch, side, file)
        if is_transformers_model(target.model):
            given, batch = len(batch), with_decoder_tokens(batch, target.model)
            if len(batch) > given:
                notes.append(f"{file} holds no decoder_input_ids, so seeded ones were made.")
            batch = completed(batch, targets, notes)
    return fitted(batch, target, file)


def suited(made: dict[str, Any], target: Target, targets: Sequence[Target], notes: list[str]) -> Any:
    """Inputs that were made for `target`, as all the targets take them."""
    made = sized(made, targets, notes)
    if is_transformers_model(target.model):
        made = completed(made, targets, notes)
    # Its argument has no agreed name, so the other side may call it otherwise.
    return fitted(tuple(made.values()) if is_timm_model(target.model) else made, target)


def sized(made: dict[str, Any], targets: Sequence[Target], notes: list[str]) -> dict[str, Any]:
    """Made inputs have no claim to their sizes, so they take those that the file fixes."""
    for target in _files(targets):
        shapes = target.model.input_shapes
        names = list(shapes) if made.keys() & shapes.keys() else list(made)  # renamed ones go by order
        wanted = {name: shape for name, shape in zip(names, shapes.values(), strict=False) if name in made}
        wanted = {name: _channels_first(shape, made[name]) for name, shape in wanted.items()}
        # An input that the file dropped, such as a mask, follows the one that has its shape.
        changes = {
            made[name].shape: [size or own for size, own in zip(shape, made[name].shape, strict=True)]
            for name, shape in wanted.items()
            if shape is not None and len(shape) == made[name].ndim
        }
        new = {
            name: _resized(value, changes.get(value.shape, value.shape)) if torch.is_tensor(value) else value
            for name, value in made.items()
        }
        if changed := [f"{name} {list(new[name].shape)}" for name in made if new[name] is not made[name]]:
            notes.append(
                f"The generated inputs have the sizes that {target.spec.label} fixes: {listing(changed)}."
            )
        made = new
    return made


def _channels_first(shape: list[int | None] | None, made: Any) -> list[int | None] | None:
    """A file that takes images with channels last is given them that way by its runner."""
    if shape and len(shape) == made.ndim == 4 and shape[-1] == made.shape[1] != shape[1]:
        return [shape[0], shape[3], *shape[1:3]]
    return shape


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
