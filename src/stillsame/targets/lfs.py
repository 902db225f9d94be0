"""Names the small text files that a clone without Git LFS holds in place of large ones."""

from __future__ import annotations

from pathlib import Path

from stillsame.errors import UsageError

_OPENING = b"version https://git-lfs"


def is_pointer(path: Path) -> bool:
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            return file.read(len(_OPENING)) == _OPENING
    except (OSError, ValueError):
        return False  # its reader says why


def refuse_pointers(*paths: Path) -> None:
    if pointer := next(filter(is_pointer, paths), None):
        raise UsageError(f"{pointer} is a Git LFS pointer, not the file itself. Fetch it with git lfs pull.")


def preprocessor_files(folder: Path) -> list[Path]:
    return [file for kind in ("json", "model", "txt") for file in sorted(folder.glob(f"*.{kind}"))]


def model_files(folder: Path, variant: object) -> list[Path]:
    """Those that transformers reads. A partial clone may rightly leave other formats as pointers."""
    tag = f".{variant}" if variant else ""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        if (whole := folder / f"{stem}{tag}.{suffix}").exists():
            return [folder / "config.json", whole]
        if (index := folder / f"{stem}.{suffix}.index{tag}.json").exists():
            return [folder / "config.json", index, *sorted(folder.glob(f"{stem}{tag}-*-of-*.{suffix}"))]
    return [folder / "config.json"]
