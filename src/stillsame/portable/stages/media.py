"""Image processors, audio feature extractors and timm's transforms, with the pictures and clips they get."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .stage import Stage, plain, seeded, shallow_copy

_BUCKETS = 32
_UNIT = 2.0**-24
_STAMPS = ("processor_class", "transformers_version", "auto_map")
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")


def picture(height: int, width: int, mode: str) -> Any:
    """Ramps, edges and grain: unlike under a flip, a shift, another filter or a swap of channels."""
    from PIL import Image

    down, across, channel = np.ogrid[:height, :width, :4]
    # Whole numbers and the frozen generator, so that every environment makes the same pixels.
    grain = np.random.RandomState(0).randint(0, 40, (height, width, 4))
    ramps = (down * (channel + 1) * 70 // height + across * (4 - channel) * 50 // width) % 150
    pixels = (ramps + 65 * ((down // 13 + across // (7 + 4 * channel)) % 2) + grain).astype(np.uint8)
    if mode in ("RGB", "RGBA"):
        return Image.fromarray(np.ascontiguousarray(pixels[..., : len(mode)]))
    image = Image.fromarray(np.ascontiguousarray(pixels[..., 0]))
    if mode == "P":
        image.putpalette([(value * step) % 256 for value in range(256) for step in (1, 3, 7)])
    return image


def clip(seconds: float, rate: int) -> Any:
    """A rising tone over noise, in 16-bit steps as from a WAV file."""
    time = np.arange(int(seconds * rate))
    saw = (time * (90 + time // 400 % 300)) % 16000 - 8000
    return ((saw + np.random.RandomState(0).randint(-900, 900, len(time))) / 32768).astype(np.float32)


def _sketch(values: Any) -> Any:
    """Signed sums, which lie about as far apart as the arrays that they are of."""
    flat = np.ravel(values).astype(np.float64)
    flat = np.pad(flat, (0, -len(flat) % _BUCKETS), mode="constant")
    signs = np.random.RandomState(1).randint(0, 2, len(flat), dtype=np.int8) * 2 - 1
    return (flat * signs).reshape(-1, _BUCKETS).sum(0)


def summary(values: Any, nudged: Any = None) -> dict[str, Any]:
    """`nudged` is the result for an input that is one rounding away, which shows what rounding can do."""
    finite = np.nan_to_num(values.astype(np.float64), nan=1e30, posinf=1e30, neginf=-1e30)
    sketch, noise = _sketch(finite), 0.0
    if values.dtype.kind == "f" and values.size:
        noise = _UNIT * float(np.abs(finite).max() * np.sqrt(values.size))
        if nudged is not None and nudged.shape == values.shape:
            noise = max(noise, float(np.nan_to_num(np.linalg.norm(_sketch(nudged) - sketch))))
    found = {"shape": list(values.shape), "sketch": sketch.tolist(), "rounding": noise}
    bounds = [float(f(finite)) for f in (np.min, np.mean, np.max)] if values.size else [0.0] * 3
    return {**found, "norm": float(np.linalg.norm(finite.ravel())), "range": bounds}


class _Media(Stage):
    def tensors(self, given: Any) -> dict[str, Any]:
        raise NotImplementedError

    def ask_tensors(self, kind: str, *arguments: Any) -> dict[str, Any]:
        """What the network would be given for that question."""
        return self.tensors(_given(self, kind, *arguments))

    def _summaries(self, kind: str, *arguments: Any) -> dict[str, Any]:
        return {name: summary(values) for name, values in self.ask_tensors(kind, *arguments).items()}

    def ask_picture(self, *arguments: Any) -> dict[str, Any]:
        return self._summaries("picture", *arguments)

    def ask_image(self, *arguments: Any) -> dict[str, Any]:
        return self._summaries("image", *arguments)


def _given(stage: Any, kind: str, *arguments: Any) -> Any:
    if kind == "picture":
        return picture(*arguments)
    if kind == "image":
        from PIL import Image

        return Image.fromarray(arguments[-1])
    if kind == "clip":
        seconds, rate = arguments[0], arguments[1] or stage.extractor.sampling_rate
        return clip(seconds, rate), rate
    return arguments[-1], stage.extractor.sampling_rate


def _arrays(encoded: Any) -> dict[str, Any]:
    return {name: value.numpy() for name, value in encoded.items() if hasattr(value, "numpy")}


def _settings_of(processor: Any) -> dict[str, Any]:
    stated = processor.to_dict()
    return dict(plain({k: v for k, v in stated.items() if k not in _STAMPS and not k.startswith("_")}))


def _rebuilt(processor: Any, settings: dict[str, Any]) -> Any:
    """Through its constructor, which works out filters and sizes from the settings."""
    stated, made = {**_settings_of(processor), **settings}, type(processor)
    for key in set(_CLASS_KEYS).intersection(stated):
        name = stated.pop(key)
        made = getattr(sys.modules["transformers"], name) if key in settings else made
    return made.from_dict(stated)


class Images(_Media):
    """`whole` is the processor of a vision-language model, which also puts tokens in a picture's place."""

    def __init__(self, processor: Any, whole: Any = None) -> None:
        self._processor, self._whole = processor, whole

    def settings(self) -> dict[str, Any]:
        own = vars(self._whole).items() if self._whole is not None else ()
        more = {f"processor.{k}": v for k, v in own if isinstance(v, (int, str)) and k != "chat_template"}
        return {**_settings_of(self._processor), **more}

    def changed(self, settings: dict[str, Any]) -> Images:
        inner = {name: value for name, value in settings.items() if not name.startswith("processor.")}
        processor, whole = _rebuilt(self._processor, inner), self._whole and shallow_copy(self._whole)
        if whole is not None:
            vars(whole).update(
                {name.partition(".")[2]: settings[name] for name in settings.keys() - inner.keys()}
            )
            whole.image_processor = processor
        return Images(processor, whole)

    def ask_takes(self) -> dict[str, Any]:
        return {"images": True, "in_text": self._whole is not None}

    def tensors(self, given: Any) -> dict[str, Any]:
        if self._whole is None:
            return _arrays(self._processor(given, return_tensors="pt"))
        text = f"{self._whole.image_token} What is this?"
        if getattr(self._whole, "chat_template", None):
            parts = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
            text = self._whole.apply_chat_template([{"role": "user", "content": parts}], tokenize=False)
        return _arrays(self._whole(text=[text], images=[given], return_tensors="pt"))

    def _summaries(self, kind: str, *arguments: Any) -> dict[str, Any]:
        found = self.ask_tensors(kind, *arguments)
        if self._whole is not None:  # the text around the picture is for other stages to judge
            ids = found["input_ids"]
            token = self._whole.tokenizer.convert_tokens_to_ids(str(self._whole.image_token))
            found = {name: values for name, values in found.items() if values.shape != ids.shape}
            found["image tokens"] = ids[ids == token] * 0
        return {name: summary(values) for name, values in found.items()}


