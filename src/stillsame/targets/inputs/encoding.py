"""Turns examples into batches, with the tokenizer or processor of the first target that has one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from stillsame.backends.registry import Opened
from stillsame.errors import UsageError
from stillsame.targets.inputs import made
from stillsame.targets.inputs.examples import Example, Examples
from stillsame.targets.inputs.fit import argument_names
from stillsame.targets.inputs.media import image_of, sound_of
from stillsame.targets.libraries.timm_models import is_timm_model, pixels
from stillsame.targets.pretrained import explained, is_sentence_model, is_transformers_model
from stillsame.targets.target import Target

_MEDIA_ROWS = 8
_TEXT_ROWS = 32
# Logits take 200 kB for each token of GPT-2, and several times that to judge.
_TOKENS = 256
_SORTED_TOGETHER = 512
_TAKES = {
    "text": ("input_ids",),
    "chat": ("input_ids",),
    "tokens": ("input_ids",),
    "image": ("pixel_values",),
    "audio": ("input_features", "input_values"),
}


@dataclass(frozen=True)
class Encoder:
    encode: Callable[[Sequence[Example]], Any]
    most_rows: int
    tokens: Callable[[Example], int] | None = None

    def groups(self, examples: Examples) -> Iterator[list[Example]]:
        """Texts of like length go together, as padding costs as much as text."""
        rest, tokens = iter(examples), self.tokens
        if tokens is None:
            yield from iter(lambda: list(islice(rest, self.most_rows)), [])
            return
        while window := sorted(((tokens(x), x) for x in islice(rest, _SORTED_TOGETHER)), key=lambda x: x[0]):
            group: list[Example] = []
            for length, example in window:
                if group and (len(group) == self.most_rows or (len(group) + 1) * length > _TOKENS):
                    yield group
                    group = []
                group.append(example)
            yield group


def encoder_for(examples: Examples, targets: Sequence[Target]) -> Encoder:
    reader = next((target for target in targets if _reads(target.model, examples.kind)), None)
    if reader is None:
        return _as_they_are(examples, targets)
    encoder = {"image": _of_images, "audio": _of_sounds}.get(examples.kind, _of_texts)(examples, reader)
    files = (target.model for target in targets if isinstance(target.model, Opened))
    one_row = any(
        shape and shape[0] == 1 for file in files for shape in islice(file.input_shapes.values(), 1)
    )
    return replace(encoder, most_rows=1) if one_row else encoder


def _reads(model: Any, kind: str) -> bool:
    if is_transformers_model(model):
        return model.main_input_name in _TAKES[kind] or (
            made.takes_text_and_images(model) and kind != "audio"
        )
    return kind == "image" and is_timm_model(model)


def _as_they_are(examples: Examples, targets: Sequence[Target]) -> Encoder:
    """A plain function does its own preprocessing, and gets one text or one path at a time."""
    for target in targets:
        if isinstance(target.model, torch.nn.Module | Opened) or isinstance(
            next(iter(examples)).value, bytes
        ):
            kind = "text" if _TAKES[examples.kind] == _TAKES["text"] else examples.kind
            raise UsageError(
                f"{examples.path} holds {kind}{'s' * (kind == 'image')}, but {target.spec.label} is not a "
                f"transformers {kind} model. Give its inputs as arrays, in a .npy, .npz, .safetensors or "
                ".json file, or compare functions that take a text or a path."
            )
    return Encoder(
        lambda some: tuple(str(x.value) if isinstance(x.value, Path) else x.value for x in some), 1
    )


def _of_texts(examples: Examples, target: Target) -> Encoder:
    model = target.model
    config, tokenizer = made.text_config(model), None
    if examples.kind != "tokens":
        tokenizer = _loaded(made.tokenizer_of, "tokenizer", examples, target)
    limit = made.positions_of(config)

    def ids(example: Example) -> list[int]:
        if tokenizer is None:
            return list(example.value)
        if examples.kind == "chat":
            return _chat_ids(tokenizer, example.value, examples.place(example))
        if is_sentence_model(model):  # as `encode` does: with the default prompt, and cut to length
            prompt = model.prompts.get(model.default_prompt_name)
            return list(model.preprocess([example.value], prompt=prompt)["input_ids"][0].tolist())
        return list(tokenizer(example.value)["input_ids"])

    for example in examples:  # now, and not an hour into the run
        if not 0 < (length := len(ids(example))) <= (limit or length):
            problem = (
                f"but the model takes {limit:,}. Shorten it" if length else "so it cannot be run. Take it out"
            )
            raise UsageError(f"{examples.place(example)} has {length:,} tokens, {problem}.")

    def encode(some: Sequence[Example]) -> dict[str, Any]:
        rows = made.padded_rows(list(map(ids, some)), made.pad_id(config, tokenizer), model)
        return {**_other_half(target, "pixel_values"), **rows}

    return Encoder(encode, _TEXT_ROWS if made.takes_batches(model) else 1, lambda example: len(ids(example)))


def _chat_ids(tokenizer: Any, messages: list[dict[str, Any]], place: str) -> list[int]:
    asks = messages[-1]["role"] != "assistant"
    with explained(
        f"{place} does not go through the chat template", "Give text, or a model that has a template."
    ):
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=asks, tokenize=False)
    return list(tokenizer(text, add_special_tokens=False)["input_ids"])


def _of_images(examples: Examples, target: Target) -> Encoder:
    if is_timm_model(target.model):
        return Encoder(lambda some: (pixels(target.model, list(map(image_of, some))),), _MEDIA_ROWS)
    processor = _loaded(made.image_processor_of, "image processor", examples, target)

    def encode(some: Sequence[Example]) -> dict[str, Any]:
        with explained(
            f"{examples.place(some[0])} or an image after it could not be prepared", "Take it out."
        ):
            images = processor(list(map(image_of, some)), return_tensors="pt")
        return _taken(target, {**_other_half(target, "input_ids", "attention_mask"), **images})

    return Encoder(encode, _MEDIA_ROWS)


def _of_sounds(examples: Examples, target: Target) -> Encoder:
    extractor = _loaded(made.extractor_of, "feature extractor", examples, target)

    def encode(some: Sequence[Example]) -> dict[str, Any]:
        return _taken(
            target, made.features(extractor, [sound_of(x, extractor.sampling_rate)[0] for x in some])
        )

    return Encoder(encode, _MEDIA_ROWS // 2)


def _other_half(target: Target, *names: str) -> dict[str, Any]:
    """A model such as CLIP needs both texts and images, and the file gives one of the two."""
    inputs = made.made_inputs(target, []) if made.takes_text_and_images(target.model) else {}
    return {name: inputs[name] for name in names if name in inputs}


def _taken(target: Target, inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name in argument_names(target.model)}


def _loaded(load: Callable[[Target], Any], what: str, examples: Examples, target: Target) -> Any:
    try:
        return load(target)
    except Exception as error:
        raise UsageError(
            f"{examples.path} needs preprocessing, but {target.spec.label} has no usable {what} "
            f"({made.reason_of(error)}). Save one beside the model, or give arrays in a .npz or .json file."
        ) from None
