"""Makes inputs for a library's model: seeded ones for the arguments that it takes.

Rows of token ids have unequal lengths, and are padded on the right.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stillsame.errors import UsageError, one_line
from stillsame.targets.inputs.fit import argument_names
from stillsame.targets.lfs import is_pointer, preprocessor_files
from stillsame.targets.libraries.diffusion import is_diffusers_model, noisy_inputs
from stillsame.targets.libraries.timm_models import is_timm_model, pixels
from stillsame.targets.pretrained import import_transformers, is_sentence_model, is_transformers_model
from stillsame.targets.target import Target

TEXT_ALONE = "The generated inputs are text alone, so the layers for images did not run."
_TEXT_ROWS = 3
_IMAGES = 2
_IMAGE_SIZE = 224
_CLIP_SECONDS = (1.5, 0.9)
_SAMPLING_RATE = 16_000
SENTENCES = (
    "The lighthouse keeper counted 147 ships in March, and wrote each name down twice: once in ink, "
    "and once, years later, from memory.",
    "Why does bread rise? Yeast turns sugar into gas, which the dough then traps like a balloon.",
    "Zoe's train left Lisbon at 6:05, ten minutes late.",
)
_LENGTHS = (24, 15, 7)
# Unlike the encoder's, so that a mask's shape tells which side it belongs to.
_DECODER_LENGTHS = (9, 6, 4)
# These give the decoder the encoder's tokens, and rely on the two lengths being equal.
_HEADS_THAT_FEED_THE_DECODER = ("ForSequenceClassification", "ForQuestionAnswering")


def can_make_inputs(model: object) -> bool:
    return any(
        is_a(model) for is_a in (is_transformers_model, is_sentence_model, is_timm_model, is_diffusers_model)
    )


def made_inputs(target: Target, notes: list[str]) -> dict[str, Any]:
    model = target.model
    if is_diffusers_model(model):
        return noisy_inputs(target)
    if is_timm_model(model):
        from PIL import Image

        pictures = (_pictures(3, 300, 400) * 255).astype(np.uint8).transpose(0, 2, 3, 1)
        return {"x": pixels(model, list(map(Image.fromarray, pictures)))}
    if not is_transformers_model(model):  # sentence-transformers with a table of word vectors
        return {name: x for name, x in model.preprocess(list(SENTENCES)).items() if torch.is_tensor(x)}
    names = argument_names(model)
    main = model.main_input_name
    wants_images = main == "pixel_values" or takes_text_and_images(model)

    inputs: dict[str, Any] = {}
    if main in ("input_features", "input_values"):
        inputs = _speech(target, notes)
    elif main in ("input_ids", "pixel_values"):
        if wants_images:
            inputs.update(_images(target, notes))
        elif "pixel_values" in names:
            notes.append(TEXT_ALONE)
        if "input_ids" in names:
            rows = _IMAGES if wants_images else _TEXT_ROWS if takes_batches(model) else 1
            inputs.update(made_tokens(target, rows, notes))
    if main not in inputs:
        raise _cannot_make(target)
    return with_decoder_tokens({name: value for name, value in inputs.items() if name in names}, model)


def takes_text_and_images(model: Any) -> bool:
    # Where images take the place of special tokens in the text, the text alone is a whole input.
    embeds_images = any(hasattr(model.config, name) for name in ("image_token_id", "image_token_index"))
    needs_images = model.main_input_name == "pixel_values" or not embeds_images
    return needs_images and {"pixel_values", "input_ids"} <= set(argument_names(model))


def _cannot_make(target: Target) -> UsageError:
    return UsageError(
        f"Inputs cannot be made for {target.spec.label}, which takes {target.model.main_input_name}. "
        "Pass --inputs FILE."
    )


def _images(target: Target, notes: list[str]) -> dict[str, Any]:
    config = target.model.config
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(config, "image_size", None) or _IMAGE_SIZE
    height, width = size[-2:] if isinstance(size, list | tuple) else (size, size)
    pictures = _pictures(getattr(config, "num_channels", 3), height, width)
    if frames := getattr(config, "num_frames", None):
        pictures = np.stack([np.roll(pictures, frame, axis=-1) for frame in range(frames)], axis=1)
    try:
        processor = image_processor_of(target)
        images = list((pictures * 255).astype(np.uint8))
        return dict(processor(images, input_data_format="channels_first", return_tensors="pt"))
    except Exception as error:  # none is saved, or it needs torchvision or Pillow
        notes.append(
            f"The inputs are seeded {height}x{width} images, made with no processor ({one_line(error, 80)})."
        )
    return {"pixel_values": torch.from_numpy((pictures - 0.5) / 0.25)}


def _pictures(channels: int, height: int, width: int) -> NDArray[np.float64]:
    """Waves and grain in [0, 1]: unlike under a flip, a shift or a swap of channels."""
    generator = np.random.default_rng(0)
    down, across, phase = generator.uniform(2, 20, size=(3, _IMAGES, channels, 1, 1))
    waves = np.sin(down * np.linspace(0, 1, height)[:, None] + across * np.linspace(0, 1, width) ** 2 + phase)
    return np.asarray(0.5 + 0.35 * waves + generator.uniform(-0.15, 0.15, size=waves.shape))


def _speech(target: Target, notes: list[str]) -> dict[str, Any]:
    try:
        extractor = extractor_of(target)
        return features(extractor, _clips(extractor.sampling_rate))
    except Exception as error:  # none is saved, or it needs an audio library
        notes.append(
            f"The inputs are seeded signals, made with no feature extractor ({one_line(error, 80)})."
        )

    config = target.model.config
    if target.model.main_input_name == "input_values" and not hasattr(config, "num_mel_bins"):
        clips = [torch.from_numpy(clip) for clip in _clips(_SAMPLING_RATE)]
        padded = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
        lengths = torch.tensor([len(clip) for clip in clips])
        mask = torch.arange(padded.shape[1]) < lengths[:, None]
        return {"input_values": padded, "attention_mask": mask.long()}
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # The convolutions before such an encoder halve the number of frames.
        shape = (len(_CLIP_SECONDS), config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 2}
    raise _cannot_make(target)


def _clips(rate: int) -> list[NDArray[np.float32]]:
    """Rising tones over noise, which reach every frequency band."""
    generator = np.random.default_rng(0)
    clips = []
    for seconds in _CLIP_SECONDS:
        time = np.arange(int(seconds * rate)) / rate
        phase = 2 * np.pi * generator.uniform(100, 250) * (time + time**2)
        tones = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6))
        clips.append((0.2 * tones + generator.normal(0, 0.02, len(time))).astype(np.float32))
    return clips


def features(extractor: Any, clips: list[NDArray[np.float32]]) -> dict[str, Any]:
    # An extractor with a fixed window pads to it; the others have to be asked.
    padding = {} if hasattr(extractor, "n_samples") else {"padding": True}
    return dict(extractor(clips, sampling_rate=extractor.sampling_rate, return_tensors="pt", **padding))


def image_processor_of(target: Target) -> Any:
    return _preprocessor("AutoImageProcessor", target)


def extractor_of(target: Target) -> Any:
    return _preprocessor("AutoFeatureExtractor", target)


def _preprocessor(auto_class: str, target: Target) -> Any:
    if target.repository is None:
        raise ValueError("the model was not loaded from a folder or the hub")
    auto = getattr(import_transformers(), auto_class)
    name, options = target.repository.name, target.repository.options
    try:
        return auto.from_pretrained(name, **options)
    except Exception:
        if pointer := next(
            filter(is_pointer, preprocessor_files(Path(name, options.get("subfolder", "")))), None
        ):
            raise ValueError(f"{pointer.name} is a Git LFS pointer: run git lfs pull") from None
        raise


def made_tokens(target: Target, rows: int, notes: list[str]) -> dict[str, torch.Tensor]:
    config = text_config(target.model)
    longest = min(_LENGTHS[0], _usable_positions(config))
    lengths = [max(1, length * longest // _LENGTHS[0]) for length in _LENGTHS[:rows]]
    try:
        tokenizer = tokenizer_of(target)
        ids = [
            tokenizer(sentence, truncation=True, max_length=length)["input_ids"]
            for sentence, length in zip(SENTENCES, lengths, strict=False)
        ]
        if max(map(max, ids)) >= _vocabulary(config):
            raise ValueError("its ids exceed the model's vocabulary")
    except Exception as error:  # any tokenizer is optional here, and the report says what was done
        notes.append(f"The inputs are seeded random tokens, for want of a tokenizer ({reason_of(error)}).")
        return padded_rows(_random_rows(config, lengths), pad_id(config), target.model)
    return padded_rows(ids, pad_id(config, tokenizer), target.model)


def with_decoder_tokens(inputs: dict[str, Any], model: Any) -> dict[str, Any]:
    """Add the second sequence that an encoder-decoder model needs, unless it is there."""
    main = inputs.get(model.main_input_name)
    if (
        "decoder_input_ids" not in argument_names(model)
        or not inputs.keys().isdisjoint({"decoder_input_ids", "decoder_inputs_embeds", "labels"})
        or type(model).__name__.endswith(_HEADS_THAT_FEED_THE_DECODER)
        or main is None
        or main.ndim < 2
    ):
        return inputs
    config = text_config(model, "decoder")
    limit = _usable_positions(config)
    lengths = [min(limit, _DECODER_LENGTHS[row % len(_DECODER_LENGTHS)]) for row in range(len(main))]
    rows = _random_rows(config, lengths)
    start = getattr(model.config, "decoder_start_token_id", None)
    if _is_token(start, config):
        rows = [[start, *row[1:]] for row in rows]
    return {**inputs, **padded_rows(rows, pad_id(config), model, prefix="decoder_")}


def takes_batches(model: Any) -> bool:
    # This head finds each row's end by the padding token, and without one refuses a second row.
    pools_by_padding = type(model).__name__.endswith("ForSequenceClassification")
    return not pools_by_padding or getattr(text_config(model), "pad_token_id", None) is not None


def tokenizer_of(target: Target) -> Any:
    model = target.model
    tokenizer = model.tokenizer if is_sentence_model(model) else _preprocessor("AutoTokenizer", target)
    # Given a folder with no tokenizer, transformers 5 builds one that knows almost no token.
    probe = tokenizer(SENTENCES[0], add_special_tokens=False)["input_ids"]
    if len(set(probe) - set(tokenizer.all_special_ids)) < 2:
        raise ValueError("none that knows any words is saved with the model")
    return tokenizer


def reason_of(error: Exception) -> str:
    return one_line(error, 100).removeprefix("ValueError: ")


def _random_rows(config: Any, lengths: list[int]) -> list[list[Any]]:
    # Special tokens stay out: some mean padding, and some ask for an image that is not there.
    special = {value for name, value in vars(config).items() if "token_i" in name and type(value) is int}
    ordinary = torch.tensor([token for token in range(_vocabulary(config)) if token not in special] or [0])
    generator = torch.Generator().manual_seed(0)
    rows = [ordinary[torch.randint(len(ordinary), (n,), generator=generator)].tolist() for n in lengths]
    # Some heads pool at the end-of-sequence token, and raise without one.
    end = getattr(config, "eos_token_id", None)
    return [[*row[:-1], end] if len(row) > 1 else row for row in rows] if _is_token(end, config) else rows


def padded_rows(rows: list[list[int]], pad: int, model: Any, prefix: str = "") -> dict[str, torch.Tensor]:
    width = max(map(len, rows))
    inputs = {f"{prefix}input_ids": torch.tensor([row + [pad] * (width - len(row)) for row in rows])}
    if f"{prefix}attention_mask" in argument_names(model):
        lengths = torch.tensor([len(row) for row in rows])
        inputs[f"{prefix}attention_mask"] = (torch.arange(width) < lengths[:, None]).long()
    return inputs


def pad_id(config: Any, tokenizer: Any = None) -> int:
    for name in ("pad_token_id", "eos_token_id"):
        for holder in (config, tokenizer):
            if _is_token(token := getattr(holder, name, None), config):
                return int(token or 0)
    return 0


def _is_token(value: Any, config: Any) -> bool:
    return isinstance(value, int) and 0 <= value < _vocabulary(config)


def text_config(model: Any, side: str = "encoder") -> Any:
    for name in (side, "text_config"):
        if hasattr(part := getattr(model.config, name, None), "vocab_size"):
            return part
    return model.config


def _vocabulary(config: Any) -> int:
    size = getattr(config, "vocab_size", None)
    if not isinstance(size, int):
        raise UsageError("No tokens can be made for a model with no vocab_size. Pass --inputs FILE.")
    return size


def positions_of(config: Any) -> int | None:
    for name in ("max_position_embeddings", "max_target_positions"):
        if isinstance(limit := getattr(config, name, None), int) and limit > 0:
            return limit
    return None


def _usable_positions(config: Any) -> int:
    limit = positions_of(config)
    # Some models start counting positions at 2.
    return _LENGTHS[0] if limit is None else max(1, limit - 2)