class TimmImages(_Media):
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def settings(self) -> dict[str, Any]:
        return dict(plain(self._config))

    def changed(self, settings: dict[str, Any]) -> TimmImages:
        return TimmImages({**self._config, **settings})

    def ask_takes(self) -> dict[str, Any]:
        return {"images": True}

    def tensors(self, given: Any) -> dict[str, Any]:
        config = {k: tuple(v) if isinstance(v, list) else v for k, v in self._config.items()}
        transform = sys.modules["timm"].data.create_transform(**config)
        image = given.convert("L" if config["input_size"][0] == 1 else "RGB")
        return {"pixel_values": transform(image).numpy()[None]}


class Audio(_Media):
    def __init__(self, extractor: Any) -> None:
        self.extractor = extractor

    def settings(self) -> dict[str, Any]:
        return _settings_of(self.extractor)

    def changed(self, settings: dict[str, Any]) -> Audio:
        return Audio(_rebuilt(self.extractor, settings))

    def ask_takes(self) -> dict[str, Any]:
        return {"audio": True}

    def tensors(self, given: Any) -> dict[str, Any]:
        samples, rate = given
        with seeded():  # or dither would pass for rounding
            return _arrays(self.extractor(samples, sampling_rate=rate, return_tensors="pt"))

    def _summaries(self, kind: str, *arguments: Any) -> dict[str, Any]:
        samples, rate = _given(self, kind, *arguments)
        signs = np.random.RandomState(2).randint(0, 2, len(samples)) * 2 - 1
        nudged = self.tensors(((samples * (1 + 2 * _UNIT * signs)).astype(np.float32), rate))
        return {name: summary(values, nudged[name]) for name, values in self.tensors((samples, rate)).items()}

    def ask_clip(self, *arguments: Any) -> dict[str, Any]:
        return self._summaries("clip", *arguments)

    def ask_recording(self, *arguments: Any) -> dict[str, Any]:
        return self._summaries("recording", *arguments)

    def ask_batch(self, *seconds: float) -> dict[str, Any]:
        rate = self.extractor.sampling_rate
        clips = [clip(length, rate) for length in seconds]
        padded = self.extractor(clips, sampling_rate=rate, padding=True, return_tensors="pt")
        # Clip by clip the values are judged above. The short one's two ends show how it is padded.
        return {name: _ends(values[-1]) for name, values in _arrays(padded).items()}


def _ends(values: Any) -> dict[str, Any]:
    flat = values.ravel()
    return summary(
        np.array([end[0] if (end == end[0]).all() else 0.5 for end in (flat[:4], flat[-4:])]).round(2)
    )
