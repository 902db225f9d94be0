"""Images and sounds: one file, or a folder of them."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stillsame.core.progress import announce
from stillsame.errors import UsageError, one_line, raise_if_out_of_resources
from stillsame.targets.inputs.examples import Example, Examples, Kind, data_library
from stillsame.targets.lfs import refuse_pointers
from stillsame.wording import count, listing

MEDIA: dict[str, Kind] = {
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"), "image"),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".mp3"), "audio"),
}


def read_media(path: Path) -> Examples:
    folder, files = (path, sorted(path.rglob("*"))) if path.is_dir() else (path.parent, [path])
    # macOS leaves a hidden ._photo.jpg beside each photo.jpg, which is no image.
    files = [f for f in files if f == path or not any(p.startswith(".") for p in f.relative_to(folder).parts)]
    media = [file for file in files if file.suffix.lower() in MEDIA]
    kinds = {MEDIA[file.suffix.lower()] for file in media}
    if len(kinds) != 1:
        held = "both images and audio" if kinds else "no images and no audio"
        raise UsageError(f"{path} holds {held}. Give a folder of one kind, such as JPEG, PNG or WAV files.")
    others = [file.name for file in files if file.suffix.lower() not in MEDIA and file.is_file()]
    notes = [f"Skipped {count(len(others), 'other file')} in {path}: {listing(others, 3)}."] * bool(others)
    examples = [Example(file.relative_to(folder).as_posix(), file) for file in media]
    return Examples(path, kinds.pop(), len(media), examples.__iter__, notes)


def verify(examples: Examples) -> None:
    """Decodes each, as only that shows a file to be cut short."""
    if examples.kind not in ("image", "audio"):
        return
    for number, example in enumerate(examples):
        announce(f"reading {examples.path.name}", number, len(examples))
        if isinstance(example.value, Path):
            refuse_pointers(example.value)
        try:
            (image_of if examples.kind == "image" else sound_of)(example)
        except UsageError:
            raise
        except Exception as error:  # each of the decoders has its own exceptions
            raise_if_out_of_resources(error)
            raise UsageError(
                f"{examples.place(example)} cannot be decoded ({one_line(error, 100)}). "
                "Save it again, or take it out."
            ) from None


def image_of(example: Example) -> Any:
    """A Pillow image in RGB, upright as a viewer shows it."""
    pillow = data_library("PIL.Image")
    with pillow.open(_source(example)) as opened:
        image = data_library("PIL.ImageOps").exif_transpose(opened)
        if image.mode.startswith("I;16"):  # converting would clip it to white
            image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")


def sound_of(example: Example, rate: int | None = None) -> tuple[NDArray[np.float32], int]:
    """One channel, with its rate: the one asked for, or else its own."""
    channels, own = data_library("soundfile").read(_source(example), dtype="float32", always_2d=True)
    if not channels.size:
        raise ValueError("it holds no samples")
    samples = channels.mean(axis=1)
    if rate not in (None, own):
        samples = data_library("scipy.signal").resample_poly(samples, rate, own)
    return samples, rate or own


def _source(example: Example) -> Any:
    return io.BytesIO(example.value) if isinstance(example.value, bytes) else example.value
