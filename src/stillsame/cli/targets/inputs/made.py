"""Makes seeded inputs for a transformers model, by the arguments that it takes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stillsame.cli.targets.inputs.fit import argument_names
from stillsame.cli.targets.inputs.tokens import made_tokens, takes_batches, with_decoder_tokens
from stillsame.cli.targets.pretrained import import_transformers
from stillsame.cli.targets.target import Target
from stillsame.errors import UsageError, one_line

_TEXT_ROWS = 3
_IMAGES = 2
_IMAGE_SIZE = 224
_CLIP_SECONDS = (1.5, 0.9)
_SAMPLING_RATE = 16_000


def made_inputs(target: Target, notes: list[str]) -> dict[str, Any]:
    model = target.model
    names = argument_names(model)
    main = model.main_input_name
    # Where images take the place of special tokens in the text, the text alone is a whole input.
    embeds_images = any(hasattr(model.config, name) for name in ("image_token_id", "image_token_index"))
    wants_images = "pixel_values" in names and (main == "pixel_values" or not embeds_images)

    inputs: dict[str, Any] = {}
    if main in ("input_features", "input_values"):
        inputs = _speech(target, notes)
    elif main in ("input_ids", "pixel_values"):
        if wants_images:
            inputs.update(_images(target, notes))
        elif "pixel_values" in names:
            notes.append("The made inputs are text alone, so the layers for images did not run.")
        if "input_ids" in names:
            rows = _IMAGES if wants_images else _TEXT_ROWS if takes_batches(model) else 1
            inputs.update(made_tokens(target, rows, notes))
    if main not in inputs:
        raise _cannot_make(target)
    return with_decoder_tokens({name: value for name, value in inputs.items() if name in names}, model)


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
        processor = _preprocessor("AutoImageProcessor", target)
        pixels = list((pictures * 255).astype(np.uint8))
        return dict(processor(pixels, input_data_format="channels_first", return_tensors="pt"))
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
        extractor = _preprocessor("AutoFeatureExtractor", target)
        rate = extractor.sampling_rate
        # An extractor with a fixed window pads to it; the others have to be asked.
        padding = {} if hasattr(extractor, "n_samples") else {"padding": True}
        return dict(extractor(_clips(rate), sampling_rate=rate, return_tensors="pt", **padding))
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


def _preprocessor(auto_class: str, target: Target) -> Any:
    if target.repository is None:
        raise ValueError("the model was not loaded from a folder or the hub")
    auto = getattr(import_transformers(), auto_class)
    return auto.from_pretrained(target.repository.name, **target.repository.options)
