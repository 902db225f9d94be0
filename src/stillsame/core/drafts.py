"""Temporary files: a draft that replaces a file whole or not at all, and a folder to work in."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stillsame.errors import OutOfResources, UsageError, one_line, out_of_resources


@contextmanager
def drafted(path: Path, errors: tuple[type[Exception], ...] = ()) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path`. `errors` are those of the writer."""
    failures: tuple[type[Exception], ...] = (OSError, *errors)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            yield path
            return
        target = path.resolve()  # through a link, not over it
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".stillsame-{uuid.uuid4().hex}.tmp")
        try:
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)  # newer safetensors write files that only their owner can read
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()
    except failures as error:
        problem = f"{path} could not be written ({one_line(error, 120)}), and is as it was."
        if out_of_resources(error):
            raise OutOfResources(f"{problem} Free some space, or name a path on another disk.") from None
        raise UsageError(f"{problem} Check the folder's permissions, or name another path.") from None


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """Its removal never raises. Windows keeps a file that is still mapped, so that is tried again at exit."""
    folder = tempfile.TemporaryDirectory(prefix="stillsame-", dir=parent, ignore_cleanup_errors=True)
    try:
        yield Path(folder.name)
    finally:
        # Some versions of tempfile retry a refused removal without end.
        with suppress(OSError, RecursionError):
            folder.cleanup()
        if os.path.lexists(folder.name):
            atexit.register(shutil.rmtree, folder.name, ignore_errors=True)
